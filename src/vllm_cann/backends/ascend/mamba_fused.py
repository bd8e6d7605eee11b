"""The delta rule's two fused operators, and which calls this host's CANN can give them."""

import logging
from functools import cached_property

import torch
import torch_npu
from torch import Tensor
from torch.nn import functional

from vllm_cann.backends.ascend.context import AscendContext
from vllm_cann.backends.ascend.guards import survives_refusals
from vllm_cann.backends.ascend.mamba_chunks import CHUNK, ScanInputs

logger = logging.getLogger("vllm.cann")

_HEAD_SIZE = 128
_MAX_DECODE_HEADS = 256
_MAX_DECODE_TOKENS = 8  # of one request
_MAX_PREFILL_HEADS = 64


class FusedDeltaRule:
    def __init__(self, backend: AscendContext) -> None:
        self._backend = backend

    def can_advance(self, key: Tensor, value: Tensor, ssm_state: Tensor) -> bool:
        heads = value.shape[1]
        if not _has_fused_heads(key, value, _MAX_DECODE_HEADS):
            return False
        if ssm_state.shape[1] % (heads * _HEAD_SIZE**2):  # only later builds document gaps
            return False
        if ssm_state.dtype == torch.float32:
            return self._takes_float32_states
        return ssm_state.dtype == torch.bfloat16

    def can_prefill(self, key: Tensor, value: Tensor, ssm_state: Tensor) -> bool:
        return (
            _has_fused_heads(key, value, _MAX_PREFILL_HEADS)
            and ssm_state.dtype == torch.bfloat16
            and self._takes_steep_decay
        )

    def advance(self, x: ScanInputs, scale: float, ssm_state: Tensor, blocks: Tensor) -> Tensor:
        """Advance each request by a token for each of its `blocks`, and store each state there."""
        width = blocks.shape[1]
        if width > _MAX_DECODE_TOKENS:
            return self._advance_in_two(x, scale, ssm_state, blocks)
        # The operator refuses more tokens than states. A token has its own block, so only a
        # graph's padding can exceed that.
        if len(blocks) > (most := len(ssm_state) // width):
            out = self.advance(x.map(lambda v: v[: most * width]), scale, ssm_state, blocks[:most])
            return functional.pad(out, (0, 0, 0, 0, 0, blocks.numel() - len(out)))
        states = ssm_state.view(-1, x.value.shape[1], _HEAD_SIZE, _HEAD_SIZE)
        per_block = len(states) // len(ssm_state)
        lengths, indices = self._backend.once_a_pass(_lengths_and_indices, blocks, per_block)
        out = _recurrent(x, scale, states, lengths, indices)
        if states.dtype == torch.float32:
            # Padding tokens write block 0, and attention would read float32's low halves as NaNs.
            states[0].zero_()
        return out

    def _advance_in_two(
        self, x: ScanInputs, scale: float, ssm_state: Tensor, blocks: Tensor
    ) -> Tensor:
        def advance(tokens: slice) -> Tensor:
            part = x.map(lambda v: v.unflatten(0, blocks.shape)[:, tokens].flatten(0, 1))
            out = self.advance(part, scale, ssm_state, blocks[:, tokens].contiguous())
            return out.reshape(len(blocks), -1, *out.shape[1:])

        cut = _MAX_DECODE_TOKENS
        first = advance(slice(cut))
        # The operator starts from the block of its first token.
        states = ssm_state.index_select(0, blocks[:, cut - 1])
        ssm_state.index_copy_(0, blocks[:, cut].long(), states)
        return torch.cat([first, advance(slice(cut, None))], 1).flatten(0, 1)

    @staticmethod
    def prefill(
        x: ScanInputs, scale: float, states: Tensor, lengths: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The outputs, and the new states."""
        out, states = torch_npu.npu_chunk_gated_delta_rule(
            x.query,
            x.key,
            x.value,
            **{"beta": x.gain, "g": x.log_decay, "scale": scale},
            initial_state=states,
            actual_seq_lengths=lengths,
        )
        return out, states

    @cached_property
    def _takes_float32_states(self) -> bool:
        """Only CANN's later builds do. The others refuse the call before they launch anything."""
        if not _may_try("decoding with float32 states"):
            return False
        x, states = self._trial_inputs(1)
        indices = states.new_zeros(1, 1, dtype=torch.int32)
        try:
            _recurrent(x, 1.0, states.float(), *_lengths_and_indices(indices, 1))
        except RuntimeError:
            logger.warning(
                "This CANN's delta rule does not take float32 states, so decoding is slower. "
                "Update CANN, or set --mamba-ssm-cache-dtype bfloat16 at some cost in accuracy."
            )
            return False
        return True

    @cached_property
    def _takes_steep_decay(self) -> bool:
        """The chunked operator is documented for log decays down to -1, and models go far lower.

        Its early builds divide products of decays, and so return 0 / 0. Later ones subtract logs.
        """
        if not _may_try("prefill"):
            return False
        tokens = 2 * CHUNK
        x, states = self._trial_inputs(tokens)
        lengths = self._backend.to_device([tokens], torch.int32)
        try:
            out, states = self.prefill(x, 1.0, states, lengths)
        except RuntimeError as error:
            logger.warning(
                "Prefills use matmuls, as CANN refused the chunked delta rule: %s", error
            )
            return False
        expected = (out, 0.5), (states, 0.5 * _HEAD_SIZE**-0.5)
        if all(torch.allclose(v.cpu().float(), torch.tensor(n), rtol=0.05) for v, n in expected):
            return True
        logger.info("This CANN's chunked delta rule fails on steep decay, so prefills use matmuls.")
        return False

    def _trial_inputs(self, tokens: int) -> tuple[ScanInputs, Tensor]:
        """One head that forgets at once, with unit keys, so that each output is its gain of 0.5."""
        value = torch.ones(tokens, 1, _HEAD_SIZE, dtype=torch.bfloat16, device=self._backend.device)
        key = value * _HEAD_SIZE**-0.5
        log_decay = value.new_full((tokens, 1), -100, dtype=torch.float32)
        x = ScanInputs(key, key, value, log_decay, value.new_full((tokens, 1), 0.5), is_delta=True)
        return x, value.new_zeros(1, 1, _HEAD_SIZE, _HEAD_SIZE)


def _may_try(use: str) -> bool:
    if not survives_refusals():
        logger.warning("With TASK_QUEUE_ENABLE=2, the delta rule is not fused for %s.", use)
    return survives_refusals()


def _has_fused_heads(key: Tensor, value: Tensor, max_heads: int) -> bool:
    _, heads, size = value.shape
    is_sized = size == key.shape[2] == _HEAD_SIZE and heads <= max_heads
    return is_sized and value.dtype == torch.bfloat16


def _lengths_and_indices(blocks: Tensor, states_per_block: int) -> tuple[Tensor, Tensor]:
    indices = blocks.int()
    if states_per_block > 1:
        indices = indices * states_per_block
    return indices.new_full(blocks.shape[:1], blocks.shape[1]), indices.view(-1)


def _recurrent(
    x: ScanInputs, scale: float, states: Tensor, lengths: Tensor, indices: Tensor
) -> Tensor:
    out: Tensor = torch_npu.npu_recurrent_gated_delta_rule(
        x.query.bfloat16(),
        x.key.bfloat16(),
        x.value,
        states,
        **{"beta": x.gain.bfloat16(), "g": x.log_decay, "scale": scale},
        actual_seq_lengths=lengths,
        ssm_state_indices=indices,
    )
    return out
