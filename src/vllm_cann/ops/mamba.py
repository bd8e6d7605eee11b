"""The operators of Mamba-2 and of the gated delta rule, which keep one state per request.

`MambaMetadata` says from which block an operator reads a request's state, and to which it writes. A
new request's state is zero. A state may have its own dtype, to which it is rounded as it is stored.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from vllm_cann.ops.types import MambaMetadata

NORM_EPSILON = 1e-6  # added under the square root when the delta rule normalises queries and keys


@dataclass(frozen=True)
class MambaHeads:
    """The inputs of one layer's recurrence. Mamba-2 calls the first four C, B, x and dt.

    A head's state is a matrix S. For each token, with step = softplus(steps + step_bias), S is
    multiplied by exp(rate * step), and the outer product of an update and the key is added. The
    result is S @ query. Adjacent heads share a query and a key.
    """

    query: Tensor  # [tokens, key heads, key size], contiguous within a token
    key: Tensor
    value: Tensor  # [tokens, heads, value size], contiguous within a token
    steps: Tensor  # [tokens, heads]
    step_bias: Tensor  # [heads], float32
    rates: Tensor  # [heads], float32, negative


class MambaOps(ABC):
    """A back end's Mamba operators.

    `ssm_state` is contiguous, with one row per block. A row may be longer than a state, which the
    back end stores at its start in any layout.
    """

    def pack_taps(self, taps: Tensor) -> Tensor:
        """`convolve`'s taps with the strides that it reads fastest."""
        return taps

    def split(self, x: Tensor, widths: Sequence[int], groups: int = 1) -> list[Tensor]:
        """Split the columns of `x`, with the strides that the other operators read fastest.

        The columns are `groups` equal runs, and each run holds its share of every result in turn.
        """
        if groups == 1:
            return list(x.split_with_sizes(widths, 1))
        shares = [width // groups for width in widths]
        runs = x.view(len(x), groups, -1)
        return [part.flatten(1) for part in runs.split_with_sizes(shares, 2)]

    @abstractmethod
    def convolve(
        self, x: Tensor, taps: Tensor, bias: Tensor | None, conv_state: Tensor, batch: MambaMetadata
    ) -> Tensor:
        """SiLU of each channel's causal convolution over `x`, [tokens, channels].

        `taps` is the float32 kernel, [channels, width], oldest first. `bias` is float32 [channels].
        `conv_state` is a contiguous [blocks, width - 1, channels], with a request's latest inputs.
        """

    @abstractmethod
    def scan(self, x: MambaHeads, skip: Tensor, ssm_state: Tensor, batch: MambaMetadata) -> Tensor:
        """The Mamba-2 recurrence, whose update is step * value.

        value * skip is added to the result, where `skip` is float32 [heads].
        """

    @abstractmethod
    def delta_rule(
        self, x: MambaHeads, gates: Tensor, ssm_state: Tensor, batch: MambaMetadata
    ) -> Tensor:
        """The gated delta rule, whose update is sigmoid(gate) * (value - S @ key).

        `gates` is [tokens, heads]. Keys are first scaled to length 1, and queries to length 1 /
        sqrt(key size).
        """

    @abstractmethod
    def gated_norm(
        self, x: Tensor, gate: Tensor, weight: Tensor, epsilon: float, gate_first: bool
    ) -> Tensor:
        """The RMS norm of [tokens, groups, size], multiplied by silu(gate) before or after.

        A token's groups are contiguous. The weight is [size] or [groups, size].
        """


class ReferenceMamba(MambaOps):
    def convolve(
        self, x: Tensor, taps: Tensor, bias: Tensor | None, conv_state: Tensor, batch: MambaMetadata
    ) -> Tensor:
        out = torch.zeros(x.shape)
        for block, tokens, saved in _requests(batch):
            inputs = torch.cat([conv_state[block].float(), x[tokens].float()])
            out[tokens] = (inputs.unfold(0, taps.shape[1], 1) * taps).sum(-1)
            for at, target in saved.items():
                conv_state[target] = inputs[at - tokens.start + 1 :][: taps.shape[1] - 1]
        return functional.silu(out if bias is None else out + bias).to(x.dtype)

    def scan(self, x: MambaHeads, skip: Tensor, ssm_state: Tensor, batch: MambaMetadata) -> Tensor:
        out = _token_by_token(x, x.query.float(), x.key.float(), None, ssm_state, batch)
        return (out + skip[:, None] * x.value).to(x.value.dtype)

    def delta_rule(
        self, x: MambaHeads, gates: Tensor, ssm_state: Tensor, batch: MambaMetadata
    ) -> Tensor:
        query, key = (
            v.float() * (v.float().square().sum(-1, keepdim=True) + NORM_EPSILON).rsqrt()
            for v in (x.query, x.key)
        )
        out = _token_by_token(x, query * key.shape[2] ** -0.5, key, gates, ssm_state, batch)
        return out.to(x.value.dtype)

    def gated_norm(
        self, x: Tensor, gate: Tensor, weight: Tensor, epsilon: float, gate_first: bool
    ) -> Tensor:
        factor = functional.silu(gate.float())
        before, after = (factor, 1) if gate_first else (1, factor)
        normed = functional.rms_norm(x.float() * before, x.shape[-1:], eps=epsilon)
        return (normed * weight * after).to(x.dtype)


def _requests(batch: MambaMetadata) -> Iterator[tuple[int, slice, dict[int, int]]]:
    """Each request's first block, its tokens, and by token the block that gets its state."""
    spans = pairwise(batch.query_start_loc.tolist())
    for blocks, (start, end) in zip(batch.blocks.tolist(), spans, strict=True):
        if start < end:
            saved = range(start, end) if end - start <= batch.width else [end - 1]
            yield blocks[0], slice(start, end), dict(zip(saved, blocks, strict=False))


def _token_by_token(
    x: MambaHeads,
    query: Tensor,
    key: Tensor,
    gates: Tensor | None,
    ssm_state: Tensor,
    batch: MambaMetadata,
) -> Tensor:
    _, heads, size = x.value.shape
    query, key = (v.repeat_interleave(heads // v.shape[1], 1) for v in (query, key))
    steps = functional.softplus(x.steps + x.step_bias)
    out = torch.zeros(x.value.shape)
    stored = ssm_state[:, : heads * size * key.shape[2]].unflatten(1, (heads, size, -1))
    for block, tokens, saved in _requests(batch):
        state = stored[block].float()
        for at in range(tokens.start, tokens.stop):
            state = state * (x.rates * steps[at]).exp()[:, None, None]
            if gates is None:
                update = steps[at, :, None] * x.value[at]
            else:
                error = x.value[at] - (state * key[at, :, None]).sum(-1)
                update = gates[at, :, None].float().sigmoid() * error
            state = state + update[:, :, None] * key[at, :, None]
            out[at] = (state * query[at, :, None]).sum(-1)
            if at in saved:
                stored[saved[at]] = state
    return out
