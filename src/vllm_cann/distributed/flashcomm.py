"""FlashComm1 (sequence parallelism): each TP rank keeps a shard of the tokens between blocks.

An attention or MLP block skips its all-reduce. The next norm reduce-scatters the block's output,
adds its shard of the residual, and all-gathers the result. An MoE block takes and returns shards
directly. Where the device can, a block's last matmul does the reduce-scatter itself.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.linear import RowParallelLinear

from vllm_cann.device import current_backend
from vllm_cann.distributed.comm_group import CommGroup, padded
from vllm_cann.distributed.dp_sync import get_forward_metadata
from vllm_cann.distributed.parallel_state import get_parallel_state
from vllm_cann.model_loader.packing import PackedLinearMethod, weight_of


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
        attention_shards = _fuse_reduce_scatter(layer.self_attn.o_proj, comm_group)
        mlp_shards = has_experts or _fuse_reduce_scatter(layer.mlp.down_proj, comm_group)
        norm = layer.post_attention_layernorm
        norm.register_forward_pre_hook(
            partial(hooks.reduce_scatter_input, attention_shards, at in unsharded)
        )
        if not has_experts:
            norm.register_forward_hook(hooks.all_gather_output)
        if at + 1 in unsharded:
            layer.register_forward_hook(partial(hooks.unshard_output, mlp_shards))
            continue
        next_norm.register_forward_pre_hook(partial(hooks.reduce_scatter_input, mlp_shards, False))
        next_norm.register_forward_hook(hooks.all_gather_output)


def _fuse_reduce_scatter(layer: Any, comm_group: CommGroup) -> bool:
    """Make `layer` return a shard under FlashComm1, and return whether that was possible."""
    state = get_parallel_state()
    assert state is not None
    parallel = state.config.parallel_config
    # The operator needs the links within one host, and Ray may put the ranks on several.
    is_ray = parallel.distributed_executor_backend == "ray"
    is_on_one_host = parallel.local_world_size % comm_group.size == 0 and not is_ray
    if not is_on_one_host or state.uses_dbo:  # it would not yield to the other ubatch
        return False
    is_plain = type(layer) is RowParallelLinear and type(layer.quant_method) is PackedLinearMethod
    if not is_plain or layer.bias is not None:
        return False
    fused = current_backend().matmul_reduce_scatter(comm_group.group, weight_of(layer).data)
    if fused is not None:
        layer.quant_method = _ReduceScatterMethod(fused, comm_group)
    return fused is not None


class _ReduceScatterMethod(PackedLinearMethod):
    def __init__(self, fused: Callable[[Tensor, Tensor], Tensor], comm_group: CommGroup) -> None:
        super().__init__()
        self._fused = fused
        self._comm_group = comm_group

    def apply(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if not (tokens := _tokens()):
            return super().apply(layer, x, bias)
        rows = self._comm_group.share_size(tokens) * self._comm_group.size
        return self._fused(padded(x, rows), weight_of(layer).data)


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
        if not _tokens():
            return None
        x, residual = inputs
        comm_group = self._comm_group
        x = x if is_shard else comm_group.reduce_scatter(x)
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

    def unshard_output(self, is_shard: bool, _: nn.Module, inputs: object, result: Any) -> Any:
        if not _tokens():
            return None
        x, residual = result
        whole = self._unsharded(x) if is_shard else self._comm_group.all_reduce(x)
        return whole, self._unsharded(residual)

    def _unsharded(self, shard: Tensor) -> Tensor:
        return self._comm_group.all_gather(shard)[: _tokens()]
