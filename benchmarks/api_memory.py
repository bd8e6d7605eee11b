"""Whether the API server's memory levels off, and where it lies.

The soak's clients ask a model of one small layer, so that minutes give as many requests as the soak
would in an hour. The server reports its own heaps after each period, when it is idle. Halfway, it
is given more made-up words than the tokenizer's cache of words can hold.
"""

import argparse
import asyncio
import ctypes
import gc
import json
import os
import random
import signal
import string
import sys
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

import aiohttp
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from benchmarks.servers import Server, serve
from benchmarks.soak import CLIENTS, MODEL, own_mebibytes
from benchmarks.soak_clients import MODEL_LENGTH, Clients

SMALL = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32, "head_dim": 16}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 1}
FLAGS = (
    *("--load-format", "dummy", "--hf-overrides", json.dumps(SMALL)),
    *("--max-num-seqs", CLIENTS, "--max-model-len", MODEL_LENGTH),
    *("--middleware", "benchmarks.api_memory.report_heaps"),
)


class _Mallinfo(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_size_t)
        for name in (
            *("arena", "ordblks", "smblks", "hblks", "hblkhd"),
            *("usmblks", "fsmblks", "uordblks", "fordblks", "keepcost"),
        )
    )


async def report_heaps(
    request: Request, call_next: Callable[[Request], Awaitable[Response]]
) -> Response:
    """A middleware of the server's."""
    if request.url.path != "/heaps":
        return await call_next(request)
    gc.collect()
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = _Mallinfo
    heap = mallinfo()
    return JSONResponse(
        {
            "MiB in all": own_mebibytes(os.getpid()),
            "MiB in use by malloc": (heap.uordblks + heap.hblkhd) / 2**20,
            "MiB freed to malloc": heap.fordblks / 2**20,
            "thousand Python blocks": sys.getallocatedblocks() / 1000,
        }
    )


def fill_the_word_cache(server: Server) -> None:
    dice = random.Random(0)
    for _ in range(2000):
        words = ("".join(dice.choices(string.ascii_lowercase, k=7)) for _ in range(300))
        server.post("/tokenize", {"prompt": " ".join(words)})
    print("The tokenizer has seen 600,000 different words.", flush=True)


async def load(server: Server, periods: int, seconds: float) -> None:
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    async with aiohttp.ClientSession(server.url, connector=connector) as session:
        clients = Clients(session)
        await clients.learn_answers()
        for period in range(periods):
            if period == periods // 2:
                fill_the_word_cache(server)
            end = time.monotonic() + seconds
            seeds = range(period * CLIENTS, (period + 1) * CLIENTS)
            await asyncio.gather(*(clients.run(seed, end) for seed in seeds))
            heaps = server.post("/heaps", {})
            figures = ", ".join(f"{value:.1f} {name}" for name, value in heaps.items())
            print(f"{clients.done.total():6} requests: {figures}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--periods", type=int, default=8)
    parser.add_argument("--seconds", type=float, default=30, help="of each period")
    given = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the server is ended too
    command = [Path(sys.executable).with_name("vllm"), "serve", MODEL, *FLAGS]
    with serve(command, {"VLLM_CANN_DEVICE": "cpu", "PYTHONPATH": str(Path.cwd())}) as server:
        asyncio.run(load(server, given.periods, given.seconds))


if __name__ == "__main__":
    main()
