"""One step: update the requests, stage a batch, run the model, sample."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from vllm.compilation.cuda_graph import CUDAGraphStat
from vllm.config import CUDAGraphMode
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
from vllm_cann.model_runner.mamba import move_mamba_states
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
    """A step between `execute_model` and `sample_tokens`, while vLLM builds its grammar masks."""

    batch: InputBatch
    batch_desc: BatchExecutionDescriptor
    hidden: Tensor
    rows: LMHeadOutput | None  # if the head has had to run already
    dp_state: DPSyncState | None  # None once the drafter has had its turn
    weights: WeightsState


class ModelRunner(LoRAModelRunnerMixin):
    """vLLM builds a runner, then has it load the model, and then gives it a KV cache. So it has two
    parts that come later, each of which is built whole: `loaded` and `state`."""

    def __init__(self, parallel_state: ParallelState, ops: Backend) -> None:
        self.parallel_state = parallel_state
        self.config = config = parallel_state.config
        self.ops = ops
        self.device = ops.device  # vLLM reads these two, to measure an encoder's results
        self.supports_mm_inputs = config.model_config.supports_multimodal_inputs
        self.is_pooling_model = config.model_config.runner_type == "pooling"
        self.kv_caches = KVCacheAllocator(config)
        self.gate = WeightsGate(self._on_new_weights)
        self._connectors = KVConnectorRunner()
        self._loaded: LoadedModel | None = None
        self._state: StepState | None = None
        self._is_profiled = False
        # Never replayed. They keep the memory in which later sampling graphs will fit.
        self._profiled_sampler_graphs: object = None
        # Of the step that is under way.
        self._execute_model_state: ExecuteModelState | None = None
        self._skipped: ModelRunnerOutput | None = None  # in place of `_execute_model_state`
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

    # Starting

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
        return ("generate",)

    def get_kv_cache_layer_configs(self) -> dict[str, KVCacheLayerConfig]:
        return self.kv_caches.layer_configs()

    def update_max_model_len(self, max_model_len: int) -> None:
        """What is sized by it is made anew in `initialize_kv_cache`, which comes later."""

    def initialize_kv_cache(self, plan: KVCacheConfig, kv_cache_allocation_context: Any) -> None:
        with kv_cache_allocation_context:
            groups = self.kv_caches.allocate(plan)
        self._reset_state(groups)
        caches = self.kv_caches.by_layer()
        self._connectors.open(self.config, plan, self.model, caches, self.multimodal)

    @torch.inference_mode()
    def capture_graphs(self, sizes: CaptureSizes) -> int:
        """Returns how many it has captured."""
        state, speculator = self.state, self.state.draft_model_speculator
        with self._refusing():
            if state.multimodal and not self._is_profiled:
                state.multimodal.try_encoder()
            if state.pooling:  # or its first request might stop the engine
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
        state, speculator = self.state, self.state.draft_model_speculator
        managers = [state.graph_manager]
        if speculator:
            managers += speculator.graph_manager, speculator.stepping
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

    # Stepping

    def execute_model(self, step: SchedulerOutput) -> ModelRunnerOutput | None:
        state = self.state
        metadata, counts = StepMetadata.of(step), step.num_scheduled_tokens
        self._report = StepReport()
        self._connectors.handle_preemptions(step)
        state.req_states.update(step)
        if state.pooling:
            state.pooling.update(step, state.req_states)
        if not self._has_assumed_weights(metadata):
            if counts and self.parallel_state.dp.size > 1:  # the engine runs no dummy batch now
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
        dp_state, halves = self._sync_dp(batch)
        if not self.gate.admits(dp_state):
            return self._skip(step)
        self._update_multimodal(step, batch)
        discarded = self.lora.activate(batch, metadata, self._report)
        self._connectors.before_step(step, discarded)
        move_mamba_states(self.kv_caches.mamba_states, step, batch, state.req_states)
        self._execute_model_state = self._run(batch, dp_state, halves, self.lora.stage(batch))
        return None

    def _has_assumed_weights(self, metadata: StepMetadata) -> bool:
        return metadata.weights == self.gate.state and self.gate.state.problem is None

    def _skip(self, step: SchedulerOutput) -> ModelRunnerOutput | None:
        """Keep only the books. The scheduler plans the step's requests again, or fails them."""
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
        """The scheduler drops its own side of the caches when it hears of it."""
        if self.multimodal:
            self.multimodal.cache.reset_encoder_cache()
        self._connectors.set_weights_identity(state.identity)

    def dummy_run(self) -> None:
        """Take part in the step of the other DP ranks, with no token of its own."""
        if waiting := self._execute_model_state:  # for a grammar; it must outlast the next replay
            self._draft(replace(waiting, batch=InputBatch.empty()), None)  # the others have, by now
            self._execute_model_state = replace(
                waiting, hidden=waiting.hidden.clone(), dp_state=None
            )
            self.state.buffers.sync_seq_lens()
        batch = InputBatch.empty()
        dp_state, halves = self._sync_dp(batch)
        if self.gate.admits(dp_state):
            self._draft(self._run(batch, dp_state, halves, has_lora=False), None)

    def _run(
        self, batch: InputBatch, dp_state: DPSyncState, halves: list[InputBatch], has_lora: bool
    ) -> ExecuteModelState:
        state = self.state
        if self.loaded.eplb:
            self.loaded.eplb.before_step()
        stage, tokens, speculation = self.loaded.pp, batch.num_tokens, state.spec_decode
        draws = state.sampler.prepare(batch) if state.sampler and not speculation else None
        route = state.graph_manager.stage(batch, dp_state, has_lora, draws)
        if speculation:
            speculation.complete_inputs(batch, state.buffers)
        if tokens and self.multimodal and stage.is_first:
            self.multimodal.embed(batch, state.buffers.token_ids)
        stage.receive(tokens)
        if dp_state.is_unsplit:
            hidden = state.graph_manager.run(route, tokens, dp_state.tokens)
        else:
            hidden = state.graph_manager.run_ubatches(halves, dp_state)
        stage.send(hidden, tokens)
        if speculation and speculation.speculator:
            hidden = speculation.speculator.observe(hidden)
        rows = state.lm_head.early(batch, hidden, dp_state) if state.lm_head else None
        return ExecuteModelState(batch, route, hidden, rows, dp_state, self.gate.state)

    def _sync_dp(self, batch: InputBatch) -> tuple[DPSyncState, list[InputBatch]]:
        """What all DP ranks will do, and this one's halves in case they overlap."""
        state = self.state
        is_decode = batch.is_decode(
            state.buffers.extras.decode_query_len, self.ops.graphs_are_ragged
        )
        cut = (
            ubatch_split_point(batch.query_start_loc)
            if self.parallel_state.uses_dbo and not is_decode
            else None
        )
        halves = batch.split_ubatches(cut) if cut else []
        needs = DPSyncState(
            batch.num_tokens, not is_decode, not cut, *(h.num_tokens for h in halves)
        )
        for feature in (state.lm_head, state.spec_decode):
            needs = feature.extend_dp_state(needs, batch) if feature else needs
        return self.gate.extend_dp_state(needs).all_reduced(), halves

    def sample_tokens(
        self, grammar: GrammarOutput | None
    ) -> AsyncModelRunnerOutput | ModelRunnerOutput | None:
        state = self.state
        forward, self._execute_model_state = self._execute_model_state, None
        if forward is None:  # it was skipped; or `execute_model` failed, and vLLM reports that
            skipped, self._skipped = self._skipped, None
            return skipped
        if forward.weights != self.gate.state:  # an update came while it awaited a grammar
            self._draft(replace(forward, batch=InputBatch.empty()), None)
            self._report.weights = self.gate.state
            return self._report.added_later(self._connectors.report_alone())
        batch, speculation, samples, verdict = forward.batch, state.spec_decode, None, None
        if state.lm_head is None or state.sampler is None:
            self.loaded.pp.await_tokens(
                batch, state.req_states, speculation.spec_state if speculation else None
            )
            return self._connectors.report(None)
        prompts, rows = forward.rows or state.lm_head.rows(batch, forward.hidden)
        if speculation:  # where a sample goes, and a seed's draw, depend on the last verdict
            state.buffers.sync_seq_lens()
            state.buffers.stage_sampling(batch, state.sampler.prepare(batch))
        if count := len(batch.sampled_tokens):
            _, targets, draws = state.buffers.for_sampler(count)
            samples = state.sampler.sample(rows, batch, targets, draws, grammar)
            if speculation:
                verdict = speculation.verify(samples)
            else:
                self.loaded.pp.return_tokens(samples.tokens)
        statistics = self._graph_statistics(forward)
        model = self.config.model_config
        output = AsyncOutput(model, self.ops, batch, samples, verdict, prompts, statistics)
        self._draft(forward, verdict)
        if speculation and verdict:
            self.loaded.pp.return_entries(speculation.spec_state, verdict.rows)
        return self._connectors.report(self._report.added_later(output))

    def _draft(self, forward: ExecuteModelState, verdict: VerifyResult | None) -> None:
        if self.state.spec_decode and forward.dp_state:
            self.state.spec_decode.draft(forward.batch, verdict, forward.dp_state)

    def take_draft_token_ids(self) -> DraftTokenIds | None:
        return self.state.spec_decode.take_drafts() if self.state.spec_decode else None

    def pool(self) -> AsyncModelRunnerOutput | None:
        forward, self._execute_model_state = self._execute_model_state, None
        if not (forward and self.state.pooling):  # only the last stage pools
            return self._connectors.report(None) if forward else None
        hidden = forward.hidden.clone() if forward.batch_desc.mode else forward.hidden
        output = self._report.added_later(self.state.pooling.pool(hidden, forward.batch))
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
        """Let go of the weights and the cache: vLLM's configuration outlives the engine."""
        self.config.compilation_config.static_forward_context.clear()
        del self.parallel_state  # its process groups must not outlive the engine
        self.kv_caches.mamba_states = []
        self._connectors = KVConnectorRunner()
        self._loaded = None
        self._state = None
        self._execute_model_state = None
        self._profiled_sampler_graphs = None

    def _graph_statistics(self, forward: ExecuteModelState) -> CUDAGraphStat | None:
        if not self.config.observability_config.cudagraph_metrics:
            return None
        real, padded = forward.batch.num_tokens, forward.batch_desc.tokens
        return CUDAGraphStat(real, padded, padded - real, str(forward.batch_desc.mode))
