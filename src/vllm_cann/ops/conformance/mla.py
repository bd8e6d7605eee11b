"""Cases for multi-head latent attention (MLA)."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vllm_cann.hardware.mla import MLAShape
from vllm_cann.ops.conformance.attention import (
    DECODE_QUERY_LEN,
    SPEC_DECODE_STEPS,
    GraphBatch,
    make_metadata,
    with_planned_seq_lens,
)
from vllm_cann.ops.conformance.quant import QuantScheme
from vllm_cann.ops.conformance.trial import Trial, guarded, require
from vllm_cann.ops.interface import Backend
from vllm_cann.ops.kv_cache import KVCache
from vllm_cann.ops.mla import MLAInputs, MLALayer, MLAProjections, mla_parts
from vllm_cann.ops.quant import INT8_PER_TOKEN, QuantizedLinear
from vllm_cann.ops.types import AttentionMetadata

DEEPSEEK = MLAShape(
    heads=2, kv_lora_rank=512, qk_nope_head_dim=128, qk_rope_head_dim=64, v_head_dim=128
)
GLM = DEEPSEEK._replace(qk_nope_head_dim=192, v_head_dim=256)
# New tokens for each request, step by step. Prompts; then decodes between prefills, of which one
# has no context; decodes alone; and contexts of very different lengths.
_STEPS = [126, 1, 37, 0], [1, 150, 1, 5], [1, 1, 1, 1], [3, 1, 0, 0], [9, 3, 27, 2]
_LONG = [600, 5], [40, 3], [1, 1]  # through several chunks
_POSITIONS = 700
_HIDDEN_SIZE = 1024  # the smallest that Ascend fuses
_QUERY_RANK = 1536
# A back end may skip a rounding before it quantizes, so some int8 values differ by 1.
_INT8_TOLERANCE = 2**-5


class Sparsity(NamedTuple):
    topk: int
    is_int8: bool = False

    def indices(self, trial: Trial, positions: Tensor) -> Tensor:
        """Random positions that each token can see, in no order."""
        scores = torch.rand(len(positions), _POSITIONS, generator=trial.generator)
        best = scores.masked_fill(torch.arange(_POSITIONS) > positions[:, None], -1).topk(self.topk)
        return best.indices.masked_fill(best.values < 0, -1).int()


def _compare(
    trial: Trial, compute: Callable[[Backend], tuple[Tensor, ...]], is_int8: bool, roundings: int
) -> None:
    if is_int8:
        found, expected = (
            [x.cpu() for x in compute(ops)] for ops in (trial.backend, trial.reference)
        )
        torch.testing.assert_close(found, expected, rtol=_INT8_TOLERANCE, atol=_INT8_TOLERANCE)
    else:
        trial.compare(compute, roundings)


class _Weights:
    def __init__(self, trial: Trial, shape: MLAShape, sparsity: Sparsity | None = None) -> None:
        self._sparsity = sparsity
        self.shape = shape
        self._trial = trial
        outputs = shape.heads * (shape.qk_nope_head_dim + shape.v_head_dim)
        self.up, self.other_up = trial.random(
            2, outputs, shape.kv_lora_rank, scale=shape.kv_lora_rank**-0.5
        )
        self._norm = 1 + trial.random(shape.kv_lora_rank, scale=0.2)
        angles = torch.arange(_POSITIONS)[:, None] * 0.8 ** torch.arange(
            shape.qk_rope_head_dim // 2
        )
        self._rope_table = (1.1 * torch.cat((angles.cos(), angles.sin()), 1)).to(
            trial.dtype
        )  # as YaRN

    def layer(self, ops: Backend, context_tokens: int = 128) -> MLALayer:
        norm, rope_table, up = (x.to(ops.device) for x in (self._norm, self._rope_table, self.up))
        scale = 1.5 * (self.shape.qk_nope_head_dim + self.shape.qk_rope_head_dim) ** -0.5
        weights = ops.pack_weight(up.clone()), ops.mla.absorb(self.shape, up)
        return MLALayer(self.shape, scale, norm, 0.01, rope_table, *weights, context_tokens)

    def inputs(
        self, query_lens: Sequence[int], seq_lens: Sequence[int], padding: int
    ) -> list[Tensor]:
        """The query, the compressed tokens, their positions, and any top-k indices."""
        heads, kv_lora_rank, qk_nope_head_dim, qk_rope_head_dim, _ = self.shape
        positions = _positions(query_lens, seq_lens, padding)
        tokens = len(positions)
        return [
            self._trial.random(tokens, heads, qk_nope_head_dim + qk_rope_head_dim),
            self._trial.random(tokens, kv_lora_rank + qk_rope_head_dim, scale=1.5),
            positions,
            *([self._sparsity.indices(self._trial, positions)] if self._sparsity else []),
        ]


def _positions(query_lens: Sequence[int], seq_lens: Sequence[int], padding: int) -> Tensor:
    spans = zip(query_lens, seq_lens, strict=True)
    positions = [at for count, end in spans for at in range(end - count, end)]
    return torch.tensor(positions + [0] * padding, dtype=torch.int64)


def _allocate(
    ops: Backend,
    blocks: int,
    block_size: int,
    shape: MLAShape,
    dtype: torch.dtype,
    sparsity: Sparsity | None = None,
) -> KVCache:
    ops.mla.prepare(shape, block_size, dtype, sparsity is not None)
    parts = mla_parts(shape, dtype, sparsity is not None and sparsity.is_int8)
    cache = ops.allocate_cache(parts, blocks, block_size)
    size = blocks * sum(part.block_bytes(block_size) for part in parts)
    is_exact = sum(pages.nbytes for pages in cache.parts.values()) == size
    require(is_exact, "the MLA cache does not hold exactly one entry per token")
    return cache


def _attend(
    ops: Backend, layer: MLALayer, cache: KVCache, batch: AttentionMetadata, inputs: list[Tensor]
) -> Tensor:
    """The output, between two guard rows of sevens."""
    query, compressed, positions, *indices = inputs
    padded = query.new_full((len(query) + 2, layer.shape.heads, layer.shape.v_head_dim), 7)
    new = ops.mla.store(query, compressed, positions, layer, cache, batch)
    out = padded[1:-1]
    if (result := ops.mla.attend(new, layer, cache, batch, out, *indices)) is not out:
        out.copy_(result)
    return padded


def attention(
    shape: MLAShape,
    block_size: int,
    steps: Sequence[list[int]],
    trial: Trial,
    decode_query_len: int = 1,
    sparsity: Sparsity | None = None,
) -> None:
    """Run `steps`, each of which lists the requests' query lengths."""
    weights = _Weights(trial, shape, sparsity)
    seq_lens_by_step = np.cumsum(steps, axis=0).tolist()
    requests = len(steps[0])
    blocks_per_request = -(-max(seq_lens_by_step[-1]) // block_size)
    blocks = torch.randperm(requests * blocks_per_request, generator=trial.generator) + 1
    block_table = blocks.view(requests, blocks_per_request)
    activations = [
        weights.inputs(*step, padding=2) for step in zip(steps, seq_lens_by_step, strict=True)
    ]

    def compute(ops: Backend) -> tuple[Tensor, ...]:
        cache = _allocate(ops, len(blocks) + 1, block_size, shape, trial.dtype, sparsity)
        for pages in cache.parts.values():  # stale values must not affect any request
            pages[1:].fill_(torch.nan if pages.is_floating_point() else -1)  # a NaN's bytes
        layer = weights.layer(ops)
        results = []
        for query_lens, seq_lens, values in zip(steps, seq_lens_by_step, activations, strict=True):
            inputs = [
                guarded(ops, x) if x.is_floating_point() else x.to(ops.device) for x in values
            ]
            batch = with_planned_seq_lens(
                make_metadata(ops, query_lens, seq_lens, block_table, block_size, 2),
                decode_query_len,
            )
            padded = _attend(ops, layer, cache, batch, inputs).cpu()
            require((padded[[0, -1]] == 7).all(), "attention wrote outside its output")
            require(padded[-3:].isfinite().all(), "a padding token's output is not finite")
            results.append(padded[1:-3])
        return tuple(results)

    _compare(trial, compute, sparsity is not None and sparsity.is_int8, roundings=3)


def replayed_decode(
    trial: Trial, decode_query_len: int = 1, sparsity: Sparsity | None = None
) -> None:
    """One graph serves changing batches, and sees a reloaded up-projection."""
    weights = _Weights(trial, DEEPSEEK, sparsity)
    block_table = torch.arange(1, 13).view(4, 3)
    prompts = [127, 3, 40, 255]
    steps = [1, 1, 1, 1], [1, 0, 0, 1], [1, 1, 0, 1]
    seq_lens_by_step = (np.cumsum([prompts, *steps], axis=0) + decode_query_len - 1).tolist()[
        1:
    ]  # no draft is accepted
    first = weights.inputs(prompts, prompts, 0)
    later = [
        weights.inputs(
            [decode_query_len * n for n in query_lens], ends, decode_query_len * query_lens.count(0)
        )
        for query_lens, ends in zip(steps, seq_lens_by_step, strict=True)
    ]

    def compute(ops: Backend) -> tuple[Tensor, ...]:
        cache = _allocate(ops, 13, 128, DEEPSEEK, trial.dtype, sparsity)
        layer = weights.layer(ops)
        attend = partial(_attend, ops, layer, cache)
        attend(
            make_metadata(ops, prompts, prompts, block_table, 128, 0),
            [x.to(ops.device) for x in first],
        )
        graph_batch = GraphBatch(ops, block_table, decode_query_len)
        inputs = [torch.zeros_like(x, device=ops.device) for x in later[0]]
        if sparsity:
            inputs[-1][:, 1:] = -1
        graph = ops.capture(lambda: attend(graph_batch.batch, inputs))
        results = []
        for query_lens, seq_lens, values in zip(steps, seq_lens_by_step, later, strict=True):
            if query_lens is steps[-1]:
                ops.repack_weight(layer.up_projection, up := weights.other_up.to(ops.device))
                ops.mla.absorb(DEEPSEEK, up, into=layer.absorbed)
            graph_batch.update(query_lens, seq_lens)
            for target, source in zip(inputs, values, strict=True):
                ops.upload(source, target)
            results.append(graph.replay()[1 : 1 + sum(query_lens) * decode_query_len].clone())
        return tuple(results)

    _compare(trial, compute, sparsity is not None and sparsity.is_int8, roundings=3)


def _store_projected(
    ops: Backend,
    hidden: Tensor,
    positions: Tensor,
    projections: MLAProjections,
    layer: MLALayer,
    cache: KVCache,
    batch: AttentionMetadata,
) -> MLAInputs:
    def linear(x: Tensor, packed: Tensor | QuantizedLinear) -> Tensor:
        if isinstance(packed, Tensor):
            return ops.linear(x, packed, None)
        return ops.quantized_linear(x, packed)

    down, norm_weight, epsilon, up, _ = projections
    both = linear(hidden, down)
    low_rank = ops.rms_norm(both[:, :_QUERY_RANK], norm_weight, epsilon)
    query = linear(low_rank, up).view(len(hidden), layer.shape.heads, -1)
    new = ops.mla.store(query, both[:, _QUERY_RANK:], positions, layer, cache, batch)
    return new._replace(low_rank_query=low_rank)


def fused_projections(is_quantized: bool, trial: Trial, is_sparse: bool = False) -> None:
    """Where a back end fuses the projections, its decodes share a cache with unfused prefills."""
    shape, sparsity = (GLM, _SPARSE) if is_sparse else (DEEPSEEK, None)
    weights = _Weights(trial, shape)
    block_table = torch.tensor([[3, 1], [2, 4]])
    steps = [127, 3], [1, 1], [1, 5], [1, 1]
    seq_lens_by_step = np.cumsum(steps, axis=0).tolist()
    hidden = [trial.random(sum(step) + 1, _HIDDEN_SIZE) for step in steps]
    norm_weight = 1 + trial.random(_QUERY_RANK, scale=0.2)
    query_size = shape.heads * (shape.qk_nope_head_dim + 64)
    sizes = (_QUERY_RANK + 512 + 64, _HIDDEN_SIZE), (query_size, _QUERY_RANK)
    floats = [trial.random(*size, scale=size[1] ** -0.5) for size in sizes]
    scheme = QuantScheme("int8", INT8_PER_TOKEN)
    integers = [replace(scheme.weight(trial, *size), bias=None) for size in sizes]
    positions = [_positions(*step, 1) for step in zip(steps, seq_lens_by_step, strict=True)]
    indices = [sparsity.indices(trial, each) for each in positions] if sparsity else []

    def compute(ops: Backend) -> tuple[Tensor, ...]:
        cache = _allocate(ops, 5, 128, shape, trial.dtype, sparsity)
        layer = weights.layer(ops)
        down, up = (
            [ops.pack_quantized(weight, trial.dtype) for weight in integers]
            if is_quantized
            else [ops.pack_weight(weight.to(ops.device, copy=True)) for weight in floats]
        )
        projections = MLAProjections(down, norm_weight.to(ops.device), 0.3, up, is_sparse)
        fused = ops.mla.fuse(projections)
        results = []
        for step, x in enumerate(hidden):
            batch = make_metadata(ops, steps[step], seq_lens_by_step[step], block_table, 128, 1)
            inputs = guarded(ops, x), positions[step].to(ops.device)
            new = fused and ops.mla.store_fused(*inputs, fused, layer, cache, batch)
            new = new or _store_projected(ops, *inputs, projections, layer, cache, batch)
            out = new.query.new_empty(len(x), shape.heads, shape.v_head_dim)
            chosen = indices[step].to(ops.device) if is_sparse else None
            results.append(ops.mla.attend(new, layer, cache, batch, out, chosen)[:-1].cpu())
            if is_sparse:
                assert new.low_rank_query is not None
                results.append(new.low_rank_query.cpu())
        return tuple(results)

    _compare(trial, compute, is_quantized, roundings=4)


def only_the_chosen(trial: Trial) -> None:
    """Attention to top-k positions must equal dense attention to a context of only those."""
    ops = trial.backend
    chosen = [3, 17, 39]
    weights = _Weights(trial, DEEPSEEK)
    block_table = torch.tensor([[1]])
    inputs = [x.to(ops.device) for x in weights.inputs([40], [40], 0)]
    layer = weights.layer(ops)
    cache = _allocate(ops, 2, 128, DEEPSEEK, trial.dtype, Sparsity(4))
    batch = make_metadata(ops, [40], [40], block_table, 128, 0)
    indices = torch.tensor([[0, -1, -1, -1]] * 39 + [[*chosen, -1]], dtype=torch.int32)
    out = _attend(ops, layer, cache, batch, [*inputs, indices.to(ops.device)])
    short = make_metadata(ops, [3], [3], block_table, 128, 0)
    expected = _attend(ops, layer, cache, short, [x[chosen] for x in inputs])
    trial.assert_close(out[-2], expected[-2], roundings=3)


_SPARSE, _SPARSE_INT8 = Sparsity(24), Sparsity(24, is_int8=True)
CHECKS: dict[str, Callable[[Trial], None]] = {
    "latent-mixed": partial(attention, DEEPSEEK, 128, _STEPS),
    "latent-long": partial(attention, DEEPSEEK, 256, _LONG),
    "latent-128-heads": partial(attention, DEEPSEEK._replace(heads=128), 128, ([50, 1], [1, 2])),
    "latent-other-sizes": partial(attention, MLAShape(5, 48, 32, 16, 80), 16, _STEPS),
    "latent-replayed": replayed_decode,
    "latent-fused": partial(fused_projections, False),
    "latent-fused-w8a8": partial(fused_projections, True),
    "latent-drafts": partial(
        attention, DEEPSEEK, 128, SPEC_DECODE_STEPS, decode_query_len=DECODE_QUERY_LEN
    ),
    "latent-drafts-replayed": partial(replayed_decode, decode_query_len=DECODE_QUERY_LEN),
    "latent-top-k": only_the_chosen,
    "latent-sparse": partial(attention, GLM, 128, _STEPS, sparsity=_SPARSE),
    "latent-sparse-long": partial(attention, DEEPSEEK, 256, _LONG, sparsity=Sparsity(300)),
    "latent-sparse-int8": partial(attention, GLM, 128, _STEPS, sparsity=_SPARSE_INT8),
    "latent-sparse-replayed": partial(replayed_decode, sparsity=_SPARSE),
    "latent-sparse-drafts-int8-replayed": partial(
        replayed_decode, decode_query_len=DECODE_QUERY_LEN, sparsity=_SPARSE_INT8
    ),
    "latent-sparse-fused": partial(fused_projections, False, is_sparse=True),
    "latent-sparse-fused-w8a8": partial(fused_projections, True, is_sparse=True),
}
