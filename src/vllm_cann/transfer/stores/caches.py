"""Presents a worker's KV cache as one row of bytes for each block, so stores need no layout."""

import hashlib
import json
import os
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from torch import Tensor
from vllm.config import VllmConfig

from vllm_cann.config import Settings
from vllm_cann.config.sparse import SparseOptions, is_sparse
from vllm_cann.device import current_backend
from vllm_cann.model_loader.quarot import rotation_files
from vllm_cann.ops import KVCache
from vllm_cann.transfer.model_settings import model_settings

FORMAT = "2"  # raise it when a back end changes the layout of a block


def digest(*facts: object) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True, default=str).encode()).hexdigest()[:32]


def identity_of(config: VllmConfig) -> str:
    """Hash the settings that stored blocks depend on. Servers share blocks only if this hash and
    their weights are equal."""
    model = config.model_config
    parallel = config.parallel_config
    drafts = config.speculative_config
    chip = Settings.from_environment().chip
    return digest(
        FORMAT,
        chip and chip.kv_cache_layout,
        config.cache_config.block_size,
        model.dtype,
        model.quantization,
        model.use_mla,
        model_settings(model),
        model.disable_sliding_window,
        config.cache_config.cache_dtype,
        parallel.tensor_parallel_size,
        parallel.pipeline_parallel_size,
        os.environ.get("VLLM_PP_LAYER_PARTITION"),
        drafts and (drafts.method, drafts.model),
        *(SparseOptions.of(config) if is_sparse(model) else ()),
        *rotation_files(config),  # they change the drafter's caches
    )


class BlockRows:
    """A copier between KV blocks and rows of bytes on the host.

    A row contains one block of each cache part, in order. `widths` gives each layer's row size.
    `read` and `write` both wait for the device.
    """

    def __init__(self, caches: Mapping[str, KVCache]) -> None:
        self._pages = current_backend().pages
        self._tensors = {name: [*cache.parts.values()] for name, cache in caches.items()}
        self.widths = {name: sum(map(_width, parts)) for name, parts in self._tensors.items()}

    def read(self, layer: str, blocks: Sequence[int], rows: Tensor) -> None:
        self._pages.mark().synchronize()
        for tensor, starts, sizes, parts in self._parts(layer, blocks, rows):
            for part, span in zip(parts, self._pages.read(tensor, starts, sizes), strict=True):
                part[:] = span

    def write(self, layer: str, blocks: Sequence[int], rows: Tensor) -> None:
        self._pages.mark().synchronize()  # an earlier step may still use these blocks
        for tensor, starts, sizes, parts in self._parts(layer, blocks, rows):
            self._pages.write(tensor, starts, sizes, _filling_from(parts))

    def _parts(
        self, layer: str, blocks: Sequence[int], rows: Tensor
    ) -> list[tuple[Tensor, np.ndarray, np.ndarray, list[memoryview]]]:
        parts = []
        at = 0
        for tensor in self._tensors[layer]:
            width = _width(tensor)
            views = [row.data for row in rows.numpy()[:, at : at + width]]
            starts = np.array(blocks, np.int64) * width
            parts.append((tensor, starts, np.full_like(starts, width), views))
            at += width
        return parts


def _width(tensor: Tensor) -> int:
    return tensor.nbytes // len(tensor)


def _filling_from(parts: list[memoryview]) -> Callable[[Sequence[memoryview]], None]:
    def fill(spans: Sequence[memoryview]) -> None:
        for span, part in zip(spans, parts, strict=True):
            span[:] = part

    return fill
