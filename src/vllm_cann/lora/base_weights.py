"""Checking whether an embedding or LM head has given weights, even if packed or quantized."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from vllm_cann.device import current_backend
from vllm_cann.quantization.linear import QuantizedLinearMethod

# These bound the temporary memory.
_ROWS_AT_ONCE = 4096
_COLUMNS_AT_ONCE = 64
# A trainer may have used another float type, so allow one bfloat16 step and the smallest float16.
_RELATIVE = 2**-7
_ABSOLUTE = 2**-24


def holds(layer: Any, parameter: str, saved: Tensor) -> bool:
    """Whether this rank's rows of the layer equal those of `saved`, a whole "weight" or "bias"."""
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
        actual = table.quant_method.embedding(table, ids.to(current_backend().device))
        yield _is_near(actual, saved[ids])


def _compare_columns(head: Any, saved: Tensor) -> Iterator[bool]:
    """Read the weights through the head itself: the logits of a unit vector are one column."""
    method = head.quant_method
    width = head.embedding_dim
    quant_step: Tensor | float = 0.0
    if isinstance(method, QuantizedLinearMethod):
        quant_step = saved.abs().amax(1, keepdim=True).float() / 127
    for columns in torch.arange(width, device="cpu").split(_COLUMNS_AT_ONCE):
        # The extra row stays zero, so its logits are the bias that a quantized head adds.
        units = torch.zeros(len(columns) + 1, width, dtype=head.params_dtype, device="cpu")
        units[range(len(columns)), columns] = 1
        logits = method.logits(head, units.to(current_backend().device), None).cpu()
        yield _is_near((logits[:-1] - logits[-1]).T, saved[:, columns], quant_step)


def _is_near(actual: Tensor, saved: Tensor, quant_step: Tensor | float = 0.0) -> bool:
    """Compare within tolerance. `actual` may have more rows, because vLLM pads the vocabulary."""
    saved = saved.float()
    error = (actual.cpu()[: len(saved)].float() - saved).abs()
    return bool((error <= saved.abs() * _RELATIVE + _ABSOLUTE + quant_step).all())
