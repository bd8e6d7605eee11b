"""RMS norms for quantized models, which may have a bias and may quantize their output."""

from typing import Any

from torch import Tensor, nn
from vllm.model_executor.layers.fusion.quant_activation import QuantizedActivation
from vllm.model_executor.layers.layernorm import RMSNorm

from vllm_cann.device import current_backend
from vllm_cann.ops import QuantizedLinear

# Decoder layers in which nothing but one projection reads each of these norms.
_PLAIN_LAYERS = {
    "LlamaDecoderLayer",
    "MistralDecoderLayer",
    "Qwen3DecoderLayer",
    "Glm4DecoderLayer",
}
_NEXT_LINEAR = {
    "input_layernorm": "self_attn.qkv_proj",
    "post_attention_layernorm": "mlp.gate_up_proj",
}


class RMSNormQuant(nn.Module):
    """A replacement for vLLM's RMSNorm that can quantize its output for `next_linear`."""

    next_linear: QuantizedLinear | None = None
    bias: Tensor | None

    def __init__(self, norm: RMSNorm) -> None:
        super().__init__()
        self.weight = norm.weight
        self.variance_epsilon = norm.variance_epsilon
        self.register_parameter("bias", None)

    @classmethod
    def in_place_of(cls, model: nn.Module, name: str) -> "RMSNormQuant | None":
        """Replace the module `name` and return the new one, or None if it is no plain RMS norm."""
        norm = model.get_submodule(name)
        if isinstance(norm, RMSNorm) and norm.has_weight and not norm.variance_size_override:
            model.set_submodule(name, norm := cls(norm))
        return norm if isinstance(norm, cls) else None

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Any:
        ops = current_backend()
        weight = self.weight.data
        epsilon = self.variance_epsilon
        bias = None if self.bias is None else self.bias.data
        if residual is None:
            plain = ops.rms_norm(x, weight, epsilon)
            return plain if bias is None else plain + bias
        normed, total = ops.add_rms_norm_quant(self.next_linear, x, residual, weight, bias, epsilon)
        if isinstance(normed, Tensor):
            return normed, total
        fields: tuple[Any, ...] = *normed, x.dtype, x.shape, None
        return QuantizedActivation(*fields), total


def fuse_norms_with_quant(model: nn.Module) -> None:
    for layer in [layer for layer in model.modules() if type(layer).__name__ in _PLAIN_LAYERS]:
        for name, next_linear in _NEXT_LINEAR.items():
            packed = getattr(layer.get_submodule(next_linear).quant_method, "packed", None)
            if packed is not None and (norm := RMSNormQuant.in_place_of(layer, name)):
                norm.next_linear = packed
