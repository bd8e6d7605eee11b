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

_INTERNAL_ERROR = 500000
_OUT_OF_MEMORY = 207001
_DeviceCallback = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_int64))
_CountCallback = ctypes.CFUNCTYPE(ctypes.c_int)
COUNTERS = (
    "launches",
    "syncs",
    "copies_to_device",
    "copies_to_host",
    "replays",
    "updated_launches",
)


class State(ctypes.Structure):
    """The mirror of `State` in csrc/simulator/runtime.cpp."""

    _fields_ = (
        ("device", _DeviceCallback),
        ("device_count", _CountCallback),
        ("soc_name", ctypes.c_char_p),
        *((name, ctypes.c_int64) for name in ("has_bfloat16", "is_hollow", *COUNTERS)),
    )


class Cann:
    """The loaded libraries. Each call that they forward goes to the method of the same name."""

    def __init__(self, chip: Chip, runtime: Any) -> None:
        folder = _installed_folder()
        # Once loaded, a library is found by its name, with no LD_LIBRARY_PATH.
        self._library = ctypes.CDLL(str(folder / "libascendcl.so"), ctypes.RTLD_GLOBAL)
        for path in folder.glob("*.so"):
            ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)

        self._runtime = runtime
        # Calls named `prefix.method` go to these objects, without the runtime's lock.
        self.handlers: dict[bytes, Any] = {}
        self.fault: SimulatorError | None = None  # the cause of the last failed call
        self.state = State.in_dll(self._library, "simulator_state")
        self.state.soc_name = chip.soc_names[0].encode()
        self.state.has_bfloat16 = "bfloat16" in chip.dtypes
        self.state.device_count = _CountCallback(runtime.device_count)
        self.state.device = _DeviceCallback(self._handle_call)
        # C++ destructors still make calls after Python has shut down.
        atexit.register(setattr, self.state, "device", _DeviceCallback())

        self._library.simulator_take_launch.restype = ctypes.c_void_p
        # Returns and clears the stream of this thread's last kernel launch, if any.
        self.take_launch: Callable[[], int | None] = self._library.simulator_take_launch

    def import_torch_npu(self) -> None:
        libc10 = ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / "libc10.so"))
        put = partial(
            self._library.simulator_put_allocator_options, ctypes.c_void_p(libc10._handle)
        )
        put(True)
        sys.modules.pop("torch_npu", None)  # hidden by vllm_cann_no_cann.pth
        # torch_npu prints that CANN's variables are unset
        with redirect_stdout(io.StringIO()):
            import torch_npu  # noqa: F401
        put(False)

    def _handle_call(self, name: bytes, arguments: Any) -> int:
        try:
            prefix, _, name = name.rpartition(b".")
            method, count = _method(self.handlers[prefix] if prefix else self._runtime, name)
            with nullcontext() if prefix else self._runtime.lock:
                method(*arguments[:count])
        except BaseException as error:  # exceptions cannot unwind through torch_npu
            self.fault = error if isinstance(error, SimulatorError) else None
            text = str(error) if isinstance(error, SimulatorError) else repr(error)
            self._library.simulator_set_error(text.encode())
            return _OUT_OF_MEMORY if isinstance(error, MemoryError) else _INTERNAL_ERROR
        return 0


@cache
def _method(handler: Any, name: bytes) -> tuple[Callable[..., None], int]:
    method = getattr(handler, name.decode())
    return method, len(inspect.signature(method).parameters)


def _installed_folder() -> Path:
    if folder := find_built("_cann"):
        return folder
    raise SimulatorError(
        "The simulator's runtime was not built. Install vllm-cann again, with a C++ compiler: "
        "`uv sync --reinstall-package vllm-cann`."
    )
