"""The running requests, and the batch that one step takes from them.

Token ids live on the device, where the sampler appends to them. The host tracks only lengths and
blocks, so it can prepare a step without waiting for the tokens of the one before.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import attrgetter

import numpy as np
import torch
from numpy.typing import NDArray
from vllm.lora.request import LoRARequest
from vllm.sampling_params import SamplingParams
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput

from vllm_cann.ops import Backend
from vllm_cann.worker.caches import CacheGroup

Integers = NDArray[np.int64]
_NO_SAMPLING = SamplingParams()


@dataclass(eq=False)
class Request:
    id: str
    row: int  # in the tables of `Requests`
    params: SamplingParams
    prompt_length: int
    prefill_length: int  # the prompt, and after a preemption the tokens generated before it
    computed: int  # tokens in the cache before this step
    block_counts: list[int]  # in each cache group
    adapter: LoRARequest | None = None
    second_text: Sequence[int] = (0, 0)  # where a cross-encoder's tokens of type 1 start and end
    # M-rope with media: [axes, prefill length], and how far later positions lie from their index.
    rope_positions: Integers | None = None
    rope_shift: int = 0
    is_in_ledger: bool = False  # under speculation, once it has sampled
    sampling_record: bytes = b""  # the sampler's digest of `params`, once it has read them


@dataclass(frozen=True)
class Batch:
    requests: list[Request]
    rows: Integers
    query_starts: Integers  # each request's first token in the step, then the total
    lengths: Integers  # tokens in the cache after the step
    sampling: Integers  # indices of the requests that get a new token: not those still in prefill
    drafts: Integers  # for each of those, how many of its last tokens are drafts
    # Known when the batch is made, and slow to gather once the model has emptied the caches.
    ids: list[str] = field(default_factory=list)
    prefilling: Sequence[int] = ()  # indices of the requests that have prompt tokens in the step

    @classmethod
    def empty(cls) -> "Batch":
        return cls.of_single_tokens([])

    @classmethod
    def of_single_tokens(cls, requests: list[Request]) -> "Batch":
        """Its lengths are to be filled in, and nothing is sampled from it."""
        rows = np.array([request.row for request in requests], dtype=np.int64)
        return cls(requests, rows, np.arange(len(rows) + 1), np.ones_like(rows), rows[:0], rows[:0])

    def unsampled(self) -> "Batch":
        return replace(self, sampling=self.sampling[:0], drafts=self.drafts[:0])

    @property
    def token_count(self) -> int:
        return int(self.query_starts[-1])

    def is_decode(self, width: int, is_ragged: bool) -> bool:
        """Whether each request has `width` tokens, or if ragged at most so many."""
        if width == 1:
            return self.token_count == len(self.requests)
        counts = np.diff(self.query_starts)
        return bool((counts <= width if is_ragged else counts == width).all())

    # A request has a sample for its newest token, and one for each draft.

    @cached_property
    def sampled_requests(self) -> Integers:
        return self.sampling.repeat(self.drafts + 1) if self.drafts.any() else self.sampling

    @cached_property
    def first_samples(self) -> Integers:
        """Of each request, then the total."""
        return np.searchsorted(self.sampled_requests, np.arange(len(self.requests) + 1))

    @cached_property
    def sampled_tokens(self) -> Integers:
        """Among the step's."""
        return self.query_starts[1:][self.sampled_requests] - 1 - self._later_samples

    @property
    def sampled_positions(self) -> Integers:
        """Of the tokens that the samples give."""
        return self.lengths[self.sampled_requests] - self._later_samples

    @cached_property
    def _later_samples(self) -> Integers | int:
        if self.sampled_requests is self.sampling:
            return 0
        ends = self.first_samples[1:][self.sampled_requests]
        return ends - 1 - np.arange(len(ends))

    def halves(self, cut: int) -> list["Batch"]:
        """The requests before the cut, and the rest. Nothing is sampled from either."""
        return [
            Batch(
                *(self.requests[start:end], self.rows[start:end]),
                self.query_starts[start : end + 1] - self.query_starts[start],
                *(self.lengths[start:end], self.sampling[:0], self.drafts[:0]),
            )
            for start, end in ((0, cut), (cut, len(self.requests)))
        ]


class Requests:
    def __init__(
        self,
        ops: Backend,
        capacity: int,
        max_length: int,
        groups: Sequence[CacheGroup],
        drafts: int = 0,
    ) -> None:
        self._ops, self.groups, self.capacity = ops, groups, capacity
        # One more column, for the token that is sampled at the last position, and then its drafts.
        allocate = torch.zeros if drafts else torch.empty  # a draft that is lacking is read too
        self.token_ids = allocate(
            (capacity, max_length + 1 + drafts), dtype=torch.int32, device=ops.device
        )
        self.token_ids[0, 0] = 0  # what padding reads
        self.block_tables = [
            np.zeros(
                (capacity, -(-max_length // group.block_size) * group.pages_per_block), np.int32
            )
            for group in groups
        ]
        self._by_id: dict[str, Request] = {}
        self._free_rows = list(reversed(range(capacity)))

    def __len__(self) -> int:
        return len(self._by_id)

    def __getitem__(self, request_id: str) -> Request:
        return self._by_id[request_id]

    def holds(self, request: Request) -> bool:
        return self._by_id.get(request.id) is request

    def update(self, step: SchedulerOutput) -> None:
        # A preempted request comes back as a new one, with all its tokens so far.
        for request_id in (*step.finished_req_ids, *(step.preempted_req_ids or ())):
            self._remove(request_id)
        for new in step.scheduled_new_reqs:
            self._add(new)
        cached = step.scheduled_cached_reqs
        changes = zip(cached.req_ids, cached.num_computed_tokens, cached.new_block_ids, strict=True)
        for request_id, computed, blocks in changes:
            request = self._by_id[request_id]
            request.computed = computed
            if blocks is not None:
                self._append_blocks(request, blocks)

    def batch(
        self, token_counts: dict[str, int], draft_counts: Mapping[str, int] | None = None
    ) -> Batch:
        requests = [self._by_id[request_id] for request_id in token_counts]
        rows, computed, prefill_lengths = (
            np.fromiter(map(attrgetter(name), requests), np.int64, len(requests))
            for name in ("row", "computed", "prefill_length")
        )
        counts = np.array([0, *token_counts.values()], dtype=np.int64)
        lengths = computed + counts[1:]
        sampling = np.flatnonzero(lengths >= prefill_lengths)
        drafts = np.zeros_like(sampling)
        if draft_counts:
            drafts[:] = [draft_counts.get(requests[at].id, 0) for at in sampling.tolist()]
        ids, prefilling = list(token_counts), np.flatnonzero(computed < prefill_lengths).tolist()
        return Batch(requests, rows, counts.cumsum(), lengths, sampling, drafts, ids, prefilling)

    def _add(self, new: NewRequestData) -> None:
        self._remove(new.req_id)  # a request with streamed input returns under the same id
        pooling_options = getattr(new.pooling_params, "extra_kwargs", None) or {}
        tokens = torch.tensor(new.prefill_token_ids, dtype=torch.int32)
        self._by_id[new.req_id] = request = Request(
            id=new.req_id,
            row=self._free_rows.pop(),
            params=new.sampling_params or _NO_SAMPLING,
            prompt_length=new.prompt_len,
            prefill_length=len(tokens),
            computed=new.num_computed_tokens,
            block_counts=[0] * len(self.groups),
            second_text=pooling_options.get("compressed_token_type_ids") or (0, 0),
            adapter=new.lora_request,
        )
        self._ops.upload(tokens, self.token_ids[request.row, : len(tokens)])
        self._append_blocks(request, new.block_ids)

    def _remove(self, request_id: str) -> None:
        if request := self._by_id.pop(request_id, None):
            self._free_rows.append(request.row)

    def _append_blocks(self, request: Request, groups: tuple[list[int], ...]) -> None:
        for at, (group, blocks) in enumerate(zip(self.groups, groups, strict=False)):
            parts, start = group.pages_per_block, request.block_counts[at]
            pages = [block * parts + part for block in blocks for part in range(parts)]
            request.block_counts[at] += len(pages)
            self.block_tables[at][request.row, start : start + len(pages)] = pages
