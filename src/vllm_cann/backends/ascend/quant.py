"""Linear layers on integer weights, through torch_npu's two quantized products."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any

import torch
import torch_npu
from torch import Tensor
from torch.nn.functional import pad

from vllm_cann.backends.ascend import formats
from vllm_cann.backends.ascend.formats import LONGEST_SIDE, MOST_COLUMNS
from vllm_cann.hardware import Chip
from vllm_cann.ops import ActivationQuant, QuantizedActivation, QuantizedWeight, UnsupportedError

_INT4_IN_INT32 = 8


class AscendQuantizedLinear(ABC):
    """A layer as the arguments of one call, or of several if it has more outputs than one takes."""

    activation_quant: ActivationQuant

    def __init__(self, weight: QuantizedWeight, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype, self._device = dtype, device
        self._columns, depth = weight.values.shape
        if depth > LONGEST_SIDE:
            raise UnsupportedError(f"a quantized layer takes {LONGEST_SIDE} inputs, not {depth}")
        self._calls = [
            self._arguments(_columns_of(weight, slice(first, first + MOST_COLUMNS)))
            for first in range(0, self._columns, MOST_COLUMNS)
        ]

    @property
    def nbytes(self) -> int:
        return sum(v.nbytes for call in self._calls for v in call.values() if isinstance(v, Tensor))

    @abstractmethod
    def _arguments(self, weight: QuantizedWeight) -> dict[str, Any]: ...

    @abstractmethod
    def _products(self, x: Tensor | QuantizedActivation) -> list[Tensor]: ...

    def __call__(self, x: Tensor | QuantizedActivation) -> Tensor:
        """For x of [tokens, inputs]."""
        products = self._products(x)
        whole = products[0] if len(products) == 1 else torch.cat(products, 1)
        return whole if whole.shape[1] == self._columns else whole[:, : self._columns].contiguous()

    def _upload(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return tensor.to(dtype or tensor.dtype).contiguous().to(self._device)


class W8A8Linear(AscendQuantizedLinear):
    """8-bit weights and activations."""

    def __init__(
        self,
        weight: QuantizedWeight,
        dtype: torch.dtype,
        device: torch.device,
        chip: Chip,
        in_nz: bool,
    ) -> None:
        self._chip, self._in_nz, self._later_bias = chip, in_nz, None
        self.activation_quant = min(weight.activation_quant, ActivationQuant.PER_TOKEN)
        if self.activation_quant is ActivationQuant.STATIC:
            # The operators multiply, by a number of the activations' type. So the scale becomes
            # the nearest that has such a reciprocal, for the weights' side too.
            factor = torch.tensor(min(1 / weight.input_scale, 65504), dtype=dtype, device="cpu")
            weight = replace(weight, input_scale=1 / float(factor))
            pair = torch.stack([factor, factor.new_tensor(weight.input_offset)])
            factors, offsets = pair[:, None].expand(2, weight.values.shape[1]).contiguous()
            self._alone = self._fused = factors.to(device), offsets.to(device)
            if dtype == torch.float16:
                self._fused = factors.float().to(device), offsets.int().to(device)
        elif (
            not chip.operators.quant_matmul_float_bias and weight.bias is not None
        ):  # it adds only integers
            self._later_bias, weight = weight.bias.to(dtype).to(device), replace(weight, bias=None)
        super().__init__(weight, dtype, device)

    def __call__(self, x: Tensor | QuantizedActivation) -> Tensor:
        product = super().__call__(x)
        return product if self._later_bias is None else product + self._later_bias

    def _arguments(self, weight: QuantizedWeight) -> dict[str, Any]:
        if self._chip.features.nz_weights_only:
            matrix = formats.cast(self._upload(weight.values), formats.NZ).T
        else:
            matrix = self._upload(weight.values.T)
            matrix = formats.cast(matrix, formats.NZ) if self._in_nz else matrix
        scale, bias = weight.scales[:, 0] * weight.input_scale, weight.bias
        if self.activation_quant is ActivationQuant.STATIC:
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

    def _products(self, x: Tensor | QuantizedActivation) -> list[Tensor]:
        values, scales = self._round(x) if isinstance(x, Tensor) else x
        multiply = torch_npu.npu_quant_matmul
        return [multiply(values, **call, pertoken_scale=scales) for call in self._calls]

    def _round(self, x: Tensor) -> QuantizedActivation:
        if self.activation_quant is ActivationQuant.PER_TOKEN:
            return QuantizedActivation(*torch_npu.npu_dynamic_quant(x))
        return QuantizedActivation(
            torch_npu.npu_quantize(x, *self._alone, torch.qint8, -1, False), None
        )

    def round_norm_of_sum(
        self, x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float
    ) -> tuple[QuantizedActivation, Tensor]:
        if self.activation_quant is ActivationQuant.STATIC:
            values, _, total = torch_npu.npu_add_rms_norm_quant(
                x, residual, weight, *self._fused, bias, epsilon=epsilon, div_mode=False
            )
            return QuantizedActivation(values, None), total
        values, _, total, scales, _ = torch_npu.npu_add_rms_norm_dynamic_quant(
            x, residual, weight, beta=bias, epsilon=epsilon, output_mask=[True, False]
        )
        return QuantizedActivation(values, scales), total


class WeightOnlyLinear(AscendQuantizedLinear):
    """The operator widens the weights, and the activations stay floats.

    The weights stay ND, as torch_npu documents NZ for this operator only inside GE graphs.
    """

    activation_quant = ActivationQuant.NONE

    def _arguments(self, weight: QuantizedWeight) -> dict[str, Any]:
        spare = -len(weight.values) % _INT4_IN_INT32 if weight.bits == 4 else 0

        def by_column(tensor: Tensor, dtype: torch.dtype) -> Tensor:
            return self._upload(pad(tensor.T, (0, spare)), dtype)

        if weight.bits == 4:
            matrix = self._upload(formats.packed_int4(pad(weight.values.T, (0, spare))))
        elif weight.scales.shape[1] > 1:
            matrix = self._upload(weight.values.T)
        else:  # without groups, it reads a transposed matrix faster
            matrix = self._upload(weight.values).T
        offsets, bias = weight.offsets, weight.bias
        bias_type = torch.float32 if self.dtype == torch.bfloat16 else self.dtype
        return {
            "weight": matrix,
            "antiquant_scale": by_column(weight.scales, self.dtype),
            "antiquant_offset": None if offsets is None else by_column(-offsets, self.dtype),
            "bias": None if bias is None else by_column(bias[:, None], bias_type),
            "antiquant_group_size": weight.group_size if weight.scales.shape[1] > 1 else 0,
        }

    def _products(self, x: Tensor | QuantizedActivation) -> list[Tensor]:
        assert isinstance(x, Tensor)
        x = x.contiguous()
        return [torch_npu.npu_weight_quant_batchmatmul(x, **call) for call in self._calls]


def pack(
    weight: QuantizedWeight, dtype: torch.dtype, device: torch.device, chip: Chip, in_nz: bool
) -> AscendQuantizedLinear:
    if weight.bits not in chip.weight_bits:
        raise UnsupportedError(f"the {chip} has no {weight.bits}-bit weights")
    if not chip.operators.quant_matmul_group_scales and weight.scales.shape[1] > 1:
        raise UnsupportedError(f"the {chip} has no weights that are scaled in groups")
    is_ragged = (
        chip.features.needs_aligned_shapes and weight.values.shape[1] % 32
    )  # for dynamic rounding
    is_dynamic = (
        weight.activation_quant in (ActivationQuant.PER_TOKEN, ActivationQuant.FINE)
        and not is_ragged
    )
    if weight.bits == 8 and (weight.activation_quant is ActivationQuant.STATIC or is_dynamic):
        return W8A8Linear(weight, dtype, device, chip, in_nz)
    return WeightOnlyLinear(weight, dtype, device)


def _columns_of(weight: QuantizedWeight, columns: slice) -> QuantizedWeight:
    tensors = {name: v for name, v in vars(weight).items() if isinstance(v, Tensor)}
    parts: dict[str, Any] = {name: tensor[columns] for name, tensor in tensors.items()}
    return replace(weight, **parts)
