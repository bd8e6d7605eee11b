"""Pipeline parallelism: sending activations to the next stage, and sampled tokens back."""

from collections import deque
from collections.abc import Callable, Iterable
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group
from vllm.model_executor.models.interfaces import EagleModelMixin, get_eagle_decoder
from vllm.sequence import IntermediateTensors

from vllm_cann.model_runner.request_state import CachedRequest, InputBatch, RequestState
from vllm_cann.model_runner.spec_decode.state import SpecDecodeState
from vllm_cann.ops import Backend

_AUX_PREFIX = EagleModelMixin.AUX_HIDDEN_STATE_KEY


class _PendingRecv(NamedTuple):
    """A receive of one step's sampled tokens that has been posted and not yet waited for."""

    work: Any
    requests: list[CachedRequest]
    store: Callable[[list[int]], None]  # takes the indices of the requests that are still running


class PPHandler:
    """This rank's pipeline stage.

    Without pipeline parallelism it is both the first and the last.
    """

    def __init__(self, config: VllmConfig, ops: Backend, model: Any) -> None:
        self._ops = ops
        self._group = get_pp_group()
        self._model = model
        self.is_first = self._group.is_first_rank
        self.is_last = self._group.is_last_rank
        self.received: Tensor | None = None  # a fixed address, for graphs
        self._sending: deque[tuple[Any, Tensor]] = deque()
        self._pending_recvs: deque[_PendingRecv] = deque()
        if self._group.world_size == 1:
            return
        # Tokens have their own process group, or a pending receive would block the next
        # activations.
        self._token_group = self._group.make_sibling_device_group("tokens")
        dtype: Any = config.model_config.dtype
        self._row = model.make_empty_intermediate_tensors(1, dtype, ops.device)
        # For EAGLE-3, each stage also receives the auxiliary hidden states of the earlier ones.
        decoder: Any = get_eagle_decoder(model)
        if decoder is not None and decoder.supports_aux_hidden_states_over_pp:
            for name in decoder.aux_hidden_state_slot_keys()[0]:
                self._row[name] = torch.zeros(1, decoder.config.hidden_size, dtype=dtype)
        self._widths = [row.numel() for row in self._row.tensors.values()]
        self._dtype = reduce(torch.promote_types, (r.dtype for r in self._row.tensors.values()))
        if not self.is_first:
            shape = config.scheduler_config.max_num_batched_tokens, sum(self._widths)
            self.received = torch.zeros(shape, dtype=self._dtype, device=ops.device)

    # Activations. A model's intermediate tensors are sent concatenated into one tensor.

    def forward(self, arguments: dict[str, Any], first_token: int) -> Tensor:
        """Run this stage's layers.

        The last stage returns the hidden states, concatenated with any auxiliary hidden states for
        EAGLE-3.
        """
        earlier: list[Tensor] = []
        if self.received is not None:
            intermediate = self._split(
                self.received[first_token:][: arguments["positions"].shape[-1]]
            )
            arguments = arguments | {"intermediate_tensors": intermediate, "input_ids": None}
            earlier = _aux_hidden_states(intermediate)
        result = self._model(**arguments)
        if self.is_last:
            hidden, others = (result, []) if isinstance(result, Tensor) else result
            return torch.cat([hidden, *earlier, *others], 1) if earlier or others else hidden
        parts = [result[name] for name in self._row.tensors if not name.startswith(_AUX_PREFIX)]
        parts += *earlier, *_aux_hidden_states(result)
        return torch.cat([part.flatten(1).to(self._dtype) for part in parts], 1)

    def _split(self, joined: Tensor) -> IntermediateTensors:
        """Split received activations into copies, which the model may overwrite."""
        parts = zip(self._row.tensors.items(), joined.split(self._widths, 1), strict=True)
        dense = {"copy": True, "memory_format": torch.contiguous_format}
        return IntermediateTensors(
            {name: x.to(row.dtype, **dense).view(-1, *row.shape[1:]) for (name, row), x in parts}
        )

    def receive(self, tokens: int) -> None:
        if tokens and self.received is not None:
            dist.recv(self.received[:tokens], self._group.prev_rank, self._group.device_group)

    def send(self, joined: Tensor, tokens: int) -> None:
        if tokens and not self.is_last:
            self._send(joined[:tokens], self._group.next_rank, self._group.device_group)

    # Sampled tokens go to the first stage. With speculative decoding every stage gets them, along
    # with each request's progress and draft tokens.

    def return_tokens(self, tokens: Tensor) -> None:
        if not self.is_first:
            self._send(tokens.int(), self._group.first_rank, self._token_group)

    def return_entries(self, spec_state: SpecDecodeState, rows: Tensor) -> None:
        if not self.is_first:
            entries = spec_state.entries(rows)
            for rank in self._group.ranks[:-1]:
                self._send(entries, rank, self._token_group)

    def await_tokens(
        self, batch: InputBatch, requests: RequestState, spec_state: SpecDecodeState | None
    ) -> None:
        if not (len(batch.sampling) and (self.is_first or spec_state)):
            return
        owners = [batch.requests[at] for at in batch.sampling.tolist()]
        shape = (len(owners), len(spec_state.offsets) + 2) if spec_state else (len(owners),)
        message = torch.empty(shape, dtype=torch.int32, device=self._ops.device)
        if spec_state:
            store = partial(self._store_entries, spec_state, owners, message)
        else:
            store = partial(self._store_tokens, requests, batch, message)
        work = dist.irecv(message, self._group.last_rank, self._token_group)
        self._pending_recvs.append(_PendingRecv(work, owners, store))

    def collect_tokens(self, request_ids: Iterable[str], requests: RequestState) -> None:
        """Wait for the tokens that these requests need.

        Others stay in flight, to keep stages busy.
        """
        if not self._pending_recvs:
            return
        needed = {requests[request_id] for request_id in request_ids}
        due = len(self._pending_recvs) - 2 * self._group.world_size
        for at, pending in enumerate(self._pending_recvs):
            if not needed.isdisjoint(pending.requests):
                due = max(due, at + 1)
        self._collect(due, requests)

    def finish(self, requests: RequestState) -> None:
        """Wait for all pending sends and receives."""
        self._collect(len(self._pending_recvs), requests)
        while self._sending:
            self._sending.popleft()[0].wait()

    def _collect(self, steps: int, requests: RequestState) -> None:
        for _ in range(steps):
            work, owners, store = self._pending_recvs.popleft()
            work.wait()
            # Skip finished requests: their rows may belong to other requests by now.
            if live := [at for at, request in enumerate(owners) if requests.is_running(request)]:
                store(live)

    def _store_tokens(
        self, requests: RequestState, batch: InputBatch, tokens: Tensor, live: list[int]
    ) -> None:
        offsets = (batch.req_indices * requests.token_ids.shape[1] + batch.seq_lens)[
            batch.sampling[live]
        ]
        indices = self._ops.to_device(np.stack([offsets, live]), torch.int64)
        requests.token_ids.view(-1).index_copy_(0, indices[0], tokens.index_select(0, indices[1]))

    def _store_entries(
        self,
        spec_state: SpecDecodeState,
        owners: list[CachedRequest],
        entries: Tensor,
        live: list[int],
    ) -> None:
        kept = entries.index_select(0, self._ops.to_device(live, torch.int64))
        spec_state.enter([owners[at] for at in live], kept)

    def _send(self, x: Tensor, rank: int, group: dist.ProcessGroup) -> None:
        copy = x.clone()  # the next replay overwrites a graph's output
        self._sending.append((dist.isend(copy, rank, group), copy))
        if len(self._sending) > 2 * self._group.world_size**2:
            self._sending.popleft()[0].wait()


def _aux_hidden_states(intermediate: IntermediateTensors) -> list[Tensor]:
    return [states for name, states in intermediate.tensors.items() if name.startswith(_AUX_PREFIX)]
