"""The dtypes that CANN refuses in torch's own operators, and those that it runs on the AI CPU.

The lists are from each operator's `op_api/` folder in CANN 9.1. An operator without a row runs on
the AI cores in every dtype that torch allows. The A2 and A3 are alike in all of this.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from vllm_cann.hardware import Chip
from vllm_cann.simulator.errors import Source, require
from vllm_cann.simulator.operators.base import Call


class _Types(NamedTuple):
    """Space-separated dtypes. Those for the 310P are in addition to those for all chips."""

    ai_cpu: str = ""
    ai_cpu_on_310p: str = ""
    refused: str = ""
    refused_on_310p: str = ""


_BYTES = "int8 uint8"
_INTEGERS = f"int32 int64 {_BYTES}"
_ALL = f"float32 float16 bfloat16 bool {_INTEGERS}"
_ROWS = {
    "abs": _Types("int8", "int64"),
    "addcmul": _Types(f"int64 {_BYTES}", refused="bool"),
    "amax amin max min": _Types(ai_cpu_on_310p="int64 int8"),
    "max.dim min.dim": _Types(refused=f"int32 {_BYTES}"),
    "arange remainder": _Types(refused=f"bool {_BYTES}"),
    "argmax": _Types(_BYTES, "int32 int64", refused="bool"),
    "argmin": _Types(f"int32 {_BYTES}", "int64", refused="bool"),
    "bitwise_and bitwise_or": _Types(_BYTES, "int64"),
    "bitwise_not sort": _Types(_INTEGERS),
    "bucketize __lshift__ __rshift__": _Types(_ALL),
    "clamp clamp_max clamp_min": _Types(_BYTES, refused="bool"),
    "constant_pad_nd": _Types("int64 uint8", "int8 bool"),
    "cumsum": _Types(f"int64 {_BYTES}", refused="bool"),
    "erf exp": _Types(refused=f"int32 {_BYTES}"),
    "fill maximum minimum": _Types("uint8"),
    "floor_divide": _Types(ai_cpu_on_310p="int64"),
    "gather": _Types("bool"),
    "ge relu rsub": _Types(refused="bool"),
    "index_add": _Types(f"int64 bool {_BYTES}", "int32"),
    "index_copy": _Types(f"bool {_BYTES}", "int64"),
    "index_fill": _Types(refused=_BYTES, refused_on_310p=_ALL),
    "linspace": _Types(refused="bool", refused_on_310p="int64"),
    "masked_fill": _Types("int64", refused="uint8"),
    "neg": _Types(ai_cpu_on_310p="int64", refused="bool uint8"),
    "normal uniform": _Types(ai_cpu_on_310p=_ALL),
    "ones ones_like": _Types("int64", "bool"),
    "pow": _Types("int64"),
    "round": _Types("int64", refused=f"bool {_BYTES}"),
    "scatter scatter_add": _Types("int64 bool"),
    "sum": _Types(_BYTES, "int32"),
    "topk": _Types(_INTEGERS, refused="bool"),
    # Their pages rule out the 310P, and their source lists no dtypes for it.
    """_upsample_bicubic2d_aa _upsample_bilinear2d_aa upsample_linear1d grid_sampler_3d im2col
    adaptive_max_pool2d max_pool3d_with_indices cumprod logit nan_to_num scatter_reduce searchsorted
    sign take var_mean""": _Types(refused_on_310p=_ALL),
    "max_pool2d_with_indices": _Types(refused=f"bool {_INTEGERS}", refused_on_310p="float16"),
    """celu elu glu hardswish leaky_relu lerp log_sigmoid_forward mish _prelu_kernel avg_pool2d
    avg_pool3d adaptive_avg_pool2d _adaptive_avg_pool2d baddbmm mv upsample_bicubic2d
    upsample_bilinear2d upsample_trilinear3d""": _Types(refused=f"bool {_INTEGERS}"),
    "ceil": _Types(refused=f"bool {_INTEGERS}"),
    "erfc expm1": _Types(refused=f"int32 {_BYTES}"),
    "dot": _Types(refused="bool int64"),
}
_TYPES = {name: types for names, types in _ROWS.items() for name in names.split()}

# For each source dtype, the targets of a cast that runs on the AI CPU.
_CASTS = {"uint8": _Types("bool", "int8")} | {
    source: _Types(ai_cpu_on_310p=targets)
    for source, targets in {
        "float32": "int64 uint8",
        "float16": "int64",
        "int64": "float32 int8",
        "int8": "int64 uint8",
    }.items()
}
_FLOAT_FUNCTIONS = "cos div erf exp log log1p reciprocal rsqrt sigmoid sin sqrt tanh"


def check(name: str, call: Call, chip: Chip) -> None:
    types = _TYPES.get(name, _Types())
    if refused := f"{types.refused} {types.refused_on_310p * (chip.name == '310p')}".split():
        dtype = _name(_operand_type(name, call))
        require(dtype not in refused, f"this chip has no {name} for {dtype}", Source.CANN)


def runs_on_ai_cpu(name: str, call: Call, chip: Chip) -> bool:
    """Whether the kernel, or a cast that CANN puts before or after it, runs on the AI CPU."""
    if getattr(call, "rounding_mode", None) == "floor":
        name = "floor_divide"
    dtype = _operand_type(name, call)
    if dtype is None:
        return False
    if name in _FLOAT_FUNCTIONS.split() and not dtype.is_floating_point:
        dtype = torch.float32
    if name == "sum" and (call.self.dtype, dtype) == (torch.bool, torch.int64):
        return is_ai_cpu_cast(torch.float32, dtype, chip)  # booleans are summed as floats
    operands = [] if name.endswith("_like") else [getattr(call, n, None) for n in ("self", "other")]
    sources = [x.dtype for x in operands if isinstance(x, Tensor) and not x.is_cpu]
    is_cast_there = any(is_ai_cpu_cast(source, dtype, chip) for source in sources)
    return is_cast_there or _is_listed(_TYPES.get(name), dtype, chip)


def is_ai_cpu_cast(source: torch.dtype, target: torch.dtype, chip: Chip) -> bool:
    return _is_listed(_CASTS.get(_name(source)), target, chip)


def _is_listed(types: _Types | None, dtype: torch.dtype, chip: Chip) -> bool:
    if types is None:
        return False
    return _name(dtype) in f"{types.ai_cpu} {types.ai_cpu_on_310p * (chip.name == '310p')}".split()


def _operand_type(name: str, call: Call) -> torch.dtype | None:
    """The dtype that CANN casts the operands to. None if the call does not say."""
    first = getattr(call, "self", None)
    other = getattr(call, "other", getattr(call, "exponent", None))
    dtype: torch.dtype | None = getattr(call, "dtype", None)
    if dtype is not None:
        return dtype
    if isinstance(first, Tensor | int | float) and other is not None:
        dtype = torch.result_type(first, other)
        # CANN takes a Python integer as int64 here, and promotes the tensor to match.
        is_widened = name == "floor_divide" and getattr(other, "is_cpu", True)
        return torch.int64 if is_widened and not dtype.is_floating_point else dtype
    if hasattr(call, "out") and (name in ("sum", "cumsum") or first is None):
        first = call.out
    elif name in ("sum", "cumsum") and not call.self.is_floating_point():
        return torch.int64
    return first.dtype if isinstance(first, Tensor) else None


def _name(dtype: torch.dtype | None) -> str:
    return str(dtype).removeprefix("torch.")
