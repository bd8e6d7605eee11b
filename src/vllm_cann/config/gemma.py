"""The defaults and checks for Gemma, and for other models whose images attend both ways."""

from collections.abc import Iterator

from vllm.config import VllmConfig
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from vllm_cann.config.naming import architecture_of
from vllm_cann.hardware import Chip

# In these, a token sees the rest of its image, and a window hides only earlier tokens.
_MODEL_TYPES = "gemma3", "gemma4", "gemma4_unified"


def apply_defaults(config: VllmConfig) -> None:
    model = config.model_config
    scheduler = config.scheduler_config
    if model.is_mm_prefix_lm and model.supports_multimodal_inputs:
        scheduler.disable_chunked_mm_input = True  # a token must see all of its image
    if not model.hf_text_config.model_type.startswith("gemma4"):
        return
    # If window layers kept all their blocks, the cache would be up to 11 times as large.
    if scheduler.disable_hybrid_kv_cache_manager is None and not config.kv_transfer_config:
        scheduler.disable_hybrid_kv_cache_manager = False
    # vLLM has chosen this itself, so it must not draw the warning about a user's option.
    if config.attention_config.backend is AttentionBackendEnum.TRITON_ATTN:
        config.attention_config.backend = None


def problems(config: VllmConfig, chip: Chip | None) -> Iterator[str]:
    model = config.model_config
    name = architecture_of(model)
    has_shared_caches = getattr(model.hf_text_config, "num_kv_shared_layers", 0)
    if has_shared_caches and config.parallel_config.pipeline_parallel_size > 1:
        yield (
            f"{name} has layers that read the KV cache of much earlier ones, so it cannot be split "
            "into stages. Use --tensor-parallel-size in place of --pipeline-parallel-size."
        )
    if not (model.is_mm_prefix_lm and model.supports_multimodal_inputs):
        return
    if model.hf_config.model_type not in _MODEL_TYPES:
        yield (
            f"{name} has image tokens that attend in both directions, which is supported only for "
            "Gemma 3 and Gemma 4. Add --language-model-only to serve text."
        )
    elif model.using_transformers_backend():
        yield f"--model-impl transformers is not supported with the images of {name}. Remove it."
