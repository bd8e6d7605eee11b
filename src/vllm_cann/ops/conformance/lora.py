"""Cases for the LoRA operators."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from vllm_cann.ops.conformance.trial import Trial, assert_equal, guarded
from vllm_cann.ops.interface import Backend
from vllm_cann.ops.lora import LoRAMapping, LoRAWeights, StackedLoRAShape, StackedLoRAWeights

_SLOTS = 4
_ROUNDINGS = 3  # of the shrink, the expand and the sum
_MIXED = [0, -1, 2, 2, 1, 0, 3, -1, 1]
# Long runs with and without an adapter, between mixed tokens. There are more rows than the CPU
# kernel converts at once.
_PROMPTS = [*_MIXED, *[1] * 130, *[-1] * 140, 2, 0, *[0] * 700, *[3] * 128, 2]


def _random_weights(
    trial: Trial, shape: StackedLoRAShape, *parts: tuple[int, int, int], scale: float | None = None
) -> list[LoRAWeights]:
    """Random LoRA weights for each (start, width, rank) of `parts`."""
    return [
        LoRAWeights(
            trial.random(shape.groups, rank, shape.inputs, scale=scale or shape.inputs**-0.5),
            trial.random(shape.groups, rank, width, scale=rank**-0.5).mT,
            start,
        )
        for start, width, rank in parts
    ]


def _random_adapters(
    trial: Trial, shape: StackedLoRAShape, scale: float | None = None
) -> list[list[LoRAWeights]]:
    """Four adapters: full rank, a small odd rank, the last output slice only, and empty."""
    bounds = [shape.outputs * at // shape.terms for at in range(shape.terms + 1)]
    parts = [(start, end - start) for start, end in pairwise(bounds)]
    layouts: tuple[list[tuple[int, int, int]], ...] = (
        [(*part, shape.rank) for part in parts],
        [(*part, 3) for part in parts],
        [(*parts[-1], shape.rank // 2)],
        [],
    )
    return [_random_weights(trial, shape, *layout, scale=scale) for layout in layouts]


def _stacked_weights(
    ops: Backend, shape: StackedLoRAShape, adapters: list[list[LoRAWeights]]
) -> StackedLoRAWeights:
    stacked = ops.lora.allocate(shape)
    for slot, terms in enumerate(adapters):
        stacked.store(slot, adapters[0])  # the next store must overwrite all of this
        stacked.store(slot, terms)
    return stacked


def _mapping(ops: Backend, slots: list[int]) -> LoRAMapping:
    host = np.array(slots, np.int32)
    return LoRAMapping(torch.tensor(host).to(ops.device), host, _SLOTS)


def products(
    trial: Trial, slots: list[int], inputs: int, outputs: int, terms: int, rank: int
) -> None:
    shape = StackedLoRAShape(_SLOTS, inputs, outputs, terms, rank, trial.dtype)
    adapters = _random_adapters(trial, shape)
    x = trial.random(len(slots), inputs)
    before = trial.random(len(slots), outputs)

    def compute(ops: Backend) -> Tensor:
        out = guarded(ops, before)
        _stacked_weights(ops, shape, adapters).add(out, guarded(ops, x), _mapping(ops, slots))
        has_no_lora = torch.tensor(slots) < 0
        assert_equal(out.cpu()[has_no_lora], before[has_no_lora])
        return out

    trial.compare(compute, _ROUNDINGS)


def table_and_head(trial: Trial, slots: list[int]) -> None:
    """LoRA on an embedding, which takes ids, and on an LM head, with float32 results."""
    shape = StackedLoRAShape(_SLOTS, 301, 80, 1, 24, trial.dtype)
    adapters = _random_adapters(trial, shape, scale=1)
    ids = torch.randint(301, (len(slots),), generator=trial.generator)
    x = trial.random(len(slots), 301, scale=301**-0.5)

    def compute(ops: Backend) -> tuple[Tensor, Tensor]:
        stacked = _stacked_weights(ops, shape, adapters)
        mapping = _mapping(ops, slots)
        rows = torch.ones(len(slots), 80, dtype=trial.dtype, device=ops.device)
        logits = torch.ones(len(slots), 80, device=ops.device)
        stacked.add(rows, ids.to(ops.device), mapping)
        stacked.add(logits, x.to(ops.device), mapping)
        return rows, logits

    trial.compare(compute, _ROUNDINGS)


def grouped(trial: Trial) -> None:
    shape = StackedLoRAShape(_SLOTS, 64, 96, 2, 8, trial.dtype, groups=5)
    adapters = _random_adapters(trial, shape)
    counts = torch.tensor([0, 7, 0, 1, 62])
    tokens = torch.randint(len(_MIXED), (99,), generator=trial.generator, dtype=torch.int32)
    x = trial.random(99, 64)
    before = trial.random(99, 96)

    def compute(ops: Backend) -> Tensor:
        out, rows, *groups = (t.to(ops.device, copy=True) for t in (before, x, tokens, counts))
        _stacked_weights(ops, shape, adapters).add_grouped(
            out, rows, _mapping(ops, _MIXED), *groups
        )
        return out[:70]  # the rest are for the experts of other ranks

    trial.compare(compute, _ROUNDINGS)


def replay(trial: Trial) -> None:
    """A graph that was captured with no adapter sees later adapters and mappings."""
    ops = trial.backend
    shape = StackedLoRAShape(_SLOTS, 64, 96, 3, 16, trial.dtype)
    stacked = ops.lora.allocate(shape)
    mapping = _mapping(ops, [-1] * len(_MIXED))
    x = trial.random(len(_MIXED), 64)
    before = trial.random(len(_MIXED), 96)
    rows = x.to(ops.device)
    base = before.to(ops.device)

    def forward() -> Tensor:
        stacked.add(out := base.clone(), rows, mapping)
        return out

    graph = ops.capture(forward)
    for slots in (_MIXED, _MIXED[::-1]):
        adapters = _random_adapters(trial, shape)
        expected = before.clone()
        for slot, terms in enumerate(adapters):
            stacked.store(slot, terms)
        mapping.slots.copy_(torch.tensor(slots))
        _stacked_weights(trial.reference, shape, adapters).add(
            expected, x, _mapping(trial.reference, slots)
        )
        trial.assert_close(graph.replay(), expected, _ROUNDINGS)


CHECKS: dict[str, Callable[[Trial], None]] = {
    "adapters-mixed": partial(products, slots=_MIXED, inputs=67, outputs=601, terms=3, rank=10),
    "adapters-one": partial(products, slots=[0], inputs=320, outputs=64, terms=1, rank=320),
    "adapters-prompts": partial(products, slots=_PROMPTS, inputs=64, outputs=96, terms=2, rank=64),
    "adapters-table-and-head": partial(table_and_head, slots=[*_MIXED, *[1] * 128]),
    "adapters-grouped": grouped,
    "adapters-replay": replay,
}
