"""What a back end provides. `reference.py` defines each operator's result.

Activations may be views into a fused projection: any strides, but the last dimension dense.
An operator leaves its inputs alone and returns dense tensors, unless it says otherwise.
Work may be queued: only `download` and torch's own blocking calls wait for it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.distributed import ProcessGroup

from vllm_cann.ops.indexer import IndexerOps
from vllm_cann.ops.kv_cache import CachePart, KVCache
from vllm_cann.ops.lora import LoRAOps
from vllm_cann.ops.mamba import MambaOps
from vllm_cann.ops.mla import MLAOps
from vllm_cann.ops.moe import MoEOps
from vllm_cann.ops.pages import PageAccess
from vllm_cann.ops.quant import (
    QuantizedActivation,
    QuantizedLinear,
    QuantizedWeight,
    QuantSpec,
    QuantSupport,
)
from vllm_cann.ops.types import (
    AttentionMetadata,
    AttentionOptions,
    GatedActivation,
    QKNorms,
    UnsupportedError,
)


class Graph(Protocol):
    """Device work that `Backend.capture` has recorded."""

    def replay(self) -> Tensor:
        """Run the recorded work on what its input tensors now hold.

        A back end's graphs share memory: the result is valid until any of them replays again.
        """


class HostCollectives(Protocol):
    """Collectives on dense tensors that a back end runs as its own kernels.

    Sums are of floats. They are taken in float32 and in rank order.
    """

    def all_reduce(self, x: Tensor) -> Tensor:
        """Sum `x` over the ranks, in place."""

    def reduce_scatter(self, x: Tensor) -> Tensor:
        """This rank's rows of the sum. The rows must divide evenly."""

    def all_gather(self, x: Tensor, dim: int) -> Tensor:
        """All ranks' tensors, concatenated along `dim`."""


def split_gated_heads(qkv: Tensor, heads: int, kv_heads: int) -> list[Tensor]:
    """Split a projection in which each query head is followed by its gate.

    The results are views of the queries, keys, values and gates, each [tokens, heads, head size].
    """
    by_head = qkv.view(len(qkv), 2 * (heads + kv_heads), -1)
    pairs, key, value = torch.split(by_head, [2 * heads, kv_heads, kv_heads], 1)
    return [pairs[:, ::2], key, value, pairs[:, 1::2]]


class Backend(ABC):
    """The operators of one device. Model code reaches the device only through them."""

    device: torch.device
    launches_are_costly = False  # if so, even the sampler is worth capturing
    queues_work = False  # whether calls return before their results are ready
    graphs_are_ragged = True  # a graph's requests may have any numbers of tokens

    # Families of operators, each defined in the module of its name
    moe: MoEOps
    mla: MLAOps
    indexer: IndexerOps
    mamba: MambaOps
    lora: LoRAOps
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
        """The context of one forward pass, in which layers may share derived metadata."""
        return nullcontext()

    def wrap_convolution(self, forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """`forward` of a layer that calls one of torch's convolutions, as this device needs it."""
        return forward

    def checking_indices(self) -> AbstractContextManager[object]:
        """A context in which an index outside its table raises `IndexError`, not a device fault."""
        return nullcontext()

    # Weights

    @abstractmethod
    def pack_weight(self, weight: Tensor) -> Tensor:
        """Give a [outputs, inputs] matrix the layout that `linear` reads.

        The result has the same shape and size, but only this back end can read its values.
        """

    def pack_table(self, weight: Tensor) -> Tensor:
        """Pack a matrix for `embedding`, or for a `linear` with a float32 result.

        LM heads and routers need the latter. The default is the layout of `pack_weight`.
        """
        return self.pack_weight(weight)

    @abstractmethod
    def unpack_weight(self, packed: Tensor) -> Tensor:
        """A plain copy of a packed weight or table."""

    def plain_alias(self, packed: Tensor) -> Tensor:
        """A packed weight's memory as a plain tensor, which can hold the weight while unpacked."""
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

    def gemma_rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        """`rms_norm` by 1 + weight, a sum that is not rounded to 16 bits."""
        return self.rms_norm(x, weight.float() + 1, epsilon)

    def add_gemma_rms_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, epsilon: float
    ) -> tuple[Tensor, Tensor]:
        """Gemma's norm of x + residual, and that sum."""
        return self.add_rms_norm(x, residual, weight.float() + 1, epsilon)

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
        how much of a head turns. `halves` selects NeoX style over GPT-J's adjacent pairs.
        With `axes`, an int64 for each pair, positions are [axes, tokens], and each pair turns by
        the position on its axis (M-rope). May overwrite query and key.
        """

    @abstractmethod
    def rope_query(
        self, positions: Tensor, query: Tensor, head_size: int, table: Tensor, halves: bool
    ) -> Tensor:
        """`rope` without keys, for a layer that reads another layer's cache."""

    def fuses_qk_norms(self, norms: QKNorms, table: Tensor, halves: bool) -> bool:
        """Whether `qk_norm_rope` can beat separate calls. This may wait for the device."""
        return False

    def qk_norm_rope(
        self,
        positions: Tensor,
        qkv: Tensor,
        norms: QKNorms,
        table: Tensor,
        halves: bool,
        axes: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Split a projection, and apply the norms and then `rope` to its queries and keys.

        Each result is [tokens, heads * head size]. The values may be a view of `qkv`.
        """
        size = norms.head_size
        query, key, value = torch.split(qkv, norms.widths, 1)
        query, key = (
            self.rms_norm(x.view(len(x), -1, size), weight, norms.epsilon).flatten(1)
            for x, weight in ((query, norms.query_weight), (key, norms.key_weight))
        )
        return *self.rope(positions, query, key, size, table, halves, axes), value

    def split_gated_qkv(self, qkv: Tensor, heads: int, kv_heads: int) -> list[Tensor]:
        """`split_gated_heads`, with contiguous results."""
        return [part.contiguous() for part in split_gated_heads(qkv, heads, kv_heads)]

    @abstractmethod
    def swiglu(self, x: Tensor) -> Tensor:
        """silu(first half) * second half of the last dimension."""

    @abstractmethod
    def gated_activation(self, x: Tensor, activation: GatedActivation) -> Tensor:
        """The activation of the last dimension, which it halves."""

    # Quantized layers

    @abstractmethod
    def quant_support(self, weight: QuantSpec, inputs: QuantSpec | None) -> QuantSupport:
        """What the back end can do with a linear layer of these specs.

        `pack_quantized` accepts NATIVE and WEIGHT_ONLY layers, within the device's limits on shape.
        """

    def quantize_lut4(self, weight: Tensor, importance: Tensor) -> tuple[Tensor, Tensor]:
        """The lut4 codes of a float matrix on the host, and a scale for each `GROUP` inputs.

        `importance` is float32 and positive, and weights each input's squared error. Only a back
        end that multiplies lut4 has this operator.
        """
        raise UnsupportedError(f"{self} has no lut4 weights")

    @abstractmethod
    def pack_quantized(self, weight: QuantizedWeight, dtype: torch.dtype) -> QuantizedLinear:
        """Pack a layer on the device, for activations of `dtype`. Raises `UnsupportedError`."""

    def pack_quantized_head(self, weight: QuantizedWeight, dtype: torch.dtype) -> QuantizedLinear:
        """Pack an LM head, whose float32 result must never be rounded to 16 bits."""
        return self.pack_quantized(weight, dtype)

    @abstractmethod
    def quantized_linear(
        self,
        x: Tensor | QuantizedActivation,
        packed: QuantizedLinear,
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        """As `linear`, after quantizing x to `packed.input_spec`."""

    def add_rms_norm_quant(
        self,
        next_linear: QuantizedLinear | None,
        x: Tensor,
        residual: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        epsilon: float,
    ) -> tuple[Tensor | QuantizedActivation, Tensor]:
        """`add_rms_norm` of [tokens, size], plus a bias.

        The back end may return the norm already quantized for `next_linear`, the next layer.
        """
        normed, total = self.add_rms_norm(x, residual, weight, epsilon)
        return normed if bias is None else normed + bias, total

    # Attention

    def check_attention(self, options: AttentionOptions, head_size: int) -> None:
        """Raise `UnsupportedError` for options that `attention` cannot honour."""
        return

    def allocate_cache(self, parts: Sequence[CachePart], blocks: int, block_size: int) -> KVCache:
        return KVCache({part.name: self.allocate_part(part, blocks, block_size) for part in parts})

    @abstractmethod
    def allocate_part(self, part: CachePart, blocks: int, block_size: int) -> Tensor:
        """Zeroed blocks. A part with heads gets the layout that `attention` reads.

        Raises `UnsupportedError` for a shape or type that attention cannot read.
        """

    def supports_quantized_kv_cache(self, options: AttentionOptions) -> bool:
        """Whether attention with these options can read an 8-bit cache."""
        return options.sinks is None

    @abstractmethod
    def with_kv_scales(self, cache: KVCache, scales: Tensor, dtype: torch.dtype) -> KVCache:
        """Make an int8 cache store round(x / scale + offset), for activations of `dtype`.

        `scales` is on the host: float32 [keys and values, scales and offsets, KV heads, head
        size], with whole offsets. Attention sees a step's own keys and values quantized too.
        """

    @abstractmethod
    def write_cache(self, key: Tensor, value: Tensor, cache: KVCache, slots: Tensor) -> None:
        """Store key and value, both [tokens, KV heads, head size], in these int32 slots."""

    @abstractmethod
    def attention(
        self,
        query: Tensor,
        key: Tensor | None,
        value: Tensor | None,
        cache: KVCache,
        batch: AttentionMetadata,
        options: AttentionOptions,
        out: Tensor,
    ) -> None:
        """Store key and value in the cache, then attend into the dense `out`.

        The four activations are [tokens, heads, head size]. Storing is part of the operator so
        that a back end may attend to a new prompt without reading the cache back. In a capture,
        a back end whose graphs are not ragged assumes `batch.decode_query_len` tokens a request.

        Without key and value, the cache already holds all `batch.seq_lens` keys. If attention is
        also not causal and has no window, a request may have more queries than keys.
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

        `starts` has each span's first token, then the total. Tokens after that are padding. The
        call cannot be captured.
        """

    # Sampling, on float32 logits of [rows, vocabulary]

    @abstractmethod
    def argmax(self, logits: Tensor) -> Tensor:
        """Each row's first highest token, as int64."""

    @abstractmethod
    def top_k_top_p(self, logits: Tensor, k: Tensor | None, p: Tensor | None) -> Tensor:
        """Set to -inf all but each row's k highest, and then all but its nucleus of mass p.

        k is int32 and p float32, one for each row.
        Ties with the k-th token are kept, and ties at the edge of the nucleus may be kept.
        May overwrite `logits`.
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
        """Run `call(out, x)`, a torch.distributed collective, and return `out`.

        `out` is a new tensor of `rows` rows, or x itself if `rows` is None. By default the
        collective is a graph break.
        """
        out = x if rows is None else x.new_empty(rows, *x.shape[1:])
        self.graph_break(call, out, x)
        return out

    def host_collectives(self, group: ProcessGroup, timeout: float) -> HostCollectives | None:
        """Faster collectives than the group's own, or None. All ranks must ask together.

        `timeout` is the number of seconds for which a collective waits for a rank.
        """
        return None

    def find_in_shard(self, ids: Tensor, first: int, rows: int) -> tuple[Tensor, Tensor]:
        """Look ids up in the `rows` rows of a table that start at row `first`.

        Returns the shard's nearest row for each id, and 1 where that is the id's own row, else 0.
        """
        wanted = ids.long() - first
        nearest = wanted.clamp(0, rows - 1)
        return nearest, wanted == nearest

    def matmul_reduce_scatter(
        self, group: ProcessGroup, packed: Tensor
    ) -> Callable[[Tensor, Tensor], Tensor] | None:
        """A `linear(x, packed)` that also reduce-scatters its rows, which must divide evenly.

        None if the device cannot fuse the two for this weight. All ranks must ask together.
        """
        return None

    def on_side_stream(
        self, function: Callable[[Tensor], Tensor], x: Tensor
    ) -> Callable[[], Tensor]:
        """Start `function(x)`, whose result is shaped as x, on a second stream if there is one.

        Call what this returns for that result. Until then, x must not change nor a graph break.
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
    def graph_break(self, callback: Callable[..., None], *tensors: Tensor) -> None:
        """Call `callback(*tensors)` eagerly: now, or during a capture, here in each replay."""
