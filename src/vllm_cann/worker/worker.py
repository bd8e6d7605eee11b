"""vLLM's worker, with what it does for CUDA replaced."""

import gc
import time
from contextlib import AbstractContextManager
from typing import Any

import torch
from vllm.logger import init_logger
from vllm.lora.request import LoRARequest
from vllm.utils.gc_utils import freeze_gc_heap
from vllm.utils.torch_utils import set_random_seed, set_torch_threads_for_runtime
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.gpu_worker import (
    Worker,
    init_worker_distributed_environment,
    start_iteration_timing,
    time_dummy_batch,
)
from vllm.v1.worker.worker_base import CompilationTimes
from vllm.v1.worker.workspace import reset_workspace_manager

from vllm_cann.device import current_backend
from vllm_cann.errors import LaunchError
from vllm_cann.memory import spreading_hint, weight_bytes
from vllm_cann.ops import Backend
from vllm_cann.parallel.layers import register_layers
from vllm_cann.parallel.layout import close_layout, open_layout
from vllm_cann.parallel.messages import failing_on_the_last_rank
from vllm_cann.process import brief_in_a_subprocess
from vllm_cann.settings.placement import sharded_state_problem
from vllm_cann.settings.ray_cluster import drop_servers_variables
from vllm_cann.worker.encoder import TowerRunner
from vllm_cann.worker.float_update import Tensors
from vllm_cann.worker.graph_sizes import Routes
from vllm_cann.worker.lifeline import Lifeline, needs_lifeline
from vllm_cann.worker.process_group import choose_backend
from vllm_cann.worker.runner import Runner
from vllm_cann.worker.sleep import CACHE, WEIGHTS, Sleeper
from vllm_cann.worker.updates import Updates

logger = init_logger("vllm.cann")


class CannWorker(Worker):
    model_runner: Any  # a Runner, where the base class declares its GPU runner

    # What differs between devices

    def open_backend(self) -> Backend:
        raise NotImplementedError

    def size_kv_cache(self, layers: list[Any], weights: int) -> int:
        """Given each layer's `AttentionSpec`, and the bytes of the weights."""
        raise NotImplementedError

    def graph_routes(self) -> Routes:
        raise NotImplementedError

    def join_ranks(self) -> None:
        self._open_groups(choose_backend(self.parallel_config))
        if needs_lifeline(self.parallel_config):
            self._lifeline = Lifeline(self.parallel_config)

    def _open_groups(self, backend: str) -> None:
        place = self.rank, self.distributed_init_method, self.local_rank
        init_worker_distributed_environment(self.vllm_config, *place, backend)
        self._layout = open_layout(self.vllm_config)

    # What vLLM calls

    def _validate_triton(self) -> None:
        """Nothing here runs Triton."""

    def _maybe_get_memory_pool_context(self, tag: str) -> AbstractContextManager[None]:
        return self._sleeper.collecting(tag)

    def _make_model_runner(self) -> Any:
        kind = TowerRunner if self.vllm_config.is_mm_encoder_only else Runner
        return kind(self._layout, current_backend())

    @brief_in_a_subprocess()
    def init_device(self) -> None:
        # Before any torch call: its threads would spin against ours, and hang in a forked process.
        set_torch_threads_for_runtime()
        gc.freeze()  # or each collection during loading walks, and so copies, the forked heap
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
        try:
            super().load_model(load_dummy_weights=load_dummy_weights)
        except torch.OutOfMemoryError:
            raise LaunchError(
                f"The weights of {self.model_config.model} do not fit on {current_backend()}. "
                f"{spreading_hint(self.vllm_config).capitalize()}."
            ) from None
        parts = self.vllm_config, self.get_model(), self.model_runner.weights
        self._updates = Updates(*parts, self._sleeper.require_weights)

    @brief_in_a_subprocess()
    def determine_available_memory(self) -> int:
        layers = self.get_kv_cache_layer_configs().values()
        weights = weight_bytes(self.get_model(), self.model_runner.draft_model)
        return self.size_kv_cache([layer.spec for layer in layers], weights)

    @brief_in_a_subprocess()
    def compile_or_warm_up_model(self) -> CompilationTimes:
        start = time.perf_counter()
        if count := self.model_runner.capture_graphs(self.graph_routes()):
            logger.info("Recorded %d graphs in %.1f s.", count, time.perf_counter() - start)
        set_random_seed(self.model_config.seed)
        freeze_gc_heap()
        return CompilationTimes(language_model=0.0, encoder=0.0)

    @torch.inference_mode()
    @start_iteration_timing
    def execute_model(self, scheduler_output: SchedulerOutput) -> Any:
        """The runner passes activations on itself, into buffers that graphs read."""
        if scheduler_output.total_num_scheduled_tokens:
            self._get_ready()
        with self.annotate_profile(scheduler_output):
            output = self.model_runner.execute_model(scheduler_output)
            is_pooled = output is None and self.model_runner.is_pooling_model
            return self.model_runner.pool() if is_pooled else output

    @torch.inference_mode()
    @time_dummy_batch
    def execute_dummy_batch(self) -> None:
        self._get_ready()
        self.model_runner.idle()

    def _get_ready(self) -> None:
        if self._sleeper.asleep:
            logger.warning("The engine was resumed without wake_up, so it wakes by itself.")
            self._sleeper.wake((WEIGHTS, CACHE))
        try:
            self._updates.settle()
        except (ValueError, LaunchError) as error:  # nobody waits for it, and it must not stop us
            logger.error("The weight update has failed. %s", error)
        if problem := self._updates.problem:
            logger.warning_once("Results are meaningless. %s", problem)

    def shutdown(self) -> None:
        if hasattr(self, "_lifeline"):
            self._lifeline.close()
        if updates := vars(self).pop("_updates", None):
            updates.close()
        del updates
        super().shutdown()
        # A forked engine that freed a group of this one would wait for ever for its threads.
        close_layout()
        vars(self).pop("_layout", None)
        reset_workspace_manager()  # which holds this worker
        if hasattr(self, "_sleeper"):
            self._sleeper.close()

    # Sleep

    @failing_on_the_last_rank
    def sleep(self, level: int = 1) -> None:
        if not self._can_free_memory():
            return
        self._updates.settle()
        size = self._sleeper.release_weights(self._updates.discardable() if level == 2 else ())
        if level == 2:
            self._updates.note_discarded()
        size += self._sleeper.release_cache()
        logger.info("Sleep at level %d has given back %.2f GiB.", level, size / 2**30)

    @failing_on_the_last_rank
    def discard(self, tags: tuple[str, ...]) -> None:
        if set(tags) != {CACHE}:
            raise ValueError(f"Only {CACHE} can be discarded alone. Use sleep(level=2).")
        if self._can_free_memory():
            self._sleeper.release_cache()

    @failing_on_the_last_rank
    def wake_up(self, tags: list[str] | None = None) -> None:
        self._sleeper.wake(tags or (WEIGHTS, CACHE))

    def _can_free_memory(self) -> bool:
        # Not an error: vLLM has paused its scheduler by now, and would leave it so.
        if not self.model_config.enable_sleep_mode:
            logger.warning("Without --enable-sleep-mode the engine pauses, but frees no memory.")
        return self.model_config.enable_sleep_mode

    @failing_on_the_last_rank
    def add_lora(self, lora_request: LoRARequest) -> bool:
        self._sleeper.require_weights()
        return super().add_lora(lora_request)

    @failing_on_the_last_rank
    def remove_lora(self, lora_id: int) -> bool:
        self._sleeper.require_weights()
        return super().remove_lora(lora_id)

    @failing_on_the_last_rank
    def pin_lora(self, lora_id: int) -> bool:
        self._sleeper.require_weights()
        return super().pin_lora(lora_id)

    # Weights

    @failing_on_the_last_rank
    def reload_weights(
        self,
        weights_iterator: Tensors | None = None,
        weights_path: str | None = None,
        is_checkpoint_format: bool = True,
    ) -> None:
        self._updates.reload(weights_iterator, weights_path, is_checkpoint_format)

    def has_incomplete_weight_update(self) -> bool:
        return self._updates.problem is not None

    def _check_weight_transfer_engine(self) -> None:
        raise ValueError(
            "vLLM's weight transfer (--weight-transfer-config) is not supported. Use "
            "reload_weights, or model.load_weights from a worker extension."
        )

    @failing_on_the_last_rank
    def compute_weight_checksums(self) -> dict[str, str]:
        with self.plain_weights("given checksums"):
            return super().compute_weight_checksums()

    @failing_on_the_last_rank
    def reset_weights(self) -> None:
        with self.plain_weights("reset"):
            for weight in self._updates.discardable():
                weight.data.zero_()
        self._updates.note_discarded()

    @failing_on_the_last_rank
    def save_sharded_state(
        self, path: str, pattern: str | None = None, max_size: int | None = None
    ) -> None:
        with self._saving():
            super().save_sharded_state(path, pattern, max_size)

    @failing_on_the_last_rank
    def save_tensorized_model(self, tensorizer_config: Any) -> None:
        with self._saving():
            super().save_tensorized_model(tensorizer_config)

    def _saving(self) -> AbstractContextManager[None]:
        if problem := sharded_state_problem(self.vllm_config):
            raise ValueError(problem)
        return self.plain_weights("saved")

    def plain_weights(self, purpose: str = "unpacked") -> AbstractContextManager[None]:
        """Within, the model's parameters are in checkpoint layout, to be read or overwritten."""
        if self.vllm_config.quant_config is not None:
            raise ValueError(
                f"A quantized model cannot be {purpose}. Keep the checkpoint it came from."
            )
        return self._updates.plain_weights()

    # What has nothing to do here

    def next_kv_transfer_poll_time(self) -> None:
        """There are no transfers to poll."""

    def reset_mm_cache(self) -> None:
        """The runner keeps no inputs of media."""
