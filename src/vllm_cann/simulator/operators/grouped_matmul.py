"""Grouped matmuls, in which each run of rows has its own weight matrix."""

from collections.abc import Callable
from enum import Enum

import torch
from torch import Tensor, bfloat16, float16, float32, int8, int32, int64

from vllm_cann.hardware import Chip
from vllm_cann.simulator.chips import A2_A3, A2_A3_310P, ONLY_310P
from vllm_cann.simulator.errors import Source, require
from vllm_cann.simulator.formats import is_nz, is_transposed
from vllm_cann.simulator.operators.base import Call, Operator, Results
from vllm_cann.simulator.operators.limits import (
    FLOATS,
    HALF_FLOATS,
    MAX_AXIS_SIZE,
    dtype_from_code,
    given,
    refuse_unmodelled,
    require_contiguous,
    require_dense,
    require_ndim,
    require_one_type,
    require_shape,
)
from vllm_cann.simulator.operators.quantizing import quantize_rows

_MAX_GROUPS = 1024
_INT4_PER_INT32 = 8  # two's complement, the first in the lowest bits
_A8W4_GROUP = 256
_A8W4_DEPTH_STEP = 64
_A8W4_MAX_DEPTH = 18432
_MAX_FUSED_COLUMNS = 10240
_OPTIONAL_TENSORS = "bias scale per_token_scale antiquant_scale antiquant_offset"


class _Scheme(Enum):
    """A documented quantization scheme. Its value lists the optional tensors that it takes."""

    FLOAT = ""
    A8W8 = "scale per_token_scale"
    A8W4 = "bias scale per_token_scale"
    WEIGHT_ONLY = "antiquant_scale antiquant_offset"

    @classmethod
    def of(cls, call: Call) -> "_Scheme":
        if call.x.dtype == int8:
            return cls.A8W4 if call.weight.dtype == int32 else cls.A8W8
        return cls.FLOAT if call.weight.is_floating_point() else cls.WEIGHT_ONLY


def _unwrap_lists(call: Call) -> Call:
    """A copy of the call in which each one-tensor list is replaced by its tensor."""
    unwrapped = Call(**vars(call))
    for name in f"x weight weight_scale {_OPTIONAL_TENSORS}".split():
        if not isinstance(tensors := getattr(call, name, None), list):
            continue
        require(len(tensors) == 1, f"only one tensor in {name} is modelled", Source.ASSUMED)
        setattr(unwrapped, name, tensors[0])
    return unwrapped


def _check_groups(call: Call, weight: str) -> None:
    require_ndim(call, "x", 2, Source.DOCS)
    require_ndim(call, weight, 3, Source.DOCS)
    require(isinstance(call.group_list, Tensor), "group_list must be a tensor", Source.ASSUMED)
    require_one_type(call, ("group_list",), (int64,), Source.DOCS)
    require_shape(call, "group_list", getattr(call, weight).shape[:1], Source.DOCS)


def _require_whole_tiles(weight: Tensor) -> None:
    """An NZ tile has 16 rows of 32 bytes, in the order in which the weight is stored."""
    rows, length = (weight.mT if is_transposed(weight) else weight).shape[1:]
    require(
        not is_nz(weight) or rows % 16 == length * weight.itemsize % 32 == 0,
        "an NZ weight must be whole tiles of 16 rows and 32 bytes",
        Source.CANN,
    )


def _counts(call: Call) -> list[int]:
    # With int8 activations and int4 weights, CANN ignores group_list_type.
    is_a8w4 = call.x.dtype == int8 and call.weight.dtype == int32
    are_counts = is_a8w4 or getattr(call, "group_list_type", 0)
    listed = call.group_list
    counts: list[int] = (listed if are_counts else listed.diff(prepend=listed[:1] * 0)).tolist()
    return counts


def _by_group(call: Call, multiply: Callable[[int, Tensor], Tensor]) -> Tensor:
    """Multiply each group's rows. Rows after the last group are never written, so they are NaN."""
    counts = _counts(call)
    x = call.x.float()
    runs = enumerate(x[: sum(counts)].split(counts))
    results = [multiply(group, rows) for group, rows in runs if len(rows)]
    columns = (results[0] if results else multiply(0, torch.zeros_like(x[:1]))).shape[1]
    return torch.cat([*results, x.new_full((len(x) - sum(counts), columns), torch.nan)])


def _unpack_to_float(matrix: Tensor) -> Tensor:
    if matrix.dtype != int32:
        return matrix.float()
    pairs = matrix.view(int8)
    return torch.stack((pairs << 4 >> 4, pairs >> 4), -1).flatten(1).float()


def _expand_scales(scales: Tensor, depth: int) -> Tensor:
    """Expand scales [N] or [groups, N] to [K, N]."""
    rows: Tensor = torch.atleast_2d(scales).float()
    return rows.repeat_interleave(depth // len(rows), 0)


class _GroupedMatmulBase(Operator):
    def check_values(self, call: Call, chip: Chip) -> None:
        call = _unwrap_lists(call)
        counts = _counts(call)
        require(min(counts) >= 0, "no group may have fewer than 0 rows", Source.DOCS)
        # torch_npu says "equal", but MC2 and expert parallelism always leave rows over.
        require(sum(counts) <= len(call.x), "group_list must not exceed the rows of x", Source.CANN)


class GroupedMatmul(_GroupedMatmulBase, name="npu::npu_grouped_matmul", chips=A2_A3_310P):
    """A grouped matmul of one x and one weight [groups, K, N], split along the rows."""

    in_nz = ("weight",)

    def check(self, call: Call, chip: Chip) -> None:
        unmodelled = "offset activation_input activation_quant_scale activation_quant_offset"
        call = _unwrap_lists(call)
        _check_groups(call, "weight")
        unmodelled += " tuning_config x_dtype weight_dtype scale_dtype per_token_scale_dtype"
        refuse_unmodelled(call, {**dict.fromkeys(unmodelled.split()), "act_type": 0})
        require(call.group_type == 0, "group_type must be 0, to split the rows", Source.DOCS)
        require(call.split_item in (2, 3), "split_item must be 2 or 3", Source.DOCS)
        require(call.group_list_type in (0, 1), "group_list_type must be 0 or 1", Source.DOCS)
        require_contiguous(call, ("x",), Source.DOCS)
        require_dense(call, ("weight",), Source.DOCS)
        groups, depth, columns = call.weight.shape
        scheme = _Scheme.of(call)
        min_groups = 1 if scheme is _Scheme.A8W4 else 1 + call.group_list_type
        require(
            min_groups <= groups <= _MAX_GROUPS,
            f"there must be {min_groups} to {_MAX_GROUPS} groups",
            Source.DOCS,
        )
        if call.weight.dtype == int32:
            columns *= _INT4_PER_INT32
            is_plain = not (is_transposed(call.weight) or is_nz(call.weight))
            require(is_plain, "only a plain ND weight of int4 is modelled", Source.ASSUMED)
        require_shape(call, "x", (len(call.x), depth), Source.DOCS)
        require(call.x.numel() and columns, "empty operands are not modelled", Source.ASSUMED)
        require(
            max(depth, 0 if is_transposed(call.weight) else columns) <= MAX_AXIS_SIZE,
            f"the last dimension of x and of the stored weight must be at most {MAX_AXIS_SIZE}",
            Source.DOCS,
        )
        if chip.name == "310p":
            require_one_type(call, ("x", "weight"), (float16,), Source.DOCS)
            require(columns % 16 == 0, "N must be a multiple of 16", Source.DOCS)
            require(is_nz(call.weight), "the weight must be NZ", Source.PRACTICE)
        _require_whole_tiles(call.weight)
        has_plain_bias = call.x.is_floating_point() and call.bias is not None
        require(
            given(call, _OPTIONAL_TENSORS)[has_plain_bias:] == tuple(scheme.value.split()),
            f"these operands are modelled with {scheme.value or 'no scales'}",
            Source.ASSUMED,
        )
        if call.x.dtype == int8:
            self._check_integers(call, scheme, columns)
            return
        require(
            dtype_from_code(call.output_dtype) in (None, call.x.dtype),
            "output_dtype must be that of x",
            Source.DOCS,
        )
        if has_plain_bias:
            wanted = float32 if call.x.dtype == bfloat16 else call.x.dtype
            require_one_type(call, ("bias",), (wanted,), Source.CANN)
            require_shape(call, "bias", (groups, columns), Source.CANN)
        if scheme is _Scheme.FLOAT:
            require_one_type(call, ("x", "weight"), FLOATS, Source.DOCS)
        else:
            self._check_weight_only(call, columns)

    @staticmethod
    def _check_integers(call: Call, scheme: _Scheme, columns: int) -> None:
        groups, depth, _ = call.weight.shape
        output = dtype_from_code(call.output_dtype)
        require(output in HALF_FLOATS, "output_dtype must be a 16-bit float", Source.DOCS)
        require_one_type(call, ("per_token_scale",), (float32,), Source.DOCS)
        require_shape(call, "per_token_scale", (len(call.x),), Source.DOCS)
        if scheme is _Scheme.A8W8:
            require_one_type(call, ("weight",), (int8,), Source.DOCS)
            wanted = bfloat16 if output == bfloat16 else float32
            require_one_type(call, ("scale",), (wanted,), Source.DOCS)
            require_shape(call, "scale", (groups, columns), Source.PRACTICE)
            return
        require(
            depth % _A8W4_DEPTH_STEP == 0,
            f"K must be a multiple of {_A8W4_DEPTH_STEP}",
            Source.CANN,
        )
        require(depth <= _A8W4_MAX_DEPTH, f"K must be at most {_A8W4_MAX_DEPTH}", Source.CANN)
        require_one_type(call, ("bias",), (float32,), Source.CANN)
        require_shape(call, "bias", (groups, columns), Source.CANN)
        require_one_type(call, ("scale",), (int64,), Source.CANN)
        require(  # CANN lists only the second. vllm-ascend passes the first.
            call.scale.shape in [(groups, n, columns) for n in (1, depth / _A8W4_GROUP)],
            f"scale must have shape [groups, 1, N] or [groups, K / {_A8W4_GROUP}, N]",
            Source.CANN,
        )

    @staticmethod
    def _check_weight_only(call: Call, columns: int) -> None:
        names = "x", "antiquant_scale", "antiquant_offset"
        require_one_type(call, names, HALF_FLOATS, Source.DOCS)
        require_one_type(call, ("weight",), (int8, int32), Source.DOCS)
        require(not is_nz(call.weight), "weight must be ND beside a float x", Source.ASSUMED)
        groups, depth, _ = call.weight.shape
        parts = call.antiquant_scale.shape[1:-1]
        if parts:
            require(call.weight.dtype == int32, "only int4 is scaled in groups", Source.DOCS)
            require(depth % parts[0] == 0, "the groups of scales must divide K", Source.DOCS)
        for name in names[1:]:
            require_shape(call, name, (groups, *parts[:1], columns), Source.DOCS)

    def compute(self, call: Call, chip: Chip) -> Results:
        call = _unwrap_lists(call)
        scheme = _Scheme.of(call)
        depth = call.x.shape[1]

        def multiply(group: int, rows: Tensor) -> Tensor:
            matrix = _unpack_to_float(call.weight[group])
            if scheme is _Scheme.A8W4:  # the kernel splits x into two int4, which subtracts 8
                scales = _expand_scales(call.scale[group].int().view(float32), depth)
                result: Tensor = (rows - 8) @ (matrix * scales) + call.bias[group]
                return result
            if scheme is _Scheme.WEIGHT_ONLY:
                matrix += _expand_scales(call.antiquant_offset[group], depth)
                matrix *= _expand_scales(call.antiquant_scale[group], depth)
            result = rows @ matrix * (call.scale[group] if scheme is _Scheme.A8W8 else 1)
            return result if call.bias is None else result + call.bias[group]

        result = _by_group(call, multiply)
        return result if call.per_token_scale is None else result * call.per_token_scale[:, None]


class GroupedMatmulSwigluQuant(
    _GroupedMatmulBase, name="npu::npu_grouped_matmul_swiglu_quant", chips=A2_A3
):
    in_nz = ("weight",)

    def check(self, call: Call, chip: Chip) -> None:
        for name in "bias", "offset":
            require(getattr(call, name, None) is None, f"{name} must be None", Source.DOCS)
        _check_groups(call, "weight")
        require_one_type(call, ("x", "weight"), (int8,), Source.DOCS)
        require_one_type(call, ("weight_scale",), FLOATS, Source.DOCS)
        require_one_type(call, ("x_scale",), (float32,), Source.DOCS)
        require(is_nz(call.weight), "the weight is read as NZ, and must be NZ", Source.DOCS)
        require_contiguous(call, ("weight",), Source.PRACTICE)
        groups, depth, columns = call.weight.shape
        require_shape(call, "x", (len(call.x), depth), Source.DOCS)
        require_shape(call, "weight_scale", (groups, columns), Source.DOCS)
        require_shape(call, "x_scale", (len(call.x),), Source.DOCS)
        _require_whole_tiles(call.weight)
        require(groups <= _MAX_GROUPS, f"there may be {_MAX_GROUPS} groups", Source.DOCS)
        require(
            depth <= MAX_AXIS_SIZE and columns <= _MAX_FUSED_COLUMNS,
            f"K must be at most {MAX_AXIS_SIZE}, and N at most {_MAX_FUSED_COLUMNS}",
            Source.CANN,
        )

    def compute(self, call: Call, chip: Chip) -> Results:
        result = _by_group(call, lambda n, x: x @ call.weight[n].float() * call.weight_scale[n])
        gate, up = (result * call.x_scale[:, None]).chunk(2, 1)
        return quantize_rows(gate * gate.sigmoid() * up)


class GroupedMatmulSwigluQuantV2(
    GroupedMatmulSwigluQuant, name="npu::npu_grouped_matmul_swiglu_quant_v2", chips=A2_A3
):
    """The version that also takes counts. Only its W8A8 form is modelled."""

    def check(self, call: Call, chip: Chip) -> None:
        unmodelled = "smooth_scale weight_assist_matrix tuning_config x_dtype weight_dtype"
        unmodelled += " weight_scale_dtype x_scale_dtype"
        refuse_unmodelled(call, dict.fromkeys(unmodelled.split()))
        refuse_unmodelled(call, {"dequant_mode": 0, "dequant_dtype": 6})  # torch's code for float32
        refuse_unmodelled(call, {"quant_mode": 0, "quant_dtype": 1})  # and for int8
        require(call.group_list_type in (0, 1), "group_list_type must be 0 or 1", Source.DOCS)
        super().check(_unwrap_lists(call), chip)

    def compute(self, call: Call, chip: Chip) -> Results:
        return super().compute(_unwrap_lists(call), chip)


class QuantGroupedMatmulDequant(
    _GroupedMatmulBase, name="npu::npu_quant_grouped_matmul_dequant", chips=ONLY_310P
):
    """A matmul that quantizes each row, with a weight [groups, N, K]. Only CANN documents it."""

    in_nz = ("quantized_weight",)

    def check(self, call: Call, chip: Chip) -> None:
        refuse_unmodelled(call, dict.fromkeys(("bias", "x_scale", "x_offset", "smooth_scale")))
        refuse_unmodelled(call, {"quant_mode": "pertoken"})
        _check_groups(call, "quantized_weight")
        types = {"x": float16, "quantized_weight": int8, "weight_scale": float32}
        for name, dtype in types.items():
            require_one_type(call, (name,), (dtype,), Source.WHEEL)
        require_contiguous(call, ("quantized_weight",), Source.CANN)
        groups, columns, depth = call.quantized_weight.shape
        require_shape(call, "x", (len(call.x), depth), Source.WHEEL)
        require_shape(call, "weight_scale", (groups, columns), Source.WHEEL)
        require(depth % 16 == columns % 16 == 0, "N and K must be multiples of 16", Source.CANN)

    def compute(self, call: Call, chip: Chip) -> Results:
        def multiply(group: int, rows: Tensor) -> Tensor:
            quantized, scales = quantize_rows(rows)
            sums = quantized.float() @ call.quantized_weight[group].float().T
            result: Tensor = sums * call.weight_scale[group] * scales
            return result

        return _by_group(call, multiply)
