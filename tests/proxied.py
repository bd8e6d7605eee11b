"""The proxy between a client and small servers that follow the protocol, or fail on demand."""

import argparse
import asyncio
import json
import socket
from contextlib import AsyncExitStack
from dataclasses import dataclass

import aiohttp
from aiohttp import web
from prometheus_client.parser import text_string_to_metric_families

from vllm_cann.cli import proxy
from vllm_cann.config.api_keys import secrets_for
from vllm_cann.proxy.server import bind, serving
from vllm_cann.transfer.protocol import Ack, Release
from vllm_cann.transfer.wire import Listener

KV, COMPLETIONS, CHAT = "kv_transfer_params", "/v1/completions", "/v1/chat/completions"
EVENTS = b'data: {"text": "a"}\n\n', b'data: {"text": "b"}\n\n', b"data: [DONE]\n\n"


async def until(condition):
    async with asyncio.timeout(20):
        while not (await result if asyncio.iscoroutine(result := condition()) else result):
            await asyncio.sleep(0.005)


@dataclass
class Call:
    route: str
    headers: dict
    body: dict
    is_cancelled: bool = False

    @property
    def transfer_id(self):
        return self.headers["X-Request-Id"]

    @property
    def params(self):
        return self.body.get(KV)


class Backend:
    """While `gate` is closed, a prefiller does not answer, and a stream stops within an event."""

    def __init__(self, world):
        self.calls, self.released, self.resets, self.answers = [], [], [], []
        self.gate, self.is_awake = asyncio.Event(), asyncio.Event()
        self.gate.set()
        self.is_awake.set()
        self.status, self.posts, self.has_connector, self.can_reset = 200, 1, True, True
        self._world, self._runner = world, None
        self._port = world.stack.enter_context(bind("127.0.0.1", 0))  # ours even while it is dead
        self.port = self._port.getsockname()[1]
        self.address = f"127.0.0.1:{self.port}"
        self.side_channel = Listener(
            "127.0.0.1", 0, 5, self._note_release, secrets_for([world.key])
        )
        world.stack.callback(self.side_channel.close)
        world.stack.push_async_callback(self.kill)

    async def start(self):
        app = web.Application()
        app.add_routes(web.post(route, self._complete) for route in (COMPLETIONS, CHAT))
        app.add_routes(web.get(route, self._describe) for route in ("/health", "/v1/models"))
        app.router.add_post("/reset_prefix_cache", self._reset)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01)
        await self._runner.setup()
        await web.SockSite(self._runner, bind("127.0.0.1", self.port)).start()
        return self

    async def kill(self):
        if runner := self._runner:
            self._runner = None
            for connection in runner.server.connections:
                if connection.transport:
                    connection.transport.abort()
            await runner.cleanup()

    async def post_to_proxy(self, call, **changes):
        body = {"do_remote_decode": True, "remote_host": "127.0.0.1", "remote_port": self.port}
        body |= {"remote_request_id": call.transfer_id, "token_ids": []} | changes
        async with self._world.client.post(call.params["metaserver"], json=body) as reply:
            return reply.status, await reply.json()

    def _note_release(self, channel):
        self.released.append(channel.receive(Release))
        channel.send(Ack())

    async def _describe(self, _):
        await self.is_awake.wait()
        return web.json_response({"data": [{"id": self.address}]})

    async def _reset(self, request):
        self.resets.append(dict(request.query))
        return web.json_response({"success": self.can_reset})

    async def _complete(self, request):
        self.calls.append(call := Call(request.path, request.headers, await request.json()))
        try:
            await self.is_awake.wait()
            if self.status != 200:
                headers = {"Retry-After": "7"}
                return web.Response(status=self.status, text=f"no {self.port}", headers=headers)
            if (call.params or {}).get("do_remote_decode"):
                return await self._prefill(call)
            if call.params and "remote_host" not in call.params:
                posts = (self.post_to_proxy(call) for _ in range(self.posts))
                self.answers += await asyncio.gather(*posts)
            return await self._decode(request, call)
        except asyncio.CancelledError:
            call.is_cancelled = True
            raise

    async def _prefill(self, call):
        await self.gate.wait()
        host, port = self.side_channel.address
        offer = {"do_remote_prefill": True, "remote_host": host, "remote_port": port}
        offer |= {"remote_request_id": call.params["remote_request_id"], "unknown": [1]}
        return web.json_response({KV: offer if self.has_connector else None})

    async def _decode(self, request, call):
        if not call.body.get("stream"):
            await self.gate.wait()
            return web.json_response({"from": self.port})
        stream = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await stream.prepare(request)
        await stream.write(EVENTS[0] + EVENTS[1][:9])
        await self.gate.wait()
        await stream.write(EVENTS[1][9:] + EVENTS[2])
        while call.body.get("endless"):
            await stream.write(b"data: %s\n\n" % bytes(2**16))
        return stream


class World:
    def __init__(self, stack: AsyncExitStack, client: aiohttp.ClientSession):
        self.stack, self.client = stack, client
        self.key = ""  # of the servers' side channels

    async def start(self, *flags, prefillers=1, decoders=1, host="127.0.0.1"):
        """Returns the prefillers, and then the decoders."""
        flags, backends = ["--health-interval", "0.05", *flags], []
        for role, count in ("prefiller", prefillers), ("decoder", decoders):
            backends += (ours := [await Backend(self).start() for _ in range(count)])
            flags += f"--{role}-hosts", *["127.0.0.1"] * count
            flags += f"--{role}-ports", *(str(backend.port) for backend in ours)
        proxy.add_arguments(parser := argparse.ArgumentParser())
        listener = self.stack.enter_context(bind(host, 0))
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")  # even a wildcard
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        options = proxy.options_of(parser.parse_args(flags))
        await self.stack.enter_async_context(serving(options, listener))
        await self.has_health("ok")
        return backends

    async def has_health(self, status):
        async def has():
            return (await self.get("/health"))[1]["status"] == status

        await until(has)

    async def get(self, route):
        async with self.client.get(self.url + route) as reply:
            return reply.status, await reply.json()

    async def post(self, route, body, **options):
        async with self.client.post(self.url + route, json=body, **options) as reply:
            text = await reply.text()
            return reply.status, json.loads(text) if text.startswith("{") else text

    async def complete(self, **fields):
        return await self.post(COMPLETIONS, {"prompt": "Hi"} | fields)

    async def open_stream(self, **fields):
        """After its first event."""
        body = {"prompt": "Hi", "stream": True} | fields
        reply = await self.client.post(self.url + COMPLETIONS, json=body)
        assert await reply.content.readexactly(len(EVENTS[0])) == EVENTS[0]
        return reply

    async def metric(self, name, **labels):
        async with self.client.get(f"{self.url}/metrics") as reply:
            families = text_string_to_metric_families(await reply.text())
        samples = [s for f in families for s in f.samples if s.name == f"cann_proxy_{name}"]
        return sum(s.value for s in samples if labels.items() <= s.labels.items())
