"""Detecting torch calls that no back end can capture in a graph."""

from typing import Any

import torch
from torch._ops import OpOverload

from vllm_cann.ops import NotRecordableError


def refuse_value_reads(op: OpOverload, args: Any) -> None:
    # Its output shape depends on values only if an index is a mask.
    if op is torch.ops.aten.index.Tensor:
        reads = any(index is not None and index.dtype == torch.bool for index in args[1])
    else:
        reads = bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*op.tags})
    if reads:
        raise NotRecordableError(f"it reads tensor values on the host, through {op}")
