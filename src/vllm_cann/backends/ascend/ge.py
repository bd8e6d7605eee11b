"""Whole-model decode graphs that torchair compiles for CANN's graph engine (GE), on A2 and A3."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from vllm_cann.backends.ascend.attention_metadata import SingleQueryRows
from vllm_cann.backends.ascend.compile_cache import CompileCache
from vllm_cann.backends.ascend.compiled import CompilingBackend
from vllm_cann.backends.ascend.compiler import Compiler, import_compiler
from vllm_cann.backends.ascend.mla import AscendMLA, decoding
from vllm_cann.hardware import Chip
from vllm_cann.ops import (
    AttentionMetadata,
    AttentionOptions,
    Graph,
    KVCache,
    QuantizedActivation,
    QuantizedLinear,
    UnsupportedError,
)
from vllm_cann.ops.mla import MLAInputs, MLALayer


@dataclass(frozen=True)
class GeGraph:
    step: Callable[[], Tensor]

    @torch.inference_mode()  # as during compilation, or torch would recompile
    def replay(self) -> Tensor:
        return self.step()


class GeBackend(CompilingBackend):
    _is_for_ge = True

    def __init__(
        self,
        chip: Chip,
        index: int,
        nz_mode: int,
        cache: CompileCache | None,
        optimizes_views: bool,
        freezes_parameters: bool,
    ) -> None:
        super().__init__(chip, index, nz_mode)
        package = import_compiler("torchair")
        config = package.CompilerConfig()
        config.mode = "max-autotune"
        config.experimental_config.enable_view_optimize = optimizes_views
        config.experimental_config.frozen_parameter = freezes_parameters
        # Attention then computes its tiling on the device, so the lengths can be a device tensor.
        config.experimental_config.tiling_schedule_optimize = True
        self._compiler = Compiler("torchair", package, config, cache)
        self._cache_ids: set[int] = set()
        self.mla = _GeLatentAttention(self)

    def check_attention(self, options: AttentionOptions, head_size: int) -> None:
        super().check_attention(options, head_size)
        if options.window or options.sinks is not None:
            feature = "a sliding window" if options.window else "sinks"
            raise UnsupportedError(
                f'torchair_graph_config.mode "max-autotune" has no attention with {feature}'
            )

    def supports_quantized_kv_cache(self, options: AttentionOptions) -> bool:
        return False

    def add_rms_norm_quant(
        self, next_linear: QuantizedLinear | None, *operands: Any, **named: Any
    ) -> tuple[Tensor | QuantizedActivation, Tensor]:
        """Leave fusion to GE: converting fused operators cannot be tested without CANN."""
        return super().add_rms_norm_quant(None, *operands, **named)

    def _compile(self, function: Callable[[], Tensor]) -> Graph:
        trace = self._trace(function)
        with torch.inference_mode():
            inputs = [self._as_input(tensor) for tensor in trace.inputs]
            return GeGraph(self._compiler.compile(replace(trace, inputs=inputs)))

    def _as_input(self, tensor: Tensor) -> Tensor:
        """Wrap a weight as a parameter, because torchair freezes only parameters."""
        is_index = tensor.dtype in (torch.int32, torch.int64)
        is_weight = not is_index and id(tensor) not in self._cache_ids
        return nn.Parameter(tensor, requires_grad=False) if is_weight else tensor

    def _traced_attention(
        self,
        query: Tensor,
        key: Tensor | None,
        value: Tensor | None,
        cache: KVCache,
        batch: AttentionMetadata,
        options: AttentionOptions,
    ) -> Tensor:
        self._cache_ids |= {id(cache.keys), id(cache.values)}
        if key is not None and value is not None:
            self._attention.store(key, value, cache, batch.slot_mapping)
        singles = self.once_a_pass(_singles, batch, options.is_causal)
        out: Tensor = self._compiler.package.ops.npu_fused_infer_attention_score(
            query.reshape(len(query), 1, -1),
            cache.keys.flatten(2),
            cache.values.flatten(2),
            input_layout="BSH",
            actual_seq_lengths_kv=singles.lengths,
            block_table=singles.block_table,
            block_size=cache.keys.shape[1],
            num_heads=query.shape[1],
            num_key_value_heads=cache.keys.shape[2],
            scale=options.scale,
        )[0]
        return out.view(query.shape)


class _GeLatentAttention(AscendMLA):
    _backend: GeBackend

    def _write(self, *arguments: Any) -> list[Tensor]:
        results = super()._write(*arguments)
        if self._backend.is_tracing:
            self._written = KVCache({"k": results[0], "latent": results[1]})
        return results

    def _per_head(self, x: Tensor, weights: Tensor, order: tuple[int, ...]) -> Tensor:
        """A plain batched matmul while tracing, which leaves the fusion to GE."""
        if not self._backend.is_tracing:
            return super()._per_head(x, weights, order)
        return torch.bmm(x.permute(order), weights).transpose(0, 1)

    def _decode_in_graph(
        self,
        query: Tensor,
        new: MLAInputs,
        layer: MLALayer,
        cache: KVCache,
        batch: AttentionMetadata,
    ) -> Tensor:
        ops = self._backend
        if not ops.is_tracing:
            return super()._decode_in_graph(query, new, layer, cache, batch)
        ops._cache_ids |= {id(cache.keys), id(cache.values)}
        table, lengths = ops.once_a_pass(_singles, batch)
        # The cache write is not declared as a mutation. Reading the caches that it returned keeps
        # it in the graph, before this call.
        latents: Tensor = ops._compiler.package.ops.npu_fused_infer_attention_score(
            **decoding(query, new.query_rope, layer, vars(self).pop("_written"), table),
            actual_seq_lengths_kv=lengths,
        )[0]
        return latents.squeeze(2)


def _singles(batch: AttentionMetadata, is_causal: bool = True) -> SingleQueryRows:
    """One row per token, because the multi-token TND layout cannot compute tiling on the device."""
    table, lengths = SingleQueryRows.of_graph(batch, is_causal)
    return SingleQueryRows(table, lengths.long())
