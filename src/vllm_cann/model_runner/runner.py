"""One step: update the requests, stage a batch, run the model, sample."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from vllm.compilation.cuda_graph import CUDAGraphStat
from vllm.config import CUDAGraphMode
from vllm.distributed import get_pp_group
from vllm.model_executor.models.interfaces import requires_raw_input_tokens
from vllm.outputs import RequestError
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheLayerConfig
from vllm.v1.outputs import (
    AsyncModelRunnerOutput,
    DraftTokenIds,
    ModelRunnerOutput,
)
from vllm.v1.worker.cpu.pooling_runner import PoolingRunner
from vllm.v1.worker.gpu.spec_decode.eagle.eagle3_utils import set_eagle3_aux_hidden_state_layers

from vllm_cann.config.naming import architecture_of
from vllm_cann.config.rope import long_rope_threshold
from vllm_cann.distributed.dbo import ubatch_split_point
from vllm_cann.distributed.dp_sync import DPSyncState
from vllm_cann.distributed.finegrained_tp import require_layers
from vllm_cann.distributed.flashcomm import enable_flashcomm
from vllm_cann.distributed.parallel_state import ParallelState
from vllm_cann.kv_cache.allocator import CacheGroup, KVCacheAllocator
from vllm_cann.layers.long_rope import replace_long_ropes
from vllm_cann.layers.mamba import refusing_unsupported_mamba
from vllm_cann.model_loader.loader import load_model
from vllm_cann.model_loader.packing import PackedWeights
from vllm_cann.model_runner.capture_sizes import BatchExecutionDescriptor, CaptureSizes
from vllm_cann.model_runner.graphs import GraphManager
from vllm_cann.model_runner.input_buffers import ExtraInputs, InputBuffers
from vllm_cann.model_runner.kv_connector import KVConnectorRunner
from vllm_cann.model_runner.lora import LoRAModelRunnerMixin, create_lora_runner
from vllm_cann.model_runner.mamba import move_mamba_states
from vllm_cann.model_runner.multimodal import MultiModalRunner
from vllm_cann.model_runner.output import AsyncOutput
from vllm_cann.model_runner.pooling import PoolerRunner, takes_token_types
from vllm_cann.model_runner.pp import PPHandler
from vllm_cann.model_runner.profile_run import largest_step
from vllm_cann.model_runner.request_state import InputBatch, RequestState
from vllm_cann.model_runner.sample import Sampler
from vllm_cann.model_runner.sample.lm_head import LMHeadOutput, LMHeadRunner, create_lm_head_runner
from vllm_cann.model_runner.spec_decode.draft_model import DraftModelSpeculator
from vllm_cann.model_runner.spec_decode.loading import check_draft_model, load_draft_model
from vllm_cann.model_runner.spec_decode.rejection_sampler import VerifyResult
from vllm_cann.model_runner.spec_decode.runner import SpecDecodeRunner
from vllm_cann.model_runner.unsupported import refusing_unsupported_operators
from vllm_cann.model_runner.weights_gate import WeightsGate
from vllm_cann.moe.eplb import EPLBController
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
    intermediate_tensors = None  # vLLM's worker reads it

    def __init__(self, layout: ParallelState, ops: Backend) -> None:
        self.parallel_state, self.config, self.ops = layout, (config := layout.config), ops
        self.device = ops.device  # vLLM reads these two, to measure an encoder's results
        self.supports_mm_inputs = config.model_config.supports_multimodal_inputs
        self.is_pooling_model = config.model_config.runner_type == "pooling"
        self._kv_caches, self._connectors = KVCacheAllocator(config), KVConnectorRunner()
        self._execute_model_state: ExecuteModelState | None = None
        self._skipped: ModelRunnerOutput | None = None  # in place of `_forward`
        self._report = StepReport()
        self._is_profiled = False
        self.gate = WeightsGate(self._on_new_weights)

    # Starting

    def load_model(self, load_dummy_weights: bool = False) -> None:
        if load_dummy_weights:
            self.config.load_config.load_format = "dummy"
        check_draft_model(self.config)
        with (
            self._refusing(),
            refusing_unsupported_mamba(architecture_of(self.config.model_config)),
        ):
            self.model: Any = load_model(self.config)
        self._kv_caches.fit_block_size_to_mamba_state()
        replace_long_ropes(self.model, self.config.model_config)
        self.weights = PackedWeights(self.model)
        with self._refusing():
            self.draft_model = self._load_drafter()
        self.lora = create_lora_runner(self.config, self.ops, self.model)
        self._pp, layout = PPHandler(self.config, self.ops, self.model), self.parallel_state
        require_layers(layout, self.model, self._pp.is_last)
        if layout.uses_flashcomm:
            enable_flashcomm(self.model, layout.tp, self._pp.is_last)
        balances = layout.options.eplb_config.counts_load and layout.placement is not None
        self.eplb = EPLBController(layout, self.model) if balances else None

    def _load_drafter(self) -> Any:
        options, stages = self.config.speculative_config, get_pp_group()
        if options is None or str(options.method).startswith("ngram"):
            return None
        if options.uses_aux_hidden_states:
            set_eagle3_aux_hidden_state_layers(self.model, options, stages.world_size > 1)
        return load_draft_model(self.config, self.model) if stages.is_last_rank else None

    def get_model(self) -> Any:
        return self.model

    def get_draft_model(self) -> Any:
        return self.draft_model

    def get_supported_tasks(self) -> tuple[str, ...]:
        if self.is_pooling_model:
            return tuple(PoolingRunner.get_supported_tasks(self.model))
        return ("generate",)

    def get_kv_cache_layer_configs(self) -> dict[str, KVCacheLayerConfig]:
        return self._kv_caches.layer_configs()

    def update_max_model_len(self, max_model_len: int) -> None:
        """What is sized by it is made anew in `initialize_kv_cache`, which comes later."""

    def initialize_kv_cache(self, plan: KVCacheConfig, kv_cache_allocation_context: Any) -> None:
        with kv_cache_allocation_context:
            groups = self._kv_caches.allocate(plan)
        self._prepare(groups)
        self._connectors.open(self.config, self.model, self._kv_caches.by_layer(), self.multimodal)

    @torch.inference_mode()
    def capture_graphs(self, routes: CaptureSizes) -> int:
        with self._refusing():
            if self.multimodal and not self._is_profiled:
                self.multimodal.try_encoder()
            if self.pooling:  # or its first request might stop the engine
                self.pooling.pooler.dummy_pooler_run(
                    self.graph_manager.run(BatchExecutionDescriptor(CUDAGraphMode.NONE, 1))
                )
            self.graph_manager.capture(routes)
            drafting = (
                self._draft_model_speculator.capture(routes) if self._draft_model_speculator else 0
            )
        if self.eplb:
            self.eplb.start()
        return len(self.graph_manager.graphs) + drafting

    @torch.inference_mode()
    def profile_run(self) -> int:
        """Run it over a stand-in cache, which alike layers share, and return that cache's size."""
        step, blocks = largest_step(self.config, self.get_supported_tasks())
        groups, size = self._kv_caches.allocate_dummy(blocks)
        for request in step.scheduled_new_reqs:
            request.block_ids *= len(groups)
        self._prepare(groups)
        with self._refusing(), self.lora.assuming_the_worst():
            drafter = self._draft_model_speculator
            for graph_manager in (
                self.graph_manager,
                *((drafter.graph_manager, drafter.stepping) if drafter else ()),
            ):
                graph_manager.check_positions()
                graph_manager.metadata_builder.spreads_evenly = True
            if self.multimodal:
                self.multimodal.profile_run()
            if self._lm_head:
                self.sampler.assume_the_worst()
            self.execute_model(step)
            output = self.pool() if self.is_pooling_model else self.sample_tokens(None)
            if isinstance(output, AsyncModelRunnerOutput):
                output.get_output()
            if drafter:
                drafter.finish()
            self._pp.finish(self.req_states)
            if self._lm_head:
                # Never replayed again. It keeps the memory in which later sampling graphs will fit.
                self._largest_sampling = self.sampler.graphs
        self._is_profiled = True
        self._kv_caches.release()
        self._prepare(groups)
        return size

    @property
    def _draft_model_speculator(self) -> DraftModelSpeculator | None:
        drafter = self.spec_decode.speculator if self.spec_decode else None
        return drafter if isinstance(drafter, DraftModelSpeculator) else None

    def _refusing(self) -> AbstractContextManager[None]:
        return refusing_unsupported_operators(architecture_of(self.config.model_config))

    def _prepare(self, groups: list[CacheGroup]) -> None:
        """Start afresh, with an empty batch staged."""
        model, limits = self.config.model_config, self.config.scheduler_config
        drafts = self.config.num_speculative_tokens
        self.req_states = RequestState(
            self.ops, limits.max_num_seqs, model.max_model_len, groups, drafts
        )
        parts, stage = (self.config, self.ops, self.model), self._pp
        self.multimodal = MultiModalRunner(*parts) if model.supports_multimodal_inputs else None
        self.pooling = PoolerRunner(*parts) if self.is_pooling_model and stage.is_last else None
        extras = ExtraInputs(
            rope_axes=model.mrope_num_dims if model.uses_mrope else 0,
            token_types=takes_token_types(model, self.model),
            embeddings=self.multimodal.embeddings if self.multimodal and stage.is_first else None,
            ids_beside_embeddings=requires_raw_input_tokens(self.model),
            decode_query_len=1 + drafts,
            long_rope_threshold=long_rope_threshold(model),
        )
        tokens, count = limits.max_num_batched_tokens, 3 if self.parallel_state.uses_dbo else 1
        buffers = [InputBuffers(self.ops, self.req_states, tokens, extras) for _ in range(count)]
        self._buffers = buffers[0]
        self.graph_manager = GraphManager(self.parallel_state, self.ops, stage.forward, buffers)
        self.spec_decode: SpecDecodeRunner | None = None
        if drafts:
            self.spec_decode = SpecDecodeRunner(
                self.parallel_state, self.ops, self.req_states, self.draft_model, stage.is_last
            )
        self._lm_head: LMHeadRunner | None = None
        if self.is_pooling_model or not stage.is_last:
            return
        self._lm_head = create_lm_head_runner(
            model, self.model, self.req_states.token_ids, self._buffers
        )
        graphs = self.config.compilation_config.cudagraph_mode
        may_record = self.ops.launches_are_costly and bool(graphs)
        rank = self.config.parallel_config.data_parallel_index
        self.sampler = Sampler(
            model, self.ops, self._lm_head.logits, self.req_states.token_ids, may_record, rank
        )

    # Stepping

    def execute_model(self, step: SchedulerOutput) -> ModelRunnerOutput | None:
        metadata, counts = StepMetadata.of(step), step.num_scheduled_tokens
        self._report = StepReport()
        self.req_states.update(step)
        if self.pooling:
            self.pooling.update(step, self.req_states)
        if not self._has_assumed_weights(metadata):
            if counts and self.parallel_state.dp.size > 1:  # the engine runs no dummy batch now
                self.dummy_run()
            return self._skip(step)
        self.lora.load(metadata, self._report)
        if not counts:
            self._update_multimodal(step)
            return self._report.added_to(self._connectors.without_forward(step))
        self._pp.collect_tokens(counts, self.req_states)
        batch = self.spec_decode.batch(step) if self.spec_decode else self.req_states.batch(counts)
        dp_state, halves = self._sync_dp(batch)
        if not self.gate.admits(dp_state):
            return self._skip(step)
        self._update_multimodal(step, batch)
        discarded = self.lora.activate(batch, metadata, self._report)
        self._connectors.before_step(step, discarded)
        move_mamba_states(self._kv_caches.mamba_states, step, batch, self.req_states)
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
        self.multimodal.update(step, self.req_states)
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
            self._buffers.sync_seq_lens()
        batch = InputBatch.empty()
        dp_state, halves = self._sync_dp(batch)
        if self.gate.admits(dp_state):
            self._draft(self._run(batch, dp_state, halves, has_lora=False), None)

    def _run(
        self, batch: InputBatch, dp_state: DPSyncState, halves: list[InputBatch], has_lora: bool
    ) -> ExecuteModelState:
        if self.eplb:
            self.eplb.before_step()
        stage, tokens, speculation = self._pp, batch.num_tokens, self.spec_decode
        draws = self.sampler.prepare(batch) if self._lm_head and not speculation else None
        route = self.graph_manager.stage(batch, dp_state, has_lora, draws)
        if speculation:
            speculation.complete_inputs(batch, self._buffers)
        if tokens and self.multimodal and stage.is_first:
            self.multimodal.embed(batch, self._buffers.token_ids)
        stage.receive(tokens)
        if dp_state.is_unsplit:
            hidden = self.graph_manager.run(route, tokens, dp_state.tokens)
        else:
            hidden = self.graph_manager.run_ubatches(halves, dp_state)
        stage.send(hidden, tokens)
        if speculation and speculation.speculator:
            hidden = speculation.speculator.observe(hidden)
        rows = self._lm_head.early(batch, hidden, dp_state) if self._lm_head else None
        return ExecuteModelState(batch, route, hidden, rows, dp_state, self.gate.state)

    def _sync_dp(self, batch: InputBatch) -> tuple[DPSyncState, list[InputBatch]]:
        """What all DP ranks will do, and this one's halves in case they overlap."""
        is_decode = batch.is_decode(
            self._buffers.extras.decode_query_len, self.ops.graphs_are_ragged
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
        for feature in (self._lm_head, self.spec_decode):
            needs = feature.extend_dp_state(needs, batch) if feature else needs
        return self.gate.extend_dp_state(needs).all_reduced(), halves

    def sample_tokens(
        self, grammar: GrammarOutput | None
    ) -> AsyncModelRunnerOutput | ModelRunnerOutput | None:
        forward, self._execute_model_state = self._execute_model_state, None
        if forward is None:  # it was skipped; or `execute_model` failed, and vLLM reports that
            skipped, self._skipped = self._skipped, None
            return skipped
        if forward.weights != self.gate.state:  # an update came while it awaited a grammar
            self._draft(replace(forward, batch=InputBatch.empty()), None)
            self._report.weights = self.gate.state
            return self._report.added_later(self._connectors.report_alone())
        batch, speculation, samples, verdict = forward.batch, self.spec_decode, None, None
        if self._lm_head is None:
            self._pp.await_tokens(
                batch, self.req_states, speculation.spec_state if speculation else None
            )
            return self._connectors.report(None)
        prompts, rows = forward.rows or self._lm_head.rows(batch, forward.hidden)
        if speculation:  # where a sample goes, and a seed's draw, depend on the last verdict
            self._buffers.sync_seq_lens()
            self._buffers.stage_sampling(batch, self.sampler.prepare(batch))
        if count := len(batch.sampled_tokens):
            _, targets, draws = self._buffers.for_sampler(count)
            samples = self.sampler.sample(rows, batch, targets, draws, grammar)
            if speculation:
                verdict = speculation.verify(samples)
            else:
                self._pp.return_tokens(samples.tokens)
        statistics = self._graph_statistics(forward)
        model = self.config.model_config
        output = AsyncOutput(model, self.ops, batch, samples, verdict, prompts, statistics)
        self._draft(forward, verdict)
        if speculation and verdict:
            self._pp.return_entries(speculation.spec_state, verdict.rows)
        return self._connectors.report(self._report.added_later(output))

    def _draft(self, forward: ExecuteModelState, verdict: VerifyResult | None) -> None:
        if self.spec_decode and forward.dp_state:
            self.spec_decode.draft(forward.batch, verdict, forward.dp_state)

    def take_draft_token_ids(self) -> DraftTokenIds | None:
        return self.spec_decode.take_drafts() if self.spec_decode else None

    def pool(self) -> AsyncModelRunnerOutput | None:
        forward, self._execute_model_state = self._execute_model_state, None
        if not (forward and self.pooling):  # only the last stage pools
            return self._connectors.report(None) if forward else None
        hidden = forward.hidden.clone() if forward.batch_desc.mode else forward.hidden
        output = self._report.added_later(self.pooling.pool(hidden, forward.batch))
        return self._connectors.report(output)

    def reset_encoder_cache(self) -> None:
        if self.multimodal:
            self.multimodal.cache.reset_encoder_cache()
            self.multimodal.connector.reset()
        if self.pooling:
            self.pooling.pooler.clear()

    def get_encoder_timing_stats(self) -> dict[str, Any]:
        return self.multimodal.encoder.get_encoder_timing_stats() if self.multimodal else {}

    def release_late_interaction_query_cache(self, query_keys: list[str]) -> None:
        if self.pooling:
            self.pooling.pooler.release_late_interaction_query_cache(query_keys)

    def shutdown(self) -> None:
        """Let go of the weights and the cache: vLLM's configuration outlives the engine."""
        self.config.compilation_config.static_forward_context.clear()
        for name in vars(self).keys() - {"config"}:
            delattr(self, name)

    def _graph_statistics(self, forward: ExecuteModelState) -> CUDAGraphStat | None:
        if not self.config.observability_config.cudagraph_metrics:
            return None
        real, padded = forward.batch.num_tokens, forward.batch_desc.tokens
        return CUDAGraphStat(real, padded, padded - real, str(forward.batch_desc.mode))
