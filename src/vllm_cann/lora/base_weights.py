"""Whether an embedding or an output head holds given weights, in whatever form it keeps them."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from vllm_cann.device import current_backend
from vllm_cann.quantization.linear import QuantizedLinearMethod

_ROWS_AT_ONCE, _COLUMNS_AT_ONCE = 4096, 64  # which bound the memory that is borrowed
# A trainer may have held the model in another float type: a step of bfloat16, and float16's least.
_RELATIVE, _ABSOLUTE = 2**-7, 2**-24


def holds(layer: Any, parameter: str, saved: Tensor) -> bool:
    """`saved` is the whole "weight" or "bias", of which this rank compares its own rows."""
    shape = [layer.org_vocab_size] + [layer.embedding_dim] * (parameter == "weight")
    if list(saved.shape) != shape:
        return False
    shard = layer.shard_indices
    saved = saved[shard.org_vocab_start_index : shard.org_vocab_end_index]
    if parameter == "bias":
        bias = getattr(layer, "bias", None)
        return bias is not None and _is_near(bias.data, saved)
    if isinstance(layer, ParallelLMHead):
        return all(_compare_columns(layer, saved))
    return all(_compare_rows(layer, saved))


def _compare_rows(table: Any, saved: Tensor) -> Iterator[bool]:
    for ids in torch.arange(len(saved), device="cpu").split(_ROWS_AT_ONCE):
        held = table.quant_method.embedding(table, ids.to(current_backend().device))
        yield _is_near(held, saved[ids])


def _compare_columns(head: Any, saved: Tensor) -> Iterator[bool]:
    """The logits of a unit vector are a column of the weights, be they packed or quantized."""
    method, width = head.quant_method, head.embedding_dim
    step: Tensor | float = 0.0
    if isinstance(method, QuantizedLinearMethod):
        step = saved.abs().amax(1, keepdim=True).float() / 127
    for columns in torch.arange(width, device="cpu").split(_COLUMNS_AT_ONCE):
        # One more row stays zero, and so gives the bias that a quantized head adds.
        units = torch.zeros(len(columns) + 1, width, dtype=head.params_dtype, device="cpu")
        units[range(len(columns)), columns] = 1
        logits = method.logits(head, units.to(current_backend().device), None).cpu()
        yield _is_near((logits[:-1] - logits[-1]).T, saved[:, columns], step)


def _is_near(held: Tensor, saved: Tensor, step: Tensor | float = 0.0) -> bool:
    """`held` may have more rows, as vLLM pads the vocabulary."""
    saved = saved.float()
    error = (held.cpu()[: len(saved)].float() - saved).abs()
    return bool((error <= saved.abs() * _RELATIVE + _ABSOLUTE + step).all())
