"""The worker for VLLM_CANN_DEVICE=cpu."""

import os
from contextlib import suppress
from dataclasses import replace
from typing import Any

import psutil
from vllm.logger import init_logger
from vllm.utils.math_utils import cdiv
from vllm.utils.torch_utils import available_cpu_count
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.worker_base import CompilationTimes

from vllm_cann.backends.cpu.memory import keep_freed_memory, prefault
from vllm_cann.config import Settings
from vllm_cann.config.env import SERVERS_ON_HOST
from vllm_cann.config.parallel import ranks_on_host
from vllm_cann.device import open_backend
from vllm_cann.hardware.cores import cores_of_rank
from vllm_cann.kv_cache.sizing import block_use, kv_cache_bytes, share_of_host
from vllm_cann.model_runner.capture_sizes import CaptureSizes
from vllm_cann.ops import Backend
from vllm_cann.worker.base import CannWorker

logger = init_logger("vllm.cann")

_MAX_PREFAULTED_TOKENS = 8192


class CpuWorker(CannWorker):
    _prefaulted_after = 0  # the number of a block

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
        allowed = os.sched_getaffinity(0)
        cores = cores_of_rank(parallel.get_local_gpu_index(self.local_rank), ranks, allowed)
        if threads <= len(cores) < len(allowed):
            for thread in psutil.Process().threads():
                with suppress(ProcessLookupError):  # it has ended
                    os.sched_setaffinity(thread.id, cores)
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
        if scheduler_output.finished_req_ids and not self.vllm_config.is_mm_encoder_only:
            self._prefault_when_idle()
        return output

    def _prefault_when_idle(self) -> None:
        """Give memory to the blocks that vLLM hands out next, so that no prompt waits for it.

        They are as many as the engine has used for the first time since it was last idle.
        """
        requests = self.model_runner.state.req_states
        last = requests.highest_block
        limit = cdiv(_MAX_PREFAULTED_TOKENS, self.cache_config.block_size)
        count = min(limit, last - self._prefaulted_after)
        if count <= 0 or len(requests) or self._sleeper.asleep:
            return
        self._prefaulted_after = last
        for cache in self.model_runner.kv_caches.by_layer().values():
            for part in cache.parts.values():
                prefault(part[last + 1 : last + 1 + count])

    def capture_sizes(self) -> CaptureSizes:
        return CaptureSizes.configured(self.vllm_config)
