"""The compressed causal masks that attention operators take."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

SIDE = 2048


class CausalMask:
    """A square matrix with one of `masked_values` above the diagonal and 0 elsewhere.

    Kernels slice the mask for any position out of this matrix, so other contents give garbage.
    """

    def __init__(
        self, masked_values: tuple[float, ...], tiled: bool = False, side: int = SIDE
    ) -> None:
        self._masked_values = masked_values
        self._side = side
        self._tiled = tiled  # stored as [columns / 16, rows, 16]
        self._last_match: NDArray[np.int64] = np.empty(0, np.int64)

    def matches(self, mask: Tensor) -> bool:
        # Every layer passes the same mask, and bits are much quicker to compare than float16.
        bits = mask.contiguous().view(torch.uint8).numpy().reshape(-1).view(np.int64)
        if np.array_equal(bits, self._last_match):
            return True
        square = mask.reshape(-1, self._side, 16).transpose(0, 1) if self._tiled else mask
        square = square.reshape(self._side, self._side).float()
        if any(
            square.equal(torch.full_like(square, value).triu_(1)) for value in self._masked_values
        ):
            self._last_match = bits.copy()
            return True
        return False
