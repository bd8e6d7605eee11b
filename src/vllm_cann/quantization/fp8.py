"""FP8 checkpoints. No back end has an FP8 kernel, so weights are dequantized on load."""

from typing import Any

import torch
from torch import Tensor

from vllm_cann.errors import LaunchError
from vllm_cann.model_loader.checkpoint import Checkpoint
from vllm_cann.quantization.config import CannQuantConfig, Tensors
from vllm_cann.quantization.scheme import Scheme

Block = tuple[int, int]  # the outputs and inputs that share a scale

_SCALES = "_scale_inv", "_scale"  # both multiply, whatever the first one's name says
# The scales of FP8 activations and KV caches. Both are served in the model's dtype.
_UNUSED = (".input_scale", ".q_scale", ".k_scale", ".v_scale", ".kv_scale", ".prob_scale")


class FloatCheckpointConfig(CannQuantConfig):
    """A format whose tensors are read as floats, whether they are stored as floats or as FP8."""

    def __init__(self, block: Block | None = None) -> None:
        super().__init__()
        self._block = block

    def tensors(self, checkpoint: Checkpoint) -> Tensors:
        return float_tensors(checkpoint, self._block)

    def stands_alone(self, name: str, tensor: Tensor) -> bool:
        return is_plain_float(name, tensor)


class Fp8Config(FloatCheckpointConfig):
    """The FP8 format, served in the model's dtype."""

    name = "fp8"

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Fp8Config":
        return cls(block_of(config))

    def schemes(self) -> set[Scheme]:
        return set()

    def scheme_of(self, module: str) -> None:
        return None


def block_of(config: dict[str, Any]) -> Block | None:
    """The block that shares a scale, or None for scales per tensor or per channel."""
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


def float_tensors(checkpoint: Checkpoint, block: Block | None) -> Tensors:
    """The checkpoint's tensors as floats. An FP8 weight's scales may be in any file."""
    scales = []
    for name in checkpoint:
        if _is_scale(name):
            scales.append(name)
        elif name.endswith(_UNUSED):
            continue
        elif checkpoint.is_fp8(name):
            yield name, _dequantize(checkpoint, name, block)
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


def _dequantize(checkpoint: Checkpoint, name: str, block: Block | None) -> Tensor:
    named = [name + suffix for suffix in (_SCALES if block else _SCALES[::-1])]
    scale = next((one for one in named if one in checkpoint), named[0])
    scales = checkpoint.read(scale)
    matrix = checkpoint.read(name).float()
    if not scales.is_floating_point():
        raise checkpoint.error(scale, f"is {scales.dtype}, where floats belong")
    if matrix.dim() < 2:
        raise checkpoint.error(name, "is FP8, and no matrix")
    *stack, outputs, inputs = matrix.shape
    rows, columns = block or (1 if scales.numel() > 1 else outputs, inputs)
    wanted = [*stack, -(-outputs // rows), -(-inputs // columns)]  # edge blocks may be ragged
    if list(scales.shape) != wanted and (block or scales.numel() != torch.Size(wanted).numel()):
        raise checkpoint.error(scale, f"has shape {list(scales.shape)}, where {wanted} belongs")
    scales = _finite(checkpoint, scale, scales.float().view(wanted))
    by_row = scales.repeat_interleave(rows, -2)[..., :outputs, :]
    for part, factors in zip(matrix.split(columns, -1), by_row.split(1, -1), strict=True):
        part *= factors
    return _finite(checkpoint, name, matrix)


def _finite(checkpoint: Checkpoint, name: str, tensor: Tensor) -> Tensor:
    is_weight = tensor.dim() > 1 and tensor.numel() and ("weight" in name or ".experts." in name)
    if is_weight and not torch.stack(tensor.aminmax()).isfinite().all():
        raise checkpoint.error(name, "holds values that are not finite")
    return tensor
