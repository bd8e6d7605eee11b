"""Dispatch modes that stop a mistake on the host, where the device would fault on it."""

from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from vllm_cann.backends.recordable import refuse_value_reads
from vllm_cann.ops import NotRecordableError

aten = torch.ops.aten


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
            with self:  # inference mode leaves these whole, which hides what they do
                return op.decompose(*args, **kwargs)
        self.check(op, args, kwargs)
        return op(*args, **kwargs)

    def check(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> None:
        raise NotImplementedError


class RecordableOnly(_Guard):
    def check(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> None:
        tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, Tensor)]
        places = {tensor.device.type for tensor in tensors}
        if "npu" in places:
            refuse_value_reads(op, args)
        if op is aten._to_copy.default and kwargs.get("device"):
            places.add(kwargs["device"].type)
        if op in (aten._to_copy.default, aten.copy_.default) and len(places) > 1:
            raise NotRecordableError("it copies tensors between the host and the device")


class IndicesInRange(_Guard):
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
