"""A KV cache as bytes, for the threads that move it. The defaults suit host memory."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Integers = NDArray[np.int64]


class StreamEvent(Protocol):
    """The work that had been queued at some time."""

    def query(self) -> bool: ...

    def synchronize(self) -> None: ...


class _Passed:
    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        return


class PageAccess:
    layout = "cpu"  # caches can be exchanged between back ends with the same
    head_axis = 1  # of a cache's tensors. The heads divide it evenly, in order.
    alignment = 1  # of the addresses of the caches that are allocated from now on

    def mark(self) -> StreamEvent:
        return _Passed()

    def enter_thread(self) -> None:
        """Before a new thread calls anything else here, or a library that uses the device."""

    def read(self, tensor: Tensor, starts: Integers, sizes: Integers) -> Sequence[memoryview]:
        """These spans of a dense tensor's bytes. It does not wait for queued work."""
        return spans_of(tensor.view(-1).view(torch.uint8).numpy().data, starts, sizes)

    def write(
        self,
        tensor: Tensor,
        starts: Integers,
        sizes: Integers,
        fill: Callable[[Sequence[memoryview]], None],
    ) -> None:
        """Overwrite them with what `fill` puts into a buffer for each."""
        fill(self.read(tensor, starts, sizes))


def spans_of(data: memoryview, starts: Integers, sizes: Integers) -> list[memoryview]:
    return [data[at : at + size] for at, size in zip(starts.tolist(), sizes.tolist(), strict=True)]
