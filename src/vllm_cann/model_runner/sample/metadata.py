"""The sampling parameters of a batch, on the device."""

from collections.abc import Hashable, Iterator
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from vllm.config import ModelConfig

from vllm_cann.model_runner.request_state import CachedRequest
from vllm_cann.model_runner.sample.logits_processors import build_logits_processors
from vllm_cann.model_runner.sample.logprobs import LogprobColumns
from vllm_cann.model_runner.sample.param_arrays import records_of
from vllm_cann.ops import Backend


class SamplingMetadata:
    """The sampling parameters of a list of requests, as device tensors.

    The sampler reuses it until the list changes, so a steady decode step uploads no parameters.
    """

    def __init__(self, requests: list[CachedRequest], config: ModelConfig, ops: Backend) -> None:
        self.requests = requests
        self._ops = ops
        records = records_of(requests, vocab_size := config.get_vocab_size())
        processed_rows = np.flatnonzero(records["has_processors"]).tolist()
        self.processors = build_logits_processors(
            {row: requests[row] for row in processed_rows}, ops
        )
        self.columns: LogprobColumns | None = None
        if records["has_logprobs"].any():
            self.columns = LogprobColumns.for_samples(
                [r.sampling_params for r in requests], config, ops
            )

        def unless_all(neutral: float, name: str, dtype: torch.dtype) -> Tensor | None:
            values = records[name].copy()  # torch rejects a record array's strides
            return None if (values == neutral).all() else ops.to_device(values, dtype)

        self._all_greedy = bool(records["is_greedy"].all())
        self._greedy = unless_all(False, "is_greedy", torch.bool)
        self._temperature = unless_all(1, "temperature", torch.float32)
        self._min_p = unless_all(0, "min_p", torch.float32)
        self._top_k = unless_all(vocab_size, "top_k", torch.int32)
        self._seeded = np.flatnonzero(records["is_seeded"])
        self._seeds = records["seed"][self._seeded]
        self._top_p = unless_all(1, "top_p", torch.float32)

    @cached_property
    def tensors(self) -> list[Tensor]:
        return [leaf for _, leaf in self._leaves() if isinstance(leaf, Tensor)]

    @cached_property
    def graph_key(self) -> Hashable:
        """The key of a sampler graph.

        Two objects with the same key launch the same operators, and differ only in the values of
        their tensors.
        """
        return len(self.requests), *(
            (place, leaf.shape if isinstance(leaf, Tensor) else leaf)
            for place, leaf in self._leaves()
            if isinstance(leaf, Tensor | int)
        )

    def _leaves(self) -> Iterator[tuple[object, object]]:
        for part in filter(None, (self, self.columns, *self.processors)):
            for name, value in list(vars(part).items()):
                if name not in ("requests", "tensors", "graph_key"):
                    yield from (((type(part), name), leaf) for leaf in tree_leaves(value))

    def apply_temperature(self, logits: Tensor) -> None:
        if self._temperature is not None:
            logits /= self._temperature[:, None]

    def narrow(self, logits: Tensor) -> Tensor:
        """Apply min-p, top-k and top-p. Each row keeps at least its most likely token."""
        if self._min_p is not None:
            floor = logits.amax(1) + self._min_p.log()
            logits.masked_fill_(logits < floor[:, None], -torch.inf)
        if self._top_k is not None or self._top_p is not None:
            logits = self._ops.top_k_top_p(logits, self._top_k, self._top_p)
        return logits

    def draws(self, lengths: np.ndarray, random: np.random.Generator) -> np.ndarray | None:
        """One uniform random number in (0, 1] for each sample, or None if all are greedy."""
        if self._all_greedy:
            return None
        draws = random.random(len(lengths), np.float32)
        if len(self._seeded):
            draws[self._seeded] = _seeded_draws(self._seeds, lengths[self._seeded])
        draws[:] = 1 - draws
        return draws

    def choose(self, logits: Tensor, draws: Tensor) -> Tensor:
        if self._all_greedy:
            return self._ops.argmax(logits)
        tokens = self._ops.sample(logits, draws)
        if self._greedy is None:
            return tokens
        return self._ops.argmax(logits).to(tokens.dtype).where(self._greedy, tokens)


def _seeded_draws(seeds: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Hash each seed and position to a number in [0, 1).

    There is no generator state, so a seeded request's draws do not depend on how it is scheduled.
    """
    bits = seeds * 0x9E3779B97F4A7C15 + positions.astype(np.uint64) * 0xD1B54A32D192ED03
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):  # SplitMix64
        bits = (bits ^ bits >> shift) * factor
    draws: np.ndarray = (bits >> 40) * 2.0**-24
    return draws
