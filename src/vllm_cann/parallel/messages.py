"""Short texts between ranks, and failures that only some of them meet."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch
import torch.distributed as dist
from vllm.distributed import GroupCoordinator, get_pp_group, get_tp_group

P = ParamSpec("P")
T = TypeVar("T")
_EXTERNAL = "external_launcher"
_LONGEST = 1024  # bytes; the rest is cut


def gather_texts(text: str, group: GroupCoordinator) -> list[str]:
    """Each rank's, in order. torch's own way would unpickle them."""
    if group.world_size == 1:
        return [text]
    own = bytearray(text.encode()[:_LONGEST].ljust(_LONGEST, b"\0"))
    texts = torch.empty(group.world_size, _LONGEST, dtype=torch.uint8, device="cpu")
    dist.all_gather_single(
        texts.view(-1), torch.frombuffer(own, dtype=torch.uint8), group.cpu_group
    )
    return [row.tobytes().rstrip(b"\0").decode(errors="ignore") for row in texts.numpy()]


class FailedElsewhereError(ValueError):
    """With the message of the rank that failed."""


@contextmanager
def failing_together() -> Iterator[None]:
    """A block that fails on one TP or PP rank fails on all. Each must enter it."""
    try:
        yield
    except Exception as error:
        _first_problem(str(error) or repr(error))
        raise
    if problem := _first_problem(""):
        raise FailedElsewhereError(problem)


def failing_on_the_last_rank(method: Callable[P, T]) -> Callable[P, T]:
    """For a worker's method. vLLM's executor stops reading replies at the first error, and would
    take the others for the answers to its next call."""

    @wraps(method)
    def call(*args: P.args, **kwargs: P.kwargs) -> Any:
        try:
            with failing_together():
                return method(*args, **kwargs)
        except Exception:
            worker: Any = args[0]
            is_called_by_the_user = worker.parallel_config.distributed_executor_backend == _EXTERNAL
            if is_called_by_the_user or (
                get_tp_group().is_last_rank and get_pp_group().is_last_rank
            ):
                raise
            return None

    return call


def _first_problem(problem: str) -> str:
    for group in get_tp_group(), get_pp_group():
        problem = next(filter(None, gather_texts(problem, group)), "")
    return problem
