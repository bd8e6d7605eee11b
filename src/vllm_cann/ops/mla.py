"""Attention over a cache of latents (MLA).

A token is cached as one latent and one rotated key, which all heads share. An up-projection turns
the latent into each head's value and the rest of its key. A back end may instead absorb that
projection into the queries and the results, and attend to the latents themselves.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_cann.hardware.mla import MLAShape
from vllm_cann.ops.kv_cache import CachePart, KVCache
from vllm_cann.ops.types import AttentionMetadata


@dataclass(frozen=True)
class MLALayer:
    """What is fixed for one layer. Its tensors are of the activations' type."""

    shape: MLAShape
    scale: float
    norm_weight: Tensor  # [rank]
    epsilon: float
    rope_table: Tensor  # as for `Backend.rope`, which here pairs neighbours
    up_projection: Tensor  # packed [heads * (plain size + value size), rank]
    absorbed: tuple[Tensor, ...]  # what `absorb` made of it
    context_tokens: int  # how many cached tokens may be projected up at once


class MLAInputs(NamedTuple):
    """A step's tokens, normalised and rotated. The order within a rope part is the back end's."""

    query: Tensor  # [tokens, heads, plain size]
    query_rope: Tensor  # [tokens, heads, rope size]
    latent: Tensor  # [tokens, rank]
    key_rope: Tensor  # [tokens, rope size]


def mla_parts(shape: MLAShape, dtype: torch.dtype) -> list[CachePart]:
    """The rotated end of the key, and the latent. All heads share both."""
    return [
        CachePart("k", (shape.qk_rope_head_dim,), dtype),
        CachePart("latent", (shape.kv_lora_rank,), dtype),
    ]


class MLAOps(ABC):
    @abstractmethod
    def absorb(
        self, shape: MLAShape, weight: Tensor, into: tuple[Tensor, ...] = ()
    ) -> tuple[Tensor, ...]:
        """Derive weights from the plain up-projection, over an earlier result if given."""

    def prepare(self, shape: MLAShape, block_size: int, dtype: torch.dtype) -> None:
        """Called before a layer's cache is allocated. Raises `UnsupportedError`."""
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
        """Normalise and rotate, and write the cache. It records for any batch of these shapes.

        The query is [tokens, heads, plain size + rope size], and `compressed` is
        [tokens, rank + rope size].
        """

    @abstractmethod
    def attend(
        self,
        new: MLAInputs,
        layer: MLALayer,
        cache: KVCache,
        batch: AttentionMetadata,
        out: Tensor,
        topk_indices: Tensor | None = None,
    ) -> None:
        """Attend causally, after `store`, into the dense [tokens, heads, value size].

        With `topk_indices`, int32 [tokens, k], a token attends only to those positions of its
        request, and -1 pads a row. A back end without sparse attention raises `UnsupportedError`.
        In a capture, a back end may assume what `Backend.attention` may.
        """


class ReferenceMLA(MLAOps):
    """It absorbs nothing: each request's whole context is projected up."""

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
        turns = torch.complex(*layer.rope_table[positions, None].float().chunk(2, -1))

        def rotate(x: Tensor) -> Tensor:
            pairs = torch.complex(x[..., 0::2].float(), x[..., 1::2].float())
            return torch.view_as_real(pairs * turns).flatten(-2).to(x.dtype)

        qk_nope_head_dim, rank = layer.shape.qk_nope_head_dim, layer.shape.kv_lora_rank
        latent = compressed[:, :rank].float()
        latent = latent / (latent.square().mean(-1, keepdim=True) + layer.epsilon).sqrt()
        latent = (latent * layer.norm_weight).to(query.dtype)
        key_rope = rotate(compressed[:, None, rank:])[:, 0]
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
    ) -> None:
        out.zero_()
        shape, starts = layer.shape, batch.query_start_loc.tolist()
        for request, length in enumerate(batch.seq_lens.tolist()):
            tokens = slice(starts[request], starts[request + 1])
            latents, key_ropes = (
                pages[batch.block_table[request]].flatten(0, 1)[:length].float()
                for pages in (cache.values, cache.keys)
            )
            heads = (latents @ layer.up_projection.float().T).view(length, shape.heads, -1)
            keys, values = (
                heads[..., : shape.qk_nope_head_dim],
                heads[..., shape.qk_nope_head_dim :],
            )
            scores = torch.einsum("qhd,khd->hqk", new.query[tokens].float(), keys)
            scores += torch.einsum("qhd,kd->hqk", new.query_rope[tokens].float(), key_ropes)
            positions = torch.arange(length)
            is_masked = positions > positions[length - scores.shape[1] :, None]
            if topk_indices is not None:
                is_masked = is_masked | (topk_indices[tokens, :, None] != positions).all(1)
            weights = (scores * layer.scale).masked_fill(is_masked, -torch.inf).softmax(-1)
            out[tokens] = torch.einsum("hqk,khd->qhd", weights, values)
