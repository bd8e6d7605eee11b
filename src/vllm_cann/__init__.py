"""vLLM's entry points into the plugin. Importing this loads no native code and opens no device."""

from vllm_cann.errors import LaunchError

__all__ = ["LaunchError"]


def platform_class() -> str:
    # vLLM swallows what this raises and picks another platform, so settings are checked later.
    return "vllm_cann.platform.CannPlatform"


def register_models() -> None:
    from vllm import ModelRegistry

    # By default vLLM runs these two through transformers, whose rope and residual sums are loose
    # torch calls. Its own Llama is built from layers that a back end can fuse.
    ModelRegistry.register_model(
        "LlamaForCausalLM", "vllm.model_executor.models.llama:LlamaForCausalLM"
    )
    ModelRegistry.register_model("Qwen2ForCausalLM", "vllm_cann.models:Qwen2ForCausalLM")
