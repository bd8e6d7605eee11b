"""The transport between the ranks of a communicator: gloo, with a header for each call."""

import json
import os
import re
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

_HEADER_BYTES = 1024
_MAX_CALL_CHARS = 400
_IDLE_SECONDS = 60
_TIMEOUTS = {"HCCL_CONNECT_TIMEOUT": 120, "HCCL_EXEC_TIMEOUT": 1836}  # CANN's defaults


class Message(NamedTuple):
    """The data that one rank sends to another in one collective."""

    call: str  # for error messages
    signature: str  # what the two ranks must agree on
    data: bytes = b""
    expected_size: int | None = None  # bytes to receive, if the call fixes that


Outcome = dict[int, bytes] | Exception
_Job = tuple[dict[int, Message], Callable[[Outcome], None]]


def new_root() -> str:
    """A new communicator's root info: the address of the rendezvous store, and a key."""
    return f"{own_address()} {_server().port} {uuid4().hex}"


class HcclLink:
    """One rank's connection to a communicator. Its thread runs one call at a time."""

    def __init__(
        self, root: str | None, rank: int, size: int, name: str, detector_address: str
    ) -> None:
        """Without a `root`, the link connects to no other rank."""
        self.rank = rank
        self.size = size
        self.name = name
        self.key = root or ""  # the same on every rank
        self._gloo = None
        self.addresses = [detector_address] * size
        if root and size > 1:
            self._gloo, self.addresses = _connect(root, rank, size, detector_address)
        self.calls_started = [0] * size  # by peer
        self._posted = self._ended = 0
        self._jobs: SimpleQueue[_Job | None] = SimpleQueue()
        self._current: _Job | None = None
        self._current_lock = threading.Lock()
        self._error: SimulatorError | None = None
        self._is_closed = False
        threading.Thread(target=self._serve, name="simulated-hccl", daemon=True).start()

    @property
    def is_broken(self) -> bool:
        return self._error is not None

    @property
    def num_pending(self) -> int:
        """The number of calls that have been posted and have not ended."""
        return self._posted - self._ended

    @property
    def current_messages(self) -> dict[int, Message]:
        job = self._current
        return job[0] if job else {}

    def post(self, messages: dict[int, Message], done: Callable[[Outcome], None]) -> None:
        """Queue an exchange of messages with the given ranks, which may include this rank."""
        if self._is_closed:
            return done(SimulatorError("A collective ran after its process group was destroyed"))
        if self._error:
            return done(self._error)
        self._posted += 1
        return self._jobs.put((messages, done))

    def abort(self, error: SimulatorError) -> None:
        """Fail the running call, if any. The thread stays in gloo, so later calls fail too."""
        if job := self._take_current():
            self._error = error
            job[1](error)

    def close(self) -> None:
        self._is_closed = True
        self._jobs.put(None)

    def _take_current(self) -> _Job | None:
        with self._current_lock:
            job = self._current
            self._current = None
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
                self.calls_started[peer] += 1
            self._current = job
            outcome: Outcome
            try:
                outcome = self._error or self._exchange(job[0])
            except Exception as error:  # raised at the host's next sync
                outcome = error
            if self._take_current():
                job[1](outcome)
            self._ended += 1

    def _exchange(self, messages: dict[int, Message]) -> dict[int, bytes]:
        """Receive all data even if the ranks' calls differ, so that the ranks stay in step."""
        gloo: Any = self._gloo
        deadline = time.monotonic() + _timeout("HCCL_EXEC_TIMEOUT")
        outgoing = {peer: message for peer, message in messages.items() if peer != self.rank}
        pending: list[tuple[int, Any]] = []
        headers = {}
        bodies = {}
        for peer, message in outgoing.items():
            with self._explain_failure(peer, message):
                headers[peer] = buffer = bytearray(_HEADER_BYTES)
                pending.append((peer, gloo.recv([_tensor(buffer)], peer, 0)))
                pending.append((peer, gloo.send([_tensor(_header(message))], peer, 0)))
        self._await(pending, outgoing, deadline)
        peer_headers = {peer: json.loads(header) for peer, header in headers.items()}
        for peer, message in outgoing.items():
            with self._explain_failure(peer, message):
                bodies[peer] = buffer = bytearray(peer_headers[peer]["size"])
                if buffer:
                    pending.append((peer, gloo.recv([_tensor(buffer)], peer, 1)))
                if message.data:
                    pending.append((peer, gloo.send([_tensor(bytearray(message.data))], peer, 1)))
        self._await(pending, outgoing, deadline)
        for peer, message in outgoing.items():
            self._check_same_call(message, peer, peer_headers[peer])
        return {p: bytes(bodies[p]) if p in bodies else messages[p].data for p in sorted(messages)}

    def _await(
        self, pending: list[tuple[int, Any]], messages: dict[int, Message], deadline: float
    ) -> None:
        for peer, work in pending:
            with self._explain_failure(peer, messages[peer]):
                work.wait(timedelta(seconds=max(deadline - time.monotonic(), 0.01)))
        pending.clear()

    @contextmanager
    def _explain_failure(self, peer: int, message: Message) -> Iterator[None]:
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
            self._error = SimulatorError(f"Rank {self.rank} called {message.call}, but {cause}.")
            raise self._error from error

    def _check_same_call(self, message: Message, peer: int, peer_header: dict[str, Any]) -> None:
        if (
            message.signature != peer_header["signature"]
            or message.expected_size not in (None, peer_header["size"])
            or peer_header["expected_size"] not in (None, len(message.data))
        ):
            raise SimulatorError(
                f"Ranks disagree in a group of {self.size}: rank {self.rank} called "
                f"{message.call}, but rank {peer} called {peer_header['call']}. A card would hang "
                "or give garbage. Make the same calls in the same order on every rank."
            )


def _header(message: Message) -> bytearray:
    fields = {"call": message.call[:_MAX_CALL_CHARS], "signature": message.signature}
    text = json.dumps(fields | {"size": len(message.data), "expected_size": message.expected_size})
    return bytearray(text.encode().ljust(_HEADER_BYTES))


def _tensor(buffer: bytearray) -> torch.Tensor:
    return torch.frombuffer(buffer, dtype=torch.uint8)


def _timeout(name: str) -> float:
    text = os.environ.get(name, str(_TIMEOUTS[name]))
    is_aiv = os.environ.get("HCCL_OP_EXPANSION_MODE") == "AIV"
    if is_aiv and name == "HCCL_EXEC_TIMEOUT" and re.fullmatch(r"\d+\.\d\d?", text):
        return float(text) or _TIMEOUTS[name]
    if not text.isdecimal():
        raise SimulatorError(f"{name} is {text!r}. Set it to a whole number of seconds.")
    return int(text) or _TIMEOUTS[name]  # 0 means no limit on a real device


def _connect(root: str, rank: int, size: int, detector_address: str) -> tuple[Any, list[str]]:
    host, port, key = root.split()
    limit = timedelta(seconds=_timeout("HCCL_CONNECT_TIMEOUT"))
    _timeout("HCCL_EXEC_TIMEOUT")  # refuse a wrong value now
    store = None
    names = [f"rank {peer}" for peer in range(size)]
    try:
        store = dist.PrefixStore(key, dist.TCPStore(host, int(port), timeout=limit))
        store.set(names[rank], detector_address)
        store.wait(names, limit)
        addresses = [store.get(name).decode() for name in names]
        options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
        options._devices = [_device()]
        options._threads = 1
        options._timeout = limit
        return dist.ProcessGroupGloo(store, rank, size, options), addresses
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
    """Match an interface against HCCL's list of prefixes. `=` means whole names; `^` excludes."""
    names = tuple(listed.lstrip("^=").split(","))
    is_named = interface in names if "=" in listed else interface.startswith(names)
    return is_named != listed.startswith("^")


@cache
def _server() -> dist.TCPStore:
    """The rendezvous store. It gets its own socket, or it would listen on every interface."""
    listener = socket.create_server((own_address(), 0))
    port = listener.getsockname()[1]
    limit = timedelta(seconds=_timeout("HCCL_CONNECT_TIMEOUT"))
    return dist.TCPStore(
        own_address(), port, None, True, limit, False, master_listen_fd=listener.detach()
    )


@cache
def _device() -> Any:
    """The gloo device that all communicators share, because each device starts a thread."""
    return dist.ProcessGroupGloo.create_device(hostname=own_address())
