"""Rope that is fused with the lookup of its angles, or with the norms of queries and keys."""

import torch
from torch import Tensor

from vllm_cann.hardware import Chip
from vllm_cann.simulator.chips import A2_A3
from vllm_cann.simulator.errors import Source, require
from vllm_cann.simulator.operators.base import Call, Operator, Results
from vllm_cann.simulator.operators.layers import normalize, rotate, vector_buffer_bytes
from vllm_cann.simulator.operators.limits import (
    FLOATS,
    HALF_FLOATS,
    refuse_unmodelled,
    require_contiguous,
    require_ndim,
    require_one_type,
    require_shape,
)
from vllm_cann.simulator.operators.paging import PagedKVCache

_HEAD_SIZE = 128
_TILE = 16


class MRope(Operator, name="npu::npu_mrope", chips=A2_A3):
    """Rope on the start of each head, by rows of a table that hold cosines and then sines."""

    uses_part_of = ("cos_sin_cache",)

    def check(self, call: Call, chip: Chip) -> None:
        refuse_unmodelled(call, {"rotary_mode": "half", "cache_mode": "default"})
        require(not any(call.mrope_section or ()), "sections are not modelled", Source.ASSUMED)
        require_one_type(call, ("positions",), (torch.int64,), Source.CANN)
        require_one_type(call, ("query", "key", "cos_sin_cache"), FLOATS, Source.CANN)
        for name in ("query", "key", "cos_sin_cache"):
            require_ndim(call, name, 2, Source.CANN)
        require_shape(call, "positions", call.query.shape[:1], Source.DOCS)
        require_shape(call, "key", (len(call.query), call.key.shape[1]), Source.CANN)
        require_contiguous(call, ("positions", "query", "key"), Source.PRACTICE)
        head_size = call.head_size
        size = call.cos_sin_cache.shape[1]
        multiple = 64 // call.query.itemsize
        require(
            0 < size <= head_size and size % multiple == head_size % multiple == 0,
            f"head_size and the table's width, which is no larger, must be multiples of {multiple}",
            Source.DOCS,
        )
        widths = call.query.shape[1], call.key.shape[1]
        require(
            all(width and width % head_size == 0 for width in widths),
            "query and key must hold whole heads",
            Source.DOCS,
        )
        require(
            max(widths) // head_size * (8 * size + head_size) * 4 <= vector_buffer_bytes(chip),
            "the heads of one token must fit in a vector core's buffer",
            Source.CANN,
        )

    def check_values(self, call: Call, chip: Chip) -> None:
        rows = len(call.cos_sin_cache)
        require(
            ((call.positions >= 0) & (call.positions < rows)).all(),
            f"positions must lie in [0, {rows})",
            Source.DOCS,
        )

    def compute(self, call: Call, chip: Chip) -> Results:
        rows = call.cos_sin_cache[call.positions, None]
        cos, sin = (half.repeat(1, 1, 2) for half in rows.chunk(2, -1))
        size = rows.shape[-1]

        def turned(x: Tensor) -> Tensor:
            heads = x.view(len(x), -1, call.head_size)
            return torch.cat((rotate(heads[..., :size], cos, sin, "half"), heads[..., size:]), -1)

        return turned(call.query), turned(call.key)


class QkvRmsNormRopeCache(
    Operator, name="npu::npu_qkv_rms_norm_rope_cache", chips=A2_A3.known_from(Source.CANN)
):
    """Splits a projection, norms and rotates its queries and keys, and writes a tiled cache.

    CANN's documentation describes `is_output_qkv`, yet leaves it out of its supported cases. The
    kernel implements it. torch_npu's test of the operator sets it too, but is switched off.
    """

    def check(self, call: Call, chip: Chip) -> None:
        refuse_unmodelled(call, dict.fromkeys(("k_scale", "v_scale", "k_offset", "v_offset")))
        require(call.cache_mode == "PA_NZ", "cache_mode must be PA_NZ", Source.CANN)
        floats = "qkv", "q_gamma", "k_gamma", "cos", "sin", "q_out", "k_cache", "v_cache"
        require_one_type(call, floats, HALF_FLOATS, Source.CANN)
        require_one_type(call, ("index",), (torch.int64,), Source.CANN)
        # CANN would write into copies of strided ones, and never copy those back.
        require_contiguous(call, ("q_out", "k_cache", "v_cache"), Source.CANN)
        self._check_sizes(call)
        batch, length, heads, _ = call.qkv_size
        query_heads, kv_heads, _ = call.head_nums
        tokens = batch * length
        require_shape(call, "qkv", (tokens, heads * _HEAD_SIZE), Source.CANN)
        require_shape(call, "q_out", (tokens, query_heads * _HEAD_SIZE), Source.CANN)
        require_shape(call, "index", (tokens,), Source.CANN)
        for name in ("q_gamma", "k_gamma"):
            require_shape(call, name, (_HEAD_SIZE,), Source.CANN)
        for name in ("cos", "sin"):
            require_shape(call, name, (tokens, _HEAD_SIZE), Source.CANN)
        require_ndim(call, "k_cache", 4, Source.CANN)
        blocks, _, block_size, _ = call.k_cache.shape
        shape = blocks, kv_heads * _HEAD_SIZE // _TILE, block_size, _TILE
        for name in ("k_cache", "v_cache"):
            require_shape(call, name, shape, Source.CANN)
        require(
            block_size and block_size % 32 == 0 and blocks >= -(-length // block_size) * batch,
            "the caches must have room for all tokens, in blocks of a multiple of 32",
            Source.CANN,
        )

    @staticmethod
    def _check_sizes(call: Call) -> None:
        query_heads, key_heads, value_heads = call.head_nums
        require(
            min(call.qkv_size) > 0 and list(call.qkv_size[2:]) == [sum(call.head_nums), _HEAD_SIZE],
            f"qkv_size must be positive, and end in the sum of head_nums and {_HEAD_SIZE}",
            Source.CANN,
        )
        require(
            min(call.head_nums) > 0 and key_heads == value_heads and query_heads % key_heads == 0,
            "keys and values must have one number of heads, which divides the queries'",
            Source.CANN,
        )
        # The cores are shared out by heads. If keys and values get only one, it divides by zero.
        require(
            all(cores * 2 * key_heads // sum(call.head_nums) != 1 for cores in (40, 48)),
            "a KV head must not serve 39 to 94 query heads",
            Source.CANN,
        )

    def check_values(self, call: Call, chip: Chip) -> None:
        PagedKVCache.from_tiles(call.k_cache, call.v_cache).check_slots(call.index, Source.CANN)

    def compute(self, call: Call, chip: Chip) -> Results:
        heads = call.qkv.reshape(len(call.qkv), -1, _HEAD_SIZE)
        query, key, value = heads.split(call.head_nums, 1)
        angles = call.cos[:, None], call.sin[:, None]
        query, key = (
            rotate(normalize(x.float(), gamma, call.epsilon)[0], *angles, "half").to(x.dtype)
            for x, gamma in ((query, call.q_gamma), (key, call.k_gamma))
        )
        call.q_out.copy_(query.flatten(1))
        PagedKVCache.from_tiles(call.k_cache, call.v_cache).write(key, value, call.index)
        return (query, key, value) if call.is_output_qkv else None
