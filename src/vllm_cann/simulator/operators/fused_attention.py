"""Attention on the A2 and A3: the cache write and fused infer attention."""

from itertools import pairwise

import torch
from torch import Tensor

from vllm_cann.hardware import Chip
from vllm_cann.simulator.chips import A2_A3
from vllm_cann.simulator.errors import Source, require
from vllm_cann.simulator.operators import int8_cache, mla_decode
from vllm_cann.simulator.operators.attention_math import (
    CAUSAL,
    EVERYTHING,
    UNLIMITED,
    Band,
    RequestQKV,
    attend,
)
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
from vllm_cann.simulator.operators.paging import PagedKVCache, blocks_within, require_dense_blocks

UNMASKED_MODE = 0
CAUSAL_MODE = 3
BAND_MODE = 4
INT32_MAX = 2**31 - 1

_MASK = CausalMask(masked_values=(1,))
_UNMODELLED_ATTENTION_ARGUMENTS: dict[str, int | None] = {
    **dict.fromkeys(("dequant_scale1", "dequant_scale2", "quant_scale1", "quant_scale2")),
    **dict.fromkeys(("quant_offset2", "antiquant_scale", "antiquant_offset")),
    **dict.fromkeys(("antiquant_mode", "key_antiquant_mode", "value_antiquant_mode"), 0),
    **dict.fromkeys(("key_shared_prefix", "value_shared_prefix", "actual_shared_prefix_len")),
    "key_rope_antiquant_scale": None,
    **dict.fromkeys(("pse_shift", "query_padding_size", "kv_padding_size")),
    "inner_precise": 0,
}


class ScatterPaKvCache(Operator, name="npu::npu_scatter_pa_kv_cache", chips=A2_A3):
    """The cache write.

    CANN's documentation allows strided keys and values, but only in a mode that torch_npu cannot
    select. In torch_npu's mode, CANN neither copies them nor gives the kernel their strides.
    """

    reads_strided = "key_cache", "value_cache"

    def check(self, call: Call, chip: Chip) -> None:
        refuse_unmodelled(
            call, dict.fromkeys(("compress_lens", "compress_seq_offsets", "seq_lens"))
        )
        require(
            call.cache_mode in (None, "Norm"),
            "an ND cache needs cache_mode Norm; the default, PA_NZ, is not modelled",
            Source.DOCS,
        )
        data = ("key", "value", "key_cache", "value_cache")
        require_one_type(call, data, (*HALF_FLOATS, torch.int8), Source.CANN)
        require_one_type(call, ("slot_mapping",), (torch.int32, torch.int64), Source.DOCS)
        require_contiguous(call, ("key", "value", "slot_mapping"), Source.CANN)
        require_dense_blocks(call, self.reads_strided)
        require_ndim(call, "key", 3, Source.DOCS)
        require_shape(call, "value", (*call.key.shape[:2], call.value.shape[-1]), Source.DOCS)
        require_shape(call, "slot_mapping", call.key.shape[:1], Source.DOCS)
        pages = call.key_cache.shape[:2]
        require_shape(call, "key_cache", (*pages, *call.key.shape[1:]), Source.DOCS)
        require_shape(call, "value_cache", (*pages, *call.value.shape[1:]), Source.DOCS)
        require(
            len(call.key) <= pages.numel(),
            f"a cache of {pages.numel()} slots takes at most that many tokens, not {len(call.key)}",
            Source.CANN,
        )

    def check_values(self, call: Call, chip: Chip) -> None:
        PagedKVCache(call.key_cache, call.value_cache).check_slots(call.slot_mapping, Source.DOCS)

    def blocks_used(self, call: Call, chip: Chip) -> Blocks:
        return (call.key_cache, call.value_cache), call.slot_mapping // call.key_cache.shape[1]

    def compute(self, call: Call, chip: Chip) -> Results:
        PagedKVCache(call.key_cache, call.value_cache).write(
            call.key, call.value, call.slot_mapping
        )
        return None


class FusedInferAttention(Operator, name="npu::npu_fused_infer_attention_score", chips=A2_A3):
    """Attention over float keys in the TND or BSH layout, over an int8 cache, or for MLA decode.

    For TND, the documentation allows no paging, no float16, no grouped heads, one head size and
    fewer queries than keys, and says that one-token requests ignore the band. vllm-ascend relies on
    the opposite of each, so the limits of the other layouts apply instead. The documentation also
    wants a separate block for each entry of the block table, which prefix caching rules out.

    vllm-ascend pads a paged batch with requests that have no keys. Their result is NaN here.
    """

    reads_strided = "key", "value", "key_rope"

    def check(self, call: Call, chip: Chip) -> None:
        refuse_unmodelled(call, _UNMODELLED_ATTENTION_ARGUMENTS)
        if mla_decode.is_mla_call(call):
            refuse_unmodelled(call, dict.fromkeys(int8_cache.SCALES + int8_cache.OFFSETS))
            mla_decode.check(call)
            _check_block_table(call)
            if mla_decode.is_tnd(call):
                _check_sparse_mode(call)
            return
        if _is_int8(call):
            _check_int8_decode(call)
        elif call.input_layout == "BSH":
            _check_bsh(call)
        else:
            _check_tnd(call)
        require_shape(call, "value", call.key.shape, Source.DOCS)
        if hasattr(call, "out"):
            _check_outputs(call)

    def check_values(self, call: Call, chip: Chip) -> None:
        if _is_int8(call):
            int8_cache.check_mask_values(call)
        else:
            require(
                call.atten_mask is None or _MASK.matches(call.atten_mask),
                "atten_mask must hold 1 above the diagonal and 0 elsewhere",
                Source.DOCS,
            )
        if used := self.blocks_used(call, chip):
            require(
                ((used[1] >= 0) & (used[1] < len(call.key))).all(),
                f"the blocks in use must lie in [0, {len(call.key)})",
                Source.DOCS,
            )

    def blocks_used(self, call: Call, chip: Chip) -> Blocks:
        if call.block_table is None:
            return None
        caches = [x for x in (call.key, call.value, call.key_rope) if x is not None]
        lengths = torch.tensor(_key_lengths(call))
        return caches, blocks_within(call.block_table, lengths, call.block_size)

    def compute(self, call: Call, chip: Chip) -> Results:
        if mla_decode.is_mla_call(call):
            return mla_decode.compute(call), None
        if call.input_layout == "BSH" and not _is_int8(call):
            return attend_tnd(_bsh_as_tnd(call))[0].view(call.query.shape), None
        output, lse = _decode_int8(call) if _is_int8(call) else attend_tnd(call)
        return output, lse if call.softmax_lse_flag else None


def attend_tnd(call: Call) -> tuple[Tensor, Tensor]:
    queries = call.query.split(_differences(call.actual_seq_lengths))
    lengths = _key_lengths(call)
    requests = (
        map(RequestQKV, queries, call.key.split(lengths), call.value.split(lengths))
        if call.block_table is None
        else PagedKVCache(call.key, call.value).requests(queries, call.block_table, lengths)
    )
    band = {
        UNMASKED_MODE: EVERYTHING,
        CAUSAL_MODE: CAUSAL,
        BAND_MODE: Band(call.pre_tokens, call.next_tokens),
    }[call.sparse_mode]
    return attend(requests, call.scale, band)


def _decode_int8(call: Call) -> tuple[Tensor, Tensor]:
    lengths = _key_lengths(call)
    tokens = call.query.view(int8_cache.query_shape(call))[:, None]
    queries = [token if keys else token[:0] for token, keys in zip(tokens, lengths, strict=True)]
    requests = PagedKVCache(call.key, call.value).requests(queries, call.block_table, lengths)
    return int8_cache.decode(call, requests)


def _is_int8(call: Call) -> bool:
    return bool(call.key.dtype == torch.int8)


def _differences(ends: list[int]) -> list[int]:
    return [end - start for start, end in pairwise((0, *ends))]


def _key_lengths(call: Call) -> list[int]:
    lengths = list(call.actual_seq_lengths_kv)
    return _differences(lengths) if call.block_table is None else lengths


def _kv_heads(call: Call) -> int:
    return int(call.num_key_value_heads or call.num_heads)


def _check_cumulative(ends: list[int] | None, name: str, tokens: int) -> None:
    require(
        ends and min(_differences(ends)) >= 0 and ends[-1] == tokens,
        f"{name} must be cumulative and end at the number of tokens, {tokens}",
        Source.PRACTICE,
    )


def _check_tnd(call: Call) -> None:
    require(
        call.input_layout == "TND",
        "for float keys, only the TND and BSH layouts are modelled",
        Source.ASSUMED,
    )
    refuse_unmodelled(call, dict.fromkeys(int8_cache.SCALES + int8_cache.OFFSETS))
    require_one_type(call, ("query", "key", "value"), HALF_FLOATS, Source.DOCS)
    require_contiguous(call, ("query",), Source.DOCS)
    require_ndim(call, "query", 3, Source.DOCS)
    _check_query_shape(call, *call.query.shape)
    require(call.query.shape[2] <= 256, "in TND, the head size must be at most 256", Source.CANN)
    _check_cumulative(call.actual_seq_lengths, "actual_seq_lengths", len(call.query))
    # From the documentation of the _v2 operator, which runs the same kernels.
    require(len(call.actual_seq_lengths) <= 4096, "a call takes at most 4096 requests", Source.DOCS)
    require(
        len(call.actual_seq_lengths_kv or ()) == len(call.actual_seq_lengths),
        "actual_seq_lengths_kv must have one entry for each request",
        Source.DOCS,
    )
    if call.block_table is None:
        _check_unpaged_keys(call)
    else:
        require(
            call.block_size in (128, 256, 384, 512),
            f"block_size must be 128, 256, 384 or 512, not {call.block_size}",
            Source.DOCS,
        )
        _check_paged_keys(call, call.query.shape[2])
    _check_sparse_mode(call)


def _bsh_as_tnd(call: Call) -> Call:
    requests, tokens, _ = call.query.shape
    changes = {
        "query": call.query.view(requests * tokens, call.num_heads, -1),
        "actual_seq_lengths": [tokens * (at + 1) for at in range(requests)],
    }
    return Call(**vars(call) | changes)


def _check_bsh(call: Call) -> None:
    """Requests with equal numbers of tokens. Unlike TND, this layout takes heads of 512."""
    require(call.block_table is not None, "in BSH, only paged keys are modelled", Source.ASSUMED)
    unmodelled = "actual_seq_lengths", *int8_cache.SCALES, *int8_cache.OFFSETS
    refuse_unmodelled(call, dict.fromkeys(unmodelled) | {"softmax_lse_flag": False})
    require_one_type(call, ("query", "key", "value"), HALF_FLOATS, Source.DOCS)
    require_contiguous(call, ("query",), Source.DOCS)
    require_ndim(call, "query", 3, Source.DOCS)
    requests, tokens, width = call.query.shape
    require(
        call.num_heads > 0 and width % call.num_heads == 0 and width < 65535,
        "num_heads must divide the query's width, which must be below 65535",
        Source.DOCS,
    )
    _check_query_shape(call, requests, call.num_heads, width // call.num_heads)
    require(
        len(call.actual_seq_lengths_kv or ()) == requests,
        "actual_seq_lengths_kv must have one entry for each request",
        Source.CANN,
    )
    step = 16 if tokens == 1 else 128
    require(
        0 < call.block_size <= 512 and call.block_size % step == 0,
        f"block_size must be a multiple of {step} up to 512, not {call.block_size}",
        Source.CANN,
    )
    _check_paged_keys(call, width // call.num_heads)
    if tokens == 1:  # another kernel
        int8_cache.check_lengths(call)
        refuse_unmodelled(call, {"atten_mask": None, "sparse_mode": UNMASKED_MODE})
    else:
        blocks = sum(-(-length // call.block_size) for length in call.actual_seq_lengths_kv)
        require(blocks <= len(call.key), "the cache must have all requests' blocks", Source.CANN)
    _check_sparse_mode(_bsh_as_tnd(call))


def _check_int8_decode(call: Call) -> None:
    int8_cache.check_query(call)
    requests, heads, head_size = int8_cache.query_shape(call)
    _check_query_shape(call, requests, heads, head_size)
    int8_cache.check_lengths(call)
    require(
        0 < call.block_size <= 512 and call.block_size % 32 == 0,
        f"block_size must be a multiple of 32 up to 512, not {call.block_size}",
        Source.DOCS,
    )
    _check_paged_keys(call, head_size)
    int8_cache.check_scales(call, _kv_heads(call), head_size)
    int8_cache.check_mask(call)


def _check_query_shape(call: Call, tokens: int, heads: int, head_size: int) -> None:
    require(0 < tokens <= 65536, f"a call takes 1 to 65536 tokens, not {tokens}", Source.DOCS)
    require(heads == call.num_heads, f"num_heads must be the query's {heads}", Source.DOCS)
    require(0 < heads <= 256, f"a query has 1 to 256 heads, not {heads}", Source.DOCS)
    require(
        heads % _kv_heads(call) == 0 and 0 < heads // _kv_heads(call) <= 64,
        "each KV head must serve the same number of query heads, at most 64",
        Source.DOCS,
    )
    require(
        0 < head_size <= 512 and head_size % 16 == 0,
        f"the head size must be a multiple of 16 up to 512, not {head_size}",
        Source.CANN,
    )


def _check_unpaged_keys(call: Call) -> None:
    require_contiguous(call, ("key", "value"), Source.DOCS)
    require_shape(call, "key", (len(call.key), _kv_heads(call), call.query.shape[2]), Source.DOCS)
    _check_cumulative(call.actual_seq_lengths_kv, "actual_seq_lengths_kv", len(call.key))
    lengths = zip(_differences(call.actual_seq_lengths), _key_lengths(call), strict=True)
    require(
        all(keys or not queries for queries, keys in lengths),
        "without a block_table, a request with queries must have keys",
        Source.ASSUMED,
    )


def _check_paged_keys(call: Call, head_size: int) -> None:
    width = _kv_heads(call) * head_size
    require(width <= 65535, f"KV heads * head size must be at most 65535, not {width}", Source.DOCS)
    require_shape(call, "key", (len(call.key), call.block_size, width), Source.PRACTICE)
    require_dense_blocks(call, ("key", "value"))
    _check_block_table(call)


def _check_block_table(call: Call) -> None:
    require(
        call.key.numel() <= INT32_MAX,
        f"a cache's element count must fit in int32, and {call.key.numel()} does not",
        Source.DOCS,
    )
    lengths = _key_lengths(call)
    require_one_type(call, ("block_table",), (torch.int32,), Source.DOCS)
    require_ndim(call, "block_table", 2, Source.DOCS)
    require_shape(call, "block_table", (len(lengths), call.block_table.shape[1]), Source.DOCS)
    capacity = call.block_table.shape[1] * call.block_size
    require(
        all(0 <= length <= capacity for length in lengths),
        f"each key length must lie in [0, {capacity}], which a row of block_table covers",
        Source.DOCS,
    )


def _check_sparse_mode(call: Call) -> None:
    mode = call.sparse_mode
    mask = call.atten_mask
    require(
        mode in (UNMASKED_MODE, CAUSAL_MODE, BAND_MODE),
        f"in TND, sparse_mode must be 0, 3 or 4, not {mode}",
        Source.DOCS,
    )
    require(
        (mask is None) == (mode == UNMASKED_MODE),
        "sparse_mode 3 and 4 need atten_mask, and 0 takes none",
        Source.DOCS,
    )
    band = Band(call.pre_tokens, call.next_tokens)
    if mode == BAND_MODE:
        require(min(band) >= 0, "a negative band is not modelled", Source.ASSUMED)
    else:
        require(
            min(band) >= UNLIMITED or (mode, band) == (CAUSAL_MODE, CAUSAL),
            f"sparse_mode {mode} would ignore pre_tokens and next_tokens",
            Source.DOCS,
        )
    if mode == UNMASKED_MODE:
        return
    lengths = zip(_differences(call.actual_seq_lengths), _key_lengths(call), strict=True)
    require(
        all(queries <= keys or not keys for queries, keys in lengths),
        "a request must have at least as many keys as queries",
        Source.DOCS,
    )
    require_one_type(call, ("atten_mask",), (torch.bool, torch.int8, torch.uint8), Source.DOCS)
    require(
        mask.shape in ((SIDE, SIDE), (1, SIDE, SIDE), (1, 1, SIDE, SIDE)),
        f"atten_mask must be {SIDE} x {SIDE}, not {list(mask.shape)}",
        Source.DOCS,
    )
    require_contiguous(call, ("atten_mask",), Source.DOCS)


def _check_outputs(call: Call) -> None:
    require(len(call.out) == 2, "out must be [attention_out, softmax_lse]", Source.WHEEL)
    named = Call(query=call.query, attention_out=call.out[0], softmax_lse=call.out[1])
    require_shape(named, "attention_out", call.query.shape, Source.DOCS)
    require_one_type(named, ("query", "attention_out"), HALF_FLOATS, Source.DOCS)
    require_contiguous(named, ("attention_out", "softmax_lse"), Source.ASSUMED)
    if call.softmax_lse_flag:
        per_head = (1, 1) if _is_int8(call) else (1,)
        shape = (len(call.query), call.num_heads, *per_head)
        require_shape(named, "softmax_lse", shape, Source.DOCS)
        require_one_type(named, ("softmax_lse",), (torch.float32,), Source.DOCS)
