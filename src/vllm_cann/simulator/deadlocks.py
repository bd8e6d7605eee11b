"""Detects ranks that wait for each other in different groups, which hangs a real device.

Each process serves its blocked state on a socket. A process that stays blocked queries its peers,
and their peers in turn. No timeout is involved, so a rank that computes or sleeps is never
reported.
"""

import json
import os
import socket
import threading
import time
from contextlib import suppress
from typing import NamedTuple

import torch.distributed as dist

from vllm_cann.simulator.errors import SimulatorError
from vllm_cann.simulator.links import HcclLink, Message, own_address
from vllm_cann.simulator.streams import Timeline

_POLL_SECONDS = 1
_ANSWER_SECONDS = 2
_MAX_LINE_BYTES = 2**20


class BlockedState(NamedTuple):
    """The state of a process that can do nothing until one of its collectives ends.

    Links are identified by their keys, and processes by their detectors' addresses.
    """

    name: str
    calls: dict[str, str]  # link -> the running call
    calls_started: dict[str, dict[str, int]]  # link -> peer -> calls started with that peer
    peers: dict[str, list[str]]  # link -> the peers of the running call
    blocked_links: list[str]  # links that cannot start a call until a running one ends


class DeadlockDetector:
    """The two threads that serve this process's state and search for a deadlock."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self.links: set[HcclLink] = set()  # guarded by the timeline's lock
        self._listener = socket.create_server((own_address(), 0))
        self.address = "{} {}".format(*self._listener.getsockname())
        for job in self._serve_queries, self._watch:
            threading.Thread(target=job, name="deadlocks", daemon=True).start()

    def _own_state(self) -> BlockedState | None:
        if not self._timeline.lock.acquire(blocking=False):  # the device is busy
            return None
        try:
            links = [link for link in self.links if not link.is_broken]
            calls = {link: link.current_messages for link in links if link.num_pending}
            busy = {link: messages for link, messages in calls.items() if messages}
            if not busy or len(busy) < len(calls) or self._timeline.can_run():
                return None
            is_host_waiting = self._timeline.is_host_waiting()
            return BlockedState(
                name=_own_name(),
                calls={link.key: _describe_call(link, messages) for link, messages in busy.items()},
                calls_started={
                    k.key: dict(zip(k.addresses, k.calls_started, strict=True)) for k in links
                },
                peers={
                    k.key: [k.addresses[peer] for peer in messages] for k, messages in busy.items()
                },
                blocked_links=[
                    link.key
                    for link in links
                    if is_host_waiting or link.num_pending > 1 or self._timeline.has_unsent(link)
                ],
            )
        finally:
            self._timeline.lock.release()

    def _serve_queries(self) -> None:
        while True:
            with suppress(OSError, ValueError), self._listener.accept()[0] as connection:
                connection.settimeout(_ANSWER_SECONDS)
                with connection.makefile("rb") as lines:
                    report = json.loads(lines.readline(_MAX_LINE_BYTES))
                if isinstance(report, str):
                    self._fail(report)
                connection.sendall(json.dumps(self._own_state()).encode() + b"\n")

    def _watch(self) -> None:
        previous_own = None
        previous_stuck = None
        while True:
            time.sleep(_POLL_SECONDS)
            own = self._own_state()
            stuck: dict[str, BlockedState] = {}
            if own and own == previous_own:
                stuck = _deadlocked(self._collect_states(own))
            # Answers arrive at different times. Two equal rounds show that all held at once.
            if self.address in stuck and stuck == previous_stuck:
                report = _deadlock_report(stuck)
                for address in stuck.keys() - {self.address}:
                    _query(address, report)
                self._fail(report)
            previous_own = own
            previous_stuck = stuck

    def _collect_states(self, own: BlockedState) -> dict[str, BlockedState]:
        found = {self.address: own}
        asked = {self.address}
        while unasked := {p for s in found.values() for ps in s.peers.values() for p in ps} - asked:
            asked |= unasked
            found |= {address: answer for address in unasked if (answer := _query(address))}
        return found

    def _fail(self, report: str) -> None:
        with self._timeline.lock:
            for link in self.links:
                link.abort(SimulatorError(report))


def _own_name() -> str:
    return f"rank {dist.get_rank()}" if dist.is_initialized() else f"process {os.getpid()}"


def _describe_call(link: HcclLink, messages: dict[int, Message]) -> str:
    return f"{next(iter(messages.values())).call} on {link.name}"


def _query(address: str, report: str | None = None) -> BlockedState | None:
    host, port = address.split()
    with (
        suppress(OSError, ValueError, TypeError),  # the peer is busy or gone
        socket.create_connection((host, int(port)), _ANSWER_SECONDS) as connection,
        connection.makefile("rb") as lines,
    ):
        connection.sendall(json.dumps(report).encode() + b"\n")
        return BlockedState(*json.loads(lines.readline(_MAX_LINE_BYTES)))
    return None


def _missing_peers(address: str, link: str, states: dict[str, BlockedState]) -> list[str]:
    """The peers that have not started this process's call on the link, and cannot."""
    own = states[address]
    return [
        peer
        for peer in own.peers[link]
        if peer in states
        and link in states[peer].blocked_links
        and states[peer].calls_started[link][address] < own.calls_started[link][peer]
    ]


def _deadlocked(states: dict[str, BlockedState]) -> dict[str, BlockedState]:
    """The largest set of processes in which every running call waits for another member."""
    while True:
        kept = {
            address: state
            for address, state in states.items()
            if all(_missing_peers(address, link, states) for link in state.calls)
        }
        if len(kept) == len(states):
            return kept
        states = kept


def _deadlock_report(stuck: dict[str, BlockedState]) -> str:
    waits = sorted(
        f"{state.name} waits for "
        f"{', '.join(stuck[p].name for p in _missing_peers(address, link, stuck))} in {call}"
        for address, state in stuck.items()
        for link, call in state.calls.items()
    )
    return (
        f"A deadlock: {'; '.join(waits)}. A card would hang. Every rank must use its groups in the "
        "same order."
    )
