"""A dry run: every call is checked and takes its memory, but that memory is never written.

The host does read some integers back, such as how many tokens each expert got, and sizes later
calls by them. So work on small integers alone is still done. Any other operator's integer results
are zero, or what its `sketch` gives.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

_MOST_ELEMENTS = 2**22
_INTEGERS = torch.bool, torch.uint8, torch.int32, torch.int64  # int8 is for weights and activations


def is_bookkeeping(*values: Any) -> bool:
    return all(is_integer(x) and x.numel() <= _MOST_ELEMENTS for x in _tensors(values))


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
