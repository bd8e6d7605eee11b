"""The records and errors that the operator families share."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from torch import Tensor


@dataclass(frozen=True)
class AttentionMetadata:
    """The layout of one step's requests, shared by all attention layers. Every tensor is int32.

    A batch may be padded at its end. A padding request has no tokens and length 1. A padding token
    has a slot in block 0, which no request owns, and gets a finite output from finite inputs. MC2
    may make those inputs NaN, unless `needs_finite_padding` in `moe/placement.py` forbids it.
    """

    # [tokens]: block * block size + offset, where each token's key and value are stored
    slot_mapping: Tensor
    query_start_loc: Tensor  # [requests + 1]: each request's first token, then the total
    seq_lens: Tensor  # [requests]: cached tokens plus this step's
    block_table: Tensor  # [requests, blocks]
    # Host copies of the two above. Like the tensors, they are read again at each graph replay.
    query_start_loc_np: NDArray[np.int32]
    seq_lens_np: NDArray[np.int32]  # upper bounds, until `sync_seq_lens` is called
    decode_query_len: int = 1  # the most tokens of a decoding request, drafts included
    sync_seq_lens: Callable[[], None] = lambda: None
    # [tokens], for models whose images attend both ways: the tokens of its image that follow each
    # token, which it sees too. They are in the same step. Only a ragged graph reads these.
    lookaheads: Tensor | None = None
    lookaheads_np: NDArray[np.int32] | None = None

    def exact_seq_lens(self) -> NDArray[np.int32]:
        """The exact lengths, on the host.

        Blocks until the previous step's draft tokens are verified, so call it just before the
        attention kernel.
        """
        self.sync_seq_lens()
        return self.seq_lens_np


@dataclass(frozen=True)
class MambaMetadata:
    """The layout of one step's requests for Mamba layers, which keep one state per request.

    A request's state is read from its first block. If the request has at most `width` tokens, the
    state after its j-th token is written to its j-th block, so that any of them can be the last
    accepted one. A longer request writes only its last state, to its first block.

    A padding request has block 0, and no tokens or `width` of them. A padding token gets a finite
    output.
    """

    query_start_loc: Tensor  # [requests + 1]
    blocks: Tensor  # [requests, width], int32 and contiguous
    query_start_loc_np: NDArray[np.int32]

    @property
    def width(self) -> int:
        """The most tokens of a decoding request, drafts included."""
        return self.blocks.shape[1]


@dataclass(frozen=True)
class AttentionOptions:
    """The settings of one attention layer."""

    scale: float
    window: int | None = None  # the number of keys that a token sees, its own included
    soft_cap: float | None = None
    alibi_slopes: Tensor | None = None  # [heads], float32
    is_causal: bool = True  # if not, a token also sees the later tokens of its request
    has_two_sided_window: bool = True  # if not, the window hides none of those later tokens
    sinks: Tensor | None = None  # [heads]: one more score in each softmax, which has no value
    ignores_lookaheads: bool = False  # images are causal in this layer

    def lookahead(self, most: int) -> int:
        """The number of later keys that a token sees, given that there are at most `most`."""
        if self.is_causal:
            return 0
        return min(self.window - 1, most) if self.window and self.has_two_sided_window else most


@dataclass(frozen=True)
class QKNorms:
    """The RMS norms of each query and key head in a fused QKV projection."""

    heads: int
    kv_heads: int
    query_weight: Tensor  # [head size], in the projection's dtype
    key_weight: Tensor
    epsilon: float

    @property
    def head_size(self) -> int:
        return len(self.query_weight)

    @property
    def widths(self) -> list[int]:
        """The columns of the projection's queries, keys and values."""
        return [count * self.head_size for count in (self.heads, self.kv_heads, self.kv_heads)]


@dataclass(frozen=True)
class GatedActivation:
    """function(gate) * up. The default is SwiGLU, and only SiLU has the other settings."""

    function: Literal["silu", "gelu", "gelu_tanh"] = "silu"
    is_interleaved: bool = False  # gates and ups alternate; else the gates are the first half
    limit: float = math.inf  # first, gates are clamped to at most this, and ups to within it
    alpha: float = 1.0  # SiLU is gate * sigmoid(alpha * gate)
    beta: float = 0.0  # is added to the clamped ups

    def split(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Views of the gates and the ups."""
        if self.is_interleaved:
            return x[..., ::2], x[..., 1::2]
        gate, up = x.chunk(2, -1)
        return gate, up


SWIGLU = GatedActivation()


class UnsupportedError(Exception):
    """The device does not support an operation. The message says which."""


class NotRecordableError(Exception):
    """A function cannot be captured, for example because it reads a value on the host."""
