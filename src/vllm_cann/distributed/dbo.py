"""Dual-batch overlap: two halves of a batch take turns, so that one computes while the other's
collective is under way. They are coroutines of one thread, so all ranks keep one order of calls."""

from collections.abc import Callable, Sequence

import numpy as np
from greenlet import getcurrent, greenlet
from numpy.typing import NDArray
from torch import Tensor
from vllm.forward_context import ForwardContext, override_forward_context

FEWEST_TOKENS = 256
_MOST_IMBALANCE = 0.1  # how far from the middle the cut may lie, as a share of all tokens


class _Half(greenlet):
    pass


def ubatch_split_point(query_start_loc: NDArray[np.int64]) -> int | None:
    """How many requests the first half gets, or None if the batch is better left whole."""
    tokens, requests = int(query_start_loc[-1]), len(query_start_loc) - 1
    if tokens < FEWEST_TOKENS or tokens == requests:
        return None
    distances = np.abs(query_start_loc - tokens / 2)
    cut = int(distances.argmin())
    return cut if distances[cut] <= _MOST_IMBALANCE * tokens else None


def run_ubatches(halves: Sequence[tuple[ForwardContext, Callable[[], Tensor]]]) -> list[Tensor]:
    turns = [(context, _Half(run)) for context, run in halves]
    results: dict[_Half, Tensor] = {}
    while not all(half.dead for _, half in turns):
        for context, half in turns:
            if not half.dead:
                with override_forward_context(context):
                    results[half] = half.switch()
    return [results[half] for _, half in turns]


def is_taking_turns() -> bool:
    return isinstance(getcurrent(), _Half)


def dbo_yield() -> None:
    """Let the other half run until it starts a collective of its own."""
    if isinstance(half := getcurrent(), _Half) and half.parent is not None:
        half.parent.switch()
