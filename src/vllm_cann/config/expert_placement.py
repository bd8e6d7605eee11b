"""The initial placement of a model's experts on ranks, computed from the configuration."""

import numpy as np
from vllm.config import ModelConfig, VllmConfig

from vllm_cann.config.parallel import ParallelOptions
from vllm_cann.eplb.expert_map import Placement, default_placement, read_map
from vllm_cann.errors import LaunchError


def expert_ranks(config: VllmConfig) -> int:
    """The number of ranks that share the experts. It is 1 without expert parallelism."""
    parallel = config.parallel_config
    is_on = parallel.enable_expert_parallel and config.model_config.is_moe
    return parallel.tensor_parallel_size * parallel.data_parallel_size if is_on else 1


def moe_layers(model: ModelConfig) -> list[int]:
    """The indices of the MoE layers, from the keys that DeepSeek's and Qwen's configs use."""
    text = model.hf_text_config
    first, every, step, dense = (
        getattr(text, name, None) if model.is_moe else None
        for name in (
            "first_k_dense_replace",
            "moe_layer_freq",
            "decoder_sparse_step",
            "mlp_only_layers",
        )
    )
    return [
        layer
        for layer in range(first or 0, model.get_total_num_hidden_layers() * model.is_moe)
        if (every[layer] if isinstance(every, list) else layer % (every or 1) == 0)
        and (layer + 1) % (step or 1) == 0
        and layer not in (dense or ())
    ]


def first_placement(config: VllmConfig, options: ParallelOptions) -> Placement:
    """The logical expert in each slot, as [MoE layers, ranks, slots]."""
    experts = config.model_config.get_num_experts()
    ranks = expert_ranks(config)
    layers = len(moe_layers(config.model_config))
    balancing = options.eplb_config
    redundant = balancing.num_redundant_experts
    if (path := balancing.expert_map_path) is None:
        per_layer = default_placement(experts, ranks, redundant or -experts % ranks)
        return np.repeat(per_layer[None], max(1, layers), 0)
    placement = read_map(path, experts, ranks, layers)
    if redundant not in (0, placement[0].size - experts):
        raise LaunchError(
            f"{path} has {placement[0].size - experts} redundant experts, but "
            f"num_redundant_experts is {redundant}. Remove num_redundant_experts."
        )
    return placement


def sharded_state_problem(config: VllmConfig) -> str | None:
    """Why this model cannot be stored as one file for each TP rank, or None if it can."""
    is_spread = config.model_config.is_moe and config.parallel_config.data_parallel_size > 1
    is_mapped = ParallelOptions.of(config).eplb_config.has_placement_by_layer
    if not (is_spread or (is_mapped and expert_ranks(config) > 1)):
        return None
    return (
        "Sharded and tensorized files do not say which experts they hold, so an MoE model cannot "
        "use them with data parallelism or EPLB. Use the original checkpoint."
    )
