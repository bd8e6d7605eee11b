"""The wire between the ranks of one communicator: gloo, with each call named in a header."""

import json
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple
from uuid import uuid4

import psutil
import torch
import torch.distributed as dist

from vllm_cann.simulator.errors import SimulatorError

_HEADER_BYTES, _LONGEST_TEXT = 1024, 400
_IDLE_SECONDS = 60
_TIMEOUTS = {"HCCL_CONNECT_TIMEOUT": 120, "HCCL_EXEC_TIMEOUT": 1836}  # CANN's defaults


class Parcel(NamedTuple):
    """What one rank has for another in one call."""

    call: str  # for error messages
    terms: str  # what the two ranks must agree on
    data: bytes = b""
    wanted: int | None = None  # bytes from the other rank, if the call fixes that


Outcome = dict[int, bytes] | Exception
_Job = tuple[dict[int, Parcel], Callable[[Outcome], None]]


def new_root() -> str:
    """Where the ranks of a new communicator meet, and under which key."""
    return f"{own_address()} {_server().port} {uuid4().hex}"


class Link:
    """Carries one call at a time, in a thread of its own."""

    def __init__(self, root: str | None, rank: int, size: int, name: str, place: str) -> None:
        """Without a root it reaches no other rank. `place` is where our `Detector` answers."""
        self.rank, self.size, self.name = rank, size, name
        self.key = root or ""  # the same on every rank
        self._gloo = None
        self.places = [place] * size
        if root and size > 1:
            self._gloo, self.places = _connect(root, rank, size, place)
        self.begun = [0] * size  # calls with each rank
        self._posted = self._ended = 0
        self._jobs: SimpleQueue[_Job | None] = SimpleQueue()
        self._current: _Job | None = None
        self._ending = threading.Lock()
        self._broken: SimulatorError | None = None
        self._is_closed = False
        threading.Thread(target=self._serve, name="simulated-hccl", daemon=True).start()

    @property
    def is_broken(self) -> bool:
        return self._broken is not None

    @property
    def backlog(self) -> int:
        """The calls that have been posted and have not ended."""
        return self._posted - self._ended

    @property
    def under_way(self) -> dict[int, Parcel]:
        job = self._current
        return job[0] if job else {}

    def post(self, parcels: dict[int, Parcel], done: Callable[[Outcome], None]) -> None:
        """Trade a parcel with each of these ranks, which may include this one."""
        if self._is_closed:
            return done(SimulatorError("A collective ran after its process group was destroyed"))
        if self._broken:
            return done(self._broken)
        self._posted += 1
        return self._jobs.put((parcels, done))

    def abort(self, error: SimulatorError) -> None:
        """Fail the call that is under way, if any. Its thread stays in gloo, so later ones fail."""
        if job := self._take_current():
            self._broken = error
            job[1](error)

    def close(self) -> None:
        self._is_closed = True
        self._jobs.put(None)

    def _take_current(self) -> _Job | None:
        with self._ending:
            job, self._current = self._current, None
        return job

    def _serve(self) -> None:
        while True:
            try:
                job = self._jobs.get(timeout=_IDLE_SECONDS)
            except Empty:
                continue
            if job is None:
                self._gloo = None
                return
            for peer in job[0]:
                self.begun[peer] += 1
            self._current = job
            outcome: Outcome
            try:
                outcome = self._broken or self._trade(job[0])
            except Exception as error:  # the host raises it at its next wait
                outcome = error
            if self._take_current():
                job[1](outcome)
            self._ended += 1

    def _trade(self, parcels: dict[int, Parcel]) -> dict[int, bytes]:
        """All data is taken in even if the calls differ, so that the ranks stay in step."""
        gloo: Any = self._gloo
        deadline = time.monotonic() + _timeout("HCCL_EXEC_TIMEOUT")
        others = {peer: parcel for peer, parcel in parcels.items() if peer != self.rank}
        pending: list[tuple[int, Any]] = []
        headers, bodies = {}, {}
        for peer, parcel in others.items():
            with self._talking_to(peer, parcel):
                headers[peer] = buffer = bytearray(_HEADER_BYTES)
                pending.append((peer, gloo.recv([_tensor(buffer)], peer, 0)))
                pending.append((peer, gloo.send([_tensor(_header(parcel))], peer, 0)))
        self._await(pending, others, deadline)
        theirs = {peer: json.loads(header) for peer, header in headers.items()}
        for peer, parcel in others.items():
            with self._talking_to(peer, parcel):
                bodies[peer] = buffer = bytearray(theirs[peer]["size"])
                if buffer:
                    pending.append((peer, gloo.recv([_tensor(buffer)], peer, 1)))
                if parcel.data:
                    pending.append((peer, gloo.send([_tensor(bytearray(parcel.data))], peer, 1)))
        self._await(pending, others, deadline)
        for peer, parcel in others.items():
            self._compare(parcel, peer, theirs[peer])
        return {p: bytes(bodies[p]) if p in bodies else parcels[p].data for p in sorted(parcels)}

    def _await(
        self, pending: list[tuple[int, Any]], parcels: dict[int, Parcel], deadline: float
    ) -> None:
        for peer, work in pending:
            with self._talking_to(peer, parcels[peer]):
                work.wait(timedelta(seconds=max(deadline - time.monotonic(), 0.01)))
        pending.clear()

    @contextmanager
    def _talking_to(self, peer: int, parcel: Parcel) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            if "Timed out" in str(error):
                cause = (
                    f"rank {peer} did not within HCCL_EXEC_TIMEOUT "
                    f"({_timeout('HCCL_EXEC_TIMEOUT'):g} s). Every rank of a group must make "
                    "each call, and use its groups in the same order"
                )
            else:
                cause = f"rank {peer} has died, given up or left the group. See its log"
            self._broken = SimulatorError(f"Rank {self.rank} called {parcel.call}, but {cause}.")
            raise self._broken from error

    def _compare(self, mine: Parcel, peer: int, theirs: dict[str, Any]) -> None:
        if (
            mine.terms != theirs["terms"]
            or mine.wanted not in (None, theirs["size"])
            or theirs["wanted"] not in (None, len(mine.data))
        ):
            raise SimulatorError(
                f"Ranks disagree in a group of {self.size}: rank {self.rank} called {mine.call}, "
                f"but rank {peer} called {theirs['call']}. A card would hang or give garbage. "
                "Make the same calls in the same order on every rank."
            )


def _header(parcel: Parcel) -> bytearray:
    fields = {"call": parcel.call[:_LONGEST_TEXT], "terms": parcel.terms}
    text = json.dumps(fields | {"size": len(parcel.data), "wanted": parcel.wanted})
    return bytearray(text.encode().ljust(_HEADER_BYTES))


def _tensor(buffer: bytearray) -> torch.Tensor:
    return torch.frombuffer(buffer, dtype=torch.uint8)


def _timeout(name: str) -> float:
    text = os.environ.get(name, str(_TIMEOUTS[name]))
    if not text.isdecimal():
        raise SimulatorError(f"{name} is {text!r}. Set it to a whole number of seconds.")
    return int(text) or _TIMEOUTS[name]  # 0 is for ever on a card


def _connect(root: str, rank: int, size: int, place: str) -> tuple[Any, list[str]]:
    host, port, key = root.split()
    limit = timedelta(seconds=_timeout("HCCL_CONNECT_TIMEOUT"))
    _timeout("HCCL_EXEC_TIMEOUT")  # refuse a wrong value now
    store, names = None, [f"rank {peer}" for peer in range(size)]
    try:
        store = dist.PrefixStore(key, dist.TCPStore(host, int(port), timeout=limit))
        store.set(names[rank], place)
        store.wait(names, limit)
        places = [store.get(name).decode() for name in names]
        options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
        options._devices, options._threads, options._timeout = [_device()], 1, limit
        return dist.ProcessGroupGloo(store, rank, size, options), places
    except RuntimeError as error:
        is_late = store is not None and isinstance(error, dist.DistStoreError)
        late = [name for name in names if is_late and store and not store.check([name])]
        cause = f"{', '.join(late)} did not come" if late else f"it could not connect ({error})"
        raise SimulatorError(
            f"Rank {rank} of {size} began a group's first call, but {cause} within "
            f"HCCL_CONNECT_TIMEOUT ({limit.seconds} s). Every rank must make the call, and reach "
            f"{host}; between hosts, set HCCL_IF_IP or HCCL_SOCKET_IFNAME."
        ) from error


@cache
def own_address() -> str:
    if address := os.environ.get("HCCL_IF_IP"):
        return address
    for variable in "HCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME":
        if listed := os.environ.get(variable):
            for name, addresses in psutil.net_if_addrs().items():
                found = [a.address for a in addresses if a.family == socket.AF_INET]
                if found and _is_listed(name, listed):
                    return found[0]
            raise SimulatorError(f"{variable}={listed} names no interface with an IPv4 address.")
    return "127.0.0.1"


def _is_listed(interface: str, listed: str) -> bool:
    """HCCL lists prefixes. `=` makes them whole names, and `^` excludes them."""
    names = tuple(listed.lstrip("^=").split(","))
    is_named = interface in names if "=" in listed else interface.startswith(names)
    return is_named != listed.startswith("^")


@cache
def _server() -> dist.TCPStore:
    """Left to itself, a store listens on every interface."""
    listener = socket.create_server((own_address(), 0))
    port, limit = listener.getsockname()[1], timedelta(seconds=_timeout("HCCL_CONNECT_TIMEOUT"))
    return dist.TCPStore(
        own_address(), port, None, True, limit, False, master_listen_fd=listener.detach()
    )


@cache
def _device() -> Any:
    """Each has a thread, so all communicators share one."""
    return dist.ProcessGroupGloo.create_device(hostname=own_address())
