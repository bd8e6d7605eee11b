"""Fused infer attention over a paged MLA cache, at up to 16 query tokens a request.

The wheel's docstring allows only 32, 64 or 128 heads, blocks of 16 or 128, and no NBSD result. The
limits here are from torch_npu's current manual and CANN's source, and vllm-ascend relies on them.
It also pads a batch with requests that have no keys, for which the kernel writes zeros.
"""

from itertools import pairwise

import torch
from torch import Tensor

from vllm_cann.simulator.errors import Source, require
from vllm_cann.simulator.operators.attention_math import CAUSAL, EVERYTHING, RequestQKV, attend
from vllm_cann.simulator.operators.base import Call
from vllm_cann.simulator.operators.limits import (
    HALF_FLOATS,
    given,
    refuse_unmodelled,
    require_contiguous,
    require_one_type,
    require_shape,
)
from vllm_cann.simulator.operators.paging import require_dense_blocks

KV_LORA_RANK = 512
ROPE_HEAD_DIM = 64
HEAD_SIZE = 128  # of a query or key without its rope part, and of a value
HEAD_COUNTS = 1, 2, 4, 8, 16, 32, 64, 128
MAX_QUERY_LEN = 16
_OPERANDS = "query", "query_rope", "key", "key_rope", "value"


def is_mla_call(call: Call) -> bool:
    return bool(given(call, "query_rope key_rope"))


def is_tnd(call: Call) -> bool:
    return bool(call.input_layout.startswith("TND"))


def _query_lens(call: Call) -> list[int]:
    if not is_tnd(call):
        return [1] * len(call.query)
    return [end - start for start, end in pairwise((0, *call.actual_seq_lengths))]


def _check_query_lens(call: Call) -> None:
    if not is_tnd(call):
        refuse_unmodelled(call, {"atten_mask": None, "sparse_mode": 0})
        require(not call.actual_seq_lengths, "actual_seq_lengths is not modelled", Source.ASSUMED)
        return
    require(
        call.actual_seq_lengths and call.actual_seq_lengths[-1] == len(call.query),
        f"actual_seq_lengths must end at the number of tokens, {len(call.query)}",
        Source.DOCS,
    )
    require(
        all(0 <= count <= MAX_QUERY_LEN for count in _query_lens(call)),
        f"in MLA, a request has at most {MAX_QUERY_LEN} query tokens",
        Source.DOCS,
    )
    require(call.sparse_mode in (0, 3), "in TND, MLA takes sparse_mode 0 or 3", Source.CANN)


def check(call: Call) -> None:
    has_both = len(given(call, "query_rope key_rope")) == 2
    require(has_both, "query_rope and key_rope must be given together", Source.DOCS)
    require(
        call.input_layout in ("BNSD", "BNSD_NBSD", "TND", "TND_NTD"),
        "for MLA, only the layouts BNSD, BNSD_NBSD, TND and TND_NTD are modelled",
        Source.ASSUMED,
    )
    refuse_unmodelled(call, {"softmax_lse_flag": False})
    _check_query_lens(call)
    require_one_type(call, _OPERANDS, HALF_FLOATS, Source.DOCS)
    require_contiguous(call, _OPERANDS[:2], Source.DOCS)
    require_dense_blocks(call, _OPERANDS[2:])
    tokens = len(call.query)
    heads = call.num_heads
    block_size = call.block_size
    seq_axis = () if is_tnd(call) else (1,)
    require(
        heads in HEAD_COUNTS,
        f"num_heads must be a power of two up to 128, not {heads}",
        Source.DOCS,
    )
    require(call.num_key_value_heads == 1, "num_key_value_heads must be 1", Source.DOCS)
    require(call.block_table is not None, "the MLA cache must be paged", Source.DOCS)
    require(
        0 < block_size <= 1024 and block_size % 16 == 0,
        f"block_size must be a multiple of 16 up to 1024, not {block_size}",
        Source.DOCS,
    )
    for name, size in zip(
        _OPERANDS,
        (KV_LORA_RANK, ROPE_HEAD_DIM, KV_LORA_RANK, ROPE_HEAD_DIM, KV_LORA_RANK),
        strict=True,
    ):
        rows = (
            (tokens, heads, *seq_axis)
            if name.startswith("query")
            else (len(call.key), 1, block_size)
        )
        require_shape(call, name, (*rows, size), Source.DOCS)
    is_shared = call.key.data_ptr() == call.value.data_ptr()
    require(is_shared, "key and value must be the same latents", Source.PRACTICE)
    require(
        len(call.actual_seq_lengths_kv or ()) == len(_query_lens(call)),
        "actual_seq_lengths_kv must have one entry for each request",
        Source.CANN,
    )
    if hasattr(call, "out"):
        named = Call(query=call.query, attention_out=call.out[0])
        axes = (heads, tokens) if "_" in call.input_layout else (tokens, heads)
        require_shape(named, "attention_out", (*axes, *seq_axis, KV_LORA_RANK), Source.DOCS)
        require_one_type(named, ("query", "attention_out"), HALF_FLOATS, Source.DOCS)
        require_contiguous(named, ("attention_out",), Source.ASSUMED)


def compute(call: Call) -> Tensor:
    full_query = torch.cat((call.query, call.query_rope), -1).flatten(2)
    queries = full_query.split(_query_lens(call))
    requests = []
    for query, row, length in zip(
        queries, call.block_table, call.actual_seq_lengths_kv, strict=True
    ):
        blocks = row[: -(-length // call.block_size)].long()
        keys = torch.cat((call.key[blocks], call.key_rope[blocks]), -1)
        keys = keys.view(-1, 1, KV_LORA_RANK + ROPE_HEAD_DIM)[:length]
        requests.append(RequestQKV(query, keys, keys))
    band = CAUSAL if call.sparse_mode else EVERYTHING
    output = attend(requests, call.scale, band)[0][..., :KV_LORA_RANK]
    has_no_keys = torch.tensor(call.actual_seq_lengths_kv) == 0
    output[has_no_keys.repeat_interleave(torch.tensor(_query_lens(call)))] = 0
    return output.transpose(0, 1) if "_" in call.input_layout else output
