"""Where a worker's process groups listen."""

import os
from datetime import timedelta
from functools import cache
from typing import Any

import torch.distributed as dist
from vllm.config import ParallelConfig
from vllm.platforms import current_platform

from vllm_cann.config.network import GLOO_INTERFACE, choose_interface

_NAME = "gloo_alone"


def choose_backend(parallel: ParallelConfig) -> str:
    if parallel.world_size_across_dp == 1:
        return _lone_backend()
    choose_interface(parallel)
    return current_platform.dist_backend


@cache
def _lone_backend() -> str:
    """The name of a gloo back end on loopback whose groups all share one I/O thread.

    vLLM makes a dozen groups even for one worker. Each would listen on the host's address and
    wake a thread of its own 100 times a second, which is most of what an idle server costs. This
    halves their number: vLLM asks for plain gloo for the rest.
    """
    os.environ.setdefault(GLOO_INTERFACE, "lo")  # for the groups that vLLM makes by name
    gloo: Any = dist.ProcessGroupGloo

    @cache
    def device_of(_process: int) -> Any:  # a forked engine inherits a device without its thread
        return gloo.create_device(hostname="127.0.0.1")

    def create(store: dist.Store, rank: int, size: int, timeout: timedelta) -> Any:
        options = gloo._Options()
        options._devices, options._timeout = [device_of(os.getpid())], timeout
        return gloo(store, rank, size, options)

    dist.Backend.register_backend(_NAME, create, devices=["cpu"])
    return _NAME
