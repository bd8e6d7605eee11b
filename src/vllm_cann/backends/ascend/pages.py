"""Access to a KV cache's bytes, by copies through host memory outside any stream."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch_npu import npu

from vllm_cann.backends.ascend import acl
from vllm_cann.hardware import Chip
from vllm_cann.ops.pages import Integers, PageAccess, StreamEvent, spans_of

_GAP = 2**16  # copying a gap of this many bytes is cheaper than another call


class AscendPages(PageAccess):
    def __init__(self, stream: npu.Stream, chip: Chip) -> None:
        self._stream = stream
        self.layout = chip.kv_cache_layout

    def zeros(self, *shape: int, dtype: torch.dtype) -> Tensor:
        if self.alignment == 1:
            return torch.zeros(shape, dtype=dtype, device=self._stream.device)
        size = math.prod(shape)
        padding = self.alignment // dtype.itemsize
        buffer = torch.zeros(size + padding, dtype=dtype, device=self._stream.device)
        start = -buffer.data_ptr() % self.alignment // dtype.itemsize
        return buffer[start : start + size].view(shape)

    def mark(self) -> StreamEvent:
        event: StreamEvent = self._stream.record_event()
        return event

    def enter_thread(self) -> None:
        npu.set_device(self._stream.device)

    def read(self, tensor: Tensor, starts: Integers, sizes: Integers) -> Sequence[memoryview]:
        gaps = starts[1:] - (starts + sizes)[:-1]
        widest = min(_GAP, tensor.nbytes // len(tensor) - 1)  # never span another request's block
        cuts = np.flatnonzero((gaps < 0) | (gaps > widest)) + 1
        spans = []
        for near, lengths in zip(np.split(starts, cuts), np.split(sizes, cuts), strict=True):
            copy = np.empty(near[-1] + lengths[-1] - near[0], np.uint8)
            acl.copy(copy.ctypes.data, tensor.data_ptr() + int(near[0]), len(copy), acl.TO_HOST)
            spans += spans_of(copy.data, near - near[0], lengths)
        return spans

    def write(
        self,
        tensor: Tensor,
        starts: Integers,
        sizes: Integers,
        fill: Callable[[Sequence[memoryview]], None],
    ) -> None:
        staged = np.empty(sizes.sum(), np.uint8)
        offsets = sizes.cumsum() - sizes
        fill(spans_of(staged.data, offsets, sizes))
        for start, offset, size in np.stack([starts, offsets, sizes], 1).tolist():
            acl.copy(tensor.data_ptr() + start, staged.ctypes.data + offset, size, acl.TO_DEVICE)
