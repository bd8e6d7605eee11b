"""A pipeline stage: activations go on to the next, and sampled tokens back to the first."""

from collections import deque
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group
from vllm.sequence import IntermediateTensors

from vllm_cann.ops import Backend
from vllm_cann.worker.requests import Batch, Request, Requests


class _Awaited(NamedTuple):
    work: Any
    tokens: Tensor
    requests: list[Request]
    columns: np.ndarray  # of `Requests.token_ids`


class Stage:
    """The only stage, if there is no pipeline."""

    def __init__(self, config: VllmConfig, ops: Backend, model: Any) -> None:
        self._ops, self._group = ops, get_pp_group()
        self.is_first, self.is_last = self._group.is_first_rank, self._group.is_last_rank
        self.received: Tensor | None = None  # at one address, for graphs
        self._sending: deque[tuple[Any, Tensor]] = deque()
        self._awaited: deque[_Awaited] = deque()
        if self._group.world_size == 1:
            return
        # A group of its own, or a token that is awaited would hold up the next activations.
        self._way_back = self._group.make_sibling_device_group("tokens")
        self._row = model.make_empty_intermediate_tensors(1, config.model_config.dtype, ops.device)
        self._widths = [row.numel() for row in self._row.tensors.values()]
        self._dtype = reduce(torch.promote_types, (r.dtype for r in self._row.tensors.values()))
        if not self.is_first:
            shape = config.scheduler_config.max_num_batched_tokens, sum(self._widths)
            self.received = torch.zeros(shape, dtype=self._dtype, device=ops.device)

    # Activations: all that a model hands on, side by side in one tensor

    def joined(self, handed: IntermediateTensors) -> Tensor:
        return torch.cat([handed[name].flatten(1).to(self._dtype) for name in self._row.tensors], 1)

    def parted(self, joined: Tensor) -> IntermediateTensors:
        """Copies, which the model may overwrite."""
        parts = zip(self._row.tensors.items(), joined.split(self._widths, 1), strict=True)
        dense = {"copy": True, "memory_format": torch.contiguous_format}
        return IntermediateTensors(
            {name: x.to(row.dtype, **dense).view(-1, *row.shape[1:]) for (name, row), x in parts}
        )

    def receive(self, tokens: int) -> None:
        if tokens and self.received is not None:
            dist.recv(self.received[:tokens], self._group.prev_rank, self._group.device_group)

    def hand_on(self, joined: Tensor, tokens: int) -> None:
        if tokens and not self.is_last:
            self._send(joined[:tokens], self._group.next_rank, self._group.device_group)

    # Tokens

    def return_tokens(self, tokens: Tensor) -> None:
        if not self.is_first:
            self._send(tokens.int(), self._group.first_rank, self._way_back)

    def await_tokens(self, batch: Batch) -> None:
        if self.is_first and len(batch.sampling):
            tokens = torch.empty(len(batch.sampling), dtype=torch.int32, device=self._ops.device)
            work = dist.irecv(tokens, self._group.last_rank, self._way_back)
            requests = [batch.requests[at] for at in batch.sampling.tolist()]
            self._awaited.append(_Awaited(work, tokens, requests, batch.lengths[batch.sampling]))

    def collect_tokens(self, batch: Batch, requests: Requests) -> None:
        """Those that the batch reads. Others are left under way, so the pipeline stays full."""
        if not self._awaited:
            return
        needed, due = set(batch.requests), len(self._awaited) - 2 * self._group.world_size
        for at, awaited in enumerate(self._awaited):
            if not needed.isdisjoint(awaited.requests):
                due = max(due, at + 1)
        self._collect(due, requests)

    def finish(self, requests: Requests) -> None:
        """Leave nothing under way."""
        self._collect(len(self._awaited), requests)
        while self._sending:
            self._sending.popleft()[0].wait()

    def _collect(self, steps: int, requests: Requests) -> None:
        for _ in range(steps):
            work, tokens, owners, columns = self._awaited.popleft()
            work.wait()
            # A request that has ended may have left its row to another.
            if live := [at for at, request in enumerate(owners) if requests.holds(request)]:
                rows = np.array([owners[at].row for at in live])
                places = rows * requests.token_ids.shape[1] + columns[live]
                indices = self._ops.to_device(np.stack([places, live]), torch.int64)
                values = tokens.index_select(0, indices[1])
                requests.token_ids.view(-1).index_copy_(0, indices[0], values)

    def _send(self, x: Tensor, rank: int, group: dist.ProcessGroup) -> None:
        copy = x.clone()  # a graph's result does not last
        self._sending.append((dist.isend(copy, rank, group), copy))
        if len(self._sending) > 2 * self._group.world_size:
            self._sending.popleft()[0].wait()
