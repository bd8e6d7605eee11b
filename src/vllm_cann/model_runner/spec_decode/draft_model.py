"""Drafts from a model: a small one of its own, or a head on the target's hidden states.

Its first pass goes over the step's tokens, each replaced by the next, which fills its cache and
gives the first draft. Each further draft takes a pass of one token. A head (EAGLE, MTP) pairs the
hidden state of position p with token p + 1, at position p. A model of its own puts that token at
p + 1, so a new request brings it one token more.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor

from vllm_cann.config.rope import drafters_long_rope_threshold
from vllm_cann.config.spec_decode import drafters_positions
from vllm_cann.distributed.dp_sync import DPSyncState
from vllm_cann.distributed.finegrained_tp import FineGrainedTPLMHead
from vllm_cann.distributed.parallel_state import ParallelState
from vllm_cann.model_runner.capture_sizes import CaptureSizes
from vllm_cann.model_runner.graphs import GraphManager
from vllm_cann.model_runner.input_buffers import ExtraInputs, InputBuffers
from vllm_cann.model_runner.request_state import CachedRequest, InputBatch, Integers, RequestState
from vllm_cann.model_runner.spec_decode.rejection_sampler import VerifyResult
from vllm_cann.model_runner.spec_decode.speculator import Speculator
from vllm_cann.model_runner.spec_decode.state import SpecDecodeState
from vllm_cann.ops import Backend


@dataclass(frozen=True)
class _Begun:
    requests: list[CachedRequest]
    output: Tensor  # of the first pass, at each request's newest token
    drafts: Tensor  # the first of each
    progress: Callable[[], Integers]
    most_requests: int  # of any DP rank


class DraftModelSpeculator(Speculator):
    def __init__(
        self,
        layout: ParallelState,
        ops: Backend,
        model: Any,
        requests: RequestState,
        spec_state: SpecDecodeState,
    ) -> None:
        self._ops, self._model, self._requests, self._spec_state = ops, model, requests, spec_state
        config, self._has_peers = layout.config, layout.dp.size > 1
        options: Any = config.speculative_config
        self._options, self._max_length = options, config.model_config.max_model_len
        self._is_head = options.uses_target_hidden_states
        self._target_size = config.model_config.get_hidden_size()
        self._size = options.draft_model_config.get_hidden_size()
        self._shared_heads = [
            part for part in model.modules() if isinstance(part, FineGrainedTPLMHead)
        ]
        self._seen: WeakSet[CachedRequest] = WeakSet()
        self._begun: _Begun | None = None

        def graph_manager(tokens: int, extras: ExtraInputs) -> tuple[GraphManager, Tensor]:
            dtype: Any = config.model_config.dtype
            states = torch.zeros(tokens * self._is_head, self._size, dtype=dtype, device=ops.device)
            buffers = InputBuffers(ops, requests, tokens, extras)
            forward = partial(self._forward, states)
            return GraphManager(layout, ops, forward, [buffers], is_drafter=True), states

        limits = config.scheduler_config
        extras = ExtraInputs(
            positions=drafters_positions(config),
            long_rope_threshold=drafters_long_rope_threshold(config),
        )
        first = replace(
            extras, decode_query_len=len(spec_state.offsets) + 1, id_shift=int(self._is_head)
        )
        self.graph_manager, self._first_states = graph_manager(limits.max_num_batched_tokens, first)
        most = min(limits.max_num_seqs, limits.max_num_batched_tokens)
        self.stepping, self._later_states = graph_manager(most, extras)

    def capture(self, routes: CaptureSizes) -> int:
        routes = replace(
            CaptureSizes([], []) if self._options.enforce_eager else routes, variants=(False,)
        )
        self.graph_manager.capture(routes)
        if len(self._spec_state.offsets) > 1:
            self.stepping.capture(routes.of_single_tokens())
        return len(self.graph_manager.graphs) + len(self.stepping.graphs)

    def extend_dp_state(self, needs: DPSyncState, batch: InputBatch) -> DPSyncState:
        extra = int(self._extra_tokens(batch).sum())
        has_prefill = needs.has_prefill or extra > 0
        return needs._replace(drafter_tokens=batch.num_tokens + extra, has_prefill=has_prefill)

    def observe(self, output: Tensor) -> Tensor:
        if not self._is_head:
            return output
        states = output
        if self._options.uses_aux_hidden_states:
            output, others = (x.contiguous() for x in output.tensor_split([self._target_size], 1))
            states = self._model.combine_hidden_states(others)
        self._first_states[: len(states)].copy_(states)
        return output

    def start(self, batch: InputBatch, verdict: VerifyResult | None, dp_state: DPSyncState) -> None:
        if not self._is_head:
            starts = batch.query_start_loc + np.append(0, self._extra_tokens(batch).cumsum())
            batch = replace(batch, query_start_loc=starts, seq_lens=batch.seq_lens + 1)
            self._seen.update(batch.requests)
        route = self.graph_manager.stage(
            batch.unsampled(), DPSyncState(dp_state.drafter_tokens, dp_state.has_prefill)
        )
        output = self.graph_manager.run(route, batch.num_tokens, dp_state.drafter_tokens)
        if not dp_state.drafting:
            return
        if verdict is None:  # it only keeps the other DP ranks company
            requests, output = [], output[:1].clone()
        else:
            requests = [batch.requests[at] for at in batch.sampling.tolist()]
            firsts = batch.query_start_loc[1:][batch.sampling] - 1 - batch.num_draft_tokens
            newest = self._ops.to_device(firsts, torch.int64) + verdict.accepted
            output = output.index_select(0, newest)
        drafts = self._choose(output, dp_state.drafting)
        if len(self._spec_state.offsets) > 1:
            progress = self._spec_state.progress_on_host
            self._begun = _Begun(requests, output, drafts, progress, dp_state.drafting)
        elif verdict is not None:
            self._spec_state.store_drafts(verdict.rows, drafts[:, None])

    def finish(self) -> bool:
        begun, self._begun = self._begun, None
        if begun is None:
            return False
        # A request that has left may have given its row and its blocks to another.
        live = [at for at, request in enumerate(begun.requests) if self._requests.holds(request)]
        if not (live or self._has_peers):
            return False
        output, drafts, count = begun.output, [begun.drafts], len(live)
        if 0 < count < len(begun.requests):
            kept = self._ops.to_device(live, torch.int64)
            output, drafts = output.index_select(0, kept), [begun.drafts.index_select(0, kept)]
        batch = InputBatch.of_single_tokens([begun.requests[at] for at in live])
        lengths = begun.progress()[batch.req_indices] + (not self._is_head)
        for number in range(1, len(self._spec_state.offsets)):
            batch.seq_lens[:] = np.minimum(lengths + number, self._max_length)
            route = self.stepping.stage(batch, DPSyncState(begun.most_requests))
            self.stepping.buffers.token_ids[:count].copy_(drafts[-1][:count])
            if self._is_head:
                self._later_states[:count].copy_(output[:count, -self._size :])
            output = self.stepping.run(route, count, begun.most_requests)[: max(1, count)]
            drafts.append(self._choose(output, begun.most_requests))
        if live:
            rows = self._ops.to_device(batch.req_indices, torch.int64)
            self._spec_state.store_drafts(rows, torch.stack(drafts, 1))
        return True

    def _extra_tokens(self, batch: InputBatch) -> Integers:
        is_new = [not self._is_head and request not in self._seen for request in batch.requests]
        return np.array(is_new, np.int64)

    def _forward(self, states: Tensor, arguments: dict[str, Any], first_token: int) -> Tensor:
        """What the head reads, and then, if that differs, the states for the next pass."""
        if self._is_head:  # a copy, which the model may overwrite
            arguments = arguments | {"hidden_states": states[: len(arguments["positions"])].clone()}
        result: Tensor | tuple[Tensor, Tensor] = self._model(**arguments)
        if isinstance(result, Tensor):
            return result
        return result[0] if result[0] is result[1] else torch.cat(result, 1)

    def _choose(self, output: Tensor, most_requests: int) -> Tensor:
        for head in self._shared_heads:
            head.rows = most_requests
        logits = self._model.compute_logits(output[:, : self._size].contiguous())
        return self._ops.argmax(logits.float())
