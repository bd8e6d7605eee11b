"""What Ascend attention derives from a batch once per step, for all layers."""

from dataclasses import replace
from enum import Enum, auto
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vllm_cann.backends.ascend import formats
from vllm_cann.ops import AttentionMetadata


class AttentionState(Enum):
    PREFILL = auto()  # no request has cached tokens, so the cache is not read
    DECODE = auto()  # every request has at most `decode_query_len` tokens
    MIXED = auto()  # anything else: prefill chunks, prefix cache hits, decodes with prefills


class SingleQueryRows(NamedTuple):
    """Each token as a separate request, for kernels that take one query token per request.

    A token's length excludes the later tokens of its request, if attention is causal.
    """

    block_table: Tensor
    lengths: Tensor

    @classmethod
    def of_graph(cls, batch: AttentionMetadata, is_causal: bool = True) -> "SingleQueryRows":
        table = batch.block_table
        lengths = batch.seq_lens
        width = batch.decode_query_len
        if width == 1:
            return cls(table, lengths)
        shifts = torch.arange(1 - width, 1, dtype=torch.int32, device=lengths.device)
        shifts = shifts if is_causal else torch.zeros_like(shifts)
        rows = table.repeat(1, width).view(-1, table.shape[1])
        return cls(rows, (lengths[:, None] + shifts).flatten())


class AscendAttentionMetadata:
    """A batch without its padding. Only the host lists of lengths may block on the device."""

    def __init__(self, batch: AttentionMetadata, is_causal: bool = True) -> None:
        self._batch = batch
        self._is_causal = is_causal
        counts = np.diff(batch.query_start_loc_np)
        requests = int(np.count_nonzero(counts))
        self._counts = counts[:requests]
        self._bounds = batch.seq_lens_np[:requests]
        self.tokens = int(batch.query_start_loc_np[-1])
        self.query_ends: list[int] = batch.query_start_loc_np[1 : requests + 1].tolist()
        self.slots = batch.slot_mapping[: self.tokens]
        self.device_lengths = batch.seq_lens[:requests]
        self.block_table = batch.block_table[:requests]
        # Upper bounds suffice: no length is below its count.
        if np.array_equal(self._counts, self._bounds):
            self.state = AttentionState.PREFILL
        else:
            self.state = (
                AttentionState.DECODE
                if counts.max() <= batch.decode_query_len
                else AttentionState.MIXED
            )

    @cached_property
    def lengths(self) -> list[int]:
        lengths: list[int] = self._batch.exact_seq_lens()[: len(self._counts)].tolist()
        return lengths

    @cached_property
    def single_lengths(self) -> list[int]:
        """The same as `singles.lengths`, on the host."""
        lengths: list[int] = (np.repeat(self.lengths, self._counts) - self._later_tokens()).tolist()
        return lengths

    def _later_tokens(self) -> NDArray[np.int64]:
        """For each token, the number of tokens after it in its request that it may not see."""
        if not self._is_causal:
            return np.zeros(self.tokens, np.int64)
        ends: NDArray[np.int64] = np.repeat(self.query_ends, self._counts)
        return ends - np.arange(1, self.tokens + 1)

    @cached_property
    def singles(self) -> SingleQueryRows:
        if self.tokens == len(self._counts):
            return SingleQueryRows(self.block_table, self.device_lengths)
        requests, lengths = self._requests_and_lengths(self.tokens)
        return SingleQueryRows(self.block_table.index_select(0, requests), lengths)

    def _requests_and_lengths(self, rows: int) -> tuple[Tensor, Tensor]:
        """Each token's request index and causal length, on the device.

        Rows beyond the step's tokens repeat the first request's last token.
        """
        plan = np.zeros((2, rows), np.int32)
        plan[0, : self.tokens] = np.arange(len(self._counts)).repeat(self._counts)
        plan[1, : self.tokens] = self._later_tokens()
        pinned = torch.from_numpy(plan).pin_memory()
        requests, later_tokens = pinned.to(self.slots.device, non_blocking=True)
        return requests, self.device_lengths.index_select(0, requests) - later_tokens

    @cached_property
    def parts(self) -> list[tuple[slice, "AscendAttentionMetadata"]]:
        """Split the batch into runs of decodes, runs of prefills without context, and single
        others.

        Each part comes with the slice of its tokens.
        """

        def kind(request: int) -> object:
            if self._counts[request] <= self._batch.decode_query_len:
                return AttentionState.DECODE
            return (
                AttentionState.PREFILL
                if self._counts[request] == self._bounds[request]
                else request
            )

        parts = []
        batch = self._batch
        for _, run in groupby(range(len(self._counts)), kind):
            numbers = list(run)
            requests = slice(numbers[0], numbers[-1] + 1)
            starts = batch.query_start_loc_np[requests.start : requests.stop + 1]
            tokens = slice(int(starts[0]), int(starts[-1]))
            part = replace(
                batch,
                slot_mapping=batch.slot_mapping[tokens],
                seq_lens=batch.seq_lens[requests],
                block_table=batch.block_table[requests],
                query_start_loc_np=starts - starts[0],
                seq_lens_np=batch.seq_lens_np[requests],  # a view, so `sync_seq_lens` updates it
            )
            parts.append((tokens, AscendAttentionMetadata(part, self._is_causal)))
        return parts

    @cached_property
    def images(self) -> "tuple[Tensor, AscendAttentionMetadata] | None":
        """The tokens of images that attend both ways, and a batch with a request for each image.

        Such a request has the blocks of the real one, and ends where the image does.
        """
        batch = self._batch
        if batch.lookaheads_np is None or not batch.lookaheads_np[: self.tokens].any():
            return None
        tokens = np.arange(self.tokens)
        last_seen = tokens + batch.lookaheads_np[: self.tokens]
        lasts, counts = np.unique(last_seen, return_counts=True)
        lasts, counts = lasts[counts > 1], counts[counts > 1]
        requests = np.searchsorted(self.query_ends, lasts, "right")
        lengths = (self._bounds - self.query_ends)[requests] + lasts + 1  # exact in a prompt

        def on_device(values: NDArray[np.int64], dtype: torch.dtype) -> Tensor:
            pinned = torch.from_numpy(values).to(dtype).pin_memory()
            return pinned.to(self.slots.device, non_blocking=True)

        indices = on_device(tokens[np.isin(last_seen, lasts)], torch.int64)
        images = replace(
            batch,
            slot_mapping=batch.slot_mapping.index_select(0, indices),
            seq_lens=on_device(lengths, torch.int32),
            block_table=batch.block_table.index_select(0, on_device(requests, torch.int64)),
            query_start_loc_np=np.cumsum([0, *counts], dtype=np.int32),
            seq_lens_np=lengths.astype(np.int32),
        )
        return indices, AscendAttentionMetadata(images, is_causal=False)

    @cached_property
    def host_query_lengths(self) -> Tensor:
        return torch.from_numpy(self._counts)

    @cached_property
    def splitfuse_mask(self) -> Tensor:
        """The additive causal mask with one row per token, built on the device in NZ format."""
        tile = formats.TILE
        device = self.slots.device
        longest = int(self._bounds.max())
        _, lengths = self._requests_and_lengths(self.tokens + -self.tokens % tile)
        columns = torch.arange(longest + -longest % tile, dtype=torch.int32, device=device)
        is_later = columns.view(1, -1, 1, tile) >= lengths.view(1, 1, -1, 1)
        mask = torch.zeros_like(is_later, dtype=torch.float16).masked_fill_(is_later, -torch.inf)
        return formats.cast(mask, formats.NZ)
