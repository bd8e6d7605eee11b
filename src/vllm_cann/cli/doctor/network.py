"""Checks of the network variables, against this host's interfaces. No name is looked up."""

import re
import socket
from collections.abc import Iterator
from ipaddress import ip_address
from urllib import request

import psutil

from vllm_cann.cli.doctor.ascend import installed_chip
from vllm_cann.cli.doctor.findings import Finding, error, warning
from vllm_cann.cli.doctor.host import Host
from vllm_cann.hardware import CHIPS

_ADDRESSES = "VLLM_HOST_IP", "HCCL_IF_IP"
_EXEC_TIMEOUT = "HCCL_EXEC_TIMEOUT"
_HCCL_RANGES = {  # the chip adds two
    "HCCL_BUFFSIZE": range(1, 2**31),
    "HCCL_CONNECT_TIMEOUT": range(120, 7200 + 1),
    "HCCL_IF_BASE_PORT": range(1024, 65520 + 1),
    "HCCL_RDMA_RETRY_CNT": range(1, 7 + 1),
    "HCCL_RDMA_SL": range(7 + 1),
    "HCCL_RDMA_TC": range(0, 255 + 1, 4),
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
    ranges = dict(_HCCL_RANGES)
    report = error if host.device == "npu" else warning
    if chip := CHIPS.get(host.device.removeprefix("sim-")) or installed_chip(host):
        ranges["HCCL_RDMA_TIMEOUT"] = chip.hccl.rdma_timeouts
        ranges[_EXEC_TIMEOUT] = chip.hccl.exec_timeouts
    if chip and chip.hccl.has_aiv and host.variable("HCCL_OP_EXPANSION_MODE") == "AIV":
        del ranges[_EXEC_TIMEOUT]  # HCCL takes hundredths here, and lowers a value that is too high
        value = _in_effect(host, _EXEC_TIMEOUT)
        if value and not re.fullmatch(r"\d+(\.\d\d?)?", value):
            fix = "Unset it, or give seconds from 0 to 1091, with at most two decimals."
            yield report(_EXEC_TIMEOUT, f"On a card, HCCL refuses {_EXEC_TIMEOUT}={value}.", fix)
    for name, allowed in ranges.items():
        value = _in_effect(host, name)
        if value and not (value.isdecimal() and int(value) in allowed):
            kind = "whole number" if allowed.step == 1 else f"multiple of {allowed.step}"
            fix = f"Unset it, or give a {kind} from {allowed[0]} to {allowed[-1]}."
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
