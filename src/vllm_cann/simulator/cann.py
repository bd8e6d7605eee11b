"""Binds csrc/simulator/, the libraries that torch_npu loads in place of CANN's."""

import atexit
import ctypes
import inspect
import io
import sys
from collections.abc import Callable
from contextlib import nullcontext, redirect_stdout
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from vllm_cann.files import find_built
from vllm_cann.hardware import Chip
from vllm_cann.simulator.errors import SimulatorError

_INTERNAL_ERROR, _OUT_OF_MEMORY = 500000, 207001
_Call = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_int64))
_Count = ctypes.CFUNCTYPE(ctypes.c_int)
COUNTERS = "launches syncs copies_to_device copies_to_host replays updated_launches".split()  # noqa: SIM905


class State(ctypes.Structure):
    _fields_ = (
        *(("device", _Call), ("device_count", _Count), ("soc_name", ctypes.c_char_p)),
        *((name, ctypes.c_int64) for name in ("has_bfloat16", "is_hollow", *COUNTERS)),
    )


class Cann:
    """Loads the libraries, and sends each call that they forward to the method of its name."""

    def __init__(self, chip: Chip, runtime: Any) -> None:
        folder = _installed_folder()
        # Once loaded, a library is found by its name, with no LD_LIBRARY_PATH.
        self._library = ctypes.CDLL(str(folder / "libascendcl.so"), ctypes.RTLD_GLOBAL)
        for path in folder.glob("*.so"):
            ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)

        self._runtime = runtime
        self.parts: dict[bytes, Any] = {}  # for calls named `part.method`, which take no lock
        self.fault: SimulatorError | None = None  # why the last call that failed did
        self.state = State.in_dll(self._library, "simulator_state")
        self.state.soc_name = chip.soc_names[0].encode()
        self.state.has_bfloat16 = "bfloat16" in chip.dtypes
        self.state.device_count = _Count(runtime.device_count)
        self.state.device = _Call(self._serve)
        atexit.register(setattr, self.state, "device", _Call())  # destructors call it later still

        self._library.simulator_take_launch.restype = ctypes.c_void_p
        # The stream of the last kernel that this thread launched since it last asked, if any.
        self.take_launch: Callable[[], int | None] = self._library.simulator_take_launch

    def import_torch_npu(self) -> None:
        libc10 = ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / "libc10.so"))
        put = partial(
            self._library.simulator_put_allocator_options, ctypes.c_void_p(libc10._handle)
        )
        put(True)
        sys.modules.pop("torch_npu", None)  # hidden by vllm_cann_no_cann.pth
        with redirect_stdout(io.StringIO()):  # it prints that CANN's variables are unset
            import torch_npu  # noqa: F401
        put(False)

    def _serve(self, name: bytes, arguments: Any) -> int:
        try:
            part, _, name = name.rpartition(b".")
            method, count = _method(self.parts[part] if part else self._runtime, name)
            with nullcontext() if part else self._runtime.lock:
                method(*arguments[:count])
        except BaseException as error:  # it cannot unwind through torch_npu, which raises its own
            self.fault = error if isinstance(error, SimulatorError) else None
            text = str(error) if isinstance(error, SimulatorError) else repr(error)
            self._library.simulator_set_error(text.encode())
            return _OUT_OF_MEMORY if isinstance(error, MemoryError) else _INTERNAL_ERROR
        return 0


@cache
def _method(runtime: Any, name: bytes) -> tuple[Callable[..., None], int]:
    method = getattr(runtime, name.decode())
    return method, len(inspect.signature(method).parameters)


def _installed_folder() -> Path:
    if folder := find_built("_cann"):
        return folder
    raise SimulatorError(
        "The simulator's runtime was not built. Install vllm-cann again, with a C++ compiler: "
        "`uv sync --reinstall-package vllm-cann`."
    )
