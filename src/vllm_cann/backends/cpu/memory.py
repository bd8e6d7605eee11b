"""Host memory for weights, KV caches and graphs."""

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

_CACHE_LINE = 64
_HUGE_PAGE = 2 << 20
_WEIGHT_CHUNK_BYTES = 256 << 20
_MAX_REUSED_BYTES = 32 << 20  # glibc maps anything larger anew for each allocation
_MAX_KEPT_BYTES = 256 << 20
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h
_MADV_POPULATE_WRITE = 23

madvise = ctypes.CDLL(None).madvise
madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int

# Every weight or cache allocation is appended to each of these lists, for sleep mode.
collectors: list[list[memoryview]] = []
_cached_pages: deque[memoryview] = deque(maxlen=1)


def untouched_zeros(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Zeros that take no memory until they are written."""
    pages = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    return torch.frombuffer(_collected(memoryview(pages)), dtype=dtype).view(shape)


def cache_zeros(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Like `untouched_zeros`, on huge pages. Faults on small ones would slow a prompt."""
    size = math.prod(shape) * dtype.itemsize
    if size < _HUGE_PAGE:
        return untouched_zeros(shape, dtype)
    return torch.frombuffer(_collected(_huge_pages(size)[:size]), dtype=dtype).view(shape)


def prefault(*tensors: Tensor) -> None:
    """Give dense tensors' pages their memory now, without changing them. Needs Linux 5.14."""
    for tensor in tensors:
        start = tensor.data_ptr() - tensor.data_ptr() % mmap.PAGESIZE
        madvise(start, tensor.data_ptr() + tensor.nbytes - start, _MADV_POPULATE_WRITE)


def transient(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Like `torch.empty`, but reusing the pages of the last large tensor that was freed.

    Mapping and unmapping a large batch's logits would slow every step.
    """
    size = math.prod(shape) * dtype.itemsize
    if size < _MAX_REUSED_BYTES:
        return torch.empty(shape, dtype=dtype)
    pages = _cached_pages.pop() if _cached_pages else None
    if pages is None or not size <= len(pages) <= 2 * size:
        pages = _huge_pages(size)
    lease = np.frombuffer(pages, np.uint8, size)
    weakref.finalize(lease, _cached_pages.append, pages)
    return torch.frombuffer(lease, dtype=dtype).view(shape)


def _huge_pages(size: int) -> memoryview:
    pages = mmap.mmap(-1, size + -size % _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    with suppress(OSError):  # the kernel may not support huge pages
        pages.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(pages)


class WeightArena:
    """An allocator that places weights end to end on huge pages.

    A decode step reads all weights, and on small pages loses memory bandwidth to address
    translation.
    """

    def __init__(self) -> None:
        self._remaining = memoryview(b"")

    def empty_like(self, weight: Tensor) -> Tensor:
        size = weight.nbytes + -weight.nbytes % _CACHE_LINE
        if size > len(self._remaining):
            self._remaining = _huge_pages(max(size, _WEIGHT_CHUNK_BYTES))
        taken = _collected(self._remaining[:size])
        self._remaining = self._remaining[size:]
        return torch.frombuffer(taken, dtype=weight.dtype, count=weight.numel()).view(weight.shape)


def release_huge_pages(start: int, stop: int) -> None:
    """Give back the whole huge pages between two addresses. Splitting one would slow the rest."""
    start += -start % _HUGE_PAGE
    stop -= stop % _HUGE_PAGE
    if start < stop:
        madvise(start, stop - start, mmap.MADV_DONTNEED)


def _collected(part: memoryview) -> memoryview:
    for collector in collectors:
        collector.append(part)
    return part


def return_freed_memory() -> None:
    """Make glibc return freed memory to the operating system."""
    _cached_pages.clear()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def keep_freed_memory() -> None:
    """Make glibc keep a step's activations, which it would unmap and map again in every layer."""
    if set_option := getattr(ctypes.CDLL(None), "mallopt", None):
        set_option(_M_MMAP_THRESHOLD, _MAX_REUSED_BYTES)
        set_option(_M_TRIM_THRESHOLD, _MAX_KEPT_BYTES)


class GraphPool:
    """The memory for the intermediate tensors of all of a back end's graphs.

    A chunk is free again as soon as the model drops its last view of it, but its address stays
    valid. Every layer therefore replays in the same few buffers, which stay in the processor's
    cache.
    """

    def __init__(self) -> None:
        self._chunks: dict[int, NDArray[np.uint8]] = {}  # by address
        self._free: list[NDArray[np.uint8]] = []

    @property
    def nbytes(self) -> int:
        return sum(map(len, self._chunks.values()))

    def empty_like(self, template: Tensor) -> Tensor:
        size = template.untyped_storage().nbytes()
        if size == 0:
            return template
        fitting = [(len(chunk), at) for at, chunk in enumerate(self._free) if len(chunk) >= size]
        if fitting:
            chunk = self._free.pop(min(fitting)[1])
        else:
            chunk = untouched_zeros((size,), torch.uint8).numpy()
            self._chunks[chunk.ctypes.data] = chunk
        lease = chunk[:size]
        weakref.finalize(lease, self._free.append, chunk)
        return _view(lease, template)

    def owns(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage().data_ptr() in self._chunks

    def alias(self, tensor: Tensor) -> Tensor:
        """A weak alias of `tensor`, which lets later tensors reuse its memory."""
        if not self.owns(tensor):
            return tensor
        storage = tensor.untyped_storage()
        return _view(self._chunks[storage.data_ptr()][: storage.nbytes()], tensor)


def _view(memory: NDArray[np.uint8], template: Tensor) -> Tensor:
    flat = torch.frombuffer(memory, dtype=template.dtype)
    return flat.as_strided(template.shape, template.stride(), template.storage_offset())
