"""Keep a server on `cpu` overloaded with mixed, dropped and invalid requests, and see it hold.

Graphs, speculation and quantization are on, and the cache is too small, so that requests are
preempted. The exit status is 1 if a criterion fails, or if an ingredient did not happen.

Memory is the anonymous and shared memory of all the server's processes. Each period counts by its
lower quartile, since many samples hold a large step's logits.
"""

import argparse
import asyncio
import json
import re
import signal
import sys
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import aiohttp

from benchmarks.servers import Server, serve, wait_until_idle
from benchmarks.soak_clients import MODEL_LENGTH, Clients
from benchmarks.speculation import NGRAM, accepted_tokens, drafted_tokens

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CLIENTS, BLOCKS = 64, 384
FLAGS = (
    *("--quantization", "w8a8", "--speculative-config", json.dumps(NGRAM)),
    *("--max-num-seqs", CLIENTS, "--max-model-len", MODEL_LENGTH),
    *("--block-size", 16, "--num-gpu-blocks-override", BLOCKS),
    *("--cudagraph-metrics", "--enable-log-requests"),  # the log is the evidence for these
)
PERIODS, WARM_UP_PERIODS, MOST_DRIFT = 10, 2, 0.02
REQUEST_LIMIT_SECONDS = 900


def own_mebibytes(pid: int) -> float:
    """Without mapped files, of which its share changes as other programs start and end."""
    text = Path(f"/proc/{pid}/smaps_rollup").read_text()
    sizes = re.findall(r"^(?:Pss_Anon|Pss_Shmem|SwapPss): +(\d+)", text, re.MULTILINE)
    return sum(map(int, sizes)) / 1024


def level(samples: list[float]) -> float:
    """The lower quartile, as many samples hold a large step's logits and their copies."""
    return sorted(samples)[len(samples) // 4]


async def watch(server: Server, clients: Clients, start: float, end: float) -> list[list[float]]:
    """Samples of its memory, for each period."""
    periods = []
    for period in range(1, PERIODS + 1):
        samples, fronts = list[float](), list[float]()
        while not samples or time.monotonic() < start + (end - start) * period / PERIODS:
            await asyncio.sleep(0.5)
            samples.append(sum(own_mebibytes(process.pid) for process in server.processes()))
            fronts.append(own_mebibytes(server.process.pid))
        periods.append(samples)
        print(
            f"{(time.monotonic() - start) / 60:5.1f} min: {clients.done.total():6} requests, "
            f"{level(samples):.0f} MiB ({min(samples):.0f} to {max(samples):.0f}), "
            f"of which the API server has {level(fronts):.0f}",
            flush=True,
        )
    return periods


async def load(server: Server, minutes: float) -> tuple[Clients, list[list[float]]]:
    limit = aiohttp.ClientTimeout(REQUEST_LIMIT_SECONDS)
    # A kept connection could be reused just as the server closes it, which is no failure of its.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    async with aiohttp.ClientSession(server.url, connector=connector, timeout=limit) as session:
        clients = Clients(session)
        await clients.learn_answers()
        start = time.monotonic()
        end = start + 60 * minutes
        running = asyncio.gather(*(clients.run(seed, end) for seed in range(CLIENTS)))
        memory = await watch(server, clients, start, end)
        await running
    return clients, memory


def of_requests(server: Server, clients: Clients) -> Iterator[tuple[bool, str]]:
    def tally(what: str, *kinds: str) -> tuple[bool, str]:
        failures = [failure for kind in kinds for failure in clients.failures.get(kind, ())]
        text = f"{sum(clients.done[kind] for kind in kinds)} {what}, and {len(failures)} failed"
        holds = not failures and all(clients.done[kind] for kind in kinds)
        return holds, "\n     ".join([text, *list(dict.fromkeys(failures))[:5]])

    yield tally("plain requests got all their tokens", "plain")
    yield tally("streams got all their tokens", "streamed")
    yield tally("repeated questions got the idle server's answer", "repeated")
    yield tally("invalid requests got 4xx", "invalid")
    yield tally("clients hung up", "dropped_stream", "dropped_early")
    logged = set(re.findall(r"Request (cmpl-[0-9a-f]+)\S* aborted", server.log.read_text()))
    aborted, dropped = len(logged.intersection(clients.dropped_streams)), clients.dropped_streams
    yield 0 < aborted == len(dropped), f"{aborted} of {len(dropped)} dropped streams were aborted"
    ended = server.metric("vllm:request_success_total")
    text = f"{ended:.0f} sequences ran to their end, and clients waited for {clients.sequences}"
    yield ended == clients.sequences, text


def of_engine(server: Server) -> Iterator[tuple[bool, str]]:
    preemptions, log = server.metric("vllm:num_preemptions_total"), server.log.read_text()
    yield preemptions > 0, f"{preemptions:.0f} preemptions"
    accepted = accepted_tokens(server)
    yield accepted > 0, f"{accepted:.0f} of {drafted_tokens(server):.0f} drafts were accepted"
    steps: Counter[str] = Counter()
    for mode, count in re.findall(r"\| (FULL|NONE) +\| (\d+) +\|", log):
        steps[mode] += int(count)
    yield steps["FULL"] > 0, f"{steps['FULL']} of {steps.total()} logged steps replayed a graph"
    errors = re.findall(r"^.*\b(?:ERROR|Traceback)\b.*", log, re.MULTILINE)
    yield not errors, "\n     ".join([f"{len(errors)} lines of errors in the log", *errors[-5:]])
    held = round(server.metric("vllm:kv_cache_usage_perc") * (BLOCKS - 1))  # less the null block
    left = sum(server.metric(f"vllm:num_requests_{state}") for state in ("running", "waiting"))
    yield held == left == 0, f"{held} blocks and {left:.0f} requests are left at the end"


def of_memory(periods: list[list[float]]) -> tuple[bool, str]:
    levels = [level(samples) for samples in periods[WARM_UP_PERIODS:]]
    drift = max(levels) / min(levels) - 1
    text = f"memory stayed within {drift:.2%} after the warm-up: {min(levels):.0f} to "
    return drift <= MOST_DRIFT, f"{text}{max(levels):.0f} MiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20, help="of which a fifth warms up")
    minutes = parser.parse_args().minutes
    if not minutes > 0:
        parser.error("--minutes must be above 0")

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the server is ended too
    command = [Path(sys.executable).with_name("vllm"), "serve", MODEL, *FLAGS]
    with serve(command, {"VLLM_CANN_DEVICE": "cpu", "VLLM_LOGGING_LEVEL": "INFO"}) as server:
        try:
            clients, memory = asyncio.run(load(server, minutes))
            wait_until_idle([server])
            verdicts = [*of_requests(server, clients), *of_engine(server), of_memory(memory)]
        except Exception:  # as when the server has died
            print(server.log.read_text()[-6000:], file=sys.stderr)
            raise
    for holds, text in verdicts:
        print("ok  " if holds else "FAIL", text)
    sys.exit(not all(holds for holds, _ in verdicts))


if __name__ == "__main__":
    main()
