"""The operators that the simulator knows: the limits and the arithmetic of each."""

from functools import cache
from importlib import import_module
from pkgutil import iter_modules

from torch._ops import OpOverload

from vllm_cann.simulator.operators import aten
from vllm_cann.simulator.operators.base import OPERATORS, Call, Collective, Operator, Results

__all__ = ["Call", "Collective", "Operator", "Results", "operator_for"]

for _module in iter_modules(__path__):  # each registers its operators
    import_module(f"{__name__}.{_module.name}")


@cache
def operator_for(op: OpOverload) -> Operator | None:
    return OPERATORS.get(op._schema.name) or aten.model_of(op)
