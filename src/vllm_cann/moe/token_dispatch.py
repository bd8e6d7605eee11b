"""The three ways of tokens to their experts and back.

Each takes a rank's rows, their weights and the slots that they chose, and gives the weighted sums.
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

Exchange = Callable[[ParallelState, ForwardMetadata, PlacedExperts, Tensor, Tensor, Tensor], Tensor]


def all_gather(
    layout: ParallelState,
    this: ForwardMetadata,
    layer: PlacedExperts,
    x: Tensor,
    weights: Tensor,
    slots: Tensor,
) -> Tensor:
    """Unless the TP ranks have split the tokens, their results are still to be summed."""
    peers = layout.ep if this.splits else layout.dp
    if peers.size > 1:
        choices = peers.all_gather(torch.cat([weights.float(), slots.float()], 1))
        weights, numbers = choices.chunk(2, 1)
        x, slots = peers.all_gather(x), numbers.int()
    among = layer.placement.size + 1, layer.own_slots
    return peers.reduce_scatter(layer.method.fused_moe(layer, x, weights, slots, *among))


def all_to_all(
    layout: ParallelState,
    this: ForwardMetadata,
    layer: PlacedExperts,
    x: Tensor,
    weights: Tensor,
    slots: Tensor,
) -> Tensor:
    out = x.new_empty(x.shape)
    current_backend().graph_break(partial(_all_to_all, layout.ep, layer), x, weights, slots, out)
    return out


def _all_to_all(
    peers: CommGroup, layer: PlacedExperts, x: Tensor, weights: Tensor, slots: Tensor, out: Tensor
) -> None:
    ops, total = current_backend(), layer.placement.size
    rows, order = ops.moe.sort(x, slots, total + 1, held=range(total))
    assert isinstance(rows, Tensor)
    counts = order.counts.int()
    both = ops.download([counts, peers.all_to_all(counts)])()
    leaving, coming = (count.view(peers.size, -1).numpy() for count in both)
    sent, received = leaving.sum(1).tolist(), coming.sum(1).tolist()
    guests = peers.all_to_all(rows[: sum(sent)], sent, received)
    if len(guests):  # they come by rank, and within that by slot
        chosen = (np.arange(total) % coming.shape[1]).repeat(coming.ravel())[:, None]
        ones, numbers = guests.new_ones(len(guests), 1), ops.to_device(chosen, torch.int32)
        guests = layer.method.fused_moe(layer, guests, ones, numbers, coming.shape[1])
    results = padded(peers.all_to_all(guests, received, sent), len(rows))
    out.copy_(ops.moe.combine(results, order, weights, has_gaps=True))


def mc2(
    layout: ParallelState,
    this: ForwardMetadata,
    layer: PlacedExperts,
    x: Tensor,
    weights: Tensor,
    slots: Tensor,
) -> Tensor:
    assert layout.fused_dispatcher is not None
    reader, run = layer.method.packed(layer)[0], partial(layer.method.run, layer)
    return layout.fused_dispatcher(
        x, weights, slots, this.is_real, layer.placement.size, reader, run
    )


EXCHANGES: dict[MoECommMethod, Exchange] = {
    MoECommMethod.ALL_GATHER: all_gather,
    MoECommMethod.ALL_TO_ALL: all_to_all,
    MoECommMethod.MC2: mc2,
}
