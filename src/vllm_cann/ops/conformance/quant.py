"""Cases for quantized linear layers."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from vllm_cann.ops.conformance.trial import Trial, assert_equal, assert_unrounded, guarded, require
from vllm_cann.ops.interface import Backend
from vllm_cann.ops.quant import (
    BITS,
    GROUP,
    INT8_DYNAMIC,
    INT8_PER_TOKEN,
    INT8_STATIC,
    QuantDtype,
    QuantizedWeight,
    QuantSpec,
    QuantSupport,
    row_spec,
)


@dataclass(frozen=True)
class QuantScheme:
    """A quantization scheme, from which a case draws random weights."""

    dtype: QuantDtype
    input_spec: QuantSpec | None
    group_size: int | None = None
    has_offsets: bool = False
    is_scattered: bool = False  # the inputs are in a random order, with a group's worth of padding

    @property
    def bits(self) -> int:
        return BITS[self.dtype]

    def weight(self, trial: Trial, columns: int, depth: int) -> QuantizedWeight:
        """A random weight. Its scales are exact in every float type, to allow a close check."""
        half = 2 ** (self.bits - 1)
        order = None
        if self.is_scattered and self.group_size:
            order = torch.randperm(depth + self.group_size, generator=trial.generator)
            order = (order - self.group_size).clamp(min=-1).int()
            depth = len(order)
        shape = columns, depth // (self.group_size or depth)

        def integers(low: int, high: int, *size: int) -> Tensor:
            return torch.randint(low, high, size, generator=trial.generator)

        value_bits = 8 if self.dtype == "lut4" else self.bits
        unit = 2.0 ** -(depth.bit_length() // 2 + value_bits + 3)
        scales = 2.0 ** integers(0, 3, *shape) * integers(4, 8, columns, 1) * unit
        is_static = self.input_spec == INT8_STATIC
        input_scale, input_offset = (2**-6, -19) if is_static else (1.0, 0)
        values = integers(-half, half, columns, depth).to(torch.int8)
        return QuantizedWeight(
            values + half if self.dtype == "fp4_e2m1" else values,
            scales,
            row_spec(self.dtype, values, scales),
            self.input_spec,
            bias=integers(-4000, 4000, columns) * scales[:, 0] * 2.0 ** (value_bits - 14),
            offsets=integers(-9, 9, *shape).float() if self.has_offsets else None,
            input_scale=input_scale,
            input_offset=input_offset,
            input_order=order,
        )


def _assert_matches(
    trial: Trial, weight: QuantizedWeight, x: Tensor, row_counts: list[int]
) -> None:
    ops = trial.backend
    reference = trial.reference
    packed = ops.pack_quantized(weight, trial.dtype)
    inputs = guarded(ops, x)
    allowed = {weight.input_spec}
    if weight.input_spec in (INT8_PER_TOKEN, INT8_DYNAMIC):
        allowed |= {INT8_PER_TOKEN, None}
    require(packed.input_spec in allowed, f"the layer quantizes its input to {packed.input_spec}")
    support = ops.quant_support(weight.spec, weight.input_spec)
    # A kernel's limits on shape may leave a native layer with float activations, too.
    is_weight_only = support is QuantSupport.WEIGHT_ONLY and packed.input_spec is None
    require(support is QuantSupport.NATIVE or is_weight_only, f"quant_support says {support.name}")

    def expected(input_spec: QuantSpec | None) -> Tensor:
        plain = reference.pack_quantized(replace(weight, input_spec=input_spec), trial.dtype)
        return reference.quantized_linear(x, plain, torch.float32)

    results = [ops.quantized_linear(inputs[:count], packed) for count in row_counts]
    full = ops.quantized_linear(inputs[None], packed, torch.float32)[0].cpu()
    if packed.input_spec == INT8_DYNAMIC:
        wanted = full
        exact = expected(None)
        per_token = (expected(INT8_PER_TOKEN) - exact).norm()
        require(
            (full - exact).norm() <= per_token,
            "dynamic quantization is less exact than per-token quantization",
        )
    else:
        wanted = expected(packed.input_spec)
        trial.assert_close(full, wanted, roundings=2)
    trial.assert_close(
        results, [wanted[:count].to(trial.dtype) for count in row_counts], roundings=2
    )


def linear(scheme: QuantScheme, trial: Trial) -> None:
    for columns, depth, row_counts in (
        (1100, 384, [1, 2, 3, 4, 5, 6, 7, 8, 9, 21]),
        (40, 192, [131, 1030]),
        (37, 192 if scheme.group_size else 198, [1, 9]),
    ):
        x = trial.random(max(row_counts), depth, scale=0.5)
        x[:, 5] += 8  # an outlier, as models have; a static range clips it
        x[-1] = 0
        weight = scheme.weight(trial, columns, depth)
        _assert_matches(
            trial, replace(weight, bias=None) if columns == 40 else weight, x, row_counts
        )


def extremes(scheme: QuantScheme, trial: Trial) -> None:
    """Rows of the largest weights meet rows of the largest activations: no sum may saturate."""
    half = 2 ** (scheme.bits - 1)
    weight = scheme.weight(trial, 16, 192)
    weight.values[0::2] = 15 if scheme.dtype == "fp4_e2m1" else -half
    weight.values[1::2] = half - 1
    x = torch.zeros(64, 192)
    for row in range(32):  # row + 1 large values in each group, of one sign
        x.view(2, 32, -1, 32)[:, row, :, : row + 1] = torch.tensor([3.0, -3.0]).view(2, 1, 1)
    ops = trial.backend
    packed = ops.pack_quantized(weight, trial.dtype)
    result = ops.quantized_linear(x.to(ops.device, trial.dtype), packed, torch.float32)
    exact = trial.reference.quantized_linear(x, trial.reference.pack_quantized(weight, x.dtype))
    torch.testing.assert_close(result.cpu(), exact, rtol=0.05, atol=0.05)


def huge_vocabulary(scheme: QuantScheme, trial: Trial) -> None:
    _assert_matches(trial, scheme.weight(trial, 66000, 64), trial.random(2, 64), [2])


def head(scheme: QuantScheme, columns: int, depth: int, trial: Trial) -> None:
    """The inputs are exact under every input spec, so only the result's rounding shows."""
    ops = trial.backend
    reference = trial.reference
    weight = scheme.weight(trial, columns, depth)
    steps = torch.randint(-100, 100, (19, depth), generator=trial.generator)
    steps[:, ::GROUP] = 127
    if scheme.input_spec == INT8_STATIC:
        steps[:, 1:3] = torch.tensor([-200, 200])  # which its range clips
    x = (steps * 2**-6).to(trial.dtype)
    packed = ops.pack_quantized_head(weight, trial.dtype)
    plain = reference.pack_quantized(weight, trial.dtype)
    expected = reference.quantized_linear(x, plain, torch.float32)
    for count in 1, len(x):
        logits = ops.quantized_linear(guarded(ops, x)[:count], packed, torch.float32)
        assert_unrounded(logits, expected[:count])


def after_norm(scheme: QuantScheme, trial: Trial) -> None:
    """A fused norm and quantization. It skips a rounding, so an integer may differ by one."""
    weight = scheme.weight(trial, 48, 256)
    x = trial.random(5, 256)
    residual = trial.random(5, 256)
    gain = trial.random(256, scale=0.1) + 0.5
    bias = trial.random(256, scale=0.3)

    def compute(ops: Backend) -> tuple[Tensor, ...]:
        packed = ops.pack_quantized(weight, trial.dtype)
        results: list[Tensor] = []
        inputs = [tensor.to(ops.device) for tensor in (x, residual, gain)]
        for shift in (None, bias.to(ops.device)):
            normed, total = ops.add_rms_norm_quant(
                packed, inputs[0], inputs[1], inputs[2], shift, 0.1
            )
            results += ops.quantized_linear(normed, packed).cpu(), total.cpu()
        return tuple(results)

    torch.testing.assert_close(
        compute(trial.backend), compute(trial.reference), rtol=0.02, atol=0.03
    )


def reload(scheme: QuantScheme, is_head: bool, trial: Trial) -> None:
    """`tensors` is complete: copying them from another packed layer gives that layer's results."""
    ops = trial.backend
    pack = ops.pack_quantized_head if is_head else ops.pack_quantized
    old, new = (pack(scheme.weight(trial, 64, 192), trial.dtype) for _ in range(2))
    require(old.constants == new.constants, "the constants depend on the weight's values")
    for name, target in old.tensors.items():
        if target.dim() == 2 and not target.is_contiguous():  # NZ is copied only as stored
            target.T.copy_(new.tensors[name].T)
        else:
            target.copy_(new.tensors[name])
    x = trial.random(3, 192).to(ops.device)
    assert_equal(ops.quantized_linear(x, old), ops.quantized_linear(x, new))


def _exact_inputs(trial: Trial, rows: int, depth: int) -> Tensor:
    """Inputs that no dynamic quantization rounds: each group has one value, of one magnitude."""
    places = torch.randint(GROUP, (rows, depth // GROUP), generator=trial.generator)
    signs = torch.randint(2, (*places.shape, 1), generator=trial.generator) * 2 - 1
    return (one_hot(places, GROUP) * signs).flatten(1).to(trial.dtype)


def lut4_values(trial: Trial) -> None:
    """Each code stands for exactly its value, in a linear layer and in experts."""
    ops = trial.backend
    counts = torch.tensor([1, 0, 70])
    for depth in 32, 288:
        weights = [replace(KINDS["lut4"].weight(trial, 37, depth), bias=None) for _ in counts]
        x = _exact_inputs(trial, 71, depth)
        first, _, last = (x.float() @ weight.dequantize().T for weight in weights)
        packed = ops.pack_quantized(weights[0], trial.dtype)
        for count in 1, len(x):
            result = ops.quantized_linear(guarded(ops, x)[:count], packed, torch.float32)
            assert_unrounded(result, first[:count])
        experts = ops.moe.pack_quantized(weights, trial.dtype)
        result = ops.moe.multiply(guarded(ops, x), experts, counts.to(ops.device))
        trial.assert_close(result, torch.cat([first[:1], last[1:]]).to(trial.dtype), roundings=2)


def lut4_search(rows: int, depth: int, trial: Trial) -> None:
    """Trials may tie, so each group's error is compared with the reference's, and not its codes."""
    weight = trial.random(rows, depth, scale=0.05)
    weight[0, :GROUP] = 0
    weight[-1, -1] = 40
    importance = 30 ** torch.rand(depth, generator=trial.generator)

    def by_group(differences: Tensor) -> Tensor:
        return (differences.square() * importance).view(-1, GROUP).sum(1)

    def errors(ops: Backend) -> Tensor:
        codes, scales = ops.quantize_lut4(weight, importance)
        quantized = QuantizedWeight(codes, scales, row_spec("lut4", codes, scales), None)
        return by_group(quantized.dequantize() - weight)

    energy = by_group(weight.float()).clamp(1e-30)
    actual = errors(trial.backend) / energy
    torch.testing.assert_close(actual, errors(trial.reference) / energy, rtol=0.1, atol=1e-6)
    require(actual.mean() < 0.01, f"rounding loses {actual.mean():.1%} of the weights' energy")


def _decode(codes: Tensor, spec: QuantSpec) -> Tensor:
    """The values of FP8 or FP4 codes, computed from their sign, exponent and mantissa bits."""
    mantissa_bits, bias = (3, 7) if spec.dtype == "fp8_e4m3" else (1, 1)
    sign_bit = 1 << (spec.bits - 1)
    exponent = codes % sign_bit >> mantissa_bits
    significand = codes % (1 << mantissa_bits) / (1 << mantissa_bits) + (exponent > 0)
    magnitude = significand * 2.0 ** (exponent.clamp(min=1) - bias)
    return torch.where(codes >= sign_bit, -magnitude, magnitude)


def float_blocks(spec: QuantSpec, input_spec: QuantSpec | None, trial: Trial) -> None:
    """FP8 or FP4 with a scale for each block, and smaller blocks at the edges.

    The expected result is built from the elements' bits, without the reference.
    """

    def draw(spec: QuantSpec, rows: int, columns: int) -> tuple[Tensor, Tensor, Tensor]:
        """Codes, scales, and the matrix that they stand for."""
        height, width = spec.block
        largest = 126 if spec.dtype == "fp8_e4m3" else 7  # the largest finite value's code
        codes = torch.randint(largest + 1, (rows, columns), generator=trial.generator)
        codes[:, ::width] = largest  # so that dynamic quantization finds the same scales
        codes += torch.randint(2, codes.shape, generator=trial.generator) << (spec.bits - 1)
        blocks = -(-rows // height), -(-columns // width)
        scales = 2.0 ** (torch.randint(4, blocks, generator=trial.generator) - 3 * spec.bits // 2)
        own_scale = scales[torch.arange(rows)[:, None] // height, torch.arange(columns) // width]
        return codes, scales, _decode(codes, spec) * own_scale

    ops = trial.backend
    codes, scales, matrix = draw(spec, 200, 304)
    values = codes.to(torch.uint8)
    weight = QuantizedWeight(
        values.view(torch.float8_e4m3fn) if spec.dtype == "fp8_e4m3" else values,
        scales.to(torch.float8_e8m0fnu) if spec.scale_dtype == "e8m0" else scales,
        spec,
        input_spec,
    )
    if input_spec is None:
        x = trial.random(5, 304)
        exact = x.float()
    else:  # inputs lie 2% off the grid, except each block's largest, and must snap back to it
        exact = draw(input_spec, 5, 304)[2]
        is_largest = torch.arange(304) % input_spec.block[1] == 0
        x = torch.where(is_largest, exact, exact * 0.98).to(trial.dtype)
    packed = ops.pack_quantized(weight, trial.dtype)
    support = ops.quant_support(spec, input_spec)
    require(support is QuantSupport.NATIVE, f"quant_support says {support.name}")
    result = ops.quantized_linear(guarded(ops, x), packed, torch.float32)
    assert_unrounded(result, (exact.double() @ matrix.double().T).float())


KINDS = {
    "w8a8-static": QuantScheme("int8", INT8_STATIC),
    "w8a8": QuantScheme("int8", INT8_PER_TOKEN),
    "w8a8-fine": QuantScheme("int8", INT8_DYNAMIC),
    "w8a16": QuantScheme("int8", None),
    "w8a16-offsets": QuantScheme("int8", None, has_offsets=True),
    "w8a16-groups": QuantScheme("int8", None, 64, has_offsets=True),
    "w4a8": QuantScheme("int4", INT8_PER_TOKEN),
    "w4a8-groups": QuantScheme("int4", INT8_PER_TOKEN, 96),
    "w4a8-fine": QuantScheme("int4", INT8_DYNAMIC, 32),
    "lut4": QuantScheme("lut4", INT8_DYNAMIC, 32),
    "w4a8-offsets": QuantScheme("int4", INT8_PER_TOKEN, 64, has_offsets=True, is_scattered=True),
    "w4a16": QuantScheme("int4", None, 32, has_offsets=True, is_scattered=True),
    "fp4": QuantScheme("fp4_e2m1", INT8_DYNAMIC, 32),
    "fp4-floats": QuantScheme("fp4_e2m1", None, 32),
}
_QUANTIZED_INPUTS = [name for name, scheme in KINDS.items() if scheme.input_spec is not None]
_EXACT_INPUTS = [name for name, scheme in KINDS.items() if scheme.input_spec != INT8_DYNAMIC]
CHECKS: dict[str, Callable[[Trial], None]] = {
    **{name: partial(linear, scheme) for name, scheme in KINDS.items()},
    **{f"{name}-extremes": partial(extremes, KINDS[name]) for name in _QUANTIZED_INPUTS},
    **{f"{name}-vocabulary": partial(huge_vocabulary, KINDS[name]) for name in ("w8a8", "w8a16")},
    **{f"head-{name}": partial(head, KINDS[name], 37, 384) for name in _EXACT_INPUTS},
    "head-vocabulary": partial(head, KINDS["w8a8"], 66000, 64),
    **{f"{name}-norm": partial(after_norm, KINDS[name]) for name in ("w8a8-static", "w8a8")},
    **{f"{name}-reload": partial(reload, scheme, False) for name, scheme in KINDS.items()},
    **{f"head-{name}-reload": partial(reload, KINDS[name], True) for name in _EXACT_INPUTS},
    "lut4-values": lut4_values,
    "lut4-search": partial(lut4_search, 70, 288),
}

FP8_BLOCKS = QuantSpec("fp8_e4m3", (128, 128))
MXFP4 = QuantSpec("fp4_e2m1", (1, 32), "e8m0")
REFERENCE_CHECKS: dict[str, Callable[[Trial], None]] = {
    "fp8-blocks": partial(
        float_blocks, FP8_BLOCKS, QuantSpec("fp8_e4m3", (1, 128), is_static=False)
    ),
    "mxfp4": partial(float_blocks, MXFP4, MXFP4._replace(is_static=False)),
    "mxfp4-mxfp8": partial(
        float_blocks, MXFP4, QuantSpec("fp8_e4m3", (1, 32), "e8m0", is_static=False)
    ),
    "mxfp4-weight-only": partial(float_blocks, MXFP4, None),
}
