"""Drafting with a model: either an independent small model, or an EAGLE or MTP head.

The first pass runs over the step's tokens, shifted by one. It fills the drafter's KV cache and
gives the first draft token. Each further draft token takes a pass with one token per request.

A head pairs the target's hidden state at position p with token p + 1, at position p. An independent
model puts that token at position p + 1, so it runs one extra token for a new request.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor

from vllm_cann.distributed.dp_sync import DPSyncState
from vllm_cann.model_runner.capture_sizes import CaptureSizes
from vllm_cann.model_runner.request_state import CachedRequest, InputBatch, Integers
from vllm_cann.model_runner.spec_decode.model_speculator import ModelSpeculator
from vllm_cann.model_runner.spec_decode.rejection_sampler import VerifyResult


@dataclass(frozen=True)
class _FirstPass:
    """The results of the first draft pass, which `start` leaves for `finish`."""

    requests: list[CachedRequest]
    output: Tensor  # the model's output at each request's newest token
    drafts: Tensor  # each request's first draft token
    progress: Callable[[], Integers]
    most_requests: int  # the maximum over DP ranks


class DraftModelSpeculator(ModelSpeculator):
    """A speculator whose model gives one draft token in each pass."""

    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        self._seen: WeakSet[CachedRequest] = WeakSet()
        self._first_pass: _FirstPass | None = None
        limits = self._parallel_state.config.scheduler_config
        budget = limits.max_num_batched_tokens
        reads_states = self._uses_target_states
        first = replace(
            self._extras,
            decode_query_len=len(self._spec_state.offsets) + 1,
            id_shift=int(reads_states),
        )
        self.graph_manager, self._first_states = self._build_pass(budget, first, reads_states)
        self.decode_graph_manager, self._later_states = self._build_pass(
            min(limits.max_num_seqs, budget), self._extras, reads_states
        )

    def _later_sizes(self, sizes: CaptureSizes) -> CaptureSizes | None:
        return sizes.of_single_tokens() if len(self._spec_state.offsets) > 1 else None

    def extend_dp_state(self, dp_state: DPSyncState, batch: InputBatch) -> DPSyncState:
        extra = int(self._extra_tokens(batch).sum())
        has_prefill = dp_state.has_prefill or extra > 0
        return dp_state._replace(drafter_tokens=batch.num_tokens + extra, has_prefill=has_prefill)

    def start(
        self, batch: InputBatch, verify_result: VerifyResult | None, dp_state: DPSyncState
    ) -> None:
        if not self._uses_target_states:
            starts = batch.query_start_loc + np.append(0, self._extra_tokens(batch).cumsum())
            batch = replace(batch, query_start_loc=starts, seq_lens=batch.seq_lens + 1)
            self._seen.update(batch.requests)
        batch_desc = self.graph_manager.stage(
            batch.unsampled(), DPSyncState(dp_state.drafter_tokens, dp_state.has_prefill)
        )
        output = self.graph_manager.run(batch_desc, batch.num_tokens, dp_state.drafter_tokens)
        if not dp_state.drafting:
            return
        if verify_result is None:  # this rank only joins the other DP ranks' collectives
            requests = []
            output = output[:1].clone()
        else:
            requests = [batch.requests[at] for at in batch.sampling.tolist()]
            firsts = batch.query_start_loc[1:][batch.sampling] - 1 - batch.num_draft_tokens
            newest = self._ops.to_device(firsts, torch.int64) + verify_result.accepted
            output = output.index_select(0, newest)
        drafts = self._choose(output, dp_state.drafting)
        if len(self._spec_state.offsets) > 1:
            progress = self._spec_state.progress_on_host
            self._first_pass = _FirstPass(requests, output, drafts, progress, dp_state.drafting)
        elif verify_result is not None:
            self._spec_state.store_drafts(verify_result.rows, drafts[:, None])

    def finish(self) -> bool:
        first_pass = self._first_pass
        self._first_pass = None
        if first_pass is None:
            return False
        # Skip requests that have left: their rows and blocks may belong to other requests by now.
        live = [
            at
            for at, request in enumerate(first_pass.requests)
            if self._requests.is_running(request)
        ]
        if not (live or self._has_peers):
            return False
        output = first_pass.output
        drafts = [first_pass.drafts]
        count = len(live)
        if 0 < count < len(first_pass.requests):
            kept = self._ops.to_device(live, torch.int64)
            output = output.index_select(0, kept)
            drafts = [first_pass.drafts.index_select(0, kept)]
        batch = InputBatch.of_single_tokens([first_pass.requests[at] for at in live])
        lengths = first_pass.progress()[batch.req_indices] + (not self._uses_target_states)
        for number in range(1, len(self._spec_state.offsets)):
            batch = batch.with_seq_lens(np.minimum(lengths + number, self._max_length))
            batch_desc = self.decode_graph_manager.stage(
                batch, DPSyncState(first_pass.most_requests)
            )
            self.decode_graph_manager.buffers.token_ids[:count].copy_(drafts[-1][:count])
            if self._uses_target_states:
                self._later_states[:count].copy_(output[:count, -self._size :])
            output = self.decode_graph_manager.run(batch_desc, count, first_pass.most_requests)[
                : max(1, count)
            ]
            drafts.append(self._choose(output, first_pass.most_requests))
        if live:
            rows = self._ops.to_device(batch.req_indices, torch.int64)
            self._spec_state.store_drafts(rows, torch.stack(drafts, 1))
        return True

    def _extra_tokens(self, batch: InputBatch) -> Integers:
        is_new = [
            not self._uses_target_states and request not in self._seen for request in batch.requests
        ]
        return np.array(is_new, np.int64)

    def _forward(self, states: Tensor, arguments: dict[str, Any], first_token: int) -> Tensor:
        """Run the draft model.

        Returns the LM head's input, concatenated with the hidden states for the next pass if those
        differ.
        """
        if self._uses_target_states:  # pass a copy, because the model may overwrite it
            states = states[: len(arguments["positions"])].clone()
            arguments = arguments | {"hidden_states": self._model.rotations.input_states(states)}
        result: Tensor | tuple[Tensor, Tensor] = self._model(**arguments)
        if isinstance(result, Tensor):
            return result
        return result[0] if result[0] is result[1] else torch.cat(result, 1)

    def _choose(self, output: Tensor, most_requests: int) -> Tensor:
        hidden = self._head_input(output[:, : self._size], most_requests)
        logits = self._model.compute_logits(hidden)
        return self._ops.argmax(logits.float())
