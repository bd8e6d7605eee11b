"""Which of the host's cores are near each Ascend device, and which belong to each CPU rank."""

import os
import re
import subprocess
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import psutil

from vllm_cann.hardware.chips import Chip
from vllm_cann.hardware.devices import bus_functions, device_numbers

_MIN_CORES = 4  # for the worker, torch_npu's launch queue and CANN's own threads
_TOOL_SECONDS = 30
_TOPOLOGY_ROW = re.compile(r"(?m)^NPU(\d+)\s.*?\s(\d+(?:-\d+)?(?:, ?\d+(?:-\d+)?)*)[ \t]*$")


def cores_near(
    chip: Chip, device: int, allowed: Collection[int], root: Path = Path("/")
) -> list[int]:
    """A device's share of the allowed cores on its NUMA node, or none if that is not known.

    `device` counts the device files, of which a container may have only some. Boards number their
    devices by slot, so the order of PCI addresses says nothing.
    """
    numbers = device_numbers(root)
    if device >= len(numbers):
        return []
    own = numbers[device]
    cpu_lists = _from_driver(chip, root) or _from_npu_smi(numbers)
    if own not in cpu_lists:
        return []
    cores = [core for core in _parse_cores(cpu_lists[own]) if core in allowed]
    neighbours = sorted(number for number in cpu_lists if cpu_lists[number] == cpu_lists[own])
    share = len(cores) // len(neighbours)
    place = neighbours.index(own)
    if share >= _MIN_CORES:
        return cores[place * share : (place + 1) * share]
    return cores if len(cores) >= _MIN_CORES else []


def bind_rank(rank: int, ranks: int, threads: int, root: Path = Path("/")) -> list[int]:
    """Binds all threads of this process to a CPU rank's NUMA nodes, and returns their cores.

    Does nothing if those are all the allowed cores, or too few for `threads`.
    """
    allowed = os.sched_getaffinity(0)
    cores = cores_of_rank(rank, ranks, allowed, root)
    if not threads <= len(cores) < len(allowed):
        return []
    for thread in psutil.Process().threads():
        with suppress(ProcessLookupError):  # it has ended
            os.sched_setaffinity(thread.id, cores)
    return cores


def cores_of_rank(
    rank: int, ranks: int, allowed: Collection[int], root: Path = Path("/")
) -> list[int]:
    """The allowed cores of the NUMA nodes that hold a CPU rank's share of all allowed cores.

    Empty if the host does not list its nodes.
    """
    folders = (root / "sys/devices/system/node").glob("node[0-9]*")
    node_of: dict[int, Path] = {}
    try:
        for folder in sorted(folders, key=lambda folder: int(folder.name.removeprefix("node"))):
            cores = _parse_cores((folder / "cpulist").read_text().strip())
            node_of |= {core: folder for core in cores if core in allowed}
    except (OSError, ValueError):
        return []
    count = len(node_of)
    nodes = set(list(node_of.values())[rank * count // ranks : (rank + 1) * count // ranks])
    return sorted(core for core, node in node_of.items() if node in nodes)


def _from_driver(chip: Chip, root: Path) -> dict[int, str]:
    """The cores near each device, by its number. Only root may read the driver's numbers."""
    cpu_lists: dict[int, str] = {}
    try:
        for function in bus_functions(chip, root):
            first = int((function / "dev_id").read_text())
            count = int((function / "davinci_dev_num").read_text())  # 2 on a 300I Duo
            cpu_list = (function / "local_cpulist").read_text().strip()
            cpu_lists |= dict.fromkeys(range(first, first + count), cpu_list)
    except (OSError, ValueError):
        return {}
    return cpu_lists


def _from_npu_smi(numbers: list[int]) -> dict[int, str]:
    """The same, from a table whose rows are cards. It counts only if each card is one device."""
    command = "npu-smi", "info", "-t", "topo"
    try:
        table = subprocess.check_output(command, text=True, timeout=_TOOL_SECONDS)
    except (OSError, ValueError, subprocess.SubprocessError):
        return {}
    cpu_lists = {int(card): cpu_list for card, cpu_list in _TOPOLOGY_ROW.findall(table)}
    return cpu_lists if sorted(cpu_lists) == numbers else {}


def _parse_cores(text: str) -> list[int]:
    bounds = [part.split("-") for part in text.split(",") if part]
    return [core for ends in bounds for core in range(int(ends[0]), int(ends[-1]) + 1)]
