"""The default placement of experts, and the files that hold other placements.

A placement gives the logical expert in each slot (physical expert) of each rank. The files are
vllm-ascend's expert map and placement file, and a recording, which is a map with expert loads.
"""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self, TypeVar

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError

from vllm_cann.errors import LaunchError
from vllm_cann.files import first_fault, read_json_object, shown, write_for_user

Placement = NDArray[np.int64]
Loads = NDArray[np.integer[Any] | np.floating[Any]]

RECORDING_KEY = "vllm_cann_recording"
RECORDING_VERSION = 1
MOST_BYTES = 2**25  # DeepSeek-V3 on 320 ranks takes 4 MB, indented
PLACEMENT_VERSION = 1  # of the form that vllm-ascend reads from expert_placement_path
_SLOTS = "physical_to_logical_map"
_DEFAULT_FIX = "Correct the file, or record a new one."


class ExpertLoadRecord(NamedTuple):
    """The measured load of each expert, and the placements before and after rebalancing."""

    loads: NDArray[np.float64]  # [layers, experts]
    before: Placement  # [layers, ranks, slots]
    after: Placement


class _MapError(Exception):
    """An error in a file's content. `_document` adds the file's name."""

    def __init__(self, cause: str, fix: str = _DEFAULT_FIX) -> None:
        super().__init__(f"{cause}. {fix}")


_T = TypeVar("_T")
_List = Annotated[list[_T], Field(min_length=1, fail_fast=True)]
_Rows = list[list[list[int]]]  # [layers][devices][slots]


class _Schema(BaseModel):
    """A JSON object in one of the files. Other keys are ignored, and "2" or true is no integer."""

    model_config = ConfigDict(strict=True, defer_build=True)

    @classmethod
    def read(cls, value: object, name: str = "") -> Self:
        try:
            return cls.model_validate(value)
        except ValidationError as error:
            raise _MapError(first_fault(error, name)) from None


class _Device(_Schema):
    id: int = Field(alias="device_id")
    device_expert: _List[int]


class _Layer(_Schema):
    id: int = Field(alias="layer_id")
    device_count: int
    device_list: _List[_Device]


class _Map(_Schema):
    moe_layer_count: int
    layer_list: _List[_Layer]


class _Target(_Schema):
    num_logical_experts: int
    num_redundant_experts: int
    physical_to_logical_map: _List[_List[int]]


class _PlacementFile(_Schema):
    ep_size: int
    target: _Target


class _Versioned(_Schema):
    """Read first, since a later version may change the other keys."""

    version: PositiveInt


class _Recording(_Schema):
    loads: _List[_List[Annotated[float, Field(ge=0, le=sys.maxsize)]]]
    before: _List[_List[_List[int]]]


_Entry = TypeVar("_Entry", _Layer, _Device)


def default_placement(experts: int, ranks: int, redundant: int = 0) -> Placement:
    """The placement as [ranks, slots]: all experts in order, then replicas of 0, 1, and so on."""
    total = experts + redundant
    fewest = -experts % ranks
    most = experts * (ranks - 1)
    if redundant < 0:
        raise LaunchError(
            f"The number of redundant experts is {redundant}. Set it to {fewest} or more."
        )
    if redundant > most:
        raise LaunchError(
            f"{redundant} redundant experts on {ranks} rank(s) would give a rank more physical "
            f"experts than the model's {experts} experts. Set the number of redundant experts to "
            f"{most} or fewer."
        )
    if total % ranks:
        below = redundant - total % ranks
        choices = " or ".join(str(count) for count in (below, below + ranks) if count >= 0)
        raise LaunchError(
            f"{experts} experts and {redundant} redundant experts do not divide among {ranks} "
            f"ranks. Set the number of redundant experts to {choices}, or change the number of "
            "ranks."
        )
    # A rank's run of this cycle is no longer than the cycle, so it never repeats an expert.
    return np.arange(total, dtype=np.int64).reshape(ranks, -1) % experts


def read_map(path: str | Path, experts: int, ranks: int, layers: int | None = None) -> Placement:
    """Reads a map, a placement file or a recording, as [layers, ranks, slots]."""
    with _document(path) as document:
        rows = _rows(document)
        if layers is not None and len(rows) != layers:
            raise _MapError(
                f"it has {len(rows)} layers, but the model has {layers} MoE layers",
                "Use a map made for this model. Dense layers are not counted.",
            )
        if len(rows[0]) != ranks:
            raise _MapError(
                f"it is for {len(rows[0])} devices, but expert parallelism has {ranks} ranks",
                f"Launch with {len(rows[0])} ranks, or record a map with {ranks}.",
            )
        return _placement(rows, experts)


def write_recording(path: str | Path, loads: Loads, before: Placement, after: Placement) -> None:
    """Writes `after` as an expert map, with an extra key for the loads and `before`."""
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
    """Writes a placement file. It has no loads, as vllm-ascend refuses unknown keys in it."""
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
            raise _MapError(
                "it is a plain map, which holds no loads",
                "Give a file that vllm-cann wrote to expert_map_record_path.",
            )
        record = _Recording.read(document[RECORDING_KEY], RECORDING_KEY)
        layers = len(rows)
        experts = len(record.loads[0])
        if not _has_shape(record.loads, (layers, experts)):
            raise _MapError(
                f'"loads" is not {layers} lists (one for each layer) with a number for each expert'
            )
        after = _placement(rows, experts)
        if not _has_shape(record.before, after.shape):
            raise _MapError(
                f'"before" lacks the map\'s shape, {list(after.shape)} (layers, devices, slots)'
            )
        before = _placement(record.before, experts, '"before", ')
        return ExpertLoadRecord(np.array(record.loads, dtype=np.float64), before, after)


@contextmanager
def _document(path: str | Path) -> Iterator[dict[str, Any]]:
    try:
        yield _parse(Path(path))
    except _MapError as error:
        raise LaunchError(f"Cannot use the expert map {path}: {error}") from None


def _parse(path: Path) -> dict[str, Any]:
    try:
        document = read_json_object(path, MOST_BYTES)
    except ValueError as error:
        raise _MapError(str(error), "Give the path of a map or a recording, in JSON.") from None
    if RECORDING_KEY in document:
        version = _Versioned.read(document[RECORDING_KEY], RECORDING_KEY).version
        if version > RECORDING_VERSION:
            raise _MapError(
                f"it is a recording of version {shown(version)}, and this vllm-cann reads "
                f"version {RECORDING_VERSION}",
                "Upgrade vllm-cann, or make a new recording.",
            )
    return document


def _rows(document: dict[str, Any]) -> _Rows:
    """The experts of either format. Their ids are not yet checked against the model."""
    is_placement_file = "layer_list" not in document and {"ep_size", "target"} & document.keys()
    return _rows_of_placement_file(document) if is_placement_file else _rows_of_map(document)


def _rows_of_placement_file(document: dict[str, Any]) -> _Rows:
    if (version := _Versioned.read(document).version) != PLACEMENT_VERSION:
        raise _MapError(f"its version is {shown(version)}, and only {PLACEMENT_VERSION} is known")
    file = _PlacementFile.read(document)
    ranks = file.ep_size
    total = file.target.num_logical_experts + file.target.num_redundant_experts
    if not 0 < ranks <= total or total % ranks:
        raise _MapError(
            f'its {shown(total)} slots do not divide among "ep_size" {shown(ranks)} ranks'
        )
    rows = file.target.physical_to_logical_map
    for layer, row in enumerate(rows):
        if len(row) != total:
            raise _MapError(f'layer {layer} of "{_SLOTS}" is not a list of {shown(total)} experts')
    slots = total // ranks
    return [[row[start : start + slots] for start in range(0, total, slots)] for row in rows]


def _rows_of_map(document: dict[str, Any]) -> _Rows:
    file = _Map.read(document)
    rows = []
    for layer in _by_id(file.layer_list, file.moe_layer_count, "layer", "the file"):
        devices = _by_id(layer.device_list, layer.device_count, "device", f"layer {layer.id}")
        rows.append([device.device_expert for device in devices])
    _require_equal_sizes(rows)
    return rows


def _by_id(entries: list[_Entry], count: int, noun: str, where: str) -> list[_Entry]:
    """The layers of a map, or the devices of a layer, in the order of their ids."""
    if count != len(entries):
        raise _MapError(
            f'the {noun} count of {where} is {shown(count)}, but "{noun}_list" has {len(entries)}'
        )
    by_id = {}
    fix = f"Number the {noun}s from 0 to {count - 1}, each once."
    for entry in entries:
        if entry.id in by_id:
            raise _MapError(f"{where} lists {noun} {entry.id} twice", fix)
        if not 0 <= entry.id < count:
            raise _MapError(f"{where} lists {noun} {shown(entry.id)}, but has {count} {noun}s", fix)
        by_id[entry.id] = entry
    return [by_id[number] for number in range(count)]


def _require_equal_sizes(rows: _Rows) -> None:
    ranks = len(rows[0])
    slots = len(rows[0][0])
    for layer, devices in enumerate(rows):
        if len(devices) != ranks:
            raise _MapError(
                f"layer {layer} has {len(devices)} devices, but layer 0 has {ranks}",
                "Give every layer the same devices.",
            )
        for device, experts in enumerate(devices):
            if len(experts) != slots:
                raise _MapError(
                    f"layer {layer}, device {device} holds {len(experts)} experts, "
                    f"but layer 0, device 0 holds {slots}",
                    "Give every device the same number of experts.",
                )


def _placement(rows: _Rows, experts: int, part: str = "") -> Placement:
    fix = f"Place each of the model's experts, 0 to {experts - 1}, at least once in every layer."
    for layer, devices in enumerate(rows):
        for device, ids in enumerate(devices):
            for expert in ids:
                if not 0 <= expert < experts:
                    where = f"{part}layer {layer}, device {device}"
                    raise _MapError(
                        f"{where} holds {shown(expert)}, which is not a valid expert id", fix
                    )
        if lost := set(range(experts)).difference(*devices):
            others = f" or {len(lost) - 1} more" if len(lost) > 1 else ""
            raise _MapError(
                f"{part}layer {layer} has no device with expert {min(lost)}{others}", fix
            )
    return np.array(rows, dtype=np.int64)


def _has_shape(rows: list[Any], shape: tuple[int, ...]) -> bool:
    if len(rows) != shape[0]:
        return False
    return len(shape) == 1 or all(_has_shape(row, shape[1:]) for row in rows)
