"""Short texts between ranks, and failures that only some of them meet."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from vllm.distributed import GroupCoordinator, get_pp_group, get_tp_group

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


def _first_problem(problem: str) -> str:
    for group in get_tp_group(), get_pp_group():
        problem = next(filter(None, gather_texts(problem, group)), "")
    return problem
