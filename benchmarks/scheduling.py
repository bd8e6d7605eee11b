"""Time per token with async scheduling on and off, and to the first token under each scheduler.

The servers take turns at the same fresh random prompts, through HTTP. A ratio is to the first
server's time in that round, and the median of the rounds is printed.
"""

import argparse
import json
import random
import signal
import statistics
import sys
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from benchmarks.race import MODEL, print_row
from benchmarks.servers import Server, serve, wait_until_idle

PREFILL_FIRST = json.dumps({"ascend_scheduler_config": {"enabled": True}})


class Times(NamedTuple):
    """In seconds, and the mean of the requests."""

    first_token: float
    per_token: float


class Traffic(NamedTuple):
    requests: int
    seconds_apart: float
    prompt_tokens: int
    new_tokens: int

    def run(self, server: Server, seed: str) -> Times:
        def complete(number: int) -> Times:
            time.sleep(number * self.seconds_apart)
            choose = random.Random(f"{seed} {number}").choices
            body = {"prompt": choose(range(1000, 30000), k=self.prompt_tokens), "ignore_eos": True}
            body |= {"max_tokens": self.new_tokens, "temperature": 0, "return_token_ids": True}
            start = time.perf_counter()
            times = [time.perf_counter() for _ in server.stream("/v1/completions", body)]
            return Times(times[0] - start, (times[-1] - times[0]) / (self.new_tokens - 1))

        with ThreadPoolExecutor(self.requests) as pool:
            columns = zip(*pool.map(complete, range(self.requests)), strict=True)
        return Times(*map(statistics.mean, columns))


class Comparison(NamedTuple):
    flags: Mapping[str, Sequence[str]]
    traffic: Mapping[str, Traffic]


COMPARISONS = {
    "async": Comparison(
        {"sync": ["--no-async-scheduling"], "async": ["--async-scheduling"]},
        {"one stream": Traffic(1, 0, 16, 128), "16 streams": Traffic(16, 0, 16, 64)},
    ),
    "schedulers": Comparison(
        {"vLLM's": [], "prefill first": ["--additional-config", PREFILL_FIRST]},
        {"burst": Traffic(12, 0, 300, 32), "arrivals": Traffic(12, 1, 300, 64)},
    ),
}


def compare(name: str, traffic: Traffic, servers: Sequence[Server], rounds: int) -> None:
    def timed(server: Server, turn: int) -> Times:
        wait_until_idle(servers)
        return traffic.run(server, f"{name} {turn}")

    table = [[timed(server, turn) for server in servers] for turn in range(rounds + 1)]
    del table[0]  # the first round warms up
    for title, field in ("  first token, ms", "first_token"), ("  per token, ms", "per_token"):
        seconds = [[getattr(times, field) for times in row] for row in table]
        ratios = [second / first for first, second in seconds]
        medians = (f"{1000 * statistics.median(c):.1f}" for c in zip(*seconds, strict=True))
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print_row(title, *medians, f"  ratio {statistics.median(ratios):.2f} ({spread})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("comparisons", nargs="*", help=f"default: {' '.join(COMPARISONS)}")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    if set(arguments.comparisons) - set(COMPARISONS) or arguments.rounds < 1:
        parser.error(f"choose from {', '.join(COMPARISONS)}, and at least one round")

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are ended too
    command = [Path(sys.executable).with_name("vllm"), "serve", MODEL]
    for chosen in arguments.comparisons or COMPARISONS:
        flags, traffics = COMPARISONS[chosen]
        with ExitStack() as stack:
            servers = [stack.enter_context(serve([*command, *own])) for own in flags.values()]
            for name, traffic in traffics.items():
                print_row(name, *flags)
                compare(name, traffic, servers, arguments.rounds)


if __name__ == "__main__":
    main()
