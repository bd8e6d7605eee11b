"""What each operator means, in plain PyTorch: computed in float32 and rounded once."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from vllm_cann.ops.indexer import ReferenceIndexer
from vllm_cann.ops.interface import Backend, Graph
from vllm_cann.ops.kv_cache import CachePart, KVCache
from vllm_cann.ops.lora import ReferenceLoRA
from vllm_cann.ops.lut4 import search_lut4
from vllm_cann.ops.mamba import ReferenceMamba
from vllm_cann.ops.mla import ReferenceMLA
from vllm_cann.ops.moe import ReferenceMoE
from vllm_cann.ops.quant import (
    INT8_DYNAMIC,
    INT8_PER_TOKEN,
    INT8_STATIC,
    QuantizedActivation,
    QuantizedLinear,
    QuantizedWeight,
    QuantSpec,
    QuantSupport,
    fake_quantize,
)
from vllm_cann.ops.types import (
    AttentionMetadata,
    AttentionOptions,
    GatedActivation,
    UnsupportedError,
)


@dataclass(frozen=True)
class _Dequantized(QuantizedLinear):
    weight: QuantizedWeight
    matrix: Tensor
    input_spec: QuantSpec | None

    @property
    def tensors(self) -> dict[str, Tensor]:
        bias = {} if self.weight.bias is None else {"bias": self.weight.bias}
        return {"matrix": self.matrix, **bias}

    @property
    def constants(self) -> tuple[object, ...]:
        return self.weight.input_scale, self.weight.input_offset


@dataclass(frozen=True)
class _QuantizedCache(KVCache):
    scales: Tensor


@dataclass(frozen=True)
class _Rerun:
    function: Callable[[], Tensor]

    def replay(self) -> Tensor:
        return self.function()


class ReferenceBackend(Backend):
    """The back end that the conformance suite compares all others with."""

    device = torch.device("cpu")
    moe = ReferenceMoE()
    mla = ReferenceMLA()
    indexer = ReferenceIndexer()
    mamba = ReferenceMamba()
    lora = ReferenceLoRA()

    def pack_weight(self, weight: Tensor) -> Tensor:
        return weight.clone()

    def unpack_weight(self, packed: Tensor) -> Tensor:
        return packed.clone()

    def repack_weight(self, packed: Tensor, weight: Tensor) -> None:
        packed.copy_(weight)

    def linear(
        self, x: Tensor, packed: Tensor, bias: Tensor | None, dtype: torch.dtype | None = None
    ) -> Tensor:
        result = x.float() @ packed.float().T
        return (result if bias is None else result + bias).to(dtype or x.dtype)

    def embedding(self, ids: Tensor, packed: Tensor) -> Tensor:
        return packed[ids]

    def rms_norm(self, x: Tensor, weight: Tensor | None, epsilon: float) -> Tensor:
        unit = x.float() / (x.float().square().mean(-1, keepdim=True) + epsilon).sqrt()
        return (unit if weight is None else unit * weight).to(x.dtype)

    def add_rms_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor | None, epsilon: float
    ) -> tuple[Tensor, Tensor]:
        total = x.float() + residual
        return self.rms_norm(total, weight, epsilon).to(x.dtype), total.to(x.dtype)

    def rope(
        self,
        positions: Tensor,
        query: Tensor,
        key: Tensor,
        head_size: int,
        table: Tensor,
        halves: bool,
        axes: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        turns = torch.complex(*table[positions, None].float().chunk(2, -1))
        pairs = torch.arange(turns.shape[-1])
        if axes is not None:
            turns = turns[axes, :, :, pairs].permute(1, 2, 0)
        real, imaginary = (pairs, pairs + len(pairs)) if halves else (2 * pairs, 2 * pairs + 1)

        def rotate(x: Tensor) -> Tensor:
            heads = x.unflatten(1, (-1, head_size)).to(torch.float32, copy=True)
            turned = torch.complex(heads[..., real], heads[..., imaginary]) * turns
            heads[..., real], heads[..., imaginary] = turned.real, turned.imag
            return torch.flatten(heads, 1).to(x.dtype)

        return rotate(query), rotate(key)

    def rope_query(
        self, positions: Tensor, query: Tensor, head_size: int, table: Tensor, halves: bool
    ) -> Tensor:
        return self.rope(positions, query, query, head_size, table, halves)[0]

    def swiglu(self, x: Tensor) -> Tensor:
        gate, up = x.float().chunk(2, -1)
        return (functional.silu(gate) * up).to(x.dtype)

    def gated_activation(self, x: Tensor, activation: GatedActivation) -> Tensor:
        gate, up = activation.split(x.float())
        gate = gate.clamp(max=activation.limit)
        up = up.clamp(-activation.limit, activation.limit) + activation.beta
        if activation.function == "silu":
            return (gate * torch.sigmoid(activation.alpha * gate) * up).to(x.dtype)
        approximate = "tanh" if activation.function == "gelu_tanh" else "none"
        return (functional.gelu(gate, approximate=approximate) * up).to(x.dtype)

    def quant_support(self, weight: QuantSpec, inputs: QuantSpec | None) -> QuantSupport:
        if (
            inputs is None
            or inputs == INT8_STATIC
            or (not inputs.is_static and inputs.block[0] == 1)
        ):
            return QuantSupport.NATIVE
        return QuantSupport.REFUSE

    def quantize_lut4(self, weight: Tensor, importance: Tensor) -> tuple[Tensor, Tensor]:
        return search_lut4(weight, importance)

    def pack_quantized(self, weight: QuantizedWeight, dtype: torch.dtype) -> QuantizedLinear:
        if self.quant_support(weight.spec, weight.input_spec) is QuantSupport.REFUSE:
            raise UnsupportedError(f"the reference has no activations of {weight.input_spec}")
        input_spec = INT8_PER_TOKEN if weight.input_spec == INT8_DYNAMIC else weight.input_spec
        return _Dequantized(weight, weight.dequantize(), input_spec)

    def quantized_linear(
        self,
        x: Tensor | QuantizedActivation,
        packed: QuantizedLinear,
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        assert isinstance(x, Tensor) and isinstance(packed, _Dequantized)
        weight = packed.weight
        inputs = x.float()
        if packed.input_spec == INT8_STATIC:
            inputs = _fake_quantize_static(inputs, weight.input_scale, weight.input_offset)
        elif packed.input_spec is not None:
            inputs = fake_quantize(inputs, packed.input_spec)
        return self.linear(inputs, packed.matrix, weight.bias, dtype or x.dtype)

    def allocate_part(self, part: CachePart, blocks: int, block_size: int) -> Tensor:
        return torch.zeros(blocks, *part.block_shape(block_size), dtype=part.dtype)

    def with_kv_scales(self, cache: KVCache, scales: Tensor, dtype: torch.dtype) -> KVCache:
        """The reference cache stores the dequantized values."""
        return _QuantizedCache({name: x.float() for name, x in cache.parts.items()}, scales)

    def write_cache(self, key: Tensor, value: Tensor, cache: KVCache, slots: Tensor) -> None:
        if isinstance(cache, _QuantizedCache):
            key = _fake_quantize_static(key.float(), *cache.scales[0])
            value = _fake_quantize_static(value.float(), *cache.scales[1])
        cache.keys.flatten(0, 1)[slots] = key
        cache.values.flatten(0, 1)[slots] = value

    def attention(
        self,
        query: Tensor,
        key: Tensor | None,
        value: Tensor | None,
        cache: KVCache,
        batch: AttentionMetadata,
        options: AttentionOptions,
        out: Tensor,
    ) -> None:
        if key is not None and value is not None:
            self.write_cache(key, value, cache, batch.slot_mapping)
        out.zero_()
        starts, group = batch.query_start_loc.tolist(), query.shape[1] // cache.keys.shape[2]
        for request, length in enumerate(batch.seq_lens.tolist()):
            tokens = slice(starts[request], starts[request + 1])
            keys, values = (
                pages[batch.block_table[request]].flatten(0, 1)[:length].repeat_interleave(group, 1)
                for pages in (cache.keys, cache.values)
            )
            ahead = None if options.ignores_lookaheads else batch.lookaheads
            queries, keys, values = (x.float() for x in (query[tokens], keys, values))
            out[tokens] = _attend(
                queries, keys, values, options, 0 if ahead is None else ahead[tokens, None]
            )

    def encoder_attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        starts: NDArray[np.int32],
        options: AttentionOptions,
        out: Tensor,
    ) -> None:
        out.zero_()
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
        for start, end in pairwise(starts):
            queries, keys, values = (x[start:end].float() for x in (query, key, value))
            out[start:end] = _attend(queries, keys, values, options)

    def argmax(self, logits: Tensor) -> Tensor:
        return logits.argmax(-1)

    def top_k_top_p(self, logits: Tensor, k: Tensor | None, p: Tensor | None) -> Tensor:
        def keep_highest(logits: Tensor, counts: Tensor) -> Tensor:
            last = counts.clamp(1, logits.shape[-1]).long()[:, None] - 1
            lowest_kept = logits.sort(descending=True).values.gather(1, last)
            return logits.masked_fill(logits < lowest_kept, -torch.inf)

        if k is not None:
            logits = keep_highest(logits, k)
        if p is not None:
            mass = logits.double().softmax(-1).sort(descending=True).values.cumsum(-1)
            needed = (mass < p[:, None]).sum(-1) + 1
            logits = keep_highest(logits, needed.where(p < 1, logits.shape[-1]))
        return logits

    def sample(self, logits: Tensor, draws: Tensor) -> Tensor:
        mass = logits.double().softmax(-1).cumsum(-1)
        return torch.searchsorted(mass, draws[:, None] * mass[:, -1:])[:, 0]

    def capture(self, function: Callable[[], Tensor]) -> Graph:
        return _Rerun(function)

    def graph_break(self, callback: Callable[..., None], *tensors: Tensor) -> None:
        callback(*tensors)


def _fake_quantize_static(x: Tensor, scale: Tensor | float, offset: Tensor | int) -> Tensor:
    return ((x / scale + offset).round().clamp(-128, 127) - offset) * scale


def _attend(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    options: AttentionOptions,
    lookaheads: Tensor | int = 0,
) -> Tensor:
    """One request, whose queries are the last of its tokens."""
    distance = torch.arange(len(keys) - len(query), len(keys))[:, None] - torch.arange(len(keys))
    scores = torch.einsum("qhd,khd->hqk", query, keys) * options.scale
    if options.soft_cap:
        scores = options.soft_cap * (scores / options.soft_cap).tanh()
    if options.alibi_slopes is not None:
        scores = scores - options.alibi_slopes[:, None, None] * distance.abs()
    is_later = -distance > options.lookahead(len(query)) + lookaheads
    is_earlier = distance >= (options.window or len(keys))
    scores = scores.masked_fill(is_later | is_earlier, -torch.inf)
    if options.sinks is not None:
        sinks = options.sinks.float()[:, None, None].expand(-1, len(query), 1)
        scores = torch.cat([scores, sinks], 2)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(keys)], values)
