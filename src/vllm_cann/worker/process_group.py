"""Where a worker's process groups listen."""

import os
import socket
from datetime import timedelta
from functools import cache
from typing import Any

import psutil
import torch.distributed as dist
from vllm.config import ParallelConfig
from vllm.platforms import current_platform
from vllm.utils.network_utils import get_ip

from vllm_cann.errors import LaunchError

_NAME, _INTERFACE = "gloo_alone", "GLOO_SOCKET_IFNAME"


def choose_backend(parallel: ParallelConfig) -> str:
    if parallel.world_size_across_dp == 1:
        return _lone_backend()
    if _INTERFACE not in os.environ:  # gloo would go by the host's name, which is often loopback
        os.environ[_INTERFACE] = _interface_with(_own_address(parallel))
    return current_platform.dist_backend


def _own_address(parallel: ParallelConfig) -> str:
    """Loopback, unless the launch names another host or leaves the hosts to Ray."""
    if parallel.use_ray or parallel.data_parallel_backend == "ray":
        return get_ip()
    head = parallel.master_addr if parallel.nnodes > 1 else parallel.data_parallel_master_ip
    family, kind, *_, address = socket.getaddrinfo(head, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)  # this sends nothing
        return str(probe.getsockname()[0])


def _interface_with(address: str) -> str:
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            return name
    raise LaunchError(
        f"No network interface has the address {address}. Set VLLM_HOST_IP or {_INTERFACE}."
    )


@cache
def _lone_backend() -> str:
    """The name of a gloo back end on loopback whose groups all share one I/O thread.

    vLLM makes a dozen groups even for one worker. Each would listen on the host's address and
    wake a thread of its own 100 times a second, which is most of what an idle server costs. This
    halves their number: vLLM asks for plain gloo for the rest.
    """
    os.environ.setdefault(_INTERFACE, "lo")  # for the groups that vLLM makes by name
    gloo: Any = dist.ProcessGroupGloo
    device = gloo.create_device(hostname="127.0.0.1")

    def create(store: dist.Store, rank: int, size: int, timeout: timedelta) -> Any:
        options = gloo._Options()
        options._devices, options._timeout = [device], timeout
        return gloo(store, rank, size, options)

    dist.Backend.register_backend(_NAME, create, devices=["cpu"])
    return _NAME
