"""Cases for the MoE operators."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from vllm_cann.ops.conformance.quant import QuantScheme
from vllm_cann.ops.conformance.trial import Trial, assert_equal, guarded, require
from vllm_cann.ops.interface import Backend
from vllm_cann.ops.moe import PackedExperts, Routing
from vllm_cann.ops.quant import INT8_DYNAMIC, INT8_PER_TOKEN, QuantizedWeight

# Rows per expert. Each list has an empty expert, and the last exceeds a kernel's batch of rows.
_COUNTS = [0, 1, 0, 0, 1], [3, 0, 9, 2, 7], [130, 1, 0, 900, 40]
_PLACEHOLDER = torch.empty(0)  # replaced by a tensor that the case makes


def route(experts: int, routing: Routing, trial: Trial) -> None:
    # Logits are distinct in every type, so that no tie decides.
    ranks = torch.rand(37, experts, generator=trial.generator).argsort(1)
    logits = ((ranks - experts // 2) * 2.0 ** (3 - experts.bit_length())).to(trial.dtype)
    bias = torch.randn(experts, generator=trial.generator) * 0.2
    factors = trial.random(experts, scale=0.2) + 1

    def device_routing(ops: Backend) -> Routing:
        return replace(
            routing,
            bias=None if routing.bias is None else bias.to(ops.device),
            factors=None if routing.factors is None else factors.to(ops.device),
        )

    def by_expert(ops: Backend, values: Tensor) -> tuple[Tensor, Tensor]:
        weights, chosen = ops.moe.route(guarded(ops, values), device_routing(ops))
        require(chosen.dtype == torch.int32, "the experts are not int32")
        chosen, order = chosen.cpu().sort(1)
        return weights.cpu().float().gather(1, order), chosen

    for values in logits, logits[:1], logits.float():
        trial.compare(partial(by_expert, values=values), roundings=2)
    logits[0] = torch.nan
    logits[1] = -torch.inf
    logits[2, 3] = torch.inf
    _, chosen = by_expert(trial.backend, logits)
    require(
        ((chosen >= 0) & (chosen < experts)).all(),
        "non-finite logits gave an expert id out of range",
    )


def _random_topk_ids(trial: Trial, tokens: int, experts: int, top_k: int) -> Tensor:
    """Random expert ids, in which no token chooses the last expert."""
    return torch.rand(tokens, experts - 1, generator=trial.generator).topk(top_k).indices.int()


def sort_and_combine(trial: Trial) -> None:
    for tokens, experts, top_k, size in (1, 8, 2, 64), (300, 70, 6, 136), (9, 4, 1, 32):
        x = trial.random(tokens, size)
        chosen = _random_topk_ids(trial, tokens, experts, top_k)
        results = trial.random(tokens * top_k, size)
        weights = trial.random(tokens, top_k) / top_k
        exact = []
        summed = []
        for ops in trial.backend, trial.reference:
            choices = chosen.to(ops.device)
            rows, order = ops.moe.sort(guarded(ops, x), choices, experts)
            assert isinstance(rows, Tensor)
            exact.append((rows, *order, *ops.moe.owners(choices, order)))
            summed.append(ops.moe.combine(guarded(ops, results), order, weights.to(ops.device)))
        for actual, expected in zip(*exact, strict=True):
            assert_equal(actual, expected)
        trial.assert_close(summed[0], summed[1], roundings=2)


def held_experts(trial: Trial) -> None:
    """A table maps choices to physical experts, of which this rank holds only a range."""
    x = trial.random(40, 64)
    weights = trial.random(40, 3) / 3
    matrices = trial.random(4, 64, 64, scale=0.125)
    chosen = _random_topk_ids(trial, 40, 9, 3)
    table = torch.rand(2, 12, generator=trial.generator).argsort(1)[:, :9].int().contiguous()
    replica_indices = torch.arange(40, dtype=torch.int32) % 2

    def place(ops: Backend, table: Tensor, is_identity: bool = False) -> Tensor:
        choices = chosen.to(ops.device, copy=True)
        replicas = replica_indices.to(ops.device)
        return ops.moe.place(choices, replicas, table.to(ops.device), is_identity)

    def compute(ops: Backend, held: range) -> Tensor:
        physical_ids = place(ops, table)
        packed = ops.moe.pack(matrices.to(ops.device, copy=True))
        rows, order = ops.moe.sort(guarded(ops, x), physical_ids, 16, held=held)
        results = ops.moe.multiply(rows, packed, order.counts)
        return ops.moe.combine(results, order, weights.to(ops.device), has_gaps=True)

    for held in range(4), range(5, 9), range(12, 16):
        trial.compare(partial(compute, held=held), roundings=3)

    identity = torch.tensor([[*range(9)], [9] * 9], dtype=torch.int32)
    physical_ids = place(trial.backend, identity, is_identity=True)
    assert_equal(physical_ids, place(trial.reference, identity))


def move(scheme: QuantScheme | None, trial: Trial) -> None:
    """Copying an expert's memory over another's makes the two give equal results."""
    ops = trial.backend
    counts = torch.tensor([2, 0, 2]).to(trial.backend.device)
    if scheme is None:
        packed: PackedExperts = ops.moe.pack(trial.random(3, 64, 256).to(ops.device))
    else:
        packed = _pack_both(trial, scheme, 3, 64, 256)[0]
    for memory in ops.moe.memory_by_expert(packed):
        memory[2].copy_(memory[0])
    results = ops.moe.multiply(trial.random(2, 256).repeat(2, 1).to(ops.device), packed, counts)
    assert_equal(results[2:], results[:2].cpu())


def _assert_multiplies(
    trial: Trial, packed: PackedExperts, plain: PackedExperts, depth: int
) -> None:
    ops = trial.backend
    for counts in map(torch.tensor, _COUNTS):
        rows = trial.random(int(counts.sum()), depth, scale=0.5)
        actual = ops.moe.multiply(guarded(ops, rows), packed, counts.to(ops.device))
        trial.assert_close(actual, trial.reference.moe.multiply(rows, plain, counts), 2)


def multiply(columns: int, depth: int, trial: Trial) -> None:
    ops = trial.backend
    weights = trial.random(2, 5, columns, depth, scale=depth**-0.5)
    packed = ops.moe.pack(weights[0].to(ops.device, copy=True))
    _assert_multiplies(trial, packed, weights[0], depth)
    assert_equal(ops.moe.unpack(packed), weights[0])
    address = packed.data_ptr()
    ops.moe.repack(packed, ops.plain_alias(packed).copy_(weights[1]))
    require(packed.data_ptr() == address, "repacking moved the weights")
    _assert_multiplies(trial, packed, weights[1], depth)


def _pack_both(
    trial: Trial, scheme: QuantScheme, experts: int, columns: int, depth: int
) -> tuple[PackedExperts, PackedExperts]:
    """Pack for the back end, and for the reference with the input spec that the back end chose."""
    weights: list[QuantizedWeight] = [
        replace(scheme.weight(trial, columns, depth), bias=None) for _ in range(experts)
    ]
    packed = trial.backend.moe.pack_quantized(weights, trial.dtype)
    require(
        packed.input_spec in (scheme.input_spec, None),
        "the experts quantize their input to another spec",
    )
    weights = [replace(weight, input_spec=packed.input_spec) for weight in weights]
    return packed, trial.reference.moe.pack_quantized(weights, trial.dtype)


def multiply_quantized(scheme: QuantScheme, trial: Trial) -> None:
    shapes = [(208, 512), (48, 256)]
    if not scheme.group_size:
        shapes.append((32, 96))  # a depth that the W4A8 operator refuses
    for columns, depth in shapes:
        _assert_multiplies(trial, *_pack_both(trial, scheme, 5, columns, depth), depth)


def biases(scheme: QuantScheme | None, trial: Trial) -> None:
    ops = trial.backend
    if scheme is None:
        plain: PackedExperts = (weights := trial.random(5, 48, 256, scale=1 / 16))
        packed: PackedExperts = ops.moe.pack(weights.to(ops.device, copy=True))
    else:
        packed, plain = _pack_both(trial, scheme, 5, 48, 256)
    bias = trial.random(5, 48).to(ops.moe.bias_dtype(trial.dtype))
    for counts in map(torch.tensor, _COUNTS[:2]):
        used = int(counts.sum())
        rows = trial.random(used + 3, 256, scale=0.5)
        actual = ops.moe.linear(
            guarded(ops, rows), packed, bias.to(ops.device), counts.to(ops.device)
        )
        expected = trial.reference.moe.linear(rows, plain, bias, counts)
        trial.assert_close(actual[:used], expected[:used], 3)


def layer(scheme: QuantScheme | None, trial: Trial) -> None:
    """All operators in one graph, whose replays send tokens to other experts."""
    ops = trial.backend
    experts = 8
    size = 256
    packed = []
    plain = []
    for columns in 2 * size, size:
        if scheme is None:
            weights = trial.random(experts, columns, size, scale=size**-0.5)
            pair: tuple[PackedExperts, PackedExperts]
            pair = ops.moe.pack(weights.to(ops.device, copy=True)), weights
        else:
            pair = _pack_both(trial, scheme, experts, columns, size)
        packed.append(pair[0])
        plain.append(pair[1])

    def forward(ops: Backend, matrices: list[PackedExperts], x: Tensor, logits: Tensor) -> Tensor:
        weights, chosen = ops.moe.route(logits, Routing(3, renormalize=True))
        rows, order = ops.moe.sort(x, chosen, experts, matrices[0])
        inner = ops.moe.multiply_swiglu(rows, matrices[0], order.counts, matrices[1])
        results = ops.moe.multiply(inner, matrices[1], order.counts)
        return ops.moe.combine(results, order, weights)

    inputs = [tensor.to(ops.device) for tensor in (trial.random(6, size), torch.zeros(6, experts))]
    graph = ops.capture(lambda: forward(ops, packed, *inputs))
    for _ in range(2):
        x = trial.random(6, size)
        logits = torch.randn(6, experts, generator=trial.generator)
        inputs[0].copy_(x)
        inputs[1].copy_(logits)
        actual = graph.replay().cpu()
        expected = forward(trial.reference, plain, x, logits)
        if scheme is None:
            trial.assert_close(actual, expected, roundings=4)
        else:  # fusion skips a rounding, so a quantized value may differ by one
            error = (actual.float() - expected.float()).norm() / expected.float().norm()
            require(error < 0.02, f"the layer is off by {error:.1%}")


_GROUPED = Routing(6, groups=8, top_groups=3, scale=2.5)
_ROUTINGS = {
    "softmax": (32, Routing(8)),
    "renormalized": (60, Routing(4, renormalize=True, scale=1.5)),
    "sigmoid": (7, Routing(1, sigmoid=True)),
    "biased": (128, Routing(8, sigmoid=True, bias=_PLACEHOLDER, renormalize=True)),
    "biased-softmax": (24, Routing(3, bias=_PLACEHOLDER)),
    "groups": (160, _GROUPED),
    "sigmoid-groups": (64, replace(_GROUPED, sigmoid=True, renormalize=True)),
    "biased-groups": (256, replace(_GROUPED, sigmoid=True, bias=_PLACEHOLDER, renormalize=True)),
    "pairs": (16, replace(_GROUPED, top_k=4, sigmoid=True, bias=_PLACEHOLDER, renormalize=True)),
    "one-per-group": (64, Routing(8, one_per_group=True, factors=_PLACEHOLDER)),
}
_SCHEMES = {
    "w8a8": QuantScheme("int8", INT8_PER_TOKEN),
    "w8a16": QuantScheme("int8", None, has_offsets=True),
    "w4a8": QuantScheme("int4", INT8_PER_TOKEN),
    "w4a8-groups-64": QuantScheme("int4", INT8_PER_TOKEN, 64),
    "w4a8-groups-256": QuantScheme("int4", INT8_PER_TOKEN, 256),
    "w4a8-offsets": QuantScheme("int4", INT8_PER_TOKEN, 64, has_offsets=True, is_scattered=True),
    "w8a16-groups": QuantScheme("int8", None, 32, has_offsets=True, is_scattered=True),
}
CHECKS: dict[str, Callable[[Trial], None]] = {
    **{f"route-{name}": partial(route, *case) for name, case in _ROUTINGS.items()},
    "experts-sort": sort_and_combine,
    "experts-held": held_experts,
    "experts-move": partial(move, None),
    **{f"{name}-experts-move": partial(move, scheme) for name, scheme in _SCHEMES.items()},
    "lut4-experts-move": partial(move, QuantScheme("lut4", INT8_DYNAMIC, 32)),
    "experts": partial(multiply, 304, 176),
    "experts-ragged": partial(multiply, 37, 51),
    "experts-biases": partial(biases, None),
    **{f"{name}-experts-biases": partial(biases, _SCHEMES[name]) for name in ("w8a8", "w8a16")},
    "experts-layer": partial(layer, None),
    **{f"{name}-experts": partial(multiply_quantized, scheme) for name, scheme in _SCHEMES.items()},
    **{f"{name}-experts-layer": partial(layer, _SCHEMES[name]) for name in ("w8a8", "w4a8")},
}
