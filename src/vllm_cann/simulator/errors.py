"""The simulator's error type, and the sources of its limits."""

from enum import Enum


class SimulatorError(RuntimeError):
    """A call that a real device would refuse, fault on, hang on or answer with garbage."""


class Source(Enum):
    """Where a limit comes from."""

    DOCS = "torch_npu's documentation"
    WHEEL = "torch_npu's own checks, headers or tests"
    CANN = "CANN's documentation or source"
    PRACTICE = "how vllm-ascend drives the chips"
    ASSUMED = "assumed"


def require(condition: object, limit: str, source: Source) -> None:
    if not condition:
        raise SimulatorError(f"{limit} [source: {source.value}]")
