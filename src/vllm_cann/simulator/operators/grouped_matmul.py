"""Products in which each run of rows has a matrix of its own."""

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
    LONGEST_AXIS,
    given,
    refuse_unmodelled,
    require_contiguous,
    require_dense,
    require_one_type,
    require_rank,
    require_shape,
    type_named,
)
from vllm_cann.simulator.operators.quantizing import quantize_rows

_MOST_GROUPS = 1024
_NIBBLES = 8  # in an int32, the first in its lowest bits, each in two's complement
_A8W4_GROUP, _A8W4_DEPTH = 256, 18432
_MOST_FUSED_COLUMNS = 10240
_EXTRAS = "bias scale per_token_scale antiquant_scale antiquant_offset"


class _Form(Enum):
    """A documented case, and the optional tensors that it takes."""

    FLOAT = ""
    A8W8 = "scale per_token_scale"
    A8W4 = "bias scale per_token_scale"
    WEIGHT_ONLY = "antiquant_scale antiquant_offset"

    @classmethod
    def of(cls, call: Call) -> "_Form":
        if call.x.dtype == int8:
            return cls.A8W4 if call.weight.dtype == int32 else cls.A8W8
        return cls.FLOAT if call.weight.is_floating_point() else cls.WEIGHT_ONLY


def _single(call: Call) -> Call:
    """The call with a tensor in place of each list of one."""
    single = Call(**vars(call))
    for name in given(call, f"x weight {_EXTRAS}"):
        tensors = getattr(call, name)
        require(len(tensors) == 1, f"only one tensor in {name} is modelled", Source.ASSUMED)
        setattr(single, name, tensors[0])
    return single


def _check_groups(call: Call, weight: str) -> None:
    require_rank(call, "x", 2, Source.DOCS)
    require_rank(call, weight, 3, Source.DOCS)
    require(isinstance(call.group_list, Tensor), "group_list must be a tensor", Source.ASSUMED)
    require_one_type(call, ("group_list",), (int64,), Source.DOCS)
    require_shape(call, "group_list", getattr(call, weight).shape[:1], Source.DOCS)


def _counts(call: Call) -> list[int]:
    are_counts, listed = getattr(call, "group_list_type", 0), call.group_list
    counts: list[int] = (listed if are_counts else listed.diff(prepend=listed[:1] * 0)).tolist()
    return counts


def _by_group(call: Call, multiply: Callable[[int, Tensor], Tensor]) -> Tensor:
    """Rows that no group covers are never written, so they come out as NaN."""
    counts, x = _counts(call), call.x.float()
    runs = enumerate(x[: sum(counts)].split(counts))
    products = [multiply(group, rows) for group, rows in runs if len(rows)]
    columns = (products[0] if products else multiply(0, torch.zeros_like(x[:1]))).shape[1]
    return torch.cat([*products, x.new_full((len(x) - sum(counts), columns), torch.nan)])


def _widened(matrix: Tensor) -> Tensor:
    if matrix.dtype != int32:
        return matrix.float()
    pairs = matrix.view(int8)
    return torch.stack((pairs << 4 >> 4, pairs >> 4), -1).flatten(1).float()


def _for_each_input(scales: Tensor, depth: int) -> Tensor:
    """[N] or [groups, N] as [K, N]."""
    rows: Tensor = torch.atleast_2d(scales).float()
    return rows.repeat_interleave(depth // len(rows), 0)


class _Grouped(Operator):
    def check_values(self, call: Call, chip: Chip) -> None:
        counts, x = _counts(call), call.x[0] if isinstance(call.x, list) else call.x
        require(min(counts) >= 0, "no group may have fewer than 0 rows", Source.DOCS)
        # The documentation says "equal", but MC2 and expert parallelism always leave rows over.
        require(sum(counts) <= len(x), "group_list must not exceed the rows of x", Source.PRACTICE)


class GroupedMatmul(_Grouped, name="npu::npu_grouped_matmul", chips=A2_A3_310P):
    """One x, one weight [groups, K, N] and one result, split along the rows."""

    in_nz = ("weight",)

    def check(self, call: Call, chip: Chip) -> None:
        unmodelled = "offset activation_input activation_quant_scale activation_quant_offset"
        call = _single(call)
        _check_groups(call, "weight")
        unmodelled += " tuning_config x_dtype weight_dtype scale_dtype per_token_scale_dtype"
        refuse_unmodelled(call, {**dict.fromkeys(unmodelled.split()), "act_type": 0})
        require(call.group_type == 0, "group_type must be 0, to split the rows", Source.DOCS)
        require(call.split_item in (2, 3), "split_item must be 2 or 3", Source.DOCS)
        require(call.group_list_type in (0, 1), "group_list_type must be 0 or 1", Source.DOCS)
        require_contiguous(call, ("x",), Source.DOCS)
        require_dense(call, ("weight",), Source.DOCS)
        (groups, depth, columns), form = call.weight.shape, _Form.of(call)
        least = 1 + call.group_list_type
        require(
            least <= groups <= _MOST_GROUPS,
            f"there must be {least} to {_MOST_GROUPS} groups",
            Source.DOCS,
        )
        if call.weight.dtype == int32:
            columns *= _NIBBLES
            is_plain = not (is_transposed(call.weight) or is_nz(call.weight))
            require(is_plain, "only a plain ND weight of int4 is modelled", Source.ASSUMED)
        require_shape(call, "x", (len(call.x), depth), Source.DOCS)
        require(call.x.numel() and columns, "empty operands are not modelled", Source.ASSUMED)
        require(
            max(depth, 0 if is_transposed(call.weight) else columns) <= LONGEST_AXIS,
            f"the last dimension of x and of the stored weight must be at most {LONGEST_AXIS}",
            Source.DOCS,
        )
        if chip.name == "310p":
            require_one_type(call, ("x", "weight"), (float16,), Source.DOCS)
            require(columns % 16 == 0, "N must be a multiple of 16", Source.DOCS)
            require(is_nz(call.weight), "the weight must be NZ", Source.PRACTICE)
        require(
            given(call, _EXTRAS) == tuple(form.value.split()),
            f"these operands are modelled with {form.value or 'no bias or scales'}",
            Source.ASSUMED,
        )
        if call.x.dtype == int8:
            self._check_integers(call, form, columns)
            return
        require(
            type_named(call.output_dtype) in (None, call.x.dtype),
            "output_dtype must be that of x",
            Source.DOCS,
        )
        if form is _Form.FLOAT:
            require_one_type(call, ("x", "weight"), FLOATS, Source.DOCS)
        else:
            self._check_weight_only(call, columns)

    @staticmethod
    def _check_integers(call: Call, form: _Form, columns: int) -> None:
        (groups, depth, _), output = call.weight.shape, type_named(call.output_dtype)
        require(output in HALF_FLOATS, "output_dtype must be a 16-bit float", Source.DOCS)
        require_one_type(call, ("per_token_scale",), (float32,), Source.DOCS)
        require_shape(call, "per_token_scale", (len(call.x),), Source.DOCS)
        if form is _Form.A8W8:
            require_one_type(call, ("weight",), (int8,), Source.DOCS)
            wanted = bfloat16 if output == bfloat16 else float32
            require_one_type(call, ("scale",), (wanted,), Source.DOCS)
            require_shape(call, "scale", (groups, columns), Source.PRACTICE)
            return
        require(call.group_list_type == 1, "int4 with int8 takes only counts", Source.CANN)
        require(depth <= _A8W4_DEPTH, f"K must be at most {_A8W4_DEPTH}", Source.CANN)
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
        (groups, depth, _), parts = call.weight.shape, call.antiquant_scale.shape[1:-1]
        if parts:
            require(call.weight.dtype == int32, "only int4 is scaled in groups", Source.DOCS)
            require(depth % parts[0] == 0, "the groups of scales must divide K", Source.DOCS)
        for name in names[1:]:
            require_shape(call, name, (groups, *parts[:1], columns), Source.DOCS)

    def compute(self, call: Call, chip: Chip) -> Results:
        call = _single(call)
        form, depth = _Form.of(call), call.x.shape[1]

        def multiply(group: int, rows: Tensor) -> Tensor:
            matrix = _widened(call.weight[group])
            if form is _Form.A8W4:  # x is split into two int4, which takes 8 from it
                scales = _for_each_input(call.scale[group].int().view(float32), depth)
                product: Tensor = (rows - 8) @ (matrix * scales) + call.bias[group]
                return product
            if form is _Form.WEIGHT_ONLY:
                matrix += _for_each_input(call.antiquant_offset[group], depth)
                matrix *= _for_each_input(call.antiquant_scale[group], depth)
            return rows @ matrix * (call.scale[group] if form is _Form.A8W8 else 1)

        result = _by_group(call, multiply)
        return result if call.per_token_scale is None else result * call.per_token_scale[:, None]


class GroupedMatmulSwigluQuant(_Grouped, name="npu::npu_grouped_matmul_swiglu_quant", chips=A2_A3):
    in_nz = ("weight",)

    def check(self, call: Call, chip: Chip) -> None:
        for name in "bias", "offset":
            require(getattr(call, name) is None, f"{name} must be None", Source.DOCS)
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
        require(
            depth % 16 == columns % 32 == 0 and columns <= _MOST_FUSED_COLUMNS,
            f"the weight must be whole tiles, and N at most {_MOST_FUSED_COLUMNS}",
            Source.ASSUMED,
        )

    def compute(self, call: Call, chip: Chip) -> Results:
        product = _by_group(call, lambda n, x: x @ call.weight[n].float() * call.weight_scale[n])
        gate, up = (product * call.x_scale[:, None]).chunk(2, 1)
        return quantize_rows(gate * gate.sigmoid() * up)


class QuantGroupedMatmulDequant(
    _Grouped, name="npu::npu_quant_grouped_matmul_dequant", chips=ONLY_310P
):
    """Quantizes each row and multiplies it by a weight [groups, N, K]. It has no documentation."""

    in_nz = ("quantized_weight",)

    def check(self, call: Call, chip: Chip) -> None:
        refuse_unmodelled(call, dict.fromkeys(("bias", "x_scale", "x_offset", "smooth_scale")))
        refuse_unmodelled(call, {"quant_mode": "pertoken"})
        _check_groups(call, "quantized_weight")
        types = {"x": float16, "quantized_weight": int8, "weight_scale": float32}
        for name, dtype in types.items():
            require_one_type(call, (name,), (dtype,), Source.WHEEL)
        require_contiguous(call, ("quantized_weight",), Source.PRACTICE)
        groups, columns, depth = call.quantized_weight.shape
        require_shape(call, "x", (len(call.x), depth), Source.WHEEL)
        require_shape(call, "weight_scale", (groups, columns), Source.WHEEL)
        require(depth % 16 == columns % 16 == 0, "N and K must be multiples of 16", Source.ASSUMED)

    def compute(self, call: Call, chip: Chip) -> Results:
        def multiply(group: int, rows: Tensor) -> Tensor:
            quantized, scales = quantize_rows(rows)
            sums = quantized.float() @ call.quantized_weight[group].float().T
            product: Tensor = sums * call.weight_scale[group] * scales
            return product

        return _by_group(call, multiply)
