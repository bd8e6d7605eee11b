"""A mixture of experts whose tokens and experts lie on several ranks.

Among TP ranks a result has one of two forms. A *part* has a row for every token, and the parts add
up to the result. A *share* is complete, but has only this rank's rows.
"""

from typing import Any

import torch
from torch import Tensor

from vllm_cann.device import current_backend
from vllm_cann.distributed.comm_group import CommGroup, padded
from vllm_cann.distributed.dp_sync import ForwardMetadata
from vllm_cann.distributed.parallel_state import ParallelState
from vllm_cann.moe.comm_method import MoECommMethod
from vllm_cann.moe.token_dispatch import EXCHANGES


def mix(
    layout: ParallelState, this: ForwardMetadata, runner: Any, x: Tensor, logits: Tensor
) -> Tensor:
    """Given vLLM's runner. Under FlashComm1, x and the result are shares."""
    tensor, shared, finish_shared = layout.tp, None, None
    if runner.shared_experts is not None:
        mlp, is_whole = runner.shared_experts._layer, layout.replicates_shared_experts
        if this.uses_flashcomm:
            rows = x if is_whole else tensor.all_gather(x)[: this.tokens]
        else:
            rows = tensor.share_of(x) if is_whole else x
        # A graph ends where all-to-all begins, and no second stream may outlast it.
        may_overlap = not (this.is_recorded and this.method is MoECommMethod.ALL_TO_ALL)
        if layout.options.multistream_overlap_shared_expert and may_overlap:
            finish_shared = current_backend().on_side_stream(mlp, rows)
        else:
            shared = mlp(rows)
    if this.splits and not this.uses_flashcomm:
        x, logits = tensor.share_of(x), logits if runner.gate else tensor.share_of(logits)
    routed = _routed(layout, this, runner, x, runner.gate(x)[0] if runner.gate else logits)
    if finish_shared:
        shared = finish_shared()
    shared, routed = runner._maybe_apply_routed_scale_to_output(shared, routed)

    terms = [(routed, this.splits), (shared, layout.replicates_shared_experts)]
    share, part = (
        _sum([term for term, is_share in terms if term is not None and is_share == wanted])
        for wanted in (True, False)
    )
    return _joined(tensor, this, share, part)


def _routed(
    layout: ParallelState, this: ForwardMetadata, runner: Any, x: Tensor, logits: Tensor
) -> Tensor:
    layer, rows = runner.routed_experts, padded(x, len(this.lanes))
    weights, chosen = runner.router.select_experts(rows, padded(logits, len(rows)), torch.int32)
    if this.spreads_evenly:
        turns = torch.arange(chosen.numel(), dtype=torch.int32, device="cpu").view_as(chosen)
        chosen = current_backend().to_device(turns % layer.table.shape[1], torch.int32)
    if layer.apply_router_weight_on_input:  # now, as the weights may not travel
        rows, weights = rows * weights.to(rows.dtype), torch.ones_like(weights)
    slots = current_backend().moe.place(chosen, this.lanes, layer.table)
    return EXCHANGES[this.method](layout, this, layer, rows, weights, slots)[: len(x)]


def _sum(terms: list[Tensor]) -> Tensor | None:
    return sum(terms[1:], terms[0]) if terms else None


def _joined(
    tensor: CommGroup, this: ForwardMetadata, share: Tensor | None, part: Tensor | None
) -> Tensor:
    """With one collective at most."""
    if part is None:
        assert share is not None
        return share if this.uses_flashcomm else tensor.all_gather(share)[: this.tokens]
    if share is not None and this.uses_flashcomm:
        return share + tensor.reduce_scatter(part)
    if share is not None and len(own := part[tensor.rank * len(share) :][: len(share)]):
        own += share[: len(own)]
    return tensor.all_reduce(part)
