"""What a back end provides. `reference.py` defines each operator's result.

Activations may be views into a fused projection: any strides, but the last dimension dense.
An operator leaves its inputs alone and returns dense tensors, unless it says otherwise.
An id or a position outside its table raises `IndexError`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor


@dataclass(frozen=True)
class KVCache:
    """One layer's keys and values. Dimension 0 counts blocks; the back end lays out the rest."""

    keys: Tensor
    values: Tensor


@dataclass(frozen=True)
class AttentionBatch:
    """Where one step's requests lie, shared by all layers. Every tensor is int32.

    A batch may be padded. A spare request has no tokens; a spare token lies after the last
    request, has slot -1, and gets an output of zeros.
    """

    slots: Tensor  # [tokens]: block * block size + offset, where the token's key and value go
    query_starts: Tensor  # [requests + 1]: each request's first token, then the total
    lengths: Tensor  # [requests]: cached tokens plus this step's
    block_table: Tensor  # [requests, blocks]


@dataclass(frozen=True)
class AttentionOptions:
    """What is fixed for one attention layer."""

    scale: float
    window: int | None = None  # a token sees this many keys, its own included
    soft_cap: float | None = None
    alibi_slopes: Tensor | None = None  # [heads], float32


class NotRecordableError(Exception):
    """The function does something, such as reading a value on the host, that cannot be replayed."""


class Graph(Protocol):
    def replay(self) -> Tensor:
        """Run the recorded work on what its input tensors now hold.

        A back end's graphs share memory: the result is valid until any of them replays again.
        """


class Backend(ABC):
    device: torch.device

    # Weights

    @abstractmethod
    def pack_weight(self, weight: Tensor) -> Tensor:
        """Give a [outputs, inputs] matrix the layout that `linear` and `embedding` read.

        The result has the same shape and size, but only this back end can read its values.
        """

    @abstractmethod
    def unpack_weight(self, packed: Tensor) -> Tensor:
        """A plain copy of a packed weight."""

    @abstractmethod
    def repack_weight(self, packed: Tensor, weight: Tensor) -> None:
        """Overwrite `packed` with `weight`. Its address stays, so graphs see the new values."""

    # Layers

    @abstractmethod
    def linear(
        self, x: Tensor, packed: Tensor, bias: Tensor | None, dtype: torch.dtype | None = None
    ) -> Tensor:
        """x @ weight.T + bias, in `dtype` if given and else in x's."""

    @abstractmethod
    def embedding(self, ids: Tensor, packed: Tensor) -> Tensor:
        """The rows with these int64 ids. A tied output head shares the same packed weight."""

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
    ) -> tuple[Tensor, Tensor]:
        """Rotate the start of every head of query and key, both [tokens, heads * head_size].

        Row p of `table` holds the cosines and then the sines for int64 position p; its width is
        how much of a head turns. `halves` pairs the two halves of that part, not neighbours.
        """

    @abstractmethod
    def swiglu(self, x: Tensor) -> Tensor:
        """silu(first half) * second half of the last dimension."""

    # Attention

    @abstractmethod
    def allocate_kv_cache(
        self, blocks: int, block_size: int, kv_heads: int, head_size: int, dtype: torch.dtype
    ) -> KVCache: ...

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
        that a back end may attend to a new prompt without reading the cache back.
        """

    # Sampling, on float32 logits of [rows, vocabulary]

    @abstractmethod
    def argmax(self, logits: Tensor) -> Tensor:
        """Each row's first highest token, as int64."""

    @abstractmethod
    def top_k_top_p(self, logits: Tensor, k: Tensor | None, p: Tensor | None) -> Tensor:
        """Set to -inf all but each row's k highest, and then all but its nucleus of mass p.

        k is int32 and p float32, one for each row. Ties with the last token kept are kept.
        May overwrite `logits`.
        """

    @abstractmethod
    def sample(self, logits: Tensor, seeds: Sequence[int | None]) -> Tensor:
        """Draw one int64 token from the softmax of each row.

        A row with a seed, in [0, 2**64), depends on nothing but that seed and its own logits.
        The others follow torch's global seed.
        """

    # Graphs

    @abstractmethod
    def capture(self, function: Callable[[], Tensor]) -> Graph:
        """Record the operators and torch calls that `function` makes, with their addresses.

        Whether they also run now is up to the back end. Raises `NotRecordableError`.
        """

    @abstractmethod
    def pause(self, callback: Callable[..., None], *tensors: Tensor) -> None:
        """Call `callback(*tensors)` eagerly: now, or during a capture, here in each replay."""
