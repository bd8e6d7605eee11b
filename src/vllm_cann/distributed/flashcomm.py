"""FlashComm1: between a layer's blocks, each TP rank has only its share of the tokens.

A block leaves its result unsummed. The norm after it reduce-scatters that, adds its share of the
residual, and all-gathers what it gives. A mixture of experts takes and gives shares as they are.
"""

from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from vllm_cann.distributed.comm_group import CommGroup, padded
from vllm_cann.distributed.dp_sync import get_forward_metadata


def enable_flashcomm(model: Any, peers: CommGroup, is_last_stage: bool) -> None:
    decoder, hooks = model.model, _Hooks(peers)
    layers = list(decoder.layers[decoder.start_layer : decoder.end_layer])
    next_norms = [*(layer.input_layernorm for layer in layers[1:]), decoder.norm]
    # EAGLE-3 reads what some layers are given, and the next stage what the last one gives.
    whole = {decoder.start_layer, *getattr(decoder, "aux_hidden_state_layers", ())}
    whole |= set() if is_last_stage else {decoder.end_layer}
    for at, (layer, next_norm) in enumerate(
        zip(layers, next_norms, strict=True), decoder.start_layer
    ):
        has_experts = any(isinstance(part, MoERunner) for part in layer.modules())
        norm = layer.post_attention_layernorm
        norm.register_forward_pre_hook(partial(hooks.scatter, False, at in whole))
        if not has_experts:
            norm.register_forward_hook(hooks.gather)
        if at + 1 in whole:
            layer.register_forward_hook(partial(hooks.complete, has_experts))
            continue
        if has_experts:
            layer.register_forward_hook(hooks.lengthen)
        next_norm.register_forward_pre_hook(partial(hooks.scatter, has_experts, False))
        next_norm.register_forward_hook(hooks.gather)


def _tokens() -> int:
    """Of a pass that scatters, or else 0."""
    this = get_forward_metadata()
    return this.tokens if this and this.uses_flashcomm else 0


class _Hooks:
    def __init__(self, peers: CommGroup) -> None:
        self._peers = peers

    def scatter(self, is_share: bool, is_first: bool, _: nn.Module, inputs: Any) -> Any:
        if not (tokens := _tokens()):
            return None
        (x, residual), peers = inputs, self._peers
        x = x[: peers.share_size(tokens)] if is_share else peers.reduce_scatter(x)
        return x, peers.share_of(residual) if is_first else residual

    def gather(self, _: nn.Module, inputs: object, result: Any) -> Any:
        if not (tokens := _tokens()):
            return None
        normed, residual = result
        if isinstance(normed, Tensor):
            return self._whole(normed), residual
        # The norm has rounded it for its reader, so half the bytes travel.
        scale = normed.scale
        scale = self._whole(scale) if isinstance(scale, Tensor) else scale
        shape = tokens, *normed.orig_shape[1:]
        return replace(
            normed, data=self._whole(normed.data), scale=scale, orig_shape=shape
        ), residual

    def lengthen(self, _: nn.Module, inputs: object, result: Any) -> Any:
        """DeepSeek's model gathers a layer's result if that lacks a row for each token."""
        return (padded(result[0], tokens), result[1]) if (tokens := _tokens()) else None

    def complete(self, is_share: bool, _: nn.Module, inputs: object, result: Any) -> Any:
        if not _tokens():
            return None
        x, residual = result
        return self._whole(x) if is_share else self._peers.all_reduce(x), self._whole(residual)

    def _whole(self, share: Tensor) -> Tensor:
        return self._peers.all_gather(share)[: _tokens()]
