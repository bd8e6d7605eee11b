"""Allocating the KV cache from the parts that the layers declare.

A block belongs to one cache group at a time. So the n-th layers of all groups share the tensors of
the parts that they have in common.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.utils.math_utils import cdiv
from vllm.v1.kv_cache_interface import (
    AttentionSpec,
    KVCacheConfig,
    KVCacheLayerConfig,
    KVCacheSpec,
    MambaSpec,
    MLAAttentionSpec,
)
from vllm.v1.worker.cpu.attn_utils import get_kv_cache_layer_configs

from vllm_cann.config import Settings
from vllm_cann.config.unsupported import BLOCK_MULTIPLE
from vllm_cann.device import current_backend
from vllm_cann.kv_cache.mamba import (
    fitting_block_size,
    hybrid_block_bytes,
    lies_in_values,
    mamba_parts,
)
from vllm_cann.ops import KVCache
from vllm_cann.ops.kv_cache import CachePart

logger = init_logger("vllm.cann")


@dataclass(frozen=True)
class CacheGroup:
    """Layers that share a block table."""

    layers: tuple[str, ...]
    block_size: int  # in tokens, as the scheduler counts
    pages_per_block: int = 1  # above 1 where kernels want smaller blocks, here called pages
    tokens_per_entry: int | None = 1

    @property
    def page_size(self) -> int:
        return self.block_size // self.pages_per_block

    @property
    def is_mamba(self) -> bool:
        return self.tokens_per_entry is None

    def table_columns(self, max_length: int, drafts: int) -> int:
        """Mamba layers, here or on other pipeline stages, have a block for each draft token."""
        extra = drafts if self.is_mamba or not self.layers else 0
        return cdiv(max_length, self.block_size) * self.pages_per_block + extra


class KVCacheAllocator:
    def __init__(self, config: VllmConfig) -> None:
        self._config = config
        self._chip = Settings.from_environment().chip
        self._layers: dict[str, Any] = config.compilation_config.static_forward_context
        self._is_hybrid = False  # it has both attention and Mamba layers
        self.mamba_states: list[Tensor] = []

    def fit_block_size_to_mamba_state(self) -> None:
        """Raise a hybrid model's block size until a block can hold a state."""
        states = [mamba_parts(spec)[-1] for spec in self._specs(MambaSpec).values()]
        if not states:
            return
        cache = self._config.cache_config
        if quantized := [name for name in self._layers if self._is_quantized(name)]:
            logger.warning("The checkpoint's int8 KV cache (C8) has no effect in a hybrid model.")
            for name in quantized:
                self._layers[name].impl.kv_cache_scales = None
        largest = max(states, key=lambda state: state.block_bytes(1))
        for name, spec in self._specs(AttentionSpec).items():
            unit = self._page_sizes(spec)[0] if self._chip else BLOCK_MULTIPLE
            size = fitting_block_size(largest, self._parts(name, spec)[-1], spec.block_size, unit)
            if size > cache.block_size:
                logger.info("The block size rises to %d, so that a block holds a state.", size)
                cache.block_size = size
        self._is_hybrid = bool(self._specs(AttentionSpec))
        if cache.enable_prefix_caching:
            cache.mamba_block_size = cache.block_size

    def layer_configs(self) -> dict[str, KVCacheLayerConfig]:
        """What vLLM plans the number of blocks by."""
        layers = get_kv_cache_layer_configs(self._config)
        specs: dict[str, Any] = {name: layer.spec for name, layer in layers.items()}
        for name in filter(self._is_quantized, specs):
            specs[name] = replace(specs[name], dtype=torch.int8)
        shared_bytes = self._shared_block_bytes(specs)
        for name, spec in specs.items():
            own_bytes = sum(part.block_bytes(spec.block_size) for part in self._parts(name, spec))
            if (size := shared_bytes or own_bytes) > spec.page_size_bytes or shared_bytes:
                spec = replace(spec, page_size_padded=size)
            layers[name] = replace(layers[name], spec=spec)
        return layers

    def allocate(self, plan: KVCacheConfig) -> list[CacheGroup]:
        """Give each layer its cache."""
        self.mamba_states = []
        groups = [group.kv_cache_specs.items() for group in plan.kv_cache_groups]
        for layers in zip_longest(*groups):
            self._allocate_shared(dict(filter(None, layers)), plan.num_blocks)
        return [self._group(g.kv_cache_specs, g.block_size) for g in plan.kv_cache_groups]

    def allocate_dummy(self, blocks: int) -> tuple[list[CacheGroup], int]:
        """A cache for the profile run, which all equal layers share. Also returns its size."""
        specs = self._specs(KVCacheSpec)
        size = 0
        for spec in set(specs.values()):
            equal = {name: spec for name in specs if specs[name] == spec}
            size += self._allocate_shared(equal, blocks)
        kinds = filter(None, (self._specs(AttentionSpec), self._specs(MambaSpec)))
        return [self._group(kind, self._config.cache_config.block_size) for kind in kinds], size

    def by_layer(self) -> dict[str, KVCache]:
        return {name: self._layers[name].kv_cache for name in self.layer_configs()}

    def release(self) -> None:
        self.mamba_states = []
        for name in self.layer_configs():
            self._layers[name].kv_cache = None

    def _shared_block_bytes(self, specs: Mapping[str, KVCacheSpec]) -> int | None:
        """What a block takes if unlike layers may share it: room for every part that any has."""
        has_groups = self._config.scheduler_config.disable_hybrid_kv_cache_manager is False
        kinds = {(*self._parts(name, spec),): spec.block_size for name, spec in specs.items()}
        if not (self._is_hybrid or (has_groups and len(kinds) > 1)):
            return None
        sizes = {part: part.block_bytes(size) for parts, size in kinds.items() for part in parts}
        if not self._is_hybrid:
            return sum(sizes.values())
        return hybrid_block_bytes(sizes, [*kinds], _has_one_attention_group(specs))

    def _allocate_shared(self, specs: Mapping[str, KVCacheSpec], blocks: int) -> int:
        """Allocate for layers that never use the same block. Returns the bytes that it took."""
        ops = current_backend()
        tensors: dict[CachePart, Tensor] = {}
        values = None
        for name in sorted(specs, key=lambda name: isinstance(specs[name], MambaSpec)):
            spec, layer = specs[name], self._layers[name]
            pages = self._pages_per_block(spec)
            page_size = spec.block_size // pages
            parts = self._parts(name, spec)
            for part in (part for part in parts if part not in tensors):
                if values is not None and lies_in_values(part, values.nbytes // blocks):
                    tensors[part] = ops.plain_alias(values).view(blocks, -1).view(part.dtype)
                else:
                    tensors[part] = ops.allocate_part(part, blocks * pages, page_size)
            layer.kv_cache = KVCache({part.name: tensors[part] for part in parts})
            if isinstance(spec, AttentionSpec):
                layer.kv_cache = layer.impl.bind_cache(layer.kv_cache, page_size)
                if values is None or tensors[parts[-1]].nbytes > values.nbytes:
                    values = tensors[parts[-1]]
        self.mamba_states += [x for part, x in tensors.items() if part.tokens_per_entry is None]
        return sum(tensor.nbytes for tensor in tensors.values())

    def _parts(self, layer: str, spec: KVCacheSpec) -> list[CachePart]:
        if isinstance(spec, MambaSpec):
            return mamba_parts(spec)
        parts: list[CachePart] = self._layers[layer].impl.cache_parts(spec)
        return parts

    def _group(self, specs: Mapping[str, KVCacheSpec], block_size: int) -> CacheGroup:
        if not specs:  # other pipeline stages have its layers
            return CacheGroup((), block_size)
        name, spec = next(iter(specs.items()))
        tokens_per_entry = self._parts(name, spec)[0].tokens_per_entry
        return CacheGroup(tuple(specs), block_size, self._pages_per_block(spec), tokens_per_entry)

    def _pages_per_block(self, spec: KVCacheSpec) -> int:
        if not (self._chip and self._is_hybrid and isinstance(spec, AttentionSpec)):
            return 1
        # The layers of a group share its pages, and a draft model's heads may have another size.
        sizes = [self._page_sizes(other) for other in {*self._specs(AttentionSpec).values()}]
        common = (n for n in sizes[0] if all(n in others for others in sizes))
        return next(spec.block_size // n for n in common if not spec.block_size % n)

    def _page_sizes(self, spec: AttentionSpec) -> list[int]:
        assert self._chip is not None
        if isinstance(spec, MLAAttentionSpec):
            return list(self._chip.block_sizes)
        return self._chip.block_sizes_for(spec.head_size)

    def _specs(self, kind: type) -> dict[str, Any]:
        layers = self.layer_configs().items()
        return {name: layer.spec for name, layer in layers if isinstance(layer.spec, kind)}

    def _is_quantized(self, layer: str) -> bool:
        attention = getattr(self._layers[layer], "impl", None)
        return getattr(attention, "kv_cache_scales", None) is not None


def _has_one_attention_group(specs: Mapping[str, KVCacheSpec]) -> bool:
    """vLLM divides only the more numerous kind of layer, and groups windows apart."""
    attention = [spec for spec in specs.values() if isinstance(spec, AttentionSpec)]
    return len({*map(type, attention)}) == 1 and 2 * len(attention) <= len(specs)
