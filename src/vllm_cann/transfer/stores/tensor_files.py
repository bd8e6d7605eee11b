"""Safetensors files in a folder that other servers and users may change at any time.

No file is memory-mapped, because reading a mapped file that has shrunk kills the process. That
rules out `safe_open`, which maps the file to parse its header even with `backend="pread"`. Each
file's metadata has an owner tag, which names the model and weights that produced it.
"""

import os
import re
import secrets
import stat
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from safetensors import SafetensorError
from safetensors.torch import load, save_file
from torch import Tensor
from vllm.logger import init_logger

from vllm_cann.config.stores import PATH_KEY, size_limit
from vllm_cann.disk_cache import DiskCache
from vllm_cann.files import read_json_object

logger = init_logger("vllm.cann")

_MOST_HEADER_BYTES = 2**20
_TEMPORARY_NAMES = r"\.[0-9a-f]{16}"
_DAMAGE = OSError, ValueError, LookupError, TypeError, AttributeError, SafetensorError

Shapes = dict[str, list[int]]


class TensorFolder:
    """A store's folder, which holds a subfolder for each entry. It is kept within a size limit."""

    def __init__(self, extra_config: dict[str, Any], entry_names: str, file_names: str) -> None:
        self._root = Path(extra_config[PATH_KEY])
        self._file_names = re.compile(file_names)
        size = size_limit(extra_config)
        self._cache = DiskCache(self._root, size, entry_names, f"{file_names}|{_TEMPORARY_NAMES}")

    def save(self, path: Path, tensors: dict[str, Tensor], owner: str) -> None:
        save(path, tensors, owner)
        self._cache.note_saved(sum(tensor.nbytes for tensor in tensors.values()))

    def load(self, path: Path, owner: str) -> dict[str, Tensor] | None:
        if (tensors := tensors_in(path, owner)) is not None:
            self._cache.mark_used(path.parent)
        return tensors

    def clear(self, owner_prefix: str) -> bool:
        """Delete the files whose owner tag has this prefix. Returns whether all were deleted."""
        is_clear = True
        for path in self._root.glob("*/*.safetensors"):
            if self._file_names.fullmatch(path.name) and _owner_of(path).startswith(owner_prefix):
                try:
                    path.unlink(missing_ok=True)
                except OSError as error:
                    logger.warning_once(
                        "%s cannot be emptied: %s.", str(self._root), error.strerror
                    )
                    is_clear = False
                with suppress(OSError):  # other ranks' files are left
                    path.parent.rmdir()
        return is_clear


def save(path: Path, tensors: dict[str, Tensor], owner: str) -> None:
    """Write the file atomically. A store is only a cache, so a failure is logged, not raised."""
    temporary = path.with_name(f".{secrets.token_hex(8)}")  # hosts may share process ids
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        save_file(tensors, temporary, {"vllm_cann": owner})
        # Accessible to whoever can access the folder.
        temporary.chmod(path.parent.stat().st_mode & 0o666)
        temporary.replace(path)
    except (OSError, SafetensorError) as error:
        logger.warning("%s is not saved: %s.", path, error)
        with suppress(OSError):
            temporary.unlink()


def shapes_in(path: Path, owner: str) -> Shapes | None:
    """Return the tensors' shapes from the header, or None if the file is missing, damaged or has
    another owner."""
    try:
        with _open(path) as file:
            return _shapes(file, owner)
    except _DAMAGE as error:
        _report(path, error)
        return None


def tensors_in(path: Path, owner: str) -> dict[str, Tensor] | None:
    """Return the file's tensors, or None if it is missing, damaged or has another owner."""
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


def _header(file: BinaryIO) -> dict[str, Any]:
    size = os.fstat(file.fileno()).st_size
    length = int.from_bytes(file.read(8), "little")
    if length > _MOST_HEADER_BYTES:
        raise ValueError("it is not a safetensors file")
    if size <= 8 + length:
        raise ValueError("it is truncated")
    return read_json_object(file.read(length), _MOST_HEADER_BYTES)


def _owner_of(path: Path) -> str:
    with suppress(*_DAMAGE), _open(path) as file:
        return str(_header(file)["__metadata__"]["vllm_cann"])
    return ""


def _shapes(file: BinaryIO, owner: str) -> Shapes:
    header = _header(file)
    if header.pop("__metadata__", {}).get("vllm_cann") != owner:
        raise ValueError("it is from another model, other weights, or another type or program")
    end = file.tell() + max(entry["data_offsets"][1] for entry in header.values())
    if os.fstat(file.fileno()).st_size != end:
        raise ValueError("it is truncated")
    return {name: entry["shape"] for name, entry in header.items()}


def _report(path: Path, error: Exception) -> None:
    if not isinstance(error, FileNotFoundError):
        logger.warning_once("%s counts as a miss: %s.", str(path), str(error))
