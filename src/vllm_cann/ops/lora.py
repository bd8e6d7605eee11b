"""The LoRA operators: storing adapters in slots, and adding their low-rank matmuls."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


@dataclass(frozen=True)
class StackedLoRAShape:
    """The capacity of one layer's LoRA weights. A term is one pair of matrices, `LoRAWeights`."""

    slots: int
    inputs: int
    outputs: int
    terms: int  # the most terms per adapter: one for each projection that the layer fuses
    rank: int  # the largest rank of a term
    dtype: torch.dtype
    groups: int = 1  # the number of experts


@dataclass(frozen=True)
class LoRAWeights:
    """One pair of LoRA matrices, which adds x @ a.T @ b.T to the outputs from `start` on.

    The tensors are on the host and finite, and may have any strides.
    """

    a: Tensor  # [groups, rank, inputs]
    b: Tensor  # [groups, width, rank]
    start: int = 0


@dataclass(frozen=True)
class LoRAMapping:
    """Each token's LoRA slot, or -1 for none. A graph reads `slots` again at each replay."""

    slots: Tensor  # [tokens], int32
    host_slots: NDArray[np.int32]
    slot_count: int


class StackedLoRAWeights(ABC):
    """One layer's LoRA weights for all slots. Slots start empty, and keep their addresses."""

    def __init__(self, shape: StackedLoRAShape) -> None:
        self.shape = shape

    @abstractmethod
    def store(self, slot: int, terms: Sequence[LoRAWeights]) -> None:
        """Replace the slot's contents. The terms' output ranges must not overlap."""

    @abstractmethod
    def add(self, out: Tensor, x: Tensor, mapping: LoRAMapping) -> None:
        """Add each token's LoRA output to its row of `out`, whose dtype may be wider than x's.

        x is [tokens, inputs], or for an embedding [tokens] int64 ids, which stand for one-hot rows.
        """

    @abstractmethod
    def add_grouped(
        self, out: Tensor, x: Tensor, mapping: LoRAMapping, tokens: Tensor, counts: Tensor
    ) -> None:
        """Like `add`, for several groups (experts) and rows sorted by group.

        `tokens` has each row's token index, and `counts` (int64) the number of rows in each group.
        Any remaining rows of `out` are left undefined.
        """


class LoRAOps(ABC):
    @abstractmethod
    def allocate(self, shape: StackedLoRAShape) -> StackedLoRAWeights:
        """Allocate empty slots, or raise `torch.OutOfMemoryError`."""


class _ReferenceStackedWeights(StackedLoRAWeights):
    def __init__(self, shape: StackedLoRAShape) -> None:
        super().__init__(shape)
        self._terms: dict[int, Sequence[LoRAWeights]] = {}

    def store(self, slot: int, terms: Sequence[LoRAWeights]) -> None:
        self._terms[slot] = terms

    def add(self, out: Tensor, x: Tensor, mapping: LoRAMapping) -> None:
        if not x.is_floating_point():
            x = torch.nn.functional.one_hot(x, self.shape.inputs)
        self.add_grouped(out, x, mapping, torch.arange(len(x)), torch.tensor([len(x)]))

    def add_grouped(
        self, out: Tensor, x: Tensor, mapping: LoRAMapping, tokens: Tensor, counts: Tensor
    ) -> None:
        groups = torch.repeat_interleave(counts)
        for row, (slot, group) in enumerate(zip(mapping.slots[tokens], groups, strict=False)):
            for term in self._terms.get(int(slot), ()):
                change = term.b[group].float() @ (term.a[group].float() @ x[row].float())
                out[row, term.start : term.start + len(change)] += change


class ReferenceLoRA(LoRAOps):
    def allocate(self, shape: StackedLoRAShape) -> StackedLoRAWeights:
        return _ReferenceStackedWeights(shape)
