"""Which experts a rank holds, and where each token finds its own."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.models.utils import extract_layer_index

from vllm_cann.device import current_backend
from vllm_cann.distributed.dp_sync import LANES
from vllm_cann.distributed.parallel_state import ParallelState, get_parallel_state
from vllm_cann.eplb.expert_map import Placement
from vllm_cann.errors import LaunchError
from vllm_cann.moe.method import MoEMethod, slots_of


def slot_table(placement: Placement) -> NDArray[np.int32]:
    """[lane, expert]: a slot with that expert. The last lane, for padding, leads past all slots."""
    by_expert = placement.ravel().argsort(kind="stable")
    copies = np.bincount(placement.ravel())
    turns = (np.arange(LANES)[:, None] + np.arange(len(copies))) % copies
    nowhere = np.full((1, len(copies)), placement.size)
    return np.array([*by_expert[copies.cumsum() - copies + turns], *nowhere], dtype=np.int32)


class PlacedExperts(RoutedExperts):
    """Any expert may lie in any slot, and in several. Without expert parallelism there is one
    row of slots, of which every rank holds a slice."""

    placement: Placement  # [ranks, slots]: the expert in each
    held: list[int]  # the expert in each of this rank's slots

    def __init__(self, name: str, dtype: torch.dtype, moe: Any, *args: Any, **kwargs: Any) -> None:
        layout = get_parallel_state()
        assert layout is not None
        self.number, self._rank = _number_of(name, layout), moe.ep_rank
        placement = np.arange(moe.num_logical_experts)[None]
        if layout.placement is not None:
            placement = layout.placement[self.number]
            if placement.max() + 1 != moe.num_logical_experts:
                raise LaunchError(
                    f"{name} has {moe.num_logical_experts} experts, and config.json says "
                    f"{placement.max() + 1}. Remove --enable-expert-parallel."
                )
        moe.num_local_experts = self._slot_count = placement.shape[1]
        super().__init__(name, dtype, moe, *args, **kwargs)
        shape, device = (LANES + 1, moe.num_logical_experts), current_backend().device
        self.table = torch.empty(shape, dtype=torch.int32, device=device)
        self.adopt(placement)

    @property
    def method(self) -> MoEMethod:
        assert isinstance(self.quant_method, MoEMethod)
        return self.quant_method

    @property
    def own_slots(self) -> range:
        return range(self._rank * self._slot_count, (self._rank + 1) * self._slot_count)

    def adopt(self, placement: Placement) -> None:
        """In place, so that graphs follow."""
        self.placement, self.held = placement, placement[self._rank].tolist()
        current_backend().upload(torch.from_numpy(slot_table(placement)), self.table)

    def update_expert_map_info(self) -> None:
        super().update_expert_map_info()
        self.local_num_experts = self._slot_count

    def weight_loader(  # type: ignore[override]
        self,
        param: Any,
        loaded_weight: Tensor,
        weight_name: str,
        shard_id: str,
        expert_id: int,
        return_success: bool = False,
    ) -> bool | None:
        slots = slots_of(self, expert_id)
        for slot in slots:
            self._loading_slot = slot
            super().weight_loader(param, loaded_weight, weight_name, shard_id, expert_id, False)
        return bool(slots) if return_success else None

    def _map_global_expert_id_to_local_expert_id(self, expert_id: int) -> int:
        return self._loading_slot


def _number_of(name: str, layout: ParallelState) -> int:
    """Its place in an expert map, which does not count dense layers."""
    if not layout.options.eplb_config.has_placement_by_layer:
        return 0
    index = extract_layer_index(name)
    if index >= layout.config.model_config.get_total_num_hidden_layers():
        return 0  # a drafter's, which starts as the first layer does and never moves
    if index not in layout.moe_layers:
        raise LaunchError(
            f"config.json does not show that {name} has experts, so no expert map can name it. "
            "Remove eplb_config."
        )
    return layout.moe_layers.index(index)
