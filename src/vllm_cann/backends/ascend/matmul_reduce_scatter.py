"""A row-parallel matmul that sends parts of its result while it computes the others."""

from collections.abc import Callable
from typing import Any

import torch
import torch_npu
from torch import Tensor

from vllm_cann.backends.ascend import formats
from vllm_cann.hardware import Chip
from vllm_cann.hardware.devices import HCCL_BUFFER_MEGABYTES, hccl_buffer_megabytes

_GROUP_SIZES = 2, 4, 8
_DEPTHS = range(256, 65535)


def fused_matmul_reduce_scatter(
    chip: Chip, group: Any, packed: Tensor
) -> Callable[[Tensor, Tensor], Tensor] | None:
    """See `Backend.matmul_reduce_scatter`."""
    ranks = group.size()
    fits = ranks in _GROUP_SIZES and packed.shape[1] in _DEPTHS and packed.itemsize == 2
    if not (chip.operators.matmul_reduce_scatter and fits) or formats.is_nz(packed):
        return None
    if hccl_buffer_megabytes() < HCCL_BUFFER_MEGABYTES:  # CANN's kernel counts on the default
        return None
    name = group._get_backend(torch.device("npu")).get_hccl_comm_name(group.rank())

    def run(x: Tensor, packed: Tensor) -> Tensor:
        # The default mode communicates on the AI CPU, and is documented only for training.
        share: Tensor = torch_npu.npu_mm_reduce_scatter_base(
            x.contiguous(), packed.T, name, ranks, comm_mode="aiv"
        )
        return share

    return run
