"""Code shared by the launch watchdog and the rank watchdog.

A watchdog is a process, not a thread. It therefore runs while its target is stopped or holds the
GIL, and can kill a process that is inside a collective.
"""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import psutil

TICK_SECONDS = 0.5
SETTING = "VLLM_CANN_STALL_TIMEOUT_SECONDS"
_IGNORED = signal.SIGINT, signal.SIGTERM, signal.SIGHUP  # sent to a whole group, as by Ctrl-C


def start(
    module: str, arguments: Mapping[str, Any], descriptors: Sequence[int] = ()
) -> "subprocess.Popen[bytes]":
    """Run `module` as this process's watchdog, and send it `arguments` on its stdin."""
    arguments = {"parent": os.getpid(), **arguments}
    command = [sys.executable, "-P", "-m", module]
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _IGNORED)  # the child inherits the mask
    try:
        watchdog = subprocess.Popen(
            command,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            pass_fds=descriptors,
            bufsize=0,
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
    assert watchdog.stdin is not None
    watchdog.stdin.write(json.dumps(arguments).encode() + b"\n")
    return watchdog


def read_arguments() -> Any:
    """Read the arguments from stdin, unbuffered because a selector waits for what follows."""
    with open(0, "rb", buffering=0, closefd=False) as pipe:
        return json.loads(pipe.readline())


class Clock:
    """A clock that advances only while the watchdog itself can run. A launch that is suspended as a
    whole, or starved of CPU time, therefore does not count as stalled."""

    def __init__(self) -> None:
        self._seconds = 0.0
        self._last = time.monotonic()

    def read(self) -> float:
        now = time.monotonic()
        self._seconds += min(now - self._last, 2 * TICK_SECONDS)
        self._last = now
        return self._seconds


class Watched:
    """A watched process. psutil ensures that a later process with its id is not taken for it."""

    def __init__(self, process: psutil.Process) -> None:
        self.process = process
        self._stop: tuple[float, object] | None = None  # when it stopped, and its CPU time then

    def is_alive(self) -> bool:
        with suppress(psutil.Error):
            return self.process.is_running() and self.process.status() != psutil.STATUS_ZOMBIE
        return False

    def seconds_stopped(self, now: float) -> float:
        """Return how long a signal or a debugger has kept the process stopped. A profiler's many
        short stops do not add up."""
        with suppress(psutil.Error):
            if self.process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
                used = self.process.cpu_times()
                if self._stop is None or self._stop[1] != used:
                    self._stop = now, used
                return now - self._stop[0]
        self._stop = None
        return 0

    def kill(self) -> None:
        with suppress(psutil.Error):
            self.process.kill()


def report(text: str) -> None:
    with suppress(OSError):  # nobody may be reading any more
        os.write(2, f"ERROR {time.strftime('%m-%d %H:%M:%S')} [watchdog] {text}\n".encode())
