"""MC2: operators that send tokens to their experts and back without a host synchronization."""

from collections.abc import Callable
from typing import Any

import torch
import torch_npu
from torch import Tensor

from vllm_cann.backends.ascend import moe_quant
from vllm_cann.backends.ascend.context import AscendContext
from vllm_cann.hardware.devices import HCCL_BUFFER_MEGABYTES, hccl_buffer_megabytes
from vllm_cann.ops import QuantizedActivation
from vllm_cann.ops.moe import PackedExperts, Rows


def keep_default_buffers(groups: list[Any]) -> None:
    """Give these groups HCCL's default buffer size, not the larger one that MC2 needs."""
    if hccl_buffer_megabytes() > HCCL_BUFFER_MEGABYTES:
        for group in groups:
            options = group._get_backend(torch.device("npu")).options
            options.hccl_config |= {"hccl_buffer_size": HCCL_BUFFER_MEGABYTES}


class Mc2:
    """The `FusedDispatcher` on torch_npu's dispatch and combine operators."""

    def __init__(self, backend: AscendContext, group: Any) -> None:
        """`group` must not be used for anything else."""
        self._backend = backend
        chip = backend.chip
        name = group._get_backend(torch.device("npu")).get_hccl_comm_name(group.rank())
        self._takes_mask = chip.mc2 is not None and chip.mc2.takes_mask
        self._options = {
            "group_ep": name,
            "ep_world_size": group.size(),
            "ep_rank_id": group.rank(),
        }
        if self._takes_mask:
            self._options |= {"group_tp": name, "tp_world_size": 1, "tp_rank_id": 0}

    def __call__(
        self,
        x: Tensor,
        weights: Tensor,
        physical_ids: Tensor,
        is_real: Tensor,
        num_physical_experts: int,
        next_weights: PackedExperts,
        run: Callable[[Rows, Tensor], Tensor],
        shared: Tensor | None,
        needs_finite_padding: bool,
    ) -> Tensor:
        quantizes = moe_quant.takes_quantized_rows(next_weights)
        weights = weights.float().contiguous()
        options = self._options | {
            "expert_ids": physical_ids,
            "moe_expert_num": num_physical_experts,
        }
        options |= {"x_active_mask": is_real} if self._takes_mask else {}
        # The A2 needs the weights on the way out if HCCL works in two levels.
        early = {} if self._takes_mask else {"expert_scales": weights}
        rows, token_scales, origins, counts, from_ranks, from_tp, scales = (
            torch_npu.npu_moe_distribute_dispatch_v2(
                x.contiguous(),
                quant_mode=2 * quantizes,
                expert_token_nums_type=1,
                **early,
                **options,
            )
        )
        options |= (
            {"tp_send_counts": from_tp, "shared_expert_x": shared} if self._takes_mask else {}
        )
        total: Tensor = torch_npu.npu_moe_distribute_combine_v2(
            expand_x=run(QuantizedActivation(rows, token_scales) if quantizes else rows, counts),
            assist_info_for_combine=origins,
            ep_send_counts=from_ranks,
            expert_scales=weights,
            expand_scales=scales,
            **options,
        )
        if not self._takes_mask:
            return total if shared is None else total + shared
        if not needs_finite_padding:
            return total
        # The operator leaves masked rows uninitialized.
        is_padding = self._backend.once_a_pass(torch.logical_not, is_real)
        return total.masked_fill_(is_padding[:, None], 0)
