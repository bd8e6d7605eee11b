"""Rejection sampling.

The model samples a token after the newest one and after each draft, and a draft stands if it is
what was sampled. Drafters are greedy, and for them this is the rule that keeps the distribution:
a draft d stands with probability p(d), and otherwise the token comes from p without d.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vllm_cann.model_runner.request_state import InputBatch
from vllm_cann.model_runner.sample import SamplerOutput
from vllm_cann.model_runner.spec_decode.state import NO_DRAFT, SpecDecodeState
from vllm_cann.ops import Backend


class VerifyResult(NamedTuple):
    """Each tensor has a number for each request that samples."""

    rows: Tensor
    drafted: Tensor
    accepted: Tensor


class RejectionSampler:
    """The drafts that a step verifies."""

    def __init__(self, ops: Backend, spec_state: SpecDecodeState, batch: InputBatch) -> None:
        self._ops, self._spec_state, self._batch = ops, spec_state, batch
        self.requests = [batch.requests[at] for at in batch.sampling.tolist()]
        # vLLM pads a new request with drafts, where the ledger still has the row's last owner's.
        counts = batch.num_draft_tokens * [
            request.has_spec_decode_state for request in self.requests
        ]
        first_samples = batch.first_samples[batch.sampling, None]
        last_sample = len(batch.sampled_tokens) - 1
        samples = (first_samples + np.arange(len(spec_state.offsets))).clip(max=last_sample)
        following = (samples + 1).clip(max=last_sample)
        parts = [batch.req_indices[batch.sampling], counts, samples.ravel(), following.ravel()]
        facts = ops.to_device(np.concatenate(parts), torch.int64).split([len(x) for x in parts])
        self._rows, scheduled, self._samples, self._following = facts
        is_unscheduled = spec_state.offsets >= scheduled[:, None]
        self.drafts = spec_state.drafts(self._rows).masked_fill_(is_unscheduled, NO_DRAFT)

    def verify(self, samples: SamplerOutput) -> VerifyResult:
        """Enter the verdict in the ledger. The batch's lengths must be exact by now."""
        batch = self._batch
        is_drawn = samples.tokens[self._samples] == self.drafts.view(-1)
        # If the sample after a draft has failed, the step's tokens end with that draft. The request
        # may stop there; if not, that sample is the next step's first, and fails it then.
        is_usable = samples.peaks.abs().sum(0) < torch.inf
        misses = ~(is_drawn & is_usable[self._following]).view_as(self.drafts)
        accepted = (misses.int().cumsum(1) == 0).sum(1)
        least = self._ops.to_device(
            batch.seq_lens[batch.sampling] - batch.num_draft_tokens, torch.int64
        )
        self._spec_state.advance(self.requests, self._rows, least + accepted)
        return VerifyResult(self._rows, (self.drafts != NO_DRAFT).sum(1), accepted)
