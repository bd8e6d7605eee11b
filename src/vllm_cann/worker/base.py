"""The base worker: vLLM's GPU worker with its CUDA-specific parts replaced."""

import gc
import time
from contextlib import AbstractContextManager
from typing import Any

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import get_dp_group, get_pp_group, get_tp_group
from vllm.distributed.ec_transfer import get_ec_transfer, has_ec_transfer
from vllm.logger import init_logger
from vllm.lora.request import LoRARequest
from vllm.utils.gc_utils import freeze_gc_heap
from vllm.utils.torch_utils import set_random_seed, set_torch_threads_for_runtime
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.worker.gpu_worker import (
    Worker,
    init_worker_distributed_environment,
    start_iteration_timing,
    time_dummy_batch,
)
from vllm.v1.worker.worker_base import CompilationTimes
from vllm.v1.worker.workspace import reset_workspace_manager

from vllm_cann.config.expert_placement import sharded_state_problem
from vllm_cann.config.ray import drop_servers_variables
from vllm_cann.device import current_backend
from vllm_cann.distributed.finegrained_tp import register_layers
from vllm_cann.distributed.messages import failing_together
from vllm_cann.distributed.parallel_state import destroy_parallel_state, init_parallel_state
from vllm_cann.errors import LaunchError
from vllm_cann.kv_cache.sizing import spreading_hint, weight_bytes
from vllm_cann.model_loader.float_reload import Tensors
from vllm_cann.model_loader.reload import WeightReloader
from vllm_cann.model_loader.weights_identity import CheckpointDigest, UpdateDigest, needs_identity
from vllm_cann.model_runner.capture_sizes import CaptureSizes
from vllm_cann.model_runner.encoder_only import EncoderOnlyRunner
from vllm_cann.model_runner.runner import ModelRunner
from vllm_cann.ops import Backend
from vllm_cann.process import brief_in_a_subprocess
from vllm_cann.scheduler.outputs import StepMetadata
from vllm_cann.supervision.activity import expect_device_work, watched_step
from vllm_cann.supervision.rank_client import RankWatchdogClient, needs_rank_watchdog
from vllm_cann.worker.process_group import choose_backend
from vllm_cann.worker.reload_sync import ReloadSync
from vllm_cann.worker.sleep import CACHE, WEIGHTS, Sleeper

logger = init_logger("vllm.cann")


class CannWorker(Worker):
    """The worker logic that all devices share.

    A subclass opens the device and sizes the KV cache.
    """

    model_runner: Any  # a `ModelRunner`; the base class declares vLLM's GPU runner

    # Methods that differ between devices

    def open_backend(self) -> Backend:
        raise NotImplementedError

    def size_kv_cache(self, layers: list[Any], weights: int) -> int:
        """The size of the KV cache in bytes, given the layers' cache specs and the weight bytes."""
        raise NotImplementedError

    def capture_sizes(self) -> CaptureSizes:
        """The batch sizes to capture graphs for."""
        raise NotImplementedError

    def join_ranks(self) -> None:
        self._open_groups(choose_backend(self.parallel_config))
        if needs_rank_watchdog(self.parallel_config):
            self._watchdog = RankWatchdogClient(self.parallel_config)

    def _open_groups(self, backend: str) -> None:
        rank_args = self.rank, self.distributed_init_method, self.local_rank
        init_worker_distributed_environment(self.vllm_config, *rank_args, backend)
        self._layout = init_parallel_state(self.vllm_config)

    # Methods that vLLM calls

    def _validate_triton(self) -> None:
        """Skip vLLM's check, because this plugin runs no Triton kernels."""

    def _maybe_get_memory_pool_context(self, tag: str) -> AbstractContextManager[None]:
        return self._sleeper.collecting(tag)

    def _make_model_runner(self) -> Any:
        runner_class = EncoderOnlyRunner if self.vllm_config.is_mm_encoder_only else ModelRunner
        return runner_class(self._layout, current_backend())

    @brief_in_a_subprocess()
    def init_device(self) -> None:
        # Do this before any torch call. Torch's threads would compete with the CPU kernels'
        # threads, and hang in a forked process.
        set_torch_threads_for_runtime()
        # Otherwise each collection during loading touches, and so copies, the forked heap.
        gc.freeze()
        if self.parallel_config.use_ray:
            drop_servers_variables()
        self.device = self.open_backend().device
        logger.info("Running on %s. Inductor is not used, whatever -cc.mode is.", current_backend())
        self.join_ranks()
        register_layers(self._layout)
        set_random_seed(self.model_config.seed)
        self._sleeper = Sleeper(self.vllm_config, current_backend())
        self._init_workspace_and_model_runner()

    @brief_in_a_subprocess()
    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        files = None
        if needs_identity(self.vllm_config) and not load_dummy_weights:
            files = CheckpointDigest(self.vllm_config, self.load_config.load_format)
        try:
            # `super().load_model` is not used, because it opens NCCL between pipeline stages.
            with set_current_vllm_config(self.vllm_config), self._sleeper.collecting(WEIGHTS):
                self.model_runner.load_model(load_dummy_weights)
        except torch.OutOfMemoryError:
            raise LaunchError(
                f"The weights of {self.model_config.model} do not fit on {current_backend()}. "
                f"{spreading_hint(self.vllm_config).capitalize()}."
            ) from None
        if has_ec_transfer():
            get_ec_transfer().start_worker_services()
        model = self.get_model()
        digest = None
        if files:  # at start, DP ranks share the hashing too
            groups = [get_dp_group(), get_pp_group(), get_tp_group()]
            digest = UpdateDigest(files.compute(model, groups))
        self._updates = WeightReloader(
            self.vllm_config,
            model,
            self.model_runner.loaded.weights,
            self._sleeper.require_weights,
            digest,
        )
        self._reload_sync = ReloadSync(self.vllm_config, self._updates, self.model_runner.gate)

    @brief_in_a_subprocess()
    def determine_available_memory(self) -> int:
        layers = self.get_kv_cache_layer_configs().values()
        weights = weight_bytes(self.get_model(), self.model_runner.get_draft_model())
        return self.size_kv_cache([layer.spec for layer in layers], weights)

    @brief_in_a_subprocess()
    def compile_or_warm_up_model(self) -> CompilationTimes:
        start = time.perf_counter()
        if count := self.model_runner.capture_graphs(self.capture_sizes()):
            logger.info("Recorded %d graphs in %.1f s.", count, time.perf_counter() - start)
        set_random_seed(self.model_config.seed)
        freeze_gc_heap()
        return CompilationTimes(language_model=0.0, encoder=0.0)

    @watched_step
    @torch.inference_mode()
    @start_iteration_timing
    def execute_model(self, scheduler_output: SchedulerOutput) -> Any:
        """Run a step.

        Unlike in vLLM, the runner transfers pipeline activations itself, so that they arrive in the
        buffers that graphs read.
        """
        if self.model_runner.device.type != "cpu":
            expect_device_work(scheduler_output.total_num_scheduled_tokens)
        metadata = StepMetadata.of(scheduler_output)
        if scheduler_output.total_num_scheduled_tokens or metadata.loras_to_load:
            self._wake_by_itself()
        self._reload_sync.run(metadata.update_finished_at)
        with self.annotate_profile(scheduler_output):
            output = self.model_runner.execute_model(scheduler_output)
            is_pooled = output is None and self.model_runner.is_pooling_model
            return self.model_runner.pool() if is_pooled else output

    @watched_step
    @torch.inference_mode()
    def sample_tokens(self, grammar_output: GrammarOutput | None) -> Any:
        self._reload_sync.run(None)
        return self.model_runner.sample_tokens(grammar_output)

    @watched_step
    @torch.inference_mode()
    @time_dummy_batch
    def execute_dummy_batch(self) -> None:
        self._wake_by_itself()
        self._reload_sync.run(None)
        self.model_runner.dummy_run()

    def probe_forward(self) -> str | None:
        """Why requests would fail, or None. /health_generate calls this on an idle engine."""
        self._reload_sync.run(None)
        self.synchronize_device()
        problem: str | None = self.model_runner.gate.state.problem
        return problem

    def _wake_by_itself(self) -> None:
        if self._sleeper.asleep:
            logger.warning("The engine was resumed without wake_up, so it wakes by itself.")
            self._sleeper.wake((WEIGHTS, CACHE))

    def shutdown(self) -> None:
        if hasattr(self, "_watchdog"):
            self._watchdog.close()
        if updates := vars(self).pop("_updates", None):
            updates.close()
        del updates
        vars(self).pop("_reload_sync", None)
        super().shutdown()
        # Destroy the groups now. A forked engine that freed one would wait forever for its threads.
        destroy_parallel_state()
        vars(self).pop("_layout", None)
        reset_workspace_manager()  # the manager refers to this worker
        if hasattr(self, "_sleeper"):
            self._sleeper.close()

    # Sleep

    @failing_together()
    def sleep(self, level: int = 1) -> None:
        if not self._can_free_memory():
            return
        self._updates.finish_reload()
        size = self._sleeper.release_weights(self._updates.discardable() if level == 2 else ())
        if level == 2:
            self._updates.note_discarded()
        size += self._sleeper.release_cache()
        logger.info("Sleep at level %d has given back %.2f GiB.", level, size / 2**30)

    @failing_together()
    def discard(self, tags: tuple[str, ...]) -> None:
        if set(tags) != {CACHE}:
            raise ValueError(f"Only {CACHE} can be discarded alone. Use sleep(level=2).")
        if self._can_free_memory():
            self._sleeper.release_cache()

    @failing_together()
    def wake_up(self, tags: list[str] | None = None) -> None:
        self._sleeper.wake(tags or (WEIGHTS, CACHE))

    def _can_free_memory(self) -> bool:
        # Warn instead of raising: vLLM has paused its scheduler by now, and would leave it paused.
        if not self.model_config.enable_sleep_mode:
            logger.warning("Without --enable-sleep-mode the engine pauses, but frees no memory.")
        return self.model_config.enable_sleep_mode

    @failing_together()
    def add_lora(self, lora_request: LoRARequest) -> bool:
        self._sleeper.require_weights()
        # An adapter's saved `base_layer` is compared with the model's weights, so those must be
        # final.
        if not self._updates.awaits_buckets:
            self._updates.finish_reload()
        return super().add_lora(lora_request)

    @failing_together()
    def remove_lora(self, lora_id: int) -> bool:
        self._sleeper.require_weights()
        return super().remove_lora(lora_id)

    @failing_together()
    def pin_lora(self, lora_id: int) -> bool:
        self._sleeper.require_weights()
        return super().pin_lora(lora_id)

    # Weights

    @failing_together()
    def reload_weights(
        self,
        weights_iterator: Tensors | None = None,
        weights_path: str | None = None,
        is_checkpoint_format: bool = True,
    ) -> None:
        self._updates.reload(weights_iterator, weights_path, is_checkpoint_format)

    def has_incomplete_weight_update(self) -> bool:
        return self._updates.problem is not None or self._updates.awaits_buckets

    def weights_problem(self) -> str | None:
        """For /health: why requests would fail now, or None. During an update they only wait."""
        return None if self._updates.awaits_buckets else self._updates.problem

    @failing_together()
    def finish_weight_update(self) -> None:
        """End an update that replaces only some tensors. Call this after its last bucket."""
        self._updates.finish_reload()

    def _check_weight_transfer_engine(self) -> None:
        raise ValueError(
            "vLLM's weight transfer (--weight-transfer-config) is not supported. Use "
            "reload_weights, or model.load_weights from a worker extension."
        )

    @failing_together()
    def compute_weight_checksums(self) -> dict[str, str]:
        with self.plain_weights("given checksums"):
            return super().compute_weight_checksums()

    @failing_together()
    def reset_weights(self) -> None:
        with self.plain_weights("reset"):
            for weight in self._updates.discardable():
                weight.data.zero_()
        self._updates.note_discarded()

    @failing_together()
    def save_sharded_state(
        self, path: str, pattern: str | None = None, max_size: int | None = None
    ) -> None:
        with self._saving():
            super().save_sharded_state(path, pattern, max_size)

    @failing_together()
    def save_tensorized_model(self, tensorizer_config: Any) -> None:
        with self._saving():
            super().save_tensorized_model(tensorizer_config)

    def _saving(self) -> AbstractContextManager[None]:
        if problem := sharded_state_problem(self.vllm_config):
            raise ValueError(problem)
        return self.plain_weights("saved")

    def plain_weights(self, purpose: str = "unpacked") -> AbstractContextManager[None]:
        """A context in which the parameters are in checkpoint layout, to be read or overwritten."""
        if self.vllm_config.quant_config is not None:
            raise ValueError(
                f"A quantized model cannot be {purpose}. Keep the checkpoint it came from."
            )
        return self._updates.plain_weights()

    # Methods of vLLM's worker that have no work here

    def next_kv_transfer_poll_time(self) -> None:
        """There are no transfers to poll."""

    def reset_mm_cache(self) -> None:
        """The runner caches no multimodal inputs."""
