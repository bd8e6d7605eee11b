"""Vision encoder attention and M-RoPE. Importing this module registers them with vLLM."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.model_executor.layers.attention.mm_encoder_attention import MMEncoderAttention
from vllm.model_executor.layers.rotary_embedding.mrope import (
    MRotaryEmbedding,
    apply_interleaved_rope,
)

from vllm_cann.device import current_backend
from vllm_cann.ops import AttentionOptions


@MMEncoderAttention.register_oot
class CannMMEncoderAttention(MMEncoderAttention):
    # vLLM's versions of these three delegate to the plugin's class, so they must be overridden.

    @classmethod
    def maybe_compute_seq_lens(cls, *_: Any, **__: Any) -> None:
        return None

    @classmethod
    def maybe_recompute_cu_seqlens(
        cls, attn_backend: Any, cu_seqlens: np.ndarray, *_: Any, **__: Any
    ) -> Tensor:
        return torch.tensor(cu_seqlens, device="cpu")  # the operators read them on the host

    @classmethod
    def get_cu_seqlens_padding_logics(cls, *_: Any) -> dict[str, Any]:
        return {}

    def forward_oot(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        cu_seqlens: Tensor | None = None,
        *_: Any,
        **__: Any,
    ) -> Tensor:
        images, tokens = query.shape[:2]
        if key.shape[1] != tokens or (cu_seqlens is not None and images > 1):
            return self.forward_native(query, key, value, cu_seqlens)
        starts = np.arange(images + 1) * tokens if cu_seqlens is None else cu_seqlens.cpu().numpy()
        q, k, v = (x.reshape(images * tokens, -1, self.head_size) for x in (query, key, value))
        out = q.new_empty(q.shape)
        options = AttentionOptions(self.scale, is_causal=False)
        current_backend().encoder_attention(q, k, v, starts.astype(np.int32), options, out)
        return out.view(query.shape)


@MRotaryEmbedding.register_oot
class CannMRotaryEmbedding(MRotaryEmbedding):
    axes: Tensor  # for each rotary pair of a head, the row of `positions` that it uses

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        sections = self.mrope_section or [self.rotary_dim // 2]
        with torch.device("cpu"):
            rows = torch.arange(len(sections))
            axes = rows.repeat_interleave(torch.tensor(sections))
            if self.mrope_interleaved:
                axes = apply_interleaved_rope(rows.view(-1, 1, 1).repeat(1, 1, len(axes)), sections)
        self.register_buffer("axes", axes.flatten().to(self.cos_sin_cache.device), persistent=False)

    def forward_oot(
        self, positions: Tensor, query: Tensor, key: Tensor, offsets: None = None
    ) -> tuple[Tensor, Tensor]:
        flat_query, flat_key = (x.reshape(positions.shape[-1], -1) for x in (query, key))
        new_query, new_key = current_backend().rope(
            positions,
            flat_query,
            flat_key,
            self.head_size,
            self.cos_sin_cache,
            self.is_neox_style,
            self.axes if positions.dim() == 2 else None,
        )
        return new_query.view(query.shape), new_key.view(key.shape)
