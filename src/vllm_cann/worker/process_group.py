"""Process groups for a worker that has no peers."""

import os
from datetime import timedelta
from functools import cache
from typing import Any

import torch.distributed as dist

_NAME = "gloo_alone"


@cache
def lone_backend() -> str:
    """The name of a gloo back end on loopback whose groups all share one I/O thread.

    vLLM makes a dozen groups even for one worker. Each would listen on the host's address and
    wake a thread of its own 100 times a second, which is most of what an idle server costs. This
    halves their number: vLLM asks for plain gloo for the rest.
    """
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")  # for the groups that vLLM makes by name
    gloo: Any = dist.ProcessGroupGloo
    device = gloo.create_device(hostname="127.0.0.1")

    def create(store: dist.Store, rank: int, size: int, timeout: timedelta) -> Any:
        options = gloo._Options()
        options._devices, options._timeout = [device], timeout
        return gloo(store, rank, size, options)

    dist.Backend.register_backend(_NAME, create, devices=["cpu"])
    return _NAME
