"""Lowering to CPU kernels the plain torch calls that models make between layers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from vllm_cann.backends.cpu import calls
from vllm_cann.backends.cpu.library import FLOAT_TYPES, INTEGER_TYPES, Argument, Call, typed

_BITWISE = "bitwise_and", "bitwise_or", "lshift", "rshift"
# As numbered in csrc/cpu/elementwise.cpp.
_OPERATIONS = (
    *("copy", "add", "sub", "mul", "div", "pow", "neg", "relu"),
    *("sigmoid", "silu", "tanh", "gelu", "gelu_tanh", "cos", "sin", "rsqrt"),
    *_BITWISE,
)
_DIMENSIONS = 4

Operand = Tensor | float


def lower(op: OpOverload, args: Any, kwargs: dict[str, Any], out: Any) -> list[Call] | None:
    """The kernel calls that write the result of `op` to `out`, or None if no kernel fits."""
    if op.namespace != "aten":
        return None
    name = op.overloadpacket.__name__.strip("_")
    lowered: list[Call | None]
    match name, args:
        case ("to_copy" | "clone", (source, *_)) | ("copy" | "fill", (_, source, *_)):
            lowered = [_elementwise("copy", out, source)]
        case "cat", (parts, *rest):
            lowered = _concatenate(out, parts, *rest)
        case "stack", (parts, *rest):
            targets = out.unbind(*rest)
            lowered = [_elementwise("copy", *pair) for pair in zip(targets, parts, strict=True)]
        case "gelu", (x,) if kwargs.get("approximate") == "tanh":
            lowered = [_elementwise("gelu_tanh", out, x)]
        case "bmm", (column, row) if column.shape[2] == 1:  # transformers' rope angles
            lowered = [_elementwise("mul", out, column, row)]
        case "embedding", (table, ids, *_) if _is_dense(table) and _is_dense(ids, (torch.int64,)):
            lowered = [calls.gather_rows(out, table, ids, is_packed=False)]
        case "native_layer_norm", (x, (_,), weight, bias, epsilon) if all(
            tensor is None or _is_dense(tensor) for tensor in (x, weight, bias)
        ):
            # It also returns the mean and the deviation, which only gradients use.
            lowered = [calls.norm(out[0], x, weight, epsilon, bias=bias, centred=True)]
        case "mean", (x, [axis], *_) if _is_dense(x) and axis in (-1, x.dim() - 1):
            lowered = [Call("mean", (*typed(out), *typed(x), out.numel(), x.shape[-1]))]
        case _ if name in _OPERATIONS and len(args) <= 2 and _has_no_options(kwargs):
            lowered = [_elementwise(name, out, *args)]
        case _:
            return None
    return None if any(call is None for call in lowered) else [call for call in lowered if call]


def _is_dense(x: Tensor, dtypes: tuple[torch.dtype, ...] = FLOAT_TYPES) -> bool:
    return x.is_contiguous() and x.dtype in dtypes


def _has_no_options(kwargs: dict[str, Any]) -> bool:
    defaults = {"alpha": 1, "approximate": "none"}
    return all(value == defaults.get(option) for option, value in kwargs.items())


def _concatenate(out: Tensor, parts: Sequence[Tensor], dim: int = 0) -> list[Call | None]:
    parts = [part for part in parts if part.numel()]
    targets = out.split([part.shape[dim] for part in parts], dim)
    return [_elementwise("copy", *pair) for pair in zip(targets, parts, strict=False)]


def _elementwise(operation: str, out: Tensor, a: Operand, b: Operand = 0) -> Call | None:
    operands = out, a, b
    dtypes = {x.dtype for x in operands if isinstance(x, Tensor)}
    if out.dtype in INTEGER_TYPES:
        small = all(isinstance(x, Tensor) or abs(x) < 2**53 for x in operands)
        fits = operation in ("copy", "add", *_BITWISE) and dtypes <= set(INTEGER_TYPES) and small
    else:
        fits = dtypes <= set(FLOAT_TYPES + INTEGER_TYPES)
    if not fits or (layout := _merge_dimensions(out.shape, operands)) is None:
        return None
    sizes, *strides = zip(*layout, strict=True)
    arguments: list[Argument] = [_OPERATIONS.index(operation), *sizes]
    for x, steps in zip(operands, strides, strict=True):
        arguments += (*typed(x), 0.0) if isinstance(x, Tensor) else (*typed(None), float(x))
        arguments += steps
    return Call("elementwise", tuple(arguments))


def _merge_dimensions(shape: torch.Size, operands: Sequence[Operand]) -> list[list[int]] | None:
    """Exactly `_DIMENSIONS` rows of [size, each operand's stride], or None if more are needed."""
    strides = [
        x.expand(shape).stride() if isinstance(x, Tensor) else (0,) * len(shape) for x in operands
    ]
    merged: list[list[int]] = []
    for size, *steps in zip(shape, *strides, strict=True):
        if size == 1:
            continue
        # The last dimension is a thread's unit of work, so merging must not make it huge.
        joins = merged and merged[-1][1:] == [size * step for step in steps]
        if joins and (len(merged) > 1 or merged[-1][0] * size <= 4096):
            size *= merged.pop()[0]
        merged.append([size, *steps])
    padding = _DIMENSIONS - len(merged)
    return [[1, *(0 for _ in operands)]] * padding + merged if padding >= 0 else None
