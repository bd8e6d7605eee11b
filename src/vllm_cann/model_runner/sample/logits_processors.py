"""Logits processors: the changes that requests may ask for before sampling.

A processor is built for the rows of logits that use it, and handles them all at once. It reads
earlier tokens on the device, because under async scheduling the host has not yet seen the latest.

Processors use whole rows or flat indices. On an Ascend chip, most other forms of indexing run on
the slow AI CPU.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from vllm.sampling_params import SamplingParams
from vllm.v1.core.sched.output import GrammarOutput

from vllm_cann.model_runner.request_state import CachedRequest
from vllm_cann.ops import Backend


@dataclass(frozen=True)
class TokenHistory:
    """The tokens so far of each row's request."""

    token_ids: Tensor  # `RequestState.token_ids`
    ends: Tensor  # for each row, the index of its next token in the flattened `token_ids`
    longest: int

    def lengths(self, rows: Tensor) -> Tensor:
        return self.ends.index_select(0, rows) % self.token_ids.shape[1]

    def last(self, rows: Tensor, count: int) -> Tensor:
        """The last tokens, [rows, count], newest first.

        Values before a request's start are junk.
        """
        back = torch.arange(1, count + 1, device=rows.device)
        indices = (self.ends.index_select(0, rows)[:, None] - back).clamp_(min=0)
        return _take(self.token_ids.view(-1), indices)


class LogitsProcessor(ABC):
    """An in-place change to the logits. Add new subclasses to `LOGITS_PROCESSORS`."""

    def __init__(self, requests: dict[int, CachedRequest], ops: Backend) -> None:
        """`requests` maps each row of logits that uses this processor to its request."""
        self._ops = ops
        self._rows = self._tensor(list(requests))
        self._prepare(requests)

    @staticmethod
    @abstractmethod
    def is_asked_for(params: SamplingParams) -> bool: ...

    @abstractmethod
    def _prepare(self, requests: dict[int, CachedRequest]) -> None: ...

    @abstractmethod
    def __call__(self, logits: Tensor, history: TokenHistory) -> None: ...

    def _tensor(self, values: Sequence[object], dtype: torch.dtype = torch.int64) -> Tensor:
        return self._ops.to_device(values, dtype)

    def _columns(
        self, records: Sequence[tuple[float, ...]], dtype: torch.dtype = torch.int64
    ) -> tuple[Tensor, ...]:
        """A contiguous tensor for each field of the records."""
        return self._tensor(list(zip(*records, strict=True)), dtype).unbind()


class AllowedTokens(LogitsProcessor):
    @staticmethod
    def is_asked_for(params: SamplingParams) -> bool:
        return bool(params.allowed_token_ids)

    def _prepare(self, requests: dict[int, CachedRequest]) -> None:
        indices = [
            (row, token)
            for row, r in requests.items()
            for token in r.sampling_params.allowed_token_ids or ()
        ]
        self._indices = self._columns(indices)

    def __call__(self, logits: Tensor, history: TokenHistory) -> None:
        rows, tokens = self._indices
        flat, indices = _flatten(logits, rows, tokens)
        kept = flat.index_select(0, indices).masked_fill_(tokens >= logits.shape[1], -torch.inf)
        nothing = logits.new_full((len(self._rows), logits.shape[1]), -torch.inf)
        logits.index_copy_(0, self._rows, nothing)  # the 310P has no index_fill_
        flat.index_copy_(0, indices, kept)


class LogitBias(LogitsProcessor):
    @staticmethod
    def is_asked_for(params: SamplingParams) -> bool:
        return bool(params.logit_bias)

    def _prepare(self, requests: dict[int, CachedRequest]) -> None:
        biases = {
            (row, token): bias
            for row, request in requests.items()
            for token, bias in (request.sampling_params.logit_bias or {}).items()
        }
        self._indices = self._columns(list(biases))
        self._biases = self._tensor(list(biases.values()), torch.float32)

    def __call__(self, logits: Tensor, history: TokenHistory) -> None:
        rows, tokens = self._indices
        _add(logits, rows, tokens, self._biases)


class Penalties(LogitsProcessor):
    """The repetition, frequency and presence penalties. Only the first counts prompt tokens."""

    @staticmethod
    def is_asked_for(params: SamplingParams) -> bool:
        return Penalties._strengths(params) != (1, 0, 0)

    @staticmethod
    def _strengths(params: SamplingParams) -> tuple[float, float, float]:
        return params.repetition_penalty, params.frequency_penalty, params.presence_penalty

    def _prepare(self, requests: dict[int, CachedRequest]) -> None:
        strengths = [self._strengths(request.sampling_params) for request in requests.values()]
        self._strength_columns = [x[:, None] for x in self._columns(strengths, torch.float32)]
        self._prompt_lengths = self._tensor([r.prompt_len for r in requests.values()])

    def __call__(self, logits: Tensor, history: TokenHistory) -> None:
        repetition, frequency, presence = self._strength_columns
        age = torch.arange(history.longest, device=logits.device)
        lengths = history.lengths(self._rows)[:, None]
        tokens = history.last(self._rows, history.longest)
        # Pad a shorter history with its newest token. The duplicates write the same value again.
        tokens = tokens.where(age < lengths, tokens[:, :1])
        is_output = (age < lengths - self._prompt_lengths[:, None]).float()
        flat, indices = _flatten(logits, self._rows[:, None], tokens)
        counts = torch.empty_like(flat)  # only the tokens' own entries are used
        counts.index_copy_(0, indices.view(-1), is_output.new_zeros(indices.numel()))
        counts.index_add_(0, indices.view(-1), is_output.view(-1))
        counts = _take(counts, indices)
        seen = _take(flat, indices)
        seen = torch.where(seen > 0, seen / repetition, seen * repetition)
        seen = seen - frequency * counts - presence * (counts > 0)
        flat.index_copy_(0, indices.view(-1), seen.view(-1))


class BadWords(LogitsProcessor):
    """A processor that forbids a bad word's last token if the output ends with the rest of the
    word.
    """

    @staticmethod
    def is_asked_for(params: SamplingParams) -> bool:
        return bool(params.bad_words_token_ids)

    def _prepare(self, requests: dict[int, CachedRequest]) -> None:
        words = [
            (row, word, request)
            for row, request in requests.items()
            for word in request.sampling_params.bad_words_token_ids or ()
        ]
        longest = max(len(word) for _, word, _ in words)
        backwards = self._tensor(
            [word[::-1] + [-1] * (longest - len(word)) for _, word, _ in words]
        )
        self._word_rows = self._tensor([row for row, _, _ in words])
        self._endings = backwards[:, 0]
        self._beginnings = backwards[:, 1:]
        self._min_lengths = self._tensor([r.prompt_len + len(word) - 1 for _, word, r in words])

    def __call__(self, logits: Tensor, history: TokenHistory) -> None:
        rows = self._word_rows
        beginnings = self._beginnings
        matches = (history.last(rows, beginnings.shape[1]) == beginnings) | (beginnings < 0)
        begun = matches.all(1) & (history.lengths(rows) >= self._min_lengths)
        _forbid(logits, rows, self._endings, where=begun)


class MinTokens(LogitsProcessor):
    """A processor that forbids stop tokens until the output has `min_tokens` tokens.

    As in vLLM, a stop token stays allowed if the grammar allows nothing else.
    """

    @staticmethod
    def is_asked_for(params: SamplingParams) -> bool:
        return params.min_tokens > 0 and bool(params.all_stop_token_ids)

    def _prepare(self, requests: dict[int, CachedRequest]) -> None:
        stops = [
            (row, token, request.prompt_len + request.sampling_params.min_tokens)
            for row, request in requests.items()
            for token in request.sampling_params.all_stop_token_ids
        ]
        self._stops = self._columns(stops)
        with_grammar = [row for row, r in requests.items() if r.sampling_params.structured_outputs]
        self._grammar_rows = self._tensor(with_grammar) if with_grammar else None

    def __call__(self, logits: Tensor, history: TokenHistory) -> None:
        rows, tokens, min_lengths = self._stops
        is_short = history.lengths(rows) < min_lengths
        if self._grammar_rows is None:
            _forbid(logits, rows, tokens, where=is_short)
            return
        before = logits.index_select(0, self._grammar_rows)
        _forbid(logits, rows, tokens, where=is_short)
        after = logits.index_select(0, self._grammar_rows)
        is_complete = after.amax(1, keepdim=True) == -torch.inf
        logits.index_copy_(0, self._grammar_rows, before.where(is_complete, after))


LOGITS_PROCESSORS: tuple[type[LogitsProcessor], ...] = (
    AllowedTokens,
    LogitBias,
    Penalties,
    BadWords,
    MinTokens,
)


def build_logits_processors(
    requests: dict[int, CachedRequest], ops: Backend
) -> list[LogitsProcessor]:
    """Build the processors that the requests use. `requests` maps rows of logits to requests."""
    processors: list[LogitsProcessor] = []
    for processor_class in LOGITS_PROCESSORS:
        if asking := {
            row: r for row, r in requests.items() if processor_class.is_asked_for(r.sampling_params)
        }:
            processors.append(processor_class(asking, ops))
    return processors


def apply_grammar(
    ops: Backend, logits: Tensor, requests: Sequence[CachedRequest], grammar: GrammarOutput
) -> None:
    """Mask the tokens that each request's grammar forbids.

    vLLM's bitmask has a set bit for each allowed token. A request has one mask for its newest
    token, and one for each possible draft token.
    """
    names = grammar.structured_output_request_ids
    by_request = grammar.grammar_bitmask.reshape(len(names), -1, grammar.grammar_bitmask.shape[1])
    masks = dict(zip(names, map(iter, by_request), strict=True))
    rows = [row for row, request in enumerate(requests) if request.req_id in masks]
    if rows:
        packed = np.stack([next(masks[requests[row].req_id]) for row in rows]).view(np.uint8)
        allowed = np.unpackbits(packed, axis=1, count=logits.shape[1], bitorder="little")
        at = ops.to_device(rows, torch.int64)
        forbidden = ops.to_device(allowed == 0, torch.bool)
        logits.index_copy_(0, at, logits.index_select(0, at).masked_fill_(forbidden, -torch.inf))


def _forbid(logits: Tensor, rows: Tensor, tokens: Tensor, where: Tensor) -> None:
    _add(logits, rows, tokens, torch.where(where, -torch.inf, 0.0).float())


def _add(logits: Tensor, rows: Tensor, tokens: Tensor, changes: Tensor) -> None:
    """Add each change to its logit. A token may be listed twice, or have no logit."""
    flat, indices = _flatten(logits, rows, tokens)
    flat.index_add_(0, indices, changes.masked_fill(tokens >= logits.shape[1], 0))


def _flatten(logits: Tensor, rows: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """A flat view of the logits, with any gaps between their rows, and the tokens' indices in it.

    A tokenizer may have more tokens than the model has logits, and vLLM accepts their ids. They
    get their row's last index, so that they never reach another request's row.
    """
    count, width = logits.shape
    stride = logits.stride(0)
    flat = logits.as_strided([(count - 1) * stride + width], [1])
    return flat, tokens.clamp(max=width - 1).add(rows, alpha=stride)


def _take(flat: Tensor, indices: Tensor) -> Tensor:
    return flat.index_select(0, indices.view(-1)).view(indices.shape)
