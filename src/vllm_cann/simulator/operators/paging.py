"""Reading and writing a paged KV cache, touching only the blocks in use."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_cann.simulator.errors import Source, require
from vllm_cann.simulator.operators.attention_math import RequestQKV
from vllm_cann.simulator.operators.base import Call

SKIPPED_SLOT = -1  # the documentation starts at 0, but the kernels skip it


class PagedKVCache(NamedTuple):
    """A paged cache, as views [blocks, block size, ...] that end in heads, then channels."""

    keys: Tensor
    values: Tensor

    @classmethod
    def from_tiles(cls, keys: Tensor, values: Tensor) -> "PagedKVCache":
        """View the 310P's caches of shape [blocks, heads * head size / 16, block size, 16]."""
        return cls(keys.transpose(1, 2), values.transpose(1, 2))

    @property
    def block_size(self) -> int:
        return self.keys.shape[1]

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def check_slots(self, slot_mapping: Tensor, source: Source) -> None:
        listed = slot_mapping.tolist()
        capacity = len(self.keys) * self.block_size
        require(
            all(SKIPPED_SLOT <= slot < capacity for slot in listed),
            f"slots must lie in [0, {capacity}), or be {SKIPPED_SLOT}",
            source,
        )
        # A repeated slot gets undefined contents. That is harmless in block 0, where padding tokens
        # go.
        in_use = [slot for slot in listed if slot >= self.block_size]
        require(len(set(in_use)) == len(in_use), "slots must not repeat outside block 0", source)

    def write(self, key: Tensor, value: Tensor, slot_mapping: Tensor) -> None:
        stored = slot_mapping != SKIPPED_SLOT
        slot_mapping = slot_mapping[stored].long()
        blocks = slot_mapping // self.block_size
        offsets = slot_mapping % self.block_size
        for cache, new in ((self.keys, key), (self.values, value)):
            cache[blocks, offsets] = new.reshape(len(new), *cache.shape[2:])[stored]

    def requests(
        self, queries: Sequence[Tensor], block_table: Tensor, seq_lens: Sequence[int]
    ) -> Iterator[RequestQKV]:
        """Pair each request's query with its keys and values."""
        head_size = queries[0].shape[-1]
        for query, blocks, seq_len in zip(queries, block_table, seq_lens, strict=True):
            if query.shape[0]:
                used = blocks[: self.blocks_for(seq_len)]
                rows = (cache.index_select(0, used).flatten(0, 1)[:seq_len] for cache in self)
                key, value = (torch.unflatten(x.flatten(1), 1, (-1, head_size)) for x in rows)
                yield RequestQKV(query, key, value)


def require_dense_blocks(call: Call, names: tuple[str, ...]) -> None:
    """The documentation wants contiguous caches, but the kernels take a stride between blocks."""
    for name in names:
        require(
            getattr(call, name)[:1].is_contiguous(),
            f"{name} must be contiguous within each block",
            Source.CANN,
        )


def blocks_within(block_table: Tensor, seq_lens: Tensor, block_size: int) -> Tensor:
    return block_table[torch.arange(block_table.shape[1]) * block_size < seq_lens[:, None]]
