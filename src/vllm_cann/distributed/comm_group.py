"""Collectives that a graph can hold, and that one half of a batch can overlap with the other."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from vllm.utils.math_utils import cdiv

from vllm_cann.device import current_backend
from vllm_cann.distributed.dbo import dbo_yield, is_taking_turns


class CommGroup:
    """The ranks of one process group. Every collective works along the first dimension."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group, self.rank, self.size = group, group.rank(), group.size()

    def all_reduce(self, x: Tensor) -> Tensor:
        """May overwrite x."""
        return self._run(lambda out, _, **options: dist.all_reduce(out, **options), x, None)

    def all_gather(self, x: Tensor) -> Tensor:
        return self._run(dist.all_gather_single, x, len(x) * self.size)

    def reduce_scatter(self, x: Tensor) -> Tensor:
        """Rows that do not divide among the ranks are padded."""
        rows = self.share_size(len(x))
        return self._run(dist.reduce_scatter_single, padded(x, rows * self.size), rows)

    def all_to_all(
        self, x: Tensor, sent: list[int] | None = None, received: list[int] | None = None
    ) -> Tensor:
        """So many rows go to each rank and come from each, or else equally many."""
        call = partial(dist.all_to_all_single, output_split_sizes=received, input_split_sizes=sent)
        return self._run(call, x, len(x) if received is None else sum(received))

    def share_size(self, rows: int) -> int:
        return cdiv(rows, self.size)

    def share_of(self, x: Tensor) -> Tensor:
        """The rows that `reduce_scatter` would give this rank."""
        rows = self.share_size(len(x))
        return padded(x[self.rank * rows : (self.rank + 1) * rows], rows)

    def _run(self, collective: Callable[..., Any], x: Tensor, rows: int | None) -> Tensor:
        if self.size == 1:
            return x

        def call(out: Tensor, x: Tensor) -> None:
            if work := collective(out, x, group=self.group, async_op=is_taking_turns()):
                dbo_yield()
                work.wait()

        return current_backend().collective(call, x.contiguous(), rows)


def padded(x: Tensor, rows: int) -> Tensor:
    if len(x) == rows:
        return x
    zeros = x.new_zeros(rows - len(x), *x.shape[1:])
    return torch.cat([x, zeros]) if len(x) else zeros
