"""The Mamba operators on Ascend. A head's state is [value size, key size].

Only the delta rule has fused operators. CANN's causal convolutions need the Ascend 950.
"""

from collections.abc import Sequence
from functools import cache, cached_property, partial
from math import gcd

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from vllm_cann.backends.ascend.context import AscendContext
from vllm_cann.backends.ascend.mamba_chunks import ChunkedScan, ScanInputs
from vllm_cann.backends.ascend.mamba_fused import FusedDeltaRule
from vllm_cann.ops import MambaMetadata
from vllm_cann.ops.mamba import NORM_EPSILON, MambaHeads, MambaOps


class _Requests:
    """A subset of a step's requests, in the given order."""

    def __init__(self, ops: AscendContext, batch: MambaMetadata, chosen: NDArray[np.int64]) -> None:
        self._ops = ops
        self.counts = np.diff(batch.query_start_loc_np)[chosen]
        gaps = batch.query_start_loc_np[chosen + 1] - self.counts.cumsum()
        tokens = np.arange(self.counts.sum()) + gaps.repeat(self.counts)
        self.tokens = ops.to_device(tokens, torch.int64)
        # [requests, tokens of each], or [requests, 1] for those that keep only their last state.
        self.is_prefill = self.counts[0] > batch.width
        columns = np.arange(1 if self.is_prefill else self.counts[0])
        self.blocks = _select(ops, batch.blocks, chosen[:, None] * batch.width + columns)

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
        self.sources = _first_blocks(batch.blocks[: len(self._counts)])
        # Each state that is kept: its request, and the tokens of that request before it.
        is_short = self._counts <= batch.width
        kept = np.where(is_short, self._counts, 1)
        self._owners, columns = np.nonzero(np.arange(batch.width) < kept[:, None])
        self._tokens = np.where(is_short[self._owners], columns + 1, self._counts[self._owners])
        self.targets = self.sources
        if batch.width > 1:
            self.targets = _select(ops, batch.blocks, self._owners * batch.width + columns)

    @cached_property
    def parts(self) -> list[_Requests]:
        """The prefills, longest first, and then the other requests by their number of tokens."""
        order = np.argsort(-self._counts, kind="stable")
        kinds = self._counts[order].clip(max=self._batch.width + 1)
        parts = np.split(order, np.flatnonzero(np.diff(kinds)) + 1)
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
            firsts = counts.cumsum() - counts + kept * requests
            latest = (firsts[self._owners] + self._tokens)[:, None] + np.arange(kept)
            rows = owners.argsort(kind="stable"), np.pad(windows, (0, tokens - len(windows)))
            self._rows[kept] = [
                self._ops.to_device(v, torch.int64) for v in (*rows, latest.ravel())
            ]
        return self._rows[kept]


class AscendMamba(MambaOps):
    def __init__(self, backend: AscendContext) -> None:
        self._backend = backend
        self._fused = FusedDeltaRule(backend)

    def pack_taps(self, taps: Tensor) -> Tensor:
        return taps.T.contiguous().T

    def split(self, x: Tensor, widths: Sequence[int], groups: int = 1) -> list[Tensor]:
        """One gather makes all results contiguous, where CANN would copy each slice."""
        if len(x) == groups == 1:
            return super().split(x, widths)
        unit = gcd(*widths) // groups
        shares = tuple(width // groups // unit for width in widths)
        order = self._backend.once_a_pass(cache, _split_order)(len(x) * groups, shares, x.device)
        gathered = x.reshape(-1, unit).index_select(0, order).view(-1)
        parts = gathered.split_with_sizes([len(x) * width for width in widths])
        return [part.view(len(x), -1) for part in parts]

    def convolve(
        self, x: Tensor, taps: Tensor, bias: Tensor | None, conv_state: Tensor, batch: MambaMetadata
    ) -> Tensor:
        taps, kept, once = taps.T, taps.shape[1] - 1, self._backend.once_a_pass
        if (blocks := self._decode_blocks(batch, x)) is not None:
            # With time as the first axis, the new state is a contiguous part of the window.
            sources, order, targets = once(_conv_rows, blocks, kept)
            history = conv_state.flatten(0, 1)
            window = torch.cat([history.index_select(0, sources).to(x.dtype), x])
            if order is not None:
                window = window.index_select(0, order)
            history.index_copy_(0, targets, window[len(x) :].to(history.dtype))
            sums = (window.view(-1, *x.shape) * taps[:, None]).sum(0)
        elif not batch.query_start_loc_np[-1]:
            return x.new_zeros(x.shape)
        else:
            step = once(_Step, self._backend, batch)
            order, windows, latest = step.rows(kept, len(x))
            before = conv_state.index_select(0, step.sources)
            inputs = torch.cat([before.flatten(0, 1).to(x.dtype), x]).index_select(0, order)
            after = inputs.index_select(0, latest).view(-1, *before.shape[1:])
            conv_state.index_copy_(0, step.targets, after.to(conv_state.dtype))
            inputs, length = inputs.float(), len(inputs) - kept
            sums = inputs[kept:] * taps[kept]
            for tap in range(kept):
                sums.addcmul_(inputs[tap : tap + length], taps[tap])
            sums = sums.index_select(0, windows)
        return functional.silu(sums if bias is None else sums + bias).to(x.dtype)

    def scan(self, x: MambaHeads, skip: Tensor, ssm_state: Tensor, batch: MambaMetadata) -> Tensor:
        steps = functional.softplus(x.steps + x.step_bias)
        operands = ScanInputs(x.query, x.key, x.value, steps * x.rates, steps, is_delta=False)
        out = self._recur(operands, 1.0, ssm_state, batch)
        return out.addcmul_(x.value.float(), skip[:, None]).to(x.value.dtype)

    def delta_rule(
        self, x: MambaHeads, gates: Tensor, ssm_state: Tensor, batch: MambaMetadata
    ) -> Tensor:
        log_decay = functional.softplus(x.steps + x.step_bias) * x.rates
        shapes = x.key, x.value, ssm_state
        is_all_fused = self._fused.can_advance(*shapes) and (
            self._decode_blocks(batch, x.value) is not None or self._fused.can_prefill(*shapes)
        )
        dtype = torch.bfloat16 if is_all_fused else torch.float32
        size = x.key.shape[2]
        weight = self._backend.once_a_pass(self._unit_length_weight, size, dtype)
        both = _stack(x.query, x.key).to(dtype)
        query, key = self._backend.rms_norm(both, weight, NORM_EPSILON / size)
        scale = size**-0.5
        if not is_all_fused:  # only the fused operators apply a scale
            query, scale = query * scale, 1.0
        gain = gates.to(dtype).sigmoid()
        operands = ScanInputs(query, key, x.value, log_decay, gain, is_delta=True)
        return self._recur(operands, scale, ssm_state, batch).to(x.value.dtype)

    def gated_norm(
        self, x: Tensor, gate: Tensor, weight: Tensor, epsilon: float, gate_first: bool
    ) -> Tensor:
        norm = self._backend.rms_norm
        if gate_first:
            return (norm(x * functional.silu(gate.float()), None, epsilon) * weight).to(x.dtype)
        if weight.dim() == 1:
            normed = norm(x, weight, epsilon)
        else:
            normed = (norm(x.float(), None, epsilon) * weight).to(x.dtype)
        # As many kernels as SiLU and a product, with one rounding fewer.
        return self._backend.swiglu(torch.cat([gate.flatten(1), normed.flatten(1)], 1)).view_as(x)

    def _unit_length_weight(self, size: int, dtype: torch.dtype) -> Tensor:
        """An RMS norm gives length sqrt(size), and this weight scales that to 1."""
        return torch.full((size,), size**-0.5, dtype=dtype, device=self._backend.device)

    def _decode_blocks(self, batch: MambaMetadata, x: Tensor) -> Tensor | None:
        """The requests' blocks, if each block belongs to one token of `x`, in order."""
        if self._backend.capture_in_progress is not None:
            return batch.blocks
        blocks = self._backend.once_a_pass(_blocks_if_uniform, batch)
        return blocks if blocks is not None and blocks.numel() == len(x) else None

    def _recur(
        self, x: ScanInputs, scale: float, ssm_state: Tensor, batch: MambaMetadata
    ) -> Tensor:
        if (blocks := self._decode_blocks(batch, x.value)) is not None:
            return self._decode(x, scale, ssm_state, blocks)
        out = x.value.new_zeros(x.value.shape, dtype=x.gain.dtype)
        for part in self._backend.once_a_pass(_Step, self._backend, batch).parts:
            chosen = x.map(lambda v, tokens=part.tokens: v.index_select(0, tokens))  # type: ignore[misc]
            if part.is_prefill:
                results = self._prefill(chosen, scale, ssm_state, part)
            else:
                results = self._decode(chosen, scale, ssm_state, part.blocks)
            out.index_copy_(0, part.tokens, results.to(out.dtype))
        return out

    def _decode(self, x: ScanInputs, scale: float, ssm_state: Tensor, blocks: Tensor) -> Tensor:
        if x.is_delta and self._fused.can_advance(x.key, x.value, ssm_state):
            return self._fused.advance(x, scale, ssm_state, blocks)
        return _advance(x, ssm_state, self._backend.once_a_pass(_by_token, blocks))

    def _prefill(
        self, x: ScanInputs, scale: float, ssm_state: Tensor, requests: _Requests
    ) -> Tensor:
        blocks = requests.blocks.view(-1)
        states = _read(x, ssm_state, blocks)
        if x.gain.dtype == torch.bfloat16:  # `delta_rule` chose the fused operators
            out, states = self._fused.prefill(x, scale, states.contiguous(), requests.device_counts)
        else:
            states = states.float().contiguous()
            out = requests.chunks.run(x, states)
        _write(states, ssm_state, blocks)
        return out


def _split_order(runs: int, shares: tuple[int, ...], device: torch.device) -> Tensor:
    """The indices that gather the first share of every run, then the second share, and so on."""
    places = torch.arange(runs * sum(shares), dtype=torch.int32, device=device).view(runs, -1)
    return torch.cat([part.flatten() for part in places.split_with_sizes(shares, 1)])


def _select(ops: AscendContext, blocks: Tensor, places: np.ndarray) -> Tensor:
    """Under async scheduling, only the device knows which blocks follow the accepted drafts."""
    chosen = blocks.view(-1).index_select(0, ops.to_device(places.ravel(), torch.int32))
    return chosen.view(places.shape).long()


def _blocks_if_uniform(batch: MambaMetadata) -> Tensor | None:
    counts = np.trim_zeros(np.diff(batch.query_start_loc_np), "b")
    return batch.blocks[: len(counts)] if (counts == batch.width).all() else None


def _first_blocks(blocks: Tensor) -> Tensor:
    return blocks[:, 0].long()


def _by_token(blocks: Tensor) -> Tensor:
    return blocks.T.contiguous().long()


def _conv_rows(blocks: Tensor, kept: int) -> tuple[Tensor, Tensor | None, Tensor]:
    """The indices of a decode step's convolution.

    The first reads every request's oldest input, then its next input, and so on. With draft tokens,
    the second reorders cat(those, x) to every token's oldest input, then its next, and so on. The
    third has the rows of the tokens' new states, in that order.
    """
    arange = partial(torch.arange, dtype=blocks.dtype, device=blocks.device)
    requests, width = blocks.shape
    targets = torch.add(arange(kept)[:, None, None], blocks, alpha=kept).long()
    if width == 1:
        return targets.view(-1), None, targets.view(-1)
    stored, given = arange(requests * (kept + width)).split([requests * kept, requests * width])
    inputs = torch.cat([stored.view(kept, requests).T, given.view(requests, width)], 1)
    order = inputs.unfold(1, width, 1).transpose(0, 1).flatten()
    return targets[..., 0].flatten().contiguous(), order, targets.view(-1)


def _stack(first: Tensor, second: Tensor) -> Tensor:
    """`torch.stack`, without a kernel if `split` has left the two next to each other."""
    is_adjacent = (
        first.is_contiguous()
        and second.is_contiguous()
        and first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()
        and second.data_ptr() == first.data_ptr() + first.nbytes
    )
    if is_adjacent:
        return first.as_strided((2, first.numel()), (first.numel(), 1)).view(2, *first.shape)
    return torch.stack([first, second])


def _advance(x: ScanInputs, ssm_state: Tensor, blocks: Tensor) -> Tensor:
    """Advance all requests token by token, on the vector unit. `blocks` is [tokens, requests].

    The matrix unit would use only one of its 16 rows.
    """
    _, key_heads, key_size = x.key.shape
    if len(blocks) > 1:  # so that each turn of the loop reads contiguous slices
        x = x.map(lambda v: v.unflatten(0, (-1, len(blocks))).transpose(0, 1).flatten(0, 1))
    queries, keys = (
        v.float().view(*blocks.shape, key_heads, 1, 1, key_size) for v in (x.query, x.key)
    )
    # Keep block 0 zero: padding tokens read it as attention keys, perhaps of another dtype.
    is_real = (blocks > 0).view(-1, 1)
    decays, gains, values = (
        v.reshape(*blocks.shape, key_heads, x.value.shape[1] // key_heads, -1, 1)
        for v in (x.log_decay.exp() * is_real, x.gain * is_real, x.value.float())
    )
    states = _read(x, ssm_state, blocks[0]).unflatten(1, (key_heads, -1))
    outputs = []
    for at, (key, value) in enumerate(zip(keys, values, strict=True)):
        states = states * decays[at]
        if x.is_delta:
            value = value - (states * key).sum(-1, keepdim=True)
        states.addcmul_(gains[at] * value, key)
        _write(states, ssm_state, blocks[at])
        outputs.append(torch.sum(states * queries[at], -1).flatten(1, 2))
    return torch.stack(outputs, 1).flatten(0, 1) if len(outputs) > 1 else outputs[0]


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
