"""A recurrence over many tokens, as matrix products on chunks of them.

Within a chunk, every token's result is a product with a triangular matrix. Only the state passes
from one chunk to the next, so the host loops over the chunks of the longest request.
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
    """For requests in falling order of length: all first chunks, then all second ones, and on."""

    def __init__(self, ops: Backend, counts: NDArray[np.int32], dtype: torch.dtype) -> None:
        self._dtype = dtype  # in which the matrix unit multiplies
        offsets = np.arange(0, counts[0], CHUNK)
        positions, requests = np.nonzero(offsets[:, None] < counts)
        self._running: list[int] = np.bincount(positions).tolist()
        within = offsets[positions, None] + np.arange(CHUNK)
        is_real = within < counts[requests, None]
        # Padding reads a row of zeros after the last token, which leaves a state as it is.
        tokens = np.where(
            is_real, within + (counts.cumsum() - counts)[requests, None], counts.sum()
        )
        self._tokens = ops.to_device(tokens.ravel(), torch.int64)
        self._places = ops.to_device(tokens.argsort(None)[: counts.sum()], torch.int64)
        # For each size 1, 2, 4...: the lower left quarter of each diagonal block of twice that.
        rows, columns = np.indices((CHUNK, CHUNK))
        sizes = 2 ** np.arange(CHUNK.bit_length() - 1)[:, None, None]
        quarters = (rows > columns) & ((rows ^ columns) // sizes == 1)
        masks = np.stack([rows == columns, rows >= columns, *quarters])
        self._identity, self._causal, *self._quarters = ops.to_device(masks, torch.float32)

    def run(self, x: ScanInputs, states: Tensor) -> Tensor:
        """The float32 results. `states`, float32 [requests, heads, value, key], is overwritten."""
        heads, key_heads, product = x.value.shape[1], x.key.shape[1], self._product
        x = x.map(lambda v: self._split(v, key_heads))  # [chunks, key heads, its heads, CHUNK, n]
        logs = x.log_decay.cumsum(-2)
        since_start, to_end = logs.exp(), (logs[..., -1:, :] - logs).exp()
        between = ((logs - logs.mT) * self._causal).exp() * self._causal
        updates, corrections = x.gain * x.value, None
        if x.is_delta:  # each update depends on those before it, and on the chunk's first state
            inverse = self._inverse(x.gain * between * product(x.key, x.key.mT))
            updates = product(inverse, updates)
            corrections = product(inverse, x.gain * since_start * x.key)

        states = states.unflatten(1, (key_heads, heads // key_heads))
        recalled, start = [], 0
        for count in self._running:
            at, state = slice(start, start + count), states[:count]
            recalled.append(product(x.query[at], state.mT))
            if corrections is not None:
                updates[at].sub_(product(corrections[at], state.mT))
            state.mul_(since_start[at, ..., -1:, :])
            state.add_(product((updates[at] * to_end[at]).mT, x.key[at]))
            start += count
        out = product(between * product(x.query, x.key.mT), updates)
        out.addcmul_(torch.cat(recalled), since_start)
        rows = out.permute(0, 3, 1, 2, 4).reshape(len(self._tokens), heads, -1)
        return rows.index_select(0, self._places)

    def _split(self, x: Tensor, key_heads: int) -> Tensor:
        rows = functional.pad(x.flatten(1), (0, 0, 0, 1)).index_select(0, self._tokens)
        chunks = rows.view(len(rows) // CHUNK, CHUNK, key_heads, x.shape[1] // key_heads, -1)
        return chunks.permute(0, 2, 3, 1, 4).contiguous().float()

    def _inverse(self, lower: Tensor) -> Tensor:
        """Of the identity plus what lies below the diagonal, by doubling the diagonal blocks.

        A series in powers of the matrix takes as many products, but overflows when keys repeat.
        """
        inverse: Tensor = self._identity - lower * self._quarters[0]
        for quarter in self._quarters[1:]:
            inverse = inverse - self._product(self._product(inverse, lower * quarter), inverse)
        return inverse

    def _product(self, left: Tensor, right: Tensor) -> Tensor:
        return (left.to(self._dtype) @ right.to(self._dtype)).float()
