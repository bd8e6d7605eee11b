"""One decode step of sparse attention on the CPU, against dense attention to the same cache.

The layer has the sizes of GLM-5. Each figure is the median of rounds that take turns.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import torch

from vllm_cann.backends.cpu import CpuBackend, KernelLibrary, runnable_levels
from vllm_cann.hardware.mla import IndexerShape, MLAShape
from vllm_cann.ops import KVCache
from vllm_cann.ops.conformance.attention import make_metadata
from vllm_cann.ops.indexer import IndexerInputs, indexer_parts
from vllm_cann.ops.mla import MLAInputs, MLALayer, mla_parts

SHAPE = MLAShape(64, kv_lora_rank=512, qk_nope_head_dim=192, qk_rope_head_dim=64, v_head_dim=256)
INDEXER = IndexerShape(index_n_heads=32, index_head_dim=128, index_topk=2048)
BLOCK_SIZE = 128
DTYPE = torch.bfloat16


def noise(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=DTYPE)


def steps_at(
    ops: CpuBackend, layer: MLALayer, cache: KVCache, length: int
) -> dict[str, Callable[[], object]]:
    block_table = torch.randperm(len(cache.values) - 1)[None] + 1
    batch = make_metadata(ops, [1], [length], block_table, BLOCK_SIZE, 0)
    heads, size, topk = INDEXER
    index = IndexerInputs(noise(1, heads, size), noise(1, size), noise(1, heads))
    new = MLAInputs(*(noise(1, SHAPE.heads, width) for width in SHAPE[2:4]))
    out = noise(1, SHAPE.heads, SHAPE.v_head_dim)
    indices = ops.indexer.select(index, topk, cache, batch)
    return {
        "dense": lambda: ops.mla.attend(new, layer, cache, batch, out),
        "sparse": lambda: ops.mla.attend(new, layer, cache, batch, out, indices),
        "indexer": lambda: ops.indexer.select(index, topk, cache, batch),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", type=int, nargs="+", default=[1024, 2048, 8192, 32768, 131072])
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    options = parser.parse_args()
    torch.set_num_threads(1)
    ops = CpuBackend(KernelLibrary.installed(runnable_levels()[0]), options.threads)
    rank = SHAPE.kv_lora_rank
    up = noise(SHAPE.heads * (SHAPE.qk_nope_head_dim + SHAPE.v_head_dim), rank) * rank**-0.5
    weights = ops.pack_weight(up), ops.mla.absorb(SHAPE, up)
    layer = MLALayer(SHAPE, 1 / 16, noise(rank), 1e-6, noise(1, 64), *weights, 0)
    parts = mla_parts(SHAPE, DTYPE) + indexer_parts(INDEXER.index_head_dim, DTYPE)
    cache = ops.allocate_cache(parts, max(options.lengths) // BLOCK_SIZE + 2, BLOCK_SIZE)
    for pages in cache.parts.values():
        pages.normal_()

    steps = {length: steps_at(ops, layer, cache, length) for length in options.lengths}
    times: dict[tuple[int, str], list[float]] = {}
    for _ in range(options.rounds):
        for length, kinds in steps.items():
            for kind, step in kinds.items():
                start = time.perf_counter()
                step()
                times.setdefault((length, kind), []).append(1e3 * (time.perf_counter() - start))
    print(f"Milliseconds on {ops}, with index_topk {INDEXER.index_topk}")
    print("context   dense  sparse indexer  sparse/dense  (sparse+indexer)/dense")
    for length, kinds in steps.items():
        dense, sparse, indexer = (statistics.median(times[length, kind]) for kind in kinds)
        ratios = f"{sparse / dense:13.3f} {(sparse + indexer) / dense:23.3f}"
        print(f"{length:7} {dense:7.2f} {sparse:7.2f} {indexer:7.2f} {ratios}")


if __name__ == "__main__":
    main()
