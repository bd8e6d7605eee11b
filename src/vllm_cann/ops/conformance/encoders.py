"""Attention in both directions, and rope by several axes."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from vllm_cann.ops.conformance.trial import Trial, guarded, require
from vllm_cann.ops.interface import Backend
from vllm_cann.ops.types import AttentionOptions

_SPANS = 1, 64, 0, 37, 300, 2


def encoder_attention(
    heads: int, kv_heads: int, size: int, window: int | None, spans: tuple[int, ...], trial: Trial
) -> None:
    starts = np.cumsum([0, *spans, 0], dtype=np.int32)
    inputs = [trial.random(sum(spans) + 3, count, size) for count in (heads, kv_heads, kv_heads)]
    options = AttentionOptions(2 * size**-0.5, window, is_causal=False)

    def compute(ops: Backend) -> Tensor:
        ops.check_attention(options)
        query, key, value = (guarded(ops, x) for x in inputs)
        frame = torch.full((len(query) + 2, heads, size), 7.0).to(query)
        ops.encoder_attention(query, key, value, starts, options, frame[1:-1])
        require((frame.cpu()[[0, -1]] == 7).all(), "attention wrote outside its output")
        require(frame.cpu().isfinite().all(), "a spare token's output is not finite")
        return frame[1 : 1 + sum(spans)]

    trial.compare(compute, roundings=3)


def rope_by_axes(head_size: int, rotary_size: int, halves: bool, trial: Trial) -> None:
    angles = torch.rand(50, rotary_size // 2, generator=trial.generator) * 7
    table = torch.cat((angles.cos(), angles.sin()), 1).to(trial.dtype)
    positions = torch.randint(50, (9, 3), generator=trial.generator)
    axes = torch.randint(3, (rotary_size // 2,), generator=trial.generator)
    query, key = trial.random(9, 4 * head_size), trial.random(9, 2 * head_size)

    def compute(ops: Backend) -> tuple[Tensor, ...]:
        places, angles, by_pair = (x.to(ops.device) for x in (positions, table, axes))
        heads = guarded(ops, query), guarded(ops, key)
        return ops.rope(places.T, *heads, head_size, angles, halves, by_pair)

    trial.compare(compute, roundings=2)


CHECKS: dict[str, Callable[[Trial], None]] = {
    "encoder-attention": partial(encoder_attention, 3, 3, 32, None, _SPANS),
    "encoder-attention-head-80": partial(encoder_attention, 4, 2, 80, None, _SPANS),
    "encoder-attention-head-26": partial(encoder_attention, 1, 1, 26, None, (130,)),
    "encoder-attention-window": partial(encoder_attention, 2, 2, 64, 33, _SPANS),
    "encoder-attention-many-spans": partial(encoder_attention, 1, 1, 16, None, (2,) * 4100),
    "rope-by-axes": partial(rope_by_axes, 128, 128, True),
    "rope-by-axes-partial": partial(rope_by_axes, 64, 32, False),
}
