"""Choosing each request's next token."""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from vllm.config import ModelConfig
from vllm.v1.core.sched.output import GrammarOutput
from vllm.v1.outputs import LogprobsTensors

from vllm_cann.model_runner.request_state import InputBatch
from vllm_cann.model_runner.sample.logits_processors import TokenHistory, apply_grammar
from vllm_cann.model_runner.sample.metadata import SamplingMetadata
from vllm_cann.ops import Backend, Graph

STEADY_STEPS = 16  # recording costs about what replaying saves in this many
MOST_GRAPHS = 128  # each takes a stream
MOST_RECORDED_LOGPROBS = 32  # a graph keeps its results' memory


class SamplerOutput(NamedTuple):
    packed: Tensor  # int32: the tokens, and then the bits of the peaks, so that one copy takes all
    logprobs: LogprobsTensors | None

    @property
    def tokens(self) -> Tensor:
        """Valid ids even where a peak is not finite, as the next step may read them."""
        return self.packed[0]

    @property
    def peaks(self) -> Tensor:
        """[1 or 2, samples]: the highest logit from the model, and after the rules if there are
        any. A token counts only if its peaks are finite. A NaN anywhere makes its peak NaN."""
        return self.packed[1:].view(torch.float32)


@dataclass
class _Recorded:
    graph: Graph
    hidden: Tensor
    samples: SamplerOutput
    tensors: list[Tensor]  # of the plan that it was recorded with
    plan: SamplingMetadata  # whose values those hold now

    def replay(self, plan: SamplingMetadata, hidden: Tensor) -> SamplerOutput:
        if plan is not self.plan:
            self.plan = plan
            for target, source in zip(self.tensors, plan.tensors, strict=True):
                target.copy_(source)
        self.hidden.copy_(hidden)
        self.graph.replay()
        return self.samples


class Sampler:
    """Penalties, log-probabilities and sorting take dozens of small operators. Where launches are
    costly, a form of plan that has been used for a while is recorded."""

    def __init__(
        self,
        config: ModelConfig,
        ops: Backend,
        compute_logits: Callable[[Tensor], Tensor],
        token_ids: Tensor,
        may_record: bool,
        data_rank: int,
    ) -> None:
        # Its own, as TP ranks must draw alike whatever else runs in their processes.
        self._random = np.random.default_rng([config.seed % 2**64, data_rank])
        self._config, self._ops, self._token_ids = config, ops, token_ids
        self._compute_logits, self._may_record = compute_logits, may_record
        self._is_masked: Tensor | None = None
        if config.masked_token_ids:
            is_masked = np.isin(np.arange(config.get_vocab_size()), config.masked_token_ids)
            self._is_masked = ops.to_device(is_masked, torch.bool)
        self._plan: SamplingMetadata | None = None
        self._eager_steps: Counter[Hashable] = Counter()  # by form
        self._assumes_the_worst = False
        self.graphs: dict[Hashable, _Recorded] = {}  # by form, the last used last

    def assume_the_worst(self) -> None:
        """To measure memory: read histories of full length, and record at once."""
        self._assumes_the_worst = True

    def prepare(self, batch: InputBatch) -> np.ndarray | None:
        """Plan for the batch, and return any random draws, to travel with the step's inputs."""
        if not len(batch.sampling):
            return None
        requests = batch.requests
        if not len(batch.sampled_requests) == len(batch.sampling) == len(requests):
            requests = [requests[at] for at in batch.sampled_requests.tolist()]
        if self._plan is None or self._plan.requests != requests:
            self._plan = SamplingMetadata(requests, self._config, self._ops)
        return self._plan.draws(batch.sampled_positions, self._random)

    def sample(
        self,
        hidden: Tensor,
        batch: InputBatch,
        targets: Tensor,
        draws: Tensor,
        grammar: GrammarOutput | None,
    ) -> SamplerOutput:
        """Sample from rows of hidden states, and store the ids at `targets`.

        It may replay a graph, which ends the life of other graphs' results.
        """
        plan, most = self._plan, self._config.max_model_len
        assert plan is not None
        reads_lengths = plan.rules and not self._assumes_the_worst  # only rules read histories
        longest = int(batch.seq_lens[batch.sampling].max()) if reads_lengths else most
        is_small = plan.columns is None or plan.columns.top <= MOST_RECORDED_LOGPROBS
        if not (self._may_record and plan.is_elaborate and is_small and grammar is None):
            return self._run(
                plan, TokenHistory(self._token_ids, targets, longest), draws, grammar, hidden
            )

        longest = min(most, max(256, 2 ** longest.bit_length()))  # so that a graph serves for long
        run = partial(self._run, plan, TokenHistory(self._token_ids, targets, longest), draws, None)
        form = plan.form, longest if plan.rules else None
        recorded = self.graphs.pop(form, None)
        if recorded is None:
            if not self._has_earned_a_graph(form):
                return run(hidden)
            recorded = self._record(plan, run, hidden.clone())
            if len(self.graphs) >= MOST_GRAPHS:  # now, as recording has left the device idle
                del self.graphs[next(iter(self.graphs))]
        self.graphs[form] = recorded
        return recorded.replay(plan, hidden)

    def _has_earned_a_graph(self, form: Hashable) -> bool:
        if len(self._eager_steps) > 32 * MOST_GRAPHS:  # clients choose the forms
            self._eager_steps.clear()
        self._eager_steps[form] += 1
        if self._eager_steps[form] <= STEADY_STEPS and not self._assumes_the_worst:
            return False
        del self._eager_steps[form]
        return True

    def _record(
        self, plan: SamplingMetadata, run: Callable[[Tensor], SamplerOutput], hidden: Tensor
    ) -> _Recorded:
        runs = []

        def tokens() -> Tensor:
            runs.append(run(hidden))
            return runs[-1].tokens

        return _Recorded(self._ops.capture_quickly(tokens), hidden, runs[-1], plan.tensors, plan)

    def _run(
        self,
        plan: SamplingMetadata,
        history: TokenHistory,
        draws: Tensor,
        grammar: GrammarOutput | None,
        hidden: Tensor,
    ) -> SamplerOutput:
        logits = self._compute_logits(hidden).float()
        peaks = [logits.amax(1)]
        if self._is_masked is not None:
            logits.masked_fill_(self._is_masked[: logits.shape[1]], -torch.inf)
        if grammar is not None:
            apply_grammar(self._ops, logits, plan.requests, grammar)
        wants_raw = plan.columns is not None and self._config.logprobs_mode.startswith("raw")
        raw = logits.clone() if wants_raw else None
        for rule in plan.rules:
            rule(logits, history)
        plan.apply_temperature(logits)
        if plan.rules or grammar is not None or self._is_masked is not None:
            peaks.append(logits.amax(1))
        logits = plan.narrow(logits)
        tokens = plan.choose(logits, draws).int()
        self._token_ids.view(-1).index_copy_(0, history.ends, tokens)
        packed = torch.stack([tokens, *(peak.view(torch.int32) for peak in peaks)])

        if plan.columns is None:
            return SamplerOutput(packed, None)
        return SamplerOutput(packed, plan.columns.gather(logits if raw is None else raw, tokens))
