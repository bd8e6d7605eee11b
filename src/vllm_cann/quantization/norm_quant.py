"""RMS norms for quantized models, which may have a bias and may quantize their output."""

from typing import Any

from torch import Tensor, nn
from vllm.model_executor.layers.fusion.quant_activation import QuantizedActivation
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm

from vllm_cann.device import current_backend
from vllm_cann.ops import QuantizedLinear

_BEFORE_ATTENTION = {"input_layernorm": "self_attn.qkv_proj"}
_BOTH = _BEFORE_ATTENTION | {"post_attention_layernorm": "mlp.gate_up_proj"}
# For each decoder layer, the norms that nothing but one projection reads.
_NEXT_LINEAR = {
    "LlamaDecoderLayer": _BOTH,
    "MistralDecoderLayer": _BOTH,
    "Qwen3DecoderLayer": _BOTH,
    "Glm4DecoderLayer": _BOTH,
    "Qwen3MoeDecoderLayer": _BEFORE_ATTENTION,
    "Qwen3_5DecoderLayer": _BOTH,  # a layer may lack either projection
}


class RMSNormQuant(nn.Module):
    """A replacement for vLLM's RMSNorm that can quantize its output for `next_linear`."""

    next_linear: QuantizedLinear | None = None
    bias: Tensor | None

    def __init__(self, norm: RMSNorm | GemmaRMSNorm) -> None:
        super().__init__()
        self.weight = norm.weight
        self.variance_epsilon = norm.variance_epsilon
        self.register_parameter("bias", None)

    @classmethod
    def in_place_of(cls, model: nn.Module, name: str) -> "RMSNormQuant | None":
        """Replace the module `name` and return the new one, or None if it is no plain RMS norm."""
        norm = model.get_submodule(name)
        if isinstance(norm, RMSNorm) and norm.has_weight and not norm.variance_size_override:
            modules = model.named_modules(remove_duplicate=False)
            paths = [path for path, module in modules if module is norm]
            norm = cls(norm)
            for path in paths:  # MLA's layers hold its norms under a second name
                model.set_submodule(path, norm)
        return norm if isinstance(norm, cls) else None

    def _factors(self) -> Tensor:
        return self.weight.data

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Any:
        ops = current_backend()
        weight = self._factors()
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


class GemmaRMSNormQuant(RMSNormQuant):
    """The same for Gemma's norm. It rounds 1 + weight to 16 bits only before rounding to 8."""

    @classmethod
    def in_place_of(cls, model: nn.Module, name: str) -> RMSNormQuant | None:
        norm = model.get_submodule(name)
        if isinstance(norm, GemmaRMSNorm):
            model.set_submodule(name, norm := cls(norm))
        return norm if isinstance(norm, cls) else None

    def _factors(self) -> Tensor:
        return self.weight.data + 1

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Any:
        ops = current_backend()
        if residual is None:
            return ops.gemma_rms_norm(x, self.weight.data, self.variance_epsilon)
        if self.next_linear is None:
            return ops.add_gemma_rms_norm(x, residual, self.weight.data, self.variance_epsilon)
        return super().forward(x, residual)


def fuse_norms_with_quant(model: nn.Module) -> None:
    for layer in list(model.modules()):
        for name, next_linear in _NEXT_LINEAR.get(type(layer).__name__, {}).items():
            linear = dict(layer.named_modules()).get(next_linear)
            packed = getattr(getattr(linear, "quant_method", None), "packed", None)
            if packed is None:
                continue
            norm = RMSNormQuant.in_place_of(layer, name)
            if norm is None and packed.input_spec and current_backend().launches_are_costly:
                norm = GemmaRMSNormQuant.in_place_of(layer, name)
            if norm is not None:
                norm.next_linear = packed
