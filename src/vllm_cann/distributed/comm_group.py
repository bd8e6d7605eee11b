"""Collectives that a graph can capture, and that overlap with compute under DBO."""

from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor
from vllm.utils.math_utils import cdiv

from vllm_cann.device import current_backend
from vllm_cann.distributed.dbo import dbo_yield, is_in_ubatch
from vllm_cann.ops.interface import HostCollectives

_HOST_SUM_TYPES = torch.float32, torch.bfloat16, torch.float16
_host_collectives: WeakKeyDictionary[dist.ProcessGroup, HostCollectives] = WeakKeyDictionary()


def connect_on_host(group: dist.ProcessGroup, timeout: float) -> None:
    """Give a group the back end's own collectives, if it has any. All ranks must call this."""
    if collectives := current_backend().host_collectives(group, timeout):
        _host_collectives[group] = collectives


class CommGroup:
    """A process group and its collectives, which by default work along the first dimension."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group = group
        self.rank = group.rank()
        self.size = group.size()
        self._host = _host_collectives.get(group)

    def all_reduce(self, x: Tensor) -> Tensor:
        """Sum `x` over the ranks. May overwrite `x`."""
        if self._host and x.dtype in _HOST_SUM_TYPES:
            return _yielding(self._host.all_reduce(x.contiguous()))
        return self._run(lambda out, _, **options: dist.all_reduce(out, **options), x, None)

    def all_gather(self, x: Tensor, dim: int = 0) -> Tensor:
        if self._host:
            return _yielding(self._host.all_gather(x.contiguous(), dim))
        gathered = self._run(dist.all_gather_single, x, len(x) * self.size)
        return torch.cat(gathered.chunk(self.size), dim) if dim % x.dim() else gathered

    def reduce_scatter(self, x: Tensor) -> Tensor:
        """Sum over the ranks and return this rank's rows. `x` is padded to divide evenly."""
        rows = self.share_size(len(x))
        x = padded(x, rows * self.size)
        if self._host and x.dtype in _HOST_SUM_TYPES:
            return _yielding(self._host.reduce_scatter(x.contiguous()))
        return self._run(dist.reduce_scatter_single, x, rows)

    def all_to_all(
        self, x: Tensor, sent: list[int] | None = None, received: list[int] | None = None
    ) -> Tensor:
        """Exchange rows. `sent` and `received` give each rank's count; by default all are equal."""
        call = partial(dist.all_to_all_single, output_split_sizes=received, input_split_sizes=sent)
        return self._run(call, x, len(x) if received is None else sum(received))

    def share_size(self, rows: int) -> int:
        """The number of rows that each rank gets when `rows` are sharded, with padding."""
        return cdiv(rows, self.size)

    def share_of(self, x: Tensor) -> Tensor:
        """Slice out the rows that `reduce_scatter` would give this rank."""
        rows = self.share_size(len(x))
        return padded(x[self.rank * rows : (self.rank + 1) * rows], rows)

    def _run(self, collective: Callable[..., Any], x: Tensor, rows: int | None) -> Tensor:
        if self.size == 1:
            return x

        def call(out: Tensor, x: Tensor) -> None:
            if work := collective(out, x, group=self.group, async_op=is_in_ubatch()):
                dbo_yield()
                work.wait()

        return current_backend().collective(call, x.contiguous(), rows)


def _yielding(result: Tensor) -> Tensor:
    """Switch ubatches as every collective does, so that all ranks keep one order of collectives."""
    dbo_yield()
    return result


def padded(x: Tensor, rows: int) -> Tensor:
    if len(x) == rows:
        return x
    zeros = x.new_zeros(rows - len(x), *x.shape[1:])
    return torch.cat([x, zeros]) if len(x) else zeros
