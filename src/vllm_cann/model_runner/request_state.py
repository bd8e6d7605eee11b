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

from vllm_cann.kv_cache.allocator import CacheGroup
from vllm_cann.ops import Backend

Integers = NDArray[np.int64]
_NO_SAMPLING = SamplingParams()


@dataclass(eq=False)
class CachedRequest:
    req_id: str
    req_index: int  # in the tables of `RequestState`
    sampling_params: SamplingParams
    prompt_len: int
    prefill_len: int  # the prompt, and after a preemption the tokens generated before it
    num_computed_tokens: int  # tokens in the cache before this step
    block_counts: list[int]  # in each cache group
    lora_request: LoRARequest | None = None
    second_text: Sequence[int] = (0, 0)  # where a cross-encoder's tokens of type 1 start and end
    # M-rope with media: [axes, prefill length], and how far later positions lie from their index.
    rope_positions: Integers | None = None
    rope_shift: int = 0
    has_spec_decode_state: bool = False  # under speculation, once it has sampled
    sampling_record: bytes = b""  # the sampler's digest of `params`, once it has read them


@dataclass(frozen=True)
class InputBatch:
    requests: list[CachedRequest]
    req_indices: Integers
    query_start_loc: Integers  # each request's first token in the step, then the total
    seq_lens: Integers  # tokens in the cache after the step
    sampling: Integers  # indices of the requests that get a new token: not those still in prefill
    num_draft_tokens: Integers  # for each of those, how many of its last tokens are drafts
    # Known when the batch is made, and slow to gather once the model has emptied the caches.
    req_ids: list[str] = field(default_factory=list)
    prefilling: Sequence[int] = ()  # indices of the requests that have prompt tokens in the step

    @classmethod
    def empty(cls) -> "InputBatch":
        return cls.of_single_tokens([])

    @classmethod
    def of_single_tokens(cls, requests: list[CachedRequest]) -> "InputBatch":
        """Its lengths are to be filled in, and nothing is sampled from it."""
        rows = np.array([request.req_index for request in requests], dtype=np.int64)
        return cls(requests, rows, np.arange(len(rows) + 1), np.ones_like(rows), rows[:0], rows[:0])

    def unsampled(self) -> "InputBatch":
        return replace(self, sampling=self.sampling[:0], num_draft_tokens=self.num_draft_tokens[:0])

    @property
    def num_tokens(self) -> int:
        return int(self.query_start_loc[-1])

    def is_decode(self, width: int, is_ragged: bool) -> bool:
        """Whether each request has `width` tokens, or if ragged at most so many."""
        if width == 1:
            return self.num_tokens == len(self.requests)
        counts = np.diff(self.query_start_loc)
        return bool((counts <= width if is_ragged else counts == width).all())

    # A request has a sample for its newest token, and one for each draft.

    @cached_property
    def sampled_requests(self) -> Integers:
        return (
            self.sampling.repeat(self.num_draft_tokens + 1)
            if self.num_draft_tokens.any()
            else self.sampling
        )

    @cached_property
    def first_samples(self) -> Integers:
        """Of each request, then the total."""
        return np.searchsorted(self.sampled_requests, np.arange(len(self.requests) + 1))

    @cached_property
    def sampled_tokens(self) -> Integers:
        """Among the step's."""
        return self.query_start_loc[1:][self.sampled_requests] - 1 - self._later_samples

    @property
    def sampled_positions(self) -> Integers:
        """Of the tokens that the samples give."""
        return self.seq_lens[self.sampled_requests] - self._later_samples

    @cached_property
    def _later_samples(self) -> Integers | int:
        if self.sampled_requests is self.sampling:
            return 0
        ends = self.first_samples[1:][self.sampled_requests]
        return ends - 1 - np.arange(len(ends))

    def split_ubatches(self, cut: int) -> list["InputBatch"]:
        """The requests before the cut, and the rest. Nothing is sampled from either."""
        return [
            InputBatch(
                *(self.requests[start:end], self.req_indices[start:end]),
                self.query_start_loc[start : end + 1] - self.query_start_loc[start],
                *(self.seq_lens[start:end], self.sampling[:0], self.num_draft_tokens[:0]),
            )
            for start, end in ((0, cut), (cut, len(self.requests)))
        ]


class RequestState:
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
        self._by_id: dict[str, CachedRequest] = {}
        self._free_rows = list(reversed(range(capacity)))

    def __len__(self) -> int:
        return len(self._by_id)

    def __getitem__(self, request_id: str) -> CachedRequest:
        return self._by_id[request_id]

    def holds(self, request: CachedRequest) -> bool:
        return self._by_id.get(request.req_id) is request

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
            request.num_computed_tokens = computed
            if blocks is not None:
                self._append_blocks(request, blocks)

    def batch(
        self, num_scheduled_tokens: dict[str, int], draft_counts: Mapping[str, int] | None = None
    ) -> InputBatch:
        requests = [self._by_id[request_id] for request_id in num_scheduled_tokens]
        rows, computed, prefill_lens = (
            np.fromiter(map(attrgetter(name), requests), np.int64, len(requests))
            for name in ("req_index", "num_computed_tokens", "prefill_len")
        )
        counts = np.array([0, *num_scheduled_tokens.values()], dtype=np.int64)
        lengths = computed + counts[1:]
        sampling = np.flatnonzero(lengths >= prefill_lens)
        drafts = np.zeros_like(sampling)
        if draft_counts:
            drafts[:] = [draft_counts.get(requests[at].req_id, 0) for at in sampling.tolist()]
        ids, prefilling = (
            list(num_scheduled_tokens),
            np.flatnonzero(computed < prefill_lens).tolist(),
        )
        return InputBatch(
            requests, rows, counts.cumsum(), lengths, sampling, drafts, ids, prefilling
        )

    def _add(self, new: NewRequestData) -> None:
        self._remove(new.req_id)  # a request with streamed input returns under the same id
        pooling_options = getattr(new.pooling_params, "extra_kwargs", None) or {}
        tokens = torch.tensor(new.prefill_token_ids, dtype=torch.int32)
        self._by_id[new.req_id] = request = CachedRequest(
            req_id=new.req_id,
            req_index=self._free_rows.pop(),
            sampling_params=new.sampling_params or _NO_SAMPLING,
            prompt_len=new.prompt_len,
            prefill_len=len(tokens),
            num_computed_tokens=new.num_computed_tokens,
            block_counts=[0] * len(self.groups),
            second_text=pooling_options.get("compressed_token_type_ids") or (0, 0),
            lora_request=new.lora_request,
        )
        self._ops.upload(tokens, self.token_ids[request.req_index, : len(tokens)])
        self._append_blocks(request, new.block_ids)

    def _remove(self, request_id: str) -> None:
        if request := self._by_id.pop(request_id, None):
            self._free_rows.append(request.req_index)

    def _append_blocks(self, request: CachedRequest, groups: tuple[list[int], ...]) -> None:
        for at, (group, blocks) in enumerate(zip(self.groups, groups, strict=False)):
            parts, start = group.pages_per_block, request.block_counts[at]
            pages = [block * parts + part for block in blocks for part in range(parts)]
            request.block_counts[at] += len(pages)
            self.block_tables[at][request.req_index, start : start + len(pages)] = pages
