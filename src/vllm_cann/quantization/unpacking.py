"""Reading weights that are stored several to a word, and the scales of their groups."""

from collections.abc import Sequence

import torch
from torch import Tensor

from vllm_cann.model_loader.checkpoint import Checkpoint
from vllm_cann.ops import GROUP
from vllm_cann.quantization.config import Tensors
from vllm_cann.quantization.scheme import BIAS, GROUPS, SCALES, WEIGHT, Scheme

# Activations are never rounded to MX types, whatever a checkpoint asks for.
MXFP4 = Scheme("MXFP4", "fp4_e2m1", None, group_size=GROUP)
MXFP8 = Scheme("MXFP8", "fp8_e4m3", None, group_size=GROUP)


def read_shaped(
    checkpoint: Checkpoint, name: str, dtype: torch.dtype, shape: Sequence[int | None]
) -> Tensor:
    """A tensor of this type and shape. A size of None may be any but 0."""
    tensor = checkpoint.read(name)
    sizes = zip(shape, tensor.shape, strict=False)
    fits = tensor.dim() == len(shape) and all(wanted in (None, size) for wanted, size in sizes)
    if tensor.dtype != dtype or not fits or not tensor.numel():
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise checkpoint.error(
            name, f"is {tensor.dtype} {list(tensor.shape)}, where {dtype} [{wanted}] belongs"
        )
    return tensor


def nibbles(words: Tensor) -> Tensor:
    """The unsigned 4-bit fields along the last dimension, the lowest first, as int8."""
    octets = words.flatten().view(torch.uint8)
    return torch.stack([octets & 15, octets >> 4], 1).view(torch.int8).view(*words.shape[:-1], -1)


def signed_fields(words: Tensor, bits: int) -> Tensor:
    """The 4-bit or 8-bit fields along the last dimension, less half their range, as int8."""
    if bits == 4:
        return nibbles(words).sub_(8)
    return (words.flatten().view(torch.int8) ^ -128).view(*words.shape[:-1], -1)


def read_groups(checkpoint: Checkpoint, name: str, scheme: Scheme, weight: Tensor) -> Tensors:
    """The group of each input, if the scheme scatters them. Otherwise they must be in order."""
    inputs = weight.shape[1]
    if not (scheme.is_scattered or name in checkpoint):
        return
    groups = checkpoint.read_numbers(name, inputs)[:, 0].int()
    if scheme.is_scattered:
        if groups.min() < 0 or groups.max() >= scheme.groups(inputs):
            raise checkpoint.error(name, f"names groups outside 0 to {scheme.groups(inputs) - 1}")
        yield GROUPS, groups.expand(weight.shape)
    elif not groups.equal(torch.arange(inputs, device="cpu") // (scheme.group_size or inputs)):
        raise checkpoint.error(
            name,
            "does not put consecutive inputs in each group",
            "Check the group_size, and desc_act or actorder, in config.json.",
        )


def read_bias(checkpoint: Checkpoint, module: str, outputs: int) -> Tensors:
    """The layer's bias, if it has one. AutoGPTQ writes zeros even for experts, which take none."""
    if (name := f"{module}.bias") in checkpoint:
        bias = checkpoint.read_numbers(name, outputs)
        if ".experts." not in module or bias.any():
            yield BIAS, bias


def read_mx_scales(checkpoint: Checkpoint, name: str, shape: Sequence[int]) -> Tensor:
    """The float32 scales of a weight of this shape, from their exponents."""
    *rows, inputs = shape
    exponents = read_shaped(checkpoint, name, torch.uint8, [*rows, MXFP4.groups(inputs)])
    if exponents.max() == 255:
        raise checkpoint.error(name, "holds values that are not finite")
    return exponents.view(torch.float8_e8m0fnu).float()


def mx_layer(checkpoint: Checkpoint, module: str, scheme: Scheme, leaf: str) -> Tensors:
    """An MXFP4 or MXFP8 layer, as both compressed-tensors and ModelSlim store it."""
    name = f"{module}.{leaf}"
    if scheme.bits == 4:
        weight = nibbles(read_shaped(checkpoint, name, torch.uint8, [None, None]))
    else:
        weight = read_shaped(checkpoint, name, torch.float8_e4m3fn, [None, None])
        if (weight.view(torch.uint8) & 127).max() == 127:
            raise checkpoint.error(name, "holds values that are not finite")
    yield WEIGHT, weight
    yield from read_bias(checkpoint, module, len(weight))
    yield SCALES, read_mx_scales(checkpoint, f"{module}.weight_scale", weight.shape)
