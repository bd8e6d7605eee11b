"""Fused infer attention over an int8 cache, at one query token a request."""

from collections.abc import Iterable

import torch
from torch import Tensor

from vllm_cann.simulator.errors import Source, require
from vllm_cann.simulator.operators.attention_math import EVERYTHING, UNLIMITED, RequestQKV, attend
from vllm_cann.simulator.operators.base import Call
from vllm_cann.simulator.operators.limits import (
    HALF_FLOATS,
    given,
    require_contiguous,
    require_ndim,
    require_one_type,
    require_shape,
    require_shape_among,
)

SCALES = "key_antiquant_scale", "value_antiquant_scale"
OFFSETS = "key_antiquant_offset", "value_antiquant_offset"
_MAX_KEYS = 262144


def check_query(call: Call) -> None:
    layout = call.input_layout
    require(
        layout in ("BSH", "BSND", "BNSD"),
        f"an int8 cache needs the layout BSH, BSND or BNSD, not {layout}",
        Source.DOCS,
    )
    require_one_type(call, ("query",), HALF_FLOATS, Source.DOCS)
    require_one_type(call, ("key", "value"), (torch.int8,), Source.DOCS)
    require(call.block_table is not None, "only a paged int8 cache is modelled", Source.ASSUMED)
    require_contiguous(call, ("query", "key", "value"), Source.DOCS)
    require_ndim(call, "query", len(layout), Source.DOCS)
    size = dict(zip(layout, call.query.shape, strict=True))
    require(size["S"] == 1, "a paged int8 cache takes one query token a request", Source.DOCS)
    require(
        call.num_heads > 0 and size.get("H", 0) % call.num_heads == 0,
        "num_heads must divide the query's width",
        Source.DOCS,
    )


def query_shape(call: Call) -> tuple[int, int, int]:
    """Requests, heads and head size."""
    size = dict(zip(call.input_layout, call.query.shape, strict=True))
    if "H" in size:
        return size["B"], call.num_heads, size["H"] // call.num_heads
    return size["B"], size["N"], size["D"]


def check_lengths(call: Call) -> None:
    require(
        len(call.actual_seq_lengths_kv or ()) == len(call.query),
        "actual_seq_lengths_kv must have one entry for each request",
        Source.DOCS,
    )
    require(
        max(call.actual_seq_lengths_kv) <= _MAX_KEYS,
        f"a request has at most {_MAX_KEYS} keys",
        Source.DOCS,
    )
    require(
        set(call.actual_seq_lengths or ()) <= {1},
        "at one query token, actual_seq_lengths would be ignored",
        Source.DOCS,
    )


def check_scales(call: Call, kv_heads: int, head_size: int) -> None:
    names = given(call, " ".join(SCALES + OFFSETS))
    require(
        names in (SCALES, SCALES + OFFSETS),
        "an int8 cache needs scales for keys and values, and offsets for both or neither",
        Source.DOCS,
    )
    require_one_type(call, ("query", *names), HALF_FLOATS, Source.DOCS)
    # The wheel's text has only the forms with a leading 1. The published one has all six.
    shapes = [(kv_heads, 1, head_size), (kv_heads, head_size), (kv_heads * head_size,)]
    require_shape_among(call, SCALES[0], shapes + [(1, *shape) for shape in shapes], Source.DOCS)
    for name in names:
        require_shape(call, name, call.key_antiquant_scale.shape, Source.DOCS)


def check_mask(call: Call) -> None:
    require(
        call.sparse_mode == 0 and min(call.pre_tokens, call.next_tokens) >= UNLIMITED,
        "at one query token, sparse_mode, pre_tokens and next_tokens would be ignored",
        Source.DOCS,
    )
    if (mask := call.atten_mask) is None:
        return
    require_one_type(call, ("atten_mask",), (torch.bool, torch.int8, torch.uint8), Source.DOCS)
    capacity = call.block_table.shape[1] * call.block_size
    require(
        mask.dim() and mask.shape[-1] >= capacity,
        f"atten_mask must cover the {capacity} keys of a row of block_table",
        Source.DOCS,
    )
    requests = len(call.query)
    keys = mask.shape[-1]
    shapes = [(requests, keys), (requests, 1, 1, keys), (1, 1, keys), (1, 1, 1, keys)]
    require_shape_among(call, "atten_mask", shapes, Source.DOCS)
    require_contiguous(call, ("atten_mask",), Source.DOCS)


def check_mask_values(call: Call) -> None:
    if call.atten_mask is None:
        return
    mask = call.atten_mask
    require(((mask == 0) | (mask == 1)).all(), "atten_mask must hold only 0 and 1", Source.CANN)
    for index, length in enumerate(call.actual_seq_lengths_kv):
        require(
            not length or _visible(call, index).any(),
            "atten_mask must leave each request a key",
            Source.ASSUMED,
        )


def _visible(call: Call, index: int) -> Tensor:
    rows: Tensor = call.atten_mask.flatten(0, -2).expand(len(call.query), -1)
    return rows[index, : call.actual_seq_lengths_kv[index]] == 0


def _dequantize(stored: Tensor, scale: Tensor, offset: Tensor | None) -> Tensor:
    """Dequantize keys or values. The offset is added, so it is the negative of a zero point."""
    values = stored.flatten(1).float()
    if offset is not None:
        values += offset.flatten()
    return (values * scale.flatten()).view(stored.shape)


def decode(call: Call, requests: Iterable[RequestQKV]) -> tuple[Tensor, Tensor]:
    """Like `attend`, given the requests that have keys. Other rows get zeros and a NaN LSE."""
    shape = query_shape(call)
    output = torch.zeros(shape, dtype=torch.float32, device="cpu")
    lse = output.new_full((*shape[:2], 1), torch.nan)
    indices = [index for index, length in enumerate(call.actual_seq_lengths_kv) if length]
    for index, (token, key, value) in zip(indices, requests, strict=True):
        if call.atten_mask is not None:
            visible = _visible(call, index)
            key = key[visible]
            value = value[visible]
        key = _dequantize(key, call.key_antiquant_scale, call.key_antiquant_offset)
        value = _dequantize(value, call.value_antiquant_scale, call.value_antiquant_offset)
        output[index], lse[index] = attend([RequestQKV(token, key, value)], call.scale, EVERYTHING)
    return output, lse
