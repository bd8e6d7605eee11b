"""The multi-head latent attention (MLA) operators.

A token is cached as one latent and one rope key, which all heads share. An up-projection turns the
latent into each head's value and the rest of its key. A back end may instead absorb that projection
into the queries and the outputs, and attend to the latents directly.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_cann.hardware.mla import MLAShape
from vllm_cann.ops.kv_cache import CachePart, KVCache
from vllm_cann.ops.quant import QuantizedLinear
from vllm_cann.ops.types import AttentionMetadata

VALUES_PER_SCALE = 128  # of a latent in an int8 cache


@dataclass(frozen=True)
class MLALayer:
    """The weights and settings of one MLA layer. Its tensors have the activations' dtype."""

    shape: MLAShape
    scale: float
    norm_weight: Tensor  # [kv_lora_rank]
    epsilon: float
    rope_table: Tensor  # as for `Backend.rope`, with interleaved pairs
    up_projection: Tensor  # packed [heads * (qk_nope_head_dim + v_head_dim), kv_lora_rank]
    absorbed: tuple[Tensor, ...]  # the result of `MLAOps.absorb`
    context_tokens: int  # how many cached tokens may be up-projected at once


class MLAInputs(NamedTuple):
    """A step's tokens after norm and rope. A back end chooses the order within the rope parts.

    After `MLAOps.store_fused`, the keys are only in the cache, and the query is already absorbed.
    """

    query: Tensor  # [tokens, heads, qk_nope_head_dim], or kv_lora_rank wide if absorbed
    query_rope: Tensor  # [tokens, heads, qk_rope_head_dim]
    latent: Tensor | None = None  # [tokens, kv_lora_rank]
    key_rope: Tensor | None = None  # [tokens, qk_rope_head_dim]
    low_rank_query: Tensor | None = None  # [tokens, q_lora_rank], normed; see `MLAProjections`


class MLAProjections(NamedTuple):
    """The packed layers that turn hidden states into the inputs of `MLAOps.store`."""

    down: Tensor | QuantizedLinear  # to the low-rank query, followed by the compressed token
    norm_weight: Tensor  # [q_lora_rank]
    epsilon: float
    up: Tensor | QuantizedLinear  # from the normed low-rank query to the query
    returns_low_rank_query: bool = False  # from `store_fused`, for an indexer


class FusedProjections(ABC):
    """`MLAProjections` in the form that a back end's fused kernel reads."""

    @abstractmethod
    def derive_weights(self) -> None:
        """Follow a reload of the projections, in place. May raise `UnsupportedError`."""


def mla_parts(shape: MLAShape, dtype: torch.dtype, is_quantized: bool = False) -> list[CachePart]:
    """The parts of an MLA cache: the rope key and the latent. All heads share both.

    An int8 cache, which only sparse attention reads, has one row of bytes for each token: the
    latent, the rope key in `dtype`, and a float32 scale for every `VALUES_PER_SCALE` of the latent.
    """
    if is_quantized:
        return [CachePart("latent", (sum(_row_bytes(shape, dtype)),), torch.int8)]
    return [
        CachePart("k", (shape.qk_rope_head_dim,), dtype),
        CachePart("latent", (shape.kv_lora_rank,), dtype),
    ]


def _row_bytes(shape: MLAShape, dtype: torch.dtype) -> list[int]:
    rank = shape.kv_lora_rank
    return [rank, shape.qk_rope_head_dim * dtype.itemsize, 4 * rank // VALUES_PER_SCALE]


def round_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """`x` in int8, and the float32 scale that takes the largest magnitude of each row to 127."""
    scales = x.float().abs().amax(-1) / 127
    return (x / scales[..., None]).nan_to_num().round().to(torch.int8), scales


class MLAOps(ABC):
    @abstractmethod
    def absorb(
        self, shape: MLAShape, weight: Tensor, into: tuple[Tensor, ...] = ()
    ) -> tuple[Tensor, ...]:
        """Derive the absorbed weights from the unpacked up-projection, in `into` if given."""

    def prepare(
        self, shape: MLAShape, block_size: int, dtype: torch.dtype, is_sparse: bool = False
    ) -> None:
        """Prepare for a layer's cache, or raise `UnsupportedError` if its shape cannot run."""
        return

    @abstractmethod
    def store(
        self,
        query: Tensor,
        compressed: Tensor,
        positions: Tensor,
        layer: MLALayer,
        cache: KVCache,
        batch: AttentionMetadata,
    ) -> MLAInputs:
        """Apply the norm and rope, and write the cache. A captured call suits any batch of its
        size.

        `query` is [tokens, heads, qk_nope_head_dim + qk_rope_head_dim], and `compressed` is
        [tokens, kv_lora_rank + qk_rope_head_dim].
        """

    def fuse(self, projections: MLAProjections) -> FusedProjections | None:
        """Prepare for `store_fused`, or return None if there is no such kernel for these layers."""
        return None

    def store_fused(
        self,
        hidden: Tensor,
        positions: Tensor,
        fused: FusedProjections,
        layer: MLALayer,
        cache: KVCache,
        batch: AttentionMetadata,
    ) -> MLAInputs | None:
        """The projections and `store` at once. Does nothing and returns None if there is a prefill.

        A captured call suits only decodes. Quantized layers quantize each token by its own range.
        """
        return None

    @abstractmethod
    def attend(
        self,
        new: MLAInputs,
        layer: MLALayer,
        cache: KVCache,
        batch: AttentionMetadata,
        out: Tensor,
        topk_indices: Tensor | None = None,
    ) -> Tensor:
        """Attend causally, after `store`. Returns the contiguous [tokens, heads, v_head_dim] `out`,
        or a new tensor in its place if that saves a copy.

        With `topk_indices`, contiguous int32 [tokens, k], a token attends only to those positions
        of its request. They are distinct, at least one, and none is after the token. -1 fills the
        rest of a row. Padding tokens are as in the result of `IndexerOps.select`.

        During a capture, a back end may make the same assumptions as in `Backend.attention`.
        """


class ReferenceMLA(MLAOps):
    """The reference MLA, which absorbs nothing and up-projects each request's whole context."""

    def absorb(
        self, shape: MLAShape, weight: Tensor, into: tuple[Tensor, ...] = ()
    ) -> tuple[Tensor, ...]:
        return ()

    def store(
        self,
        query: Tensor,
        compressed: Tensor,
        positions: Tensor,
        layer: MLALayer,
        cache: KVCache,
        batch: AttentionMetadata,
    ) -> MLAInputs:
        rotations = torch.complex(*layer.rope_table[positions, None].float().chunk(2, -1))

        def rotate(x: Tensor) -> Tensor:
            pairs = torch.complex(x[..., 0::2].float(), x[..., 1::2].float())
            return torch.view_as_real(pairs * rotations).flatten(-2).to(x.dtype)

        qk_nope_head_dim = layer.shape.qk_nope_head_dim
        rank = layer.shape.kv_lora_rank
        latent = compressed[:, :rank].float()
        latent = latent / (latent.square().mean(-1, keepdim=True) + layer.epsilon).sqrt()
        latent = (latent * layer.norm_weight).to(query.dtype)
        key_rope = rotate(compressed[:, None, rank:])[:, 0]
        if cache.values.dtype == torch.int8:
            values, scales = round_rows(latent.view(len(latent), -1, VALUES_PER_SCALE))
            row = [x.flatten(1).view(torch.int8) for x in (values, key_rope, scales)]
            cache.values.flatten(0, 1)[batch.slot_mapping] = torch.cat(row, 1)
        else:
            cache.values.flatten(0, 1)[batch.slot_mapping] = latent
            cache.keys.flatten(0, 1)[batch.slot_mapping] = key_rope
        return MLAInputs(
            query[..., :qk_nope_head_dim], rotate(query[..., qk_nope_head_dim:]), latent, key_rope
        )

    def attend(
        self,
        new: MLAInputs,
        layer: MLALayer,
        cache: KVCache,
        batch: AttentionMetadata,
        out: Tensor,
        topk_indices: Tensor | None = None,
    ) -> Tensor:
        out.zero_()
        shape = layer.shape
        starts = batch.query_start_loc.tolist()
        for request, length in enumerate(batch.seq_lens.tolist()):
            tokens = slice(starts[request], starts[request + 1])
            latents, key_ropes = (
                x.flatten(0, 1)[:length].float()
                for x in _read_blocks(cache, batch.block_table[request], shape, out.dtype)
            )
            heads = (latents @ layer.up_projection.float().T).view(length, shape.heads, -1)
            keys = heads[..., : shape.qk_nope_head_dim]
            values = heads[..., shape.qk_nope_head_dim :]
            scores = torch.einsum("qhd,khd->hqk", new.query[tokens].float(), keys)
            scores += torch.einsum("qhd,kd->hqk", new.query_rope[tokens].float(), key_ropes)
            positions = torch.arange(length)
            is_masked = positions > positions[length - scores.shape[1] :, None]
            if topk_indices is not None:
                is_masked = is_masked | (topk_indices[tokens, :, None] != positions).all(1)
            weights = (scores * layer.scale).masked_fill(is_masked, -torch.inf).softmax(-1)
            out[tokens] = torch.einsum("hqk,khd->qhd", weights, values)
        return out


def _read_blocks(
    cache: KVCache, blocks: Tensor, shape: MLAShape, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The latents and the rope keys in these blocks."""
    if cache.values.dtype != torch.int8:
        return cache.values[blocks], cache.keys[blocks]
    values, key_ropes, scales = torch.split(cache.values[blocks], _row_bytes(shape, dtype), -1)
    latents = values * scales.view(torch.float32).repeat_interleave(VALUES_PER_SCALE, -1)
    return latents.to(dtype), key_ropes.view(dtype)
