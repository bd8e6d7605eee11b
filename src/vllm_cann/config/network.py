"""The address at which other nodes reach this one.

Left alone, gloo goes by the host's name, which is often loopback, vLLM by the default route, which
a cluster may lack, and HCCL by the order of the interfaces.
"""

from __future__ import annotations

import os
import socket
from ipaddress import ip_address
from typing import TYPE_CHECKING

import psutil

from vllm_cann.errors import LaunchError

if TYPE_CHECKING:
    from vllm.config import ParallelConfig

GLOO_INTERFACE, _HOST_IP = "GLOO_SOCKET_IFNAME", "VLLM_HOST_IP"
_KEEPALIVE = {socket.TCP_KEEPIDLE: 5, socket.TCP_KEEPINTVL: 3, socket.TCP_KEEPCNT: 5}


def is_placed_by_ray(parallel: ParallelConfig) -> bool:
    return parallel.use_ray or parallel.data_parallel_backend == "ray"


def is_late_server(parallel: ParallelConfig) -> bool:
    """One of several API servers. Each configures again what its launcher has."""
    return parallel._api_process_count > 1 and parallel._api_process_rank >= 0


def choose_interface(parallel: ParallelConfig) -> None:
    """For this process and its children. What a user has set is left alone."""
    address = own_address(parallel)
    if GLOO_INTERFACE not in os.environ:
        os.environ[GLOO_INTERFACE] = _interface_with(address)
    if not ip_address(address).is_loopback:
        os.environ.setdefault(_HOST_IP, address)
        if "HCCL_SOCKET_IFNAME" not in os.environ:
            os.environ.setdefault("HCCL_IF_IP", address)


def own_address(parallel: ParallelConfig) -> str:
    """Loopback, unless the launch names another host or leaves the hosts to Ray."""
    given = os.environ.get(_HOST_IP)
    if is_placed_by_ray(parallel):
        from ray.util import get_node_ip_address

        return _address_towards(given or get_node_ip_address(), _HOST_IP)
    head, flag = parallel.data_parallel_master_ip, "--data-parallel-address"
    if parallel.nnodes > 1:
        head, flag = parallel.master_addr, "--master-addr"
    if given and head not in ("127.0.0.1", "::1", "localhost"):
        head, flag = given, _HOST_IP
    return _address_towards(head, flag)


def keep_alive(connection: socket.socket) -> None:
    """A host that loses power or its cable closes nothing. This notices in 20 s, if no data is
    under way."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in _KEEPALIVE.items():
        connection.setsockopt(socket.IPPROTO_TCP, option, value)


def _address_towards(host: str, source: str) -> str:
    try:
        family, kind, *_, address = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(address)  # this sends nothing
            return str(probe.getsockname()[0])
    except OSError as error:
        raise LaunchError(
            f"This node has no way to {host} ({error.strerror}). Give {source} an address on the "
            "network that the nodes share."
        ) from None


def _interface_with(address: str) -> str:
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            return name
    raise LaunchError(
        f"No network interface has the address {address}. Set {_HOST_IP} or {GLOO_INTERFACE}."
    )
