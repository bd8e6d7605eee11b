"""MC2: sending tokens to the ranks that hold their experts, and summing what comes back."""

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
    require_one_type,
    require_rank,
    require_shape,
    require_shape_among,
)
from vllm_cann.simulator.operators.quantizing import quantize_rows

_MOST_CHOICES, _MOST_EXPERTS = 16, 1024
_INFO_A_ROW = 128  # integers of assist_info_for_combine
_UNMODELLED = {
    **dict.fromkeys(("elastic_info", "performance_info")),
    **dict.fromkeys(("tp_rank_id", "expert_shard_type", "shared_expert_rank_num"), 0),
    **dict.fromkeys(("zero_expert_num", "copy_expert_num", "const_expert_num"), 0),
}
_Parts = list[tuple[Tensor, Tensor]]


class _Limits(NamedTuple):
    min_ranks: int
    max_tokens: int
    max_experts_per_rank: int
    hidden_sizes: range


_LIMITS = {
    "a2": _Limits(16, 256, 24, range(32, 7168 + 1, 32)),
    "a3": _Limits(2, 512, _MOST_EXPERTS, range(1024, 8192 + 1)),
}


class _Mc2(Collective):
    """A choice is a place in the flattened `expert_ids` of the rank that made it."""

    rows: str  # the argument that holds the tokens

    def check(self, call: Call, chip: Chip) -> None:
        limits = _LIMITS[chip.name]
        refuse_unmodelled(call, _UNMODELLED)
        require(call.tp_world_size in (0, 1), "a TP domain is not modelled", Source.ASSUMED)
        require(call.comm_alg != "hierarchy", "two levels are not modelled", Source.ASSUMED)
        require_one_type(call, (self.rows,), HALF_FLOATS, Source.DOCS)
        require_one_type(call, ("expert_ids",), (torch.int32,), Source.DOCS)
        for name in self.rows, "expert_ids":
            require_rank(call, name, 2, Source.DOCS)
        (tokens, k), ranks, experts = call.expert_ids.shape, call.ep_world_size, call.moe_expert_num
        require(
            ranks >= limits.min_ranks, f"MC2 needs {limits.min_ranks} ranks or more", Source.DOCS
        )
        require(
            0 < tokens <= limits.max_tokens,
            f"a rank must pass from 1 to {limits.max_tokens} tokens, not {tokens}",
            Source.DOCS,
        )
        require(
            0 < experts <= _MOST_EXPERTS and experts % ranks == 0,
            f"moe_expert_num must be a multiple of ep_world_size, up to {_MOST_EXPERTS}",
            Source.DOCS,
        )
        require(
            experts // ranks <= limits.max_experts_per_rank,
            f"a rank may hold {limits.max_experts_per_rank} experts",
            Source.DOCS,
        )
        most = min(_MOST_CHOICES, experts)
        require(0 < k <= most, f"a token must choose from 1 to {most} experts", Source.DOCS)
        sizes = limits.hidden_sizes  # their lower end is let pass, for the sake of tiny models
        require(
            self._hidden(call) in range(sizes.step, sizes.stop, sizes.step),
            f"the hidden size must be a multiple of {sizes.step} below {sizes.stop}",
            Source.DOCS,
        )
        require(
            _most_tokens(call) >= tokens and call.global_bs % ranks == 0,
            "global_bs must be 0, or ep_world_size times the most tokens of any rank",
            Source.DOCS,
        )
        if call.x_active_mask is not None:
            require_one_type(call, ("x_active_mask",), (torch.bool,), Source.DOCS)
            require_shape(call, "x_active_mask", (tokens,), Source.DOCS)

    def check_values(self, call: Call, chip: Chip) -> None:
        real = _real_ids(call)
        if call.x_active_mask is not None:
            is_first = call.x_active_mask[: len(real)].all()
            require(is_first, "x_active_mask must put the real tokens first", Source.DOCS)
        is_valid = (real >= 0) & (real < call.moe_expert_num)
        require(is_valid.all(), "expert_ids must be from 0 to below moe_expert_num", Source.DOCS)
        require(real.sort().values.diff().all(), "a token may choose an expert once", Source.DOCS)

    def terms(self, call: Call, chip: Chip) -> str:
        tokens, k = call.expert_ids.shape
        must_match = chip.name == "a3" or call.x_active_mask is not None
        return (
            f"{self.counted_as} of {f'{tokens} ' if must_match else ''}tokens of "
            f"{self._hidden(call)} {getattr(call, self.rows).dtype}, to {k} of "
            f"{call.moe_expert_num} experts (global_bs {_most_tokens(call) * call.ep_world_size})"
        )

    def buffer_bytes(self, call: Call, chip: Chip) -> int:
        row, tokens, k = 2 * self._hidden(call), _most_tokens(call), call.expert_ids.shape[1]
        if chip.name == "a2":  # the A2 packs its rows, and the A3 has a place for each
            return 2 * (_capacity(call) * row + 2 * 2**20)
        sent = int(call.moe_expert_num) * _aligned(_aligned(row, 32) + 64, 512)
        return 2 * tokens * (sent + int(k + call.shared_expert_num) * _aligned(row, 512))

    def _hidden(self, call: Call) -> int:
        return int(getattr(call, self.rows).shape[1])


class Dispatch(_Mc2, name="npu::npu_moe_distribute_dispatch_v2", chips=A2_A3):
    """Rows arrive in the order of their experts, and then of their ranks. The rest is undefined."""

    counted_as, rows = "mc2_dispatch", "x"

    def check(self, call: Call, chip: Chip) -> None:
        super().check(call, chip)
        refuse_unmodelled(call, dict.fromkeys(("scales", "y_dtype", "x_dtype", "scales_dtype")))
        if call.expert_scales is not None:
            require(chip.name == "a2", "only the A2 takes expert_scales", Source.DOCS)
            _require_weights(call)
        require(call.quant_mode in (0, 2), "quant_mode must be 0 or 2", Source.DOCS)
        require(len(call.x) == len(call.expert_ids), "expert_ids needs a row a token", Source.DOCS)

    def terms(self, call: Call, chip: Chip) -> str:
        return f"{super().terms(call, chip)} with quant_mode {call.quant_mode}"

    def pack(self, call: Call, chip: Chip) -> _Parts:
        ids, rows = _real_ids(call).flatten(), _as_bytes(call.x)
        if call.quant_mode:
            rows = torch.cat([*map(_as_bytes, quantize_rows(call.x))], 1)
        labels = torch.stack([ids % _local(call), torch.arange(len(ids))], 1).int()
        return [
            (mine := labels[ids // _local(call) == rank], rows[mine[:, 1] // _choices(call)])
            for rank in range(call.ep_world_size)
        ]

    def unpack(self, call: Call, chip: Chip, arrived: _Parts) -> Results:
        hidden, ranks = self._hidden(call), call.ep_world_size
        labels, origins, data = _merged(arrived, hidden + 4 if call.quant_mode else 2 * hidden)
        places, order = (labels[:, 0] * ranks + origins).sort(stable=True)
        data, count = data[order], len(order)
        scales = torch.full((_capacity(call),), torch.nan)
        if call.quant_mode:
            rows = torch.full((len(scales), hidden), 127, dtype=torch.int8)
            rows[:count] = data[:, :hidden].view(torch.int8)
            scales[:count] = _from_bytes(data[:, hidden:], torch.float32)[:, 0]
        else:
            rows = torch.full((len(scales), hidden), torch.nan, dtype=call.x.dtype)
            rows[:count] = _from_bytes(data, rows.dtype)
        info = torch.full((len(rows), _INFO_A_ROW), -1)
        info[:count, :2] = torch.stack([origins, labels[:, 1]], 1)[order]
        received = places.bincount(minlength=call.moe_expert_num)
        counts = received.view(-1, ranks).sum(1)
        counts = counts if call.expert_token_nums_type else counts.cumsum(0)
        spare = torch.full((0 if call.expert_scales is None else _two_level_counts(call),), -1)
        return rows, scales, info, counts, torch.cat([received.cumsum(0), spare]), None, None


class Combine(_Mc2, name="npu::npu_moe_distribute_combine_v2", chips=A2_A3):
    """The rows of tokens that the mask leaves out are undefined."""

    counted_as, rows = "mc2_combine", "expand_x"

    def check(self, call: Call, chip: Chip) -> None:
        super().check(call, chip)
        refuse_unmodelled(call, {"shared_expert_x": None, "ori_x": None, "comm_quant_mode": 0})
        integers = "assist_info_for_combine", "ep_send_counts"
        require_one_type(call, integers, (torch.int32,), Source.DOCS)
        _require_weights(call)
        require_shape(call, "expand_x", (_capacity(call), self._hidden(call)), Source.DOCS)
        require_shape(call, integers[0], (_capacity(call) * _INFO_A_ROW,), Source.DOCS)
        shapes = [(call.moe_expert_num + spare,) for spare in (0, _two_level_counts(call))]
        require_shape_among(call, "ep_send_counts", shapes, Source.DOCS)

    def pack(self, call: Call, chip: Chip) -> _Parts:
        info = call.assist_info_for_combine.view(-1, _INFO_A_ROW)
        count = int(call.ep_send_counts[call.moe_expert_num - 1])
        require(
            count == (info[:, 0] >= 0).sum() and (info[:, 0] < call.ep_world_size).all(),
            "assist_info_for_combine and ep_send_counts must be those of one dispatch",
            Source.DOCS,
        )
        rows = _as_bytes(call.expand_x)
        return [(info[at := info[:, 0] == r, :2], rows[at]) for r in range(call.ep_world_size)]

    def unpack(self, call: Call, chip: Chip, arrived: _Parts) -> Results:
        hidden, real = self._hidden(call), _real_ids(call)
        labels, origins, data = _merged(arrived, 2 * hidden)
        choices, order = labels[:, 1].long().sort()
        require(
            torch.equal(choices, torch.arange(real.numel()))
            and torch.equal(origins[order], real.flatten().long() // _local(call)),
            "expert_ids and x_active_mask must be those of the dispatch",
            Source.DOCS,
        )
        rows = _from_bytes(data[order], call.expand_x.dtype).float().view(*real.shape, hidden)
        result = torch.full((len(call.expert_ids), hidden), torch.nan)
        result[: len(real)] = (rows * call.expert_scales[: len(real), :, None]).sum(1)
        return result


def _require_weights(call: Call) -> None:
    require_one_type(call, ("expert_scales",), (torch.float32,), Source.DOCS)
    require_shape(call, "expert_scales", call.expert_ids.shape, Source.DOCS)


def _two_level_counts(call: Call) -> int:
    """What torch_npu adds to the counts when a dispatch has expert_scales. A server has 8 ranks."""
    ranks = int(call.ep_world_size)
    return 2 * _most_tokens(call) * ranks * _choices(call) * (ranks // 8)


def _real_ids(call: Call) -> Tensor:
    ids: Tensor = call.expert_ids
    return ids if call.x_active_mask is None else ids[: int(call.x_active_mask.sum())]


def _choices(call: Call) -> int:
    return int(call.expert_ids.shape[1])


def _local(call: Call) -> int:
    return int(call.moe_expert_num // call.ep_world_size)


def _most_tokens(call: Call) -> int:
    return int(call.global_bs // call.ep_world_size if call.global_bs else len(call.expert_ids))


def _capacity(call: Call) -> int:
    """The most rows that can arrive at one rank."""
    return _most_tokens(call) * int(call.ep_world_size) * min(_local(call), _choices(call))


def _aligned(size: int, unit: int) -> int:
    return size + -size % unit


def _as_bytes(rows: Tensor) -> Tensor:
    return rows.contiguous().view(torch.uint8)


def _from_bytes(data: Tensor, dtype: torch.dtype) -> Tensor:
    rows = torch.empty(len(data), data.shape[1] // dtype.itemsize, dtype=dtype)
    rows.view(torch.uint8).copy_(data)  # a view of `data` might not be aligned
    return rows


def _merged(arrived: _Parts, width: int) -> tuple[Tensor, Tensor, Tensor]:
    """All ranks' labels, the rank that each came from, and the rows."""
    labels, rows = zip(*arrived, strict=True)
    origins = torch.arange(len(labels)).repeat_interleave(torch.tensor([*map(len, labels)]))
    return torch.cat(labels), origins, torch.cat(rows).view(-1, width)
