"""Products whose result is float32, and never passes through 16 bits: logits and router scores."""

from abc import ABC, abstractmethod

import torch
import torch_npu
from torch import Tensor
from torch.nn import functional

from vllm_cann.backends.ascend import formats
from vllm_cann.backends.ascend.formats import LONGEST_SIDE, MOST_COLUMNS, TILE
from vllm_cann.hardware import Chip
from vllm_cann.ops import ActivationQuant, QuantizedWeight


def float32_product(chip: Chip, x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight.T, for 16-bit operands. The weight is ND: with NZ the 310P rounds the result."""
    rows = x.reshape(-1, x.shape[-1])
    count = len(rows)
    if (
        chip.features.needs_aligned_shapes and count % TILE
    ):  # or CANN copies the weight to NZ in each call
        rows = functional.pad(rows, (0, 0, 0, -count % TILE))
    product = torch.mm(rows, weight.T, out_dtype=torch.float32)
    return product[:count].view(*x.shape[:-1], len(weight))


class QuantizedHead(ABC):
    """The quantized products scale their sums into 16 bits. Here the scales are applied after."""

    activation_quant: ActivationQuant

    def __init__(self, scales: Tensor, bias: Tensor | None, device: torch.device) -> None:
        self._scales = scales.contiguous().to(device)
        self._bias = None if bias is None else bias.contiguous().to(device)
        self._matrices: list[Tensor] = []

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in (*self._matrices, self._scales, self._bias) if x is not None)

    @abstractmethod
    def _sums(self, x: Tensor) -> Tensor:
        """In float32, lacking only each output's scale and bias."""

    def __call__(self, x: Tensor) -> Tensor:
        """For x of [tokens, inputs]."""
        logits = self._sums(x).mul_(self._scales)
        return logits if self._bias is None else logits.add_(self._bias)


class W8A8Head(QuantizedHead):
    """8-bit weights and activations, summed in int32, which only the A2 and A3 hand out."""

    activation_quant = ActivationQuant.PER_TOKEN

    def __init__(self, weight: QuantizedWeight, device: torch.device, in_nz: bool) -> None:
        super().__init__(weight.scales[:, 0], weight.bias, device)
        for part in weight.values.split(MOST_COLUMNS):
            matrix = part.T.contiguous().to(device)
            self._matrices.append(formats.cast(matrix, formats.NZ) if in_nz else matrix)
        self._one = torch.ones(1, dtype=torch.float32, device=device)  # a scale is required

    def _sums(self, x: Tensor) -> Tensor:
        values, token_scales = torch_npu.npu_dynamic_quant(x)
        parts = [
            torch_npu.npu_quant_matmul(values, matrix, self._one, output_dtype=torch.int32)
            for matrix in self._matrices
        ]
        sums: Tensor = parts[0] if len(parts) == 1 else torch.cat(parts, 1)
        return sums.float().mul_(token_scales[:, None])


class DequantizedHead(QuantizedHead):
    """The integers are kept as 16-bit floats, which hold them exactly."""

    def __init__(
        self, weight: QuantizedWeight, dtype: torch.dtype, device: torch.device, chip: Chip
    ) -> None:
        largest = weight.scales.abs().amax(1)
        super().__init__(largest * weight.input_scale, weight.bias, device)
        self._chip = chip
        self._input_scale, self._input_offset = weight.input_scale, weight.input_offset
        self.activation_quant = (
            ActivationQuant.STATIC
            if weight.activation_quant is ActivationQuant.STATIC
            else ActivationQuant.NONE
        )
        matrix = weight.values.contiguous().to(device).to(dtype)
        groups = matrix.view(len(matrix), -1, weight.group_size)
        if weight.offsets is not None:
            groups -= weight.offsets.to(device).to(dtype)[..., None]
        shares = (weight.scales / largest[:, None]).nan_to_num(0)  # 1, unless there are groups
        groups *= shares.to(device).to(dtype)[..., None]
        self._matrices.append(matrix)

    def _sums(self, x: Tensor) -> Tensor:
        if self.activation_quant is ActivationQuant.STATIC:
            steps = (x.float() / self._input_scale).round()
            x = steps.clamp(-128 - self._input_offset, 127 - self._input_offset).to(x.dtype)
        return float32_product(self._chip, x, self._matrices[0])


def pack_head(
    weight: QuantizedWeight, dtype: torch.dtype, device: torch.device, chip: Chip, in_nz: bool
) -> QuantizedHead:
    is_dynamic = weight.activation_quant in (ActivationQuant.PER_TOKEN, ActivationQuant.FINE)
    fits = weight.bits == 8 and weight.values.shape[1] <= LONGEST_SIDE
    if is_dynamic and fits and chip.operators.quant_matmul_int32_result:
        return W8A8Head(weight, device, in_nz)
    return DequantizedHead(weight, dtype, device, chip)
