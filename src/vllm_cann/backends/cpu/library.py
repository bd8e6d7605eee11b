"""Loading the kernels of one SIMD level, and encoding calls as csrc/cpu/tape.h describes."""

import ctypes
import struct
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_cann.errors import LaunchError
from vllm_cann.files import find_built

FLOAT_TYPES = (torch.float32, torch.bfloat16, torch.float16)
INTEGER_TYPES = (torch.int32, torch.int64)
_DTYPE_CODES = {dtype: code for code, dtype in enumerate(FLOAT_TYPES + INTEGER_TYPES)}

# A tensor is passed as its address and None as null.
Argument = Tensor | int | float | None


class Call(NamedTuple):
    kernel: str
    arguments: tuple[Argument, ...]


def typed(tensor: Tensor | None) -> tuple[Argument, int]:
    """The two fields of a `FloatData` argument."""
    return tensor, 0 if tensor is None else _DTYPE_CODES[tensor.dtype]


class KernelLibrary:
    def __init__(self, path: Path) -> None:
        self.level = path.stem.removeprefix("lib")
        self._library = ctypes.CDLL(str(path))  # releases the GIL while a kernel runs
        self._run_tape = self._library.run_tape
        self._run_tape.argtypes = ctypes.c_char_p, ctypes.c_int64
        self._run_tape.restype = ctypes.c_char_p
        self._addresses: dict[str, int | None] = {}

    @classmethod
    def installed(cls, level: str) -> "KernelLibrary":
        return cls(_installed_path(level))

    def encode(self, call: Call) -> bytes:
        if call.kernel not in self._addresses:
            function = self._library[f"kernel_{call.kernel}"]
            self._addresses[call.kernel] = ctypes.cast(function, ctypes.c_void_p).value
        return pack_call(self._addresses[call.kernel], call)

    def run(self, tape: bytes) -> None:
        if reason := self._run_tape(tape, len(tape)):
            raise_refusal(reason)


def pack_call(kernel_address: int | None, call: Call) -> bytes:
    fields = [
        argument.data_ptr() if isinstance(argument, Tensor) else argument or 0
        for argument in call.arguments
    ]
    layout = "".join(["d" if isinstance(field, float) else "q" for field in fields])
    return struct.pack("Qq" + layout, kernel_address, 8 * len(fields), *fields)


def raise_refusal(reason: bytes) -> None:
    raise (IndexError if b" is outside " in reason else RuntimeError)(reason.decode())


@cache
def runnable_levels() -> tuple[str, ...]:
    """The SIMD levels that this processor supports and that the compiler could build, best first.

    This also gets the operating system's permission, without which the process cannot run `amx`.
    """
    query = ctypes.CDLL(str(_installed_path("portable"))).runnable_levels
    query.restype = ctypes.c_char_p
    levels = query().decode().split()
    return tuple(level for level in levels if find_built("_kernels", f"lib{level}.so"))


def _installed_path(level: str) -> Path:
    if path := find_built("_kernels", f"lib{level}.so"):
        return path
    raise LaunchError(
        f"The {level} CPU kernels were not built. Install vllm-cann again, with a C++ compiler: "
        "`uv sync --reinstall-package vllm-cann`."
    )
