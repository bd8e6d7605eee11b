"""Turning a checkpoint's groups of inputs into groups that the kernels take.

A kernel needs groups of one size, each with its inputs side by side. A checkpoint's last group may
be short, TP may end a rank's inputs within a group, and GPTQ's `desc_act` scatters every group.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_cann.ops import GROUP, QuantizedWeight
from vllm_cann.ops.quant import row_spec
from vllm_cann.quantization.scheme import Scheme


class LoadedMatrix(NamedTuple):
    """One rank's share of a quantized matrix."""

    values: Tensor  # of this rank's inputs
    scales: Tensor  # of all groups, including those of other ranks
    offsets: Tensor | None = None
    groups: Tensor | None = None  # the group of each of all inputs, if they are scattered


def kernel_weights(
    scheme: Scheme, matrices: Sequence[LoadedMatrix], rank: int = 0, ranks: int = 1
) -> list[QuantizedWeight]:
    """The weights of one shape for these matrices, whose inputs are divided among `ranks`."""
    first = matrices[0]
    if (count := first.scales.shape[1]) == 1:
        return [_weight(scheme, *matrix[:3]) for matrix in matrices]
    width = first.values.shape[1]
    size = scheme.group_size_of(width * ranks, count)
    own = slice(rank * width, (rank + 1) * width)
    if first.groups is None:
        groups = torch.arange(own.start, own.stop, device="cpu")[None] // size
    else:
        groups = torch.stack([m.groups[own].long() for m in matrices if m.groups is not None])
    kept, orders = _arrange(groups, count, size)
    is_in_order = first.groups is None and orders.shape[1] == width
    keeps_all = kept.equal(torch.arange(count, device="cpu").expand(len(kept), -1))

    def arranged(matrix: LoadedMatrix, row: int) -> QuantizedWeight:
        values, scales, offsets, _ = matrix
        if not keeps_all:
            scales = scales[:, kept[row]]
            offsets = None if offsets is None else offsets[:, kept[row]]
        if is_in_order:
            return _weight(scheme, values, scales, offsets)
        weight = _weight(scheme, values[:, orders[row]], scales, offsets)
        return replace(weight, input_order=orders[row].int())

    return [arranged(matrix, index % len(groups)) for index, matrix in enumerate(matrices)]


def dummy_groups(scheme: Scheme, inputs: int) -> Tensor | None:
    """Groups for dummy weights, which need as much padding as those of a checkpoint."""
    if not scheme.is_scattered:
        return None
    generator = torch.Generator().manual_seed(0)
    return torch.randperm(inputs, generator=generator, device="cpu") // scheme.group_size


def _arrange(groups: Tensor, count: int, size: int) -> tuple[Tensor, Tensor]:
    """Sort inputs by their `groups`, which is [matrices, inputs], and pad the groups to one size.

    Returns the checkpoint's group for each new one, and the `input_order` of each matrix.
    """
    counts = groups.new_zeros(len(groups), count).scatter_add_(1, groups, torch.ones_like(groups))
    step = math.gcd(size, *counts.unique().tolist())
    step = GROUP if step % GROUP else step
    padding = -counts % step
    sorted_groups, inputs = groups.sort(dim=1, stable=True)
    padding_before = (padding.cumsum(1) - padding).gather(1, sorted_groups)
    places = torch.arange(groups.shape[1], device="cpu") + padding_before
    depth = int((counts + padding).sum(1).max())
    orders = groups.new_full((len(groups), depth), -1).scatter_(1, places, inputs)
    kept = groups.new_zeros(len(groups), depth // step).scatter_(1, places // step, sorted_groups)
    return kept, orders


def _weight(
    scheme: Scheme, values: Tensor, scales: Tensor, offsets: Tensor | None
) -> QuantizedWeight:
    spec = row_spec(scheme.dtype, values, scales)
    return QuantizedWeight(values, scales, spec, scheme.input_spec, offsets=offsets)
