"""Attention over a cache of latents (MLA)."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from vllm_cann.hardware.latent import LatentShape
from vllm_cann.ops.conformance.attention import VERIFYING, WIDTH, GraphBatch, batch_of, unsettled
from vllm_cann.ops.conformance.trial import Trial, guarded, require
from vllm_cann.ops.interface import AttentionBatch, Backend, KVCache
from vllm_cann.ops.latent import LatentLayer

DEEPSEEK = LatentShape(heads=2, rank=512, plain_size=128, rope_size=64, value_size=128)
# New tokens for each request, step by step. Prompts; then decodes between prefills, of which one
# has no context; decodes alone; and contexts of very different lengths.
_STEPS = [126, 1, 37, 0], [1, 150, 1, 5], [1, 1, 1, 1], [3, 1, 0, 0], [9, 3, 27, 2]
_LONG = [600, 5], [40, 3], [1, 1]  # past a mask of 512, and through several chunks


class _Weights:
    def __init__(self, trial: Trial, shape: LatentShape) -> None:
        self.shape, self._trial = shape, trial
        outputs = shape.heads * (shape.plain_size + shape.value_size)
        self.up, self.other_up = trial.random(2, outputs, shape.rank, scale=shape.rank**-0.5)
        self._norm = 1 + trial.random(shape.rank, scale=0.2)
        angles = torch.arange(700.0)[:, None] * 0.8 ** torch.arange(shape.rope_size // 2)
        self._table = (1.1 * torch.cat((angles.cos(), angles.sin()), 1)).to(trial.dtype)  # as YaRN

    def layer(self, ops: Backend, context_tokens: int = 128) -> LatentLayer:
        norm, table, up = (x.to(ops.device) for x in (self._norm, self._table, self.up))
        scale = 1.5 * (self.shape.plain_size + self.shape.rope_size) ** -0.5
        weights = ops.pack_weight(up.clone()), ops.latent.absorb(self.shape, up)
        return LatentLayer(self.shape, scale, norm, 0.01, table, *weights, context_tokens)

    def inputs(self, counts: Sequence[int], lengths: Sequence[int], spare: int) -> list[Tensor]:
        """The query, the compressed tokens and their positions."""
        heads, rank, plain_size, rope_size, _ = self.shape
        places = [at for n, end in zip(counts, lengths, strict=True) for at in range(end - n, end)]
        tokens = len(places) + spare
        return [
            self._trial.random(tokens, heads, plain_size + rope_size),
            self._trial.random(tokens, rank + rope_size, scale=1.5),
            torch.tensor(places + [0] * spare, dtype=torch.int64),
        ]


def _attend(
    ops: Backend, layer: LatentLayer, cache: KVCache, batch: AttentionBatch, inputs: list[Tensor]
) -> Tensor:
    """The output, between two rows of sevens."""
    query, compressed, positions = inputs
    frame = query.new_full((len(query) + 2, layer.shape.heads, layer.shape.value_size), 7)
    new = ops.latent.store(query, compressed, positions, layer, cache, batch)
    ops.latent.attend(new, layer, cache, batch, frame[1:-1])
    return frame


def attention(
    shape: LatentShape, block_size: int, steps: Sequence[list[int]], trial: Trial, most: int = 1
) -> None:
    """`most` is the batch's width."""
    weights, totals = _Weights(trial, shape), np.cumsum(steps, axis=0).tolist()
    requests, width = len(steps[0]), -(-max(totals[-1]) // block_size)
    table = torch.randperm(requests * width, generator=trial.generator).view(requests, width) + 1
    activations = [weights.inputs(*step, spare=2) for step in zip(steps, totals, strict=True)]

    def compute(ops: Backend) -> tuple[Tensor, ...]:
        cache = ops.latent.allocate_cache(requests * width + 1, block_size, shape, trial.dtype)
        size = (requests * width + 1) * block_size * (shape.rank + shape.rope_size)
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
        cache = ops.latent.allocate_cache(13, 128, DEEPSEEK, trial.dtype)
        layer = weights.layer(ops)
        attend = partial(_attend, ops, layer, cache)
        attend(batch_of(ops, prompts, prompts, table, 128, 0), [x.to(ops.device) for x in first])
        fixed = GraphBatch(ops, table, width)
        inputs = [torch.zeros_like(x, device=ops.device) for x in later[0]]
        graph, results = ops.capture(lambda: attend(fixed.batch, inputs)), []
        for counts, lengths, values in zip(steps, totals, later, strict=True):
            if counts is steps[-1]:
                ops.repack_weight(layer.up_projection, up := weights.other_up.to(ops.device))
                ops.latent.absorb(DEEPSEEK, up, into=layer.absorbed)
            fixed.stage(counts, lengths)
            for target, source in zip(inputs, values, strict=True):
                ops.upload(source, target)
            results.append(graph.replay()[1 : 1 + sum(counts) * width].clone())
        return tuple(results)

    trial.compare(compute, roundings=3)


CHECKS: dict[str, Callable[[Trial], None]] = {
    "latent-mixed": partial(attention, DEEPSEEK, 128, _STEPS),
    "latent-long": partial(attention, DEEPSEEK, 256, _LONG),
    "latent-128-heads": partial(attention, DEEPSEEK._replace(heads=128), 128, ([50, 1], [1, 2])),
    "latent-other-sizes": partial(attention, LatentShape(5, 48, 32, 16, 80), 16, _STEPS),
    "latent-replayed": replayed_decode,
    "latent-drafts": partial(attention, DEEPSEEK, 128, VERIFYING, most=WIDTH),
    "latent-drafts-replayed": partial(replayed_decode, width=WIDTH),
}
