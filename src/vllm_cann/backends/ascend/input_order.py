"""Gathering activations for weights whose columns are not in the order of the inputs."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from vllm_cann.ops.quant import QuantizedWeight


@dataclass(frozen=True)
class InputOrder:
    """The `input_order` of a weight, or of each expert."""

    indices: Tensor  # [matrices, columns], into the inputs after `padding` zeros
    padding: int

    @classmethod
    def of(cls, weights: Sequence[QuantizedWeight], device: torch.device) -> "InputOrder | None":
        if not (orders := [w.input_order for w in weights if w.input_order is not None]):
            return None
        padding = int(len(orders[0]) > weights[0].inputs)
        return cls((torch.stack(orders).long() + padding).to(device), padding)

    def apply(self, x: Tensor) -> Tensor:
        return self._padded(x).index_select(1, self.indices[0])

    def apply_by_expert(self, rows: Tensor, counts: Tensor) -> Tensor:
        """For rows that are sorted by expert. Any beyond the counts get the last one's order."""
        ends = counts.cumsum(0, dtype=torch.int32)[:-1]  # in int64 it would run on the AI CPU
        numbers = torch.arange(len(rows), dtype=torch.int32, device=rows.device)
        experts = (numbers[:, None] >= ends).sum(1, dtype=torch.int32)
        return self._padded(rows).gather(1, self.indices.index_select(0, experts))

    def _padded(self, x: Tensor) -> Tensor:
        return pad(x, (self.padding, 0)) if self.padding else x
