"""Matmuls of float activations and int8 or int4 weights."""

import torch
from torch import Tensor

from vllm_cann.hardware import Chip
from vllm_cann.simulator.chips import A2_A3, A2_A3_310P
from vllm_cann.simulator.errors import Source, require
from vllm_cann.simulator.formats import is_transposed
from vllm_cann.simulator.operators.base import Call, Operator, Results
from vllm_cann.simulator.operators.limits import (
    HALF_FLOATS,
    MAX_AXIS_SIZE,
    given,
    refuse_unmodelled,
    require_contiguous,
    require_dense,
    require_ndim,
    require_one_type,
    require_shape,
    require_shape_among,
)

_INT4_PER_INT32 = 8  # two's complement, the first in the lowest bits
_COLUMNS_AT_ONCE = 256  # so that the float weight stays in the host's cache


def _unpacked_shape(weight: Tensor) -> tuple[int, int]:
    """The weight's [K, N]. int4 is packed along the contiguous axis."""
    rows, columns = weight.shape
    if weight.dtype == torch.int8:
        return rows, columns
    return (
        (rows * _INT4_PER_INT32, columns)
        if is_transposed(weight)
        else (rows, columns * _INT4_PER_INT32)
    )


def _unpacked(weight: Tensor) -> Tensor:
    if weight.dtype == torch.int8:
        return weight
    transposed = is_transposed(weight)
    pairs = (weight.T if transposed else weight).flatten().view(torch.int8)
    values = torch.stack((pairs << 4 >> 4, pairs >> 4), -1)
    rows, columns = _unpacked_shape(weight)
    return values.view(columns, rows).T if transposed else values.view(rows, columns)


class WeightQuantMatmul(Operator, name="npu::npu_weight_quant_batchmatmul", chips=A2_A3_310P):
    """x @ ((weight + offset) * scale) + bias. An NZ weight is documented for GE mode only."""

    def check(self, call: Call, chip: Chip) -> None:
        refuse_unmodelled(call, dict.fromkeys(("quant_scale", "quant_offset", "weight_dtype")))
        refuse_unmodelled(call, {"inner_precise": 0})
        floats = given(call, "x antiquant_scale antiquant_offset")
        require_one_type(call, floats, HALF_FLOATS, Source.DOCS)
        weights = (torch.int8,) if chip.name == "310p" else (torch.int8, torch.int32)
        require_one_type(call, ("weight",), weights, Source.DOCS)
        for name in ("x", "weight"):
            require_ndim(call, name, 2, Source.DOCS)
        require_dense(call, ("x", "weight"), Source.DOCS)
        depth, columns = _unpacked_shape(call.weight)
        require_shape(call, "x", (len(call.x), depth), Source.WHEEL)
        require(call.x.numel() and columns, "the operands must not be empty", Source.DOCS)
        require(
            max(depth, columns, len(call.x) if is_transposed(call.x) else 0) <= MAX_AXIS_SIZE,
            f"K and N, and M if x is transposed, must be at most {MAX_AXIS_SIZE}",
            Source.DOCS,
        )
        self._check_scales(call, chip)
        if call.bias is not None:
            wanted = torch.float16 if call.x.dtype == torch.float16 else torch.float32
            require_one_type(call, ("bias",), (wanted,), Source.DOCS)
            require_shape_among(call, "bias", [(columns,), (1, columns)], Source.CANN)
            require_contiguous(call, ("bias",), Source.DOCS)

    @staticmethod
    def _check_scales(call: Call, chip: Chip) -> None:
        depth, columns = _unpacked_shape(call.weight)
        shapes: list[tuple[int, ...]] = [(1,), (1, 1), (columns,), (1, columns)]
        if group := call.antiquant_group_size:
            require(chip.name != "310p", "only the A2 and A3 take groups", Source.DOCS)
            require(
                0 < group < depth and group % 32 == 0,
                f"a group must be a multiple of 32 below K, {depth}, not {group}",
                Source.WHEEL,
            )
            shapes = [(-(-depth // group), columns)]
        require_shape_among(call, "antiquant_scale", shapes, Source.DOCS)
        for name in given(call, "antiquant_scale antiquant_offset"):
            require_shape(call, name, call.antiquant_scale.shape, Source.DOCS)
            # With a transposed weight, CANN reads these as transposed, whatever their strides.
            matrix = torch.atleast_2d(getattr(call, name))
            require(
                (matrix.T if is_transposed(call.weight) else matrix).is_contiguous(),
                f"{name} must be contiguous, or a transposed view if the weight is one",
                Source.CANN,
            )

    def compute(self, call: Call, chip: Chip) -> Results:
        x = call.x.float()
        weight = _unpacked(call.weight)
        depth, columns = weight.shape
        group = call.antiquant_group_size or depth
        scale, *offsets = (
            torch.atleast_2d(getattr(call, name)).float().expand(-1, columns)
            for name in given(call, "antiquant_scale antiquant_offset")
        )
        parts = []
        for start in range(0, columns, _COLUMNS_AT_ONCE):
            part_columns = slice(start, start + _COLUMNS_AT_ONCE)
            part = weight[:, part_columns].float()
            for index, rows in enumerate(part.split(group)):
                for offset in offsets:
                    rows.add_(offset[index, part_columns])
                rows.mul_(scale[index, part_columns])
            parts.append(x @ part)
        result = torch.cat(parts, -1)
        return result if call.bias is None else result + call.bias


class ConvertWeightToInt4Pack(Operator, name="npu::npu_convert_weight_to_int4pack", chips=A2_A3):
    """int4 packing, which torch_npu does on the host after a sync, with no launch."""

    def check(self, call: Call, chip: Chip) -> None:
        require_one_type(call, ("weight",), (torch.int32,), Source.DOCS)
        require_ndim(call, "weight", 2, Source.DOCS)
