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
_MAX_UNPERMUTED_TOP_K = 512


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


class GatingTopKSoftmaxV2(
    GatingTopKSoftmax, name="npu::npu_moe_gating_top_k_softmax_v2", chips=A2_A3
):
    """With `renorm`, the softmax is taken over the chosen experts only."""

    def check(self, call: Call, chip: Chip) -> None:
        super().check(call, chip)
        refuse_unmodelled(call, {"output_softmax": False})
        require(call.renorm in (0, 1), "renorm must be 0 or 1", Source.CANN)

    def compute(self, call: Call, chip: Chip) -> Results:
        scores = call.x.float() if call.renorm else call.x.float().softmax(-1)
        experts = _stable_topk(scores, call.k)
        best = scores.gather(-1, experts)
        return best.softmax(-1) if call.renorm else best, experts


class GatingTopK(
    Operator, name="npu::npu_moe_gating_top_k", chips=A2_A3.known_from(Source.PRACTICE)
):
    """Grouped top-k gating. Sigmoid scores are renormalised whatever `renorm` says."""

    def check(self, call: Call, chip: Chip) -> None:
        refuse_unmodelled(call, {"input_ids": None, "tid2eid": None, "out_flag": False})
        require_one_type(call, given(call, "x bias"), FLOATS, Source.DOCS)
        require_ndim(call, "x", 2, Source.DOCS)
        experts = call.x.shape[1]
        groups = call.group_count
        if call.bias is not None:
            require_shape(call, "bias", (experts,), Source.DOCS)
        # torch_npu documents only 0. CANN's newer pages add 1, which vllm-ascend passes.
        require(call.renorm in (0, 1), "renorm must be 0 or 1", Source.CANN)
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
        if call.norm_type or call.renorm:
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

    CANN's kernel skips a choice whose weight is 0, or whose index lies beyond the last row.
    torch_npu documents neither.
    """

    def check(self, call: Call, chip: Chip) -> None:
        require(not call.padded_mode, "padded_mode must be False", Source.DOCS)
        require_one_type(call, ("sorted_indices",), (torch.int32,), Source.CANN)
        for name in given(call, "permuted_tokens probs"):
            require_one_type(call, (name,), FLOATS, Source.CANN)
            require_ndim(call, name, 2, Source.DOCS)
        rows = len(call.permuted_tokens)
        require_shape(call, "sorted_indices", (rows,), Source.DOCS)
        if call.probs is None:
            return
        require(
            call.probs.shape[1] <= _MAX_UNPERMUTED_TOP_K,
            f"a token may have {_MAX_UNPERMUTED_TOP_K} choices",
            Source.CANN,
        )
        require(call.probs.numel() == rows, "probs must have an element for each row", Source.DOCS)

    def check_values(self, call: Call, chip: Chip) -> None:
        indices = call.sorted_indices[self._is_read(call)]
        require((indices >= 0).all(), "sorted_indices must not be negative", Source.CANN)

    def compute(self, call: Call, chip: Chip) -> Results:
        is_read = self._is_read(call)
        rows = torch.zeros(len(is_read), call.permuted_tokens.shape[1])
        rows[is_read] = call.permuted_tokens[call.sorted_indices[is_read]].float()
        if call.probs is None:
            return rows
        weights = call.probs.float().where(is_read.view(call.probs.shape), 0)
        return torch.einsum("tk,tkh->th", weights, rows.view(*weights.shape, -1))

    @staticmethod
    def _is_read(call: Call) -> Tensor:
        has_row: Tensor = call.sorted_indices < len(call.permuted_tokens)
        return has_row if call.probs is None else has_row & (call.probs.flatten() != 0)
