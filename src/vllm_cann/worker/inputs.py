"""A step's inputs, in buffers at fixed addresses, sent to the device in one copy."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from vllm_cann.ops import AttentionBatch, Backend
from vllm_cann.worker.requests import Batch, Requests

_ALIGNMENT = 512


@dataclass(frozen=True)
class ModelInputs:
    token_ids: Tensor
    positions: Tensor
    attention: AttentionBatch


class InputBuffers:
    def __init__(self, ops: Backend, requests: Requests, max_tokens: int) -> None:
        self._ops, self._requests = ops, requests
        self._spare_slots = np.arange(max_tokens) % requests.block_size
        self._max_requests, self._table_width = requests.block_table.shape
        layout = {
            "token_sources": (max_tokens, torch.int64),  # places in the flattened `token_ids`
            "positions": (max_tokens, torch.int64),
            "slots": (max_tokens, torch.int32),
            "query_starts": (self._max_requests + 1, torch.int32),
            "lengths": (self._max_requests, torch.int32),
            "sampled_tokens": (self._max_requests, torch.int64),
            "sampled_targets": (self._max_requests, torch.int64),
            "draws": (self._max_requests, torch.float32),
            "block_table": (requests.block_table.size, torch.int32),  # last: spare rows stay behind
        }
        spans, end = {}, 0
        for name, (count, dtype) in layout.items():
            start = end + -end % _ALIGNMENT
            end = start + count * dtype.itemsize
            spans[name] = slice(start, end), dtype
        self._table_start = start
        self._host_bytes = torch.zeros(end, dtype=torch.uint8)
        self._device_bytes = torch.zeros_like(self._host_bytes, device=requests.token_ids.device)
        self._host = {n: self._host_bytes[at].view(t).numpy() for n, (at, t) in spans.items()}
        self._device = {n: self._device_bytes[at].view(t) for n, (at, t) in spans.items()}
        self._token_ids = requests.token_ids.new_zeros(max_tokens)

    def stage(self, batch: Batch, padded_tokens: int, draws: np.ndarray | None = None) -> None:
        requests, block_size = self._requests, self._requests.block_size
        counts, row_length = np.diff(batch.query_starts), requests.token_ids.shape[1]
        rows = batch.rows.repeat(counts)
        first_positions = batch.lengths - batch.query_starts[1:]
        positions = np.arange(batch.token_count) + first_positions.repeat(counts)
        blocks = requests.block_table[rows, positions // block_size]
        padded_requests = min(padded_tokens, self._max_requests)

        self._put("token_sources", rows * row_length + positions, padded_tokens, 0)
        self._put("positions", positions, padded_tokens, 0)
        spare_slots = self._spare_slots[batch.token_count : padded_tokens]
        self._put("slots", blocks * block_size + positions % block_size, padded_tokens, spare_slots)
        self._put("query_starts", batch.query_starts, padded_requests + 1, batch.token_count)
        self._put("lengths", batch.lengths, padded_requests, 1)
        self._put("sampled_tokens", batch.query_starts[1:][batch.sampling] - 1)
        self._put("sampled_targets", (batch.rows * row_length + batch.lengths)[batch.sampling])
        if draws is not None:
            self._put("draws", draws)
        table = requests.block_table[batch.rows].ravel()
        self._put("block_table", table)

        end = self._table_start + table.nbytes
        self._ops.upload(self._host_bytes[:end], self._device_bytes[:end])
        sources, ids = self._device["token_sources"], self._token_ids[:padded_tokens]
        torch.index_select(requests.token_ids.view(-1), 0, sources[:padded_tokens], out=ids)

    def for_model(self, padded_tokens: int) -> ModelInputs:
        device, requests = self._device, min(padded_tokens, self._max_requests)
        attention = AttentionBatch(
            slots=device["slots"][:padded_tokens],
            query_starts=device["query_starts"][: requests + 1],
            lengths=device["lengths"][:requests],
            block_table=device["block_table"].view(-1, self._table_width)[:requests],
            host_query_starts=self._host["query_starts"][: requests + 1],
            host_lengths=self._host["lengths"][:requests],
        )
        positions = device["positions"][:padded_tokens]
        return ModelInputs(self._token_ids[:padded_tokens], positions, attention)

    def for_sampler(self, count: int) -> list[Tensor]:
        """Which of the step's tokens to sample from, where in `token_ids` each result goes, and
        the random draw for each."""
        return [self._device[n][:count] for n in ("sampled_tokens", "sampled_targets", "draws")]

    def _put(
        self, name: str, values: np.ndarray, padded: int = 0, padding: int | np.ndarray = 0
    ) -> None:
        self._host[name][: len(values)] = values
        self._host[name][len(values) : padded] = padding
