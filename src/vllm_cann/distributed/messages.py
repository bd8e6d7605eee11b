"""Exchanges short strings between ranks, and raises one rank's failure on all of them."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from vllm.distributed import GroupCoordinator, get_pp_group, get_tp_group

_LONGEST = 1024  # bytes; longer strings are truncated


def gather_texts(text: str, group: GroupCoordinator) -> list[str]:
    """Return every rank's string, in rank order. Unlike `all_gather_object`, unpickles nothing."""
    if group.world_size == 1:
        return [text]
    own = bytearray(text.encode()[:_LONGEST].ljust(_LONGEST, b"\0"))
    texts = torch.empty(group.world_size, _LONGEST, dtype=torch.uint8, device="cpu")
    dist.all_gather_single(
        texts.view(-1), torch.frombuffer(own, dtype=torch.uint8), group.cpu_group
    )
    return [row.tobytes().rstrip(b"\0").decode(errors="ignore") for row in texts.numpy()]


class FailedElsewhereError(ValueError):
    """An error that carries the message of another rank's failure."""


@contextmanager
def failing_together() -> Iterator[None]:
    """Raise on all TP and PP ranks if the block fails on any. Every rank must enter it."""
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
