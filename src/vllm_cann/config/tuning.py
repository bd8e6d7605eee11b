"""Turns off the options that only tune speed, where the launch cannot use them."""

import os
from collections.abc import Iterator
from operator import attrgetter
from typing import Any

from vllm.config import VllmConfig
from vllm.logger import init_logger

from vllm_cann.config.ascend import graph_mode
from vllm_cann.config.env import Settings
from vllm_cann.config.expert_placement import expert_ranks
from vllm_cann.config.naming import architecture_of
from vllm_cann.config.options import given_keys
from vllm_cann.config.parallel import ParallelOptions
from vllm_cann.hardware import Chip

logger = init_logger("vllm.cann")

NO_EP = "It needs --enable-expert-parallel, an MoE model and more than one TP or DP rank."
# Each of vLLM's flags, with the setting that it changes and the value that turns it off.
_VLLM_FLAGS: dict[str, tuple[str, Any]] = {
    "--enable-ep-weight-filter": ("parallel_config.enable_ep_weight_filter", False),
    "--eplb-config.initial_placement": ("parallel_config.eplb_config.initial_placement", None),
    "--kv-sharing-fast-prefill": ("cache_config.kv_sharing_fast_prefill", False),
    "--ubatch-size": ("parallel_config.ubatch_size", 0),
    "--numa-bind": ("parallel_config.numa_bind", False),
    "--numa-bind-nodes": ("parallel_config.numa_bind_nodes", None),
    "--numa-bind-cpus": ("parallel_config.numa_bind_cpus", None),
}
_MULTIMODAL_FLAGS: dict[str, tuple[str, Any]] = {
    f"--{name.replace('_', '-')}": (f"model_config.multimodal_config.{name}", off)
    for name, off in (
        ("mm_encoder_attn_backend", None),
        ("mm_encoder_attn_dtype", None),
        ("mm_ipc_gpu_memory_gb", 0),
    )
}
# Their layers are a norm, attention, a norm and an MLP, and nothing else touches the residual.
_FLASHCOMM_MODELS = ["Llama", "Qwen2", "Qwen3", "Qwen3Moe", "DeepseekV2", "DeepseekV3", "Glm4Moe"]
_FLASHCOMM_MODELS += ["DeepseekV32", "GlmMoeDsa", "PanguProMoE"]


def turn_off_early(engine_args: Any) -> None:
    """vLLM would refuse these two before it gives the plugin its configuration."""
    for name in "enable_cumem_allocator", "enable_prefill_hold":
        if getattr(engine_args, name, False):
            setattr(engine_args, name, False)
            device = Settings.from_environment().device
            logger.warning("--%s has no effect on %s.", name.replace("_", "-"), device)


def turn_off_unusable(config: VllmConfig, chip: Chip | None) -> list[tuple[str, str]]:
    """Returns the options that it has turned off, each with a remark that may be empty."""
    return [
        *_turn_off_vllm_flags(config),
        *_turn_off_parallel_options(config, chip),
        *_turn_off_variables(config, chip),
    ]


def _turn_off_vllm_flags(config: VllmConfig) -> Iterator[tuple[str, str]]:
    flags = _VLLM_FLAGS | (_MULTIMODAL_FLAGS if config.model_config.multimodal_config else {})
    for flag, (path, off) in flags.items():
        group, _, name = path.rpartition(".")
        if attrgetter(path)(config):
            setattr(attrgetter(group)(config), name, off)
            yield flag, ""
    cache = config.cache_config
    if cache.prefix_match_unit not in (None, cache.block_size):
        cache.prefix_match_unit = None
        yield "--prefix-match-unit", " For finer prefix hits, lower --block-size."


def _turn_off_parallel_options(config: VllmConfig, chip: Chip | None) -> Iterator[tuple[str, str]]:
    """Writes each option's own key, which takes precedence over its other spellings."""
    for name, reason in dict(_unusable_parallel_options(config, chip)).items():
        keys = given_keys(config)
        if name == "dynamic_eplb":
            keys["eplb_config"] = keys.get("eplb_config", {}) | {name: False}
        else:
            keys[name] = "auto" if name == "moe_comm_method" else False
        config.additional_config = keys
        yield name, f" {reason}"


def _unusable_parallel_options(config: VllmConfig, chip: Chip | None) -> Iterator[tuple[str, str]]:
    options = ParallelOptions.of(config)
    parallel = config.parallel_config
    model = config.model_config
    has_flashcomm = options.enable_flashcomm1 and parallel.tensor_parallel_size > 1
    if has_flashcomm and model.architecture.removesuffix("ForCausalLM") not in _FLASHCOMM_MODELS:
        yield (
            "enable_flashcomm1",
            f"FlashComm1 serves {', '.join(_FLASHCOMM_MODELS)}, but not {architecture_of(model)}.",
        )
    if obstacle := _obstacle_to_moe_comm_method(options.moe_comm_method, config, chip):
        yield "moe_comm_method", obstacle
    if config.lora_config and parallel.world_size_across_dp > 1:
        given = {
            "enable_flashcomm1": options.enable_flashcomm1,
            "enable_dbo": options.enable_dbo,
            "enable_shared_expert_dp": options.enable_shared_expert_dp,
            "dynamic_eplb": options.eplb_config.dynamic_eplb,
            "moe_comm_method": options.moe_comm_method in ("all_to_all", "mc2"),
        }
        for name in filter(given.get, given):
            yield name, "It does not work with --enable-lora."


def _obstacle_to_moe_comm_method(method: str, config: VllmConfig, chip: Chip | None) -> str | None:
    ranks = expert_ranks(config)
    if ranks == 1 and method in ("all_to_all", "mc2"):
        return NO_EP
    if method != "mc2":
        return None
    if not (chip and chip.mc2):
        return f"The {chip or 'cpu'} has no MC2."
    *smaller, largest = sizes = chip.mc2.group_sizes
    if ranks in sizes:
        return None
    listed = f"{sizes[0]} to" if isinstance(sizes, range) else f"{str(smaller)[1:-1]} or"
    return f"MC2 on the {chip} needs {listed} {largest} ranks, but expert parallelism has {ranks}."


def _turn_off_variables(config: VllmConfig, chip: Chip | None) -> Iterator[tuple[str, str]]:
    if os.environ.get("VLLM_PP_TRANSPORT", "nccl") != "nccl":
        del os.environ["VLLM_PP_TRANSPORT"]
        yield "VLLM_PP_TRANSPORT", " It is for CUDA."
    if chip and graph_mode(config) and os.environ.get("TASK_QUEUE_ENABLE", "").strip() == "2":
        os.environ["TASK_QUEUE_ENABLE"] = "1"  # torch_npu reads it when a worker opens its device
        yield "TASK_QUEUE_ENABLE=2", " It rules out graph capture, so the workers run with 1."
