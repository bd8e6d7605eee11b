"""The indexer of sparse attention: the projections whose results select a token's context."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import get_current_vllm_config

from vllm_cann.config.sparse import SparseOptions
from vllm_cann.device import current_backend
from vllm_cann.hardware.mla import IndexerShape
from vllm_cann.ops.indexer import IndexerInputs


class CannIndexer(nn.Module):
    """vLLM's `Indexer` without its FP8 cache and its CUDA kernels."""

    wq_b: Any
    wk: Any
    weights_proj: Any
    k_norm: nn.Module
    hadamard: Tensor | None

    @classmethod
    def in_place_of(cls, indexer: Any, rope: Any) -> "CannIndexer":
        """Convert vLLM's indexer. It has no hook, and the model loads weights through it."""
        context = get_current_vllm_config().compilation_config.static_forward_context
        del context[indexer.k_cache.prefix]
        shape = IndexerShape(indexer.n_head, indexer.head_dim, indexer.topk_tokens)
        layers = {name: getattr(indexer, name) for name in ("wq_b", "wk", "weights_proj", "k_norm")}
        vars(indexer).clear()
        indexer.__class__ = cls
        indexer.__init__(shape, layers, rope)
        assert isinstance(indexer, cls)
        return indexer

    def __init__(self, shape: IndexerShape, layers: dict[str, nn.Module], rope: Any) -> None:
        super().__init__()
        self.shape = shape
        self.rope = rope
        for name, layer in layers.items():
            self.add_module(name, layer)
        for layer in self.wk, self.weights_proj:  # vLLM makes them views of one matrix
            layer.weight.data = torch.empty_like(layer.weight)
        self.register_buffer("hadamard", None, persistent=False)
        self._is_int8 = SparseOptions.of(get_current_vllm_config()).enable_sparse_li_c8

    def process_weights_after_loading(self) -> None:
        if self._is_int8 and self.hadamard is None:
            matrix = hadamard(self.shape.index_head_dim).to(self.wk.weight)
            self.hadamard = current_backend().pack_weight(matrix)

    def forward(self, hidden: Tensor, low_rank_query: Tensor, positions: Tensor) -> IndexerInputs:
        """The model also scales the scores by two constants, which cannot change their order."""
        ops = current_backend()
        heads, size, _ = self.shape
        query = self.wq_b(low_rank_query)[0]
        key = self.k_norm(self.wk(hidden)[0])
        table, halves = self.rope.cos_sin_cache, self.rope.is_neox_style
        query, key = ops.rope(positions, query, key, size, table, halves)
        if self.hadamard is not None:
            query = ops.linear(query.view(-1, size), self.hadamard, None)
            key = ops.linear(key, self.hadamard, None)
        return IndexerInputs(query.view(-1, heads, size), key, self.weights_proj(hidden)[0])


def hadamard(size: int) -> Tensor:
    """An orthogonal matrix. It keeps products, and spreads an outlier that int8 would round badly.

    It mixes values in groups of the largest power of two that divides `size`.
    """
    matrix = torch.eye(size // (size & -size), dtype=torch.float32, device="cpu")
    pair = matrix.new_tensor([[1, 1], [1, -1]]) / 2**0.5
    while len(matrix) < size:
        matrix = torch.kron(matrix, pair)
    return matrix
