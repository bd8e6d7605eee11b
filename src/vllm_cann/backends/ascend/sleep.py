"""Sleep mode on Ascend: a torch memory pool on ACL virtual memory.

The pool's addresses stay reserved while their physical pages are released.
"""

import atexit
import ctypes
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from ctypes import byref, c_int, c_size_t, c_uint32, c_uint64, c_void_p
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch_npu
from torch import Tensor
from torch_npu import npu

from vllm_cann.backends.ascend import acl
from vllm_cann.ops.sleep import SleepPool, difference, storage_of

_PAGE = 2 << 20  # the granularity of physical memory
# On the 310P, CANN serves a request for HBM from DDR.
_HUGE_PAGES = 1
_HBM_HUGE = 4
_ON_DEVICE = 1


class _PhysicalMemProp(ctypes.Structure):
    _fields_ = (
        *((name, c_int) for name in ("handle_type", "allocation_type", "kind")),
        *(("device", c_uint32), ("location", c_int), ("reserved", c_uint64)),
    )


@dataclass
class _Segment:
    span: range
    device: int
    handle: int | None = None  # the physical memory, while it is mapped

    def map(self) -> None:
        kind = _PhysicalMemProp(kind=_HBM_HUGE, device=self.device, location=_ON_DEVICE)
        handle = acl.make("MallocPhysical", len(self.span), byref(kind), 0)
        with ExitStack() as undo:
            undo.callback(acl.call, "FreePhysical", handle)
            acl.call("MapMem", self.span.start, len(self.span), 0, handle, 0)
            undo.pop_all()
        self.handle = handle

    def unmap(self) -> None:
        if self.handle is not None:
            acl.call("UnmapMem", self.span.start)
            acl.call("FreePhysical", self.handle)
            self.handle = None


_segments: dict[int, _Segment] = {}  # of all pools, by address


@ctypes.CFUNCTYPE(c_void_p, c_size_t, c_int, c_void_p)
def _allocate(size: int, device: int, stream: int) -> int | None:
    size += -size % _PAGE
    try:
        start = acl.make("ReserveMemAddress", size, 0, None, _HUGE_PAGES)
        with ExitStack() as undo:
            undo.callback(acl.call, "ReleaseMemAddress", start)
            (segment := _Segment(range(start, start + size), device)).map()
            undo.pop_all()
    # An exception cannot unwind through torch_npu, which reports None as out of memory.
    except Exception as error:
        _failures.append(error)
        return None
    _segments[start] = segment
    return start


@ctypes.CFUNCTYPE(None, c_void_p, c_size_t, c_int, c_void_p)
def _free(start: int, size: int, device: int, stream: int) -> None:
    _segments.pop(start).unmap()
    acl.call("ReleaseMemAddress", start)


_failures: list[Exception] = []


@cache
def _allocator() -> Any:
    """Build the allocator as `NPUPluggableAllocator` does, which accepts only a shared library."""
    addresses = (ctypes.cast(function, c_void_p).value for function in (_allocate, _free))
    return torch_npu._C._npu_customAllocator(*addresses)


class AscendPool(SleepPool):
    def __init__(self) -> None:
        self._pool = npu.MemPool(_allocator())
        self._segments: list[_Segment] = []
        self._copies: dict[range, int] = {}  # the backup of each span, in pinned host memory
        self._discarded: list[range] = []
        atexit.register(self.close)  # any later, torch would call into a finalized Python

    @contextmanager
    def collecting(self) -> Iterator[None]:
        _failures.clear()
        try:
            with npu.use_mem_pool(self._pool):
                yield
        except torch.OutOfMemoryError as error:
            raise error from (_failures[-1] if _failures else None)
        npu.synchronize()
        for entry in self._snapshot():
            if entry["active_size"]:
                self._segments.append(_segments[entry["address"]])
            else:  # freed during loading, but torch would keep it as long as the pool lives
                _segments[entry["address"]].unmap()

    def release(self, discarded: Iterable[Tensor]) -> int:
        npu.synchronize()
        used = [
            range(block["address"], block["address"] + block["size"])
            for entry in self._snapshot()
            for block in entry["blocks"]
            if block["state"] != "inactive"
        ]
        kept = difference(used, map(storage_of, discarded))
        self._discarded = self._within_segments(difference(used, kept))
        with ExitStack() as undo:
            undo.callback(self._drop_copies)
            for span in self._within_segments(kept):
                copy = self._copies[span] = acl.make("MallocHost", len(span))
                acl.copy(copy, span.start, len(span), acl.TO_HOST)
            undo.pop_all()
        for segment in self._segments:
            segment.unmap()
        npu.empty_cache()  # also free what earlier steps left in torch's cache
        return sum(len(segment.span) for segment in self._segments)

    def restore(self) -> None:
        npu.empty_cache()  # a trainer in this process may have left memory in torch's cache
        with ExitStack() as undo:
            for segment in self._segments:
                segment.map()
                undo.callback(segment.unmap)
            for span, copy in self._copies.items():
                acl.copy(span.start, copy, len(span), acl.TO_DEVICE)
            for span in self._discarded:
                acl.call("Memset", span.start, len(span), 0, len(span))
            undo.pop_all()
        self._drop_copies()

    def close(self) -> None:
        atexit.unregister(self.close)
        npu.synchronize()
        self._drop_copies()
        self._segments = []
        self._pool = None

    def _snapshot(self) -> list[dict[str, Any]]:
        """This pool's entries in torch's memory snapshot.

        `MemPool.snapshot` is not used, because torch_npu drops a reference to the pool's id in each
        call. That corrupts Python's heap once the id is too large to be a cached small integer.
        """
        segments = npu.memory_snapshot()
        return [entry for entry in segments if entry["segment_pool_id"] == self._pool.id]

    def _within_segments(self, spans: list[range]) -> list[range]:
        """Cut the spans at segment boundaries, because an ACL call cannot cross one."""
        parts = (
            range(max(span.start, segment.span.start), min(span.stop, segment.span.stop))
            for segment in self._segments
            for span in spans
        )
        return [part for part in parts if part]

    def _drop_copies(self) -> None:
        while self._copies:
            acl.call("FreeHost", self._copies.popitem()[1])
