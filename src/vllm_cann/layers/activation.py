"""SwiGLU on the back end. Importing this module registers it with vLLM."""

from torch import Tensor
from vllm.model_executor.layers.activation import SiluAndMul

from vllm_cann.device import current_backend


@SiluAndMul.register_oot
class CannSiluAndMul(SiluAndMul):
    def forward_oot(self, x: Tensor) -> Tensor:
        return current_backend().swiglu(x)
