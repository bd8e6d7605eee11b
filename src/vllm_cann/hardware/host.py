"""The memory of this host."""

from dataclasses import dataclass
from pathlib import Path

import psutil

# By cgroup version: the mount point, the limit's file, and the statistic of unreclaimable use.
_CGROUP_FILES = {
    "": ("sys/fs/cgroup", "memory.max", "anon"),
    "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss"),
}


@dataclass(frozen=True)
class Memory:
    total: int
    free: int


def host_memory(root: Path = Path("/")) -> Memory:
    """The machine's memory, within the limits of this process's cgroup and those above it.

    File cache counts as free: a checkpoint that was just downloaded fills it.
    """
    machine = psutil.virtual_memory()
    total = machine.total
    free = machine.available
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controller, group = line.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        mount, limit_file, statistic = _CGROUP_FILES[controller]
        for level in (Path(group), *Path(group).parents):
            folder = root / mount / level.relative_to("/")
            try:
                limit = int((folder / limit_file).read_text())
                usage = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
            except (OSError, ValueError):  # not mounted here, or "max"
                continue
            total = min(total, limit)
            free = min(free, limit - int(usage.get(statistic, 0)))
    return Memory(total, free)
