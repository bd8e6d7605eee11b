"""Grouped products: one launch multiplies each expert's rows by that expert's matrix."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
import torch_npu
from torch import Tensor

from vllm_cann.backends.ascend import formats
from vllm_cann.backends.ascend.formats import LONGEST_SIDE
from vllm_cann.hardware import Chip
from vllm_cann.ops import ActivationQuant, QuantizedActivation, QuantizedWeight, UnsupportedError
from vllm_cann.ops.moe import Rows

_MOST_EXPERTS = 1024
_MOST_FUSED_COLUMNS = 10240
_NIBBLE_GROUP, _NIBBLE_DEPTH = 256, 18432  # of 4-bit weights that meet 8-bit activations


def check_shape(chip: Chip, experts: int, columns: int, depth: int) -> None:
    if not 0 < experts <= _MOST_EXPERTS:
        raise UnsupportedError(f"the {chip} takes 1 to {_MOST_EXPERTS} experts, not {experts}")
    if max(columns, depth) > LONGEST_SIDE:
        raise UnsupportedError(f"the {chip} takes experts with sides of at most {LONGEST_SIDE}")
    if chip.features.needs_aligned_shapes and (columns % formats.TILE or depth % formats.TILE):
        raise UnsupportedError(
            f"the {chip} takes experts with sides in multiples of 16, not {columns} x {depth}"
        )


def matmul(rows: Tensor, matrices: Tensor, counts: Tensor, **options: Any) -> Tensor:
    """`matrices` is [experts, inputs, outputs]."""
    is_counts = int(len(counts) > 1)  # it takes one expert only by a running total, which is equal
    layout = {"group_list": counts, "group_list_type": is_counts, "group_type": 0, "split_item": 2}
    products: list[Tensor] = torch_npu.npu_grouped_matmul(
        [rows.contiguous()], [matrices], **layout, **options
    )
    return products[0]


class QuantizedExperts(ABC):
    activation_quant = ActivationQuant.PER_TOKEN

    @property
    def tensors(self) -> list[Tensor]:
        """The first dimension of each counts experts."""
        return [*{id(x): x for x in vars(self).values() if isinstance(x, Tensor)}.values()]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    @abstractmethod
    def multiply(self, rows: Rows, counts: Tensor) -> Tensor: ...


class W8A8Experts(QuantizedExperts):
    """8-bit weights and activations, on the A2 and A3."""

    def __init__(
        self, weights: Sequence[QuantizedWeight], dtype: torch.dtype, to: torch.device, in_nz: bool
    ) -> None:
        self._dtype = dtype
        matrices = torch.stack([weight.values.T for weight in weights]).to(to)
        self._matrices = formats.cast(matrices, formats.NZ) if in_nz else matrices
        self._scales = torch.stack([weight.scales[:, 0] for weight in weights]).to(to)
        # For a bfloat16 result, the plain product takes only bfloat16 scales.
        self._plain_scales = self._scales.to(dtype) if dtype == torch.bfloat16 else self._scales
        _, depth, columns = matrices.shape
        is_tiled = in_nz and depth % formats.TILE == 0 and columns % 32 == 0
        self.fuses_swiglu = is_tiled and columns <= _MOST_FUSED_COLUMNS

    def multiply(self, rows: Rows, counts: Tensor) -> Tensor:
        values, steps = _rounded(rows)
        scales = {"scale": [self._plain_scales], "per_token_scale": [steps]}
        return matmul(values, self._matrices, counts, **scales, output_dtype=self._dtype)

    def multiply_swiglu(self, rows: Rows, counts: Tensor) -> QuantizedActivation:
        values, steps = _rounded(rows)
        inner, inner_steps, _ = torch_npu.npu_grouped_matmul_swiglu_quant(
            values, self._matrices, counts.cumsum(0), self._scales, steps
        )
        return QuantizedActivation(inner, inner_steps)


class W4A8Experts(QuantizedExperts):
    """4-bit weights and 8-bit activations, on the A2 and A3."""

    def __init__(self, weights: Sequence[QuantizedWeight], dtype: torch.dtype, to: torch.device):
        def correction(weight: QuantizedWeight) -> Tensor:
            """The operator takes 8 from each activation, to split it into two of 4 bits."""
            sums = weight.values.unflatten(1, (-1, weight.group_size)).sum(2, dtype=torch.int32)
            return torch.sum(8 * sums * weight.scales, 1)

        self._dtype = dtype
        self._matrices = torch.stack([_by_input(weight) for weight in weights]).to(to)
        scales = torch.stack([weight.scales.T for weight in weights])
        self._scales = (scales.view(torch.int32).long() & 0xFFFFFFFF).to(to)
        self._corrections = torch.stack([correction(weight) for weight in weights]).to(to)

    def multiply(self, rows: Rows, counts: Tensor) -> Tensor:
        values, steps = _rounded(rows)
        extras = {"scale": [self._scales], "bias": [self._corrections], "per_token_scale": [steps]}
        return matmul(values, self._matrices, counts, **extras, output_dtype=self._dtype)


class FusedQuantW8A8Experts(QuantizedExperts):
    """The same on the 310P, whose operator rounds the activations itself."""

    def __init__(self, weights: Sequence[QuantizedWeight], to: torch.device) -> None:
        matrices = torch.stack([weight.values for weight in weights]).to(to)
        self._matrices = formats.cast(matrices, formats.NZ)
        self._scales = torch.stack([weight.scales[:, 0] for weight in weights]).to(to)

    def multiply(self, rows: Rows, counts: Tensor) -> Tensor:
        assert isinstance(rows, Tensor)
        product: Tensor = torch_npu.npu_quant_grouped_matmul_dequant(
            rows.contiguous(), self._matrices, self._scales, counts.cumsum(0), quant_mode="pertoken"
        )
        return product


class WeightOnlyExperts(QuantizedExperts):
    """The operator widens the weights, and the activations stay floats."""

    activation_quant = ActivationQuant.NONE

    def __init__(self, weights: Sequence[QuantizedWeight], dtype: torch.dtype, to: torch.device):
        def by_column(tensors: list[Tensor]) -> Tensor:
            return torch.stack([tensor.T for tensor in tensors]).squeeze(1).to(dtype).to(to)

        self._matrices = torch.stack([_by_input(weight) for weight in weights]).to(to)
        self._scales = by_column([weight.scales for weight in weights])
        self._offsets = by_column(
            [torch.zeros_like(w.scales) if w.offsets is None else -w.offsets for w in weights]
        )

    def multiply(self, rows: Rows, counts: Tensor) -> Tensor:
        assert isinstance(rows, Tensor)
        widening = {"antiquant_scale": [self._scales], "antiquant_offset": [self._offsets]}
        return matmul(rows, self._matrices, counts, **widening)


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
    if first.bits not in chip.weight_bits:
        raise UnsupportedError(f"the {chip} has no {first.bits}-bit weights")
    if first.bits == 8 and first.activation_quant is not ActivationQuant.NONE:
        if not chip.operators.grouped_matmul_swiglu_quant:
            return FusedQuantW8A8Experts(weights, to)
        return W8A8Experts(weights, dtype, to, in_nz)
    if not chip.operators.weight_only_grouped_matmul:
        raise UnsupportedError(f"the {chip} has no integer experts with float activations")
    if first.bits == 8 and first.scales.shape[1] > 1:
        raise UnsupportedError(f"the {chip} has no 8-bit experts that are scaled in groups")
    if first.bits == 4 and columns % 8:
        raise UnsupportedError(f"the {chip} takes the outputs of 4-bit experts in eights")
    if first.bits == 4 and first.group_size in (depth, _NIBBLE_GROUP) and depth <= _NIBBLE_DEPTH:
        return W4A8Experts(weights, dtype, to)
    return WeightOnlyExperts(weights, dtype, to)


def takes_rounded_rows(packed: object) -> bool:
    return isinstance(packed, W8A8Experts | W4A8Experts)


def _by_input(weight: QuantizedWeight) -> Tensor:
    """[inputs, outputs], with eight 4-bit outputs in each int32."""
    values = weight.values.T
    return values.contiguous() if weight.bits == 8 else formats.packed_int4(values)


def _rounded(rows: Rows) -> QuantizedActivation:
    return (
        QuantizedActivation(*torch_npu.npu_dynamic_quant(rows))
        if isinstance(rows, Tensor)
        else rows
    )
