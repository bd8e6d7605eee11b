"""Checks the launches of encoder-decoder models."""

from collections.abc import Iterator
from typing import Any

from vllm.config import ModelConfig, VllmConfig
from vllm.utils.math_utils import cdiv

from vllm_cann.config.ascend import AscendOptions
from vllm_cann.config.naming import architecture_of
from vllm_cann.hardware import Chip

# `EncoderDecoderRunner` knows how these project an encoder's output to keys and values.
_ARCHITECTURES = "WhisperForConditionalGeneration", "CohereAsrForConditionalGeneration"


def apply_defaults(config: VllmConfig) -> None:
    model = config.model_config
    scheduler = config.scheduler_config
    if not (model.is_encoder_decoder and _is_supported(model)):
        return
    # Cross-attention needs a KV cache group of its own.
    if scheduler.disable_hybrid_kv_cache_manager is None:
        scheduler.disable_hybrid_kv_cache_manager = False
    # vLLM caps its default at the decoder's tokens, but a step must also encode a whole clip.
    cap = scheduler.max_num_seqs * model.max_model_len
    clip = _clip_tokens(model.hf_config)
    if scheduler.max_num_batched_tokens == cap < clip:
        scheduler.max_num_batched_tokens = clip
        scheduler.max_num_encoder_input_tokens = clip
        scheduler.encoder_cache_size = max(scheduler.encoder_cache_size or 0, clip)


def _is_supported(model: ModelConfig) -> bool:
    return model.architecture in _ARCHITECTURES and model.hf_config.model_type != "cohere_asr_v2"


def _clip_tokens(hf_config: Any) -> int:
    """The encoder's tokens for the longest clip."""
    if hf_config.model_type == "whisper":
        return int(hf_config.max_source_positions)
    frames = round(hf_config.max_audio_clip_s / hf_config.preprocessor["window_stride"])
    return cdiv(frames, hf_config.encoder["subsampling_factor"])


def problems(config: VllmConfig, chip: Chip | None) -> Iterator[str]:
    model = config.model_config
    if not model.is_encoder_decoder:
        return
    name = architecture_of(model)
    if not _is_supported(model):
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
