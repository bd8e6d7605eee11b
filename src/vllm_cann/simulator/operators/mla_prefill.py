"""MLA's prefill: gathering a context, attending to up-projected keys, and merging the results."""

from itertools import pairwise

import torch
from torch import Tensor

from vllm_cann.hardware import Chip
from vllm_cann.simulator.chips import A2_A3
from vllm_cann.simulator.errors import Source, require
from vllm_cann.simulator.operators.attention_math import CAUSAL, EVERYTHING, RequestQKV, attend
from vllm_cann.simulator.operators.base import Blocks, Call, Operator, Results
from vllm_cann.simulator.operators.fused_attention import CAUSAL_MODE, FusedInferAttention
from vllm_cann.simulator.operators.limits import (
    FLOATS,
    given,
    require_contiguous,
    require_ndim,
    require_one_type,
    require_shape,
)
from vllm_cann.simulator.operators.mla_decode import HEAD_SIZE, ROPE_HEAD_DIM, is_mla_call
from vllm_cann.simulator.operators.paging import blocks_within

_MOST_TOKEN_BYTES = 148 * 1024
_MOST_PARTS = 16


class WithMLAPrefill(FusedInferAttention, name="npu::npu_fused_infer_attention_score", chips=A2_A3):
    """Fused infer attention, extended to heads of 128 with separate rope parts.

    A request may have no keys. Its output is then 0, and its log sum is +inf.
    """

    def check(self, call: Call, chip: Chip) -> None:
        if not _is_prefill(call):
            super().check(call, chip)
            return
        ropes = given(call, "query_rope key_rope")
        require(len(ropes) == 2, "query_rope and key_rope must be given together", Source.DOCS)
        require(call.block_table is None, "MLA with heads of 128 cannot be paged", Source.CANN)
        require(call.sparse_mode in (0, 3), "only sparse_mode 0 and 3 are modelled", Source.ASSUMED)
        require_one_type(call, ("query", *ropes), FLOATS, Source.DOCS)
        require_contiguous(call, ropes, Source.DOCS)
        for name in "query", "key":
            rows = getattr(call, name).shape[:-1]
            require_shape(call, f"{name}_rope", (*rows, ROPE_HEAD_DIM), Source.DOCS)
        require(call.key_rope.numel(), "key_rope must not be empty", Source.CANN)
        super().check(_without_rope(call), chip)

    def compute(self, call: Call, chip: Chip) -> Results:
        if not _is_prefill(call):
            return super().compute(call, chip)
        queries = torch.tensor([0, *call.actual_seq_lengths]).diff()
        keys = torch.tensor([0, *call.actual_seq_lengths_kv]).diff()
        requests = map(
            RequestQKV,
            torch.cat((call.query, call.query_rope), -1).split(queries.tolist()),
            torch.cat((call.key, call.key_rope), -1).split(keys.tolist()),
            torch.nn.functional.pad(call.value, (0, ROPE_HEAD_DIM)).split(keys.tolist()),
        )
        band = CAUSAL if call.sparse_mode == CAUSAL_MODE else EVERYTHING
        output, lse = attend(requests, call.scale, band)
        has_no_keys = (keys == 0).repeat_interleave(queries)
        output[has_no_keys] = 0
        lse[has_no_keys] = torch.inf
        return output[..., :HEAD_SIZE], lse if call.softmax_lse_flag else None


def _is_prefill(call: Call) -> bool:
    return is_mla_call(call) and bool(call.query.shape[-1] == HEAD_SIZE)


def _without_rope(call: Call) -> Call:
    """The call as ordinary attention, without its rule that each request has keys."""
    changes: dict[str, object] = {"query_rope": None, "key_rope": None}
    query_ends = call.actual_seq_lengths or []
    key_ends = call.actual_seq_lengths_kv or []
    if call.sparse_mode != CAUSAL_MODE and query_ends and len(query_ends) == len(key_ends):
        is_sorted = all(a <= b for ends in (query_ends, key_ends) for a, b in pairwise((0, *ends)))
        require(is_sorted, "both lists of lengths must be cumulative", Source.DOCS)
        changes["actual_seq_lengths"] = [*[0] * (len(query_ends) - 1), query_ends[-1]]
        changes["actual_seq_lengths_kv"] = [*[0] * (len(key_ends) - 1), key_ends[-1]]
    return Call(**vars(call) | changes)


class AttentionUpdate(Operator, name="npu::npu_attention_update", chips=A2_A3):
    """Merges attention over parts of the keys. It leaves out a part whose log sum is +inf."""

    def check(self, call: Call, chip: Chip) -> None:
        require(
            0 < len(call.lse) == len(call.local_out) <= _MOST_PARTS,
            f"lse and local_out must list the same 1 to {_MOST_PARTS} parts",
            Source.DOCS,
        )
        require(call.update_type in (0, 1), "update_type must be 0 or 1", Source.CANN)
        first = call.local_out[0]
        for lse, local_out in zip(call.lse, call.local_out, strict=True):
            part = Call(lse=lse, local_out=local_out, first=first)
            require_one_type(part, ("lse",), (torch.float32,), Source.CANN)
            require_one_type(part, ("local_out", "first"), FLOATS, Source.DOCS)
            require_ndim(part, "local_out", 2, Source.CANN)
            require_shape(part, "local_out", first.shape, Source.CANN)
            require_shape(part, "lse", first.shape[:1], Source.CANN)
        require(
            first.shape[1] in range(8, 513, 8),
            "the head size must be a multiple of 8 up to 512",
            Source.CANN,
        )

    def compute(self, call: Call, chip: Chip) -> Results:
        parts = torch.stack(call.lse)
        parts[parts == torch.inf] = -torch.inf
        total = parts.logsumexp(0)
        merged = (torch.stack(call.local_out) * (parts - total).exp()[..., None]).sum(0)
        return merged, total if call.update_type else None


class GatherPaKvCache(Operator, name="npu::npu_gather_pa_kv_cache", chips=A2_A3):
    uses_part_of = "key_cache", "value_cache"
    only_writes = "key", "value"

    def check(self, call: Call, chip: Chip) -> None:
        require(not call.is_seq_lens_cumsum, "cumulative seq_lens are not modelled", Source.ASSUMED)
        indices = given(call, "block_tables seq_lens seq_offset")
        require_one_type(call, indices, (torch.int32, torch.int64), Source.CANN)
        require_ndim(call, "block_tables", 2, Source.CANN)
        for name in indices[1:]:
            require_shape(call, name, (len(call.block_tables),), Source.CANN)
        for name in "key", "value":
            cache = f"{name}_cache"
            require_one_type(call, (name, cache), (*FLOATS, torch.int8), Source.CANN)
            require_ndim(call, cache, 4, Source.CANN)
            token = getattr(call, cache).shape[2:]
            require_shape(call, cache, (*call.key_cache.shape[:2], *token), Source.CANN)
            require_shape(call, name, (len(call.key), *token), Source.CANN)
            require(
                token.numel() * getattr(call, name).itemsize <= _MOST_TOKEN_BYTES,
                f"a token's {name} must take at most 148 KiB",
                Source.CANN,
            )

    def check_values(self, call: Call, chip: Chip) -> None:
        blocks, size = call.key_cache.shape[:2]
        starts = self._starts(call)
        lengths = call.seq_lens
        require(lengths.sum() == len(call.key), "seq_lens must sum to key's rows", Source.CANN)
        require(not (starts % size).any(), "seq_offset must be whole blocks", Source.WHEEL)
        require(
            torch.minimum(starts, lengths).min() >= 0
            and (starts + lengths)[lengths > 0].le(call.block_tables.shape[1] * size).all(),
            "each context must lie within its row of block_tables",
            Source.WHEEL,
        )
        used = self._token_locations(call)[0]
        require(
            ((used >= 0) & (used < blocks)).all(),
            f"the blocks in use must lie in [0, {blocks})",
            Source.WHEEL,
        )

    def blocks_used(self, call: Call, chip: Chip) -> Blocks:
        ends = self._starts(call) + call.seq_lens
        size = call.key_cache.shape[1]
        return (call.key_cache, call.value_cache), blocks_within(call.block_tables, ends, size)

    @staticmethod
    def _starts(call: Call) -> Tensor:
        starts: Tensor = call.seq_lens * 0 if call.seq_offset is None else call.seq_offset
        return starts

    def _token_locations(self, call: Call) -> tuple[Tensor, Tensor]:
        """Each token's block, and its offset in that block."""
        spans = zip(self._starts(call).tolist(), call.seq_lens.tolist(), strict=True)
        positions = torch.cat([torch.arange(start, start + length) for start, length in spans])
        rows = torch.repeat_interleave(call.seq_lens.long())
        size = call.key_cache.shape[1]
        return call.block_tables[rows, positions // size].long(), positions % size

    def compute(self, call: Call, chip: Chip) -> Results:
        locations = self._token_locations(call)
        call.key.copy_(call.key_cache[locations])
        call.value.copy_(call.value_cache[locations])
        return None
