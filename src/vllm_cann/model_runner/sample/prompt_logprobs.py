"""Log-probabilities of prompt tokens, collected over the chunks of a prefill."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from vllm.config import ModelConfig
from vllm.v1.outputs import LogprobsTensors

from vllm_cann.model_runner.request_state import CachedRequest, InputBatch
from vllm_cann.model_runner.sample.logprobs import LogprobColumns, scores_of, top_count

ROWS_AT_ONCE = 192  # a whole prompt's logits could take gigabytes


class PromptLogprobsOutput(NamedTuple):
    """Results by request id, for the prompts that this step completed."""

    top: dict[str, LogprobsTensors]  # `prompt_logprobs`
    chosen: dict[str, Tensor]  # `prompt_logprob_token_ids`


@dataclass(frozen=True)
class _Pieces:
    top: list[LogprobsTensors] = field(default_factory=list)
    chosen: list[Tensor] = field(default_factory=list)


class PromptLogprobs:
    """The prompt logprobs of requests in prefill, kept until each prompt's last chunk."""

    def __init__(
        self, config: ModelConfig, compute_logits: Callable[[Tensor], Tensor], token_ids: Tensor
    ) -> None:
        self._config = config
        self._compute_logits = compute_logits
        self._token_ids = token_ids
        self._unfinished: WeakKeyDictionary[CachedRequest, _Pieces] = WeakKeyDictionary()

    def score(self, hidden: Tensor, batch: InputBatch) -> PromptLogprobsOutput:
        scores = PromptLogprobsOutput({}, {})
        for at in batch.prefilling:
            if not _is_scoring(request := batch.requests[at]):
                continue
            pieces = self._unfinished.setdefault(request, _Pieces())
            start, end = batch.query_start_loc[at : at + 2]
            self._score_chunk(request, hidden[start:end], pieces)
            if batch.seq_lens[at] < request.prompt_len:
                continue
            del self._unfinished[request]
            if pieces.top:
                scores.top[request.req_id] = LogprobsTensors.cat(pieces.top)
            if pieces.chosen:
                scores.chosen[request.req_id] = torch.cat(pieces.chosen)
        return scores

    @staticmethod
    def rounds(batch: InputBatch) -> int:
        """How many times `score` will call the LM head for this batch."""
        chunks = zip(batch.requests, np.diff(batch.query_start_loc).tolist(), strict=True)
        return sum(
            len(_starts(request, count)) for request, count in chunks if _is_scoring(request)
        )

    def _score_chunk(self, request: CachedRequest, hidden: Tensor, pieces: _Pieces) -> None:
        params = request.sampling_params
        offset = request.num_computed_tokens
        first_wanted = params.prompt_logprob_start or 0
        for start in (starts := _starts(request, len(hidden))):
            stop = min(start + ROWS_AT_ONCE, starts.stop)
            logits = self._compute_logits(hidden[start - offset : stop - offset]).float()
            if params.prompt_logprobs is not None:
                columns = LogprobColumns(
                    self._config, top_count(params.prompt_logprobs, self._config)
                )
                actual = self._token_ids[request.req_index, start + 1 : stop + 1]
                pieces.top.append(columns.gather(logits, actual))
            if params.prompt_logprob_token_ids is not None:
                rows = params.prompt_logprob_token_ids[start - first_wanted : stop - first_wanted]
                tokens = torch.tensor(rows, dtype=torch.int64, device=logits.device)
                chosen = scores_of(logits, tokens.clamp(min=0), self._config)
                pieces.chosen.append(chosen.masked_fill_(tokens < 0, -torch.inf))  # -1 pads a row
            del logits  # free them before the next slice is computed


def _starts(request: CachedRequest, tokens: int) -> range:
    """The first position of each slice of `ROWS_AT_ONCE` rows, in a chunk of `tokens` tokens."""
    # Position p predicts token p + 1, so the prompt's last position scores nothing.
    end = min(request.num_computed_tokens + tokens, request.prompt_len - 1)
    return range(
        max(request.num_computed_tokens, request.sampling_params.prompt_logprob_start or 0),
        end,
        ROWS_AT_ONCE,
    )


def _is_scoring(request: CachedRequest) -> bool:
    params = request.sampling_params
    if params.prompt_logprobs is None and params.prompt_logprob_token_ids is None:
        return False
    # A request that was preempted after its prefill has already returned its prompt logprobs.
    return request.num_computed_tokens < request.prompt_len == request.prefill_len
