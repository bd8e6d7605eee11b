"""Ten times the prompt, the sequences and the model on `cpu`, and a decode step's host cost.

A ratio is the growth in time or memory over the growth in work, so 1 is in proportion.
Each engine has a process of its own. The small case and the large one take turns.

The model is SmolLM2-135M-Instruct, and then random weights in the shapes of SmolLM2-360M and
Llama-3.2-3B. The plugin's part of a decode step is all of the worker's time outside the native
kernels, at 256 sequences of up to 35 tokens. Each run takes the median of 15 steps.
"""

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from benchmarks.servers import LOCAL_ONLY
from benchmarks.soak import MODEL
from benchmarks.workloads import Workload

PARTS = "prompt", "sequences", "model", "host"
JOBS = {
    "prompt": (Workload(1, 800, 1), Workload(1, 8000, 1)),
    "sequences": (Workload(24, 16, 16), Workload(256, 16, 16)),
}
MODEL_JOBS = {"decode": Workload(1, 1, 16), "prefill": Workload(1, 128, 1)}
SHAPES = {  # of SmolLM2-360M, and of Llama-3.2-3B
    "num_hidden_layers": (32, 28),
    "hidden_size": (960, 3072),
    "intermediate_size": (2560, 8192),
    "num_attention_heads": (15, 24),
    "num_key_value_heads": (5, 8),
    "vocab_size": (49152, 128256),
}
TARGET_MS, PART_LIMIT_SECONDS = 2, 3600

Clock = Callable[[], float]


@contextmanager
def new_process() -> Iterator[Callable[..., Any]]:
    """Calls a function there."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        yield lambda function, *args: pool.apply_async(function, args).get(PART_LIMIT_SECONDS)


def print_growth(name: str, rounds: Sequence[tuple[Any, Any]]) -> None:
    """Memory is read in the first round, before the large case has left any behind."""
    small, large = rounds[0]
    _, memory, operations, needed = (b / a for a, b in zip(small, large, strict=True))
    first, second = (statistics.median(pair[at].seconds for pair in rounds) for at in (0, 1))
    ratios = [b.seconds / a.seconds / operations for a, b in rounds]
    print(
        f"| {name} | {first:.2f} to {second:.2f} | {operations:.1f} | "
        f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}) | "
        f"{small.mebibytes:,.0f} to {large.mebibytes:,.0f} | {needed:.2f} | "
        f"{memory / needed:.2f} |",
        flush=True,
    )


def grow_job(name: str, rounds: int, clock: Clock) -> None:
    from benchmarks.scale_growth import run, start

    with new_process() as call:
        call(start, {"model": MODEL, "max_num_seqs": 256}, clock)
        small, large = JOBS[name]
        print_growth(name, [(call(run, small), call(run, large)) for _ in range(rounds)])


def grow_model(rounds: int, clock: Clock) -> None:
    from transformers import LlamaConfig

    from benchmarks.scale_growth import run, start

    with new_process() as small, new_process() as large:
        starts = []
        for call, shape in zip((small, large), zip(*SHAPES.values(), strict=True), strict=True):
            with tempfile.TemporaryDirectory() as folder:
                sizes: dict[str, Any] = dict(zip(SHAPES, shape, strict=True))
                config = LlamaConfig(architectures=["LlamaForCausalLM"], dtype="bfloat16", **sizes)
                config.tie_word_embeddings = True
                config.save_pretrained(folder)
                options = {"model": folder, "load_format": "dummy", "skip_tokenizer_init": True}
                starts.append(call(start, options, clock))
        print_growth("model, start", [(starts[0], starts[1])])
        for name, job in MODEL_JOBS.items():
            pairs = [(small(run, job), large(run, job)) for _ in range(rounds)]
            print_growth(f"model, {name}", pairs)


def print_host_costs(clock: Clock) -> None:
    from benchmarks.scale_host import SEQUENCES, host_costs

    print(f"\n| ms a step, {SEQUENCES} sequences | The plugin | vLLM's scheduler | Kernels |")
    with new_process() as call:
        steps = call(host_costs, MODEL, clock)
    for name, step in steps.items():
        plugin, scheduler, kernels = (seconds * 1e3 for seconds in step)
        verdict = "" if plugin < TARGET_MS else f" (over {TARGET_MS})"
        print(f"| {name} | {plugin:.2f}{verdict} | {scheduler:.2f} | {kernels:.0f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PARTS)
    parser.add_argument("--rounds", type=int, default=5)
    busy = "for a busy machine: use one thread, and count its time on the processor"
    parser.add_argument("--cpu-time", action="store_true", help=busy)
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("choose at least one round")

    os.environ.update(LOCAL_ONLY, VLLM_CANN_DEVICE="cpu", VLLM_LOGGING_LEVEL="ERROR")
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    if arguments.cpu_time:
        os.environ["VLLM_CANN_CPU_THREADS"] = "1"
    clock = time.thread_time if arguments.cpu_time else time.perf_counter
    if arguments.only != "host":
        print("| | Seconds | Growth in operations | Ratio | Peak MiB | Growth in bytes | Ratio |")
    for part in [arguments.only] if arguments.only else PARTS:
        if part in JOBS:
            grow_job(part, arguments.rounds, clock)
        elif part == "model":
            grow_model(arguments.rounds, clock)
        else:
            print_host_costs(clock)


if __name__ == "__main__":
    main()
