"""Rotary embeddings, from cosines and sines that all layers of a step share."""

from typing import NamedTuple

import torch
import torch_npu
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from vllm_cann.hardware import Chip

_PAIRED_SIZES = 64, 128  # The rotary sizes at which one kernel rotates both the query and the key.
_RESERVED_BYTES = 4096  # of a vector core's buffer, for the angles and for CANN itself
_scaled_tables = WeakIdKeyDictionary()


class Angles(NamedTuple):
    """A step's cosines and sines, each [1, tokens, 1, rotary size].

    Each value is repeated for both elements of its pair. With `halves` a pair is split across the
    two halves of a head (NeoX style); otherwise it is interleaved.
    """

    cos: Tensor
    sin: Tensor
    halves: bool

    @classmethod
    def gather(
        cls,
        positions: Tensor,
        table: Tensor,
        halves: bool,
        dtype: torch.dtype,
        axes: Tensor | None = None,
    ) -> "Angles":
        tokens = positions.shape[-1]
        rows = _rows(positions, table, dtype, axes).transpose(0, 1)
        both = torch.stack((rows, rows), dim=2 if halves else 3)
        cos, sin = both.view(2, 1, tokens, 1, -1)
        return cls(cos, sin, halves)


def _rows(positions: Tensor, table: Tensor, dtype: torch.dtype, axes: Tensor | None) -> Tensor:
    """Each token's cosines and sines, as [tokens, 2, pairs]."""
    tokens = positions.shape[-1]
    rows = table.index_select(0, positions.flatten()).view(-1, tokens, 2, table.shape[1] // 2)
    if axes is not None:
        rows = rows.gather(0, axes.expand(1, tokens, 2, -1))
    return rows[0].to(dtype)


def lookup(
    positions: Tensor, table: Tensor, dtype: torch.dtype, axes: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The positions and the table for `npu_mrope`, which knows only a few patterns of axes."""
    if axes is None and table.dtype == dtype:
        return positions.long().contiguous(), table
    rows = _rows(positions, table, dtype, axes).flatten(1)
    return torch.arange(len(rows), device=rows.device), rows


def suits_mrope(chip: Chip, heads: int, head_size: int, size: int) -> bool:
    """Whether `npu_mrope` can rotate the start of each head, which saves cutting it out."""
    return (
        chip.operators.rotary_mul  # the same chips have both
        and size < head_size
        and size % 32 == head_size % 32 == 0
        and heads * (8 * size + head_size) * 4 <= chip.vector_buffer_bytes - _RESERVED_BYTES
    )


def _fits_paired(chip: Chip, query: Tensor, key: Tensor) -> bool:
    """The kernel buffers five copies of a token's heads, and widens bfloat16 to float32."""
    itemsize = 2 if query.dtype == torch.float16 else 4
    token_bytes = (query.shape[2] + key.shape[2]) * query.shape[3] * itemsize
    return 5 * token_bytes <= chip.vector_buffer_bytes - _RESERVED_BYTES


def rotate(
    chip: Chip, inputs: list[Tensor], head_size: int, table: Tensor, angles: Angles
) -> list[Tensor]:
    """Rotate the query, and the key if there is one."""
    size = angles.cos.shape[-1]
    heads = [x.view(1, len(x), -1, head_size) for x in inputs]
    parts = [(x if size == head_size else x[..., :size]).contiguous() for x in heads]
    if len(parts) == 2 and angles.halves and size in _PAIRED_SIZES and _fits_paired(chip, *parts):
        rotated = torch_npu.npu_apply_rotary_pos_emb(*parts, angles.cos, angles.sin)
    elif not chip.operators.rotary_mul or _exceeds_one(table):
        rotated = [_rotate_unfused(x, angles) for x in parts]
    else:
        mode = "half" if angles.halves else "interleave"
        rotated = [torch_npu.npu_rotary_mul(x, angles.cos, angles.sin, mode) for x in parts]
    if size < head_size:
        rotated = [
            torch.cat((new, x[..., size:]), -1) for new, x in zip(rotated, heads, strict=True)
        ]
    return [new.view(x.shape) for new, x in zip(rotated, inputs, strict=True)]


def _exceeds_one(table: Tensor) -> bool:
    """Whether the table has values above 1, as YaRN's does.

    `npu_rotary_mul` does not allow them.
    """
    if table not in _scaled_tables:
        _scaled_tables[table] = table.abs().amax().item() > 1
    return bool(_scaled_tables[table])


def _rotate_unfused(x: Tensor, angles: Angles) -> Tensor:
    axis = -2 if angles.halves else -1
    first, second = x.unflatten(-1, (2, -1) if angles.halves else (-1, 2)).unbind(axis)
    quarter_turn = torch.stack((-second, first), axis).flatten(-2)
    return torch.addcmul(x * angles.cos, quarter_turn, angles.sin)
