"""The cache of a Mamba layer, which stores one state per request.

Kernels need contiguous tensors. In a hybrid model the SSM state therefore uses the memory of the
values in an attention block, and the convolution state has a separate tensor.
"""

from math import prod

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from vllm.utils.math_utils import cdiv, round_up
from vllm.v1.kv_cache_interface import MambaSpec

from vllm_cann.ops import Backend
from vllm_cann.ops.kv_cache import CachePart

_CLEARED_AT_ONCE = 16  # blocks; a chip needs scratch memory for their zeros


def mamba_parts(spec: MambaSpec) -> list[CachePart]:
    (conv_shape, ssm_shape) = spec.shapes
    (conv_dtype, ssm_dtype) = spec.dtypes
    channels_last = tuple(sorted(conv_shape))  # vLLM may give either order
    return [
        CachePart("conv", channels_last, conv_dtype, tokens_per_entry=None),
        CachePart("ssm", (prod(ssm_shape),), ssm_dtype, tokens_per_entry=None),
    ]


def fitting_block_size(state: CachePart, values: CachePart, block_size: int, unit: int) -> int:
    """`block_size` if its values fit the state, else the smallest such multiple of `unit`."""
    tokens = cdiv(state.block_bytes(1), values.block_bytes(1))
    return block_size if block_size >= tokens else round_up(tokens, unit)


def lies_in_values(part: CachePart, value_bytes: int) -> bool:
    """Whether a block's values hold this part. Those of a draft model may be too small."""
    return part.name == "ssm" and part.block_bytes(1) <= value_bytes


def hybrid_block_bytes(
    sizes: dict[CachePart, int], kinds: list[tuple[CachePart, ...]], is_one_group: bool
) -> int:
    """The most that a block takes in the layers that share tensors, which are one of each group.

    `kinds` has the parts of each kind of layer, and `sizes` the bytes of each part in a block.
    """
    states = [part for part in sizes if part.tokens_per_entry is None]
    attention = [parts for parts in kinds if parts[0].tokens_per_entry is not None]
    all_attention = [part for part in sizes if part not in states]

    def beside(parts: tuple[CachePart, ...]) -> int:
        apart = (state for state in states if not lies_in_values(state, sizes[parts[-1]]))
        return sum(sizes[part] for part in (*(parts if is_one_group else all_attention), *apart))

    return max(map(beside, attention))


def clear_and_copy(
    ops: Backend,
    tensors: list[Tensor],
    cleared: list[int],
    sources: NDArray[np.int32],
    targets: NDArray[np.int32],
) -> None:
    if cleared:
        # The 310P has no index_fill_, and the other chips copy the whole tensor for it.
        for blocks in ops.to_device(cleared, torch.int64).split(_CLEARED_AT_ONCE):
            for tensor in tensors:
                zeros = tensor.new_zeros(1).expand(len(blocks), *tensor.shape[1:])
                tensor.index_copy_(0, blocks, zeros)
    if len(sources):
        copy_blocks(tensors, *ops.to_device(np.stack([sources, targets]), torch.int64))


def copy_blocks(tensors: list[Tensor], sources: Tensor, targets: Tensor) -> None:
    for tensor in tensors:
        tensor.index_copy_(0, targets, tensor.index_select(0, sources))
