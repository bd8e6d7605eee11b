"""Binds an operator's arguments to names, checks common limits, and saves calls for later."""

from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from vllm_cann.hardware import Chip
from vllm_cann.simulator.errors import Source, require
from vllm_cann.simulator.formats import covers_nz_storage, is_nz
from vllm_cann.simulator.memory import alias, span_of
from vllm_cann.simulator.operators import Call, Operator, Results
from vllm_cann.simulator.streams import MemoryAccess


def bind(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    defaults = _defaults(op)
    return Call(**defaults | dict(zip(defaults, args, strict=False)) | kwargs)


def boxed(op: OpOverload, args: tuple[Any, ...]) -> list[Any]:
    """Wrap numbers in tensors where the schema takes a tensor, such as the 1 in `x + 1`."""
    return [
        torch.tensor(value, dtype=torch.result_type(*args[:2]), device="cpu")
        if is_tensor and isinstance(value, int | float)
        else value
        for value, is_tensor in zip(args, _takes_tensor(op), strict=False)
    ]


def check(operator: Operator, call: Call, chip: Chip) -> None:
    devices = set()
    for name, tensor in tensors(call):
        if name in operator.on_host:
            require(tensor.is_cpu, f"{name} must be on the host", Source.PRACTICE)
        elif not tensor.is_cpu:
            devices.add(tensor.device)
            _check_on_device(name, tensor, operator, chip)
        elif not operator.may_be_on_host(name, tensor):
            require(False, f"{name} must be on the device", Source.WHEEL)
    require(
        len(devices) <= 1 or operator.crosses_devices,
        "its tensors must be on one device",
        Source.WHEEL,
    )


def check_results(results: Any, chip: Chip) -> None:
    for result in _as_list(results):
        if isinstance(result, Tensor) and not result.is_cpu:
            _check_type("its result", result, chip)


def _check_type(name: str, tensor: Tensor, chip: Chip) -> None:
    has_type = tensor.dtype != torch.bfloat16 or "bfloat16" in chip.dtypes
    require(has_type, f"{name} is bfloat16, which this chip lacks", Source.DOCS)
    is_unsupported = tensor.dtype == torch.float64 or (
        tensor.is_floating_point() and tensor.itemsize == 1
    )
    require(
        not is_unsupported, f"{name} is {tensor.dtype}, which no chip here has", Source.PRACTICE
    )


def _check_on_device(name: str, tensor: Tensor, operator: Operator, chip: Chip) -> None:
    _check_type(name, tensor, chip)
    if is_nz(tensor):
        require(name in operator.in_nz, f"{name} must be ND, not NZ", Source.DOCS)
        # NZ memory is in logical order here, so refuse views that a real device would scramble.
        require(covers_nz_storage(tensor), f"{name} is a slice of an NZ tensor", Source.PRACTICE)


class QueuedCall:
    """A call in a stream or a graph: device addresses, and copies of the host's arguments."""

    def __init__(self, op: OpOverload, operator: Operator, call: Call, result: Any) -> None:
        self.accesses: list[MemoryAccess] = []
        names = {*written(op), *operator.overwrites}
        self.call = Call(**{n: self._snapshot(v, n in names) for n, v in vars(call).items()})
        self.outputs = self._snapshot(_as_list(result), writes=True)

    def store(self, results: Results) -> None:
        for output, value in zip(self.outputs, _as_list(results), strict=False):
            if isinstance(value, Tensor) and value.data_ptr() != output.data_ptr():
                output.copy_(value.reshape(output.shape))

    def _snapshot(self, value: Any, writes: bool) -> Any:
        if isinstance(value, list | tuple):
            return [self._snapshot(item, writes) for item in value]
        if isinstance(value, torch.device):
            return torch.device("cpu")
        if not isinstance(value, Tensor):
            return value
        if value.is_cpu:
            return value if writes else value.clone()
        if span := span_of(value):
            self.accesses.append(MemoryAccess(span, writes))
        return alias(value, span)


def _as_list(results: Any) -> list[Any]:
    if results is None:
        return []
    return list(results) if isinstance(results, list | tuple) else [results]


def tensors(call: Call) -> Iterator[tuple[str, Tensor]]:
    for name, value in vars(call).items():
        for item in value if isinstance(value, list | tuple) else (value,):
            if isinstance(item, Tensor):
                yield name, item


@cache
def _defaults(op: OpOverload) -> dict[str, Any]:
    return {argument.name: argument.default_value for argument in op._schema.arguments}


@cache
def _takes_tensor(op: OpOverload) -> list[bool]:
    return [isinstance(argument.type, torch.TensorType) for argument in op._schema.arguments]


@cache
def written(op: OpOverload) -> list[str]:
    return [a.name for a in op._schema.arguments if a.alias_info and a.alias_info.is_write]
