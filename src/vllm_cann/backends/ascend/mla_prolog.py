"""The weights of `npu_mla_prolog_v3`, which runs all of MLA before attention in one kernel.

The operator reads three [inputs, outputs] matrices in NZ. Prefills still use the linear layers, so
the matrices are copies, unless a layer already holds one in that form.
"""

from typing import Any, NamedTuple

import torch
import torch_npu
from torch import Tensor

from vllm_cann.backends.ascend import formats
from vllm_cann.backends.ascend.quant import W8A8Linear
from vllm_cann.ops import INT8_STATIC, KVCache, QuantizedLinear, UnsupportedError
from vllm_cann.ops.mla import FusedProjections, MLALayer, MLAProjections

_HIDDEN_SIZES = *range(1024, 8193, 1024), 7680
_QUERY_RANKS = 1536, 2048
_INT8_MODE = 2


class _Linear(NamedTuple):
    matrix: Tensor  # [inputs, outputs], in any format
    scales: Tensor | None  # of the int8 columns, [1, outputs]


class Prolog(FusedProjections):
    def __init__(self, projections: MLAProjections) -> None:
        self._projections = projections
        self._weights = self._derived()
        # Of the results after the query and its rope part.
        self.other_widths = [len(projections.norm_weight)] * projections.returns_low_rank_query

    @staticmethod
    def fits(projections: MLAProjections) -> bool:
        down, norm_weight, _, up, _ = projections
        if norm_weight.dtype != torch.bfloat16 or len(norm_weight) not in _QUERY_RANKS:
            return False
        if isinstance(down, Tensor) and isinstance(up, Tensor):
            return down.shape[1] in _HIDDEN_SIZES
        if isinstance(down, W8A8Linear) and isinstance(up, W8A8Linear):
            is_unbiased = not (_has_bias(down) or _has_bias(up))
            return is_unbiased and len(down.tensors["0.x2"]) in _HIDDEN_SIZES
        return False

    def derive_weights(self) -> None:
        if not self.fits(self._projections):
            raise UnsupportedError("the fused projections of MLA cannot take a bias")
        for name, new in self._derived().items():
            if new is not self._weights[name]:
                self._weights[name].copy_(new)

    def _derived(self) -> dict[str, Tensor]:
        rank = len(self._projections.norm_weight)
        down = _linear(self._projections.down)
        up = _linear(self._projections.up)
        plain = formats.cast(down.matrix, formats.ND)
        weights = {
            "weight_dq": formats.cast(plain[:, :rank], formats.NZ),
            "weight_dkv_kr": formats.cast(plain[:, rank:], formats.NZ),
            "weight_uq_qr": up.matrix,
        }
        if not formats.is_nz(up.matrix):
            weights["weight_uq_qr"] = formats.cast(up.matrix, formats.NZ)
        if down.scales is not None and up.scales is not None:
            weights["dequant_scale_w_dq"] = down.scales[:, :rank].clone()
            weights["dequant_scale_w_dkv_kr"] = down.scales[:, rank:].clone()
            weights["dequant_scale_w_uq_qr"] = up.scales.clone()
        return weights

    def __call__(
        self, x: Tensor, cos: Tensor, sin: Tensor, slots: Tensor, layer: MLALayer, cache: KVCache
    ) -> list[Tensor]:
        """Write the cache, and return the absorbed query, its rope part and any low-rank query."""
        x = x.contiguous()
        quantization: dict[str, Any] = {}
        if not isinstance(self._projections.down, Tensor):
            x, scales = torch_npu.npu_dynamic_quant(x)
            quantization = {"dequant_scale_x": scales[:, None], "weight_quant_mode": _INT8_MODE}
        query, query_rope, _, low_rank, low_rank_scales = torch_npu.npu_mla_prolog_v3(
            x,
            weight_uk=layer.absorbed[0],
            rmsnorm_gamma_cq=self._projections.norm_weight,
            rmsnorm_epsilon_cq=self._projections.epsilon,
            rmsnorm_gamma_ckv=layer.norm_weight,
            rmsnorm_epsilon_ckv=layer.epsilon,
            rope_sin=sin,
            rope_cos=cos,
            kv_cache=cache.values,
            kr_cache=cache.keys,
            cache_index=slots,
            query_norm_flag=self._projections.returns_low_rank_query,
            **self._weights,
            **quantization,
        )
        if not self._projections.returns_low_rank_query:
            return [query, query_rope]
        if quantization:
            low_rank = (low_rank * low_rank_scales).to(query.dtype)
        return [query, query_rope, low_rank]


def _linear(packed: Tensor | QuantizedLinear) -> _Linear:
    if isinstance(packed, Tensor):
        plain = formats.cast(packed, formats.ND) if formats.is_nz(packed) else packed
        return _Linear(plain.T, None)
    tensors = packed.tensors
    scales = tensors["0.scale"][None]
    if packed.input_spec == INT8_STATIC:
        # The operator quantizes each token by its own range, so take the input's scale out.
        scales = scales * tensors["input_factors"][:1].float()
    return _Linear(tensors["0.x2"], scales)


def _has_bias(packed: W8A8Linear) -> bool:
    tensors = packed.tensors
    if packed.input_spec != INT8_STATIC:
        return "0.bias" in tensors
    # A static layer's bias also cancels its input's offset. The rest may be a rounding error of 1.
    sums = formats.cast(tensors["0.x2"], formats.ND).float().sum(0).int()
    rest = tensors["0.bias"] + sums * tensors["input_offsets"][:1].int()
    return bool(rest.cpu().abs().max() > 1)
