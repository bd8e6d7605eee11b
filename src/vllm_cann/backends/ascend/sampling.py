"""Top-k, top-p and sampling, with a number of launches that does not grow with the batch."""

import torch
import torch_npu
from torch import Tensor

from vllm_cann.hardware import Chip
from vllm_cann.ops.counting import count_true


def top_k_top_p(chip: Chip, logits: Tensor, k: Tensor | None, p: Tensor | None) -> Tensor:
    if chip.operators.top_k_top_p:
        kept: Tensor = torch_npu.npu_top_k_top_p(logits, p, k)
        return kept
    rising = logits.sort().values
    if k is not None:
        floor = rising.gather(1, (logits.shape[1] - k[:, None]).long())
    if p is not None:
        if k is not None:
            rising.masked_fill_(rising < floor, -torch.inf)
        outside = rising.softmax(1).cumsum(1) <= 1 - p[:, None]
        first_kept = count_true(outside).clamp(max=logits.shape[1] - 1)
        floor = rising.gather(1, first_kept.long()[:, None])
    return logits.masked_fill_(logits < floor, -torch.inf)


def sample(logits: Tensor, draws: Tensor) -> Tensor:
    """Pick the first token at which the cumulative probability reaches the row's draw.

    vLLM's GPU method, which uses exponential noise, would cost a launch for each seeded request.
    """
    mass = logits.softmax(1).cumsum(1)
    return count_true(mass < mass[:, -1:] * draws[:, None])
