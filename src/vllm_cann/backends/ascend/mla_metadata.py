"""How MLA splits a step: into decodes and prefills, and each prefill's context into chunks."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vllm_cann.ops import AttentionMetadata, Backend


class TokenRows:
    """A selection of a tensor's rows. If they are consecutive, as is usual, nothing is copied."""

    def __init__(self, ops: Backend, chosen: NDArray[np.bool_]) -> None:
        rows = np.flatnonzero(chosen)
        self.count = len(rows)
        self._range = slice(int(rows[0]), int(rows[-1]) + 1)
        is_range = self._range.stop - self._range.start == self.count
        self._index = None if is_range else ops.to_device(rows, torch.int64)

    def of(self, x: Tensor) -> Tensor:
        return x[self._range] if self._index is None else x.index_select(0, self._index)

    def room_in(self, out: Tensor) -> Tensor:
        """A contiguous tensor for these rows' results, to be passed to `put`."""
        return self.of(out) if self._index is None else out.new_empty(self.count, *out.shape[1:])

    def put(self, values: Tensor, out: Tensor) -> None:
        if self._index is not None:
            out.index_copy_(0, self._index, values)
        elif values.data_ptr() != self.of(out).data_ptr():
            self.of(out).copy_(values)


@dataclass(frozen=True)
class ContextChunk:
    """One piece of each prefill's cached context. A request's piece may be empty."""

    starts: Tensor
    lengths: Tensor
    key_ends: list[int]  # the running total of the lengths


class PrefillGroup:
    """A subset of a batch's requests: either its decodes or its prefills."""

    def __init__(self, ops: Backend, batch: AttentionMetadata, chosen: NDArray[np.bool_]) -> None:
        counts = np.diff(batch.query_start_loc_np)
        self.tokens = TokenRows(ops, chosen.repeat(counts))
        self.block_table = TokenRows(ops, chosen).of(batch.block_table)
        self.query_ends: list[int] = counts[chosen].cumsum().tolist()
        self._batch = batch
        self._chosen = chosen

    @cached_property
    def lengths(self) -> list[int]:
        lengths: list[int] = self._batch.exact_seq_lens()[self._chosen].tolist()
        return lengths


class MLAMetadata:
    def __init__(self, ops: Backend, batch: AttentionMetadata, block_size: int, room: int) -> None:
        counts = np.diff(batch.query_start_loc_np)
        self.tokens = int(batch.query_start_loc_np[-1])
        is_long = counts > batch.decode_query_len
        self.decodes, self.prefills = (
            PrefillGroup(ops, batch, chosen) if chosen.any() else None
            for chosen in ((counts > 0) & ~is_long, is_long)
        )
        self.chunks: list[ContextChunk] = []
        if self.prefills and (batch.seq_lens_np > counts)[is_long].any():
            contexts = (batch.exact_seq_lens() - counts)[is_long]
            plan = np.array([*_pieces(contexts, block_size, room)], np.int32)
            for (starts, lengths), on_host in zip(
                ops.to_device(plan, torch.int32), plan[:, 1], strict=True
            ):
                self.chunks.append(ContextChunk(starts, lengths, on_host.cumsum().tolist()))


def _pieces(contexts: NDArray[np.int32], block_size: int, room: int) -> Iterator[NDArray[np.int64]]:
    """Each chunk's starts and lengths.

    The contexts are concatenated, and cut at block boundaries.
    """
    blocks = -(-contexts // block_size)
    firsts = np.cumsum(blocks) - blocks
    step = max(1, room // block_size)
    for first in range(0, int(blocks.sum()), step):
        starts, ends = (
            np.clip((edge - firsts) * block_size, 0, contexts) for edge in (first, first + step)
        )
        yield np.stack((starts * (ends > starts), ends - starts))
