"""Storage formats: ND is row-major, and NZ is tiled for the matrix unit."""

import torch_npu
from torch import Tensor

ND, NZ = 2, 29
TILE = 16


def cast(tensor: Tensor, storage_format: int) -> Tensor:
    result: Tensor = torch_npu.npu_format_cast(tensor.contiguous(), storage_format)
    return result


def is_nz(tensor: Tensor) -> bool:
    return bool(torch_npu.get_npu_format(tensor) == NZ)
