"""Qwen's attention layers, with fewer kernels between the projection and attention."""

from collections.abc import Callable
from functools import cache
from typing import Any

from torch import Tensor, nn
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding

from vllm_cann.device import current_backend
from vllm_cann.layers.vision import CannMRotaryEmbedding
from vllm_cann.ops import QKNorms

# By name, so that no launch imports a model that it does not serve.
_LAYERS = {
    "vllm.model_executor.models.qwen3.Qwen3Attention",
    "vllm.model_executor.models.qwen3_moe.Qwen3MoeAttention",
    "vllm.model_executor.models.qwen3_dflash.DFlashQwen3Attention",
}
_GATED_LAYER = "vllm.model_executor.models.qwen3_next.Qwen3NextAttention"


def fuse_qk_norms_with_rope(model: nn.Module) -> None:
    """Give the layers a fused forward pass, where the back end has a kernel for it."""
    ops = current_backend()
    layer: Any
    for layer in model.modules():
        name = f"{type(layer).__module__}.{type(layer).__name__}"
        if name in _LAYERS and _can_fuse(layer):
            layer.__class__ = _overriding(layer.__class__, "forward", _forward)
        elif name == _GATED_LAYER and layer.attn_output_gate and ops.launches_are_costly:
            layer.__class__ = _overriding(layer.__class__, "_project_qkv_gate", _project_qkv_gate)


def _can_fuse(layer: Any) -> bool:
    # A quantized checkpoint may have replaced a norm with one that has a bias.
    if not all(type(getattr(layer, name, None)) is RMSNorm for name in ("q_norm", "k_norm")):
        return False
    if getattr(layer, "v_scale", None) is not None:  # DFlash may scale its values
        return False
    rope = layer.rotary_emb
    forward = getattr(type(rope), "forward_native", None)
    if forward is not RotaryEmbedding.forward_native and type(rope) is not CannMRotaryEmbedding:
        return False  # it does more than read its table
    return current_backend().fuses_qk_norms(_norms(layer), rope.cos_sin_cache, rope.is_neox_style)


@cache
def _overriding(base: type, name: str, method: Callable[..., object]) -> type:
    return type(base.__name__, (base,), {name: method})


def _norms(layer: Any) -> QKNorms:
    weights = layer.q_norm.weight.data, layer.k_norm.weight.data
    return QKNorms(layer.num_heads, layer.num_kv_heads, *weights, layer.q_norm.variance_epsilon)


def _forward(layer: Any, positions: Tensor, hidden_states: Tensor) -> Tensor:
    qkv, _ = layer.qkv_proj(hidden_states)
    rope = layer.rotary_emb
    has_axes = positions.dim() == 2 and isinstance(rope, CannMRotaryEmbedding)
    query, key, value = current_backend().qk_norm_rope(
        positions if has_axes else positions.flatten(),
        qkv,
        _norms(layer),
        rope.cos_sin_cache,
        rope.is_neox_style,
        rope.axes if has_axes else None,
    )
    output: Tensor = layer.o_proj(layer.attn(query, key, value))[0]
    return output


def _project_qkv_gate(layer: Any, qkv: Tensor, positions: Tensor) -> tuple[Tensor, ...]:
    heads = layer.num_heads, layer.num_kv_heads
    query, key, value, gate = current_backend().split_gated_qkv(qkv, *heads)
    query = layer.q_norm(query).flatten(1)
    key = layer.k_norm(key).flatten(1)
    return *layer.rotary_emb(positions, query, key), value.flatten(1), gate.flatten(1)
