"""The Mamba operators on Ascend. A head's state is [value size, key size].

Only the delta rule has fused operators. CANN's causal convolutions need the Ascend 950.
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

# The stricter of the two fused operators' limits.
_FUSED_HEAD_SIZE = 128
_MAX_FUSED_HEADS = 64


class _Requests:
    """A subset of a step's requests, in the given order."""

    def __init__(self, ops: AscendContext, batch: MambaMetadata, chosen: NDArray[np.int64]) -> None:
        self._ops = ops
        self.counts = np.diff(batch.query_start_loc_np)[chosen]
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
    """The indices that a cache group's layers share, for a batch that is not all decodes."""

    def __init__(self, ops: AscendContext, batch: MambaMetadata) -> None:
        self._ops = ops
        self._batch = batch
        self._counts = np.trim_zeros(np.diff(batch.query_start_loc_np), "b")
        self._rows: dict[int, list[Tensor]] = {}
        self.blocks = batch.blocks[: len(self._counts)].long()

    @cached_property
    def parts(self) -> list[_Requests]:
        """The requests with several tokens, longest first, and then those with one token."""
        order = np.argsort(-self._counts, kind="stable")
        parts = np.split(order, [np.count_nonzero(self._counts > 1)])
        return [_Requests(self._ops, self._batch, part) for part in parts if len(part)]

    def rows(self, kept: int, tokens: int) -> list[Tensor]:
        """Three index tensors for the convolution.

        The first reorders cat(conv states, x) so that each request's state precedes its tokens. In
        that order, the second gives the start of each token's window, and the third the rows of the
        new conv states.
        """
        if kept not in self._rows:
            counts = self._counts
            requests = np.arange(len(self._counts))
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
        self, x: Tensor, taps: Tensor, bias: Tensor | None, conv_state: Tensor, batch: MambaMetadata
    ) -> Tensor:
        taps, kept, once = taps.T, taps.shape[1] - 1, self._backend.once_a_pass
        if self._is_decode(batch, x):
            blocks = once(Tensor.long, batch.blocks)
            window = torch.cat([conv_state.index_select(0, blocks).float(), x[:, None].float()], 1)
            conv_state.index_copy_(0, blocks, window[:, 1:].to(conv_state.dtype))
            sums = (window * taps).sum(1)
        elif not batch.query_start_loc_np[-1]:
            return x.new_zeros(x.shape)
        else:
            step = once(_Step, self._backend, batch)
            order, windows, latest = step.rows(kept, len(x))
            before = conv_state.index_select(0, step.blocks)
            inputs = torch.cat([before.flatten(0, 1).to(x.dtype), x]).index_select(0, order)
            after = inputs.index_select(0, latest).view(before.shape)
            conv_state.index_copy_(0, step.blocks, after.to(conv_state.dtype))
            inputs, length = inputs.float(), len(inputs) - kept
            sums = inputs[kept:] * taps[kept]
            for tap in range(kept):
                sums.addcmul_(inputs[tap : tap + length], taps[tap])
            sums = sums.index_select(0, windows)
        return functional.silu(sums if bias is None else sums + bias).to(x.dtype)

    def scan(self, x: MambaHeads, skip: Tensor, ssm_state: Tensor, batch: MambaMetadata) -> Tensor:
        steps = functional.softplus(x.steps + x.step_bias)
        operands = ScanInputs(x.query, x.key, x.value, steps * x.rates, steps, is_delta=False)
        out = self._recur(operands, ssm_state, batch)
        return out.addcmul_(x.value.float(), skip[:, None]).to(x.value.dtype)

    def delta_rule(
        self, x: MambaHeads, gates: Tensor, ssm_state: Tensor, batch: MambaMetadata
    ) -> Tensor:
        log_decay = functional.softplus(x.steps + x.step_bias) * x.rates
        size = x.key.shape[2]
        dtype = torch.bfloat16 if self._is_fused(x.key, x.value, ssm_state) else torch.float32
        # An RMS norm gives length sqrt(size), which the weights scale to the length wanted.
        query, key = (
            self._backend.rms_norm(
                v.to(dtype), v.new_full((size,), weight, dtype=dtype), NORM_EPSILON / size
            )
            for v, weight in ((x.query, 1 / size), (x.key, size**-0.5))
        )
        gain = gates.to(dtype).sigmoid()
        operands = ScanInputs(query, key, x.value, log_decay, gain, is_delta=True)
        return self._recur(operands, ssm_state, batch).to(x.value.dtype)

    def gated_norm(
        self, x: Tensor, gate: Tensor, weight: Tensor, epsilon: float, gate_first: bool
    ) -> Tensor:
        norm = self._backend.rms_norm
        factor = functional.silu(gate.float())
        if gate_first:
            return (norm(x * factor, None, epsilon) * weight).to(x.dtype)
        return (norm(x.float(), None, epsilon) * weight * factor).to(x.dtype)

    def _is_decode(self, batch: MambaMetadata, x: Tensor) -> bool:
        """Whether token n belongs to request n."""
        if self._backend.capture_in_progress is not None:
            return True
        return len(batch.blocks) == len(x) and bool((np.diff(batch.query_start_loc_np) == 1).all())

    def _is_fused(self, key: Tensor, value: Tensor, ssm_state: Tensor) -> bool:
        _, heads, size = value.shape
        return (
            value.dtype == ssm_state.dtype == torch.bfloat16
            and size == key.shape[2] == _FUSED_HEAD_SIZE
            and heads <= _MAX_FUSED_HEADS
            and ssm_state.shape[1] % (heads * size * size) == 0
        )

    def _recur(self, x: ScanInputs, ssm_state: Tensor, batch: MambaMetadata) -> Tensor:
        is_fused = x.is_delta and self._is_fused(x.key, x.value, ssm_state)
        advance = _advance_fused if is_fused else _advance
        if self._is_decode(batch, x.value):
            return advance(x, ssm_state, self._backend.once_a_pass(Tensor.long, batch.blocks))
        out = x.value.new_zeros(x.value.shape, dtype=torch.bfloat16 if is_fused else torch.float32)
        for part in self._backend.once_a_pass(_Step, self._backend, batch).parts:
            chosen = x.map(lambda v, tokens=part.tokens: v.index_select(0, tokens))  # type: ignore[misc]
            if part.counts[0] == 1:
                results = advance(chosen, ssm_state, part.blocks)
            else:
                results = _prefill(chosen, ssm_state, part, is_fused)
            out.index_copy_(0, part.tokens, results)
        return out


def _prefill(x: ScanInputs, ssm_state: Tensor, requests: _Requests, is_fused: bool) -> Tensor:
    states = _read(x, ssm_state, requests.blocks)
    out: Tensor
    if is_fused:
        out, states = torch_npu.npu_chunk_gated_delta_rule(
            x.query,
            x.key,
            x.value,
            **{"beta": x.gain, "g": x.log_decay, "scale": 1.0},
            initial_state=states.contiguous(),
            actual_seq_lengths=requests.device_counts,
        )
    else:
        states = states.float().contiguous()
        out = requests.chunks.run(x, states)
    _write(states, ssm_state, requests.blocks)
    return out


def _advance_fused(x: ScanInputs, ssm_state: Tensor, blocks: Tensor) -> Tensor:
    """Advance each request by one token, updating the states in place."""
    states = ssm_state.view(-1, *x.value.shape[1:], x.key.shape[2])
    out: Tensor = torch_npu.npu_recurrent_gated_delta_rule(
        x.query,
        x.key,
        x.value.contiguous(),
        states,
        **{"beta": x.gain, "g": x.log_decay, "scale": 1.0},
        actual_seq_lengths=torch.ones_like(blocks, dtype=torch.int32),
        ssm_state_indices=(blocks * (len(states) // len(ssm_state))).int(),
    )
    return out


def _advance(x: ScanInputs, ssm_state: Tensor, blocks: Tensor) -> Tensor:
    """Advance each request by one token, on the vector unit.

    The matrix unit would use only one of its 16 rows.
    """
    tokens, key_heads, key_size = x.key.shape
    query, key = (v.float().view(tokens, key_heads, 1, 1, key_size) for v in (x.query, x.key))
    # Keep block 0 zero: padding tokens read it as attention keys, perhaps of another dtype.
    is_real = (blocks > 0)[:, None]
    decay, gain, value = (
        v.reshape(tokens, key_heads, x.value.shape[1] // key_heads, -1, 1)
        for v in (x.log_decay.exp() * is_real, x.gain * is_real, x.value.float())
    )
    states = _read(x, ssm_state, blocks).unflatten(1, (key_heads, -1)) * decay
    if x.is_delta:
        value = value - (states * key).sum(-1, keepdim=True)
    states.addcmul_(gain * value, key)
    _write(states, ssm_state, blocks)
    return torch.sum(states * query, -1).flatten(1, 2)


# `_read` and `_write` move whole rows. Given a strided view, CANN would first copy the whole cache.
def _read(x: ScanInputs, ssm_state: Tensor, blocks: Tensor) -> Tensor:
    (_, heads, size) = x.value.shape
    key_size = x.key.shape[2]
    rows = ssm_state.index_select(0, blocks)[:, : heads * size * key_size]
    return rows.view(-1, heads, size, key_size)


def _write(states: Tensor, ssm_state: Tensor, blocks: Tensor) -> None:
    rows = states.flatten(1).to(ssm_state.dtype)
    padding = ssm_state.shape[1] - rows.shape[1]
    ssm_state.index_copy_(0, blocks, functional.pad(rows, (0, padding)) if padding else rows)
