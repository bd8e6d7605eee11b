"""Grouped matmuls: one launch multiplies each expert's rows by that expert's matrix."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
import torch_npu
from torch import Tensor

from vllm_cann.backends.ascend import formats
from vllm_cann.backends.ascend.formats import LONGEST_SIDE
from vllm_cann.backends.ascend.input_order import InputOrder
from vllm_cann.hardware import Chip
from vllm_cann.ops import UnsupportedError
from vllm_cann.ops.moe import Rows
from vllm_cann.ops.quant import (
    INT4_PER_CHANNEL,
    INT4_PER_GROUP,
    INT8_DYNAMIC,
    INT8_PER_CHANNEL,
    INT8_PER_GROUP,
    INT8_PER_TOKEN,
    KernelTable,
    QuantizedActivation,
    QuantizedLinear,
    QuantizedWeight,
    QuantSpec,
    SpecPair,
    row_spec,
)

_MOST_EXPERTS = 1024
_MOST_FUSED_COLUMNS = 10240
_TILE_BYTES = 32  # of one row of an NZ tile
_W4A8_GROUP = 256  # the only group size of the W4A8 operator
_W4A8_DEPTHS = range(64, 18432 + 1, 64)


def check_shape(chip: Chip, experts: int, columns: int, depth: int) -> None:
    if not 0 < experts <= _MOST_EXPERTS:
        raise UnsupportedError(f"the {chip} takes 1 to {_MOST_EXPERTS} experts, not {experts}")
    if max(columns, depth) > LONGEST_SIDE:
        raise UnsupportedError(f"the {chip} takes experts with sides of at most {LONGEST_SIDE}")
    if chip.features.needs_aligned_shapes and (columns % formats.TILE or depth % formats.TILE):
        raise UnsupportedError(
            f"the {chip} takes experts with sides in multiples of 16, not {columns} x {depth}"
        )


def is_whole_tiles(matrices: Tensor) -> bool:
    """Whether NZ needs no padding. The A2 and A3 refuse padded experts."""
    _, rows, length = matrices.shape
    return rows % formats.TILE == 0 and length * matrices.itemsize % _TILE_BYTES == 0


def matmul(rows: Tensor, matrices: Tensor, counts: Tensor, **options: Any) -> Tensor:
    """`matrices` is [experts, inputs, outputs]."""
    is_counts = int(len(counts) > 1)  # one expert must be given as a cumulative sum, which is equal
    layout = {"group_list": counts, "group_list_type": is_counts, "group_type": 0, "split_item": 2}
    results: list[Tensor] = torch_npu.npu_grouped_matmul(
        [rows.contiguous()], [matrices], **layout, **options
    )
    return results[0]


class QuantizedExperts(QuantizedLinear):
    """One packed matrix for each expert. Every tensor's first dimension is the expert."""

    input_spec: QuantSpec | None = INT8_PER_TOKEN

    @abstractmethod
    def __init__(
        self, weights: Sequence[QuantizedWeight], dtype: torch.dtype, to: torch.device, in_nz: bool
    ) -> None: ...

    @abstractmethod
    def multiply(self, rows: Rows, counts: Tensor) -> Tensor: ...


class W8A8Experts(QuantizedExperts):
    """Experts with int8 weights and activations, on the A2 and A3."""

    def __init__(
        self, weights: Sequence[QuantizedWeight], dtype: torch.dtype, to: torch.device, in_nz: bool
    ) -> None:
        self._dtype = dtype
        matrices = torch.stack([weight.values.T for weight in weights]).to(to)
        in_nz = in_nz and is_whole_tiles(matrices)
        self._matrices = formats.cast(matrices, formats.NZ) if in_nz else matrices
        self._scales = torch.stack([weight.scales[:, 0] for weight in weights]).to(to)
        # For a bfloat16 result, the unfused matmul takes only bfloat16 scales.
        self._plain_scales = self._scales.to(dtype) if dtype == torch.bfloat16 else self._scales
        self.fuses_swiglu = in_nz and matrices.shape[2] <= _MOST_FUSED_COLUMNS

    @property
    def tensors(self) -> dict[str, Tensor]:
        tensors = {"matrices": self._matrices, "scales": self._scales}
        if self._plain_scales is not self._scales:
            tensors["plain_scales"] = self._plain_scales
        return tensors

    def multiply(self, rows: Rows, counts: Tensor) -> Tensor:
        values, token_scales = _quantized(rows)
        scales = {"scale": [self._plain_scales], "per_token_scale": [token_scales]}
        return matmul(values, self._matrices, counts, **scales, output_dtype=self._dtype)

    def multiply_swiglu(self, rows: Rows, counts: Tensor) -> QuantizedActivation:
        values, token_scales = _quantized(rows)
        inner, inner_scales = torch_npu.npu_grouped_matmul_swiglu_quant_v2(
            values, [self._matrices], [self._scales], token_scales, counts, group_list_type=1
        )
        return QuantizedActivation(inner, inner_scales)


class W4A8Experts(QuantizedExperts):
    """Experts with int4 weights and int8 activations, on the A2 and A3."""

    def __init__(
        self, weights: Sequence[QuantizedWeight], dtype: torch.dtype, to: torch.device, in_nz: bool
    ) -> None:
        def correction(weight: QuantizedWeight) -> Tensor:
            """The operator subtracts 8 from each activation, to split it into 4-bit halves."""
            sums = weight.values.unflatten(1, (-1, weight.group_size)).sum(2, dtype=torch.int32)
            return torch.sum(8 * sums * weight.scales, 1)

        self._dtype = dtype
        self._matrices = torch.stack([_by_input(weight) for weight in weights]).to(to)
        scales = torch.stack([weight.scales.T for weight in weights])
        self._scales = (scales.view(torch.int32).long() & 0xFFFFFFFF).to(to)
        self._corrections = torch.stack([correction(weight) for weight in weights]).to(to)

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {
            "matrices": self._matrices,
            "scales": self._scales,
            "corrections": self._corrections,
        }

    def multiply(self, rows: Rows, counts: Tensor) -> Tensor:
        values, token_scales = _quantized(rows)
        extras = {
            "scale": [self._scales],
            "bias": [self._corrections],
            "per_token_scale": [token_scales],
        }
        return matmul(values, self._matrices, counts, **extras, output_dtype=self._dtype)


class FusedQuantW8A8Experts(QuantizedExperts):
    """Experts with int8 weights on the 310P, whose operator quantizes the activations itself."""

    def __init__(
        self, weights: Sequence[QuantizedWeight], dtype: torch.dtype, to: torch.device, in_nz: bool
    ) -> None:
        matrices = torch.stack([weight.values for weight in weights]).to(to)
        self._matrices = formats.cast(matrices, formats.NZ)
        self._scales = torch.stack([weight.scales[:, 0] for weight in weights]).to(to)

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {"matrices": self._matrices, "scales": self._scales}

    def multiply(self, rows: Rows, counts: Tensor) -> Tensor:
        assert isinstance(rows, Tensor)
        ends = counts.cumsum(0, dtype=torch.int32).long()  # in int64 it would run on the AI CPU
        result: Tensor = torch_npu.npu_quant_grouped_matmul_dequant(
            rows.contiguous(), self._matrices, self._scales, ends, quant_mode="pertoken"
        )
        return result


class WeightOnlyExperts(QuantizedExperts):
    """Experts with float activations. The operator dequantizes the weights."""

    input_spec = None

    def __init__(
        self, weights: Sequence[QuantizedWeight], dtype: torch.dtype, to: torch.device, in_nz: bool
    ) -> None:
        def by_column(tensors: list[Tensor]) -> Tensor:
            return torch.stack([tensor.T for tensor in tensors]).squeeze(1).to(dtype).to(to)

        self._matrices = torch.stack([_by_input(weight) for weight in weights]).to(to)
        self._scales = by_column([weight.scales for weight in weights])
        self._offsets = by_column(
            [torch.zeros_like(w.scales) if w.offsets is None else -w.offsets for w in weights]
        )
        self._order = InputOrder.of(weights, to)

    @property
    def tensors(self) -> dict[str, Tensor]:
        tensors = {"matrices": self._matrices, "scales": self._scales, "offsets": self._offsets}
        return tensors | ({"order": self._order.indices} if self._order else {})

    def multiply(self, rows: Rows, counts: Tensor, bias: Tensor | None = None) -> Tensor:
        assert isinstance(rows, Tensor)
        rows = self._order.apply_by_expert(rows, counts) if self._order else rows
        return self._matmul(rows, counts, None if bias is None else [bias.data])

    def _matmul(self, rows: Tensor, counts: Tensor, bias: list[Tensor] | None) -> Tensor:
        dequantization = {"antiquant_scale": [self._scales], "antiquant_offset": [self._offsets]}
        return matmul(rows, self._matrices, counts, bias=bias, **dequantization)


class SplitInt8Experts(WeightOnlyExperts):
    """Experts with int8 weights in groups, which the operator takes only for int4.

    A matrix becomes its high nibbles and its low nibbles side by side, and each gets the input.
    """

    def __init__(
        self, weights: Sequence[QuantizedWeight], dtype: torch.dtype, to: torch.device, in_nz: bool
    ) -> None:
        def split(weight: QuantizedWeight) -> QuantizedWeight:
            zeros = torch.zeros_like(weight.scales)
            values = torch.cat([weight.values >> 4, (weight.values & 15) - 8], 1)
            scales = torch.cat([weight.scales * 16, weight.scales], 1)
            offsets = torch.cat(
                [zeros, (zeros if weight.offsets is None else weight.offsets) - 8], 1
            )
            spec = row_spec("int4", values, scales)
            return QuantizedWeight(values, scales, spec, None, offsets=offsets)

        super().__init__([*map(split, weights)], dtype, to, in_nz)
        self._order = InputOrder.of(weights, to)

    def _matmul(self, rows: Tensor, counts: Tensor, bias: list[Tensor] | None) -> Tensor:
        return super()._matmul(torch.cat([rows, rows], 1), counts, bias)


def kernels(chip: Chip) -> KernelTable[type[QuantizedExperts]]:
    """The chip's kernels for experts."""
    w8a8 = W8A8Experts if chip.operators.grouped_matmul_swiglu_quant else FusedQuantW8A8Experts
    table: dict[SpecPair, type[QuantizedExperts]] = {
        (INT8_PER_CHANNEL, INT8_PER_TOKEN): w8a8,
        (INT8_PER_CHANNEL, INT8_DYNAMIC): w8a8,
    }
    if chip.operators.weight_only_grouped_matmul:
        table |= {
            (INT8_PER_CHANNEL, None): WeightOnlyExperts,
            (INT8_PER_GROUP, None): SplitInt8Experts,
            (INT4_PER_CHANNEL, None): WeightOnlyExperts,
            (INT4_PER_GROUP, None): WeightOnlyExperts,
        }
        for weight in INT4_PER_CHANNEL, QuantSpec("int4", (1, _W4A8_GROUP)):
            table[weight, INT8_PER_TOKEN] = table[weight, INT8_DYNAMIC] = W4A8Experts
    available = {key: kernel for key, kernel in table.items() if key[0].bits in chip.weight_bits}
    return KernelTable(f"the {chip}", available, "experts")


def pack(
    weights: Sequence[QuantizedWeight],
    dtype: torch.dtype,
    to: torch.device,
    chip: Chip,
    in_nz: bool,
) -> QuantizedExperts:
    first = weights[0]
    columns, depth = first.values.shape
    check_shape(chip, len(weights), columns, depth)
    is_int4 = first.spec.dtype == "int4"
    is_plain = first.offsets is None and first.input_order is None
    needs_floats = is_int4 and not (depth in _W4A8_DEPTHS and is_plain)
    kernel = kernels(chip).select(first.spec, None if needs_floats else first.input_spec)
    if kernel is SplitInt8Experts:
        check_shape(chip, len(weights), columns, 2 * depth)
    if (is_int4 or kernel is SplitInt8Experts) and columns % 8:
        raise UnsupportedError(
            f"the {chip} takes such experts with outputs in multiples of 8, not {columns}"
        )
    return kernel(weights, dtype, to, in_nz)


def takes_quantized_rows(packed: object) -> bool:
    return isinstance(packed, W8A8Experts | W4A8Experts)


def _by_input(weight: QuantizedWeight) -> Tensor:
    """[inputs, outputs], with eight 4-bit outputs in each int32."""
    values = weight.values.T
    return values.contiguous() if weight.spec.bits == 8 else formats.packed_int4(values)


def _quantized(rows: Rows) -> QuantizedActivation:
    return (
        QuantizedActivation(*torch_npu.npu_dynamic_quant(rows))
        if isinstance(rows, Tensor)
        else rows
    )
