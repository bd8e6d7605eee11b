"""Dual-batch overlap (DBO): one microbatch computes while the other's collective runs.

A batch is split into two microbatches (ubatches). They are coroutines of one thread, so every rank
issues its collectives in the same order.
"""

from collections.abc import Callable, Sequence

import numpy as np
from greenlet import getcurrent, greenlet
from numpy.typing import NDArray
from torch import Tensor
from vllm.forward_context import ForwardContext, override_forward_context

FEWEST_TOKENS = 256
_MOST_IMBALANCE = 0.1  # the split's largest distance from the middle, as a share of all tokens


class _Ubatch(greenlet):
    pass


def ubatch_split_point(query_start_loc: NDArray[np.int64]) -> int | None:
    """Return the number of requests in the first ubatch, or None if a split does not pay."""
    tokens = int(query_start_loc[-1])
    requests = len(query_start_loc) - 1
    if tokens < FEWEST_TOKENS or tokens == requests:
        return None
    distances = np.abs(query_start_loc - tokens / 2)
    split = int(distances.argmin())
    return split if distances[split] <= _MOST_IMBALANCE * tokens else None


def run_ubatches(ubatches: Sequence[tuple[ForwardContext, Callable[[], Tensor]]]) -> list[Tensor]:
    """Run each ubatch in its own forward context, switching between them at `dbo_yield`."""
    coroutines = [(context, _Ubatch(run)) for context, run in ubatches]
    results: dict[_Ubatch, Tensor] = {}
    while not all(ubatch.dead for _, ubatch in coroutines):
        for context, ubatch in coroutines:
            if not ubatch.dead:
                with override_forward_context(context):
                    results[ubatch] = ubatch.switch()
    return [results[ubatch] for _, ubatch in coroutines]


def is_in_ubatch() -> bool:
    return isinstance(getcurrent(), _Ubatch)


def dbo_yield() -> None:
    """Let the other ubatch run until it starts a collective of its own."""
    if isinstance(ubatch := getcurrent(), _Ubatch) and ubatch.parent is not None:
        ubatch.parent.switch()
