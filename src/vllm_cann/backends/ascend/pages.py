"""A cache's bytes, copied through host memory outside every stream."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch_npu import npu

from vllm_cann.backends.ascend import acl
from vllm_cann.hardware import Chip
from vllm_cann.ops.pages import Integers, PageAccess, StreamEvent, spans_of

_GAP = 2**16  # copying so many bytes too much is cheaper than another call


class AscendPages(PageAccess):
    def __init__(self, stream: npu.Stream, chip: Chip) -> None:
        self._stream = stream
        self.layout = chip.kv_cache_layout
        self.head_axis = 1 if chip.attention == "atb" else 2

    def zeros(self, *shape: int, dtype: torch.dtype) -> Tensor:
        if self.alignment == 1:
            return torch.zeros(shape, dtype=dtype, device=self._stream.device)
        size, spare = math.prod(shape), self.alignment // dtype.itemsize
        room = torch.zeros(size + spare, dtype=dtype, device=self._stream.device)
        start = -room.data_ptr() % self.alignment // dtype.itemsize
        return room[start : start + size].view(shape)

    def mark(self) -> StreamEvent:
        event: StreamEvent = self._stream.record_event()
        return event

    def enter_thread(self) -> None:
        npu.set_device(self._stream.device)

    def read(self, tensor: Tensor, starts: Integers, sizes: Integers) -> Sequence[memoryview]:
        gaps = starts[1:] - (starts + sizes)[:-1]
        widest = min(_GAP, tensor.nbytes // len(tensor) - 1)  # never another request's block
        cuts, spans = np.flatnonzero((gaps < 0) | (gaps > widest)) + 1, []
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
        staged, places = np.empty(sizes.sum(), np.uint8), sizes.cumsum() - sizes
        fill(spans_of(staged.data, places, sizes))
        for start, place, size in np.stack([starts, places, sizes], 1).tolist():
            acl.copy(tensor.data_ptr() + start, staged.ctypes.data + place, size, acl.TO_DEVICE)
