"""Speculation's part in each step.

Under async scheduling a step is planned before the last one's verdict is known, as if every draft
had stood. A device that queues its work moves the staged positions back by itself, and the host
waits for the verdict only where it needs a length, with the device's next work already queued.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import DraftTokenIds

from vllm_cann.distributed.dp_sync import DPSyncState
from vllm_cann.distributed.parallel_state import ParallelState
from vllm_cann.model_runner.input_buffers import InputBuffers
from vllm_cann.model_runner.request_state import CachedRequest, InputBatch, RequestState
from vllm_cann.model_runner.sample import SamplerOutput
from vllm_cann.model_runner.spec_decode.draft_model import DraftModelSpeculator
from vllm_cann.model_runner.spec_decode.ngram import NgramSpeculator
from vllm_cann.model_runner.spec_decode.rejection_sampler import RejectionSampler, VerifyResult
from vllm_cann.model_runner.spec_decode.speculator import Speculator
from vllm_cann.model_runner.spec_decode.state import NO_DRAFT, SpecDecodeState
from vllm_cann.ops import Backend


class SpecDecodeRunner:
    def __init__(
        self,
        layout: ParallelState,
        ops: Backend,
        requests: RequestState,
        model: Any,
        is_last_stage: bool,
    ) -> None:
        config, self._ops, self._requests = layout.config, ops, requests
        options: Any = config.speculative_config
        self.spec_state = spec_state = SpecDecodeState(
            ops, requests, options.num_speculative_tokens
        )
        self._is_async = bool(config.scheduler_config.async_scheduling)
        self._runs_ahead = self._is_async and ops.queues_work
        # Earlier stages wait for the drafts, so a pipeline cannot leave them to the next step.
        self._defers = self._runs_ahead and config.parallel_config.pipeline_parallel_size == 1
        self.speculator: Speculator | None = None
        if model is not None:
            self.speculator = DraftModelSpeculator(layout, ops, model, requests, spec_state)
        elif is_last_stage:
            sizes = options.prompt_lookup_min, options.prompt_lookup_max
            self.speculator = NgramSpeculator(spec_state, requests.token_ids, *sizes)
        self._wants_drafts = self._grammar_waits = False
        self._offer: RejectionSampler | None = None
        self._asked: tuple[list[CachedRequest], Callable[[], Sequence[Tensor]]] | None = None

    def batch(self, step: SchedulerOutput) -> InputBatch:
        self._wants_drafts = not step.skip_drafts
        self._grammar_waits = step.has_structured_output_spec_decode
        tokens = dict(step.num_scheduled_tokens)
        drafts = {name: len(ids) for name, ids in step.scheduled_spec_decode_tokens.items()}
        if not self._ops.queues_work:  # it knows the verdicts, and pays for each row of padding
            progress, counts = (
                self.spec_state.progress.tolist(),
                self.spec_state.draft_counts.tolist(),
            )
            for name in tokens:
                if (request := self._requests[name]).has_spec_decode_state:
                    request.num_computed_tokens = progress[request.req_index]
                real = min(
                    drafts.get(name, 0), counts[request.req_index] * request.has_spec_decode_state
                )
                tokens[name] -= drafts.get(name, 0) - real
                drafts[name] = real
        return self._requests.batch(tokens, drafts)

    def extend_dp_state(self, needs: DPSyncState, batch: InputBatch) -> DPSyncState:
        if self.speculator is None:
            return needs
        needs = needs._replace(drafting=len(batch.sampling) * self._wants_drafts)
        return self.speculator.extend_dp_state(needs, batch)

    def complete_inputs(self, batch: InputBatch, buffers: InputBuffers) -> None:
        """Correct what has been staged by the last verdicts, and put the last drafts in."""
        is_unsure = np.array([self._runs_ahead and r.has_spec_decode_state for r in batch.requests])
        if is_unsure.any():
            counts, progress = np.diff(batch.query_start_loc), self.spec_state.progress_on_host
            facts = np.stack([batch.req_indices, batch.seq_lens - counts, is_unsure])
            rows, planned, mask = self._ops.to_device(facts, torch.int64)
            lags = (planned - self.spec_state.progress[rows]) * mask
            buffers.move_back(
                batch,
                lags,
                lambda: np.where(is_unsure, progress()[batch.req_indices] + counts, batch.seq_lens),
            )
        if (self.speculator and self.speculator.finish()) or is_unsure.any():
            buffers.read_ids(batch.num_tokens)
        if self.speculator and len(batch.sampling):
            self._offer = offer = RejectionSampler(self._ops, self.spec_state, batch)
            if self._grammar_waits:
                self._asked = offer.requests, self._ops.download([offer.drafts])

    def verify(self, samples: SamplerOutput) -> VerifyResult:
        assert self._offer is not None
        return self._offer.verify(samples)

    def draft(self, batch: InputBatch, verdict: VerifyResult | None, dp_state: DPSyncState) -> None:
        if self.speculator is None:
            return
        self.speculator.start(batch, verdict if self._wants_drafts else None, dp_state)
        if not self._defers:
            self.speculator.finish()
        if verdict and self._offer and not self._is_async:
            drafts = self.spec_state.drafts(verdict.rows)
            self._asked = self._offer.requests, self._ops.download([drafts])

    def take_drafts(self) -> DraftTokenIds | None:
        """The scheduler asks for the new ones; or if it is async, for those under way, which it
        builds grammar masks from."""
        asked, self._asked = self._asked, None
        if asked is None:
            return None
        requests, wait = asked
        lists = []
        for request, drafts in zip(requests, wait()[0].tolist(), strict=True):
            keeps_width = (
                not self._ops.graphs_are_ragged and not request.sampling_params.structured_outputs
            )
            lists.append([draft for draft in drafts if keeps_width or draft != NO_DRAFT])
        return DraftTokenIds([request.req_id for request in requests], lists)
