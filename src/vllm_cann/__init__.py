"""vLLM's entry points into the plugin. Importing this loads no native code and opens no device."""

from vllm_cann.errors import LaunchError

__all__ = ["LaunchError"]


def platform_class() -> str:
    from vllm_cann.config import Settings
    from vllm_cann.config.failure_policy import mark_default_policy
    from vllm_cann.process import prepare_process

    mark_default_policy()
    try:
        settings = Settings.from_environment()
        if settings.chip is not None:
            from vllm_cann.device import load_torch_npu

            load_torch_npu(settings)
            prepare_process(may_fork=False)
            return "vllm_cann.platform.ascend.AscendPlatform"
    except LaunchError:
        pass  # vLLM would swallow it. The platform raises it again, when an engine is configured.
    prepare_process(may_fork=True)
    return "vllm_cann.platform.cpu.CpuPlatform"


def register_models() -> None:
    from vllm_cann import models
    from vllm_cann.config import sparse
    from vllm_cann.platform.audio_files import patch_audio_loader
    from vllm_cann.platform.reply_queues import patch_executor
    from vllm_cann.quantization import registry
    from vllm_cann.supervision.patches import patch_engine

    models.register()
    registry.register()
    sparse.register()
    patch_engine()
    patch_executor()
    patch_audio_loader()
