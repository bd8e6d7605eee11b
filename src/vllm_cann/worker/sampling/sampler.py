"""Choosing each request's next token."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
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


class Samples(NamedTuple):
    tokens: Tensor
    logprobs: LogprobsTensors | None


class Sampler:
    def __init__(self, config: ModelConfig, ops: Backend, token_ids: Tensor) -> None:
        self._config, self._ops, self._token_ids = config, ops, token_ids
        masked = config.masked_token_ids
        self._masked = torch.tensor(masked, device=ops.device) if masked else None
        self._plan: _Plan | None = None

    def prepare(self, batch: Batch) -> np.ndarray | None:
        """Plan for the batch, and return any random draws, to travel with the step's inputs."""
        if not len(batch.sampling):
            return None
        requests = [batch.requests[at] for at in batch.sampling.tolist()]
        if self._plan is None or self._plan.requests != requests:
            self._plan = _Plan(requests, self._config, self._ops)
        return self._plan.draws(batch.lengths[batch.sampling])

    def sample(
        self,
        logits: Tensor,
        batch: Batch,
        targets: Tensor,
        draws: Tensor,
        grammar: GrammarOutput | None,
    ) -> Samples:
        """Sample from rows of logits, which it overwrites, and store the ids at `targets`."""
        plan = self._plan
        assert plan is not None
        logits = logits.float()
        if self._masked is not None:
            logits.index_fill_(1, self._masked, -torch.inf)
        if grammar is not None:
            apply_grammar(logits, plan.requests, grammar)
        wants_raw = plan.columns is not None and self._config.logprobs_mode.startswith("raw")
        raw = logits.clone() if wants_raw else None
        for rule in plan.rules:
            rule(
                logits, History(self._token_ids, targets, int(batch.lengths[batch.sampling].max()))
            )
        logits = plan.narrow(logits)
        tokens = plan.choose(logits, draws)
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
            on_device = torch.empty(len(values), dtype=dtype, device=ops.device)
            ops.upload(torch.tensor(values, dtype=dtype), on_device)
            return on_device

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
        self._largest_k = max(top_k)
        self._seeded = np.flatnonzero([p.seed is not None for p in params])
        self._seeds = np.array([p.seed % 2**64 for p in params if p.seed is not None], np.uint64)
        self._top_p = unless_all(1, [p.top_p for p in params], torch.float32)

    def narrow(self, logits: Tensor) -> Tensor:
        if self._temperature is not None:
            logits /= self._temperature[:, None]
        if self._min_p is not None:
            floor = logits.amax(1) + self._min_p.log()
            logits.masked_fill_(logits < floor[:, None], -torch.inf)
        if self._top_k is not None or self._top_p is not None:
            logits = self._ops.top_k_top_p(logits, self._top_k, self._top_p, self._largest_k)
        return logits

    def draws(self, lengths: np.ndarray) -> np.ndarray | None:
        if self._all_greedy:
            return None
        draws: np.ndarray = torch.rand(len(lengths)).numpy()
        if len(self._seeded):
            draws[self._seeded] = _seeded_draws(self._seeds, lengths[self._seeded])
        return 1 - draws

    def choose(self, logits: Tensor, draws: Tensor) -> Tensor:
        if self._all_greedy:
            return self._ops.argmax(logits)
        tokens = self._ops.sample(logits, draws)
        if self._greedy is None:
            return tokens
        return self._ops.argmax(logits).to(tokens.dtype).where(self._greedy, tokens)


def _seeded_draws(seeds: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """In [0, 1). With no generator to keep, a seeded request ignores how it is scheduled."""
    bits = seeds * 0x9E3779B97F4A7C15 + positions.astype(np.uint64) * 0xD1B54A32D192ED03
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):  # SplitMix64
        bits = (bits ^ bits >> shift) * factor
    draws: np.ndarray = (bits >> 40) * 2.0**-24
    return draws
