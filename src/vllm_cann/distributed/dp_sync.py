"""What the ranks agree on before a step, and what the layers are told of it."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from vllm.distributed import get_dp_group
from vllm.forward_context import get_forward_context, is_forward_context_available

from vllm_cann.device import current_backend
from vllm_cann.distributed.parallel_state import ParallelState
from vllm_cann.moe.comm_method import MoECommMethod

KEY = "vllm_cann"  # in the forward context
SCATTER_ABOVE_TOKENS = 1000  # in a dense model; below, two collectives cost more than they save
LANES = 60  # tokens take an expert's copies in turn, and this many turns divide among 1 to 6


class DPSyncState(NamedTuple):
    """Of one DP rank for one step. Each field's maximum is what all ranks then do."""

    tokens: int
    has_prefill: int = False
    is_unsplit: int = True  # or else, the tokens of its halves
    first_ubatch_tokens: int = 0
    second_ubatch_tokens: int = 0
    sampled_rows: int = 0  # where ranks share the output head
    scoring_rounds: int = 0
    drafter_tokens: int = 0  # in a drafter's first pass
    drafting: int = 0  # requests that get drafts
    lacks_weights: int = False
    update_tag: int = 0  # equal on ranks that have had the same weight updates
    negated_update_tag: int = 0  # for the least of them

    def all_reduced(self) -> "DPSyncState":
        if (data := get_dp_group()).world_size == 1:
            return self
        needs = torch.tensor(self, dtype=torch.int32, device="cpu")
        dist.all_reduce(needs, dist.ReduceOp.MAX, data.cpu_group)
        return DPSyncState(*needs.tolist())


@dataclass(frozen=True)
class ForwardMetadata:
    """One run of the model: on a batch, or on half of it."""

    tokens: int  # with a graph's padding
    most_tokens: int  # of any DP rank
    method: MoECommMethod
    uses_flashcomm: bool  # FlashComm1
    splits: bool  # each TP rank routes only its share of the tokens
    is_recorded: bool
    spreads_evenly: bool  # to measure memory, tokens go to all experts alike
    lanes: Tensor  # int32, for each row that this rank routes: its row in a layer's table of slots
    is_real: Tensor  # bool, likewise


def get_forward_metadata() -> ForwardMetadata | None:
    is_running = is_forward_context_available()
    return get_forward_context().additional_kwargs.get(KEY) if is_running else None


class ForwardMetadataBuilder:
    """Its buffers have fixed addresses, so graphs read each step's."""

    spreads_evenly = False

    def __init__(self, layout: ParallelState, may_scatter: bool = True) -> None:
        self._layout, self._ops, self._may_scatter = layout, current_backend(), may_scatter
        rows = layout.config.scheduler_config.max_num_batched_tokens * layout.owns_moe_comm
        self._lanes = torch.zeros(rows, dtype=torch.int32, device=self._ops.device)
        self._is_real = torch.zeros(rows, dtype=torch.bool, device=self._ops.device)
        self._staged: object = None

    def plan(self, real: int, tokens: int, most_tokens: int, is_recorded: bool) -> ForwardMetadata:
        """For a pass over `tokens`, of which the first `real` are no padding."""
        layout, tensor = self._layout, self._layout.tp
        method = layout.moe_comm_selector.method(most_tokens)
        is_worthwhile = layout.config.model_config.is_moe or tokens > SCATTER_ABOVE_TOKENS
        uses_flashcomm = layout.uses_flashcomm and self._may_scatter and is_worthwhile
        splits = uses_flashcomm or method is not MoECommMethod.ALL_GATHER
        rows = most_tokens
        if splits:
            share = tensor.share_size(tokens)
            real = max(0, min(share, real - tensor.rank * share))
            rows = share if method is MoECommMethod.ALL_TO_ALL else tensor.share_size(most_tokens)
        if layout.owns_moe_comm:
            self._stage(real, rows, method, layout.ep.rank if splits else layout.dp.rank)
        return ForwardMetadata(
            *(
                tokens,
                most_tokens,
                method,
                uses_flashcomm,
                splits,
                is_recorded,
                self.spreads_evenly,
            ),
            *(self._lanes[:rows], self._is_real[:rows]),
        )

    def _stage(self, real: int, rows: int, method: MoECommMethod, first_lane: int) -> None:
        if self._staged == (real, rows, method):
            return
        self._staged = real, rows, method
        lanes = (np.arange(rows, dtype=np.int32) + first_lane) % LANES
        if method is MoECommMethod.MC2:  # it takes only experts that exist, and a mask
            self._ops.upload(torch.arange(rows, device="cpu") < real, self._is_real[:rows])
        else:
            lanes[real:] = LANES
        self._ops.upload(torch.from_numpy(lanes), self._lanes[:rows])
