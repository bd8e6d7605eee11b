"""Integer weights as every back end is handed them, whatever checkpoint they came from."""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

GROUP = 32  # every group of weights that shares a scale is a multiple of this


class ActivationQuant(IntEnum):
    """How a layer's input becomes 8-bit integers."""

    NONE = 0
    STATIC = 1  # by a calibrated scale and offset, which clips what lies outside their range
    PER_TOKEN = 2  # each token by its largest magnitude
    FINE = 3  # the back end's choice: per token, or in groups, so that outliers spoil less


@dataclass(frozen=True)
class QuantizedWeight:
    """A linear layer on the host. Its matrix is (values - offsets) * scales.

    Nothing in it depends on a whole row, so a slice of its inputs or outputs is a valid layer.
    """

    values: Tensor  # int8 [outputs, inputs]
    scales: Tensor  # float32 [outputs, groups]; 8 bits have one group, unless `rounding` is NONE
    bits: int  # 8, or 4 if `rounding` is PER_TOKEN or FINE
    activation_quant: ActivationQuant
    bias: Tensor | None = None  # float32 [outputs]
    offsets: Tensor | None = None  # whole numbers, like `scales`, only if `rounding` is NONE
    input_scale: float = 1.0  # these two if it is STATIC
    input_offset: int = 0

    @property
    def group_size(self) -> int:
        return self.values.shape[1] // self.scales.shape[1]

    def offset_correction(self) -> Tensor:
        """What to add to each output's integer product, to take the input's offset out of it."""
        return -self.input_offset * self.values.sum(1, dtype=torch.int32)


class QuantizedLinear(Protocol):
    """An `QuantizedWeight` in a back end's own layout."""

    @property
    def nbytes(self) -> int: ...

    @property
    def activation_quant(self) -> ActivationQuant:
        """What was asked for; or PER_TOKEN for FINE; or NONE for either, if the device must."""


class QuantizedActivation(NamedTuple):
    """A layer's input that an earlier operator has rounded already."""

    values: Tensor  # int8
    scales: Tensor | None  # of each token, unless the rounding is static
