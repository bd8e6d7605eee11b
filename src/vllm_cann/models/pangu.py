"""Pangu Pro MoE: Llama with attention biases, and a router that picks one expert per group."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.fused_moe import FusedMoEFactory
from vllm.model_executor.layers.fused_moe.config import RoutingMethodType
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.models import llama
from vllm.model_executor.models.utils import WeightsMapper, extract_layer_index

from vllm_cann.moe.method import BackendRouter
from vllm_cann.ops.moe import Routing

# Llama's own mapping would fuse the routed experts' projections too.
_FUSED = {f".{part}_proj": (".qkv_proj", part) for part in "qkv"} | {
    f".{owner}.{part}_proj": (f".{owner}.gate_up_proj", shard)
    for owner in ("mlp", "shared_expert")
    for shard, part in enumerate(("gate", "up"))
}


class _OnePerGroup(BackendRouter):
    def __init__(self, groups: int, factors: Tensor) -> None:
        super().__init__(groups, factors.numel())
        self._factors = factors

    @property
    def routing_method_type(self) -> RoutingMethodType:
        return RoutingMethodType.Custom

    def routing(self) -> Routing:
        return Routing(self.top_k, one_per_group=True, factors=self._factors.data.view(-1))


def _mlp(vllm_config: VllmConfig, size: int, prefix: str, reduces: bool) -> llama.LlamaMLP:
    config = vllm_config.model_config.hf_config
    quantization = vllm_config.quant_config
    sizes = config.hidden_size, size, config.hidden_act
    return llama.LlamaMLP(*sizes, quantization, prefix=prefix, reduce_results=reduces)


class _PanguMoE(nn.Module):
    def __init__(self, vllm_config: VllmConfig, prefix: str) -> None:
        super().__init__()
        config = vllm_config.model_config.hf_config
        self.gate = GateLinear(config.hidden_size, config.num_experts, prefix=f"{prefix}.gate")
        self.router_scale = nn.Parameter(torch.ones(1, config.num_experts), requires_grad=False)
        self.shared_expert = None
        if size := config.shared_expert_intermediate_size:
            self.shared_expert = _mlp(vllm_config, size, f"{prefix}.shared_expert", reduces=False)
        self.experts = FusedMoEFactory(
            config.num_experts,
            config.num_experts_per_tok,
            config.hidden_size,
            config.moe_intermediate_size,
            renormalize=False,
            activation=config.hidden_act,
            router=_OnePerGroup(config.num_experts_per_tok, self.router_scale),
            shared_experts=self.shared_expert,
            quant_config=vllm_config.quant_config,
            prefix=f"{prefix}.experts",
        )

    def forward(self, hidden: Tensor) -> Tensor:
        output: Tensor = self.experts(hidden, self.gate(hidden)[0])
        return output


class _Layer(llama.LlamaDecoderLayer):
    def __init__(self, vllm_config: VllmConfig, prefix: str) -> None:
        # Llama's constructor would build a dense MLP, whose size Pangu's config may lack.
        nn.Module.__init__(self)
        config: Any = vllm_config.model_config.hf_config
        self.self_attn = llama.LlamaAttention(
            config,
            config.hidden_size,
            config.num_attention_heads,
            config.num_key_value_heads,
            config.max_position_embeddings,
            vllm_config.quant_config,
            bias=True,
            bias_o_proj=True,
            cache_config=vllm_config.cache_config,
            prefix=f"{prefix}.self_attn",
        )
        self.mlp: nn.Module  # type: ignore[assignment]
        if extract_layer_index(prefix) in (getattr(config, "mlp_only_layers", None) or ()):
            self.mlp = _mlp(vllm_config, config.intermediate_size, f"{prefix}.mlp", reduces=True)
        else:
            self.mlp = _PanguMoE(vllm_config, f"{prefix}.mlp")
        self.input_layernorm, self.post_attention_layernorm = (
            RMSNorm(config.hidden_size, config.rms_norm_eps) for _ in range(2)
        )


class _Decoder(llama.LlamaModel):
    hf_to_vllm_mapper = WeightsMapper(orig_to_new_stacked=_FUSED)


class PanguProMoEForCausalLM(llama.LlamaForCausalLM):
    hf_to_vllm_mapper = _Decoder.hf_to_vllm_mapper

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix, layer_type=_Layer)

    def _init_model(
        self, vllm_config: VllmConfig, prefix: str = "", layer_type: type[nn.Module] = _Layer
    ) -> _Decoder:
        return _Decoder(vllm_config=vllm_config, prefix=prefix, layer_type=layer_type)
