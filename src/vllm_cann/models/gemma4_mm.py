"""Gemma 4 with images, whose vision tower attends on the back end.

The tower is transformers' own, which would build a mask of all pairs of patches.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from vllm.config import VllmConfig
from vllm.model_executor.models import gemma4_mm

from vllm_cann.device import current_backend
from vllm_cann.ops import AttentionOptions

_IMPLEMENTATION = "vllm_cann_patches"


class Gemma4ForConditionalGeneration(gemma4_mm.Gemma4ForConditionalGeneration):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        AttentionMaskInterface.register(_IMPLEMENTATION, _span_starts)
        AttentionInterface.register(_IMPLEMENTATION, _attend)
        for module in self.vision_tower.modules():  # none has a config if the tower is left out
            if config := vars(module).get("config"):
                config._attn_implementation = _IMPLEMENTATION

    def _normalize_pixel_values(self, pixel_values: Tensor, dtype: torch.dtype) -> Tensor:
        """Round pixels only once they are centred, as transformers does."""
        return super()._normalize_pixel_values(pixel_values, torch.float32)


def _span_starts(attention_mask: Tensor, **_: Any) -> Tensor:
    """In place of a mask: an image's patches are one span, and the padding after them another."""
    images, patches = attention_mask.shape
    firsts = np.arange(images) * patches
    ends = firsts + attention_mask.cpu().numpy().sum(1)
    return torch.from_numpy(np.unique([*firsts, *ends, images * patches]).astype(np.int32))


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, starts: Tensor, scaling: float, **_: Any
) -> tuple[Tensor, None]:
    """The inputs are [images, heads, patches, head size]. The result has patches before heads."""
    images, heads, patches, size = query.shape
    q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in (query, key, value))
    out = q.new_empty(q.shape)
    options = AttentionOptions(scaling, is_causal=False)
    current_backend().encoder_attention(q, k, v, starts.numpy(), options, out)
    return out.view(images, patches, heads, size), None
