"""The address at which other nodes reach this one.

By default, gloo resolves the host's name, which often gives loopback. vLLM uses the default route,
which a cluster may lack, and HCCL goes by the order of the interfaces.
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

GLOO_INTERFACE = "GLOO_SOCKET_IFNAME"
_HOST_IP = "VLLM_HOST_IP"
_KEEPALIVE = {socket.TCP_KEEPIDLE: 5, socket.TCP_KEEPINTVL: 3, socket.TCP_KEEPCNT: 5}


def is_placed_by_ray(parallel: ParallelConfig) -> bool:
    return parallel.use_ray or parallel.data_parallel_backend == "ray"


def is_late_server(parallel: ParallelConfig) -> bool:
    """Whether this is one of several API servers, which each repeat their launcher's
    configuration."""
    return parallel._api_process_count > 1 and parallel._api_process_rank >= 0


def choose_interface(parallel: ParallelConfig) -> None:
    """Sets the network variables of this process and its children, except those that the user has
    set."""
    address = own_address(parallel)
    if GLOO_INTERFACE not in os.environ:
        os.environ[GLOO_INTERFACE] = _interface_with(address)
    if not ip_address(address).is_loopback:
        os.environ.setdefault(_HOST_IP, address)
        if "HCCL_SOCKET_IFNAME" not in os.environ:
            os.environ.setdefault("HCCL_IF_IP", address)


def own_address(parallel: ParallelConfig) -> str:
    """This node's address. It is loopback, unless the launch names another host or uses Ray."""
    given = os.environ.get(_HOST_IP)
    if is_placed_by_ray(parallel):
        from ray.util import get_node_ip_address

        return _address_towards(given or get_node_ip_address(), _HOST_IP)
    head = parallel.data_parallel_master_ip
    flag = "--data-parallel-address"
    if parallel.nnodes > 1:
        head = parallel.master_addr
        flag = "--master-addr"
    if given and head not in ("127.0.0.1", "::1", "localhost"):
        head = given
        flag = _HOST_IP
    return _address_towards(head, flag)


def keep_alive(connection: socket.socket) -> None:
    """Turns on TCP keepalive, which notices within 20 s that an idle connection's peer has lost
    power or its network."""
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
            f"This node cannot reach {host} ({error.strerror}). Set {source} to an address on the "
            "network that the nodes share."
        ) from None


def _interface_with(address: str) -> str:
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            return name
    raise LaunchError(
        f"No network interface has the address {address}. Set {_HOST_IP} or {GLOO_INTERFACE}."
    )
