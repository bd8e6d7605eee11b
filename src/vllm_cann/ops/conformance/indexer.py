"""Cases for the indexer of sparse attention.

Rounding may swap keys whose scores are close, so a selection is judged by the reference's scores.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from vllm_cann.hardware.mla import IndexerShape
from vllm_cann.ops.conformance.attention import (
    DECODE_QUERY_LEN,
    SPEC_DECODE_STEPS,
    GraphBatch,
    make_metadata,
    with_planned_seq_lens,
)
from vllm_cann.ops.conformance.trial import Trial, guarded, require
from vllm_cann.ops.indexer import IndexerInputs, ReferenceIndexer, indexer_parts
from vllm_cann.ops.types import AttentionMetadata

DEEPSEEK = IndexerShape(index_n_heads=64, index_head_dim=128, index_topk=24)
GLM = DEEPSEEK._replace(index_n_heads=32)
_STEPS = [126, 1, 37, 0], [1, 150, 1, 5], [1, 1, 1, 1], [9, 3, 27, 20]
_LONG = [2100, 5], [1, 1]
# Scores are about 1. A back end may round an int8 cache's queries, which moves each by about 0.005.
_FLOAT_MARGIN, _INT8_MARGIN = 1e-4, 0.05


class _Pair:
    """A back end's cache and the reference's, which are given the same keys."""

    def __init__(
        self, trial: Trial, shape: IndexerShape, is_int8: bool, blocks: int, block_size: int
    ) -> None:
        self._trial = trial
        self._shape = shape
        self._margin = _INT8_MARGIN if is_int8 else _FLOAT_MARGIN
        trial.backend.indexer.prepare(shape, is_int8)
        parts = indexer_parts(shape.index_head_dim, torch.int8 if is_int8 else trial.dtype)
        self.cache, self._reference_cache = (
            ops.allocate_cache(parts, blocks, block_size)
            for ops in (trial.backend, trial.reference)
        )
        for pages in self.cache.parts.values():  # stale values must not affect any request
            pages[1:].fill_(torch.nan if pages.is_floating_point() else 127)

    def inputs(self, tokens: int) -> IndexerInputs:
        heads, size, _ = self._shape
        random = self._trial.random
        key = random(tokens, size) * (1 + torch.arange(tokens)[:, None] % 3).to(self._trial.dtype)
        return IndexerInputs(
            random(tokens, heads, size, scale=0.5 * size**-0.5),
            key,
            random(tokens, heads, scale=heads**-0.5),
        )

    def select(self, new: Sequence[Tensor], batch: AttentionMetadata) -> Tensor:
        indexer = self._trial.backend.indexer
        return indexer.select(IndexerInputs(*new), self._shape.index_topk, self.cache, batch)

    def judge(self, found: Tensor, new: IndexerInputs, batch: AttentionMetadata) -> None:
        """`batch` is on the host, and has no padding."""
        tokens = len(batch.slot_mapping)
        real = IndexerInputs(*(x[:tokens] for x in new))
        scores = ReferenceIndexer().scores(real, self._reference_cache, batch)
        topk = self._shape.index_topk
        require(found.dtype == torch.int32 and found.shape[1] == topk, "the result's type is wrong")
        found = found.cpu()[:tokens].long()
        counts = scores.isfinite().sum(1, keepdim=True).clamp(max=topk)
        is_listed = torch.arange(topk) < counts
        require(found.ge(0).equal(is_listed), "a row has too few or too many positions")
        require((found[~is_listed] == -1).all(), "a row does not end in -1")
        is_chosen = torch.zeros_like(scores, dtype=torch.bool)
        is_chosen.scatter_(1, found.where(is_listed, found[:, :1]), True)
        require(is_chosen.sum(1, keepdim=True).equal(counts), "a position is repeated")
        worst_chosen = scores.where(is_chosen, torch.inf).amin(1)
        best_left = scores.where(~is_chosen, -torch.inf).amax(1)
        require((worst_chosen >= best_left - self._margin).all(), "a better key was left out")


def selection(
    shape: IndexerShape,
    block_size: int,
    steps: Sequence[list[int]],
    trial: Trial,
    is_int8: bool = False,
    decode_query_len: int = 1,
) -> None:
    """Run `steps`, each of which lists the requests' query lengths."""
    ops = trial.backend
    seq_lens_by_step = np.cumsum(steps, axis=0).tolist()
    blocks = len(steps[0]) * -(-max(seq_lens_by_step[-1]) // block_size)
    block_table = torch.randperm(blocks, generator=trial.generator).view(len(steps[0]), -1) + 1
    pair = _Pair(trial, shape, is_int8, blocks + 1, block_size)
    for step in zip(steps, seq_lens_by_step, strict=True):
        new = pair.inputs(sum(step[0]) + 2)
        batch = make_metadata(ops, *step, block_table, block_size, 2)
        batch = with_planned_seq_lens(batch, decode_query_len)
        found = pair.select([guarded(ops, x) for x in new], batch)
        pair.judge(found, new, make_metadata(trial.reference, *step, block_table, block_size, 0))


def replayed_decode(trial: Trial, is_int8: bool = False, decode_query_len: int = 1) -> None:
    """One graph serves changing batches."""
    ops = trial.backend
    block_table = torch.arange(1, 13).view(4, 3)
    pair = _Pair(trial, GLM, is_int8, 13, 128)
    seq_lens = [127, 3, 22, 255]
    new = pair.inputs(sum(seq_lens))
    ours, exact = (
        make_metadata(each, seq_lens, seq_lens, block_table, 128, 0)
        for each in (ops, trial.reference)
    )
    pair.judge(pair.select([x.to(ops.device) for x in new], ours), new, exact)
    graph_batch = GraphBatch(ops, block_table, decode_query_len)
    inputs = [x.to(ops.device) for x in pair.inputs(4 * decode_query_len)]
    graph = ops.capture(lambda: pair.select(inputs, graph_batch.batch))
    for is_active in [1, 1, 1, 1], [1, 0, 0, 1], [1, 1, 1, 0]:
        query_lens = [decode_query_len * n for n in is_active]
        seq_lens = np.add(seq_lens, query_lens).tolist()
        graph_batch.update(is_active, seq_lens)
        new = pair.inputs(4 * decode_query_len)
        for target, source in zip(inputs, new, strict=True):
            ops.upload(source, target)
        exact = make_metadata(trial.reference, query_lens, seq_lens, block_table, 128, 0)
        pair.judge(graph.replay(), new, exact)


CHECKS: dict[str, Callable[[Trial], None]] = {
    "indexer-mixed": partial(selection, DEEPSEEK, 128, _STEPS),
    "indexer-int8": partial(selection, GLM, 128, _STEPS, is_int8=True),
    "indexer-long": partial(selection, IndexerShape(2, 128, 2048), 256, _LONG),
    "indexer-other-sizes": partial(selection, IndexerShape(5, 48, 7), 16, _STEPS),
    "indexer-drafts": partial(
        selection, GLM, 128, SPEC_DECODE_STEPS, decode_query_len=DECODE_QUERY_LEN
    ),
    "indexer-replayed": replayed_decode,
    "indexer-drafts-int8-replayed": partial(
        replayed_decode, is_int8=True, decode_query_len=DECODE_QUERY_LEN
    ),
}
