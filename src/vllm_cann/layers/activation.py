"""Gated activations on the back end. Importing this module registers them with vLLM."""

from torch import Tensor
from vllm.model_executor.layers.activation import GeluAndMul, SiluAndMul

from vllm_cann.device import current_backend
from vllm_cann.ops import GatedActivation


@SiluAndMul.register_oot
class CannSiluAndMul(SiluAndMul):
    def forward_oot(self, x: Tensor) -> Tensor:
        return current_backend().swiglu(x)


@GeluAndMul.register_oot
class CannGeluAndMul(GeluAndMul):
    def forward_oot(self, x: Tensor) -> Tensor:
        activation = GatedActivation("gelu_tanh" if self.approximate == "tanh" else "gelu")
        return current_backend().gated_activation(x, activation)
