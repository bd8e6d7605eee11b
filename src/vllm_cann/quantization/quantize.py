"""Quantizing a float matrix to int8 or int4, with no calibration."""

import os
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from vllm_cann.ops import GROUP

_ELEMENTS_AT_A_TIME = 1 << 17  # so that every pass over them stays in the processor's cache
# What a group's largest weight may become. Past -8 it is clipped, for finer steps elsewhere.
_INT4_TRIALS = (-8.0, -7.4, -8.6, -6.9)


def online_quant_bits(inputs: int, bits: int) -> int:
    """8 where the inputs make no whole groups."""
    return 8 if inputs % GROUP else bits


def quantize(weight: Tensor, bits: int) -> tuple[Tensor, Tensor, int]:
    """Values, scales and their bits."""
    outputs, inputs = weight.shape
    bits = online_quant_bits(inputs, bits)
    size = GROUP if bits == 4 else inputs
    values = torch.empty(outputs, inputs, dtype=torch.int8, device=weight.device)
    scales = torch.empty(outputs, inputs // size, dtype=torch.float32, device=weight.device)
    if weight.is_meta:
        return values, scales, bits
    step = max(1, _ELEMENTS_AT_A_TIME // inputs)

    def round_rows(first: int) -> None:
        rows = slice(first, first + step)
        groups = weight[rows].float().reshape(-1, size)
        rounded, steps = _to_int4(groups) if bits == 4 else _to_int8(groups)
        values[rows], scales[rows] = rounded.view(-1, inputs), steps.view(-1, inputs // size)

    with ThreadPoolExecutor(min(16, len(os.sched_getaffinity(0)))) as pool:
        list(pool.map(round_rows, range(0, outputs, step)))
    return values, scales, bits


def _to_int8(rows: Tensor) -> tuple[Tensor, Tensor]:
    scales = rows.abs().amax(1, keepdim=True) / 127
    return (rows / scales.clamp(1e-30)).round_(), scales


def _to_int4(groups: Tensor) -> tuple[Tensor, Tensor]:
    """Tries a few roundings of each group, and keeps the best, with its least-squares scale."""
    columns = groups.T.contiguous()  # sums down columns are many times faster than along rows
    high, low = columns.amax(0), columns.amin(0)
    # A signed scale gives the largest weight the end of the range that has one more step.
    largest = high.where(high > -low, low)
    unit = columns / largest.where(largest != 0, 1)
    trials = largest.new_tensor(_INT4_TRIALS)
    fits, norms = largest.new_empty(2, len(trials), len(largest))
    for number, trial in enumerate(_INT4_TRIALS):
        rounded = (unit * trial).round_().clamp_(-8, 7)
        fits[number], norms[number] = (rounded * unit).sum(0), rounded.square_().sum(0)
    scales = fits / norms.clamp_(1)
    best = (fits * scales).max(0, keepdim=True).indices
    rounded = (unit * trials[best]).round_().clamp_(-8, 7)
    return rounded.T.contiguous(), scales.gather(0, best) * largest
