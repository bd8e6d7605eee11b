"""Experts, as calls to kernels. Arguments are in the order of the structs in csrc/cpu/."""

from collections.abc import Sequence

import torch
from torch import Tensor

from vllm_cann.backends.cpu import calls
from vllm_cann.backends.cpu.context import CpuContext
from vllm_cann.backends.cpu.library import typed
from vllm_cann.backends.cpu.memory import return_freed_memory
from vllm_cann.backends.cpu.quant import CpuQuantizedLinear
from vllm_cann.ops.moe import ExpertOwners, MoEOps, PackedExperts, Routing, Rows, TokenPermutation
from vllm_cann.ops.quant import QuantizedLinear, QuantizedWeight


class CpuMoE(MoEOps):
    """The MoE operators of the CPU back end."""

    def __init__(self, backend: CpuContext) -> None:
        self._backend = backend

    def pack(self, weights: Tensor) -> Tensor:
        return_freed_memory()
        packed = self._backend.arena.empty_like(weights)
        self.repack(packed, weights)
        return packed

    def unpack(self, packed: Tensor) -> Tensor:
        return torch.stack([self._backend.unpack_weight(matrix) for matrix in packed])

    def repack(self, packed: Tensor, weights: Tensor) -> None:
        for target, matrix in zip(packed, weights, strict=True):
            self._backend.repack_weight(target, matrix)

    def pack_quantized(
        self, weights: Sequence[QuantizedWeight], dtype: torch.dtype
    ) -> QuantizedLinear:
        return_freed_memory()
        return CpuQuantizedLinear.of_each(weights, self._backend.arena)

    def memory_by_expert(self, packed: PackedExperts) -> list[Tensor]:
        if isinstance(packed, Tensor):
            return [packed.data.view(len(packed), -1).view(torch.int8)]
        assert isinstance(packed, CpuQuantizedLinear)
        arrays = packed.tensors.values()
        return [array.view(packed.matrices, -1).view(torch.int8) for array in arrays]

    def place(
        self, chosen: Tensor, replica_indices: Tensor, table: Tensor, is_identity: bool = False
    ) -> Tensor:
        calls.require(
            chosen.dtype == replica_indices.dtype == table.dtype == torch.int32,
            "the indices are not int32",
        )
        calls.require(len(replica_indices) == len(chosen), "a token has no replica index")
        physical_ids = torch.empty(chosen.shape, dtype=torch.int32)
        operands = (x.contiguous() for x in (chosen, replica_indices, table))
        self._backend.launch("place", physical_ids, *operands, *chosen.shape, *table.shape)
        return physical_ids

    def route(self, logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        tokens, experts = logits.shape
        logits = calls.as_rows(logits)
        groups = routing.top_k if routing.one_per_group else routing.groups
        top_groups = groups if routing.one_per_group else routing.top_groups
        problem = routing.problem(experts)
        calls.require(problem is None, str(problem))
        weights = torch.empty(tokens, routing.top_k, dtype=torch.float32)
        chosen = torch.empty(tokens, routing.top_k, dtype=torch.int32)
        self._backend.launch(
            "route",
            weights,
            chosen,
            *typed(logits),
            tokens,
            logits.stride(0),
            experts,
            *typed(routing.bias),
            *typed(routing.factors),
            routing.top_k,
            groups,
            top_groups,
            routing.sigmoid,
            routing.one_per_group,
            routing.renormalize,
            float(routing.scale),
        )
        return weights, chosen

    def sort(
        self,
        x: Tensor,
        chosen: Tensor,
        experts: int,
        next_weights: PackedExperts | None = None,
        held: range | None = None,
    ) -> tuple[Rows, TokenPermutation]:
        held = held or range(experts)
        calls.require(
            chosen.dtype == torch.int32 and len(chosen) == len(x),
            "the chosen experts are not int32 with a row for each token",
        )
        x = calls.as_rows(x)
        size = x.element_size()
        rows = torch.empty(chosen.numel(), x.shape[1], dtype=x.dtype)
        order = TokenPermutation(
            torch.empty(len(held), dtype=torch.int64), torch.empty(len(rows), dtype=torch.int32)
        )
        sizes = *chosen.shape, experts, held.start, len(held), x.stride(0) * size, x.shape[1] * size
        self._backend.launch("sort_by_expert", rows, *order, x, chosen.contiguous(), *sizes)
        return rows, order

    def owners(self, chosen: Tensor, order: TokenPermutation) -> ExpertOwners:
        tokens = torch.empty_like(order.places)
        self._backend.launch("find_owners", tokens, order.places, *chosen.shape)
        return ExpertOwners(tokens)

    def multiply(self, rows: Rows, packed: PackedExperts, counts: Tensor) -> Tensor:
        assert isinstance(rows, Tensor) and isinstance(packed, Tensor | CpuQuantizedLinear)
        rows = calls.as_rows(rows)
        if isinstance(packed, Tensor):
            calls.require(rows.dtype == packed.dtype, "the rows have another type than the weights")
            kernel = "grouped_linear"
            experts, columns, depth = packed.shape
            arguments = packed, *typed(None), len(rows), rows.stride(0), columns, depth
        else:
            kernel = packed.kernel.grouped
            experts, columns, depth = packed.matrices, packed.columns, packed.depth
            arguments = len(rows), rows.stride(0), *packed.arguments  # type: ignore[assignment]
        calls.require((len(counts), rows.shape[1]) == (experts, depth), "rows do not fit weights")
        out = torch.empty(len(rows), columns, dtype=rows.dtype)
        self._backend.launch(kernel, *typed(out), *typed(rows), *arguments, counts, experts)
        return out

    def add_bias(self, rows: Tensor, bias: Tensor, counts: Tensor) -> Tensor:
        calls.require(bias.shape == (len(counts), rows.shape[1]), "the biases do not fit the rows")
        calls.require(rows.is_contiguous(), "the rows are not dense")
        operands = *typed(rows), *typed(bias.contiguous())
        self._backend.launch("add_expert_bias", *operands, *rows.shape, counts, len(counts))
        return rows

    def swiglu(self, x: Tensor, next_weights: PackedExperts | None = None) -> Rows:
        return self._backend.swiglu(x)

    def combine(
        self, rows: Tensor, order: TokenPermutation, weights: Tensor, has_gaps: bool = False
    ) -> Tensor:
        calls.require(len(rows) == len(order.places) == weights.numel(), "a choice has no row")
        rows = calls.as_rows(rows)
        out = torch.empty(len(weights), rows.shape[1], dtype=rows.dtype)
        operands = *typed(out), *typed(rows), *typed(weights.contiguous()), order.places
        self._backend.launch("combine", *operands, *weights.shape, rows.stride(0), rows.shape[1])
        return out
