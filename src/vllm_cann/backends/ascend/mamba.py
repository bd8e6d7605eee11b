"""The layers that keep a state for each request. A head's state is [value size, key size].

Only the delta rule has fused operators. CANN's causal convolutions are for the Ascend 950.
"""

from functools import cached_property

import numpy as np
import torch
import torch_npu
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from vllm_cann.backends.ascend.context import AscendContext
from vllm_cann.backends.ascend.mamba_chunks import ChunkedScan, ScanInputs
from vllm_cann.ops import MambaMetadata
from vllm_cann.ops.mamba import NORM_EPSILON, MambaHeads, MambaOps

# Of the two fused operators, the stricter limits.
_FUSED_HEAD_SIZE, _MOST_FUSED_HEADS = 128, 64


class _Requests:
    """Some of a step's requests, in the given order."""

    def __init__(self, ops: AscendContext, batch: MambaMetadata, chosen: NDArray[np.int64]) -> None:
        self._ops, self.counts = ops, np.diff(batch.query_start_loc_np)[chosen]
        gaps = batch.query_start_loc_np[chosen + 1] - self.counts.cumsum()
        tokens = np.arange(self.counts.sum()) + gaps.repeat(self.counts)
        self.tokens = ops.to_device(tokens, torch.int64)
        self.blocks = ops.to_device(batch.host_blocks[chosen], torch.int64)

    @cached_property
    def device_counts(self) -> Tensor:
        return self._ops.to_device(self.counts, torch.int32)

    @cached_property
    def chunks(self) -> ChunkedScan:
        # The 310P's matrix unit has no float32.
        dtype = torch.float16 if not self._ops.chip.operators.float32_matmul else torch.float32
        return ChunkedScan(self._ops, self.counts, dtype)


class _Step:
    """What the layers of one cache group need for a batch that is not all decodes."""

    def __init__(self, ops: AscendContext, batch: MambaMetadata) -> None:
        self._ops, self._batch = ops, batch
        self._counts = np.trim_zeros(np.diff(batch.query_start_loc_np), "b")
        self._rows: dict[int, list[Tensor]] = {}
        self.blocks = batch.blocks[: len(self._counts)].long()

    @cached_property
    def parts(self) -> list[_Requests]:
        """Those with one token, and the others."""
        order = np.argsort(-self._counts, kind="stable")
        parts = np.split(order, [np.count_nonzero(self._counts > 1)])
        return [_Requests(self._ops, self._batch, part) for part in parts if len(part)]

    def rows(self, kept: int, tokens: int) -> list[Tensor]:
        """To put each request's history before its tokens: the rows of histories + x in that order,
        and there, where each token's window begins and which rows are the new histories."""
        if kept not in self._rows:
            counts, requests = self._counts, np.arange(len(self._counts))
            owners = np.concatenate([requests.repeat(kept), requests.repeat(counts)])
            windows = np.arange(counts.sum()) + kept * requests.repeat(counts)
            latest = (counts.cumsum() + kept * requests)[:, None] + np.arange(kept)
            rows = owners.argsort(kind="stable"), np.pad(windows, (0, tokens - len(windows)))
            self._rows[kept] = [
                self._ops.to_device(v, torch.int64) for v in (*rows, latest.ravel())
            ]
        return self._rows[kept]


class AscendMamba(MambaOps):
    def __init__(self, backend: AscendContext) -> None:
        self._backend = backend

    def convolve(
        self, x: Tensor, taps: Tensor, bias: Tensor | None, history: Tensor, batch: MambaMetadata
    ) -> Tensor:
        taps, kept, once = taps.T, taps.shape[1] - 1, self._backend.once_a_pass
        if self._is_decode(batch, x):
            blocks = once(Tensor.long, batch.blocks)
            window = torch.cat([history.index_select(0, blocks).float(), x[:, None].float()], 1)
            history.index_copy_(0, blocks, window[:, 1:].to(history.dtype))
            sums = (window * taps).sum(1)
        elif not batch.query_start_loc_np[-1]:
            return x.new_zeros(x.shape)
        else:
            step = once(_Step, self._backend, batch)
            order, windows, latest = step.rows(kept, len(x))
            before = history.index_select(0, step.blocks)
            inputs = torch.cat([before.flatten(0, 1).to(x.dtype), x]).index_select(0, order)
            after = inputs.index_select(0, latest).view(before.shape)
            history.index_copy_(0, step.blocks, after.to(history.dtype))
            inputs, length = inputs.float(), len(inputs) - kept
            sums = inputs[kept:] * taps[kept]
            for tap in range(kept):
                sums.addcmul_(inputs[tap : tap + length], taps[tap])
            sums = sums.index_select(0, windows)
        return functional.silu(sums if bias is None else sums + bias).to(x.dtype)

    def scan(self, x: MambaHeads, skip: Tensor, matrices: Tensor, batch: MambaMetadata) -> Tensor:
        steps = functional.softplus(x.steps + x.step_bias)
        operands = ScanInputs(x.query, x.key, x.value, steps * x.rates, steps, is_delta=False)
        out = self._recur(operands, matrices, batch)
        return out.addcmul_(x.value.float(), skip[:, None]).to(x.value.dtype)

    def delta_rule(
        self, x: MambaHeads, gates: Tensor, matrices: Tensor, batch: MambaMetadata
    ) -> Tensor:
        log_decay = functional.softplus(x.steps + x.step_bias) * x.rates
        size = x.key.shape[2]
        dtype = torch.bfloat16 if self._is_fused(x.key, x.value, matrices) else torch.float32
        # An RMS norm leaves a length of sqrt(size).
        query, key = (
            self._backend.rms_norm(
                v.to(dtype), v.new_full((size,), weight, dtype=dtype), NORM_EPSILON / size
            )
            for v, weight in ((x.query, 1 / size), (x.key, size**-0.5))
        )
        gain = gates.to(dtype).sigmoid()
        operands = ScanInputs(query, key, x.value, log_decay, gain, is_delta=True)
        return self._recur(operands, matrices, batch).to(x.value.dtype)

    def gated_norm(
        self, x: Tensor, gate: Tensor, weight: Tensor, epsilon: float, gate_first: bool
    ) -> Tensor:
        norm, factor = self._backend.rms_norm, functional.silu(gate.float())
        if gate_first:
            return (norm(x * factor, None, epsilon) * weight).to(x.dtype)
        return (norm(x.float(), None, epsilon) * weight * factor).to(x.dtype)

    def _is_decode(self, batch: MambaMetadata, x: Tensor) -> bool:
        """Whether token n belongs to request n."""
        if self._backend.capture_in_progress is not None:
            return True
        return len(batch.blocks) == len(x) and bool((np.diff(batch.query_start_loc_np) == 1).all())

    def _is_fused(self, key: Tensor, value: Tensor, matrices: Tensor) -> bool:
        _, heads, size = value.shape
        return (
            value.dtype == matrices.dtype == torch.bfloat16
            and size == key.shape[2] == _FUSED_HEAD_SIZE
            and heads <= _MOST_FUSED_HEADS
            and matrices.shape[1] % (heads * size * size) == 0
        )

    def _recur(self, x: ScanInputs, matrices: Tensor, batch: MambaMetadata) -> Tensor:
        is_fused = x.is_delta and self._is_fused(x.key, x.value, matrices)
        advance = _advance_fused if is_fused else _advance
        if self._is_decode(batch, x.value):
            return advance(x, matrices, self._backend.once_a_pass(Tensor.long, batch.blocks))
        out = x.value.new_zeros(x.value.shape, dtype=torch.bfloat16 if is_fused else torch.float32)
        for part in self._backend.once_a_pass(_Step, self._backend, batch).parts:
            chosen = x.map(lambda v, tokens=part.tokens: v.index_select(0, tokens))  # type: ignore[misc]
            if part.counts[0] == 1:
                results = advance(chosen, matrices, part.blocks)
            else:
                results = _prefill(chosen, matrices, part, is_fused)
            out.index_copy_(0, part.tokens, results)
        return out


def _prefill(x: ScanInputs, matrices: Tensor, requests: _Requests, is_fused: bool) -> Tensor:
    states = _read(x, matrices, requests.blocks)
    out: Tensor
    if is_fused:
        out, states = torch_npu.npu_chunk_gated_delta_rule(
            *(x.query, x.key, x.value),
            **{"beta": x.gain, "g": x.log_decay, "scale": 1.0},
            initial_state=states.contiguous(),
            actual_seq_lengths=requests.device_counts,
        )
    else:
        states = states.float().contiguous()
        out = requests.chunks.run(x, states)
    _write(states, matrices, requests.blocks)
    return out


def _advance_fused(x: ScanInputs, matrices: Tensor, blocks: Tensor) -> Tensor:
    """One token for each request, with the states updated where they lie."""
    states = matrices.view(-1, *x.value.shape[1:], x.key.shape[2])
    out: Tensor = torch_npu.npu_recurrent_gated_delta_rule(
        *(x.query, x.key, x.value.contiguous(), states),
        **{"beta": x.gain, "g": x.log_decay, "scale": 1.0},
        actual_seq_lengths=torch.ones_like(blocks, dtype=torch.int32),
        ssm_state_indices=(blocks * (len(states) // len(matrices))).int(),
    )
    return out


def _advance(x: ScanInputs, matrices: Tensor, blocks: Tensor) -> Tensor:
    """One token for each request, on the vector unit: the matrix unit would fill one row of 16."""
    tokens, key_heads, key_size = x.key.shape
    query, key = (v.float().view(tokens, key_heads, 1, 1, key_size) for v in (x.query, x.key))
    # Block 0 is left as zeros. Spare tokens read it as keys, of what may be another type.
    is_real = (blocks > 0)[:, None]
    decay, gain, value = (
        v.reshape(tokens, key_heads, x.value.shape[1] // key_heads, -1, 1)
        for v in (x.log_decay.exp() * is_real, x.gain * is_real, x.value.float())
    )
    states = _read(x, matrices, blocks).unflatten(1, (key_heads, -1)) * decay
    if x.is_delta:
        value = value - (states * key).sum(-1, keepdim=True)
    states.addcmul_(gain * value, key)
    _write(states, matrices, blocks)
    return torch.sum(states * query, -1).flatten(1, 2)


# These two move whole rows: given a view with gaps, CANN would first copy all of the cache.
def _read(x: ScanInputs, matrices: Tensor, blocks: Tensor) -> Tensor:
    (_, heads, size), key_size = x.value.shape, x.key.shape[2]
    rows = matrices.index_select(0, blocks)[:, : heads * size * key_size]
    return rows.view(-1, heads, size, key_size)


def _write(states: Tensor, matrices: Tensor, blocks: Tensor) -> None:
    rows = states.flatten(1).to(matrices.dtype)
    spare = matrices.shape[1] - rows.shape[1]
    matrices.index_copy_(0, blocks, functional.pad(rows, (0, spare)) if spare else rows)
