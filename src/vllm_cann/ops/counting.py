"""Counting on the device."""

import torch
from torch import Tensor


def count_true(mask: Tensor) -> Tensor:
    """The number of true elements in each row, as int32. A row has at most 2**24 elements.

    It sums in float32, because the 310P sends a sum of booleans to an integer to its AI CPU.
    """
    return mask.sum(-1, dtype=torch.float32).int()
