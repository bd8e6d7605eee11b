"""Drafting with DFlash or DSpark, which give all of a request's draft tokens in one pass.

The first pass only projects the target's hidden states into the drafter's KV cache. The second runs
over a block for each request: its newest token, and then mask tokens. The block's own keys and
values lie past the request's end, where the next first pass overwrites them.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.v1.worker.gpu.spec_decode.utils import get_parallel_drafting_token_id

from vllm_cann.distributed.dp_sync import DPSyncState
from vllm_cann.model_runner.capture_sizes import CaptureSizes
from vllm_cann.model_runner.request_state import CachedRequest, InputBatch, Integers
from vllm_cann.model_runner.spec_decode.model_speculator import ModelSpeculator
from vllm_cann.model_runner.spec_decode.rejection_sampler import VerifyResult


@dataclass(frozen=True)
class _Wanted:
    """The requests that `start` leaves for `finish` to draft for."""

    requests: list[CachedRequest]
    progress: Callable[[], Integers]
    most_requests: int  # the maximum over DP ranks


class DFlashSpeculator(ModelSpeculator):
    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        limits = self._parallel_state.config.scheduler_config
        budget = limits.max_num_batched_tokens
        self._count = len(self._spec_state.offsets)
        # Equal to `_count` if each query predicts the next token, and one more if masks are filled.
        self._width = width = self._options.speculator_config.num_query_tokens
        # vLLM admits no more requests than this, but the profile run has more.
        self._most_requests = min(limits.max_num_seqs, budget // width)
        self._mask_id = get_parallel_drafting_token_id(self._options.draft_model_config.hf_config)
        tokens = self._most_requests * width
        self._is_mask = (torch.arange(tokens, device="cpu") % width > 0).to(self._ops.device)
        self._wanted: _Wanted | None = None
        first = replace(self._extras, decode_query_len=self._count + 1, only_writes_cache=True)
        self.graph_manager, self._first_states = self._build_pass(budget, first, True)
        blocks = replace(self._extras, decode_query_len=width)
        self.decode_graph_manager, _ = self._build_pass(tokens, blocks, False)

    def extend_dp_state(self, dp_state: DPSyncState, batch: InputBatch) -> DPSyncState:
        drafting = min(dp_state.drafting, self._most_requests)
        return dp_state._replace(drafter_tokens=batch.num_tokens, drafting=drafting)

    def start(
        self, batch: InputBatch, verify_result: VerifyResult | None, dp_state: DPSyncState
    ) -> None:
        batch_desc = self.graph_manager.stage(
            batch.unsampled(), DPSyncState(dp_state.drafter_tokens, dp_state.has_prefill)
        )
        self.graph_manager.run(batch_desc, batch.num_tokens, dp_state.drafter_tokens)
        if dp_state.drafting:
            sampling = batch.sampling[: self._most_requests].tolist() if verify_result else []
            requests = [batch.requests[at] for at in sampling]
            self._wanted = _Wanted(requests, self._spec_state.progress_on_host, dp_state.drafting)

    def finish(self) -> bool:
        wanted = self._wanted
        self._wanted = None
        if wanted is None:
            return False
        batch = self._blocks(wanted)
        count = len(batch.requests)
        if not (count or self._has_peers):
            return False
        manager = self.decode_graph_manager
        most_tokens = wanted.most_requests * self._width
        batch_desc = manager.stage(batch, DPSyncState(most_tokens))
        ids = manager.buffers.token_ids
        ids.masked_fill_(self._is_mask, self._mask_id)
        output = manager.run(batch_desc, batch.num_tokens, most_tokens)
        if count:
            hidden = output[: batch.num_tokens].view(count, self._width, -1)[:, -self._count :]
        else:  # this rank only joins the other DP ranks' collectives
            hidden = output.new_zeros(1, self._count, self._size)
        dtype = self._model.lm_head.params_dtype  # the target's, if the head is shared
        rows = wanted.most_requests * self._count
        head_input = self._head_input(hidden.flatten(0, 1).to(dtype), rows)
        newest = ids.view(-1, self._width)[: len(hidden), 0]
        drafts = self._model.choose_drafts(head_input, newest)
        if count:
            indices = self._ops.to_device(batch.req_indices, torch.int64)
            self._spec_state.store_drafts(indices, drafts)
        return True

    def _blocks(self, wanted: _Wanted) -> InputBatch:
        """A batch with a block for each request that still runs and has room for one."""
        ends = wanted.progress() + self._width
        requests = [
            request
            for request in wanted.requests
            if self._requests.is_running(request) and ends[request.req_index] <= self._max_length
        ]
        batch = InputBatch.of_single_tokens(requests)
        starts = np.arange(len(requests) + 1) * self._width
        return replace(batch, query_start_loc=starts, seq_lens=ends[batch.req_indices])

    def _later_sizes(self, sizes: CaptureSizes) -> CaptureSizes:
        descs = {
            replace(desc, tokens=min(desc.tokens, self._most_requests) * self._width)
            for desc in sizes.of_single_tokens().decode
        }
        return CaptureSizes(sorted(descs, key=lambda desc: desc.tokens), [])

    def _forward(self, states: Tensor, arguments: dict[str, Any], first_token: int) -> Tensor:
        positions = arguments["positions"]
        result: Tensor = (
            self._model.write_context(states[: len(positions)], positions)
            if len(states)  # only the first pass has any
            else self._model(**arguments)
        )
        return result
