"""The worker for VLLM_CANN_DEVICE=cpu."""

from dataclasses import replace
from typing import Any

from vllm.utils.torch_utils import available_cpu_count

from vllm_cann.config import Settings
from vllm_cann.config.parallel import ranks_on_host
from vllm_cann.device import open_backend
from vllm_cann.kv_cache.sizing import block_use, kv_cache_bytes, share_of_host
from vllm_cann.model_runner.capture_sizes import CaptureSizes
from vllm_cann.ops import Backend
from vllm_cann.worker.base import CannWorker


class CpuWorker(CannWorker):
    def open_backend(self) -> Backend:
        settings = Settings.from_environment()
        ranks = ranks_on_host(self.vllm_config)
        if ranks > 1 and settings.cpu_threads is None:
            settings = replace(settings, cpu_threads=max(1, available_cpu_count() // ranks))
        return open_backend(settings)

    def size_kv_cache(self, layers: list[Any], weights: int) -> int:
        block_bytes, use = block_use(self.vllm_config, self.get_kv_cache_layer_configs())
        memory = share_of_host(self.vllm_config)
        return kv_cache_bytes(self.vllm_config, block_bytes, weights, memory, use=use)

    def capture_sizes(self) -> CaptureSizes:
        return CaptureSizes.configured(self.vllm_config)
