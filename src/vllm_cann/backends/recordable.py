"""What no back end can record."""

from typing import Any

import torch
from torch._ops import OpOverload

from vllm_cann.ops import NotRecordableError


def refuse_value_reads(op: OpOverload, args: Any) -> None:
    if op is torch.ops.aten.index.Tensor:  # only a mask makes its shape vary
        reads = any(index is not None and index.dtype == torch.bool for index in args[1])
    else:
        reads = bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*op.tags})
    if reads:
        raise NotRecordableError(f"it reads tensor values on the host, through {op}")
