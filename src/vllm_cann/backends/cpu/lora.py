"""The LoRA operators on the CPU, with weights laid out as csrc/cpu/lora.cpp reads them."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from vllm_cann.backends.cpu import calls
from vllm_cann.backends.cpu.context import CpuContext
from vllm_cann.backends.cpu.library import typed
from vllm_cann.backends.cpu.quant import PANEL_ROWS
from vllm_cann.hardware import host_memory
from vllm_cann.ops.lora import (
    LoRAMapping,
    LoRAOps,
    LoRAWeights,
    StackedLoRAShape,
    StackedLoRAWeights,
)

_TERM_FIELDS = 5


def _padded(size: int, step: int) -> int:
    return size + -size % step


def _in_whole_panels(matrices: Tensor) -> Tensor:
    _, rows, depth = matrices.shape
    return functional.pad(matrices, (0, depth % 2, 0, -rows % PANEL_ROWS))


class _CpuStackedWeights(StackedLoRAWeights):
    """One layer's slots.

    A slot's terms are packed end to end, so time depends on the actual rank.
    """

    def __init__(self, backend: CpuContext, shape: StackedLoRAShape) -> None:
        super().__init__(shape)
        self._backend = backend
        rank = _padded(shape.rank, PANEL_ROWS)
        width = shape.terms * (_padded(shape.inputs, 2) + PANEL_ROWS) + shape.outputs
        size = shape.slots, shape.groups * rank * width
        if size[0] * size[1] * shape.dtype.itemsize > host_memory().free:
            raise torch.OutOfMemoryError("the host's memory is full")
        self._weights = torch.zeros(size, dtype=shape.dtype)
        self._terms = torch.zeros(shape.slots, shape.terms, _TERM_FIELDS, dtype=torch.int64)

    def store(self, slot: int, terms: Sequence[LoRAWeights]) -> None:
        self._terms[slot] = 0
        if not terms:
            return
        free = self._weights[slot]

        def pack(matrices: Tensor) -> int:
            nonlocal free
            plain = matrices.flatten(0, 1)
            packed = free[: plain.numel()].view(plain.shape)
            free = free[plain.numel() :]
            self._backend.pack_panels(packed, plain)
            return packed.data_ptr()

        a = pack(torch.cat([_in_whole_panels(term.a) for term in terms], 1))
        for at, term in enumerate(terms):
            _, width, rank = term.b.shape
            calls.require(term.start + width <= self.shape.outputs, "a term is too wide")
            b = pack(_in_whole_panels(term.b))
            self._terms[slot, at] = torch.tensor([a, b, rank, term.start, width])

    def add(self, out: Tensor, x: Tensor, mapping: LoRAMapping) -> None:
        self._launch(out, x, mapping, None, None)

    def add_grouped(
        self, out: Tensor, x: Tensor, mapping: LoRAMapping, tokens: Tensor, counts: Tensor
    ) -> None:
        self._launch(out, x, mapping, tokens.int(), counts)

    def _launch(self, out: Tensor, x: Tensor, mapping: LoRAMapping, *groups: Tensor | None) -> None:
        shape = self.shape
        count = len(x)
        fits = out.shape == (count, shape.outputs) and out.stride(1) == 1
        if x.is_floating_point():
            fits &= x.shape[1] == shape.inputs and x.dtype == shape.dtype
            rows = calls.as_rows(x)
            inputs = rows, rows.stride(0), None
        else:
            inputs = None, 0, x.long().contiguous()  # type: ignore[assignment]
        calls.require(fits, "the activations do not fit the adapters")
        self._backend.launch(
            "add_adapters",
            *typed(out),
            out.stride(0),
            *inputs,
            count,
            shape.inputs,
            *typed(self._weights),
            self._terms,
            shape.terms,
            mapping.slots,
            *groups,
            shape.groups,
        )


class CpuLoRA(LoRAOps):
    def __init__(self, backend: CpuContext) -> None:
        self._backend = backend

    def allocate(self, shape: StackedLoRAShape) -> StackedLoRAWeights:
        return _CpuStackedWeights(self._backend, shape)
