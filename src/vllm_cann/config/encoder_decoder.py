"""Checks the launches of encoder-decoder models."""

from collections.abc import Iterator

from vllm.config import VllmConfig

from vllm_cann.config.ascend import AscendOptions
from vllm_cann.config.naming import architecture_of
from vllm_cann.hardware import Chip

# `EncoderDecoderRunner` knows how these project an encoder's output to keys and values.
_ARCHITECTURES = "WhisperForConditionalGeneration", "CohereAsrForConditionalGeneration"


def apply_defaults(config: VllmConfig) -> None:
    """Cross-attention needs a KV cache group of its own."""
    scheduler = config.scheduler_config
    if config.model_config.is_encoder_decoder and scheduler.disable_hybrid_kv_cache_manager is None:
        scheduler.disable_hybrid_kv_cache_manager = False


def problems(config: VllmConfig, chip: Chip | None) -> Iterator[str]:
    model = config.model_config
    if not model.is_encoder_decoder:
        return
    name = architecture_of(model)
    if model.architecture not in _ARCHITECTURES or model.hf_config.model_type == "cohere_asr_v2":
        yield (
            f"{name} is an encoder-decoder model that is not supported yet. Serve Whisper, "
            "Cohere Transcribe (version 1) or a decoder-only model."
        )
        return
    for option, is_given in {
        "--speculative-config": config.speculative_config,
        "--kv-transfer-config": config.kv_transfer_config,
        "--ec-transfer-config": config.ec_transfer_config,
        "--enable-lora": config.lora_config,
        "--enable-prefix-caching": config.cache_config.enable_prefix_caching,
        "--disable-hybrid-kv-cache-manager": (
            config.scheduler_config.disable_hybrid_kv_cache_manager
        ),
        "--pipeline-parallel-size": config.parallel_config.pipeline_parallel_size > 1,
        "--runner pooling": model.runner_type == "pooling",
        "--model-impl transformers": model.using_transformers_backend(),
        "--mm-encoder-only": config.is_mm_encoder_only,
        "--enable-mm-embeds": model.get_multimodal_config().enable_mm_embeds,
        "Turning audio off (--language-model-only, --limit-mm-per-prompt)": (
            not model.supports_multimodal_inputs
        ),
        "Compiling (torchair_graph_config, enable_npugraph_ex)": (
            chip and AscendOptions.of(config).compiles
        ),
    }.items():
        if is_given:
            yield f"{option} is not supported with {name}, an encoder-decoder model. Remove it."
