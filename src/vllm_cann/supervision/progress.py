"""Tells slow ranks from deadlocked ranks.

A step may take any length of time, so a launch counts as stalled only if no rank does any work.
"""

import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Literal, NamedTuple

import psutil

from vllm_cann.supervision.activity import Activity

_WINDOW_SECONDS = 2
_LEAST_SHARE = 0.02  # of a core, for one thread; the polling of gloo and ZeroMQ uses less


class Status(NamedTuple):
    """What one rank is doing, as its watchdog reports to rank 0's."""

    state: Literal["idle", "step", "call", "failed call"]
    calls: int
    is_working: bool


class Threads:
    """A monitor of the CPU time that one process's threads use."""

    def __init__(self, process: psutil.Process) -> None:
        self._process = process
        self._since = 0.0
        self._used: dict[int, float] = {}
        self._were_working = True

    def are_working(self) -> bool:
        with suppress(psutil.Error):
            # The main thread may be waiting for a core or for a disk.
            if self._process.status() in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP):
                return True
            now = time.monotonic()
            if now - self._since >= _WINDOW_SECONDS:
                used = {t.id: t.user_time + t.system_time for t in self._process.threads()}
                most = max((used[id_] - self._used.get(id_, 0) for id_ in used), default=0)
                self._were_working = most > _LEAST_SHARE * (now - self._since)
                self._used = used
                self._since = now
        return self._were_working


class Observer:
    """The source of a rank's `Status`, from its `Activity` and its use of the CPU."""

    def __init__(
        self, activity: Activity, worker: psutil.Process, engine: psutil.Process | None
    ) -> None:
        """`engine` is the engine core, if that is the worker itself or its parent."""
        self._activity = activity
        self._worker = Threads(worker)
        self._engine = Threads(engine) if engine else None
        self._is_engine = engine == worker
        self._counts = 0, 0

    def status(self) -> Status:
        activity = self._activity
        counts = activity.steps, activity.calls
        has_moved = counts != self._counts or time.monotonic() < activity.device_busy_until
        self._counts = counts
        if activity.is_in_call:
            return Status("call", activity.calls, has_moved or self._worker.are_working())
        if activity.open_steps:
            return Status("step", activity.calls, has_moved or self._worker.are_working())
        if self._is_engine or not activity.calls:  # calls go unrecorded, or it is still loading
            return Status("call", -1, has_moved)
        # Other DP ranks wait while this one's engine core is busy.
        is_working = has_moved or (self._engine is not None and self._engine.are_working())
        state: Literal["idle", "failed call"] = (
            "failed call" if activity.has_call_failed else "idle"
        )
        return Status(state, activity.calls, is_working)


def stall_among(ranks: Mapping[int, Status]) -> str | None:
    """Describe what the ranks wait for if all are stalled, or return None.

    A `collective_rpc` call may wait indefinitely, for example for a trainer, unless the same call
    has failed on another rank.
    """
    if any(status.is_working for status in ranks.values()):
        return None
    calling = {rank: status.calls for rank, status in ranks.items() if status.state == "call"}
    for rank, status in ranks.items():
        waiting = [other for other, calls in calling.items() if calls == status.calls]
        if status.state == "failed call" and waiting:
            return f"A call has failed on rank {rank}, and {_named(waiting)} in it"
    stepping = [rank for rank, status in ranks.items() if status.state == "step"]
    if stepping and not calling:
        return f"No rank is at work, and {_named(stepping)} in a step"
    return None


def _named(ranks: list[int]) -> str:
    numbers = ", ".join(map(str, sorted(ranks)))
    return f"rank {numbers} has waited" if len(ranks) == 1 else f"ranks {numbers} have waited"
