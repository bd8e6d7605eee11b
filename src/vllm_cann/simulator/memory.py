"""Device memory, as mappings of host memory that cost nothing until they are written.

A laptop can therefore hold a chip's 64 GiB, poisoned or zeroed, if little of it is used.
"""

import ctypes
import mmap
import os
import tempfile
from bisect import bisect_right, insort
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from vllm_cann.simulator.errors import Source, require

HOST = -1  # the device number of pinned host memory
_POISON = b"\xff\x7f"  # NaN in every float type, and an integer too large to be an index
_POISON_FILE_BYTES = 16 * 2**20
_REMAP_FROM_BYTES = 2**20
_HUGE_PAGE = 2 * 2**20
_MAP_FIXED = 0x10
_MAP_NORESERVE = 0x4000
_READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = ctypes.c_size_t, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long
_libc.munmap.argtypes = ctypes.c_size_t, ctypes.c_size_t


@dataclass(frozen=True)
class Segment:
    size: int
    device: int
    handle: int | None = None  # of the pages that are mapped here, in a reserved range


class Memory:
    """The allocator of device memory and pinned host memory."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.poisons_new_memory = True
        self.used: Counter[int] = Counter()  # by device
        self._segments: dict[int, Segment] = {}
        self._starts: list[int] = []
        self._reserved: dict[int, range] = {}
        self._pages: dict[int, Segment] = {}  # by handle
        self._handles = count(1)
        self._pattern = _POISON * (_REMAP_FROM_BYTES // len(_POISON) + 1)
        self._poison_file = tempfile.TemporaryFile()  # noqa: SIM115 (mapped until exit)
        self._poison_file.write(_POISON * (_POISON_FILE_BYTES // len(_POISON)))
        self._poison_file.flush()

    def allocate(self, device: int, size: int) -> int:
        self._charge(device, size)
        self._add(start := _map(0, size), Segment(size, device))
        return start

    def free(self, start: int) -> None:
        require(
            start in self._segments and self._segments[start].handle is None,
            "Only what aclrtMalloc or aclrtMallocHost gave can be freed",
            Source.CANN,
        )
        segment = self._remove(start)
        self.used[segment.device] -= segment.size
        _libc.munmap(start, segment.size)

    def device_of(self, start: int, size: int) -> int | None:
        """The device that owns a range, or None for pageable host memory and freed memory."""
        index = bisect_right(self._starts, start) - 1
        if index < 0:
            return None
        segment = self._segments[self._starts[index]]
        end = self._starts[index] + segment.size
        while start + size > end and segment.handle and end not in self._reserved:
            if end not in self._segments or not (segment := self._segments[end]).handle:
                break
            end += segment.size  # pages side by side in one reserved range
        return segment.device if start + size <= end else None

    # Virtual memory: addresses and physical pages are allocated separately, then mapped

    def reserve(self, size: int) -> int:
        start = _map(0, size, protection=0)
        self._reserved[start] = range(start, start + size)
        return start

    def unreserve(self, start: int) -> None:
        require(start in self._reserved, "The address was not reserved", Source.CANN)
        require(
            self._is_unmapped(self._reserved[start]),
            "The range is still mapped; unmap it first",
            Source.CANN,
        )
        _libc.munmap(start, len(self._reserved.pop(start)))

    def allocate_pages(self, device: int, size: int) -> int:
        require(
            size and not size % _HUGE_PAGE,
            f"Physical memory comes in 2 MiB pages, and {size} bytes is not a whole number of them",
            Source.CANN,
        )
        self._charge(device, size)
        handle = next(self._handles)
        self._pages[handle] = Segment(size, device, handle)
        return handle

    def free_pages(self, handle: int) -> None:
        require(handle in self._pages, "The handle has no physical memory", Source.CANN)
        pages = self._pages[handle]
        require(
            pages not in self._segments.values(),
            "The memory is still mapped; unmap it first",
            Source.CANN,
        )
        self.used[pages.device] -= self._pages.pop(handle).size

    def map(self, start: int, size: int, handle: int) -> None:
        """Map physical pages at reserved addresses. They are poisoned even if mapped before."""
        require(handle in self._pages, "The handle has no physical memory", Source.CANN)
        pages = self._pages[handle]
        span = range(start, start + size)
        require(
            size == pages.size,
            f"A handle's memory is mapped whole: the size must be {pages.size}, not {size}",
            Source.ASSUMED,
        )
        require(
            pages not in self._segments.values(),
            "The handle's memory is mapped already; unmap it first",
            Source.ASSUMED,
        )
        is_reserved = any(start in r and span.stop <= r.stop for r in self._reserved.values())
        require(is_reserved, "The addresses are not in one reserved range", Source.CANN)
        require(self._is_unmapped(span), "The addresses are mapped already", Source.ASSUMED)
        self._add(_map(start, size), pages)

    def unmap(self, start: int) -> None:
        is_mapping = start in self._segments and self._segments[start].handle
        require(is_mapping, "No mapping starts at the address", Source.CANN)
        _map(start, self._remove(start).size, protection=0)

    def require_mapped(self, start: int, size: int) -> None:
        if self._reserved and self.device_of(start, size) is None:
            touches = any(
                start < r.stop and r.start < start + size for r in self._reserved.values()
            )
            require(not touches, "The memory is reserved but not mapped", Source.CANN)

    def _charge(self, device: int, size: int) -> None:
        if device != HOST and self.used[device] + size > self.capacity:
            raise MemoryError(f"{size} more bytes do not fit in the chip's {self.capacity}")
        self.used[device] += size

    def _add(self, start: int, segment: Segment) -> None:
        self._segments[start] = segment
        insort(self._starts, start)
        if self.poisons_new_memory:
            self.poison(start, segment.size)

    def _remove(self, start: int) -> Segment:
        self._starts.remove(start)
        return self._segments.pop(start)

    def _is_unmapped(self, span: range) -> bool:
        index = bisect_right(self._starts, span.stop - 1) - 1
        return (
            index < 0
            or self._starts[index] + self._segments[self._starts[index]].size <= span.start
        )

    # Contents

    def poison(self, start: int, size: int) -> None:
        self.require_mapped(start, size)
        pages = _whole_pages(start, size)
        for address in pages[::_POISON_FILE_BYTES]:
            _map(address, min(_POISON_FILE_BYTES, pages.stop - address), self._poison_file.fileno())
        for address, end in (start, pages.start), (pages.stop, start + size):
            ctypes.memmove(address, self._pattern, end - address)

    def zero(self, start: int, size: int) -> None:
        if pages := _whole_pages(start, size):
            _map(pages.start, len(pages))
        for address, end in (start, pages.start), (pages.stop, start + size):
            ctypes.memset(address, 0, end - address)


def span_of(tensor: Tensor) -> range:
    """The addresses from a tensor's first byte to its last, gaps included."""
    if not tensor.numel():
        return range(0)
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize)


def alias(tensor: Tensor, span: range) -> Tensor:
    """A CPU tensor at the same address. Like a queued kernel, it keeps no memory alive."""
    cpu = torch.device("cpu")
    storage = torch._C._construct_storage_from_data_pointer(span.start, cpu, len(span))
    return torch.empty(0, dtype=tensor.dtype, device=cpu).set_(
        storage, 0, tensor.shape, tensor.stride()
    )


@contextmanager
def on_host() -> Iterator[None]:
    """Run plain CPU code, even if the caller is inside a mode, autograd or another operator."""
    with _disable_current_modes(), torch._C.DisableTorchFunction(), torch.inference_mode():
        yield


def _whole_pages(start: int, size: int) -> range:
    """The part of a region that is cheaper to remap than to write."""
    if size < _REMAP_FROM_BYTES:
        return range(start, start)
    end = start + size
    return range(start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE)


def _map(address: int, size: int, file: int = -1, protection: int = _READ_WRITE) -> int:
    flags = mmap.MAP_PRIVATE | _MAP_NORESERVE | (_MAP_FIXED if address else 0)
    flags |= mmap.MAP_ANONYMOUS if file < 0 else 0
    start: int = _libc.mmap(address, size, protection, flags, file, 0)
    if start == -1:
        raise MemoryError(f"The host cannot map {size} bytes: {os.strerror(ctypes.get_errno())}")
    return start
