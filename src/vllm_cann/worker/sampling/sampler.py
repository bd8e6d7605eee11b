"""Choosing each request's next token."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from vllm.config import ModelConfig
from vllm.sampling_params import SamplingType
from vllm.v1.core.sched.output import GrammarOutput
from vllm.v1.outputs import LogprobsTensors

from vllm_cann.ops import Backend
from vllm_cann.worker.requests import Batch, Request
from vllm_cann.worker.sampling.logprobs import LogprobColumns
from vllm_cann.worker.sampling.rules import History, apply_grammar, rules_for


@dataclass(frozen=True)
class Samples:
    tokens: Tensor
    logprobs: LogprobsTensors | None


class Sampler:
    def __init__(self, config: ModelConfig, ops: Backend, token_ids: Tensor) -> None:
        self._config, self._ops, self._token_ids = config, ops, token_ids
        masked = config.masked_token_ids
        self._masked = torch.tensor(masked, device=ops.device) if masked else None
        self._plan: _Plan | None = None

    def sample(
        self, logits: Tensor, batch: Batch, targets: Tensor, grammar: GrammarOutput | None
    ) -> Samples:
        """Sample from rows of logits, which it overwrites, and store the ids at `targets`."""
        requests = [batch.requests[at] for at in batch.sampling.tolist()]
        if self._plan is None or self._plan.requests != requests:
            self._plan = _Plan(requests, self._config, self._ops)
        plan, lengths = self._plan, batch.lengths[batch.sampling].tolist()

        logits = logits.float()
        if self._masked is not None:
            logits.index_fill_(1, self._masked, -torch.inf)
        if grammar is not None:
            apply_grammar(logits, requests, grammar)
        wants_raw = plan.columns is not None and self._config.logprobs_mode.startswith("raw")
        raw = logits.clone() if wants_raw else None
        for rule in plan.rules:
            rule(logits, History(self._token_ids, targets, max(lengths)))
        logits = plan.narrow(logits)
        tokens = plan.draw(logits, lengths)
        self._token_ids.view(-1).index_copy_(0, targets, tokens.int())

        if plan.columns is None:
            return Samples(tokens, None)
        return Samples(tokens, plan.columns.gather(logits if raw is None else raw, tokens))


class _Plan:
    """The parameters of a set of requests as device tensors. It is kept while the set stays the
    same, so a steady decode step sends nothing to the device for sampling."""

    def __init__(self, requests: list[Request], config: ModelConfig, ops: Backend) -> None:
        self.requests, self._ops = requests, ops
        params, vocabulary = [request.params for request in requests], config.get_vocab_size()
        self.rules = rules_for(requests, ops.device)
        self.columns = LogprobColumns.for_samples(params, config, ops.device)

        def unless_all(
            neutral: float, values: Sequence[float], dtype: torch.dtype
        ) -> Tensor | None:
            if all(value == neutral for value in values):
                return None
            return torch.tensor(values, dtype=dtype, device=ops.device)

        greedy = [p.sampling_type == SamplingType.GREEDY for p in params]
        temperatures = [
            1 if flag else p.temperature for flag, p in zip(greedy, params, strict=True)
        ]
        top_k = [min(p.top_k, vocabulary) if p.top_k > 0 else vocabulary for p in params]
        self._all_greedy = all(greedy)
        self._greedy = unless_all(False, greedy, torch.bool)
        self._temperature = unless_all(1, temperatures, torch.float32)
        self._min_p = unless_all(0, [p.min_p for p in params], torch.float32)
        self._top_k = unless_all(vocabulary, top_k, torch.int32)
        self._top_p = unless_all(1, [p.top_p for p in params], torch.float32)

    def narrow(self, logits: Tensor) -> Tensor:
        if self._temperature is not None:
            logits /= self._temperature[:, None]
        if self._min_p is not None:
            floor = logits.amax(1) + self._min_p.log()
            logits.masked_fill_(logits < floor[:, None], -torch.inf)
        if self._top_k is not None or self._top_p is not None:
            logits = self._ops.top_k_top_p(logits, self._top_k, self._top_p)
        return logits

    def draw(self, logits: Tensor, lengths: list[int]) -> Tensor:
        if self._all_greedy:
            return self._ops.argmax(logits)
        seeds = [_step_seed(r.params.seed, n) for r, n in zip(self.requests, lengths, strict=True)]
        tokens = self._ops.sample(logits, seeds)
        return (
            tokens if self._greedy is None else self._ops.argmax(logits).where(self._greedy, tokens)
        )


def _step_seed(seed: int | None, position: int) -> int | None:
    """With no generator to keep, a seeded request is the same however it is scheduled."""
    if seed is None:
        return None
    return (seed * 0x9E3779B97F4A7C15 + position * 0xD1B54A32D192ED03) % 2**64
