"""The operators, as calls to torch_npu."""

import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch
import torch_npu
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional
from torch_npu import npu

from vllm_cann.backends.ascend import (
    encoder_attention,
    formats,
    guards,
    heads,
    quantized,
    rope,
    sampling,
)
from vllm_cann.backends.ascend.adapters import AscendAdapters
from vllm_cann.backends.ascend.attention import Attention, FusedAttention, Operands, TiledAttention
from vllm_cann.backends.ascend.experts import AscendExperts
from vllm_cann.backends.ascend.graphs import Capture, GraphResources, Recording
from vllm_cann.backends.ascend.latent import AscendLatentAttention
from vllm_cann.backends.ascend.pages import AscendPages
from vllm_cann.backends.ascend.recurrent import AscendRecurrence
from vllm_cann.backends.ascend.rounded_cache import Codec, RoundedAttention, RoundedCache
from vllm_cann.backends.ascend.step import Step
from vllm_cann.hardware import Chip
from vllm_cann.ops import (
    AttentionBatch,
    AttentionOptions,
    Backend,
    Graph,
    IntegerWeight,
    KVCache,
    QuantizedLinear,
    RoundedInput,
    UnsupportedError,
)

T = TypeVar("T")


class AscendBackend(Backend):
    launches_are_costly = queues_work = True
    graphs_are_ragged = False

    def __init__(self, chip: Chip, index: int, nz_mode: int) -> None:
        """`nz_mode` says which weights are NZ: 0 none, 1 the quantized ones, 2 floats too."""
        self.chip, self.device = chip, torch.device("npu", index)
        self.nz_mode = 2 if chip.is_inference_series else nz_mode
        npu.set_device(self.device)
        self._stream = npu.current_stream()  # kept, as asking takes up to 0.1 ms
        npu.config.allow_internal_format = True
        npu.set_compile_mode(jit_compile=False)  # or the 310P compiles a kernel for each new shape
        family = TiledAttention if chip.is_inference_series else FusedAttention
        self.pages: AscendPages = AscendPages(self._stream, is_tiled=chip.is_inference_series)
        self._attention = family(self.device, self.pages)
        self._rounded_attention: Attention | None = None  # made with the first 8-bit cache
        self.capture_in_progress: Capture | None = None
        self._graph_resources: Callable[[], GraphResources | None] = lambda: None
        self._derived: dict[Hashable, Any] | None = None  # in a forward pass
        self._unit_weights: dict[tuple[int, torch.dtype], Tensor] = {}
        self.experts = AscendExperts(self)
        self.latent = AscendLatentAttention(self)
        self.recurrent = AscendRecurrence(self)
        self.adapters = AscendAdapters(self)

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

    @contextmanager
    def forward_pass(self) -> Iterator[None]:
        outer, self._derived = self._derived, {}
        try:
            yield
        finally:
            self._derived = outer

    def checking_indices(self) -> AbstractContextManager[object]:
        return guards.IndicesInRange()

    def once_a_pass(self, make: Callable[..., T], *arguments: Any) -> T:
        if self._derived is None:
            return make(*arguments)
        key = make, *map(id, arguments)
        if key not in self._derived:  # with the arguments, so that no other object gets their ids
            self._derived[key] = make(*arguments), arguments
        value: T = self._derived[key][0]
        return value

    # Weights

    def pack_weight(self, weight: Tensor) -> Tensor:
        in_nz = self.nz_mode == 2 and weight.dtype != torch.float32 and min(weight.shape) > 1
        return formats.cast(weight, formats.NZ) if in_nz else weight

    def pack_table(self, weight: Tensor) -> Tensor:
        return weight  # from NZ rows cannot be gathered, and the 310P gives no float32 product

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
            wide = heads.float32_product(self.chip, x, packed)
            return wide if bias is None else wide.add_(bias)
        product = functional.linear(x, packed, bias)
        return product if dtype is None else product.to(dtype)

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
        angles = self.once_a_pass(rope.Angles.gather, positions, table, halves, query.dtype, axes)
        return rope.rotate(self.chip, query, key, head_size, table, angles)

    def swiglu(self, x: Tensor) -> Tensor:
        if self.chip.is_inference_series and x.shape[-1] % 32:
            gate, up = x.chunk(2, -1)
            return functional.silu(gate) * up
        product: Tensor = torch_npu.npu_swiglu(x)
        return product

    # Quantized layers

    def pack_quantized(self, weight: IntegerWeight, dtype: torch.dtype) -> QuantizedLinear:
        return quantized.pack(weight, dtype, self.device, self.chip, in_nz=self.nz_mode > 0)

    def pack_quantized_head(self, weight: IntegerWeight, dtype: torch.dtype) -> QuantizedLinear:
        return heads.pack(weight, dtype, self.device, self.chip, in_nz=self.nz_mode > 0)

    def quantized_linear(
        self, x: Tensor | RoundedInput, packed: QuantizedLinear, dtype: torch.dtype | None = None
    ) -> Tensor:
        if isinstance(x, Tensor) and x.dim() != 2:
            rows = self.quantized_linear(x.reshape(-1, x.shape[-1]), packed, dtype)
            return rows.view(*x.shape[:-1], -1)
        if isinstance(packed, heads.QuantizedHead):
            assert isinstance(x, Tensor)
            return packed(x).to(dtype or x.dtype)
        assert isinstance(packed, quantized.Product)
        return packed(x) if dtype is None else packed(x).to(dtype)

    def add_rms_norm_for(
        self,
        reader: QuantizedLinear | None,
        x: Tensor,
        residual: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        epsilon: float,
    ) -> tuple[Tensor | RoundedInput, Tensor]:
        can_fuse = x.dtype == residual.dtype == weight.dtype and not self.chip.is_inference_series
        if can_fuse and isinstance(reader, quantized.IntegerProduct):
            return reader.round_norm_of_sum(x, residual, weight, bias, epsilon)
        return super().add_rms_norm_for(reader, x, residual, weight, bias, epsilon)

    # Attention

    @property
    def causal_mask(self) -> Tensor | None:
        """Fused infer attention's, on the chips that have that."""
        return getattr(self._attention, "mask", None)

    def check_attention(self, options: AttentionOptions) -> None:
        lacking = {
            "a sliding window": options.window and not self._attention.has_window,
            "a soft cap": options.soft_cap,
            "ALiBi": options.alibi_slopes is not None,
        }
        if names := [name for name, is_used in lacking.items() if is_used]:
            raise UnsupportedError(f"the {self.chip} has no attention with {' or '.join(names)}")

    def allocate_kv_cache(
        self, blocks: int, block_size: int, kv_heads: int, head_size: int, dtype: torch.dtype
    ) -> KVCache:
        self._check_cache(block_size, head_size, dtype)
        sizes = blocks, block_size, kv_heads, head_size, dtype
        return KVCache(self._attention.zeroed_pages(*sizes), self._attention.zeroed_pages(*sizes))

    def can_round_cache(self, options: AttentionOptions) -> bool:
        return not (self.chip.is_inference_series or options.window)

    def allocate_rounded_cache(
        self, blocks: int, block_size: int, rounding: Tensor, dtype: torch.dtype
    ) -> KVCache:
        kv_heads, head_size = rounding.shape[2:]
        self._check_cache(block_size, head_size, dtype)
        self._rounded_attention = family = self._rounded_attention or RoundedAttention(
            self.device, self.pages
        )
        sizes = blocks, block_size, kv_heads, head_size, torch.int8
        codecs = (Codec(part, dtype, self.device) for part in rounding)
        return RoundedCache(family.zeroed_pages(*sizes), family.zeroed_pages(*sizes), *codecs)

    def _check_cache(self, block_size: int, head_size: int, dtype: torch.dtype) -> None:
        fits = block_size in self.chip.block_sizes_for(head_size)
        if not fits or str(dtype).removeprefix("torch.") not in self.chip.dtypes:
            raise UnsupportedError(
                f"the {self.chip} has no attention for {dtype} heads of size {head_size} in blocks "
                f"of {block_size}"
            )

    def attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        cache: KVCache,
        batch: AttentionBatch,
        options: AttentionOptions,
        out: Tensor,
    ) -> None:
        family = self._rounded_attention if isinstance(cache, RoundedCache) else self._attention
        assert family is not None
        if self.capture_in_progress is not None:
            x = Operands(
                query.contiguous(), key.contiguous(), value.contiguous(), out, cache, options
            )
            family.store(x, batch.slots)
            family.attend_in_graph(x, batch, self.capture_in_progress)
            return
        step = self.once_a_pass(Step, batch)
        if step.tokens < len(query):
            out[step.tokens :].zero_()
            query, key, value, out = (x[: step.tokens] for x in (query, key, value, out))
        if step.tokens:
            x = Operands(
                query.contiguous(), key.contiguous(), value.contiguous(), out, cache, options
            )
            family.store(x, step.slots)
            family.attend(x, step)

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
            real, mask = [x[:tokens] for x in (query, key, value)], self.causal_mask
            out[:tokens] = encoder_attention.attend(self.chip, real, starts, options, mask)

    # Sampling

    def argmax(self, logits: Tensor) -> Tensor:
        return logits.argmax(1)

    def top_k_top_p(
        self, logits: Tensor, k: Tensor | None, p: Tensor | None, largest_k: int
    ) -> Tensor:
        return sampling.top_k_top_p(self.chip, logits, k, p, largest_k)

    def sample(self, logits: Tensor, draws: Tensor) -> Tensor:
        return sampling.sample(logits, draws)

    # Several ranks, and several streams

    def collective(
        self, call: Callable[[Tensor, Tensor], None], x: Tensor, rows: int | None
    ) -> Tensor:
        out = x if rows is None else x.new_empty(rows, *x.shape[1:])
        call(out, x)  # an ACL graph can hold it
        return out

    def beside(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Callable[[], Tensor]:
        main, side = npu.current_stream(), self._side_stream
        side.wait_stream(main)
        with npu.stream(side):
            result = function(x)

        # It holds x. The result's memory is used again only after a later `wait_stream` above.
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
        self._rehearse(function)
        return self._record(function)

    def _rehearse(self, function: Callable[[], Tensor]) -> None:
        with self._capturing(Capture()), guards.RecordableOnly():
            function()

    def _record(self, function: Callable[[], Tensor]) -> Graph:
        # torch_npu retires a pool with its last graph.
        resources = self._graph_resources() or GraphResources(self._stream)
        self._graph_resources, recording = weakref.ref(resources), Recording(resources)
        with self._capturing(recording):
            return recording.record(function)

    def pause(self, callback: Callable[..., None], *tensors: Tensor) -> None:
        if self.capture_in_progress is None:
            callback(*tensors)
        else:
            self.capture_in_progress.pause(callback, *tensors)

    @contextmanager
    def _capturing(self, capture: Capture) -> Iterator[None]:
        self.capture_in_progress = capture
        try:
            with torch.inference_mode(), self.forward_pass():
                yield
        finally:
            self.capture_in_progress = None
