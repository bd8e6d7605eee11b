"""The model runner of an `ec_producer`, which has a multimodal encoder and no language model."""

from dataclasses import replace
from typing import Any

from vllm.model_executor.layers.rotary_embedding import _ROPE_DICT
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheLayerConfig
from vllm.v1.outputs import ModelRunnerOutput, make_empty_encoder_model_runner_output

from vllm_cann.model_runner.capture_sizes import CaptureSizes
from vllm_cann.model_runner.multimodal import MultiModalRunner
from vllm_cann.model_runner.runner import ModelRunner
from vllm_cann.scheduler.outputs import StepMetadata, StepReport


class EncoderOnlyRunner(ModelRunner):
    """A runner that only encodes multimodal inputs.

    It needs no trial run: vLLM has already encoded the largest image, to learn the embedding size.
    """

    _multimodal: MultiModalRunner | None = None  # this runner has no `StepState` to own it

    def load_model(self, load_dummy_weights: bool = False) -> None:
        super().load_model(load_dummy_weights)
        # vLLM caches rope layers for the whole process. The next engine must not get this model's,
        # whose tables have no memory.
        _ROPE_DICT.clear()

    def get_kv_cache_layer_configs(self) -> dict[str, KVCacheLayerConfig]:
        return {}

    def initialize_kv_cache(self, plan: KVCacheConfig, kv_cache_allocation_context: Any) -> None:
        self._multimodal = MultiModalRunner(self.config, self.ops, self.model)

    @property
    def multimodal(self) -> MultiModalRunner | None:
        return self._multimodal

    def take_draft_token_ids(self) -> None:
        return None

    def shutdown(self) -> None:
        super().shutdown()
        self._multimodal = None

    def capture_graphs(self, sizes: CaptureSizes) -> int:
        return 0

    def execute_model(self, step: SchedulerOutput) -> ModelRunnerOutput:
        assert self.multimodal is not None
        report = StepReport()
        if not self._has_assumed_weights(StepMetadata.of(step)):
            report.weights = self.gate.state
            step = replace(step, scheduled_encoder_inputs={}, ec_connector_metadata=None)
        self.multimodal.encode(step)
        output = make_empty_encoder_model_runner_output(step)
        return report.added_to(
            ModelRunnerOutput.with_ec_conn_output(output, self.multimodal.transfers)
        )
