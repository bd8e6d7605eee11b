"""The forward pass of routed experts, shared by float and quantized weights."""

from abc import abstractmethod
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
        swiglu_options = moe.swiglu_limit, moe.swiglu_alpha, moe.swiglu_beta
        refuse_experts_with(
            {
                f"the activation {moe.activation.value}": moe.activation is not MoEActivation.SILU,
                "a clamped or shifted SwiGLU": any(value is not None for value in swiglu_options),
                "biases": moe.has_bias,
            }
        )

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
        backend = current_backend()
        ops = backend.moe
        gate_up, down = self.packed(layer)
        rows, order = ops.sort(x, chosen, experts, None if self.hook else gate_up, held)
        if self.hook is None:
            return ops.combine(self.run(layer, rows, order.counts), order, weights, bool(held))
        assert isinstance(rows, Tensor)
        self._count(counts := order.counts)
        owners = ops.owners(chosen, order)
        both = self.hook("w13", rows, ops.multiply(rows, gate_up, counts), owners, counts)
        inner = backend.swiglu(both)
        result = self.hook("w2", inner, ops.multiply(inner, down, counts), owners, counts)
        return ops.combine(result, order, weights, bool(held))

    def run(self, layer: RoutedExperts, rows: Rows, counts: Tensor) -> Tensor:
        """Run each local expert on its rows, which are sorted by expert."""
        ops = current_backend().moe
        gate_up, down = self.packed(layer)
        self._count(counts)
        return ops.multiply(ops.multiply_swiglu(rows, gate_up, counts, down), down, counts)

    def _count(self, counts: Tensor) -> None:
        if self.counted is not None:
            self.counted += counts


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
