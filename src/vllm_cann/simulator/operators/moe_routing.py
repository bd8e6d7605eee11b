"""MoE routing: top-k gating, and permuting tokens by expert and back."""

import torch
from torch import Tensor

from vllm_cann.hardware import Chip
from vllm_cann.simulator.chips import A2_A3
from vllm_cann.simulator.errors import Source, require
from vllm_cann.simulator.operators.base import Call, Operator, Results, round_robin
from vllm_cann.simulator.operators.limits import (
    FLOATS,
    given,
    refuse_unmodelled,
    require_ndim,
    require_one_type,
    require_shape,
)
from vllm_cann.simulator.operators.quantizing import quantize_rows

_MAX_TOP_K = 1024
_MAX_GATING_EXPERTS = 2048
_MAX_ROUTING_EXPERTS = 10240


def _stable_topk(values: Tensor, count: int) -> Tensor:
    """The indices of the largest values. Ties go to the lower index."""
    return values.sort(dim=-1, descending=True, stable=True).indices[..., :count]


class GatingTopKSoftmax(Operator, name="npu::npu_moe_gating_top_k_softmax", chips=A2_A3):
    def check(self, call: Call, chip: Chip) -> None:
        refuse_unmodelled(call, {"finished": None})
        require_one_type(call, ("x",), FLOATS, Source.DOCS)
        require(call.x.dim() in (2, 3), "x must have 2 or 3 dimensions", Source.DOCS)
        max_k = min(call.x.shape[-1], _MAX_TOP_K)
        require(0 < call.k <= max_k, f"k must be from 1 to {max_k}", Source.DOCS)

    def compute(self, call: Call, chip: Chip) -> Results:
        scores = call.x.float().softmax(-1).flatten(0, -2)
        experts = _stable_topk(scores, call.k)
        return scores.gather(1, experts), experts, torch.arange(experts.numel()).view(call.k, -1).T

    def dry_run_results(self, call: Call) -> Results:
        return None, round_robin(call.x, call.k)


class GatingTopK(
    Operator, name="npu::npu_moe_gating_top_k", chips=A2_A3.known_from(Source.PRACTICE)
):
    """Grouped top-k gating. Sigmoid scores are always renormalised, and softmax scores never."""

    def check(self, call: Call, chip: Chip) -> None:
        refuse_unmodelled(call, {"input_ids": None, "tid2eid": None, "out_flag": False})
        require_one_type(call, given(call, "x bias"), FLOATS, Source.DOCS)
        require_ndim(call, "x", 2, Source.DOCS)
        experts = call.x.shape[1]
        groups = call.group_count
        if call.bias is not None:
            require_shape(call, "bias", (experts,), Source.DOCS)
        require(call.renorm == 0, "renorm must be 0", Source.DOCS)
        for name in "norm_type", "group_select_mode":
            require(getattr(call, name) in (0, 1), f"{name} must be 0 or 1", Source.DOCS)
        require(
            groups > 0 and experts % groups == 0 and experts // groups > 2,
            "group_count must divide the experts into groups of more than 2",
            Source.DOCS,
        )
        size = experts // groups
        require(
            (size + -size % 32) * groups <= _MAX_GATING_EXPERTS,
            f"with each group padded to a multiple of 32, there may be "
            f"{_MAX_GATING_EXPERTS} experts",
            Source.DOCS,
        )
        require(1 <= call.k_group <= groups, "k_group must be from 1 to group_count", Source.DOCS)
        max_k = size * call.k_group
        require(1 <= call.k <= max_k, f"k must be from 1 to {max_k}", Source.DOCS)

    def compute(self, call: Call, chip: Chip) -> Results:
        scores = call.x.float().sigmoid() if call.norm_type else call.x.float().softmax(1)
        biased = scores if call.bias is None else scores + call.bias.float()
        groups = biased.view(len(biased), call.group_count, -1)
        group_scores = groups.gather(2, _stable_topk(groups, 1 + call.group_select_mode)).sum(2)
        expert_ids = torch.arange(scores.shape[1]).view(call.group_count, -1)
        candidates = expert_ids[_stable_topk(group_scores, call.k_group).sort().values].flatten(1)
        experts = candidates.gather(1, _stable_topk(biased.gather(1, candidates), call.k))
        weights = scores.gather(1, experts)
        if call.norm_type:
            weights = weights / (weights.sum(1, keepdim=True) + call.eps)
        return weights * call.routed_scaling_factor, experts, None

    def dry_run_results(self, call: Call) -> Results:
        return None, round_robin(call.x, call.k)


class InitRouting(Operator, name="npu::npu_moe_init_routing_v2", chips=A2_A3):
    """The permutation of tokens by expert.

    An expert id outside the active range gets the index -1, and leaves a row undefined.
    """

    def check(self, call: Call, chip: Chip) -> None:
        refuse_unmodelled(call, dict.fromkeys(("scale", "offset", "x_dtype")))
        refuse_unmodelled(call, {"row_idx_type": 0, "expert_tokens_num_type": 1})
        require(call.drop_pad_mode == 0, "drop_pad_mode must be 0", Source.DOCS)
        require(call.expert_tokens_num_flag, "expert_tokens_num_flag must be True", Source.DOCS)
        require(call.quant_mode in (-1, 1), "quant_mode must be -1 or 1", Source.DOCS)
        types = FLOATS if call.quant_mode == 1 else (*FLOATS, torch.int8)
        require_one_type(call, ("x",), types, Source.DOCS)
        require_one_type(call, ("expert_idx",), (torch.int32,), Source.DOCS)
        for name in "x", "expert_idx":
            require_ndim(call, name, 2, Source.DOCS)
        require_shape(call, "expert_idx", (len(call.x), call.expert_idx.shape[1]), Source.DOCS)
        require(
            call.active_num in (-1, 0, call.expert_idx.numel()),
            "active_num must cover every choice; dropping rows is not modelled",
            Source.ASSUMED,
        )
        require(
            0 < call.expert_num <= _MAX_ROUTING_EXPERTS,
            f"expert_num must be from 1 to {_MAX_ROUTING_EXPERTS}",
            Source.DOCS,
        )
        first, end = call.active_expert_range or (0, call.expert_num)
        require(
            0 <= first < end <= call.expert_num,
            "active_expert_range must lie within expert_num",
            Source.DOCS,
        )

    def check_values(self, call: Call, chip: Chip) -> None:
        is_valid = (call.expert_idx >= 0) & (call.expert_idx < call.expert_num)
        require(is_valid.all(), "expert_idx must be from 0 to below expert_num", Source.DOCS)

    def compute(self, call: Call, chip: Chip) -> Results:
        experts = call.expert_idx.flatten()
        active = range(*call.active_expert_range or (0, call.expert_num))
        runs = [(experts == expert).nonzero()[:, 0] for expert in active]
        sources = torch.cat(runs)
        index = torch.full_like(experts, -1)
        index[sources] = torch.arange(len(sources), dtype=index.dtype)
        rows = torch.full((len(experts), call.x.shape[1]), torch.nan)
        rows[: len(sources)] = call.x[sources // call.expert_idx.shape[1]].float()
        scales = torch.full((len(rows),), torch.nan)
        if call.quant_mode == 1:
            rows, scales = quantize_rows(rows)
        return rows, index, torch.tensor([len(run) for run in runs]), scales

    def dry_run_results(self, call: Call) -> Results:
        counts = call.expert_idx.flatten().bincount(minlength=call.expert_num)
        return None, None, counts[slice(*call.active_expert_range or (0, call.expert_num))]


class TokenUnpermute(Operator, name="npu::_npu_moe_token_unpermute", chips=A2_A3):
    """The inverse permutation, with a weighted sum.

    torch_npu documents only bfloat16 rows and int64 indices. The dtypes here are those that
    vllm-ascend passes.
    """

    def check(self, call: Call, chip: Chip) -> None:
        require(not call.padded_mode, "padded_mode must be False", Source.DOCS)
        require_one_type(call, given(call, "permuted_tokens probs"), FLOATS, Source.PRACTICE)
        require_one_type(call, ("sorted_indices",), (torch.int32,), Source.PRACTICE)
        for name in given(call, "permuted_tokens probs"):
            require_ndim(call, name, 2, Source.DOCS)
        rows = len(call.permuted_tokens)
        require_shape(call, "sorted_indices", (rows,), Source.DOCS)
        require(
            call.probs is None or call.probs.numel() == rows,
            "probs must have an element for each row",
            Source.DOCS,
        )

    def check_values(self, call: Call, chip: Chip) -> None:
        index = call.sorted_indices
        is_valid = (index >= 0) & (index < len(index))
        require(is_valid.all(), "sorted_indices must be rows of permuted_tokens", Source.PRACTICE)

    def compute(self, call: Call, chip: Chip) -> Results:
        rows: Tensor = call.permuted_tokens[call.sorted_indices].float()
        if call.probs is None:
            return rows
        return torch.einsum("tk,tkh->th", call.probs.float(), rows.view(*call.probs.shape, -1))
