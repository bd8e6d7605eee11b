"""Memory that can be given back for a while, and then returns at the same addresses."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import AbstractContextManager

from torch import Tensor


class SleepPool(ABC):
    @abstractmethod
    def collecting(self) -> AbstractContextManager[None]:
        """The weights and caches that the back end allocates within are the pool's. Enter once."""

    @abstractmethod
    def release(self, discarded: Iterable[Tensor]) -> int:
        """Set all else aside, give the memory back and count its bytes; or fail, and do nothing."""

    @abstractmethod
    def restore(self) -> None:
        """Or fail, and do nothing. A discarded cache holds zeros, a discarded weight anything."""

    @abstractmethod
    def close(self) -> None:
        """Call once its tensors are no longer used."""


def storage_of(tensor: Tensor) -> range:
    storage = tensor.untyped_storage()
    return range(storage.data_ptr(), storage.data_ptr() + storage.nbytes())


def difference(spans: Iterable[range], holes: Iterable[range] = ()) -> list[range]:
    """The addresses in any span and in no hole, as the fewest ranges."""
    edges = [(at, d, 0) for s in spans for at, d in ((s.start, 1), (s.stop, -1))]
    edges += [(at, 0, d) for s in holes for at, d in ((s.start, 1), (s.stop, -1))]
    result: list[range] = []
    last = in_spans = in_holes = 0
    for at, span_step, hole_step in sorted(edges):
        if in_spans and not in_holes and at > last:
            result.append(
                range(result.pop().start if result and result[-1].stop == last else last, at)
            )
        last, in_spans, in_holes = at, in_spans + span_step, in_holes + hole_step
    return result
