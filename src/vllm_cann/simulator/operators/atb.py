"""Attention from the ATB library, the only attention that the 310P has.

These operators have no documentation of their own. Limits marked `Source.DOCS` come from their
`_v2` siblings in `torch_npu.atb`, which run the same ATB operations.
"""

from collections.abc import Iterator

import torch

from vllm_cann.hardware import Chip
from vllm_cann.simulator.chips import A2_A3_310P, MODELLED_ON_310P, ONLY_310P
from vllm_cann.simulator.errors import Source, require
from vllm_cann.simulator.formats import is_nz
from vllm_cann.simulator.operators.attention_math import CAUSAL, EVERYTHING, RequestQKV, attend
from vllm_cann.simulator.operators.base import Blocks, Call, Operator, Results
from vllm_cann.simulator.operators.limits import (
    HALF_FLOATS,
    refuse_unmodelled,
    require_contiguous,
    require_ndim,
    require_one_type,
    require_shape,
)
from vllm_cann.simulator.operators.masks import SIDE, CausalMask
from vllm_cann.simulator.operators.paging import PagedKVCache, blocks_within

TILE = 16
CACHES = ("key_cache", "value_cache")

# vllm-ascend hides a key with -inf, and torch_npu's test with -60000.
_FLASH_MASK = CausalMask(masked_values=(-torch.inf, -60000), tiled=True)


class ReshapeAndCache(Operator, name="atb::_npu_reshape_and_cache", chips=A2_A3_310P):
    in_nz = CACHES

    def check(self, call: Call, chip: Chip) -> None:
        require_one_type(call, ("key", "value", *CACHES), HALF_FLOATS, Source.PRACTICE)
        require_one_type(call, ("slot_indices",), (torch.int32,), Source.PRACTICE)
        require_ndim(call, "key", 3, Source.PRACTICE)
        require_shape(call, "value", call.key.shape, Source.PRACTICE)
        require_shape(call, "slot_indices", call.key.shape[:1], Source.PRACTICE)
        _, kv_heads, head_size = call.key.shape
        if chip.name == "310p":
            _check_tiled_caches(call, kv_heads, head_size)
            return
        for name in CACHES:
            require(not is_nz(getattr(call, name)), f"{name} must be ND", Source.PRACTICE)
            shape = (*call.key_cache.shape[:2], kv_heads, head_size)
            require_shape(call, name, shape, Source.PRACTICE)
        require_contiguous(call, CACHES, Source.PRACTICE)

    def check_values(self, call: Call, chip: Chip) -> None:
        _cache(call, chip).check_slots(call.slot_indices, Source.ASSUMED)

    def blocks_used(self, call: Call, chip: Chip) -> Blocks:
        blocks = call.slot_indices // _cache(call, chip).block_size
        return (call.key_cache, call.value_cache), blocks

    def compute(self, call: Call, chip: Chip) -> Results:
        _cache(call, chip).write(call.key, call.value, call.slot_indices)
        return None


class FlashAttention(Operator, name="atb::_npu_flash_attention_v3", chips=ONLY_310P):
    """Causal attention among the new tokens alone."""

    on_host = ("seq_len",)
    in_nz = ("mask",)

    def check(self, call: Call, chip: Chip) -> None:
        require(call.mask_type in (None, 3), "mask_type must be 3", Source.WHEEL)
        _check_unpaged(call, others=("mask",))
        require_shape(call, "mask", (1, SIDE // TILE, SIDE, TILE), Source.WHEEL)
        require(is_nz(call.mask), "mask must be NZ", Source.WHEEL)

    def check_values(self, call: Call, chip: Chip) -> None:
        require(
            _FLASH_MASK.matches(call.mask),
            "mask must hold the tiles of a matrix with -inf above the diagonal and 0 elsewhere",
            Source.PRACTICE,
        )

    def compute(self, call: Call, chip: Chip) -> Results:
        call.out.copy_(attend(_unpaged_requests(call), call.scale_value, CAUSAL)[0])
        return None


class UnmaskedAttention(Operator, name="atb::_npu_flash_attention_unpad", chips=MODELLED_ON_310P):
    """Bidirectional attention within each request."""

    on_host = ("seq_len",)

    def check(self, call: Call, chip: Chip) -> None:
        _check_unpaged(call, others=())

    def compute(self, call: Call, chip: Chip) -> Results:
        call.out.copy_(attend(_unpaged_requests(call), call.scale_value, EVERYTHING)[0])
        return None


def _check_unpaged(call: Call, others: tuple[str, ...]) -> None:
    _check_query_and_out(call, others=("key", "value", *others))
    tokens, _, head_size = call.query.shape
    for name in ("key", "value"):
        require_shape(call, name, (tokens, call.num_kv_heads, head_size), Source.DOCS)
    _check_query_lengths(call)
    require(len(call.seq_len) <= 2000, "a call takes at most 2000 requests", Source.DOCS)


def _unpaged_requests(call: Call) -> Iterator[RequestQKV]:
    lengths = call.seq_len.tolist()
    return map(
        RequestQKV, *(tensor.split(lengths) for tensor in (call.query, call.key, call.value))
    )


class _AttentionOverCache(Operator):
    """Paged attention. A request's queries are the last of its `context_lens` cached tokens."""

    in_nz = (*CACHES, "mask")

    def query_lengths(self, call: Call) -> list[int]:
        raise NotImplementedError

    def check_paging(self, call: Call) -> None:
        _check_tiled_caches(call, call.num_kv_heads, call.query.shape[2])
        requests = len(self.query_lengths(call))
        require(requests <= 2048, "a call takes at most 2048 requests", Source.DOCS)
        require_one_type(call, ("block_table", "context_lens"), (torch.int32,), Source.DOCS)
        require_ndim(call, "block_table", 2, Source.DOCS)
        require_shape(call, "block_table", (requests, call.block_table.shape[1]), Source.DOCS)
        require_shape(call, "context_lens", (requests,), Source.DOCS)

    def check_values(self, call: Call, chip: Chip) -> None:
        table = call.block_table
        blocks = len(call.key_cache)
        require(
            ((table >= 0) & (table < blocks)).all(),
            f"every entry of block_table, used or not, must lie in [0, {blocks})",
            Source.DOCS,
        )
        capacity = table.shape[1] * _cache(call, chip).block_size
        require(
            (call.context_lens <= capacity).all(),
            f"context_lens must be at most {capacity}, which a row of block_table covers",
            Source.DOCS,
        )
        require(
            (call.context_lens >= torch.tensor(self.query_lengths(call))).all(),
            "context_lens must count each request's queries too",
            Source.PRACTICE,
        )

    def blocks_used(self, call: Call, chip: Chip) -> Blocks:
        blocks = blocks_within(call.block_table, call.context_lens, _cache(call, chip).block_size)
        return (call.key_cache, call.value_cache), blocks

    def compute(self, call: Call, chip: Chip) -> Results:
        requests = _cache(call, chip).requests(
            call.query.split(self.query_lengths(call)), call.block_table, call.context_lens.tolist()
        )
        call.out.copy_(attend(requests, call.scale_value, CAUSAL)[0])
        return None


class PagedAttention(_AttentionOverCache, name="atb::_npu_paged_attention", chips=MODELLED_ON_310P):
    def query_lengths(self, call: Call) -> list[int]:
        return [1] * len(call.query)

    def check(self, call: Call, chip: Chip) -> None:
        refuse_unmodelled(call, {"workspace": None})
        _check_query_and_out(call, others=CACHES)
        self.check_paging(call)


class SplitFuseAttention(
    _AttentionOverCache, name="atb::_npu_paged_attention_splitfuse", chips=MODELLED_ON_310P
):
    on_host = ("seq_len",)

    def query_lengths(self, call: Call) -> list[int]:
        return list(call.seq_len.tolist())

    def check(self, call: Call, chip: Chip) -> None:
        _check_query_and_out(call, others=(*CACHES, "mask"))
        _check_query_lengths(call)
        self.check_paging(call)
        require_ndim(call, "mask", 4, Source.PRACTICE)
        rows = len(call.query) + -len(call.query) % TILE
        require_shape(call, "mask", (1, call.mask.shape[1], rows, TILE), Source.PRACTICE)
        require(is_nz(call.mask), "mask must be NZ", Source.PRACTICE)

    def check_values(self, call: Call, chip: Chip) -> None:
        super().check_values(call, chip)
        matrix = call.mask[0].transpose(0, 1).flatten(1)[: len(call.query)]
        parts = matrix.split(self.query_lengths(call))
        for rows, context in zip(parts, call.context_lens.tolist(), strict=True):
            require(context <= matrix.shape[1], "mask must cover every context", Source.PRACTICE)
            causal = torch.full_like(rows[:, :context], -torch.inf).triu_(context - len(rows) + 1)
            require(
                rows[:, :context].equal(causal),
                "mask must hold each query's row of the causal matrix, with -inf",
                Source.PRACTICE,
            )


def _cache(call: Call, chip: Chip) -> PagedKVCache:
    view = PagedKVCache.from_tiles if chip.name == "310p" else PagedKVCache
    return view(call.key_cache, call.value_cache)


def _check_head_size(head_size: int) -> None:
    require(
        0 < head_size <= 256 and head_size % TILE == 0,
        f"the head size must be a multiple of 16 up to 256, not {head_size}",
        Source.DOCS,
    )


def _check_query_and_out(call: Call, others: tuple[str, ...]) -> None:
    require_one_type(call, ("query", *others, "out"), (torch.float16,), Source.DOCS)
    require_ndim(call, "query", 3, Source.DOCS)
    tokens, heads, head_size = call.query.shape
    require(tokens and heads, "query must not be empty", Source.DOCS)
    require(heads == call.num_heads, f"num_heads must be the query's {heads}", Source.DOCS)
    require(
        call.num_kv_heads > 0 and heads % call.num_kv_heads == 0,
        "each KV head must serve the same number of query heads",
        Source.DOCS,
    )
    _check_head_size(head_size)
    require_shape(call, "out", call.query.shape, Source.DOCS)
    require_contiguous(call, ("out",), Source.ASSUMED)


def _check_query_lengths(call: Call) -> None:
    require_one_type(call, ("seq_len",), (torch.int32,), Source.PRACTICE)
    require_ndim(call, "seq_len", 1, Source.PRACTICE)
    lengths = call.seq_len.tolist()
    # The documentation rounds the tokens up to a multiple of 16. vllm-ascend does not.
    require(
        sum(lengths) == len(call.query) and min(lengths) > 0,
        f"seq_len must be positive and sum to the number of tokens, {len(call.query)}",
        Source.PRACTICE,
    )


def _check_tiled_caches(call: Call, kv_heads: int, head_size: int) -> None:
    _check_head_size(head_size)
    require_ndim(call, "key_cache", 4, Source.DOCS)
    blocks, _, block_size, _ = call.key_cache.shape
    shape = (blocks, kv_heads * head_size // TILE, block_size, TILE)
    for name in CACHES:
        require_shape(call, name, shape, Source.DOCS)
        require(is_nz(getattr(call, name)), f"{name} must be NZ", Source.DOCS)
    require_contiguous(call, CACHES, Source.PRACTICE)
    require(
        0 < block_size <= 128 and block_size % TILE == 0,
        f"the block size must be a multiple of 16 up to 128, not {block_size}",
        Source.DOCS,
    )
    require(
        block_size * head_size <= 128 * 128,
        f"block size * head size must be at most 16384, not {block_size * head_size}",
        Source.DOCS,
    )
