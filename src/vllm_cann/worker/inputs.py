"""A step's inputs, in buffers at fixed addresses, sent to the device in one copy."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vllm_cann.ops import AttentionBatch, Backend, StateBatch
from vllm_cann.worker.requests import Batch, Integers, Requests

_ALIGNMENT = 512


@dataclass(frozen=True)
class ModelInputs:
    arguments: dict[str, Tensor | None]  # of the model's `forward`
    host_query_starts: NDArray[np.int32]
    batches: dict[str, AttentionBatch | StateBatch]  # by layer; those of a group share one


@dataclass(frozen=True)
class ExtraInputs:
    """What some models take beside ids and positions."""

    rope_axes: int = 0  # so many positions for each token
    token_types: bool = False
    embeddings: Tensor | None = None  # a buffer of them, which others fill
    ids_beside_embeddings: bool = False
    width: int = 1  # the most tokens of a decoding request
    id_shift: int = 0  # a position gets the id of the token so much later
    positions: int | None = None  # that the model can encode, if requests may be longer
    long_rope_threshold: int | None = None  # a longer request's positions start there


class InputBuffers:
    def __init__(
        self, ops: Backend, requests: Requests, max_tokens: int, extras: ExtraInputs
    ) -> None:
        self._ops, self._requests, self.extras = ops, requests, extras
        self._spare_slots = [np.arange(max_tokens) % group.page_size for group in requests.groups]
        self._max_requests = requests.capacity
        samples = min(max_tokens, self._max_requests * extras.width)
        self._late: tuple[Batch, Callable[[], Integers]] | None = None
        layout: dict[object, tuple[int, torch.dtype]] = {
            "token_sources": (max_tokens, torch.int64),  # places in the flattened `token_ids`
            "positions": (max_tokens * max(1, extras.rope_axes), torch.int64),
            "token_types": (max_tokens * extras.token_types, torch.int32),
            "query_starts": (self._max_requests + 1, torch.int32),
            "lengths": (self._max_requests, torch.int32),
            "sampled_tokens": (samples, torch.int64),
            "sampled_targets": (samples, torch.int64),
            "draws": (samples, torch.float32),
        }
        tables = {}
        for at, group in enumerate(requests.groups):
            if group.holds_states:
                layout["blocks", at] = self._max_requests, torch.int32
            else:
                layout["slots", at] = max_tokens, torch.int32
                tables["block_table", at] = requests.block_tables[at].size, torch.int32
        layout.update(tables.items())  # last, so that the last one's spare rows stay behind
        spans, end = {}, 0
        for name, (count, dtype) in layout.items():
            start = end + -end % _ALIGNMENT
            end = start + count * dtype.itemsize
            spans[name] = slice(start, end), dtype
        self._row_bytes = (end - start) // self._max_requests if tables else 0
        self._sent_bytes = end
        self._sampling_bytes = slice(spans["sampled_tokens"][0].start, spans["draws"][0].stop)
        self._host_bytes = torch.zeros(end, dtype=torch.uint8)
        self._device_bytes = torch.zeros_like(self._host_bytes, device=requests.token_ids.device)
        self._host = {n: self._host_bytes[at].view(t).numpy() for n, (at, t) in spans.items()}
        self._device = {n: self._device_bytes[at].view(t) for n, (at, t) in spans.items()}
        if self._device_bytes.is_cpu and tables:  # megabytes at long limits, so written in place
            self._host |= {name: self._device[name].numpy() for name in tables}
            self._sent_bytes, self._row_bytes = min(spans[name][0].start for name in tables), 0
        self.token_ids = requests.token_ids.new_zeros(max_tokens)

    def stage(
        self, batch: Batch, padded_tokens: int, draws: np.ndarray | None = None, width: int = 1
    ) -> None:
        """With a `width` above 1, the padding consists of requests of so many tokens."""
        requests, self._late = self._requests, None
        counts, row_length = np.diff(batch.query_starts), requests.token_ids.shape[1]
        rows = batch.rows.repeat(counts)
        first_positions = batch.lengths - batch.query_starts[1:]
        positions = np.arange(batch.token_count) + first_positions.repeat(counts)
        padded_requests = min(padded_tokens // width, self._max_requests)

        sources = rows * row_length + positions + self.extras.id_shift
        self._put("token_sources", sources, padded_tokens, 0)
        if axes := self.extras.rope_axes:
            self._put("positions", _by_axis(batch, positions, axes).ravel(), padded_tokens * axes)
        else:
            self._put("positions", self._rope_rows(batch, positions), padded_tokens, 0)
        if self.extras.token_types:
            spans = np.array([request.second_text for request in batch.requests]).reshape(-1, 2)
            start, end = spans.repeat(counts, 0).T
            self._put("token_types", (start <= positions) & (positions < end), padded_tokens)
        starts = batch.query_starts if width == 1 else np.arange(padded_requests + 1) * width
        self._put("query_starts", starts, padded_requests + 1, batch.token_count)
        self._put("lengths", batch.lengths, padded_requests, width)
        self._put_sampling(batch, draws)
        longest = int(batch.lengths.max(initial=width))
        for at, group in enumerate(requests.groups):
            table, size = requests.block_tables[at], group.page_size
            if group.holds_states:  # a state lies in the block of the last token that it has seen
                blocks = table[batch.rows, (batch.lengths - 1) // size]
                self._put(("blocks", at), blocks, padded_requests)
                continue
            slots = table[rows, positions // size] * size + positions % size
            spare_slots = self._spare_slots[at][batch.token_count : padded_tokens]
            self._put(("slots", at), slots, padded_tokens, spare_slots)
            columns = -(-longest // size)
            staged = self._host["block_table", at].reshape(table.shape)[:, :columns]
            staged[: len(batch.rows)] = table[batch.rows, :columns]
            # A stale row may name a block that a transfer is filling, or that now holds a state.
            staged[len(batch.rows) : padded_requests] = 0

        end = self._sent_bytes - (self._max_requests - padded_requests) * self._row_bytes
        self._ops.upload(self._host_bytes[:end], self._device_bytes[:end])
        self.read_ids(padded_tokens)

    def _rope_rows(self, batch: Batch, positions: np.ndarray) -> np.ndarray:
        if limit := self.extras.positions:
            positions = positions.clip(max=limit - 1)
        if threshold := self.extras.long_rope_threshold:
            # A request that outgrows the short factors comes back as a new one, with its tokens.
            is_long = np.array([r.prefill_length > threshold for r in batch.requests], dtype=bool)
            positions = positions + threshold * is_long.repeat(np.diff(batch.query_starts))
        return positions

    def read_ids(self, tokens: int) -> None:
        places, ids = self._device["token_sources"][:tokens], self.token_ids[:tokens]
        torch.index_select(self._requests.token_ids.view(-1), 0, places, out=ids)

    def move_back(self, batch: Batch, lags: Tensor, lengths: Callable[[], Integers]) -> None:
        """Move each staged request back by its lag, on the device. `lengths` waits until the host
        knows the result, and is left to `settle`."""
        device, tokens, self._late = self._device, batch.token_count, (batch, lengths)
        counts = np.diff(batch.query_starts)
        planned = np.arange(tokens) + (batch.lengths - batch.query_starts[1:]).repeat(counts)
        facts = np.stack([np.arange(len(counts)).repeat(counts), planned])
        owners, positions = self._ops.to_device(facts, torch.int64)
        by_token, axes = lags[owners], max(1, self.extras.rope_axes)
        positions = positions - by_token
        device["token_sources"][:tokens].sub_(by_token)
        device["positions"].view(-1, axes)[:tokens].sub_(by_token[:, None])
        device["lengths"][: len(counts)].sub_(lags.int())
        for at, group in enumerate(self._requests.groups):
            table, size = device["block_table", at].view(self._max_requests, -1), group.page_size
            slots = table[owners, positions // size] * size + (positions % size).int()
            device["slots", at][:tokens].copy_(slots)

    def settle(self) -> None:
        """Make the lengths on the host exact, here and in the batch."""
        if self._late is not None:
            (batch, lengths), self._late = self._late, None
            batch.lengths[:] = lengths()
            self._put("lengths", batch.lengths)

    def stage_sampling(self, batch: Batch, draws: np.ndarray | None) -> None:
        """Again, for a batch that has settled since."""
        self._put_sampling(batch, draws)
        span = self._sampling_bytes
        self._ops.upload(self._host_bytes[span], self._device_bytes[span])

    def _put_sampling(self, batch: Batch, draws: np.ndarray | None) -> None:
        row_starts = batch.rows[batch.sampled_requests] * self._requests.token_ids.shape[1]
        self._put("sampled_tokens", batch.sampled_tokens)
        self._put("sampled_targets", row_starts + batch.sampled_positions)
        if draws is not None:
            self._put("draws", draws)

    def for_model(self, padded_tokens: int, width: int = 1) -> ModelInputs:
        batches: dict[str, AttentionBatch | StateBatch] = {}
        requests = min(padded_tokens // width, self._max_requests)
        for at, group in enumerate(self._requests.groups):
            batches |= dict.fromkeys(group.layers, self._for_group(at, padded_tokens, requests))
        extras, positions = self.extras, self._device["positions"]
        arguments: dict[str, Tensor | None] = {
            "input_ids": self.token_ids[:padded_tokens],
            "positions": positions[:padded_tokens],
        }
        if extras.rope_axes:
            arguments["positions"] = positions.view(-1, extras.rope_axes)[:padded_tokens].T
        if extras.token_types:
            arguments["token_type_ids"] = self._device["token_types"][:padded_tokens]
        if extras.embeddings is not None:
            arguments["inputs_embeds"] = extras.embeddings[:padded_tokens]
            if not extras.ids_beside_embeddings:
                arguments["input_ids"] = None
        return ModelInputs(arguments, self._host["query_starts"][: requests + 1], batches)

    def _for_group(self, at: int, padded_tokens: int, requests: int) -> AttentionBatch | StateBatch:
        device, host = self._device, self._host
        starts, host_starts = (
            device["query_starts"][: requests + 1],
            host["query_starts"][: requests + 1],
        )
        if self._requests.groups[at].holds_states:
            blocks, host_blocks = device["blocks", at][:requests], host["blocks", at][:requests]
            return StateBatch(starts, blocks, host_starts, host_blocks)
        return AttentionBatch(
            slots=device["slots", at][:padded_tokens],
            query_starts=starts,
            lengths=device["lengths"][:requests],
            block_table=device["block_table", at].view(self._max_requests, -1)[:requests],
            host_query_starts=host_starts,
            host_lengths=host["lengths"][:requests],
            width=self.extras.width,
            settle=self.settle,
        )

    def for_sampler(self, count: int) -> list[Tensor]:
        """Which of the step's tokens to sample from, where in `token_ids` each result goes, and
        the random draw for each."""
        return [self._device[n][:count] for n in ("sampled_tokens", "sampled_targets", "draws")]

    def _put(
        self, name: object, values: np.ndarray, padded: int = 0, padding: int | np.ndarray = 0
    ) -> None:
        self._host[name][: len(values)] = values
        self._host[name][len(values) : padded] = padding


def _by_axis(batch: Batch, positions: np.ndarray, axes: int) -> np.ndarray:
    """[tokens, axes]. The axes differ only within media."""
    shifts = np.array([request.rope_shift for request in batch.requests], dtype=np.int64)
    shifted = positions + shifts.repeat(np.diff(batch.query_starts))
    result = np.repeat(shifted[:, None], axes, 1)
    for at, request in enumerate(batch.requests):
        if request.rope_positions is not None and request.computed < request.prefill_length:
            given = request.rope_positions[:, request.computed : batch.lengths[at]].T
            result[batch.query_starts[at] :][: len(given)] = given
    return result
