"""One client's request, on its way through a prefiller and a decoder."""

import asyncio
import logging
import secrets
import time
import uuid
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import msgspec
from aiohttp import ClientResponse, web

from vllm_cann.config.api_keys import secrets_for
from vllm_cann.proxy.instances import Failure, Instance, InstancePool
from vllm_cann.proxy.metrics import Metrics
from vllm_cann.proxy.options import Options
from vllm_cann.proxy.releases import Lease, Releases
from vllm_cann.proxy.replies import (
    JSON,
    EarlyReply,
    copy_of,
    error_body,
    headers_of,
    refusal,
)
from vllm_cann.proxy.request_body import KV, RequestBody, decode
from vllm_cann.transfer.protocol import Address, Name

logger = logging.getLogger(__name__)

CLIENT_GONE = 499  # as nginx counts it
_HELD_SHARE = 0.3  # of a prompt's cost, which stays with the prefiller until the decoder has begun
_NEVER_WAITING_BYTES = 2**12  # below the level at which a paused connection goes on
_TO_PREFILL = {"do_remote_decode": True, "do_remote_prefill": False}
_TO_DECODE = {"do_remote_decode": False, "do_remote_prefill": True}

Params = dict[str, Any]


@dataclass(frozen=True)
class ProxyState:
    """What all trips share."""

    options: Options
    metrics: Metrics
    prefillers: InstancePool
    decoders: InstancePool
    metaserver: str | None
    releases: Releases = field(default_factory=Releases)
    trips: dict[str, "ProxiedRequest"] = field(
        default_factory=dict
    )  # by the secret of their decoder


class _Post(msgspec.Struct):
    remote_request_id: Name
    token_ids: list[int] = []


class _Answer(msgspec.Struct):
    kv_transfer_params: Params | None = None


class ProxiedRequest:
    def __init__(
        self, fleet: ProxyState, client: web.Request, order: RequestBody, headers: dict[str, str]
    ):
        self._fleet, self._client, self._order, self._headers = fleet, client, order, headers
        self._ticket, self._started = str(uuid.uuid4()), time.monotonic()
        # The servers accept this request, so they have its key or none.
        self.secrets = secrets_for({bearer_key(headers.get("authorization", "")), ""})
        self._offer: Params | None = None  # from a prefiller that went first
        self._needs_prefill = order.can_be_split and not fleet.options.layerwise
        self._prefills: dict[str, asyncio.Task[Params | None]] = {}  # that the decoder asked for
        self._holds: list[Lease] = []
        self._held_load = ExitStack()
        self._stream: web.StreamResponse | None = None
        self.status: int | None = None  # unless it is the response's

    async def run(self) -> web.StreamResponse:
        fleet = self._fleet
        try:
            if not self._order.can_be_split:
                fleet.metrics.alone.labels("cannot_be_split").inc()
            if fleet.decoders.candidates():
                await self._prefill_first()  # before the choice of a decoder, whose load may change
            return await fleet.decoders.attempt(self._decode)
        except Failure as failure:
            logger.error("Request %s has failed: %s.", self._ticket, failure)
            if failure.answer is not None:
                return failure.answer
            raise refusal(503, f"The request has failed: {failure}.") from None
        finally:
            # Even a decoder that has answered well may have recomputed what it could not reach.
            self._held_load.close()
            for hold in self._holds:
                fleet.releases.send(hold)

    async def prefill_for_decoder(self, body: bytearray) -> Params:
        """Its prompts and samples post one by one, and share a prefill."""
        post, params = decode(body, _Post), decode(body, Params) | {"token_ids": []}
        ticket = post.remote_request_id if post.token_ids else self._ticket
        if not (ticket.isascii() and ticket.isprintable()):
            raise refusal(400, "remote_request_id must be printable ASCII.")
        if (task := self._prefills.get(ticket)) is None:
            order = self._order.with_tokens(post.token_ids) if post.token_ids else self._order
            self._fleet.metrics.handed_back.inc(bool(post.token_ids))
            prefill = self._prefill(order, ticket, params, may_refuse=False)
            task = self._prefills[ticket] = asyncio.create_task(prefill)
        await asyncio.wait([task])  # which outlives this post
        if task.cancelled():
            raise refusal(410, "The request has ended.")
        if (offer := task.result()) is None:
            raise refusal(503, "No prefill server has computed the prompt.")
        return offer

    # The prefiller

    async def _prefill_first(self) -> None:
        if self._needs_prefill:
            self._offer = await self._prefill(self._order, self._ticket, _TO_PREFILL, True)
            self._needs_prefill = False

    async def _prefill(
        self, order: RequestBody, ticket: str, params: Params, may_refuse: bool
    ) -> Params | None:
        """None if the decoder has to do it."""
        call = partial(self._call_prefiller, order, params | {"remote_request_id": ticket})
        try:
            if offer := await self._fleet.prefillers.attempt(call):
                return offer
            self._note_alone("no_offer", f"the prefill server gave no {KV}")
        except Failure as failure:
            self._note_alone("no_prefiller", str(failure))
        except EarlyReply as reply:
            if may_refuse:
                raise
            self._note_alone("refused", f"the prefill server answers {reply.response.status}")
        return None

    async def _call_prefiller(
        self, order: RequestBody, params: Params, to: Instance
    ) -> Params | None:
        hold, started = Lease(to, params["remote_request_id"], self.secrets), time.monotonic()
        given_up = [*to.unreleased]
        to.unreleased.clear()
        body = order.for_prefiller(params | {"aborted_request": given_up})
        self._holds.append(hold)
        try:
            with to.bearing(order.prefill_cost):
                async with to.call("POST", order.route, **self._post(body, hold.ticket)) as reply:
                    if reply.status != 200:
                        self._holds.remove(hold)
                        raise EarlyReply(await copy_of(reply))
                    offer = msgspec.json.decode(await reply.read(), type=_Answer).kv_transfer_params
            hold.is_answered = True
        except Failure as failure:
            if not failure.was_sent:
                self._holds.remove(hold)
            raise
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            raise Failure(f"{to.name} does not answer with a completion") from None
        finally:
            if not hold.is_answered:
                to.unreleased.extend(given_up)
        self._fleet.metrics.prefill.observe(time.monotonic() - started)
        if address := _side_channel(offer or {}):
            to.side_channels.add(address)
            hold.side_channel = address if order.is_single else None
        if self._stream is None:
            self._held_load.enter_context(to.bearing(round(_HELD_SHARE * order.prefill_cost)))
        return offer

    def _note_alone(self, reason: str, detail: str) -> None:
        logger.warning("The decoder computes the prompt of %s itself: %s.", self._ticket, detail)
        self._fleet.metrics.alone.labels(reason).inc()

    # The decoder

    async def _decode(self, decoder: Instance) -> web.StreamResponse:
        secret, order = secrets.token_urlsafe(), self._order
        try:
            with decoder.bearing(order.size):
                await self._prefill_first()
                self._fleet.trips[secret] = self
                post = self._post(order.for_decoder(self._decoders_params(secret)), self._ticket)
                async with decoder.call("POST", order.route, **post) as reply:
                    if reply.status == 200 and reply.content_type == "text/event-stream":
                        return await self._relay(reply)
                    return await copy_of(reply)
        except Failure as failure:
            if self._stream is not None:
                return await self._break_off(self._stream, failure)
            self._needs_prefill = failure.was_sent and bool(self._offer)  # a cache is read once
            raise
        finally:
            self._fleet.trips.pop(secret, None)
            while self._prefills:
                self._prefills.popitem()[1].cancel()

    def _decoders_params(self, secret: str) -> Params | None:
        fleet, params = self._fleet, self._offer
        if fleet.options.layerwise and self._order.can_be_split:
            if fleet.prefillers.candidates():
                params = _TO_DECODE
            else:
                self._note_alone("no_prefiller", "no prefill server answers")
        if params and fleet.metaserver:
            params = params | {"metaserver": f"{fleet.metaserver}?secret={secret}"}
        return params and {"remote_request_id": self._ticket} | params

    def _post(self, body: bytes, ticket: str) -> dict[str, Any]:
        headers = self._headers | {"Content-Type": JSON, "X-Request-Id": ticket}
        return {"data": body, "headers": headers}

    # The client

    async def _relay(self, reply: ClientResponse) -> web.StreamResponse:
        """Only whole events, so that an error can follow any. Before the first, it is retried."""
        stream, rest = web.StreamResponse(headers=headers_of(reply)), b""
        async for chunk in reply.content.iter_any():
            events, end, rest = (rest + chunk).rpartition(b"\n\n")
            if end:
                await self._write(stream, events + end)
        if rest:
            await self._write(stream, rest)
        return stream

    async def _break_off(self, stream: web.StreamResponse, failure: Failure) -> web.StreamResponse:
        logger.error("The stream of %s is cut short: %s.", self._ticket, failure)
        self._fleet.metrics.failures.labels(self._fleet.decoders.role).inc()
        self.status = 502
        error = error_body(self.status, f"The answer is incomplete: {failure}. Ask again.")
        await self._write(stream, b"data: %s\n\ndata: [DONE]\n\n" % error)
        return stream

    async def _write(self, stream: web.StreamResponse, data: bytes) -> None:
        link = self._client.transport
        # A timer for every chunk would be a tenth of the proxy's work.
        may_wait = link and link.get_write_buffer_size() + len(data) > _NEVER_WAITING_BYTES
        try:
            async with asyncio.timeout(self._fleet.options.timeout) if may_wait else nullcontext():
                if self._stream is None:
                    self._stream = stream
                    self._held_load.close()
                    self._fleet.metrics.first_chunk.observe(time.monotonic() - self._started)
                    await stream.prepare(self._client)
                await stream.write(data)
        except OSError:  # time-outs too. The decoder must not be blamed for either.
            if link:
                link.abort()
            raise EarlyReply(web.Response(status=CLIENT_GONE)) from None


def bearer_key(authorization: str) -> str:
    scheme, _, key = authorization.partition(" ")
    return key if scheme.lower() == "bearer" else ""


def _side_channel(offer: Params) -> Address | None:
    try:
        parts = offer.get("remote_host"), offer.get("remote_port")
        return msgspec.convert(parts, Address, strict=False)
    except msgspec.ValidationError:
        return None
