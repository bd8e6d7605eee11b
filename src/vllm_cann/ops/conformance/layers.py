"""Cases for weight packing, linear layers, norms, rope and SwiGLU."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from vllm_cann.ops.conformance.trial import Trial, assert_equal, assert_unrounded, guarded, require
from vllm_cann.ops.interface import Backend
from vllm_cann.ops.types import GatedActivation, QKNorms


def linear(rows: range | list[int], columns: int, depth: int, trial: Trial) -> None:
    weight = trial.random(columns, depth, scale=depth**-0.5)
    bias = trial.random(columns)
    x = trial.random(max(rows), depth)

    def compute(ops: Backend) -> tuple[Tensor, ...]:
        packed = ops.pack_weight(weight.to(ops.device))
        inputs = guarded(ops, x)
        return (
            *(ops.linear(inputs[:count], packed, None) for count in rows),
            ops.linear(inputs[None], packed, bias.to(ops.device)),
        )

    trial.compare(compute)


def float32_linear(columns: int, depth: int, trial: Trial) -> None:
    """Float32 results, as for logits and router scores, where rounding would create ties."""
    weight = trial.random(columns, depth, scale=depth**-0.5)
    bias = trial.random(columns)
    ops = trial.backend
    x = trial.random(35, depth)
    packed = ops.pack_table(weight.to(ops.device))
    inputs = guarded(ops, x)
    expected = trial.reference.linear(x, weight, None, torch.float32)
    for count in 1, 3, 16:
        assert_unrounded(ops.linear(inputs[:count], packed, None, torch.float32), expected[:count])
    biased = ops.linear(inputs[None], packed, bias.to(ops.device), torch.float32)
    assert_unrounded(biased, expected[None] + bias)


def packing(rows: int, depth: int, trial: Trial) -> None:
    ops = trial.backend
    first = trial.random(rows, depth)
    second = trial.random(rows, depth)
    packed = ops.pack_weight(first.to(ops.device))
    require((packed.shape, packed.dtype) == (first.shape, first.dtype), "packing changed the size")
    assert_equal(ops.unpack_weight(packed), first)
    address = packed.data_ptr()
    ops.repack_weight(packed, second.to(ops.device))
    require(packed.data_ptr() == address, "repacking moved the weight")
    assert_equal(ops.unpack_weight(packed), second)
    plain = ops.plain_alias(packed).copy_(first)
    require(plain.data_ptr() == address, "the alias is a copy")
    plain[1:] = second[1:].to(ops.device)
    ops.repack_weight(packed, plain)
    assert_equal(ops.unpack_weight(packed), torch.cat((first[:1], second[1:])))
    table = ops.pack_table(second.to(ops.device))
    assert_equal(ops.unpack_weight(table), second)
    ids = torch.tensor([[0, rows - 1, rows // 2], [1, 1, rows - 2]])
    assert_equal(ops.embedding(ids.to(ops.device), table), second[ids])


def norms(shape: tuple[int, ...], trial: Trial) -> None:
    x = trial.random(*shape, scale=3)
    residual = trial.random(*shape)
    weight = trial.random(shape[-1])
    tiny = trial.random(*shape, scale=1e-3)

    def compute(ops: Backend) -> tuple[Tensor, ...]:
        inputs = guarded(ops, x)
        device_weight = weight.to(ops.device)
        return (
            ops.rms_norm(inputs, device_weight, 1e-6),
            ops.rms_norm(inputs, device_weight.float(), 1e-6),
            ops.rms_norm(guarded(ops, tiny), None, 1e-5),  # here epsilon matters
            *ops.add_rms_norm(inputs, guarded(ops, residual), device_weight, 1e-6),
            ops.gemma_rms_norm(inputs, device_weight, 1e-6),
            *ops.add_gemma_rms_norm(inputs, guarded(ops, residual), device_weight, 1e-6),
            inputs,
        )

    trial.compare(compute, roundings=2)


def _table(trial: Trial, rotary_size: int, scale: float = 1) -> Tensor:
    angles = torch.rand(5000, rotary_size // 2, generator=trial.generator) * 7
    return torch.cat((angles.cos(), angles.sin()), dim=1).mul(scale).to(trial.dtype)


def _positions(trial: Trial, tokens: int, pairs: int, has_axes: bool) -> list[Tensor]:
    """The positions, and for M-rope also each pair's axis."""
    positions = torch.randint(5000, (3, tokens), generator=trial.generator)
    positions[0, :7] = torch.tensor([0, 4999, 17, 17, 3, 4096, 1])
    return [positions, torch.arange(pairs) % 3] if has_axes else [positions[0]]


def rope(
    head_size: int,
    rotary_size: int,
    halves: bool,
    trial: Trial,
    scale: float = 1,
    shape: tuple[int, int, int] = (7, 6, 2),  # tokens, heads and KV heads
    has_axes: bool = False,
) -> None:
    tokens, *heads = shape
    table = _table(trial, rotary_size, scale)
    query, key = (trial.random(tokens, count * head_size) for count in heads)
    indices = _positions(trial, tokens, rotary_size // 2, has_axes)

    def compute(ops: Backend) -> tuple[Tensor, ...]:
        positions, *axes = (index.to(ops.device) for index in indices)
        inputs = positions, guarded(ops, query), guarded(ops, key)
        settings = head_size, table.to(ops.device), halves
        alone = [] if axes else [ops.rope_query(positions, guarded(ops, query), *settings)]
        return *ops.rope(*inputs, *settings, *axes), *alone

    trial.compare(compute, roundings=2)


def split_gated_qkv(trial: Trial) -> None:
    qkv = trial.random(5, 16 * 32)
    trial.compare(lambda ops: tuple(ops.split_gated_qkv(guarded(ops, qkv), 6, 2)), roundings=1)


def qk_norm_rope(head_size: int, has_axes: bool, trial: Trial) -> None:
    table = _table(trial, head_size)
    qkv = trial.random(35, 10 * head_size, scale=3)
    qkv[1] *= 1e-3  # here epsilon matters
    weights = trial.random(2, head_size, scale=0.5)
    indices = _positions(trial, len(qkv), head_size // 2, has_axes)

    def compute(ops: Backend) -> tuple[Tensor, ...]:
        positions, *axes = (index.to(ops.device) for index in indices)
        norms = QKNorms(6, 2, weights[0].to(ops.device), weights[1].to(ops.device), 1e-5)
        inputs = guarded(ops, qkv)
        return *ops.qk_norm_rope(
            positions, inputs, norms, table.to(ops.device), True, *axes
        ), inputs

    trial.compare(compute, roundings=2)


def swiglu(rows: int, size: int, trial: Trial) -> None:
    x = trial.random(rows, 2 * size, scale=2)
    x[0, :4] = torch.tensor([-200.0, 200.0, -90.0, 0.0])
    trial.compare(lambda ops: ops.swiglu(guarded(ops, x)), roundings=2)


def gated_activation(activation: GatedActivation, trial: Trial) -> None:
    def compute(x: Tensor, ops: Backend) -> Tensor:
        return ops.gated_activation(guarded(ops, x), activation)

    for rows, size in (7, 704), (3, 37):
        x = trial.random(rows, 2 * size, scale=4)
        x[0, :4] = torch.tensor([-200.0, 200.0, -90.0, 0.0])
        trial.compare(partial(compute, x), roundings=4)


GATED_ACTIVATIONS = {
    "geglu": GatedActivation("gelu"),
    "geglu-tanh": GatedActivation("gelu_tanh"),
    "swiglu-clamped": GatedActivation(limit=3.0),
    "swiglu-shifted": GatedActivation(alpha=1.702, beta=1.0),
    "swiglu-interleaved": GatedActivation(is_interleaved=True, limit=7.0, alpha=1.702, beta=1.0),
}
CHECKS: dict[str, Callable[[Trial], None]] = {
    **{name: partial(gated_activation, kind) for name, kind in GATED_ACTIVATIONS.items()},
    **{
        f"linear-{columns}x64": partial(linear, range(1, 19), columns, 64)
        for columns in (16, 64, 96, 112, 128)
    },
    "linear-deep": partial(linear, [1, 16, 50], 48, 2562),
    "linear-wide": partial(linear, [1, 7, 100], 1600, 96),
    "linear-tall": partial(linear, [97, 800], 32, 32),
    "linear-ragged": partial(linear, [1, 9], 277, 70),
    "linear-odd-depth": partial(linear, [1, 9], 35, 33),
    "linear-one-column": partial(linear, [5], 1, 48),
    "linear-float32": partial(float32_linear, 320, 1088),
    "linear-float32-ragged": partial(float32_linear, 35, 33),
    "packing": partial(packing, 320, 96),
    "packing-ragged": partial(packing, 37, 10),
    "packing-odd-depth": partial(packing, 48, 7),
    "norms": partial(norms, (40, 960)),
    "norms-by-head": partial(norms, (5, 3, 128)),
    "norms-ragged": partial(norms, (3, 37)),
    "rope-64": partial(rope, 64, 64, True),
    "rope-128": partial(rope, 128, 128, True),
    "rope-512": partial(rope, 512, 512, True),
    "rope-partial": partial(rope, 80, 20, True),
    "rope-half-of-128": partial(rope, 128, 64, True),
    "rope-scaled": partial(rope, 96, 96, True, scale=1.14),
    "rope-neighbours": partial(rope, 128, 64, False),
    "rope-partial-axes": partial(rope, 256, 64, True, has_axes=True),
    "rope-many-heads": partial(rope, 128, 128, True, shape=(50, 104, 104)),
    "rope-partial-many-heads": partial(rope, 128, 64, True, shape=(7, 80, 8)),
    "rope-after-norms": partial(qk_norm_rope, 128, False),
    "rope-after-norms-axes": partial(qk_norm_rope, 128, True),
    "rope-after-norms-64": partial(qk_norm_rope, 64, False),
    "split-gated-qkv": split_gated_qkv,
    "swiglu-48": partial(swiglu, 3, 48),
    "swiglu": partial(swiglu, 20, 2560),
    "swiglu-ragged": partial(swiglu, 3, 21),
}
