"""FlashComm1 (sequence parallelism): each TP rank keeps a shard of the tokens between blocks.

An attention or MLP block skips its all-reduce. The next norm reduce-scatters the block's output,
adds its shard of the residual, and all-gathers the result. An MoE block takes and returns shards
directly.
"""

from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from vllm_cann.distributed.comm_group import CommGroup, padded
from vllm_cann.distributed.dp_sync import get_forward_metadata


def enable_flashcomm(model: Any, comm_group: CommGroup, is_last_stage: bool) -> None:
    """Add the FlashComm1 hooks to the decoder layers of this pipeline stage."""
    decoder = model.model
    hooks = _Hooks(comm_group)
    layers = list(decoder.layers[decoder.start_layer : decoder.end_layer])
    next_norms = [*(layer.input_layernorm for layer in layers[1:]), decoder.norm]
    # These layers need unsharded inputs, because EAGLE-3 or the next pipeline stage reads them.
    unsharded = {decoder.start_layer, *getattr(decoder, "aux_hidden_state_layers", ())}
    unsharded |= set() if is_last_stage else {decoder.end_layer}
    for at, (layer, next_norm) in enumerate(
        zip(layers, next_norms, strict=True), decoder.start_layer
    ):
        has_experts = any(isinstance(part, MoERunner) for part in layer.modules())
        norm = layer.post_attention_layernorm
        norm.register_forward_pre_hook(partial(hooks.reduce_scatter_input, False, at in unsharded))
        if not has_experts:
            norm.register_forward_hook(hooks.all_gather_output)
        if at + 1 in unsharded:
            layer.register_forward_hook(partial(hooks.unshard_output, has_experts))
            continue
        if has_experts:
            layer.register_forward_hook(hooks.pad_output)
        next_norm.register_forward_pre_hook(partial(hooks.reduce_scatter_input, has_experts, False))
        next_norm.register_forward_hook(hooks.all_gather_output)


def _tokens() -> int:
    """Return the forward pass's number of tokens if it uses FlashComm1, and otherwise 0."""
    metadata = get_forward_metadata()
    return metadata.tokens if metadata and metadata.uses_flashcomm else 0


class _Hooks:
    """Forward hooks that move activations between the sharded and the unsharded form."""

    def __init__(self, comm_group: CommGroup) -> None:
        self._comm_group = comm_group

    def reduce_scatter_input(
        self, is_shard: bool, is_first: bool, _: nn.Module, inputs: Any
    ) -> Any:
        if not (tokens := _tokens()):
            return None
        x, residual = inputs
        comm_group = self._comm_group
        x = x[: comm_group.share_size(tokens)] if is_shard else comm_group.reduce_scatter(x)
        return x, comm_group.share_of(residual) if is_first else residual

    def all_gather_output(self, _: nn.Module, inputs: object, result: Any) -> Any:
        if not (tokens := _tokens()):
            return None
        normed, residual = result
        if isinstance(normed, Tensor):
            return self._unsharded(normed), residual
        # The norm has quantized its output for the next linear layer, which halves the bytes.
        scale = normed.scale
        scale = self._unsharded(scale) if isinstance(scale, Tensor) else scale
        shape = tokens, *normed.orig_shape[1:]
        gathered = replace(normed, data=self._unsharded(normed.data), scale=scale, orig_shape=shape)
        return gathered, residual

    def pad_output(self, _: nn.Module, inputs: object, result: Any) -> Any:
        """Pad a shard to full length. DeepSeek's model would all-gather a shorter output."""
        return (padded(result[0], tokens), result[1]) if (tokens := _tokens()) else None

    def unshard_output(self, is_shard: bool, _: nn.Module, inputs: object, result: Any) -> Any:
        if not _tokens():
            return None
        x, residual = result
        return self._unsharded(x) if is_shard else self._comm_group.all_reduce(x), self._unsharded(
            residual
        )

    def _unsharded(self, shard: Tensor) -> Tensor:
        return self._comm_group.all_gather(shard)[: _tokens()]
