"""Dry runs, in which every call is checked and allocates memory, but computes nothing.

The host reads some integers back, such as each expert's token count, and sizes later calls by them.
So operators on small integer tensors still run. The integer results of any other operator are zero,
or come from `Operator.dry_run_results`.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

_MAX_ELEMENTS = 2**22
_INTEGERS = torch.bool, torch.uint8, torch.int32, torch.int64  # int8 is for weights and activations


def is_bookkeeping(*values: Any) -> bool:
    return all(is_integer(x) and x.numel() <= _MAX_ELEMENTS for x in _tensors(values))


def is_integer(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype in _INTEGERS


def has_integers(*values: Any) -> bool:
    return any(map(is_integer, _tensors(values)))


def _tensors(values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)
