"""Defaults for a process that runs vLLM on this platform. What a user has set is left alone."""

import ctypes
import logging
import multiprocessing
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import TracebackType

from pydantic import ValidationError

from vllm_cann.errors import LaunchError

logger = logging.getLogger("vllm.cann")

_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl
_HEADING = "vllm-cann cannot start:"
# The functions in which vLLM finds that an engine core or a worker did not start.
_WAITING_FOR_A_CHILD = "wait_for_engine_startup", "wait_for_ready"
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
    logging.getLogger("vllm.multimodal.media.audio").addFilter(_is_not_about_torchcodec)


def end_with_parent(signal: int) -> None:
    """Have the kernel send this process the signal when its parent ends."""
    _prctl(_PR_SET_PDEATHSIG, signal)


def report_launch_errors_briefly() -> None:
    """Prints a refused launch's reasons, and logs its traceback only at debug level.

    Only vLLM's commands call this. A program that calls `LLM(...)` keeps its tracebacks.
    """
    if getattr(sys.excepthook, "func", None) is not _report:
        sys.excepthook = partial(_report, sys.excepthook)  # torch_npu sets one of its own


@contextmanager
def brief_in_a_subprocess() -> Iterator[None]:
    """Ends an engine core or worker process with a `LaunchError`'s message, and no traceback."""
    try:
        yield
    except LaunchError as error:
        if multiprocessing.parent_process() is None:
            raise
        logger.debug("The launch was refused here.", exc_info=error)
        raise SystemExit(f"{_HEADING}\n{error}") from None


def _is_not_about_triton(record: logging.LogRecord) -> bool:
    """Drops vLLM's advice to install Triton, which only its GPU kernels need."""
    return not str(record.msg).startswith("Failed to import Triton kernels")


def _is_not_about_torchcodec(record: logging.LogRecord) -> bool:
    """Drops vLLM's warning, for each audio file, that the host has no FFmpeg of its own."""
    return not str(record.msg).startswith("torchcodec unavailable")


def reasons_for(error: BaseException) -> list[str]:
    """The lines that say why a launch was refused. Empty for any other kind of error."""
    if isinstance(error, LaunchError):
        return [str(error)]
    if isinstance(error, ValidationError) and error.title.endswith("Config"):  # vLLM's checks
        return [
            ": ".join([*map(str, problem["loc"]), problem["msg"].removeprefix("Value error, ")])
            for problem in error.errors()
        ]
    frames = traceback.extract_tb(error.__traceback__)
    if frames and frames[-1].name in _WAITING_FOR_A_CHILD:  # the child has logged the cause
        return [str(error)]
    return []


def _report(
    otherwise: Callable[..., object],
    kind: type[BaseException],
    error: BaseException,
    trace: TracebackType | None,
) -> None:
    if reasons := reasons_for(error):
        logger.debug("The launch was refused here.", exc_info=error)
        print(_HEADING, *reasons, sep="\n", file=sys.stderr)
    else:
        otherwise(kind, error, trace)
