"""From a step's hidden states to its prompts' scores, and to the rows that are sampled."""

from typing import Any, NamedTuple

from torch import Tensor
from vllm.config import ModelConfig

from vllm_cann.parallel.layers import SharedHead
from vllm_cann.parallel.passes import Needs
from vllm_cann.worker.inputs import InputBuffers
from vllm_cann.worker.requests import Batch
from vllm_cann.worker.sampling.prompts import ROWS_AT_ONCE, PromptScorer, PromptScores


class Rows(NamedTuple):
    prompts: PromptScores
    sampled: Tensor  # what `Head.logits` takes


class Head:
    """The sampler computes the logits, so that its graphs hold the product too."""

    def __init__(
        self, config: ModelConfig, model: Any, token_ids: Tensor, buffers: InputBuffers
    ) -> None:
        self._model, self._buffers = model, buffers
        self._prompts = PromptScorer(config, model.compute_logits, token_ids)
        self.logits = model.compute_logits

    def with_needs(self, needs: Needs, batch: Batch) -> Needs:
        return needs

    def early(self, batch: Batch, hidden: Tensor, agreed: Needs) -> Rows | None:
        """The rows, if they must be made straight after the model has run."""
        return None

    def rows(self, batch: Batch, hidden: Tensor) -> Rows:
        prompts, count = self._prompts.score(hidden, batch), len(batch.sampled_tokens)
        if count in (0, batch.token_count):
            return Rows(prompts, hidden[:count])
        return Rows(prompts, hidden.index_select(0, self._buffers.for_sampler(count)[0]))


class _HeadOfSeveralRanks(Head):
    """Each call is a collective of DP ranks, which idle ones must join but never sample."""

    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        self.logits = lambda logits: logits

    def with_needs(self, needs: Needs, batch: Batch) -> Needs:
        rounds = self._prompts.rounds(batch)
        return needs._replace(sampled_rows=len(batch.sampled_tokens), scoring_rounds=rounds)

    def early(self, batch: Batch, hidden: Tensor, agreed: Needs) -> Rows:
        self._model.lm_head.rows = ROWS_AT_ONCE
        prompts, sampled = self.rows(batch, hidden)
        for _ in range(agreed.scoring_rounds - self._prompts.rounds(batch)):
            self._model.compute_logits(hidden[:1])
        if agreed.sampled_rows:
            self._model.lm_head.rows = agreed.sampled_rows
            sampled = self._model.compute_logits(sampled if len(sampled) else hidden[:1])
        return Rows(prompts, sampled)


def head_for(config: ModelConfig, model: Any, token_ids: Tensor, buffers: InputBuffers) -> Head:
    is_shared = isinstance(head := getattr(model, "lm_head", None), SharedHead) and head.part
    return (_HeadOfSeveralRanks if is_shared else Head)(config, model, token_ids, buffers)
