"""The model runner. A step updates the requests, stages a batch, runs the model and samples."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from vllm.compilation.cuda_graph import CUDAGraphStat
from vllm.config import CUDAGraphMode
from vllm.model_executor.models.interfaces import supports_transcription
from vllm.outputs import RequestError
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheLayerConfig
from vllm.v1.outputs import (
    AsyncModelRunnerOutput,
    DraftTokenIds,
    ModelRunnerOutput,
)
from vllm.v1.worker.cpu.pooling_runner import PoolingRunner

from vllm_cann.config.naming import architecture_of
from vllm_cann.distributed.dbo import ubatch_split_point
from vllm_cann.distributed.dp_sync import DPSyncState
from vllm_cann.distributed.parallel_state import ParallelState
from vllm_cann.kv_cache.allocator import CacheGroup, KVCacheAllocator
from vllm_cann.model_runner.capture_sizes import BatchExecutionDescriptor, CaptureSizes
from vllm_cann.model_runner.kv_connector import KVConnectorRunner
from vllm_cann.model_runner.loaded_model import LoadedModel
from vllm_cann.model_runner.lora import LoRAModelRunnerMixin, NoLoRARunner
from vllm_cann.model_runner.multimodal import MultiModalRunner
from vllm_cann.model_runner.output import AsyncOutput
from vllm_cann.model_runner.profile_run import largest_step
from vllm_cann.model_runner.request_state import InputBatch
from vllm_cann.model_runner.sample.lm_head import LMHeadOutput
from vllm_cann.model_runner.spec_decode.rejection_sampler import VerifyResult
from vllm_cann.model_runner.step_state import StepState
from vllm_cann.model_runner.unsupported import refusing_unsupported_operators
from vllm_cann.model_runner.weights_gate import WeightsGate
from vllm_cann.ops import Backend
from vllm_cann.scheduler.outputs import CLIENT_ERROR, StepMetadata, StepReport, WeightsState


@dataclass(frozen=True)
class ExecuteModelState:
    """What `execute_model` leaves for `sample_tokens`.

    vLLM builds grammar masks between the two.
    """

    batch: InputBatch  # its lengths may be the planned ones: see `InputBuffers.exact_batch`
    batch_desc: BatchExecutionDescriptor
    hidden: Tensor
    lm_head_output: LMHeadOutput | None  # set if the LM head had to run right after the model
    dp_state: DPSyncState | None  # None once the drafter has run for this step
    weights: WeightsState


class ModelRunner(LoRAModelRunnerMixin):
    """The model runner of both back ends.

    vLLM constructs a runner, has it load the model, and then gives it a KV cache. The last two
    calls each build one part: `loaded` and `state`.
    """

    def __init__(self, parallel_state: ParallelState, ops: Backend) -> None:
        self.parallel_state = parallel_state
        self.config = config = parallel_state.config
        self.ops = ops
        self.device = ops.device  # vLLM reads this and the next attribute to profile an encoder
        self.supports_mm_inputs = config.model_config.supports_multimodal_inputs
        self.is_pooling_model = config.model_config.runner_type == "pooling"
        self.kv_caches = KVCacheAllocator(config)
        self.gate = WeightsGate(self._on_new_weights)
        self._connectors = KVConnectorRunner()
        self._loaded: LoadedModel | None = None
        self._state: StepState | None = None
        self._is_profiled = False
        # These graphs are never replayed. They reserve the memory that later sampler graphs use.
        self._profiled_sampler_graphs: object = None
        # State of the current step.
        self._execute_model_state: ExecuteModelState | None = None
        self._skipped: ModelRunnerOutput | None = None  # set instead, if the step was skipped
        self._report = StepReport()

    @property
    def loaded(self) -> LoadedModel:
        assert self._loaded is not None, "load_model comes first"
        return self._loaded

    @property
    def state(self) -> StepState:
        assert self._state is not None, "initialize_kv_cache comes first"
        return self._state

    @property
    def model(self) -> Any:
        return self.loaded.model

    @property
    def lora(self) -> NoLoRARunner:
        return self.loaded.lora

    @property
    def multimodal(self) -> MultiModalRunner | None:
        return self.state.multimodal

    # Start-up

    def load_model(self, load_dummy_weights: bool = False) -> None:
        if load_dummy_weights:
            self.config.load_config.load_format = "dummy"
        self._loaded = LoadedModel(self.parallel_state, self.ops, self.kv_caches)

    def get_model(self) -> Any:
        return self.model

    def get_draft_model(self) -> Any:
        return self.loaded.draft_model

    def get_supported_tasks(self) -> tuple[str, ...]:
        if self.is_pooling_model:
            return tuple(PoolingRunner.get_supported_tasks(self.model))
        if not supports_transcription(self.model):
            return ("generate",)
        is_only_task = self.model.supports_transcription_only
        return ("transcription",) if is_only_task else ("generate", "transcription")

    def get_kv_cache_layer_configs(self) -> dict[str, KVCacheLayerConfig]:
        return self.kv_caches.layer_configs()

    def update_max_model_len(self, max_model_len: int) -> None:
        """Do nothing: `initialize_kv_cache` runs later, and rebuilds all that depends on the
        length.
        """

    def initialize_kv_cache(
        self, kv_cache_config: KVCacheConfig, kv_cache_allocation_context: Any
    ) -> None:
        with kv_cache_allocation_context:
            groups = self.kv_caches.allocate(kv_cache_config)
        self._reset_state(groups)
        caches = self.kv_caches.by_layer()
        self._connectors.open(self.config, kv_cache_config, self.model, caches, self.multimodal)

    @torch.inference_mode()
    def capture_graphs(self, sizes: CaptureSizes) -> int:
        """Capture the graphs of the model and of the draft model, and return their number."""
        state = self.state
        speculator = self.state.draft_model_speculator
        with self._refusing():
            if state.multimodal and not self._is_profiled:
                state.multimodal.try_encoder()
            if state.pooling:  # try the pooler now, so that an unsupported one fails at start
                hidden = state.graph_manager.run(BatchExecutionDescriptor(CUDAGraphMode.NONE, 1))
                state.pooling.pooler.dummy_pooler_run(hidden)
            state.graph_manager.capture(sizes)
            num_draft_graphs = speculator.capture(sizes) if speculator else 0
        if self.loaded.eplb:
            self.loaded.eplb.start()
        return len(state.graph_manager.graphs) + num_draft_graphs

    @torch.inference_mode()
    def profile_run(self) -> int:
        """Run the largest step over a dummy KV cache, and return the size of that cache."""
        step, blocks = largest_step(self.config, self.get_supported_tasks())
        groups, size = self.kv_caches.allocate_dummy(blocks)
        for request in step.scheduled_new_reqs:
            request.block_ids *= len(groups)
        self._reset_state(groups)
        with self._refusing(), self.lora.assuming_the_worst():
            self._run_worst_case(step)
        self._is_profiled = True
        self.kv_caches.release()
        self._reset_state(groups)  # so that the worker measures what stays allocated
        return size

    def _run_worst_case(self, step: SchedulerOutput) -> None:
        state = self.state
        speculator = self.state.draft_model_speculator
        managers = [state.graph_manager]
        if speculator:
            managers += speculator.graph_manager, speculator.decode_graph_manager
        for manager in managers:
            manager.check_positions()
            manager.metadata_builder.spreads_evenly = True
        if state.multimodal:
            state.multimodal.profile_run()
        if state.sampler:
            state.sampler.assume_the_worst()
        self.execute_model(step)
        output = self.pool() if self.is_pooling_model else self.sample_tokens(None)
        if isinstance(output, AsyncModelRunnerOutput):
            output.get_output()
        if speculator:
            speculator.finish()
        self.loaded.pp.finish(state.req_states)
        if state.sampler:
            self._profiled_sampler_graphs = state.sampler.graphs

    def _refusing(self) -> AbstractContextManager[None]:
        return refusing_unsupported_operators(architecture_of(self.config.model_config))

    def _reset_state(self, groups: list[CacheGroup]) -> None:
        self._state = None  # frees the old buffers before the new ones are allocated
        self._state = StepState(self.parallel_state, self.ops, self.loaded, groups)

    # Steps

    def execute_model(self, step: SchedulerOutput) -> ModelRunnerOutput | None:
        state = self.state
        metadata = StepMetadata.of(step)
        counts = step.num_scheduled_tokens
        self._report = StepReport()
        self._connectors.handle_preemptions(step)
        state.req_states.update(step)
        if state.spec_decode:
            state.spec_decode.update(step)
        if state.pooling:
            state.pooling.update(step, state.req_states)
        if not self._has_assumed_weights(metadata):
            # The other DP ranks still need this one, and the engine sends no dummy batch here.
            if counts and self.parallel_state.dp.size > 1:
                self.dummy_run()
            return self._skip(step)
        self.lora.load(metadata, self._report)
        if not counts:
            self._update_multimodal(step)
            return self._report.added_to(self._connectors.without_forward(step))
        self.loaded.pp.collect_tokens(counts, state.req_states)
        batch = (
            state.spec_decode.batch(step) if state.spec_decode else state.req_states.batch(counts)
        )
        dp_state, ubatches = self._sync_dp(batch)
        if not self.gate.admits(dp_state):
            return self._skip(step)
        self._update_multimodal(step, batch)
        discarded = self.lora.activate(batch, metadata, self._report)
        self._connectors.before_step(step, discarded)
        if state.mamba:
            unverified = state.spec_decode.unverified if state.spec_decode else None
            state.mamba.move(self.kv_caches.mamba_states, step, batch, unverified)
        self._execute_model_state = self._run(batch, dp_state, ubatches, self.lora.stage(batch))
        return None

    def _has_assumed_weights(self, metadata: StepMetadata) -> bool:
        return metadata.weights == self.gate.state and self.gate.state.problem is None

    def _skip(self, step: SchedulerOutput) -> ModelRunnerOutput | None:
        """Update state without running the model. The scheduler retries or fails the requests."""
        self._update_multimodal(
            replace(step, scheduled_encoder_inputs={}, ec_connector_metadata=None)
        )
        self._report.weights = self.gate.state
        output = self._report.added_to(self._connectors.without_forward(step))
        if self.is_pooling_model or not step.num_scheduled_tokens:
            return output
        self._skipped = output  # vLLM calls `sample_tokens` whatever this returns
        return None

    def _update_multimodal(self, step: SchedulerOutput, batch: InputBatch | None = None) -> None:
        if self.multimodal is None:
            return
        self.multimodal.update(step, self.state.req_states)
        for request_id, problem in self.multimodal.refusals(batch).items() if batch else ():
            self._report.errors[request_id] = RequestError(CLIENT_ERROR, problem)

    def _on_new_weights(self, state: WeightsState) -> None:
        """Invalidate the worker's caches.

        The scheduler resets its own when it gets the new state.
        """
        if self.multimodal:
            self.multimodal.cache.reset_encoder_cache()
        self._connectors.set_weights_identity(state.identity)

    def dummy_run(self) -> None:
        """Join the other DP ranks' step with an empty batch."""
        # A step is waiting for its grammar mask. Save what the dummy run would overwrite.
        if waiting := self._execute_model_state:
            # The other ranks have drafted by now.
            self._draft(InputBatch.empty(), None, waiting.dp_state)
            self._execute_model_state = replace(
                waiting,
                batch=self.state.buffers.exact_batch(waiting.batch),
                hidden=waiting.hidden.clone(),
                dp_state=None,
            )
        batch = InputBatch.empty()
        dp_state, ubatches = self._sync_dp(batch)
        if self.gate.admits(dp_state):
            self._run(batch, dp_state, ubatches, has_lora=False)
            self._draft(batch, None, dp_state)

    def _run(
        self, batch: InputBatch, dp_state: DPSyncState, ubatches: list[InputBatch], has_lora: bool
    ) -> ExecuteModelState:
        state = self.state
        if self.loaded.eplb:
            self.loaded.eplb.before_step()
        pp = self.loaded.pp
        tokens = batch.num_tokens
        spec_decode = state.spec_decode
        draws = state.sampler.prepare(batch) if state.sampler and not spec_decode else None
        batch_desc = state.graph_manager.stage(batch, dp_state, has_lora, draws)
        if spec_decode:
            spec_decode.complete_inputs(batch, state.buffers)
        if tokens and self.multimodal and pp.is_first:
            self.multimodal.embed(batch, state.buffers.token_ids)
        pp.receive(tokens)
        if dp_state.is_unsplit:
            hidden = state.graph_manager.run(batch_desc, tokens, dp_state.tokens)
        else:
            # Ubatches are staged from the host, so they need the exact lengths now.
            if (exact := state.buffers.exact_batch(batch)) is not batch:
                ubatches = exact.split_ubatches(len(ubatches[0].requests))
            hidden = state.graph_manager.run_ubatches(ubatches, dp_state)
        pp.send(hidden, tokens)
        if spec_decode and spec_decode.speculator:
            hidden = spec_decode.speculator.observe(hidden)
        lm_head_output = state.lm_head.early(batch, hidden, dp_state) if state.lm_head else None
        return ExecuteModelState(
            batch, batch_desc, hidden, lm_head_output, dp_state, self.gate.state
        )

    def _sync_dp(self, batch: InputBatch) -> tuple[DPSyncState, list[InputBatch]]:
        """Agree on the step with all DP ranks.

        Also returns this rank's ubatches, in case of DBO.
        """
        state = self.state
        is_decode = batch.is_decode(
            state.buffers.extras.decode_query_len, self.ops.graphs_are_ragged
        )
        cut = (
            ubatch_split_point(batch.query_start_loc)
            if self.parallel_state.uses_dbo and not is_decode
            else None
        )
        ubatches = batch.split_ubatches(cut) if cut else []
        local_state = DPSyncState(
            batch.num_tokens, not is_decode, not cut, *(u.num_tokens for u in ubatches)
        )
        for feature in (state.lm_head, state.spec_decode, self.lora):
            local_state = feature.extend_dp_state(local_state, batch) if feature else local_state
        return self.gate.extend_dp_state(local_state).all_reduced(), ubatches

    def sample_tokens(
        self, grammar: GrammarOutput | None
    ) -> AsyncModelRunnerOutput | ModelRunnerOutput | None:
        state = self.state
        executed = self._execute_model_state
        self._execute_model_state = None
        # The step was skipped, or `execute_model` failed and vLLM reports that.
        if executed is None:
            skipped = self._skipped
            self._skipped = None
            return skipped
        # The weights changed while the step waited for a grammar.
        if executed.weights != self.gate.state:
            self._draft(InputBatch.empty(), None, executed.dp_state)
            self._report.weights = self.gate.state
            return self._report.added_later(self._connectors.report_alone())
        batch = executed.batch
        spec_decode = state.spec_decode
        samples = None
        verify_result = None
        if state.lm_head is None or state.sampler is None:
            self.loaded.pp.await_tokens(
                batch, state.req_states, spec_decode.spec_state if spec_decode else None
            )
            return self._connectors.report(None)
        prompts, rows = executed.lm_head_output or state.lm_head.rows(batch, executed.hidden)
        # A sample's position, and so a seeded draw, depend on how many drafts the previous step
        # accepted.
        if spec_decode:
            batch = state.buffers.exact_batch(batch)
            state.buffers.stage_sampling(batch, state.sampler.prepare(batch))
        if count := len(batch.sampled_tokens):
            _, targets, draws = state.buffers.for_sampler(count)
            samples = state.sampler.sample(rows, batch, targets, draws, grammar)
            if spec_decode:
                verify_result = spec_decode.verify(samples, batch)
            else:
                self.loaded.pp.return_tokens(samples.tokens)
        statistics = self._graph_statistics(executed)
        model = self.config.model_config
        output = AsyncOutput(model, self.ops, batch, samples, verify_result, prompts, statistics)
        self._draft(batch, verify_result, executed.dp_state)
        if spec_decode and verify_result:
            self.loaded.pp.return_entries(spec_decode.spec_state, verify_result.rows)
        return self._connectors.report(self._report.added_later(output))

    def _draft(
        self, batch: InputBatch, verify_result: VerifyResult | None, dp_state: DPSyncState | None
    ) -> None:
        if self.state.spec_decode and dp_state:
            self.state.spec_decode.draft(batch, verify_result, dp_state)

    def take_draft_token_ids(self) -> DraftTokenIds | None:
        return self.state.spec_decode.take_drafts() if self.state.spec_decode else None

    def pool(self) -> AsyncModelRunnerOutput | None:
        executed = self._execute_model_state
        self._execute_model_state = None
        if not (executed and self.state.pooling):  # only the last pipeline stage pools
            return self._connectors.report(None) if executed else None
        hidden = executed.hidden.clone() if executed.batch_desc.mode else executed.hidden
        output = self._report.added_later(self.state.pooling.pool(hidden, executed.batch))
        return self._connectors.report(output)

    def reset_encoder_cache(self) -> None:
        if self.multimodal:
            self.multimodal.cache.reset_encoder_cache()
            self.multimodal.connector.reset()
        if self._state and self._state.pooling:
            self._state.pooling.pooler.clear()

    def get_encoder_timing_stats(self) -> dict[str, Any]:
        return self.multimodal.encoder.get_encoder_timing_stats() if self.multimodal else {}

    def release_late_interaction_query_cache(self, query_keys: list[str]) -> None:
        if self.state.pooling:
            self.state.pooling.pooler.release_late_interaction_query_cache(query_keys)

    def shutdown(self) -> None:
        """Release the weights and the KV cache, which vLLM's config would otherwise keep alive."""
        self.config.compilation_config.static_forward_context.clear()
        del self.parallel_state  # its process groups must not outlive the engine
        self.kv_caches.mamba_states = []
        self._connectors = KVConnectorRunner()
        self._loaded = None
        self._state = None
        self._execute_model_state = None
        self._profiled_sampler_graphs = None

    def _graph_statistics(self, executed: ExecuteModelState) -> CUDAGraphStat | None:
        if not self.config.observability_config.cudagraph_metrics:
            return None
        real = executed.batch.num_tokens
        padded = executed.batch_desc.tokens
        return CUDAGraphStat(real, padded, padded - real, str(executed.batch_desc.mode))
