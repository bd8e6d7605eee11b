"""Limits that several operators share."""

from collections.abc import Mapping, Sequence

import torch

from vllm_cann.simulator.errors import Source, require
from vllm_cann.simulator.formats import is_transposed
from vllm_cann.simulator.operators.base import Call

HALF_FLOATS = (torch.float16, torch.bfloat16)
FLOATS = (*HALF_FLOATS, torch.float32)
MAX_AXIS_SIZE = 65535  # of an operand of a quantized matmul

_SCALAR_TYPES = {
    1: torch.int8,
    3: torch.int32,
    5: torch.float16,
    12: torch.qint8,
    15: torch.bfloat16,
}


def dtype_from_code(number: int | None) -> torch.dtype | int | None:
    """The dtype for a c10 type code, as torch_npu's schemas take. Unknown codes pass through."""
    return None if number is None else _SCALAR_TYPES.get(number, number)


def given(call: Call, names: str) -> tuple[str, ...]:
    """The space-separated `names` whose arguments are not None."""
    return tuple(name for name in names.split() if getattr(call, name) is not None)


def require_one_type(
    call: Call, names: tuple[str, ...], types: tuple[torch.dtype, ...], source: Source
) -> None:
    found = [getattr(call, name).dtype for name in names]
    require(
        len(set(found)) == 1 and found[0] in types,
        f"{', '.join(names)} must have one type out of {types}, not {found}",
        source,
    )


def require_shape(call: Call, name: str, shape: tuple[int, ...], source: Source) -> None:
    found = getattr(call, name).shape
    require(found == shape, f"{name} must have shape {list(shape)}, not {list(found)}", source)


def require_shape_among(
    call: Call, name: str, shapes: Sequence[tuple[int, ...]], source: Source
) -> None:
    found = getattr(call, name).shape
    listed = " or ".join(str(list(shape)) for shape in shapes)
    require(found in shapes, f"{name} must have shape {listed}, not {list(found)}", source)


def require_ndim(call: Call, name: str, ndim: int, source: Source) -> None:
    found = getattr(call, name).dim()
    require(found == ndim, f"{name} must have {ndim} dimensions, not {found}", source)


def require_contiguous(call: Call, names: tuple[str, ...], source: Source) -> None:
    for name in names:
        require(getattr(call, name).is_contiguous(), f"{name} must be contiguous", source)


def require_dense(call: Call, names: tuple[str, ...], source: Source) -> None:
    for name in names:
        tensor = getattr(call, name)
        require(
            tensor.is_contiguous() or is_transposed(tensor),
            f"{name} must be contiguous or a transposed view",
            source,
        )


def refuse_unmodelled(call: Call, defaults: Mapping[str, int | str | None]) -> None:
    for name, default in defaults.items():
        value = getattr(call, name)
        require(
            value is None if default is None else value == default,
            f"{name} is not modelled, and must be {default}",
            Source.ASSUMED,
        )
