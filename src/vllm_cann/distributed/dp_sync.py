"""The state that DP ranks synchronize before a step, and each forward pass's metadata."""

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

KEY = "vllm_cann"  # of the `ForwardMetadata` in the forward context
# For dense models: with fewer tokens, FlashComm1 costs more than it saves.
_FLASHCOMM_ABOVE_TOKENS = 1000
# Tokens go to an expert's replicas in turn, with this period, which 1 to 6 replicas all divide.
REPLICA_PERIOD = 60


class DPSyncState(NamedTuple):
    """One DP rank's needs for one step. All ranks then act on each field's maximum."""

    tokens: int
    has_prefill: int = False
    is_unsplit: int = True  # if false, the next two fields give the sizes of the ubatches
    first_ubatch_tokens: int = 0
    second_ubatch_tokens: int = 0
    sampled_rows: int = 0  # used when the LM head is sharded across DP ranks
    scoring_rounds: int = 0  # LM head calls for prompt logprobs
    drafter_tokens: int = 0  # tokens in the draft model's first forward pass
    drafting: int = 0  # requests that get draft tokens
    has_lora: int = False
    lacks_weights: int = False
    update_tag: int = 0  # equal on ranks that have had the same weight updates
    negated_update_tag: int = 0  # its maximum gives the minimum of `update_tag`

    def all_reduced(self) -> "DPSyncState":
        """Return each field's maximum over the DP ranks."""
        if (data := get_dp_group()).world_size == 1:
            return self
        values = torch.tensor(self, dtype=torch.int32, device="cpu")
        dist.all_reduce(values, dist.ReduceOp.MAX, data.cpu_group)
        return DPSyncState(*values.tolist())


@dataclass(frozen=True)
class ForwardMetadata:
    """What the layers need to know about one forward pass, over a batch or a ubatch."""

    tokens: int  # including a graph's padding
    most_tokens: int  # the maximum over the DP ranks
    method: MoECommMethod
    uses_flashcomm: bool
    splits: bool  # each TP rank routes only its shard of the tokens
    is_recorded: bool  # the forward pass runs in a graph
    spreads_evenly: bool  # in a profile run, tokens go to all experts equally
    # int32, for each token that this rank routes: its row in a layer's logical-to-physical expert
    # map, which selects the replica. Row `REPLICA_PERIOD` is for padding and leads to no expert.
    replica_indices: Tensor
    is_real: Tensor  # bool, for the same tokens: false for padding. Only MC2 reads it


def get_forward_metadata() -> ForwardMetadata | None:
    is_running = is_forward_context_available()
    return get_forward_context().additional_kwargs.get(KEY) if is_running else None


class ForwardMetadataBuilder:
    """The builder of `ForwardMetadata`. Its buffers have fixed addresses, so a replayed graph reads
    the current step's values."""

    spreads_evenly = False

    def __init__(self, state: ParallelState, allows_flashcomm: bool = True) -> None:
        self._state = state
        self._ops = current_backend()
        self._allows_flashcomm = allows_flashcomm
        rows = state.config.scheduler_config.max_num_batched_tokens * state.owns_moe_comm
        self._replica_indices = torch.zeros(rows, dtype=torch.int32, device=self._ops.device)
        self._is_real = torch.zeros(rows, dtype=torch.bool, device=self._ops.device)
        self._uploaded: object = None
        self._last: tuple[object, ForwardMetadata] | None = None

    def plan(self, real: int, tokens: int, most_tokens: int, is_recorded: bool) -> ForwardMetadata:
        """The metadata for `tokens` tokens, of which all but the first `real` are padding."""
        key = real, tokens, most_tokens, is_recorded, self.spreads_evenly
        if self._last is None or self._last[0] != key:  # a steady step has that of the last one
            self._last = key, self._build(real, tokens, most_tokens, is_recorded)
        return self._last[1]

    def _build(
        self, real: int, tokens: int, most_tokens: int, is_recorded: bool
    ) -> ForwardMetadata:
        state = self._state
        tp = state.tp
        method = state.moe_comm_selector.method(most_tokens)
        is_worthwhile = state.config.model_config.is_moe or tokens > _FLASHCOMM_ABOVE_TOKENS
        uses_flashcomm = state.uses_flashcomm and self._allows_flashcomm and is_worthwhile
        splits = uses_flashcomm or method is not MoECommMethod.ALL_GATHER
        rows = most_tokens
        if splits:
            share = tp.share_size(tokens)
            real = max(0, min(share, real - tp.rank * share))
            rows = share if method is MoECommMethod.ALL_TO_ALL else tp.share_size(most_tokens)
        if state.owns_moe_comm:
            self._upload(real, rows, method, state.ep.rank if splits else state.dp.rank)
        return ForwardMetadata(
            tokens=tokens,
            most_tokens=most_tokens,
            method=method,
            uses_flashcomm=uses_flashcomm,
            splits=splits,
            is_recorded=is_recorded,
            spreads_evenly=self.spreads_evenly,
            replica_indices=self._replica_indices[:rows],
            is_real=self._is_real[:rows],
        )

    def _upload(self, real: int, rows: int, method: MoECommMethod, first_replica: int) -> None:
        if self._uploaded == (real, rows, method):
            return
        self._uploaded = real, rows, method
        replica_indices = (np.arange(rows, dtype=np.int32) + first_replica) % REPLICA_PERIOD
        if method is MoECommMethod.MC2:  # MC2 needs valid expert ids, and masks the padding
            self._ops.upload(torch.arange(rows, device="cpu") < real, self._is_real[:rows])
        else:
            replica_indices[real:] = REPLICA_PERIOD
        self._ops.upload(torch.from_numpy(replica_indices), self._replica_indices[:rows])
