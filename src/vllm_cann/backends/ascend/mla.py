"""Multi-head latent attention (MLA) on the A2 and A3.

A decoding request, with or without draft tokens, attends to the latents directly. For more tokens
it is cheaper to up-project the latents: attention then runs over the new tokens and over each chunk
of the cached context, and the results are merged by their log sums. Sparse attention is always
absorbed.
"""

from functools import cache as memoized
from functools import partial
from typing import Any

import numpy as np
import torch
import torch_npu
from torch import Tensor

from vllm_cann.backends.ascend import sparse_mla
from vllm_cann.backends.ascend.attention import graph_query_ends
from vllm_cann.backends.ascend.context import AscendContext
from vllm_cann.backends.ascend.graphs import borrowed
from vllm_cann.backends.ascend.mla_metadata import ContextChunk, MLAMetadata, PrefillGroup
from vllm_cann.backends.ascend.mla_prolog import Prolog
from vllm_cann.backends.ascend.rope import Angles
from vllm_cann.hardware.mla import MLAShape
from vllm_cann.ops import AttentionMetadata, KVCache, UnsupportedError
from vllm_cann.ops.mla import FusedProjections, MLAInputs, MLALayer, MLAOps, MLAProjections

_KEEP = (0, 1, 2)
_SWAP = (1, 0, 2)


class AscendMLA(MLAOps):
    def __init__(self, backend: AscendContext) -> None:
        self._backend = backend

    def absorb(
        self, shape: MLAShape, weight: Tensor, into: tuple[Tensor, ...] = ()
    ) -> tuple[Tensor, ...]:
        """The keys' part, [heads, qk_nope_head_dim, kv_lora_rank], and the values' part, [heads,
        kv_lora_rank, v_head_dim]. Both stay in ND format.
        """
        keys, values = weight.view(shape.heads, -1, shape.kv_lora_rank).split(
            [shape.qk_nope_head_dim, shape.v_head_dim], 1
        )
        parts = keys, values.mT
        into = into or tuple(weight.new_empty(part.shape) for part in parts)
        return tuple(target.copy_(part) for target, part in zip(into, parts, strict=True))

    def prepare(
        self, shape: MLAShape, block_size: int, dtype: torch.dtype, is_sparse: bool = False
    ) -> None:
        chip = self._backend.chip
        if problem := shape.problem_on(chip, is_sparse):
            raise UnsupportedError(problem)
        if (
            block_size not in chip.block_sizes
            or str(dtype).removeprefix("torch.") not in chip.dtypes
        ):
            raise UnsupportedError(
                f"the {chip} has no latent attention for {dtype} in blocks of {block_size}"
            )

    def store(
        self,
        query: Tensor,
        compressed: Tensor,
        positions: Tensor,
        layer: MLALayer,
        cache: KVCache,
        batch: AttentionMetadata,
    ) -> MLAInputs:
        cos, sin = (x[:, None, None] for x in self._angles(positions, layer, query.dtype))
        nope, rope = query.tensor_split([layer.shape.qk_nope_head_dim], -1)
        rope = torch_npu.npu_interleave_rope(rope.contiguous().unsqueeze(2), cos, sin).squeeze(2)
        *_, key_rope, latent = self._write(compressed[:, None, None], cos, sin, layer, cache, batch)
        return MLAInputs(nope, rope, latent.flatten(1), key_rope.flatten(1))

    def _angles(self, positions: Tensor, layer: MLALayer, dtype: torch.dtype) -> list[Tensor]:
        """The cosines and sines, each [tokens, qk_rope_head_dim].

        MLA's operators read interleaved pairs, and write them in the half-split (NeoX) order.
        """
        angles = self._backend.once_a_pass(Angles.gather, positions, layer.rope_table, True, dtype)
        return [x.view(len(positions), -1) for x in (angles.cos, angles.sin)]

    def _write(
        self,
        compressed: Tensor,
        cos: Tensor,
        sin: Tensor,
        layer: MLALayer,
        cache: KVCache,
        batch: AttentionMetadata,
    ) -> list[Tensor]:
        """Write the cache. Returns the two cache tensors, then the new rope keys and latents."""
        slots = self._backend.once_a_pass(Tensor.long, batch.slot_mapping)
        if cache.values.dtype == torch.int8:
            new = sparse_mla.write_quantized(compressed, cos, sin, layer, cache, slots)
            return [cache.values, cache.values, *new]
        results = torch_npu.npu_kv_rmsnorm_rope_cache(
            compressed.contiguous(),
            layer.norm_weight,
            cos,
            sin,
            slots,
            cache.keys,
            cache.values,
            epsilon=layer.epsilon,
            cache_mode="PA",
            is_output_kv=True,
        )
        return list(results)

    def fuse(self, projections: MLAProjections) -> FusedProjections | None:
        can_fuse = self._backend.chip.operators.mla_prolog and Prolog.fits(projections)
        return Prolog(projections) if can_fuse else None

    def store_fused(
        self,
        hidden: Tensor,
        positions: Tensor,
        fused: FusedProjections,
        layer: MLALayer,
        cache: KVCache,
        batch: AttentionMetadata,
    ) -> MLAInputs | None:
        assert isinstance(fused, Prolog)
        has_prefill = np.diff(batch.query_start_loc_np).max() > batch.decode_query_len
        if self._backend.capture_in_progress is None and has_prefill:
            return None
        cos, sin = self._angles(positions, layer, hidden.dtype)

        def run(hidden: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
            slots = self._backend.once_a_pass(Tensor.long, batch.slot_mapping)
            return fused(hidden, cos, sin, slots, layer, cache)

        heads, rank, _, rope_size, _ = layer.shape
        shapes: list[tuple[int, ...]] = [(len(hidden), heads, size) for size in (rank, rope_size)]
        shapes += [(len(hidden), size) for size in fused.other_widths]
        query, query_rope, *others = self._backend.call_untraced(run, [hidden, cos, sin], shapes)
        return MLAInputs(query, query_rope, None, None, *others)

    def _step(self, layer: MLALayer, cache: KVCache, batch: AttentionMetadata) -> MLAMetadata:
        plan = _planner(cache.keys.shape[1], layer.context_tokens)
        return self._backend.once_a_pass(plan, self._backend, batch)

    def attend(
        self,
        new: MLAInputs,
        layer: MLALayer,
        cache: KVCache,
        batch: AttentionMetadata,
        out: Tensor,
        topk_indices: Tensor | None = None,
    ) -> Tensor:
        to_latents, to_values = layer.absorbed

        def absorbed(query: Tensor) -> Tensor:
            return query if new.latent is None else self._per_head(query, to_latents, _SWAP)

        if topk_indices is not None:
            if tokens := sparse_mla.query_tokens(self._backend, batch):
                query = absorbed(new.query[:tokens])
                fixed = layer, cache, batch
                latents = sparse_mla.attend(self._backend, query, new, topk_indices, *fixed)
                result = self._per_head(latents, to_values, _SWAP)
                if tokens == len(out):
                    return result
                out[:tokens] = result
            out[tokens:].zero_()
            return out
        if self._backend.capture_in_progress is not None:
            latents = self._decode_in_graph(absorbed(new.query), new, layer, cache, batch)
            return self._per_head(latents, to_values, _KEEP)
        step = self._step(layer, cache, batch)
        if step.tokens < len(out):
            out[step.tokens :].zero_()
        if group := step.decodes:
            query = absorbed(group.tokens.of(new.query))
            rope = group.tokens.of(new.query_rope)
            latents, _ = torch_npu.npu_fused_infer_attention_score(
                **self._arguments(query, rope, layer, cache, group.block_table, group.query_ends),
                actual_seq_lengths_kv=group.lengths,
            )
            latents = latents.view(layer.shape.heads, len(query), -1)
            result = self._per_head(latents, to_values, _KEEP)
            if len(result) == len(out):
                return result
            group.tokens.put(result, out)
        if group := step.prefills:
            result = group.tokens.room_in(out)
            self._prefill(new, layer, cache, group, step.chunks, result)
            group.tokens.put(result, out)
        return out

    def _per_head(self, x: Tensor, weights: Tensor, order: tuple[int, ...]) -> Tensor:
        """One matmul per head. `order` permutes `x` to heads first; the result is tokens first."""
        result: Tensor = torch_npu.npu_transpose_batchmatmul(
            x, weights, perm_x1=order, perm_x2=_KEEP, perm_y=_SWAP
        )
        return result

    def _arguments(
        self,
        query: Tensor,
        rope: Tensor,
        layer: MLALayer,
        cache: KVCache,
        block_table: Tensor,
        query_ends: list[int],
    ) -> dict[str, Any]:
        """Like `decoding`, for up to 16 tokens per request."""
        arguments = decoding(query, rope, layer, cache, block_table)
        if len(query_ends) < len(query):
            arguments.update(query=query, query_rope=rope, actual_seq_lengths=query_ends)
            arguments.update(input_layout="TND_NTD", sparse_mode=3)
            arguments["atten_mask"] = self._backend.causal_mask
        return arguments

    def _decode_in_graph(
        self,
        query: Tensor,
        new: MLAInputs,
        layer: MLALayer,
        cache: KVCache,
        batch: AttentionMetadata,
    ) -> Tensor:
        """Capture decode attention, giving [heads, tokens, kv_lora_rank].

        A capture freezes the host list of lengths, so each replay updates that argument.
        """
        capture = self._backend.capture_in_progress
        assert capture is not None
        rope = new.query_rope
        (tokens, heads, rank) = query.shape
        fixed = layer, cache, batch.block_table, graph_query_ends(batch)
        arguments = self._arguments(borrowed(query), borrowed(rope), *fixed)
        latents = query.new_empty(heads, tokens, rank)
        out = borrowed(latents.unsqueeze(2) if batch.decode_query_len == 1 else latents)

        def lengths() -> list[int]:
            seq_lens: list[int] = batch.exact_seq_lens().tolist()
            return seq_lens

        def scratch() -> tuple[Tensor, Tensor]:
            get_workspace = torch_npu._npu_fused_infer_attention_score_get_max_workspace
            workspace = get_workspace(**arguments, actual_seq_lengths_kv=lengths())
            return workspace, query.new_empty(1, dtype=torch.float32)

        workspace, unused_lse = map(borrowed, capture.shared(("latents", query.shape), scratch))
        operator = torch.ops.npu.npu_fused_infer_attention_score.out
        call = partial(operator, **arguments, workspace=workspace, out=[out, unused_lse])
        capture.updatable(call, capture.shared(id(batch), lambda: lengths))
        return latents

    def _prefill(
        self,
        new: MLAInputs,
        layer: MLALayer,
        cache: KVCache,
        group: PrefillGroup,
        chunks: list[ContextChunk],
        out: Tensor,
    ) -> None:
        assert new.latent is not None and new.key_rope is not None
        heads, rank, qk_nope_head_dim, qk_rope_head_dim, v_head_dim = layer.shape
        query, query_rope = (group.tokens.of(x).contiguous() for x in (new.query, new.query_rope))
        rows = out.view(-1, v_head_dim)

        def attend(
            latent: Tensor, key_rope: Tensor, key_ends: list[int], **mask: Any
        ) -> tuple[Tensor, Tensor]:
            both = self._backend.linear(latent.flatten(1), layer.up_projection, None)
            key, value = both.view(len(both), heads, -1).split(qk_nope_head_dim, -1)
            result, log_sums = torch_npu.npu_fused_infer_attention_score(
                query,
                key.contiguous(),
                value.contiguous(),
                query_rope=query_rope,
                key_rope=key_rope.view(-1, 1, qk_rope_head_dim).expand(-1, heads, -1).contiguous(),
                input_layout="TND",
                actual_seq_lengths=group.query_ends,
                actual_seq_lengths_kv=key_ends,
                num_heads=heads,
                num_key_value_heads=heads,
                scale=layer.scale,
                softmax_lse_flag=bool(chunks),
                **mask,
            )
            return result.view_as(rows), log_sums.flatten()

        latent = group.tokens.of(new.latent)
        key_rope = group.tokens.of(new.key_rope)
        # Keep the result in `out`, so that a chunk needs no more memory than the profile run did.
        rows[:], log_sums = attend(
            latent, key_rope, group.query_ends, sparse_mode=3, atten_mask=self._backend.causal_mask
        )
        for chunk in chunks:
            latent, key_rope = (
                out.new_empty(chunk.key_ends[-1], 1, size) for size in (rank, qk_rope_head_dim)
            )
            torch_npu.npu_gather_pa_kv_cache(
                cache.values,
                cache.keys,
                group.block_table,
                chunk.lengths,
                latent,
                key_rope,
                seq_offset=chunk.starts,
            )
            # A request with no keys in this chunk gets a log sum of +inf, which the merge skips.
            part, part_sums = attend(latent, key_rope, chunk.key_ends)
            rows[:], log_sums = torch_npu.npu_attention_update(
                [log_sums, part_sums], [rows, part], update_type=1
            )
            del part


def decoding(
    query: Tensor, query_rope: Tensor, layer: MLALayer, cache: KVCache, block_table: Tensor
) -> dict[str, Any]:
    """Fused infer attention's arguments for one token per request, except for the lengths.

    The operator's result has the heads first.
    """
    blocks, block_size = cache.keys.shape[:2]
    latents, key_rope = (x.view(blocks, 1, block_size, -1) for x in (cache.values, cache.keys))
    return {
        "query": query.unsqueeze(2),
        "key": latents,
        "value": latents,
        "query_rope": query_rope.unsqueeze(2),
        "key_rope": key_rope,
        "input_layout": "BNSD_NBSD",
        "num_heads": layer.shape.heads,
        "num_key_value_heads": 1,
        "scale": layer.scale,
        "block_table": block_table,
        "block_size": block_size,
    }


@memoized
def _planner(block_size: int, room: int) -> partial[MLAMetadata]:
    """The same function object for equal sizes, because `once_a_pass` compares by identity."""
    return partial(MLAMetadata, block_size=block_size, room=room)
