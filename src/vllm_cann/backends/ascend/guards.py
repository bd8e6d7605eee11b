"""Checks on the host for mistakes that would fault the device."""

import os
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from vllm_cann.backends.recordable import refuse_value_reads
from vllm_cann.ops import NotRecordableError

aten = torch.ops.aten


def survives_refusals() -> bool:
    """Whether an operator can be tried. In this mode, a refusal ends torch_npu's queue thread."""
    return os.environ.get("TASK_QUEUE_ENABLE") != "2"


class _Guard(TorchDispatchMode):
    def __torch_dispatch__(
        self, op: OpOverload, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if op in (
            aten.to.dtype,
            aten.to.dtype_layout,
            aten.to.device,
            aten.to.other,
            aten.item.default,
        ):
            with self:  # inference mode does not decompose these, which hides their effects
                return op.decompose(*args, **kwargs)
        self.check(op, args, kwargs)
        return op(*args, **kwargs)

    def check(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> None:
        raise NotImplementedError


class RecordableOnly(_Guard):
    """A mode that raises `NotRecordableError` for calls that a graph cannot replay."""

    def check(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> None:
        tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, Tensor)]
        devices = {tensor.device.type for tensor in tensors}
        if "npu" in devices:
            refuse_value_reads(op, args)
        if op is aten._to_copy.default and kwargs.get("device"):
            devices.add(kwargs["device"].type)
        if op in (aten._to_copy.default, aten.copy_.default) and len(devices) > 1:
            raise NotRecordableError("it copies tensors between the host and the device")


class IndicesInRange(_Guard):
    """A mode that raises `IndexError` for a lookup beyond the end of a table."""

    def check(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> None:
        if op is aten.embedding.default:
            lookups = [(len(args[0]), args[1])]
        elif op is aten.index_select.default:
            lookups = [(args[0].shape[args[1]], args[2])]
        elif op is aten.index.Tensor:
            lookups = list(zip(args[0].shape, args[1], strict=False))
        else:
            return
        for size, index in lookups:
            if index is not None and index.numel() and index.cpu().max() >= size:
                raise IndexError(f"an index is outside its table of {size} rows")
