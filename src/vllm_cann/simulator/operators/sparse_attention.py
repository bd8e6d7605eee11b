"""Sparse attention: the lightning indexer, and MLA over the positions that it selects.

Only packed queries (TND) and a paged cache are modelled. What is cited as CANN is from the copies
of its kernels that vllm-ascend ships. They write nothing to the rows after the last request.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import ClassVar

import torch
from torch import Tensor

from vllm_cann.hardware import Chip
from vllm_cann.simulator.chips import A2_A3
from vllm_cann.simulator.errors import Source, require
from vllm_cann.simulator.operators.base import Blocks, Call, Operator, Results
from vllm_cann.simulator.operators.limits import (
    HALF_FLOATS,
    given,
    refuse_unmodelled,
    require_contiguous,
    require_ndim,
    require_one_type,
    require_shape,
)
from vllm_cann.simulator.operators.mla_decode import HEAD_COUNTS, KV_LORA_RANK, ROPE_HEAD_DIM
from vllm_cann.simulator.operators.paging import blocks_within

_UNLIMITED = 2**63 - 1
_INDEX_HEAD_SIZE = 128
_MOST_INDEX_HEADS = 64
_TILE = 128
_ROW_BYTES = KV_LORA_RANK, 2 * ROPE_HEAD_DIM, 4 * KV_LORA_RANK // _TILE
_TOKENS_AT_ONCE = 256  # bounds the simulator's own memory


class _Paged(Operator):
    """What the four operators share. They name the keys' layout and lengths differently."""

    suffix: ClassVar[str]
    caches: ClassVar[tuple[str, ...]]

    def lengths(self, call: Call) -> Tensor:
        lengths: Tensor = getattr(call, f"actual_seq_lengths_{self.suffix}")
        return lengths

    def check(self, call: Call, chip: Chip) -> None:
        refuse_unmodelled(call, {"layout_query": "TND", f"layout_{self.suffix}": "PA_BSND"})
        require(call.sparse_mode in (0, 3), "sparse_mode must be 0 or 3", Source.DOCS)
        is_default = call.pre_tokens == call.next_tokens == _UNLIMITED
        require(is_default, "pre_tokens and next_tokens must keep their defaults", Source.DOCS)
        tables = "block_table", "actual_seq_lengths_query", f"actual_seq_lengths_{self.suffix}"
        is_complete = given(call, " ".join(tables)) == tables
        require(is_complete, "a paged cache needs block_table and both lengths", Source.DOCS)
        require_one_type(call, tables, (torch.int32,), Source.DOCS)
        for name, ndim in ("query", 3), ("key", 4), ("block_table", 2):
            require_ndim(call, name, ndim, Source.DOCS)
        for name in tables[1:]:
            require_shape(call, name, (len(call.block_table),), Source.CANN)
        require(
            call.key.shape[1] in range(16, 1025, 16),
            "the block size must be a multiple of 16 up to 1024",
            Source.DOCS,
        )

    def check_shapes(self, call: Call, **shapes: tuple[int, ...]) -> None:
        for name, shape in shapes.items():
            require_shape(call, name, shape, Source.DOCS)
        require_contiguous(call, tuple(shapes), Source.DOCS)

    def check_values(self, call: Call, chip: Chip) -> None:
        ends = [0, *call.actual_seq_lengths_query.tolist()]
        require(ends == sorted(ends), "actual_seq_lengths_query must not fall", Source.DOCS)
        require(
            ends[-1] == len(call.query),
            f"actual_seq_lengths_query must end at the number of tokens, {len(call.query)}",
            Source.CANN,
        )
        lengths = self.lengths(call)
        capacity = call.block_table.shape[1] * call.key.shape[1]
        fits = lengths.min() >= 0 and lengths.max() <= capacity
        require(fits, f"the keys' lengths must lie in [0, {capacity}]", Source.DOCS)
        blocks = blocks_within(call.block_table, lengths, call.key.shape[1])
        is_inside = ((blocks >= 0) & (blocks < len(call.key))).all()
        require(is_inside, "block_table names a block outside the cache", Source.CANN)

    def blocks_used(self, call: Call, chip: Chip) -> Blocks:
        blocks = blocks_within(call.block_table, self.lengths(call), call.key.shape[1])
        return [getattr(call, name) for name in self.caches], blocks

    def pieces(self, call: Call) -> Iterator[tuple[slice, Tensor, list[Tensor]]]:
        """Runs of one request's tokens, how many keys each token sees, and the request's cache."""
        spans = pairwise([0, *call.actual_seq_lengths_query.tolist()])
        requests = zip(spans, call.block_table, self.lengths(call).tolist(), strict=True)
        for (start, end), row, length in requests:
            blocks = row[: -(-length // call.key.shape[1])]
            context = [getattr(call, name)[blocks].flatten(0, 2)[:length] for name in self.caches]
            for first in range(start, end, _TOKENS_AT_ONCE):
                last = min(first + _TOKENS_AT_ONCE, end)
                later_tokens = (end - 1 - torch.arange(first, last)) * (call.sparse_mode == 3)
                yield slice(first, last), length - later_tokens, context


class LightningIndexer(_Paged, name="npu::npu_lightning_indexer", chips=A2_A3):
    """The positions come best first."""

    suffix = "key"
    caches: ClassVar[tuple[str, ...]] = ("key",)

    def check(self, call: Call, chip: Chip) -> None:
        super().check(call, chip)
        tokens, heads, _ = call.query.shape
        require(heads <= _MOST_INDEX_HEADS, "query may have at most 64 heads", Source.DOCS)
        self.check_shapes(
            call,
            query=(tokens, heads, _INDEX_HEAD_SIZE),
            key=(*call.key.shape[:2], 1, _INDEX_HEAD_SIZE),
            weights=(tokens, heads),
        )
        self.check_variant(call)

    def check_variant(self, call: Call) -> None:
        require(not call.return_value, "return_value is not for a paged cache", Source.DOCS)
        weights = () if call.weights.dtype == torch.float32 else ("weights",)
        require_one_type(call, ("query", "key", *weights), HALF_FLOATS, Source.DOCS)
        require(
            call.sparse_count in (*range(1, 2049), *range(3072, 8193, 1024)),
            "sparse_count must be 1 to 2048, or a multiple of 1024 up to 8192",
            Source.DOCS,
        )

    def weights(self, call: Call) -> Tensor:
        weights: Tensor = call.weights.float()
        return weights

    def compute(self, call: Call, chip: Chip) -> Results:
        result = torch.full((len(call.query), call.sparse_count), -1)
        weights = self.weights(call)
        for tokens, seen, (keys, *scales) in self.pieces(call):
            products = (call.query[tokens].float() @ keys.float().T).relu()
            scores = (weights[tokens, None] @ products)[:, 0] * (scales[0] if scales else 1)
            scores.masked_fill_(torch.arange(len(keys)) >= seen[:, None], -torch.inf)
            best = scores.sort(descending=True, stable=True).indices[:, : call.sparse_count]
            result[tokens, : best.shape[1]] = best.where(best < seen[:, None], -1)
        return [result[:, None]]


class QuantLightningIndexer(LightningIndexer, name="npu::npu_quant_lightning_indexer", chips=A2_A3):
    caches = "key", "key_dequant_scale"

    def check_variant(self, call: Call) -> None:
        refuse_unmodelled(call, dict.fromkeys(("query_dtype", "key_dtype")))
        require_one_type(call, ("query", "key"), (torch.int8,), Source.DOCS)
        factors = "weights", "query_dequant_scale", "key_dequant_scale"
        require_one_type(call, factors, (torch.float16,), Source.DOCS)
        self.check_shapes(
            call, query_dequant_scale=call.weights.shape, key_dequant_scale=call.key.shape[:3]
        )
        is_per_head = call.query_quant_mode == call.key_quant_mode == 0
        require(is_per_head, "query_quant_mode and key_quant_mode must be 0", Source.DOCS)
        require(1 <= call.sparse_count <= 2048, "sparse_count must be 1 to 2048", Source.DOCS)

    def weights(self, call: Call) -> Tensor:
        weights: Tensor = call.weights * call.query_dequant_scale
        fits = not weights.isinf().any()
        require(fits, "weights times query_dequant_scale must fit float16", Source.DOCS)
        return weights.float()


class SparseFlashAttention(_Paged, name="npu::npu_sparse_flash_attention", chips=A2_A3):
    """The kernel skips an index that the token cannot see, and gives zeros if it sees no key."""

    suffix = "kv"
    caches: ClassVar[tuple[str, ...]] = "key", "key_rope"
    head_counts: ClassVar[tuple[int, ...]] = HEAD_COUNTS

    def check(self, call: Call, chip: Chip) -> None:
        super().check(call, chip)
        refuse_unmodelled(call, {"sparse_block_size": 1})
        require(call.attention_mode == 2, "attention_mode must be 2", Source.DOCS)
        tokens, heads, _ = call.query.shape
        require(
            heads in self.head_counts,
            f"the number of heads must be one of {self.head_counts}, not {heads}",
            Source.DOCS,
        )
        require_one_type(call, ("sparse_indices",), (torch.int32,), Source.DOCS)
        self.check_shapes(call, sparse_indices=(tokens, 1, call.sparse_indices.shape[-1]))
        self.check_variant(call, (tokens, heads), (*call.key.shape[:2], 1))
        is_shared = call.value is not None and call.value.data_ptr() == call.key.data_ptr()
        require(is_shared, "key and value must be the same latents", Source.DOCS)

    def check_variant(self, call: Call, rows: tuple[int, ...], pages: tuple[int, ...]) -> None:
        require(call.sinks is None, "this chip takes no sinks", Source.DOCS)
        is_plain = not call.return_softmax_lse
        require(is_plain, "return_softmax_lse is not for a paged cache", Source.DOCS)
        has_both = len(given(call, "query_rope key_rope")) == 2
        require(has_both, "query_rope and key_rope must be given", Source.CANN)
        floats = given(call, "query key value query_rope key_rope")
        require_one_type(call, floats, HALF_FLOATS, Source.DOCS)
        self.check_shapes(
            call,
            query=(*rows, KV_LORA_RANK),
            query_rope=(*rows, ROPE_HEAD_DIM),
            key=(*pages, KV_LORA_RANK),
            key_rope=(*pages, ROPE_HEAD_DIM),
        )

    def queries(self, call: Call) -> Tensor:
        return torch.cat((call.query, call.query_rope), -1)

    def keys(self, call: Call, context: list[Tensor]) -> Tensor:
        return torch.cat(context, -1)

    def compute(self, call: Call, chip: Chip) -> Results:
        queries = self.queries(call).float()
        result = torch.zeros(*queries.shape[:2], KV_LORA_RANK)
        for tokens, seen, context in self.pieces(call):
            keys = self.keys(call, context).float()
            indices = call.sparse_indices[tokens, 0].long()
            is_valid = (indices >= 0) & (indices < seen[:, None])
            # The kernel reads no more indices than the token sees keys.
            is_read = torch.arange(indices.shape[1]) < seen[:, None]
            is_in_order = (is_valid[:, 1:] <= is_valid[:, :-1]).all() & (is_valid <= is_read).all()
            require(is_in_order, "the valid sparse_indices must come first", Source.DOCS)
            # An index that is repeated counts as often as it is given.
            counts = torch.zeros(len(indices), len(keys) + 1)
            counts.scatter_add_(1, indices.where(is_valid, len(keys)), is_valid.float())
            scores = queries[tokens] @ keys.T * call.scale_value + counts[:, None, :-1].log()
            weights = scores.softmax(-1).where(is_valid[:, :1, None], 0)
            result[tokens] = weights.to(call.query.dtype).float() @ keys[:, :KV_LORA_RANK]
        return [result]


class KvQuantSparseFlashAttention(
    SparseFlashAttention, name="npu::npu_kv_quant_sparse_flash_attention", chips=A2_A3
):
    """A row of the cache has an int8 latent, its rope key, and a float32 scale for each tile."""

    caches = ("key",)
    head_counts = *HEAD_COUNTS, 48

    def check_variant(self, call: Call, rows: tuple[int, ...], pages: tuple[int, ...]) -> None:
        refuse_unmodelled(call, dict.fromkeys(("key_dtype", "value_dtype")))
        fixed = {"key_quant_mode": 2, "value_quant_mode": 2, "quant_scale_repo_mode": 1}
        for name, value in (fixed | {"tile_size": _TILE, "rope_head_dim": ROPE_HEAD_DIM}).items():
            require(getattr(call, name) == value, f"{name} must be {value}", Source.DOCS)
        scales = given(call, "key_dequant_scale value_dequant_scale")
        require(not scales, "the scales must be in the cache's rows", Source.DOCS)
        require_one_type(call, ("query",), HALF_FLOATS, Source.DOCS)
        require_one_type(call, ("key", "value"), (torch.int8,), Source.DOCS)
        self.check_shapes(
            call, query=(*rows, KV_LORA_RANK + ROPE_HEAD_DIM), key=(*pages, sum(_ROW_BYTES))
        )

    def queries(self, call: Call) -> Tensor:
        query: Tensor = call.query
        return query

    def keys(self, call: Call, context: list[Tensor]) -> Tensor:
        values, rope, scales = torch.split(context[0], list(_ROW_BYTES), -1)
        latents = values * scales.view(torch.float32).repeat_interleave(_TILE, -1)
        return torch.cat((latents.to(call.query.dtype), rope.view(call.query.dtype)), -1)
