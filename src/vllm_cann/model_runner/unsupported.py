"""Adds the model's name, and a hint about missing GPU kernels, to errors from a model's code."""

import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from vllm_cann.errors import LaunchError

_MISSING_OPERATOR = re.compile(r"'_OpNamespace' '(\w+)' object has no attribute '(\w+)'")
_UNKNOWN_TO_THE_SIMULATOR = re.compile(r"The simulator does not know the operator ([\w.]+)")
_RUNS_ON_THE_HOST = re.compile(r"torch_npu would silently run (\S+)")
_TRITON_LAUNCH = re.compile(r"(\w+)\[")  # without Triton, a kernel is a function and takes no grid
_GPU_LIBRARIES = re.compile(
    r"cuda|nvidia|triton|flashinfer|flash_attn|cutlass|tilelang|deep_?gemm", re.IGNORECASE
)


@contextmanager
def refusing_unsupported_operators(architecture: str) -> Iterator[None]:
    """Adds a note to an error that looks like a missing GPU kernel.

    That is only a guess from the error's text, so the error keeps its type and its traceback.
    """
    try:
        yield
    except LaunchError as error:  # a layer does not know which model it is in
        error.args = (re.sub(r"^This model", architecture, str(error)),)
        raise
    except Exception as error:
        if found := _UNKNOWN_TO_THE_SIMULATOR.search(str(error)):
            error.add_note(
                f"{architecture} needs the operator {found[1]}, which the simulator does not "
                "model. This says nothing about a card, on which the model may run."
            )
        elif found := _RUNS_ON_THE_HOST.search(str(error)):
            error.add_note(
                f"{architecture} needs the operator {found[1]}, which the simulator refuses. "
                "With a card, torch_npu would run it on the host, which is slow and cannot be "
                "captured in a graph."
            )
        elif operator := _missing_operator(error):
            error.add_note(
                f"{architecture} seems to need {operator}, which this device lacks. Serve another "
                "model, or try --model-impl transformers."
            )
        raise


def _missing_operator(error: Exception) -> str | None:
    text = str(error)
    last_frame = traceback.extract_tb(error.__traceback__)[-1]
    if found := _MISSING_OPERATOR.search(text):
        return f"the CUDA operator {found[1]}.{found[2]}"
    if "'function' object is not subscriptable" in text:
        found = _TRITON_LAUNCH.search(last_frame.line or "")
        return f"the Triton kernel {found[1] if found else last_frame.name}"
    if _GPU_LIBRARIES.search(text) or "/torch/cuda/" in last_frame.filename:
        return "a GPU kernel"
    return None
