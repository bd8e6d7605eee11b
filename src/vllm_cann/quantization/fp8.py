"""FP8 checkpoints. No device here multiplies FP8, so their weights become floats as they load."""

from typing import Any

import torch
from torch import Tensor

from vllm_cann.errors import LaunchError
from vllm_cann.model_loader.checkpoint import Checkpoint
from vllm_cann.quantization.config import CannQuantConfig, Tensors
from vllm_cann.quantization.scheme import Scheme

Tile = tuple[int, int]  # the outputs and inputs that share a scale

_SCALES = "_scale_inv", "_scale"  # both multiply, whatever the first one's name says
# For rounding activations and the KV cache to FP8, which both stay floats.
_UNUSED = (".input_scale", ".q_scale", ".k_scale", ".v_scale", ".kv_scale", ".prob_scale")


class FloatCheckpointConfig(CannQuantConfig):
    """Its checkpoint is read as floats, whether it holds those or FP8."""

    def __init__(self, tile: Tile | None = None) -> None:
        super().__init__()
        self._tile = tile

    def tensors(self, checkpoint: Checkpoint) -> Tensors:
        return float_tensors(checkpoint, self._tile)

    def stands_alone(self, name: str, tensor: Tensor) -> bool:
        return is_plain_float(name, tensor)


class Fp8Config(FloatCheckpointConfig):
    name = "fp8"

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Fp8Config":
        return cls(tile_of(config))

    def schemes(self) -> set[Scheme]:
        return set()

    def scheme_of(self, module: str) -> None:
        return None


def tile_of(config: dict[str, Any]) -> Tile | None:
    """None where each tensor, or each of its outputs, has a scale."""
    match config.get("weight_block_size"):
        case None:
            return None
        case [int(outputs), int(inputs)] if outputs > 0 and inputs > 0:
            return outputs, inputs
        case other:
            raise LaunchError(
                f"The quantization_config for fp8 in config.json has the weight_block_size "
                f"{other}, where two positive whole numbers belong, such as [128, 128]."
            )


def float_tensors(checkpoint: Checkpoint, tile: Tile | None) -> Tensors:
    """Those of a float checkpoint, or of an FP8 one, whose scales may lie anywhere."""
    scales = []
    for name in checkpoint:
        if _is_scale(name):
            scales.append(name)
        elif name.endswith(_UNUSED):
            continue
        elif checkpoint.is_fp8(name):
            yield name, _widened(checkpoint, name, tile)
        else:
            yield name, _finite(checkpoint, name, checkpoint.read(name))
    for scale in scales:
        checkpoint.require([weight := scale.removesuffix("_inv").removesuffix("_scale")])
        if not checkpoint.is_fp8(weight):
            raise checkpoint.error(scale, f"belongs to {weight}, which is not FP8")


def is_plain_float(name: str, tensor: Tensor) -> bool:
    return tensor.itemsize > 1 and not _is_scale(name)


def _is_scale(name: str) -> bool:
    return name.endswith(("weight_scale", "_scale_inv"))


def _widened(checkpoint: Checkpoint, name: str, tile: Tile | None) -> Tensor:
    named = [name + suffix for suffix in (_SCALES if tile else _SCALES[::-1])]
    scale = next((one for one in named if one in checkpoint), named[0])
    scales, wide = checkpoint.read(scale), checkpoint.read(name).float()
    if not scales.is_floating_point():
        raise checkpoint.error(scale, f"is {scales.dtype}, where floats belong")
    if wide.dim() < 2:
        raise checkpoint.error(name, "is FP8, and no matrix")
    *stack, outputs, inputs = wide.shape
    rows, columns = tile or (1 if scales.numel() > 1 else outputs, inputs)
    wanted = [*stack, -(-outputs // rows), -(-inputs // columns)]  # edge tiles may be ragged
    if list(scales.shape) != wanted and (tile or scales.numel() != torch.Size(wanted).numel()):
        raise checkpoint.error(scale, f"has shape {list(scales.shape)}, where {wanted} belongs")
    scales = _finite(checkpoint, scale, scales.float().view(wanted))
    by_row = scales.repeat_interleave(rows, -2)[..., :outputs, :]
    for part, factors in zip(wide.split(columns, -1), by_row.split(1, -1), strict=True):
        part *= factors
    return _finite(checkpoint, name, wide)


def _finite(checkpoint: Checkpoint, name: str, tensor: Tensor) -> Tensor:
    is_weight = tensor.dim() > 1 and tensor.numel() and ("weight" in name or ".experts." in name)
    if is_weight and not torch.stack(tensor.aminmax()).isfinite().all():
        raise checkpoint.error(name, "holds values that are not finite")
    return tensor
