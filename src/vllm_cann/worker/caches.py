"""What layers keep between steps, and which of them share a block table."""

from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import (
    AttentionSpec,
    KVCacheConfig,
    KVCacheLayerConfig,
    KVCacheSpec,
    MambaSpec,
    MLAAttentionSpec,
)
from vllm.v1.worker.cpu.attn_utils import get_kv_cache_layer_configs

from vllm_cann.device import current_backend
from vllm_cann.errors import LaunchError
from vllm_cann.settings import Settings
from vllm_cann.settings.support import BLOCK_MULTIPLE
from vllm_cann.worker.states import StateCache, clear_and_copy, fitting_block_size, page_bytes

if TYPE_CHECKING:
    from vllm_cann.worker.requests import Batch, Requests

logger = init_logger("vllm.cann")


@dataclass(frozen=True)
class CacheGroup:
    layers: tuple[str, ...]
    block_size: int  # in tokens, as the scheduler counts
    pages_per_block: int = 1  # where kernels want smaller blocks
    holds_states: bool = False

    @property
    def page_size(self) -> int:
        return self.block_size // self.pages_per_block


class Caches:
    def __init__(self, config: VllmConfig) -> None:
        self._config, self._chip = config, Settings.from_environment().chip
        self._layers: dict[str, Any] = config.compilation_config.static_forward_context
        self._page_bytes: int | None = None  # of every layer, in a hybrid model
        self._states: list[Tensor] = []

    def make_room_for_states(self) -> None:
        """Raise a hybrid model's block size until a block can hold a state."""
        states, attention = self._specs(MambaSpec), self._specs(AttentionSpec)
        if not states:
            return
        cache = self._config.cache_config
        if rounded := [name for name in attention if self._rounding(name) is not None]:
            logger.warning("The checkpoint's int8 KV cache (C8) has no effect in a hybrid model.")
            for name in rounded:
                self._layers[name].impl.cache_rounding = None
        for name, spec in self._specs(AttentionSpec).items():
            latent = self._layers[name].shape.rank if isinstance(spec, MLAAttentionSpec) else None
            unit = self._page_sizes(spec)[0] if self._chip else BLOCK_MULTIPLE
            if (size := fitting_block_size(states.values(), spec, unit, latent)) > cache.block_size:
                logger.info("The block size rises to %d, so that a block holds a state.", size)
                cache.block_size = size
        if cache.enable_prefix_caching:
            cache.mamba_block_size = cache.block_size
        if attention:
            self._page_bytes = page_bytes(states.values(), self._specs(AttentionSpec).values())

    def layer_configs(self) -> dict[str, KVCacheLayerConfig]:
        layers = get_kv_cache_layer_configs(self._config)
        for name, layer in layers.items():
            changes: dict[str, Any] = {}
            if self._rounding(name) is not None:
                changes["dtype"] = torch.int8
            if self._page_bytes:
                changes["page_size_padded"] = self._page_bytes
            layers[name] = replace(layer, spec=replace(layer.spec, **changes))
        return layers

    def allocate(self, plan: KVCacheConfig) -> list[CacheGroup]:
        """Give each layer its cache. The n-th layers of all groups share one."""
        groups = [group.kv_cache_specs for group in plan.kv_cache_groups]
        self._states = []
        for layers in zip_longest(*(group.items() for group in groups)):
            specs: dict[str, KVCacheSpec] = dict(filter(None, layers))
            self._require_alike(specs)
            self._share(specs, plan.num_blocks)
        return [self._group(g.kv_cache_specs, g.block_size) for g in plan.kv_cache_groups]

    def allocate_stand_ins(self, blocks: int) -> tuple[list[CacheGroup], int]:
        """For a rehearsal, caches that alike layers share. Also returns their size."""
        specs, size = self._specs(KVCacheSpec), 0
        for spec in set(specs.values()):
            size += self._share({name: spec for name in specs if specs[name] == spec}, blocks)
        kinds = filter(None, (self._specs(AttentionSpec), self._specs(MambaSpec)))
        return [self._group(kind, self._config.cache_config.block_size) for kind in kinds], size

    def by_layer(self) -> dict[str, Any]:
        return {name: self._layers[name].kv_cache for name in self.layer_configs()}

    def release(self) -> None:
        self._states = []
        for name in self.layer_configs():
            self._layers[name].kv_cache = None

    def before_step(self, step: SchedulerOutput, batch: "Batch", requests: "Requests") -> None:
        """Put each request's state in the block of its last token, where operators update it.

        The block that it comes from stays as it is, since the prefix cache may keep it.
        """
        if not self._states:
            return
        computed, moves = batch.lengths - np.diff(batch.query_starts), []
        for group, table in zip(requests.groups, requests.block_tables, strict=True):
            if group.holds_states:
                places = np.stack([computed - 1, batch.lengths - 1]) // group.block_size
                moves.append(table[batch.rows, places] * (places >= 0))
        sources, targets = np.concatenate(moves, 1)
        # Attention's new blocks too: what a state has left there may read as NaN.
        cleared = [*targets[sources == 0].tolist(), *(step.new_block_ids_to_zero or ())]
        moved = (sources != 0) & (sources != targets)
        clear_and_copy(current_backend(), self._states, cleared, sources[moved], targets[moved])

    def _require_alike(self, specs: dict[str, KVCacheSpec]) -> None:
        kinds = {isinstance(spec, MambaSpec) for spec in specs.values()}
        has_own_scales = len(specs) > 1 and any(self._rounding(name) is not None for name in specs)
        if len({*specs.values()}) > len(kinds) or has_own_scales:
            fix = "Remove --no-disable-hybrid-kv-cache-manager"
            raise LaunchError(
                f"The caches of {' and '.join(specs)} differ too much to share memory. "
                f"{'Serve another model' if self._page_bytes else fix}."
            )

    def _share(self, layers: dict[str, Any], blocks: int) -> int:
        """Returns the bytes that it took."""
        states = {name: spec for name, spec in layers.items() if isinstance(spec, MambaSpec)}
        attention = {name: spec for name, spec in layers.items() if name not in states}
        pages = state = None
        for name, spec in attention.items():
            if pages is None:
                parts = self._pages_per_block(spec)
                page = replace(spec, block_size=spec.block_size // parts)
                pages = self._layers[name].impl.allocate_cache(page, blocks * parts)
            self._layers[name].kv_cache = pages
        for name, spec in states.items():
            if state is None:
                state = StateCache.allocate(current_backend(), spec, blocks, pages and pages.values)
                self._states += state.history, state.matrices
            self._layers[name].kv_cache = state
        return sum(tensor.nbytes for cache in (pages, state) if cache for tensor in _tensors(cache))

    def _group(self, specs: dict[str, Any], block_size: int) -> CacheGroup:
        if (spec := next(iter(specs.values()), None)) is None:  # other pipeline stages have them
            return CacheGroup((), block_size)
        if isinstance(spec, MambaSpec):
            return CacheGroup(tuple(specs), block_size, holds_states=True)
        return CacheGroup(tuple(specs), block_size, self._pages_per_block(spec))

    def _pages_per_block(self, spec: AttentionSpec) -> int:
        if not (self._chip and self._page_bytes):
            return 1
        return next(spec.block_size // n for n in self._page_sizes(spec) if not spec.block_size % n)

    def _page_sizes(self, spec: AttentionSpec) -> list[int]:
        assert self._chip is not None
        is_latent = isinstance(spec, MLAAttentionSpec)
        return (
            [*self._chip.block_sizes] if is_latent else self._chip.block_sizes_for(spec.head_size)
        )

    def _specs(self, kind: type) -> dict[str, Any]:
        layers = self.layer_configs().items()
        return {name: layer.spec for name, layer in layers if isinstance(layer.spec, kind)}

    def _rounding(self, layer: str) -> Tensor | None:
        return getattr(getattr(self._layers[layer], "impl", None), "cache_rounding", None)


def _tensors(cache: Any) -> list[Tensor]:
    return [value for value in vars(cache).values() if isinstance(value, Tensor)]
