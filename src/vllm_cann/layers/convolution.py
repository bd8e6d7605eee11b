"""The convolutions of vision and audio encoders, which stay torch's own."""

from torch import nn
from vllm.model_executor.layers.conv import ConvLayerBase

from vllm_cann.device import current_backend

_CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.ConvTranspose1d, nn.ConvTranspose2d, ConvLayerBase


def wrap_convolutions(model: nn.Module) -> None:
    for layer in model.modules():
        if isinstance(layer, _CONVOLUTIONS):
            layer.forward = current_backend().wrap_convolution(layer.forward)  # type: ignore[method-assign]
