"""The platform for VLLM_CANN_DEVICE=cpu."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from vllm_cann.hardware import host_memory
from vllm_cann.platform.base import CannPlatform

if TYPE_CHECKING:
    from vllm.config import VllmConfig


class CpuPlatform(CannPlatform):
    device_name = device_type = "cpu"
    dist_backend = "gloo"
    worker_class = "vllm_cann.worker.cpu.CpuWorker"
    default_graph_mode = "FULL_DECODE_ONLY"
    most_captured_prefill_tokens = 64

    @classmethod
    def check_memory(cls, vllm_config: VllmConfig) -> None:
        from vllm_cann.kv_cache.sizing import check_fit, share_of_host

        is_spread = vllm_config.parallel_config.use_ray  # over hosts that are not known yet
        check_fit(vllm_config, host_memory() if is_spread else share_of_host(vllm_config))

    @classmethod
    def get_decode_cudagraph_capture_grid(cls, max_requests: int) -> list[int]:
        """Four sizes to each doubling: on a CPU, a padded token costs as much as a real one."""
        sizes = [1]
        while sizes[-1] < max_requests:
            sizes.append(sizes[-1] + max(1, 2 ** sizes[-1].bit_length() // 8))
        return [*sizes[:-1], max_requests] if max_requests else []

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return cls.device_name

    @classmethod
    def set_device(cls, device: torch.device) -> None:
        """A process has only one CPU device."""

    @classmethod
    def manual_seed_all(cls, seed: int) -> None:
        """vLLM has already seeded torch, which covers the CPU."""

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False
