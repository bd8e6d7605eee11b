"""Model registration: vLLM's native Llama for common architectures, and this plugin's models."""

from transformers import AutoConfig
from vllm import ModelRegistry
from vllm.config import ModelConfig, VllmConfig
from vllm.model_executor.models.config import MODELS_CONFIG_MAP
from vllm.model_executor.models.llama import LlamaForCausalLM
from vllm.model_executor.models.qwen3 import Qwen3ForCausalLM
from vllm.transformers_utils.config import _CONFIG_REGISTRY

from vllm_cann.config.dflash import DFLASH_MODELS
from vllm_cann.models.cohere_asr_config import CohereAsrConfig
from vllm_cann.models.dots3_note_config import Dots3NoteConfig
from vllm_cann.models.gpt_oss_config import GptOssConfig
from vllm_cann.models.pangu import PanguProMoEForCausalLM


class Qwen2ForCausalLM(LlamaForCausalLM):
    """Llama, with biases on the query, key and value projections."""

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        vllm_config.model_config.hf_config.qkv_bias = True
        super().__init__(vllm_config=vllm_config, prefix=prefix)


def register() -> None:
    """Register the model classes with vLLM.

    By default vLLM runs Llama and Qwen2 through transformers, whose rope and residual additions are
    separate torch calls. vLLM's native Llama is built from layers that a back end can fuse.

    Classes are registered instead of names, because vLLM inspects a named model in a subprocess,
    which adds ten seconds to the first start.
    """
    for model in (LlamaForCausalLM, Qwen2ForCausalLM, Qwen3ForCausalLM, PanguProMoEForCausalLM):
        ModelRegistry.register_model(model.__name__, model)
    # Register this one by name, or every launch would import its vision encoder.
    name = "Qwen2_5_VLForConditionalGeneration"
    ModelRegistry.register_model(name, f"vllm_cann.models.qwen2_5_vl:{name}")
    for name, module in (
        ("WhisperForConditionalGeneration", "whisper"),
        ("CohereAsrForConditionalGeneration", "cohere_asr"),
        ("GptOssForCausalLM", "gpt_oss"),
        ("Gemma4ForCausalLM", "gemma4"),
        ("Gemma4ForConditionalGeneration", "gemma4_mm"),
        ("Dots3NoteForCausalLM", "dots3_note"),
        ("Dots3NoteMTPModel", "dots3_note"),
    ):
        ModelRegistry.register_model(name, f"vllm_cann.models.{module}:{name}")
    for name, model_class in DFLASH_MODELS.items():
        ModelRegistry.register_model(name, f"vllm_cann.models.dflash:{model_class}")
    for name in "ErnieMTPModel", "Glm4MoeLiteMTPModel", "HYV3MTPModel":
        ModelRegistry.register_model(name, f"vllm_cann.models.mtp:{name}")
    MODELS_CONFIG_MAP["GptOssForCausalLM"] = GptOssConfig
    AutoConfig.register(CohereAsrConfig.model_type, CohereAsrConfig, exist_ok=True)
    _CONFIG_REGISTRY[Dots3NoteConfig.model_type] = Dots3NoteConfig  # it overrides `AutoConfig`


def choose_implementation(config: ModelConfig) -> None:
    """Fall back to transformers for the variants that vLLM's native Llama cannot build."""
    taken_over = config.architecture in (LlamaForCausalLM.__name__, Qwen2ForCausalLM.__name__)
    if taken_over and config.model_impl == "auto" and config.hf_config.hidden_act != "silu":
        config.model_impl = "transformers"
