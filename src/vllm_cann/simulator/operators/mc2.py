"""MC2: dispatching tokens to the ranks that hold their experts, and combining the results."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_cann.hardware import Chip
from vllm_cann.simulator.chips import A2_A3
from vllm_cann.simulator.errors import Source, require
from vllm_cann.simulator.operators.base import Call, Collective, Results
from vllm_cann.simulator.operators.limits import (
    HALF_FLOATS,
    refuse_unmodelled,
    require_ndim,
    require_one_type,
    require_shape,
    require_shape_among,
)
from vllm_cann.simulator.operators.quantizing import quantize_rows

_MAX_TOP_K = 16
_MAX_EXPERTS = 1024
_INFO_PER_ROW = 128  # integers of assist_info_for_combine
_UNMODELLED = {
    **dict.fromkeys(("elastic_info", "performance_info")),
    **dict.fromkeys(("tp_rank_id", "expert_shard_type", "shared_expert_rank_num"), 0),
    **dict.fromkeys(("zero_expert_num", "copy_expert_num", "const_expert_num"), 0),
}
_Parts = list[tuple[Tensor, Tensor]]


class _Limits(NamedTuple):
    group_sizes: Sequence[int]
    max_tokens: int
    max_experts_per_rank: int
    hidden_sizes: range


_LIMITS = {
    # CANN's source takes multiples of 8, and torch_npu documents 2 to 8 and these powers of two.
    "a2": _Limits((8, 16, 32, 64, 128, 256), 256, 24, range(32, 7168 + 1, 32)),
    "a3": _Limits(range(2, 768 + 1), 512, _MAX_EXPERTS, range(1024, 8192 + 1)),
}


class _Mc2(Collective):
    """The limits that dispatch and combine share.

    A choice is an index into the flattened `expert_ids` of the rank that owns the token.
    """

    tokens_argument: str  # the name of the argument that holds the tokens

    def check(self, call: Call, chip: Chip) -> None:
        limits = _LIMITS[chip.name]
        refuse_unmodelled(call, _UNMODELLED)
        require(call.tp_world_size in (0, 1), "a TP domain is not modelled", Source.ASSUMED)
        require(
            call.comm_alg != "hierarchy",
            "comm_alg hierarchy (two levels) is not modelled",
            Source.ASSUMED,
        )
        require_one_type(call, (self.tokens_argument,), HALF_FLOATS, Source.DOCS)
        require_one_type(call, ("expert_ids",), (torch.int32,), Source.DOCS)
        for name in self.tokens_argument, "expert_ids":
            require_ndim(call, name, 2, Source.DOCS)
        tokens, k = call.expert_ids.shape
        ranks = call.ep_world_size
        experts = call.moe_expert_num
        require(
            ranks in limits.group_sizes,
            f"ep_world_size must be in {limits.group_sizes}, not {ranks}",
            Source.CANN,
        )
        require(
            0 < tokens <= limits.max_tokens,
            f"a rank must pass from 1 to {limits.max_tokens} tokens, not {tokens}",
            Source.DOCS,
        )
        require(
            0 < experts <= _MAX_EXPERTS and experts % ranks == 0,
            f"moe_expert_num must be a multiple of ep_world_size, up to {_MAX_EXPERTS}",
            Source.DOCS,
        )
        require(
            experts // ranks <= limits.max_experts_per_rank,
            f"a rank may hold {limits.max_experts_per_rank} experts",
            Source.DOCS,
        )
        max_k = min(_MAX_TOP_K, experts)
        require(0 < k <= max_k, f"a token must choose from 1 to {max_k} experts", Source.DOCS)
        sizes = limits.hidden_sizes  # the minimum is not enforced, to allow tiny models
        require(
            self._hidden_size(call) in range(sizes.step, sizes.stop, sizes.step),
            f"the hidden size must be a multiple of {sizes.step} below {sizes.stop}",
            Source.DOCS,
        )
        require(
            _max_tokens_per_rank(call) >= tokens and call.global_bs % ranks == 0,
            "global_bs must be 0, or ep_world_size times the most tokens of any rank",
            Source.DOCS,
        )
        if call.x_active_mask is not None:
            require_one_type(call, ("x_active_mask",), (torch.bool,), Source.DOCS)
            require_shape(call, "x_active_mask", (tokens,), Source.DOCS)

    def check_values(self, call: Call, chip: Chip) -> None:
        active_ids = _active_expert_ids(call)
        if call.x_active_mask is not None:
            is_first = call.x_active_mask[: len(active_ids)].all()
            require(is_first, "x_active_mask must put the real tokens first", Source.DOCS)
        is_valid = (active_ids >= 0) & (active_ids < call.moe_expert_num)
        require(is_valid.all(), "expert_ids must be from 0 to below moe_expert_num", Source.DOCS)
        require(
            active_ids.sort().values.diff().all(), "a token may choose an expert once", Source.DOCS
        )

    def signature(self, call: Call, chip: Chip) -> str:
        tokens, k = call.expert_ids.shape
        must_match = chip.name == "a3" or call.x_active_mask is not None
        return (
            f"{self.counted_as} of {f'{tokens} ' if must_match else ''}tokens of "
            f"{self._hidden_size(call)} {getattr(call, self.tokens_argument).dtype}, to {k} of "
            f"{call.moe_expert_num} experts "
            f"(global_bs {_max_tokens_per_rank(call) * call.ep_world_size})"
        )

    def buffer_bytes(self, call: Call, chip: Chip) -> int:
        row = 2 * self._hidden_size(call)
        tokens = _max_tokens_per_rank(call)
        k = call.expert_ids.shape[1]
        if chip.name == "a2":  # the A2 packs its rows; the A3 reserves room for each
            return 2 * (_capacity(call) * row + 2 * 2**20)
        sent = int(call.moe_expert_num) * _aligned(_aligned(row, 32) + 64, 512)
        return 2 * tokens * (sent + int(k + call.shared_expert_num) * _aligned(row, 512))

    def _hidden_size(self, call: Call) -> int:
        return int(getattr(call, self.tokens_argument).shape[1])


class Dispatch(_Mc2, name="npu::npu_moe_distribute_dispatch_v2", chips=A2_A3):
    """MC2's dispatch. Rows arrive sorted by expert, then by rank. Unused rows are undefined."""

    counted_as = "mc2_dispatch"
    tokens_argument = "x"

    def check(self, call: Call, chip: Chip) -> None:
        super().check(call, chip)
        refuse_unmodelled(call, dict.fromkeys(("scales", "y_dtype", "x_dtype", "scales_dtype")))
        if call.expert_scales is not None:
            require(chip.name == "a2", "only the A2 takes expert_scales", Source.DOCS)
            _require_weights(call)
        require(call.quant_mode in (0, 2), "quant_mode must be 0 or 2", Source.DOCS)
        require(
            len(call.x) == len(call.expert_ids),
            "expert_ids must have a row for each token of x",
            Source.DOCS,
        )

    def signature(self, call: Call, chip: Chip) -> str:
        return f"{super().signature(call, chip)} with quant_mode {call.quant_mode}"

    def pack(self, call: Call, chip: Chip) -> _Parts:
        ids = _active_expert_ids(call).flatten()
        rows = _as_bytes(call.x)
        if call.quant_mode:
            rows = torch.cat([*map(_as_bytes, quantize_rows(call.x))], 1)
        labels = torch.stack([ids % _num_local_experts(call), torch.arange(len(ids))], 1).int()
        return [
            (
                rank_labels := labels[ids // _num_local_experts(call) == rank],
                rows[rank_labels[:, 1] // _top_k(call)],
            )
            for rank in range(call.ep_world_size)
        ]

    def unpack(self, call: Call, chip: Chip, arrived: _Parts) -> Results:
        hidden = self._hidden_size(call)
        ranks = call.ep_world_size
        labels, source_ranks, data = _concat_ranks(
            arrived, hidden + 4 if call.quant_mode else 2 * hidden
        )
        sort_keys, order = (labels[:, 0] * ranks + source_ranks).sort(stable=True)
        data = data[order]
        count = len(order)
        scales = torch.full((_capacity(call),), torch.nan)
        if call.quant_mode:
            rows = torch.full((len(scales), hidden), 127, dtype=torch.int8)
            rows[:count] = data[:, :hidden].view(torch.int8)
            scales[:count] = _from_bytes(data[:, hidden:], torch.float32)[:, 0]
        else:
            rows = torch.full((len(scales), hidden), torch.nan, dtype=call.x.dtype)
            rows[:count] = _from_bytes(data, rows.dtype)
        info = torch.full((len(rows), _INFO_PER_ROW), -1)
        info[:count, :2] = torch.stack([source_ranks, labels[:, 1]], 1)[order]
        received = sort_keys.bincount(minlength=call.moe_expert_num)
        counts = received.view(-1, ranks).sum(1)
        counts = counts if call.expert_token_nums_type else counts.cumsum(0)
        extra = torch.full((0 if call.expert_scales is None else _two_level_counts(call),), -1)
        return rows, scales, info, counts, torch.cat([received.cumsum(0), extra]), None, None


class Combine(_Mc2, name="npu::npu_moe_distribute_combine_v2", chips=A2_A3):
    """MC2's combine. The rows of tokens that `x_active_mask` leaves out are undefined."""

    counted_as = "mc2_combine"
    tokens_argument = "expand_x"

    def check(self, call: Call, chip: Chip) -> None:
        super().check(call, chip)
        refuse_unmodelled(call, {"ori_x": None, "comm_quant_mode": 0})
        if call.shared_expert_x is not None:
            require(chip.name == "a3", "only the A3 takes shared_expert_x", Source.CANN)
            require_one_type(call, ("expand_x", "shared_expert_x"), HALF_FLOATS, Source.CANN)
            shape = len(call.expert_ids), self._hidden_size(call)
            require_shape(call, "shared_expert_x", shape, Source.CANN)
        integers = "assist_info_for_combine", "ep_send_counts"
        require_one_type(call, integers, (torch.int32,), Source.DOCS)
        _require_weights(call)
        require_shape(call, "expand_x", (_capacity(call), self._hidden_size(call)), Source.DOCS)
        require_shape(call, integers[0], (_capacity(call) * _INFO_PER_ROW,), Source.DOCS)
        shapes = [(call.moe_expert_num + extra,) for extra in (0, _two_level_counts(call))]
        require_shape_among(call, "ep_send_counts", shapes, Source.DOCS)

    def pack(self, call: Call, chip: Chip) -> _Parts:
        info = call.assist_info_for_combine.view(-1, _INFO_PER_ROW)
        count = int(call.ep_send_counts[call.moe_expert_num - 1])
        require(
            count == (info[:, 0] >= 0).sum() and (info[:, 0] < call.ep_world_size).all(),
            "assist_info_for_combine and ep_send_counts must be those of one dispatch",
            Source.DOCS,
        )
        rows = _as_bytes(call.expand_x)
        return [(info[mask := info[:, 0] == r, :2], rows[mask]) for r in range(call.ep_world_size)]

    def unpack(self, call: Call, chip: Chip, arrived: _Parts) -> Results:
        hidden = self._hidden_size(call)
        active_ids = _active_expert_ids(call)
        labels, source_ranks, data = _concat_ranks(arrived, 2 * hidden)
        choices, order = labels[:, 1].long().sort()
        require(
            torch.equal(choices, torch.arange(active_ids.numel()))
            and torch.equal(
                source_ranks[order], active_ids.flatten().long() // _num_local_experts(call)
            ),
            "expert_ids and x_active_mask must be those of the dispatch",
            Source.DOCS,
        )
        rows = _from_bytes(data[order], call.expand_x.dtype).float().view(*active_ids.shape, hidden)
        result = torch.full((len(call.expert_ids), hidden), torch.nan)
        result[: len(active_ids)] = (rows * call.expert_scales[: len(active_ids), :, None]).sum(1)
        return result if call.shared_expert_x is None else result + call.shared_expert_x


def _require_weights(call: Call) -> None:
    require_one_type(call, ("expert_scales",), (torch.float32,), Source.DOCS)
    require_shape(call, "expert_scales", call.expert_ids.shape, Source.DOCS)


def _two_level_counts(call: Call) -> int:
    """The extra counts that torch_npu allocates with expert_scales, at 8 ranks a server."""
    ranks = int(call.ep_world_size)
    return 2 * _max_tokens_per_rank(call) * ranks * _top_k(call) * (ranks // 8)


def _active_expert_ids(call: Call) -> Tensor:
    ids: Tensor = call.expert_ids
    return ids if call.x_active_mask is None else ids[: int(call.x_active_mask.sum())]


def _top_k(call: Call) -> int:
    return int(call.expert_ids.shape[1])


def _num_local_experts(call: Call) -> int:
    return int(call.moe_expert_num // call.ep_world_size)


def _max_tokens_per_rank(call: Call) -> int:
    return int(call.global_bs // call.ep_world_size if call.global_bs else len(call.expert_ids))


def _capacity(call: Call) -> int:
    """The most rows that can arrive at one rank."""
    return (
        _max_tokens_per_rank(call)
        * int(call.ep_world_size)
        * min(_num_local_experts(call), _top_k(call))
    )


def _aligned(size: int, unit: int) -> int:
    return size + -size % unit


def _as_bytes(rows: Tensor) -> Tensor:
    return rows.contiguous().view(torch.uint8)


def _from_bytes(data: Tensor, dtype: torch.dtype) -> Tensor:
    rows = torch.empty(len(data), data.shape[1] // dtype.itemsize, dtype=dtype)
    rows.view(torch.uint8).copy_(data)  # a view of `data` might not be aligned
    return rows


def _concat_ranks(arrived: _Parts, width: int) -> tuple[Tensor, Tensor, Tensor]:
    """All ranks' labels, the rank that each came from, and the rows."""
    labels, rows = zip(*arrived, strict=True)
    source_ranks = torch.arange(len(labels)).repeat_interleave(torch.tensor([*map(len, labels)]))
    return torch.cat(labels), source_ranks, torch.cat(rows).view(-1, width)
