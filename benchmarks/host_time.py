"""What a decode step costs the host on an Ascend chip: launches, and time.

The simulator is hollow here. It checks and computes nothing, and none of its Python runs, so the
time is that of vLLM, the plugin and torch_npu's real C++. CANN's own share is missing.

The model has the shape of Qwen3-0.6B, with 28 layers. The engine core's whole step is timed. An
eager engine and one with graphs take turns for seven rounds, and the median counts.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import count
from typing import Any

from benchmarks.servers import LOCAL_ONLY

# The shape of Qwen3-0.6B.
MODEL = {"num_hidden_layers": 28, "hidden_size": 1024, "intermediate_size": 3072, "head_dim": 128}
MODEL |= {"num_attention_heads": 16, "num_key_value_heads": 8, "vocab_size": 151936}
BATCHES, ROUNDS, STEPS = (1, 16, 256), 7, 20
SAMPLING: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "temperature, seed": {"temperature": 0.7, "seed": 1},
    "+ top-p": {"temperature": 0.7, "top_p": 0.9},
    "+ top-k": {"temperature": 0.7, "top_p": 0.9, "top_k": 20},
    "+ penalties": {"temperature": 0.7, "top_p": 0.9, "top_k": 20, "repetition_penalty": 1.1},
    "greedy, logprobs": {"temperature": 0, "logprobs": 5},
}
_ids = count()


@dataclass(frozen=True)
class Step:
    seconds: float
    counts: Any


@contextmanager
def decoding(llm: Any, requests: int, **options: Any) -> Iterator[None]:
    from vllm import SamplingParams

    engine, params = llm.llm_engine, SamplingParams(max_tokens=400, ignore_eos=True, **options)
    prompt = {"prompt_token_ids": [5] * 16}
    ids = [engine.add_request(str(next(_ids)), prompt, params) for _ in range(requests)]
    for _ in range(24):  # until it is steady
        engine.step()
    yield
    engine.abort_request(ids, internal=True)


def measure(simulator: Any, llm: Any, requests: int, **options: Any) -> Step:
    """The engine core's whole step: scheduling, the worker, and taking in its output."""
    step, seconds = llm.llm_engine.engine_core.get_output, []
    with decoding(llm, requests, **options):
        for _ in range(STEPS):
            with simulator.counting() as counts:
                start = time.perf_counter()
                step()
                seconds.append(time.perf_counter() - start)
    return Step(statistics.median(seconds), counts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chip", choices=("a2", "a3", "310p"), default="a2")
    name = parser.parse_args().chip
    os.environ.update(LOCAL_ONLY, VLLM_CANN_DEVICE=f"sim-{name}", VLLM_LOGGING_LEVEL="ERROR")
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    from transformers import Qwen3Config
    from vllm import LLM

    from vllm_cann.hardware import CHIPS
    from vllm_cann.simulator import install

    simulator = install(CHIPS[name])
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        Qwen3Config(architectures=["Qwen3ForCausalLM"], **MODEL).save_pretrained(folder)
        stack.enter_context(simulator.hollow())
        options = {"load_format": "dummy", "skip_tokenizer_init": True, "max_model_len": 4096}
        options |= {"max_num_seqs": max(BATCHES), "num_gpu_blocks_override": 600}
        eager, graphs = (LLM(folder, enforce_eager=flag, **options) for flag in (True, False))

        print(f"\nSimulated {simulator.chip}, {MODEL['num_hidden_layers']} layers, greedy")
        print("| Batch | Eager: launches | ms | Graphs: launches | updates | ms | Ratio (range) |")
        for batch in BATCHES:
            rounds = [
                [measure(simulator, llm, batch, temperature=0) for llm in (eager, graphs)]
                for _ in range(ROUNDS)
            ]
            ratios = sorted(slow.seconds / fast.seconds for slow, fast in rounds)
            slow_ms, fast_ms = (
                statistics.median(r[n].seconds for r in rounds) * 1e3 for n in (0, 1)
            )
            slow, fast = (step.counts for step in rounds[-1])
            print(
                f"| {batch} | {slow.launches} | {slow_ms:.1f} | {fast.launches} | "
                f"{fast.updated_launches} | {fast_ms:.2f} | "
                f"{statistics.median(ratios):.1f} ({ratios[0]:.1f} to {ratios[-1]:.1f}) |"
            )

        print("\n| Sampling, batch 16, graphs | Launches | Copies to the device | Syncs | ms |")
        rounds = [
            [measure(simulator, graphs, 16, **sampling) for sampling in SAMPLING.values()]
            for _ in range(ROUNDS)
        ]
        for label, steps in zip(SAMPLING, zip(*rounds, strict=True), strict=True):
            counts, seconds = steps[-1].counts, statistics.median(step.seconds for step in steps)
            figures = counts.launches, counts.copies_to_device, counts.syncs
            print(f"| {label} | {' | '.join(map(str, figures))} | {seconds * 1e3:.2f} |")


if __name__ == "__main__":
    main()
