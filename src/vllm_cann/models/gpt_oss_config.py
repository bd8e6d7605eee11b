"""vLLM's changes to a launch of gpt-oss, less its graph sizes."""

from vllm.config import VllmConfig
from vllm.model_executor.models.config import GptOssForCausalLMConfig


class GptOssConfig(GptOssForCausalLMConfig):
    @staticmethod
    def verify_and_update_config(vllm_config: VllmConfig) -> None:
        """vLLM would capture 83 sizes of prompts, which need more streams than a chip has."""
        compilation = vllm_config.compilation_config
        sizes = compilation.prefill_cudagraph_capture_token_sizes
        compilation.prefill_cudagraph_capture_token_sizes = sizes or []  # as if a user had set it
        GptOssForCausalLMConfig.verify_and_update_config(vllm_config)
        compilation.prefill_cudagraph_capture_token_sizes = sizes
