"""What a decode step costs the host with this plugin and with vllm-ascend, on the simulated A2.

vllm-ascend's wheel is installed into a folder of its own. Each plugin runs in its own process, and
the two take turns. The method is that of `benchmarks.host_time`: the simulator is hollow, and the
engine core's whole step is timed, as the median of 20 steps and then of 7 rounds.

Both plugins replay whole decode graphs, without torch.compile. CANN's own time is missing for both.
The time of Triton's launcher is missing too, which favours vllm-ascend. The fusion passes that it
runs under torch.compile are off, so its graphs hold more kernels than they would on a card.
"""

import argparse
import json
import select
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from benchmarks.host_time import BATCHES, MODEL, ROUNDS
from benchmarks.versus_ascend.engine import REPLY
from benchmarks.versus_ascend.install import VERSION, variables

LIMIT_SECONDS = 900
SAMPLINGS = {
    "greedy": {"temperature": 0},
    "sampled": {"temperature": 0.7, "top_p": 0.9, "top_k": 20},
}
# The host's work depends on the number of layers and not on their width, so experts are few.
_MOE = {"num_hidden_layers": 48, "hidden_size": 2048, "head_dim": 128, "vocab_size": 151936}
_MOE |= {"num_attention_heads": 32, "num_key_value_heads": 4, "moe_intermediate_size": 768}
_MOE |= {"num_experts": 16, "num_experts_per_tok": 8}
_MLA = {"num_hidden_layers": 61, "hidden_size": 2048, "intermediate_size": 1024}
_MLA |= {"num_attention_heads": 16, "num_key_value_heads": 16, "moe_intermediate_size": 256}
_MLA |= {"n_routed_experts": 32, "topk_method": "noaux_tc", "scoring_func": "sigmoid"}
MODELS = {
    "dense": ("qwen3", "Qwen3ForCausalLM", MODEL),
    "MoE": ("qwen3_moe", "Qwen3MoeForCausalLM", _MOE),
    "MLA": ("deepseek_v3", "DeepseekV3ForCausalLM", _MLA),
}
Figures = dict[str, float]


@contextmanager
def engine(plugin: str, model: Path) -> Iterator[Callable[[int, dict[str, Any]], Figures]]:
    command = [sys.executable, "-m", "benchmarks.versus_ascend.engine", plugin, str(model)]
    command.append(json.dumps([*SAMPLINGS.values()]))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen(command, env=variables(plugin, model), cwd=model, **pipes) as process:

        def measure(requests: int, sampling: dict[str, Any]) -> Figures:
            process.stdin.write(f"{json.dumps([requests, sampling])}\n".encode())
            while select.select([process.stdout], [], [], LIMIT_SECONDS)[0]:
                line = process.stdout.readline().decode()
                if not line:
                    sys.exit(f"The engine of the plugin '{plugin}' has ended.")
                if line.startswith(REPLY):
                    return json.loads(line.removeprefix(REPLY))
            sys.exit(f"The engine of the plugin '{plugin}' was silent for {LIMIT_SECONDS} s.")

        try:
            yield measure
        finally:
            process.kill()


def compare(name: str) -> Iterator[str]:
    from transformers import AutoConfig

    model_type, architecture, sizes = MODELS[name]
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        config = AutoConfig.for_model(model_type, dtype="bfloat16", **sizes)
        config.architectures = [architecture]
        config.save_pretrained(folder)
        plugins = [stack.enter_context(engine(plugin, folder)) for plugin in ("ours", "peer")]
        for measure in plugins:  # both have started before anything counts
            measure(1, SAMPLINGS["greedy"])
        for batch in BATCHES:
            for label, sampling in SAMPLINGS.items():
                rounds = [[measure(batch, sampling) for measure in plugins] for _ in range(ROUNDS)]
                yield f"| {name} | {batch} | {label} | {' | '.join(_cells(rounds))} |"


def _cells(rounds: list[list[Figures]]) -> Iterator[str]:
    ours, theirs = rounds[-1]
    for name in "launches", "copies", "syncs", "updates", "kernels":
        yield f"{ours[name]} / {theirs[name]}"
    ours_ms, theirs_ms = (
        1e3 * statistics.median(figures["seconds"] for figures in side)
        for side in zip(*rounds, strict=True)
    )
    yield f"{ours_ms:.2f} / {theirs_ms:.2f}"
    ratios = sorted(theirs["seconds"] / ours["seconds"] for ours, theirs in rounds)
    yield f"{statistics.median(ratios):.1f} ({ratios[0]:.1f} to {ratios[-1]:.1f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    names = parser.parse_args().models
    print(f"Simulated A2. Each cell is this plugin / vllm-ascend {VERSION}.")
    print(
        "| Model | Batch | Sampling | Launches | Copies | Syncs | Graph updates | "
        "Kernels in graphs | Host ms | Ratio (range) |"
    )
    for name in names:
        for row in compare(name):
            print(row, flush=True)


if __name__ == "__main__":
    main()
