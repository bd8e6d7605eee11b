"""Which blocks hold a request's Mamba states, and moving them as the request grows.

With k draft tokens, vLLM gives a request k blocks after that of its last token. A step of at most
k + 1 tokens writes the state after each token to its own block, and uses these blocks as a ring.
The next step starts at the block of the last accepted token, so a rejection copies nothing.

The prefix cache expects the state at the end of the n-th block in column n of the block table. The
ring is therefore turned so that a token which ends a block writes that column. If the token is
rejected, the scheduler does not cache the block, and a later step writes it again.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from vllm.v1.core.sched.output import SchedulerOutput

from vllm_cann.kv_cache.mamba import clear_and_copy, copy_blocks
from vllm_cann.model_runner.request_state import CachedRequest, InputBatch, Integers, RequestState
from vllm_cann.model_runner.spec_decode.state import SpecDecodeState
from vllm_cann.ops import Backend


class _Cases(NamedTuple):
    """A step's requests, for each number of draft tokens that the last step may have accepted."""

    rows: Integers
    counts: Integers  # each request's tokens in the step
    earliest: Integers  # its start if none was accepted
    columns: Integers  # [cases, requests, width], and the next is [cases, requests]
    first: Integers
    progress: Callable[[], Integers]  # waits for the exact starts, by row


class MambaStates:
    """The places of the running requests' states, as columns of their block tables."""

    def __init__(self, ops: Backend, requests: RequestState, drafts: int) -> None:
        self._ops = ops
        self._requests = requests
        self._groups = [at for at, group in enumerate(requests.groups) if group.is_mamba]
        self._block_size = requests.groups[self._groups[0]].block_size
        self.width = 1 + drafts
        self._offsets = np.arange(self.width)
        # By row, for its latest step: column j gets the state after position `_first[row] + j`.
        self._first = np.zeros(requests.capacity, np.int64)
        self._columns = np.zeros((requests.capacity, self.width), np.int64)
        self._owners: list[CachedRequest | None] = [None] * requests.capacity
        self._undecided: _Cases | None = None
        # By cache group: `blocks` for the exact lengths, if only the device knows those yet.
        self.exact_blocks: dict[int, Tensor] = {}

    def blocks(self, batch: InputBatch) -> dict[int, np.ndarray]:
        """By cache group, the `blocks` of `MambaMetadata`. Call `move` for the step first."""
        places = batch.req_indices[:, None], self._columns[batch.req_indices]
        return {at: self._requests.block_tables[at][places] for at in self._groups}

    def move(
        self,
        states: list[Tensor],
        step: SchedulerOutput,
        batch: InputBatch,
        unverified: SpecDecodeState | None,
    ) -> None:
        """Put each request's state in its first block for this step, where the kernels update it.

        A source block is left unchanged if the prefix cache may keep it. `unverified` is given if
        the batch was planned as if the last step's draft tokens were all accepted.
        """
        if cases := self._undecided:  # nothing in the last step needed its exact lengths
            self.settle(cases.progress()[cases.rows] + cases.counts)
        rows = batch.req_indices
        counts = np.diff(batch.query_start_loc)
        planned = batch.seq_lens - counts
        self._admit(batch, planned)
        earliest = self._first[rows] + 1
        starts = planned[None]  # each start that a request may have, the planned one last
        is_open = np.zeros(len(rows), bool)
        if unverified:
            is_open[:] = [request.has_spec_decode_state for request in batch.requests]
        if is_open.any():
            possible = np.minimum(earliest + self._offsets[:, None], planned)
            starts = np.where(is_open, possible, planned)
        sources = self._columns[rows, (starts - earliest).clip(0, self.width - 1)]
        columns = self._targets(sources, starts, counts)
        first = np.where(counts <= self.width, starts, starts + counts - 1)
        self._columns[rows] = columns[-1]
        self._first[rows] = first[-1]

        tables = [self._requests.block_tables[at] for at in self._groups]
        old = np.stack([table[rows, sources] for table in tables]) * (sources >= 0)
        blocks = np.stack([table[rows[:, None], columns] for table in tables])
        new = blocks[..., 0]  # like `old`, it is [groups, cases, requests]
        # Also clear new attention blocks: bytes that a Mamba state left there may read as NaN.
        cleared = [*new[:, -1][old[:, -1] == 0].tolist(), *(step.new_block_ids_to_zero or ())]
        may_move = ((old != 0) & (old != new)).any(1)
        moves = may_move & ~is_open
        clear_and_copy(self._ops, states, cleared, old[:, -1][moves], new[:, -1][moves])
        if unverified and is_open.any():
            cases = _Cases(rows, counts, earliest, columns, first, unverified.progress_on_host)
            self._undecided = cases
            chosen = self._choose_on_device(cases, unverified.progress)
            on_device = self._ops.to_device(blocks, torch.int32).flatten(1, 2)
            exact = on_device.index_select(1, chosen)
            self.exact_blocks = dict(zip(self._groups, exact, strict=True))
            self._copy_chosen(states, np.stack([old, new]), chosen, may_move & is_open)

    def settle(self, seq_lens: Integers) -> None:
        """Make `blocks` exact, given the exact lengths of the batch that was last moved."""
        if (cases := self._undecided) is None:
            return
        self._undecided = None
        case = (seq_lens - cases.counts - cases.earliest).clip(0, self.width - 1)
        chosen = case, np.arange(len(case))
        self._columns[cases.rows] = cases.columns[chosen]
        self._first[cases.rows] = cases.first[chosen]

    def _choose_on_device(self, cases: _Cases, progress: Tensor) -> Tensor:
        """Each request's index in the flattened [cases, requests], without a wait on the host."""
        count = len(cases.rows)
        host_values = np.stack([cases.rows, cases.earliest, np.arange(count)])
        rows, earliest, numbers = self._ops.to_device(host_values, torch.int32)
        case = (progress.index_select(0, rows) - earliest).clamp_(0, self.width - 1)
        return torch.add(numbers, case, alpha=count)

    def _copy_chosen(
        self, states: list[Tensor], pairs: np.ndarray, chosen: Tensor, may_move: np.ndarray
    ) -> None:
        """Copy from the chosen source blocks to their targets. Some may be the same block."""
        if not may_move.any():  # a state moves only near the end of a block
            return
        exact = self._ops.to_device(pairs, torch.int32).flatten(2).index_select(2, chosen)
        moving = self._ops.to_device(np.flatnonzero(may_move), torch.int32)
        copy_blocks(states, *exact.flatten(1).index_select(1, moving).long())

    def _targets(self, sources: Integers, starts: Integers, counts: Integers) -> Integers:
        """The columns that a step writes, given those that have its requests' states."""
        size = self._block_size
        last = ((starts + counts - 1) // size)[..., None]
        if self.width == 1:
            return last
        base, used = np.divmod(starts, size)
        ending = size - 1 - used  # the token that would end the block
        turn = np.where(ending < counts, -ending, np.maximum(sources - base, 0))
        ring = base[..., None] + (turn[..., None] + self._offsets) % self.width
        return np.where((counts <= self.width)[:, None], ring, last)

    def _admit(self, batch: InputBatch, starts: Integers) -> None:
        """A new request has no state, which is column -1, or that of a cached prefix."""
        for at, request in enumerate(batch.requests):
            if self._owners[row := request.req_index] is not request:
                self._owners[row] = request
                self._first[row] = starts[at] - 1
                self._columns[row] = (starts[at] - 1) // self._block_size
