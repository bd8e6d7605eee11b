"""Quantizing a float matrix to int8 or int4, with no calibration."""

import os
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from vllm_cann.ops.quant import GROUP, QuantDtype

_ELEMENTS_AT_A_TIME = 1 << 17  # so that every pass over them stays in the processor's cache
# Candidate values for a group's largest weight. Below -8 it clips, and the rest gain precision.
_INT4_TRIALS = (-8.0, -7.4, -8.6, -6.9)


def online_quant_dtype(inputs: int, dtype: QuantDtype) -> QuantDtype:
    """The type that a layer gets: int8 if its inputs do not divide into int4's groups."""
    return "int8" if inputs % GROUP else dtype


def quantize(weight: Tensor, dtype: QuantDtype) -> tuple[Tensor, Tensor]:
    """The values and scales of `weight`, in the type that `online_quant_dtype` gives."""
    outputs, inputs = weight.shape
    is_int4 = online_quant_dtype(inputs, dtype) == "int4"
    size = GROUP if is_int4 else inputs
    values = torch.empty(outputs, inputs, dtype=torch.int8, device=weight.device)
    scales = torch.empty(outputs, inputs // size, dtype=torch.float32, device=weight.device)
    if weight.is_meta:
        return values, scales
    step = max(1, _ELEMENTS_AT_A_TIME // inputs)

    def quantize_rows(first: int) -> None:
        rows = slice(first, first + step)
        groups = weight[rows].float().reshape(-1, size)
        quantized, group_scales = _to_int4(groups) if is_int4 else _to_int8(groups)
        values[rows] = quantized.view(-1, inputs)
        scales[rows] = group_scales.view(-1, inputs // size)

    with ThreadPoolExecutor(min(16, len(os.sched_getaffinity(0)))) as pool:
        list(pool.map(quantize_rows, range(0, outputs, step)))
    return values, scales


def _to_int8(rows: Tensor) -> tuple[Tensor, Tensor]:
    scales = rows.abs().amax(1, keepdim=True) / 127
    return (rows / scales.clamp(1e-30)).round_(), scales


def _to_int4(groups: Tensor) -> tuple[Tensor, Tensor]:
    """Quantize each group in several ways. Keep the best, with its least-squares scale."""
    columns = groups.T.contiguous()  # sums down columns are many times faster than along rows
    high, low = columns.amax(0), columns.amin(0)
    # A signed scale gives the largest weight the end of the range that has one more step.
    largest = high.where(high > -low, low)
    unit = columns / largest.where(largest != 0, 1)
    trials = largest.new_tensor(_INT4_TRIALS)
    fits, norms = largest.new_empty(2, len(trials), len(largest))
    for number, trial in enumerate(_INT4_TRIALS):
        quantized = (unit * trial).round_().clamp_(-8, 7)
        fits[number], norms[number] = (quantized * unit).sum(0), quantized.square_().sum(0)
    scales = fits / norms.clamp_(1)
    best = (fits * scales).max(0, keepdim=True).indices
    quantized = (unit * trials[best]).round_().clamp_(-8, 7)
    return quantized.T.contiguous(), scales.gather(0, best) * largest
