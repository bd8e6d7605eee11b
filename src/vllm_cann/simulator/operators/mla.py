"""The operators around latent attention (MLA), and ring attention for its prefills."""

import torch
from torch import Tensor

from vllm_cann.hardware import Chip
from vllm_cann.simulator.chips import A2_A3
from vllm_cann.simulator.errors import Source, require
from vllm_cann.simulator.operators.attention_math import CAUSAL, EVERYTHING, Request, attend
from vllm_cann.simulator.operators.base import Blocks, Call, Operator, Results
from vllm_cann.simulator.operators.limits import (
    FLOATS,
    HALF_FLOATS,
    given,
    refuse_unmodelled,
    require_contiguous,
    require_one_type,
    require_rank,
    require_shape,
    require_shape_among,
)
from vllm_cann.simulator.operators.masks import CausalMask
from vllm_cann.simulator.operators.mla_decode import RANK, ROPE_SIZE
from vllm_cann.simulator.operators.paging import PagedCache, blocks_within

HEAD_SIZE, RING_SIDE = 128, 512
_RING_MASKS = {
    torch.float16: CausalMask(hidden=(-torch.inf,), side=RING_SIDE),
    torch.bfloat16: CausalMask(hidden=(1,), side=RING_SIDE),
}


def _interleave_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    even, odd = x[..., 0::2].float(), x[..., 1::2].float()
    return torch.cat((even, odd), -1) * cos + torch.cat((-odd, even), -1) * sin


class InterleaveRope(Operator, name="npu::npu_interleave_rope", chips=A2_A3):
    def check(self, call: Call, chip: Chip) -> None:
        require_one_type(call, ("x", "cos", "sin"), HALF_FLOATS, Source.DOCS)
        require_contiguous(call, ("x", "cos", "sin"), Source.DOCS)
        require_rank(call, "x", 4, Source.DOCS)
        batch, heads, tokens, _ = call.x.shape
        require_shape(call, "x", (batch, heads, tokens, ROPE_SIZE), Source.DOCS)
        require_shape_among(
            call, "cos", [(batch, 1, n, ROPE_SIZE) for n in (1, tokens)], Source.DOCS
        )
        require_shape(call, "sin", call.cos.shape, Source.DOCS)

    def compute(self, call: Call, chip: Chip) -> Results:
        return _interleave_rope(call.x, call.cos, call.sin)


class KvRmsNormRopeCache(Operator, name="npu::npu_kv_rmsnorm_rope_cache", chips=A2_A3):
    """The documentation wants a block for each row of `kv`. vllm-ascend gives each token a row."""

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
        require_rank(call, "kv", 4, Source.DOCS)
        batch, _, tokens, _ = call.kv.shape
        shapes = {
            "kv": (batch, 1, tokens, RANK + ROPE_SIZE),
            "gamma": (RANK,),
            "cos": (batch, 1, tokens, ROPE_SIZE),
            "sin": (batch, 1, tokens, ROPE_SIZE),
            "index": (batch * tokens,),
            "k_cache": (*call.k_cache.shape[:2], 1, ROPE_SIZE),
            "ckv_cache": (*call.k_cache.shape[:2], 1, RANK),
        }
        for name, shape in shapes.items():
            require_shape(call, name, shape, Source.DOCS)

    def check_values(self, call: Call, chip: Chip) -> None:
        PagedCache(call.k_cache, call.ckv_cache).check_slots(call.index, Source.DOCS)

    def blocks_used(self, call: Call, chip: Chip) -> Blocks:
        return (call.k_cache, call.ckv_cache), call.index // call.k_cache.shape[1]

    def compute(self, call: Call, chip: Chip) -> Results:
        latent, rope = call.kv.float().split(RANK, -1)
        latent = (
            latent * (latent.square().mean(-1, keepdim=True) + call.epsilon).rsqrt() * call.gamma
        )
        new = [x.to(call.kv.dtype) for x in (_interleave_rope(rope, call.cos, call.sin), latent)]
        rope, latent = (x.flatten(0, 2) for x in new)
        PagedCache(call.k_cache, call.ckv_cache).write(rope, latent, call.index)
        return [None, None, *(new if call.is_output_kv else ())]


class TransposeBatchMatmul(Operator, name="npu::npu_transpose_batchmatmul", chips=A2_A3):
    def check(self, call: Call, chip: Chip) -> None:
        refuse_unmodelled(call, {"bias": None, "scale": None, "batch_split_factor": 1})
        require_one_type(call, ("input", "weight"), FLOATS, Source.DOCS)
        orders = self._orders(call)
        require(
            orders[0] in ([0, 1, 2], [1, 0, 2]) and orders[1:] == [[0, 1, 2], [1, 0, 2]],
            "perm_x1 must be [0, 1, 2] or [1, 0, 2], perm_x2 [0, 1, 2] and perm_y [1, 0, 2]",
            Source.DOCS,
        )
        for name in "input", "weight":
            require_rank(call, name, 3, Source.DOCS)
        batch, _, depth = (call.input.shape[axis] for axis in orders[0])
        columns = call.weight.shape[2]
        require_shape(call, "weight", (batch, depth, columns), Source.DOCS)
        require(depth % 16 == columns % 16 == 0, "K and N must be multiples of 16", Source.DOCS)
        require(
            max(batch, columns, depth * (batch if orders[0][0] else 1)) < 65536,
            "B, K and N must be below 65536, and B * K too if the input is transposed",
            Source.DOCS,
        )

    @staticmethod
    def _orders(call: Call) -> list[list[int]]:
        orders = call.perm_x1 or (0, 1, 2), call.perm_x2 or (0, 1, 2), call.perm_y or (1, 0, 2)
        return [list(order) for order in orders]

    def compute(self, call: Call, chip: Chip) -> Results:
        left: Tensor = call.input.permute(self._orders(call)[0])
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
        require_rank(call, "block_table", 2, Source.DOCS)
        for name in indices[1:]:
            require_shape(call, name, (len(call.block_table),), Source.DOCS)
        for name in "key", "value":
            require_rank(call, f"{name}_cache", 4, Source.DOCS)
            token = getattr(call, f"{name}_cache").shape[2:]
            require_shape(call, f"{name}_cache", (*call.key_cache.shape[:2], *token), Source.DOCS)
            require_shape(call, name, (len(call.key), *token), Source.DOCS)
            is_aligned = token.numel() * call.key.itemsize % 32 == 0
            require(is_aligned, f"a token's {name} must be a multiple of 32 bytes", Source.DOCS)

    def check_values(self, call: Call, chip: Chip) -> None:
        blocks, size = call.key_cache.shape[:2]
        starts, lengths = self._starts(call), call.context_lens
        require(lengths.sum() == len(call.key), "context_lens must sum to key's rows", Source.DOCS)
        require(not (starts % size).any(), "seq_starts must be whole blocks", Source.PRACTICE)
        require(
            torch.minimum(starts, lengths).min() >= 0
            and (starts + lengths).max() <= call.block_table.shape[1] * size,
            "each context must lie within its row of block_table",
            Source.DOCS,
        )
        used = self._places(call)[0]
        require(
            ((used >= 0) & (used < blocks)).all(),
            f"the blocks in use must lie in [0, {blocks})",
            Source.DOCS,
        )

    def blocks_used(self, call: Call, chip: Chip) -> Blocks:
        ends, size = self._starts(call) + call.context_lens, call.key_cache.shape[1]
        return (call.key_cache, call.value_cache), blocks_within(call.block_table, ends, size)

    @staticmethod
    def _starts(call: Call) -> Tensor:
        starts: Tensor = call.context_lens * 0 if call.seq_starts is None else call.seq_starts
        return starts

    def _places(self, call: Call) -> tuple[Tensor, Tensor]:
        """Each token's block, and its offset there."""
        spans = zip(self._starts(call).tolist(), call.context_lens.tolist(), strict=True)
        positions = torch.cat([torch.arange(start, start + length) for start, length in spans])
        rows, size = torch.repeat_interleave(call.context_lens.long()), call.key_cache.shape[1]
        return call.block_table[rows, positions // size].long(), positions % size

    def compute(self, call: Call, chip: Chip) -> Results:
        places = self._places(call)
        return call.key_cache[places], call.value_cache[places]


class RingMla(Operator, name="atb::npu_ring_mla", chips=A2_A3):
    """The documentation wants no fewer keys than queries, unless there are none. That is enforced
    only under the mask, as vllm-ascend merges contexts of any length."""

    on_host = ("seqlen",)

    def check(self, call: Call, chip: Chip) -> None:
        require(hasattr(call, "output"), "only the form with outputs is modelled", Source.ASSUMED)
        merges, queries, keys = _merges(call), len(call.q_nope), len(call.k_nope)
        previous = given(call, "pre_out prev_lse")
        require(
            len(previous) == 2 * merges,
            "calc_type_default takes pre_out and prev_lse, and the first ring neither",
            Source.DOCS,
        )
        heads, kv_heads = call.head_num, call.kv_head_num
        require(heads == kv_heads, "grouped heads are not modelled", Source.ASSUMED)
        shapes = {
            "q_nope": (queries, heads, HEAD_SIZE),
            "q_rope": (queries, heads, ROPE_SIZE),
            "k_nope": (keys, heads, HEAD_SIZE),
            "k_rope": (keys, heads, ROPE_SIZE),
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
            keys.min() >= (0 if _merges(call) else 1),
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
            torch.nn.functional.pad(call.value, (0, ROPE_SIZE)).split(keys.tolist()),
        )
        requests = [request for request in map(Request, *parts) if len(request.key)]
        band = CAUSAL if call.mask_type == "mask_type_triu" else EVERYTHING
        output, log_sum = attend(requests, call.qk_scale, band)
        output, rows = output[..., :HEAD_SIZE], (keys > 0).repeat_interleave(queries)
        if _merges(call):
            before = call.prev_lse.T[rows, :, None]
            total = torch.logaddexp(before, log_sum)
            output = output * (log_sum - total).exp() + call.pre_out[rows] * (before - total).exp()
            log_sum = total
        call.output[rows] = output.to(call.output.dtype)  # a request without keys is skipped
        call.softmax_lse.T[rows] = log_sum[..., 0]
        return None


def _merges(call: Call) -> bool:
    return bool(call.calc_type == "calc_type_default")
