"""Qwen2.5-VL, with video frames at the same M-RoPE positions as in training.

vLLM rounds the seconds between frames to the model's dtype. In bfloat16 that shifts the positions
of frames, and of all the text after them, even in a short clip.
"""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor
from transformers import BatchFeature
from vllm.exceptions import VLLMValidationError
from vllm.model_executor.models import qwen2_5_vl
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.multimodal.inputs import MultiModalFeatureSpec

_MAX_SECONDS = 1e9  # between frames, so that no position overflows


class Processor(qwen2_5_vl.Qwen2_5_VLMultiModalProcessor):
    def _call_hf_processor(
        self, hf_data: Mapping[str, object], hf_kwargs: Mapping[str, object]
    ) -> BatchFeature:
        processor = self.info.get_hf_processor(**hf_kwargs)
        options = {**hf_kwargs, "return_metadata": True}
        output = self.info.ctx.call_hf_processor(processor, hf_data, options)
        if videos := output.pop("video_metadata", None):
            frames = processor.video_processor.temporal_patch_size
            seconds = [frames / video.sampled_fps for video in videos]
            if not all(0 < gap < _MAX_SECONDS for gap in seconds):
                rates = ", ".join(f"{video.sampled_fps:g}" for video in videos)
                raise VLLMValidationError(
                    f"A video's fps must be finite and above {frames / _MAX_SECONDS:g}, "
                    f"and the request has {rates}.",
                    parameter="fps",
                )
            output["second_per_grid_ts"] = torch.tensor(seconds, dtype=torch.float32)
        return output


@MULTIMODAL_REGISTRY.register_processor(
    Processor,
    info=qwen2_5_vl.Qwen2_5_VLProcessingInfo,
    dummy_inputs=qwen2_5_vl.Qwen2_5_VLDummyInputsBuilder,
)
class Qwen2_5_VLForConditionalGeneration(qwen2_5_vl.Qwen2_5_VLForConditionalGeneration):
    def get_mrope_input_positions(
        self, input_tokens: list[int], mm_features: list[MultiModalFeatureSpec]
    ) -> tuple[Tensor, int]:
        """Compute positions with frame times multiplied in float32, as in training.

        In float64 some times fall just below an integer, and are truncated to the one before.
        """
        positions = np.tile(np.arange(len(input_tokens)), (3, 1))
        shift = 0
        for start, frames, height, width, interval in self.iter_mm_grid_thw(mm_features):
            grid = np.indices((frames, height, width)).reshape(3, -1)
            grid[0] = grid[0].astype(np.float32) * np.float32(interval)
            end = start + grid.shape[1]
            positions[:, start:end] = grid + start + shift
            # Text after an item starts one past the item's largest position on any axis.
            shift += int(grid.max()) + 1 - grid.shape[1]
            positions[:, end:] = np.arange(end, len(input_tokens)) + shift
        return torch.from_numpy(positions), shift
