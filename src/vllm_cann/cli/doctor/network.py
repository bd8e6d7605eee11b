"""Checks of the network variables, against this host's interfaces. No name is looked up."""

import socket
from collections.abc import Iterator
from ipaddress import ip_address
from urllib import request

import psutil

from vllm_cann.cli.doctor.findings import Finding, error, warning
from vllm_cann.cli.doctor.host import Host

_ADDRESSES = "VLLM_HOST_IP", "HCCL_IF_IP"
_HCCL_RANGES = {  # as HCCL's parser has them
    "HCCL_BUFFSIZE": (1, 2**31 - 1),
    "HCCL_CONNECT_TIMEOUT": (120, 7200),
    "HCCL_EXEC_TIMEOUT": (0, 2**31 - 1),
    "HCCL_IF_BASE_PORT": (1024, 65520),
    "HCCL_RDMA_TIMEOUT": (5, 24),
    "HCCL_RDMA_RETRY_CNT": (1, 7),
    "HCCL_RDMA_SL": (0, 7),
    "HCCL_RDMA_TC": (0, 255),
}


def _addresses(host: Host) -> Iterator[Finding]:
    own = [address for addresses in _own_addresses().values() for address in addresses]
    fix = f"Unset it, or choose from: {', '.join(own)}."
    for name in _ADDRESSES:
        if not (value := _in_effect(host, name)):
            continue
        try:
            address = ip_address(value.partition("%")[0])
        except ValueError:  # vLLM can often do with a host's name
            report = warning if name == "VLLM_HOST_IP" else error
            yield report(name, f"{name}={value} is not an IP address.", fix)
            continue
        if not address.is_loopback and str(address) not in own:
            yield error(name, f"{name}={value} is not an address of this host.", fix)


def _interfaces(host: Host) -> Iterator[Finding]:
    own = [name for name, addresses in _own_addresses().items() if addresses]
    for name in "GLOO_SOCKET_IFNAME", "TP_SOCKET_IFNAME", "HCCL_SOCKET_IFNAME":
        value = _in_effect(host, name)
        if name.startswith("HCCL"):
            is_met = any(_hccl_selects(interface, value) for interface in own)
        else:
            is_met = set(value.split(",")) <= set(own)
        if value and not is_met:
            report = warning if name.startswith("TP") else error  # vLLM does not use TensorPipe
            problem = (
                f"{name}={value} does not match the network interfaces that have an address on "
                "this host."
            )
            yield report(name, problem, f"Unset it, or choose from: {', '.join(own)}.")


def _hccl_numbers(host: Host) -> Iterator[Finding]:
    for name, (least, most) in _HCCL_RANGES.items():
        value = _in_effect(host, name)
        if value and not (value.isdecimal() and least <= int(value) <= most):
            fix = f"Unset it, or give a whole number from {least} to {most}."
            report = error if host.device == "npu" else warning
            yield report(name, f"On a card, HCCL refuses {name}={value}.", fix)


def _proxies(host: Host) -> Iterator[Finding]:
    """Checks the HTTP proxy variables.

    A proxy's URL is never shown, since it may contain a password.
    """
    names = "http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY"
    name = next(filter(host.variable, names), None)
    exempt = {"no": host.variable("no_proxy") or host.variable("NO_PROXY")}
    given = filter(None, (_in_effect(host, name) for name in _ADDRESSES))
    local = dict.fromkeys(["localhost", "127.0.0.1", *given])
    bypasses = request.proxy_bypass_environment  # type: ignore[attr-defined]
    if name and (proxied := ",".join(ip for ip in local if not bypasses(ip, exempt))):
        problem = f"With {name}, clients and routers send requests for {proxied} to that proxy."
        yield warning(name, problem, f"Add {proxied} and the other nodes' addresses to no_proxy.")


def _in_effect(host: Host, name: str) -> str:
    return "" if name.startswith("HCCL") and host.device == "cpu" else host.variable(name)


def _own_addresses() -> dict[str, list[str]]:
    families = socket.AF_INET, socket.AF_INET6
    return {
        name: [entry.address.partition("%")[0] for entry in entries if entry.family in families]
        for name, entries in psutil.net_if_addrs().items()
    }


def _hccl_selects(interface: str, rule: str) -> bool:
    """Whether HCCL_SOCKET_IFNAME selects the interface.

    A rule lists prefixes, or whole names after `=`. A leading `^` negates it.
    """
    listed = rule.removeprefix("^")
    names = tuple(listed.removeprefix("=").split(","))
    is_listed = interface in names if listed.startswith("=") else interface.startswith(names)
    return is_listed != rule.startswith("^")


CHECKS = _addresses, _interfaces, _hccl_numbers, _proxies
