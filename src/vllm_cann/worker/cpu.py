"""The worker for VLLM_CANN_DEVICE=cpu."""

import os
from dataclasses import replace
from functools import cached_property
from typing import Any

from vllm.logger import init_logger
from vllm.utils.torch_utils import available_cpu_count
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.worker_base import CompilationTimes

from vllm_cann.backends.cpu.memory import keep_freed_memory
from vllm_cann.config import Settings
from vllm_cann.config.env import SERVERS_ON_HOST
from vllm_cann.config.parallel import ranks_on_host
from vllm_cann.device import open_backend
from vllm_cann.hardware.cores import bind_rank
from vllm_cann.kv_cache.prefault import Prefaulter
from vllm_cann.kv_cache.sizing import block_use, kv_cache_bytes, share_of_host
from vllm_cann.model_runner.capture_sizes import CaptureSizes
from vllm_cann.ops import Backend
from vllm_cann.worker.base import CannWorker

logger = init_logger("vllm.cann")


class CpuWorker(CannWorker):
    def open_backend(self) -> Backend:
        settings = Settings.from_environment()
        ranks = ranks_on_host(self.vllm_config)
        if ranks > 1:
            threads = settings.cpu_threads or max(1, available_cpu_count() // ranks)
            settings = replace(settings, cpu_threads=threads)
            self._bind_to_numa_nodes(ranks, threads)
        return open_backend(settings)

    def _bind_to_numa_nodes(self, ranks: int, threads: int) -> None:
        """Call this before loading. Linux puts a page on the node of the thread that fills it."""
        parallel = self.parallel_config
        has_own_launcher = parallel.distributed_executor_backend == "external_launcher"
        is_on_ray = parallel.use_ray or parallel.data_parallel_backend == "ray"
        if has_own_launcher or is_on_ray or SERVERS_ON_HOST in os.environ:
            return  # the rank's place among those of its host is not known
        if cores := bind_rank(parallel.get_local_gpu_index(self.local_rank), ranks, threads):
            logger.info("Bound to cores %s, to keep this rank's memory near its threads.", cores)

    def size_kv_cache(self, layers: list[Any], weights: int) -> int:
        block_bytes, use = block_use(self.vllm_config, self.get_kv_cache_layer_configs())
        memory = share_of_host(self.vllm_config)
        return kv_cache_bytes(self.vllm_config, block_bytes, weights, memory, use=use)

    def compile_or_warm_up_model(self) -> CompilationTimes:
        times = super().compile_or_warm_up_model()
        keep_freed_memory()  # only now, or the peak while loading would rise
        return times

    def execute_model(self, scheduler_output: SchedulerOutput) -> Any:
        output = super().execute_model(scheduler_output)
        if scheduler_output.finished_req_ids and self.cache_config.enable_prefix_caching:
            self._prefault_if_idle()
        return output

    def _prefault_if_idle(self) -> None:
        if self.vllm_config.is_mm_encoder_only or self._sleeper.asleep:
            return
        requests = self.model_runner.state.req_states
        if not len(requests):
            caches = self.model_runner.kv_caches.by_layer().values()
            self._prefaulter.start(caches, requests.highest_block)

    @cached_property
    def _prefaulter(self) -> Prefaulter:
        return Prefaulter(self.cache_config.block_size)

    def sleep(self, level: int = 1) -> None:
        self._prefaulter.join()  # or it would take back a part of what is freed
        super().sleep(level)

    def discard(self, tags: tuple[str, ...]) -> None:
        self._prefaulter.join()
        super().discard(tags)

    def capture_sizes(self) -> CaptureSizes:
        return CaptureSizes.configured(self.vllm_config)
