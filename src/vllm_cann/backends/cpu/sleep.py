"""Sleep mode on the CPU. The device's memory is host memory, so backups go to a file."""

import ctypes
import mmap
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import IO

from torch import Tensor

from vllm_cann.backends.cpu import memory
from vllm_cann.ops.sleep import SleepPool, difference, storage_of


class CpuPool(SleepPool):
    def __init__(self) -> None:
        self._parts: list[memoryview] = []  # kept alive, so that their addresses stay mapped
        self._kept: list[range] = []
        self._file: IO[bytes] | None = None

    @contextmanager
    def collecting(self) -> Iterator[None]:
        memory.collectors.append(self._parts)
        try:
            yield
        finally:
            memory.collectors.pop()

    def release(self, discarded: Iterable[Tensor]) -> int:
        spans = difference(map(_span_of, self._parts))
        self._kept = difference(spans, map(storage_of, discarded))
        if self._kept:
            with ExitStack() as undo:
                file = undo.enter_context(tempfile.TemporaryFile(dir=_folder()))
                file.writelines(map(_bytes_at, self._kept))
                file.flush()
                undo.pop_all()
            self._file = file
        for span in spans:
            start = min(span.stop, span.start + -span.start % mmap.PAGESIZE)
            stop = max(start, span.stop - span.stop % mmap.PAGESIZE)
            # It fails if the pages are locked.
            if memory.madvise(start, stop - start, mmap.MADV_DONTNEED):
                ctypes.memset(start, 0, stop - start)
            ctypes.memset(span.start, 0, start - span.start)
            ctypes.memset(stop, 0, span.stop - stop)
        memory.return_freed_memory()
        return sum(map(len, spans))

    def restore(self) -> None:
        if self._file is not None:
            self._file.seek(0)
            for span in self._kept:
                self._file.readinto(_bytes_at(span))  # type: ignore[attr-defined]
        self._drop_file()

    def close(self) -> None:
        self._drop_file()
        self._parts.clear()

    def _drop_file(self) -> None:
        if self._file is not None:
            self._file.close()
            self._file = None


def _folder() -> str | None:
    """The folder for backups. The default avoids /tmp, which many systems keep in memory."""
    is_usable = "TMPDIR" not in os.environ and os.access("/var/tmp", os.W_OK)
    return "/var/tmp" if is_usable else None


def _span_of(part: memoryview) -> range:
    start = ctypes.addressof(ctypes.c_char.from_buffer(part))
    return range(start, start + len(part))


def _bytes_at(span: range) -> memoryview:
    return memoryview((ctypes.c_char * len(span)).from_address(span.start))
