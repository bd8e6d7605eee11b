"""Refuses unsupported parallel layouts, and finds the options that have no effect in a layout."""

import os
from collections.abc import Iterator
from importlib.util import find_spec
from operator import attrgetter
from pathlib import Path

from vllm.config import VllmConfig

from vllm_cann.config import Settings
from vllm_cann.config.ascend import AscendOptions
from vllm_cann.config.expert_placement import expert_ranks, first_placement, sharded_state_problem
from vllm_cann.config.options import given_keys, source_of
from vllm_cann.config.parallel import (
    MLP_VARIABLE,
    OLDEST_HEAD_KEY,
    RECORD_VARIABLE,
    ParallelOptions,
    can_use_dbo,
)
from vllm_cann.config.tuning import NO_EP
from vllm_cann.errors import LaunchError
from vllm_cann.hardware import Chip

# The options that tune vLLM's own DBO and EPLB, with their defaults.
_CUDA_TUNING = {
    "dbo_decode_token_threshold": 32,
    "dbo_prefill_token_threshold": 512,
    "eplb_config.window_size": 1000,
    "eplb_config.log_balancedness": False,
    "eplb_config.use_async": True,
    "eplb_config.enable_migration_batching": False,
}


def problems(config: VllmConfig, chip: Chip | None) -> Iterator[str]:
    options = ParallelOptions.of(config)
    parallel = config.parallel_config
    has_peers = parallel.world_size_across_dp > 1
    backends = parallel.distributed_executor_backend, parallel.data_parallel_backend
    if (
        "ray" in backends
        and find_spec("ray") is None
        and not Settings.from_environment().is_dry_run
    ):
        yield "Ray is not installed. Install vllm-cann[ray], or use the mp back end instead of ray."
    if chip and has_peers and AscendOptions.of(config).torchair.uses_ge:
        yield (
            'torchair_graph_config.mode "max-autotune" supports only one rank, but this launch has '
            f'{parallel.world_size_across_dp}. Remove "mode".'
        )
    is_by_rank = str(config.load_config.load_format).endswith(
        ("sharded_state", "_sharded", "tensorizer")
    )
    if is_by_rank and (problem := sharded_state_problem(config)):
        yield problem
    yield from _division_problems(config)
    yield from _experts_problems(config, options)
    yield from _fine_grained_problems(config, options)
    if config.lora_config and has_peers and options.finegrained_tp_config.sizes:
        yield "--enable-lora does not work with finegrained_tp_config. Remove one of them."


def _division_problems(config: VllmConfig) -> Iterator[str]:
    """Finds sizes that do not divide among the ranks.

    vLLM checks only the query heads, and leaves the rest to assertions in the workers.
    """
    model = config.model_config
    parallel = config.parallel_config
    text = model.hf_text_config
    ranks = parallel.tensor_parallel_size
    if 0 < (layers := model.get_total_num_hidden_layers()) < parallel.pipeline_parallel_size:
        yield (
            f"The model has {layers} layers, too few for {parallel.pipeline_parallel_size} "
            f"pipeline stages. Lower --pipeline-parallel-size to {layers} or less."
        )
    heads = 1 if model.use_mla else model.get_total_num_kv_heads()
    if heads % ranks and ranks % heads:
        yield (
            f"The model's {heads} KV heads do not divide among {ranks} ranks. Change "
            "--tensor-parallel-size."
        )
    width = getattr(text, "moe_intermediate_size", None) if model.is_moe else None
    ranks *= parallel.data_parallel_size
    if isinstance(width, int) and width % ranks and not parallel.enable_expert_parallel:
        yield (
            f"{ranks} ranks cannot divide experts of width {width}. Add --enable-expert-parallel, "
            "so that each rank holds whole experts."
        )


def _experts_problems(config: VllmConfig, options: ParallelOptions) -> Iterator[str]:
    balancing = options.eplb_config
    if balancing.mode == "static" and balancing.expert_map_path is None:
        yield (
            'eplb_config.mode "static" needs a file with the placement. Set '
            "eplb_config.expert_placement_path."
        )
    if expert_ranks(config) == 1:
        return
    try:
        first_placement(config, options)
    except LaunchError as error:
        yield str(error)
    if Settings.from_environment().is_dry_run:
        return
    fix = "cannot be written. Name a file in a writable folder."
    if (path := balancing.expert_map_record_path) and not _is_writable(path, path.parent):
        yield f"expert_map_record_path {path} {fix}"
    if path := balancing.expert_placement_path:  # its missing folders are created on writing
        nearest = next(folder for folder in path.absolute().parents if os.access(folder, os.F_OK))
        if not _is_writable(path, nearest):
            yield f"expert_placement_path {path} {fix}"


def _is_writable(path: Path, folder: Path) -> bool:
    return not path.is_dir() and folder.is_dir() and os.access(folder, os.W_OK)


def _fine_grained_problems(config: VllmConfig, options: ParallelOptions) -> Iterator[str]:
    model = config.model_config
    parallel = config.parallel_config
    text = model.hf_text_config
    head_size = getattr(text, "v_head_dim", None) or model.get_head_size()
    widths = {
        "lmhead": -(-model.get_vocab_size() // 64) * 64,
        "oproj": getattr(text, "num_attention_heads", 0) * head_size,
        "mlp": getattr(text, "intermediate_size", 0),
    }
    for part, size in options.finegrained_tp_config.sizes.items():
        name = f"{part}_tensor_parallel_size {size}"
        if not model.is_moe or model.is_multimodal_model or model.runner_type != "generate":
            yield f"{name} is only for generative MoE models without multimodal inputs. Remove it."
        elif parallel.tensor_parallel_size > 1:
            yield (
                f"{name} would shard a layer that --tensor-parallel-size divides already. Remove "
                f"{part}_tensor_parallel_size."
            )
        elif parallel.data_parallel_size % size:
            yield f"{name} must divide --data-parallel-size {parallel.data_parallel_size}."
        elif widths[part] % size:
            yield f"{name} must divide the layer's width, {widths[part]}."
        elif part == "lmhead" and getattr(text, "tie_word_embeddings", False):
            yield f"{name} cannot shard an LM head that is tied to the embedding. Remove it."


def options_without_effect(config: VllmConfig, chip: Chip | None) -> Iterator[tuple[str, str]]:
    options = ParallelOptions.of(config)
    parallel = config.parallel_config
    model = config.model_config
    for name, value in _CUDA_TUNING.items():
        if attrgetter(name)(parallel) != value:
            yield f"--{name.replace('_', '-', 1 if '.' in name else -1)}", ""
    balancing = options.eplb_config
    has_tp = parallel.tensor_parallel_size > 1
    has_peers = has_tp or (model.is_moe and parallel.data_parallel_size > 1)
    names = "n_shared_experts", "shared_expert_intermediate_size"
    has_shared_experts = model.is_moe and any(
        getattr(model.hf_text_config, name, 0) for name in names
    )
    has_one_ep_rank = expert_ranks(config) == 1
    asks_to_balance = balancing.has_placement_by_layer or balancing.num_redundant_experts
    timing = {"expert_heat_collection_interval", "algorithm_execution_interval", "gate_eplb"}
    given = ParallelOptions.read(source_of(config)).eplb_config
    if given.dynamic_eplb and not balancing.dynamic_eplb:
        yield "dynamic_eplb", ' Experts do not move under eplb_config.mode "static".'
    if given.expert_map_path not in (None, balancing.expert_map_path):
        yield "expert_map_path", " expert_placement_path is also set, and takes precedence."
    if parallel.enable_expert_parallel and has_one_ep_rank:
        yield "--enable-expert-parallel", " It needs several TP or DP ranks."
    if asks_to_balance and has_one_ep_rank:
        yield "Expert balancing (eplb_config, DYNAMIC_EPLB)", f" {NO_EP}"
    if timing & balancing.model_fields_set and not balancing.counts_load:
        yield "The timing in eplb_config", " It needs dynamic_eplb or expert_map_record_path."
    if options.wants_a_recording and not balancing.expert_map_record_path:
        yield RECORD_VARIABLE, " Name a file in eplb_config.expert_map_record_path."
    if options.mlp_over_all_ranks and parallel.data_parallel_size == 1:
        yield MLP_VARIABLE, " It needs --data-parallel-size above 1."
    if has_tp and OLDEST_HEAD_KEY in given_keys(config):
        yield OLDEST_HEAD_KEY, " The TP ranks already shard the LM head."
    if options.enable_flashcomm1 and not has_tp:
        yield "FlashComm1", " It needs --tensor-parallel-size above 1."
    if options.enable_dbo and not (has_peers and can_use_dbo(model)):
        yield "Dual-batch overlap", " It needs a text-only MLA model and several TP or DP ranks."
    if options.enable_shared_expert_dp and not (has_shared_experts and has_tp):
        yield "enable_shared_expert_dp", " It needs a model with shared experts, and TP above 1."
    if options.multistream_overlap_shared_expert and not (has_shared_experts and chip):
        yield "multistream_overlap_shared_expert", " It needs shared experts and an Ascend chip."
    if parallel.all2all_backend != "allgather_reducescatter":
        yield "--all2all-backend", " Use moe_comm_method."
    if parallel.expert_placement_strategy != "linear":
        yield "--expert-placement-strategy", " Use eplb_config.expert_map_path."
