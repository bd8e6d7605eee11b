"""CANN's flash attention score, to which torch_npu sends `scaled_dot_product_attention`."""

import torch
from torch.nn.functional import scaled_dot_product_attention

from vllm_cann.hardware import Chip
from vllm_cann.simulator.chips import A2_A3
from vllm_cann.simulator.errors import Source, require
from vllm_cann.simulator.operators.attention_math import UNLIMITED
from vllm_cann.simulator.operators.base import Call, Operator, Results
from vllm_cann.simulator.operators.limits import (
    FLOATS,
    refuse_unmodelled,
    require_one_type,
    require_shape_among,
)

_CAUSAL = 2  # the sparse mode in which the first query is aligned with the first key


class FusionAttention(Operator, name="npu::npu_fusion_attention_v3", chips=A2_A3):
    def check(self, call: Call, chip: Chip) -> None:
        unused = "pse", "padding_mask", "prefix", "actual_seq_qlen", "actual_seq_kvlen", "sink"
        plain: dict[str, int | str] = {
            "input_layout": "BNSD",
            "keep_prob": 1,
            "pre_tockens": UNLIMITED,
        }
        refuse_unmodelled(call, dict.fromkeys(unused) | plain)
        require_one_type(call, ("query", "key", "value"), FLOATS, Source.DOCS)
        batch, heads, queries, size = call.query.shape
        keys = call.key.shape[2]
        require(
            len(call.key) == len(call.value) == batch,
            "query, key and value must have one batch size",
            Source.DOCS,
        )
        require(
            call.value.shape[3] <= size == call.key.shape[3] <= 768,
            "query and key must have one head size, at most 768 and no smaller than value's",
            Source.DOCS,
        )
        if call.sparse_mode == _CAUSAL:
            require_shape_among(call, "atten_mask", [(2048, 2048)], Source.DOCS)
            return
        refuse_unmodelled(call, {"sparse_mode": 0, "next_tockens": UNLIMITED})
        if call.atten_mask is not None:
            outer = (), (1, 1), (batch, 1), (batch, heads)
            shapes = [(*sizes, queries, keys) for sizes in outer]
            require_shape_among(call, "atten_mask", shapes, Source.DOCS)

    def compute(self, call: Call, chip: Chip) -> Results:
        is_causal = call.sparse_mode == _CAUSAL
        mask = None if is_causal or call.atten_mask is None else torch.logical_not(call.atten_mask)
        query, key, value = (part.float() for part in (call.query, call.key, call.value))
        output = scaled_dot_product_attention(
            query, key, value, mask, is_causal=is_causal, scale=call.scale, enable_gqa=True
        )
        return output, None, None, None, None, None
