"""Storage formats."""

import math

import torch
from torch import Tensor

NZ = 29


def is_nz(tensor: Tensor) -> bool:
    return tensor.device.type == "npu" and torch.ops.npu.get_npu_format(tensor) == NZ


def is_whole(tensor: Tensor) -> bool:
    """Whether an NZ tensor fills its storage's tiles, as it stands or transposed."""
    plain = tensor if tensor.is_contiguous() else tensor.mT
    *outer, rows, columns = plain.shape if plain.dim() > 1 else (0, 0)
    tiled = math.prod(outer) * (rows + -rows % 16) * (columns + -columns % (32 // tensor.itemsize))
    return plain.is_contiguous() and tiled == torch.ops.npu.get_storage_size(tensor)
