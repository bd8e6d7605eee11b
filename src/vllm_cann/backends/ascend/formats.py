"""Storage formats: ND is row-major, and NZ is tiled for the matrix unit."""

import torch
import torch_npu
from torch import Tensor

ND = 2
NZ = 29
TILE = 16
LONGEST_SIDE = 65535  # of a matrix in a quantized or grouped matmul
MOST_COLUMNS = LONGEST_SIDE // 256 * 256  # per part, when a longer side is split


def cast(tensor: Tensor, storage_format: int) -> Tensor:
    result: Tensor = torch_npu.npu_format_cast(tensor.contiguous(), storage_format)
    return result


def is_nz(tensor: Tensor) -> bool:
    return bool(torch_npu.get_npu_format(tensor) == NZ)


def as_nd(tensor: Tensor) -> Tensor:
    """An ND alias of the same bytes. It needs a new storage, because the format belongs to that."""
    storage = torch_npu._C._construct_storage_from_data_pointer(
        tensor.data_ptr(), tensor.device, tensor.nbytes
    )
    alias = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    return alias.set_(storage, 0, tensor.shape, tensor.stride())


def is_padded(tensor: Tensor) -> bool:
    return is_nz(tensor) and torch_npu.get_storage_size(tensor) > tensor.numel()


def packed_int4(values: Tensor) -> Tensor:
    """Pack eight int4 columns into each int32, the first in the lowest bits."""
    values = values.contiguous()
    return (values[:, 0::2] & 15 | values[:, 1::2] << 4).view(torch.int32)
