"""The operators, as calls to kernels. Arguments are in the order of the structs in csrc/cpu/."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.distributed import ProcessGroup

from vllm_cann.backends.cpu import calls, collectives
from vllm_cann.backends.cpu.context import CpuContext
from vllm_cann.backends.cpu.graphs import CpuGraph, GraphRecorder
from vllm_cann.backends.cpu.indexer import CpuIndexer
from vllm_cann.backends.cpu.library import Argument, KernelLibrary, typed
from vllm_cann.backends.cpu.lora import CpuLoRA
from vllm_cann.backends.cpu.mamba import CpuMamba
from vllm_cann.backends.cpu.memory import (
    GraphPool,
    cache_zeros,
    release_huge_pages,
    return_freed_memory,
    transient,
)
from vllm_cann.backends.cpu.mla import CpuMLA
from vllm_cann.backends.cpu.moe import CpuMoE
from vllm_cann.backends.cpu.quant import KERNELS, PANEL_ROWS, CpuQuantizedLinear
from vllm_cann.ops import (
    GROUP,
    AttentionMetadata,
    AttentionOptions,
    GatedActivation,
    KVCache,
    QuantizedActivation,
    QuantizedLinear,
    QuantizedWeight,
    QuantSpec,
    QuantSupport,
    UnsupportedError,
)
from vllm_cann.ops.interface import HostCollectives
from vllm_cann.ops.kv_cache import CachePart
from vllm_cann.ops.lut4 import lut4_table, rounded_by_trial

_GATE_FUNCTIONS = "silu", "gelu", "gelu_tanh"  # as numbered in csrc/cpu/rowwise.cpp


@dataclass(frozen=True)
class _QuantizedCache(KVCache):
    scales: Tensor


class CpuBackend(CpuContext):
    """The back end that runs on the host, with the kernels in csrc/cpu/."""

    def __init__(self, library: KernelLibrary, threads: int) -> None:
        super().__init__(library)
        self.threads = threads
        self.graph_pool = GraphPool()
        self.moe = CpuMoE(self)
        self.mla = CpuMLA(self)
        self.indexer = CpuIndexer(self)
        self.mamba = CpuMamba(self)
        self.lora = CpuLoRA(self)
        self.launch("use_threads", threads)

    def __str__(self) -> str:
        return f"cpu, with {self.library.level} kernels on {self.threads} threads"

    def pack_weight(self, weight: Tensor) -> Tensor:
        return_freed_memory()  # free earlier unpacked weights, or loading would hold two copies
        packed = self.arena.empty_like(weight)
        self.repack_weight(packed, weight)
        return packed

    def unpack_weight(self, packed: Tensor) -> Tensor:
        return self.embedding(torch.arange(len(packed)), packed)

    def repack_weight(self, packed: Tensor, weight: Tensor) -> None:
        if packed.dtype != torch.bfloat16:
            self.pack_panels(packed, weight)
            return
        used = torch.zeros(1, dtype=torch.int64)
        self.launch(
            "pack_compressed", packed, calls.source_for(packed, weight), *packed.shape, used
        )
        panels = packed[: len(packed) // PANEL_ROWS * PANEL_ROWS]
        if packed.shape[1] % 2 == 0:
            release_huge_pages(packed.data_ptr() + int(used), packed.data_ptr() + panels.nbytes)

    def linear(
        self, x: Tensor, packed: Tensor, bias: Tensor | None, dtype: torch.dtype | None = None
    ) -> Tensor:
        columns, depth = packed.shape
        calls.require(x.dtype == packed.dtype and x.shape[-1] == depth, "x does not fit the weight")
        rows = calls.as_rows(x)
        out = self._empty_result(x, columns, dtype)
        sizes = len(rows), rows.stride(0), columns, depth
        self.launch("linear", *typed(out), *typed(rows), packed, *typed(bias), *sizes)
        return out

    def _empty_result(self, x: Tensor, columns: int, dtype: torch.dtype | None) -> Tensor:
        """Allocate a matmul's result. A graph recorder must see the allocation to pool it."""
        allocate = transient if self._recorder is None else torch.empty
        return allocate((*x.shape[:-1], columns), dtype=dtype or x.dtype)

    def embedding(self, ids: Tensor, packed: Tensor) -> Tensor:
        out = torch.empty((*ids.shape, packed.shape[1]), dtype=packed.dtype)
        self.submit(calls.gather_rows(out, packed, _int64(ids), is_packed=True))
        return out

    def rms_norm(self, x: Tensor, weight: Tensor | None, epsilon: float) -> Tensor:
        out = _dense_like(x)
        self.submit(calls.norm(out, x, weight, epsilon))
        return out

    def add_rms_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor | None, epsilon: float
    ) -> tuple[Tensor, Tensor]:
        calls.require(residual.shape == x.shape, "the residual has another shape than x")
        out, total = _dense_like(x), _dense_like(x)
        self.submit(calls.norm(out, x, weight, epsilon, residual.contiguous(), total))
        return out, total

    def rope(
        self,
        positions: Tensor,
        query: Tensor,
        key: Tensor,
        head_size: int,
        table: Tensor,
        halves: bool,
        axes: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        rotate = self._rotation(positions, head_size, table, halves, axes)
        return rotate(query), rotate(key)

    def rope_query(
        self, positions: Tensor, query: Tensor, head_size: int, table: Tensor, halves: bool
    ) -> Tensor:
        return self._rotation(positions, head_size, table, halves, None)(query)

    def _rotation(
        self, positions: Tensor, head_size: int, table: Tensor, halves: bool, axes: Tensor | None
    ) -> Callable[[Tensor], Tensor]:
        by_token = _int64(positions if axes is None else positions.T)
        count = 1 if axes is None else len(positions)
        lookup = *typed(table.contiguous()), by_token, axes, count, len(by_token)

        def rotate(x: Tensor) -> Tensor:
            out = _dense_like(x)
            rows = calls.as_rows(x)
            sizes = rows.stride(0), rows.shape[1], head_size, *table.shape
            self.launch("rope", *typed(out), *typed(rows), *lookup, *sizes, halves)
            return out

        return rotate

    def swiglu(self, x: Tensor) -> Tensor:
        return self._gate("swiglu", x)

    def gated_activation(self, x: Tensor, activation: GatedActivation) -> Tensor:
        function = _GATE_FUNCTIONS.index(activation.function)
        settings = map(float, (activation.limit, activation.alpha, activation.beta))
        return self._gate("gated_activation", x, function, activation.is_interleaved, *settings)

    def _gate(self, kernel: str, x: Tensor, *settings: float) -> Tensor:
        rows = calls.as_rows(x)
        size = x.shape[-1] // 2
        out = torch.empty((*x.shape[:-1], size), dtype=x.dtype)
        self.launch(kernel, *typed(out), *typed(rows), len(rows), rows.stride(0), size, *settings)
        return out

    def quant_support(self, weight: QuantSpec, inputs: QuantSpec | None) -> QuantSupport:
        return KERNELS.support(weight, inputs)

    def quantize_lut4(self, weight: Tensor, importance: Tensor) -> tuple[Tensor, Tensor]:
        rows, depth = weight.shape
        calls.require(depth % GROUP == 0, f"lut4 needs a multiple of {GROUP} inputs")
        calls.require(importance.shape == (depth,), "the importance does not fit the weight")
        codes = weight.new_empty((rows, depth), dtype=torch.int8)
        scales = weight.new_empty((rows, depth // GROUP), dtype=torch.float32)
        inputs = *typed(weight.contiguous()), importance.float().contiguous()
        tables = lut4_table(), rounded_by_trial()
        self.launch("quantize_lut4", codes, scales, *inputs, *tables, rows, depth)
        return codes, scales

    def pack_quantized(self, weight: QuantizedWeight, dtype: torch.dtype) -> QuantizedLinear:
        return_freed_memory()
        return CpuQuantizedLinear.of(weight, self.arena)

    def quantized_linear(
        self,
        x: Tensor | QuantizedActivation,
        packed: QuantizedLinear,
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        assert isinstance(x, Tensor) and isinstance(packed, CpuQuantizedLinear)
        calls.require(x.shape[-1] == packed.depth, "x does not fit the weight")
        rows = calls.as_rows(x)
        out = self._empty_result(x, packed.columns, dtype)
        kernel = packed.kernel.linear
        self.launch(kernel, *typed(out), *typed(rows), len(rows), rows.stride(0), *packed.arguments)
        return out

    def allocate_part(self, part: CachePart, blocks: int, block_size: int) -> Tensor:
        if part.head_axis is None:
            return cache_zeros((blocks, *part.block_shape(block_size)), part.dtype)
        entries, kv_heads, head_size = part.block_shape(block_size)
        calls.require(
            entries % PANEL_ROWS == 0, f"a block must be a multiple of {PANEL_ROWS} tokens"
        )
        width = head_size + -head_size % PANEL_ROWS
        # Keys and values are each the packed weight of one of attention's two matmuls.
        sides = (width, entries) if part.name == "v" else (entries, width)
        return cache_zeros((blocks, kv_heads, *sides), part.dtype)

    def with_kv_scales(self, cache: KVCache, scales: Tensor, dtype: torch.dtype) -> KVCache:
        return _QuantizedCache(cache.parts, scales.float().contiguous())

    def write_cache(self, key: Tensor, value: Tensor, cache: KVCache, slots: Tensor) -> None:
        pages = _pages(cache, key, value)
        key, value = (calls.as_rows(x.flatten(1)) for x in (key, value))
        strides = key.stride(0), value.stride(0)
        self.launch("write_cache", *pages, key, value, *strides, slots, len(key))

    def attention(
        self,
        query: Tensor,
        key: Tensor | None,
        value: Tensor | None,
        cache: KVCache,
        batch: AttentionMetadata,
        options: AttentionOptions,
        out: Tensor,
    ) -> None:
        pages = _pages(cache, query, out)
        if key is not None and value is not None:
            self.write_cache(key, value, cache, batch.slot_mapping)
        tokens, heads, _ = query.shape
        query = calls.as_rows(query.flatten(1))
        self.launch(
            "attend",
            *pages,
            out,
            query,
            query.stride(0),
            tokens,
            heads,
            batch.query_start_loc,
            batch.seq_lens,
            batch.block_table,
            len(batch.seq_lens),
            batch.block_table.stride(0),
            float(options.scale),
            float(options.soft_cap or 0),
            options.window,
            options.alibi_slopes,
            options.lookahead(tokens),
            *typed(options.sinks),
            None if options.ignores_lookaheads else batch.lookaheads,
        )

    def check_attention(self, options: AttentionOptions, head_size: int) -> None:
        if not options.is_causal and (options.soft_cap or options.alibi_slopes is not None):
            raise UnsupportedError("attention in both directions has no soft cap and no ALiBi")

    def encoder_attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        starts: NDArray[np.int32],
        options: AttentionOptions,
        out: Tensor,
    ) -> None:
        calls.require(query.dtype == key.dtype == value.dtype == out.dtype, "the types differ")
        calls.require(starts[-1] <= len(query), "the spans have more tokens than there are")
        rows = [calls.as_rows(x.flatten(1)) for x in (query, key, value)]
        out[starts[-1] :].zero_()
        self.launch(
            "encoder_attention",
            *typed(out),
            *rows,
            *(x.stride(0) for x in rows),
            query.shape[1],
            *key.shape[1:],
            torch.from_numpy(starts),
            len(starts) - 1,
            float(options.scale),
            options.window,
        )

    def argmax(self, logits: Tensor) -> Tensor:
        out = torch.empty(logits.shape[0], dtype=torch.int64)
        self.launch("argmax", out, *_logits(logits))
        return out

    def top_k_top_p(self, logits: Tensor, k: Tensor | None, p: Tensor | None) -> Tensor:
        self.launch("top_k_top_p", *_logits(logits), k, p)
        return logits

    def sample(self, logits: Tensor, draws: Tensor) -> Tensor:
        out = torch.empty(logits.shape[0], dtype=torch.int64)
        self.launch("sample", out, *_logits(logits), draws.float().contiguous())
        return out

    def host_collectives(self, group: ProcessGroup, timeout: float) -> HostCollectives | None:
        return collectives.connect(self, group, timeout)

    def find_in_shard(self, ids: Tensor, first: int, rows: int) -> tuple[Tensor, Tensor]:
        out = torch.empty((2, *ids.shape), dtype=torch.int64)
        self.launch("find_in_shard", out, _int64(ids), ids.numel(), first, rows)
        return out[0], out[1]

    def capture(self, function: Callable[[], Tensor]) -> CpuGraph:
        self._recorder = recorder = GraphRecorder(self.library, self.graph_pool)
        try:
            with torch.inference_mode(), recorder:
                output = function()
        finally:
            self._recorder = None
        return recorder.finish(output)

    def graph_break(self, callback: Callable[..., None], *tensors: Tensor) -> None:
        if self._recorder is None:
            callback(*tensors)
        else:
            self._recorder.graph_break(callback, *tensors)


def _pages(cache: KVCache, x: Tensor, other: Tensor) -> tuple[Argument, ...]:
    """The struct `Cache`, for a kernel on these two activations of [tokens, heads, head size]."""
    kv_scales = cache.scales if isinstance(cache, _QuantizedCache) else None
    is_alike = x.dtype == other.dtype and (kv_scales is not None or x.dtype == cache.keys.dtype)
    calls.require(is_alike, "activations and cache are of different types")
    return cache.keys, typed(x)[1], cache.values, *cache.keys.shape[1:3], x.shape[2], kv_scales


def _dense_like(x: Tensor) -> Tensor:
    return torch.empty(x.shape, dtype=x.dtype)


def _int64(indices: Tensor) -> Tensor:
    return indices.long().contiguous()


def _logits(logits: Tensor) -> tuple[Argument, ...]:
    calls.require(
        logits.dtype == torch.float32 and logits.stride(1) == 1, "logits are not float32 rows"
    )
    rows, columns = logits.shape
    return logits, rows, logits.stride(0), columns
