"""Quantizing a float matrix to int8, int4 or lut4, with no calibration."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import reduce
from typing import TypeVar

import torch
from torch import Tensor

from vllm_cann.device import current_backend
from vllm_cann.ops.quant import GROUP, LUT4_PER_GROUP, QuantDtype, QuantSupport
from vllm_cann.quantization.scheme import Scheme

_ELEMENTS_AT_A_TIME = 1 << 17  # so that every pass over them stays in the processor's cache
# Candidate values for a group's largest weight. Below -8 it clips, and the rest gain precision.
_INT4_TRIALS = (-8.0, -7.4, -8.6, -6.9)
# Chosen by KL divergence from the float model. A power of 6 and a limit of 100 do as well.
_KURTOSIS_POWER = 4
_MOST_IMPORTANCE = 30

Result = TypeVar("Result")


def online_quant_dtype(inputs: int, scheme: Scheme) -> QuantDtype:
    """The type that a layer gets. Four bits need whole groups, and are lut4 where that can run."""
    if scheme.bits == 8 or inputs % GROUP:
        return "int8"
    support = current_backend().quant_support(LUT4_PER_GROUP, scheme.input_spec)
    return "lut4" if support is QuantSupport.NATIVE else "int4"


def quantize(weight: Tensor, dtype: QuantDtype) -> tuple[Tensor, Tensor]:
    """The values and scales of `weight`, in a type that `online_quant_dtype` gave."""
    if dtype == "lut4" and not weight.is_meta:
        return current_backend().quantize_lut4(weight, estimate_importance(weight))
    outputs, inputs = weight.shape
    size = inputs if dtype == "int8" else GROUP
    values = torch.empty(outputs, inputs, dtype=torch.int8, device=weight.device)
    scales = torch.empty(outputs, inputs // size, dtype=torch.float32, device=weight.device)
    if weight.is_meta:
        return values, scales

    def quantize_rows(rows: slice) -> None:
        groups = weight[rows].float().reshape(-1, size)
        quantized, group_scales = _to_int8(groups) if dtype == "int8" else _to_int4(groups)
        values[rows] = quantized.view(-1, inputs)
        scales[rows] = group_scales.view(-1, inputs // size)

    list(_map_rows(quantize_rows, weight))
    return values, scales


def estimate_importance(weight: Tensor) -> Tensor:
    """How much each input's rounding errors count, estimated from the weights alone.

    A few inputs of a trained model are far larger than the rest, and their columns of weights have
    heavy tails. So a column counts for more if its kurtosis is above the median.
    """

    def moments(rows: slice) -> Tensor:
        squares = weight[rows].to(torch.float32, copy=True).square_()
        squares /= squares.mean(1, keepdim=True).clamp_(1e-30)  # or large rows would be the tails
        return torch.stack([squares.sum(0), squares.square_().sum(0)])

    second, fourth = reduce(torch.add, _map_rows(moments, weight))
    kurtosis: Tensor = fourth / second.square()
    relative = (kurtosis / kurtosis.nanmedian()).nan_to_num(1)  # a column of zeros has none
    return relative.pow(_KURTOSIS_POWER).clamp(1, _MOST_IMPORTANCE)


def _map_rows(function: Callable[[slice], Result], weight: Tensor) -> Iterator[Result]:
    """The results for slices of the rows, in order. The slices do not depend on the threads."""
    step = max(1, _ELEMENTS_AT_A_TIME // weight.shape[1])
    slices = (slice(first, first + step) for first in range(0, len(weight), step))
    with ThreadPoolExecutor(min(16, len(os.sched_getaffinity(0)))) as pool:
        yield from pool.map(function, slices)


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
