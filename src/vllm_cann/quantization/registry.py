"""The list of checkpoint formats, and the checks of a launch's quantization options."""

import copy
from collections.abc import Iterator
from typing import Any

from vllm.config import VllmConfig
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.transformers_utils.repo_utils import list_filtered_repo_files

from vllm_cann.errors import LaunchError
from vllm_cann.hardware import Chip
from vllm_cann.quantization.awq_gptq import AwqConfig, GptqConfig
from vllm_cann.quantization.compressed_tensors import CompressedTensorsConfig
from vllm_cann.quantization.config import CannQuantConfig
from vllm_cann.quantization.fp8 import Fp8Config
from vllm_cann.quantization.gpt_oss_mxfp4 import GptOssMxfp4Config
from vllm_cann.quantization.modelslim import ModelSlimConfig
from vllm_cann.quantization.online import OnlineQuantConfig, OnlineW4A8Config, OnlineW8A8Config

_FORMATS: dict[str, type[CannQuantConfig]] = {
    format.name: format
    for format in (
        ModelSlimConfig,
        CompressedTensorsConfig,
        AwqConfig,
        GptqConfig,
        GptOssMxfp4Config,
        Fp8Config,
        OnlineW8A8Config,
        OnlineW4A8Config,
    )
}
LOAD_FORMATS = "auto", "hf", "safetensors", "dummy"


def register() -> None:
    for name, format in _FORMATS.items():
        for alias in name, *format.aliases:
            register_quantization_config(alias)(format)


def verify(method: str) -> None:
    if method not in _FORMATS:
        raise LaunchError(
            f"Quantization ({method}) is not supported. Serve a ModelSlim, compressed-tensors, "
            "AWQ, GPTQ or FP8 checkpoint, gpt-oss in MXFP4, or a float one, which "
            "--quantization w8a8 or w4a8 quantizes."
        )


def apply_defaults(config: VllmConfig) -> None:
    """Detect the format and configure it. Call this after vLLM has untied a stored LM head."""
    _detect_modelslim(config)
    if isinstance(format := config.quant_config, CannQuantConfig):
        format.has_tied_head = getattr(config.model_config.hf_config, "tie_word_embeddings", False)
        format.keeps_float_cache = config.cache_config.cache_dtype != "auto"


def draft_model_config(config: VllmConfig) -> VllmConfig:
    """The configuration for a standalone draft model, which has its own quantization."""
    spec: Any = config.speculative_config
    own = copy.copy(config)  # `replace` would validate the whole configuration again
    own.model_config = model = copy.copy(spec.draft_model_config)
    own.load_config = spec.draft_load_config or config.load_config
    own.speculative_config = own.lora_config = None
    own.quant_config = VllmConfig.get_quantization_config(model, own.load_config)
    own.parallel_config = parallel = copy.copy(config.parallel_config)
    parallel.pipeline_parallel_size = 1
    parallel.enable_expert_parallel &= model.is_moe
    apply_defaults(own)
    return own


def _detect_modelslim(config: VllmConfig) -> None:
    """Detect ModelSlim by its files, because its config.json is that of the float model."""
    model = config.model_config
    if model.quantization in (ModelSlimConfig.name, CompressedTensorsConfig.name):
        return
    files = list_filtered_repo_files(model.model, ["quant_model_*"], model.revision)
    if all("/" in name for name in files):
        return
    if model.quantization:
        raise LaunchError(
            f"--quantization {model.quantization} is for float checkpoints, and ModelSlim has "
            f"quantized {model.model} already. Remove the flag."
        )
    model.quantization = ModelSlimConfig.name
    config.quant_config = VllmConfig.get_quantization_config(model, config.load_config)


def problems(config: VllmConfig, chip: Chip | None) -> Iterator[str]:
    if config.model_config.quantization_config is not None:
        yield "--quantization-config is not supported. Use --quantization w8a8 or w4a8."
    if not isinstance(format := config.quant_config, CannQuantConfig):
        if config.model_config.quantization == Fp8Config.name:
            yield (
                "--quantization fp8 is not supported for a float checkpoint, as no device here "
                "multiplies FP8. Use --quantization w8a8."
            )
        return
    if (load_format := config.load_config.load_format) not in LOAD_FORMATS:
        yield f"--load-format {load_format} does not work with quantization. Remove it."
    served = format.schemes() - format.dequantized_schemes
    if chip is not None and any(scheme.bits not in chip.weight_bits for scheme in served):
        source = (
            f"--quantization {format.name}"
            if isinstance(format, OnlineQuantConfig)
            else format.source
        )
        yield (
            f"{source} asks for 4-bit weights, which the {chip} cannot multiply. Serve a W8A8 "
            "checkpoint, or a float one with --quantization w8a8."
        )


def options_without_effect(config: VllmConfig) -> Iterator[tuple[str, str]]:
    load = config.load_config
    for option in ("safetensors_load_strategy", "model_loader_extra_config"):
        if config.quant_config is not None and getattr(load, option):
            yield f"--{option.replace('_', '-')}", " Quantized models load a tensor at a time."
