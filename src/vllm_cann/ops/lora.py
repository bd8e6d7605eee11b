"""LoRA's low-rank products."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


@dataclass(frozen=True)
class StackedLoRAShape:
    slots: int
    inputs: int
    outputs: int
    terms: int  # the most that one adapter has: one for each projection that the layer fuses
    rank: int  # the most of one term
    dtype: torch.dtype
    groups: int = 1  # experts


@dataclass(frozen=True)
class LoRAWeights:
    """Adds x @ a.T @ b.T to the outputs from `start` on. On the host, finite, of any strides."""

    a: Tensor  # [groups, rank, inputs]
    b: Tensor  # [groups, width, rank]
    start: int = 0


@dataclass(frozen=True)
class LoRAMapping:
    """Each token's slot, or -1 for none. A graph reads the device's copy again at each replay."""

    slots: Tensor  # [tokens], int32
    host_slots: NDArray[np.int32]
    slot_count: int


class StackedLoRAWeights(ABC):
    """One layer's adapters. Its slots start empty, and keep their addresses."""

    def __init__(self, shape: StackedLoRAShape) -> None:
        self.shape = shape

    @abstractmethod
    def store(self, slot: int, terms: Sequence[LoRAWeights]) -> None:
        """Replace all that the slot holds. The terms' outputs must not overlap."""

    @abstractmethod
    def add(self, out: Tensor, x: Tensor, assignment: LoRAMapping) -> None:
        """Add each token's adapter to its row of `out`, which may be of a wider type than x.

        x is [tokens, inputs]; or [tokens] int64 ids, each standing for a row with a single 1.
        """

    @abstractmethod
    def add_grouped(
        self, out: Tensor, x: Tensor, assignment: LoRAMapping, tokens: Tensor, counts: Tensor
    ) -> None:
        """For a bank of several groups, and rows sorted by group. `tokens` has each row's token,
        and the int64 `counts` the number of rows in each group. Rows left over become anything."""


class LoRAOps(ABC):
    @abstractmethod
    def allocate(self, shape: StackedLoRAShape) -> StackedLoRAWeights:
        """Raises `torch.OutOfMemoryError`."""


class _ReferenceBank(StackedLoRAWeights):
    def __init__(self, shape: StackedLoRAShape) -> None:
        super().__init__(shape)
        self._terms: dict[int, Sequence[LoRAWeights]] = {}

    def store(self, slot: int, terms: Sequence[LoRAWeights]) -> None:
        self._terms[slot] = terms

    def add(self, out: Tensor, x: Tensor, assignment: LoRAMapping) -> None:
        if not x.is_floating_point():
            x = torch.nn.functional.one_hot(x, self.shape.inputs)
        self.add_grouped(out, x, assignment, torch.arange(len(x)), torch.tensor([len(x)]))

    def add_grouped(
        self, out: Tensor, x: Tensor, assignment: LoRAMapping, tokens: Tensor, counts: Tensor
    ) -> None:
        groups = torch.repeat_interleave(counts)
        for row, (slot, group) in enumerate(zip(assignment.slots[tokens], groups, strict=False)):
            for term in self._terms.get(int(slot), ()):
                change = term.b[group].float() @ (term.a[group].float() @ x[row].float())
                out[row, term.start : term.start + len(change)] += change


class ReferenceLoRA(LoRAOps):
    def allocate(self, shape: StackedLoRAShape) -> StackedLoRAWeights:
        return _ReferenceBank(shape)
