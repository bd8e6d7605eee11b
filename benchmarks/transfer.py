"""KV transfers between real servers, on two network namespaces. It needs the right to make those.

bandwidth: the decoder's bytes over its seconds for a prompt, against the bare transport.
layerwise: time to the first token through each of the proxy's flows, on a slowed link.
"""

import argparse
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from huggingface_hub import snapshot_download

from benchmarks.race import MODEL, print_row
from tests.families.nodes import Commands, two_nodes, why_no_nodes
from tests.families.servers import Server
from tests.families.splitting import Site, computed, prefill, started
from tests.hub import downloaded

PROMPT_TOKENS = 2049
_FLAGS = "--enforce-eager --dtype bfloat16 --block-size 128 --max-model-len 2304"
_FLAGS += f" --max-num-batched-tokens 2304 --kv-cache-memory-bytes {2**28}"
_REST_SECONDS = 1.5  # vLLM's engine spins for a second after a request


def prompt_of(seed: int) -> list[int]:
    return random.Random(seed).choices(range(1000, 30000), k=PROMPT_TOKENS)


def servers(site: Site, model: str, transport: str) -> Sequence[Server]:
    transfer = {"kv_connector_extra_config": {"transport": transport}}
    decoder = site.decoder(model, f"{_FLAGS} --no-enable-prefix-caching", transfer)
    return started(site.prefiller(model, _FLAGS, transfer), decoder)


@contextmanager
def raw_link(site: Site, transport: str, size: int) -> Iterator[Callable[[], float]]:
    near, far = site.nodes[1], site.nodes[0]
    words = sys.executable, "-m", "benchmarks.raw_link", transport, size
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    subprocess.Popen(far.command(*words, far.address), **pipes).stdout.readline()
    with subprocess.Popen(near.command(*words, near.address, far.address), **pipes) as reader:

        def seconds() -> float:
            reader.stdin.write(b"\n")
            reader.stdin.flush()
            return float(reader.stdout.readline())

        yield seconds


def compare(name: str, rounds: int, *measures: Callable[[int], float]) -> None:
    """The ratio is of the second to the first. Two rounds warm up."""

    def rested(measure: Callable[[int], float], turn: int) -> float:
        time.sleep(_REST_SECONDS)
        return measure(turn)

    table = [[rested(measure, turn) for measure in measures] for turn in range(rounds + 2)][2:]
    ratios = [second / first for first, second in table]
    medians = (f"{statistics.median(column):.2f}" for column in zip(*table, strict=True))
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    print_row(name, *medians, f"  ratio {statistics.median(ratios):.2f} ({spread})")


def bandwidth(site: Site, model: str, transport: str, rounds: int) -> None:
    prefiller, decoder = servers(site, model, transport)

    def transfer() -> Sequence[float]:
        names = "vllm:cann_kv_bytes", "vllm:cann_kv_seconds"
        before, offer = [*map(decoder.metric, names)], prefill(prefiller, prompt_of(0))
        decoder.ask(prompt_of(0), 2, kv_transfer_params=offer)
        return [decoder.metric(name) - old for name, old in zip(names, before, strict=True)]

    def ours(_: int) -> float:
        size, seconds = transfer()
        return size / seconds / 1e9

    size = int(transfer()[0])
    with raw_link(site, transport, size) as seconds:
        print_row(f"{size / 1e6:.0f} MB, GB/s", "bare", "KV cache")
        compare(f"  {transport}", rounds, lambda _: size / seconds() / 1e9, ours)


def layerwise(site: Site, model: str, transport: str, rounds: int, megabits: int) -> None:
    sides = servers(site, model, transport)

    def through(*flags: str) -> Callable[[int], float]:
        (proxy,) = started(site.proxy(*sides, *flags))

        def first_token(turn: int) -> float:
            before, start = computed(sides[1]), time.perf_counter()
            proxy.ask(prompt_of(2 * turn + len(flags)), 1)
            seconds = time.perf_counter() - start
            assert computed(sides[1]) == before + 1, "the decoder has recomputed the prompt"
            return seconds

        return first_token

    with site.slowed(megabits):
        print_row(f"{megabits} Mbit/s, s", "at the end", "layerwise")
        compare(f"  {transport}", rounds, through(), through("--layerwise"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["bandwidth", "layerwise"])
    parser.add_argument("--transport", choices=["tcp", "mooncake"])
    parser.add_argument("--rounds", type=int, help="default: 15 for bandwidth, 3 for layerwise")
    parser.add_argument("--megabits", type=int, default=100, help="of the slowed link")
    given = parser.parse_args()
    if reason := why_no_nodes():
        parser.error(reason)
    model = snapshot_download(downloaded(MODEL), local_files_only=True, allow_patterns="*.json")
    plans = {bandwidth: [given.rounds or 15], layerwise: [given.rounds or 3, given.megabits]}
    with closing(Commands()) as commands:
        for measure, more in plans.items():
            for transport in [given.transport] if given.transport else ["tcp", "mooncake"]:
                if given.only in (None, measure.__name__):
                    with ExitStack() as stack:
                        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
                        site = Site(commands, stack.enter_context(two_nodes()), folder)
                        measure(site, model, transport, *more)


if __name__ == "__main__":
    main()
