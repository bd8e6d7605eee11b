"""vLLM's entry points into the plugin. Importing this loads no native code and opens no device."""

from vllm_cann.errors import LaunchError

__all__ = ["LaunchError"]


def platform_class() -> str:
    from vllm_cann.process import prepare_process

    prepare_process()
    # vLLM swallows what this raises and picks another platform, so settings are checked later.
    return "vllm_cann.platform.CannPlatform"


def register_models() -> None:
    from vllm_cann import models

    models.register()
