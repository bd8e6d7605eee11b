"""Expert placement: which logical experts a rank stores, and the logical-to-physical map."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.models.utils import extract_layer_index

from vllm_cann.device import current_backend
from vllm_cann.distributed.dp_sync import REPLICA_PERIOD
from vllm_cann.distributed.parallel_state import ParallelState, get_parallel_state
from vllm_cann.eplb.expert_map import Placement
from vllm_cann.errors import LaunchError
from vllm_cann.moe.method import MoEMethod, slots_of


def slot_table(placement: Placement) -> NDArray[np.int32]:
    """The logical-to-physical map, [replica index, logical expert].

    Successive rows cycle through an expert's replicas. The last row is for padding tokens, and has
    an id beyond all physical experts.
    """
    by_expert = placement.ravel().argsort(kind="stable")
    replicas = np.bincount(placement.ravel())
    replica_index = (np.arange(REPLICA_PERIOD)[:, None] + np.arange(len(replicas))) % replicas
    padding_row = np.full((1, len(replicas)), placement.size)
    return np.array(
        [*by_expert[replicas.cumsum() - replicas + replica_index], *padding_row], dtype=np.int32
    )


class PlacedExperts(RoutedExperts):
    """Routed experts with any placement: a logical expert may have several replicas, on any ranks.

    Without expert parallelism the placement has one row, and every rank stores a shard of each
    expert.
    """

    placement: Placement  # [ranks, physical experts per rank]: the logical expert of each
    held: list[int]  # this rank's row of `placement`
    is_identity: bool  # physical ids equal logical ids, and neither EPLB nor a map can change that

    def __init__(self, name: str, dtype: torch.dtype, moe: Any, *args: Any, **kwargs: Any) -> None:
        parallel_state = get_parallel_state()
        assert parallel_state is not None
        self.number = _moe_layer_index(name, parallel_state)
        self._rank = moe.ep_rank
        self._all_layers = parallel_state.config.compilation_config.static_forward_context
        placement = np.arange(moe.num_logical_experts)[None]
        if parallel_state.placement is not None:
            placement = parallel_state.placement[self.number]
            if placement.max() + 1 != moe.num_logical_experts:
                raise LaunchError(
                    f"{name} has {moe.num_logical_experts} experts, and config.json says "
                    f"{placement.max() + 1}. Remove --enable-expert-parallel."
                )
        is_in_order = np.array_equal(placement.ravel(), np.arange(moe.num_logical_experts))
        is_fixed = not parallel_state.options.eplb_config.has_placement_by_layer
        self.is_identity = is_in_order and is_fixed
        moe.num_local_experts = self._slot_count = placement.shape[1]
        super().__init__(name, dtype, moe, *args, **kwargs)
        shape = (REPLICA_PERIOD + 1, moe.num_logical_experts)
        device = current_backend().device
        self.table = torch.empty(shape, dtype=torch.int32, device=device)
        self.adopt(placement)

    @property
    def method(self) -> MoEMethod:
        assert isinstance(self.quant_method, MoEMethod)
        return self.quant_method

    @property
    def own_slots(self) -> range:
        return range(self._rank * self._slot_count, (self._rank + 1) * self._slot_count)

    @cached_property
    def needs_finite_padding(self) -> bool:
        """Whether a NaN in a padding token's result could reach a request.

        Padding may be stored in block 0. Full attention never reads that block for a request, but
        a sliding window or a Mamba layer may. Ask only after the draft model has been loaded.
        """
        return any(
            isinstance(layer, MambaBase) or getattr(layer, "sliding_window", None)
            for layer in self._all_layers.values()
        )

    def adopt(self, placement: Placement) -> None:
        """Switch to `placement`. The table is updated in place, so graphs stay valid."""
        self.placement = placement
        self.held = placement[self._rank].tolist()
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


def _moe_layer_index(name: str, parallel_state: ParallelState) -> int:
    """The layer's index in an expert map, which counts only MoE layers."""
    if not parallel_state.options.eplb_config.has_placement_by_layer:
        return 0
    index = extract_layer_index(name)
    if index >= parallel_state.config.model_config.get_total_num_hidden_layers():
        return 0  # a draft model's layer takes the first layer's initial placement, and never moves
    if index not in parallel_state.moe_layers:
        raise LaunchError(
            f"config.json does not show that {name} has experts, so no expert map can name it. "
            "Remove eplb_config."
        )
    return parallel_state.moe_layers.index(index)
