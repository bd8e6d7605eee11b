"""Attention over a cache of latents (MLA)."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from vllm_cann.hardware.mla import MLAShape
from vllm_cann.ops.conformance.attention import VERIFYING, WIDTH, GraphBatch, batch_of, unsettled
from vllm_cann.ops.conformance.trial import Trial, guarded, require
from vllm_cann.ops.interface import Backend
from vllm_cann.ops.kv_cache import KVCache
from vllm_cann.ops.mla import MLALayer, mla_parts
from vllm_cann.ops.types import AttentionMetadata

DEEPSEEK = MLAShape(
    heads=2, kv_lora_rank=512, qk_nope_head_dim=128, qk_rope_head_dim=64, v_head_dim=128
)
# New tokens for each request, step by step. Prompts; then decodes between prefills, of which one
# has no context; decodes alone; and contexts of very different lengths.
_STEPS = [126, 1, 37, 0], [1, 150, 1, 5], [1, 1, 1, 1], [3, 1, 0, 0], [9, 3, 27, 2]
_LONG = [600, 5], [40, 3], [1, 1]  # past a mask of 512, and through several chunks


class _Weights:
    def __init__(self, trial: Trial, shape: MLAShape) -> None:
        self.shape, self._trial = shape, trial
        outputs = shape.heads * (shape.qk_nope_head_dim + shape.v_head_dim)
        self.up, self.other_up = trial.random(
            2, outputs, shape.kv_lora_rank, scale=shape.kv_lora_rank**-0.5
        )
        self._norm = 1 + trial.random(shape.kv_lora_rank, scale=0.2)
        angles = torch.arange(700.0)[:, None] * 0.8 ** torch.arange(shape.qk_rope_head_dim // 2)
        self._table = (1.1 * torch.cat((angles.cos(), angles.sin()), 1)).to(trial.dtype)  # as YaRN

    def layer(self, ops: Backend, context_tokens: int = 128) -> MLALayer:
        norm, table, up = (x.to(ops.device) for x in (self._norm, self._table, self.up))
        scale = 1.5 * (self.shape.qk_nope_head_dim + self.shape.qk_rope_head_dim) ** -0.5
        weights = ops.pack_weight(up.clone()), ops.mla.absorb(self.shape, up)
        return MLALayer(self.shape, scale, norm, 0.01, table, *weights, context_tokens)

    def inputs(self, counts: Sequence[int], lengths: Sequence[int], spare: int) -> list[Tensor]:
        """The query, the compressed tokens and their positions."""
        heads, rank, qk_nope_head_dim, qk_rope_head_dim, _ = self.shape
        places = [at for n, end in zip(counts, lengths, strict=True) for at in range(end - n, end)]
        tokens = len(places) + spare
        return [
            self._trial.random(tokens, heads, qk_nope_head_dim + qk_rope_head_dim),
            self._trial.random(tokens, rank + qk_rope_head_dim, scale=1.5),
            torch.tensor(places + [0] * spare, dtype=torch.int64),
        ]


def _allocate(
    ops: Backend, blocks: int, block_size: int, shape: MLAShape, dtype: torch.dtype
) -> KVCache:
    ops.mla.prepare(shape, block_size, dtype)
    return ops.allocate_cache(mla_parts(shape, dtype), blocks, block_size)


def _attend(
    ops: Backend, layer: MLALayer, cache: KVCache, batch: AttentionMetadata, inputs: list[Tensor]
) -> Tensor:
    """The output, between two rows of sevens."""
    query, compressed, positions = inputs
    frame = query.new_full((len(query) + 2, layer.shape.heads, layer.shape.v_head_dim), 7)
    new = ops.mla.store(query, compressed, positions, layer, cache, batch)
    ops.mla.attend(new, layer, cache, batch, frame[1:-1])
    return frame


def attention(
    shape: MLAShape, block_size: int, steps: Sequence[list[int]], trial: Trial, most: int = 1
) -> None:
    """`most` is the batch's width."""
    weights, totals = _Weights(trial, shape), np.cumsum(steps, axis=0).tolist()
    requests, width = len(steps[0]), -(-max(totals[-1]) // block_size)
    table = torch.randperm(requests * width, generator=trial.generator).view(requests, width) + 1
    activations = [weights.inputs(*step, spare=2) for step in zip(steps, totals, strict=True)]

    def compute(ops: Backend) -> tuple[Tensor, ...]:
        cache = _allocate(ops, requests * width + 1, block_size, shape, trial.dtype)
        size = (requests * width + 1) * block_size * (shape.kv_lora_rank + shape.qk_rope_head_dim)
        require(cache.keys.numel() + cache.values.numel() == size, "a latent is not held once")
        for pages in cache.keys, cache.values:  # what earlier owners left, no request may feel
            pages[1:].fill_(torch.nan)
        layer, results = weights.layer(ops), []
        for counts, lengths, (*floats, positions) in zip(steps, totals, activations, strict=True):
            inputs = [*(guarded(ops, x) for x in floats), positions.to(ops.device)]
            batch = unsettled(batch_of(ops, counts, lengths, table, block_size, 2), most)
            frame = _attend(ops, layer, cache, batch, inputs).cpu()
            require((frame[[0, -1]] == 7).all(), "attention wrote outside its output")
            require(frame[-3:].isfinite().all(), "a spare token's output is not finite")
            results.append(frame[1:-3])
        return tuple(results)

    trial.compare(compute, roundings=3)


def replayed_decode(trial: Trial, width: int = 1) -> None:
    """One graph serves batches that change, and then an up-projection that does."""
    weights, table = _Weights(trial, DEEPSEEK), torch.arange(1, 13).view(4, 3)
    prompts, steps = [127, 3, 40, 255], ([1, 1, 1, 1], [1, 0, 0, 1], [1, 1, 0, 1])
    totals = (np.cumsum([prompts, *steps], axis=0) + width - 1).tolist()[1:]  # no draft is accepted
    first = weights.inputs(prompts, prompts, 0)
    later = [
        weights.inputs([width * n for n in counts], ends, width * counts.count(0))
        for counts, ends in zip(steps, totals, strict=True)
    ]

    def compute(ops: Backend) -> tuple[Tensor, ...]:
        cache = _allocate(ops, 13, 128, DEEPSEEK, trial.dtype)
        layer = weights.layer(ops)
        attend = partial(_attend, ops, layer, cache)
        attend(batch_of(ops, prompts, prompts, table, 128, 0), [x.to(ops.device) for x in first])
        fixed = GraphBatch(ops, table, width)
        inputs = [torch.zeros_like(x, device=ops.device) for x in later[0]]
        graph, results = ops.capture(lambda: attend(fixed.batch, inputs)), []
        for counts, lengths, values in zip(steps, totals, later, strict=True):
            if counts is steps[-1]:
                ops.repack_weight(layer.up_projection, up := weights.other_up.to(ops.device))
                ops.mla.absorb(DEEPSEEK, up, into=layer.absorbed)
            fixed.stage(counts, lengths)
            for target, source in zip(inputs, values, strict=True):
                ops.upload(source, target)
            results.append(graph.replay()[1 : 1 + sum(counts) * width].clone())
        return tuple(results)

    trial.compare(compute, roundings=3)


def sparse_attention(trial: Trial) -> None:
    """A token that is given some positions must equal one whose context holds only those."""
    ops, chosen = trial.backend, [3, 17, 39]
    weights, table = _Weights(trial, DEEPSEEK), torch.tensor([[1]])
    inputs = [x.to(ops.device) for x in weights.inputs([40], [40], 0)]
    layer, cache = weights.layer(ops), _allocate(ops, 2, 128, DEEPSEEK, trial.dtype)
    batch = batch_of(ops, [40], [40], table, 128, 0)
    indices = torch.tensor([[0, -1, -1, -1]] * 39 + [[*chosen, -1]], dtype=torch.int32)
    out = inputs[0].new_empty(40, DEEPSEEK.heads, DEEPSEEK.v_head_dim)
    new = ops.mla.store(inputs[0], inputs[1], inputs[2], layer, cache, batch)
    ops.mla.attend(new, layer, cache, batch, out, indices.to(ops.device))
    short = batch_of(ops, [3], [3], table, 128, 0)
    expected = _attend(ops, layer, cache, short, [x[chosen] for x in inputs])
    trial.assert_close(out[-1], expected[-2], roundings=3)


# Only the reference has these yet. A back end that gains one moves it to `CHECKS`.
REFERENCE_CHECKS: dict[str, Callable[[Trial], None]] = {"latent-top-k": sparse_attention}
CHECKS: dict[str, Callable[[Trial], None]] = {
    "latent-mixed": partial(attention, DEEPSEEK, 128, _STEPS),
    "latent-long": partial(attention, DEEPSEEK, 256, _LONG),
    "latent-128-heads": partial(attention, DEEPSEEK._replace(heads=128), 128, ([50, 1], [1, 2])),
    "latent-other-sizes": partial(attention, MLAShape(5, 48, 32, 16, 80), 16, _STEPS),
    "latent-replayed": replayed_decode,
    "latent-drafts": partial(attention, DEEPSEEK, 128, VERIFYING, most=WIDTH),
    "latent-drafts-replayed": partial(replayed_decode, width=WIDTH),
}
