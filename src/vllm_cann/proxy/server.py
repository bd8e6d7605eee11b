"""The proxy's HTTP server and its routes."""

import asyncio
import logging
import re
import secrets
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from functools import partial
from ipaddress import ip_address
from typing import Any, Literal

import aiohttp
import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from vllm_cann.config.api_keys import NO_KEY
from vllm_cann.errors import LaunchError
from vllm_cann.proxy.handshake import HandshakeProtocol
from vllm_cann.proxy.instances import Failure, Instance, InstancePool
from vllm_cann.proxy.metrics import Metrics
from vllm_cann.proxy.options import Options, parse_address
from vllm_cann.proxy.proxied_request import CLIENT_GONE, ProxiedRequest, ProxyState, bearer_key
from vllm_cann.proxy.replies import EarlyReply, copy_of, error_response, refusal
from vllm_cann.proxy.request_body import COMPLETIONS, RequestBody, decode
from vllm_cann.proxy.uploads import Uploads
from vllm_cann.transfer.handshake import Responder
from vllm_cann.transfer.protocol import METASERVER, Address

logger = logging.getLogger(__name__)

_CONNECT_SECONDS = 5
_DRAIN_SECONDS = 2
_IDLE_SECONDS = 2  # vLLM closes idle connections after 5 s, which could race with a request
# x-data-parallel-rank is dropped, because prefillers and decoders may differ in DP size.
_PASSED_HEADER = re.compile(r"authorization|trace\w+|x-(?!request-id|data-parallel-rank).+")


class _Change(msgspec.Struct):
    type: Literal["prefill", "decode"]
    instances: str | list[str]


def bind(host: str, port: int) -> socket.socket:
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except (OSError, TypeError) as error:
        listener.close()
        raise LaunchError(
            f"The proxy cannot listen on port {port} of {host} ({error}). Give another --port or "
            "--host."
        ) from None
    return listener


@asynccontextmanager
async def serving(options: Options, listener: socket.socket) -> AsyncIterator[None]:
    """Run the proxy on `listener` for the duration of the block."""
    address = Address(*listener.getsockname()[:2])
    advertised = Address(options.advertise_host or address.host, address.port)
    metaserver = _metaserver(options, advertised)
    metrics = Metrics()
    connect_seconds = min(_CONNECT_SECONDS, options.health_timeout)
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_SECONDS),
        timeout=aiohttp.ClientTimeout(connect=connect_seconds, sock_read=options.timeout),
        cookie_jar=aiohttp.DummyCookieJar(),
    ) as session:
        prefillers = InstancePool("prefill", options, session, metrics)
        decoders = InstancePool("decode", options, session, metrics)
        state = ProxyState(options, metrics, prefillers, decoders, metaserver)
        runner = web.AppRunner(
            _Routes(state, ip_address(address.host).is_loopback).application(),
            handler_cancellation=True,
            access_log=None,  # it would log the secrets in metaserver URLs
            keepalive_timeout=75,
            shutdown_timeout=_DRAIN_SECONDS,
        )
        await runner.setup()
        try:
            prefillers.start(options.prefillers)
            decoders.start(options.decoders)
            assert runner.server is not None
            protocol = partial(
                HandshakeProtocol, runner.server, partial(_responder, state, advertised)
            )
            loop = asyncio.get_running_loop()
            with closing(await loop.create_server(protocol, sock=listener, backlog=2048)):
                logger.info("The proxy serves at http://%s.", address)
                yield
        finally:
            await runner.cleanup()
            prefillers.close()
            decoders.close()
            await state.releases.close()


def _responder(state: ProxyState, address: Address) -> Responder:
    """Answer a handshake with the running requests' API keys, as the proxy may have none."""
    known = {secret for proxied in state.requests.values() for secret in proxied.secrets}
    return Responder((*known, *NO_KEY), address)


def _metaserver(options: Options, address: Address) -> str | None:
    if options.advertise_host or not ip_address(address.host).is_unspecified:
        return f"http://{address}{METASERVER}"
    fix = f"--host {address.host} does not tell them where the proxy is. Add --advertise-host."
    if options.layerwise:
        raise LaunchError(f"With --layerwise the decoders call the proxy, and {fix}")
    logger.warning("Decoders cannot hand preempted requests back: %s", fix)
    return None


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except EarlyReply as reply:
        return reply.response
    except web.HTTPClientError as error:
        return error_response(error.status, f"{request.method} {request.path}: {error.reason}.")


def _shows_key(request: web.Request, keys: list[str]) -> bool:
    given = bearer_key(request.headers.get("Authorization", "")).encode(errors="surrogateescape")
    return any(secrets.compare_digest(given, key.encode(errors="surrogateescape")) for key in keys)


class _Routes:
    def __init__(self, state: ProxyState, is_on_loopback: bool) -> None:
        self._state = state
        self._is_on_loopback = is_on_loopback
        self._pools = {pool.role: pool for pool in (state.prefillers, state.decoders)}
        key = state.options.backend_key
        self._own_key = {"authorization": f"Bearer {key}"} if key else {}
        self._uploads = Uploads()

    def application(self) -> web.Application:
        app = web.Application(middlewares=[_errors_as_json])
        app.add_routes(
            [
                web.post(COMPLETIONS, self._complete),
                web.post("/v1/chat/completions", self._complete),
                web.post(METASERVER, self._prefill),
                web.get("/v1/models", self._models),
                web.get("/health", self._health),
                web.get("/healthcheck", self._healthcheck),
                web.get("/metrics", self._metrics),
                web.post("/instances/{change:add|remove}", self._change),
                web.post("/reset_prefix_cache", self._reset),
            ]
        )
        return app

    def _headers(self, request: web.Request) -> dict[str, str]:
        given = ((name.lower(), text) for name, text in request.headers.items() if text.isascii())
        return {n: text for n, text in given if _PASSED_HEADER.fullmatch(n)} | self._own_key

    def _require_client(self, request: web.Request) -> None:
        if (keys := self._state.options.client_keys) and not _shows_key(request, keys):
            # Use vLLM's body, so the client sees the same error whichever of the two checks its
            # key.
            fix = 'Bearer error_description="Send an API key, as Authorization: Bearer KEY"'
            body = {"error": "Unauthorized"}
            headers = {"WWW-Authenticate": fix}
            raise EarlyReply(web.json_response(body, status=401, headers=headers))

    # For clients

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        status = 500
        try:
            self._require_client(request)
            request_body = RequestBody.of(request.path, await self._uploads.read(request))
            proxied = ProxiedRequest(self._state, request, request_body, self._headers(request))
            response = await proxied.run()
            status = proxied.status or response.status
            return response
        except EarlyReply as reply:
            status = reply.response.status
            raise
        except asyncio.CancelledError:
            status = CLIENT_GONE
            raise
        finally:
            self._state.metrics.requests.labels(status).inc()

    async def _models(self, request: web.Request) -> web.Response:
        async def ask(decoder: Instance) -> web.Response:
            async with decoder.call("GET", request.path, headers=self._headers(request)) as reply:
                return await copy_of(reply)

        self._require_client(request)
        try:
            return await self._state.decoders.attempt(ask)
        except Failure as failure:
            return error_response(503, f"The models are not known: {failure}.")

    # For decoders

    async def _prefill(self, request: web.Request) -> web.Response:
        self._request_of(request)  # reject an unknown secret before reading the body
        body = await self._uploads.read(request)  # the request may end meanwhile
        return web.json_response(await self._request_of(request).prefill_for_decoder(body))

    def _request_of(self, request: web.Request) -> ProxiedRequest:
        if (proxied := self._state.requests.get(request.query.get("secret", ""))) is None:
            raise refusal(403, "No running request has this secret.")
        return proxied

    # For operators

    async def _health(self, _: web.Request) -> web.Response:
        up = {
            role: {str(address): i.is_up for address, i in pool.instances.items()}
            for role, pool in self._pools.items()
        }
        if not any(up["decode"].values()):
            return web.json_response({"status": "down", **up}, status=503)
        is_whole = up["prefill"] and all(all(states.values()) for states in up.values())
        return web.json_response({"status": "ok" if is_whole else "degraded", **up})

    async def _healthcheck(self, _: web.Request) -> web.Response:
        counts = {f"{role}_instances": len(pool.instances) for role, pool in self._pools.items()}
        return web.json_response({"status": "ok", **counts})

    async def _metrics(self, _: web.Request) -> web.Response:
        metrics = self._state.metrics
        for gauge in metrics.up, metrics.load, metrics.calls:
            gauge.clear()
        for role, pool in self._pools.items():
            for address, instance in pool.instances.items():
                metrics.up.labels(role, address).set(instance.is_up)
                metrics.load.labels(role, address).set(instance.load)
                metrics.calls.labels(role, address).set(len(instance.calls))
        metrics.upload_bytes.set(self._uploads.total_bytes)
        body = generate_latest(metrics.registry)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def _change(self, request: web.Request) -> web.Response:
        self._require_operator(request)
        change = decode(await self._uploads.read(request), _Change)
        names = [change.instances] if isinstance(change.instances, str) else change.instances
        try:
            pool = self._pools[change.type]
            addresses = [*map(parse_address, names)]
        except ValueError as error:
            raise refusal(400, f"Invalid instance address: {error}.") from None
        if request.match_info["change"] == "add":
            joined = await asyncio.gather(*(pool.add(a, self._own_key) for a in addresses))
            news = ["is added" if has else "will be added once it answers" for has in joined]
        else:
            news = ["is removed" if pool.remove(a) else "is not known" for a in addresses]
        message = " ".join(f"{a} {text}." for a, text in zip(addresses, news, strict=True))
        logger.info("Change to the %s servers: %s", pool.role, message)
        reply: dict[str, Any] = {"message": message}
        for role, pool in self._pools.items():
            reply[f"current_{role}_instances"] = [*map(str, pool.instances)]
        return web.json_response(reply)

    async def _reset(self, request: web.Request) -> web.Response:
        async def reset(instance: Instance) -> bool:
            options: dict[str, Any] = {"params": request.query, "headers": self._own_key}
            try:
                async with instance.call("POST", request.path, **options) as reply:
                    # vLLM also answers 200 when blocks in use prevent the reset.
                    body = await reply.read()
                    return reply.ok and not re.search(rb'"success":\s*false', body)
            except Failure:
                return False

        self._require_operator(request)
        instances = [i for pool in self._pools.values() for i in pool.instances.values()]
        results = zip(instances, await asyncio.gather(*map(reset, instances)), strict=True)
        failed = [f"http://{instance.address}" for instance, is_done in results if not is_done]
        status = 500 if failed else 200
        return web.json_response({"success": not failed, "failed": failed}, status=status)

    def _require_operator(self, request: web.Request) -> None:
        options = self._state.options
        if options.admin_key:
            if not _shows_key(request, [options.admin_key]):
                raise refusal(401, "Send the proxy's admin key, as Authorization: Bearer KEY.")
            return
        # A web page can reach loopback.
        if not self._is_on_loopback or "Origin" in request.headers:
            raise refusal(403, "This needs a key. Start the proxy with ADMIN_API_KEY set.")
        # Require the servers' key, because an added instance receives it with each request.
        keys = [options.backend_key] if options.backend_key else options.client_keys
        if keys and not _shows_key(request, keys):
            raise refusal(401, "Send the servers' API key, as Authorization: Bearer KEY.")
