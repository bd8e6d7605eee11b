"""The runner's side of speculative decoding.

Under async scheduling, a step is planned before the previous one is verified, as if all draft
tokens were accepted. A device that queues its work corrects the staged positions itself. The host
waits for verification only when it needs an exact length, and by then the device has its next work
queued.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import DraftTokenIds

from vllm_cann.config.dflash import DFLASH_METHODS
from vllm_cann.distributed.dp_sync import DPSyncState
from vllm_cann.distributed.parallel_state import ParallelState
from vllm_cann.model_runner.input_buffers import InputBuffers
from vllm_cann.model_runner.request_state import CachedRequest, InputBatch, RequestState
from vllm_cann.model_runner.sample import SamplerOutput
from vllm_cann.model_runner.spec_decode.dflash import DFlashSpeculator
from vllm_cann.model_runner.spec_decode.draft_model import DraftModelSpeculator
from vllm_cann.model_runner.spec_decode.ngram import NgramSpeculator
from vllm_cann.model_runner.spec_decode.rejection_sampler import RejectionSampler, VerifyResult
from vllm_cann.model_runner.spec_decode.speculator import Speculator
from vllm_cann.model_runner.spec_decode.state import NO_DRAFT, SpecDecodeState
from vllm_cann.model_runner.spec_decode.suffix import SuffixSpeculator
from vllm_cann.ops import Backend


class SpecDecodeRunner:
    """The part of the model runner that schedules, verifies and proposes draft tokens."""

    def __init__(
        self,
        parallel_state: ParallelState,
        ops: Backend,
        requests: RequestState,
        model: Any,
        is_last_stage: bool,
    ) -> None:
        config = parallel_state.config
        self._ops = ops
        self._requests = requests
        options: Any = config.speculative_config
        self.spec_state = spec_state = SpecDecodeState(
            ops, requests, options.num_speculative_tokens
        )
        self._is_async = bool(config.scheduler_config.async_scheduling)
        self._runs_ahead = self._is_async and ops.queues_work
        # Set if a step is planned before the host knows how many draft tokens were accepted.
        self.unverified = spec_state if self._runs_ahead else None
        # Earlier pipeline stages wait for the drafts, so drafting cannot be deferred to the next
        # step.
        self._defers = self._runs_ahead and config.parallel_config.pipeline_parallel_size == 1
        self.speculator: Speculator | None = None
        if model is not None:
            kind = DFlashSpeculator if options.method in DFLASH_METHODS else DraftModelSpeculator
            self.speculator = kind(parallel_state, ops, model, requests, spec_state)
        elif is_last_stage and options.method == "suffix":
            self.speculator = SuffixSpeculator(options, ops, requests, spec_state)
        elif is_last_stage:
            sizes = options.prompt_lookup_min, options.prompt_lookup_max
            self.speculator = NgramSpeculator(spec_state, requests.token_ids, *sizes)
        self._wants_drafts = self._grammar_waits = False
        self._rejection_sampler: RejectionSampler | None = None
        self._draft_download: tuple[list[CachedRequest], Callable[[], Sequence[Tensor]]] | None = (
            None
        )

    def update(self, step: SchedulerOutput) -> None:
        if self.speculator:
            self.speculator.update(step)

    def batch(self, step: SchedulerOutput) -> InputBatch:
        self._wants_drafts = not step.skip_drafts
        self._grammar_waits = step.has_structured_output_spec_decode
        tokens = dict(step.num_scheduled_tokens)
        drafts = {name: len(ids) for name, ids in step.scheduled_spec_decode_tokens.items()}
        # A synchronous device has already verified the previous step, and padding costs it time.
        # Use the exact lengths, and drop the draft slots that are empty.
        if not self._ops.queues_work:
            progress = self.spec_state.progress.tolist()
            counts = self.spec_state.draft_counts.tolist()
            for name in tokens:
                if (request := self._requests[name]).has_spec_decode_state:
                    request.num_computed_tokens = progress[request.req_index]
                real = min(
                    drafts.get(name, 0), counts[request.req_index] * request.has_spec_decode_state
                )
                tokens[name] -= drafts.get(name, 0) - real
                drafts[name] = real
        return self._requests.batch(tokens, drafts)

    def extend_dp_state(self, dp_state: DPSyncState, batch: InputBatch) -> DPSyncState:
        if self.speculator is None:
            return dp_state
        dp_state = dp_state._replace(drafting=len(batch.sampling) * self._wants_drafts)
        return self.speculator.extend_dp_state(dp_state, batch)

    def complete_inputs(self, batch: InputBatch, buffers: InputBuffers) -> None:
        """Correct the staged inputs for rejected drafts, and fill in the latest draft tokens."""
        is_planned = np.array(
            [self._runs_ahead and r.has_spec_decode_state for r in batch.requests]
        )
        if is_planned.any():
            counts = np.diff(batch.query_start_loc)
            progress = self.spec_state.progress_on_host
            host_values = np.stack([batch.req_indices, batch.seq_lens - counts, is_planned])
            rows, planned_starts, mask = self._ops.to_device(host_values, torch.int64)
            lags = (planned_starts - self.spec_state.progress[rows]) * mask
            buffers.move_back(
                batch,
                lags,
                lambda: np.where(
                    is_planned, progress()[batch.req_indices] + counts, batch.seq_lens
                ),
            )
        if (self.speculator and self.speculator.finish()) or is_planned.any():
            buffers.read_ids(batch.num_tokens)
        if self.speculator and len(batch.sampling):
            self._rejection_sampler = sampler = RejectionSampler(self._ops, self.spec_state, batch)
            if self._grammar_waits:
                self._draft_download = sampler.requests, self._ops.download([sampler.drafts])

    def verify(self, samples: SamplerOutput, batch: InputBatch) -> VerifyResult:
        assert self._rejection_sampler is not None
        return self._rejection_sampler.verify(samples, batch)

    def draft(
        self, batch: InputBatch, verify_result: VerifyResult | None, dp_state: DPSyncState
    ) -> None:
        if self.speculator is None:
            return
        self.speculator.start(batch, verify_result if self._wants_drafts else None, dp_state)
        if not self._defers:
            self.speculator.finish()
        if verify_result and self._rejection_sampler and not self._is_async:
            drafts = self.spec_state.drafts(verify_result.rows)
            self._draft_download = self._rejection_sampler.requests, self._ops.download([drafts])

    def take_drafts(self) -> DraftTokenIds | None:
        """The draft tokens for the scheduler.

        A synchronous scheduler gets those of the next step. An async scheduler gets those being
        verified, to build grammar masks from.
        """
        download = self._draft_download
        self._draft_download = None
        if download is None:
            return None
        requests, wait = download
        lists = []
        for request, drafts in zip(requests, wait()[0].tolist(), strict=True):
            keeps_width = (
                not self._ops.graphs_are_ragged and not request.sampling_params.structured_outputs
            )
            lists.append([draft for draft in drafts if keeps_width or draft != NO_DRAFT])
        return DraftTokenIds([request.req_id for request in requests], lists)
