"""LoRA's low-rank products."""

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
_ROUNDINGS = 3  # of the low-rank values, the change and the sum
_MIXED = [0, -1, 2, 2, 1, 0, 3, -1, 1]
# Long runs of adapters and of the base, between mixed tokens. More than the cpu converts at once.
_PROMPTS = [*_MIXED, *[1] * 130, *[-1] * 140, 2, 0, *[0] * 700, *[3] * 128, 2]


def _terms(
    trial: Trial, shape: StackedLoRAShape, *parts: tuple[int, int, int], scale: float | None = None
) -> list[LoRAWeights]:
    """For each (start, width, rank)."""
    return [
        LoRAWeights(
            trial.random(shape.groups, rank, shape.inputs, scale=scale or shape.inputs**-0.5),
            trial.random(shape.groups, rank, width, scale=rank**-0.5).mT,
            start,
        )
        for start, width, rank in parts
    ]


def _contents(
    trial: Trial, shape: StackedLoRAShape, scale: float | None = None
) -> list[list[LoRAWeights]]:
    """Full, small with an odd rank, partial, and empty."""
    cuts = [shape.outputs * at // shape.terms for at in range(shape.terms + 1)]
    parts = [(start, end - start) for start, end in pairwise(cuts)]
    adapters: tuple[list[tuple[int, int, int]], ...] = (
        [(*part, shape.rank) for part in parts],
        [(*part, 3) for part in parts],
        [(*parts[-1], shape.rank // 2)],
        [],
    )
    return [_terms(trial, shape, *adapter, scale=scale) for adapter in adapters]


def _bank(
    ops: Backend, shape: StackedLoRAShape, contents: list[list[LoRAWeights]]
) -> StackedLoRAWeights:
    bank = ops.lora.allocate(shape)
    for slot, terms in enumerate(contents):
        bank.store(slot, contents[0])  # which must leave no trace
        bank.store(slot, terms)
    return bank


def _assignment(ops: Backend, slots: list[int]) -> LoRAMapping:
    host = np.array(slots, np.int32)
    return LoRAMapping(torch.tensor(host).to(ops.device), host, _SLOTS)


def products(
    trial: Trial, slots: list[int], inputs: int, outputs: int, terms: int, rank: int
) -> None:
    shape = StackedLoRAShape(_SLOTS, inputs, outputs, terms, rank, trial.dtype)
    contents = _contents(trial, shape)
    x, before = trial.random(len(slots), inputs), trial.random(len(slots), outputs)

    def compute(ops: Backend) -> Tensor:
        out = guarded(ops, before)
        _bank(ops, shape, contents).add(out, guarded(ops, x), _assignment(ops, slots))
        plain = torch.tensor(slots) < 0
        assert_equal(out.cpu()[plain], before[plain])
        return out

    trial.compare(compute, _ROUNDINGS)


def table_and_head(trial: Trial, slots: list[int]) -> None:
    """Ids in place of rows, and float32 results."""
    shape = StackedLoRAShape(_SLOTS, 301, 80, 1, 24, trial.dtype)
    contents = _contents(trial, shape, scale=1)
    ids = torch.randint(301, (len(slots),), generator=trial.generator)
    x = trial.random(len(slots), 301, scale=301**-0.5)

    def compute(ops: Backend) -> tuple[Tensor, Tensor]:
        bank, assignment = _bank(ops, shape, contents), _assignment(ops, slots)
        rows = torch.ones(len(slots), 80, dtype=trial.dtype, device=ops.device)
        logits = torch.ones(len(slots), 80, device=ops.device)
        bank.add(rows, ids.to(ops.device), assignment)
        bank.add(logits, x.to(ops.device), assignment)
        return rows, logits

    trial.compare(compute, _ROUNDINGS)


def grouped(trial: Trial) -> None:
    shape = StackedLoRAShape(_SLOTS, 64, 96, 2, 8, trial.dtype, groups=5)
    contents, counts = _contents(trial, shape), torch.tensor([0, 7, 0, 1, 62])
    tokens = torch.randint(len(_MIXED), (99,), generator=trial.generator, dtype=torch.int32)
    x, before = trial.random(99, 64), trial.random(99, 96)

    def compute(ops: Backend) -> Tensor:
        out, rows, *groups = (t.to(ops.device, copy=True) for t in (before, x, tokens, counts))
        _bank(ops, shape, contents).add_grouped(out, rows, _assignment(ops, _MIXED), *groups)
        return out[:70]  # the rest are for the experts of other ranks

    trial.compare(compute, _ROUNDINGS)


def replay(trial: Trial) -> None:
    """A graph of an empty bank and the base alone sees later adapters and assignments."""
    ops, shape = trial.backend, StackedLoRAShape(_SLOTS, 64, 96, 3, 16, trial.dtype)
    bank, assignment = ops.lora.allocate(shape), _assignment(ops, [-1] * len(_MIXED))
    x, before = trial.random(len(_MIXED), 64), trial.random(len(_MIXED), 96)
    rows, base = x.to(ops.device), before.to(ops.device)

    def forward() -> Tensor:
        bank.add(out := base.clone(), rows, assignment)
        return out

    graph = ops.capture(forward)
    for slots in (_MIXED, _MIXED[::-1]):
        contents, expected = _contents(trial, shape), before.clone()
        for slot, terms in enumerate(contents):
            bank.store(slot, terms)
        assignment.slots.copy_(torch.tensor(slots))
        _bank(trial.reference, shape, contents).add(
            expected, x, _assignment(trial.reference, slots)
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
