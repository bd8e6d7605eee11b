"""The side channel's framing: four bytes of length, then msgpack, over TCP.

Every connection starts with the handshake, and every wait has a timeout.
"""

import os
import socket
import socketserver
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, Self, TypeVar

import msgspec

from vllm_cann.config.api_keys import NO_KEY, Secrets
from vllm_cann.errors import LaunchError
from vllm_cann.transfer import handshake
from vllm_cann.transfer.protocol import (
    VERSION,
    Ack,
    Address,
    Challenge,
    Hello,
    Message,
    Proof,
    Refusal,
)

MOST_BYTES = 2**25  # limit on one message
_PIECE = 2**20  # memory is allocated as a message arrives, not for its declared length
_MOST_BUFFERS = os.sysconf("SC_IOV_MAX")

T = TypeVar("T", bound=Message)


class TransferError(Exception):
    """One request's transfer has failed. The message says why."""


class Channel:
    """A blocking TCP connection that carries messages and raw bytes."""

    def __init__(self, link: socket.socket, peer: Address, seconds: float) -> None:
        """`seconds` is how long the peer may be silent or unreachable."""
        self.link = link
        self.peer = peer
        # Use the kernel's timeouts. With Python's, each call would return after a few packets.
        link.setblocking(True)
        self.set_read_timeout(seconds)
        link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in (
            (socket.TCP_NODELAY, 1),
            (socket.TCP_KEEPIDLE, max(1, min(int(seconds / 2), 600))),
            (socket.TCP_KEEPINTVL, 1),
            (socket.TCP_USER_TIMEOUT, int(1000 * seconds)),
        ):
            link.setsockopt(socket.IPPROTO_TCP, option, value)

    @classmethod
    def connect(cls, peer: Address, seconds: float, secrets: Secrets = NO_KEY) -> Self:
        try:
            channel = cls(socket.create_connection(peer, seconds), peer, seconds)
        except (OSError, ValueError) as error:
            raise TransferError(f"{peer} cannot be reached ({error})") from None
        try:
            channel.shake_hands(secrets)
        except TransferError as error:
            channel.link.close()
            raise TransferError(f"{peer} has not proved itself a peer: {error}") from None
        return channel

    def shake_hands(self, secrets: Secrets) -> None:
        """Run the handshake as the caller."""
        challenge = self.ask(Hello(VERSION), Challenge, handshake.MOST_BYTES)
        caller = handshake.Caller(secrets, self.peer, challenge)
        if not caller.accepts(self.ask(caller.proof, Proof, handshake.MOST_BYTES)):
            raise TransferError("it does not have this server's API key")

    def set_read_timeout(self, seconds: float) -> None:
        """Change how long the peer may be silent. The timeout for an unreachable peer stays."""
        self._seconds = seconds
        limit = struct.pack("ll", int(seconds), int(seconds % 1 * 1e6))
        for option in socket.SO_RCVTIMEO, socket.SO_SNDTIMEO:
            self.link.setsockopt(socket.SOL_SOCKET, option, limit)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.link.close()

    def ask(self, message: Message, kind: type[T], most_bytes: int = MOST_BYTES) -> T:
        self.send(message)
        reply: T | Refusal = self.receive(kind | Refusal, most_bytes)
        if isinstance(reply, Refusal):
            raise TransferError(f"{self.peer} answers that {reply.reason}")
        return reply

    def send(self, message: Message) -> None:
        self.send_bytes([memoryview(framed(message))])

    def receive(self, kinds: Any, most_bytes: int = MOST_BYTES) -> Any:
        self.receive_bytes([memoryview(header := bytearray(4))])
        if not 0 < (size := int.from_bytes(header)) <= most_bytes:
            raise TransferError(
                f"{self.peer} sent a message of {size} bytes, not 1 to {most_bytes}"
            )
        body = bytearray()
        while len(body) < size:
            self.receive_bytes([memoryview(piece := bytearray(min(size - len(body), _PIECE)))])
            body += piece
        try:
            return _decoder(kinds).decode(body)
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            raise TransferError(f"{self.peer} sent a malformed message ({error!s:.200})") from None

    def send_bytes(self, buffers: Sequence[memoryview]) -> None:
        self._pump(buffers, self.link.sendmsg)

    def receive_bytes(self, buffers: Sequence[memoryview]) -> None:
        self._pump(buffers, lambda some: self.link.recvmsg_into(some, 0, socket.MSG_WAITALL)[0])

    def _pump(self, buffers: Sequence[memoryview], move: Callable[[Any], int]) -> None:
        left = list(buffers)
        at = 0
        while at < len(left):
            with self._explaining():
                moved = move(left[at : at + _MOST_BUFFERS])
            if not moved:
                raise TransferError(f"{self.peer} has closed the connection")
            while at < len(left) and moved >= len(left[at]):
                moved, at = moved - len(left[at]), at + 1
            if moved:
                left[at] = left[at][moved:]

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except BlockingIOError:
            raise TransferError(f"{self.peer} has been silent for {self._seconds:g} s") from None
        except OSError as error:
            raise TransferError(f"the connection to {self.peer} broke ({error})") from None


def framed(message: Message) -> bytes:
    body = msgspec.msgpack.encode(message)
    return len(body).to_bytes(4) + body


@cache
def _decoder(kinds: Any) -> msgspec.msgpack.Decoder[Any]:
    return msgspec.msgpack.Decoder(kinds)


def tell(peer: Address, message: Message, seconds: float, secrets: Secrets) -> None:
    """Connect, send one message and wait for `Ack`."""
    with Channel.connect(peer, seconds, secrets) as channel:
        channel.ask(message, Ack)


class Listener(socketserver.ThreadingTCPServer):
    """A TCP server that calls `serve` in a thread for each authenticated connection.

    A `TransferError` from `serve` is sent to the peer as a `Refusal`, and ends the connection.
    """

    allow_reuse_address = daemon_threads = True
    block_on_close = False
    request_queue_size = 1024

    def __init__(
        self,
        host: str,
        port: int,
        seconds: float,
        serve: Callable[[Channel], None],
        secrets: Secrets = NO_KEY,
    ) -> None:
        self._seconds = seconds
        self._serve = serve
        self._secrets = secrets
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            super().__init__((host, port), socketserver.BaseRequestHandler)
        except OSError as error:
            raise LaunchError(
                f"The KV connector cannot listen on port {port} of {host}: {error.strerror}. Give "
                "each server its own kv_port (for LLMDataDist, VLLM_ASCEND_LLMDD_RPC_PORT), and "
                "set VLLM_HOST_IP to an address of this host."
            ) from None
        self.address = Address(host, self.socket.getsockname()[1])
        threading.Thread(target=self.serve_forever, name="kv-listener", daemon=True).start()

    def finish_request(self, request: Any, client_address: Any) -> None:
        channel = Channel(request, Address(*client_address[:2]), self._seconds)
        try:
            self._admit(channel)
            self._serve(channel)
        except TransferError as error:
            with suppress(TransferError):
                channel.send(Refusal(str(error)))

    def _admit(self, channel: Channel) -> None:
        responder = handshake.Responder(self._secrets, self.address)
        while responder.expected:
            reply = responder.reply(channel.receive(responder.expected, handshake.MOST_BYTES))
            if isinstance(reply, Refusal):
                raise TransferError(reply.reason)
            channel.send(reply)

    def close(self) -> None:
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)  # wakes `serve_forever` before its next poll
        self.shutdown()
        self.server_close()
