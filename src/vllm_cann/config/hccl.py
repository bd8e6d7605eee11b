"""Refuses the parallel layouts that a chip's HCCL cannot serve, and warns of doubtful ones."""

import os
from collections.abc import Iterator

from vllm.config import VllmConfig

from vllm_cann.config.expert_placement import expert_ranks
from vllm_cann.config.network import is_placed_by_ray
from vllm_cann.config.parallel import ParallelOptions
from vllm_cann.hardware import Chip


def uses_aiv(chip: Chip) -> bool:
    """Whether HCCL runs its collectives on the vector cores."""
    return chip.hccl.has_aiv and os.environ.get("HCCL_OP_EXPANSION_MODE") == "AIV"


def layers_use_collectives(config: VllmConfig) -> bool:
    return config.parallel_config.tensor_parallel_size > 1 or _dp_ranks_communicate(config)


def problems(config: VllmConfig, chip: Chip | None) -> Iterator[str]:
    if chip is None:
        return
    parallel = config.parallel_config
    nodes = parallel.nnodes if _dp_ranks_communicate(config) else parallel.nnodes_within_dp
    if nodes > 1 and not chip.hccl.spans_hosts:
        yield (
            f"HCCL on the {chip} works only within one host, but this model's ranks span {nodes} "
            "nodes. Remove --nnodes, and run a server on each node."
        )
    most = chip.hccl.max_all_to_all_ranks
    for option, ranks in _all_to_all_groups(config):
        if most and ranks > most:
            yield (
                f"{option} needs an all-to-all of {ranks} ranks, but HCCL on the {chip} reaches "
                f"only {most}. Remove it, or use fewer ranks."
            )


def remarks(config: VllmConfig, chip: Chip | None) -> Iterator[str]:
    if chip is None:
        return
    parallel = config.parallel_config
    options = ParallelOptions.of(config)
    # Several launches may share a host, and Ray has not placed its ranks yet.
    has_other_launches = parallel.data_parallel_size_local < parallel.data_parallel_size
    may_span_hosts = _dp_ranks_communicate(config) and has_other_launches
    may_span_hosts |= is_placed_by_ray(parallel) and parallel.world_size > 1
    if may_span_hosts and not chip.hccl.spans_hosts:
        yield f"HCCL on the {chip} works only within one host. Keep all ranks on this one."
    if parallel.pipeline_parallel_size > 1 and not chip.hccl.is_send_certain:
        yield (
            f"Pipeline parallelism needs HCCL's send and receive, and HCCL's documentation both "
            f"lists and denies them for the {chip}. If they fail, use --tensor-parallel-size."
        )
    overlaps = options.enable_dbo or options.multistream_overlap_shared_expert
    if overlaps and uses_aiv(chip) and layers_use_collectives(config):
        yield (
            "HCCL_OP_EXPANSION_MODE=AIV does not support groups that communicate at the same time, "
            "as they may with dual-batch overlap or multistream_overlap_shared_expert. If ranks "
            "hang or give wrong results, unset the variable."
        )


def _dp_ranks_communicate(config: VllmConfig) -> bool:
    return config.model_config.is_moe and config.parallel_config.data_parallel_size > 1


def _all_to_all_groups(config: VllmConfig) -> Iterator[tuple[str, int]]:
    """Each given option that needs an all-to-all, and the size of its group."""
    options = ParallelOptions.of(config)
    if options.moe_comm_method == "all_to_all":
        yield "moe_comm_method all_to_all", expert_ranks(config)
    if options.eplb_config.dynamic_eplb:
        yield "Moving experts (dynamic_eplb, --enable-eplb)", expert_ranks(config)
    for part, size in options.finegrained_tp_config.sizes.items():
        if part != "mlp":
            yield f"{part}_tensor_parallel_size", size
