"""Paged attention for each chip family: the cache layout, the masks, and the operator calls.

All layers share the masks. Most masks are compressed: the kernel cuts any position's mask out of
one fixed square. The exception is the 310P's splitfuse mask, which has a row for each token of the
step.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import torch_npu
from torch import Tensor

from vllm_cann.backends.ascend import formats
from vllm_cann.backends.ascend.attention_metadata import (
    AscendAttentionMetadata,
    AttentionState,
    SingleQueryRows,
)
from vllm_cann.backends.ascend.graphs import Capture, borrowed, lengths_argument
from vllm_cann.backends.ascend.pages import AscendPages
from vllm_cann.ops import AttentionMetadata, AttentionOptions, KVCache

_MASK_SIDE = 2048
_MAX_PAGED_REQUESTS = 2048  # in one call on the 310P
# The arguments that the second version of fused infer attention, which has sinks, names otherwise.
_SECOND_VERSION = {
    "actual_seq_lengths": "actual_seq_qlen",
    "num_heads": "num_query_heads",
    "scale": "softmax_scale",
}


@dataclass(frozen=True)
class AttentionInputs:
    """The arguments of one layer's call. Activations are contiguous [tokens, heads, head size]."""

    query: Tensor
    key: Tensor | None  # None if only the cache has them
    value: Tensor | None
    out: Tensor
    cache: KVCache
    options: AttentionOptions


class Attention(ABC):
    """The paged attention of one chip family."""

    has_window: bool
    sink_head_sizes: tuple[int, ...] = ()  # at which it has sinks, which must be bfloat16
    head_axis: int  # of `zeroed_pages`: the heads divide it evenly, in order
    mask: Tensor | None = None  # the compressed causal mask of fused infer attention

    def __init__(self, device: torch.device, pages: AscendPages) -> None:
        self._device = device
        self._pages = pages

    @abstractmethod
    def zeroed_pages(
        self, blocks: int, block_size: int, kv_heads: int, head_size: int, dtype: torch.dtype
    ) -> Tensor:
        """A zeroed cache tensor.

        Kernels multiply a block's unused tail by zero, so no NaN may be in it.
        """

    @abstractmethod
    def store(self, key: Tensor, value: Tensor, cache: KVCache, slots: Tensor) -> None: ...

    @abstractmethod
    def attend(self, x: AttentionInputs, step: AscendAttentionMetadata) -> None: ...

    @abstractmethod
    def attend_in_graph(
        self, x: AttentionInputs, batch: AttentionMetadata, capture: Capture
    ) -> None:
        """Capture attention with `batch.decode_query_len` tokens for each request.

        A padding request attends to stale keys.
        """

    def attend_within_images(self, x: AttentionInputs, step: AscendAttentionMetadata) -> None:
        """Replace the causal results of images' tokens, as no compressed mask has their shape."""
        if x.options.ignores_lookaheads or step.images is None:
            return
        tokens, images = step.images
        query = x.query.index_select(0, tokens)
        out = torch.empty_like(query)
        options = replace(x.options, is_causal=False, has_two_sided_window=False)
        self.attend(AttentionInputs(query, None, None, out, x.cache, options), images)
        x.out.index_copy_(0, tokens, out)


class FusedInferAttention(Attention):
    """Attention on the A2 and A3, where one fused operator picks its kernel from its arguments."""

    has_window = True
    sink_head_sizes: tuple[int, ...] = 64, 128
    head_axis = 2
    _CAUSAL = 3
    _BAND = 4

    def __init__(self, device: torch.device, pages: AscendPages) -> None:
        super().__init__(device, pages)
        self.mask = _above_diagonal(1, torch.int8, device)

    def zeroed_pages(
        self, blocks: int, block_size: int, kv_heads: int, head_size: int, dtype: torch.dtype
    ) -> Tensor:
        return self._pages.zeros(blocks, block_size, kv_heads, head_size, dtype=dtype)

    def store(self, key: Tensor, value: Tensor, cache: KVCache, slots: Tensor) -> None:
        caches = cache.keys, cache.values
        capacity = caches[0].shape[:2].numel()
        parts = [(key, value, slots)]
        if len(slots) > capacity:  # CANN refuses that, and padding may outgrow a tiny cache
            parts = list(zip(*(torch.split(whole, capacity) for whole in parts[0]), strict=True))
        for keys, values, part in parts:
            torch_npu.npu_scatter_pa_kv_cache(keys, values, *caches, part, cache_mode="Norm")

    def attend(self, x: AttentionInputs, step: AscendAttentionMetadata) -> None:
        arguments = self._arguments(x, step.query_ends)
        if step.state is AttentionState.PREFILL and x.key is not None:
            self._run({**arguments, "key": x.key, "value": x.value}, step.query_ends, x.out)
        else:
            self._run(arguments | paged(x.cache, step.block_table), step.lengths, x.out)

    def _run(self, arguments: dict[str, Any], lengths: list[int], out: Tensor) -> None:
        call = _fused_infer_attention(arguments)
        results = [out, out.new_empty(1, dtype=torch.float32)]
        call(**{lengths_argument(call): lengths}, out=results)

    def _graph_call(
        self, x: AttentionInputs, batch: AttentionMetadata, capture: Capture
    ) -> tuple[dict[str, Any], Tensor]:
        """The operator's arguments except for the lengths, and its output tensor."""
        arguments = self._arguments(x, graph_query_ends(batch))
        return arguments | paged(x.cache, batch.block_table), x.out

    def _graph_lengths(self, batch: AttentionMetadata, is_causal: bool) -> list[int]:
        lengths: list[int] = batch.exact_seq_lens().tolist()
        return lengths

    def attend_in_graph(
        self, x: AttentionInputs, batch: AttentionMetadata, capture: Capture
    ) -> None:
        """A capture freezes the host list of lengths, so each replay updates that argument."""
        arguments, out = self._graph_call(x, batch, capture)
        lengths = partial(self._graph_lengths, batch, is_causal := x.options.is_causal)

        def scratch() -> tuple[Tensor, Tensor]:
            call = _fused_infer_attention(arguments, for_workspace=True)
            workspace = call(**{lengths_argument(call): lengths()})
            return workspace, x.out.new_empty(1, dtype=torch.float32)

        shapes = x.query.shape, x.cache.keys.shape, batch.decode_query_len
        kind = *shapes, x.options.window, is_causal, x.cache.keys.dtype, x.options.sinks is None
        workspace, unused_lse = capture.shared(kind, scratch)
        arguments.update(query=borrowed(arguments["query"]), workspace=borrowed(workspace))
        call = _fused_infer_attention(arguments | {"out": [borrowed(out), borrowed(unused_lse)]})
        capture.updatable(call, capture.shared((self, id(batch), is_causal), lambda: lengths))

    def _arguments(self, x: AttentionInputs, query_ends: list[int]) -> dict[str, Any]:
        arguments = {
            "query": x.query,
            "input_layout": "TND",
            "actual_seq_lengths": query_ends,
            "num_heads": x.query.shape[1],
            "num_key_value_heads": x.cache.keys.shape[2],
            "scale": x.options.scale,
        }
        if x.options.sinks is not None:
            arguments["learnable_sink"] = x.options.sinks.data
        if window := x.options.window:  # a band covers the token itself and `pre_tokens` before it
            arguments.update(atten_mask=self.mask, sparse_mode=self._BAND)
            arguments.update(pre_tokens=window - 1, next_tokens=x.options.lookahead(len(x.query)))
        elif x.options.is_causal and len(query_ends) < len(x.query):  # a lone token sees all keys
            arguments.update(atten_mask=self.mask, sparse_mode=self._CAUSAL)
        return arguments


class SingleQueryAttention(FusedInferAttention):
    """For caches that the TND layout cannot read. Decoding passes each token as a request."""

    has_window = False
    sink_head_sizes = ()

    def _decode(self, x: AttentionInputs, step: AscendAttentionMetadata) -> None:
        arguments, out = self._by_request(x, step.singles.block_table)
        self._run(arguments, step.single_lengths, out)

    def _graph_call(
        self, x: AttentionInputs, batch: AttentionMetadata, capture: Capture
    ) -> tuple[dict[str, Any], Tensor]:
        return self._by_request(x, borrowed(graph_singles(batch, capture).block_table))

    def _graph_lengths(self, batch: AttentionMetadata, is_causal: bool) -> list[int]:
        shifts = np.arange(1 - batch.decode_query_len, 1) * is_causal
        lengths = batch.exact_seq_lens()[:, None] + shifts
        return lengths.ravel().tolist()

    def _by_request(self, x: AttentionInputs, block_table: Tensor) -> tuple[dict[str, Any], Tensor]:
        """The arguments and the output in the BSH layout, where requests have equal tokens."""
        shape = len(block_table), len(x.query) // len(block_table), -1
        arguments = {
            "query": x.query.view(shape),
            "input_layout": "BSH",
            "num_heads": x.query.shape[1],
            "num_key_value_heads": x.cache.keys.shape[2],
            "scale": x.options.scale,
            **paged(x.cache, block_table),
        }
        return arguments, x.out.view(shape)


class WideHeadAttention(SingleQueryAttention):
    """Attention with heads of more than 256. Each prompt takes a call of its own."""

    def attend(self, x: AttentionInputs, step: AscendAttentionMetadata) -> None:
        for tokens, part in step.parts:
            run = replace(x, query=x.query[tokens], out=x.out[tokens])
            if part.state is AttentionState.DECODE:
                self._decode(run, part)
                continue
            for at, (start, end) in enumerate(pairwise([0, *part.query_ends])):
                prompt = replace(run, query=run.query[start:end], out=run.out[start:end])
                arguments, out = self._by_request(prompt, part.block_table[at : at + 1])
                if x.options.is_causal and end - start > 1:
                    arguments.update(atten_mask=self.mask, sparse_mode=self._CAUSAL)
                self._run(arguments, part.lengths[at : at + 1], out)


class AtbAttention(Attention):
    """Attention on the 310P: float16, a cache in NZ format, and three operators from ATB."""

    has_window = False
    head_axis = 1

    def __init__(self, device: torch.device, pages: AscendPages) -> None:
        super().__init__(device, pages)
        additive = _above_diagonal(-torch.inf, torch.float16, device)
        tiles = additive.view(1, _MASK_SIDE, -1, formats.TILE).transpose(1, 2)
        self._prefill_mask = formats.cast(tiles, formats.NZ)

    def zeroed_pages(
        self, blocks: int, block_size: int, kv_heads: int, head_size: int, dtype: torch.dtype
    ) -> Tensor:
        shape = blocks, kv_heads * head_size // formats.TILE, block_size, formats.TILE
        pages: Tensor = torch_npu.empty_with_format(
            shape, dtype=dtype, device=self._device, acl_format=formats.NZ
        )
        return pages.zero_()

    def store(self, key: Tensor, value: Tensor, cache: KVCache, slots: Tensor) -> None:
        torch_npu._npu_reshape_and_cache(key, value, cache.keys, cache.values, slots)

    def attend(self, x: AttentionInputs, step: AscendAttentionMetadata) -> None:
        # The operators for several tokens of a request are causal.
        if step.state is AttentionState.DECODE or not x.options.is_causal:
            self._decode(x, step.singles)
        elif step.state is AttentionState.PREFILL and x.key is not None:
            torch_npu._npu_flash_attention_v3(
                key=x.key,
                value=x.value,
                mask=self._prefill_mask,
                seq_len=step.host_query_lengths,
                **self._arguments(x),
            )
        else:
            # Avoid `_v2`, which has a compressed mask. On real devices it is reported to let
            # queries see up to 14 later tokens when a long context is not a multiple of 16.
            torch_npu._npu_paged_attention_splitfuse(
                mask=step.splitfuse_mask,
                seq_len=step.host_query_lengths,
                **self._paged(x, step.block_table, step.device_lengths),
            )

    def attend_in_graph(
        self, x: AttentionInputs, batch: AttentionMetadata, capture: Capture
    ) -> None:
        """The lengths are a device tensor, so a replay needs no update."""
        self._decode(x, graph_singles(batch, capture, x.options.is_causal))

    def _decode(self, x: AttentionInputs, singles: SingleQueryRows) -> None:
        if len(x.query) <= _MAX_PAGED_REQUESTS:
            torch_npu._npu_paged_attention(**self._paged(x, *singles))
            return
        parts = (whole.split(_MAX_PAGED_REQUESTS) for whole in (x.query, x.out, *singles))
        for query, out, *part in zip(*parts, strict=True):
            self._decode(replace(x, query=query, out=out), SingleQueryRows(*part))

    def _arguments(self, x: AttentionInputs) -> dict[str, Any]:
        kv_heads = x.cache.keys.shape[1] * formats.TILE // x.query.shape[2]
        heads = {"num_heads": x.query.shape[1], "num_kv_heads": kv_heads}
        return {"query": x.query, "scale_value": x.options.scale, "out": x.out, **heads}

    def _paged(self, x: AttentionInputs, block_table: Tensor, lengths: Tensor) -> dict[str, Any]:
        caches = {"key_cache": x.cache.keys, "value_cache": x.cache.values}
        return {"block_table": block_table, "context_lens": lengths, **caches, **self._arguments(x)}


def _fused_infer_attention(arguments: dict[str, Any], for_workspace: bool = False) -> partial[Any]:
    """The operator, or its function for the workspace, with all arguments but the keys' lengths."""
    name = "npu_fused_infer_attention_score"
    if "learnable_sink" in arguments:
        name += "_v2"
        arguments = {_SECOND_VERSION.get(key, key): value for key, value in arguments.items()}
    if for_workspace:
        return partial(getattr(torch_npu, f"_{name}_get_max_workspace"), **arguments)
    return partial(getattr(torch.ops.npu, name).out, **arguments)


def graph_query_ends(batch: AttentionMetadata) -> list[int]:
    return list(range(batch.decode_query_len, len(batch.slot_mapping) + 1, batch.decode_query_len))


def graph_singles(
    batch: AttentionMetadata, capture: Capture, is_causal: bool = True
) -> SingleQueryRows:
    make = partial(SingleQueryRows.of_graph, batch, is_causal)
    return capture.shared((SingleQueryRows, id(batch), is_causal), make)


def paged(cache: KVCache, block_table: Tensor) -> dict[str, Any]:
    return {
        "key": cache.keys.flatten(2),
        "value": cache.values.flatten(2),
        "block_table": block_table,
        "block_size": cache.keys.shape[1],
    }


def _above_diagonal(value: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    square = torch.full((_MASK_SIDE, _MASK_SIDE), value, dtype=dtype, device="cpu")
    return square.triu_(1).to(device)
