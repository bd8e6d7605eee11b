"""This worker's process groups, and the parallel features that are in effect."""

import zlib
from functools import cached_property

import torch
import torch.distributed as dist
from vllm import distributed
from vllm.config import VllmConfig
from vllm.distributed import GroupCoordinator
from vllm.logger import init_logger
from vllm.utils.math_utils import cdiv

from vllm_cann.config import Settings
from vllm_cann.config.expert_placement import expert_ranks, first_placement, moe_layers
from vllm_cann.config.parallel import ParallelOptions, can_use_dbo
from vllm_cann.device import current_backend
from vllm_cann.distributed.comm_group import CommGroup
from vllm_cann.errors import LaunchError
from vllm_cann.hardware.devices import hccl_buffer_megabytes
from vllm_cann.moe.comm_method import MoECommMethod, MoECommSelector
from vllm_cann.ops.moe import FusedDispatcher

logger = init_logger("vllm.cann")

_current: "ParallelState | None" = None


class ParallelState:
    """A worker's TP, DP and EP groups and parallel options. All ranks must construct it at the same
    time, because it creates process groups."""

    def __init__(self, config: VllmConfig) -> None:
        self.config = config
        self.options = ParallelOptions.of(config)
        parallel = config.parallel_config
        model = config.model_config
        options = self.options
        self.tp = CommGroup(distributed.get_tp_group().device_group)
        self.dp = CommGroup(distributed.get_dp_group().device_group)
        self.uses_flashcomm = options.enable_flashcomm1 and self.tp.size > 1
        self.replicates_shared_experts = options.enable_shared_expert_dp and self.tp.size > 1
        spans_ranks = parallel.enable_expert_parallel or self.dp.size > 1
        # If false, vLLM's own MoE layer runs, and ends with an all-reduce.
        self.owns_moe_comm = model.is_moe and (
            spans_ranks
            or self.uses_flashcomm
            or self.replicates_shared_experts
            or options.multistream_overlap_shared_expert
        )
        has_collectives = self.tp.size > 1 or self.dp.size > 1
        self.uses_dbo = options.enable_dbo and has_collectives and can_use_dbo(model)
        self.moe_layers = moe_layers(model)
        self.placement = first_placement(config, options) if expert_ranks(config) > 1 else None
        self._require_same_options()
        self.moe_comm_selector = selector = self._build_comm_selector()
        sizes = options.finegrained_tp_config.sizes
        groups = {size: _neighbours_in_dp(size) for size in sorted({*sizes.values()})}
        # The group of each layer kind that uses fine-grained TP.
        self.regrouped = {part: groups[size] for part, size in sizes.items()}
        self.fused_dispatcher: FusedDispatcher | None = None
        if selector.mc2_capacity < selector.mc2_share * self.tp.size:
            logger.warning(
                "With this HCCL_BUFFSIZE, MC2 serves only steps of up to %d tokens, and larger "
                "graphs are slower. Set it to %d.",
                selector.mc2_capacity,
                cdiv(selector.mc2_bytes(selector.mc2_share), 2**20),
            )
        if selector.mc2_capacity:
            group = distributed.get_ep_group().make_sibling_device_group("mc2")
            others = [distributed.get_tp_group(), distributed.get_dp_group(), *groups.values()]
            others += distributed.get_ep_group(), distributed.get_pp_group()
            self.fused_dispatcher = current_backend().moe.fused_dispatcher(
                group, [g.device_group for g in others]
            )

    @cached_property
    def ep(self) -> CommGroup:
        """The expert-parallel group, which spans the TP and DP ranks."""
        return CommGroup(distributed.get_ep_group().device_group)

    def _build_comm_selector(self) -> MoECommSelector:
        config = self.config
        forced = self.options.moe_comm_method
        sizes = [config.scheduler_config.max_num_seqs * (1 + config.num_speculative_tokens)]
        if (compilation := config.compilation_config).cudagraph_mode.mixed_mode():
            sizes += compilation.prefill_cudagraph_capture_token_sizes or []
        is_pangu = config.model_config.architecture == "PanguProMoEForCausalLM"
        return MoECommSelector(
            chip=Settings.from_environment().chip,
            expert_ranks=expert_ranks(config),
            tensor_ranks=self.tp.size,
            slots=0 if self.placement is None else self.placement.shape[2],
            hidden_size=config.model_config.get_hidden_size(),
            largest_graph=max(sizes),
            top_k=getattr(config.model_config.hf_text_config, "num_experts_per_tok", None) or 16,
            buffer_bytes=hccl_buffer_megabytes() * 2**20,
            needs_every_token=is_pangu or config.lora_config is not None,
            forced=None if forced == "auto" else MoECommMethod(forced),
        )

    def _require_same_options(self) -> None:
        """Refuse ranks with different options, which would deadlock in their collectives."""
        world = distributed.get_world_group()
        config = self.config
        if world.world_size == 1:
            return
        compilation = config.compilation_config
        limits = config.scheduler_config
        options = self.options
        eplb = self.options.eplb_config
        facts = {n: getattr(g, n) for g in (options, eplb) for n in type(g).model_fields}
        del facts["eplb_config"]
        facts |= {
            "finegrained_tp_config": options.finegrained_tp_config.sizes,
            "expert_map_path": self.placement is not None and self.placement.tolist(),
            "expert_map_record_path": bool(eplb.expert_map_record_path),
            "expert_placement_path": bool(eplb.expert_placement_path),
            "--enable-expert-parallel": config.parallel_config.enable_expert_parallel,
            "HCCL_BUFFSIZE": hccl_buffer_megabytes(),
            "--dtype": config.model_config.dtype,
            "--max-num-seqs": limits.max_num_seqs,
            "--max-num-batched-tokens": limits.max_num_batched_tokens,
            "graph mode and sizes": (
                compilation.cudagraph_mode,
                compilation.decode_cudagraph_capture_request_sizes,
                compilation.prefill_cudagraph_capture_token_sizes,
            ),
        }
        names = sorted(facts)
        own = torch.tensor([zlib.crc32(repr(facts[name]).encode()) for name in names], device="cpu")
        everyone = own.new_empty(world.world_size * len(names))
        dist.all_gather_single(everyone, own, group=world.cpu_group)
        if differences := (everyone.view(-1, len(names)) != own).nonzero().tolist():
            rank, at = differences[0]
            raise LaunchError(
                f"Ranks {world.rank} and {rank} differ in {names[at]}. Start every node with the "
                "same flags, variables and files."
            )


def _neighbours_in_dp(size: int) -> GroupCoordinator:
    data = distributed.get_dp_group()
    if size == data.world_size:
        return data
    ranks = torch.tensor(data.group_ranks, device="cpu").view(-1, size).tolist()
    backend = dist.get_backend(data.device_group)
    return distributed.init_model_parallel_group(ranks, data.local_rank, backend, group_name="part")


def init_parallel_state(config: VllmConfig) -> ParallelState:
    global _current
    _current = ParallelState(config)
    return _current


def destroy_parallel_state() -> None:
    global _current
    _current = None


def get_parallel_state() -> ParallelState | None:
    """Return the worker's state, or None outside a worker."""
    return _current
