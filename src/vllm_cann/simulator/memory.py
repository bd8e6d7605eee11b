"""Device memory, as mappings of host memory that cost nothing until they are written.

So a laptop can hold a chip's 64 GiB, poisoned or zeroed, as long as little of it is used.
"""

import ctypes
import mmap
import os
import tempfile
from bisect import bisect_right, insort
from collections import Counter
from dataclasses import dataclass

import torch
from torch import Tensor

HOST = -1  # the device number of pinned host memory
_POISON = b"\xff\x7f"  # NaN in every float type, and an integer too large to be an index
_POISON_FILE_BYTES = 16 * 2**20
_REMAP_FROM_BYTES = 2**20
_MAP_FIXED, _MAP_NORESERVE = 0x10, 0x4000

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = ctypes.c_size_t, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long
_libc.munmap.argtypes = ctypes.c_size_t, ctypes.c_size_t


@dataclass(frozen=True)
class Segment:
    size: int
    device: int


class Memory:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.used: Counter[int] = Counter()  # by device
        self._segments: dict[int, Segment] = {}
        self._starts: list[int] = []
        self._pattern = _POISON * (_REMAP_FROM_BYTES // len(_POISON) + 1)
        self._poison_file = tempfile.TemporaryFile()  # noqa: SIM115 (mapped as long as we live)
        self._poison_file.write(_POISON * (_POISON_FILE_BYTES // len(_POISON)))
        self._poison_file.flush()

    def allocate(self, device: int, size: int) -> int:
        if device != HOST and self.used[device] + size > self.capacity:
            raise MemoryError(f"{size} more bytes do not fit in the chip's {self.capacity}")
        start = _map(0, size)
        self.poison(start, size)
        self._segments[start] = Segment(size, device)
        insort(self._starts, start)
        self.used[device] += size
        return start

    def free(self, start: int) -> None:
        segment = self._segments.pop(start)
        self._starts.remove(start)
        self.used[segment.device] -= segment.size
        _libc.munmap(start, segment.size)

    def device_of(self, start: int, size: int) -> int | None:
        """None for memory that CANN does not own: pageable host memory, or freed memory."""
        at = bisect_right(self._starts, start) - 1
        if at < 0:
            return None
        segment = self._segments[self._starts[at]]
        return segment.device if start + size <= self._starts[at] + segment.size else None

    def poison(self, start: int, size: int) -> None:
        pages = _whole_pages(start, size)
        for at in pages[::_POISON_FILE_BYTES]:
            _map(at, min(_POISON_FILE_BYTES, pages.stop - at), self._poison_file.fileno())
        for at, end in (start, pages.start), (pages.stop, start + size):
            ctypes.memmove(at, self._pattern, end - at)

    def zero(self, start: int, size: int) -> None:
        if pages := _whole_pages(start, size):
            _map(pages.start, len(pages))
        for at, end in (start, pages.start), (pages.stop, start + size):
            ctypes.memset(at, 0, end - at)


def span_of(tensor: Tensor) -> range:
    """From its first byte to its last, gaps included."""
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


def _whole_pages(start: int, size: int) -> range:
    """The part of a region that is cheaper to map anew than to write."""
    if size < _REMAP_FROM_BYTES:
        return range(start, start)
    end = start + size
    return range(start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE)


def _map(address: int, size: int, file: int = -1) -> int:
    flags = mmap.MAP_PRIVATE | _MAP_NORESERVE | (_MAP_FIXED if address else 0)
    flags |= mmap.MAP_ANONYMOUS if file < 0 else 0
    start: int = _libc.mmap(address, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, file, 0)
    if start == -1:
        raise MemoryError(f"The host cannot map {size} bytes: {os.strerror(ctypes.get_errno())}")
    return start
