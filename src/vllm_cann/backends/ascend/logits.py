"""Matmuls whose float32 result is never rounded to 16 bits, for logits and router scores."""

from abc import abstractmethod

import torch
import torch_npu
from torch import Tensor
from torch.nn import functional

from vllm_cann.backends.ascend import formats
from vllm_cann.backends.ascend.formats import LONGEST_SIDE, MOST_COLUMNS, TILE
from vllm_cann.hardware import Chip
from vllm_cann.ops.quant import (
    INT4_PER_CHANNEL,
    INT4_PER_GROUP,
    INT8_DYNAMIC,
    INT8_PER_CHANNEL,
    INT8_PER_GROUP,
    INT8_PER_TOKEN,
    INT8_STATIC,
    KernelTable,
    QuantizedLinear,
    QuantizedWeight,
    SpecPair,
)


def float32_matmul(chip: Chip, x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight.T, for 16-bit operands. The weight is ND: with NZ the 310P rounds the result."""
    rows = x.reshape(-1, x.shape[-1])
    count = len(rows)
    if chip.features.needs_aligned_shapes and count % TILE:
        # Without this padding, CANN copies the weight to NZ in every call.
        rows = functional.pad(rows, (0, 0, 0, -count % TILE))
    result = torch.mm(rows, weight.T, out_dtype=torch.float32)
    return result[:count].view(*x.shape[:-1], len(weight))


class QuantizedHead(QuantizedLinear):
    """A quantized LM head with float32 logits.

    The quantized matmuls round their scaled result to 16 bits, so a head applies the scales itself.
    """

    def __init__(self, scales: Tensor, bias: Tensor | None, device: torch.device) -> None:
        self._scales = scales.contiguous().to(device)
        self._bias = None if bias is None else bias.contiguous().to(device)
        self._matrices: list[Tensor] = []

    @property
    def tensors(self) -> dict[str, Tensor]:
        tensors = {f"{index}.matrix": matrix for index, matrix in enumerate(self._matrices)}
        tensors["scales"] = self._scales
        if self._bias is not None:
            tensors["bias"] = self._bias
        return tensors

    @abstractmethod
    def _sums(self, x: Tensor) -> Tensor:
        """The float32 matmul, before each output's scale and bias are applied."""

    def __call__(self, x: Tensor) -> Tensor:
        """For x of [tokens, inputs]."""
        logits = self._sums(x).mul_(self._scales)
        return logits if self._bias is None else logits.add_(self._bias)


class W8A8Head(QuantizedHead):
    """A head with int8 weights and activations. Only the A2 and A3 return its int32 sums."""

    input_spec = INT8_PER_TOKEN

    def __init__(
        self,
        weight: QuantizedWeight,
        dtype: torch.dtype,
        device: torch.device,
        chip: Chip,
        in_nz: bool,
    ) -> None:
        super().__init__(weight.scales[:, 0], weight.bias, device)
        for part in weight.values.split(MOST_COLUMNS):
            matrix = part.T.contiguous().to(device)
            self._matrices.append(formats.cast(matrix, formats.NZ) if in_nz else matrix)
        self._one = torch.ones(1, dtype=torch.float32, device=device)  # a scale is required

    @property
    def tensors(self) -> dict[str, Tensor]:
        return super().tensors | {"unit_scale": self._one}

    def _sums(self, x: Tensor) -> Tensor:
        values, token_scales = torch_npu.npu_dynamic_quant(x)
        parts = [
            torch_npu.npu_quant_matmul(values, matrix, self._one, output_dtype=torch.int32)
            for matrix in self._matrices
        ]
        sums: Tensor = parts[0] if len(parts) == 1 else torch.cat(parts, 1)
        return sums.float().mul_(token_scales[:, None])


class DequantizedHead(QuantizedHead):
    """A head that stores its integers as 16-bit floats, which represent them exactly."""

    def __init__(
        self,
        weight: QuantizedWeight,
        dtype: torch.dtype,
        device: torch.device,
        chip: Chip,
        in_nz: bool,
    ) -> None:
        largest = weight.scales.abs().amax(1)
        super().__init__(largest * weight.input_scale, weight.bias, device)
        self._chip = chip
        self._input_scale = weight.input_scale
        self._input_offset = weight.input_offset
        self._is_static = weight.input_spec == INT8_STATIC
        self.input_spec = INT8_STATIC if self._is_static else None
        matrix = weight.values.contiguous().to(device).to(dtype)
        groups = matrix.view(len(matrix), -1, weight.group_size)
        if weight.offsets is not None:
            groups -= weight.offsets.to(device).to(dtype)[..., None]
        ratios = (weight.scales / largest[:, None]).nan_to_num(0)  # 1, unless there are groups
        groups *= ratios.to(device).to(dtype)[..., None]
        self._matrices.append(weight.by_input(matrix))

    @property
    def constants(self) -> tuple[object, ...]:
        return self._input_scale, self._input_offset

    def _sums(self, x: Tensor) -> Tensor:
        if self._is_static:
            steps = (x.float() / self._input_scale).round()
            x = steps.clamp(-128 - self._input_offset, 127 - self._input_offset).to(x.dtype)
        return float32_matmul(self._chip, x, self._matrices[0])


def pack_head(
    weight: QuantizedWeight, dtype: torch.dtype, device: torch.device, chip: Chip, in_nz: bool
) -> QuantizedHead:
    table: dict[SpecPair, type[W8A8Head | DequantizedHead]] = {
        (INT8_PER_CHANNEL, INT8_STATIC): DequantizedHead,
        (INT8_PER_CHANNEL, None): DequantizedHead,
        (INT8_PER_GROUP, None): DequantizedHead,
        (INT4_PER_CHANNEL, None): DequantizedHead,
        (INT4_PER_GROUP, None): DequantizedHead,
    }
    if chip.operators.quant_matmul_int32_result and weight.values.shape[1] <= LONGEST_SIDE:
        table[INT8_PER_CHANNEL, INT8_PER_TOKEN] = table[INT8_PER_CHANNEL, INT8_DYNAMIC] = W8A8Head
    head = KernelTable(f"the {chip}", table).select(weight.spec, weight.input_spec)
    return head(weight, dtype, device, chip, in_nz)
