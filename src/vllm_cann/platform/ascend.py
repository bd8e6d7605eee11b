"""The platform for an Ascend chip, real or simulated. Only the worker opens a device."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from vllm_cann.config import Settings
from vllm_cann.errors import LaunchError
from vllm_cann.hardware import Chip, Memory
from vllm_cann.hardware.devices import VISIBLE_DEVICES
from vllm_cann.platform.base import CannPlatform, logger

if TYPE_CHECKING:
    from vllm.config import VllmConfig


class AscendPlatform(CannPlatform):
    device_name = device_type = "npu"
    dispatch_key = "PrivateUse1"
    dist_backend = "hccl"
    device_control_env_var = VISIBLE_DEVICES
    worker_class = "vllm_cann.worker.ascend.AscendWorker"
    default_graph_mode = "FULL_AND_PIECEWISE"
    most_captured_prefill_tokens = 256

    @property
    def supported_dtypes(self) -> list[torch.dtype]:
        """The chip's types, and float32.

        Without float32, vLLM crashes on a model that rules out the others.
        """
        return [getattr(torch, name) for name in (*_chip().dtypes, "float32")]

    @classmethod
    def apply_device_defaults(cls, vllm_config: VllmConfig) -> None:
        from vllm.config import CUDAGraphMode
        from vllm.config.utils import is_runtime_default

        from vllm_cann.config.ascend import AscendOptions
        from vllm_cann.config.hccl import layers_use_collectives

        model = vllm_config.model_config
        cache = vllm_config.cache_config
        compilation = vllm_config.compilation_config
        if "bfloat16" not in _chip().dtypes:
            _refuse_if_float16_overflows(model.hf_config.model_type)
        if not (cache.user_specified_block_size or cache.num_gpu_blocks):
            cache.block_size = next(iter(_chip().block_sizes_for(model.get_head_size())), 128)
        # Where only a few graphs fit, decode steps gain the most from them.
        is_short_of_events = (
            _chip().graph_events is not None
            and layers_use_collectives(vllm_config)
            and model.runner_type != "pooling"
            and vllm_config.optimization_level != 0
        )
        if is_runtime_default(compilation.cudagraph_mode) and (
            is_short_of_events or AscendOptions.of(vllm_config).torchair.enabled
        ):
            compilation.cudagraph_mode = CUDAGraphMode.FULL_DECODE_ONLY
        if compilation.cudagraph_mode == CUDAGraphMode.FULL:
            logger.warning(
                "cudagraph_mode FULL runs as FULL_AND_PIECEWISE: attention in an ACL graph takes "
                "one token for each request."
            )
            compilation.cudagraph_mode = CUDAGraphMode.FULL_AND_PIECEWISE

    @classmethod
    def check_memory(cls, vllm_config: VllmConfig) -> None:
        from vllm_cann.kv_cache.sizing import check_fit

        check_fit(vllm_config, Memory(_chip().memory, _chip().memory), is_dedicated=True)

    @classmethod
    def get_decode_cudagraph_capture_grid(cls, max_requests: int) -> list[int]:
        """Captures few sizes, since streams are scarce and the matrix unit works on 16 rows at
        once."""
        sizes = [1]
        while (size := sizes[-1]) < max_requests:
            sizes.append(2 * size if size < 32 else size + 2 ** size.bit_length() // 4)
        return [*sizes[:-1], max_requests] if max_requests else []

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return str(_chip())

    @classmethod
    def get_device_total_memory(cls, device_id: int = 0) -> int:
        return _chip().memory

    @classmethod
    def set_device(cls, device: torch.device) -> None:
        torch.get_device_module("npu").set_device(device)

    @classmethod
    def manual_seed_all(cls, seed: int) -> None:
        torch.get_device_module("npu").manual_seed_all(seed)


def _refuse_if_float16_overflows(model_type: str) -> None:
    from vllm.config.model import _is_valid_dtype

    if not _is_valid_dtype(model_type, torch.float16):
        raise LaunchError(
            f"vLLM rules out float16 for {model_type} models, as they are unstable in it, and the "
            f"{_chip()} has no other type. Serve another model, or use an A2 or A3."
        )


def _chip() -> Chip:
    chip = Settings.from_environment().chip
    assert chip is not None
    return chip
