"""Cases for paged attention: prefill, decode, mixed batches and draft tokens."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, pairwise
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
DECODE_QUERY_LEN = 4
# Steps with draft tokens, where the first request's drafts cross into a new block. Drafts run
# beside a short prompt, beside a short chunk, and between a long chunk and a long prompt.
SPEC_DECODE_STEPS = ([126, 0, 37, 0], [4, 3, 1, 0], [2, 4, 4, 0], [4, 20, 3, 9])


@dataclass(frozen=True)
class Shape:
    """The configuration of an attention layer and its cache."""

    heads: int = 6
    kv_heads: int = 2
    head_size: int = 64
    block_size: int = 128
    window: int | None = None
    soft_cap: float | None = None
    alibi: bool = False
    cache_offset: int | None = None  # for an int8 cache: the size of its offsets
    is_causal: bool = True
    has_two_sided_window: bool = True
    sinks: bool = False
    stores_apart: bool = False  # by `write_cache`, as for a layer that reads another's cache
    has_images: bool = False
    ignores_lookaheads: bool = False

    def options(self, ops: Backend, scale: float, dtype: torch.dtype) -> AttentionOptions:
        heads = torch.arange(1.0, self.heads + 1)
        return AttentionOptions(
            scale,
            self.window,
            self.soft_cap,
            alibi_slopes=(0.5**heads).to(ops.device) if self.alibi else None,
            is_causal=self.is_causal,
            has_two_sided_window=self.has_two_sided_window,
            sinks=(heads % 5 * 3 - 4).to(ops.device, dtype) if self.sinks else None,
            ignores_lookaheads=self.ignores_lookaheads,
        )

    def attend(
        self,
        ops: Backend,
        inputs: Sequence[Tensor],
        cache: KVCache,
        batch: AttentionMetadata,
        options: AttentionOptions,
        out: Tensor,
    ) -> None:
        query, key, value = inputs
        if self.stores_apart:
            ops.write_cache(key, value, cache, batch.slot_mapping)
            ops.attention(query, None, None, cache, batch, options, out)
        else:
            ops.attention(query, key, value, cache, batch, options, out)

    def cache(
        self, ops: Backend, blocks: int, options: AttentionOptions, dtype: torch.dtype
    ) -> KVCache:
        ops.check_attention(options, self.head_size)
        stored = dtype if self.cache_offset is None else torch.int8
        parts = attention_parts(self.kv_heads, self.head_size, stored)
        if self.cache_offset is None:
            return ops.allocate_cache(parts, blocks, self.block_size)
        if not ops.supports_quantized_kv_cache(options):
            raise UnsupportedError("this attention has no 8-bit cache")
        channels = torch.arange(2 * self.kv_heads * self.head_size).view(2, self.kv_heads, -1)
        kv_scales = torch.stack(
            [2.0 ** -(4 + channels % 3), (channels % 5 - 2) * self.cache_offset], 1
        )
        return ops.with_kv_scales(
            ops.allocate_cache(parts, blocks, self.block_size), kv_scales, dtype
        )


def make_metadata(
    ops: Backend,
    query_lens: list[int],
    seq_lens: list[int],
    block_table: Tensor,
    block_size: int,
    padding: int,
) -> AttentionMetadata:
    """Build a batch's metadata, with `padding` extra requests and as many extra tokens."""
    active = [request for request, count in enumerate(query_lens) if count]
    slots = [
        int(block_table[request, position // block_size]) * block_size + position % block_size
        for request in active
        for position in range(seq_lens[request] - query_lens[request], seq_lens[request])
    ]
    columns = (
        slots + list(range(padding)),
        np.cumsum([0] + [query_lens[request] for request in active] + [0] * padding).tolist(),
        [seq_lens[request] for request in active] + [1] * padding,
        block_table[active].tolist() + [[0] * block_table.shape[1]] * padding,
    )
    on_host = [torch.tensor(column, dtype=torch.int32) for column in columns]
    fields: list[Any] = [column.to(ops.device, copy=True) for column in on_host]
    fields += on_host[1].numpy(), on_host[2].numpy()
    return AttentionMetadata(*fields)


def with_images(ops: Backend, batch: AttentionMetadata) -> AttentionMetadata:
    """Give each request two adjacent images, the first from its first token, and one at its end."""
    lookaheads = np.zeros(len(batch.slot_mapping), np.int32)
    for start, end in pairwise(batch.query_start_loc_np):
        cuts = start + (end - start) * np.array([0, 1, 6, 7, 10]) // 10
        for first, last in cuts[:2], cuts[1:3], cuts[3:]:
            lookaheads[first:last] = np.arange(last - first)[::-1]
    on_device = torch.from_numpy(lookaheads).to(ops.device)
    return replace(batch, lookaheads=on_device, lookaheads_np=lookaheads)


def with_planned_seq_lens(batch: AttentionMetadata, decode_query_len: int) -> AttentionMetadata:
    """Give the host the planned lengths, which assume that every draft token was accepted."""
    if decode_query_len == 1:
        return batch
    exact = batch.seq_lens_np
    query_lens = np.diff(batch.query_start_loc_np)
    planned = exact + np.int32(decode_query_len - 1) * ((query_lens > 0) & (exact > query_lens))
    return replace(
        batch,
        seq_lens_np=planned,
        decode_query_len=decode_query_len,
        sync_seq_lens=partial(np.copyto, planned, exact),
    )


class GraphBatch:
    """A batch at fixed addresses. Each request has `decode_query_len` tokens or is padding."""

    def __init__(self, ops: Backend, block_table: Tensor, decode_query_len: int) -> None:
        self._ops = ops
        self._block_table = block_table
        self._decode_query_len = decode_query_len
        self._next = self._padded([0] * len(block_table), [0] * len(block_table))
        self.batch = replace(self._next, sync_seq_lens=self._sync_seq_lens)

    def update(self, query_lens: list[int], seq_lens: list[int]) -> None:
        self._next = self._padded(query_lens, seq_lens)
        for name, source in vars(self._next).items():
            if isinstance(source, Tensor | np.ndarray):
                getattr(self.batch, name)[:] = source

    def _sync_seq_lens(self) -> None:
        self.batch.seq_lens_np[:] = self._next.exact_seq_lens()

    def _padded(self, query_lens: list[int], seq_lens: list[int]) -> AttentionMetadata:
        ops = self._ops
        block_table = self._block_table
        decode_query_len = self._decode_query_len
        padding = query_lens.count(0)
        if decode_query_len == 1:
            return make_metadata(ops, query_lens, seq_lens, block_table, 128, padding)
        active = [request for request, count in enumerate(query_lens) if count]
        block_table = torch.cat((block_table[active], torch.zeros_like(block_table[:padding])))
        seq_lens = [seq_lens[request] for request in active] + [decode_query_len] * padding
        query_lens = [decode_query_len] * len(block_table)
        batch = make_metadata(ops, query_lens, seq_lens, block_table, 128, 0)
        return with_planned_seq_lens(batch, decode_query_len)


def attention(
    shape: Shape, trial: Trial, steps: Sequence[list[int]] = _STEPS, decode_query_len: int = 1
) -> None:
    """Run `steps`, each of which lists the requests' query lengths."""
    blocks_per_request = -(-max(map(sum, zip(*steps, strict=True))) // shape.block_size)
    blocks = torch.randperm(4 * blocks_per_request, generator=trial.generator) + 1
    block_table = blocks.view(4, blocks_per_request)
    seq_lens_by_step = np.cumsum(steps, axis=0).tolist()
    heads = shape.heads, shape.kv_heads, shape.kv_heads
    activations = [
        [trial.random(sum(query_lens) + 2, count, shape.head_size) for count in heads]
        for query_lens in steps
    ]

    def compute(ops: Backend) -> tuple[Tensor, ...]:
        options = shape.options(ops, 2 * shape.head_size**-0.5, trial.dtype)
        cache = shape.cache(ops, 4 * blocks_per_request + 1, options, trial.dtype)

        def attend(batch: AttentionMetadata, inputs: list[Tensor]) -> Tensor:
            batch = with_planned_seq_lens(batch, decode_query_len)
            batch = with_images(ops, batch) if shape.has_images else batch
            query, key, value = (guarded(ops, x) for x in inputs)
            padded = torch.full((len(query) + 2, *query.shape[1:]), 7.0).to(query)
            shape.attend(ops, (query, key, value), cache, batch, options, padded[1:-1])
            require((padded.cpu()[[0, -1]] == 7).all(), "attention wrote outside its output")
            tokens = int(batch.query_start_loc_np[-1])
            require(
                padded[1 + tokens :].cpu().isfinite().all(),
                "a padding token's output is not finite",
            )
            return padded[1 : 1 + tokens]

        # Fill every block with NaNs, which must not affect the requests that reuse it.
        full = [blocks_per_request * shape.block_size] * 4
        stale = [
            torch.full((sum(full), n, shape.head_size), torch.nan).to(trial.dtype) for n in heads
        ]
        attend(make_metadata(ops, full, full, block_table, shape.block_size, 0), stale)
        return tuple(
            attend(
                make_metadata(ops, query_lens, seq_lens, block_table, shape.block_size, 2), inputs
            )
            for query_lens, seq_lens, inputs in zip(
                steps, seq_lens_by_step, activations, strict=True
            )
        )

    trial.compare(compute, roundings=2)


def replayed_decode(shape: Shape, trial: Trial, decode_query_len: int = 1) -> None:
    """One graph serves batches whose lengths and number of requests change."""
    block_table = torch.arange(1, 9).view(4, 2)
    heads = shape.heads, shape.kv_heads, shape.kv_heads
    prompts = [127, 3, 40, 200]
    steps = [1, 1, 1, 1], [1, 0, 1, 0], [1, 1, 0, 1]
    seq_lens_by_step = (
        np.cumsum([prompts, *steps], axis=0) + decode_query_len - 1
    )  # every draft is rejected
    first, *later = (
        [trial.random(tokens, n, shape.head_size) for n in heads]
        for tokens in (sum(prompts), *[4 * decode_query_len] * len(steps))
    )

    def compute(ops: Backend) -> tuple[Tensor, ...]:
        options = shape.options(ops, 0.2, trial.dtype)
        cache = shape.cache(ops, 9, options, trial.dtype)

        def attend(batch: AttentionMetadata, *inputs: Tensor) -> Tensor:
            shape.attend(ops, inputs, cache, batch, options, out := torch.empty_like(inputs[0]))
            return out

        attend(
            make_metadata(ops, prompts, prompts, block_table, 128, 0),
            *(x.to(ops.device) for x in first),
        )
        graph_batch = GraphBatch(ops, block_table, decode_query_len)
        inputs = [torch.zeros_like(x, device=ops.device) for x in later[0]]
        graph = ops.capture(lambda: attend(graph_batch.batch, *inputs))
        results = []
        for query_lens, seq_lens, values in zip(
            steps, seq_lens_by_step[1:].tolist(), later, strict=True
        ):
            graph_batch.update(query_lens, seq_lens)
            for target, source in zip(inputs, values, strict=True):
                ops.upload(source, target)
            results.append(graph.replay()[: sum(query_lens) * decode_query_len].clone())
        return tuple(results)

    trial.compare(compute, roundings=2)


def long_context(trial: Trial) -> None:
    """A prompt and a chunk that go past the 2,048 positions of a compressed mask."""
    block_table = torch.arange(1, 19)[None]
    query_lens = 2100, 60, 1
    activations = [[trial.random(count, 1, 64) for _ in range(3)] for count in query_lens]

    def compute(ops: Backend) -> tuple[Tensor, ...]:
        cache = ops.allocate_cache(attention_parts(1, 64, trial.dtype), 19, 128)
        results = []
        for count, length, inputs in zip(
            query_lens, accumulate(query_lens), activations, strict=True
        ):
            query, key, value = (x.to(ops.device) for x in inputs)
            batch = make_metadata(ops, [count], [length], block_table, 128, 0)
            out = torch.empty_like(query)
            ops.attention(query, key, value, cache, batch, AttentionOptions(0.3), out)
            results.append(out)
        return tuple(results)

    trial.compare(compute, roundings=2)


def more_queries_than_keys(trial: Trial) -> None:
    """Queries that read all of a cache that was written before, as in cross attention."""
    block_table = torch.arange(1, 7).view(3, 2)
    query_lens, key_lens = [70, 1, 9], [5, 131, 9]
    query = trial.random(sum(query_lens), 4, 64)
    key, value = (trial.random(sum(key_lens), 2, 64) for _ in range(2))

    def compute(ops: Backend) -> Tensor:
        cache = ops.allocate_cache(attention_parts(2, 64, trial.dtype), 7, 128)
        stored = make_metadata(ops, key_lens, key_lens, block_table, 128, 0)
        ops.write_cache(key.to(ops.device), value.to(ops.device), cache, stored.slot_mapping)
        batch = make_metadata(ops, query_lens, key_lens, block_table, 128, 0)
        options = AttentionOptions(0.3, is_causal=False)
        out = torch.empty_like(query, device=ops.device)
        ops.attention(query.to(ops.device), None, None, cache, batch, options, out)
        return out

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
    "not-causal": Shape(is_causal=False),
    "not-causal-window": Shape(window=37, is_causal=False),
    "not-causal-one-sided": Shape(window=37, is_causal=False, has_two_sided_window=False),
    "not-causal-int8": Shape(cache_offset=11, is_causal=False, stores_apart=True),
    "stored-apart": Shape(stores_apart=True),
    "head-512": Shape(heads=4, head_size=512),
    "head-512-images": Shape(heads=2, kv_heads=1, head_size=512, has_images=True),
    "images": Shape(has_images=True),
    "images-window": Shape(window=37, has_images=True, stores_apart=True),
    "images-int8": Shape(cache_offset=11, has_images=True),
    "images-ignored": Shape(has_images=True, ignores_lookaheads=True),
    "sinks": Shape(sinks=True),
    "sinks-window": Shape(window=37, sinks=True),
}
CHECKS: dict[str, Callable[[Trial], None]] = {
    **{f"attention-{name}": partial(attention, shape) for name, shape in _SHAPES.items()},
    "attention-long": long_context,
    "attention-more-queries": more_queries_than_keys,
    "attention-replayed-sinks": partial(replayed_decode, Shape(window=40, sinks=True)),
    "attention-replayed-not-causal": partial(
        replayed_decode,
        Shape(is_causal=False, stores_apart=True),
        decode_query_len=DECODE_QUERY_LEN,
    ),
    "attention-replayed": partial(replayed_decode, Shape()),
    "attention-replayed-window": partial(replayed_decode, Shape(window=40)),
    "attention-replayed-int8": partial(replayed_decode, Shape(cache_offset=11)),
}
_WITH_DRAFTS = {
    "": Shape(),
    "-window": Shape(window=3),
    "-int8": Shape(cache_offset=11),
    "-head-512": Shape(heads=2, kv_heads=1, head_size=512),
}
for _name, _shape in _WITH_DRAFTS.items():
    CHECKS[f"attention-drafts{_name}"] = partial(
        attention, _shape, steps=SPEC_DECODE_STEPS, decode_query_len=DECODE_QUERY_LEN
    )
    CHECKS[f"attention-drafts-replayed{_name}"] = partial(
        replayed_decode, _shape, decode_query_len=DECODE_QUERY_LEN
    )
