"""vLLM's MoE layers on the back end. Importing this module registers them with vLLM.

vLLM's `MoERunner` calls the gate, the router, the shared experts and the routed experts' method,
and scales the sum.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.router.custom_routing_router import CustomRoutingRouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_bias_router import FusedTopKBiasRouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import GroupedTopKRouter
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)

from vllm_cann.device import current_backend
from vllm_cann.distributed.dp_sync import get_forward_metadata
from vllm_cann.distributed.parallel_state import get_parallel_state
from vllm_cann.errors import LaunchError
from vllm_cann.model_loader.packing import PackedLinearMethod, weight_of
from vllm_cann.moe.biases import create_biases
from vllm_cann.moe.expert_parallel import expert_parallel_forward
from vllm_cann.moe.method import BackendRouter, MoEMethod, refuse_experts_with
from vllm_cann.moe.shared_experts import fuse_swiglu_with_quant
from vllm_cann.ops import UnsupportedError
from vllm_cann.ops.moe import Routing


@UnquantizedFusedMoEMethod.register_oot
class UnquantizedMoEMethod(MoEMethod, UnquantizedFusedMoEMethod):  # type: ignore[misc]
    """The method for float experts.

    Packed weights stay parameters, with the checkpoint's shapes.
    """

    is_packed = False

    def process_weights_after_loading(self, layer: Any) -> None:
        if self.is_packed:
            return
        try:
            for weight in self.packed(layer):
                weight.data = current_backend().moe.pack(weight.data)
        except UnsupportedError as error:
            raise LaunchError(f"Cannot load {layer.layer_name}: {error}.") from None
        self.is_packed = True

    def packed(self, layer: RoutedExperts) -> tuple[Tensor, Tensor]:
        gate_up = layer.w13_weight
        down = layer.w2_weight
        assert isinstance(gate_up, Tensor) and isinstance(down, Tensor)
        return gate_up, down

    @contextmanager
    def unpacked(self, layer: RoutedExperts) -> Iterator[None]:
        """A context in which the weights are in checkpoint layout, at unchanged addresses."""
        ops = current_backend()
        weights = self.packed(layer)
        originals = [weight.data for weight in weights]
        for weight in weights:
            weight.data = ops.plain_alias(weight.data).copy_(ops.moe.unpack(weight.data))
        try:
            yield
        finally:
            for weight, original in zip(weights, originals, strict=True):
                ops.moe.repack(original, weight.data)
                weight.data = original


@FusedTopKRouter.register_oot
class _TopKRouter(BackendRouter, FusedTopKRouter):
    def routing(self) -> Routing:
        return Routing(self.top_k, self.scoring_func == "sigmoid", renormalize=self.renormalize)


@FusedTopKBiasRouter.register_oot
class _BiasedRouter(BackendRouter, FusedTopKBiasRouter):
    def routing(self) -> Routing:
        return _biased_routing(self, 1, 1)


@GroupedTopKRouter.register_oot
class _GroupedRouter(BackendRouter, GroupedTopKRouter):
    def routing(self) -> Routing:
        return _biased_routing(self, self.num_expert_group, self.topk_group)


def _biased_routing(
    router: FusedTopKBiasRouter | GroupedTopKRouter, groups: int, top_groups: int
) -> Routing:
    return Routing(
        router.top_k,
        sigmoid=router.scoring_func == "sigmoid",
        bias=router.e_score_correction_bias,
        groups=groups,
        top_groups=top_groups,
        renormalize=router.renormalize,
        scale=router.routed_scaling_factor,  # 1 if the runner applies the scale
    )


@MoERunner.register_oot
class _Runner(MoERunner):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        router = self.router
        experts = self.routed_experts
        refuse_experts_with(
            {
                f"the router {type(router).__name__}": not isinstance(
                    router, BackendRouter | CustomRoutingRouter
                ),
                f"{experts.scoring_func} scores": isinstance(router, BackendRouter)
                and experts.scoring_func not in ("softmax", "sigmoid"),
                "hashed routing": self.moe_config.has_hash_routing,
                "a routing bias for images": getattr(router, "bias_vl", None) is not None,
                "substitutes": type(experts).__name__ == "SubstitutedRoutedExperts",
                "shared experts fused into them": self._fse_fuse_gate,
            }
        )
        self._parallel_state = (
            parallel_state
            if (parallel_state := get_parallel_state()) and parallel_state.owns_moe_comm
            else None
        )
        transforms = self.routed_input_transform or self.routed_output_transform
        self.supports_custom_dispatch = not (transforms or self.moe_config.skip_final_all_reduce)
        count = self.moe_config.num_logical_experts
        if isinstance(router, BackendRouter) and (problem := router.routing().problem(count)):
            raise LaunchError(f"Cannot route tokens: {problem}. Fix the model's config.json.")
        if self.moe_config.has_bias:
            create_biases(experts)
        self._move_scale_to_router()
        if self.shared_experts is not None:
            fuse_swiglu_with_quant(self.shared_experts._layer)

    def _move_scale_to_router(self) -> None:
        """Scale the routing weights instead of the experts' sum, which saves a kernel."""
        may_overflow = self.moe_config.in_dtype == torch.float16
        is_linear = not self.routed_experts.apply_router_weight_on_input
        router = self.router
        if isinstance(router, _BiasedRouter | _GroupedRouter) and is_linear and not may_overflow:
            router.routed_scaling_factor *= self.routed_scaling_factor
            self.routed_scaling_factor = 1.0

    def forward(
        self, hidden_states: Tensor, router_logits: Tensor, *args: Any, **kw: Any
    ) -> Tensor:
        if self._parallel_state and (forward_metadata := get_forward_metadata()):
            return expert_parallel_forward(
                self._parallel_state, forward_metadata, self, hidden_states, router_logits
            )
        return super().forward(hidden_states, router_logits, *args, **kw)

    def _select_forward(self) -> Callable[..., Any]:
        """Call the layer directly.

        vLLM's opaque custom operator would hide its kernels from graphs.
        """

        def run(x: Tensor, logits: Tensor, shared: Tensor | None, ids: Any, *_: object) -> Any:
            return self._forward_impl(x, logits, shared, ids)

        return run


@GateLinear.register_oot
class _Gate(GateLinear):
    """A gate that computes its logits in `out_dtype`, without rounding to the model's dtype."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.out_dtype = self.out_dtype or current_backend().moe.logits_dtype

    def forward(self, x: Tensor) -> Any:
        if not isinstance(self.quant_method, PackedLinearMethod) or self.skip_bias_add:
            return super().forward(x)
        weight = weight_of(self).data
        logits = current_backend().linear(x.to(weight.dtype), weight, self.bias, self.out_dtype)
        return (logits, None) if self.return_bias else logits
