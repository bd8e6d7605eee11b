"""Compare two TP ranks, each on half of the cores, with one rank on all of them, through HTTP.

The model has the shape of Llama 3.2 1B and random weights. Each round sends both servers the same
prompts, and they take turns to go first. A ratio is two ranks over one, and the median of the
rounds is printed. The workloads are those of the race.
"""

import argparse
import signal
import statistics
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from transformers import LlamaConfig

from benchmarks.race import SCENARIOS, WIDTHS, print_row
from benchmarks.servers import Server, serve, wait_until_idle
from benchmarks.workloads import Workload

SHAPE = {
    "architectures": ["LlamaForCausalLM"],
    "dtype": "bfloat16",
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 2048,
    "tie_word_embeddings": True,
}
MODEL = "random-1b"
WORKLOADS = SCENARIOS["dense"].workloads


def compare(name: str, servers: list[Server], rounds: int) -> None:
    workload = WORKLOADS[name]
    rates: list[list[float]] = [[], []]
    for turn in range(rounds):
        for at in turn % 2, 1 - turn % 2:
            wait_until_idle(servers)
            rates[at].append(workload.run(servers[at], MODEL, f"{name}{turn}"))
    ratios = [two / one for one, two in zip(*rates, strict=True)]
    verdict = f"ratio {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
    medians = (f"{statistics.median(column):.1f}" for column in rates)
    print_row(f"{name}, tokens/s", *medians, f"  {verdict}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"default: {' '.join(WORKLOADS)}")
    parser.add_argument("--weights", choices=WIDTHS, default="16-bit")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if set(arguments.workloads) - set(WORKLOADS) or arguments.rounds < 1:
        parser.error(f"choose workloads from {', '.join(WORKLOADS)}, and at least one round")

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are ended too
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        LlamaConfig.from_dict(SHAPE).save_pretrained(folder)
        command = [Path(sys.executable).with_name("vllm"), "serve", folder]
        flags = ["--served-model-name", MODEL, "--load-format", "dummy", "--skip-tokenizer-init"]
        flags += ["--max-num-seqs", "16", "--kv-cache-memory-bytes", str(2**29)]
        flags += WIDTHS[arguments.weights].flags
        servers = [stack.enter_context(serve([*command, *flags, "-tp", size])) for size in (1, 2)]
        for server in servers:
            Workload(streams=16, prompt_tokens=16, new_tokens=4).warm_up(server, MODEL, "warm-up")
        print_row("", "one rank", "two ranks")
        for name in arguments.workloads or WORKLOADS:
            compare(name, servers, arguments.rounds)


if __name__ == "__main__":
    main()
