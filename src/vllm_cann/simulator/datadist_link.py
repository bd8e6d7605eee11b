"""The wire of one LLMDataDist link: a Unix socket each way, on which a rank reads its peer.

Like a network card, it reads and writes outside every stream, and runs no queued work. So a pull
that comes too early gets stale values.
"""

import ctypes
import hashlib
import json
import os
import socket
import struct
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

_RETRY_SECONDS = 0.02
_MOST_MESSAGE_BYTES = 2**26

Span = tuple[int, int]  # an address and a size


class Link:
    """`terms` must be the same on both ranks. Each learns the other's `table`."""

    def __init__(
        self,
        name: str,
        rank: int,
        terms: Any,
        table: Any,
        seconds: float,
        are_readable: Callable[[list[Span]], bool],
    ) -> None:
        self.peer_table: Any = None  # once it is ready
        self.has_failed = False
        self._are_readable, self._is_closed = are_readable, False
        self._sockets, self._turn = list[socket.socket](), threading.Lock()
        digest = hashlib.sha256(name.encode()).hexdigest()[:32]
        # Not TMPDIR, which two servers may set differently, or too long for a socket.
        self._names = [f"/tmp/vllm-cann-link-{digest}-{end}" for end in (rank, 1 - rank)]
        arguments = terms, table, time.monotonic() + seconds
        self._thread = threading.Thread(target=self._run, args=arguments, daemon=True)
        self._thread.start()

    def read(self, sources: Sequence[Span], targets: Sequence[int], seconds: float) -> None:
        """Raises `OSError`, after which the link is of no use."""
        with self._turn:
            try:
                self._out.settimeout(seconds)
                _send(self._out, sources)
                for target, (_, size) in zip(targets, sources, strict=True):
                    _fill(self._out, _memory(target, size))
            except OSError:
                self._cut()
                raise

    def close(self) -> None:
        self._cut()
        self._thread.join(1)

    def _cut(self) -> None:
        self._is_closed = True
        for one in self._sockets:
            with suppress(OSError):
                one.shutdown(socket.SHUT_RDWR)

    def _run(self, terms: Any, table: Any, deadline: float) -> None:
        with suppress(OSError, ValueError), ExitStack() as stack:
            incoming = self._meet(stack, deadline)
            _send(self._out, [terms, table])
            their_terms, their_table = _receive(incoming)
            if their_terms == terms:
                self.peer_table = their_table
                incoming.settimeout(None)  # a link may be idle; closing either end wakes this
                self._serve(incoming)
        self.has_failed = self.peer_table is None  # a peer's death shows only in a pull

    def _meet(self, stack: ExitStack, deadline: float) -> socket.socket:
        def keep(one: socket.socket) -> socket.socket:
            self._sockets.append(stack.enter_context(one))
            if self._is_closed or time.monotonic() > deadline:
                raise TimeoutError
            one.settimeout(max(_RETRY_SECONDS, deadline - time.monotonic()))
            return one

        listener, self._out = (keep(socket.socket(socket.AF_UNIX)) for _ in range(2))
        listener.bind(self._names[0])
        try:
            listener.listen()
            while self._out.connect_ex(self._names[1]):
                if self._is_closed or time.monotonic() > deadline:
                    raise TimeoutError
                time.sleep(_RETRY_SECONDS)
            incoming = keep(listener.accept()[0])
        finally:
            Path(self._names[0]).unlink()
        for one in incoming, self._out:  # the folder is everyone's
            peer = one.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            if struct.unpack("iII", peer)[1] != os.geteuid():
                raise PermissionError
        return incoming

    def _serve(self, incoming: socket.socket) -> None:
        while self._are_readable(spans := _receive(incoming)):
            for start, size in spans:
                incoming.sendall(_memory(start, size))


def _memory(start: int, size: int) -> memoryview:
    return memoryview((ctypes.c_char * size).from_address(start)).cast("B")


def _send(link: socket.socket, message: Any) -> None:
    body = json.dumps(message).encode()
    link.sendall(len(body).to_bytes(4) + body)


def _receive(link: socket.socket) -> Any:
    _fill(link, memoryview(header := bytearray(4)))
    _fill(link, memoryview(body := bytearray(min(int.from_bytes(header), _MOST_MESSAGE_BYTES))))
    return json.loads(body)


def _fill(link: socket.socket, buffer: memoryview) -> None:
    while buffer:
        if not (size := link.recv_into(buffer)):
            raise ConnectionResetError("the peer has died or unlinked")
        buffer = buffer[size:]
