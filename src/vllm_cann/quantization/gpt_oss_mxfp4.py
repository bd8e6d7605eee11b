"""gpt-oss's checkpoints, in which only the experts are quantized, to MXFP4."""

from typing import Any

import torch

from vllm_cann.errors import LaunchError
from vllm_cann.model_loader.checkpoint import Checkpoint
from vllm_cann.ops import GROUP
from vllm_cann.quantization.config import CannQuantConfig, Tensors
from vllm_cann.quantization.scheme import SCALES, WEIGHT, Scheme
from vllm_cann.quantization.unpacking import MXFP4, nibbles, read_mx_scales, read_shaped


class GptOssMxfp4Config(CannQuantConfig):
    """A projection of all experts is stored as two tensors, of `_blocks` and of `_scales`."""

    name = "gpt_oss_mxfp4"

    def __init__(self, config: dict[str, Any] | None = None) -> None:
        super().__init__()
        if config is None:
            raise LaunchError(
                f"--quantization {self.name} is for gpt-oss's MXFP4 checkpoints, and config.json "
                "has no quantization_config. Remove the flag."
            )

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "GptOssMxfp4Config":
        return cls(config)

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> Any:
        names = "mxfp4", cls.name
        is_ours = hf_quant_cfg.get("quant_method") in names and user_quant in (None, *names)
        return cls.name if is_ours and getattr(hf_config, "model_type", "") == "gpt_oss" else None

    def schemes(self) -> set[Scheme]:
        return {MXFP4}

    def scheme_of(self, module: str) -> Scheme | None:
        return MXFP4 if ".experts." in module else None

    def tensors(self, checkpoint: Checkpoint) -> Tensors:
        for name in checkpoint:
            if name.endswith("_proj_blocks"):
                yield from self._experts(checkpoint, name.removesuffix("_blocks"))
            elif name.endswith("_proj_scales"):
                checkpoint.require([name.removesuffix("scales") + "blocks"])
            else:
                yield name, checkpoint.read(name)

    def _experts(self, checkpoint: Checkpoint, stack: str) -> Tensors:
        """Each expert as a layer of its own, so that only one at a time takes a byte a weight."""
        name = f"{stack}_blocks"
        blocks = read_shaped(checkpoint, name, torch.uint8, [None, None, None, GROUP // 2])
        experts, outputs, groups, _ = blocks.shape
        scales = read_mx_scales(checkpoint, f"{stack}_scales", [experts, outputs, groups * GROUP])
        checkpoint.last_read = name
        parent, _, projection = stack.rpartition(".")
        for expert in sorted({*range(experts)} - self.skipped_experts):
            layer = [(WEIGHT, nibbles(blocks[expert].flatten(1))), (SCALES, scales[expert])]
            module = f"{parent}.{expert}.{projection}"
            yield from self.as_served(checkpoint, module, MXFP4, iter(layer))
