"""The operators around MLA: rope, the cache write and the matmul for each head."""

import torch
from torch import Tensor

from vllm_cann.hardware import Chip
from vllm_cann.simulator.chips import A2_A3
from vllm_cann.simulator.errors import Source, require
from vllm_cann.simulator.operators.base import Blocks, Call, Operator, Results
from vllm_cann.simulator.operators.limits import (
    FLOATS,
    HALF_FLOATS,
    refuse_unmodelled,
    require_contiguous,
    require_ndim,
    require_one_type,
    require_shape,
    require_shape_among,
)
from vllm_cann.simulator.operators.mla_decode import KV_LORA_RANK, ROPE_HEAD_DIM
from vllm_cann.simulator.operators.paging import PagedKVCache


def rms_norm(x: Tensor, gamma: Tensor, epsilon: float) -> Tensor:
    return x * (x.square().mean(-1, keepdim=True) + epsilon).rsqrt() * gamma


def interleave_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    even = x[..., 0::2].float()
    odd = x[..., 1::2].float()
    return torch.cat((even, odd), -1) * cos + torch.cat((-odd, even), -1) * sin


class InterleaveRope(Operator, name="npu::npu_interleave_rope", chips=A2_A3):
    """torch_npu's documentation wants contiguous inputs, but CANN copies strided ones."""

    def check(self, call: Call, chip: Chip) -> None:
        require_one_type(call, ("x", "cos", "sin"), HALF_FLOATS, Source.DOCS)
        require(call.x.numel(), "x must not be empty", Source.CANN)
        require_ndim(call, "x", 4, Source.DOCS)
        batch, heads, tokens, _ = call.x.shape
        require_shape(call, "x", (batch, heads, tokens, ROPE_HEAD_DIM), Source.DOCS)
        require_shape_among(
            call, "cos", [(batch, 1, n, ROPE_HEAD_DIM) for n in (1, tokens)], Source.DOCS
        )
        require_shape(call, "sin", call.cos.shape, Source.DOCS)

    def compute(self, call: Call, chip: Chip) -> Results:
        return interleave_rope(call.x, call.cos, call.sin)


class KvRmsNormRopeCache(Operator, name="npu::npu_kv_rmsnorm_rope_cache", chips=A2_A3):
    """MLA's fused norm, rope and cache write.

    The documentation wants a block for each row of `kv`. vllm-ascend gives each token a row.
    """

    overwrites = ("k_cache", "ckv_cache")

    def check(self, call: Call, chip: Chip) -> None:
        quantizing = "k_rope_scale", "c_kv_scale", "k_rope_offset", "c_kv_offset"
        refuse_unmodelled(call, dict.fromkeys((*quantizing, "v")))
        require(
            call.cache_mode in ("PA", "PA_BNSD"), "only cache_mode PA is modelled", Source.ASSUMED
        )
        floats = "kv", "gamma", "cos", "sin", *self.overwrites
        require_one_type(call, floats, HALF_FLOATS, Source.DOCS)
        require_one_type(call, ("index",), (torch.int64,), Source.DOCS)
        require_contiguous(call, self.overwrites, Source.ASSUMED)
        require_ndim(call, "kv", 4, Source.DOCS)
        batch, _, tokens, _ = call.kv.shape
        shapes = {
            "kv": (batch, 1, tokens, KV_LORA_RANK + ROPE_HEAD_DIM),
            "gamma": (KV_LORA_RANK,),
            "cos": (batch, 1, tokens, ROPE_HEAD_DIM),
            "sin": (batch, 1, tokens, ROPE_HEAD_DIM),
            "index": (batch * tokens,),
            "k_cache": (*call.k_cache.shape[:2], 1, ROPE_HEAD_DIM),
            "ckv_cache": (*call.k_cache.shape[:2], 1, KV_LORA_RANK),
        }
        for name, shape in shapes.items():
            require_shape(call, name, shape, Source.DOCS)

    def check_values(self, call: Call, chip: Chip) -> None:
        PagedKVCache(call.k_cache, call.ckv_cache).check_slots(call.index, Source.DOCS)

    def blocks_used(self, call: Call, chip: Chip) -> Blocks:
        return (call.k_cache, call.ckv_cache), call.index // call.k_cache.shape[1]

    def compute(self, call: Call, chip: Chip) -> Results:
        kv_c, rope = call.kv.float().split(KV_LORA_RANK, -1)
        kv_c = rms_norm(kv_c, call.gamma, call.epsilon)
        new = [x.to(call.kv.dtype) for x in (interleave_rope(rope, call.cos, call.sin), kv_c)]
        rope, kv_c = (x.flatten(0, 2) for x in new)
        PagedKVCache(call.k_cache, call.ckv_cache).write(rope, kv_c, call.index)
        return [None, None, *(new if call.is_output_kv else ())]


class TransposeBatchMatmul(Operator, name="npu::npu_transpose_batchmatmul", chips=A2_A3):
    """torch_npu's documentation also limits B * K. CANN does so only with a scale or a split."""

    def check(self, call: Call, chip: Chip) -> None:
        refuse_unmodelled(call, {"bias": None, "scale": None, "batch_split_factor": 1})
        require_one_type(call, ("input", "weight"), FLOATS, Source.DOCS)
        perms = self._perms(call)
        require(
            perms[0] in ([0, 1, 2], [1, 0, 2]) and perms[1:] == [[0, 1, 2], [1, 0, 2]],
            "perm_x1 must be [0, 1, 2] or [1, 0, 2], perm_x2 [0, 1, 2] and perm_y [1, 0, 2]",
            Source.DOCS,
        )
        for name in "input", "weight":
            require_ndim(call, name, 3, Source.DOCS)
        batch, _, depth = (call.input.shape[axis] for axis in perms[0])
        columns = call.weight.shape[2]
        require_shape(call, "weight", (batch, depth, columns), Source.DOCS)
        require(depth % 16 == columns % 16 == 0, "K and N must be multiples of 16", Source.DOCS)
        require(max(batch, columns, depth) < 65536, "B, K and N must be below 65536", Source.CANN)
        require(call.input.numel(), "input must not be empty", Source.CANN)

    @staticmethod
    def _perms(call: Call) -> list[list[int]]:
        perms = call.perm_x1 or (0, 1, 2), call.perm_x2 or (0, 1, 2), call.perm_y or (1, 0, 2)
        return [list(perm) for perm in perms]

    def compute(self, call: Call, chip: Chip) -> Results:
        left: Tensor = call.input.permute(self._perms(call)[0])
        return torch.bmm(left.float(), call.weight.float()).transpose(0, 1)
