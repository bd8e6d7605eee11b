"""Memory for sleep mode, which can be released and later restored at the same addresses."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import AbstractContextManager

from torch import Tensor


class SleepPool(ABC):
    @abstractmethod
    def collecting(self) -> AbstractContextManager[None]:
        """A context in which the back end allocates weights and caches in this pool.

        Enter it once.
        """

    @abstractmethod
    def release(self, discarded: Iterable[Tensor]) -> int:
        """Back up everything but `discarded`, free the memory, and return its size in bytes.

        On failure, nothing has changed.
        """

    @abstractmethod
    def restore(self) -> None:
        """Restore the memory. A discarded cache is zero, and a discarded weight is undefined.

        On failure, nothing has changed.
        """

    @abstractmethod
    def close(self) -> None:
        """Free the pool. Call this once its tensors are no longer used."""


def storage_of(tensor: Tensor) -> range:
    storage = tensor.untyped_storage()
    return range(storage.data_ptr(), storage.data_ptr() + storage.nbytes())


def difference(spans: Iterable[range], holes: Iterable[range] = ()) -> list[range]:
    """The addresses that are in some span and in no hole, as the fewest ranges."""
    edges = [(at, d, 0) for s in spans for at, d in ((s.start, 1), (s.stop, -1))]
    edges += [(at, 0, d) for s in holes for at, d in ((s.start, 1), (s.stop, -1))]
    result: list[range] = []
    last = in_spans = in_holes = 0
    for at, span_step, hole_step in sorted(edges):
        if in_spans and not in_holes and at > last:
            result.append(
                range(result.pop().start if result and result[-1].stop == last else last, at)
            )
        last = at
        in_spans = in_spans + span_step
        in_holes = in_holes + hole_step
    return result
