"""Telling a model that needs a kernel for CUDA from any other failure, and naming that kernel."""

import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from vllm_cann.errors import LaunchError
from vllm_cann.process import GPU_KERNELS

_MISSING_OPERATOR = re.compile(r"'_OpNamespace' '(\w+)' object has no attribute '(\w+)'")
_UNKNOWN_TO_THE_SIMULATOR = re.compile(r"(?:not know the operator|would silently run) (\S+)")
_LAUNCH = re.compile(r"(\w+)\[")  # without Triton, its kernels are functions that take no grid


@contextmanager
def refusing_unsupported_operators(architecture: str) -> Iterator[None]:
    try:
        yield
    except LaunchError as error:  # a layer does not know which model it is in
        error.args = (re.sub(r"^This model", architecture, str(error)),)
        raise
    except MemoryError:
        raise
    except Exception as error:
        if (operator := _operator(error)) is None:
            raise
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        owners = [frame.f_locals.get("self") for frame in frames]
        layers = [type(owner).__name__ for owner in owners if isinstance(owner, nn.Module)]
        place = f", in its layer {layers[-1]}" if layers else ""
        raise LaunchError(
            f"{architecture} needs {operator}{place}, which this device lacks. Serve another "
            "model, or try --model-impl transformers."
        ) from None


def _operator(error: Exception) -> str | None:
    text, frames = str(error), traceback.extract_tb(error.__traceback__)
    if found := _MISSING_OPERATOR.search(text):
        return f"the CUDA operator {found[1]}.{found[2]}"
    if found := _UNKNOWN_TO_THE_SIMULATOR.search(text):
        return f"the operator {found[1]}"
    if "'function' object is not subscriptable" in text:
        found = _LAUNCH.search(frames[-1].line or "")
        return f"the Triton kernel {found[1] if found else frames[-1].name}"
    if GPU_KERNELS.search(text) or "/torch/cuda/" in frames[-1].filename:
        names = [frame.name for frame in frames if "/vllm/" in frame.filename]
        purpose = f" for {names[-1]}" if names and not names[-1].startswith(("<", "__")) else ""
        return f"a GPU kernel{purpose} ({text.strip().partition(chr(10))[0][:160]})"
    return None
