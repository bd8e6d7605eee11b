"""Rotary embeddings on the back end. Importing this module registers them with vLLM."""

from torch import Tensor
from vllm import ir
from vllm.model_executor.layers.rotary_embedding import (
    DynamicNTKScalingRotaryEmbedding,
    RotaryEmbedding,
)

from vllm_cann.device import current_backend


# This may overwrite its inputs, as vLLM's rope layers do on a GPU.
@ir.ops.rotary_embedding.register_impl("cann")
def _rope(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool,
) -> tuple[Tensor, Tensor]:
    flat_query, flat_key = (x.reshape(positions.numel(), -1) for x in (query, key))
    new_query, new_key = current_backend().rope(
        positions.flatten(), flat_query, flat_key, head_size, cos_sin_cache, is_neox
    )
    return new_query.view(query.shape), new_key.view(key.shape)


@ir.ops.rotary_embedding_query_only.register_impl("cann")
def _rope_query(
    positions: Tensor, query: Tensor, head_size: int, cos_sin_cache: Tensor, is_neox: bool
) -> Tensor:
    flat = query.reshape(positions.numel(), -1)
    rotated = current_backend().rope_query(
        positions.flatten(), flat, head_size, cos_sin_cache, is_neox
    )
    return rotated.view(query.shape)


@DynamicNTKScalingRotaryEmbedding.register_oot
class CannDynamicNTKRope(DynamicNTKScalingRotaryEmbedding):
    """Dynamic NTK rope with the unscaled table.

    Dynamic NTK scales nothing up to the trained length, and a launch with a longer limit is
    refused. vLLM's own layer would scale every request by the size of its table.
    """

    def _compute_cos_sin_cache(self) -> Tensor:
        return RotaryEmbedding._compute_cos_sin_cache(self)
