"""One step: update the requests, stage a batch, run the model, sample."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.compilation.cuda_graph import CUDAGraphStat
from vllm.config import VllmConfig
from vllm.model_executor.model_loader import get_model
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheLayerConfig
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT, ModelRunnerOutput
from vllm.v1.worker.cpu.attn_utils import get_kv_cache_layer_configs

from vllm_cann.layers.packed import PackedWeights
from vllm_cann.ops import Backend
from vllm_cann.worker.graphs import GraphedModel, Route
from vllm_cann.worker.inputs import InputBuffers
from vllm_cann.worker.output import StepOutput
from vllm_cann.worker.requests import Batch, Requests
from vllm_cann.worker.sampling import PromptScorer, Sampler


@dataclass(frozen=True)
class _Forward:
    """A step between `execute_model` and `sample_tokens`, while vLLM builds its grammar masks."""

    batch: Batch
    route: Route
    hidden: Tensor


class Runner:
    # vLLM's worker reads these.
    is_pooling_model = False
    intermediate_tensors = None

    def __init__(self, config: VllmConfig, ops: Backend) -> None:
        self.config, self.ops = config, ops
        self._forward: _Forward | None = None

    # Starting

    def load_model(self, load_dummy_weights: bool = False) -> None:
        if load_dummy_weights:
            self.config.load_config.load_format = "dummy"
        self.model: Any = get_model(vllm_config=self.config)
        self.weights = PackedWeights(self.model)

    def get_model(self) -> Any:
        return self.model

    def get_supported_tasks(self) -> tuple[str, ...]:
        return ("generate",)

    def get_kv_cache_layer_configs(self) -> dict[str, KVCacheLayerConfig]:
        return get_kv_cache_layer_configs(self.config)

    def update_max_model_len(self, max_model_len: int) -> None:
        """Nothing is sized by it until `initialize_kv_cache`, which comes later."""

    def initialize_kv_cache(self, plan: KVCacheConfig, kv_cache_allocation_context: Any) -> None:
        (group,) = plan.kv_cache_groups
        for name, spec in group.kv_cache_specs.items():
            assert isinstance(spec, AttentionSpec)
            with kv_cache_allocation_context:
                cache = self.ops.allocate_kv_cache(
                    plan.num_blocks, group.block_size, spec.num_kv_heads, spec.head_size, spec.dtype
                )
            self.config.compilation_config.static_forward_context[name].kv_cache = cache

        model, limits = self.config.model_config, self.config.scheduler_config
        self.requests = Requests(
            limits.max_num_seqs, model.max_model_len, group.block_size, self.ops.device
        )
        self._buffers = InputBuffers(self.requests, limits.max_num_batched_tokens)
        self.graphed = GraphedModel(self.config, self.ops, self.model, self._buffers)
        self._sampler = Sampler(model, self.ops, self.requests.token_ids)
        self._prompts = PromptScorer(model, self.model.compute_logits, self.requests.token_ids)

    @torch.inference_mode()
    def capture_graphs(self) -> int:
        self._buffers.stage(Batch.empty(), self.config.scheduler_config.max_num_batched_tokens)
        self.graphed.capture()
        return len(self.graphed.graphs)

    # Stepping

    def execute_model(self, step: SchedulerOutput, _: None = None) -> ModelRunnerOutput | None:
        self.requests.update(step)
        if not step.total_num_scheduled_tokens:
            return EMPTY_MODEL_RUNNER_OUTPUT
        batch = self.requests.batch(step.num_scheduled_tokens)
        route = self.graphed.route(batch)
        self._buffers.stage(batch, route.tokens)
        self._forward = _Forward(batch, route, self.graphed.run(route))
        return None

    def sample_tokens(self, grammar: GrammarOutput | None) -> StepOutput | None:
        forward, self._forward = self._forward, None
        if forward is None:  # `execute_model` failed, and vLLM reports that
            return None
        batch, samples = forward.batch, None
        if count := len(batch.sampling):
            last_tokens, targets = self._buffers.for_sampler(count)
            logits = self.model.compute_logits(forward.hidden.index_select(0, last_tokens))
            samples = self._sampler.sample(logits, batch, targets, grammar)
        prompts = self._prompts.score(forward.hidden, batch)
        return StepOutput(batch, samples, prompts, self._graph_statistics(forward))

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
