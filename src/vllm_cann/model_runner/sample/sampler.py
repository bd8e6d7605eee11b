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

STEADY_STEPS = 16  # a capture costs about as much as replaying saves in this many steps
MAX_GRAPHS = 128  # each graph takes a device stream
MAX_CAPTURED_LOGPROBS = 32  # a graph keeps its outputs allocated


class SamplerOutput(NamedTuple):
    """The sampled tokens and their logprobs, on the device."""

    packed: Tensor  # int32 rows: the tokens, then the bits of `peaks`, downloaded in one copy
    logprobs: LogprobsTensors | None

    @property
    def tokens(self) -> Tensor:
        """The token ids.

        They are valid even for a failed sample, as the next step may read them.
        """
        return self.packed[0]

    @property
    def peaks(self) -> Tensor:
        """The maximum logit of each sample, [1 or 2, samples].

        The first row is of the model's logits. The second, if present, is after masks and logits
        processors. A sample has failed unless its peaks are finite; any NaN logit makes its peak
        NaN.
        """
        return self.packed[1:].view(torch.float32)


@dataclass
class _SamplerGraph:
    """A captured sampler graph, with its input and output tensors."""

    graph: Graph
    hidden: Tensor
    samples: SamplerOutput
    tensors: list[Tensor]  # the parameter tensors that the graph reads
    metadata: SamplingMetadata  # the metadata whose values are in `tensors` now

    def replay(self, metadata: SamplingMetadata, hidden: Tensor) -> SamplerOutput:
        if metadata is not self.metadata:
            self.metadata = metadata
            for target, source in zip(self.tensors, metadata.tensors, strict=True):
                target.copy_(source)
        self.hidden.copy_(hidden)
        self.graph.replay()
        return self.samples


class Sampler:
    """The sampler, which turns hidden states into token ids on the device.

    Sampling takes from five to dozens of small operators. On a device where launches are costly,
    the sampler captures a graph for each `SamplingMetadata.graph_key` that has been used for
    `STEADY_STEPS` steps.
    """

    def __init__(
        self,
        config: ModelConfig,
        ops: Backend,
        compute_logits: Callable[[Tensor], Tensor],
        token_ids: Tensor,
        may_capture: bool,
        dp_rank: int,
    ) -> None:
        # A private generator, so that TP ranks draw the same numbers whatever else their processes
        # do.
        self._random = np.random.default_rng([config.seed % 2**64, dp_rank])
        self._config = config
        self._ops = ops
        self._token_ids = token_ids
        self._compute_logits = compute_logits
        self._may_capture = may_capture
        self._is_masked: Tensor | None = None
        if config.masked_token_ids:
            is_masked = np.isin(np.arange(config.get_vocab_size()), config.masked_token_ids)
            self._is_masked = ops.to_device(is_masked, torch.bool)
        self._metadata: SamplingMetadata | None = None
        self._eager_steps: Counter[Hashable] = Counter()  # by graph key
        self._assumes_the_worst = False
        self._graph_input: Tensor | None = None
        self.max_graphs = MAX_GRAPHS
        self.graphs: dict[Hashable, _SamplerGraph] = {}  # least recently used first

    def assume_the_worst(self) -> None:
        """For the profile run: read token histories of full length, and capture on first use."""
        self._assumes_the_worst = True

    def prepare(self, batch: InputBatch) -> np.ndarray | None:
        """Update the sampling metadata, and return the random draws to upload with the inputs."""
        if not len(batch.sampling):
            return None
        requests = batch.requests
        if not len(batch.sampled_requests) == len(batch.sampling) == len(requests):
            requests = [requests[at] for at in batch.sampled_requests.tolist()]
        if self._metadata is None or self._metadata.requests != requests:
            self._metadata = SamplingMetadata(requests, self._config, self._ops)
        return self._metadata.draws(batch.sampled_positions, self._random)

    def sample(
        self,
        hidden: Tensor,
        batch: InputBatch,
        targets: Tensor,
        draws: Tensor,
        grammar: GrammarOutput | None,
    ) -> SamplerOutput:
        """Sample from rows of hidden states, and store the ids at `targets` in `token_ids`.

        This may replay a graph, which invalidates the outputs of other graphs.
        """
        metadata = self._metadata
        max_model_len = self._config.max_model_len
        assert metadata is not None
        # Only logits processors read the token history.
        reads_lengths = metadata.processors and not self._assumes_the_worst
        longest = int(batch.seq_lens[batch.sampling].max()) if reads_lengths else max_model_len
        is_small = metadata.columns is None or metadata.columns.top <= MAX_CAPTURED_LOGPROBS
        if not (self._may_capture and is_small and grammar is None):
            return self._run(
                metadata, TokenHistory(self._token_ids, targets, longest), draws, grammar, hidden
            )

        # Round the length up, so that one graph serves many steps.
        longest = min(max_model_len, max(256, 2 ** longest.bit_length()))
        run = partial(
            self._run, metadata, TokenHistory(self._token_ids, targets, longest), draws, None
        )
        key = metadata.graph_key, longest if metadata.processors else None
        captured = self.graphs.pop(key, None)
        if captured is None:
            if not self._should_capture(key):
                return run(hidden)
            captured = self._capture(metadata, run, self._as_graph_input(hidden))
            # Evict now, while the capture has left the device idle.
            if len(self.graphs) >= self.max_graphs:
                del self.graphs[next(iter(self.graphs))]
        self.graphs[key] = captured
        return captured.replay(metadata, hidden)

    def _should_capture(self, key: Hashable) -> bool:
        if len(self._eager_steps) > 32 * MAX_GRAPHS:  # clients can create any number of keys
            self._eager_steps.clear()
        self._eager_steps[key] += 1
        if self._eager_steps[key] <= STEADY_STEPS and not self._assumes_the_worst:
            return False
        del self._eager_steps[key]
        return True

    def _as_graph_input(self, hidden: Tensor) -> Tensor:
        """A copy of `hidden` in a buffer that graphs share. The buffer grows by doubling."""
        if self._graph_input is None or len(self._graph_input) < len(hidden):
            rows = 2 ** (len(hidden) - 1).bit_length()
            self._graph_input = hidden.new_empty(rows, *hidden.shape[1:])
        return self._graph_input[: len(hidden)].copy_(hidden)

    def _capture(
        self, metadata: SamplingMetadata, run: Callable[[Tensor], SamplerOutput], hidden: Tensor
    ) -> _SamplerGraph:
        runs = []

        def tokens() -> Tensor:
            runs.append(run(hidden))
            return runs[-1].tokens

        return _SamplerGraph(
            self._ops.capture_quickly(tokens), hidden, runs[-1], metadata.tensors, metadata
        )

    def _run(
        self,
        metadata: SamplingMetadata,
        history: TokenHistory,
        draws: Tensor,
        grammar: GrammarOutput | None,
        hidden: Tensor,
    ) -> SamplerOutput:
        logits = self._compute_logits(hidden).float()
        if not logits.is_cpu:
            # A padded vocabulary leaves gaps between the rows. Each kernel would copy them out.
            logits = logits.contiguous()
        is_filtered = metadata.processors or grammar is not None or self._is_masked is not None
        packed = logits.new_empty(3 if is_filtered else 2, len(logits))
        torch.amax(logits, 1, out=packed[1])
        if self._is_masked is not None:
            logits.masked_fill_(self._is_masked[: logits.shape[1]], -torch.inf)
        if grammar is not None:
            apply_grammar(self._ops, logits, metadata.requests, grammar)
        wants_raw = metadata.columns is not None and self._config.logprobs_mode.startswith("raw")
        raw = logits.clone() if wants_raw else None
        for processor in metadata.processors:
            processor(logits, history)
        metadata.apply_temperature(logits)
        if is_filtered:
            torch.amax(logits, 1, out=packed[2])
        logits = metadata.narrow(logits)
        packed = packed.view(torch.int32)
        tokens = packed[0].copy_(metadata.choose(logits, draws))
        self._token_ids.view(-1).index_copy_(0, history.ends, tokens)

        if metadata.columns is None:
            return SamplerOutput(packed, None)
        return SamplerOutput(
            packed, metadata.columns.gather(logits if raw is None else raw, tokens)
        )
