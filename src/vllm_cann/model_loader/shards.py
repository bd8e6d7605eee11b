"""What the float and the quantized load trackers know about vLLM's weight loaders.

A shard is one of the checkpoint tensors that vLLM fuses into a parameter, such as `q` in
`qkv_proj`, or `w1` in an expert's `w13_weight`.
"""

from typing import Any

from vllm.model_executor.layers.linear import QKVParallelLinear
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

# vLLM's names for an expert's two matmuls and their shards: gate and up, and down.
EXPERT_SHARDS = {"w13": ("w1", "w3"), "w2": ("w2",)}


def outputs_by_shard(layer: Any) -> dict[Any, int]:
    """Each shard's outputs in the checkpoint, before TP. An unfused layer has the shard None."""
    if isinstance(layer, VocabParallelEmbedding):
        return {None: layer.org_vocab_size}
    if isinstance(layer, QKVParallelLinear):
        heads = layer.total_num_heads, layer.total_num_kv_heads, layer.total_num_kv_heads
        sizes = layer.head_size, layer.head_size, layer.v_head_size
        shards = zip("qkv", heads, sizes, strict=True)
        return {shard: n * size for shard, n, size in shards if n}  # cross-attention has no q
    if hasattr(layer, "shard_ids"):
        return dict(zip(layer.shard_ids, layer.output_sizes, strict=False))
    return {None: layer.output_size}


def named_shards(arguments: tuple[Any, ...], options: dict[str, Any]) -> list[Any] | None:
    """The shards that a linear layer's loader is told to fill, or None for the whole parameter.

    `arguments` and `options` are those that follow the parameter and the tensor.
    """
    shard = next(iter([*arguments, *options.values()]), None)
    if shard is None:
        return None
    return list(shard) if isinstance(shard, tuple) else [shard]


def expert_shape(layer: Any, shard: str) -> tuple[int, int]:
    """The outputs and inputs of one expert's projection in the checkpoint, before TP."""
    sizes = layer.moe_config.intermediate_size, layer.hidden_size
    return sizes[::-1] if shard == "w2" else sizes


def failure_reason(error: Exception) -> str:
    """Why a model's `load_weights` failed, without vLLM's list of all parameters."""
    return str(error).partition(". The available")[0] or "its shape is wrong"
