"""Matmuls of int8 activations and int8 weights."""

from typing import NamedTuple

import torch
from torch import Tensor, bfloat16, float16, float32, int32, int64

from vllm_cann.hardware import Chip
from vllm_cann.simulator.chips import A2_A3_310P
from vllm_cann.simulator.errors import Source, require
from vllm_cann.simulator.formats import is_nz, is_transposed
from vllm_cann.simulator.operators.aten import matmul_in_float32
from vllm_cann.simulator.operators.base import Call, Operator, Results
from vllm_cann.simulator.operators.limits import (
    MAX_AXIS_SIZE,
    dtype_from_code,
    given,
    refuse_unmodelled,
    require_contiguous,
    require_dense,
    require_ndim,
    require_one_type,
    require_shape,
    require_shape_among,
)

# The matrix unit scales by the top 19 bits of a float32, which hold 10 bits of its fraction.
_DROPPED_BITS = 13
_SCALE_MARK = 1 << 46


def _top_19_bits(bits: Tensor) -> Tensor:
    return bits >> _DROPPED_BITS << _DROPPED_BITS


def _exact_sums(x1: Tensor, x2: Tensor) -> Tensor:
    depth = 1024  # float32 sums this many int8 products exactly
    parts = zip(torch.split(x1.float(), depth, -1), torch.split(x2, depth), strict=True)
    return torch.stack([matmul_in_float32(*part).int() for part in parts]).sum(0)


class _Types(NamedTuple):
    """One row of the documented combinations. The bias may always be left out."""

    output: torch.dtype
    per_token: bool
    scale: tuple[torch.dtype, ...]
    bias: tuple[torch.dtype, ...]


_STATIC_HALF = _Types(float16, False, (int64, float32), (int32,))
_A_SERIES_TYPES = (
    _STATIC_HALF,
    _Types(float16, True, (float32,), (int32, float16, float32)),
    _Types(bfloat16, False, (float32, bfloat16), (int32, bfloat16, float32)),
    _Types(bfloat16, True, (float32, bfloat16), (int32, bfloat16, float32)),
    _Types(int32, False, (float32, bfloat16), (int32,)),
)
# torch_npu's documentation denies the 310P the second row. CANN's has it, for an NZ weight.
_310P_TYPES = _STATIC_HALF, _Types(float16, True, (float32,), (int32,))


class QuantMatmul(Operator, name="npu::npu_quant_matmul", chips=A2_A3_310P):
    in_nz = ("x2",)

    def check(self, call: Call, chip: Chip) -> None:
        refuse_unmodelled(call, dict.fromkeys(("offset", "group_sizes", "y_scale")))
        refuse_unmodelled(
            call, dict.fromkeys(("x1_dtype", "x2_dtype", "pertoken_scale_dtype", "scale_dtype"))
        )
        self._check_operands(call)
        self._check_types(call, chip)
        columns = call.x2.shape[1]
        require_shape_among(call, "scale", [(1,), (columns,)], Source.DOCS)
        if call.bias is not None:
            require_shape(call, "bias", (columns,), Source.CANN)
        if call.pertoken_scale is not None:
            require_ndim(call, "x1", 2, Source.PRACTICE)
            require_shape(call, "pertoken_scale", call.x1.shape[:1], Source.DOCS)
        if chip.name == "310p":
            require(
                not is_nz(call.x2) or is_transposed(call.x2),
                "an NZ weight must be cast as [N, K], and passed transposed",
                Source.DOCS,
            )
            require(
                call.pertoken_scale is None or (is_nz(call.x2) and len(call.scale) == columns),
                "pertoken_scale needs an NZ weight, and a scale for each of its channels",
                Source.CANN,
            )

    @staticmethod
    def _check_operands(call: Call) -> None:
        x1 = call.x1
        x2 = call.x2
        require(
            x1.dtype == x2.dtype == torch.int8,
            "x1 and x2 must be int8; int4 is not modelled",
            Source.ASSUMED,
        )
        require(2 <= x1.dim() <= 6, "x1 must have 2 to 6 dimensions", Source.DOCS)
        require(x2.dim() == 2, "only a weight of 2 dimensions is modelled", Source.ASSUMED)
        require_shape(call, "x2", (x1.shape[-1], x2.shape[1]), Source.DOCS)
        require_dense(call, ("x1", "x2"), Source.CANN)
        for name, operand in (("x1", x1), ("x2", x2)):
            require(operand.numel(), f"{name} must not be empty", Source.DOCS)
            last = operand.shape[-2 if is_transposed(operand) else -1]
            require(
                last <= MAX_AXIS_SIZE,
                f"the last dimension of {name}, as it is stored, must be at most {MAX_AXIS_SIZE}, "
                f"not {last}",
                Source.CANN,
            )

    @staticmethod
    def _check_types(call: Call, chip: Chip) -> None:
        rows = _310P_TYPES if chip.name == "310p" else _A_SERIES_TYPES
        case = dtype_from_code(call.output_dtype), call.pertoken_scale is not None
        matching = [row for row in rows if (row.output, row.per_token) == case]
        require(
            matching,
            f"output_dtype must be {' or '.join(chip.dtypes)}, or on the A2 and A3 int32 without "
            "pertoken_scale; other integers are not modelled",
            Source.ASSUMED,
        )
        (row,) = matching
        allowed = {"scale": row.scale, "bias": row.bias, "pertoken_scale": (float32,)}
        for name in given(call, "scale bias pertoken_scale"):
            require_one_type(call, (name,), allowed[name], Source.DOCS)

    def check_values(self, call: Call, chip: Chip) -> None:
        require(
            call.scale.dtype != int64 or not ((call.scale & ~_SCALE_MARK) >> 32).any(),
            "an int64 scale holds a float32 in its low half; an offset above it is not modelled",
            Source.ASSUMED,
        )

    def compute(self, call: Call, chip: Chip) -> Results:
        bias = call.bias
        scale = call.scale
        if dtype_from_code(call.output_dtype) == int32:  # the raw sums, with no scale
            sums = _exact_sums(call.x1, call.x2)
            return sums if bias is None else sums + bias
        if dtype_from_code(call.output_dtype) == float16 and call.pertoken_scale is None:
            # torch_npu puts a float32 scale through npu_trans_quant_param first.
            bits = scale.int() if scale.dtype == int64 else scale.view(int32)
            scale = _top_19_bits(bits).view(float32)
        result = matmul_in_float32(call.x1.float(), call.x2)
        if bias is not None and bias.dtype == int32:
            result += bias
        result *= scale
        if call.pertoken_scale is not None:
            result *= call.pertoken_scale[:, None]
        if bias is not None and bias.dtype != int32:
            result += bias
        return result


class TransQuantParam(Operator, name="npu::npu_trans_quant_param", chips=A2_A3_310P):
    def check(self, call: Call, chip: Chip) -> None:
        refuse_unmodelled(call, {"offset": None})
        require(call.round_mode in (None, 0, 1), "round_mode must be 0 or 1", Source.DOCS)
        require_one_type(call, ("scale",), (float32,), Source.DOCS)
        count = call.scale.numel()
        require(count, "scale must not be empty", Source.DOCS)
        require_shape_among(call, "scale", [(count,), (1, count)], Source.DOCS)
        require_contiguous(call, ("scale",), Source.CANN)

    def check_values(self, call: Call, chip: Chip) -> None:
        require(call.scale.isfinite().all(), "scale must be finite", Source.CANN)

    def compute(self, call: Call, chip: Chip) -> Results:
        bits: Tensor = call.scale.view(torch.uint32).long()
        if call.round_mode:  # round half to even
            bits = bits + (1 << _DROPPED_BITS - 1) - 1 + (bits >> _DROPPED_BITS & 1)
        return _top_19_bits(bits) | _SCALE_MARK
