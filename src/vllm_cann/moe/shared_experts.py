"""Quantized shared experts, whose SwiGLU also quantizes its result for the down projection."""

from typing import Any

from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fusion.quant_activation import QuantizedActivation

from vllm_cann.device import current_backend
from vllm_cann.quantization.linear import QuantizedLinearMethod

# MLPs in which nothing but `down_proj` reads the result of `act_fn`, which is SwiGLU.
_PLAIN_MLPS = {"DeepseekV2MLP", "Glm4MoeMLP", "Qwen3MoeMLP"}


class _SwigluQuant(nn.Module):
    def __init__(self, next_method: QuantizedLinearMethod) -> None:
        super().__init__()
        self._next_method = next_method

    def forward(self, x: Tensor) -> Tensor | QuantizedActivation:
        inner = current_backend().moe.swiglu(x, self._next_method.packed)
        if isinstance(inner, Tensor):
            return inner
        fields: tuple[Any, ...] = *inner, x.dtype, inner[0].shape, None
        return QuantizedActivation(*fields)


def fuse_swiglu_with_quant(mlp: Any) -> None:
    has_lora = get_current_vllm_config().lora_config is not None  # an adapter reads float inputs
    if has_lora or type(mlp).__name__ not in _PLAIN_MLPS:
        return
    if isinstance(method := mlp.down_proj.quant_method, QuantizedLinearMethod):
        mlp.act_fn = _SwigluQuant(method)
