"""Multi-head latent attention (MLA). Importing this registers it with vLLM."""

from functools import cached_property
from typing import Any

from torch import Tensor, nn
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.model_executor.layers.attention.mla_attention import unified_mla_attention_with_output
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.mla import MLAModules, MultiHeadLatentAttentionWrapper
from vllm.model_executor.layers.rotary_embedding import (
    DeepseekScalingRotaryEmbedding,
    RotaryEmbedding,
)
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayerConfig, MLAAttentionSpec

from vllm_cann.device import current_backend
from vllm_cann.errors import LaunchError
from vllm_cann.hardware.mla import MLAShape
from vllm_cann.layers.attention import CannAttentionBackend, CannAttentionMetadata
from vllm_cann.ops import KVCache
from vllm_cann.ops.kv_cache import CachePart
from vllm_cann.ops.mla import MLAInputs, MLALayer, mla_parts

_PROJECTIONS = "fused_qkv_a_proj kv_a_proj_with_mqa q_a_layernorm q_b_proj q_proj g_proj o_proj"


@MultiHeadLatentAttentionWrapper.register_oot
class CannMLAWrapper(MultiHeadLatentAttentionWrapper):
    """The projections around MLA. It skips vLLM's constructor, which builds a GPU layer."""

    mla_attn: Any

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
            "sparse attention": mla_modules.is_sparse,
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
        self.mla_attn = CannMLAAttention(f"{prefix}.attn", shape, scale, mla_modules)

    def forward(
        self: Any,
        positions: Tensor,
        hidden_states: Tensor,
        llama_4_scaling: Tensor | None = None,
        skip_o_proj: bool = False,
    ) -> Tensor:
        if (rank := self.q_lora_rank) is None:
            query = self.q_proj(hidden_states)[0]
            compressed = self.kv_a_proj_with_mqa(hidden_states)[0]
        else:
            both = self.fused_qkv_a_proj(hidden_states)[0]
            query = self.q_b_proj(self.q_a_layernorm(both[:, :rank]))[0]
            compressed = both[:, rank:]
        query = query.view(len(query), self.mla_attn.shape.heads, -1)
        if llama_4_scaling is not None:
            query *= llama_4_scaling
        out: Tensor = self.mla_attn(query, compressed, positions)
        if self.g_proj is not None:
            out = out * self.g_proj(hidden_states)[0].sigmoid()
        return out if skip_o_proj else self.o_proj(out)[0]


def _is_interleaved_rope(rope: object, size: int) -> bool:
    is_table = isinstance(rope, RotaryEmbedding | CannDeepseekRope)
    return is_table and (rope.is_neox_style, rope.rotary_dim) == (False, size)  # type: ignore[attr-defined]


class CannMLAAttention(nn.Module, AttentionLayerBase):
    """The MLA attention layer, as the runner and vLLM's MLA entry point see it."""

    kv_cache: Any = None
    hisparse_cache = kv_sharing_target_layer_name = None

    def __init__(self, name: str, shape: MLAShape, scale: float, modules: Any) -> None:
        super().__init__()
        config = get_current_vllm_config()
        self.layer_name = name
        self.shape = shape
        self._scale = scale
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
        spec = MLAAttentionSpec(
            block_size=vllm_config.cache_config.block_size,
            num_kv_heads=1,
            max_tp_shards=1,
            head_size=self.shape.kv_lora_rank + self.shape.qk_rope_head_dim,
            dtype=self.kv_a_layernorm.weight.dtype,
        )
        return FullAttentionManager.layer_config(spec)

    def cache_parts(self, spec: AttentionSpec) -> list[CachePart]:
        return mla_parts(self.shape, spec.dtype)

    def bind_cache(self, cache: KVCache, block_size: int) -> KVCache:
        current_backend().mla.prepare(self.shape, block_size, cache.keys.dtype)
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

    def forward(self, query: Tensor, compressed: Tensor, positions: Tensor) -> Tensor:
        ops = current_backend()
        metadata = get_attention_context(self.layer_name)[0]
        cache = self.kv_cache
        new = ops.mla.store(query, compressed, positions, self._layer, cache, metadata.batch)
        out = query.new_empty(len(query), self.shape.heads, self.shape.v_head_dim)
        if metadata.has_graph_break:
            ops.graph_break(self._through_vllm, *new, out)
        else:
            self._through_vllm(*new, out)
        return out.flatten(1)

    def _through_vllm(self, query: Tensor, query_rope: Tensor, *others: Tensor) -> None:
        """Call `forward_impl` through vLLM's entry point, which runs the KV connector's hooks."""
        unified_mla_attention_with_output(
            query, *others, self.layer_name, mqa_q_prepared=query_rope
        )

    def forward_impl(
        self,
        query: Tensor,
        latent: Tensor,
        key_rope: Tensor,
        cache: KVCache,
        metadata: CannAttentionMetadata,
        output: Tensor,
        mqa_q_prepared: Tensor,
        **unused: None,
    ) -> None:
        new = MLAInputs(query, mqa_q_prepared, latent, key_rope)
        current_backend().mla.attend(new, self._layer, cache, metadata.batch, output)


@DeepseekScalingRotaryEmbedding.register_oot
class CannDeepseekRope(DeepseekScalingRotaryEmbedding):
    """DeepSeek's YaRN rope, for ordinary attention. vLLM's class bypasses the rope IR operator."""

    def forward_oot(self, positions: Tensor, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
        operands = positions, query.flatten(1), key.flatten(1), self.head_size, self.cos_sin_cache
        new_query, new_key = current_backend().rope(*operands, self.is_neox_style)
        return new_query.view(query.shape), new_key.view(key.shape)
