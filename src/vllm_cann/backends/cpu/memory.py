"""Host memory for weights, caches and recordings."""

import ctypes
import math
import mmap
import weakref
from collections import deque
from contextlib import suppress

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_CACHE_LINE, _HUGE_PAGE = 64, 2 << 20
_WEIGHT_CHUNK_BYTES = 256 << 20
_MOST_REUSED_BYTES = 32 << 20  # glibc maps anything larger anew each time

collectors: list[list[memoryview]] = []  # each is given all that is allocated for a weight or cache
_spare_pages: deque[memoryview] = deque(maxlen=1)


def untouched_zeros(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Zeros that take no memory until they are written."""
    pages = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    return torch.frombuffer(_collected(memoryview(pages)), dtype=dtype).view(shape)


def transient(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """As `torch.empty`. Mapping and unmapping a large batch's logits would slow every step, so
    the pages that were last let go are kept for the next call."""
    size = math.prod(shape) * dtype.itemsize
    if size < _MOST_REUSED_BYTES:
        return torch.empty(shape, dtype=dtype)
    pages = _spare_pages.pop() if _spare_pages else None
    if pages is None or not size <= len(pages) <= 2 * size:
        pages = _huge_pages(size)
    lease = np.frombuffer(pages, np.uint8, size)
    weakref.finalize(lease, _spare_pages.append, pages)
    return torch.frombuffer(lease, dtype=dtype).view(shape)


def _huge_pages(size: int) -> memoryview:
    pages = mmap.mmap(-1, size + -size % _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    with suppress(OSError):  # a kernel without huge pages
        pages.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(pages)


class WeightArena:
    """Lays weights end to end on huge pages. A decode step reads them all, and on small pages
    loses part of the memory's bandwidth to address translation."""

    def __init__(self) -> None:
        self._spare = memoryview(b"")

    def empty_like(self, weight: Tensor) -> Tensor:
        size = weight.nbytes + -weight.nbytes % _CACHE_LINE
        if size > len(self._spare):
            self._spare = _huge_pages(max(size, _WEIGHT_CHUNK_BYTES))
        taken, self._spare = _collected(self._spare[:size]), self._spare[size:]
        return torch.frombuffer(taken, dtype=weight.dtype, count=weight.numel()).view(weight.shape)


def _collected(part: memoryview) -> memoryview:
    for collector in collectors:
        collector.append(part)
    return part


def return_freed_memory() -> None:
    """Make glibc give the system what it would keep for reuse."""
    _spare_pages.clear()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


class GraphPool:
    """The intermediate tensors of all of a back end's recordings.

    A chunk is free again as soon as the model drops its last view of it, but its address stays
    valid. So every layer replays in the same few buffers, which stay in the processor's cache.
    """

    def __init__(self) -> None:
        self._chunks: dict[int, NDArray[np.uint8]] = {}  # by address
        self._free: list[NDArray[np.uint8]] = []

    @property
    def nbytes(self) -> int:
        return sum(map(len, self._chunks.values()))

    def empty_like(self, model: Tensor) -> Tensor:
        size = model.untyped_storage().nbytes()
        if size == 0:
            return model
        fitting = [(len(chunk), at) for at, chunk in enumerate(self._free) if len(chunk) >= size]
        if fitting:
            chunk = self._free.pop(min(fitting)[1])
        else:
            chunk = untouched_zeros((size,), torch.uint8).numpy()
            self._chunks[chunk.ctypes.data] = chunk
        lease = chunk[:size]
        weakref.finalize(lease, self._free.append, chunk)
        return _view(lease, model)

    def owns(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage().data_ptr() in self._chunks

    def alias(self, tensor: Tensor) -> Tensor:
        """The same memory, without keeping later tensors from using it."""
        if not self.owns(tensor):
            return tensor
        storage = tensor.untyped_storage()
        return _view(self._chunks[storage.data_ptr()][: storage.nbytes()], tensor)


def _view(memory: NDArray[np.uint8], model: Tensor) -> Tensor:
    flat = torch.frombuffer(memory, dtype=model.dtype)
    return flat.as_strided(model.shape, model.stride(), model.storage_offset())
