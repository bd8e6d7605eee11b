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

from vllm_cann.layers.long_rope import replace_long_ropes
from vllm_cann.layers.packed import PackedWeights
from vllm_cann.layers.recurrent import refusing_other_states
from vllm_cann.ops import Backend
from vllm_cann.parallel.balancer import Balancer
from vllm_cann.parallel.layers import require_layers
from vllm_cann.parallel.layout import Layout
from vllm_cann.parallel.overlap import cut_of
from vllm_cann.parallel.passes import Needs
from vllm_cann.parallel.scattering import scatter_between_blocks
from vllm_cann.quantization.loader import load_model
from vllm_cann.scheduling.outputs import CLIENT_ERROR, StepMetadata, StepReport, WeightsState
from vllm_cann.settings.naming import architecture_of
from vllm_cann.settings.rope import long_rope_threshold
from vllm_cann.worker.adapters import AdapterCalls, adapters_for
from vllm_cann.worker.caches import CacheGroup, Caches
from vllm_cann.worker.connectors import Connectors
from vllm_cann.worker.graph_sizes import Route, Routes
from vllm_cann.worker.graphs import GraphedModel
from vllm_cann.worker.inputs import ExtraInputs, InputBuffers
from vllm_cann.worker.lacking import refusing_lacking_operators
from vllm_cann.worker.media import Media
from vllm_cann.worker.output import StepOutput
from vllm_cann.worker.pipeline import Stage
from vllm_cann.worker.pooling import Pooling, takes_token_types
from vllm_cann.worker.rehearsal import largest_step
from vllm_cann.worker.requests import Batch, Requests
from vllm_cann.worker.sampling import Sampler
from vllm_cann.worker.sampling.heads import Head, Rows, head_for
from vllm_cann.worker.speculation.loading import check_drafter, load_drafter
from vllm_cann.worker.speculation.model import ModelDrafter
from vllm_cann.worker.speculation.speculation import Speculation
from vllm_cann.worker.speculation.verification import Verdict
from vllm_cann.worker.weights_gate import WeightsGate


@dataclass(frozen=True)
class _Forward:
    """A step between `execute_model` and `sample_tokens`, while vLLM builds its grammar masks."""

    batch: Batch
    route: Route
    hidden: Tensor
    rows: Rows | None  # if the head has had to run already
    agreed: Needs | None  # None once the drafter has had its turn
    weights: WeightsState


class Runner(AdapterCalls):
    intermediate_tensors = None  # vLLM's worker reads it

    def __init__(self, layout: Layout, ops: Backend) -> None:
        self.layout, self.config, self.ops = layout, (config := layout.config), ops
        self.device = ops.device  # vLLM reads these two, to measure an encoder's results
        self.supports_mm_inputs = config.model_config.supports_multimodal_inputs
        self.is_pooling_model = config.model_config.runner_type == "pooling"
        self._caches, self._connectors = Caches(config), Connectors()
        self._forward: _Forward | None = None
        self._skipped: ModelRunnerOutput | None = None  # in place of `_forward`
        self._report = StepReport()
        self._is_rehearsed = False
        self.gate = WeightsGate(self._on_new_weights)

    # Starting

    def load_model(self, load_dummy_weights: bool = False) -> None:
        if load_dummy_weights:
            self.config.load_config.load_format = "dummy"
        check_drafter(self.config)
        with self._refusing(), refusing_other_states(architecture_of(self.config.model_config)):
            self.model: Any = load_model(self.config)
        self._caches.make_room_for_states()
        replace_long_ropes(self.model, self.config.model_config)
        self.weights = PackedWeights(self.model)
        with self._refusing():
            self.draft_model = self._load_drafter()
        self.adapters = adapters_for(self.config, self.ops, self.model)
        self._stage, layout = Stage(self.config, self.ops, self.model), self.layout
        require_layers(layout, self.model, self._stage.is_last)
        if layout.scatters:
            scatter_between_blocks(self.model, layout.tensor, self._stage.is_last)
        balances = layout.options.eplb_config.counts_load and layout.placement is not None
        self.balancer = Balancer(layout, self.model) if balances else None

    def _load_drafter(self) -> Any:
        options, stages = self.config.speculative_config, get_pp_group()
        if options is None or str(options.method).startswith("ngram"):
            return None
        if options.uses_aux_hidden_states:
            set_eagle3_aux_hidden_state_layers(self.model, options, stages.world_size > 1)
        return load_drafter(self.config, self.model) if stages.is_last_rank else None

    def get_model(self) -> Any:
        return self.model

    def get_draft_model(self) -> Any:
        return self.draft_model

    def get_supported_tasks(self) -> tuple[str, ...]:
        if self.is_pooling_model:
            return tuple(PoolingRunner.get_supported_tasks(self.model))
        return ("generate",)

    def get_kv_cache_layer_configs(self) -> dict[str, KVCacheLayerConfig]:
        return self._caches.layer_configs()

    def update_max_model_len(self, max_model_len: int) -> None:
        """What is sized by it is made anew in `initialize_kv_cache`, which comes later."""

    def initialize_kv_cache(self, plan: KVCacheConfig, kv_cache_allocation_context: Any) -> None:
        with kv_cache_allocation_context:
            groups = self._caches.allocate(plan)
        self._prepare(groups)
        self._connectors.open(self.config, self.model, self._caches.by_layer(), self.media)

    @torch.inference_mode()
    def capture_graphs(self, routes: Routes) -> int:
        with self._refusing():
            if self.media and not self._is_rehearsed:
                self.media.try_tower()
            if self.pooling:  # or its first request might stop the engine
                self.pooling.pooler.dummy_pooler_run(self.graphed.run(Route(CUDAGraphMode.NONE, 1)))
            self.graphed.capture(routes)
            drafting = self._model_drafter.capture(routes) if self._model_drafter else 0
        if self.balancer:
            self.balancer.start()
        return len(self.graphed.graphs) + drafting

    @torch.inference_mode()
    def rehearse_largest_step(self) -> int:
        """Run it over a stand-in cache, which alike layers share, and return that cache's size."""
        step, blocks = largest_step(self.config, self.get_supported_tasks())
        groups, size = self._caches.allocate_stand_ins(blocks)
        for request in step.scheduled_new_reqs:
            request.block_ids *= len(groups)
        self._prepare(groups)
        with self._refusing(), self.adapters.assuming_the_worst():
            drafter = self._model_drafter
            for graphed in (
                self.graphed,
                *((drafter.graphed, drafter.stepping) if drafter else ()),
            ):
                graphed.check_positions()
                graphed.planner.spreads_evenly = True
            if self.media:
                self.media.rehearse()
            if self._head:
                self.sampler.assume_the_worst()
            self.execute_model(step)
            output = self.pool() if self.is_pooling_model else self.sample_tokens(None)
            if isinstance(output, AsyncModelRunnerOutput):
                output.get_output()
            if drafter:
                drafter.finish()
            self._stage.finish(self.requests)
            if self._head:
                # Never replayed again. It keeps the memory in which later sampling graphs will fit.
                self._largest_sampling = self.sampler.graphs
        self._is_rehearsed = True
        self._caches.release()
        self._prepare(groups)
        return size

    @property
    def _model_drafter(self) -> ModelDrafter | None:
        drafter = self.speculation.drafter if self.speculation else None
        return drafter if isinstance(drafter, ModelDrafter) else None

    def _refusing(self) -> AbstractContextManager[None]:
        return refusing_lacking_operators(architecture_of(self.config.model_config))

    def _prepare(self, groups: list[CacheGroup]) -> None:
        """Start afresh, with an empty batch staged."""
        model, limits = self.config.model_config, self.config.scheduler_config
        drafts = self.config.num_speculative_tokens
        self.requests = Requests(self.ops, limits.max_num_seqs, model.max_model_len, groups, drafts)
        parts, stage = (self.config, self.ops, self.model), self._stage
        self.media = Media(*parts) if model.supports_multimodal_inputs else None
        self.pooling = Pooling(*parts) if self.is_pooling_model and stage.is_last else None
        extras = ExtraInputs(
            rope_axes=model.mrope_num_dims if model.uses_mrope else 0,
            token_types=takes_token_types(model, self.model),
            embeddings=self.media.embeddings if self.media and stage.is_first else None,
            ids_beside_embeddings=requires_raw_input_tokens(self.model),
            width=1 + drafts,
            long_rope_threshold=long_rope_threshold(model),
        )
        tokens, count = limits.max_num_batched_tokens, 3 if self.layout.overlaps_halves else 1
        buffers = [InputBuffers(self.ops, self.requests, tokens, extras) for _ in range(count)]
        self._buffers = buffers[0]
        self.graphed = GraphedModel(self.layout, self.ops, stage.forward, buffers)
        self.speculation: Speculation | None = None
        if drafts:
            self.speculation = Speculation(
                self.layout, self.ops, self.requests, self.draft_model, stage.is_last
            )
        self._head: Head | None = None
        if self.is_pooling_model or not stage.is_last:
            return
        self._head = head_for(model, self.model, self.requests.token_ids, self._buffers)
        graphs = self.config.compilation_config.cudagraph_mode
        may_record = self.ops.launches_are_costly and bool(graphs)
        rank = self.config.parallel_config.data_parallel_index
        self.sampler = Sampler(
            model, self.ops, self._head.logits, self.requests.token_ids, may_record, rank
        )

    # Stepping

    def execute_model(self, step: SchedulerOutput) -> ModelRunnerOutput | None:
        metadata, counts = StepMetadata.of(step), step.num_scheduled_tokens
        self._report = StepReport()
        self.requests.update(step)
        if self.pooling:
            self.pooling.update(step, self.requests)
        if not self._has_assumed_weights(metadata):
            if counts and self.layout.data.size > 1:  # the engine runs no dummy batch now
                self.idle()
            return self._skip(step)
        self.adapters.load(metadata, self._report)
        if not counts:
            self._update_media(step)
            return self._report.added_to(self._connectors.without_forward(step))
        self._stage.collect_tokens(counts, self.requests)
        batch = self.speculation.batch(step) if self.speculation else self.requests.batch(counts)
        agreed, halves = self._agree(batch)
        if not self.gate.admits(agreed):
            return self._skip(step)
        self._update_media(step, batch)
        discarded = self.adapters.activate(batch, metadata, self._report)
        self._connectors.before_step(step, discarded)
        self._caches.before_step(step, batch, self.requests)
        self._forward = self._run(batch, agreed, halves, self.adapters.stage(batch))
        return None

    def _has_assumed_weights(self, metadata: StepMetadata) -> bool:
        return metadata.weights == self.gate.state and self.gate.state.problem is None

    def _skip(self, step: SchedulerOutput) -> ModelRunnerOutput | None:
        """Keep only the books. The scheduler plans the step's requests again, or fails them."""
        self._update_media(replace(step, scheduled_encoder_inputs={}, ec_connector_metadata=None))
        self._report.weights = self.gate.state
        output = self._report.added_to(self._connectors.without_forward(step))
        if self.is_pooling_model or not step.num_scheduled_tokens:
            return output
        self._skipped = output  # vLLM calls `sample_tokens` whatever this returns
        return None

    def _update_media(self, step: SchedulerOutput, batch: Batch | None = None) -> None:
        if self.media is None:
            return
        self.media.update(step, self.requests)
        for request_id, problem in self.media.refusals(batch).items() if batch else ():
            self._report.errors[request_id] = RequestError(CLIENT_ERROR, problem)

    def _on_new_weights(self, state: WeightsState) -> None:
        """The scheduler drops its own side of the caches when it hears of it."""
        if self.media:
            self.media.cache.reset_encoder_cache()
        self._connectors.set_weights_identity(state.identity)

    def idle(self) -> None:
        """Take part in the step of the other DP ranks, with no token of its own."""
        if waiting := self._forward:  # for a grammar; it must outlast the next replay
            self._draft(replace(waiting, batch=Batch.empty()), None)  # the others have, by now
            self._forward = replace(waiting, hidden=waiting.hidden.clone(), agreed=None)
            self._buffers.settle()
        batch = Batch.empty()
        agreed, halves = self._agree(batch)
        if self.gate.admits(agreed):
            self._draft(self._run(batch, agreed, halves, is_adapted=False), None)

    def _run(self, batch: Batch, agreed: Needs, halves: list[Batch], is_adapted: bool) -> _Forward:
        if self.balancer:
            self.balancer.before_step()
        stage, tokens, speculation = self._stage, batch.token_count, self.speculation
        draws = self.sampler.prepare(batch) if self._head and not speculation else None
        route = self.graphed.stage(batch, agreed, is_adapted, draws)
        if speculation:
            speculation.complete_inputs(batch, self._buffers)
        if tokens and self.media and stage.is_first:
            self.media.embed(batch, self._buffers.token_ids)
        stage.receive(tokens)
        if agreed.stays_whole:
            hidden = self.graphed.run(route, tokens, agreed.tokens)
        else:
            hidden = self.graphed.run_in_halves(halves, agreed)
        stage.hand_on(hidden, tokens)
        if speculation and speculation.drafter:
            hidden = speculation.drafter.observe(hidden)
        rows = self._head.early(batch, hidden, agreed) if self._head else None
        return _Forward(batch, route, hidden, rows, agreed, self.gate.state)

    def _agree(self, batch: Batch) -> tuple[Needs, list[Batch]]:
        """What all DP ranks will do, and this one's halves in case they overlap."""
        is_decode = batch.is_decode(self._buffers.extras.width, self.ops.graphs_are_ragged)
        cut = cut_of(batch.query_starts) if self.layout.overlaps_halves and not is_decode else None
        halves = batch.halves(cut) if cut else []
        needs = Needs(batch.token_count, not is_decode, not cut, *(h.token_count for h in halves))
        for feature in (self._head, self.speculation):
            needs = feature.with_needs(needs, batch) if feature else needs
        return self.gate.with_needs(needs).of_all_ranks(), halves

    def sample_tokens(
        self, grammar: GrammarOutput | None
    ) -> AsyncModelRunnerOutput | ModelRunnerOutput | None:
        forward, self._forward = self._forward, None
        if forward is None:  # it was skipped; or `execute_model` failed, and vLLM reports that
            skipped, self._skipped = self._skipped, None
            return skipped
        if forward.weights != self.gate.state:  # an update came while it awaited a grammar
            self._draft(replace(forward, batch=Batch.empty()), None)
            self._report.weights = self.gate.state
            return self._report.added_later(self._connectors.report_alone())
        batch, speculation, samples, verdict = forward.batch, self.speculation, None, None
        if self._head is None:
            self._stage.await_tokens(
                batch, self.requests, speculation.ledger if speculation else None
            )
            return self._connectors.report(None)
        prompts, rows = forward.rows or self._head.rows(batch, forward.hidden)
        if speculation:  # where a sample goes, and a seed's draw, depend on the last verdict
            self._buffers.settle()
            self._buffers.stage_sampling(batch, self.sampler.prepare(batch))
        if count := len(batch.sampled_tokens):
            _, targets, draws = self._buffers.for_sampler(count)
            samples = self.sampler.sample(rows, batch, targets, draws, grammar)
            if speculation:
                verdict = speculation.judge(samples)
            else:
                self._stage.return_tokens(samples.tokens)
        statistics = self._graph_statistics(forward)
        model = self.config.model_config
        output = StepOutput(model, self.ops, batch, samples, verdict, prompts, statistics)
        self._draft(forward, verdict)
        if speculation and verdict:
            self._stage.return_entries(speculation.ledger, verdict.rows)
        return self._connectors.report(self._report.added_later(output))

    def _draft(self, forward: _Forward, verdict: Verdict | None) -> None:
        if self.speculation and forward.agreed:
            self.speculation.draft(forward.batch, verdict, forward.agreed)

    def take_draft_token_ids(self) -> DraftTokenIds | None:
        return self.speculation.take_drafts() if self.speculation else None

    def pool(self) -> AsyncModelRunnerOutput | None:
        forward, self._forward = self._forward, None
        if not (forward and self.pooling):  # only the last stage pools
            return self._connectors.report(None) if forward else None
        hidden = forward.hidden.clone() if forward.route.mode else forward.hidden
        output = self._report.added_later(self.pooling.pool(hidden, forward.batch))
        return self._connectors.report(output)

    def reset_encoder_cache(self) -> None:
        if self.media:
            self.media.cache.reset_encoder_cache()
            self.media.connector.reset()
        if self.pooling:
            self.pooling.pooler.clear()

    def get_encoder_timing_stats(self) -> dict[str, Any]:
        return self.media.encoder.get_encoder_timing_stats() if self.media else {}

    def release_late_interaction_query_cache(self, query_keys: list[str]) -> None:
        if self.pooling:
            self.pooling.pooler.release_late_interaction_query_cache(query_keys)

    def shutdown(self) -> None:
        """Let go of the weights and the cache: vLLM's configuration outlives the engine."""
        self.config.compilation_config.static_forward_context.clear()
        for name in vars(self).keys() - {"config"}:
            delattr(self, name)

    def _graph_statistics(self, forward: _Forward) -> CUDAGraphStat | None:
        if not self.config.observability_config.cudagraph_metrics:
            return None
        real, padded = forward.batch.token_count, forward.route.tokens
        return CUDAGraphStat(real, padded, padded - real, str(forward.route.mode))
