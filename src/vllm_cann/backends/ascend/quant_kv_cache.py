"""Attention over an 8-bit KV cache, on the A2 and A3.

The operator reads such a cache only when each request has one token, so each draft token is passed
as a separate request. For prefills, the keys and values are gathered and dequantized first, one
request at a time if the request has cached context.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch_npu
from torch import Tensor

from vllm_cann.backends.ascend.attention import (
    AttentionInputs,
    SingleQueryAttention,
)
from vllm_cann.backends.ascend.attention_metadata import AscendAttentionMetadata, AttentionState
from vllm_cann.ops import KVCache


class KVQuantizer:
    """The int8 quantizer of a layer's keys or values, seen as [tokens, KV heads * head size]."""

    def __init__(
        self, scales_and_offsets: Tensor, dtype: torch.dtype, device: torch.device
    ) -> None:
        # Attention takes the scales in the activations' dtype, so quantize with those same values.
        scales, offsets = scales_and_offsets.flatten(1).to(dtype)
        # A reciprocal is too coarse in bfloat16, and CANN's documents disagree on float16 divisors.
        self._divides = dtype == torch.bfloat16
        self._factors = (scales if self._divides else (1 / scales).clamp(max=65504)).to(device)
        self._zeros = offsets.to(device)
        self.scales: Tensor = scales[None].to(device)
        self.shifts: Tensor = offsets[None].neg().to(device)
        self.is_symmetric = not offsets.any()

    def quantize(self, x: Tensor) -> Tensor:
        quantized: Tensor = torch_npu.npu_quantize(
            x.flatten(1), self._factors, self._zeros, torch.qint8, -1, self._divides
        )
        return quantized.view(x.shape)

    def dequantize(self, stored: Tensor) -> Tensor:
        wide = stored.flatten(1).to(self.scales.dtype)
        return ((wide if self.is_symmetric else wide + self.shifts) * self.scales).view(
            stored.shape
        )


@dataclass(frozen=True)
class QuantizedKVCache(KVCache):
    key_codec: KVQuantizer
    value_codec: KVQuantizer


class QuantizedKVAttention(SingleQueryAttention):
    def store(self, key: Tensor, value: Tensor, cache: KVCache, slots: Tensor) -> None:
        assert isinstance(cache, QuantizedKVCache)
        key = cache.key_codec.quantize(key)
        value = cache.value_codec.quantize(value)
        super().store(key, value, cache, slots)

    def attend(self, x: AttentionInputs, step: AscendAttentionMetadata) -> None:
        cache = _quantized_cache(x)
        for tokens, part in step.parts:
            run = replace(x, query=x.query[tokens], out=x.out[tokens])
            if part.state is AttentionState.DECODE:
                self._decode(run, part)
                continue

            def gather(pages: Tensor, part: AscendAttentionMetadata = part) -> Tensor:
                if part.state is AttentionState.PREFILL:
                    return pages.flatten(0, 1).index_select(0, part.slots)
                (length,) = part.lengths
                blocks = part.block_table[0, : -(-length // pages.shape[1])]
                return pages.index_select(0, blocks).flatten(0, 1)[:length]

            arguments = self._arguments(run, part.query_ends)
            arguments["key"] = cache.key_codec.dequantize(gather(cache.keys))
            arguments["value"] = cache.value_codec.dequantize(gather(cache.values))
            ends = part.query_ends if part.state is AttentionState.PREFILL else part.lengths
            self._run(arguments, ends, run.out)

    def _by_request(self, x: AttentionInputs, block_table: Tensor) -> tuple[dict[str, Any], Tensor]:
        cache = _quantized_cache(x)
        arguments, out = super()._by_request(x, block_table)
        arguments["key_antiquant_scale"] = cache.key_codec.scales
        arguments["value_antiquant_scale"] = cache.value_codec.scales
        if not (cache.key_codec.is_symmetric and cache.value_codec.is_symmetric):
            arguments["key_antiquant_offset"] = cache.key_codec.shifts
            arguments["value_antiquant_offset"] = cache.value_codec.shifts
        return arguments, out


def _quantized_cache(x: AttentionInputs) -> QuantizedKVCache:
    assert isinstance(x.cache, QuantizedKVCache)
    return x.cache
