"""Moving Mamba states between blocks as their requests grow."""

import numpy as np
from torch import Tensor
from vllm.v1.core.sched.output import SchedulerOutput

from vllm_cann.device import current_backend
from vllm_cann.kv_cache.mamba import clear_and_copy
from vllm_cann.model_runner.request_state import InputBatch, RequestState


def move_mamba_states(
    states: list[Tensor], step: SchedulerOutput, batch: InputBatch, requests: RequestState
) -> None:
    """Copy each request's state to the block of its last token, where the kernels update it.

    The source block is left unchanged, because the prefix cache may keep it.
    """
    if not states:
        return
    computed = batch.seq_lens - np.diff(batch.query_start_loc)
    moves = []
    for group, table in zip(requests.groups, requests.block_tables, strict=True):
        if group.is_mamba:
            block_indices = np.stack([computed - 1, batch.seq_lens - 1]) // group.block_size
            moves.append(table[batch.req_indices, block_indices] * (block_indices >= 0))
    sources, targets = np.concatenate(moves, 1)
    # Also clear new attention blocks: bytes that a Mamba state left there may read as NaN.
    cleared = [*targets[sources == 0].tolist(), *(step.new_block_ids_to_zero or ())]
    moved = (sources != 0) & (sources != targets)
    clear_and_copy(current_backend(), states, cleared, sources[moved], targets[moved])
