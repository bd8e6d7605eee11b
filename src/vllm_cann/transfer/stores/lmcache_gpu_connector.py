"""What LMCache calls a GPU connector: it moves chunks between LMCache's memory and the KV cache."""

from collections.abc import Generator, Iterator, Sequence
from typing import Any

import torch
from lmcache.inprocess.v1.gpu_connector.gpu_connectors import VLLMPagedMemLayerwiseGPUConnector
from torch import Tensor
from vllm.utils.math_utils import cdiv

from vllm_cann.transfer.stores.caches import BlockRows


class CannGPUConnector(VLLMPagedMemLayerwiseGPUConnector):  # type: ignore[misc]
    """A GPU connector that shows LMCache each layer's chunk as [tokens, bytes]. A chunk contains
    whole blocks in the device's layout.

    LMCache requires this base class. Its constructor needs CUDA and is not called.
    """

    def __init__(self, rows: BlockRows, block_size: int, is_layerwise: bool) -> None:
        self._rows = rows
        self._block_size = block_size
        self._is_layerwise = is_layerwise
        self.layers = [*rows.widths]
        self.token_bytes = cdiv(max(rows.widths.values()), block_size)
        self.loaded: dict[str, set[int]] = {layer: set() for layer in self.layers}

    def get_shape(self, num_tokens: int) -> torch.Size:
        return torch.Size([num_tokens, self.token_bytes])

    def blocks_of(self, slots: Tensor) -> list[int]:
        blocks: list[int] = (slots[:: self._block_size] // self._block_size).tolist()
        return blocks

    def batched_from_gpu(
        self, chunks: Any, starts: Sequence[int], ends: Sequence[int], **step: Any
    ) -> Iterator[None] | None:
        places = self._places(starts, ends, step["slot_mapping"])
        if self._is_layerwise:
            return self._saving(chunks, places)
        for at, layer in enumerate(self.layers):
            self._save(layer, [chunk.tensor[0, at] for chunk in chunks], places)
        return None

    def batched_to_gpu(self, *arguments: Any, **step: Any) -> Generator[None, Any, None] | None:
        """Load chunks. The arguments are (chunks, starts, ends), or (starts, ends) if layerwise."""
        places = self._places(arguments[-2], arguments[-1], step["slot_mapping"])
        if self._is_layerwise:
            return self._loading(places)
        for at, layer in enumerate(self.layers):
            self._load(layer, [chunk.tensor[0, at] for chunk in arguments[0]], places)
        return None

    def _places(self, starts: Sequence[int], ends: Sequence[int], slots: Tensor) -> list[list[int]]:
        return [self.blocks_of(slots[start:end]) for start, end in zip(starts, ends, strict=True)]

    def _saving(self, by_layer: Any, places: list[list[int]]) -> Iterator[None]:
        yield
        for layer, chunks in zip(self.layers, by_layer, strict=True):
            self._save(layer, [chunk.tensor for chunk in chunks], places)
            yield

    def _loading(self, places: list[list[int]]) -> Generator[None, Any, None]:
        for layer in self.layers:
            chunks = yield
            self._load(layer, [chunk.tensor for chunk in chunks], places)
        yield
        yield  # where LMCache would wait for its stream

    def _save(self, layer: str, chunks: list[Tensor], places: list[list[int]]) -> None:
        for chunk, blocks in zip(chunks, places, strict=True):
            rows = chunk.view(len(blocks), -1)
            self._rows.read(layer, blocks, rows)
            rows[:, self._rows.widths[layer] :] = 0  # or a narrow layer would store stale bytes

    def _load(self, layer: str, chunks: list[Tensor], places: list[list[int]]) -> None:
        for chunk, blocks in zip(chunks, places, strict=True):
            self._rows.write(layer, blocks, chunk.view(len(blocks), -1))
            self.loaded[layer].update(blocks)
