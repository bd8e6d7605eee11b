"""What requests may do to their logits before sampling.

A rule is built for the rows that ask for it, and works on them all at once. It reads earlier
tokens on the device, because under async scheduling the host has not yet seen the latest.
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
    """The tokens so far of the requests that the rows of logits belong to."""

    token_ids: Tensor  # `Requests.token_ids`
    ends: Tensor  # for each row, the place of its next token in the flattened `token_ids`
    longest: int

    def lengths(self, rows: Tensor) -> Tensor:
        return self.ends[rows] % self.token_ids.shape[1]

    def last(self, rows: Tensor, count: int) -> Tensor:
        """[rows, count], the newest token first. Arbitrary past the start of a request."""
        back = torch.arange(1, count + 1, device=rows.device)
        return self.token_ids.view(-1)[(self.ends[rows, None] - back).clamp(min=0)].long()


class LogitsProcessor(ABC):
    def __init__(self, requests: dict[int, CachedRequest], ops: Backend) -> None:
        """`requests` are those that ask for the rule, by their row of logits."""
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


class AllowedTokens(LogitsProcessor):
    @staticmethod
    def is_asked_for(params: SamplingParams) -> bool:
        return bool(params.allowed_token_ids)

    def _prepare(self, requests: dict[int, CachedRequest]) -> None:
        places = [
            (row, token)
            for row, r in requests.items()
            for token in r.sampling_params.allowed_token_ids or ()
        ]
        self._places = self._tensor(places).unbind(1)

    def __call__(self, logits: Tensor, history: TokenHistory) -> None:
        kept = logits[self._places]
        nothing = logits.new_full((len(self._rows), logits.shape[1]), -torch.inf)
        logits.index_copy_(0, self._rows, nothing)  # the 310P has no index_fill_
        logits[self._places] = kept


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
        self._places = self._tensor(list(biases)).unbind(1)
        self._biases = self._tensor(list(biases.values()), torch.float32)

    def __call__(self, logits: Tensor, history: TokenHistory) -> None:
        logits[self._places] += self._biases


class Penalties(LogitsProcessor):
    """Repetition counts the prompt and the output; frequency and presence count the output."""

    @staticmethod
    def is_asked_for(params: SamplingParams) -> bool:
        return Penalties._strengths(params) != (1, 0, 0)

    @staticmethod
    def _strengths(params: SamplingParams) -> tuple[float, float, float]:
        return params.repetition_penalty, params.frequency_penalty, params.presence_penalty

    def _prepare(self, requests: dict[int, CachedRequest]) -> None:
        strengths = [self._strengths(request.sampling_params) for request in requests.values()]
        self._strength_columns = self._tensor(strengths, torch.float32).split(1, dim=1)
        self._prompt_lengths = self._tensor([r.prompt_len for r in requests.values()])

    def __call__(self, logits: Tensor, history: TokenHistory) -> None:
        repetition, frequency, presence = self._strength_columns
        age = torch.arange(history.longest, device=logits.device)
        lengths = history.lengths(self._rows)[:, None]
        tokens = history.last(self._rows, history.longest)
        # A shorter request repeats its newest token, which is then only penalised alike twice.
        tokens = tokens.where(age < lengths, tokens[:, :1])
        is_output = (age < lengths - self._prompt_lengths[:, None]).float()
        counts = logits.new_zeros(len(tokens), logits.shape[1]).scatter_add_(1, tokens, is_output)
        counts, places = counts.gather(1, tokens), (self._rows[:, None], tokens)
        seen = logits[places]
        seen = torch.where(seen > 0, seen / repetition, seen * repetition)
        logits[places] = seen - frequency * counts - presence * (counts > 0)


class BadWords(LogitsProcessor):
    """Forbids a word's last token where the output ends with its others."""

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
        self._endings, self._beginnings = backwards[:, 0], backwards[:, 1:]
        self._least_lengths = self._tensor([r.prompt_len + len(word) - 1 for _, word, r in words])

    def __call__(self, logits: Tensor, history: TokenHistory) -> None:
        rows, beginnings = self._word_rows, self._beginnings
        matches = (history.last(rows, beginnings.shape[1]) == beginnings) | (beginnings < 0)
        begun = matches.all(1) & (history.lengths(rows) >= self._least_lengths)
        _forbid(logits, rows, self._endings, where=begun)


class MinTokens(LogitsProcessor):
    """Forbids stop tokens until the output is long enough. As in vLLM, it gives way to a grammar
    that allows nothing else, since that output is complete."""

    @staticmethod
    def is_asked_for(params: SamplingParams) -> bool:
        return params.min_tokens > 0 and bool(params.all_stop_token_ids)

    def _prepare(self, requests: dict[int, CachedRequest]) -> None:
        stops = [
            (row, token, request.prompt_len + request.sampling_params.min_tokens)
            for row, request in requests.items()
            for token in request.sampling_params.all_stop_token_ids
        ]
        self._stops = self._tensor(stops).unbind(1)
        with_grammar = [row for row, r in requests.items() if r.sampling_params.structured_outputs]
        self._grammar_rows = self._tensor(with_grammar) if with_grammar else None

    def __call__(self, logits: Tensor, history: TokenHistory) -> None:
        rows, tokens, least_lengths = self._stops
        is_short = history.lengths(rows) < least_lengths
        if self._grammar_rows is None:
            _forbid(logits, rows, tokens, where=is_short)
            return
        before = logits[self._grammar_rows]
        _forbid(logits, rows, tokens, where=is_short)
        after = logits[self._grammar_rows]
        is_complete = after.amax(1, keepdim=True) == -torch.inf
        logits[self._grammar_rows] = before.where(is_complete, after)


LOGITS_PROCESSORS: tuple[type[LogitsProcessor], ...] = (
    AllowedTokens,
    LogitBias,
    Penalties,
    BadWords,
    MinTokens,
)


def rules_for(requests: dict[int, CachedRequest], ops: Backend) -> list[LogitsProcessor]:
    """`requests` are by their row of logits."""
    rules: list[LogitsProcessor] = []
    for kind in LOGITS_PROCESSORS:
        if asking := {
            row: r for row, r in requests.items() if kind.is_asked_for(r.sampling_params)
        }:
            rules.append(kind(asking, ops))
    return rules


def apply_grammar(
    ops: Backend, logits: Tensor, requests: Sequence[CachedRequest], grammar: GrammarOutput
) -> None:
    """vLLM's masks hold one bit for each token, set if the grammar allows it. A request has one
    for its newest token, and one for each draft that it may have."""
    names = grammar.structured_output_request_ids
    by_request = grammar.grammar_bitmask.reshape(len(names), -1, grammar.grammar_bitmask.shape[1])
    masks = dict(zip(names, map(iter, by_request), strict=True))
    rows = [row for row, request in enumerate(requests) if request.req_id in masks]
    if rows:
        packed = np.stack([next(masks[requests[row].req_id]) for row in rows]).view(np.uint8)
        allowed = np.unpackbits(packed, axis=1, count=logits.shape[1], bitorder="little")
        at, forbidden = ops.to_device(rows, torch.int64), ops.to_device(allowed == 0, torch.bool)
        logits[at] = logits[at].masked_fill_(forbidden, -torch.inf)


def _forbid(logits: Tensor, rows: Tensor, tokens: Tensor, where: Tensor) -> None:
    # A tokenizer may have tokens that the model lacks, and vLLM lets those through.
    last = logits.shape[1] - 1
    change = torch.where(where & (tokens <= last), -torch.inf, 0.0).float()
    # Added, not assigned: a token may be listed twice.
    logits.index_put_((rows, tokens.clamp(max=last)), change, accumulate=True)
