"""The operators around MLA, and ring attention for its prefills."""

import torch
from torch import Tensor

from vllm_cann.hardware import Chip
from vllm_cann.simulator.chips import A2_A3
from vllm_cann.simulator.errors import Source, require
from vllm_cann.simulator.operators.attention_math import CAUSAL, EVERYTHING, RequestQKV, attend
from vllm_cann.simulator.operators.base import Blocks, Call, Operator, Results
from vllm_cann.simulator.operators.limits import (
    FLOATS,
    HALF_FLOATS,
    given,
    refuse_unmodelled,
    require_contiguous,
    require_ndim,
    require_one_type,
    require_shape,
    require_shape_among,
)
from vllm_cann.simulator.operators.masks import CausalMask
from vllm_cann.simulator.operators.mla_decode import KV_LORA_RANK, ROPE_HEAD_DIM
from vllm_cann.simulator.operators.paging import PagedKVCache, blocks_within

HEAD_SIZE = 128
RING_SIDE = 512
_RING_MASKS = {
    torch.float16: CausalMask(masked_values=(-torch.inf,), side=RING_SIDE),
    torch.bfloat16: CausalMask(masked_values=(1,), side=RING_SIDE),
}


def _interleave_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    even = x[..., 0::2].float()
    odd = x[..., 1::2].float()
    return torch.cat((even, odd), -1) * cos + torch.cat((-odd, even), -1) * sin


class InterleaveRope(Operator, name="npu::npu_interleave_rope", chips=A2_A3):
    def check(self, call: Call, chip: Chip) -> None:
        require_one_type(call, ("x", "cos", "sin"), HALF_FLOATS, Source.DOCS)
        require_contiguous(call, ("x", "cos", "sin"), Source.DOCS)
        require_ndim(call, "x", 4, Source.DOCS)
        batch, heads, tokens, _ = call.x.shape
        require_shape(call, "x", (batch, heads, tokens, ROPE_HEAD_DIM), Source.DOCS)
        require_shape_among(
            call, "cos", [(batch, 1, n, ROPE_HEAD_DIM) for n in (1, tokens)], Source.DOCS
        )
        require_shape(call, "sin", call.cos.shape, Source.DOCS)

    def compute(self, call: Call, chip: Chip) -> Results:
        return _interleave_rope(call.x, call.cos, call.sin)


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
        kv_c = kv_c * (kv_c.square().mean(-1, keepdim=True) + call.epsilon).rsqrt() * call.gamma
        new = [x.to(call.kv.dtype) for x in (_interleave_rope(rope, call.cos, call.sin), kv_c)]
        rope, kv_c = (x.flatten(0, 2) for x in new)
        PagedKVCache(call.k_cache, call.ckv_cache).write(rope, kv_c, call.index)
        return [None, None, *(new if call.is_output_kv else ())]


class TransposeBatchMatmul(Operator, name="npu::npu_transpose_batchmatmul", chips=A2_A3):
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
        require(
            max(batch, columns, depth * (batch if perms[0][0] else 1)) < 65536,
            "B, K and N must be below 65536, and B * K too if the input is transposed",
            Source.DOCS,
        )

    @staticmethod
    def _perms(call: Call) -> list[list[int]]:
        perms = call.perm_x1 or (0, 1, 2), call.perm_x2 or (0, 1, 2), call.perm_y or (1, 0, 2)
        return [list(perm) for perm in perms]

    def compute(self, call: Call, chip: Chip) -> Results:
        left: Tensor = call.input.permute(self._perms(call)[0])
        return torch.bmm(left.float(), call.weight.float()).transpose(0, 1)


class PagedCacheLoad(
    Operator, name="atb::npu_paged_cache_load", chips=A2_A3.known_from(Source.PRACTICE)
):
    def check(self, call: Call, chip: Chip) -> None:
        require(
            hasattr(call, "key"),
            "without key and value it reads each length on the host",
            Source.WHEEL,
        )
        refuse_unmodelled(call, {"cumsum": False})
        data = "key_cache", "value_cache", "key", "value"
        indices = given(call, "block_table context_lens seq_starts")
        require_one_type(call, data, (*HALF_FLOATS, torch.int8), Source.DOCS)
        require_one_type(call, indices, (torch.int32,), Source.DOCS)
        require_contiguous(call, data, Source.ASSUMED)
        require_ndim(call, "block_table", 2, Source.DOCS)
        for name in indices[1:]:
            require_shape(call, name, (len(call.block_table),), Source.DOCS)
        for name in "key", "value":
            require_ndim(call, f"{name}_cache", 4, Source.DOCS)
            token = getattr(call, f"{name}_cache").shape[2:]
            require_shape(call, f"{name}_cache", (*call.key_cache.shape[:2], *token), Source.DOCS)
            require_shape(call, name, (len(call.key), *token), Source.DOCS)
            is_aligned = token.numel() * call.key.itemsize % 32 == 0
            require(is_aligned, f"a token's {name} must be a multiple of 32 bytes", Source.DOCS)

    def check_values(self, call: Call, chip: Chip) -> None:
        blocks, size = call.key_cache.shape[:2]
        starts = self._starts(call)
        lengths = call.context_lens
        require(lengths.sum() == len(call.key), "context_lens must sum to key's rows", Source.DOCS)
        require(not (starts % size).any(), "seq_starts must be whole blocks", Source.PRACTICE)
        require(
            torch.minimum(starts, lengths).min() >= 0
            and (starts + lengths).max() <= call.block_table.shape[1] * size,
            "each context must lie within its row of block_table",
            Source.DOCS,
        )
        used = self._token_locations(call)[0]
        require(
            ((used >= 0) & (used < blocks)).all(),
            f"the blocks in use must lie in [0, {blocks})",
            Source.DOCS,
        )

    def blocks_used(self, call: Call, chip: Chip) -> Blocks:
        ends = self._starts(call) + call.context_lens
        size = call.key_cache.shape[1]
        return (call.key_cache, call.value_cache), blocks_within(call.block_table, ends, size)

    @staticmethod
    def _starts(call: Call) -> Tensor:
        starts: Tensor = call.context_lens * 0 if call.seq_starts is None else call.seq_starts
        return starts

    def _token_locations(self, call: Call) -> tuple[Tensor, Tensor]:
        """Each token's block, and its offset in that block."""
        spans = zip(self._starts(call).tolist(), call.context_lens.tolist(), strict=True)
        positions = torch.cat([torch.arange(start, start + length) for start, length in spans])
        rows = torch.repeat_interleave(call.context_lens.long())
        size = call.key_cache.shape[1]
        return call.block_table[rows, positions // size].long(), positions % size

    def compute(self, call: Call, chip: Chip) -> Results:
        locations = self._token_locations(call)
        return call.key_cache[locations], call.value_cache[locations]


class RingMla(Operator, name="atb::npu_ring_mla", chips=A2_A3):
    """MLA prefill attention, which can merge its result into an earlier one.

    The documentation wants no fewer keys than queries, unless there are none. That limit is
    enforced only with the mask, because vllm-ascend merges contexts of any length.
    """

    on_host = ("seqlen",)

    def check(self, call: Call, chip: Chip) -> None:
        require(hasattr(call, "output"), "only the form with outputs is modelled", Source.ASSUMED)
        merges = _merges_previous(call)
        queries = len(call.q_nope)
        keys = len(call.k_nope)
        previous = given(call, "pre_out prev_lse")
        require(
            len(previous) == 2 * merges,
            "calc_type_default takes pre_out and prev_lse, and the first ring neither",
            Source.DOCS,
        )
        heads = call.head_num
        kv_heads = call.kv_head_num
        require(heads == kv_heads, "grouped heads are not modelled", Source.ASSUMED)
        shapes = {
            "q_nope": (queries, heads, HEAD_SIZE),
            "q_rope": (queries, heads, ROPE_HEAD_DIM),
            "k_nope": (keys, heads, HEAD_SIZE),
            "k_rope": (keys, heads, ROPE_HEAD_DIM),
            "value": (keys, heads, HEAD_SIZE),
            "mask": (RING_SIDE, RING_SIDE),
            "output": (queries, heads, HEAD_SIZE),
        }
        require_one_type(call, (*shapes, *previous[:1]), HALF_FLOATS, Source.DOCS)
        require_one_type(call, ("softmax_lse", *previous[1:]), (torch.float32,), Source.DOCS)
        shapes["softmax_lse"] = heads, queries
        shapes |= zip(previous, (shapes["output"], shapes["softmax_lse"]), strict=False)
        for name, shape in shapes.items():
            require_shape(call, name, shape, Source.DOCS)
        require_contiguous(call, tuple(shapes), Source.ASSUMED)
        if merges:
            is_in_place = call.output.data_ptr() == call.pre_out.data_ptr()
            require(is_in_place, "output must be pre_out, into which it merges", Source.CANN)
        self._check_lengths(call)

    @staticmethod
    def _check_lengths(call: Call) -> None:
        require_one_type(call, ("seqlen",), (torch.int32,), Source.DOCS)
        requests = call.seqlen.shape[-1]
        require_shape_among(call, "seqlen", [(requests,), (2, requests)], Source.DOCS)
        queries, keys = call.seqlen.expand(2, -1)
        require(
            (queries.sum(), keys.sum()) == (len(call.q_nope), len(call.k_nope)),
            "seqlen must sum to the numbers of queries and keys",
            Source.DOCS,
        )
        require(queries.min() > 0, "each request must have queries", Source.DOCS)
        require(
            keys.min() >= (0 if _merges_previous(call) else 1),
            "in the first ring, each request must have keys",
            Source.ASSUMED,
        )
        if call.mask_type == "mask_type_triu":
            require(queries.equal(keys), "a mask over other keys is not modelled", Source.ASSUMED)

    def check_values(self, call: Call, chip: Chip) -> None:
        require(
            call.mask_type != "mask_type_triu" or _RING_MASKS[call.mask.dtype].matches(call.mask),
            "above its diagonal, mask must hold -inf in float16 and 1 in bfloat16, and 0 elsewhere",
            Source.PRACTICE,
        )

    def compute(self, call: Call, chip: Chip) -> Results:
        queries, keys = call.seqlen.expand(2, -1)
        parts = (
            torch.cat((call.q_nope, call.q_rope), -1).split(queries.tolist()),
            torch.cat((call.k_nope, call.k_rope), -1).split(keys.tolist()),
            torch.nn.functional.pad(call.value, (0, ROPE_HEAD_DIM)).split(keys.tolist()),
        )
        requests = [request for request in map(RequestQKV, *parts) if len(request.key)]
        band = CAUSAL if call.mask_type == "mask_type_triu" else EVERYTHING
        output, lse = attend(requests, call.qk_scale, band)
        output = output[..., :HEAD_SIZE]
        rows = (keys > 0).repeat_interleave(queries)
        if _merges_previous(call):
            before = call.prev_lse.T[rows, :, None]
            total = torch.logaddexp(before, lse)
            output = output * (lse - total).exp() + call.pre_out[rows] * (before - total).exp()
            lse = total
        call.output[rows] = output.to(call.output.dtype)  # a request without keys is skipped
        call.softmax_lse.T[rows] = lse[..., 0]
        return None


def _merges_previous(call: Call) -> bool:
    return bool(call.calc_type == "calc_type_default")
