"""Race vllm-cann against llama.cpp, vLLM's CPU back end and OpenVINO GenAI, through HTTP.

Each round sends every server the same requests in turn. A ratio is ours over the fastest peer of
that round, and the median of the rounds is printed. llama.cpp and OpenVINO get weights of the same
width as ours. The peers need cmake and 20 minutes to build, and stay in ~/.cache/vllm-cann-peers.

The scenario `dense` serves SmolLM2-360M-Instruct with no flag but --quantization, beside all peers.
The others run beside llama.cpp alone: `moe` is granite-3.1-1b-a400m-instruct, `long` decodes with
the dense model after 8,000 tokens, and `3b` is Llama-3.2-3B's shape with random weights.
At 16 bits llama.cpp runs in two formats, since F16 may decode faster and BF16 prefill faster.

The limit is what the linear layers alone would allow, and in `long` the reading of the KV cache
too, at the best memory bandwidth and arithmetic rate that the run has measured. Those are short
bursts, and a workload also meets the machine's slow spells.
"""

import argparse
import os
import signal
import statistics
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from benchmarks.checkpoints import DENSE, MOE, RANDOM_3B, find_checkpoint
from benchmarks.limits import Machine, Weights
from benchmarks.peers import Peers, Starter
from benchmarks.perplexity import Perplexity
from benchmarks.servers import Server, serve, wait_until_idle
from benchmarks.workloads import LongDecode, Workload

MODEL = DENSE
OURS = "vllm-cann"
IDLE_SECONDS = 20
CONTENDER_SHARE = 0.75  # of the fastest peer's rate


class Width(NamedTuple):
    flags: tuple[str, ...]
    layer_bits: float  # that we read for a weight
    head_bits: int
    llama_formats: tuple[str, ...]
    openvino_format: str


WIDTHS = {
    "16-bit": Width((), 12, 12, ("BF16", "F16"), "fp16"),  # packed without loss
    "w8a8": Width(("--quantization", "w8a8"), 8, 8, ("Q8_0",), "int8"),
    "w4a8": Width(("--quantization", "w4a8"), 4.5, 8, ("Q4_0",), "int4"),  # with its scales
}


class Scenario(NamedTuple):
    model: str
    workloads: dict[str, Workload | LongDecode]
    flags: tuple[str, ...] = ()
    context: int = 1280  # the tokens that a peer keeps for each stream
    flash_attention: tuple[str, ...] = ("on",)  # llama.cpp runs once with each setting


SINGLE = Workload(streams=1, prompt_tokens=16, new_tokens=128)
BATCH = Workload(streams=16, prompt_tokens=128, new_tokens=64)
PREFILL = Workload(streams=1, prompt_tokens=1024, new_tokens=1)
SHORT_CONTEXT = ("--max-model-len", "1280")
SCENARIOS = {
    "dense": Scenario(DENSE, {"single": SINGLE, "batch": BATCH, "prefill": PREFILL}),
    "moe": Scenario(MOE, {"single": SINGLE, "prefill": PREFILL}, SHORT_CONTEXT),
    "long": Scenario(
        DENSE,
        {"decode": LongDecode(prompt_tokens=8000, new_tokens=64)},
        ("--enable-prompt-tokens-details",),
        context=8192,
        flash_attention=("on", "off"),
    ),
    "3b": Scenario(
        RANDOM_3B, {"single": Workload(1, 4, 24), "prefill": Workload(1, 256, 1)}, SHORT_CONTEXT
    ),
}


def our_starter(scenario: Scenario, checkpoint: Path, width: Width) -> Starter:
    command = [Path(sys.executable).with_name("vllm"), "serve", checkpoint]
    return serve([*command, "--served-model-name", scenario.model, *scenario.flags, *width.flags])


def peer_starters(
    peers: Peers, scenario: Scenario, width: Width, machine: Machine
) -> dict[str, Starter]:
    peers.install()
    streams = max(workload.streams for workload in scenario.workloads.values())
    starters = {
        f"llama {format} FA {flash}": peers.llama(format, flash, streams, scenario.context)
        for format in width.llama_formats
        for flash in scenario.flash_attention
    }
    if scenario is SCENARIOS["dense"]:
        # Without bfloat16 instructions, vLLM's CPU back end is fastest in float32.
        dtype = "bfloat16" if machine.has_bfloat16 else "float32"
        starters[f"vLLM CPU {dtype}"] = peers.vllm(dtype, scenario.context)
        starters[f"OpenVINO {width.openvino_format}"] = peers.openvino(width.openvino_format)
    return starters


def print_row(title: str, *cells: str) -> None:
    print(f"{title:18}", *(f"{cell:>17}" for cell in cells), flush=True)


def print_footprints(servers: dict[str, Server]) -> None:
    print_row("ready in, s", *(f"{server.start_seconds:.1f}" for server in servers.values()))
    print_row("memory, GiB", *(f"{s.memory_bytes() / 2**30:.2f}" for s in servers.values()))
    before = [server.cpu_seconds() for server in servers.values()]
    time.sleep(IDLE_SECONDS)
    used = [s.cpu_seconds() - start for s, start in zip(servers.values(), before, strict=True)]
    print_row("idle, of a core", *(f"{seconds / IDLE_SECONDS:.1%}" for seconds in used))


def race(
    name: str, scenario: Scenario, servers: dict[str, Server], rounds: int, quick: bool
) -> list[dict[str, float]]:
    """Each round's tokens a second, by server."""
    workload = scenario.workloads[name]

    def rate(server: Server, turn: int) -> float:
        wait_until_idle(servers.values())
        return workload.run(server, scenario.model, f"{name} {turn}")

    for server in servers.values():
        workload.warm_up(server, scenario.model, f"{name} warm-up")
    table, running = [], list(servers)
    for turn in range(rounds):
        table.append(rates := {title: rate(servers[title], turn) for title in running})
        if quick and turn == 0:
            floor = CONTENDER_SHARE * fastest_peer(rates)
            running = [title for title in running if title == OURS or rates[title] >= floor]
    return table


def fastest_peer(rates: dict[str, float]) -> float:
    return max((rate for title, rate in rates.items() if title != OURS), default=0)


def print_result(name: str, table: list[dict[str, float]], limit: float) -> None:
    rates = {
        title: statistics.median(row[title] for row in table if title in row) for title in table[0]
    }
    verdict = f"{rates[OURS] / limit:.0%} of the limit of {limit:.1f}"
    if len(rates) > 1:
        ratios = [row[OURS] / fastest_peer(row) for row in table]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        verdict = f"ratio {statistics.median(ratios):.2f} ({spread}), {verdict}"
    cells = (f"{rate:.1f}{'' if title in table[-1] else '*'}" for title, rate in rates.items())
    print_row(f"{name}, tokens/s", *cells, f"  {verdict}")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help="default: all of the scenario's")
    parser.add_argument("--scenario", choices=SCENARIOS, default="dense")
    parser.add_argument("--weights", choices=WIDTHS, default="16-bit")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--alone", action="store_true", help="leave the peers out")
    parser.add_argument(
        "--quick",
        action="store_true",
        help=f"a peer below {CONTENDER_SHARE} of the fastest peer's rate in the first round "
        "runs no more rounds, and its figure is marked with *",
    )
    parser.add_argument(
        "--llama-format",
        choices=WIDTHS["16-bit"].llama_formats,
        help="at 16 bits, run llama.cpp in this format and not in both, to save memory or time",
    )
    parser.add_argument("--footprints", action="store_true", help="add start, memory and idle use")
    parser.add_argument("--perplexity", action="store_true", help="add ours over float32's")
    parser.add_argument("--peers", type=Path, default=Path.home() / ".cache/vllm-cann-peers")
    arguments = parser.parse_args()
    scenario = SCENARIOS[arguments.scenario]
    if set(arguments.workloads) - set(scenario.workloads) or arguments.rounds < 1:
        names = ", ".join(scenario.workloads)
        parser.error(f"choose workloads from {names}, and at least one round")
    if arguments.llama_format and arguments.weights != "16-bit":
        parser.error("--llama-format needs --weights 16-bit")
    if arguments.perplexity and scenario.model == RANDOM_3B:
        parser.error("random weights have no useful perplexity; leave out --perplexity")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are ended too
    scenario, width = SCENARIOS[arguments.scenario], WIDTHS[arguments.weights]
    if arguments.llama_format:
        width = width._replace(llama_formats=(arguments.llama_format,))
    cores, cache = sorted(os.sched_getaffinity(0)), arguments.peers.resolve()
    checkpoint = find_checkpoint(scenario.model, cache)
    weights = Weights.count(checkpoint, width.layer_bits, width.head_bits)
    machine = Machine.measure(len(cores))
    starters = {OURS: our_starter(scenario, checkpoint, width)}
    if not arguments.alone:
        peers = Peers(cache, scenario.model, checkpoint, cores)
        starters |= peer_starters(peers, scenario, width, machine)
    with ExitStack() as stack:
        servers = {name: stack.enter_context(starter) for name, starter in starters.items()}
        print_row("", *servers)
        if arguments.footprints:
            print_footprints(servers)
        for name in arguments.workloads or scenario.workloads:
            table = race(name, scenario, servers, arguments.rounds, arguments.quick)
            machine = machine.best_of(Machine.measure(len(cores)))
            print_result(name, table, scenario.workloads[name].limit(machine, weights))
        if arguments.perplexity:
            perplexity = Perplexity(scenario.model)
            ratio, exact = perplexity.ratio(servers[OURS]), perplexity.of_float32
            print_row("perplexity", f"{ratio:.4f}", f"  times float32's {exact:.2f}")
    print(f"{scenario.model} on {len(cores)} cores, at best {machine}")


if __name__ == "__main__":
    main()
