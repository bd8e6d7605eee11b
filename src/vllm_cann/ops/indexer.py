"""The indexer of sparse attention, which selects the positions that each token attends to.

A token has one key, and a query with several heads. Its score for a key is a weighted sum, over the
heads, of the ReLU of query times key.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_cann.hardware.mla import IndexerShape
from vllm_cann.ops.kv_cache import CachePart, KVCache
from vllm_cann.ops.mla import round_rows
from vllm_cann.ops.types import AttentionMetadata

KEYS, SCALES = "index_k", "index_scale"


class IndexerInputs(NamedTuple):
    """A step's tokens after norm and rope, in the activations' dtype."""

    query: Tensor  # [tokens, heads, head size]
    key: Tensor  # [tokens, head size]
    weights: Tensor  # [tokens, heads]


def indexer_parts(head_size: int, dtype: torch.dtype) -> list[CachePart]:
    """The parts of an indexer's cache. An int8 key has a scale, as `round_rows` gives it."""
    keys = CachePart(KEYS, (head_size,), dtype)
    return [keys, CachePart(SCALES, (), torch.float16)] if dtype == torch.int8 else [keys]


class IndexerOps(ABC):
    def prepare(self, shape: IndexerShape, is_quantized: bool) -> None:
        """Raise `UnsupportedError` if an indexer of this shape cannot run."""
        return

    @abstractmethod
    def select(
        self, new: IndexerInputs, topk: int, cache: KVCache, batch: AttentionMetadata
    ) -> Tensor:
        """Store the keys, and return each token's `topk` best positions up to its own.

        The result is int32 [tokens, topk], in any order, and -1 fills the rest of a row. A tie may
        go either way. The rows of padding tokens are only for this back end's attention, and may be
        missing. With an int8 cache, a back end may round the queries as it does the keys.

        During a capture, a back end may make the same assumptions as in `Backend.attention`.
        """


class ReferenceIndexer(IndexerOps):
    def scores(self, new: IndexerInputs, cache: KVCache, batch: AttentionMetadata) -> Tensor:
        """Store the keys, and score all positions. Those that a token cannot see get -inf."""
        is_quantized = SCALES in cache.parts
        stored = round_rows(new.key) if is_quantized else (new.key,)
        for name, values in zip((KEYS, SCALES), stored, strict=False):
            pages = cache.parts[name]
            pages.flatten(0, 1)[batch.slot_mapping] = values.to(pages.dtype)
        positions = torch.arange(batch.block_table.shape[1] * cache.parts[KEYS].shape[1])
        scores = torch.full((len(new.query), len(positions)), -torch.inf)
        starts = batch.query_start_loc.tolist()
        for request, length in enumerate(batch.seq_lens.tolist()):
            tokens = slice(starts[request], starts[request + 1])
            blocks = batch.block_table[request]
            keys = cache.parts[KEYS][blocks].flatten(0, 1).float()
            if is_quantized:
                keys *= cache.parts[SCALES][blocks].view(-1, 1)
            products = (new.query[tokens].float() @ keys.T).relu()
            sums = torch.einsum("th,thk->tk", new.weights[tokens].float(), products)
            is_masked = positions > positions[length - len(sums) : length, None]
            scores[tokens] = sums.masked_fill(is_masked, -torch.inf)
        return scores

    def select(
        self, new: IndexerInputs, topk: int, cache: KVCache, batch: AttentionMetadata
    ) -> Tensor:
        scores = self.scores(new, cache, batch)
        best = torch.nn.functional.pad(scores, (0, topk), value=-torch.inf).topk(topk)
        return best.indices.masked_fill(best.values == -torch.inf, -1).int()
