"""Binds an operator's arguments ahead of time, for a call that each step repeats in each layer.

torch matches Python arguments against the operator's schema in every call. Fused infer attention
has 42 parameters, so that takes longer than the rest of the call. TorchScript matches them once.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

_NUMBERS = {"int": int, "float": float}
_LONG_LIST = 16  # from this length on, converting a list once is faster than in each call


def bind(call: partial[object], changing: str) -> Callable[[object], object]:
    """Turn a call with keyword arguments into a function of `changing`, a list of integers."""
    tensors = []
    lists = []

    def expression(value: Any) -> str:
        if isinstance(value, Tensor):
            tensors.append(value)
            return f"tensors[{len(tensors) - 1}]"
        if not isinstance(value, list):
            return repr(value)
        if isinstance(value[0], Tensor):
            return f"[{', '.join(map(expression, value))}]"
        lists.append(torch._C.ScriptList(value))
        return f"list_{len(lists) - 1}"

    schema = call.func._schema  # type: ignore[attr-defined]
    types = {argument.name: str(argument.type) for argument in schema.arguments}
    keywords = []
    for key, value in call.keywords.items():
        # Unlike a call from Python, TorchScript takes no int for a float, and no NumPy number.
        exact = _NUMBERS[types[key]](value) if types[key] in _NUMBERS else value
        keywords.append(f"{key}={expression(exact)}")
    operator = schema.name.replace("::", ".")
    parameters = "".join(f"list_{at}: List[int], " for at in range(len(lists)))
    source = (
        f"def call(tensors: List[Tensor], {parameters}changing: List[int]):\n"
        f"    return torch.ops.{operator}({', '.join(keywords)}, {changing}=changing)\n"
    )
    return partial(_compiled(source), torch._C.ScriptList(tensors), *lists)


def shared_list(values: list[int]) -> object:
    """The list in the form that is fastest to pass to many calls."""
    return torch._C.ScriptList(values) if len(values) >= _LONG_LIST else values


@cache
def _compiled(source: str) -> Callable[..., object]:
    function: Callable[..., object] = torch.jit.CompilationUnit(source).call
    return function
