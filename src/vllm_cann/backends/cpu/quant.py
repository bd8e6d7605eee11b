"""The CPU back end's quantized kernels, and packing for them (see csrc/cpu/quantized.h)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from vllm_cann.backends.cpu.library import Argument
from vllm_cann.backends.cpu.memory import WeightArena
from vllm_cann.ops.lut4 import lut4_table
from vllm_cann.ops.quant import (
    FP4_PER_CHANNEL,
    FP4_PER_GROUP,
    GROUP,
    INT4_PER_CHANNEL,
    INT4_PER_GROUP,
    INT8_DYNAMIC,
    INT8_PER_CHANNEL,
    INT8_PER_GROUP,
    INT8_PER_TOKEN,
    INT8_STATIC,
    LUT4_PER_CHANNEL,
    LUT4_PER_GROUP,
    KernelTable,
    QuantizedLinear,
    QuantizedWeight,
    QuantSpec,
    doubled_fp4,
)

PANEL_ROWS = 16
_PANELS_AT_A_TIME = 32
_ONE_GROUP = 62  # a shift that takes every group's number to 0


class _Kernel(NamedTuple):
    linear: str  # the library's function for a linear layer
    grouped: str  # its function for experts
    input_spec: QuantSpec | None
    input_mode: int  # the library's number for `input_spec`


_WEIGHT_ONLY = _Kernel("widening_linear", "grouped_widening_linear", None, 0)
_STATIC = _Kernel("integer_linear", "grouped_integer_linear", INT8_STATIC, 1)
_PER_TOKEN = _Kernel("integer_linear", "grouped_integer_linear", INT8_PER_TOKEN, 2)
_DYNAMIC = _Kernel("integer_linear", "grouped_integer_linear", INT8_DYNAMIC, 3)

KERNELS = KernelTable(
    "the cpu back end",
    {
        (INT8_PER_CHANNEL, None): _WEIGHT_ONLY,
        (INT8_PER_GROUP, None): _WEIGHT_ONLY,
        (INT4_PER_CHANNEL, None): _WEIGHT_ONLY,
        (INT4_PER_GROUP, None): _WEIGHT_ONLY,
        (FP4_PER_CHANNEL, None): _WEIGHT_ONLY,
        (FP4_PER_GROUP, None): _WEIGHT_ONLY,
        (INT8_PER_CHANNEL, INT8_STATIC): _STATIC,
        (INT8_PER_CHANNEL, INT8_PER_TOKEN): _PER_TOKEN,
        (INT8_PER_CHANNEL, INT8_DYNAMIC): _DYNAMIC,
        (INT4_PER_CHANNEL, INT8_PER_TOKEN): _PER_TOKEN,
        (INT4_PER_CHANNEL, INT8_DYNAMIC): _DYNAMIC,
        (INT4_PER_GROUP, INT8_PER_TOKEN): _PER_TOKEN,
        (INT4_PER_GROUP, INT8_DYNAMIC): _DYNAMIC,
        (LUT4_PER_CHANNEL, INT8_DYNAMIC): _DYNAMIC,
        (LUT4_PER_GROUP, INT8_DYNAMIC): _DYNAMIC,
        (FP4_PER_CHANNEL, INT8_DYNAMIC): _DYNAMIC,
        (FP4_PER_GROUP, INT8_DYNAMIC): _DYNAMIC,
    },
)
_TABLES = {
    "lut4": lut4_table(),
    "fp4_e2m1": doubled_fp4(torch.arange(16, dtype=torch.int8, device="cpu")),
}


@dataclass(frozen=True)
class CpuQuantizedLinear(QuantizedLinear):
    """One packed matrix, or one for each expert, with the kernel that multiplies it."""

    kernel: _Kernel
    input_spec: QuantSpec | None
    matrices: int
    columns: int
    depth: int  # the inputs
    arguments: tuple[Argument, ...]  # the weight's fields of `QuantizedArgs`, arrays first

    @property
    def tensors(self) -> dict[str, Tensor]:
        names = "values", "group_scales", "offsets", "scales", "bias", "input_order"
        arrays = zip(names, self.arguments, strict=False)
        return {name: array for name, array in arrays if isinstance(array, Tensor)}

    @property
    def constants(self) -> tuple[object, ...]:
        return tuple(field for field in self.arguments if not isinstance(field, Tensor))

    @classmethod
    def of(cls, weight: QuantizedWeight, arena: WeightArena) -> "CpuQuantizedLinear":
        return cls.of_each([weight], arena)

    @classmethod
    def of_each(
        cls, weights: Sequence[QuantizedWeight], arena: WeightArena
    ) -> "CpuQuantizedLinear":
        """Pack matrices of one shape and spec. Each array holds their parts end to end."""
        first = weights[0]
        columns, depth = first.values.shape
        kernel = KERNELS.select(first.spec, first.input_spec)
        bits = first.spec.bits
        shift = _ONE_GROUP
        repeats = 1
        if first.spec.is_grouped:
            blocks = first.group_size // GROUP
            shift = (blocks & -blocks).bit_length() - 1
            repeats = blocks >> shift
        shape = len(weights), -(-columns // PANEL_ROWS), -(-depth // GROUP) * bits, PANEL_ROWS
        values = arena.empty_like(torch.empty(shape, dtype=torch.int32, device="meta"))
        for weight, target in zip(weights, values, strict=True):
            _pack_values(weight, target)
        arrays = zip(*(_small_arrays(weight, repeats) for weight in weights), strict=True)
        tensors = (None if parts[0] is None else torch.cat(parts) for parts in arrays)
        arguments = (
            values,
            *(None if t is None else arena.empty_like(t).copy_(t) for t in tensors),
            _TABLES.get(first.spec.dtype),
            columns,
            depth,
            first.inputs,
            bits,
            shift,
            kernel.input_mode,
            float(first.input_scale),
            float(first.input_offset),
        )
        return cls(kernel, kernel.input_spec, len(weights), columns, first.inputs, arguments)


def _small_arrays(weight: QuantizedWeight, repeats: int) -> tuple[Tensor | None, ...]:
    # A group's scale is stored in float16, relative to the largest scale of its output.
    scales = weight.scales.gather(1, weight.scales.abs().argmax(1, keepdim=True))
    ratios = (weight.scales / scales).nan_to_num(0)
    by_group = [
        None if tensor is None else _in_panels(tensor.half().repeat_interleave(repeats, 1))
        for tensor in (ratios, weight.offsets)
    ]
    bias = torch.zeros_like(scales[:, 0]) if weight.bias is None else weight.bias
    if weight.input_offset:
        bias = bias + weight.offset_correction() * scales[:, 0] * weight.input_scale
    if weight.spec.dtype == "fp4_e2m1":  # its table holds twice each value
        scales = scales / 2
    return *by_group, _in_panels(scales), _in_panels(bias[:, None]), weight.input_order


def _in_panels(matrix: Tensor) -> Tensor:
    """[columns, n] as a view of [panels, n, a panel's columns]."""
    if padding := -len(matrix) % PANEL_ROWS:
        matrix = pad(matrix, (0, 0, 0, padding))
    return torch.unflatten(matrix, 0, (-1, PANEL_ROWS)).transpose(1, 2)


def _pack_values(weight: QuantizedWeight, packed: Tensor) -> None:
    depth = weight.values.shape[1]
    added = 0 if weight.spec.dtype == "fp4_e2m1" else 1 << (weight.spec.bits - 1)
    slices = weight.values.split(_PANELS_AT_A_TIME * PANEL_ROWS)
    for values, panels in zip(slices, packed.split(_PANELS_AT_A_TIME), strict=True):
        values = pad(values, (0, -depth % GROUP)).contiguous()
        steps = values.view(torch.uint8).add_(added).view(torch.int32)
        panels.copy_(
            _in_panels(steps if weight.spec.bits == 8 else steps[:, 0::2] | steps[:, 1::2] << 4)
        )
