"""What a back end provides. `reference.py` defines each operator's result.

Activations may be views into a fused projection: any strides, but the last dimension dense.
An operator leaves its inputs alone and returns dense tensors, unless it says otherwise.
Work may be queued: only `download` and torch's own blocking calls wait for it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vllm_cann.ops.pages import PageAccess
from vllm_cann.ops.quantized import IntegerWeight, QuantizedLinear, RoundedInput

if TYPE_CHECKING:
    from vllm_cann.ops.adapters import Adapters
    from vllm_cann.ops.experts import Experts
    from vllm_cann.ops.latent import LatentAttention
    from vllm_cann.ops.recurrent import Recurrence


@dataclass(frozen=True)
class KVCache:
    """One layer's keys and values. Dimension 0 counts blocks; the back end lays out the rest."""

    keys: Tensor
    values: Tensor


@dataclass(frozen=True)
class AttentionBatch:
    """Where one step's requests lie, shared by all layers. Every tensor is int32.

    A batch may be padded, at its end. A spare request has no tokens and length 1. A spare token
    has a slot in block 0, which no request owns, and gets an output that is finite.
    """

    slots: Tensor  # [tokens]: block * block size + offset, where the token's key and value go
    query_starts: Tensor  # [requests + 1]: each request's first token, then the total
    lengths: Tensor  # [requests]: cached tokens plus this step's
    block_table: Tensor  # [requests, blocks]
    # The same two on the host. Like the tensors, a graph reads them again at each replay.
    host_query_starts: NDArray[np.int32]
    host_lengths: NDArray[np.int32]  # upper bounds, until `settle` is called
    width: int = 1  # the most tokens of a decoding request: its newest, and drafts
    settle: Callable[[], None] = lambda: None

    def exact_lengths(self) -> NDArray[np.int32]:
        """On the host. It may wait for an earlier step's verdict on its drafts, so ask late."""
        self.settle()
        return self.host_lengths


@dataclass(frozen=True)
class StateBatch:
    """Likewise for layers that keep one state for each request, in a block of their cache.

    A spare request has no tokens, and block 0. A spare token gets an output that is finite.
    """

    query_starts: Tensor  # [requests + 1]
    blocks: Tensor  # [requests]
    host_query_starts: NDArray[np.int32]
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


class Graph(Protocol):
    def replay(self) -> Tensor:
        """Run the recorded work on what its input tensors now hold.

        A back end's graphs share memory: the result is valid until any of them replays again.
        """


class Backend(ABC):
    device: torch.device
    launches_are_costly = False  # so that even the sampler is worth recording
    queues_work = False  # or else results are there when a call returns
    graphs_are_ragged = True  # a graph's requests may have any numbers of tokens

    # Families of operators, each defined in the module of its name
    experts: "Experts"
    latent: "LatentAttention"
    recurrent: "Recurrence"
    adapters: "Adapters"
    pages = PageAccess()

    # The host and the device. The defaults suit a back end that computes in host memory, at once.

    def upload(self, source: Tensor, target: Tensor) -> None:
        """Queue a copy from the host. `source` may be overwritten as soon as this returns."""
        target.copy_(source)

    def to_device(self, values: object, dtype: torch.dtype) -> Tensor:
        """As `torch.tensor` on the device, but without waiting for the work that is queued."""
        return torch.asarray(values, dtype=dtype, copy=True)

    def download(self, tensors: Sequence[Tensor]) -> Callable[[], Sequence[Tensor]]:
        """Queue copies to the host. The result waits for them, and not for later work."""
        return lambda: tensors

    def forward_pass(self) -> AbstractContextManager[None]:
        """Within it, batches and positions do not change, so layers may share what they derive."""
        return nullcontext()

    def checking_indices(self) -> AbstractContextManager[object]:
        """Within it, an id or a position outside its table raises `IndexError`, not a fault."""
        return nullcontext()

    # Weights

    @abstractmethod
    def pack_weight(self, weight: Tensor) -> Tensor:
        """Give a [outputs, inputs] matrix the layout that `linear` reads.

        The result has the same shape and size, but only this back end can read its values.
        """

    def pack_table(self, weight: Tensor) -> Tensor:
        """Likewise for `embedding`, and for an output head or a router, whose `linear` gives
        float32. By default one layout serves all."""
        return self.pack_weight(weight)

    @abstractmethod
    def unpack_weight(self, packed: Tensor) -> Tensor:
        """A plain copy of a packed weight or table."""

    def plain_alias(self, packed: Tensor) -> Tensor:
        """Its memory as an ordinary tensor, which may hold the plain weight for a while."""
        return packed

    @abstractmethod
    def repack_weight(self, packed: Tensor, weight: Tensor) -> None:
        """Overwrite `packed` with `weight`. Its address stays, so graphs see the new values."""

    # Layers

    @abstractmethod
    def linear(
        self, x: Tensor, packed: Tensor, bias: Tensor | None, dtype: torch.dtype | None = None
    ) -> Tensor:
        """x @ weight.T + bias, in `dtype` if given and else in x's.

        A float32 result is not rounded to 16 bits on the way. It needs a weight from `pack_table`.
        """

    @abstractmethod
    def embedding(self, ids: Tensor, packed: Tensor) -> Tensor:
        """The rows of a packed table that have these integer ids."""

    @abstractmethod
    def rms_norm(self, x: Tensor, weight: Tensor | None, epsilon: float) -> Tensor:
        """Normalise the last dimension. The weight may be of another float type."""

    @abstractmethod
    def add_rms_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor | None, epsilon: float
    ) -> tuple[Tensor, Tensor]:
        """The norm of x + residual, and that sum."""

    @abstractmethod
    def rope(
        self,
        positions: Tensor,
        query: Tensor,
        key: Tensor,
        head_size: int,
        table: Tensor,
        halves: bool,
        axes: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Rotate the start of every head of query and key, both [tokens, heads * head_size].

        Row p of `table` holds the cosines and then the sines for int64 position p; its width is
        how much of a head turns. `halves` pairs the two halves of that part, not neighbours.
        With `axes`, an int64 for each pair, positions are [axes, tokens], and each pair turns by
        the position on its axis (M-rope). May overwrite query and key.
        """

    @abstractmethod
    def swiglu(self, x: Tensor) -> Tensor:
        """silu(first half) * second half of the last dimension."""

    # Quantized layers

    @abstractmethod
    def pack_quantized(self, weight: IntegerWeight, dtype: torch.dtype) -> QuantizedLinear:
        """Move it to the device, for activations of `dtype`. Raises `UnsupportedError`."""

    def pack_quantized_head(self, weight: IntegerWeight, dtype: torch.dtype) -> QuantizedLinear:
        """Likewise, so that a float32 result is not rounded to 16 bits on the way."""
        return self.pack_quantized(weight, dtype)

    @abstractmethod
    def quantized_linear(
        self, x: Tensor | RoundedInput, packed: QuantizedLinear, dtype: torch.dtype | None = None
    ) -> Tensor:
        """As `linear`, after rounding x as `packed.rounding` says."""

    def add_rms_norm_for(
        self,
        reader: QuantizedLinear | None,
        x: Tensor,
        residual: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        epsilon: float,
    ) -> tuple[Tensor | RoundedInput, Tensor]:
        """`add_rms_norm` of [tokens, size], plus a bias. It may round the norm for its reader."""
        normed, total = self.add_rms_norm(x, residual, weight, epsilon)
        return normed if bias is None else normed + bias, total

    # Attention

    def check_attention(self, options: AttentionOptions) -> None:
        """Raise `UnsupportedError` for options that `attention` cannot honour."""
        return

    @abstractmethod
    def allocate_kv_cache(
        self, blocks: int, block_size: int, kv_heads: int, head_size: int, dtype: torch.dtype
    ) -> KVCache:
        """Raises `UnsupportedError` for a shape or type that attention cannot read."""

    def can_round_cache(self, options: AttentionOptions) -> bool:
        """Whether attention with these options can read an 8-bit cache."""
        return True

    @abstractmethod
    def allocate_rounded_cache(
        self, blocks: int, block_size: int, rounding: Tensor, dtype: torch.dtype
    ) -> KVCache:
        """An 8-bit cache, for activations of `dtype`. It stores round(x / scale + offset).

        `rounding` is on the host: float32 [keys and values, scales and offsets, KV heads, head
        size], with whole offsets. Attention sees a step's own keys and values rounded too.
        """

    @abstractmethod
    def attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        cache: KVCache,
        batch: AttentionBatch,
        options: AttentionOptions,
        out: Tensor,
    ) -> None:
        """Store key and value in the cache, then attend causally into the dense `out`.

        The four activations are [tokens, heads, head size]. Storing is part of the operator so
        that a back end may attend to a new prompt without reading the cache back. In a capture,
        a back end whose graphs are not ragged assumes `batch.width` tokens for each request.
        """

    @abstractmethod
    def encoder_attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        starts: NDArray[np.int32],
        options: AttentionOptions,
        out: Tensor,
    ) -> None:
        """As `attention`, but each token sees its whole span, and nothing is stored.

        `starts` has each span's first token, then the total. Later tokens are spare. It cannot be
        captured.
        """

    # Sampling, on float32 logits of [rows, vocabulary]

    @abstractmethod
    def argmax(self, logits: Tensor) -> Tensor:
        """Each row's first highest token, as int64."""

    @abstractmethod
    def top_k_top_p(
        self, logits: Tensor, k: Tensor | None, p: Tensor | None, largest_k: int
    ) -> Tensor:
        """Set to -inf all but each row's k highest, and then all but its nucleus of mass p.

        k is int32 and p float32, one for each row, and no k exceeds `largest_k`.
        Ties with the k-th token are kept; ties at
        the edge of the nucleus may be. May overwrite `logits`.
        """

    @abstractmethod
    def sample(self, logits: Tensor, draws: Tensor) -> Tensor:
        """An integer token from the softmax of each row.

        It depends on nothing but the row and its draw, a float32 that is uniform in (0, 1].
        """

    # Several ranks, and several streams

    def collective(
        self, call: Callable[[Tensor, Tensor], None], x: Tensor, rows: int | None
    ) -> Tensor:
        """`call(out, x)` makes a call of torch.distributed. `out` is new, with so many rows; or
        else it is x. By default a graph pauses for it."""
        out = x if rows is None else x.new_empty(rows, *x.shape[1:])
        self.pause(call, out, x)
        return out

    def beside(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Callable[[], Tensor]:
        """Start `function(x)`, whose result is shaped as x, on a second stream if there is one.

        Call what this returns for that result. Until then, x must not change nor a graph pause.
        """
        result = function(x)
        return lambda: result

    # Graphs

    @abstractmethod
    def capture(self, function: Callable[[], Tensor]) -> Graph:
        """Record the operators and torch calls that `function` makes, with their addresses.

        Whether they also run now is up to the back end. Raises `NotRecordableError`.
        """

    def capture_quickly(self, function: Callable[[], Tensor]) -> Graph:
        """As `capture`, but it never compiles, so it suits serving. It waits for the device."""
        return self.capture(function)

    @abstractmethod
    def pause(self, callback: Callable[..., None], *tensors: Tensor) -> None:
        """Call `callback(*tensors)` eagerly: now, or during a capture, here in each replay."""
