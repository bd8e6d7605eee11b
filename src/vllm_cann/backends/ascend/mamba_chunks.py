"""A recurrence over many tokens, computed as matmuls on chunks of tokens.

Within a chunk, the results are one matmul with a triangular matrix. Only the state passes from one
chunk to the next, so the host loops over the chunks of the longest request.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from vllm_cann.ops import Backend

CHUNK = 64


@dataclass(frozen=True)
class ScanInputs:
    query: Tensor  # [tokens, key heads, key size]
    key: Tensor
    value: Tensor  # [tokens, heads, value size]
    log_decay: Tensor  # [tokens, heads], float32
    gain: Tensor  # [tokens, heads], float32: the step, or the delta rule's gate
    is_delta: bool

    def map(self, change: Callable[[Tensor], Tensor]) -> "ScanInputs":
        tensors = self.query, self.key, self.value, self.log_decay, self.gain
        query, key, value, log_decay, gain = map(change, tensors)
        return ScanInputs(query, key, value, log_decay, gain, self.is_delta)


class ChunkedScan:
    """A scan of requests sorted longest first. Chunks are ordered by position, then by request."""

    def __init__(self, ops: Backend, counts: NDArray[np.int32], dtype: torch.dtype) -> None:
        self._dtype = dtype  # the dtype of the matmuls
        offsets = np.arange(0, counts[0], CHUNK)
        positions, requests = np.nonzero(offsets[:, None] < counts)
        self._running: list[int] = np.bincount(positions).tolist()
        within = offsets[positions, None] + np.arange(CHUNK)
        is_real = within < counts[requests, None]
        # Padding reads a row of zeros after the last token, which leaves the state unchanged.
        tokens = np.where(
            is_real, within + (counts.cumsum() - counts)[requests, None], counts.sum()
        )
        self._tokens = ops.to_device(tokens.ravel(), torch.int64)
        self._output_rows = ops.to_device(tokens.argsort(None)[: counts.sum()], torch.int64)
        # For each size 1, 2, 4...: a mask of the lower left quarter of diagonal blocks twice that
        # size.
        rows, columns = np.indices((CHUNK, CHUNK))
        sizes = 2 ** np.arange(CHUNK.bit_length() - 1)[:, None, None]
        quarters = (rows > columns) & ((rows ^ columns) // sizes == 1)
        masks = np.stack([rows == columns, rows >= columns, *quarters])
        self._identity, self._causal, *self._quarters = ops.to_device(masks, torch.float32)

    def run(self, x: ScanInputs, states: Tensor) -> Tensor:
        """Return float32 outputs, and update `states`, float32 [requests, heads, value, key]."""
        heads = x.value.shape[1]
        key_heads = x.key.shape[1]
        matmul = self._matmul
        # Each becomes [chunks, key heads, heads per key head, CHUNK, n].
        x = x.map(lambda v: self._split(v, key_heads))
        logs = x.log_decay.cumsum(-2)
        since_start = logs.exp()
        to_end = (logs[..., -1:, :] - logs).exp()
        between = ((logs - logs.mT) * self._causal).exp() * self._causal
        updates = x.gain * x.value
        corrections = None
        if x.is_delta:  # an update depends on earlier ones, and on the chunk's initial state
            inverse = self._inverse(x.gain * between * matmul(x.key, x.key.mT))
            updates = matmul(inverse, updates)
            corrections = matmul(inverse, x.gain * since_start * x.key)

        states = states.unflatten(1, (key_heads, heads // key_heads))
        recalled = []
        start = 0
        for count in self._running:
            at = slice(start, start + count)
            state = states[:count]
            recalled.append(matmul(x.query[at], state.mT))
            if corrections is not None:
                updates[at].sub_(matmul(corrections[at], state.mT))
            state.mul_(since_start[at, ..., -1:, :])
            state.add_(matmul((updates[at] * to_end[at]).mT, x.key[at]))
            start += count
        out = matmul(between * matmul(x.query, x.key.mT), updates)
        out.addcmul_(torch.cat(recalled), since_start)
        rows = out.permute(0, 3, 1, 2, 4).reshape(len(self._tokens), heads, -1)
        return rows.index_select(0, self._output_rows)

    def _split(self, x: Tensor, key_heads: int) -> Tensor:
        rows = functional.pad(x.flatten(1), (0, 0, 0, 1)).index_select(0, self._tokens)
        chunks = rows.view(len(rows) // CHUNK, CHUNK, key_heads, x.shape[1] // key_heads, -1)
        return chunks.permute(0, 2, 3, 1, 4).contiguous().float()

    def _inverse(self, lower: Tensor) -> Tensor:
        """Invert the identity plus the strict lower triangle, by doubling the diagonal blocks.

        A power series would take as many matmuls, but overflows when keys repeat.
        """
        inverse: Tensor = self._identity - lower * self._quarters[0]
        for quarter in self._quarters[1:]:
            inverse = inverse - self._matmul(self._matmul(inverse, lower * quarter), inverse)
        return inverse

    def _matmul(self, left: Tensor, right: Tensor) -> Tensor:
        return (left.to(self._dtype) @ right.to(self._dtype)).float()
