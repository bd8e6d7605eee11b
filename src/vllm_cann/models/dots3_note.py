"""Dots3-Note's language model and MTP layer: DeepSeek-V3.2 with other attention layers.

Both kinds of layer scale their low-rank norms, normalize the rope key and gate each head. vLLM's
own classes need CUDA's flash attention.
"""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.logger import init_logger
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.models import deepseek_v2
from vllm.model_executor.models.deepseek_mtp import DeepSeekMTP
from vllm.model_executor.models.deepseek_v2 import DeepseekV2ForCausalLM, DeepseekV2MLAAttention
from vllm.model_executor.models.utils import WeightsMapper, extract_layer_index

from vllm_cann.config.dots3_note import MTP_PREFIX, SLIDING
from vllm_cann.hardware.mla import SIZE_KEYS

logger = init_logger("vllm.cann")

Weights = Iterable[tuple[str, Tensor]]


class Dots3NoteAttention(DeepseekV2MLAAttention):
    """A full layer, whose attention is sparse."""

    attn: Any

    def __init__(self, *, config: Any, quant_config: Any, prefix: str, **options: Any) -> None:
        super().__init__(config=config, quant_config=quant_config, prefix=prefix, **options)
        # The wrapper's projections, fused or not, have no place for the rope key's norm.
        self.attn = self.mla_attn.mla_attn
        del self.mla_attn
        self.k_rope_only_layernorm = RMSNorm(self.qk_rope_head_dim, config.rms_norm_eps)
        # Whole on each rank, because a rank's few rows would split a block of quantized weights.
        self.g_proj = ReplicatedLinear(
            self.hidden_size,
            self.num_heads,
            bias=False,
            quant_config=quant_config,
            prefix=f"{prefix}.g_proj",
        )
        self._first_head = get_tensor_model_parallel_rank() * self.num_local_heads

    def forward(self: Any, positions: Tensor, hidden_states: Tensor, scaling: object) -> Tensor:
        heads = self.num_local_heads
        sizes = self.q_lora_rank, self.kv_lora_rank, self.qk_rope_head_dim
        low_rank, latent, key_rope = self.fused_qkv_a_proj(hidden_states)[0].split(sizes, 1)
        low_rank = self.q_a_layernorm(low_rank)
        key_rope = self.k_rope_only_layernorm(key_rope)
        query = self.q_b_proj(low_rank)[0].view(-1, heads, self.qk_head_dim)
        index = self.indexer(hidden_states, low_rank, positions) if self.indexer else ()
        out = self._attend(positions, query, latent, key_rope, *index)
        gate = self.g_proj(hidden_states)[0].narrow(1, self._first_head, heads).sigmoid()
        result: Tensor = self.o_proj((out * gate.unsqueeze(2)).flatten(1))[0]
        return result

    def _attend(
        self, positions: Tensor, query: Tensor, latent: Tensor, key_rope: Tensor, *index: Tensor
    ) -> Tensor:
        """Returns [tokens, heads, v_head_dim]. The latent is not yet normalized."""
        new = self.attn.store(query, torch.cat((latent, key_rope), 1), positions)
        out: Tensor = self.attn(new, *index)
        return out.view(len(out), -1, self.v_head_dim)


class Dots3NoteWindowAttention(Dots3NoteAttention):
    """A window layer. CANN's MLA takes no latent of its size, so it caches keys and values."""

    def __init__(
        self, *, vllm_config: VllmConfig, config: Any, prefix: str, **options: Any
    ) -> None:
        config = copy.copy(config)
        del config.index_topk
        config.rope_parameters = {"rope_type": "default", "rope_theta": config.swa_rope_theta}
        options |= {key: getattr(config, f"swa_{key}") for key in ("q_lora_rank", *SIZE_KEYS)}
        options["num_heads"] = config.swa_num_attention_heads
        super().__init__(vllm_config=vllm_config, config=config, prefix=prefix, **options)
        name = self.attn.layer_name
        del vllm_config.compilation_config.static_forward_context[name]
        self.attn = Attention(
            self.num_local_heads,
            self.qk_head_dim,
            self.scaling,
            cache_config=vllm_config.cache_config,
            per_layer_sliding_window=config.sliding_window_size,
            prefix=name,
        )
        self.attn.impl.total_kv_heads = self.num_heads

    def _attend(
        self, positions: Tensor, query: Tensor, latent: Tensor, key_rope: Tensor, *index: Tensor
    ) -> Tensor:
        tokens, heads, size = query.shape
        plain = self.qk_nope_head_dim
        both = self.kv_b_proj(self.kv_a_layernorm(latent))[0].view(tokens, heads, -1)
        query_rope, key_rope = self.rotary_emb(positions, query[..., plain:], key_rope[:, None])
        query = torch.cat((query[..., :plain], query_rope), 2)
        key = torch.cat((both[..., :plain], key_rope.expand(-1, heads, -1)), 2)
        # A value must be as wide as a key. The columns before it pad it, and are dropped again.
        value = both[..., -size:].contiguous()
        out: Tensor = self.attn(query.flatten(1), key.flatten(1), value.flatten(1))
        return out.view(tokens, heads, size)[..., -self.v_head_dim :]


def _attention(*, config: Any, prefix: str, **options: Any) -> Dots3NoteAttention:
    is_window = config.layer_types[extract_layer_index(prefix)] == SLIDING
    kind = Dots3NoteWindowAttention if is_window else Dots3NoteAttention
    return kind(config=config, prefix=prefix, **options)


@contextmanager
def _own_attention() -> Iterator[None]:
    """DeepSeek's decoder layer takes no class for its attention."""
    module: Any = deepseek_v2
    module.DeepseekV2MLAAttention = _attention
    try:
        yield
    finally:
        module.DeepseekV2MLAAttention = DeepseekV2MLAAttention


def _with_scaled_norms(weights: Weights, hidden_size: int) -> Weights:
    """Fold each low-rank norm's scale into its weight, which the cache's kernel applies."""
    for name, weight in weights:
        if "_a_layernorm." in name:
            weight = weight.float() * (hidden_size / weight.numel()) ** 0.5
        yield name, weight


class Dots3NoteForCausalLM(DeepseekV2ForCausalLM):
    hf_to_vllm_mapper = WeightsMapper(
        orig_to_new_prefix=dict.fromkeys(("vision_encoder.", "audio_encoder.", "mtp.", MTP_PREFIX))
    )

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        logger.warning_once("Dots3-Note serves only text here. It refuses images, video and audio.")
        with _own_attention():
            super().__init__(vllm_config=vllm_config, prefix=prefix)

    def load_weights(self, weights: Weights) -> set[str]:
        weights = self.hf_to_vllm_mapper.apply(weights)
        return super().load_weights(_with_scaled_norms(weights, self.config.hidden_size))


class Dots3NoteMTPModel(DeepSeekMTP):
    """Its layer has a dense MLP, and an embedding of its own."""

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        assert vllm_config.speculative_config is not None
        config = vllm_config.speculative_config.draft_model_config.hf_config
        config.first_k_dense_replace = len(config.layer_types)
        with _own_attention():
            super().__init__(vllm_config=vllm_config, prefix=prefix)

    def set_moe_parameters(self) -> None:
        """vLLM's would warn that it finds no experts."""
        self.num_moe_layers = 0
        self.fused_shared_expert_layers = frozenset()

    def load_weights(self, weights: Weights) -> set[str]:
        weights = WeightsMapper(orig_to_new_prefix={MTP_PREFIX: "model."}).apply(weights)
        return super().load_weights(_with_scaled_norms(weights, self.config.hidden_size))
