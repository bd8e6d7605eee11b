"""Log-probabilities in vLLM's form: the chosen token first, then the others asked for."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from vllm.config import ModelConfig
from vllm.sampling_params import SamplingParams
from vllm.v1.outputs import LogprobsTensors

from vllm_cann.ops import Backend
from vllm_cann.ops.counting import count_true


def scores_of(logits: Tensor, tokens: Tensor, config: ModelConfig) -> Tensor:
    """The logits or logprobs of `tokens` in each row, as `--logprobs-mode` selects."""
    return _normalized(logits.gather(1, tokens), logits, config)


def _normalized(scores: Tensor, logits: Tensor, config: ModelConfig) -> Tensor:
    if config.logprobs_mode.endswith("logits"):
        return scores
    total = logits.logsumexp(1, keepdim=True)
    # Report NaN for a row with an infinite logit, instead of -inf for its other tokens.
    return scores - total.masked_fill_(total == torch.inf, torch.nan)


def top_count(asked: int | None, config: ModelConfig) -> int:
    vocab_size = config.get_vocab_size()
    return vocab_size if asked == -1 else min(asked or 0, vocab_size)


@dataclass(frozen=True)
class LogprobColumns:
    """The tokens whose logprobs are reported in addition to the chosen token's."""

    config: ModelConfig
    top: int
    named: Tensor | None = None  # [rows, top]: `logprob_token_ids`, or -1 to take the top token

    @classmethod
    def for_samples(
        cls, params: Sequence[SamplingParams], config: ModelConfig, ops: Backend
    ) -> "LogprobColumns":
        named = [p.logprob_token_ids or [] for p in params]
        asked = max(max(top_count(p.logprobs, config) for p in params), *map(len, named))
        if not any(named):
            return cls(config, asked)
        padded = [ids + [-1] * (asked - len(ids)) for ids in named]
        return cls(config, asked, ops.to_device(padded, torch.int32))

    def gather(self, logits: Tensor, chosen: Tensor) -> LogprobsTensors:
        chosen = chosen[:, None]
        own = logits.gather(1, chosen.long())
        # Use the values of topk: the 310P would gather that many on its AI CPU.
        values, others = logits.topk(min(self.top, logits.shape[1]))
        others = others.int()
        if self.named is not None:
            others = torch.nn.functional.pad(others, (0, self.top - others.shape[1]))
            others = others.where(self.named < 0, self.named)
            values = logits.gather(1, others.long())
        tokens = torch.cat((chosen.int(), others), dim=1)
        scores = _normalized(torch.cat((own, values), dim=1), logits, self.config)
        return LogprobsTensors(tokens, scores, count_true(logits >= own))
