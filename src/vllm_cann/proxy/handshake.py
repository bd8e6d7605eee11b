"""The handshake by which a decoder authenticates the proxy before it sends an HTTP request."""

import asyncio
from collections.abc import Callable
from typing import cast

import msgspec

from vllm_cann.transfer.handshake import MOST_BYTES, Responder
from vllm_cann.transfer.protocol import Refusal
from vllm_cann.transfer.wire import framed

_SECONDS = 75  # timeout for a connection's first bytes, or for its whole handshake


class HandshakeProtocol(asyncio.Protocol):
    """The first protocol of each connection. It answers a handshake, if there is one, and then
    hands over to the HTTP server. A handshake starts with a zero byte, which HTTP cannot."""

    def __init__(
        self, http: Callable[[], asyncio.Protocol], responder: Callable[[], Responder]
    ) -> None:
        self._new_http = http
        self._new_responder = responder
        self._responder: Responder | None = None
        self._received = bytearray()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._link = cast(asyncio.Transport, transport)
        self._timer = asyncio.get_running_loop().call_later(_SECONDS, self._link.abort)

    def connection_lost(self, error: Exception | None) -> None:
        self._timer.cancel()

    def data_received(self, data: bytes) -> None:
        if self._responder is None:
            if data[0]:
                self._hand_over().data_received(data)
                return
            self._responder = self._new_responder()
        self._received += data
        size = int.from_bytes(self._received[:4])
        if size > MOST_BYTES:
            self._link.abort()
        elif len(self._received) >= 4 + size:
            self._answer(self._responder, self._received[4:])
            self._received.clear()

    def _answer(self, responder: Responder, body: bytearray) -> None:
        try:
            reply = responder.reply(msgspec.msgpack.decode(body, type=responder.expected))
        except (msgspec.DecodeError, ValueError, RecursionError):
            reply = Refusal("the handshake is malformed")
        self._link.write(framed(reply))
        if isinstance(reply, Refusal):
            self._link.close()
        elif responder.expected is None:
            self._hand_over()

    def _hand_over(self) -> asyncio.Protocol:
        self._timer.cancel()
        http = self._new_http()
        self._link.set_protocol(http)
        http.connection_made(self._link)
        return http
