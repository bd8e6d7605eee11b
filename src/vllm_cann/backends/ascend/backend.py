"""The operators, as calls to torch_npu."""

import logging
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache as memoized
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
import torch_npu
from numpy.typing import NDArray
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn import functional
from torch_npu import npu

from vllm_cann.backends.ascend import (
    encoder_attention,
    formats,
    guards,
    qk_norm_rope,
    quant,
    rope,
    sampling,
)
from vllm_cann.backends.ascend.attention import (
    AtbAttention,
    Attention,
    AttentionInputs,
    FusedInferAttention,
    WideHeadAttention,
)
from vllm_cann.backends.ascend.attention_metadata import AscendAttentionMetadata
from vllm_cann.backends.ascend.context import AscendContext
from vllm_cann.backends.ascend.graphs import AclGraphPieces, Capture, GraphResources
from vllm_cann.backends.ascend.indexer import AscendIndexer
from vllm_cann.backends.ascend.logits import QuantizedHead, float32_matmul, pack_head
from vllm_cann.backends.ascend.lora import AscendLoRA
from vllm_cann.backends.ascend.mamba import AscendMamba
from vllm_cann.backends.ascend.matmul_reduce_scatter import fused_matmul_reduce_scatter
from vllm_cann.backends.ascend.mla import AscendMLA
from vllm_cann.backends.ascend.moe import AscendMoE
from vllm_cann.backends.ascend.quant_kv_cache import (
    KVQuantizer,
    QuantizedKVAttention,
    QuantizedKVCache,
)
from vllm_cann.hardware import Chip
from vllm_cann.ops import (
    AttentionMetadata,
    AttentionOptions,
    GatedActivation,
    Graph,
    KVCache,
    QKNorms,
    QuantizedActivation,
    QuantizedLinear,
    QuantizedWeight,
    QuantSpec,
    QuantSupport,
    UnsupportedError,
)
from vllm_cann.ops.interface import split_gated_heads
from vllm_cann.ops.kv_cache import CachePart

logger = logging.getLogger("vllm.cann")

_ATTENTION = {"atb": AtbAttention, "fused_infer": FusedInferAttention}


def _gated_order(tokens: int, heads: int, kv_heads: int, device: torch.device) -> Tensor:
    """The numbers of all tokens' query heads, then of their keys, values and gates."""
    numbers = torch.arange(tokens * 2 * (heads + kv_heads), dtype=torch.int32, device=device)
    parts = split_gated_heads(numbers.view(tokens, -1), heads, kv_heads)
    return torch.cat([part.flatten() for part in parts])


class AscendBackend(AscendContext):
    """The back end for Ascend NPUs."""

    launches_are_costly = queues_work = True
    graphs_are_ragged = False
    _is_for_ge = False  # GE fuses norms and rope itself, and cannot convert all fused operators

    def __init__(self, chip: Chip, index: int, nz_mode: int) -> None:
        super().__init__(chip, index, nz_mode)
        self._attention = _ATTENTION[chip.attention](self.device, self.pages)
        self.pages.head_axis = self._attention.head_axis
        self.causal_mask = self._attention.mask
        self._quantized_attention: Attention | None = None  # made with the first 8-bit cache
        self._graph_resources: Callable[[], GraphResources | None] = lambda: None
        self._unit_weights: dict[tuple[int, torch.dtype], Tensor] = {}
        self._qk_norm_verdicts: dict[tuple[object, ...], bool] = {}
        self.moe = AscendMoE(self, self._is_for_ge)
        self.mla = AscendMLA(self)
        self.indexer = AscendIndexer(self)
        self.mamba = AscendMamba(self)
        self.lora = AscendLoRA(self)

    def __str__(self) -> str:
        return f"{self.device}, an {self.chip}"

    # The host and the device

    def upload(self, source: Tensor, target: Tensor) -> None:
        # torch_npu keeps a pinned block out of use until the copies from it are over.
        target.copy_(source.pin_memory(), non_blocking=True)

    def to_device(self, values: object, dtype: torch.dtype) -> Tensor:
        source = torch.as_tensor(values, dtype=dtype)
        self.upload(source, target := torch.empty_like(source, device=self.device))
        return target

    def download(self, tensors: Sequence[Tensor]) -> Callable[[], Sequence[Tensor]]:
        copies = [tensor.contiguous().to("cpu", non_blocking=True) for tensor in tensors]
        done = self._stream.record_event()

        def wait() -> Sequence[Tensor]:
            done.synchronize()
            return copies

        return wait

    def checking_indices(self) -> AbstractContextManager[object]:
        return guards.IndicesInRange()

    # Weights

    def pack_weight(self, weight: Tensor) -> Tensor:
        in_nz = self.nz_mode == 2 and weight.dtype != torch.float32 and min(weight.shape) > 1
        return formats.cast(weight, formats.NZ) if in_nz else weight

    def pack_table(self, weight: Tensor) -> Tensor:
        return weight  # from NZ rows cannot be gathered, and the 310P has no float32 result

    def unpack_weight(self, packed: Tensor) -> Tensor:
        return formats.cast(packed, formats.ND) if formats.is_nz(packed) else packed.clone()

    def plain_alias(self, packed: Tensor) -> Tensor:
        return formats.as_nd(packed) if formats.is_nz(packed) else packed

    def repack_weight(self, packed: Tensor, weight: Tensor) -> None:
        packed.copy_(self.pack_weight(weight) if formats.is_nz(packed) else weight)

    # Layers

    def linear(
        self, x: Tensor, packed: Tensor, bias: Tensor | None, dtype: torch.dtype | None = None
    ) -> Tensor:
        if dtype == torch.float32 and x.dtype != dtype:
            wide = float32_matmul(self.chip, x, packed)
            return wide if bias is None else wide.add_(bias)
        result = functional.linear(x, packed, bias)
        return result if dtype is None else result.to(dtype)

    def embedding(self, ids: Tensor, packed: Tensor) -> Tensor:
        return functional.embedding(ids, packed)

    def rms_norm(self, x: Tensor, weight: Tensor | None, epsilon: float) -> Tensor:
        weight = self._unit_weight(x) if weight is None else weight
        if weight.dtype != x.dtype:  # the operator takes one type, and Gemma's weight is wider
            return self.rms_norm(x.float(), weight.float(), epsilon).to(x.dtype)
        normed: Tensor = torch_npu.npu_rms_norm(x, weight, epsilon)[0]
        return normed

    def add_rms_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor | None, epsilon: float
    ) -> tuple[Tensor, Tensor]:
        weight = self._unit_weight(x) if weight is None else weight
        if not x.dtype == residual.dtype == weight.dtype:
            wide = self.add_rms_norm(x.float(), residual.float(), weight.float(), epsilon)
            return wide[0].to(x.dtype), wide[1].to(x.dtype)
        normed, _, total = torch_npu.npu_add_rms_norm(x, residual, weight, epsilon)
        return normed, total

    def gemma_rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        if not self._has_gemma_rms_norm(x, weight):
            return super().gemma_rms_norm(x, weight, epsilon)
        normed: Tensor = torch_npu.npu_gemma_rms_norm(x.contiguous(), weight, epsilon)[0]
        return normed

    def add_gemma_rms_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, epsilon: float
    ) -> tuple[Tensor, Tensor]:
        if not self._has_gemma_rms_norm(x, weight) or residual.dtype != x.dtype:
            return super().add_gemma_rms_norm(x, residual, weight, epsilon)
        total = x + residual
        return self.gemma_rms_norm(total, weight, epsilon), total

    def _has_gemma_rms_norm(self, x: Tensor, weight: Tensor) -> bool:
        has_operator = self.chip.operators.gemma_rms_norm and not self._is_for_ge
        return has_operator and x.dtype == weight.dtype and x.numel() > 0

    def _unit_weight(self, x: Tensor) -> Tensor:
        key = x.shape[-1], x.dtype
        if key not in self._unit_weights:
            self._unit_weights[key] = x.new_ones(x.shape[-1])
        return self._unit_weights[key]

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
        sizes = max(query.shape[1], key.shape[1]) // head_size, head_size, table.shape[1]
        if halves and not self._is_for_ge and rope.suits_mrope(self.chip, *sizes):
            rows, table = self.once_a_pass(rope.lookup, positions, table, query.dtype, axes)
            heads = query.contiguous(), key.contiguous()
            query, key = torch_npu.npu_mrope(rows, *heads, table, head_size, mrope_section=[0] * 3)
            return query, key
        angles = self.once_a_pass(rope.Angles.gather, positions, table, halves, query.dtype, axes)
        query, key = rope.rotate(self.chip, [query, key], head_size, table, angles)
        return query, key

    def rope_query(
        self, positions: Tensor, query: Tensor, head_size: int, table: Tensor, halves: bool
    ) -> Tensor:
        angles = self.once_a_pass(rope.Angles.gather, positions, table, halves, query.dtype, None)
        return rope.rotate(self.chip, [query], head_size, table, angles)[0]

    def fuses_qk_norms(self, norms: QKNorms, table: Tensor, halves: bool) -> bool:
        if not self._has_qk_norm_rope(norms, table, halves):
            return False
        case = norms.heads, norms.kv_heads, norms.query_weight.dtype
        if case not in self._qk_norm_verdicts:
            fault = qk_norm_rope.find_fault(self, norms)
            self._qk_norm_verdicts[case] = fault is None
            if fault is not None:
                logger.warning("Not fusing the query and key norms with rope, as %s", fault)
        return self._qk_norm_verdicts[case]

    def _has_qk_norm_rope(self, norms: QKNorms, table: Tensor, halves: bool) -> bool:
        has_operator = self.chip.operators.qkv_norm_rope_cache and not self._is_for_ge
        return has_operator and qk_norm_rope.fits(norms, table, halves)

    def qk_norm_rope(
        self,
        positions: Tensor,
        qkv: Tensor,
        norms: QKNorms,
        table: Tensor,
        halves: bool,
        axes: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        if len(qkv) > qk_norm_rope.MAX_TOKENS or not self._has_qk_norm_rope(norms, table, halves):
            return super().qk_norm_rope(positions, qkv, norms, table, halves, axes)
        angles = self.once_a_pass(rope.Angles.gather, positions, table, halves, qkv.dtype, axes)
        slots = self.once_a_pass(qk_norm_rope.skipped_slots, positions)
        query, key, value = self.call_untraced(
            partial(qk_norm_rope.run, norms),
            [qkv, angles.cos, angles.sin, slots],
            [(len(qkv), width) for width in norms.widths],
        )
        return query, key, value

    def split_gated_qkv(self, qkv: Tensor, heads: int, kv_heads: int) -> list[Tensor]:
        """One gather of heads, in place of a copy of each of the four parts."""
        tokens = len(qkv)
        counts = heads, kv_heads, kv_heads, heads
        order = self.once_a_pass(memoized, _gated_order)(tokens, heads, kv_heads, qkv.device)
        rows = qkv.reshape(len(order), -1).index_select(0, order)
        parts = torch.split(rows, [tokens * count for count in counts])
        return [part.view(tokens, count, -1) for part, count in zip(parts, counts, strict=True)]

    def swiglu(self, x: Tensor) -> Tensor:
        if self.chip.features.needs_aligned_shapes and x.shape[-1] % 64:
            gate, up = x.chunk(2, -1)
            return functional.silu(gate) * up
        result: Tensor = torch_npu.npu_swiglu(x)
        return result

    def gated_activation(self, x: Tensor, activation: GatedActivation) -> Tensor:
        gate, up = activation.split(x)
        if activation.function != "silu":  # `npu_gelu_mul` takes rows of at most 1,024
            approximate = "tanh" if activation.function == "gelu_tanh" else "none"
            return functional.gelu(gate, approximate=approximate) * up
        limit = min(activation.limit, torch.finfo(x.dtype).max)
        if not self.chip.operators.clipped_swiglu:
            gate = gate.clamp(max=limit)
            up = up.clamp(-limit, limit) + activation.beta
            return gate * torch.sigmoid(gate * activation.alpha) * up
        result: Tensor = torch_npu.npu_clipped_swiglu(
            x.contiguous(),
            alpha=activation.alpha,
            limit=limit,
            bias=activation.beta,
            interleaved=activation.is_interleaved,
        )
        return result

    # Quantized layers

    def quant_support(self, weight: QuantSpec, inputs: QuantSpec | None) -> QuantSupport:
        return quant.kernels(self.chip).support(weight, inputs)

    def pack_quantized(self, weight: QuantizedWeight, dtype: torch.dtype) -> QuantizedLinear:
        return quant.pack(weight, dtype, self.device, self.chip, in_nz=self.nz_mode > 0)

    def pack_quantized_head(self, weight: QuantizedWeight, dtype: torch.dtype) -> QuantizedLinear:
        return pack_head(weight, dtype, self.device, self.chip, in_nz=self.nz_mode > 0)

    def quantized_linear(
        self,
        x: Tensor | QuantizedActivation,
        packed: QuantizedLinear,
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        if isinstance(x, Tensor) and x.dim() != 2:
            rows = self.quantized_linear(x.reshape(-1, x.shape[-1]), packed, dtype)
            return rows.view(*x.shape[:-1], -1)
        if isinstance(packed, QuantizedHead):
            assert isinstance(x, Tensor)
            return packed(x).to(dtype or x.dtype)
        assert isinstance(packed, quant.AscendQuantizedLinear)
        return packed(x) if dtype is None else packed(x).to(dtype)

    def add_rms_norm_quant(
        self,
        next_linear: QuantizedLinear | None,
        x: Tensor,
        residual: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        epsilon: float,
    ) -> tuple[Tensor | QuantizedActivation, Tensor]:
        can_fuse = x.dtype == residual.dtype == weight.dtype and self.chip.operators.norm_quant
        if can_fuse and isinstance(next_linear, quant.W8A8Linear):
            return next_linear.add_rms_norm_quant(x, residual, weight, bias, epsilon)
        return super().add_rms_norm_quant(next_linear, x, residual, weight, bias, epsilon)

    # Attention

    def check_attention(self, options: AttentionOptions, head_size: int) -> None:
        family = self._float_attention(head_size)
        sinks = options.sinks
        at_size = f" at head size {head_size}" if self._attention.has_window else ""
        unsupported = {
            f"a sliding window{at_size}": options.window and not family.has_window,
            f"sinks{at_size}": sinks is not None and head_size not in family.sink_head_sizes,
            "sinks in float16": at_size and sinks is not None and sinks.dtype == torch.float16,
            "a soft cap": options.soft_cap,
            "ALiBi": options.alibi_slopes is not None,
        }
        if names := [name for name, is_used in unsupported.items() if is_used]:
            raise UnsupportedError(f"the {self.chip} has no attention with {' or '.join(names)}")

    def allocate_part(self, part: CachePart, blocks: int, block_size: int) -> Tensor:
        shape = part.block_shape(block_size)
        if part.tokens_per_entry is None:
            return self.pages.zeros(blocks, *shape, dtype=part.dtype)
        if part.head_axis is None:  # the operators want an axis of heads all the same
            return self.pages.zeros(blocks, shape[0], 1, *part.shape, dtype=part.dtype)
        entries, kv_heads, head_size = shape
        dtypes = *self.chip.dtypes, *["int8"] * self.chip.operators.quantized_kv_attention
        fits = entries in self.chip.block_sizes_for(head_size)
        fits &= part.dtype != torch.int8 or head_size <= self.chip.largest_head
        if not fits or str(part.dtype).removeprefix("torch.") not in dtypes:
            raise UnsupportedError(
                f"the {self.chip} has no attention for {part.dtype} heads of size {head_size} in "
                f"blocks of {entries}"
            )
        return self._attention.zeroed_pages(blocks, entries, kv_heads, head_size, part.dtype)

    def supports_quantized_kv_cache(self, options: AttentionOptions) -> bool:
        is_plain = not options.window and options.sinks is None
        return self.chip.operators.quantized_kv_attention and is_plain

    def with_kv_scales(self, cache: KVCache, scales: Tensor, dtype: torch.dtype) -> KVCache:
        if self._quantized_attention is None:
            self._quantized_attention = QuantizedKVAttention(self.device, self.pages)
        quantizers = (KVQuantizer(part, dtype, self.device) for part in scales)
        return QuantizedKVCache(cache.parts, *quantizers)

    def _attention_for(self, cache: KVCache, head_size: int) -> Attention:
        if not isinstance(cache, QuantizedKVCache):
            return self._float_attention(head_size)
        assert self._quantized_attention is not None
        return self._quantized_attention

    def _float_attention(self, head_size: int) -> Attention:
        if self.chip.largest_head < head_size <= self.chip.largest_paged_head:
            return self._wide_head_attention
        return self._attention

    @cached_property
    def _wide_head_attention(self) -> Attention:
        """First asked for by `check_attention`, so never during a capture."""
        return WideHeadAttention(self.device, self.pages)

    def write_cache(self, key: Tensor, value: Tensor, cache: KVCache, slots: Tensor) -> None:
        family = self._attention_for(cache, key.shape[2])
        family.store(key.contiguous(), value.contiguous(), cache, slots)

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
        family = self._attention_for(cache, query.shape[2])

        def store(slots: Tensor) -> AttentionInputs:
            if key is None or value is None:
                return AttentionInputs(query.contiguous(), None, None, out, cache, options)
            keys, values = key.contiguous(), value.contiguous()
            family.store(keys, values, cache, slots)
            return AttentionInputs(query.contiguous(), keys, values, out, cache, options)

        if self.capture_in_progress is not None:
            family.attend_in_graph(store(batch.slot_mapping), batch, self.capture_in_progress)
            return
        step = self.once_a_pass(AscendAttentionMetadata, batch, options.is_causal)
        if step.tokens < len(query):
            out[step.tokens :].zero_()
            query, out = query[: step.tokens], out[: step.tokens]
            key, value = (None if x is None else x[: step.tokens] for x in (key, value))
        if step.tokens:
            family.attend(inputs := store(step.slots), step)
            family.attend_within_images(inputs, step)

    def encoder_attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        starts: NDArray[np.int32],
        options: AttentionOptions,
        out: Tensor,
    ) -> None:
        encoder_attention.check(self.chip, query.shape[2], query.dtype)
        if (tokens := int(starts[-1])) < len(out):
            out[tokens:].zero_()
        if tokens:
            real = [x[:tokens] for x in (query, key, value)]
            mask = self.causal_mask
            out[:tokens] = encoder_attention.attend(self.chip, real, starts, options, mask)

    # Sampling

    def argmax(self, logits: Tensor) -> Tensor:
        return logits.argmax(1)

    def top_k_top_p(self, logits: Tensor, k: Tensor | None, p: Tensor | None) -> Tensor:
        return sampling.top_k_top_p(self.chip, logits, k, p)

    def sample(self, logits: Tensor, draws: Tensor) -> Tensor:
        return sampling.sample(logits, draws)

    # Several ranks, and several streams

    def collective(
        self, call: Callable[[Tensor, Tensor], None], x: Tensor, rows: int | None
    ) -> Tensor:
        out = x if rows is None else x.new_empty(rows, *x.shape[1:])
        call(out, x)  # an ACL graph can capture a collective
        return out

    def matmul_reduce_scatter(
        self, group: ProcessGroup, packed: Tensor
    ) -> Callable[[Tensor, Tensor], Tensor] | None:
        return fused_matmul_reduce_scatter(self.chip, group, packed)

    def on_side_stream(
        self, function: Callable[[Tensor], Tensor], x: Tensor
    ) -> Callable[[], Tensor]:
        main, side = npu.current_stream(), self._side_stream
        side.wait_stream(main)
        with npu.stream(side):
            result = function(x)

        # The default keeps x alive. The result's memory is reused only after a later `wait_stream`.
        def finish(x: Tensor = x) -> Tensor:
            main.wait_stream(side)
            return result

        return finish

    @cached_property
    def _side_stream(self) -> Any:
        return npu.Stream()

    # Graphs

    def capture(self, function: Callable[[], Tensor]) -> Graph:
        return self.capture_quickly(function)

    def capture_quickly(self, function: Callable[[], Tensor]) -> Graph:
        self._warm_up(function)
        return self._record(function)

    def _warm_up(self, function: Callable[[], Tensor]) -> None:
        with self._capturing(Capture()), guards.RecordableOnly():
            function()

    def _record(self, function: Callable[[], Tensor]) -> Graph:
        # torch_npu retires a pool with its last graph.
        resources = self._graph_resources() or GraphResources(self._stream)
        self._graph_resources = weakref.ref(resources)
        recording = AclGraphPieces(resources)
        with self._capturing(recording):
            return recording.record(function)

    def graph_break(self, callback: Callable[..., None], *tensors: Tensor) -> None:
        if self.capture_in_progress is None:
            callback(*tensors)
        else:
            self.capture_in_progress.graph_break(callback, *tensors)

    @contextmanager
    def _capturing(self, capture: Capture) -> Iterator[None]:
        self.capture_in_progress = capture
        try:
            with torch.inference_mode(), self.forward_pass():
                yield
        finally:
            self.capture_in_progress = None
