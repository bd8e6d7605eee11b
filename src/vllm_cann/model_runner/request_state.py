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
from vllm.utils.math_utils import round_up
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput

from vllm_cann.kv_cache.allocator import CacheGroup
from vllm_cann.ops import Backend

Integers = NDArray[np.int64]
TOKEN_GROUP = 16  # a row of `RequestState.token_ids` has whole groups of this many
_NO_SAMPLING = SamplingParams()


@dataclass(eq=False)
class CachedRequest:
    """What the runner keeps of a request between steps."""

    req_id: str
    req_index: int  # its row in the tables of `RequestState`
    sampling_params: SamplingParams
    prompt_len: int
    prefill_len: int  # the prompt, plus the tokens generated before a preemption
    num_computed_tokens: int  # tokens in the KV cache before this step
    block_counts: list[int]  # block table entries in use, for each KV cache group
    lora_request: LoRARequest | None = None
    second_text: Sequence[int] = (0, 0)  # start and end of a cross-encoder's tokens of type 1
    # M-RoPE: the prefill's positions, [axes, prefill_len], and the offset added to later ones.
    rope_positions: Integers | None = None
    rope_shift: int = 0
    # The first and last position of each image or video frame whose tokens attend both ways.
    image_spans: Sequence[tuple[int, int]] = ()
    encoder_len: int = 1  # the keys that cross-attention reads
    has_spec_decode_state: bool = False  # whether its row of `SpecDecodeState` has been written
    sampling_record: bytes = b""  # `sampling_params` packed by the sampler, on first use


@dataclass(frozen=True)
class InputBatch:
    """The requests of one step, as host arrays that are never modified.

    With async scheduling and speculative decoding, a batch is first built with planned `seq_lens`,
    which assume that all of the previous step's draft tokens were accepted.
    `InputBuffers.exact_batch` returns a second batch with the exact lengths.
    """

    requests: list[CachedRequest]
    req_indices: Integers
    query_start_loc: Integers  # the index of each request's first token, then the total
    seq_lens: Integers  # tokens in the KV cache after the step
    sampling: Integers  # indices of the requests that sample, which are those past their prefill
    num_draft_tokens: Integers  # for each request that samples, how many of its tokens are drafts
    # These two are gathered up front. It is slower after the forward pass has evicted the CPU
    # caches.
    req_ids: list[str] = field(default_factory=list)
    prefilling: Sequence[int] = ()  # indices of the requests that have prompt tokens in the step

    @classmethod
    def empty(cls) -> "InputBatch":
        return cls.of_single_tokens([])

    @classmethod
    def of_single_tokens(cls, requests: list[CachedRequest]) -> "InputBatch":
        """A batch with one token per request and no samples.

        Set its lengths with `with_seq_lens`.
        """
        rows = np.array([request.req_index for request in requests], dtype=np.int64)
        return cls(requests, rows, np.arange(len(rows) + 1), np.ones_like(rows), rows[:0], rows[:0])

    def with_seq_lens(self, seq_lens: Integers) -> "InputBatch":
        """A copy with other lengths. It keeps the cached properties, as none depends on them."""
        batch = object.__new__(InputBatch)
        vars(batch).update(vars(self), seq_lens=seq_lens)
        return batch

    def unsampled(self) -> "InputBatch":
        return replace(self, sampling=self.sampling[:0], num_draft_tokens=self.num_draft_tokens[:0])

    @cached_property
    def num_tokens(self) -> int:
        return int(self.query_start_loc[-1])

    @cached_property
    def token_rows(self) -> Integers:
        """For each token, the `req_index` of its request."""
        return self.req_indices.repeat(np.diff(self.query_start_loc))

    @property
    def positions(self) -> Integers:
        """For each token, its position in its request."""
        if self.num_tokens == len(self.requests):
            return self.seq_lens - 1
        offsets = self.seq_lens - self.query_start_loc[1:]
        return np.arange(self.num_tokens) + offsets.repeat(np.diff(self.query_start_loc))

    def is_decode(self, width: int, is_ragged: bool) -> bool:
        """Whether every request has exactly `width` tokens, or at most `width` if `is_ragged`."""
        if width == 1:
            return self.num_tokens == len(self.requests)
        counts = np.diff(self.query_start_loc)
        if is_ragged:
            return bool((counts <= width).all())
        may_have_images = any(self.requests[at].image_spans for at in self.prefilling)
        return bool((counts == width).all()) and not may_have_images

    def lookaheads(self) -> Integers:
        """For each token, the later tokens of its image, if that attends both ways."""
        lookaheads = np.zeros(self.num_tokens, np.int64)
        for at, request in enumerate(self.requests):
            if not request.image_spans or request.num_computed_tokens >= request.prefill_len:
                continue
            own = lookaheads[self.query_start_loc[at] : self.query_start_loc[at + 1]]
            start = self.seq_lens[at] - len(own)
            for first, last in request.image_spans:
                begin, end = np.clip([first - start, last + 1 - start], 0, len(own))
                own[begin:end] = np.arange(end - begin)[::-1]
        return lookaheads

    # A request that samples has one sample for its newest token, and one for each draft token.

    @cached_property
    def sampled_requests(self) -> Integers:
        """For each sample, the index of its request."""
        return (
            self.sampling.repeat(self.num_draft_tokens + 1)
            if self.num_draft_tokens.any()
            else self.sampling
        )

    @cached_property
    def first_samples(self) -> Integers:
        """The index of each request's first sample, then the number of samples."""
        return np.searchsorted(self.sampled_requests, np.arange(len(self.requests) + 1))

    @cached_property
    def sampled_tokens(self) -> Integers:
        """For each sample, the index in the step of the token whose hidden state it reads."""
        return self.query_start_loc[1:][self.sampled_requests] - 1 - self._later_samples

    @property
    def sampled_positions(self) -> Integers:
        """For each sample, the position in its request of the token that it produces."""
        return self.seq_lens[self.sampled_requests] - self._later_samples

    @cached_property
    def _later_samples(self) -> Integers | int:
        if self.sampled_requests is self.sampling:
            return 0
        ends = self.first_samples[1:][self.sampled_requests]
        return ends - 1 - np.arange(len(ends))

    def split_ubatches(self, cut: int) -> list["InputBatch"]:
        """Split into the requests before index `cut` and the rest. Neither ubatch has samples."""
        return [
            InputBatch(
                self.requests[start:end],
                self.req_indices[start:end],
                self.query_start_loc[start : end + 1] - self.query_start_loc[start],
                self.seq_lens[start:end],
                self.sampling[:0],
                self.num_draft_tokens[:0],
            )
            for start, end in ((0, cut), (cut, len(self.requests)))
        ]


class RequestState:
    """The tokens and block tables of the running requests, with one row per request."""

    def __init__(
        self,
        ops: Backend,
        capacity: int,
        max_length: int,
        groups: Sequence[CacheGroup],
        drafts: int = 0,
        max_encoder_len: int = 0,
    ) -> None:
        self._ops = ops
        self.groups = groups
        self.capacity = capacity
        # The extra columns are for the token sampled at the last position, and for its draft
        # tokens.
        allocate = torch.zeros if drafts else torch.empty  # unused draft columns are read too
        width = round_up(max_length + 1 + drafts, TOKEN_GROUP)
        self.token_ids = allocate((capacity, width), dtype=torch.int32, device=ops.device)
        self.token_ids[0, 0] = 0  # padding tokens read this id
        lengths = (max_encoder_len if group.is_cross else max_length for group in groups)
        self.block_tables = [
            np.zeros((capacity, group.table_columns(length, drafts)), np.int32)
            for group, length in zip(groups, lengths, strict=True)
        ]
        self.highest_block = 0  # that any request has had
        self._by_id: dict[str, CachedRequest] = {}
        self._free_rows = list(reversed(range(capacity)))
        self._decodes: InputBatch | None = None  # the last batch, if the next one may reuse it

    def __len__(self) -> int:
        return len(self._by_id)

    def __getitem__(self, request_id: str) -> CachedRequest:
        return self._by_id[request_id]

    def is_running(self, request: CachedRequest) -> bool:
        return self._by_id.get(request.req_id) is request

    def update(self, step: SchedulerOutput) -> None:
        # A preempted request is later rescheduled as a new request, with all its tokens so far.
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
        ids = list(num_scheduled_tokens)
        is_decode = not draft_counts and sum(num_scheduled_tokens.values()) == len(ids)
        if is_decode and (batch := self._next_decodes(ids)):
            return batch
        requests = [self._by_id[request_id] for request_id in ids]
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
        prefilling = np.flatnonzero(computed < prefill_lens).tolist()
        batch = InputBatch(
            requests, rows, counts.cumsum(), lengths, sampling, drafts, ids, prefilling
        )
        self._decodes = batch if is_decode and not prefilling else None
        return batch

    def _next_decodes(self, ids: list[str]) -> InputBatch | None:
        """The last batch with new lengths, if the same requests have each advanced by one token."""
        last = self._decodes
        if last is None or ids != last.req_ids:
            return None
        if [request.num_computed_tokens for request in last.requests] != last.seq_lens.tolist():
            return None
        self._decodes = last.with_seq_lens(last.seq_lens + 1)
        return self._decodes

    def _add(self, new: NewRequestData) -> None:
        self._remove(new.req_id)  # a request with streaming input is added again under its id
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
            self._decodes = None

    def _append_blocks(self, request: CachedRequest, groups: tuple[list[int], ...]) -> None:
        for at, (group, blocks) in enumerate(zip(self.groups, groups, strict=False)):
            parts = group.pages_per_block
            start = request.block_counts[at]
            pages = [block * parts + part for block in blocks for part in range(parts)]
            request.block_counts[at] += len(pages)
            self.highest_block = max([self.highest_block, *blocks])
            self.block_tables[at][request.req_index, start : start + len(pages)] = pages
