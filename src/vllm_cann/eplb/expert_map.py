"""The default placement, and the files that hold others: vllm-ascend's maps and our recordings."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vllm_cann.errors import LaunchError
from vllm_cann.files import read_json_object, shown, write_for_user

Placement = NDArray[np.int64]
Loads = NDArray[np.integer[Any] | np.floating[Any]]

RECORDING_KEY = "vllm_cann_recording"
RECORDING_VERSION = 1
MOST_BYTES = 2**25  # DeepSeek-V3 on 320 ranks takes 4 MB, indented
PLACEMENT_VERSION = 1  # of the form that vllm-ascend reads from expert_placement_path
_SLOTS = "physical_to_logical_map"
_REPAIR = "Correct the file, or record a new one."


class ExpertLoadRecord(NamedTuple):
    loads: NDArray[np.float64]  # [layers, experts]
    before: Placement  # [layers, ranks, slots]
    after: Placement


class _Fault(Exception):
    """What is wrong with a file. `_document` adds its name."""

    def __init__(self, cause: str, fix: str = _REPAIR) -> None:
        super().__init__(f"{cause}. {fix}")


def default_placement(experts: int, ranks: int, redundant: int = 0) -> Placement:
    """[ranks, slots]: all experts in order, then copies of 0, 1, and so on."""
    total, fewest, most = experts + redundant, -experts % ranks, experts * (ranks - 1)
    if redundant < 0:
        raise LaunchError(
            f"The number of redundant experts is {redundant}. Set it to {fewest} or more."
        )
    if redundant > most:
        raise LaunchError(
            f"{redundant} redundant experts on {ranks} rank(s) give a rank more slots than the "
            f"model's {experts} experts. Set the number of redundant experts to {most} or fewer."
        )
    if total % ranks:
        below = redundant - total % ranks
        choices = " or ".join(str(count) for count in (below, below + ranks) if count >= 0)
        raise LaunchError(
            f"{experts} experts and {redundant} redundant ones do not divide among {ranks} ranks. "
            f"Set the number of redundant experts to {choices}, or change the number of ranks."
        )
    # A rank's run of this cycle is no longer than the cycle, so it never repeats an expert.
    return np.arange(total, dtype=np.int64).reshape(ranks, -1) % experts


def read_map(path: str | Path, experts: int, ranks: int, layers: int | None = None) -> Placement:
    """[layers, ranks, slots], from a map, a placement file or a recording."""
    with _document(path) as document:
        rows = _rows(document)
        if layers is not None and len(rows) != layers:
            raise _Fault(
                f"it has {len(rows)} layers, but the model has {layers} with experts",
                "Use a map made for this model. Dense layers are not counted.",
            )
        if len(rows[0]) != ranks:
            raise _Fault(
                f"it is for {len(rows[0])} devices, but expert parallelism has {ranks} ranks",
                f"Launch with {len(rows[0])} ranks, or record a map with {ranks}.",
            )
        return _placement(rows, experts)


def write_recording(path: str | Path, loads: Loads, before: Placement, after: Placement) -> None:
    """A map of `after`. Its one extra key holds what `after` was planned from."""
    layers = [
        {
            "layer_id": layer,
            "device_count": len(devices),
            "device_list": [
                {"device_id": device, "device_expert": held} for device, held in enumerate(devices)
            ],
        }
        for layer, devices in enumerate(after.tolist())
    ]
    extra = {"version": RECORDING_VERSION, "loads": loads.tolist(), "before": before.tolist()}
    document = {"moe_layer_count": len(layers), "layer_list": layers, RECORDING_KEY: extra}
    text = json.dumps(document, allow_nan=False) + "\n"
    write_for_user(Path(path), text, "expert_map_record_path")


def write_placement(path: Path, placement: Placement) -> None:
    """vllm-ascend refuses a key that it does not know here, so the loads are left out."""
    layers, ranks, slots = placement.shape
    experts = int(placement.max()) + 1
    target = {
        "num_logical_experts": experts,
        "num_redundant_experts": ranks * slots - experts,
        _SLOTS: placement.reshape(layers, -1).tolist(),
    }
    document = {"version": PLACEMENT_VERSION, "ep_size": ranks, "target": target}
    path.parent.mkdir(parents=True, exist_ok=True)
    write_for_user(path, json.dumps(document) + "\n", "expert_placement_path")


def read_recording(path: str | Path) -> ExpertLoadRecord:
    with _document(path) as document:
        rows = _rows(document)
        if RECORDING_KEY not in document:
            raise _Fault(
                "it is a plain map, which holds no loads",
                "Give a file that vllm-cann recorded while it balanced experts.",
            )
        extra, name = document[RECORDING_KEY], f'"{RECORDING_KEY}"'
        loads = _loads(_field(extra, "loads", list, name), len(rows))
        after = _placement(rows, loads.shape[1])
        before = _field(extra, "before", list, name)
        if not _has_shape(before, after.shape):
            raise _Fault(
                f'"before" lacks the map\'s shape, {list(after.shape)} (layers, devices, slots)'
            )
        return ExpertLoadRecord(loads, _placement(before, loads.shape[1], '"before", '), after)


@contextmanager
def _document(path: str | Path) -> Iterator[Any]:
    try:
        yield _parse(Path(path))
    except _Fault as fault:
        raise LaunchError(f"Cannot use the expert map {path}: {fault}") from None


def _parse(path: Path) -> Any:
    try:
        document = read_json_object(path, MOST_BYTES)
    except ValueError as error:
        raise _Fault(str(error), "Give the path of a map or a recording, in JSON.") from None
    if RECORDING_KEY in document:
        version = _field(document[RECORDING_KEY], "version", int, f'"{RECORDING_KEY}"')
        if version > RECORDING_VERSION:
            raise _Fault(
                f"it is a recording of version {shown(version)}, and this vllm-cann reads "
                f"version {RECORDING_VERSION}",
                "Upgrade vllm-cann, or record a new one.",
            )
        if version < 1:
            raise _Fault(f"its recording version is {shown(version)}, but versions start at 1")
    return document


def _field(parent: Any, key: str, kind: type, where: str) -> Any:
    if not isinstance(parent, dict):
        raise _Fault(f'{where} is {shown(parent)}, not an object with "{key}"')
    if key not in parent:
        raise _Fault(f'{where} has no "{key}"')
    if type(parent[key]) is not kind:  # `isinstance` would take true for an integer
        wanted = {int: "an integer", list: "a list", dict: "an object"}[kind]
        raise _Fault(f'"{key}" of {where} is {shown(parent[key])}, not {wanted}')
    return parent[key]


def _entries(parent: Any, count_key: str, noun: str, where: str) -> list[Any]:
    """The layers of a map or the devices of a layer, in the order of their ids."""
    count = _field(parent, count_key, int, where)
    entries = _field(parent, f"{noun}_list", list, where)
    if not entries:
        raise _Fault(f'"{noun}_list" of {where} is empty')
    if count != len(entries):
        raise _Fault(
            f'"{count_key}" of {where} is {shown(count)}, but "{noun}_list" has {len(entries)}'
        )
    by_id, fix = {}, f"Number the {noun}s from 0 to {count - 1}, each once."
    for position, entry in enumerate(entries):
        number = _field(entry, f"{noun}_id", int, f'"{noun}_list"[{position}] of {where}')
        if number in by_id:
            raise _Fault(f"{where} lists {noun} {number} twice", fix)
        if not 0 <= number < count:
            raise _Fault(f"{where} lists {noun} {shown(number)}, but has {count} {noun}s", fix)
        by_id[number] = entry
    return [by_id[number] for number in range(count)]


def _rows(document: Any) -> list[list[list[Any]]]:
    """[layers][devices][slots], with the ids not yet checked."""
    is_placement_file = "layer_list" not in document and {"ep_size", "target"} & document.keys()
    return _rows_of_placement_file(document) if is_placement_file else _rows_of_map(document)


def _rows_of_placement_file(document: Any) -> list[list[list[Any]]]:
    if (version := _field(document, "version", int, "the file")) != PLACEMENT_VERSION:
        raise _Fault(f"its version is {shown(version)}, and only {PLACEMENT_VERSION} is known")
    ranks = _field(document, "ep_size", int, "the file")
    target = _field(document, "target", dict, "the file")
    total = _field(target, "num_logical_experts", int, '"target"')
    total += _field(target, "num_redundant_experts", int, '"target"')
    if not 0 < ranks <= total or total % ranks:
        raise _Fault(f'its {shown(total)} slots do not divide among "ep_size" {shown(ranks)} ranks')
    if not (rows := _field(target, _SLOTS, list, '"target"')):
        raise _Fault(f'"{_SLOTS}" is empty')
    for layer, row in enumerate(rows):
        if not _has_shape(row, (total,)):
            raise _Fault(f'layer {layer} of "{_SLOTS}" is not a list of {shown(total)} experts')
    slots = total // ranks
    return [[row[start : start + slots] for start in range(0, total, slots)] for row in rows]


def _rows_of_map(document: Any) -> list[list[list[Any]]]:
    rows = [
        [
            _field(entry, "device_expert", list, f"layer {layer}, device {device}")
            for device, entry in enumerate(
                _entries(devices, "device_count", "device", f"layer {layer}")
            )
        ]
        for layer, devices in enumerate(_entries(document, "moe_layer_count", "layer", "the file"))
    ]
    ranks, slots = len(rows[0]), len(rows[0][0])
    for layer, devices in enumerate(rows):
        if len(devices) != ranks:
            raise _Fault(
                f"layer {layer} has {len(devices)} devices, but layer 0 has {ranks}",
                "Give every layer the same devices.",
            )
        for device, held in enumerate(devices):
            if len(held) != slots:
                raise _Fault(
                    f"layer {layer}, device {device} holds {len(held)} experts, "
                    f"but layer 0, device 0 holds {slots}",
                    "Give every device equally many.",
                )
    return rows


def _placement(rows: list[list[list[Any]]], experts: int, part: str = "") -> Placement:
    fix = f"Place each of the model's experts, 0 to {experts - 1}, at least once in every layer."
    for layer, devices in enumerate(rows):
        for device, held in enumerate(devices):
            for expert in held:
                if type(expert) is not int or not 0 <= expert < experts:
                    where = f"{part}layer {layer}, device {device}"
                    raise _Fault(f"{where} holds {shown(expert)}, which is no expert's id", fix)
        if lost := set(range(experts)).difference(*devices):
            others = f" or {len(lost) - 1} more" if len(lost) > 1 else ""
            raise _Fault(f"{part}layer {layer} has no device with expert {min(lost)}{others}", fix)
    return np.array(rows, dtype=np.int64)


def _has_shape(value: Any, shape: tuple[int, ...]) -> bool:
    if not isinstance(value, list) or len(value) != shape[0]:
        return False
    return len(shape) == 1 or all(_has_shape(item, shape[1:]) for item in value)


def _loads(rows: list[Any], layers: int) -> NDArray[np.float64]:
    experts = len(rows[0]) if rows and isinstance(rows[0], list) else 0
    if not experts or not _has_shape(rows, (layers, experts)):
        raise _Fault(f'"loads" is not {layers} lists, one a layer, of one number for each expert')
    for layer, row in enumerate(rows):
        for expert, load in enumerate(row):
            if type(load) not in (int, float) or not 0 <= load <= sys.maxsize:
                raise _Fault(
                    f"the load of layer {layer}, expert {expert} is {shown(load)}, "
                    "not a count of tokens"
                )
    return np.array(rows, dtype=np.float64)
