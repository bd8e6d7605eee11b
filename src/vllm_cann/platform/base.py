"""What the platforms of all devices share."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from vllm.logger import init_logger
from vllm.platforms.interface import Platform, PlatformEnum

from vllm_cann.config import Settings, network, ray
from vllm_cann.errors import LaunchError, UnknownVariableError
from vllm_cann.hardware.devices import VISIBLE_DEVICES
from vllm_cann.process import report_launch_errors_briefly

if TYPE_CHECKING:
    from vllm.config import ParallelConfig, VllmConfig
    from vllm.config.compilation import CUDAGraphCaptureDefaults
    from vllm.config.kernel import IrOpPriorityConfig
    from vllm.utils.argparse_utils import FlexibleArgumentParser

logger = init_logger("vllm.cann")


class CannPlatform(Platform):
    _enum = PlatformEnum.OOT
    simple_compile_backend = "eager"
    ray_device_key = ray.RESOURCE
    ray_noset_device_env_vars = ["RAY_EXPERIMENTAL_NOSET_ASCEND_RT_VISIBLE_DEVICES"]  # noqa: RUF012
    worker_class: str
    default_graph_mode: str
    most_captured_prefill_tokens: int

    # Checking a launch

    @classmethod
    def pre_register_and_update(cls, parser: FlexibleArgumentParser | None = None) -> None:
        from vllm_cann.config import api_keys, config_file, model_files

        if parser is None:
            model_files.check_before_vllm_reads()
            return
        from vllm_cann.config.flags import accept_old_lines
        from vllm_cann.supervision.patches import patch_commands

        patch_commands()
        report_launch_errors_briefly()
        accept_old_lines(parser)
        api_keys.record_api_keys(parser)
        config_file.check_files_of(parser)

    @classmethod
    def validate_environ(cls, hard_fail: bool) -> None:
        from vllm_cann.config import catalog, flags, ignored
        from vllm_cann.device import check_device

        check_device(Settings.from_environment())
        flags.refuse_offline_dp_in_a_server()
        misspelt = catalog.unknown_variables()
        if hard_fail and misspelt:
            lines = (f"{name} is not a setting.{hint}" for name, hint in misspelt.items())
            raise UnknownVariableError("\n".join(lines))
        names = {*catalog.VARIABLES, *ignored.VARIABLES, *misspelt} & os.environ.keys()
        ours = {name: os.environ.pop(name) for name in names}
        try:  # vLLM's check knows only its own variables
            super().validate_environ(hard_fail)
        finally:
            os.environ.update(ours)

    @classmethod
    def verify_quantization(cls, quant: str) -> None:
        from vllm_cann.quantization import registry

        registry.verify(quant)

    def is_sleep_mode_available(self) -> bool:
        return True

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: VllmConfig) -> None:
        from vllm.config import CompilationMode, CUDAGraphMode
        from vllm.config.utils import is_runtime_default

        from vllm_cann.config import (
            catalog,
            datadist,
            kv_transfer,
            lora,
            model_files,
            parallel_checks,
            rope,
            scheduler,
            spec_decode,
            stores,
            unsupported,
        )
        from vllm_cann.config import mamba as states
        from vllm_cann.config.parallel import adopt_vllm_options
        from vllm_cann.models import choose_implementation
        from vllm_cann.quantization import registry as quantization

        parallel, compilation = vllm_config.parallel_config, vllm_config.compilation_config
        if vllm_config.model_config is None:  # vLLM's placeholder, outside any engine
            compilation.mode = CompilationMode.NONE
            return
        # vLLM comes here again once the weights are loaded and its own defaults are filled in.
        is_first_pass = parallel.worker_cls == "auto" or is_runtime_default(
            compilation.ir_enable_torch_wrap
        )
        if is_runtime_default(compilation.cudagraph_mode):
            pools = vllm_config.model_config.runner_type == "pooling"  # vLLM allows it no other
            mode = "PIECEWISE" if pools else cls.default_graph_mode
            is_optimized = vllm_config.optimization_level > 0
            compilation.cudagraph_mode = CUDAGraphMode[mode if is_optimized else "NONE"]
        settings = Settings.from_environment()
        should_warn = is_first_pass and not network.is_late_server(parallel)

        def warn(options: Iterable[tuple[str, str]]) -> None:
            for option, remark in options if should_warn else ():
                logger.warning("%s has no effect on %s.%s", option, settings.device, remark)

        adopt_vllm_options(vllm_config)
        warn(catalog.names_without_effect(vllm_config))  # first, as a typo may explain a refusal
        scheduler.apply_defaults(vllm_config)
        quantization.apply_defaults(vllm_config)
        states.apply_defaults(vllm_config)
        kv_transfer.apply_defaults(vllm_config)
        stores.apply_defaults(vllm_config)
        # All in one error, so that one edit can mend the launch.
        parts = (
            *(lora, unsupported, quantization, states, spec_decode, parallel_checks, scheduler),
            *(kv_transfer, datadist, stores, rope),
        )
        if problems := [line for p in parts for line in p.problems(vllm_config, settings.chip)]:
            raise LaunchError("\n".join(problems))
        if is_first_pass:
            model_files.settle_generation_config(vllm_config.model_config)
            cls.check_memory(vllm_config)
            cls._prepare_nodes(vllm_config.parallel_config, settings)
            choose_implementation(vllm_config.model_config)
            warn(unsupported.options_without_effect(vllm_config, settings))
            for part in quantization, states, lora, spec_decode, scheduler, kv_transfer, stores:
                warn(part.options_without_effect(vllm_config))
            warn(parallel_checks.options_without_effect(vllm_config, settings.chip))
            for remark in datadist.remarks(vllm_config):
                logger.warning("%s", remark)
        if parallel.worker_cls == "auto":
            parallel.worker_cls = cls.worker_class
        if parallel.use_sequence_parallel_moe:  # its models would then split tokens by themselves
            parallel.all2all_backend = "alltoall_batched"
        scheduler.choose_scheduler(vllm_config)
        compilation.mode = CompilationMode.NONE
        compilation.ir_enable_torch_wrap = False

    @classmethod
    def check_memory(cls, vllm_config: VllmConfig) -> None:
        raise NotImplementedError

    @classmethod
    def validate_request(cls, processed_inputs: Any, params: Any) -> None:
        from vllm_cann.config import api_keys
        from vllm_cann.config.unsupported import refuse_unsupported_request
        from vllm_cann.platform.offline import guard_offline_call

        refuse_unsupported_request(params)
        guard_offline_call()
        api_keys.mark_request(params)

    # Layers

    @classmethod
    def import_kernels(cls) -> None:
        """The kernels in vLLM's wheel are for CUDA."""

    @classmethod
    def import_ir_kernels(cls) -> None:
        """Importing these modules registers their layers with vLLM."""
        from vllm_cann.layers import fused, mamba, mla, vision  # noqa: F401
        from vllm_cann.lora import layers  # noqa: F401
        from vllm_cann.moe import layer  # noqa: F401

    @classmethod
    def get_default_ir_op_priority(cls, vllm_config: VllmConfig) -> IrOpPriorityConfig:
        from vllm.config.kernel import IrOpPriorityConfig

        ours = "rms_norm", "fused_add_rms_norm", "rotary_embedding"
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
        """The runner has raised it, if states need that."""

    @classmethod
    def get_punica_wrapper(cls) -> str:
        return "vllm_cann.lora.layers.PunicaWrapper"

    # Several ranks

    @classmethod
    def _prepare_nodes(cls, parallel: ParallelConfig, settings: Settings) -> None:
        from vllm_cann.config.catalog import VARIABLES

        if settings.is_dry_run:
            pass
        elif network.is_placed_by_ray(parallel):  # its workers choose their own interfaces
            ray.pass_on_device(parallel)
            if parallel.data_parallel_backend == "ray":  # there vLLM counts the devices itself
                ray.pass_on_to_engines(VARIABLES)
            else:
                has_cards = settings.chip is not None and not settings.is_simulated
                cards = len(settings.visible_devices()) if has_cards else 0
                ray.require_devices(parallel, cards)
        elif parallel.world_size_across_dp > 1:  # engine cores talk to other nodes too
            network.choose_interface(parallel)
        if parallel.nnodes_within_dp > 1:  # or vLLM assumes a rank on every device of a node
            count = parallel.local_world_size
            usable = settings.visible_devices() if settings.chip else [*range(count)]
            devices = parallel.assigned_physical_gpu_ids or usable
            if len(devices) < count:
                raise LaunchError(
                    f"This node has {count} ranks, but only the devices {devices}. Check "
                    f"{VISIBLE_DEVICES} and --device-ids, or use more nodes."
                )
            parallel.assigned_physical_gpu_ids = devices[:count]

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
