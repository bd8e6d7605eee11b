"""Running the LM head: computing prompt logprobs, and selecting the rows to sample from."""

from typing import Any, NamedTuple

from torch import Tensor
from vllm.config import ModelConfig

from vllm_cann.distributed.dp_sync import DPSyncState
from vllm_cann.distributed.finegrained_tp import FineGrainedTPLMHead
from vllm_cann.model_runner.input_buffers import InputBuffers
from vllm_cann.model_runner.request_state import InputBatch
from vllm_cann.model_runner.sample.prompt_logprobs import (
    ROWS_AT_ONCE,
    PromptLogprobs,
    PromptLogprobsOutput,
)


class LMHeadOutput(NamedTuple):
    prompts: PromptLogprobsOutput
    sampled: Tensor  # the argument for `LMHeadRunner.logits`


class LMHeadRunner:
    """The LM head's part in a step.

    The sampler calls `logits` itself, so that sampler graphs include the LM head's matmul.
    """

    def __init__(
        self, config: ModelConfig, model: Any, token_ids: Tensor, buffers: InputBuffers
    ) -> None:
        self._model = model
        self._buffers = buffers
        self._prompts = PromptLogprobs(config, model.compute_logits, token_ids)
        self.logits = model.compute_logits

    def extend_dp_state(self, dp_state: DPSyncState, batch: InputBatch) -> DPSyncState:
        return dp_state

    def early(
        self, batch: InputBatch, hidden: Tensor, dp_state: DPSyncState
    ) -> LMHeadOutput | None:
        """Like `rows`, if the LM head must run right after the model. Otherwise None."""
        return None

    def rows(self, batch: InputBatch, hidden: Tensor) -> LMHeadOutput:
        """Compute the prompt logprobs, and gather the hidden states to sample from."""
        prompts = self._prompts.score(hidden, batch)
        count = len(batch.sampled_tokens)
        if count in (0, batch.num_tokens):
            return LMHeadOutput(prompts, hidden[:count])
        return LMHeadOutput(prompts, hidden.index_select(0, self._buffers.for_sampler(count)[0]))


class _FineGrainedTPLMHeadRunner(LMHeadRunner):
    """The runner of an LM head that is sharded across DP ranks.

    Every call of the head is a collective. Idle ranks must join it but never sample, so the head
    runs in `early`.
    """

    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        self.logits = lambda logits: logits

    def extend_dp_state(self, dp_state: DPSyncState, batch: InputBatch) -> DPSyncState:
        rounds = self._prompts.rounds(batch)
        return dp_state._replace(sampled_rows=len(batch.sampled_tokens), scoring_rounds=rounds)

    def early(self, batch: InputBatch, hidden: Tensor, dp_state: DPSyncState) -> LMHeadOutput:
        self._model.lm_head.rows = ROWS_AT_ONCE
        prompts, sampled = self.rows(batch, hidden)
        for _ in range(dp_state.scoring_rounds - self._prompts.rounds(batch)):
            self._model.compute_logits(hidden[:1])
        if dp_state.sampled_rows:
            self._model.lm_head.rows = dp_state.sampled_rows
            sampled = self._model.compute_logits(sampled if len(sampled) else hidden[:1])
        return LMHeadOutput(prompts, sampled)


def create_lm_head_runner(
    config: ModelConfig, model: Any, token_ids: Tensor, buffers: InputBuffers
) -> LMHeadRunner:
    is_sharded = (
        isinstance(head := getattr(model, "lm_head", None), FineGrainedTPLMHead) and head.part
    )
    return (_FineGrainedTPLMHeadRunner if is_sharded else LMHeadRunner)(
        config, model, token_ids, buffers
    )
