"""Gemma 4's language model, with routing and embeddings that a graph holds without a break."""

from functools import partial
from typing import Any

from torch import Tensor
from vllm.config import VllmConfig
from vllm.model_executor.models import gemma4

from vllm_cann.device import current_backend
from vllm_cann.errors import LaunchError
from vllm_cann.ops.moe import Routing


class Gemma4ForCausalLM(gemma4.Gemma4ForCausalLM):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        if vllm_config.model_config.hf_text_config.use_bidirectional_attention == "all":
            raise LaunchError(
                'This model has use_bidirectional_attention "all", and vLLM would run it causally. '
                "Serve another model."
            )
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        model: Any = self.model
        for layer in model.layers[model.start_layer : model.end_layer]:
            # Window layers and full layers differ in it.
            layer.self_attn.attn.impl.total_kv_heads = layer.self_attn.total_num_kv_heads
            if layer.experts is not None:
                layer.experts.router.custom_routing_function = partial(_route, layer.router)
        decoder = model.self_decoder
        has_all_ids = decoder.vocab_size_per_layer_input >= self.config.vocab_size
        if decoder.embed_tokens_per_layer is not None and has_all_ids:
            decoder.get_per_layer_inputs = partial(
                _embed_per_layer,
                decoder.embed_tokens_per_layer,
                decoder.hidden_size_per_layer_input,
            )


def _route(router: Any, gating_output: Tensor, topk: int, **_: object) -> tuple[Tensor, Tensor]:
    routing = Routing(topk, renormalize=True, factors=router.per_expert_scale.data)
    return current_backend().moe.route(gating_output, routing)


def _embed_per_layer(table: Any, size: int, ids: Tensor) -> Tensor:
    """As vLLM's, without its test for ids that the table lacks."""
    rows: Tensor = table(ids) * size**0.5
    return rows.view(*ids.shape, -1, size)
