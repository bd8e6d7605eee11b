"""Reading and writing a paged KV cache, touching only the blocks in use."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_cann.simulator.errors import Source, require
from vllm_cann.simulator.operators.attention_math import Request


class PagedCache(NamedTuple):
    """Views [blocks, block size, ...] whose other dimensions run over heads, then channels."""

    keys: Tensor
    values: Tensor

    @classmethod
    def from_tiles(cls, keys: Tensor, values: Tensor) -> "PagedCache":
        """From the 310P's [blocks, heads * head size / 16, block size, 16]."""
        return cls(keys.transpose(1, 2), values.transpose(1, 2))

    @property
    def block_size(self) -> int:
        return self.keys.shape[1]

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def check_slots(self, slots: Tensor, source: Source) -> None:
        listed = slots.tolist()
        capacity = len(self.keys) * self.block_size
        require(
            all(0 <= slot < capacity for slot in listed),
            f"slots must lie in [0, {capacity})",
            source,
        )
        # A repeated slot ends up with undefined contents, which harms no one in the block where
        # padded tokens are parked.
        in_use = [slot for slot in listed if slot >= self.block_size]
        require(len(set(in_use)) == len(in_use), "slots must not repeat outside block 0", source)

    def write(self, key: Tensor, value: Tensor, slots: Tensor) -> None:
        slots = slots.long()
        blocks, offsets = slots // self.block_size, slots % self.block_size
        for cache, new in ((self.keys, key), (self.values, value)):
            cache[blocks, offsets] = new.reshape(len(new), *cache.shape[2:])

    def requests(
        self, queries: Sequence[Tensor], block_table: Tensor, lengths: Sequence[int]
    ) -> Iterator[Request]:
        """Pairs each request's query with its keys and values."""
        head_size = queries[0].shape[-1]
        for query, blocks, length in zip(queries, block_table, lengths, strict=True):
            if query.shape[0]:
                used = blocks[: self.blocks_for(length)]
                key, value = (
                    cache.index_select(0, used).flatten(0, 1)[:length].view(length, -1, head_size)
                    for cache in self
                )
                yield Request(query, key, value)


def blocks_within(block_table: Tensor, lengths: Tensor, block_size: int) -> Tensor:
    return block_table[torch.arange(block_table.shape[1]) * block_size < lengths[:, None]]
