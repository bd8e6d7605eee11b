"""Multi-head latent attention (MLA). Importing this registers it with vLLM."""

import math
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.model_executor.layers.attention.mla_attention import unified_mla_attention_with_output
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.mla import MLAModules, MultiHeadLatentAttentionWrapper
from vllm.model_executor.layers.rotary_embedding import (
    DeepseekScalingRotaryEmbedding,
    RotaryEmbedding,
)
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayerConfig, MLAAttentionSpec

from vllm_cann.config.ascend import AscendOptions
from vllm_cann.config.sparse import SparseOptions
from vllm_cann.device import current_backend
from vllm_cann.errors import LaunchError
from vllm_cann.hardware.mla import IndexerShape, MLAShape
from vllm_cann.layers.attention import CannAttentionBackend, CannAttentionMetadata
from vllm_cann.layers.indexer import CannIndexer
from vllm_cann.ops import AttentionMetadata, KVCache, QuantizedLinear, UnsupportedError
from vllm_cann.ops.indexer import IndexerInputs
from vllm_cann.ops.kv_cache import CachePart
from vllm_cann.ops.mla import FusedProjections, MLAInputs, MLALayer, MLAProjections, mla_parts

MAX_DEFAULT_FUSED_BYTES = 3 * 2**30
_PROJECTIONS = "fused_qkv_a_proj kv_a_proj_with_mqa q_a_layernorm q_b_proj q_proj g_proj o_proj"
_TOPK_INDICES = "topk_indices"  # in the forward context, where later layers may share them


@MultiHeadLatentAttentionWrapper.register_oot
class CannMLAWrapper(MultiHeadLatentAttentionWrapper):
    """The projections around MLA. It skips vLLM's constructor, which builds a GPU layer."""

    mla_attn: Any
    _fused: FusedProjections | None = None

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        scale: float,
        qk_nope_head_dim: int,
        qk_rope_head_dim: int,
        v_head_dim: int,
        q_lora_rank: int | None,
        kv_lora_rank: int,
        mla_modules: MLAModules,
        cache_config: object = None,
        quant_config: object = None,
        prefix: str = "",
        non_causal_multi_token_decode: bool = False,
        **gpu_tuning: object,
    ) -> None:
        nn.Module.__init__(self)
        shape = MLAShape(num_heads, kv_lora_rank, qk_nope_head_dim, qk_rope_head_dim, v_head_dim)
        rope = mla_modules.rotary_emb
        unsupported = {
            "decoding that is not causal": non_causal_multi_token_decode,
            "a rope other than DeepSeek's": not _is_interleaved_rope(rope, shape.qk_rope_head_dim),
        }
        if names := [name for name, is_used in unsupported.items() if is_used]:
            raise LaunchError(
                f"This model's latent attention uses {' and '.join(names)}, which is not "
                "supported. Serve another model."
            )
        for name in _PROJECTIONS.split():
            setattr(self, name, getattr(mla_modules, name))
        self.q_lora_rank = q_lora_rank
        self.indexer = None
        if mla_modules.indexer is not None:
            self.indexer = CannIndexer.in_place_of(
                mla_modules.indexer, mla_modules.indexer_rotary_emb
            )
        indexer_shape = self.indexer.shape if self.indexer else None
        self.mla_attn = CannMLAAttention(f"{prefix}.attn", shape, scale, mla_modules, indexer_shape)
        can_fuse = q_lora_rank and not self.mla_attn.has_int8_latents
        self._max_fused_bytes = _max_fused_bytes(get_current_vllm_config()) if can_fuse else 0

    def derive_weights(self: Any) -> None:
        """Fuse the projections once they are packed, and follow each later reload."""
        if self._fused is not None:
            try:
                self._fused.derive_weights()
            except UnsupportedError as reason:
                raise LaunchError(
                    f"The new weights do not fit: {reason}. Start a new engine for them."
                ) from None
        elif max_bytes := self._max_fused_bytes:
            self._max_fused_bytes = 0  # graphs are captured by the time of a reload
            down = self.fused_qkv_a_proj
            norm = self.q_a_layernorm
            up = self.q_b_proj
            has_bias = not isinstance(norm, RMSNorm) or down.bias is not None or up.bias is not None
            if not has_bias and _copied_bytes(down, up) <= max_bytes:
                weights = _packed(down), norm.weight.data, norm.variance_epsilon, _packed(up)
                projections = MLAProjections(*weights, self.indexer is not None)
                self._fused = current_backend().mla.fuse(projections)

    def forward(
        self: Any,
        positions: Tensor,
        hidden_states: Tensor,
        llama_4_scaling: Tensor | None = None,
        skip_o_proj: bool = False,
    ) -> Tensor:
        new = None
        if self._fused is not None and llama_4_scaling is None:
            new = self.mla_attn.store_fused(hidden_states, positions, self._fused)
        if new is None:
            new = self._store(hidden_states, positions, llama_4_scaling)
        index = self.indexer(hidden_states, new.low_rank_query, positions) if self.indexer else ()
        out: Tensor = self.mla_attn(new, *index)
        if self.g_proj is not None:
            out = out * self.g_proj(hidden_states)[0].sigmoid()
        return out if skip_o_proj else self.o_proj(out)[0]

    def _store(
        self: Any, hidden_states: Tensor, positions: Tensor, scaling: Tensor | None
    ) -> MLAInputs:
        """Project the tokens with the separate layers, and cache them."""
        low_rank = None
        if (rank := self.q_lora_rank) is None:
            query = self.q_proj(hidden_states)[0]
            compressed = self.kv_a_proj_with_mqa(hidden_states)[0]
        else:
            both = self.fused_qkv_a_proj(hidden_states)[0]
            low_rank = self.q_a_layernorm(both[:, :rank])
            query = self.q_b_proj(low_rank)[0]
            compressed = both[:, rank:]
        query = query.view(len(query), self.mla_attn.shape.heads, -1)
        if scaling is not None:
            query *= scaling
        new: MLAInputs = self.mla_attn.store(query, compressed, positions)
        return new._replace(low_rank_query=low_rank)


def _max_fused_bytes(config: VllmConfig) -> float:
    """The memory that one layer may spend on the fused prolog's copy of its weights."""
    if config.lora_config is not None:  # it hooks the layers that fusion skips
        return 0
    if (transfer := config.kv_transfer_config) and not transfer.is_kv_consumer:
        return 0  # a prefill server would only lose the memory
    options = AscendOptions.of(config)
    if options.enable_mlapo is False or options.torchair.uses_ge:  # GE's converter is untested
        return 0
    if options.enable_mlapo:
        return math.inf
    layers: int = config.model_config.get_num_layers(config.parallel_config)
    return MAX_DEFAULT_FUSED_BYTES / max(1, layers)


def _copied_bytes(down: Any, up: Any) -> int:
    """The prolog reads an int8 `up` in place."""
    down_size: int = down.input_size * down.output_size
    up_size: int = up.input_size * up.output_size_per_partition
    return 2 * (down_size + up_size) if isinstance(_packed(up), Tensor) else down_size


def _packed(layer: Any) -> Tensor | QuantizedLinear:
    packed: Tensor | QuantizedLinear | None = getattr(layer.quant_method, "packed", None)
    return layer.weight.data if packed is None else packed


def _is_interleaved_rope(rope: object, size: int) -> bool:
    is_table = isinstance(rope, RotaryEmbedding | CannDeepseekRope)
    return is_table and (rope.is_neox_style, rope.rotary_dim) == (False, size)  # type: ignore[attr-defined]


class CannMLAAttention(nn.Module, AttentionLayerBase):
    """The MLA attention layer, as the runner and vLLM's MLA entry point see it."""

    kv_cache: Any = None
    hisparse_cache = kv_sharing_target_layer_name = None

    def __init__(
        self, name: str, shape: MLAShape, scale: float, modules: Any, indexer: IndexerShape | None
    ) -> None:
        super().__init__()
        config = get_current_vllm_config()
        self.layer_name = name
        self.shape = shape
        self._scale = scale
        self._indexer = indexer
        self._sparse = SparseOptions.of(config) if modules.is_sparse else None
        self.has_int8_latents = self._sparse is not None and self._sparse.enable_sparse_sfa_c8
        # vLLM's entry point has no arguments for an indexer, and drops what `forward_impl` returns.
        self._index_inputs: list[IndexerInputs] = []
        self._results: list[Tensor] = []
        self.kv_a_layernorm = modules.kv_a_layernorm
        self.kv_b_proj = modules.kv_b_proj
        self.rotary_emb = modules.rotary_emb
        # Up-project at most a step's worth of cached tokens at once, which the profile run covers.
        self._context_tokens = config.scheduler_config.max_num_batched_tokens
        config.compilation_config.static_forward_context[name] = self

    @property
    def writes_kv_cache(self) -> bool:
        return True

    @property
    def impl(self) -> Any:  # type: ignore[override]
        return self

    def get_attn_backend(self) -> type[CannAttentionBackend]:
        return CannAttentionBackend

    def get_kv_cache_config(self, vllm_config: VllmConfig) -> KVCacheLayerConfig:
        dtype = self.kv_a_layernorm.weight.dtype
        spec = MLAAttentionSpec(
            block_size=vllm_config.cache_config.block_size,
            num_kv_heads=1,
            max_tp_shards=1,
            head_size=sum(part.block_bytes(1) for part in self._parts(dtype)) // dtype.itemsize,
            dtype=dtype,
        )
        return FullAttentionManager.layer_config(spec)

    def cache_parts(self, spec: AttentionSpec) -> list[CachePart]:
        return self._parts(spec.dtype)

    def _parts(self, dtype: torch.dtype) -> list[CachePart]:
        if self._sparse is None:
            return mla_parts(self.shape, dtype)
        return self._sparse.cache_parts(self.shape, self._indexer, dtype)

    def bind_cache(self, cache: KVCache, block_size: int) -> KVCache:
        ops = current_backend()
        dtype = self.kv_a_layernorm.weight.dtype
        ops.mla.prepare(self.shape, block_size, dtype, self._sparse is not None)
        if self._indexer and self._sparse:
            ops.indexer.prepare(self._indexer, self._sparse.enable_sparse_li_c8)
        return cache

    def process_weights_after_loading(self) -> None:
        """Derive the absorbed weights. At vLLM's first call the up-projection is not yet packed."""
        for name in "kv_a_layernorm", "kv_b_proj":
            if (
                bias := getattr(getattr(self, name), "bias", None)
            ) is not None and bias.cpu().any():
                raise LaunchError(
                    f"The checkpoint gives {name} a bias, which latent attention cannot take. "
                    "Export it with symmetric smoothing."
                )
        if not self._absorbed():
            weight = self.kv_b_proj.weight.data
            for at, part in enumerate(current_backend().mla.absorb(self.shape, weight)):
                self.register_buffer(f"absorbed_{at}", part, persistent=False)

    def derive_weights(self) -> None:
        """Recompute the absorbed weights after a reload, in place, so that graphs stay valid."""
        ops = current_backend()
        weight = ops.unpack_weight(self.kv_b_proj.weight.data)
        ops.mla.absorb(self.shape, weight, into=self._absorbed())

    def _absorbed(self) -> tuple[Tensor, ...]:
        return tuple(self.buffers(recurse=False))

    @cached_property
    def _layer(self) -> MLALayer:
        norm = self.kv_a_layernorm
        rope = self.rotary_emb
        up = self.kv_b_proj
        return MLALayer(
            self.shape,
            self._scale,
            norm.weight.data,
            norm.variance_epsilon,
            rope.cos_sin_cache,
            up.weight.data,
            self._absorbed(),
            self._context_tokens,
        )

    def store(self, query: Tensor, compressed: Tensor, positions: Tensor) -> MLAInputs:
        batch = get_attention_context(self.layer_name)[0].batch
        ops = current_backend()
        return ops.mla.store(query, compressed, positions, self._layer, self.kv_cache, batch)

    def store_fused(
        self, hidden: Tensor, positions: Tensor, fused: FusedProjections
    ) -> MLAInputs | None:
        metadata = get_attention_context(self.layer_name)[0]
        if metadata.has_graph_break:  # a piecewise graph serves prefills too
            return None
        fixed = fused, self._layer, self.kv_cache, metadata.batch
        return current_backend().mla.store_fused(hidden, positions, *fixed)

    def forward(self, new: MLAInputs, *index: Tensor) -> Tensor:
        """Attend. `index` has the `IndexerInputs` of a layer with an indexer."""
        inputs: Any = new.query, new.query_rope, new.latent, new.key_rope, *index
        out = new.query.new_empty(len(new.query), self.shape.heads, self.shape.v_head_dim)
        if not get_attention_context(self.layer_name)[0].has_graph_break:
            return self._through_vllm(out, *inputs).flatten(1)
        current_backend().graph_break(self._attend_into, out, *inputs)
        return out.flatten(1)

    def _attend_into(self, out: Tensor, *new: Tensor) -> None:
        if (result := self._through_vllm(out, *new)) is not out:
            out.copy_(result)

    def _through_vllm(self, out: Tensor, *new: Any) -> Tensor:
        """Call `forward_impl` through vLLM's entry point, which runs the KV connector's hooks."""
        query, query_rope, latent, key_rope, *index = new
        self._index_inputs = [IndexerInputs(*index)] if index else []
        unified_mla_attention_with_output(
            query, latent, key_rope, out, self.layer_name, mqa_q_prepared=query_rope
        )
        return self._results.pop()

    def forward_impl(
        self,
        query: Tensor,
        latent: Tensor | None,
        key_rope: Tensor | None,
        cache: KVCache,
        metadata: CannAttentionMetadata,
        output: Tensor,
        mqa_q_prepared: Tensor,
        **unused: None,
    ) -> None:
        new = MLAInputs(query, mqa_q_prepared, latent, key_rope)
        indices = None if self._sparse is None else self._select(cache, metadata.batch)
        ops = current_backend()
        self._results.append(
            ops.mla.attend(new, self._layer, cache, metadata.batch, output, indices)
        )

    def _select(self, cache: KVCache, batch: AttentionMetadata) -> Tensor:
        """Each token's context. This reads the cache, so it must follow the connector's hook."""
        shared: dict[str, Tensor] = get_forward_context().additional_kwargs
        if self._indexer is not None:
            new, topk = self._index_inputs.pop(), self._indexer.index_topk
            shared[_TOPK_INDICES] = current_backend().indexer.select(new, topk, cache, batch)
        return shared[_TOPK_INDICES]


@DeepseekScalingRotaryEmbedding.register_oot
class CannDeepseekRope(DeepseekScalingRotaryEmbedding):
    """DeepSeek's YaRN rope, for ordinary attention. vLLM's class bypasses the rope IR operator."""

    def forward_oot(self, positions: Tensor, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
        operands = positions, query.flatten(1), key.flatten(1), self.head_size, self.cos_sin_cache
        new_query, new_key = current_backend().rope(*operands, self.is_neox_style)
        return new_query.view(query.shape), new_key.view(key.shape)
