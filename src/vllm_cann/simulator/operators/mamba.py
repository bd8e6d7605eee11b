"""The gated delta rule.

The documented formula is S = a S + b (v - a S k) k^T with a = e^g, and then o = scale S q.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from vllm_cann.hardware import Chip
from vllm_cann.simulator.chips import A2_A3
from vllm_cann.simulator.errors import Source, require
from vllm_cann.simulator.operators.base import Call, Operator, Results
from vllm_cann.simulator.operators.limits import (
    given,
    refuse_unmodelled,
    require_ndim,
    require_one_type,
    require_shape,
)

_MAX_RECURRENT_TOKENS = 8


def _check(call: Call, chip: Chip, state: str, *others: str) -> None:
    for name in ("beta", "scale", "actual_seq_lengths", state, *others):
        require(getattr(call, name) is not None, f"{name} must be given", Source.DOCS)
    require_one_type(call, ("query", "key", "value", "beta"), (torch.bfloat16,), Source.DOCS)
    require_one_type(call, ("actual_seq_lengths", *others), (torch.int32,), Source.DOCS)
    for name, rank in ("query", 3), ("value", 3), (state, 4), ("actual_seq_lengths", 1):
        require_ndim(call, name, rank, Source.DOCS)
    tokens, key_heads, key_size = call.query.shape
    _, heads, size = call.value.shape
    require_shape(call, "key", call.query.shape, Source.DOCS)
    require_shape(call, "value", (tokens, heads, size), Source.DOCS)
    require_shape(call, state, (len(getattr(call, state)), heads, size, key_size), Source.DOCS)
    for name in given(call, "beta g"):
        require_shape(call, name, (tokens, heads), Source.DOCS)
    for name in given(call, "g"):
        require_one_type(call, (name,), (torch.float32,), Source.DOCS)
    require(heads % key_heads == 0, "value heads must be a multiple of key heads", Source.DOCS)


def _check_values(call: Call) -> None:
    for name, low, high in ("query", -1, 1), ("key", -1, 1), ("beta", 0, 1), ("g", -torch.inf, 0):
        if (x := getattr(call, name)) is not None:
            is_outside = ((x < low) | (x > high)).any()
            require(not is_outside, f"{name} must be from {low} to {high}", Source.CANN)
    lengths = call.actual_seq_lengths
    require((lengths > 0).all(), "each length must be positive", Source.CANN)
    require(lengths.sum() == len(call.query), "the lengths must sum to the tokens", Source.DOCS)


def _sequences(call: Call) -> Iterator[list[int]]:
    return (
        run.tolist()
        for run in torch.arange(len(call.query)).split(call.actual_seq_lengths.tolist())
    )


def _step(call: Call, token: int, state: Tensor) -> tuple[Tensor, Tensor]:
    heads_per_key = call.value.shape[1] // call.key.shape[1]
    query, key = (
        x[token, :, :, None].float().repeat_interleave(heads_per_key, 0)
        for x in (call.query, call.key)
    )
    if call.g is not None:
        state = call.g[token].exp().view(-1, 1, 1) * state
    delta = call.value[token, :, :, None] - state @ key
    state = torch.baddbmm(state, call.beta[token].view(-1, 1, 1) * delta, key.mT)
    return call.scale * (state @ query)[..., 0], state


class RecurrentGatedDeltaRule(Operator, name="npu::npu_recurrent_gated_delta_rule", chips=A2_A3):
    """The form for decoding. CANN's source and page allow more than torch_npu's docstring."""

    reads_strided = ("state",)
    state_types: tuple[torch.dtype, ...] = torch.bfloat16, torch.float32

    def check(self, call: Call, chip: Chip) -> None:
        _check(call, chip, "state", "ssm_state_indices")
        require_one_type(call, ("state",), self.state_types, Source.CANN)
        refuse_unmodelled(call, {"num_accepted_tokens": None, "gk": None})
        require_shape(call, "ssm_state_indices", call.query.shape[:1], Source.DOCS)
        require(call.value.shape[1] <= 256, "there must be at most 256 heads", Source.CANN)
        require(max(call.state.shape[2:]) <= 512, "heads must have at most size 512", Source.CANN)
        has_enough = len(call.state) >= len(call.query)
        require(has_enough, "there must be at least as many states as tokens", Source.CANN)
        is_dense = call.state[0, 0].is_contiguous()
        require(is_dense, "state may have gaps only in its first two dimensions", Source.CANN)

    def check_values(self, call: Call, chip: Chip) -> None:
        _check_values(call)
        is_short = (call.actual_seq_lengths <= _MAX_RECURRENT_TOKENS).all()
        require(is_short, f"each length must be at most {_MAX_RECURRENT_TOKENS}", Source.DOCS)
        indices = call.ssm_state_indices
        is_inside = ((indices >= 0) & (indices < len(call.state))).all()
        require(is_inside, "ssm_state_indices must lie within the state", Source.DOCS)

    def compute(self, call: Call, chip: Chip) -> Results:
        out = torch.empty(call.value.shape)
        indices = call.ssm_state_indices.tolist()
        for tokens in _sequences(call):
            state = call.state[indices[tokens[0]]].float()
            for token in tokens:
                out[token], state = _step(call, token, state)
                call.state[indices[token]] = state
        return out


class ChunkGatedDeltaRule(Operator, name="npu::npu_chunk_gated_delta_rule", chips=A2_A3):
    """The chunked form, for prefill.

    Its docstring repeats the recurrent form's limit of 8 tokens, but its own example has 100.

    CANN documents an overflow for a log decay below -1, and raises no error. The kernel's early
    builds return 0 / 0 there, and later ones are right. The simulator returns NaN.
    """

    lowest_log_decay = -1.0

    def check(self, call: Call, chip: Chip) -> None:
        _check(call, chip, "initial_state")
        require_one_type(call, ("initial_state",), (torch.bfloat16,), Source.DOCS)
        has_row_per_request = len(call.initial_state) == len(call.actual_seq_lengths)
        require(has_row_per_request, "initial_state must have a row for each length", Source.DOCS)
        require(call.value.shape[1] <= 64, "there must be at most 64 heads", Source.DOCS)
        is_small = max(call.initial_state.shape[2:]) <= 128
        require(is_small, "heads must have at most size 128", Source.CANN)

    def check_values(self, call: Call, chip: Chip) -> None:
        _check_values(call)

    def compute(self, call: Call, chip: Chip) -> Results:
        out = torch.empty(call.value.shape)
        states = call.initial_state.float()
        if call.g is not None:
            call = Call(
                **vars(call) | {"g": call.g.where(call.g >= self.lowest_log_decay, torch.nan)}
            )
        for request, tokens in enumerate(_sequences(call)):
            state = states[request]
            for token in tokens:
                out[token], state = _step(call, token, state)
            states[request] = state
        return out, states
