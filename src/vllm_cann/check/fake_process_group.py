"""Process groups of any size in which this process is the only rank that runs."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import _create_work_from_future

_ROOT_INFO_BYTES = 4108  # HCCL's


def init_fake_distributed(rank: int, ranks: int) -> None:
    """Starts torch.distributed with only this rank running.

    Device groups are torch_npu's own, over the dry simulator. vLLM asks for gloo by name for CPU
    groups, so that name gets a back end that never waits.
    """
    dist.Backend.register_backend("gloo", _FakeCpuGroup, devices=["cpu"])
    dist.init_process_group("hccl", store=_STORE, rank=rank, world_size=ranks)


class _FakeStore(dist.Store):
    """A store that answers every read with zeros.

    The only thing that a rank reads from it is HCCL's root info.
    """

    def set(self, key: str, value: Any) -> None:
        """Drops the value, since no other rank runs."""

    def get(self, key: str) -> bytes:
        return bytes(_ROOT_INFO_BYTES)

    def add(self, key: str, value: int) -> int:
        return value

    def check(self, keys: list[str]) -> bool:
        return False


_STORE = _FakeStore()  # torch keeps only the C++ half alive


class _FakeCpuGroup(dist.ProcessGroup):
    """A CPU process group that assumes every rank sends what this one does.

    It reports a size of 1, so that vLLM waits for no readers of its queues.
    """

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(0, 1)  # type: ignore[call-arg]
        _CPU_GROUPS.append(self)

    def _done(self, *_: Any, **__: Any) -> Any:
        future: torch.futures.Future[None] = torch.futures.Future()
        future.set_result(None)
        return _create_work_from_future(future)

    allreduce = broadcast = barrier = _done

    def all_gather_single(self, out: Tensor, own: Tensor, *_: Any) -> Any:
        out.view(-1, own.numel()).copy_(own.view(-1))
        return self._done()


_CPU_GROUPS: list[_FakeCpuGroup] = []
