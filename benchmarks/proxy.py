"""What `vllm-cann proxy` adds to the first chunk and to each later one, with many open streams.

The servers run no model and timestamp each chunk, so that inference noise does not hide the proxy's
cost. The baseline is a client that makes the same calls to them directly, in alternate rounds.
"""

import argparse
import asyncio
import json
import multiprocessing
import random
import socket
import statistics
import sys
import time
import uuid
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any

import aiohttp
import uvloop
from aiohttp import web

from benchmarks.servers import serve
from vllm_cann.transfer.protocol import Ack, Release
from vllm_cann.transfer.wire import Channel, Listener

ROUTE, KV, TARGET_MS = "/v1/completions", "kv_transfer_params", 5
BODY = {"prompt": "word " * 800, "stream": True}
CHUNKS, CHUNK_SECONDS = 40, 0.025

Opener = Callable[[aiohttp.ClientSession], AbstractAsyncContextManager[aiohttp.ClientResponse]]


async def _stand_in(listener: socket.socket) -> None:
    """A prefiller or a decoder, as each request asks."""

    def acknowledge(channel: Channel) -> None:
        channel.receive(Release)
        channel.send(Ack())

    async def prefill(_: web.Request | None = None) -> web.Response:
        offer = {"do_remote_prefill": True, "remote_host": host, "remote_port": port}
        return web.json_response({KV: offer})

    async def note(request: web.Request) -> web.Response:
        announced.pop(await request.json()).set_result(None)
        return web.json_response({})

    async def complete(request: web.Request) -> web.StreamResponse:
        body, transfer_id = await request.json(), request.headers["X-Request-Id"]
        if body[KV].get("do_remote_decode"):
            if url := body[KV].get("announce_to"):
                await _post(session, url, transfer_id, transfer_id)
            return await prefill()
        if "remote_host" in body[KV]:
            return await decode(request)
        # As the connector does, it goes on once the prefiller has announced itself.
        announced[transfer_id] = news = asyncio.Future[None]()
        post = {"do_remote_decode": True, "remote_request_id": transfer_id}
        post["announce_to"] = f"http://{request.host}/announce"
        if url := body[KV].get("metaserver"):
            asking = asyncio.create_task(_post(session, url, post, transfer_id))
        else:
            asking = asyncio.create_task(
                _post(session, body["prefiller"], BODY | {KV: post}, transfer_id)
            )
        await news
        stream = await decode(request)
        await asking
        return stream

    async def decode(request: web.Request) -> web.StreamResponse:
        stream = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await stream.prepare(request)
        for _ in range(CHUNKS):
            chunk = {"sent": time.monotonic(), "choices": [{"text": " word" * 40}]}
            await stream.write(f"data: {json.dumps(chunk)}\n\n".encode())
            await step.wait()  # all streams' chunks come together, as from an engine
        return stream

    host, port = Listener("127.0.0.1", 0, 5, acknowledge).address
    app, step = web.Application(), asyncio.Event()
    announced: dict[str, asyncio.Future[None]] = {}
    app.add_routes(
        [web.post(ROUTE, complete), web.post("/announce", note), web.get("/health", prefill)]
    )
    await (runner := web.AppRunner(app, access_log=None)).setup()
    async with _session() as session:
        await web.SockSite(runner, listener).start()
        while True:
            await asyncio.sleep(CHUNK_SECONDS)
            step.set()
            step.clear()


def _session() -> aiohttp.ClientSession:
    connector, limit = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(60)
    return aiohttp.ClientSession(connector=connector, timeout=limit, raise_for_status=True)


async def _post(session: aiohttp.ClientSession, url: str, body: Any, transfer_id: str) -> Any:
    async with session.post(url, json=body, headers={"X-Request-Id": transfer_id}) as reply:
        return await reply.json()


@asynccontextmanager
async def _direct(prefiller: str, decoder: str, layerwise: bool, session: Any) -> Any:
    transfer_id = str(uuid.uuid4())
    if layerwise:
        more = {KV: {"do_remote_prefill": True}, "prefiller": prefiller}
    else:
        more = await _post(session, prefiller, BODY | {KV: {"do_remote_decode": True}}, transfer_id)
    async with session.post(
        decoder, json=BODY | more, headers={"X-Request-Id": transfer_id}
    ) as reply:
        yield reply


async def _round(opener: Opener, streams: int, seconds: float) -> tuple[list[float], list[float]]:
    """Seconds to each first chunk, and the ages of the later ones, while all streams are open."""
    firsts: list[float] = []
    ages: list[float] = []
    start = time.monotonic() + CHUNKS * CHUNK_SECONDS

    async def client(number: int) -> None:
        await asyncio.sleep(CHUNKS * CHUNK_SECONDS * number / streams)
        while time.monotonic() < start + seconds:
            await asyncio.sleep(random.uniform(0, CHUNK_SECONDS))  # at any point of a step
            asked, count = time.monotonic(), 0
            async with opener(session) as reply:
                async for line in reply.content:
                    if line.strip():
                        now, count = time.monotonic(), count + 1
                        if start < now < start + seconds and count == 1:
                            firsts.append(now - asked)
                        elif start < now < start + seconds:
                            ages.append(now - json.loads(line[5:])["sent"])
            if count != CHUNKS:
                raise RuntimeError(f"A stream had {count} chunks, not {CHUNKS}.")

    async with _session() as session:
        await asyncio.gather(*map(client, range(streams)))
    return firsts, ages


def _compare(ports: list[int], layerwise: bool, arguments: argparse.Namespace) -> bool:
    command = [Path(sys.executable).with_name("vllm-cann"), "proxy", *["--layerwise"] * layerwise]
    for role, port in zip(("prefiller", "decoder"), ports, strict=True):
        command += f"--{role}-hosts", "127.0.0.1", f"--{role}-ports", port
    with serve(command) as proxy:
        urls = (f"http://127.0.0.1:{port}{ROUTE}" for port in ports)
        openers = partial(_direct, *urls, layerwise), lambda s: s.post(proxy.url + ROUTE, json=BODY)
        idle = proxy.cpu_seconds()
        rounds = [
            [uvloop.run(_round(opener, arguments.streams, arguments.seconds)) for opener in openers]
            for _ in range(arguments.rounds)
        ]
        each = (proxy.cpu_seconds() - idle) / proxy.metric("cann_proxy_requests_total")
        if proxy.metric("cann_proxy_served_alone_total"):
            raise RuntimeError("The proxy left out the prefiller.")
    is_met = True
    for kind, name in enumerate(("first chunk", "later chunks")):
        direct, proxied = ([1000 * s for r in rounds for s in r[way][kind]] for way in (0, 1))
        medians = [statistics.median(samples) for samples in (direct, proxied)]
        tails = [statistics.quantiles(samples, n=100)[98] for samples in (direct, proxied)]
        figures = *medians, medians[1] - medians[0], *tails
        flow = "layerwise" if layerwise else "prefill first"
        print(f"| {flow} | {name} |", *(f"{ms:.2f} |" for ms in figures), len(proxied), "|")
        is_met &= medians[1] - medians[0] < TARGET_MS
    print(f"| {flow} | proxy's CPU time for a stream | | | {1000 * each:.2f} | | | |")
    return is_met


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=3, help="of each round, for each way")
    arguments, ports = parser.parse_args(), []
    for _ in "prefiller", "decoder":
        listener = socket.create_server(("127.0.0.1", 0))
        ports.append(listener.getsockname()[1])
        multiprocessing.get_context("fork").Process(
            target=lambda own: uvloop.run(_stand_in(own)), args=(listener,), daemon=True
        ).start()
    print(f"Milliseconds, with {arguments.streams} streams of a chunk every {CHUNK_SECONDS} s\n")
    print("| Flow | | Direct | Proxied | Added | Direct p99 | Proxied p99 | Samples |")
    print("| --- | --- |" + " ---: |" * 6)
    results = [_compare(ports, layerwise, arguments) for layerwise in (False, True)]
    if not all(results):
        sys.exit(f"The proxy adds {TARGET_MS} ms or more at the median.")


if __name__ == "__main__":
    main()
