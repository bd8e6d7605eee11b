"""The Ascend worker and vLLM's planning of the KV cache, for one rank that has no peers."""

from dataclasses import replace
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from vllm.config import VllmConfig
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor.uniproc_executor import UniProcExecutor
from vllm.v1.kv_cache_interface import KVCacheConfig

from vllm_cann.check.fake_process_group import init_fake_distributed
from vllm_cann.check.tokenizer import offering_stand_in
from vllm_cann.model_runner.capture_sizes import CaptureSizes
from vllm_cann.worker.ascend import AscendWorker


class DryWorker(AscendWorker):
    sizes: CaptureSizes  # every size that a real start would capture

    def join_ranks(self) -> None:
        init_fake_distributed(self.rank, self.parallel_config.world_size_across_dp)
        self._open_groups("hccl")

    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        with _MetaToDeviceMode(), offering_stand_in(self.model_config):
            super().load_model(load_dummy_weights=True)

    def initialize_from_config(self, kv_cache_config: KVCacheConfig) -> None:
        given = self.vllm_config.kv_transfer_config
        self.vllm_config.kv_transfer_config = None  # so that no connector opens a port
        try:
            super().initialize_from_config(kv_cache_config)
        finally:
            self.vllm_config.kv_transfer_config = given

    def capture_sizes(self) -> CaptureSizes:
        """Captures only the largest graphs, since the smaller ones would reuse their memory."""
        self.sizes = sizes = super().capture_sizes()
        if sizes.events:  # these are few, and the simulator then checks that all of them fit
            return sizes
        return replace(sizes, decode=sizes.decode[-1:], mixed=sizes.mixed[-1:])


class _MetaToDeviceMode(TorchDispatchMode):
    """A dispatch mode that lets tensors without data be copied to the device.

    A dry run packs quantized weights as such tensors.
    """

    def __torch_dispatch__(
        self, op: OpOverload, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if op is torch.ops.aten._to_copy.default and args[0].is_meta and kwargs.get("device"):
            return torch.empty_like(args[0], dtype=kwargs.get("dtype"), device=kwargs["device"])
        return op(*args, **kwargs)


class StageExecutor(UniProcExecutor):
    """Runs the first rank of one pipeline stage, which answers for the other stages too."""

    def __init__(self, config: VllmConfig, stage: int) -> None:
        config.parallel_config.worker_cls = f"{__name__}.{DryWorker.__name__}"
        self._rank = stage * config.parallel_config.tensor_parallel_size
        super().__init__(config)

    def _distributed_args(self) -> tuple[str, int, int]:
        return "", self._rank, 0

    def collective_rpc(self, *args: Any, **kwargs: Any) -> Any:
        answers = super().collective_rpc(*args, **kwargs)
        return answers * self.parallel_config.pipeline_parallel_size

    def start(self) -> KVCacheConfig:
        """Profiles a step, allocates the KV cache and captures graphs, as the engine does."""
        engine = EngineCore.__new__(EngineCore)  # its constructor would make a scheduler too
        engine.model_executor = self
        plan: KVCacheConfig = engine._initialize_kv_caches(self.vllm_config)
        return plan
