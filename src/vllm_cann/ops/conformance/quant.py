"""Linear layers on integer weights."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from vllm_cann.ops.conformance.trial import Trial, assert_unrounded, guarded, require
from vllm_cann.ops.interface import Backend
from vllm_cann.ops.quant import GROUP, ActivationQuant, QuantizedWeight


@dataclass(frozen=True)
class Kind:
    bits: int
    activation_quant: ActivationQuant
    group_size: int | None = None
    has_offsets: bool = False

    def weight(self, trial: Trial, columns: int, depth: int) -> QuantizedWeight:
        """Its scales are exact in every float type, so that the comparison can be close."""
        half, shape = 2 ** (self.bits - 1), (columns, depth // (self.group_size or depth))

        def integers(low: int, high: int, *size: int) -> Tensor:
            return torch.randint(low, high, size, generator=trial.generator)

        unit = 2.0 ** -(depth.bit_length() // 2 + self.bits + 3)
        scales = 2.0 ** integers(0, 3, *shape) * integers(4, 8, columns, 1) * unit
        is_static = self.activation_quant is ActivationQuant.STATIC
        input_scale, input_offset = (2**-6, -19) if is_static else (1.0, 0)
        return QuantizedWeight(
            integers(-half, half, columns, depth).to(torch.int8),
            scales,
            self.bits,
            self.activation_quant,
            bias=integers(-4000, 4000, columns) * scales[:, 0] * 2.0 ** (self.bits - 14),
            offsets=integers(-9, 9, *shape).float() if self.has_offsets else None,
            input_scale=input_scale,
            input_offset=input_offset,
        )


def _assert_matches(trial: Trial, weight: QuantizedWeight, x: Tensor, counts: list[int]) -> None:
    ops, reference = trial.backend, trial.reference
    packed, inputs = ops.pack_quantized(weight, trial.dtype), guarded(ops, x)
    allowed = {weight.activation_quant}
    if weight.activation_quant in (ActivationQuant.PER_TOKEN, ActivationQuant.FINE):
        allowed |= {ActivationQuant.PER_TOKEN, ActivationQuant.NONE}
    require(
        packed.activation_quant in allowed, f"it rounds its input as {packed.activation_quant.name}"
    )

    def expected(rounding: ActivationQuant) -> Tensor:
        plain = reference.pack_quantized(replace(weight, activation_quant=rounding), trial.dtype)
        return reference.quantized_linear(x, plain, torch.float32)

    results = [ops.quantized_linear(inputs[:count], packed) for count in counts]
    whole = ops.quantized_linear(inputs[None], packed, torch.float32)[0].cpu()
    if packed.activation_quant is ActivationQuant.FINE:
        wanted, exact = whole, expected(ActivationQuant.NONE)
        per_token = (expected(ActivationQuant.PER_TOKEN) - exact).norm()
        require((whole - exact).norm() <= per_token, "it is coarser than rounding per token")
    else:
        wanted = expected(packed.activation_quant)
        trial.assert_close(whole, wanted, roundings=2)
    trial.assert_close(results, [wanted[:count].to(trial.dtype) for count in counts], roundings=2)


def linear(kind: Kind, trial: Trial) -> None:
    for columns, depth, counts in (
        (1100, 384, [1, 2, 3, 4, 5, 6, 7, 8, 9, 21]),
        (40, 192, [131, 1030]),
        (37, 192 if kind.group_size else 198, [1, 9]),
    ):
        x = trial.random(max(counts), depth, scale=0.5)
        x[:, 5] += 8  # an outlier, as models have; a static range clips it
        x[-1] = 0
        weight = kind.weight(trial, columns, depth)
        _assert_matches(trial, replace(weight, bias=None) if columns == 40 else weight, x, counts)


def extremes(kind: Kind, trial: Trial) -> None:
    """Rows of the largest weights meet rows of the largest activations: no sum may saturate."""
    half, weight = 2 ** (kind.bits - 1), kind.weight(trial, 16, 192)
    weight.values[0::2], weight.values[1::2] = -half, half - 1
    x = torch.zeros(64, 192)
    for row in range(32):  # so many large values in each group, of one sign
        x.view(2, 32, -1, 32)[:, row, :, : row + 1] = torch.tensor([3.0, -3.0]).view(2, 1, 1)
    ops = trial.backend
    packed = ops.pack_quantized(weight, trial.dtype)
    result = ops.quantized_linear(x.to(ops.device, trial.dtype), packed, torch.float32)
    exact = trial.reference.quantized_linear(x, trial.reference.pack_quantized(weight, x.dtype))
    torch.testing.assert_close(result.cpu(), exact, rtol=0.05, atol=0.05)


def huge_vocabulary(kind: Kind, trial: Trial) -> None:
    _assert_matches(trial, kind.weight(trial, 66000, 64), trial.random(2, 64), [2])


def head(kind: Kind, columns: int, depth: int, trial: Trial) -> None:
    """Inputs are whole steps of every way to round them, so only the result's rounding shows."""
    ops, reference, weight = trial.backend, trial.reference, kind.weight(trial, columns, depth)
    steps = torch.randint(-100, 100, (19, depth), generator=trial.generator)
    steps[:, ::GROUP] = 127
    if kind.activation_quant is ActivationQuant.STATIC:
        steps[:, 1:3] = torch.tensor([-200, 200])  # which its range clips
    x = (steps * 2**-6).to(trial.dtype)
    packed = ops.pack_quantized_head(weight, trial.dtype)
    plain = reference.pack_quantized(weight, trial.dtype)
    expected = reference.quantized_linear(x, plain, torch.float32)
    for count in 1, len(x):
        logits = ops.quantized_linear(guarded(ops, x)[:count], packed, torch.float32)
        assert_unrounded(logits, expected[:count])


def after_norm(kind: Kind, trial: Trial) -> None:
    """The fused form rounds once where the others round twice, so an integer may differ by one."""
    weight, x, residual = kind.weight(trial, 48, 256), trial.random(5, 256), trial.random(5, 256)
    gain, bias = trial.random(256, scale=0.1) + 0.5, trial.random(256, scale=0.3)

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


KINDS = {
    "w8a8-static": Kind(8, ActivationQuant.STATIC),
    "w8a8": Kind(8, ActivationQuant.PER_TOKEN),
    "w8a8-fine": Kind(8, ActivationQuant.FINE),
    "w8a16": Kind(8, ActivationQuant.NONE),
    "w8a16-offsets": Kind(8, ActivationQuant.NONE, has_offsets=True),
    "w8a16-groups": Kind(8, ActivationQuant.NONE, 64, has_offsets=True),
    "w4a8": Kind(4, ActivationQuant.PER_TOKEN),
    "w4a8-groups": Kind(4, ActivationQuant.PER_TOKEN, 96),
    "w4a8-fine": Kind(4, ActivationQuant.FINE, 32),
}
_ROUNDED = [
    name for name, kind in KINDS.items() if kind.activation_quant is not ActivationQuant.NONE
]
_EXACTLY_ROUNDED = [
    name for name, kind in KINDS.items() if kind.activation_quant is not ActivationQuant.FINE
]
CHECKS: dict[str, Callable[[Trial], None]] = {
    **{name: partial(linear, kind) for name, kind in KINDS.items()},
    **{f"{name}-extremes": partial(extremes, KINDS[name]) for name in _ROUNDED},
    **{f"{name}-vocabulary": partial(huge_vocabulary, KINDS[name]) for name in ("w8a8", "w8a16")},
    **{f"head-{name}": partial(head, KINDS[name], 37, 384) for name in _EXACTLY_ROUNDED},
    "head-vocabulary": partial(head, KINDS["w8a8"], 66000, 64),
    **{f"{name}-norm": partial(after_norm, KINDS[name]) for name in ("w8a8-static", "w8a8")},
}
