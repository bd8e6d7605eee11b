"""Safetensors files in a folder that other servers, and their users, may change at any time."""

import os
import secrets
import stat
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from safetensors import SafetensorError
from safetensors.torch import load, save_file
from torch import Tensor
from vllm.logger import init_logger

from vllm_cann.files import read_json_object

logger = init_logger("vllm.cann")

_MOST_HEADER_BYTES = 2**20
_DAMAGE = OSError, ValueError, LookupError, TypeError, AttributeError, SafetensorError

Shapes = dict[str, list[int]]


def save(path: Path, tensors: dict[str, Tensor], owner: str) -> None:
    """Atomically. A store is only a cache, so a failure is only logged."""
    draft = path.with_name(f".{secrets.token_hex(8)}")  # hosts may share process ids
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        save_file(tensors, draft, {"vllm_cann": owner})
        draft.chmod(path.parent.stat().st_mode & 0o666)  # whoever may read the folder
        draft.replace(path)
    except (OSError, SafetensorError) as error:
        logger.warning("%s is not saved: %s.", path, error)
        with suppress(OSError):
            draft.unlink()


def shapes_in(path: Path, owner: str) -> Shapes | None:
    """None unless the file is whole, and was saved with this `owner`. Reads only the header."""
    try:
        with _open(path) as file:
            return _shapes(file, owner)
    except _DAMAGE as error:
        _report(path, error)
        return None


def tensors_in(path: Path, owner: str) -> dict[str, Tensor] | None:
    """Read and not mapped: a mapped file that shrinks would kill the process."""
    try:
        with _open(path) as file:
            _shapes(file, owner)
            file.seek(0)
            return load(file.read())
    except _DAMAGE as error:
        _report(path, error)
        return None


def _open(path: Path) -> BinaryIO:
    if not stat.S_ISREG(path.stat().st_mode):  # a pipe would block
        raise ValueError("it is not a regular file")
    return path.open("rb")


def _shapes(file: BinaryIO, owner: str) -> Shapes:
    size, length = os.fstat(file.fileno()).st_size, int.from_bytes(file.read(8), "little")
    if length > _MOST_HEADER_BYTES:
        raise ValueError("it is not a safetensors file")
    if size <= 8 + length:
        raise ValueError("it is truncated")
    header = read_json_object(file.read(length), _MOST_HEADER_BYTES)
    if header.pop("__metadata__", {}).get("vllm_cann") != owner:
        raise ValueError("it is from another model, type or program")
    if size != 8 + length + max(entry["data_offsets"][1] for entry in header.values()):
        raise ValueError("it is truncated")
    return {name: entry["shape"] for name, entry in header.items()}


def _report(path: Path, error: Exception) -> None:
    if not isinstance(error, FileNotFoundError):
        logger.warning_once("%s counts as a miss: %s.", str(path), str(error))
