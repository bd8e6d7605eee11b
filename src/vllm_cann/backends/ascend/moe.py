"""Experts, through torch_npu's routing operators and grouped matmuls."""

from collections.abc import Sequence

import torch
import torch_npu
from torch import Tensor
from torch.distributed import ProcessGroup

from vllm_cann.backends.ascend import formats, moe_quant
from vllm_cann.backends.ascend.context import AscendContext
from vllm_cann.backends.ascend.mc2 import Mc2, keep_default_buffers
from vllm_cann.ops import QuantizedActivation, QuantizedLinear, QuantizedWeight, UnsupportedError
from vllm_cann.ops.moe import (
    ExpertOwners,
    FusedDispatcher,
    MoEOps,
    PackedExperts,
    Routing,
    Rows,
    TokenPermutation,
)
from vllm_cann.ops.quant import INT8_PER_TOKEN

_MOST_GATED = 2048  # experts, with each group padded to a multiple of 32
_INT32_MAX = 2**31 - 1


class AscendMoE(MoEOps):
    """The MoE operators of the Ascend back end."""

    def __init__(self, backend: AscendContext, is_for_ge: bool = False) -> None:
        self._backend = backend
        # torchair converts neither the softmax router nor a matmul with a float32 result.
        self._is_for_ge = is_for_ge
        self._is_fused = backend.chip.operators.moe_routing  # it has the routing operators
        if self._is_fused and backend.chip.operators.float32_matmul and not is_for_ge:
            self.logits_dtype = torch.float32  # as a routing bias and MC2's weights must be

    def pack(self, weights: Tensor) -> Tensor:
        moe_quant.check_shape(self._backend.chip, *weights.shape)
        return self._backend.pack_weight(weights) if moe_quant.is_whole_tiles(weights) else weights

    def unpack(self, packed: Tensor) -> Tensor:
        return self._backend.unpack_weight(packed)

    def repack(self, packed: Tensor, weights: Tensor) -> None:
        self._backend.repack_weight(packed, weights)

    def pack_quantized(
        self, weights: Sequence[QuantizedWeight], dtype: torch.dtype
    ) -> QuantizedLinear:
        backend = self._backend
        return moe_quant.pack(weights, dtype, backend.device, backend.chip, backend.nz_mode > 0)

    def memory_by_expert(self, packed: PackedExperts) -> list[Tensor]:
        assert isinstance(packed, Tensor | moe_quant.QuantizedExperts)
        tensors = [packed.data] if isinstance(packed, Tensor) else [*packed.tensors.values()]
        if any(map(formats.is_padded, tensors)):
            raise UnsupportedError("their sides are no multiples of 32, so NZ pads them")
        return [self._backend.plain_alias(x).view(len(x), -1).view(torch.int8) for x in tensors]

    def fused_dispatcher(self, group: ProcessGroup, others: list[ProcessGroup]) -> FusedDispatcher:
        keep_default_buffers(others)
        return Mc2(self._backend, group)

    def place(
        self, chosen: Tensor, replica_indices: Tensor, table: Tensor, is_identity: bool = False
    ) -> Tensor:
        rows, experts = table.shape
        if is_identity:
            is_padding = self._backend.once_a_pass(torch.eq, replica_indices, rows - 1)
            return chosen.masked_fill_(is_padding[:, None], experts)
        at = chosen.add(replica_indices[:, None], alpha=experts)
        return table.view(-1).index_select(0, at.view(-1)).view_as(chosen)

    def route(self, logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        size = logits.shape[1] // routing.groups
        fits = size > 2 and (size + -size % 32) * routing.groups <= _MOST_GATED
        can_fuse = self._is_fused and not routing.one_per_group
        if can_fuse and fits and routing.sigmoid and routing.renormalize:
            # With sigmoid scores, this operator always renormalises.
            bias = None if routing.bias is None else routing.bias.float()
            weights, chosen, _ = torch_npu.npu_moe_gating_top_k(
                logits if bias is None else logits.float(),
                routing.top_k,
                bias=bias,
                k_group=routing.top_groups,
                group_count=routing.groups,
                group_select_mode=int(bias is not None),
                norm_type=1,
                routed_scaling_factor=routing.scale,
            )
        else:
            is_plain = routing.top_groups == routing.groups and routing.bias is None
            if can_fuse and is_plain and not (routing.sigmoid or self._is_for_ge):
                weights, chosen, _ = torch_npu.npu_moe_gating_top_k_softmax_v2(
                    logits.contiguous(), k=routing.top_k, renorm=int(routing.renormalize)
                )
            else:
                weights, chosen = _choose(logits, routing)
                if routing.renormalize:
                    total = weights.sum(1, keepdim=True)
                    is_positive = is_plain and not routing.sigmoid
                    weights = weights / (total if is_positive else total + 1e-20)
            if routing.scale != 1:
                weights = weights * routing.scale
        if routing.factors is not None:
            weights = weights * routing.factors.index_select(0, chosen.flatten()).view_as(weights)
        return weights, chosen

    def sort(
        self,
        x: Tensor,
        chosen: Tensor,
        experts: int,
        next_weights: PackedExperts | None = None,
        held: range | None = None,
    ) -> tuple[Rows, TokenPermutation]:
        first, end = (held.start, held.stop) if held else (0, experts)
        if not self._is_fused:
            keys = chosen.flatten().float()  # integers would be sorted on the AI CPU
            if held:
                is_absent = (keys < first) | (keys >= end)
                keys = keys.masked_fill(is_absent, experts)
            choices = keys.sort(stable=True).indices.int()
            places = choices.float().sort().indices.int()
            places = places.masked_fill(is_absent, -1) if held else places
            numbers = torch.arange(first, end, dtype=torch.int32, device=x.device)
            # A cast between float32 and int64 would run there too.
            counts = (chosen.view(-1, 1) == numbers).float().sum(0).int().long()
            order = TokenPermutation(counts, places)
            return x.index_select(0, _tokens_of(choices, chosen.shape[1])), order
        quantizes = moe_quant.takes_quantized_rows(next_weights)
        rows, places, counts, scales = torch_npu.npu_moe_init_routing_v2(
            x.contiguous(),
            chosen,
            active_num=chosen.numel(),
            expert_num=experts,
            expert_tokens_num_type=1,
            expert_tokens_num_flag=True,
            active_expert_range=[first, end],
            quant_mode=1 if quantizes else -1,
        )
        order = TokenPermutation(counts, places)
        return QuantizedActivation(rows, scales) if quantizes else rows, order

    def owners(self, chosen: Tensor, order: TokenPermutation) -> ExpertOwners:
        places = order.places.float().masked_fill(order.places < 0, chosen.numel())
        return ExpertOwners(_tokens_of(places.sort().indices.int(), chosen.shape[1]))

    def multiply(self, rows: Rows, packed: PackedExperts, counts: Tensor) -> Tensor:
        if isinstance(packed, moe_quant.QuantizedExperts):
            return packed.multiply(rows, counts)
        assert isinstance(rows, Tensor) and isinstance(packed, Tensor)
        return moe_quant.matmul(rows, packed.data.transpose(1, 2), counts)

    def bias_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return torch.float32 if dtype == torch.bfloat16 else dtype  # as the grouped matmul wants

    def add_bias(self, rows: Tensor, bias: Tensor, counts: Tensor) -> Tensor:
        ends = counts.cumsum(0, dtype=torch.int32)
        numbers = torch.arange(len(rows), dtype=torch.int32, device=rows.device)
        experts = (numbers[:, None] >= ends).float().sum(1).clamp(max=len(counts) - 1).int()
        return rows.add_(bias.index_select(0, experts))

    def linear(
        self, rows: Rows, packed: PackedExperts, bias: Tensor | None, counts: Tensor
    ) -> Tensor:
        if isinstance(packed, moe_quant.WeightOnlyExperts):
            return packed.multiply(rows, counts, bias)
        if bias is None or not isinstance(packed, Tensor):
            return super().linear(rows, packed, bias, counts)
        assert isinstance(rows, Tensor)
        return moe_quant.matmul(rows, packed.data.transpose(1, 2), counts, bias=[bias.data])

    def swiglu(self, x: Tensor, next_weights: PackedExperts | None = None) -> Rows:
        chip = self._backend.chip
        input_spec = next_weights.input_spec if isinstance(next_weights, QuantizedLinear) else None
        # A vector core holds ten rows, and its share of the float32 scales.
        needed_bytes = 10 * x.shape[1] * x.itemsize + len(x) / 10
        can_fuse = chip.operators.dequant_swiglu_quant and needed_bytes < chip.vector_buffer_bytes
        if not (can_fuse and input_spec == INT8_PER_TOKEN):
            return self._backend.swiglu(x)
        return QuantizedActivation(
            *torch_npu.npu_dequant_swiglu_quant(x, activate_left=True, quant_mode=1)
        )

    def multiply_swiglu(
        self,
        rows: Rows,
        packed: PackedExperts,
        counts: Tensor,
        next_weights: PackedExperts | None = None,
    ) -> Rows:
        if (
            isinstance(packed, moe_quant.W8A8Experts)
            and isinstance(next_weights, moe_quant.W8A8Experts)
            and packed.fuses_swiglu
        ):
            return packed.multiply_swiglu(rows, counts)
        return super().multiply_swiglu(rows, packed, counts, next_weights)

    def combine(
        self, rows: Tensor, order: TokenPermutation, weights: Tensor, has_gaps: bool = False
    ) -> Tensor:
        places = order.places
        if self._is_fused:
            # The operator skips an index beyond the last row, but would read row -1.
            places = places & _INT32_MAX if has_gaps else places
            total: Tensor = torch_npu.npu_moe_token_unpermute(rows, places, probs=weights)
            return total
        if has_gaps:  # point gaps at the unused last row, zeroed because it may hold NaN
            is_absent = places < 0
            rows[-1:].masked_fill_(is_absent.any(), 0)
            places = places.masked_fill(is_absent, len(rows) - 1)
        by_token = rows.index_select(0, places).view(*weights.shape, -1)
        return (by_token * weights.to(rows.dtype)[..., None]).sum(1)


def _tokens_of(choices: Tensor, top_k: int) -> Tensor:
    # By a Python number CANN divides in int64, which the 310P does on the AI CPU.
    return choices // choices.new_full((1,), top_k)


def _choose(logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    """Scores and experts, by a rule that no single operator has."""
    scores = logits.float().sigmoid() if routing.sigmoid else logits.float().softmax(1)
    if routing.one_per_group:
        weights, within = scores.view(len(scores), routing.top_k, -1).max(2)
        size = scores.shape[1] // routing.top_k
        firsts = torch.arange(0, scores.shape[1], size, dtype=torch.int32, device=scores.device)
        return weights, within.int() + firsts
    merit = scores if routing.bias is None else scores + routing.bias
    if routing.top_groups < routing.groups:
        groups = merit.view(len(scores), routing.groups, -1)
        worth = groups.amax(2) if routing.bias is None else groups.topk(2).values.sum(2)
        penalty = torch.full_like(worth, -torch.inf)
        penalty = penalty.scatter(1, worth.topk(routing.top_groups).indices, 0.0)
        merit = (groups + penalty[..., None]).flatten(1)
    best, chosen = merit.topk(routing.top_k)
    return best if routing.bias is None else scores.gather(1, chosen), chosen.int()
