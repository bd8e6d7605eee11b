"""LoRA's low-rank products, as plain matrix products that every chip has.

A layer's slots lie side by side, as one adapter of their summed rank. Tokens with mixed adapters
go through all of it, and between the two products each token's values for the other slots are
zeroed. That is three launches whatever the mix, reads each weight once, and suits a graph. A long
run of tokens with one adapter goes through that slot alone.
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

LONG_RUN = 128  # tokens. Below about this many, a product waits for memory, not arithmetic


def _spans(assignment: LoRAMapping) -> list[tuple[slice, int | None]]:
    """Each long run with its slot, and the tokens between them with None. Not those of the base."""
    slots = assignment.host_slots
    edges = np.r_[0, np.flatnonzero(np.diff(slots)) + 1, len(slots)]
    is_long = np.diff(edges) >= LONG_RUN
    cuts = edges[np.r_[True, is_long[:-1] | is_long[1:], True]].tolist()
    spans = []
    for tokens in map(slice, cuts, cuts[1:]):
        if (slot := int(slots[tokens].max())) >= 0:
            spans.append((tokens, slot if slots[tokens].min() == slot else None))
    return spans


def _others(assignment: LoRAMapping) -> Tensor:
    """[tokens, slots, 1]: whether the slot is not the token's."""
    slots = assignment.slots
    numbers = torch.arange(assignment.slot_count, dtype=slots.dtype, device=slots.device)
    return slots.view(-1, 1, 1) != numbers.view(-1, 1)


def _add_product(out: Tensor, low: Tensor, b: Tensor) -> None:
    if out.dtype == b.dtype:
        out.addmm_(low, b)
    else:
        out += low @ b


class _StackedBank(StackedLoRAWeights):
    """The terms of a fused layer are one too: its b has a block for each, and zeros elsewhere."""

    def __init__(self, backend: AscendContext, shape: StackedLoRAShape) -> None:
        super().__init__(shape)
        self._backend = backend
        self._room = -(-shape.terms * shape.rank // TILE) * TILE  # the ranks of one slot
        self._ranks = [0] * shape.slots
        ranks, groups = shape.slots * self._room, shape.groups
        zeros = partial(torch.zeros, dtype=shape.dtype, device=backend.device)
        if groups > 1:  # as the experts' own weights lie, since the same operator reads them
            self._a = backend.moe.pack(zeros(groups, ranks, shape.inputs))
            self._b = backend.moe.pack(zeros(groups, shape.outputs, ranks))
        else:
            self._a, self._b = zeros(shape.inputs, ranks), zeros(ranks, shape.outputs)

    def store(self, slot: int, terms: Sequence[LoRAWeights]) -> None:
        if not (terms or self._ranks[slot]):
            return
        if self.shape.groups == 1:
            self._write(self._a.T[None], self._b.T[None], slot, terms)
            return
        experts = self._backend.moe
        a, b = experts.unpack(self._a), experts.unpack(self._b)
        self._write(a, b, slot, terms)
        experts.repack(self._a, a)
        experts.repack(self._b, b)

    def _write(self, a: Tensor, b: Tensor, slot: int, terms: Sequence[LoRAWeights]) -> None:
        """Into matrices that are shaped as a term's."""
        ranks, used = slice(slot * self._room, (slot + 1) * self._room), 0
        a, b = a[:, ranks].zero_(), b[:, :, ranks].zero_()
        for term in terms:
            _, width, rank = term.b.shape
            targets = a.narrow(1, used, rank), b.narrow(1, term.start, width).narrow(2, used, rank)
            for target, source in zip(targets, (term.a, term.b), strict=True):
                target.copy_(self._backend.to_device(source.contiguous(), self.shape.dtype))
            used += rank
        self._ranks[slot] = used + -used % TILE

    def add(self, out: Tensor, x: Tensor, assignment: LoRAMapping) -> None:
        backend, shrink = self._backend, torch.mm if x.is_floating_point() else functional.embedding
        spans: list[tuple[slice, int | None]] = [(slice(None), None)]
        if backend.capture_in_progress is None:
            spans = backend.once_a_pass(_spans, assignment) if any(self._ranks) else []
        for tokens, slot in spans:
            if slot is None:
                low = shrink(x[tokens], self._a)
                self._keep_own(low, backend.once_a_pass(_others, assignment)[tokens])
                _add_product(out[tokens], low, self._b)
            elif self._ranks[slot]:
                ranks = slice(slot * self._room, slot * self._room + self._ranks[slot])
                if x.is_floating_point():
                    low = x[tokens] @ self._a[:, ranks]
                else:  # a slice of the table would be copied whole
                    low = shrink(x[tokens], self._a)[:, ranks]
                _add_product(out[tokens], low, self._b[ranks])

    def add_grouped(
        self, out: Tensor, x: Tensor, assignment: LoRAMapping, tokens: Tensor, counts: Tensor
    ) -> None:
        backend = self._backend
        if backend.capture_in_progress is None and not any(self._ranks):
            return
        low = backend.moe.multiply(x, self._a, counts)
        self._keep_own(low, backend.once_a_pass(_others, assignment).index_select(0, tokens))
        out += backend.moe.multiply(low, self._b, counts)

    def _keep_own(self, low: Tensor, others: Tensor) -> None:
        # Not a product with 0, as another slot's values may have overflowed.
        low.view(len(low), -1, self._room).masked_fill_(others, 0)


class AscendLoRA(LoRAOps):
    def __init__(self, backend: AscendContext) -> None:
        self._backend = backend

    def allocate(self, shape: StackedLoRAShape) -> StackedLoRAWeights:
        return _StackedBank(self._backend, shape)
