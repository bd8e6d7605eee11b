"""What every case needs: seeded inputs, and comparison within a dtype's rounding."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from vllm_cann.ops.interface import Backend
from vllm_cann.ops.reference import ReferenceBackend

_GUARD = 8
_SUMMING_ERROR = 1e-5


class Trial:
    def __init__(self, backend: Backend, dtype: torch.dtype) -> None:
        self.backend, self.dtype = backend, dtype
        self.reference = ReferenceBackend()
        self.generator = torch.Generator().manual_seed(0)

    def random(self, *shape: int, scale: float = 1.0) -> Tensor:
        return (torch.randn(shape, generator=self.generator) * scale).to(self.dtype)

    def compare(
        self, compute: Callable[[Backend], Tensor | tuple[Tensor, ...]], roundings: float = 1
    ) -> None:
        self.assert_close(compute(self.backend), compute(self.reference), roundings)

    def assert_close(self, actual: object, expected: object, roundings: float = 1) -> None:
        """For values of about 1. Float32 is allowed the error of summing in another order."""
        step = max(torch.finfo(self.dtype).eps, _SUMMING_ERROR) * roundings
        torch.testing.assert_close(_on_host(actual), _on_host(expected), rtol=step, atol=step)


def assert_unrounded(actual: Tensor, expected: Tensor) -> None:
    """For float32 results of about 1, which must not have passed through the operands' type."""
    torch.testing.assert_close(actual.cpu(), expected, rtol=_SUMMING_ERROR, atol=_SUMMING_ERROR)


def guarded(ops: Backend, values: Tensor) -> Tensor:
    """The values on the device, as a view with NaNs around each row: a stray read shows."""
    rows = values.reshape(len(values), -1)
    frame = torch.nn.functional.pad(rows, (_GUARD, _GUARD, 1, 1), value=torch.nan).to(ops.device)
    return frame[1:-1, _GUARD:-_GUARD].view(values.shape)


def assert_equal(actual: Tensor, expected: Tensor) -> None:
    torch.testing.assert_close(actual.cpu(), expected.cpu(), rtol=0, atol=0)


def _on_host(values: object) -> object:
    return tree_map_only(Tensor, Tensor.cpu, values)


def require(condition: object, problem: str) -> None:
    if not condition:
        raise AssertionError(problem)
