"""The shapes that CANN refuses in torch's own operators, and those that it runs on the AI CPU.

The rules are from each operator's `op_api/` folder in CANN 9.1.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from vllm_cann.hardware import Chip
from vllm_cann.simulator.errors import Source, require
from vllm_cann.simulator.operators.base import Call
from vllm_cann.simulator.operators.limits import FLOATS


def check(call: Call) -> None:
    axes = max((x.dim() for x in vars(call).values() if isinstance(x, Tensor)), default=0)
    require(axes <= 8, "a tensor may have at most 8 axes", Source.CANN)


def check_convolution(call: Call, chip: Chip) -> None:
    axes = call.weight.dim() - 2
    sizes = *call.input.shape, *call.weight.shape
    require(max(sizes) <= 1_000_000, "an axis may have at most 1,000,000 elements", Source.CANN)
    require(max(call.padding[-2:]) <= 255, "the padding may be at most 255", Source.CANN)
    if axes == 3:
        require(max(call.stride[-2:]) <= 63, "the stride may be at most 63", Source.CANN)
    if chip.name != "310p":
        return
    require(max(call.weight.shape[2:]) <= 255, "the kernel may be at most 255 wide", Source.CANN)
    require(
        axes == 1 or max(call.input.shape[-2:]) <= 4096,
        "the height and width may be at most 4,096",
        Source.CANN,
    )
    is_supported = axes < 3 or call.input.dtype == torch.float16
    require(is_supported, "this chip convolves three axes only in float16", Source.CANN)


def runs_on_ai_cpu(name: str, call: Call, chip: Chip) -> bool:
    return name in _RULES and _RULES[name](call, chip)


def is_written_on_ai_cpu(target: Tensor) -> bool:
    """Whether a copy into this view has too many kinds of gaps for the AI cores."""
    by_stride = sorted(range(target.dim()), key=target.stride, reverse=True)
    if target.is_contiguous() or _runs(target, by_stride) == [target.numel()]:  # a transpose
        return False
    runs = _runs(target, list(range(target.dim())))
    return len(runs) > (4 if runs[0] >= 32 else 2)


def _runs(tensor: Tensor, axes: list[int]) -> list[int]:
    """The sizes of the axes, innermost first, once those without a gap between them are merged."""
    runs = [1]
    expected = 1
    for axis in reversed(axes):
        size = tensor.shape[axis]
        if size == 1:
            continue
        if tensor.stride(axis) != expected:
            runs.append(1)
        runs[-1] *= size
        expected = tensor.stride(axis) * size
    return runs


def _given(call: Call) -> list[Tensor]:
    return [index for index in call.indices if index is not None]


def _is_irregular(call: Call) -> bool:
    """Whether the index tensors differ in shape, or have a whole axis between them."""
    axes = [axis for axis, index in enumerate(call.indices) if index is not None]
    return len({index.shape for index in _given(call)}) > 1 or axes[-1] - axes[0] >= len(axes)


def _index(call: Call, chip: Chip) -> bool:
    indices = _given(call)
    is_many = len(indices) == call.self.dim() and indices[0].numel() > 500_000
    return _is_irregular(call) or (chip.name == "310p" and is_many)


def _index_put(call: Call, chip: Chip) -> bool:
    is_310p = chip.name == "310p"
    if _is_irregular(call) or (is_310p and call.indices[0] is None):
        return True
    if not is_310p and call.self.dtype not in (torch.int64, torch.uint8):
        return False
    count = _given(call)[0].numel()
    row = math.prod(call.self.shape[len(call.indices) :])
    if count <= 100 and row <= 100:
        return bool(row > 70 or call.self.numel() > 5_400_000)
    if count > 20_000 and row <= 1024:
        return True
    adds_floats = call.accumulate and call.self.dtype in FLOATS
    return (count > 100 or row > 128) and not adds_floats


def _gather(call: Call, chip: Chip) -> bool:
    is_310p = chip.name == "310p"
    if not is_310p and call.self.dtype in (*FLOATS, torch.int32):
        return False
    if call.self.nbytes <= 3000 * 2**10 or call.index.numel() <= 2000:
        return False
    # A large gather needs its rows to fit the vector buffer, in groups that fill 32-byte blocks.
    width = call.index.shape[call.dim]
    per_block = 32 // min(call.self.itemsize, call.index.itemsize)
    rows = per_block // math.gcd(per_block, width)
    row_bytes = call.self.shape[call.dim] * call.self.itemsize
    buffer_bytes = (254 if is_310p else 190) * 2**10
    if rows == 1 and row_bytes <= buffer_bytes // 2:
        return False
    index_bytes = width * (call.self.itemsize + call.index.itemsize)
    return bool(rows * (row_bytes + index_bytes) >= buffer_bytes)


def _scatter(call: Call, chip: Chip) -> bool:
    if chip.name != "310p":
        return False
    is_by_rows = call.index.dim() == 2 and call.dim in (1, -1)
    return not (is_by_rows and len(call.index) >= 3 and call.self.shape[1] < 48_000)


_RULES: dict[str, Callable[[Call, Chip], bool]] = {
    "gather": _gather,
    "index": _index,
    "index_put": _index_put,
    "_index_put_impl": _index_put,
    "scatter": _scatter,
    "scatter_add": _scatter,
}
