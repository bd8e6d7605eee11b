"""The biases of routed experts, which stay floats whatever the weights are."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.utils import set_weight_attrs

from vllm_cann.device import current_backend
from vllm_cann.model_loader.shards import expert_shape
from vllm_cann.moe.method import slots_of


def create_biases(layer: Any) -> None:
    """Give the layer `w13_bias` and `w2_bias`, which load one expert's projection at a time."""
    dtype = current_backend().moe.bias_dtype(layer.params_dtype)
    outputs = {"w13_bias": 2 * layer.intermediate_size_per_partition, "w2_bias": layer.hidden_size}
    for name, size in outputs.items():
        bias = nn.Parameter(torch.zeros(layer.local_num_experts, size, dtype=dtype), False)
        set_weight_attrs(bias, {"weight_loader": partial(_load, layer)})
        layer.register_parameter(name, bias)


def _load(
    layer: Any,
    param: Tensor,
    loaded_weight: Tensor,
    weight_name: str,
    shard_id: str,
    expert_id: int,
    return_success: bool = False,
) -> bool:
    if loaded_weight.shape != (outputs := expert_shape(layer, shard_id)[:1]):
        raise ValueError(f"its expert has {outputs[0]} outputs")
    ranks, rank = layer.moe_config.tp_size, layer.moe_config.tp_rank
    slots = slots_of(layer, expert_id)
    for slot in slots:
        if shard_id != "w2":
            half = param.data[slot].chunk(2)[shard_id == "w3"]
            half.copy_(loaded_weight.chunk(ranks)[rank])
        elif rank == 0:  # the ranks' results are summed
            param.data[slot].copy_(loaded_weight)
        else:
            param.data[slot].zero_()
    return bool(slots)
