"""The indexer of sparse attention on the CPU."""

import torch
from torch import Tensor

from vllm_cann.backends.cpu import calls
from vllm_cann.backends.cpu.context import CpuContext
from vllm_cann.backends.cpu.library import typed
from vllm_cann.backends.cpu.quant import PANEL_ROWS
from vllm_cann.hardware.mla import IndexerShape
from vllm_cann.ops import AttentionMetadata, KVCache, UnsupportedError
from vllm_cann.ops.indexer import KEYS, SCALES, IndexerInputs, IndexerOps


class CpuIndexer(IndexerOps):
    def __init__(self, backend: CpuContext) -> None:
        self._backend = backend

    def prepare(self, shape: IndexerShape, is_quantized: bool) -> None:
        if problem := shape.problem_on(None, is_quantized):
            raise UnsupportedError(problem)

    def select(
        self, new: IndexerInputs, topk: int, cache: KVCache, batch: AttentionMetadata
    ) -> Tensor:
        keys = cache.parts[KEYS]
        _, block_size, head_size = keys.shape
        query, key, weights = (calls.as_rows(x.flatten(1)) for x in new)
        calls.require(
            query.dtype == key.dtype == weights.dtype and keys.dtype in (key.dtype, torch.int8),
            "activations and cache are of different types",
        )
        calls.require(
            block_size % PANEL_ROWS == 0, f"a block must be a multiple of {PANEL_ROWS} tokens"
        )
        pages = keys, typed(key)[1], cache.parts.get(SCALES), block_size, head_size
        out = torch.empty((len(query), topk), dtype=torch.int32)
        launch = self._backend.launch
        launch("write_index_keys", *pages, key, key.stride(0), batch.slot_mapping, len(key))
        launch(
            "select_keys",
            *pages,
            out,
            query,
            weights,
            query.stride(0),
            weights.stride(0),
            weights.shape[1],
            topk,
            batch.query_start_loc,
            batch.seq_lens,
            batch.block_table,
            len(batch.seq_lens),
            batch.block_table.stride(0),
        )
        return out
