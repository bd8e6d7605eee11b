"""Describes a worker's KV cache, so that another server can check that it is compatible and locate
its blocks."""

import json
import math
from collections.abc import Mapping
from typing import Any

from torch import nn
from vllm.config import VllmConfig
from vllm.distributed import get_tp_group
from vllm.v1.kv_cache_interface import KVCacheConfig

from vllm_cann.config.kv_transfer import TransferOptions
from vllm_cann.config.naming import architecture_of
from vllm_cann.config.sparse import SparseOptions, is_sparse
from vllm_cann.ops import Backend, KVCache
from vllm_cann.transfer.model_settings import model_settings
from vllm_cann.transfer.protocol import Layer, Pages
from vllm_cann.transfer.transports import LocalKVRegions

_MAY_DIFFER = {"quantization_config", "dtype", "use_cache"}  # keys of config.json


def identity_of(config: VllmConfig, regions: LocalKVRegions) -> dict[str, str]:
    """The settings that a prefiller and a decoder must share, by the name that errors show."""
    model = config.model_config
    shape = {key: value for key, value in model_settings(model).items() if key not in _MAY_DIFFER}
    caches = dict(SparseOptions.of(config)) if is_sparse(model) else {}
    return {
        "model": architecture_of(model),
        **{key: json.dumps(value, sort_keys=True, default=str) for key, value in shape.items()},
        "--disable-sliding-window": str(model.disable_sliding_window),
        "--dtype": str(model.dtype).removeprefix("torch."),
        "--block-size": str(config.cache_config.block_size),
        **{option: json.dumps(is_set) for option, is_set in caches.items()},
        "kind of device": regions.ops.pages.layout,
        "transport": regions.options.transport,
    }


def local_regions_of(
    config: VllmConfig,
    ops: Backend,
    plan: KVCacheConfig,
    model: nn.Module,
    caches: Mapping[str, KVCache],
) -> LocalKVRegions:
    """Collect this worker's KV cache tensors, with each layer's layout and range of KV heads."""
    modules = config.compilation_config.static_forward_context
    ranks = get_tp_group()
    own_modules = set(model.modules())
    tensors = {name: [*cache.parts.values()] for name, cache in caches.items()}
    layers = {}
    for group, members in enumerate(plan.kv_cache_groups):
        for name, spec in members.kv_cache_specs.items():
            heads = spec.num_kv_heads  # type: ignore[attr-defined]
            # A rank with one KV head may replicate another rank's. MLA has one head in total.
            total = getattr(modules[name].impl, "total_kv_heads", 1)
            total = heads * ranks.world_size if heads > 1 else min(total, ranks.world_size)
            layers[name] = Layer(
                group=group,
                first_head=ranks.rank_in_group * total // ranks.world_size,
                heads=heads,
                dtype=", ".join(dict.fromkeys(str(part.dtype) for part in tensors[name])),
                is_drafters=modules[name] not in own_modules,
                parts=tuple(_pages(x, heads, ops.pages.head_axis) for x in tensors[name]),
            )
    rank = config.parallel_config.rank % config.parallel_config.world_size
    return LocalKVRegions(TransferOptions.of(config), ops, rank, layers, tensors)


def _pages(tensor: Any, heads: int, head_axis: int) -> Pages:
    rows = math.prod(tensor.shape[1:head_axis])
    return Pages(
        tensor.data_ptr(), len(tensor), rows, tensor.nbytes // len(tensor) // rows // heads
    )
