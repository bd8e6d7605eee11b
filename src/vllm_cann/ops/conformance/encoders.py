"""Cases for bidirectional attention, and for rope with several position axes (M-RoPE)."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from vllm_cann.ops.conformance.trial import Trial, guarded, require
from vllm_cann.ops.interface import Backend
from vllm_cann.ops.types import AttentionOptions

_SEQ_LENS = 1, 64, 0, 37, 300, 2


def encoder_attention(
    heads: int,
    kv_heads: int,
    size: int,
    window: int | None,
    seq_lens: tuple[int, ...],
    trial: Trial,
) -> None:
    starts = np.cumsum([0, *seq_lens, 0], dtype=np.int32)
    inputs = [trial.random(sum(seq_lens) + 3, count, size) for count in (heads, kv_heads, kv_heads)]
    options = AttentionOptions(2 * size**-0.5, window, is_causal=False)

    def compute(ops: Backend) -> Tensor:
        ops.check_attention(options, size)
        query, key, value = (guarded(ops, x) for x in inputs)
        padded = torch.full((len(query) + 2, heads, size), 7.0).to(query)
        ops.encoder_attention(query, key, value, starts, options, padded[1:-1])
        require((padded.cpu()[[0, -1]] == 7).all(), "attention wrote outside its output")
        require(padded.cpu().isfinite().all(), "a padding token's output is not finite")
        return padded[1 : 1 + sum(seq_lens)]

    trial.compare(compute, roundings=3)


def rope_by_axes(head_size: int, rotary_size: int, halves: bool, trial: Trial) -> None:
    angles = torch.rand(50, rotary_size // 2, generator=trial.generator) * 7
    table = torch.cat((angles.cos(), angles.sin()), 1).to(trial.dtype)
    positions = torch.randint(50, (9, 3), generator=trial.generator)
    axes = torch.randint(3, (rotary_size // 2,), generator=trial.generator)
    query = trial.random(9, 4 * head_size)
    key = trial.random(9, 2 * head_size)

    def compute(ops: Backend) -> tuple[Tensor, ...]:
        device_positions, angles, pair_axes = (x.to(ops.device) for x in (positions, table, axes))
        heads = guarded(ops, query), guarded(ops, key)
        return ops.rope(device_positions.T, *heads, head_size, angles, halves, pair_axes)

    trial.compare(compute, roundings=2)


CHECKS: dict[str, Callable[[Trial], None]] = {
    "encoder-attention": partial(encoder_attention, 3, 3, 32, None, _SEQ_LENS),
    "encoder-attention-head-80": partial(encoder_attention, 4, 2, 80, None, _SEQ_LENS),
    "encoder-attention-head-26": partial(encoder_attention, 1, 1, 26, None, (130,)),
    "encoder-attention-window": partial(encoder_attention, 2, 2, 64, 33, _SEQ_LENS),
    "encoder-attention-many-spans": partial(encoder_attention, 1, 1, 16, None, (2,) * 4100),
    "rope-by-axes": partial(rope_by_axes, 128, 128, True),
    "rope-by-axes-partial": partial(rope_by_axes, 64, 32, False),
}
