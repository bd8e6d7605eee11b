"""A transport with nothing on top: one buffer, read in one call. For `benchmarks.transfer`."""

import os
import socket
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

_PORT = 7000


def _engine(host: str, buffer: NDArray[np.uint8]) -> Any:
    from mooncake.engine import TransferEngine

    engine = TransferEngine()
    assert engine.initialize(host, "P2PHANDSHAKE", "tcp", "") == 0
    assert engine.register_memory(buffer.ctypes.data, len(buffer)) == 0
    return engine


def serve(transport: str, host: str, buffer: NDArray[np.uint8]) -> None:
    listener = socket.create_server((host, _PORT))
    engine = _engine(host, buffer) if transport == "mooncake" else None
    print(flush=True)
    link, _ = listener.accept()
    if engine:
        link.sendall(f"{engine.get_rpc_port()} {buffer.ctypes.data}".encode())
    while link.recv(1):
        link.sendall(buffer)


def reader(transport: str, host: str, peer: str, buffer: NDArray[np.uint8]) -> Callable[[], bool]:
    link = socket.create_connection((peer, _PORT), 60)
    link.settimeout(None)  # or Python would return after each few packets
    if transport == "tcp":
        return lambda: link.send(b"?") and link.recv_into(buffer, 0, socket.MSG_WAITALL)
    engine, (port, address) = _engine(host, buffer), map(int, link.recv(100).split())
    places = f"{peer}:{port}", buffer.ctypes.data, address, len(buffer)
    return lambda: link and engine.transfer_sync_read(*places) == 0


def main() -> None:
    """With a peer, it reads once for each line of input and prints the seconds."""
    transport, size, host, *peer = sys.argv[1:]
    buffer = np.full(int(size), not peer, np.uint8)
    if not peer:
        return serve(transport, host, buffer)
    read = reader(transport, host, *peer, buffer)
    for _ in sys.stdin:
        start = time.perf_counter()
        is_read = read()
        seconds = time.perf_counter() - start
        assert is_read and buffer[-1]
        print(seconds, flush=True)
    return os._exit(0)


if __name__ == "__main__":
    main()
