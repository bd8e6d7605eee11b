"""Suffix drafting: continuing the longest match in a request's own text or in a finished answer.

The search runs on the host. Every TP rank gets the same tokens in the same order, and so proposes
the same drafts.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.v1.core.sched.output import SchedulerOutput

from vllm_cann.distributed.dp_sync import DPSyncState
from vllm_cann.model_runner.request_state import CachedRequest, InputBatch, RequestState
from vllm_cann.model_runner.spec_decode.corpus import NO_OWNER, Corpus, Match, owner_of
from vllm_cann.model_runner.spec_decode.rejection_sampler import VerifyResult
from vllm_cann.model_runner.spec_decode.speculator import Speculator
from vllm_cann.model_runner.spec_decode.state import NO_DRAFT, SpecDecodeState
from vllm_cann.ops import Backend
from vllm_cann.scheduler.outputs import StepMetadata


@dataclass
class _Text:
    request: CachedRequest
    owner: int
    tokens: str  # a character for each token, because `str.rfind` is a fast search for a sequence


class SuffixSpeculator(Speculator):
    def __init__(
        self, options: Any, ops: Backend, requests: RequestState, spec_state: SpecDecodeState
    ) -> None:
        self._ops = ops
        self._requests = requests
        self._spec_state = spec_state
        self._count = len(spec_state.offsets)
        self._depth = min(options.suffix_decoding_max_tree_depth, requests.token_ids.shape[1])
        limits = options.suffix_decoding_corpus_tokens, options.suffix_decoding_max_cached_requests
        self._corpus = Corpus(*limits) if all(limits) else None
        self._texts: dict[str, _Text] = {}
        self._sampled: list[_Text] = []
        # Waits for those texts' new tokens, and for all requests' progress.
        self._download: Callable[[], Sequence[Tensor]] | None = None

    def update(self, step: SchedulerOutput) -> None:
        if step.finished_req_ids:
            self._append_new_tokens()
        for request_id in sorted(step.finished_req_ids):  # a set's order differs between ranks
            if (text := self._texts.pop(request_id, None)) and self._corpus:
                answer = text.tokens[text.request.prompt_len :]
                self._corpus.add(
                    text.owner, _ids(answer[: text.request.sampling_params.max_tokens])
                )
        for request_id in step.preempted_req_ids or ():
            self._texts.pop(request_id, None)
        salts = StepMetadata.of(step).cache_salts
        for new in step.scheduled_new_reqs:
            owner = owner_of(salts[new.req_id]) if new.req_id in salts else NO_OWNER
            tokens = _characters(new.prefill_token_ids)
            self._texts[new.req_id] = _Text(self._requests[new.req_id], owner, tokens)

    def start(
        self, batch: InputBatch, verify_result: VerifyResult | None, dp_state: DPSyncState
    ) -> None:
        if verify_result is None:
            return
        self._sampled = [self._texts[batch.requests[at].req_id] for at in batch.sampling.tolist()]
        table = self._requests.token_ids
        # Read two steps' tokens: a DP rank skips this call if it had to wait for a grammar.
        lengths = np.array([len(text.tokens) for text in self._sampled])
        columns = (lengths[:, None] + np.arange(2 * self._count + 2)).clip(max=table.shape[1] - 1)
        indices = batch.req_indices[batch.sampling, None] * table.shape[1] + columns
        tokens = table.view(-1).index_select(0, self._ops.to_device(indices.ravel(), torch.int64))
        self._download = self._ops.download([tokens.view(columns.shape), self._spec_state.progress])

    def finish(self) -> bool:
        self._append_new_tokens()
        texts = [text for text in self._sampled if self._requests.is_running(text.request)]
        self._sampled = []
        if not texts:
            return False
        matches = [own_match(text.tokens, self._depth, self._count) for text in texts]
        if self._corpus:
            endings = [_ids(text.tokens[-self._depth :]) for text in texts]
            others = self._corpus.matches([text.owner for text in texts], endings, self._count)
            pairs = zip(matches, others, strict=True)
            matches = [max(pair, key=lambda match: match.size) for pair in pairs]
        drafts = np.full((len(texts), self._count), NO_DRAFT)
        for row, (size, following) in zip(drafts, matches, strict=True):
            # Where each draft token costs time, a short match is not worth many.
            if self._ops.graphs_are_ragged and size < self._depth:
                following = following[:size]
            row[: len(following)] = following
        rows = self._ops.to_device([text.request.req_index for text in texts], torch.int64)
        self._spec_state.store_drafts(rows, self._ops.to_device(drafts, torch.int32))
        return True

    def _append_new_tokens(self) -> None:
        if self._download is None:
            return
        tokens, progress = (tensor.tolist() for tensor in self._download())
        self._download = None
        for text, new in zip(self._sampled, tokens, strict=True):
            count = progress[text.request.req_index] + 1 - len(text.tokens)
            text.tokens += _characters(new[:count])


def own_match(text: str, depth: int, count: int) -> Match:
    """The latest of the longest earlier matches of the text's last `depth` tokens or fewer.

    A continuation that reaches the end of the text repeats from the end of the match.
    """
    size = bisect_left(range(1, depth + 1), True, key=lambda n: text.rfind(text[-n:], 0, -1) < 0)
    if not size:
        return Match(0, [])
    end = text.rfind(text[-size:], 0, -1) + size
    return Match(size, _ids((text[end : end + count] * count)[:count]))


def _characters(ids: Iterable[int]) -> str:
    return "".join(map(chr, ids))


def _ids(characters: str) -> list[int]:
    return list(map(ord, characters))
