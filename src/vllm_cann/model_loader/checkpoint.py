"""Reading a checkpoint one tensor at a time, with errors that name the file and the tensor."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any
from zipfile import is_zipfile

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from vllm_cann.errors import LaunchError

FETCH_AGAIN = "Download or export the checkpoint again."
_UPDATE = "The update"


class Checkpoint:
    """The tensors of some safetensors files, by name."""

    def __init__(self, files: Sequence[Path]) -> None:
        self._all_files = f"Every weight file in {files[0].parent}" if files else _UPDATE
        self._sources: dict[str, tuple[Path | str, Any]] = {}
        self.files = sorted(files)
        self.last_read = ""
        for file in self.files:
            try:  # Not mapped, or the whole float checkpoint would count as this process's memory.
                reader = safe_open(file, "pt", backend="pread")
            except SafetensorError as error:
                raise LaunchError(
                    f"{file} is cut short, or is not a safetensors file ({error}). {FETCH_AGAIN}"
                ) from None
            except OSError as error:
                raise LaunchError(f"{file} cannot be read: {error}. {FETCH_AGAIN}") from None
            for name in reader.keys():  # noqa: SIM118
                if name in self._sources:
                    raise self.error(name, f"is in {file} too", "Remove the stale file.")
                self._sources[name] = file, reader

    def __contains__(self, name: str) -> bool:
        return name in self._sources

    def __iter__(self) -> Iterator[str]:
        return iter(self._sources)

    def only(self, keeps: Callable[[str], bool]) -> "Checkpoint":
        part = copy.copy(self)
        part._sources = {name: source for name, source in self._sources.items() if keeps(name)}
        return part

    def shape(self, name: str) -> list[int]:
        self.require([name])
        return list(self._sources[name][1].get_slice(name).get_shape())

    def is_integer(self, name: str) -> bool:
        return bool(self._sources[name][1].get_slice(name).get_dtype().startswith(("I", "U")))

    def is_fp8(self, name: str) -> bool:
        return bool(self._sources[name][1].get_slice(name).get_dtype().startswith("F8"))

    def read(self, name: str) -> Tensor:
        self.require([name])
        self.last_read = name
        return self._tensor(name)

    def _tensor(self, name: str) -> Tensor:
        tensor: Tensor = self._sources[name][1].get_tensor(name)
        return tensor

    def read_integers(self, name: str) -> Tensor:
        values = self.read(name)
        if values.dtype != torch.int8 or values.dim() != 2:
            raise self.error(name, f"is {values.dtype} {list(values.shape)}, not an int8 matrix")
        return values

    def read_numbers(self, name: str, rows: int, columns: int | None = 1) -> Tensor:
        """A finite float32 matrix. Writers differ in whether they keep a dimension of size 1."""
        values = self.read(name)
        matrix = values.reshape(-1, 1) if values.dim() < 2 else values
        if matrix.shape != (rows, columns or matrix.shape[1]) or not matrix.numel():
            wanted = f"[{rows}, {columns or 'groups'}]"
            raise self.error(name, f"has shape {list(values.shape)}, where {wanted} belongs")
        if name.endswith("deq_scale") and matrix.dtype == torch.int64:  # it holds a float's bits
            matrix = matrix.int().view(torch.float32)
        if "scale" in name.rpartition(".")[2] and not matrix.is_floating_point():
            raise self.error(name, f"is {values.dtype}, where floats belong")
        if not (matrix := matrix.float()).isfinite().all():
            raise self.error(name, "holds values that are not finite")
        return matrix

    def require(self, names: Iterable[str]) -> None:
        if missing := [name for name in names if name not in self]:
            raise self.missing(missing)

    def missing(self, names: Sequence[str]) -> LaunchError:
        module = names[0].rpartition(".")[0] + "."
        files = {file for name, (file, _) in self._sources.items() if name.startswith(module)}
        files = files or {file for file, _ in self._sources.values()}
        place = files.pop() if len(files) == 1 else self._all_files
        more = f", and {len(names) - 3} more" if len(names) > 3 else ""
        return LaunchError(f"{place} lacks the tensor {', '.join(names[:3])}{more}. {FETCH_AGAIN}")

    def error(self, name: str, problem: str, fix: str = FETCH_AGAIN) -> LaunchError:
        return LaunchError(f"{self._sources[name][0]}: the tensor {name} {problem}. {fix}")


class InMemoryCheckpoint(Checkpoint):
    """A checkpoint made of host tensors, such as one bucket of a weight update."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        super().__init__([])
        self._sources = {name: (_UPDATE, tensor) for name, tensor in tensors.items()}

    def shape(self, name: str) -> list[int]:
        self.require([name])
        return list(self._tensor(name).shape)

    def is_integer(self, name: str) -> bool:
        return not self._tensor(name).is_floating_point()

    def is_fp8(self, name: str) -> bool:
        return self._tensor(name).is_floating_point() and self._tensor(name).itemsize == 1

    def _tensor(self, name: str) -> Tensor:
        tensor: Tensor = self._sources[name][1]
        return tensor.detach()  # another object, as vLLM sets attributes on it


class TorchCheckpoint(InMemoryCheckpoint):
    """A checkpoint in PyTorch's pickle format, in which many EAGLE heads are published."""

    def __init__(self, files: Sequence[Path]) -> None:
        super().__init__({})
        self.files = sorted(files)
        for file in files:
            try:
                tensors = torch.load(file, "cpu", weights_only=True, mmap=is_zipfile(file)).items()
            except Exception as error:  # of zip, of pickle or of torch
                reason = str(error).partition(". ")[0]
                raise LaunchError(f"{file} cannot be read: {reason}. {FETCH_AGAIN}") from None
            self._sources |= {name: (file, tensor) for name, tensor in tensors}
