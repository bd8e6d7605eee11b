"""Quantized weights and activations, in the form that every back end receives.

A `QuantSpec` gives a tensor's element type and says which elements share a scale. A layer has one
spec for its weight and one for its input. A back end lists the pairs that it can multiply in a
`KernelTable`.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Generic, Literal, NamedTuple, TypeVar

import torch
from torch import Tensor

from vllm_cann.ops.types import UnsupportedError

GROUP = 32  # the number of inputs that share a scale is a multiple of this, or all of them

# Special sides of a scale block
ALL = -1  # the whole dimension
ANY = 0  # any multiple of `GROUP`

QuantDtype = Literal["int8", "int4", "lut4", "fp8_e4m3", "fp4_e2m1"]
BITS: dict[QuantDtype, int] = {"int8": 8, "int4": 4, "lut4": 4, "fp8_e4m3": 8, "fp4_e2m1": 4}
# What lut4's codes from -8 to 7 stand for. Lloyd's algorithm fitted these to groups of Gaussian
# weights, each with its searched scale. The value nearest to zero was then made zero.
LUT4_VALUES = -127, -100, -79, -62, -48, -35, -23, -11, 0, 11, 23, 35, 48, 63, 82, 106
_E2M1_MAGNITUDES = 0, 0.5, 1, 1.5, 2, 3, 4, 6  # by a code's low three bits; the fourth is the sign


class QuantSpec(NamedTuple):
    """How a matrix is quantized, like vLLM's `QuantKey`. A row is an output channel or a token."""

    dtype: QuantDtype
    # The rows and columns that share a scale: (1, ALL) per channel or token, (ALL, ALL) per tensor,
    # (128, 128) for DeepSeek's FP8, (1, 32) for MX. Blocks at the edges may be smaller.
    block: tuple[int, int] = (1, ALL)
    scale_dtype: Literal["float32", "e8m0"] = "float32"  # an e8m0 scale is a power of two
    is_static: bool = True  # False if the scales are computed from each input at run time

    @property
    def bits(self) -> int:
        return BITS[self.dtype]

    @property
    def is_grouped(self) -> bool:
        """Whether a row has several scales."""
        return self.block[1] != ALL

    def block_in(self, matrix: Tensor) -> tuple[int, int]:
        """The block's rows and columns in this matrix, with `ALL` resolved."""
        rows, columns = self.block
        return (
            max(1, matrix.shape[0]) if rows == ALL else rows,
            matrix.shape[1] if columns == ALL else columns,
        )


# Weights. The grouped specs are keys of kernel tables: a real weight has its group size.
INT8_PER_CHANNEL = QuantSpec("int8")
INT8_PER_GROUP = QuantSpec("int8", (1, ANY))
INT4_PER_CHANNEL = QuantSpec("int4")
INT4_PER_GROUP = QuantSpec("int4", (1, ANY))
LUT4_PER_CHANNEL = QuantSpec("lut4")
LUT4_PER_GROUP = QuantSpec("lut4", (1, ANY))
FP4_PER_CHANNEL = QuantSpec("fp4_e2m1")
FP4_PER_GROUP = QuantSpec("fp4_e2m1", (1, ANY))  # MXFP4, once its scales are float32

# Activations
INT8_STATIC = QuantSpec("int8", (ALL, ALL))  # a calibrated scale and offset, which may clip
INT8_PER_TOKEN = QuantSpec("int8", is_static=False)
# The back end chooses: per token, or in groups, where an outlier costs less precision.
INT8_DYNAMIC = QuantSpec("int8", (1, ANY), is_static=False)


@dataclass(frozen=True)
class QuantizedWeight:
    """A linear layer's weight on the host. The matrix is (values - offsets) * scales.

    A slice of the inputs or outputs that is cut at block edges is a valid layer too.
    """

    # [outputs, inputs], one element to a byte: int8 for both integer types and for lut4's codes,
    # float8_e4m3fn for FP8, and codes from 0 to 15 for FP4
    values: Tensor
    scales: Tensor  # one for each block: float32, or float8_e8m0fnu
    spec: QuantSpec
    input_spec: QuantSpec | None  # None if activations stay floats
    bias: Tensor | None = None  # float32 [outputs]
    # Zero points, shaped like `scales`. With int8 weights, they need float activations.
    offsets: Tensor | None = None
    input_scale: float = 1.0  # for a static `input_spec`
    input_offset: int = 0
    # int32: the input that each column of `values` multiplies, if they are not in order. Each input
    # occurs once, and -1 marks a column that is padding.
    input_order: Tensor | None = None

    @property
    def inputs(self) -> int:
        order = self.input_order
        return self.values.shape[1] if order is None else int(order.max()) + 1

    @property
    def group_size(self) -> int:
        """The number of inputs that share a scale."""
        return self.spec.block_in(self.values)[1]

    def dequantize(self) -> Tensor:
        """The float32 matrix, with a column for each input in order."""
        rows, columns = self.spec.block_in(self.values)
        outputs, inputs = self.values.shape

        def per_element(per_block: Tensor) -> Tensor:
            per_row = per_block.float().repeat_interleave(rows, 0)[:outputs]
            return per_row.repeat_interleave(columns, 1)[:, :inputs]

        if self.spec.dtype == "fp4_e2m1":
            magnitudes = torch.tensor(_E2M1_MAGNITUDES, dtype=torch.float32)
            matrix = torch.cat([magnitudes, -magnitudes])[self.values.long()]
        elif self.spec.dtype == "lut4":
            matrix = torch.tensor(LUT4_VALUES, dtype=torch.float32)[self.values.long() + 8]
        else:
            matrix = self.values.float()
        if self.offsets is not None:
            matrix = matrix - per_element(self.offsets)
        return self.by_input(matrix * per_element(self.scales))

    def by_input(self, matrix: Tensor) -> Tensor:
        """The columns of a matrix like `values`, in the order of the inputs and without padding."""
        if self.input_order is None:
            return matrix
        columns = self.input_order.argsort()[-self.inputs :]
        return matrix.index_select(1, columns.to(matrix.device))

    def fp4_as_int8(self) -> "QuantizedWeight":
        """The same matrix with int8 values, for an FP4 weight with float32 scales."""
        spec = self.spec._replace(dtype="int8")
        return replace(self, values=doubled_fp4(self.values), scales=self.scales / 2, spec=spec)

    def offset_correction(self) -> Tensor:
        """The term to add to each output's integer sum to cancel the input's offset."""
        return -self.input_offset * self.values.sum(1, dtype=torch.int32)


def doubled_fp4(codes: Tensor) -> Tensor:
    """Twice the value of each FP4 code, which is a whole number, as int8."""
    codes = codes.view(torch.int8)
    low = codes & 7
    magnitudes = low + (low - 4).relu_() + (low == 7).view(torch.int8) * 2
    return magnitudes.where(codes < 8, -magnitudes)


def row_spec(dtype: QuantDtype, values: Tensor, scales: Tensor) -> QuantSpec:
    """The spec of a weight whose float32 scales are [outputs, groups]."""
    groups = scales.shape[1]
    return QuantSpec(dtype, (1, ALL if groups == 1 else values.shape[1] // groups))


class QuantizedActivation(NamedTuple):
    """A layer's input that an earlier operator has already quantized to the layer's input spec."""

    values: Tensor
    scales: Tensor | None  # None if the spec is static


class QuantizedLinear(ABC):
    """A `QuantizedWeight`, or one for each expert, packed into a back end's own layout."""

    # How the kernel quantizes its input. For a dynamic spec this may differ from the weight's:
    # `INT8_DYNAMIC` may become `INT8_PER_TOKEN`, and a weight-only kernel has None.
    input_spec: QuantSpec | None

    @property
    @abstractmethod
    def tensors(self) -> dict[str, Tensor]:
        """Every tensor that it holds, each once. A weight reload overwrites them in place."""

    @property
    def constants(self) -> tuple[object, ...]:
        """What a captured graph records of it by value. A weight reload must not change these."""
        return ()

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())


class QuantSupport(Enum):
    """What a back end can do with a pair of weight and input specs."""

    NATIVE = auto()  # a kernel multiplies quantized weights with inputs as specified
    WEIGHT_ONLY = auto()  # the weights stay quantized, but the activations stay floats
    CONVERT = auto()  # no kernel; the loader serves such weights by dequantizing them to floats
    REFUSE = auto()


Kernel = TypeVar("Kernel")
SpecPair = tuple[QuantSpec, QuantSpec | None]  # of a weight and of its input


class KernelTable(Generic[Kernel]):
    """A device's quantized kernels, by weight spec and input spec.

    If a dynamic input spec has no entry, the weight's entry for float activations is used.
    """

    def __init__(
        self, device: str, kernels: Mapping[SpecPair, Kernel], operands: str = "weights"
    ) -> None:
        """`device` and `operands` are words for errors."""
        self._device = device
        self._kernels = kernels
        self._operands = operands

    def support(self, weight: QuantSpec, inputs: QuantSpec | None) -> QuantSupport:
        if key := self._find(weight, inputs):
            return QuantSupport.NATIVE if key[1] == inputs else QuantSupport.WEIGHT_ONLY
        is_plain_fp8 = weight.dtype == "fp8_e4m3" and weight.scale_dtype == "float32"
        return QuantSupport.CONVERT if is_plain_fp8 else QuantSupport.REFUSE

    def select(self, weight: QuantSpec, inputs: QuantSpec | None) -> Kernel:
        """Raises `UnsupportedError` unless the support is NATIVE or WEIGHT_ONLY."""
        if key := self._find(weight, inputs):
            return self._kernels[key]
        same_dtype = [spec for spec, _ in self._kernels if spec.dtype == weight.dtype]
        if not same_dtype:
            name = f"{weight.bits}-bit" if weight.dtype.startswith("int") else weight.dtype
            absent = f"{name} weights"
        elif weight.is_grouped and not any(spec.is_grouped for spec in same_dtype):
            absent = f"{self._operands} that are scaled in groups"
        elif inputs is None and weight.block == (1, ALL):
            absent = f"{weight.dtype} {self._operands} with float activations"
        else:
            absent = f"kernel for {self._operands} of {weight} with inputs of {inputs or 'floats'}"
        raise UnsupportedError(f"{self._device} has no {absent}")

    def _find(self, weight: QuantSpec, inputs: QuantSpec | None) -> SpecPair | None:
        rows, columns = weight.block
        weights = [weight]
        if columns > 0 and columns % GROUP == 0:
            weights.append(weight._replace(block=(rows, ANY)))
        choices = [inputs] if inputs is None or inputs.is_static else [inputs, None]
        keys = ((spec, choice) for choice in choices for spec in weights)
        return next((key for key in keys if key in self._kernels), None)


def fake_quantize(x: Tensor, spec: QuantSpec) -> Tensor:
    """Quantize each row of x by a dynamic spec, and dequantize it to float32 again.

    This defines dynamic quantization for the reference back end.
    """
    size = x.shape[-1]
    width = size if spec.block[1] in (ALL, ANY) else spec.block[1]
    blocks = torch.nn.functional.pad(x.float(), (0, -size % width)).unflatten(-1, (-1, width))
    largest = blocks.abs().amax(-1, keepdim=True).clamp(1e-30)
    limit = {"int8": 127, "int4": 7, "fp8_e4m3": 448, "fp4_e2m1": 6}[spec.dtype]
    if spec.scale_dtype == "e8m0":  # the MX rule: align the two exponents, and saturate
        scales = 2.0 ** (largest.frexp().exponent - limit.bit_length()).float()
    else:
        scales = largest / limit
    elements = (blocks / scales).clamp(-limit, limit)
    if spec.dtype == "fp8_e4m3":
        elements = elements.to(torch.float8_e4m3fn).float()
    elif spec.dtype == "fp4_e2m1":  # its values are 0.5 apart below 2, 1 below 4, and then 2
        spacing = 2.0 ** (elements.frexp().exponent.clamp(min=1) - 2).float()
        elements = (elements / spacing).round() * spacing
    else:
        elements = elements.round()
    dequantized: Tensor = (elements * scales).flatten(-2)
    return dequantized[..., :size]
