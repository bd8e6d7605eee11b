"""MLA over selected positions on the A2 and A3, and its int8 cache.

The operators read their lengths on the device. So one call serves prefills and decodes, the host
never waits for the exact lengths, and a graph needs no update between replays.
"""

from typing import Any

import torch
import torch_npu
from torch import Tensor

from vllm_cann.backends.ascend.context import AscendContext
from vllm_cann.ops import AttentionMetadata, KVCache
from vllm_cann.ops.mla import VALUES_PER_SCALE, MLAInputs, MLALayer

CAUSAL = 3
_ABSORBED = 2
_SCALE_PER_TILE = 2


def query_tokens(ops: AscendContext, batch: AttentionMetadata) -> int:
    """The tokens to give the operators, which would leave the rows after the last request unset."""
    is_captured = ops.capture_in_progress is not None
    return len(batch.slot_mapping) if is_captured else int(batch.query_start_loc_np[-1])


def layout_of(ops: AscendContext, batch: AttentionMetadata) -> dict[str, Any]:
    """The arguments that the indexer and attention share."""
    is_captured = ops.capture_in_progress is not None
    ends = ops.once_a_pass(_uniform_ends, batch) if is_captured else batch.query_start_loc[1:]
    return {
        "actual_seq_lengths_query": ends,
        "block_table": batch.block_table,
        "layout_query": "TND",
        "sparse_mode": CAUSAL,
    }


def _uniform_ends(batch: AttentionMetadata) -> Tensor:
    """In a graph, a padding request has tokens too."""
    step = batch.decode_query_len
    end = len(batch.slot_mapping) + 1
    return torch.arange(step, end, step, dtype=torch.int32, device=batch.seq_lens.device)


def write_rows(pages: Tensor, slots: Tensor, rows: Tensor) -> None:
    """Store a row for each token. Bytes go four at a time, or the AI CPU would move them."""
    target = pages.view(pages.shape[0] * pages.shape[1], -1)
    rows = rows.reshape(len(rows), -1)
    if pages.dtype == torch.int8:
        target, rows = target.view(torch.int32), rows.view(torch.int32)
    target.index_copy_(0, slots, rows)


def write_quantized(
    compressed: Tensor, cos: Tensor, sin: Tensor, layer: MLALayer, cache: KVCache, slots: Tensor
) -> list[Tensor]:
    """`npu_kv_rmsnorm_rope_cache` for an int8 cache. Returns the new rope keys and latents."""
    latent, key_rope = compressed.tensor_split([layer.shape.kv_lora_rank], -1)
    latent = torch_npu.npu_rms_norm(latent, layer.norm_weight, layer.epsilon)[0]
    key_rope = torch_npu.npu_interleave_rope(key_rope, cos, sin)
    values, scales = torch_npu.npu_dynamic_quant(latent.view(len(latent), -1, VALUES_PER_SCALE))
    row = [x.flatten(1).view(torch.int8) for x in (values, key_rope, scales)]
    write_rows(cache.values, slots, torch.cat(row, 1))
    return [key_rope, latent]


def attend(
    ops: AscendContext,
    query: Tensor,
    new: MLAInputs,
    topk_indices: Tensor,
    layer: MLALayer,
    cache: KVCache,
    batch: AttentionMetadata,
) -> Tensor:
    """The weighted sums of latents, for an absorbed query that has `query_tokens` tokens."""
    latents = cache.values

    def run(query: Tensor, rope: Tensor, indices: Tensor, *written: Tensor) -> list[Tensor]:
        operands = latents, latents, indices[: len(query), None], layer.scale
        options = layout_of(ops, batch)
        options.update(actual_seq_lengths_kv=batch.seq_lens, layout_kv="PA_BSND")
        options.update(attention_mode=_ABSORBED)
        rope = rope[: len(query)]
        if latents.dtype == torch.int8:
            whole = torch.cat((query, rope), -1)
            modes = _SCALE_PER_TILE, _SCALE_PER_TILE
            operator = torch_npu.npu_kv_quant_sparse_flash_attention
            return [operator(whole, *operands, *modes, **options)]
        options.update(query_rope=rope.contiguous(), key_rope=cache.keys)
        return [torch_npu.npu_sparse_flash_attention(query, *operands, **options)[0]]

    # A compiler keeps the cache write, and runs it first, only because its result is an input here.
    written = [] if new.latent is None else [new.latent]
    inputs = [query, new.query_rope, topk_indices, *written]
    return ops.call_untraced(run, inputs, [query.shape])[0]
