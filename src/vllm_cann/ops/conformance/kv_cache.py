"""Cases for cache parts other than keys and values."""

from collections.abc import Callable
from math import prod

import numpy as np
import torch

from vllm_cann.ops.conformance.trial import Trial, assert_equal, require
from vllm_cann.ops.kv_cache import CachePart, slot_mapping

_BLOCKS = 3
_BLOCK_SIZE = 128


def declared_parts(trial: Trial) -> None:
    """An indexer's keys with their scales, a compressed part and a state, each of its own size."""
    parts = [
        CachePart("index_k", (128,), torch.int8),
        CachePart("index_scale", (1,), torch.float32),
        CachePart("compressed", (64,), trial.dtype, tokens_per_entry=4),
        CachePart("state", (3, 32), torch.float32, tokens_per_entry=None),
    ]
    cache = trial.backend.allocate_cache(parts, _BLOCKS, _BLOCK_SIZE)
    require([*cache.parts] == [part.name for part in parts], "the parts are out of order")
    for part, tensor in zip(parts, cache.parts.values(), strict=True):
        require(
            len(tensor) == _BLOCKS and tensor.dtype == part.dtype,
            f"{part.name} has the wrong block count or dtype",
        )
        size = _BLOCKS * part.block_bytes(_BLOCK_SIZE)
        require(tensor.nbytes == size, f"{part.name} does not take the bytes that were planned")
        require(not tensor.cpu().any(), f"{part.name} is not zeroed")

    # A request whose blocks are 2 and then 1 has its tokens 4 to 7 and 132 in these entries.
    positions = np.array([4, 7, 132])
    slots = slot_mapping(np.array([2, 1])[positions // _BLOCK_SIZE], positions, _BLOCK_SIZE, 4)
    pages = cache.parts["compressed"]
    entries = pages.view(-1, prod(parts[2].shape))
    written = torch.from_numpy(np.unique(slots)).to(pages.device)
    entries.index_copy_(0, written, entries.new_ones(2, entries.shape[1]))
    assert_equal(pages.cpu().flatten(2).any(2).nonzero(), torch.tensor([[1, 1], [2, 1]]))


CHECKS: dict[str, Callable[[Trial], None]] = {"cache-parts": declared_parts}
