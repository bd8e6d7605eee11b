"""The watchdog of one worker. It kills that worker when any rank is lost.

Each watchdog is connected to rank 0's, and they exchange their ranks' status at every tick. Rank
0's watchdog decides whether the ranks have stalled, and relays every loss to the others. Each
message is one line of JSON.
"""

import json
import os
import selectors
import socket
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import psutil

from vllm_cann.supervision import watchdogs
from vllm_cann.supervision.activity import Activity
from vllm_cann.supervision.progress import Observer, Status, stall_among
from vllm_cann.supervision.watchdogs import SETTING, TICK_SECONDS, Clock, Watched, report

GOODBYE = b"\n"  # sent by the worker when it shuts down
_GRACE_SECONDS = 5  # in an orderly shutdown, time for this worker to exit by itself
_REPLY_SECONDS = 2  # time for vLLM to log a step's error and pass it on
_SEE_LOG = "Look for the cause in that node's log, or in dmesg if it ran out of memory."
_SEE_SETTING = f"If this is expected, raise {SETTING}."


class Loss(NamedTuple):
    """The loss of a rank: what happened, and what the user should do."""

    what: str
    advice: str = _SEE_LOG
    grace: float = 0  # seconds in which the worker may still end by itself


@dataclass(frozen=True)
class WatchdogArguments:
    """What a worker sends to its watchdog at start."""

    parent: int  # the worker
    starter: int  # the worker's parent
    engine: int | None  # the engine core's process id, if it is the worker or its parent
    rank: int
    names: list[str]  # of all ranks
    peers: dict[str, int]  # each connection's file descriptor, by remote rank
    activity: int  # a file descriptor
    limit: int  # the stall timeout in seconds; 0 turns it off
    is_on_ray: bool


@dataclass
class _Peer:
    rank: int
    connection: socket.socket
    heard: float = 0
    unread: bytes = b""


class _Watchdog:
    def __init__(self, arguments: WatchdogArguments) -> None:
        self._arguments = arguments
        self._name = arguments.names[arguments.rank]
        self._worker = Watched(psutil.Process(arguments.parent))
        self._activity = Activity.in_file(arguments.activity)
        engine = psutil.Process(arguments.engine) if arguments.engine else None
        self._observer = Observer(self._activity, self._worker.process, engine)
        self._statuses: dict[int, Status] = {}
        self._clock = Clock()
        self._last_progress = 0.0
        self._has_said_goodbye = False
        self._selector = selectors.DefaultSelector()
        self._selector.register(0, selectors.EVENT_READ)
        self._peers = [_Peer(int(r), socket.socket(fileno=fd)) for r, fd in arguments.peers.items()]
        for peer in self._peers:
            peer.connection.setblocking(False)
            self._selector.register(peer.connection, selectors.EVENT_READ, peer)

    def watch(self) -> None:
        loss = self._await_loss()
        self._send({"loss": loss})
        deadline = time.monotonic() + loss.grace
        while not self._has_ended() and time.monotonic() < deadline:
            time.sleep(TICK_SECONDS / 5)
        if not self._has_ended():
            report(
                f"{loss.what}, so rank {self._arguments.rank} stops too. {loss.advice} Then "
                "start all nodes again."
            )
            self._worker.kill()

    def _await_loss(self) -> Loss:
        next_tick = 0.0
        while True:
            for key, _ in self._selector.select(max(next_tick - self._clock.read(), 0)):
                if loss := (self._hear(key.data) if key.data else self._own_end()):
                    return loss
            if (now := self._clock.read()) >= next_tick:
                next_tick = now + TICK_SECONDS
                if loss := self._own_end() or self._own_fault() or self._overdue(now):
                    return loss

    def _has_ended(self) -> bool:
        os.set_blocking(0, False)
        with suppress(BlockingIOError):
            if not (said := os.read(0, 1)):
                return True
            self._has_said_goodbye = said == GOODBYE
        return self._has_said_goodbye or os.getppid() != self._arguments.parent

    def _own_end(self) -> Loss | None:
        if not self._has_ended():
            return None
        if self._has_said_goodbye:
            return Loss(f"{self._name} has shut down", grace=_GRACE_SECONDS)
        return self._death_of(self._arguments.rank)

    def _death_of(self, rank: int) -> Loss:
        # Ray ends its workers with SIGKILL even when all is well.
        grace = _GRACE_SECONDS if self._arguments.is_on_ray else 0
        return Loss(f"{self._arguments.names[rank]} has died or been cut off", grace=grace)

    def _own_fault(self) -> Loss | None:
        if error := self._activity.step_error.decode(errors="ignore"):
            return Loss(f"{self._name} has failed in a step with {error}", grace=_REPLY_SECONDS)
        with suppress(psutil.Error):
            if self._worker.process.ppid() != self._arguments.starter:
                what = f"{self._name} is orphaned: its server or its engine core has died"
                return Loss(what, grace=_GRACE_SECONDS)
        return None

    def _overdue(self, now: float) -> Loss | None:
        limit = self._arguments.limit
        status = self._statuses[self._arguments.rank] = self._observer.status()
        self._send({"status": status})
        if not limit:
            return None
        if self._worker.seconds_stopped(now) > limit:
            return Loss(f"{self._name} has been stopped for {limit} s", _SEE_SETTING)
        for peer in self._peers:
            if now - peer.heard > limit:
                what = f"{self._arguments.names[peer.rank]} has not answered for {limit} s"
                return Loss(what, "See whether its node is suspended or cut off.")
        knows_all = self._arguments.rank == 0 and len(self._statuses) == len(self._arguments.names)
        stall = stall_among(self._statuses) if knows_all else None
        if stall is None:
            self._last_progress = now
        # Wait two more ticks, so that a stopped or silent rank that causes the stall is named
        # first.
        elif now - self._last_progress > limit + 2 * TICK_SECONDS:
            advice = f"Every rank must make the same collectives in the same order. {_SEE_SETTING}"
            return Loss(f"{stall} for {limit} s", advice)
        return None

    def _hear(self, peer: _Peer) -> Loss | None:
        data = b""
        with suppress(OSError):
            data = peer.connection.recv(2**16)
        if not data:
            return self._death_of(peer.rank)
        peer.heard = self._clock.read()
        *lines, peer.unread = (peer.unread + data).split(b"\n")
        for line in lines:
            # A line is truncated if its reader was suspended for hours.
            with suppress(ValueError):
                message = json.loads(line)
                if "loss" in message:
                    return Loss(*message["loss"])
                self._statuses[peer.rank] = Status(*message["status"])
        return None

    def _send(self, message: dict[str, Any]) -> None:
        line = json.dumps(message).encode() + b"\n"
        for peer in self._peers:
            with suppress(OSError):
                peer.connection.send(line)


if __name__ == "__main__":
    with suppress(psutil.NoSuchProcess):  # the worker has ended already, as its peers now learn
        _Watchdog(WatchdogArguments(**watchdogs.read_arguments())).watch()
