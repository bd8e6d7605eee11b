"""The arithmetic of attention, which the fused and the ATB operators share."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

UNLIMITED = 2**31 - 1
_QUERIES_AT_ONCE = 128  # bounds the size of a mask


class Band(NamedTuple):
    """The number of keys that a query sees before and after its own position.

    The last query is aligned with the last key.
    """

    before: int
    after: int


CAUSAL = Band(UNLIMITED, 0)
EVERYTHING = Band(UNLIMITED, UNLIMITED)


class RequestQKV(NamedTuple):
    """One request's query, key and value, each [tokens, heads, head size]."""

    query: Tensor
    key: Tensor
    value: Tensor


def attend(requests: Iterable[RequestQKV], scale: float, band: Band) -> tuple[Tensor, Tensor]:
    """The output [T, H, D] and the softmax's log-sum-exp [T, H, 1]. Both are NaN without keys."""
    outputs = []
    lses = []
    for query, key, value in requests:
        queries = query.shape[0]
        keys = key.shape[0]
        for row in range(0, queries, _QUERIES_AT_ONCE):
            part = RequestQKV(query[row : row + _QUERIES_AT_ONCE], key, value)
            output, lse = _attend_from(keys - queries + row, part, scale, band)
            outputs.append(output)
            lses.append(lse)
    return torch.cat(outputs), torch.cat(lses)


def _attend_from(
    position: int, request: RequestQKV, scale: float, band: Band
) -> tuple[Tensor, Tensor]:
    """Attention for consecutive queries, of which the first is at `position`."""
    query, key, value = request
    rows, heads, _ = query.shape
    if not len(key):
        undefined = query.new_full((rows, heads, value.shape[-1]), torch.nan, dtype=torch.float32)
        return undefined, undefined[..., :1]
    start = max(0, position - band.before)
    stop = min(key.shape[0], position + rows + band.after)
    mask = None  # a lone query sees exactly the keys from start to stop
    if rows > 1:
        ahead = torch.arange(start, stop) - torch.arange(position, position + rows)[:, None]
        mask = torch.where((ahead > band.after) | (ahead < -band.before), -torch.inf, 0).float()
    query, key, value = (
        part.float().contiguous().transpose(0, 1)[None]
        for part in (query, key[start:stop], value[start:stop])
    )
    # The kernel behind scaled_dot_product_attention, which also returns the log-sum-exp.
    output, lse = torch._scaled_dot_product_flash_attention_for_cpu(
        query, key, value, attn_mask=mask, scale=scale
    )
    return output[0].transpose(0, 1), lse.mT.reshape(rows, heads, 1)
