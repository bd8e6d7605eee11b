"""What a set of requests asks of the sampler."""

from collections.abc import Hashable, Iterator
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from vllm.config import ModelConfig

from vllm_cann.model_runner.request_state import CachedRequest
from vllm_cann.model_runner.sample.logits_processors import rules_for
from vllm_cann.model_runner.sample.logprobs import LogprobColumns
from vllm_cann.model_runner.sample.param_arrays import records_of
from vllm_cann.ops import Backend


class SamplingMetadata:
    """The parameters of a set of requests as device tensors. It is kept while the set stays the
    same, so a steady decode step sends nothing to the device for sampling."""

    def __init__(self, requests: list[CachedRequest], config: ModelConfig, ops: Backend) -> None:
        self.requests, self._ops = requests, ops
        records = records_of(requests, vocabulary := config.get_vocab_size())
        ruled = np.flatnonzero(records["has_rules"]).tolist()
        self.rules = rules_for({row: requests[row] for row in ruled}, ops)
        self.columns: LogprobColumns | None = None
        if records["has_logprobs"].any():
            self.columns = LogprobColumns.for_samples(
                [r.sampling_params for r in requests], config, ops
            )

        def unless_all(neutral: float, name: str, dtype: torch.dtype) -> Tensor | None:
            values = records[name].copy()  # torch takes no odd strides
            return None if (values == neutral).all() else ops.to_device(values, dtype)

        self._all_greedy = bool(records["is_greedy"].all())
        self._greedy = unless_all(False, "is_greedy", torch.bool)
        self._temperature = unless_all(1, "temperature", torch.float32)
        self._min_p = unless_all(0, "min_p", torch.float32)
        self._top_k = unless_all(vocabulary, "top_k", torch.int32)
        # Rounded up, for fewer forms.
        self._largest_k = 2 ** (int(records["top_k"].max()) - 1).bit_length()
        self._seeded = np.flatnonzero(records["is_seeded"])
        self._seeds = records["seed"][self._seeded]
        self._top_p = unless_all(1, "top_p", torch.float32)

    @property
    def is_elaborate(self) -> bool:
        """Whether it takes more than a handful of operators."""
        limits = self._min_p, self._top_k, self._top_p
        return bool(self.rules or self.columns) or any(limit is not None for limit in limits)

    @cached_property
    def tensors(self) -> list[Tensor]:
        return [leaf for _, leaf in self._leaves() if isinstance(leaf, Tensor)]

    @cached_property
    def form(self) -> Hashable:
        """Plans of one form make the same calls, and differ only in what their tensors hold."""
        return len(self.requests), *(
            (place, leaf.shape if isinstance(leaf, Tensor) else leaf)
            for place, leaf in self._leaves()
            if isinstance(leaf, Tensor | int)
        )

    def _leaves(self) -> Iterator[tuple[object, object]]:
        for part in filter(None, (self, self.columns, *self.rules)):
            for name, value in list(vars(part).items()):
                if name not in ("requests", "tensors", "form"):
                    yield from (((type(part), name), leaf) for leaf in tree_leaves(value))

    def apply_temperature(self, logits: Tensor) -> None:
        if self._temperature is not None:
            logits /= self._temperature[:, None]

    def narrow(self, logits: Tensor) -> Tensor:
        """Each row keeps at least its highest token."""
        if self._min_p is not None:
            floor = logits.amax(1) + self._min_p.log()
            logits.masked_fill_(logits < floor[:, None], -torch.inf)
        if self._top_k is not None or self._top_p is not None:
            logits = self._ops.top_k_top_p(logits, self._top_k, self._top_p, self._largest_k)
        return logits

    def draws(self, lengths: np.ndarray, random: np.random.Generator) -> np.ndarray | None:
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
    """In [0, 1). With no generator to keep, a seeded request ignores how it is scheduled."""
    bits = seeds * 0x9E3779B97F4A7C15 + positions.astype(np.uint64) * 0xD1B54A32D192ED03
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):  # SplitMix64
        bits = (bits ^ bits >> shift) * factor
    draws: np.ndarray = (bits >> 40) * 2.0**-24
    return draws
