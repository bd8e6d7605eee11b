"""Paged attention, through each state that a batch can be in."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from vllm_cann.ops.conformance.trial import Trial, guarded, require
from vllm_cann.ops.interface import AttentionBatch, AttentionOptions, Backend

# New tokens for each of four requests, step by step: fresh prompts, a mixed batch, decoding
# across block boundaries, a short chunk after a long context.
_STEPS = ([126, 1, 37, 0], [1, 150, 1, 5], [1, 1, 1, 1], [1, 1, 0, 1], [0, 3, 27, 0])


@dataclass(frozen=True)
class Shape:
    heads: int = 6
    kv_heads: int = 2
    head_size: int = 64
    block_size: int = 128
    window: int | None = None
    soft_cap: float | None = None
    alibi: bool = False


def batch_of(
    ops: Backend, counts: list[int], lengths: list[int], table: Tensor, block_size: int, spare: int
) -> AttentionBatch:
    """With `spare` tokens and requests of padding."""
    live = [request for request, count in enumerate(counts) if count]
    slots = [
        int(table[request, at // block_size]) * block_size + at % block_size
        for request in live
        for at in range(lengths[request] - counts[request], lengths[request])
    ]
    columns = (
        slots + [-1] * spare,
        np.cumsum([0] + [counts[request] for request in live] + [0] * spare).tolist(),
        [lengths[request] for request in live] + [0] * spare,
        table[live].tolist() + [[0] * table.shape[1]] * spare,
    )
    return AttentionBatch(*(torch.tensor(c, dtype=torch.int32, device=ops.device) for c in columns))


def attention(shape: Shape, trial: Trial) -> None:
    width = -(-max(map(sum, zip(*_STEPS, strict=True))) // shape.block_size)
    table = torch.randperm(4 * width, generator=trial.generator).view(4, width) + 1
    totals = np.cumsum(_STEPS, axis=0).tolist()
    heads = shape.heads, shape.kv_heads, shape.kv_heads
    activations = [
        [trial.random(sum(counts) + 2, count, shape.head_size) for count in heads]
        for counts in _STEPS
    ]

    def compute(ops: Backend) -> tuple[Tensor, ...]:
        sizes = shape.block_size, shape.kv_heads, shape.head_size
        cache = ops.allocate_kv_cache(4 * width + 1, *sizes, trial.dtype)
        options = AttentionOptions(2 * shape.head_size**-0.5, shape.window, shape.soft_cap)
        if shape.alibi:
            slopes = 0.5 ** torch.arange(1.0, shape.heads + 1, device=ops.device)
            options = replace(options, alibi_slopes=slopes)

        def attend(batch: AttentionBatch, inputs: list[Tensor]) -> Tensor:
            query, key, value = (guarded(ops, x) for x in inputs)
            frame = torch.full((len(query) + 2, *query.shape[1:]), 7.0).to(query)
            ops.attention(query, key, value, cache, batch, options, frame[1:-1])
            require((frame[[0, -1]] == 7).all(), "attention wrote outside its output")
            return frame[1:-1]

        # Earlier owners leave every block full of NaNs, which no later request may feel.
        full = [width * shape.block_size] * 4
        stale = [
            torch.full((sum(full), n, shape.head_size), torch.nan).to(trial.dtype) for n in heads
        ]
        attend(batch_of(ops, full, full, table, shape.block_size, 0), stale)
        return tuple(
            attend(batch_of(ops, counts, lengths, table, shape.block_size, 2), inputs)
            for counts, lengths, inputs in zip(_STEPS, totals, activations, strict=True)
        )

    trial.compare(compute, roundings=2)


_SHAPES = {
    "grouped": Shape(),
    "one-head-each": Shape(heads=2, head_size=128),
    "one-kv-head": Shape(heads=7, kv_heads=1, head_size=80),
    "ragged-head": Shape(head_size=41),
    "block-16": Shape(block_size=16),
    "block-80": Shape(block_size=80),
    "window-1": Shape(window=1),
    "window-37": Shape(window=37, block_size=16),
    "window-128": Shape(window=128),
    "soft-cap": Shape(soft_cap=3.0),
    "alibi": Shape(alibi=True),
}
CHECKS: dict[str, Callable[[Trial], None]] = {
    f"attention-{name}": partial(attention, shape) for name, shape in _SHAPES.items()
}
