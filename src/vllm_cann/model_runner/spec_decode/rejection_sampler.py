"""Rejection sampling.

The model samples a token after the newest token and after each draft token. A draft token is
accepted if it equals the sample. Because speculators are greedy, this preserves the model's
distribution p: a draft d is accepted with probability p(d), and otherwise the token comes from p
without d.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vllm_cann.model_runner.request_state import InputBatch
from vllm_cann.model_runner.sample import SamplerOutput
from vllm_cann.model_runner.spec_decode.state import NO_DRAFT, SpecDecodeState
from vllm_cann.ops import Backend
from vllm_cann.ops.counting import count_true


class VerifyResult(NamedTuple):
    """The result of verification. Each tensor has one element for each request that samples."""

    rows: Tensor
    drafted: Tensor
    accepted: Tensor


class RejectionSampler:
    """The draft tokens of one step, and their verification against the model's samples."""

    def __init__(self, ops: Backend, spec_state: SpecDecodeState, batch: InputBatch) -> None:
        self._ops = ops
        self._spec_state = spec_state
        self.requests = [batch.requests[at] for at in batch.sampling.tolist()]
        # vLLM pads a new request with draft tokens. Ignore them, because its row of `spec_state`
        # still describes the previous request.
        counts = batch.num_draft_tokens * [
            request.has_spec_decode_state for request in self.requests
        ]
        first_samples = batch.first_samples[batch.sampling, None]
        last_sample = len(batch.sampled_tokens) - 1
        samples = (first_samples + np.arange(len(spec_state.offsets))).clip(max=last_sample)
        following = (samples + 1).clip(max=last_sample)
        parts = [batch.req_indices[batch.sampling], counts, samples.ravel(), following.ravel()]
        on_device = ops.to_device(np.concatenate(parts), torch.int64).split([len(x) for x in parts])
        self._rows, scheduled, self._samples, self._following = on_device
        is_unscheduled = spec_state.offsets >= scheduled[:, None]
        self.drafts = spec_state.drafts(self._rows).masked_fill_(is_unscheduled, NO_DRAFT)

    def verify(self, samples: SamplerOutput, batch: InputBatch) -> VerifyResult:
        """Count the accepted drafts and advance `spec_state`. `batch` must have exact lengths."""
        is_drawn = samples.tokens[self._samples] == self.drafts.view(-1)
        # If the sample after a draft token has failed, that token is the step's last. Unless the
        # request stops there, the next step repeats the sample and reports the failure.
        is_usable = samples.peaks.abs().sum(0) < torch.inf
        misses = ~(is_drawn & is_usable[self._following]).view_as(self.drafts)
        accepted = count_true(misses.cumsum(1, dtype=torch.int32) == 0)
        min_progress = self._ops.to_device(
            batch.seq_lens[batch.sampling] - batch.num_draft_tokens, torch.int32
        )
        self._spec_state.advance(self.requests, self._rows, min_progress + accepted)
        return VerifyResult(self._rows, count_true(self.drafts != NO_DRAFT), accepted)
