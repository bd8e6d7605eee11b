"""The watchdog of a process that starts engines: a server, a headless node or a user's program.

It kills a descendant of vLLM's that stays stopped, whose death vLLM then notices. When the launcher
has ended, it kills those that are left.
"""

import os
import time
from contextlib import suppress
from functools import cache

import psutil

from vllm_cann.supervision import watchdogs
from vllm_cann.supervision.watchdogs import SETTING, TICK_SECONDS, Clock, Watched, report

_SCAN_SECONDS = 2
_STARTING_SECONDS = 120  # in which processes appear, so that every tick scans
_GRACE_SECONDS = 5  # for processes that are ending by themselves
_LAG_SECONDS = 1  # a rank's own watchdog goes first, as it can name the rank to other nodes


def watch_launch(limit: int, title_prefix: str, includes_self: bool = False) -> None:
    """Processes of vLLM's are known by their titles, so a program's other children are safe."""
    _start(os.getpid(), limit, title_prefix, includes_self)


@cache
def _start(_process: int, limit: int, title_prefix: str, includes_self: bool) -> object:
    orders = {"limit": limit, "prefix": f"{title_prefix}::", "includes_self": includes_self}
    return watchdogs.start(__name__, orders)


class _Launch:
    def __init__(self, parent: int, limit: int, prefix: str, includes_self: bool) -> None:
        self._launcher = psutil.Process(parent)
        self._limit = limit
        self._prefix = prefix
        self._titles: dict[Watched, str] = {}
        if includes_self:
            self._titles[Watched(self._launcher)] = self._launcher.name()

    def watch(self) -> None:
        clock = Clock()
        next_scan = 0.0
        while os.getppid() == self._launcher.pid:
            now = clock.read()
            if now >= next_scan:
                next_scan = now + (_SCAN_SECONDS if now > _STARTING_SECONDS else 0)
                self._scan()
            if self._limit:
                self._kill_the_stopped(now)
            time.sleep(TICK_SECONDS)
        self._kill_the_rest()

    def _scan(self) -> None:
        self._forget_the_dead()
        known = {watched.process for watched in self._titles}
        with suppress(psutil.Error):
            for process in set(self._launcher.children(recursive=True)) - known:
                with suppress(psutil.Error):
                    title = "".join(process.cmdline()[:1])
                    if title.startswith(self._prefix):
                        self._titles[Watched(process)] = title

    def _forget_the_dead(self) -> None:
        self._titles = {one: title for one, title in self._titles.items() if one.is_alive()}

    def _kill_the_stopped(self, now: float) -> None:
        for watched, title in self._titles.items():
            if watched.seconds_stopped(now) > self._limit + _LAG_SECONDS:
                report(
                    f"{title} (process {watched.process.pid}) has been stopped for {self._limit} "
                    f"s, so it is killed. To pause a process for longer, raise {SETTING}."
                )
                watched.kill()

    def _kill_the_rest(self) -> None:
        deadline = time.monotonic() + _GRACE_SECONDS
        self._forget_the_dead()
        while self._titles and time.monotonic() < deadline:
            time.sleep(TICK_SECONDS / 5)
            self._forget_the_dead()
        if self._titles:
            report(
                f"The server (process {self._launcher.pid}) has died, so its other processes are "
                f"killed: {', '.join(self._titles.values())}. Stop a server with SIGTERM, and look "
                "in dmesg if it ran out of memory."
            )
        for watched in self._titles:
            watched.kill()


if __name__ == "__main__":
    with suppress(psutil.NoSuchProcess):  # the launcher has ended already
        _Launch(**watchdogs.read_orders()).watch()
