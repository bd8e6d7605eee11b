"""Checks the options of models that have Mamba or gated delta net layers."""

from collections.abc import Iterator

from vllm.config import CacheConfig, ModelConfig, VllmConfig

from vllm_cann.config.ascend import AscendOptions
from vllm_cann.config.naming import architecture_of
from vllm_cann.hardware import Chip

_MAMBA_KEYS = "mamba_d_state", "time_step_rank"


def has_mamba_layers(model: ModelConfig) -> bool:
    return bool(model.is_hybrid or (model.is_attention_free and model.has_inner_state))


def has_qwen_mtp(hf_config: object) -> bool:
    """Whether this is Qwen3-Next or Qwen3.5, whose configurations need not list their MTP layer."""
    return str(getattr(hf_config, "model_type", "")).startswith(("qwen3_next", "qwen3_5"))


def apply_defaults(config: VllmConfig) -> None:
    """Turns the hybrid KV cache manager off by default for models without Mamba layers.

    Sliding-window layers then keep all their blocks, so that any prefix can be a cache hit.
    """
    if config.scheduler_config.disable_hybrid_kv_cache_manager is None:
        config.scheduler_config.disable_hybrid_kv_cache_manager = not has_mamba_layers(
            config.model_config
        )


def problems(config: VllmConfig, chip: Chip | None) -> Iterator[str]:
    model = config.model_config
    cache = config.cache_config
    if not has_mamba_layers(model):
        text = model.hf_text_config
        if model.using_transformers_backend() and any(hasattr(text, key) for key in _MAMBA_KEYS):
            yield (
                f"{architecture_of(model)} needs a Mamba layer that is not supported. Serve a "
                "model with Mamba-2 or Qwen's gated delta net."
            )
        return
    if model.hf_text_config.model_type == "kimi_linear":
        yield (
            f"{architecture_of(model)} needs Kimi's delta attention, which is not supported. Serve "
            "a model with Mamba-2 or Qwen's gated delta net."
        )
    for option, is_given in {
        "--disable-hybrid-kv-cache-manager": (
            model.is_hybrid and config.scheduler_config.disable_hybrid_kv_cache_manager
        ),
        "--use-replayssm": cache.use_replayssm,
        "--prefix-match-unit": cache.prefix_match_unit,
        "Compiling (torchair_graph_config, enable_npugraph_ex)": (
            chip and AscendOptions.of(config).compiles
        ),
    }.items():
        if is_given:
            family = architecture_of(model)
            yield (
                f"{option} is not supported with the states of {family}'s Mamba layers. Remove it."
            )
    floats = chip.dtypes if chip else ("bfloat16", "float16")
    for name in "mamba_cache_dtype", "mamba_ssm_cache_dtype":
        if (dtype := getattr(cache, name)) not in ("auto", "float32", *floats):
            flag = f"--{name.replace('_', '-')}"
            yield (
                f"The {chip or 'cpu'} does not support Mamba states in {dtype}. Set {flag} float32."
            )


def options_without_effect(config: VllmConfig) -> Iterator[tuple[str, str]]:
    cache = config.cache_config
    defaults = None, CacheConfig.DEFAULT_BLOCK_SIZE, cache.block_size
    if cache.enable_prefix_caching and cache.mamba_block_size not in defaults:
        yield "--mamba-block-size", " Mamba states are cached at multiples of --block-size."
    if cache.enable_mamba_shared_prefix_checkpoint:
        yield "--enable-mamba-shared-prefix-checkpoint", ""
