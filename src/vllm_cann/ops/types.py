"""The records and errors that the operator families share."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor


@dataclass(frozen=True)
class AttentionMetadata:
    """Where one step's requests lie, shared by all layers. Every tensor is int32.

    A batch may be padded, at its end. A spare request has no tokens and length 1. A spare token
    has a slot in block 0, which no request owns, and gets an output that is finite.
    """

    slot_mapping: (
        Tensor  # [tokens]: block * block size + offset, where the token's key and value go
    )
    query_start_loc: Tensor  # [requests + 1]: each request's first token, then the total
    seq_lens: Tensor  # [requests]: cached tokens plus this step's
    block_table: Tensor  # [requests, blocks]
    # The same two on the host. Like the tensors, a graph reads them again at each replay.
    query_start_loc_np: NDArray[np.int32]
    seq_lens_np: NDArray[np.int32]  # upper bounds, until `settle` is called
    decode_query_len: int = 1  # the most tokens of a decoding request: its newest, and drafts
    sync_seq_lens: Callable[[], None] = lambda: None

    def exact_seq_lens(self) -> NDArray[np.int32]:
        """On the host. It may wait for an earlier step's verdict on its drafts, so ask late."""
        self.sync_seq_lens()
        return self.seq_lens_np


@dataclass(frozen=True)
class MambaMetadata:
    """Likewise for layers that keep one state for each request, in a block of their cache.

    A spare request has no tokens, and block 0. A spare token gets an output that is finite.
    """

    query_start_loc: Tensor  # [requests + 1]
    blocks: Tensor  # [requests]
    query_start_loc_np: NDArray[np.int32]
    host_blocks: NDArray[np.int32]


@dataclass(frozen=True)
class AttentionOptions:
    """What is fixed for one attention layer."""

    scale: float
    window: int | None = None  # a token sees this many keys, its own included
    soft_cap: float | None = None
    alibi_slopes: Tensor | None = None  # [heads], float32
    is_causal: bool = True  # else it is for `encoder_attention`, and a window reaches both ways


class UnsupportedError(Exception):
    """The device has no way to do this. The message names what."""


class NotRecordableError(Exception):
    """The function does something, such as reading a value on the host, that cannot be replayed."""
