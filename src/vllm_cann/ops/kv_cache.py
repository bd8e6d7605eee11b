"""The KV cache: the parts that a layer declares, and the tensors that a back end gives them.

Sizing, sleep, KV transfers and stores loop over parts, and know no type of attention.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

Indices = TypeVar("Indices", np.ndarray, Tensor)


class CachePart(NamedTuple):
    """One tensor of a layer's cache, such as its keys, its latents or a Mamba state."""

    name: str
    shape: tuple[int, ...]  # of one entry
    dtype: torch.dtype
    tokens_per_entry: int | None = 1  # None if a block holds one state, whatever its tokens
    head_axis: int | None = None  # in `shape`. None if every TP rank holds the same

    def block_shape(self, block_size: int) -> tuple[int, ...]:
        """The plain layout of one block. A back end may choose another for its kernels."""
        if self.tokens_per_entry is None:
            return self.shape
        if block_size % self.tokens_per_entry:
            raise ValueError(
                f"The cache part {self.name} keeps an entry for every {self.tokens_per_entry} "
                f"tokens, so --block-size {block_size} must be a multiple of that."
            )
        return block_size // self.tokens_per_entry, *self.shape

    def block_bytes(self, block_size: int) -> int:
        return prod(self.block_shape(block_size)) * self.dtype.itemsize


@dataclass(frozen=True)
class KVCache:
    """One layer's tensors, by the names of its parts, in the order in which it declared them.

    Dimension 0 counts blocks. The rest is in the layout that `PageAccess.layout` names.
    """

    parts: Mapping[str, Tensor]

    @property
    def keys(self) -> Tensor:
        """The part that holds keys. Under MLA it holds only their rotated end."""
        return self.parts["k"]

    @property
    def values(self) -> Tensor:
        """The part that values are read from. Under MLA it holds the latents."""
        return self.parts["v" if "v" in self.parts else "latent"]


def attention_parts(kv_heads: int, head_size: int, dtype: torch.dtype) -> list[CachePart]:
    return [CachePart(name, (kv_heads, head_size), dtype, head_axis=0) for name in ("k", "v")]


def slot_mapping(
    blocks: Indices, positions: Indices, block_size: int, tokens_per_entry: int
) -> Indices:
    """Each token's entry, counted over all blocks. `blocks` has the block of each token."""
    slots: Indices = blocks * block_size + positions % block_size
    return slots if tokens_per_entry == 1 else slots // tokens_per_entry
