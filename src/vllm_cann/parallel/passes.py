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
from vllm_cann.parallel.layout import Layout
from vllm_cann.parallel.methods import Method

KEY = "vllm_cann"  # in the forward context
SCATTER_ABOVE_TOKENS = 1000  # in a dense model; below, two collectives cost more than they save
LANES = 60  # tokens take an expert's copies in turn, and this many turns divide among 1 to 6


class Needs(NamedTuple):
    """Of one DP rank for one step. Each field's maximum is what all ranks then do."""

    tokens: int
    has_prefill: int = False
    stays_whole: int = True  # or else, the tokens of its halves
    first_half: int = 0
    second_half: int = 0
    sampled_rows: int = 0  # where ranks share the output head
    scoring_rounds: int = 0
    drafter_tokens: int = 0  # in a drafter's first pass
    drafting: int = 0  # requests that get drafts
    lacks_weights: int = False
    update_tag: int = 0  # equal on ranks that have had the same weight updates
    negated_update_tag: int = 0  # for the least of them

    def of_all_ranks(self) -> "Needs":
        if (data := get_dp_group()).world_size == 1:
            return self
        needs = torch.tensor(self, dtype=torch.int32, device="cpu")
        dist.all_reduce(needs, dist.ReduceOp.MAX, data.cpu_group)
        return Needs(*needs.tolist())


@dataclass(frozen=True)
class Pass:
    """One run of the model: on a batch, or on half of it."""

    tokens: int  # with a graph's padding
    most_tokens: int  # of any DP rank
    method: Method
    scatters: bool  # FlashComm1
    splits: bool  # each TP rank routes only its share of the tokens
    is_recorded: bool
    spreads_evenly: bool  # to measure memory, tokens go to all experts alike
    lanes: Tensor  # int32, for each row that this rank routes: its row in a layer's table of slots
    is_real: Tensor  # bool, likewise


def current_pass() -> Pass | None:
    is_running = is_forward_context_available()
    return get_forward_context().additional_kwargs.get(KEY) if is_running else None


class PassPlanner:
    """Its buffers have fixed addresses, so graphs read each step's."""

    spreads_evenly = False

    def __init__(self, layout: Layout, may_scatter: bool = True) -> None:
        self._layout, self._ops, self._may_scatter = layout, current_backend(), may_scatter
        rows = layout.config.scheduler_config.max_num_batched_tokens * layout.mixes_itself
        self._lanes = torch.zeros(rows, dtype=torch.int32, device=self._ops.device)
        self._is_real = torch.zeros(rows, dtype=torch.bool, device=self._ops.device)
        self._staged: object = None

    def plan(self, real: int, tokens: int, most_tokens: int, is_recorded: bool) -> Pass:
        """For a pass over `tokens`, of which the first `real` are no padding."""
        layout, tensor = self._layout, self._layout.tensor
        method = layout.rule.method(most_tokens)
        is_worthwhile = layout.config.model_config.is_moe or tokens > SCATTER_ABOVE_TOKENS
        scatters = layout.scatters and self._may_scatter and is_worthwhile
        splits = scatters or method is not Method.ALL_GATHER
        rows = most_tokens
        if splits:
            share = tensor.share_size(tokens)
            real = max(0, min(share, real - tensor.rank * share))
            rows = share if method is Method.ALL_TO_ALL else tensor.share_size(most_tokens)
        if layout.mixes_itself:
            self._stage(real, rows, method, layout.experts.rank if splits else layout.data.rank)
        return Pass(
            *(tokens, most_tokens, method, scatters, splits, is_recorded, self.spreads_evenly),
            *(self._lanes[:rows], self._is_real[:rows]),
        )

    def _stage(self, real: int, rows: int, method: Method, first_lane: int) -> None:
        if self._staged == (real, rows, method):
            return
        self._staged = real, rows, method
        lanes = (np.arange(rows, dtype=np.int32) + first_lane) % LANES
        if method is Method.MC2:  # it takes only experts that exist, and a mask
            self._ops.upload(torch.arange(rows, device="cpu") < real, self._is_real[:rows])
        else:
            lanes[real:] = LANES
        self._ops.upload(torch.from_numpy(lanes), self._lanes[:rows])
