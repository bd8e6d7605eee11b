"""The options of vLLM that the plugin refuses, and those that it warns have no effect."""

import dataclasses
import os
from collections.abc import Iterator
from operator import attrgetter
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams

from vllm_cann.config import mla
from vllm_cann.config.ascend import AscendOptions, chip_problems
from vllm_cann.config.env import CPU_LEVEL, CPU_THREADS, Settings
from vllm_cann.config.naming import architecture_of
from vllm_cann.config.sampling_errors import first_token_problem
from vllm_cann.hardware import Chip

BLOCK_MULTIPLE = 16

# Each flag, and the part of the configuration that it sets.
_SIZES = {
    "--prefill-context-parallel-size": "parallel_config.prefill_context_parallel_size",
    "--decode-context-parallel-size": "parallel_config.decode_context_parallel_size",
}
_FEATURES = {
    "--weight-transfer-config": "weight_transfer_config",
    "--model-share-config": "model_share_config",
    "--checkpoint-prepare-on-startup": "model_config.checkpoint_prepare_on_startup",
    "--watermark-config": "watermark_config",
    "--enable-prompt-embeds": "model_config.enable_prompt_embeds",
    "--enable-trace-replay": "model_config.enable_trace_replay",
    "--logits-processors": "model_config.logits_processors",
    "--return-sampling-mask": "model_config.return_sampling_mask",
    "--enable-return-routed-experts": "aux_output_config.enabled",
    "--kv-offloading-size": "cache_config.kv_offloading_size",
    "--cpu-offload-gb": "offload_config.uva.cpu_offload_gb",
    "--offload-group-size": "offload_config.prefetch.offload_group_size",
    "--enable-elastic-ep": "parallel_config.enable_elastic_ep",
    "--enable-fault-tolerance": "parallel_config.enable_fault_tolerance",
}
_WITHOUT_EFFECT = {
    "--use-fp64-gumbel": "model_config.use_fp64_gumbel",
    "--enable-nccl-comm-suspend": "model_config.enable_nccl_comm_suspend",
    "--sleep-mode-offload-cudagraph": "model_config.sleep_mode_offload_cudagraph",
    "--release-weight-page-cache": "load_config.release_weight_page_cache",
    "--all2all-timeout-seconds": "parallel_config.all2all_timeout_seconds",
    "--enable-hc-sp": "parallel_config.enable_hc_sp",
    "--enable-batch-sharded-sampling": "parallel_config.enable_batch_sharded_sampling",
    "--enable-layerwise-nvtx-tracing": "observability_config.enable_layerwise_nvtx_tracing",
}
# Groups that tune CUDA kernels and torch.compile, less the fields that are honoured, and those
# that vLLM fills in itself.
_CUDA_GROUPS = {
    "attention_config": ("indexer_kv_dtype", "indexer_logits_dtype"),
    "kernel_config": ("ir_op_priority", "enable_jit_warmup"),
    "mamba_config": (),
    "compilation_config": (
        "mode",
        "custom_ops",
        "cudagraph_mode",
        "use_breakable_cudagraph",
        "cudagraph_specialize_lora",
        "cudagraph_capture_sizes",
        "max_cudagraph_capture_size",
        "decode_cudagraph_capture_request_sizes",
        "max_decode_cudagraph_capture_requests",
        "prefill_cudagraph_capture_token_sizes",
        "max_prefill_cudagraph_capture_tokens",
    ),
}
_ASCEND_LOADERS = "bigtensorloader", "netloader", "rfork"
_MODEL_KINDS = {
    "is_diffusion": "a diffusion model",
}


def problems(config: VllmConfig, chip: Chip | None) -> Iterator[str]:
    model = config.model_config
    cache = config.cache_config
    kinds = [kind for test, kind in _MODEL_KINDS.items() if getattr(model, test)]
    if config.kv_transfer_config and config.kv_transfer_config.enable_kv_checksum:
        yield "--kv-transfer-config enable_kv_checksum is not supported. Remove it."
    if kinds:
        yield (
            f"{architecture_of(model)} is {kinds[0]}, which is not supported yet. Serve a "
            "decoder-only or encoder-only model, such as Qwen3, DeepSeek-V3 or BERT."
        )
    for flag, path in _SIZES.items():
        if (size := attrgetter(path)(config)) > 1:
            yield f"{flag} {size} is not supported yet. Remove it."
    for flag, path in _FEATURES.items():
        if attrgetter(path)(config):
            yield f"{flag} is not supported yet. Remove it."
    if (loader := config.load_config.load_format) in _ASCEND_LOADERS:
        yield (
            f"--load-format {loader} is a loader of vllm-ascend's, which is not supported. Remove "
            "it and --model-loader-extra-config, to read the checkpoint itself."
        )
    if getattr(model.multimodal_config, "video_pruning_rate", None):
        yield "--video-pruning-rate is not supported. Remove it."
    if chip and config.profiler_config.profiler:
        yield f"--profiler-config is not supported on the {chip} yet. Remove it."
    if cache.cache_dtype != "auto" and getattr(torch, cache.cache_dtype, None) != model.dtype:
        yield (
            f"--kv-cache-dtype {cache.cache_dtype} is not supported. Use auto. For an int8 KV "
            "cache, serve a ModelSlim checkpoint that has C8 scales."
        )
    if model.masked_token_ids and len(set(model.masked_token_ids)) >= model.get_vocab_size():
        yield (
            "--masked-token-ids names every token, so no token could be generated. Remove some ids."
        )
    yield from mla.problems(config, chip)
    if model.sleep_mode_backend != "cumem":
        yield f"--sleep-mode-backend {model.sleep_mode_backend} is not supported. Remove it."
    allocator = os.environ.get("PYTORCH_NPU_ALLOC_CONF", "").replace(" ", "")
    if chip and model.enable_sleep_mode and "expandable_segments:True" in allocator:
        yield (
            "--enable-sleep-mode rules out expandable_segments:True in PYTORCH_NPU_ALLOC_CONF. "
            "Remove one of them."
        )
    yield from AscendOptions.of(config).contradictions()
    if chip is not None:
        yield from chip_problems(config, chip)
        yield from AscendOptions.of(config).problems(config)
    # Once the blocks are counted, the block size is vLLM's own choice.
    elif cache.block_size % BLOCK_MULTIPLE and not cache.num_gpu_blocks:
        yield (
            f"--block-size {cache.block_size} does not fit the cpu device. Use a multiple of "
            f"{BLOCK_MULTIPLE}."
        )
    if os.environ.get("VLLM_BATCH_INVARIANT", "0") != "0":
        yield (
            "VLLM_BATCH_INVARIANT needs Triton, which the plugin does not use. Unset the variable. "
            "The cpu device is batch invariant without it."
        )


def options_without_effect(config: VllmConfig, settings: Settings) -> Iterator[tuple[str, str]]:
    """The given options that have no effect, each with a remark that may be empty.

    Call before vLLM fills in its defaults, which look like a user's choices.
    """
    yield from AscendOptions.of(config).without_effect(config, settings.chip)
    if settings.chip is not None:
        names = CPU_LEVEL, CPU_THREADS
        yield from ((name, " It is for the cpu device.") for name in names if os.environ.get(name))
    elif config.parallel_config.assigned_physical_gpu_ids:
        yield "--device-ids", ""
    yield from ((option, "") for option in _vllm_options_without_effect(config))


def _vllm_options_without_effect(config: VllmConfig) -> Iterator[str]:
    yield from (flag for flag, path in _WITHOUT_EFFECT.items() if attrgetter(path)(config))
    for group, honoured in _CUDA_GROUPS.items():
        for name in _changed_fields(getattr(config, group)):
            if name not in honoured:
                yield f"--{group.replace('_', '-')} {name}"


def _changed_fields(group: Any) -> Iterator[str]:
    default = type(group)()
    for field in dataclasses.fields(group):
        if field.init and getattr(group, field.name) != getattr(default, field.name):
            yield field.name


def refuse_unsupported_request(params: object) -> None:
    if not isinstance(params, SamplingParams):
        return
    values = {name: getattr(params, name) for name in params.__struct_fields__}
    if params.repetition_detection is not None:
        values |= dataclasses.asdict(params.repetition_detection)
    for name, value in values.items():
        # vLLM cannot send such a number to its engine, and would answer with a server error.
        if isinstance(value, int) and not -(2**63) <= value < 2**64:
            raise VLLMValidationError(f"{name} must fit in 64 bits.", parameter=name)
    for name in "kv_transfer_params", "ec_transfer_params":  # another type crashes the engine
        if not isinstance((params.extra_args or {}).get(name), dict | None):
            raise VLLMValidationError(f"{name} must be an object.", parameter=name)
    if problem := first_token_problem(params):
        raise VLLMValidationError(problem, parameter="allowed_token_ids")
    if params.thinking_token_budget is not None:
        raise VLLMValidationError(
            "thinking_token_budget is not supported yet. Remove it from the request.",
            parameter="thinking_token_budget",
        )
