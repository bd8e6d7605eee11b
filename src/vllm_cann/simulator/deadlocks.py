"""Finding ranks that wait for each other in different groups, where a card would hang.

Each process tells whoever asks what it waits for. One that has waited for a while asks its peers,
and theirs. No time limit decides: a rank that computes or sleeps is never part of a deadlock.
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
from vllm_cann.simulator.links import Link, Parcel, own_address
from vllm_cann.simulator.streams import Timeline

_PAUSE_SECONDS = 1
_ANSWER_SECONDS = 2
_LONGEST_LINE = 2**20


class Standstill(NamedTuple):
    """A process that can do nothing until one of its collectives ends. Links go by their keys, and
    processes by the places at which they answer."""

    name: str
    calls: dict[str, str]  # under way, by link
    begun: dict[str, dict[str, int]]  # by link and peer, the calls that it has begun with that peer
    peers: dict[str, list[str]]  # of the calls under way
    held: list[str]  # the links on which it cannot begin another call before then


class Detector:
    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self.links: set[Link] = set()  # under the timeline's lock
        self._listener = socket.create_server((own_address(), 0))
        self.place = "{} {}".format(*self._listener.getsockname())
        for job in self._answer, self._search:
            threading.Thread(target=job, name="deadlocks", daemon=True).start()

    def _own(self) -> Standstill | None:
        if not self._timeline.lock.acquire(blocking=False):  # the device is at work
            return None
        try:
            links = [link for link in self.links if not link.is_broken]
            calls = {link: link.under_way for link in links if link.backlog}
            busy = {link: parcels for link, parcels in calls.items() if parcels}
            if not busy or len(busy) < len(calls) or self._timeline.can_run():
                return None
            is_host_waiting = self._timeline.is_host_waiting()
            return Standstill(
                name=_own_name(),
                calls={link.key: _call_on(link, parcels) for link, parcels in busy.items()},
                begun={k.key: dict(zip(k.places, k.begun, strict=True)) for k in links},
                peers={k.key: [k.places[peer] for peer in parcels] for k, parcels in busy.items()},
                held=[
                    link.key
                    for link in links
                    if is_host_waiting or link.backlog > 1 or self._timeline.has_unsent(link)
                ],
            )
        finally:
            self._timeline.lock.release()

    def _answer(self) -> None:
        while True:
            with suppress(OSError, ValueError), self._listener.accept()[0] as connection:
                connection.settimeout(_ANSWER_SECONDS)
                with connection.makefile("rb") as lines:
                    verdict = json.loads(lines.readline(_LONGEST_LINE))
                if isinstance(verdict, str):
                    self._fail(verdict)
                connection.sendall(json.dumps(self._own()).encode() + b"\n")

    def _search(self) -> None:
        earlier_own = None
        earlier_all = None
        while True:
            time.sleep(_PAUSE_SECONDS)
            own = self._own()
            stuck: dict[str, Standstill] = {}
            if own and own == earlier_own:
                stuck = _stuck(self._survey(own))
            # Answers come at different times. Two equal rounds show that all held at once.
            if self.place in stuck and stuck == earlier_all:
                verdict = _verdict(stuck)
                for place in stuck.keys() - {self.place}:
                    _ask(place, verdict)
                self._fail(verdict)
            earlier_own = own
            earlier_all = stuck

    def _survey(self, own: Standstill) -> dict[str, Standstill]:
        found = {self.place: own}
        asked = {self.place}
        while fresh := {p for s in found.values() for ps in s.peers.values() for p in ps} - asked:
            asked |= fresh
            found |= {place: answer for place in fresh if (answer := _ask(place))}
        return found

    def _fail(self, verdict: str) -> None:
        with self._timeline.lock:
            for link in self.links:
                link.abort(SimulatorError(verdict))


def _own_name() -> str:
    return f"rank {dist.get_rank()}" if dist.is_initialized() else f"process {os.getpid()}"


def _call_on(link: Link, parcels: dict[int, Parcel]) -> str:
    return f"{next(iter(parcels.values())).call} on {link.name}"


def _ask(place: str, verdict: str | None = None) -> Standstill | None:
    host, port = place.split()
    with (
        suppress(OSError, ValueError, TypeError),  # it is at work, or gone
        socket.create_connection((host, int(port)), _ANSWER_SECONDS) as connection,
        connection.makefile("rb") as lines,
    ):
        connection.sendall(json.dumps(verdict).encode() + b"\n")
        return Standstill(*json.loads(lines.readline(_LONGEST_LINE)))
    return None


def _absent(place: str, link: str, among: dict[str, Standstill]) -> list[str]:
    """The peers that have not begun this process's call on the link, and cannot."""
    own = among[place]
    return [
        peer
        for peer in own.peers[link]
        if peer in among
        and link in among[peer].held
        and among[peer].begun[link][place] < own.begun[link][peer]
    ]


def _stuck(among: dict[str, Standstill]) -> dict[str, Standstill]:
    """The largest set in which every call under way lacks another member."""
    while True:
        kept = {
            place: one
            for place, one in among.items()
            if all(_absent(place, link, among) for link in one.calls)
        }
        if len(kept) == len(among):
            return kept
        among = kept


def _verdict(stuck: dict[str, Standstill]) -> str:
    waits = sorted(
        f"{one.name} waits for {', '.join(stuck[p].name for p in _absent(place, link, stuck))} "
        f"in {call}"
        for place, one in stuck.items()
        for link, call in one.calls.items()
    )
    return (
        f"A deadlock: {'; '.join(waits)}. A card would hang. Every rank must use its groups in the "
        "same order."
    )
