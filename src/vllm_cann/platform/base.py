"""What the platforms of all devices share."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar

from vllm.logger import init_logger
from vllm.platforms.interface import Platform, PlatformEnum

from vllm_cann.config import ray
from vllm_cann.errors import LaunchError
from vllm_cann.process import report_launch_errors_briefly

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.config.compilation import CUDAGraphCaptureDefaults
    from vllm.config.kernel import IrOpPriorityConfig
    from vllm.utils.argparse_utils import FlexibleArgumentParser

logger = init_logger("vllm.cann")


class CannPlatform(Platform):
    """The base of the plugin's platforms. `validate.py` has its checks of a launch."""

    _enum = PlatformEnum.OOT
    simple_compile_backend = "eager"
    ray_device_key = ray.RESOURCE
    ray_noset_device_env_vars = ["RAY_EXPERIMENTAL_NOSET_ASCEND_RT_VISIBLE_DEVICES"]  # noqa: RUF012
    worker_class: ClassVar[str]
    default_graph_mode: ClassVar[str]
    most_captured_prefill_tokens: int

    # Checking a launch

    @classmethod
    def pre_register_and_update(cls, parser: FlexibleArgumentParser | None = None) -> None:
        from vllm_cann.config import api_keys, config_file, model_files, tuning

        if parser is None:
            tuning.turn_off_early(model_files.check_before_vllm_reads())
            return
        from vllm_cann.supervision.patches import patch_commands

        patch_commands()
        report_launch_errors_briefly()
        api_keys.record_api_keys(parser)
        config_file.check_files_of(parser)

    @classmethod
    def validate_environ(cls, hard_fail: bool) -> None:
        from vllm_cann.platform.validate import check_environment

        check_environment(hard_fail)

    @classmethod
    def verify_quantization(cls, quant: str) -> None:
        from vllm_cann.quantization import registry

        registry.verify(quant)

    def is_sleep_mode_available(self) -> bool:
        return True

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: VllmConfig) -> None:
        from vllm_cann.platform.validate import apply_defaults

        apply_defaults(vllm_config, cls)

    @classmethod
    def apply_device_defaults(cls, vllm_config: VllmConfig) -> None:
        """Changes the settings that depend on the device, before all the shared ones."""

    @classmethod
    def check_memory(cls, vllm_config: VllmConfig) -> None:
        raise NotImplementedError

    @classmethod
    def validate_request(cls, processed_inputs: Any, params: Any) -> None:
        from vllm_cann.config import api_keys, audio
        from vllm_cann.config.unsupported import refuse_unsupported_request
        from vllm_cann.platform.offline import guard_offline_call

        refuse_unsupported_request(params)
        audio.refuse_unusable_audio(processed_inputs)
        guard_offline_call()
        api_keys.mark_request(params)

    # Layers

    @classmethod
    def import_kernels(cls) -> None:
        """Imports nothing, since the kernels in vLLM's wheel are for CUDA."""

    @classmethod
    def import_ir_kernels(cls) -> None:
        """Importing these modules registers their layers with vLLM."""
        from vllm_cann.layers import activation, logits, mamba, mla, norm, rope, vision  # noqa: F401
        from vllm_cann.lora import layers  # noqa: F401
        from vllm_cann.moe import layer  # noqa: F401

    @classmethod
    def get_default_ir_op_priority(cls, vllm_config: VllmConfig) -> IrOpPriorityConfig:
        from vllm.config.kernel import IrOpPriorityConfig

        ours = "rms_norm", "fused_add_rms_norm", "rotary_embedding", "rotary_embedding_query_only"
        return IrOpPriorityConfig.with_default(
            ["native"], **{op: ["cann", "native"] for op in ours}
        )

    @classmethod
    def get_attn_backend_cls(
        cls, selected_backend: Any, attn_selector_config: Any, num_heads: int | None = None
    ) -> str:
        if attn_selector_config.use_mla:  # the plugin's own latent attention never asks
            raise LaunchError(
                "This model builds vLLM's MLAAttention itself, which needs CUDA kernels. Serve "
                "another model, or set VLLM_MLA_DISABLE=1 for ordinary attention."
            )
        return "vllm_cann.layers.attention.CannAttentionBackend"

    @classmethod
    def support_hybrid_kv_cache(cls) -> bool:
        return True

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: VllmConfig) -> None:
        """Changes nothing.

        The model runner has already raised the block size if Mamba states need that.
        """

    @classmethod
    def get_punica_wrapper(cls) -> str:
        return "vllm_cann.lora.layers.PunicaWrapper"

    # Several ranks

    @classmethod
    def get_kv_cache_config_builder_cls(cls, vllm_config: VllmConfig) -> str:
        return "vllm_cann.kv_cache.grouping.CannKVCacheConfigBuilder"

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return "vllm_cann.distributed.communicator.Communicator"

    @classmethod
    def supports_eplb(cls) -> bool:
        return True

    # Graphs

    @classmethod
    def support_static_graph_mode(cls) -> bool:
        return True

    def get_cudagraph_capture_defaults(self, vllm_config: VllmConfig) -> CUDAGraphCaptureDefaults:
        from vllm.config.compilation import CUDAGraphCaptureDefaults

        return CUDAGraphCaptureDefaults(
            max_decode_requests=vllm_config.scheduler_config.max_num_seqs,
            max_prefill_tokens=self.most_captured_prefill_tokens,
        )

    @classmethod
    def get_prefill_cudagraph_capture_grid(
        cls, max_tokens: int, dense_head: bool = False
    ) -> list[int]:
        return cls.get_decode_cudagraph_capture_grid(max_tokens)
