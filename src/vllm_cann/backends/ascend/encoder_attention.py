"""Bidirectional attention, for text encoders and vision encoders."""

from collections.abc import Iterator

import numpy as np
import torch
import torch_npu
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from vllm_cann.backends.ascend import formats
from vllm_cann.hardware import Chip
from vllm_cann.ops import AttentionOptions, UnsupportedError

Starts = NDArray[np.int32]


def check(chip: Chip, head_size: int, dtype: torch.dtype) -> None:
    if head_size > chip.largest_head or str(dtype).removeprefix("torch.") not in chip.dtypes:
        raise UnsupportedError(f"the {chip} has no attention for {dtype} heads of size {head_size}")


def attend(
    chip: Chip, x: list[Tensor], starts: Starts, options: AttentionOptions, mask: Tensor | None
) -> Tensor:
    """Attend within each span of `x`, the query, key and value. A window needs `mask`."""
    size = x[0].shape[2]
    # Pad the activations, so that the weights keep the shapes of a checkpoint or trainer.
    padding = 128 - size if 64 < size < 128 else -size % formats.TILE
    x = [pad(part, (0, padding)) if padding else part.contiguous() for part in x]
    out = torch.empty_like(x[0])
    for run in _runs(chip, starts):
        query, key, value, target = (part[int(run[0]) : int(run[-1])] for part in (*x, out))
        heads = query.shape[1]
        kv_heads = key.shape[1]
        if chip.attention == "atb":
            lengths = torch.from_numpy(np.diff(run))
            torch_npu._npu_flash_attention_unpad(
                query, key, value, lengths, options.scale, heads, kv_heads, target
            )
            continue
        ends = (run[1:] - run[0]).tolist()
        band = {}
        if options.window:
            reach = options.window - 1
            band = {"atten_mask": mask, "sparse_mode": 4, "pre_tokens": reach, "next_tokens": reach}
        torch.ops.npu.npu_fused_infer_attention_score.out(
            query,
            key,
            value,
            input_layout="TND",
            actual_seq_lengths=ends,
            actual_seq_lengths_kv=ends,
            num_heads=heads,
            num_key_value_heads=kv_heads,
            scale=options.scale,
            out=[target, out.new_empty(1, dtype=torch.float32)],
            **band,
        )
    return out[..., :size]


def _runs(chip: Chip, starts: Starts) -> Iterator[Starts]:
    """Group the spans into as few calls as the chip allows. A large image has thousands."""
    starts = np.unique(starts)
    while len(starts) > 1:
        fitting = np.searchsorted(starts, starts[0] + (chip.most_tokens or starts[-1]), "right") - 1
        count = max(1, min(int(fitting), chip.most_requests))
        yield starts[: count + 1]
        starts = starts[count:]
