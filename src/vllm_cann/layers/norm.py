"""RMSNorm on the back end. Importing this module registers it with vLLM."""

from torch import Tensor
from vllm import ir
from vllm.model_executor.layers.layernorm import GemmaRMSNorm

from vllm_cann.device import current_backend


def _supports_rms_norm(
    x: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None
) -> bool:
    return variance_size is None and (weight is None or weight.shape == x.shape[-1:])


def _supports_add_rms_norm(
    x: Tensor,
    x_residual: Tensor,
    weight: Tensor | None,
    epsilon: float,
    variance_size: int | None = None,
) -> bool:
    return _supports_rms_norm(x, weight, epsilon, variance_size)


# Registering on vLLM's IR operators covers its norm layers and all their subclasses.
@ir.ops.rms_norm.register_impl("cann", supports_args=_supports_rms_norm)
def _rms_norm(
    x: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None
) -> Tensor:
    return current_backend().rms_norm(x, weight, epsilon)


@ir.ops.fused_add_rms_norm.register_impl("cann", supports_args=_supports_add_rms_norm)
def _add_rms_norm(
    x: Tensor,
    x_residual: Tensor,
    weight: Tensor | None,
    epsilon: float,
    variance_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    return current_backend().add_rms_norm(x, x_residual, weight, epsilon)


@GemmaRMSNorm.register_oot
class CannGemmaRMSNorm(GemmaRMSNorm):
    def forward_oot(
        self, x: Tensor, residual: Tensor | None = None
    ) -> Tensor | tuple[Tensor, Tensor]:
        weight = self.weight.data
        if weight.shape != x.shape[-1:]:
            return self.forward_native(x, residual)
        if residual is None:
            return current_backend().gemma_rms_norm(x, weight, self.variance_epsilon)
        return current_backend().add_gemma_rms_norm(x, residual, weight, self.variance_epsilon)
