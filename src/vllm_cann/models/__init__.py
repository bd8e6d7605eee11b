"""Which of vLLM's model classes serve the commonest architectures, and the one that it lacks."""

from vllm import ModelRegistry
from vllm.config import ModelConfig, VllmConfig
from vllm.model_executor.models.llama import LlamaForCausalLM
from vllm.model_executor.models.qwen3 import Qwen3ForCausalLM

from vllm_cann.models.pangu import PanguProMoEForCausalLM


class Qwen2ForCausalLM(LlamaForCausalLM):
    """Llama, with biases on the query, key and value projections."""

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        vllm_config.model_config.hf_config.qkv_bias = True
        super().__init__(vllm_config=vllm_config, prefix=prefix)


def register() -> None:
    """By default vLLM runs Llama and Qwen2 through transformers, whose rope and residual sums are
    loose torch calls. Its own Llama is built from layers that a back end can fuse.

    They are registered as classes: vLLM inspects a model given by name in a subprocess, which
    adds ten seconds to the first start.
    """
    for model in (LlamaForCausalLM, Qwen2ForCausalLM, Qwen3ForCausalLM, PanguProMoEForCausalLM):
        ModelRegistry.register_model(model.__name__, model)
    name = "Qwen2_5_VLForConditionalGeneration"  # by name, or every launch would import its tower
    ModelRegistry.register_model(name, f"vllm_cann.models.qwen2_5_vl:{name}")


def choose_implementation(config: ModelConfig) -> None:
    """Hand back to transformers the variants that vLLM's own Llama cannot build."""
    taken_over = config.architecture in (LlamaForCausalLM.__name__, Qwen2ForCausalLM.__name__)
    if taken_over and config.model_impl == "auto" and config.hf_config.hidden_act != "silu":
        config.model_impl = "transformers"
