"""`vllm-cann ranktable`: each host writes its part of the table, and a host that has all the parts
joins them."""

import argparse
import json
import os
import re
import shlex
import subprocess
from collections import defaultdict
from dataclasses import replace
from ipaddress import ip_address
from pathlib import Path

import psutil

from vllm_cann.cli import values
from vllm_cann.config import Settings
from vllm_cann.errors import LaunchError
from vllm_cann.files import write_for_user
from vllm_cann.hardware import Chip
from vllm_cann.hardware.rank_table import (
    VERSION,
    Entry,
    RankTable,
    document_of,
    entries_in,
    read_table,
)

SUMMARY = "write or check a rank table for LLMDataDist"

_HCCN_TOOL = "/usr/local/Ascend/driver/tools/hccn_tool"
_TOOL_SECONDS = 30
_PART_LIST = "device_list"
_count = values.number(int, 1, 2**15, "a number of devices")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    job = parser.add_mutually_exclusive_group(required=True)
    add = parser.add_argument
    job.add_argument("--check", type=Path, metavar="FILE", help="check this table, and show it")
    job.add_argument(
        "--ips",
        nargs="+",
        type=ip_address,
        metavar="IP",
        help="the addresses of all hosts, prefill hosts first; run the same command on each host",
    )
    add(
        "--prefill-device-cnt", type=_count, metavar="P", help="use the first P devices for prefill"
    )
    add("--decode-device-cnt", type=_count, metavar="D", help="use the next D devices for decode")
    add(
        "--npus-per-node",
        type=_count,
        metavar="N",
        help="use the first N devices of each host (default: all)",
    )
    add("--local-device-ids", type=_ids, metavar="0,1", help="use these devices of this host")
    add(
        "--network-card-name",
        metavar="IF",
        help="the network interface that has this host's address (default: any)",
    )
    add(
        "--output",
        type=Path,
        default=Path("ranktable.json"),
        metavar="FILE",
        help="the rank table to write; each host's part is written to the same folder (default: "
        "%(default)s)",
    )


def run(arguments: argparse.Namespace) -> int:
    if arguments.check:
        return _show(read_table(arguments.check))
    hosts = [str(address) for address in arguments.ips]
    output = arguments.output
    prefill = arguments.prefill_device_cnt
    decode = arguments.decode_device_cnt
    if not (prefill and decode):
        raise LaunchError("--ips needs --prefill-device-cnt and --decode-device-cnt.")
    if len({*hosts}) < len(hosts):
        raise LaunchError("--ips names a host twice. List each host once.")
    parts = {host: output.parent / f"{output.stem}.{host}.json" for host in hosts}
    if host := _own_address(hosts, arguments.network_card_name):
        entries = _own_entries(host, hosts.index(host), arguments)
        part = {"version": VERSION, _PART_LIST: [entry.as_json() for entry in entries]}
        _write(parts[host], json.dumps(part, indent=4) + "\n")
    if missing := [path.name for path in parts.values() if not path.exists()]:
        print(
            f"{'' if host else 'This host has none of the addresses in --ips. '}{output} still "
            f"needs {', '.join(missing)}. Run this command on those hosts. Unless they share this "
            "folder, copy their parts here and run the command again."
        )
        return 1
    entries = [entry for host, path in parts.items() for entry in _read_part(path, host)]
    if len(entries) < prefill + decode:
        raise LaunchError(
            f"--prefill-device-cnt and --decode-device-cnt ask for {prefill + decode} devices, and "
            f"the hosts give {len(entries)}. Lower them, or add hosts to --ips."
        )
    entries = [replace(entry, cluster_id=at) for at, entry in enumerate(entries, 1)]
    try:
        table = RankTable(entries[:prefill], entries[prefill : prefill + decode])
    except ValueError as error:
        raise LaunchError(
            f"The hosts' devices do not form a valid rank table: {error}. All devices must be the "
            "same chip, and each needs its own address (hccn_tool -i ID -ip -s)."
        ) from None
    _write(output, table.as_text())
    return _show(table)


def _show(table: RankTable) -> int:
    for role, entries in ("prefill", table.prefill), ("decode", table.decode):
        hosts = defaultdict[str, list[Entry]](list)
        for entry in entries:
            hosts[entry.server_id].append(entry)
        for host, held in hosts.items():
            print(f"{role:<8}{host:<16} devices {','.join(str(entry.device_id) for entry in held)}")
    return 0


def _read_part(path: Path, host: str) -> list[Entry]:
    with document_of(path) as document:
        entries = entries_in(document, _PART_LIST)
        for at, entry in enumerate(entries):
            if entry.server_id != host:
                raise ValueError(f"{_PART_LIST}[{at}].server_id is {entry.server_id}, not {host}")
        return entries


def _write(path: Path, text: str) -> None:
    write_for_user(path, text, "--output")
    print(f"Wrote {path}")


def _own_address(hosts: list[str], interface: str | None) -> str | None:
    cards = {
        name: {entry.address for entry in entries}
        for name, entries in psutil.net_if_addrs().items()
    }
    if interface is not None and not cards.get(interface, set()) & {*hosts}:
        raise LaunchError(
            f"--network-card-name {interface} has none of the addresses in --ips. This host has "
            f"the interfaces {', '.join(cards)}. Name another interface, or remove the flag."
        )
    own = [host for host in hosts if any(host in held for held in cards.values())]
    if len(own) > 1:
        raise LaunchError(
            f"{' and '.join(own)} in --ips are addresses of this same host. List only one of them."
        )
    return own[0] if own else None


def _own_entries(host: str, place: int, arguments: argparse.Namespace) -> list[Entry]:
    settings = Settings.from_environment()
    if (chip := settings.chip) is None or not chip.features.datadist:
        raise LaunchError(
            f"LLMDataDist needs an A2 or an A3, and this host's device is {chip or 'cpu'}. Run "
            "this command on a host with the cards, or set VLLM_CANN_DEVICE to sim-a2 or sim-a3."
        )
    every = dict.fromkeys(range(chip.devices_per_node), ("", ""))
    devices = every if settings.is_simulated else _installed_devices()
    wanted = arguments.local_device_ids or [*devices]
    most = arguments.npus_per_node
    if {*wanted} - devices.keys() or len(wanted) < (most or 0):
        raise LaunchError(
            f"This host has devices {[*devices]}. Correct --local-device-ids or --npus-per-node."
        )
    entries: list[Entry] = []
    for number in wanted[:most]:
        if settings.is_simulated:
            found = _simulated_addresses(chip, place * chip.devices_per_node + number)
        else:
            found = _driver_addresses(chip, number, *devices[number])
        given = {"server_id": host, "device_id": number, "cluster_id": len(entries) + 1} | found
        try:
            entries.append(Entry.of(given, f"device {number}"))
        except ValueError as error:
            raise LaunchError(
                f"The driver's tools report an invalid value: {error}. Set it with hccn_tool."
            ) from None
    return entries


def _simulated_addresses(chip: Chip, serial: int) -> dict[str, object]:
    """Invents addresses for a simulated device, from a range that is reserved for tests."""
    pod = {"super_pod_id": 0, "super_device_id": serial} if chip.features.super_pods else {}
    return {"device_ip": str(ip_address("198.18.0.1") + serial), **pod}


def _installed_devices() -> dict[int, tuple[str, str]]:
    """The card id and chip id of each installed device."""
    cards, counts = _run_tool(["npu-smi", "info", "-l"], "NPU ID", "Chip Count")
    if len(cards) != len(counts) or not all(text.isdecimal() for text in cards + counts):
        raise LaunchError(
            "`npu-smi info -l` does not give each NPU ID a Chip Count. Run that command and check "
            "its output."
        )
    return {
        int(card) * int(chips) + chip: (card, str(chip))
        for card, chips in zip(cards, counts, strict=True)
        for chip in range(int(chips))
    }


def _driver_addresses(chip: Chip, number: int, card: str, place: str) -> dict[str, object]:
    tool = os.environ.get("HCCN_TOOL_PATH") or _HCCN_TOOL
    kind = "-vnic" if chip.features.super_pods else "-ip"
    found: dict[str, object] = {
        "device_ip": _run_tool([tool, "-i", str(number), kind, "-g"], "ipaddr")[0][0]
    }
    if chip.features.super_pods:
        command = ["npu-smi", "info", "-t", "spod-info", "-i", card, "-c", place]
        pods, devices = _run_tool(command, "Super Pod ID", "SDID")
        found |= {"super_pod_id": pods[0], "super_device_id": devices[0]}
    return found


def _run_tool(command: list[str], *labels: str) -> list[list[str]]:
    """Runs the command, and returns for each label the values that it printed as `label: value`."""
    fix = "Check the Ascend driver, and that PATH has npu-smi and HCCN_TOOL_PATH names hccn_tool."
    try:
        result = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=_TOOL_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise LaunchError(f"`{shlex.join(command)}` has failed: {error}. {fix}") from None
    found = [re.findall(rf"\b{label}[ \t]*:[ \t]*(\S+)", result.stdout) for label in labels]
    if result.returncode or not all(found):
        printed = " ".join((result.stdout + result.stderr).split())[:200] or "nothing"
        raise LaunchError(
            f"`{shlex.join(command)}` gave no {' and '.join(labels)}. It printed: {printed}\n{fix}"
        )
    return found


def _ids(text: str) -> list[int]:
    words = [word.strip() for word in text.split(",")]
    if not all(word.isdecimal() for word in words) or len({*map(int, words)}) < len(words):
        raise argparse.ArgumentTypeError(
            f"{text} is not a comma-separated list of distinct numbers"
        )
    return sorted(map(int, words))
