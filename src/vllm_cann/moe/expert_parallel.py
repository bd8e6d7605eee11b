"""An MoE layer whose tokens and experts are spread over several ranks.

Across TP ranks a result has one of two forms. A *part* is a partial sum with a row for every token.
A *share* is fully summed, but has only this rank's rows.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from vllm_cann.device import current_backend
from vllm_cann.distributed.comm_group import CommGroup, padded
from vllm_cann.distributed.dp_sync import ForwardMetadata
from vllm_cann.distributed.parallel_state import ParallelState
from vllm_cann.moe.comm_method import MoECommMethod
from vllm_cann.moe.token_dispatch import TOKEN_DISPATCHERS, mc2


def expert_parallel_forward(
    parallel_state: ParallelState,
    forward_metadata: ForwardMetadata,
    runner: Any,
    x: Tensor,
    logits: Tensor,
) -> Tensor:
    """The forward pass of vLLM's `MoERunner`. Under FlashComm1, `x` and the result are shares."""
    tp_group = parallel_state.tp
    shared = None
    finish_shared = None
    if runner.shared_experts is not None:
        mlp = runner.shared_experts._layer
        is_whole = parallel_state.replicates_shared_experts
        if forward_metadata.uses_flashcomm:
            rows = x if is_whole else tp_group.all_gather(x)[: forward_metadata.tokens]
        else:
            rows = tp_group.share_of(x) if is_whole else x
        # All-to-all is a graph break, and work on a second stream cannot continue across one.
        may_overlap = not (
            forward_metadata.is_recorded and forward_metadata.method is MoECommMethod.ALL_TO_ALL
        )
        if parallel_state.options.multistream_overlap_shared_expert and may_overlap:
            finish_shared = current_backend().on_side_stream(mlp, rows)
        else:
            shared = mlp(rows)
    if forward_metadata.splits and not forward_metadata.uses_flashcomm:
        x = tp_group.share_of(x)
        logits = logits if runner.gate else tp_group.share_of(logits)
    logits = runner.gate(x)[0] if runner.gate else logits
    is_share = parallel_state.replicates_shared_experts or tp_group.size == 1
    is_scaled = runner.routed_scaling_factor == 1
    addend = None
    if forward_metadata.method is MoECommMethod.MC2 and is_share and is_scaled:
        addend, shared = shared, None  # MC2's combine adds it, which saves a kernel
    routed = _routed(parallel_state, forward_metadata, runner, x, logits, addend)
    if finish_shared:
        shared = finish_shared()
    shared, routed = runner._maybe_apply_routed_scale_to_output(shared, routed)

    terms = [(routed, forward_metadata.splits), (shared, parallel_state.replicates_shared_experts)]
    share, part = (
        _sum([term for term, is_share in terms if term is not None and is_share == wanted])
        for wanted in (True, False)
    )
    return _combine_over_tp(tp_group, forward_metadata, share, part)


def _routed(
    parallel_state: ParallelState,
    forward_metadata: ForwardMetadata,
    runner: Any,
    x: Tensor,
    logits: Tensor,
    addend: Tensor | None,
) -> Tensor:
    layer = runner.routed_experts
    rows = padded(x, len(forward_metadata.replica_indices))
    weights, expert_ids = runner.router.select_experts(rows, padded(logits, len(rows)), torch.int32)
    if forward_metadata.spreads_evenly:
        round_robin = torch.arange(expert_ids.numel(), dtype=torch.int32, device="cpu").view_as(
            expert_ids
        )
        expert_ids = current_backend().to_device(round_robin % layer.table.shape[1], torch.int32)
    # Apply them before dispatch, which may not send the weights.
    if layer.apply_router_weight_on_input:
        rows = rows * weights.to(rows.dtype)
        weights = torch.ones_like(weights)
    # Placing also keeps padding from the experts. That pays only if DP ranks pad to the busiest
    # one, and MC2 masks its padding itself.
    drops_padding = parallel_state.dp.size > 1 and forward_metadata.method is not MoECommMethod.MC2
    physical_ids = expert_ids
    if drops_padding or not layer.is_identity:
        physical_ids = current_backend().moe.place(
            expert_ids, forward_metadata.replica_indices, layer.table, layer.is_identity
        )
    dispatch = TOKEN_DISPATCHERS[forward_metadata.method]
    if addend is not None:
        dispatch = partial(mc2, shared=padded(addend, len(rows)))
    return dispatch(parallel_state, forward_metadata, layer, rows, weights, physical_ids)[: len(x)]


def _sum(terms: list[Tensor]) -> Tensor | None:
    return sum(terms[1:], terms[0]) if terms else None


def _combine_over_tp(
    tp_group: CommGroup,
    forward_metadata: ForwardMetadata,
    share: Tensor | None,
    part: Tensor | None,
) -> Tensor:
    """Add a share and a part into the layer's output, with at most one collective."""
    if part is None:
        assert share is not None
        return (
            share
            if forward_metadata.uses_flashcomm
            else tp_group.all_gather(share)[: forward_metadata.tokens]
        )
    if share is not None and forward_metadata.uses_flashcomm:
        return share + tp_group.reduce_scatter(part)
    if share is not None and len(own := part[tp_group.rank * len(share) :][: len(share)]):
        own += share[: len(own)]
    return tp_group.all_reduce(part)
