"""SwiGLU that is fused with the quantization of its result."""

from vllm_cann.hardware import Chip
from vllm_cann.simulator.chips import A2_A3
from vllm_cann.simulator.errors import Source, require
from vllm_cann.simulator.operators.base import Call, Operator, Results
from vllm_cann.simulator.operators.limits import (
    HALF_FLOATS,
    refuse_unmodelled,
    require_ndim,
    require_one_type,
)
from vllm_cann.simulator.operators.quantizing import quantize_rows

_BUFFER_BYTES = 192 * 2**10
_VECTOR_CORES = 40


class DequantSwigluQuant(Operator, name="npu::npu_dequant_swiglu_quant", chips=A2_A3):
    """The form for 16-bit input without groups, with a scale for each row of the result."""

    def check(self, call: Call, chip: Chip) -> None:
        unmodelled = "weight_scale activation_scale bias quant_scale quant_offset group_index"
        unmodelled += " dst_type round_mode activate_dim"
        refuse_unmodelled(call, dict.fromkeys(unmodelled.split()))
        refuse_unmodelled(call, {"quant_mode": 1, "swiglu_mode": 0})
        require_one_type(call, ("x",), HALF_FLOATS, Source.DOCS)
        require_ndim(call, "x", 2, Source.DOCS)
        rows, columns = call.x.shape
        require(columns % 2 == 0, "x must have an even number of columns", Source.DOCS)
        require(
            10 * columns * call.x.itemsize + 4 * rows / _VECTOR_CORES < _BUFFER_BYTES,
            "ten rows of x and one core's scales must take less than 192 KiB",
            Source.CANN,
        )

    def compute(self, call: Call, chip: Chip) -> Results:
        left, right = call.x.float().chunk(2, 1)
        gate, up = (left, right) if call.activate_left else (right, left)
        return quantize_rows(gate * gate.sigmoid() * up)
