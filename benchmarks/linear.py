"""The CPU back end's linear layer against the libraries in torch, on the race model's shapes."""

import os
import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from vllm_cann.backends.cpu import CpuBackend, KernelLibrary, runnable_levels

LAYER = [(1600, 960), (960, 960), (5120, 960), (960, 2560)]
ROUNDS = 7

Linear = Callable[[Tensor], Tensor]


def onednn(weight: Tensor) -> Linear:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight)
    return lambda x: torch.ops.mkldnn._linear_pointwise(x, packed, None, "none", [], "")


def main() -> None:
    threads = len(os.sched_getaffinity(0))
    ops = CpuBackend(KernelLibrary.installed(runnable_levels()[0]), threads)
    torch.set_num_threads(threads)

    def ours(weight: Tensor) -> Linear:
        packed = ops.pack_weight(weight)
        return lambda x: ops.linear(x, packed, None)

    def plain(weight: Tensor) -> Linear:
        return lambda x: functional.linear(x, weight)

    makers = {
        "ours bfloat16": (ours, torch.bfloat16),
        "oneDNN float32": (onednn, torch.float32),
        "torch float32": (plain, torch.float32),
    }
    if torch.ops.mkldnn._is_mkldnn_bf16_supported():
        makers["oneDNN bfloat16"] = onednn, torch.bfloat16
    # Enough layers that the weights come from memory, not from a cache.
    weights = [torch.randn(shape) for shape in LAYER * 12]
    models = {name: [make(w.to(dtype)) for w in weights] for name, (make, dtype) in makers.items()}

    print(f"Gop/s on {ops}")
    for tokens in (1, 16, 128, 1024):
        used = weights if tokens <= 16 else weights[: 2 * len(LAYER)]
        operations = 2 * tokens * sum(weight.numel() for weight in used)
        rates: dict[str, list[float]] = {name: [] for name in makers}
        for _ in range(ROUNDS):
            for name, (_, dtype) in makers.items():
                inputs = [torch.randn(tokens, weight.shape[1]).to(dtype) for weight in used]
                time.sleep(0.1)  # until the other pool's threads stop spinning
                start = time.perf_counter()
                for linear, x in zip(models[name], inputs, strict=False):
                    linear(x)
                rates[name].append(operations / (time.perf_counter() - start) / 1e9)
        ratio = statistics.median(a / max(b) for a, *b in zip(*rates.values(), strict=True))
        figures = (f"{name} {statistics.median(rates[name]):.0f}" for name in makers)
        print(f"{tokens:5} tokens", *figures, f"ratio {ratio:.2f}", sep="   ")


if __name__ == "__main__":
    main()
