"""Packing integer weights into the layout that csrc/cpu/quantized.h describes."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from vllm_cann.backends.cpu.library import Argument
from vllm_cann.backends.cpu.memory import WeightArena
from vllm_cann.ops import GROUP, ActivationQuant, QuantizedWeight

PANEL_ROWS = 16
_PANELS_AT_A_TIME = 32
_ONE_GROUP = 62  # a shift that takes every group's number to 0


@dataclass(frozen=True)
class CpuQuantizedLinear:
    activation_quant: ActivationQuant
    matrices: int
    columns: int
    depth: int
    arguments: tuple[Argument, ...]  # the weight's part of `QuantizedArgs`

    @property
    def nbytes(self) -> int:
        return sum(field.nbytes for field in self.arguments if isinstance(field, Tensor))

    @classmethod
    def of(cls, weight: QuantizedWeight, arena: WeightArena) -> "CpuQuantizedLinear":
        return cls.of_each([weight], arena)

    @classmethod
    def of_each(
        cls, weights: Sequence[QuantizedWeight], arena: WeightArena
    ) -> "CpuQuantizedLinear":
        """Matrices of one shape and scheme. Every array holds their parts end to end."""
        first = weights[0]
        columns, depth = first.values.shape
        shift, repeats = _ONE_GROUP, 1
        if first.scales.shape[1] > 1:
            blocks = first.group_size // GROUP
            shift = (blocks & -blocks).bit_length() - 1
            repeats = blocks >> shift
        shape = len(weights), -(-columns // PANEL_ROWS), -(-depth // GROUP) * first.bits, PANEL_ROWS
        values = arena.empty_like(torch.empty(shape, dtype=torch.int32, device="meta"))
        for weight, target in zip(weights, values, strict=True):
            _pack_values(weight, target)
        arrays = zip(*(_scales_and_bias(weight, repeats) for weight in weights), strict=True)
        tensors = (None if parts[0] is None else torch.cat(parts) for parts in arrays)
        arguments = (
            values,
            *(None if t is None else arena.empty_like(t).copy_(t) for t in tensors),
            *(columns, depth, first.bits, shift, int(first.activation_quant)),
            *(float(first.input_scale), float(first.input_offset)),
        )
        return cls(first.activation_quant, len(weights), columns, depth, arguments)


def _scales_and_bias(weight: QuantizedWeight, repeats: int) -> tuple[Tensor | None, ...]:
    # Group scales are float16, as shares of their column's largest.
    scales = weight.scales.gather(1, weight.scales.abs().argmax(1, keepdim=True))
    shares = (weight.scales / scales).nan_to_num(0)
    by_group = [
        None if tensor is None else _in_panels(tensor.half().repeat_interleave(repeats, 1))
        for tensor in (shares, weight.offsets)
    ]
    bias = torch.zeros_like(scales[:, 0]) if weight.bias is None else weight.bias
    if weight.input_offset:
        bias = bias + weight.offset_correction() * scales[:, 0] * weight.input_scale
    return *by_group, _in_panels(scales), _in_panels(bias[:, None])


def _in_panels(matrix: Tensor) -> Tensor:
    """[columns, n] as a view of [panels, n, a panel's columns]."""
    if spare := -len(matrix) % PANEL_ROWS:
        matrix = pad(matrix, (0, 0, 0, spare))
    return torch.unflatten(matrix, 0, (-1, PANEL_ROWS)).transpose(1, 2)


def _pack_values(weight: QuantizedWeight, packed: Tensor) -> None:
    depth = weight.values.shape[1]
    slices = weight.values.split(_PANELS_AT_A_TIME * PANEL_ROWS)
    for values, panels in zip(slices, packed.split(_PANELS_AT_A_TIME), strict=True):
        values = pad(values, (0, -depth % GROUP)).contiguous()
        steps = values.view(torch.uint8).add_(1 << (weight.bits - 1)).view(torch.int32)
        panels.copy_(
            _in_panels(steps if weight.bits == 8 else steps[:, 0::2] | steps[:, 1::2] << 4)
        )
