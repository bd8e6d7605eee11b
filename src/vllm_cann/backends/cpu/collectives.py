"""Collectives between the ranks of one host, as kernels over shared memory.

The memory is an anonymous file, which the other ranks open through rank 0's entry in /proc. So it
is closed to other users, takes no room in /dev/shm, and is freed however the ranks end.
"""

import fcntl
import logging
import math
import mmap
import os
import secrets
import weakref
from contextlib import suppress
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from vllm_cann.backends.cpu.context import CpuContext
from vllm_cann.backends.cpu.library import Argument, typed

logger = logging.getLogger("vllm.cann")

HEADER_BYTES = 256  # as in csrc/cpu/collectives.cpp
MAILBOX_BYTES = 1 << 20


class SharedMemoryCollectives:
    """One rank's `HostCollectives`. `mailboxes` has a row of bytes for each rank."""

    def __init__(
        self, context: CpuContext, mailboxes: Tensor, rank: int, file: int, timeout: float
    ) -> None:
        self._launch = context.launch
        self._ranks, size = mailboxes.shape
        self._group: tuple[Argument, ...] = mailboxes, size, rank, self._ranks, file, float(timeout)

    def all_reduce(self, x: Tensor) -> Tensor:
        self._launch("reduce_ranks", *typed(x), x, x.numel(), 1, *self._group)
        return x

    def reduce_scatter(self, x: Tensor) -> Tensor:
        out = x.new_empty(len(x) // self._ranks, *x.shape[1:])
        self._launch("reduce_ranks", *typed(out), x, out.numel(), self._ranks, *self._group)
        return out

    def all_gather(self, x: Tensor, dim: int) -> Tensor:
        shape = list(x.shape)
        shape[dim] *= self._ranks
        out = x.new_empty(shape)
        row_bytes = math.prod(x.shape[dim:]) * x.element_size()
        self._launch("gather_ranks", out, x, x.nbytes, row_bytes, *self._group)
        return out


def connect(
    context: CpuContext, group: dist.ProcessGroup, timeout: float
) -> SharedMemoryCollectives | None:
    """Map one file in all ranks. If any rank cannot, all of them get None."""
    rank = group.rank()
    file = None
    offer = [0] * 5  # rank 0's process, its descriptor, the file's number, and two namespaces
    if rank == 0:
        number = secrets.randbits(63)
        with suppress(OSError):
            file = os.memfd_create(_name(number))
            offer = [os.getpid(), file, number, *_namespaces()]
    message = torch.tensor(offer, device="cpu")
    dist.broadcast(message, group=group, group_src=0)
    mailboxes = None
    try:
        file = _open(*message.tolist()) if file is None else file
        mailboxes = _map(file, rank, group.size())
    except OSError as error:
        logger.info("Collectives use gloo: this rank shares no memory with its group (%s).", error)
    is_mapped = torch.tensor([int(mailboxes is not None)], device="cpu")
    dist.all_reduce(is_mapped, dist.ReduceOp.MIN, group)
    if file is None:
        return None
    if mailboxes is None or not is_mapped.item():
        os.close(file)
        return None
    collectives = SharedMemoryCollectives(context, mailboxes, rank, file, timeout)
    weakref.finalize(collectives, os.close, file)
    return collectives


def _name(number: int) -> str:
    return f"vllm-cann-collectives-{number}"


def _namespaces() -> list[int]:
    return [Path("/proc/self/ns", kind).stat().st_ino for kind in ("pid", "net")]


def _open(process: int, descriptor: int, number: int, *namespaces: int) -> int:
    path = Path(f"/proc/{process}/fd/{descriptor}")
    # On another host, that path may lead to an unrelated file, which must not even be opened.
    if list(namespaces) != _namespaces() or _name(number) not in path.readlink().name:
        raise OSError("its first rank is on another host or in another container")
    return os.open(path, os.O_RDWR)


def _map(file: int, rank: int, ranks: int) -> Tensor:
    os.fchmod(file, 0o600)
    os.ftruncate(file, ranks * MAILBOX_BYTES)
    # Reserved now, so that a lack of memory is an error and not a later SIGBUS. Each rank reserves
    # its own mailbox, which puts that on its NUMA node.
    os.posix_fallocate(file, rank * MAILBOX_BYTES, MAILBOX_BYTES)
    # The lock goes when this process does, which tells a waiting rank to give up.
    fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, rank)
    pages = mmap.mmap(file, ranks * MAILBOX_BYTES)
    return torch.frombuffer(pages, dtype=torch.uint8).view(ranks, MAILBOX_BYTES)
