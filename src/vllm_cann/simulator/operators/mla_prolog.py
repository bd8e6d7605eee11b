"""MLA's prolog: the projections, norms, rope and cache write before attention, in one kernel."""

import torch
from torch import Tensor

from vllm_cann.hardware import Chip
from vllm_cann.simulator.chips import A2_A3
from vllm_cann.simulator.errors import Source, require
from vllm_cann.simulator.formats import is_nz
from vllm_cann.simulator.operators.base import Blocks, Call, Operator, Results
from vllm_cann.simulator.operators.limits import (
    given,
    refuse_unmodelled,
    require_contiguous,
    require_ndim,
    require_one_type,
    require_shape,
)
from vllm_cann.simulator.operators.mla import interleave_rope, rms_norm
from vllm_cann.simulator.operators.mla_decode import (
    HEAD_COUNTS,
    KV_LORA_RANK,
    ROPE_HEAD_DIM,
)
from vllm_cann.simulator.operators.paging import PagedKVCache, require_dense_blocks
from vllm_cann.simulator.operators.quantizing import quantize_rows

_HIDDEN_SIZES = *range(1024, 8193, 1024), 7680
_QUERY_RANKS = 1536, 2048
_HEAD_SIZES = 128, 192  # without the rope part
_INT8_MODE = 2
_WEIGHTS = "weight_dq", "weight_uq_qr", "weight_dkv_kr"
_CACHES = "kv_cache", "kr_cache"
_SCALES = "dequant_scale_x dequant_scale_w_dq dequant_scale_w_uq_qr dequant_scale_w_dkv_kr"
_UNMODELLED: dict[str, int | str | None] = {
    **dict.fromkeys(("quant_scale_ckv", "quant_scale_ckr", "smooth_scales_cq")),
    **dict.fromkeys(("actual_seq_len", "k_nope_clip_alpha")),
    **dict.fromkeys(("kv_cache_quant_mode", "query_quant_mode"), 0),
    **dict.fromkeys(("ckvkr_repo_mode", "quant_scale_repo_mode"), 0),
    **dict.fromkeys(("qc_qr_scale", "kc_scale"), 1),
    "cache_mode": "PA_BSND",
}


class MlaProlog(Operator, name="npu::npu_mla_prolog_v3", chips=A2_A3):
    """With bfloat16 or int8 weights, one row for each token, and a paged bfloat16 cache."""

    in_nz = _WEIGHTS
    reads_strided = _CACHES

    def check(self, call: Call, chip: Chip) -> None:
        refuse_unmodelled(call, _UNMODELLED)
        self._check_types(call)
        for name, ndim in ("token_x", 2), ("weight_dq", 2), ("weight_uk", 3), ("kv_cache", 4):
            require_ndim(call, name, ndim, Source.CANN)
        for name, size, allowed in (
            ("the hidden size", call.token_x.shape[1], _HIDDEN_SIZES),
            ("the query's rank", call.weight_dq.shape[1], _QUERY_RANKS),
            ("the number of heads", len(call.weight_uk), HEAD_COUNTS),
            ("the head size", call.weight_uk.shape[1], _HEAD_SIZES),
        ):
            require(size in allowed, f"{name} must be one of {allowed}, not {size}", Source.DOCS)
        require(
            call.kv_cache.shape[1] in range(16, 1025, 16),
            "the block size must be a multiple of 16 up to 1024",
            Source.DOCS,
        )
        for name, shape in self._shapes(call).items():
            if getattr(call, name) is not None:
                require_shape(call, name, shape, Source.CANN)
        require_dense_blocks(call, _CACHES)
        others = " ".join(name for name in self._shapes(call) if name not in _CACHES)
        require_contiguous(call, given(call, others), Source.DOCS)
        for name in _WEIGHTS:
            require(is_nz(getattr(call, name)), f"{name} must be NZ", Source.CANN)

    @staticmethod
    def _check_types(call: Call) -> None:
        mode = call.weight_quant_mode
        require(
            mode in (0, _INT8_MODE), "only weight_quant_mode 0 and 2 are modelled", Source.ASSUMED
        )
        operand = torch.int8 if mode else torch.bfloat16
        require_one_type(call, ("token_x", *_WEIGHTS), (operand,), Source.DOCS)
        floats = "weight_uk rmsnorm_gamma_cq rmsnorm_gamma_ckv rope_sin rope_cos kv_cache kr_cache"
        require_one_type(call, given(call, floats), (torch.bfloat16,), Source.DOCS)
        require(call.cache_index is not None, "a paged cache needs cache_index", Source.DOCS)
        require_one_type(call, ("cache_index",), (torch.int64,), Source.DOCS)
        scales = given(call, _SCALES)
        require(
            len(scales) == (4 if mode else 0),
            "weight_quant_mode 2 takes all four dequant scales, and 0 takes none",
            Source.DOCS,
        )
        if scales:
            require_one_type(call, scales, (torch.float32,), Source.DOCS)

    @staticmethod
    def _shapes(call: Call) -> dict[str, tuple[int, ...]]:
        tokens, hidden = call.token_x.shape
        rank = call.weight_dq.shape[1]
        heads, head_size, _ = call.weight_uk.shape
        query = heads * (head_size + ROPE_HEAD_DIM)
        pages = *call.kv_cache.shape[:2], 1
        return {
            "token_x": (tokens, hidden),
            "weight_dq": (hidden, rank),
            "weight_uq_qr": (rank, query),
            "weight_uk": (heads, head_size, KV_LORA_RANK),
            "weight_dkv_kr": (hidden, KV_LORA_RANK + ROPE_HEAD_DIM),
            "rmsnorm_gamma_cq": (rank,),
            "rmsnorm_gamma_ckv": (KV_LORA_RANK,),
            "rope_sin": (tokens, ROPE_HEAD_DIM),
            "rope_cos": (tokens, ROPE_HEAD_DIM),
            "kv_cache": (*pages, KV_LORA_RANK),
            "kr_cache": (*pages, ROPE_HEAD_DIM),
            "cache_index": (tokens,),
            "dequant_scale_x": (tokens, 1),
            "dequant_scale_w_dq": (1, rank),
            "dequant_scale_w_uq_qr": (1, query),
            "dequant_scale_w_dkv_kr": (1, KV_LORA_RANK + ROPE_HEAD_DIM),
        }

    def check_values(self, call: Call, chip: Chip) -> None:
        PagedKVCache(call.kr_cache, call.kv_cache).check_slots(call.cache_index, Source.CANN)

    def blocks_used(self, call: Call, chip: Chip) -> Blocks:
        return (call.kr_cache, call.kv_cache), call.cache_index // call.kv_cache.shape[1]

    def compute(self, call: Call, chip: Chip) -> Results:
        """Rounds where the kernel does: after each bfloat16 matmul, and before each matmul."""
        x = call.token_x, call.dequant_scale_x
        cos = call.rope_cos[:, None]
        sin = call.rope_sin[:, None]
        compressed = _matmul(*x, call.weight_dkv_kr, call.dequant_scale_w_dkv_kr)
        latent, key_rope = compressed[:, None].split(KV_LORA_RANK, -1)
        PagedKVCache(call.kr_cache, call.kv_cache).write(
            interleave_rope(key_rope, cos, sin).bfloat16(),
            rms_norm(latent, call.rmsnorm_gamma_ckv, call.rmsnorm_epsilon_ckv).bfloat16(),
            call.cache_index,
        )
        low = _matmul(*x, call.weight_dq, call.dequant_scale_w_dq)
        low = rms_norm(low, call.rmsnorm_gamma_cq, call.rmsnorm_epsilon_cq)
        low, low_scale = quantize_rows(low) if call.weight_quant_mode else (low.bfloat16(), None)
        query = _matmul(low, low_scale, call.weight_uq_qr, call.dequant_scale_w_uq_qr)
        heads, head_size, _ = call.weight_uk.shape
        nope, rope = query.view(len(query), heads, -1).split(head_size, -1)
        absorbed = torch.einsum("tnd,ndr->tnr", nope.bfloat16().float(), call.weight_uk.float())
        query_norm = (None, low, low_scale) if call.query_norm_flag else ()
        return absorbed, interleave_rope(rope, cos, sin), *query_norm


def _matmul(x: Tensor, x_scale: Tensor | None, weight: Tensor, scale: Tensor | None) -> Tensor:
    product = x.float() @ weight.float()
    if x_scale is None or scale is None:
        return product.bfloat16().float()
    return product * x_scale * scale
