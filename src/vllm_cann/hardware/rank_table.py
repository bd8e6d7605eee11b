"""Rank tables, which tell LLMDataDist each device's role and addresses. vllm-ascend's format."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from ipaddress import ip_address
from pathlib import Path
from typing import Annotated, Any

from pydantic import PlainValidator, TypeAdapter, ValidationError

from vllm_cann.errors import LaunchError
from vllm_cann.files import first_fault, read_json_object, shown

VERSION = "1.2"
LISTS = "prefill_device_list", "decode_device_list"
MOST_BYTES = 2**23  # an entry takes about 250 bytes


def _text(value: object) -> str:
    return str(value).strip() if isinstance(value, str | int) else ""


def _address(value: object) -> str:
    with suppress(ValueError):
        if not (address := ip_address(_text(value))).is_unspecified:
            return str(address)
    raise ValueError("not an IP address")


def _number(value: object) -> int:
    """Tables usually quote their numbers. Unlike pydantic's `int`, this refuses `true`."""
    if (text := _text(value)).isdecimal() and len(text) <= 20 and int(text) < 2**64:
        return int(text)
    raise ValueError("not a whole number from 0 up")


_Address = Annotated[str, PlainValidator(_address)]
_Number = Annotated[int, PlainValidator(_number)]


@dataclass(frozen=True)
class Entry:
    """One device of a rank table."""

    server_id: _Address  # the host's address
    device_id: _Number
    device_ip: _Address
    cluster_id: _Number
    super_pod_id: _Number | None = None  # only the A3 has these two
    super_device_id: _Number | None = None

    @classmethod
    def of(cls, given: object, name: str) -> "Entry":
        """Reads the JSON value called `name`. A `ValueError` names the field at fault."""
        try:
            entry = _ENTRY.validate_python(given)
        except ValidationError as error:
            raise ValueError(first_fault(error, name)) from None
        if (entry.super_pod_id is None) != (entry.super_device_id is None):
            missing = "super_pod_id" if entry.super_pod_id is None else "super_device_id"
            raise ValueError(f"{name} has no {missing}")
        return entry

    def as_json(self) -> dict[str, str]:
        return {key: str(value) for key, value in asdict(self).items() if value is not None}

    def __str__(self) -> str:
        return f"device {self.device_id} of {self.server_id}"


_ENTRY = TypeAdapter(Entry)


@dataclass(frozen=True)
class RankTable:
    """The devices of the prefill and decode servers. No two may share an id or an address."""

    prefill: list[Entry]
    decode: list[Entry]

    def __post_init__(self) -> None:
        first = self.prefill[0]
        seen: dict[object, str] = {}
        for key, entries in zip(LISTS, (self.prefill, self.decode), strict=True):
            for at, entry in enumerate(entries):
                name = f"{key}[{at}]"
                has_pod = entry.super_pod_id is not None
                if has_pod != (first.super_pod_id is not None):
                    raise ValueError(f"only one of {name} and {LISTS[0]}[0] has a super_pod_id")
                for field, scope in (
                    ("cluster_id", ""),
                    ("device_id", entry.server_id),
                    ("device_ip", entry.server_id * has_pod),  # on the A3, unique only on a host
                ):
                    value = getattr(entry, field)
                    if (other := seen.setdefault((field, scope, value), name)) != name:
                        raise ValueError(f"{name}.{field} is {value}, as in {other}")

    def as_text(self) -> str:
        hosts = {entry.server_id for entry in self.prefill + self.decode}
        lists = ([entry.as_json() for entry in side] for side in (self.prefill, self.decode))
        head = {"version": VERSION, "server_count": str(len(hosts)), "status": "completed"}
        return json.dumps(head | dict(zip(LISTS, lists, strict=True)), indent=4) + "\n"


def read_table(path: Path) -> RankTable:
    with document_of(path) as document:
        if (status := document.get("status", "completed")) != "completed":
            raise ValueError(f'status is {shown(status)}, not "completed"')
        return RankTable(*(entries_in(document, key) for key in LISTS))


@contextmanager
def document_of(path: Path) -> Iterator[dict[str, Any]]:
    """A `ValueError` in the block is reported as the file's fault."""
    try:
        document = read_json_object(path, MOST_BYTES)
        if (version := document.get("version")) not in (VERSION, float(VERSION)):
            raise ValueError(f'version is {shown(version)}, not "{VERSION}"')
        yield document
    except ValueError as error:
        raise LaunchError(
            f"The rank table {path} cannot be used: {error}. Correct the file, or write a new "
            "table with `vllm-cann ranktable`."
        ) from None


def entries_in(document: dict[str, Any], key: str) -> list[Entry]:
    if key not in document:
        raise ValueError(f"it has no {key}")
    if not (isinstance(listed := document[key], list) and listed):
        raise ValueError(f"{key} is {shown(listed)}, not a list of devices")
    return [Entry.of(given, f"{key}[{at}]") for at, given in enumerate(listed)]


def pair_table(prefiller: Entry, decoder: Entry) -> str:
    """A rank table in HCCL's format, for the communicator that links these two devices."""
    servers: dict[str, list[object]] = {}
    pods: dict[int | None, list[object]] = {}
    for rank, entry in enumerate((prefiller, decoder)):
        if entry.server_id not in servers:
            pods.setdefault(entry.super_pod_id, []).append({"server_id": entry.server_id})
        device = {key: value for key, value in entry.as_json().items() if "device" in key}
        servers.setdefault(entry.server_id, []).append(device | {"rank_id": str(rank)})
    table = {
        "version": VERSION,
        "server_count": str(len(servers)),
        "status": "completed",
        "server_list": [{"server_id": host, "device": held} for host, held in servers.items()],
    }
    if None not in pods:
        table["super_pod_list"] = [
            {"super_pod_id": str(pod), "server_list": hosts} for pod, hosts in pods.items()
        ]
    return json.dumps(table)
