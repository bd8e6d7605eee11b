"""Defaults for a process that runs vLLM on this platform. What a user has set is left alone."""

import ctypes
import logging
import multiprocessing
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import TracebackType

from pydantic import ValidationError

from vllm_cann.errors import LaunchError

GPU_KERNELS = re.compile(
    r"cuda|nvidia|triton|flashinfer|flash_attn|cutlass|tilelang|deep_?gemm", re.IGNORECASE
)
_PR_SET_PDEATHSIG, _prctl = 1, ctypes.CDLL(None).prctl
_HEADING = "vllm-cann cannot start:"
_LOGGERS_THAT_MISS_TRITON = (
    "vllm.model_executor.layers.fused_moe.config",
    "vllm.model_executor.layers.fused_moe.oracle.mxfp4",
)


def prepare_process(may_fork: bool) -> None:
    # Our graphs break at attention without torch.compile. This is vLLM's switch for such graphs;
    # without it, vLLM turns the piecewise modes off.
    os.environ.setdefault("VLLM_USE_BREAKABLE_CUDAGRAPH", "1")
    if may_fork:  # as `LLM(...)` does. `vllm serve` would spawn, and import everything twice.
        os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "fork")
    for name in _LOGGERS_THAT_MISS_TRITON:
        logging.getLogger(name).addFilter(_is_not_about_triton)
    logging.getLogger("vllm.model_executor.models.registry").addFilter(_name_the_lacking_import)


def end_with_parent(signal: int) -> None:
    """Have the kernel send this process the signal when its parent ends."""
    _prctl(_PR_SET_PDEATHSIG, signal)


def report_launch_errors_briefly() -> None:
    """For vLLM's commands only: a program that calls `LLM(...)` keeps its tracebacks."""
    if getattr(sys.excepthook, "func", None) is not _report:
        sys.excepthook = partial(_report, sys.excepthook)  # torch_npu sets one of its own


@contextmanager
def brief_in_a_subprocess() -> Iterator[None]:
    """End a process of vLLM's with the reason for a refusal, in place of three tracebacks."""
    try:
        yield
    except LaunchError as error:
        if multiprocessing.parent_process() is None:
            raise
        raise SystemExit(f"{_HEADING}\n{error}") from None


def _is_not_about_triton(record: logging.LogRecord) -> bool:
    """vLLM calls it an error that its GPU kernels lack Triton, and tells users to install it."""
    return not str(record.msg).startswith("Failed to import Triton kernels")


def _name_the_lacking_import(record: logging.LogRecord) -> bool:
    """Some of vLLM's models import GPU kernels. It logs that as it inspects them, before any hook
    is called, and then refuses the launch with a pointer to its log."""
    if record.exc_info and record.args and isinstance(record.args, tuple):
        cause = str(record.exc_info[1]).strip().rpartition("\n")[2]
        if GPU_KERNELS.search(cause):
            record.msg = "%s needs GPU kernels, which this device lacks (%s). Serve another model."
            record.args, record.exc_info = (record.args[0], cause), None
    return True


def _file_with_a_broken_header(error: BaseException) -> object:
    """vLLM reads a tied model's headers before it calls any hook, and names no file."""
    if isinstance(error, ValidationError):
        error = error.errors()[0].get("ctx", {}).get("error", error)
    for frame, _ in traceback.walk_tb(getattr(error, "__traceback__", None)):
        if frame.f_code.co_name == "parse_safetensors_file_metadata":
            return frame.f_locals.get("path")
    return None


def reasons_for(error: BaseException) -> list[str]:
    """Empty unless the error is the refusal of a launch."""
    if isinstance(error, LaunchError):
        return [str(error)]
    if file := _file_with_a_broken_header(error):
        return [f"{file} is cut short, or is not a safetensors file. Download it again."]
    if isinstance(error, ValidationError) and error.title.endswith("Config"):  # vLLM's checks
        return [
            ": ".join([*map(str, problem["loc"]), problem["msg"].removeprefix("Value error, ")])
            for problem in error.errors()
        ]
    if str(error).startswith(("Engine core initialization", "WorkerProc initialization")):
        return ["The engine stopped, for the reason above."]
    return []


def _report(
    otherwise: Callable[..., object],
    kind: type[BaseException],
    error: BaseException,
    trace: TracebackType | None,
) -> None:
    if reasons := reasons_for(error):
        print(_HEADING, *reasons, sep="\n", file=sys.stderr)
    else:
        otherwise(kind, error, trace)
