"""Dividing the layers into KV cache groups, where vLLM's way would waste memory.

vLLM gives all groups as many layers as the rarest kind has, and a layer of another width is a kind
of its own. Beside Gemma 4, a drafter's one full layer would make every group one layer. All would
then share one pair of tensors, and a chip's attention indexes only 8 GiB of those.
"""

from dataclasses import replace

from vllm.config import VllmConfig
from vllm.v1.core.kv_cache_planning import DefaultKVCacheConfigBuilder
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import (
    AttentionSpec,
    KVCacheConfig,
    KVCacheGroup,
    KVCacheLayerConfig,
)


class CannKVCacheConfigBuilder(DefaultKVCacheConfigBuilder):
    def get_kv_cache_groups(
        self, vllm_config: VllmConfig, layer_configs: dict[str, KVCacheLayerConfig]
    ) -> list[KVCacheGroup]:
        """Add a drafter's few full layers to the end of the group of the target's full layers."""
        if joining := _joining_layers(vllm_config, layer_configs):
            others = {name: x for name, x in layer_configs.items() if name not in joining}
            groups = super().get_kv_cache_groups(vllm_config, others)
            policy = next(iter(joining.values())).manager_config
            # Past the end of the longest group, a layer shares its tensors with no other.
            longest = max(len(group.kv_cache_specs) for group in groups)
            for group in groups:
                is_longest = len(group.kv_cache_specs) == longest
                if group.manager_config == policy and is_longest and len(joining) < longest:
                    for name, layer in joining.items():
                        spec = replace(layer.spec, block_size=group.block_size)
                        group.kv_cache_specs[name] = spec
                    return groups
        return super().get_kv_cache_groups(vllm_config, layer_configs)

    def get_kv_cache_config_from_groups(
        self, vllm_config: VllmConfig, kv_cache_groups: list[KVCacheGroup], num_blocks: int
    ) -> KVCacheConfig:
        """vLLM cannot place several groups with unequal pages in its one tensor. The allocator
        has its own tensors, so the plan needs only their size, which the largest group gives."""
        specs = (spec for group in kv_cache_groups for spec in group.kv_cache_specs.values())
        placed = kv_cache_groups
        if len({spec.page_size_bytes for spec in specs}) > 1 and _is_by_layer(vllm_config):
            placed = [max(kv_cache_groups, key=lambda group: group.page_size_bytes)]
        plan = super().get_kv_cache_config_from_groups(vllm_config, placed, num_blocks)
        return replace(plan, kv_cache_groups=kv_cache_groups)


def _is_by_layer(config: VllmConfig) -> bool:
    return config.cache_config.get_resolved_kv_cache_layout().is_layer_compact


def _joining_layers(
    config: VllmConfig, layers: dict[str, KVCacheLayerConfig]
) -> dict[str, KVCacheLayerConfig]:
    """The drafter's full layers, if vLLM would give them a block size of their own."""
    is_pipeline = config.parallel_config.pipeline_parallel_size > 1  # any group may be the longest
    if is_pipeline or config.scheduler_config.disable_hybrid_kv_cache_manager:
        return {}
    specs = [layer.spec for layer in layers.values()]
    if any(type(spec) is not AttentionSpec or spec.page_size_padded for spec in specs):
        return {}
    full = {name: x for name, x in layers.items() if x.manager_cls is FullAttentionManager}
    target_pages = {layer.spec.page_size_bytes for layer in full.values() if not layer.is_draft}
    return {name: x for name, x in full.items() if x.spec.page_size_bytes not in target_pages}
