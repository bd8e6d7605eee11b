"""The three ways to dispatch tokens to their experts and combine the results.

Each takes a rank's tokens with their routing weights and physical expert ids, and returns the
weighted sums of the experts' outputs.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from vllm_cann.device import current_backend
from vllm_cann.distributed.comm_group import CommGroup, padded
from vllm_cann.distributed.dp_sync import ForwardMetadata
from vllm_cann.distributed.parallel_state import ParallelState
from vllm_cann.moe.comm_method import MoECommMethod
from vllm_cann.moe.placement import PlacedExperts

TokenDispatcher = Callable[
    [ParallelState, ForwardMetadata, PlacedExperts, Tensor, Tensor, Tensor], Tensor
]


def all_gather(
    parallel_state: ParallelState,
    forward_metadata: ForwardMetadata,
    layer: PlacedExperts,
    x: Tensor,
    weights: Tensor,
    physical_ids: Tensor,
) -> Tensor:
    """Gather all tokens on every rank. Unless TP ranks split the tokens, the result is a part."""
    group = parallel_state.ep if forward_metadata.splits else parallel_state.dp
    if group.size > 1:
        # The weights travel as their bits, so that one collective carries them with the ids.
        choices = torch.cat([weights.float().view(torch.int32), physical_ids], 1)
        bits, physical_ids = (half.contiguous() for half in group.all_gather(choices).chunk(2, 1))
        weights = bits.view(torch.float32)
        x = group.all_gather(x)
    placement_args = layer.placement.size + 1, layer.own_slots
    return group.reduce_scatter(
        layer.method.fused_moe(layer, x, weights, physical_ids, *placement_args)
    )


def all_to_all(
    parallel_state: ParallelState,
    forward_metadata: ForwardMetadata,
    layer: PlacedExperts,
    x: Tensor,
    weights: Tensor,
    physical_ids: Tensor,
) -> Tensor:
    out = x.new_empty(x.shape)
    current_backend().graph_break(
        partial(_all_to_all, parallel_state.ep, layer), x, weights, physical_ids, out
    )
    return out


def _all_to_all(
    group: CommGroup,
    layer: PlacedExperts,
    x: Tensor,
    weights: Tensor,
    physical_ids: Tensor,
    out: Tensor,
) -> None:
    ops = current_backend()
    total = layer.placement.size
    rows, order = ops.moe.sort(x, physical_ids, total + 1, held=range(total))
    assert isinstance(rows, Tensor)
    counts = order.counts.int()
    both = ops.download([counts, group.all_to_all(counts)])()
    send_counts, recv_counts = (count.view(group.size, -1).numpy() for count in both)
    sent = send_counts.sum(1).tolist()
    received = recv_counts.sum(1).tolist()
    inputs = group.all_to_all(rows[: sum(sent)], sent, received)
    if len(inputs):  # sorted by source rank, then by physical expert
        chosen = (np.arange(total) % recv_counts.shape[1]).repeat(recv_counts.ravel())[:, None]
        ones = inputs.new_ones(len(inputs), 1)
        numbers = ops.to_device(chosen, torch.int32)
        inputs = layer.method.fused_moe(layer, inputs, ones, numbers, recv_counts.shape[1])
    results = padded(group.all_to_all(inputs, received, sent), len(rows))
    out.copy_(ops.moe.combine(results, order, weights, has_gaps=True))


def mc2(
    parallel_state: ParallelState,
    forward_metadata: ForwardMetadata,
    layer: PlacedExperts,
    x: Tensor,
    weights: Tensor,
    physical_ids: Tensor,
    shared: Tensor | None = None,
) -> Tensor:
    """Also adds `shared`, the shared experts' result for the same tokens."""
    assert parallel_state.fused_dispatcher is not None
    gate_up = layer.method.packed(layer)[0]
    run = partial(layer.method.run, layer)
    tokens = x, weights, physical_ids, forward_metadata.is_real
    return parallel_state.fused_dispatcher(
        *tokens, layer.placement.size, gate_up, run, shared, layer.needs_finite_padding
    )


TOKEN_DISPATCHERS: dict[MoECommMethod, TokenDispatcher] = {
    MoECommMethod.ALL_GATHER: all_gather,
    MoECommMethod.ALL_TO_ALL: all_to_all,
    MoECommMethod.MC2: mc2,
}
