"""One stream's decode rate for an MoE model through HTTP, against the memory bandwidth limit."""

import argparse
import math
import os
import signal
import statistics
import sys
import time
from pathlib import Path

from huggingface_hub import snapshot_download
from safetensors import safe_open
from transformers import AutoConfig

from benchmarks.limits import Machine
from benchmarks.perplexity import Perplexity
from benchmarks.race import WIDTHS, Weights
from benchmarks.servers import Server, serve, wait_until_idle

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
NEW_TOKENS = 128


def active_weights() -> Weights:
    """The weights that one token reads, counting only the experts that it chooses."""
    config = AutoConfig.from_pretrained(MODEL)
    share = {2: 1, 3: config.num_experts_per_tok / config.num_local_experts}  # by dimensions
    folder = snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"])
    with safe_open(Path(folder, "model.safetensors"), "numpy") as checkpoint:
        shapes = {name: checkpoint.get_slice(name).get_shape() for name in checkpoint.keys()}  # noqa: SIM118
    sizes = {name: int(math.prod(s) * share.get(len(s), 0)) for name, s in shapes.items()}
    head = sizes.pop("model.embed_tokens.weight")
    return Weights(sum(sizes.values()), head)


def tokens_a_second(server: Server, turn: int) -> float:
    """The decode rate of one request, including the prefill of its short prompt."""
    body = {"model": MODEL, "prompt": f"Story {turn}: once", "max_tokens": NEW_TOKENS}
    start = time.perf_counter()
    reply = server.post("/v1/completions", body | {"temperature": 0, "ignore_eos": True})
    return reply["usage"]["completion_tokens"] / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", choices=WIDTHS, default="16-bit")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the server is ended too
    cores, weights, width = len(os.sched_getaffinity(0)), active_weights(), WIDTHS[options.weights]
    size = (weights.layers * width.layer_bits + weights.head * width.head_bits) / 8
    machine, rates = Machine.measure(cores), []
    command = [Path(sys.executable).with_name("vllm"), "serve", MODEL, "--max-model-len", 4096]
    with serve([*command, *width.flags]) as server:
        for turn in range(options.rounds + 1):
            rates.append(tokens_a_second(server, turn))
            wait_until_idle([server])
            machine = machine.best_of(Machine.measure(cores))
        del rates[0]  # the first round warms up
        limit, rate = machine.bytes_per_second / size, statistics.median(rates)
        print(f"{MODEL} reads {size / 1e6:.0f} MB a token, on {cores} cores with at best {machine}")
        spread = f"{min(rates):.1f} to {max(rates):.1f}"
        print(f"{rate:.1f} tokens/s ({spread}), {rate / limit:.0%} of the limit of {limit:.1f}")
        perplexity = Perplexity(MODEL)
        ratio = perplexity.ratio(server)
        print(f"perplexity {ratio:.4f} times float32's {perplexity.of_float32:.2f}")


if __name__ == "__main__":
    main()
