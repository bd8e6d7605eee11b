"""Checks of a tensor's storage format and strides."""

import math

import torch
from torch import Tensor

NZ = 29


def is_nz(tensor: Tensor) -> bool:
    return tensor.device.type == "npu" and torch.ops.npu.get_npu_format(tensor) == NZ


def covers_nz_storage(tensor: Tensor) -> bool:
    """Whether an NZ tensor fills its storage's tiles, as it stands or transposed."""
    plain = tensor if tensor.is_contiguous() else tensor.mT
    *outer, rows, columns = plain.shape if plain.dim() > 1 else (0, 0)
    tiled = math.prod(outer) * (rows + -rows % 16) * (columns + -columns % (32 // tensor.itemsize))
    return plain.is_contiguous() and tiled == torch.ops.npu.get_storage_size(tensor)


def is_transposed(tensor: Tensor) -> bool:
    """Whether the tensor is a contiguous tensor's `mT`, as torch_npu and CANN judge it."""
    if tensor.dim() < 2 or tensor.shape[-2:] == (1, 1):
        return False
    return tensor.stride()[-2:] == (1, tensor.shape[-2]) and tensor.mT.is_contiguous()
