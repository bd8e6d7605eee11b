"""The forward pass of routed experts, shared by float and quantized weights."""

from abc import abstractmethod
from dataclasses import replace
from typing import Any, Literal, Protocol

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig, FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.router.base_router import BaseRouter

from vllm_cann.device import current_backend
from vllm_cann.errors import LaunchError
from vllm_cann.ops.moe import ExpertOwners, PackedExperts, Routing, Rows
from vllm_cann.ops.types import SWIGLU, GatedActivation

_GPT_OSS = GatedActivation(limit=7.0, alpha=1.702, beta=1.0)
_ACTIVATIONS = {
    MoEActivation.SILU: SWIGLU,
    MoEActivation.GELU: GatedActivation("gelu"),
    MoEActivation.GELU_TANH: GatedActivation("gelu_tanh"),
    MoEActivation.SWIGLUOAI: replace(_GPT_OSS, is_interleaved=True),
    MoEActivation.SWIGLUOAI_UNINTERLEAVE: _GPT_OSS,
}


class BackendRouter(BaseRouter):
    """A router whose rule the back end can run."""

    @abstractmethod
    def routing(self) -> Routing: ...

    def _compute_routing(
        self,
        hidden_states: Tensor,
        router_logits: Tensor,
        indices_type: torch.dtype | None,
        *,
        input_ids: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        return current_backend().moe.route(router_logits, self.routing())


class MatmulHook(Protocol):
    def __call__(
        self,
        matmul: Literal["w13", "w2"],
        rows: Tensor,
        result: Tensor,
        owners: ExpertOwners,
        counts: Tensor,
    ) -> Tensor:
        """Return a replacement for a grouped matmul's `result`, which may be overwritten."""


class MoEMethod(FusedMoEMethodBase):
    """The vLLM method that runs routed experts. A subclass creates and packs the weights."""

    hook: MatmulHook | None = None
    counted: Tensor | None = None  # for EPLB: the tokens that each local expert has received

    def __init__(self, moe: FusedMoEConfig) -> None:
        super().__init__(moe)
        self.activation = _activation_of(moe)

    @abstractmethod
    def packed(self, layer: RoutedExperts) -> tuple[PackedExperts, PackedExperts]:
        """The gate and up projections in one, gate first, and the down projections."""

    @property
    def is_monolithic(self) -> bool:
        return False

    def get_fused_moe_quant_config(self, layer: nn.Module) -> FusedMoEQuantConfig:
        return FusedMoEQuantConfig.make()  # only vLLM's own kernels read it

    def apply(  # type: ignore[override]
        self,
        layer: RoutedExperts,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: object,
        shared_experts_input: Tensor | None,
    ) -> Tensor:
        if layer.apply_router_weight_on_input:  # such models choose one expert
            x = x * topk_weights.to(x.dtype)
            topk_weights = torch.ones_like(topk_weights)
        return self.fused_moe(layer, x, topk_weights, topk_ids, layer.local_num_experts)

    def fused_moe(
        self,
        layer: RoutedExperts,
        x: Tensor,
        weights: Tensor,
        chosen: Tensor,
        experts: int,
        held: range | None = None,
    ) -> Tensor:
        """Each token's weighted sum over its chosen experts, or over those of them in `held`."""
        ops = current_backend().moe
        gate_up, down = self.packed(layer)
        rows, order = ops.sort(x, chosen, experts, None if self.hook else gate_up, held)
        if self.hook is None:
            return ops.combine(self.run(layer, rows, order.counts), order, weights, bool(held))
        assert isinstance(rows, Tensor)
        self._count(counts := order.counts)
        owners = ops.owners(chosen, order)
        gate_up_bias, down_bias = biases_of(layer)
        both = ops.linear(rows, gate_up, gate_up_bias, counts)
        inner = self._activate(self.hook("w13", rows, both, owners, counts))
        result = self.hook("w2", inner, ops.linear(inner, down, down_bias, counts), owners, counts)
        return ops.combine(result, order, weights, bool(held))

    def run(self, layer: RoutedExperts, rows: Rows, counts: Tensor) -> Tensor:
        """Run each local expert on its rows, which are sorted by expert."""
        ops = current_backend().moe
        gate_up, down = self.packed(layer)
        gate_up_bias, down_bias = biases_of(layer)
        self._count(counts)
        if gate_up_bias is None and self.activation == SWIGLU:
            inner = ops.multiply_swiglu(rows, gate_up, counts, down)
        else:
            inner = self._activate(ops.linear(rows, gate_up, gate_up_bias, counts))
        return ops.linear(inner, down, down_bias, counts)

    def _activate(self, x: Tensor) -> Tensor:
        ops = current_backend()
        if self.activation == SWIGLU:
            return ops.swiglu(x)
        return ops.gated_activation(x, self.activation)

    def _count(self, counts: Tensor) -> None:
        if self.counted is not None:
            self.counted += counts


def _activation_of(moe: FusedMoEConfig) -> GatedActivation:
    activation = _ACTIVATIONS.get(moe.activation)
    options = {"limit": moe.swiglu_limit, "alpha": moe.swiglu_alpha, "beta": moe.swiglu_beta}
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    refuse_experts_with(
        {
            f"the activation {moe.activation.value}": activation is None,
            "a clamped or shifted GELU": bool(given) and "gelu" in moe.activation.value,
            "a SwiGLU limit that is not positive": given.get("limit", 1) <= 0,
        }
    )
    assert activation is not None
    return replace(activation, **given)


def biases_of(layer: Any) -> tuple[Tensor, Tensor] | tuple[None, None]:
    """The biases of the two matmuls, each [local experts, outputs]."""
    return (layer.w13_bias, layer.w2_bias) if layer.moe_config.has_bias else (None, None)


def held_experts(layer: Any) -> list[int]:
    """The logical expert of each of this rank's physical experts."""
    return getattr(layer, "held", None) or list(range(layer.local_num_experts))


def slots_of(layer: Any, expert: int) -> list[int]:
    """This rank's physical experts that are replicas of a logical expert."""
    return [slot for slot, held in enumerate(held_experts(layer)) if held == expert]


def refuse_experts_with(features: dict[str, bool]) -> None:
    if names := [name for name, is_used in features.items() if is_used]:
        raise LaunchError(
            f"This model has experts with {' and '.join(names)}, for which vllm-cann has no "
            "operator. See docs/models/moe.md for the MoE models that it serves."
        )
