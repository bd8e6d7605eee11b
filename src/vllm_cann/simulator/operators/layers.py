"""Norms, SwiGLU and rotary embeddings."""

import torch
from torch import Tensor

from vllm_cann.hardware import Chip
from vllm_cann.simulator.chips import A2_A3, A2_A3_310P
from vllm_cann.simulator.errors import Source, require
from vllm_cann.simulator.operators.base import Call, Operator, Results
from vllm_cann.simulator.operators.limits import (
    FLOATS,
    refuse_unmodelled,
    require_contiguous,
    require_ndim,
    require_one_type,
    require_shape,
)

_ROTARY_MUL_LAYOUTS = ("BNSD", "BSND", "SBND")


def vector_buffer_bytes(chip: Chip) -> int:
    return (256 if chip.name == "310p" else 192) * 2**10


def _check_norm_shapes(x: Tensor, gamma: Tensor) -> None:
    require(2 <= x.dim() <= 8, f"the input must have 2 to 8 dimensions, not {x.dim()}", Source.DOCS)
    # The documentation also asks for two dimensions in gamma, but its example has one.
    require(
        gamma.dim() > 0 and gamma.shape == x.shape[-gamma.dim() :],
        f"gamma {list(gamma.shape)} must match the last dimensions of the input {list(x.shape)}",
        Source.DOCS,
    )


def normalize(x: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    mean_square = x.square().mean(tuple(range(-gamma.dim(), 0)), keepdim=True)
    inverse_rms = (mean_square + epsilon).rsqrt()
    return x * inverse_rms * gamma.float(), inverse_rms


class RmsNorm(Operator, name="npu::npu_rms_norm", chips=A2_A3_310P):
    def check(self, call: Call, chip: Chip) -> None:
        require_one_type(call, ("input", "gamma"), FLOATS, Source.DOCS)
        _check_norm_shapes(call.input, call.gamma)
        require(call.epsilon >= 0, "epsilon must not be negative", Source.CANN)

    def compute(self, call: Call, chip: Chip) -> Results:
        return normalize(call.input.float(), call.gamma, call.epsilon)


class GemmaRmsNorm(RmsNorm, name="npu::npu_gemma_rms_norm", chips=A2_A3):
    def check(self, call: Call, chip: Chip) -> None:
        super().check(call, chip)
        require(call.input.numel(), "the input must not be empty", Source.DOCS)
        require_contiguous(call, ("input", "gamma"), Source.DOCS)

    def compute(self, call: Call, chip: Chip) -> Results:
        return normalize(call.input.float(), 1 + call.gamma.float(), call.epsilon)


class AddRmsNorm(Operator, name="npu::npu_add_rms_norm", chips=A2_A3_310P):
    def check(self, call: Call, chip: Chip) -> None:
        require_one_type(call, ("x1", "x2", "gamma"), FLOATS, Source.CANN)
        require_shape(call, "x2", call.x1.shape, Source.CANN)
        _check_norm_shapes(call.x1, call.gamma)

    def compute(self, call: Call, chip: Chip) -> Results:
        total = call.x1.float() + call.x2.float()
        return (*normalize(total, call.gamma, call.epsilon), total)


class SwiGlu(Operator, name="npu::npu_swiglu", chips=A2_A3_310P):
    """SwiGLU. torch_npu documents it for the A2 only, but CANN has it on every chip."""

    def check(self, call: Call, chip: Chip) -> None:
        x = call.input
        require_one_type(call, ("input",), FLOATS, Source.DOCS)
        require(1 <= x.dim() <= 8, "the input must have 1 to 8 dimensions", Source.DOCS)
        require(
            -x.dim() <= call.dim < x.dim() and x.shape[call.dim] % 2 == 0,
            f"dim {call.dim} must name a dimension of even size in {list(x.shape)}",
            Source.DOCS,
        )
        require(
            chip.name != "310p" or x.shape[call.dim :].numel() * x.itemsize % 128 == 0,
            f"each half of a row of {list(x.shape)} must be a multiple of 64 bytes",
            Source.CANN,
        )

    def compute(self, call: Call, chip: Chip) -> Results:
        gate, up = call.input.float().chunk(2, call.dim)
        activated: Tensor = gate * gate.sigmoid() * up
        return activated


class ClippedSwiglu(Operator, name="npu::npu_clipped_swiglu", chips=A2_A3):
    def check(self, call: Call, chip: Chip) -> None:
        refuse_unmodelled(call, {"group_index": None, "dim": -1})
        require_one_type(call, ("x",), FLOATS, Source.DOCS)
        require_contiguous(call, ("x",), Source.DOCS)
        require(call.x.dim() > 1, "x must have at least 2 dimensions", Source.DOCS)
        require(call.x.shape[-1] % 2 == 0, "the last dimension must be even", Source.DOCS)
        require(call.limit > 0, "limit must be positive", Source.CANN)

    def compute(self, call: Call, chip: Chip) -> Results:
        x = call.x.float()
        first, second = x.unflatten(-1, (-1, 2)).unbind(-1) if call.interleaved else x.chunk(2, -1)
        first = first.clamp(max=call.limit)
        second = second.clamp(-call.limit, call.limit)
        activated: Tensor = first * (call.alpha * first).sigmoid() * (second + call.bias)
        return activated


def rotate(x: Tensor, cos: Tensor, sin: Tensor, mode: str) -> Tensor:
    x = x.float()
    if mode == "half":
        first, second = x.chunk(2, -1)
        rotated = torch.cat((-second, first), -1)
    else:
        rotated = torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)
    return x * cos.float() + rotated * sin.float()


class ApplyRotaryPosEmb(Operator, name="npu::npu_apply_rotary_pos_emb", chips=A2_A3_310P):
    overwrites = ("query", "key")

    def check(self, call: Call, chip: Chip) -> None:
        require(call.layout in ("BSND", "TND"), "the layout must be BSND or TND", Source.DOCS)
        require(call.rotary_mode == "half", "rotary_mode must be half", Source.DOCS)
        require_one_type(call, ("query", "key", "cos", "sin"), FLOATS, Source.DOCS)
        for name in ("query", "key"):
            require_ndim(call, name, len(call.layout), Source.DOCS)
            require(getattr(call, name).numel(), f"{name} must not be empty", Source.DOCS)
        *tokens, _, head_size = call.query.shape
        require(
            head_size in (64, 128), f"the head size must be 64 or 128, not {head_size}", Source.DOCS
        )
        require_shape(call, "key", (*tokens, call.key.shape[-2], head_size), Source.DOCS)
        for name in ("cos", "sin"):
            require_shape(call, name, (*tokens, 1, head_size), Source.PRACTICE)
        # No source says that an in-place update reaches a strided view.
        require_contiguous(call, ("query", "key"), Source.ASSUMED)
        heads = call.query.shape[-2] + call.key.shape[-2]
        require(
            self._buffer_bytes(call, chip, heads) <= vector_buffer_bytes(chip),
            f"the {heads} query and key heads of a token must fit in a vector core's buffer",
            Source.CANN,
        )

    @staticmethod
    def _buffer_bytes(call: Call, chip: Chip, heads: int) -> int:
        """The kernel holds several copies of a token, and one more if a core has several tokens."""
        cores = 8 if chip.name == "310p" else 40  # in the smallest model
        has_spare_cores = call.query.shape[:-2].numel() <= cores
        token_copies, angle_copies = (4, 2) if has_spare_cores else (5, 4)
        itemsize = call.query.itemsize
        per_channel = token_copies * heads * itemsize + angle_copies * itemsize
        if call.query.dtype == torch.bfloat16:  # it is widened to float32, and so are the angles
            per_channel += token_copies * heads * itemsize + 8
        return int(per_channel * call.query.shape[-1])

    def compute(self, call: Call, chip: Chip) -> Results:
        for heads in (call.query, call.key):
            heads.copy_(rotate(heads, call.cos, call.sin, "half"))
        return call.query, call.key


class RotaryMul(Operator, name="npu::npu_rotary_mul", chips=A2_A3):
    """Rotary embedding with `jit_compile=False`, which is documented for the A2 and A3 only."""

    def check(self, call: Call, chip: Chip) -> None:
        refuse_unmodelled(call, {"rotate": None})
        mode = call.rotary_mode
        require(
            mode in ("half", "interleave"), "rotary_mode must be half or interleave", Source.DOCS
        )
        require_one_type(call, ("input", "r1", "r2"), FLOATS, Source.DOCS)
        require_ndim(call, "input", 4, Source.DOCS)
        head_size = call.input.shape[-1]
        require(
            head_size < 896 and head_size % 2 == 0,
            f"the head size must be even and below 896, not {head_size}",
            Source.DOCS,
        )
        require_shape(call, "r2", call.r1.shape, Source.DOCS)
        layouts = self._possible_layouts(call)
        require(
            layouts,
            f"r1 {list(call.r1.shape)} does not broadcast over {list(call.input.shape)} in a way "
            f"that {mode} mode supports",
            Source.DOCS,
        )
        require(
            any(
                (max(size["B"], size["N"]) if mode == "half" else size["B"] * size["N"]) < 1000
                for size in layouts
            ),
            "batch and heads must each be below 1000, and in interleave mode their product too",
            Source.DOCS,
        )

    @staticmethod
    def _possible_layouts(call: Call) -> list[dict[str, int]]:
        """The input's size by axis, for each layout that fits r1. The call names no layout."""
        axes_of_r1 = ("SD", "BSD", "BNSD") if call.rotary_mode == "half" else ("SD",)
        sizes = [dict(zip(axes, call.input.shape, strict=True)) for axes in _ROTARY_MUL_LAYOUTS]
        return [
            size
            for size in sizes
            for kept in axes_of_r1
            if call.r1.shape == tuple(n if axis in kept else 1 for axis, n in size.items())
        ]

    def check_values(self, call: Call, chip: Chip) -> None:
        require(
            (call.r1.abs() <= 1).all() and (call.r2.abs() <= 1).all(),
            "r1 and r2 must lie in [-1, 1]",
            Source.DOCS,
        )

    def compute(self, call: Call, chip: Chip) -> Results:
        return rotate(call.input, call.r1, call.r2, call.rotary_mode)
