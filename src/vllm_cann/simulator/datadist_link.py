"""The transport of an LLMDataDist link: two Unix sockets, one for each rank's reads.

Like a network card, a link accesses memory outside every stream and runs no queued work. A pull
that comes too early therefore gets stale values.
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
_MAX_MESSAGE_BYTES = 2**26

Span = tuple[int, int]  # an address and a size


class DataDistLink:
    """One rank's end of a link.

    The link comes up only if both ranks give the same `signature`. Each rank then receives the
    other's `table` of registered caches.
    """

    def __init__(
        self,
        name: str,
        rank: int,
        signature: Any,
        table: Any,
        timeout: float,
        are_readable: Callable[[list[Span]], bool],
    ) -> None:
        self.peer_table: Any = None  # set once the link is up
        self.has_failed = False
        self._are_readable = are_readable
        self._is_closed = False
        self._sockets = list[socket.socket]()
        self._read_lock = threading.Lock()
        digest = hashlib.sha256(name.encode()).hexdigest()[:32]
        # Not TMPDIR, which two servers may set differently, or too long for a socket.
        self._paths = [f"/tmp/vllm-cann-link-{digest}-{end}" for end in (rank, 1 - rank)]
        arguments = signature, table, time.monotonic() + timeout
        self._thread = threading.Thread(target=self._run, args=arguments, daemon=True)
        self._thread.start()

    def read(self, sources: Sequence[Span], targets: Sequence[int], timeout: float) -> None:
        """Copy the peer's `sources` to `targets`. An `OSError` leaves the link closed."""
        with self._read_lock:
            try:
                self._outgoing.settimeout(timeout)
                _send(self._outgoing, sources)
                for target, (_, size) in zip(targets, sources, strict=True):
                    _receive_into(self._outgoing, _memory(target, size))
            except OSError:
                self._shut_down()
                raise

    def close(self) -> None:
        self._shut_down()
        self._thread.join(1)

    def _shut_down(self) -> None:
        self._is_closed = True
        for sock in self._sockets:
            with suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)

    def _run(self, signature: Any, table: Any, deadline: float) -> None:
        with suppress(OSError, ValueError), ExitStack() as stack:
            incoming = self._connect(stack, deadline)
            _send(self._outgoing, [signature, table])
            peer_signature, peer_table = _receive(incoming)
            if peer_signature == signature:
                self.peer_table = peer_table
                incoming.settimeout(None)  # an idle link is fine; closing it ends the wait
                self._serve(incoming)
        self.has_failed = self.peer_table is None  # a peer's death shows only in a pull

    def _connect(self, stack: ExitStack, deadline: float) -> socket.socket:
        def register(sock: socket.socket) -> socket.socket:
            self._sockets.append(stack.enter_context(sock))
            if self._is_closed or time.monotonic() > deadline:
                raise TimeoutError
            sock.settimeout(max(_RETRY_SECONDS, deadline - time.monotonic()))
            return sock

        listener, self._outgoing = (register(socket.socket(socket.AF_UNIX)) for _ in range(2))
        listener.bind(self._paths[0])
        try:
            listener.listen()
            while self._outgoing.connect_ex(self._paths[1]):
                if self._is_closed or time.monotonic() > deadline:
                    raise TimeoutError
                time.sleep(_RETRY_SECONDS)
            incoming = register(listener.accept()[0])
        finally:
            Path(self._paths[0]).unlink()
        for sock in incoming, self._outgoing:  # any user can create sockets in /tmp
            peer = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            if struct.unpack("iII", peer)[1] != os.geteuid():
                raise PermissionError
        return incoming

    def _serve(self, incoming: socket.socket) -> None:
        while self._are_readable(spans := _receive(incoming)):
            for start, size in spans:
                incoming.sendall(_memory(start, size))


def _memory(start: int, size: int) -> memoryview:
    return memoryview((ctypes.c_char * size).from_address(start)).cast("B")


def _send(sock: socket.socket, message: Any) -> None:
    body = json.dumps(message).encode()
    sock.sendall(len(body).to_bytes(4) + body)


def _receive(sock: socket.socket) -> Any:
    _receive_into(sock, memoryview(header := bytearray(4)))
    _receive_into(
        sock, memoryview(body := bytearray(min(int.from_bytes(header), _MAX_MESSAGE_BYTES)))
    )
    return json.loads(body)


def _receive_into(sock: socket.socket, buffer: memoryview) -> None:
    while buffer:
        if not (size := sock.recv_into(buffer)):
            raise ConnectionResetError("the peer has died or unlinked")
        buffer = buffer[size:]
