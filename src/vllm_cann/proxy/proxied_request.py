"""Routes one client request through a prefiller and a decoder.

By default the proxy calls the prefiller first, and passes its `kv_transfer_params` to the decoder.
With --layerwise it calls the decoder first, which then asks the proxy for the prefill.
"""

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

CLIENT_GONE = 499  # nginx's status for a client that disconnected
# Share of a prompt's cost that stays on the prefiller until the decoder streams.
_HELD_SHARE = 0.3
_NEVER_WAITING_BYTES = 2**12  # a write that leaves less than this buffered never blocks
_TO_PREFILL = {"do_remote_decode": True, "do_remote_prefill": False}
_TO_DECODE = {"do_remote_decode": False, "do_remote_prefill": True}

Params = dict[str, Any]


@dataclass(frozen=True)
class ProxyState:
    """The state that all requests share."""

    options: Options
    metrics: Metrics
    prefillers: InstancePool
    decoders: InstancePool
    metaserver: str | None
    releases: Releases = field(default_factory=Releases)
    # The requests that are on a decoder, by the secret in the metaserver URL that it was given.
    requests: dict[str, "ProxiedRequest"] = field(default_factory=dict)


class _Post(msgspec.Struct):
    remote_request_id: Name
    token_ids: list[int] = []


class _Answer(msgspec.Struct):
    kv_transfer_params: Params | None = None


class ProxiedRequest:
    """One client request, with its prefills, its leases and its response stream."""

    def __init__(
        self,
        state: ProxyState,
        client: web.Request,
        request_body: RequestBody,
        headers: dict[str, str],
    ):
        self._state = state
        self._client = client
        self._request_body = request_body
        self._headers = headers
        self._transfer_id = str(uuid.uuid4())
        self._started = time.monotonic()
        # Servers that accept this request have either its API key or no key.
        self.secrets = secrets_for({bearer_key(headers.get("authorization", "")), ""})
        self._kv_params: Params | None = (
            None  # the prefiller's `kv_transfer_params`, if it ran first
        )
        self._needs_prefill = request_body.can_be_split and not state.options.layerwise
        # Started by the decoder, by transfer id.
        self._prefills: dict[str, asyncio.Task[Params | None]] = {}
        self._leases: list[Lease] = []
        self._held_load = ExitStack()
        self._stream: web.StreamResponse | None = None
        self.status: int | None = None  # overrides the response's status in the metrics

    async def run(self) -> web.StreamResponse:
        state = self._state
        try:
            if not self._request_body.can_be_split:
                state.metrics.alone.labels("cannot_be_split").inc()
            if state.decoders.candidates():
                await self._prefill_first()  # first, because decoder loads change meanwhile
            return await state.decoders.attempt(self._decode)
        except Failure as failure:
            logger.error("Request %s has failed: %s.", self._transfer_id, failure)
            if failure.answer is not None:
                return failure.answer
            raise refusal(503, f"The request has failed: {failure}.") from None
        finally:
            # Release after a success too: the decoder may have recomputed instead of reading.
            self._held_load.close()
            for lease in self._leases:
                state.releases.send(lease)

    async def prefill_for_decoder(self, body: bytearray) -> Params:
        """Run the prefill that a decoder asks for. The decoder posts once for each prompt and
        sample of the request, and those posts share one prefill."""
        post = decode(body, _Post)
        params = decode(body, Params) | {"token_ids": []}
        transfer_id = post.remote_request_id if post.token_ids else self._transfer_id
        if not (transfer_id.isascii() and transfer_id.isprintable()):
            raise refusal(400, "remote_request_id must be printable ASCII.")
        if (task := self._prefills.get(transfer_id)) is None:
            request_body = (
                self._request_body.with_tokens(post.token_ids)
                if post.token_ids
                else self._request_body
            )
            self._state.metrics.handed_back.inc(bool(post.token_ids))
            prefill = self._prefill(request_body, transfer_id, params, may_refuse=False)
            task = self._prefills[transfer_id] = asyncio.create_task(prefill)
        await asyncio.wait([task])  # cancelling this post does not cancel the task
        if task.cancelled():
            raise refusal(410, "The request has ended.")
        if (kv_params := task.result()) is None:
            raise refusal(503, "No prefill server has computed the prompt.")
        return kv_params

    # The prefiller

    async def _prefill_first(self) -> None:
        if self._needs_prefill:
            self._kv_params = await self._prefill(
                self._request_body, self._transfer_id, _TO_PREFILL, True
            )
            self._needs_prefill = False

    async def _prefill(
        self, request_body: RequestBody, transfer_id: str, params: Params, may_refuse: bool
    ) -> Params | None:
        """Return the prefiller's `kv_transfer_params`, or None if the decoder must prefill."""
        call = partial(
            self._call_prefiller, request_body, params | {"remote_request_id": transfer_id}
        )
        try:
            if kv_params := await self._state.prefillers.attempt(call):
                return kv_params
            self._note_alone("no_offer", f"the prefill server gave no {KV}")
        except Failure as failure:
            self._note_alone("no_prefiller", str(failure))
        except EarlyReply as reply:
            if may_refuse:
                raise
            self._note_alone("refused", f"the prefill server answers {reply.response.status}")
        return None

    async def _call_prefiller(
        self, request_body: RequestBody, params: Params, to: Instance
    ) -> Params | None:
        lease = Lease(to, params["remote_request_id"], self.secrets)
        started = time.monotonic()
        given_up = [*to.unreleased]
        to.unreleased.clear()
        body = request_body.for_prefiller(params | {"aborted_request": given_up})
        self._leases.append(lease)
        try:
            with to.adding_load(request_body.prefill_cost):
                async with to.call(
                    "POST", request_body.route, **self._post(body, lease.transfer_id)
                ) as reply:
                    if reply.status != 200:
                        self._leases.remove(lease)
                        raise EarlyReply(await copy_of(reply))
                    kv_params = msgspec.json.decode(
                        await reply.read(), type=_Answer
                    ).kv_transfer_params
            lease.is_answered = True
        except Failure as failure:
            if not failure.was_sent:
                self._leases.remove(lease)
            raise
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            raise Failure(f"{to.name} does not answer with a completion") from None
        finally:
            if not lease.is_answered:
                to.unreleased.extend(given_up)
        self._state.metrics.prefill.observe(time.monotonic() - started)
        if address := _side_channel(kv_params or {}):
            to.side_channels.add(address)
            lease.side_channel = address if request_body.is_single else None
        if self._stream is None:
            self._held_load.enter_context(
                to.adding_load(round(_HELD_SHARE * request_body.prefill_cost))
            )
        return kv_params

    def _note_alone(self, reason: str, detail: str) -> None:
        logger.warning(
            "The decoder computes the prompt of %s itself: %s.", self._transfer_id, detail
        )
        self._state.metrics.alone.labels(reason).inc()

    # The decoder

    async def _decode(self, decoder: Instance) -> web.StreamResponse:
        secret = secrets.token_urlsafe()
        request_body = self._request_body
        try:
            with decoder.adding_load(request_body.size):
                await self._prefill_first()
                self._state.requests[secret] = self
                post = self._post(
                    request_body.for_decoder(self._decoders_params(secret)), self._transfer_id
                )
                async with decoder.call("POST", request_body.route, **post) as reply:
                    if reply.status == 200 and reply.content_type == "text/event-stream":
                        return await self._relay(reply)
                    return await copy_of(reply)
        except Failure as failure:
            if self._stream is not None:
                return await self._break_off(self._stream, failure)
            # A lease can be read only once.
            self._needs_prefill = failure.was_sent and bool(self._kv_params)
            raise
        finally:
            self._state.requests.pop(secret, None)
            while self._prefills:
                self._prefills.popitem()[1].cancel()

    def _decoders_params(self, secret: str) -> Params | None:
        state = self._state
        params = self._kv_params
        if state.options.layerwise and self._request_body.can_be_split:
            if state.prefillers.candidates():
                params = _TO_DECODE
            else:
                self._note_alone("no_prefiller", "no prefill server answers")
        if params and state.metaserver:
            params = params | {"metaserver": f"{state.metaserver}?secret={secret}"}
        return params and {"remote_request_id": self._transfer_id} | params

    def _post(self, body: bytes, transfer_id: str) -> dict[str, Any]:
        headers = self._headers | {"Content-Type": JSON, "X-Request-Id": transfer_id}
        return {"data": body, "headers": headers}

    # The client

    async def _relay(self, reply: ClientResponse) -> web.StreamResponse:
        """Forward whole server-sent events only, so that an error event can follow any of them. A
        failure before the first event is retried."""
        stream = web.StreamResponse(headers=headers_of(reply))
        rest = b""
        async for chunk in reply.content.iter_any():
            events, end, rest = (rest + chunk).rpartition(b"\n\n")
            if end:
                await self._write(stream, events + end)
        if rest:
            await self._write(stream, rest)
        return stream

    async def _break_off(self, stream: web.StreamResponse, failure: Failure) -> web.StreamResponse:
        logger.error("The stream of %s is cut short: %s.", self._transfer_id, failure)
        self._state.metrics.failures.labels(self._state.decoders.role).inc()
        self.status = 502
        error = error_body(self.status, f"The answer is incomplete: {failure}. Ask again.")
        await self._write(stream, b"data: %s\n\ndata: [DONE]\n\n" % error)
        return stream

    async def _write(self, stream: web.StreamResponse, data: bytes) -> None:
        link = self._client.transport
        # A timer for every chunk would be a tenth of the proxy's work.
        may_wait = link and link.get_write_buffer_size() + len(data) > _NEVER_WAITING_BYTES
        try:
            async with asyncio.timeout(self._state.options.timeout) if may_wait else nullcontext():
                if self._stream is None:
                    self._stream = stream
                    self._held_load.close()
                    self._state.metrics.first_chunk.observe(time.monotonic() - self._started)
                    await stream.prepare(self._client)
                await stream.write(data)
        except OSError:  # includes timeouts; neither is the decoder's failure
            if link:
                link.abort()
            raise EarlyReply(web.Response(status=CLIENT_GONE)) from None


def bearer_key(authorization: str) -> str:
    scheme, _, key = authorization.partition(" ")
    return key if scheme.lower() == "bearer" else ""


def _side_channel(kv_params: Params) -> Address | None:
    try:
        parts = kv_params.get("remote_host"), kv_params.get("remote_port")
        return msgspec.convert(parts, Address, strict=False)
    except msgspec.ValidationError:
        return None
