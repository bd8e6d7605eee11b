"""The watchdog of a launcher: a server, headless node or user's program that starts engines.

It kills any of vLLM's descendant processes that stays stopped, and vLLM then notices the death.
When the launcher exits, it kills the vLLM processes that remain.
"""

import os
import time
from contextlib import suppress
from functools import cache

import psutil

from vllm_cann.supervision import watchdogs
from vllm_cann.supervision.watchdogs import SETTING, TICK_SECONDS, Clock, Watched, report

_SCAN_SECONDS = 2
_STARTING_SECONDS = 120  # processes appear during startup, so scan at every tick
_GRACE_SECONDS = 5  # for processes that are ending by themselves
_LAG_SECONDS = 1  # a rank's own watchdog acts first, since it can tell the other nodes


def watch_launch(limit: int, title_prefix: str, includes_self: bool = False) -> None:
    """Start this process's launch watchdog, once. It recognizes vLLM's processes by their titles,
    so a program's other children are safe."""
    _start(os.getpid(), limit, title_prefix, includes_self)


@cache
def _start(_process: int, limit: int, title_prefix: str, includes_self: bool) -> object:
    arguments = {"limit": limit, "prefix": f"{title_prefix}::", "includes_self": includes_self}
    return watchdogs.start(__name__, arguments)


class _Launch:
    """The launcher and the vLLM processes below it."""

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
        _Launch(**watchdogs.read_arguments()).watch()
