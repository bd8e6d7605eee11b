"""Quantized linear layers, on torch_npu's W8A8 matmul and its weight-only matmul."""

from abc import abstractmethod
from dataclasses import replace
from typing import Any

import torch
import torch_npu
from torch import Tensor
from torch.nn.functional import pad

from vllm_cann.backends.ascend import formats
from vllm_cann.backends.ascend.formats import LONGEST_SIDE, MOST_COLUMNS
from vllm_cann.backends.ascend.input_order import InputOrder
from vllm_cann.hardware import Chip
from vllm_cann.ops import UnsupportedError
from vllm_cann.ops.quant import (
    INT4_PER_CHANNEL,
    INT4_PER_GROUP,
    INT8_DYNAMIC,
    INT8_PER_CHANNEL,
    INT8_PER_GROUP,
    INT8_PER_TOKEN,
    INT8_STATIC,
    KernelTable,
    QuantizedActivation,
    QuantizedLinear,
    QuantizedWeight,
    SpecPair,
)

_INT4_IN_INT32 = 8


class AscendQuantizedLinear(QuantizedLinear):
    """A packed layer, kept as the arguments of its matmul call.

    A layer with more outputs than the operator accepts is split into several calls.
    """

    def __init__(
        self,
        weight: QuantizedWeight,
        dtype: torch.dtype,
        device: torch.device,
        chip: Chip,
        in_nz: bool,
    ) -> None:
        self.dtype = dtype
        self._device = device
        self._chip = chip
        self._in_nz = in_nz
        self._columns, depth = weight.values.shape
        if depth > LONGEST_SIDE:
            raise UnsupportedError(f"a quantized layer takes {LONGEST_SIDE} inputs, not {depth}")
        self._calls = [
            self._arguments(_columns_of(weight, slice(first, first + MOST_COLUMNS)))
            for first in range(0, self._columns, MOST_COLUMNS)
        ]

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {
            f"{index}.{name}": argument
            for index, call in enumerate(self._calls)
            for name, argument in call.items()
            if isinstance(argument, Tensor)
        }

    @property
    def constants(self) -> tuple[object, ...]:
        arguments = (argument for call in self._calls for argument in call.values())
        return self._columns, *(one for one in arguments if not isinstance(one, Tensor))

    @abstractmethod
    def _arguments(self, weight: QuantizedWeight) -> dict[str, Any]: ...

    @abstractmethod
    def _matmuls(self, x: Tensor | QuantizedActivation) -> list[Tensor]: ...

    def __call__(self, x: Tensor | QuantizedActivation) -> Tensor:
        """For x of [tokens, inputs]."""
        results = self._matmuls(x)
        whole = results[0] if len(results) == 1 else torch.cat(results, 1)
        return whole if whole.shape[1] == self._columns else whole[:, : self._columns].contiguous()

    def _upload(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return tensor.to(dtype or tensor.dtype).contiguous().to(self._device)


class W8A8Linear(AscendQuantizedLinear):
    """A layer with int8 weights and int8 activations, static or per token."""

    def __init__(
        self,
        weight: QuantizedWeight,
        dtype: torch.dtype,
        device: torch.device,
        chip: Chip,
        in_nz: bool,
    ) -> None:
        self._is_static = weight.input_spec == INT8_STATIC
        self.input_spec = INT8_STATIC if self._is_static else INT8_PER_TOKEN
        self._later_bias = None
        if self._is_static:
            # The operators multiply by the scale's reciprocal, held in the activations' dtype. So
            # use the nearest scale that has such a reciprocal, also when dequantizing the result.
            factor = torch.tensor(min(1 / weight.input_scale, 65504), dtype=dtype, device="cpu")
            weight = replace(weight, input_scale=1 / float(factor))
            pair = torch.stack([factor, factor.new_tensor(weight.input_offset)])
            factors, offsets = pair[:, None].expand(2, weight.values.shape[1]).contiguous()
            self._input_quant = factors.to(device), offsets.to(device)
            self._norm_quant = self._input_quant
            if dtype == torch.float16:  # the fused norm then needs wider types
                self._norm_quant = factors.float().to(device), offsets.int().to(device)
        elif weight.bias is not None and not chip.operators.quant_matmul_float_bias:
            self._later_bias = weight.bias.to(dtype).to(device)
            weight = replace(weight, bias=None)
        super().__init__(weight, dtype, device, chip, in_nz)

    @property
    def tensors(self) -> dict[str, Tensor]:
        tensors = super().tensors
        if self._later_bias is not None:
            tensors["bias"] = self._later_bias
        if self._is_static:
            tensors["input_factors"], tensors["input_offsets"] = self._input_quant
            if self._norm_quant is not self._input_quant:
                tensors["norm_factors"], tensors["norm_offsets"] = self._norm_quant
        return tensors

    def __call__(self, x: Tensor | QuantizedActivation) -> Tensor:
        result = super().__call__(x)
        return result if self._later_bias is None else result + self._later_bias

    def _arguments(self, weight: QuantizedWeight) -> dict[str, Any]:
        if self._chip.features.nz_weights_only:
            matrix = formats.cast(self._upload(weight.values), formats.NZ).T
        else:
            matrix = self._upload(weight.values.T)
            matrix = formats.cast(matrix, formats.NZ) if self._in_nz else matrix
        scale = weight.scales[:, 0] * weight.input_scale
        bias = weight.bias
        if self._is_static:
            steps = 0 if bias is None else (bias / scale).nan_to_num(0, 0, 0).round().int()
            bias = weight.offset_correction() + steps
            if self.dtype == torch.float16:  # or torch_npu converts them in every call
                scale = torch_npu.npu_trans_quant_param(self._upload(scale), round_mode=1)
        return {
            "x2": matrix,
            "scale": self._upload(scale),
            "bias": None if bias is None else self._upload(bias),
            "output_dtype": self.dtype,
        }

    def _matmuls(self, x: Tensor | QuantizedActivation) -> list[Tensor]:
        values, scales = self._quantize(x) if isinstance(x, Tensor) else x
        multiply = torch_npu.npu_quant_matmul
        return [multiply(values, **call, pertoken_scale=scales) for call in self._calls]

    def _quantize(self, x: Tensor) -> QuantizedActivation:
        if not self._is_static:
            return QuantizedActivation(*torch_npu.npu_dynamic_quant(x))
        return QuantizedActivation(
            torch_npu.npu_quantize(x, *self._input_quant, torch.qint8, -1, False), None
        )

    def add_rms_norm_quant(
        self, x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float
    ) -> tuple[QuantizedActivation, Tensor]:
        if self._is_static:
            values, _, total = torch_npu.npu_add_rms_norm_quant(
                x, residual, weight, *self._norm_quant, bias, epsilon=epsilon, div_mode=False
            )
            return QuantizedActivation(values, None), total
        values, _, total, scales, _ = torch_npu.npu_add_rms_norm_dynamic_quant(
            x, residual, weight, beta=bias, epsilon=epsilon, output_mask=[True, False]
        )
        return QuantizedActivation(values, scales), total


class WeightOnlyLinear(AscendQuantizedLinear):
    """A layer with float activations. The operator dequantizes the weights.

    The weights stay ND, as torch_npu documents NZ for this operator only inside GE graphs.
    """

    input_spec = None

    def __init__(
        self,
        weight: QuantizedWeight,
        dtype: torch.dtype,
        device: torch.device,
        chip: Chip,
        in_nz: bool,
    ) -> None:
        super().__init__(weight, dtype, device, chip, in_nz)
        self._order = InputOrder.of([weight], device)

    @property
    def tensors(self) -> dict[str, Tensor]:
        return super().tensors | ({"order": self._order.indices} if self._order else {})

    def _arguments(self, weight: QuantizedWeight) -> dict[str, Any]:
        padding = -len(weight.values) % _INT4_IN_INT32 if weight.spec.bits == 4 else 0

        def by_column(tensor: Tensor, dtype: torch.dtype) -> Tensor:
            return self._upload(pad(tensor.T, (0, padding)), dtype)

        if weight.spec.bits == 4:
            matrix = self._upload(formats.packed_int4(pad(weight.values.T, (0, padding))))
        elif weight.spec.is_grouped:
            matrix = self._upload(weight.values.T)
        else:  # without groups, it reads a transposed matrix faster
            matrix = self._upload(weight.values).T
        offsets = weight.offsets
        bias = weight.bias
        bias_type = torch.float32 if self.dtype == torch.bfloat16 else self.dtype
        return {
            "weight": matrix,
            "antiquant_scale": by_column(weight.scales, self.dtype),
            "antiquant_offset": None if offsets is None else by_column(-offsets, self.dtype),
            "bias": None if bias is None else by_column(bias[:, None], bias_type),
            "antiquant_group_size": weight.group_size if weight.spec.is_grouped else 0,
        }

    def _matmuls(self, x: Tensor | QuantizedActivation) -> list[Tensor]:
        assert isinstance(x, Tensor)
        x = self._order.apply(x) if self._order else x.contiguous()
        return [torch_npu.npu_weight_quant_batchmatmul(x, **call) for call in self._calls]


def kernels(chip: Chip) -> KernelTable[type[AscendQuantizedLinear]]:
    """The chip's kernels for linear layers. 4-bit weights have only a weight-only kernel."""
    table: dict[SpecPair, type[AscendQuantizedLinear]] = {
        (INT8_PER_CHANNEL, INT8_STATIC): W8A8Linear,
        (INT8_PER_CHANNEL, INT8_PER_TOKEN): W8A8Linear,
        (INT8_PER_CHANNEL, INT8_DYNAMIC): W8A8Linear,
        (INT8_PER_CHANNEL, None): WeightOnlyLinear,
        (INT8_PER_GROUP, None): WeightOnlyLinear,
        (INT4_PER_CHANNEL, None): WeightOnlyLinear,
        (INT4_PER_GROUP, None): WeightOnlyLinear,
    }
    available = {
        (weight, inputs): kernel
        for (weight, inputs), kernel in table.items()
        if weight.bits in chip.weight_bits
        and (chip.operators.quant_matmul_group_scales or not weight.is_grouped)
    }
    return KernelTable(f"the {chip}", available)


def pack(
    weight: QuantizedWeight, dtype: torch.dtype, device: torch.device, chip: Chip, in_nz: bool
) -> AscendQuantizedLinear:
    inputs = weight.input_spec
    is_unaligned = chip.features.needs_aligned_shapes and weight.values.shape[1] % 32
    if is_unaligned and inputs is not None and not inputs.is_static:
        inputs = None  # the chip's dynamic quantization needs rows in multiples of 32
    return kernels(chip).select(weight.spec, inputs)(weight, dtype, device, chip, in_nz)


def _columns_of(weight: QuantizedWeight, columns: slice) -> QuantizedWeight:
    """The layer that computes these outputs."""
    return replace(
        weight,
        values=weight.values[columns],
        scales=weight.scales[columns],
        bias=None if weight.bias is None else weight.bias[columns],
        offsets=None if weight.offsets is None else weight.offsets[columns],
    )
