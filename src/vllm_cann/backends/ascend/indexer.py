"""The indexer of sparse attention on the A2 and A3."""

import torch
import torch_npu
from torch import Tensor

from vllm_cann.backends.ascend.context import AscendContext
from vllm_cann.backends.ascend.sparse_mla import layout_of, query_tokens, write_rows
from vllm_cann.hardware.mla import IndexerShape
from vllm_cann.ops import AttentionMetadata, KVCache, UnsupportedError
from vllm_cann.ops.indexer import KEYS, SCALES, IndexerInputs, IndexerOps

_SCALE_PER_HEAD = 0


class AscendIndexer(IndexerOps):
    def __init__(self, backend: AscendContext) -> None:
        self._backend = backend

    def prepare(self, shape: IndexerShape, is_quantized: bool) -> None:
        if problem := shape.problem_on(self._backend.chip, is_quantized):
            raise UnsupportedError(problem)

    def select(
        self, new: IndexerInputs, topk: int, cache: KVCache, batch: AttentionMetadata
    ) -> Tensor:
        ops = self._backend
        tokens = query_tokens(ops, batch)
        if not tokens:
            return batch.seq_lens.new_empty(0, topk)
        keys = cache.parts[KEYS]

        def run(seq_lens: Tensor, query: Tensor, key: Tensor, weights: Tensor) -> list[Tensor]:
            slots = ops.once_a_pass(Tensor.long, batch.slot_mapping)
            query, weights = (x[:tokens].contiguous() for x in (query, weights))
            options = layout_of(ops, batch)
            options.update(actual_seq_lengths_key=seq_lens, layout_key="PA_BSND", sparse_count=topk)
            if keys.dtype != torch.int8:
                write_rows(keys, slots, key)
                return [torch_npu.npu_lightning_indexer(query, keys, weights, **options)[0][:, 0]]
            key, key_scales = torch_npu.npu_dynamic_quant(key)
            query, query_scales = torch_npu.npu_dynamic_quant(query)
            write_rows(keys, slots, key)
            write_rows(cache.parts[SCALES], slots, key_scales.half())
            factors = weights.half(), query_scales.half(), cache.parts[SCALES]
            modes = _SCALE_PER_HEAD, _SCALE_PER_HEAD
            operator = torch_npu.npu_quant_lightning_indexer
            return [operator(query, keys, *factors, *modes, **options)[:, 0]]

        # The lengths come first, because the result of a hidden call has its first input's dtype.
        return ops.call_untraced(run, [batch.seq_lens, *new], [(tokens, topk)])[0]
