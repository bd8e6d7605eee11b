"""ATB's accumulating matmul, which vllm-ascend calls once to warm the library up."""

import torch

from vllm_cann.hardware import Chip
from vllm_cann.simulator.chips import A2_A3
from vllm_cann.simulator.errors import Source
from vllm_cann.simulator.operators.base import Call, Operator, Results
from vllm_cann.simulator.operators.limits import (
    HALF_FLOATS,
    require_ndim,
    require_one_type,
    require_shape,
)


class MatmulAdd(
    Operator, name="atb::_npu_matmul_add_fp32", chips=A2_A3.known_from(Source.PRACTICE)
):
    """C += x.T @ weight."""

    overwrites = ("C",)

    def check(self, call: Call, chip: Chip) -> None:
        require_one_type(call, ("x", "weight"), HALF_FLOATS, Source.ASSUMED)
        require_one_type(call, ("C",), (torch.float32,), Source.WHEEL)
        require_ndim(call, "x", 2, Source.ASSUMED)
        columns = call.weight.shape[-1]
        require_shape(call, "weight", (len(call.x), columns), Source.WHEEL)
        require_shape(call, "C", (call.x.shape[1], columns), Source.WHEEL)

    def compute(self, call: Call, chip: Chip) -> Results:
        call.C.addmm_(call.x.T.float(), call.weight.float())
        return None
