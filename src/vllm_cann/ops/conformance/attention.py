"""Paged attention, through each state that a batch can be in."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vllm_cann.ops.conformance.trial import Trial, guarded, require
from vllm_cann.ops.interface import Backend
from vllm_cann.ops.kv_cache import KVCache, attention_parts
from vllm_cann.ops.types import AttentionMetadata, AttentionOptions, UnsupportedError

# New tokens for each of four requests, step by step: fresh prompts, a mixed batch, decoding
# across block boundaries, a short chunk after a long context.
_STEPS = ([126, 1, 37, 0], [1, 150, 1, 5], [1, 1, 1, 1], [1, 1, 0, 1], [0, 3, 27, 0])
WIDTH = 4
# Likewise with drafts, of which the first request's cross into a new block: beside a short prompt;
# beside a short chunk; and between a long chunk and a long prompt.
VERIFYING = ([126, 0, 37, 0], [4, 3, 1, 0], [2, 4, 4, 0], [4, 20, 3, 9])


@dataclass(frozen=True)
class Shape:
    heads: int = 6
    kv_heads: int = 2
    head_size: int = 64
    block_size: int = 128
    window: int | None = None
    soft_cap: float | None = None
    alibi: bool = False
    cache_offset: int | None = None  # for an 8-bit cache: how far its offsets lie from 0

    def cache(
        self, ops: Backend, blocks: int, options: AttentionOptions, dtype: torch.dtype
    ) -> KVCache:
        ops.check_attention(options)
        stored = dtype if self.cache_offset is None else torch.int8
        parts = attention_parts(self.kv_heads, self.head_size, stored)
        if self.cache_offset is None:
            return ops.allocate_cache(parts, blocks, self.block_size)
        if not ops.supports_quantized_kv_cache(options):
            raise UnsupportedError("this attention has no 8-bit cache")
        places = torch.arange(2 * self.kv_heads * self.head_size).view(2, self.kv_heads, -1)
        rounding = torch.stack([2.0 ** -(4 + places % 3), (places % 5 - 2) * self.cache_offset], 1)
        return ops.with_kv_scales(
            ops.allocate_cache(parts, blocks, self.block_size), rounding, dtype
        )


def batch_of(
    ops: Backend, counts: list[int], lengths: list[int], table: Tensor, block_size: int, spare: int
) -> AttentionMetadata:
    """With `spare` tokens and requests of padding."""
    live = [request for request, count in enumerate(counts) if count]
    slots = [
        int(table[request, at // block_size]) * block_size + at % block_size
        for request in live
        for at in range(lengths[request] - counts[request], lengths[request])
    ]
    columns = (
        slots + list(range(spare)),
        np.cumsum([0] + [counts[request] for request in live] + [0] * spare).tolist(),
        [lengths[request] for request in live] + [1] * spare,
        table[live].tolist() + [[0] * table.shape[1]] * spare,
    )
    on_host = [torch.tensor(column, dtype=torch.int32) for column in columns]
    fields: list[Any] = [column.to(ops.device, copy=True) for column in on_host]
    fields += on_host[1].numpy(), on_host[2].numpy()
    return AttentionMetadata(*fields)


def unsettled(batch: AttentionMetadata, width: int) -> AttentionMetadata:
    """With drafts. The host takes each request that has a context for longer than it is."""
    if width == 1:
        return batch
    exact, counts = batch.seq_lens_np, np.diff(batch.query_start_loc_np)
    bounds = exact + np.int32(width - 1) * ((counts > 0) & (exact > counts))
    return replace(
        batch,
        seq_lens_np=bounds,
        decode_query_len=width,
        sync_seq_lens=partial(np.copyto, bounds, exact),
    )


class GraphBatch:
    """A batch at fixed addresses, in which each request has `width` tokens, or else is spare."""

    def __init__(self, ops: Backend, table: Tensor, width: int) -> None:
        self._ops, self._table, self._width = ops, table, width
        self._next = self._padded([0] * len(table), [0] * len(table))
        self.batch = replace(self._next, sync_seq_lens=self._settle)

    def stage(self, counts: list[int], lengths: list[int]) -> None:
        self._next = self._padded(counts, lengths)
        for name, source in vars(self._next).items():
            if isinstance(source, Tensor | np.ndarray):
                getattr(self.batch, name)[:] = source

    def _settle(self) -> None:
        self.batch.seq_lens_np[:] = self._next.exact_seq_lens()

    def _padded(self, counts: list[int], lengths: list[int]) -> AttentionMetadata:
        ops, table, width, spare = self._ops, self._table, self._width, counts.count(0)
        if width == 1:
            return batch_of(ops, counts, lengths, table, 128, spare)
        live = [request for request, count in enumerate(counts) if count]
        table = torch.cat((table[live], torch.zeros_like(table[:spare])))
        lengths = [lengths[request] for request in live] + [width] * spare
        return unsettled(batch_of(ops, [width] * len(table), lengths, table, 128, 0), width)


def attention(
    shape: Shape, trial: Trial, steps: Sequence[list[int]] = _STEPS, most: int = 1
) -> None:
    """`most` is the batch's width."""
    width = -(-max(map(sum, zip(*steps, strict=True))) // shape.block_size)
    table = torch.randperm(4 * width, generator=trial.generator).view(4, width) + 1
    totals = np.cumsum(steps, axis=0).tolist()
    heads = shape.heads, shape.kv_heads, shape.kv_heads
    activations = [
        [trial.random(sum(counts) + 2, count, shape.head_size) for count in heads]
        for counts in steps
    ]

    def compute(ops: Backend) -> tuple[Tensor, ...]:
        options = AttentionOptions(2 * shape.head_size**-0.5, shape.window, shape.soft_cap)
        if shape.alibi:
            slopes = (0.5 ** torch.arange(1.0, shape.heads + 1)).to(ops.device)
            options = replace(options, alibi_slopes=slopes)
        cache = shape.cache(ops, 4 * width + 1, options, trial.dtype)

        def attend(batch: AttentionMetadata, inputs: list[Tensor]) -> Tensor:
            batch = unsettled(batch, most)
            query, key, value = (guarded(ops, x) for x in inputs)
            frame = torch.full((len(query) + 2, *query.shape[1:]), 7.0).to(query)
            ops.attention(query, key, value, cache, batch, options, frame[1:-1])
            require((frame.cpu()[[0, -1]] == 7).all(), "attention wrote outside its output")
            tokens = int(batch.query_start_loc_np[-1])
            require(
                frame[1 + tokens :].cpu().isfinite().all(), "a spare token's output is not finite"
            )
            return frame[1 : 1 + tokens]

        # Earlier owners leave every block full of NaNs, which no later request may feel.
        full = [width * shape.block_size] * 4
        stale = [
            torch.full((sum(full), n, shape.head_size), torch.nan).to(trial.dtype) for n in heads
        ]
        attend(batch_of(ops, full, full, table, shape.block_size, 0), stale)
        return tuple(
            attend(batch_of(ops, counts, lengths, table, shape.block_size, 2), inputs)
            for counts, lengths, inputs in zip(steps, totals, activations, strict=True)
        )

    trial.compare(compute, roundings=2)


def replayed_decode(shape: Shape, trial: Trial, width: int = 1) -> None:
    """One graph serves batches whose lengths and number of requests change."""
    table = torch.arange(1, 9).view(4, 2)
    heads, options = (
        (shape.heads, shape.kv_heads, shape.kv_heads),
        AttentionOptions(0.2, shape.window),
    )
    prompts, steps = [127, 3, 40, 200], ([1, 1, 1, 1], [1, 0, 1, 0], [1, 1, 0, 1])
    totals = np.cumsum([prompts, *steps], axis=0) + width - 1  # every draft is rejected
    first, *later = (
        [trial.random(tokens, n, shape.head_size) for n in heads]
        for tokens in (sum(prompts), *[4 * width] * len(steps))
    )

    def compute(ops: Backend) -> tuple[Tensor, ...]:
        cache = shape.cache(ops, 9, options, trial.dtype)

        def attend(batch: AttentionMetadata, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            ops.attention(query, key, value, cache, batch, options, out := torch.empty_like(query))
            return out

        attend(batch_of(ops, prompts, prompts, table, 128, 0), *(x.to(ops.device) for x in first))
        fixed = GraphBatch(ops, table, width)
        inputs = [torch.zeros_like(x, device=ops.device) for x in later[0]]
        graph, results = ops.capture(lambda: attend(fixed.batch, *inputs)), []
        for counts, lengths, values in zip(steps, totals[1:].tolist(), later, strict=True):
            fixed.stage(counts, lengths)
            for target, source in zip(inputs, values, strict=True):
                ops.upload(source, target)
            results.append(graph.replay()[: sum(counts) * width].clone())
        return tuple(results)

    trial.compare(compute, roundings=2)


def long_context(trial: Trial) -> None:
    """Past the 2,048 positions of a compressed mask, as a prompt and as a chunk."""
    table, counts = torch.arange(1, 19)[None], (2100, 60, 1)
    activations = [[trial.random(count, 1, 64) for _ in range(3)] for count in counts]

    def compute(ops: Backend) -> tuple[Tensor, ...]:
        cache, results = ops.allocate_cache(attention_parts(1, 64, trial.dtype), 19, 128), []
        for count, length, inputs in zip(counts, accumulate(counts), activations, strict=True):
            query, key, value = (x.to(ops.device) for x in inputs)
            batch, out = batch_of(ops, [count], [length], table, 128, 0), torch.empty_like(query)
            ops.attention(query, key, value, cache, batch, AttentionOptions(0.3), out)
            results.append(out)
        return tuple(results)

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
    "block-64": Shape(block_size=64, head_size=256),
    "block-256": Shape(block_size=256),
    "window-37-head-80": Shape(window=37, head_size=80),
    "window-128": Shape(window=128),
    "soft-cap": Shape(soft_cap=3.0),
    "alibi": Shape(alibi=True),
    "int8": Shape(cache_offset=0),
    "int8-offsets": Shape(head_size=128, cache_offset=11),
    "int8-soft-cap-window": Shape(head_size=41, window=37, soft_cap=3.0, cache_offset=11),
}
CHECKS: dict[str, Callable[[Trial], None]] = {
    **{f"attention-{name}": partial(attention, shape) for name, shape in _SHAPES.items()},
    "attention-long": long_context,
    "attention-replayed": partial(replayed_decode, Shape()),
    "attention-replayed-window": partial(replayed_decode, Shape(window=40)),
    "attention-replayed-int8": partial(replayed_decode, Shape(cache_offset=11)),
}
for _name, _shape in ("", Shape()), ("-window", Shape(window=3)), ("-int8", Shape(cache_offset=11)):
    CHECKS[f"attention-drafts{_name}"] = partial(attention, _shape, steps=VERIFYING, most=WIDTH)
    CHECKS[f"attention-drafts-replayed{_name}"] = partial(replayed_decode, _shape, width=WIDTH)
