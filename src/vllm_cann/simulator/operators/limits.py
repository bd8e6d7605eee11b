"""Limits that several operators share."""

from collections.abc import Mapping

import torch

from vllm_cann.hardware import Chip
from vllm_cann.simulator.errors import Source, require
from vllm_cann.simulator.operators.base import Call

HALF_FLOATS = (torch.float16, torch.bfloat16)
FLOATS = (*HALF_FLOATS, torch.float32)


def require_a2_or_a3(chip: Chip) -> None:
    require(not chip.is_inference_series, "only the A2 and A3 have this operator", Source.DOCS)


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


def require_rank(call: Call, name: str, rank: int, source: Source) -> None:
    found = getattr(call, name).dim()
    require(found == rank, f"{name} must have {rank} dimensions, not {found}", source)


def require_contiguous(call: Call, names: tuple[str, ...], source: Source) -> None:
    for name in names:
        require(getattr(call, name).is_contiguous(), f"{name} must be contiguous", source)


def refuse_unmodelled(call: Call, defaults: Mapping[str, int | None]) -> None:
    for name, default in defaults.items():
        value = getattr(call, name)
        require(
            value is None if default is None else value == default,
            f"{name} is not modelled, and must be {default}",
            Source.ASSUMED,
        )
