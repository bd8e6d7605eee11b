"""Seeded inputs for the cases, and comparisons within a dtype's rounding error."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from vllm_cann.ops.interface import Backend
from vllm_cann.ops.reference import ReferenceBackend

_GUARD_COLUMNS = 8
_SUMMING_ERROR = 1e-5


class Trial:
    """One run of a case: the back end under test, the reference, a dtype and a seeded generator."""

    def __init__(self, backend: Backend, dtype: torch.dtype) -> None:
        self.backend = backend
        self.dtype = dtype
        self.reference = ReferenceBackend()
        self.generator = torch.Generator().manual_seed(0)

    def random(self, *shape: int, scale: float = 1.0) -> Tensor:
        return (torch.randn(shape, generator=self.generator) * scale).to(self.dtype)

    def compare(
        self, compute: Callable[[Backend], Tensor | tuple[Tensor, ...]], roundings: float = 1
    ) -> None:
        self.assert_close(compute(self.backend), compute(self.reference), roundings)

    def assert_close(self, actual: object, expected: object, roundings: float = 1) -> None:
        """Compare values of magnitude about 1, allowing `roundings` rounding errors.

        In float32, the tolerance is the error of summing in another order.
        """
        tolerance = max(torch.finfo(self.dtype).eps, _SUMMING_ERROR) * roundings
        torch.testing.assert_close(
            _on_host(actual), _on_host(expected), rtol=tolerance, atol=tolerance
        )


def assert_unrounded(actual: Tensor, expected: Tensor) -> None:
    """Compare float32 results of about 1, which must not have been rounded to 16 bits."""
    torch.testing.assert_close(actual.cpu(), expected, rtol=_SUMMING_ERROR, atol=_SUMMING_ERROR)


def guarded(ops: Backend, values: Tensor) -> Tensor:
    """Copy `values` to the device, with NaNs around each row to expose out-of-bounds reads."""
    rows = values.reshape(len(values), -1)
    padded = torch.nn.functional.pad(
        rows, (_GUARD_COLUMNS, _GUARD_COLUMNS, 1, 1), value=torch.nan
    ).to(ops.device)
    return padded[1:-1, _GUARD_COLUMNS:-_GUARD_COLUMNS].view(values.shape)


def assert_equal(actual: Tensor, expected: Tensor) -> None:
    torch.testing.assert_close(actual.cpu(), expected.cpu(), rtol=0, atol=0)


def _on_host(values: object) -> object:
    return tree_map_only(Tensor, Tensor.cpu, values)


def require(condition: object, problem: str) -> None:
    if not condition:
        raise AssertionError(problem)
