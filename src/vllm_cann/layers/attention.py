"""Attention: of decoders over the paged cache, and of encoders."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention.attention import unified_attention_with_output
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    MultipleOf,
)
from vllm.v1.kv_cache_interface import AttentionSpec

from vllm_cann.config.unsupported import BLOCK_MULTIPLE
from vllm_cann.device import current_backend
from vllm_cann.errors import LaunchError
from vllm_cann.ops import (
    AttentionMetadata,
    AttentionOptions,
    KVCache,
    MambaMetadata,
    UnsupportedError,
)
from vllm_cann.ops.kv_cache import CachePart, attention_parts


@dataclass(frozen=True)
class CannAttentionMetadata:
    """What the runner passes to an attention layer, through vLLM's forward context."""

    batch: AttentionMetadata
    # Set during piecewise capture: attention is left out, and runs eagerly at each replay.
    has_graph_break: bool = False
    only_writes_cache: bool = False  # the layer's output is then undefined


@dataclass(frozen=True)
class CannMambaMetadata:
    """What the runner passes to a Mamba layer. The fields are as in `CannAttentionMetadata`."""

    batch: MambaMetadata
    has_graph_break: bool = False


@dataclass(frozen=True)
class EncoderMetadata:
    """What the runner passes to a bidirectional attention layer, which has no KV cache."""

    query_start_loc_np: NDArray[np.int32]
    has_graph_break: bool = False


class CannAttention(AttentionImpl[Any]):
    """vLLM's attention implementation, on the back end's attention operators."""

    kv_cache_scales: Tensor | None = None  # set by the loader for an 8-bit KV cache

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
        **variants: Any,
    ) -> None:
        unsupported = [name for name, value in variants.items() if value is not None]
        is_causal = attn_type == AttentionType.DECODER
        unsupported += [attn_type] if attn_type == AttentionType.ENCODER else []
        unsupported += ["sinks in an encoder"] if sinks is not None and not is_causal else []
        if unsupported:
            raise LaunchError(
                f"This model's attention uses {', '.join(unsupported)}, which is not supported "
                "yet. Serve another model."
            )
        self.num_heads = num_heads
        self.num_kv_heads = num_kv_heads
        self.head_size = head_size
        self.scale = scale
        self.kv_cache_dtype = kv_cache_dtype
        self.kv_sharing_target_layer_name = kv_sharing_target_layer_name
        model = get_current_vllm_config().model_config
        self._dtype: Any = model.dtype
        self.total_kv_heads = model.get_total_num_kv_heads()  # summed over TP ranks
        if (sliding_window or 0) >= model.max_model_len:
            sliding_window = None  # no request is longer than the window
        self.options = AttentionOptions(
            scale, sliding_window, logits_soft_cap, is_causal=is_causal, sinks=sinks
        )
        if alibi_slopes is not None:
            slopes = torch.tensor(alibi_slopes, dtype=torch.float32)
            self.options = replace(self.options, alibi_slopes=slopes)
        try:
            current_backend().check_attention(self.options, head_size)
        except UnsupportedError as reason:
            fix = "Serve another model"
            if "float16" in str(reason):
                fix = "Use --dtype bfloat16"
            elif sliding_window and not logits_soft_cap and sinks is None:
                fix = f"Set --max-model-len {sliding_window}, or serve another model"
            raise LaunchError(f"This model cannot run here: {reason}. {fix}.") from None

    @cached_property
    def _with_causal_images(self) -> AttentionOptions:
        return replace(self.options, ignores_lookaheads=True)

    def cache_parts(self, spec: AttentionSpec) -> list[CachePart]:
        return attention_parts(spec.num_kv_heads, spec.head_size, spec.dtype)

    def bind_cache(self, cache: KVCache, block_size: int) -> KVCache:
        """The cache as this layer reads it.

        Layers of other KV cache groups may share its tensors.
        """
        if self.kv_cache_scales is None:
            return cache
        return current_backend().with_kv_scales(cache, self.kv_cache_scales, self._dtype)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor | None,
        value: Tensor | None,
        kv_cache: Any,
        attn_metadata: CannAttentionMetadata | EncoderMetadata,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        ops = current_backend()
        if self.kv_sharing_target_layer_name:  # that layer has stored this step's keys and values
            key = value = None
        if attn_metadata.has_graph_break:
            # Go through vLLM's entry point, which calls the KV connector's hooks around each layer.
            attend = partial(_through_vllm, layer.layer_name)
            ops.graph_break(attend, output, *(x for x in (query, key, value) if x is not None))
        elif isinstance(attn_metadata, EncoderMetadata):
            assert key is not None and value is not None
            starts = attn_metadata.query_start_loc_np
            ops.encoder_attention(query, key, value, starts, self.options, output)
        elif attn_metadata.only_writes_cache:
            assert key is not None and value is not None
            ops.write_cache(key, value, kv_cache, attn_metadata.batch.slot_mapping)
        else:
            options = self.options if layer.use_mm_prefix else self._with_causal_images
            ops.attention(query, key, value, kv_cache, attn_metadata.batch, options, output)
        return output


def _through_vllm(
    layer_name: str, output: Tensor, query: Tensor, key: Any = None, value: Any = None
) -> None:
    unified_attention_with_output(query, key, value, output, layer_name)


class CannAttentionBackend(AttentionBackend):
    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.bfloat16, torch.float16, torch.float32]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[CannAttention]:
        return CannAttention

    @staticmethod
    def get_builder_cls() -> type[AttentionMetadataBuilder[Any]]:
        return AttentionMetadataBuilder  # never instantiated: the runner builds the metadata

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[int | MultipleOf]:
        return [MultipleOf(BLOCK_MULTIPLE)]
