"""The Mamba operators on the CPU."""

import torch
from torch import Tensor

from vllm_cann.backends.cpu import calls
from vllm_cann.backends.cpu.context import CpuContext
from vllm_cann.backends.cpu.library import Argument, typed
from vllm_cann.ops import MambaMetadata
from vllm_cann.ops.mamba import NORM_EPSILON, MambaHeads, MambaOps


class CpuMamba(MambaOps):
    def __init__(self, backend: CpuContext) -> None:
        self._backend = backend

    def convolve(
        self, x: Tensor, taps: Tensor, bias: Tensor | None, conv_state: Tensor, batch: MambaMetadata
    ) -> Tensor:
        channels, width = taps.shape
        fits = x.shape[1] == channels and conv_state.shape[1:] == (width - 1, channels)
        calls.require(fits, "the input or the conv state does not fit the taps")
        out = x.new_empty(x.shape)
        weights = _floats(taps, channels, width), _floats(bias, channels)
        arguments = *typed(out), *_strided(x), *weights, *typed(conv_state), width, channels
        self._backend.launch("convolve", *arguments, *_requests(batch, x, conv_state))
        return out

    def scan(self, x: MambaHeads, skip: Tensor, ssm_state: Tensor, batch: MambaMetadata) -> Tensor:
        return self._recur(x, None, skip, ssm_state, batch)

    def delta_rule(
        self, x: MambaHeads, gates: Tensor, ssm_state: Tensor, batch: MambaMetadata
    ) -> Tensor:
        return self._recur(x, gates, None, ssm_state, batch)

    def _recur(
        self,
        x: MambaHeads,
        gates: Tensor | None,
        skip: Tensor | None,
        ssm_state: Tensor,
        batch: MambaMetadata,
    ) -> Tensor:
        (_, key_heads, key_size) = x.key.shape
        (_, heads, size) = x.value.shape
        fits = heads % key_heads == 0 and heads * size * key_size <= ssm_state.shape[1]
        calls.require(fits, "the heads do not fit each other or their state")
        out = x.value.new_empty(x.value.shape)
        self._backend.launch(
            "recur",
            *typed(out),
            *(field for v in (x.query, x.key, x.value, x.steps, gates) for field in _strided(v)),
            *(_floats(vector, heads) for vector in (x.step_bias, x.rates, skip)),
            *typed(ssm_state),
            ssm_state.shape[1],
            key_heads,
            key_size,
            heads,
            size,
            NORM_EPSILON,
            *_requests(batch, out, ssm_state),
        )
        return out

    def gated_norm(
        self, x: Tensor, gate: Tensor, weight: Tensor, epsilon: float, gate_first: bool
    ) -> Tensor:
        calls.require(gate.shape == x.shape, "the gate has another shape than x")
        out = x.new_empty(x.shape)
        inputs = *_strided(x), *_strided(gate), *_strided(weight.expand(x.shape[1:]))
        self._backend.launch(
            "gated_norm", *typed(out), *inputs, *x.shape, float(epsilon), gate_first
        )
        return out


def _strided(x: Tensor | None) -> tuple[Argument, ...]:
    rows = None if x is None else calls.as_rows(x.flatten(1))
    return *typed(rows), 0 if rows is None else rows.stride(0)


def _floats(x: Tensor | None, *shape: int) -> Tensor | None:
    fits = x is None or (x.dtype == torch.float32 and x.shape == shape and x.is_contiguous())
    calls.require(fits, f"a weight must be a dense float32 of shape {shape}")
    return x


def _requests(batch: MambaMetadata, x: Tensor, states: Tensor) -> tuple[Argument, ...]:
    calls.require(states.is_contiguous(), "states must be dense")
    calls.require(batch.blocks.is_contiguous(), "the states' blocks must be dense")
    return batch.query_start_loc, batch.blocks, *batch.blocks.shape, len(x), len(states)
