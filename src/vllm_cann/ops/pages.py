"""Access to a KV cache as bytes, for the threads that transfer it."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Integers = NDArray[np.int64]


class StreamEvent(Protocol):
    """An event that completes when the device work queued before it has finished."""

    def query(self) -> bool: ...

    def synchronize(self) -> None: ...


class _CompletedEvent:
    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        return


class PageAccess:
    """Reads and writes of a cache's bytes. This base class is for host memory."""

    layout = "cpu"  # back ends with the same layout can exchange caches
    head_axis = 1  # the axis of a cache tensor that the heads divide evenly, in order
    alignment = 1  # the address alignment of caches allocated from now on

    def mark(self) -> StreamEvent:
        return _CompletedEvent()

    def enter_thread(self) -> None:
        """Call this first in a new thread, before any method here or library uses the device."""

    def read(self, tensor: Tensor, starts: Integers, sizes: Integers) -> Sequence[memoryview]:
        """Read byte spans of a contiguous tensor. This does not wait for queued device work."""
        return spans_of(tensor.view(-1).view(torch.uint8).numpy().data, starts, sizes)

    def write(
        self,
        tensor: Tensor,
        starts: Integers,
        sizes: Integers,
        fill: Callable[[Sequence[memoryview]], None],
    ) -> None:
        """Overwrite byte spans. `fill` gets one buffer per span, and writes the new bytes to it."""
        fill(self.read(tensor, starts, sizes))


def spans_of(data: memoryview, starts: Integers, sizes: Integers) -> list[memoryview]:
    return [data[at : at + size] for at, size in zip(starts.tolist(), sizes.tolist(), strict=True)]
