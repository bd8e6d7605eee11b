"""The operators that the simulator knows: the limits and the arithmetic of each."""

from functools import cache

from torch._ops import OpOverload

from vllm_cann.simulator.operators import atb, aten, fused_attention, layers, sampling
from vllm_cann.simulator.operators.base import OPERATORS, Call, Operator, Results

__all__ = [
    "Call",
    "Operator",
    "Results",
    "atb",
    "fused_attention",
    "layers",
    "operator_for",
    "sampling",
]


@cache
def operator_for(op: OpOverload) -> Operator | None:
    return OPERATORS.get(op._schema.name) or aten.model_of(op)
