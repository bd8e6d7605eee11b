"""Quantizing activations to int8, alone or fused with a norm."""

import torch
from torch import Tensor

from vllm_cann.hardware import Chip
from vllm_cann.simulator.chips import A2_A3, A2_A3_310P
from vllm_cann.simulator.errors import Source, require
from vllm_cann.simulator.operators.base import Call, Operator, Results
from vllm_cann.simulator.operators.layers import normalize
from vllm_cann.simulator.operators.limits import (
    FLOATS,
    HALF_FLOATS,
    dtype_from_code,
    given,
    refuse_unmodelled,
    require_one_type,
    require_shape,
    require_shape_among,
)


def to_int8(values: Tensor) -> Tensor:
    """Round half to even and saturate. NaN becomes 0."""
    return values.nan_to_num(0).round().clamp(-128, 127).to(torch.int8)


def quantize_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """Quantize each row so that its largest magnitude is 127. A row of zeros gets the scale 0."""
    x = x.float()
    scales = x.abs().amax(-1, keepdim=True) / 127
    return to_int8(x / scales), scales


def _quantize(x: Tensor, scales: Tensor, zero_points: Tensor | None, divides: bool) -> Tensor:
    scaled = x.float() / scales.float() if divides else x.float() * scales.float()
    return to_int8(scaled if zero_points is None else scaled + zero_points.float())


def _require_int8_result(call: Call, name: str) -> None:
    require(
        dtype_from_code(getattr(call, name)) in (None, torch.int8),
        f"{name} must be int8; other results are not modelled",
        Source.ASSUMED,
    )


def _require_divisors(call: Call, name: str) -> None:
    require(getattr(call, name).all(), f"{name} divides, and must not hold 0", Source.DOCS)


class Quantize(Operator, name="npu::npu_quantize", chips=A2_A3_310P):
    """Static quantization. `div_mode` picks a kernel that divides or multiplies by the scales."""

    def check(self, call: Call, chip: Chip) -> None:
        x = call.input
        require(
            dtype_from_code(call.dtype) in (torch.qint8, torch.int8),
            "dtype must be qint8; other results are not modelled",
            Source.ASSUMED,
        )
        require_one_type(call, ("input",), FLOATS, Source.DOCS)
        require(1 <= x.dim() <= 8, "the input must have 1 to 8 dimensions", Source.CANN)
        require(call.axis in (-1, x.dim() - 1), "only the last axis is modelled", Source.ASSUMED)
        shapes = [(1,), (x.shape[-1],)]
        if call.div_mode:
            self._check_dividing_types(call)
        else:
            require_one_type(call, given(call, "input scales zero_points"), FLOATS, Source.CANN)
            shapes += [(1,) * (x.dim() - 1) + shape for shape in shapes]
        require_shape_among(call, "scales", shapes, Source.CANN)
        if call.zero_points is not None:
            require_shape(call, "zero_points", call.scales.shape, Source.CANN)

    @staticmethod
    def _check_dividing_types(call: Call) -> None:
        # torch_npu's documentation asks for float32 scales, and CANN's for the input's type.
        require_one_type(call, ("scales",), (torch.float32, call.input.dtype), Source.CANN)
        if call.zero_points is not None:
            types: tuple[torch.dtype, ...] = (torch.int8, torch.uint8, torch.int32)
            if call.scales.dtype == torch.bfloat16:
                types += (torch.bfloat16,)
            require_one_type(call, ("zero_points",), types, Source.CANN)

    def compute(self, call: Call, chip: Chip) -> Results:
        return _quantize(call.input, call.scales, call.zero_points, call.div_mode)


class DynamicQuant(Operator, name="npu::npu_dynamic_quant", chips=A2_A3_310P):
    """Per-token quantization.

    torch_npu's documentation leaves out the 310P. CANN's includes it, and vllm-ascend calls it
    there.
    """

    def check(self, call: Call, chip: Chip) -> None:
        x = call.input
        refuse_unmodelled(call, {"group_index": None, "quant_mode": "pertoken", "dst_type_max": 0})
        _require_int8_result(call, "dst_type")
        require_one_type(call, given(call, "input smooth_scales"), HALF_FLOATS, Source.DOCS)
        require(x.dim() > 1, "the input must have at least 2 dimensions", Source.DOCS)
        if chip.name == "310p":
            require(call.smooth_scales is None, "smooth_scales would be ignored", Source.CANN)
            require(
                x.shape[-1] % 32 == 0,
                f"the last dimension must be a multiple of 32, not {x.shape[-1]}",
                Source.CANN,
            )
        if call.smooth_scales is not None:
            require_shape(call, "smooth_scales", x.shape[-1:], Source.DOCS)

    def compute(self, call: Call, chip: Chip) -> Results:
        smoothing = 1 if call.smooth_scales is None else call.smooth_scales
        return quantize_rows(call.input.float() * smoothing)


def _check_norm(call: Call, inputs: str, min_ndim: int) -> None:
    """Check a norm over the last dimension of the sum of `inputs`."""
    first, *others = inputs.split()
    x = getattr(call, first)
    require_one_type(call, given(call, f"{inputs} gamma beta"), HALF_FLOATS, Source.DOCS)
    require(min_ndim <= x.dim() <= 8, f"{first} must have {min_ndim} to 8 dimensions", Source.DOCS)
    require(x.numel(), f"{first} must not be empty", Source.DOCS)
    for name in others:
        require_shape(call, name, x.shape, Source.CANN)
    for name in given(call, "gamma beta"):
        require_shape(call, name, x.shape[-1:], Source.DOCS)


def _normed(call: Call, x: Tensor) -> Tensor:
    normed, _ = normalize(x, call.gamma, call.epsilon)
    return normed if call.beta is None else normed + call.beta.float()


class AddRmsNormQuant(
    Operator, name="npu::npu_add_rms_norm_quant", chips=A2_A3.known_from(Source.PRACTICE)
):
    """A fused add, norm and static quantization.

    The documentation lists the 310P too, but not for the kernel version that torch_npu calls.
    """

    def check(self, call: Call, chip: Chip) -> None:
        refuse_unmodelled(call, {"scales2": None, "zero_points2": None, "axis": -1})
        _require_int8_result(call, "dst_type")
        _check_norm(call, "x1 x2", min_ndim=1)
        types = {"scales1": torch.float32, "zero_points1": torch.int32}
        for name in given(call, "scales1 zero_points1"):
            wanted = types[name] if call.x1.dtype == torch.float16 else torch.bfloat16
            require_one_type(call, (name,), (wanted,), Source.CANN)
            require_shape(call, name, call.gamma.shape, Source.DOCS)

    def check_values(self, call: Call, chip: Chip) -> None:
        if call.div_mode:
            _require_divisors(call, "scales1")

    def compute(self, call: Call, chip: Chip) -> Results:
        total = call.x1.float() + call.x2.float()
        quantized = _quantize(_normed(call, total), call.scales1, call.zero_points1, call.div_mode)
        return quantized, None, total


class AddRmsNormDynamicQuant(Operator, name="npu::npu_add_rms_norm_dynamic_quant", chips=A2_A3):
    def check(self, call: Call, chip: Chip) -> None:
        refuse_unmodelled(call, {"smooth_scale1": None, "smooth_scale2": None})
        _require_int8_result(call, "y_dtype")
        require(
            call.output_mask is None or list(call.output_mask) == [True, False],
            "output_mask must be None or [True, False]; the second result is not modelled",
            Source.ASSUMED,
        )
        _check_norm(call, "x1 x2", min_ndim=2)

    def compute(self, call: Call, chip: Chip) -> Results:
        total = call.x1.float() + call.x2.float()
        quantized, scales = quantize_rows(_normed(call, total))
        return quantized, None, total, scales, None
