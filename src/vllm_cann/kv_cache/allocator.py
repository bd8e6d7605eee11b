"""Allocating the KV cache from the parts that the layers declare.

A block belongs to one cache group at a time. So the n-th layers of all groups share the tensors of
the parts that they have in common. Attention layers with unlike heads, as in Gemma 4, share memory
too: vLLM gives the narrower ones more tokens in a block.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.model_executor.layers.attention import CrossAttention
from vllm.utils.math_utils import cdiv
from vllm.v1.kv_cache_interface import (
    AttentionSpec,
    KVCacheConfig,
    KVCacheLayerConfig,
    KVCacheSpec,
    MambaSpec,
    MLAAttentionSpec,
)
from vllm.v1.worker.cpu.attn_utils import get_kv_cache_layer_configs, get_shared_kv_cache_layers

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
    is_cross: bool = False  # it holds an encoder's tokens, for cross-attention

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
        self._draft_layers: set[str] = set()
        self.mamba_states: list[Tensor] = []

    @contextmanager
    def noting_draft_layers(self) -> Iterator[None]:
        """The layers that are built in this context are the drafter's."""
        target_layers = {*self._layers}
        yield
        self._draft_layers = self._layers.keys() - target_layers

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
        shared_bytes = self._shared_block_bytes(specs, _has_one_attention_group(layers))
        for name, spec in specs.items():
            own_bytes = sum(part.block_bytes(spec.block_size) for part in self._parts(name, spec))
            if (size := shared_bytes or own_bytes) > spec.page_size_bytes or shared_bytes:
                spec = replace(spec, page_size_padded=size)
            layers[name] = replace(layers[name], spec=spec, is_draft=name in self._draft_layers)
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
        attention = self._specs(AttentionSpec)
        cross = {name: attention.pop(name) for name in specs if self._is_cross(name)}
        kinds = filter(None, (attention, cross, self._specs(MambaSpec)))
        return [self._group(kind, self._config.cache_config.block_size) for kind in kinds], size

    def by_layer(self) -> dict[str, KVCache]:
        return {name: self._layers[name].kv_cache for name in self.layer_configs()}

    def release(self) -> None:
        self.mamba_states = []
        for name in self._with_readers(self.layer_configs()):
            self._layers[name].kv_cache = None

    def _with_readers(self, layers: Collection[str]) -> tuple[str, ...]:
        """These layers, and those that read their caches in place of having one."""
        readers = get_shared_kv_cache_layers(self._config).items()
        return *layers, *(reader for reader, target in readers if target in layers)

    def _has_scalable_blocks(self, specs: Iterable[KVCacheSpec]) -> bool:
        """Whether more tokens make each layer's block as large as the widest layer's."""
        is_in_nz = self._chip is not None and self._chip.attention == "atb"
        is_packed = str(envs.VLLM_KV_CACHE_LAYOUT).startswith("B")  # vLLM then scales no block
        if is_in_nz or is_packed or self._config.kv_transfer_config:  # transfers need one size
            return False
        widths, kinds = set(), set()
        for spec in specs:
            if type(spec) is not AttentionSpec or spec.head_size % BLOCK_MULTIPLE:
                return False
            widths.add(spec.num_kv_heads * spec.head_size)
            kinds.add(spec.dtype)
        return len(kinds) == 1 and not any(max(widths) % width for width in widths)

    def _shared_block_bytes(
        self, specs: Mapping[str, KVCacheSpec], is_one_group: bool
    ) -> int | None:
        """What a block takes if unlike layers may share it: room for every part that any has."""
        has_groups = self._config.scheduler_config.disable_hybrid_kv_cache_manager is False
        kinds = {(*self._parts(name, spec),): spec.block_size for name, spec in specs.items()}
        if all(isinstance(spec, MLAAttentionSpec) for spec in specs.values()):
            has_groups = False  # they form one group, even if only some have an indexer
        if not (self._is_hybrid or (has_groups and len(kinds) > 1)):
            return None
        if self._has_scalable_blocks(specs.values()):
            return None
        sizes = {part: part.block_bytes(size) for parts, size in kinds.items() for part in parts}
        if not self._is_hybrid:
            return sum(sizes.values())
        return hybrid_block_bytes(sizes, [*kinds], is_one_group)

    def _allocate_shared(self, specs: Mapping[str, KVCacheSpec], blocks: int) -> int:
        """Allocate for layers that never use the same block. Returns the bytes that it took."""
        ops = current_backend()
        tensors: dict[CachePart, Tensor] = {}
        values = None
        size = 0
        is_scaled = self._has_scalable_blocks(specs.values())
        for name in sorted(specs, key=lambda name: isinstance(specs[name], MambaSpec)):
            spec, layer = specs[name], self._layers[name]
            pages = self._pages_per_block(spec)
            page_size = spec.block_size // pages
            parts = self._parts(name, spec)
            for part in (part for part in parts if part not in tensors):
                namesakes = [x for other, x in tensors.items() if other.name == part.name]
                part_bytes = blocks * part.block_bytes(spec.block_size)
                if values is not None and lies_in_values(part, values.nbytes // blocks):
                    tensors[part] = ops.plain_alias(values).view(blocks, -1).view(part.dtype)
                elif is_scaled and namesakes and namesakes[0].nbytes == part_bytes:
                    page_shape = ops.allocate_part(part, 1, page_size).shape[1:]
                    tensors[part] = namesakes[0].view(blocks * pages, *page_shape)
                else:
                    tensors[part] = ops.allocate_part(part, blocks * pages, page_size)
                    size += tensors[part].nbytes
            layer.kv_cache = KVCache({part.name: tensors[part] for part in parts})
            if isinstance(spec, AttentionSpec):
                layer.kv_cache = layer.impl.bind_cache(layer.kv_cache, page_size)
                if values is None or tensors[parts[-1]].nbytes > values.nbytes:
                    values = tensors[parts[-1]]
            for reader in self._with_readers([name]):
                self._layers[reader].kv_cache = layer.kv_cache
        self.mamba_states += [x for part, x in tensors.items() if part.tokens_per_entry is None]
        return size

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
        pages = self._pages_per_block(spec)
        layers = self._with_readers(specs)
        return CacheGroup(layers, block_size, pages, tokens_per_entry, self._is_cross(name))

    def _pages_per_block(self, spec: KVCacheSpec) -> int:
        if not (self._chip and isinstance(spec, AttentionSpec)):
            return 1
        sizes = [self._page_sizes(spec)]
        if self._is_hybrid or self._draft_layers:  # a group has one page size, but unlike heads
            sizes += map(self._page_sizes, {*self._specs(AttentionSpec).values()})
        if not self._is_hybrid and all(spec.block_size in allowed for allowed in sizes):
            return 1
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

    def _is_cross(self, layer: str) -> bool:
        return isinstance(self._layers[layer], CrossAttention)

    def _is_quantized(self, layer: str) -> bool:
        attention = getattr(self._layers[layer], "impl", None)
        return getattr(attention, "kv_cache_scales", None) is not None


def _has_one_attention_group(layers: Mapping[str, KVCacheLayerConfig]) -> bool:
    """In a hybrid model. vLLM divides the more numerous kind of layer, and groups windows apart."""
    policies = [x.manager_config for x in layers.values() if isinstance(x.spec, AttentionSpec)]
    return 2 * len(policies) <= len(layers) and all(one == policies[0] for one in policies)
