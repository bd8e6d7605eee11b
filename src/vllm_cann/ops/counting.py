"""Counting on the device."""

import torch
from torch import Tensor


def count_true(mask: Tensor) -> Tensor:
    """The number of true elements in each row, as int32. A row has at most 2**24 elements."""
    if mask.is_cpu:
        return mask.sum(-1, dtype=torch.int32)
    return mask.sum(-1, dtype=torch.float32).int()  # the 310P sums int32 only on its AI CPU
