"""Multi-head latent attention (MLA) on the CPU, always in the absorbed form."""

import torch
from torch import Tensor

from vllm_cann.backends.cpu import calls
from vllm_cann.backends.cpu.context import CpuContext
from vllm_cann.backends.cpu.library import Argument, typed
from vllm_cann.hardware.mla import MLAShape
from vllm_cann.ops import AttentionMetadata, KVCache, UnsupportedError
from vllm_cann.ops.mla import MLAInputs, MLALayer, MLAOps


class CpuMLA(MLAOps):
    def __init__(self, backend: CpuContext) -> None:
        self._backend = backend

    def absorb(
        self, shape: MLAShape, weight: Tensor, into: tuple[Tensor, ...] = ()
    ) -> tuple[Tensor, ...]:
        """Derive only the keys' part.

        The kernel reads the values' from the packed up-projection.
        """
        keys = weight.view(shape.heads, -1, shape.kv_lora_rank)[:, : shape.qk_nope_head_dim]
        transposed = keys.mT.reshape(-1, shape.qk_nope_head_dim)
        if not into:
            return (self._backend.pack_weight(transposed),)
        self._backend.repack_weight(into[0], transposed)
        return into

    def prepare(
        self, shape: MLAShape, block_size: int, dtype: torch.dtype, is_sparse: bool = False
    ) -> None:
        if problem := shape.problem_on(None):
            raise UnsupportedError(problem)

    def store(
        self,
        query: Tensor,
        compressed: Tensor,
        positions: Tensor,
        layer: MLALayer,
        cache: KVCache,
        batch: AttentionMetadata,
    ) -> MLAInputs:
        ops = self._backend
        (heads, rank, qk_nope_head_dim, qk_rope_head_dim, _) = layer.shape
        calls.require(
            query.dtype == compressed.dtype == layer.up_projection.dtype
            and cache.values.dtype in (query.dtype, torch.int8),
            "activations, weights and cache are of different types",
        )
        latent = ops.rms_norm(compressed[:, :rank], layer.norm_weight, layer.epsilon)
        ropes = query[..., qk_nope_head_dim:].flatten(1), compressed[:, rank:]
        query_rope, key_rope = ops.rope(
            positions, *ropes, qk_rope_head_dim, layer.rope_table, False
        )
        pages = _pages(cache, layer)
        ops.launch("write_latents", *pages, latent, key_rope, batch.slot_mapping, len(query))
        query_rope = query_rope.view(-1, heads, qk_rope_head_dim)
        return MLAInputs(query[..., :qk_nope_head_dim], query_rope, latent, key_rope)

    def attend(
        self,
        new: MLAInputs,
        layer: MLALayer,
        cache: KVCache,
        batch: AttentionMetadata,
        out: Tensor,
        topk_indices: Tensor | None = None,
    ) -> Tensor:
        heads, _, qk_nope_head_dim, _, v_head_dim = layer.shape
        self._backend.launch(
            "attend_latents",
            *_pages(cache, layer),
            out,
            new.query,
            new.query.stride(0),
            new.query.stride(1),
            new.query_rope,
            *layer.absorbed,
            layer.up_projection,
            len(out),
            heads,
            qk_nope_head_dim,
            v_head_dim,
            batch.query_start_loc,
            batch.seq_lens,
            batch.block_table,
            len(batch.seq_lens),
            batch.block_table.stride(0),
            float(layer.scale),
            topk_indices,
            0 if topk_indices is None else topk_indices.shape[1],
        )
        return out


def _pages(cache: KVCache, layer: MLALayer) -> tuple[Argument, ...]:
    _, dtype = typed(layer.up_projection)
    sizes = cache.values.shape[1], layer.shape.kv_lora_rank, layer.shape.qk_rope_head_dim
    return cache.values, dtype, cache.parts.get("k"), *sizes
