"""LoRA as plain matmuls, which every chip has.

A layer's slots are concatenated into one adapter of their summed rank. Tokens with mixed adapters
are multiplied by all of it, and between the two matmuls each token's values for the other slots are
zeroed. That takes three launches for any mix, reads each weight once, and can be captured. A long
run of tokens with the same adapter uses only that slot.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from vllm_cann.backends.ascend.context import AscendContext
from vllm_cann.backends.ascend.formats import TILE
from vllm_cann.ops.lora import (
    LoRAMapping,
    LoRAOps,
    LoRAWeights,
    StackedLoRAShape,
    StackedLoRAWeights,
)

LONG_RUN = 128  # tokens; below about this many, a matmul is memory-bound


def _spans(mapping: LoRAMapping) -> list[tuple[slice, int | None]]:
    """Each long run of tokens with its slot, and the spans between runs with None.

    Spans in which no token has an adapter are left out.
    """
    slots = mapping.host_slots
    edges = np.r_[0, np.flatnonzero(np.diff(slots)) + 1, len(slots)]
    is_long = np.diff(edges) >= LONG_RUN
    cuts = edges[np.r_[True, is_long[:-1] | is_long[1:], True]].tolist()
    spans = []
    for tokens in map(slice, cuts, cuts[1:]):
        if (slot := int(slots[tokens].max())) >= 0:
            spans.append((tokens, slot if slots[tokens].min() == slot else None))
    return spans


def _other_slots_mask(mapping: LoRAMapping) -> Tensor:
    """A mask, [tokens, slots, 1], that is true for every slot but the token's own."""
    slots = mapping.slots
    numbers = torch.arange(mapping.slot_count, dtype=slots.dtype, device=slots.device)
    return slots.view(-1, 1, 1) != numbers.view(-1, 1)


def _add_matmul(out: Tensor, low: Tensor, b: Tensor) -> None:
    if out.dtype == b.dtype:
        out.addmm_(low, b)
    else:
        out += low @ b


class _AscendStackedWeights(StackedLoRAWeights):
    """One layer's slots as two matrices. A fused layer's terms make one block-diagonal `b`."""

    def __init__(self, backend: AscendContext, shape: StackedLoRAShape) -> None:
        super().__init__(shape)
        self._backend = backend
        self._slot_rank = -(-shape.terms * shape.rank // TILE) * TILE  # Padded to whole tiles.
        self._ranks = [0] * shape.slots
        ranks = shape.slots * self._slot_rank
        groups = shape.groups
        zeros = partial(torch.zeros, dtype=shape.dtype, device=backend.device)
        if groups > 1:  # packed like the experts' weights, as the same operator reads them
            self._a = backend.moe.pack(zeros(groups, ranks, shape.inputs))
            self._b = backend.moe.pack(zeros(groups, shape.outputs, ranks))
        else:
            self._a = zeros(shape.inputs, ranks)
            self._b = zeros(ranks, shape.outputs)

    def store(self, slot: int, terms: Sequence[LoRAWeights]) -> None:
        if not (terms or self._ranks[slot]):
            return
        if self.shape.groups == 1:
            self._write(self._a.T[None], self._b.T[None], slot, terms)
            return
        experts = self._backend.moe
        a = experts.unpack(self._a)
        b = experts.unpack(self._b)
        self._write(a, b, slot, terms)
        experts.repack(self._a, a)
        experts.repack(self._b, b)

    def _write(self, a: Tensor, b: Tensor, slot: int, terms: Sequence[LoRAWeights]) -> None:
        """Write a slot's terms into `a` and `b`, whose axes are ordered as in `LoRAWeights`."""
        ranks = slice(slot * self._slot_rank, (slot + 1) * self._slot_rank)
        used = 0
        a = a[:, ranks].zero_()
        b = b[:, :, ranks].zero_()
        for term in terms:
            _, width, rank = term.b.shape
            targets = a.narrow(1, used, rank), b.narrow(1, term.start, width).narrow(2, used, rank)
            for target, source in zip(targets, (term.a, term.b), strict=True):
                values = self._backend.to_device(source.contiguous(), self.shape.dtype)
                if target.stride(-1) == 1:
                    target.copy_(values)
                else:  # the AI CPU would make a copy into a transposed slice
                    target.mT.copy_(values.mT)
            used += rank
        self._ranks[slot] = used + -used % TILE

    def add(self, out: Tensor, x: Tensor, mapping: LoRAMapping) -> None:
        backend = self._backend
        shrink = torch.mm if x.is_floating_point() else functional.embedding
        spans: list[tuple[slice, int | None]] = [(slice(None), None)]
        if backend.capture_in_progress is None:
            spans = backend.once_a_pass(_spans, mapping) if any(self._ranks) else []
        for tokens, slot in spans:
            if slot is None:
                low = shrink(x[tokens], self._a)
                self._keep_own(low, backend.once_a_pass(_other_slots_mask, mapping)[tokens])
                _add_matmul(out[tokens], low, self._b)
            elif self._ranks[slot]:
                ranks = slice(slot * self._slot_rank, slot * self._slot_rank + self._ranks[slot])
                if x.is_floating_point():
                    low = x[tokens] @ self._a[:, ranks]
                else:  # a slice of the table would be copied whole
                    low = shrink(x[tokens], self._a)[:, ranks]
                _add_matmul(out[tokens], low, self._b[ranks])

    def add_grouped(
        self, out: Tensor, x: Tensor, mapping: LoRAMapping, tokens: Tensor, counts: Tensor
    ) -> None:
        backend = self._backend
        if backend.capture_in_progress is None and not any(self._ranks):
            return
        low = backend.moe.multiply(x, self._a, counts)
        self._keep_own(low, backend.once_a_pass(_other_slots_mask, mapping).index_select(0, tokens))
        out += backend.moe.multiply(low, self._b, counts)

    def _keep_own(self, low: Tensor, others: Tensor) -> None:
        # Fill instead of multiplying by 0, because another slot's values may have overflowed.
        low.view(len(low), -1, self._slot_rank).masked_fill_(others, 0)


class AscendLoRA(LoRAOps):
    def __init__(self, backend: AscendContext) -> None:
        self._backend = backend

    def allocate(self, shape: StackedLoRAShape) -> StackedLoRAWeights:
        return _AscendStackedWeights(self._backend, shape)
