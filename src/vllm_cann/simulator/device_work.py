"""Works out what one call makes the device do, beyond the launch that the host sees."""

from typing import NamedTuple

from torch import Tensor
from torch._ops import OpOverload

from vllm_cann.hardware import Chip
from vllm_cann.simulator import arguments
from vllm_cann.simulator.formats import is_nz, is_transposed
from vllm_cann.simulator.operators import Call, Operator
from vllm_cann.simulator.operators.aten_shapes import is_written_on_ai_cpu

_LARGE_BYTES = 2**20


class DeviceWork(NamedTuple):
    name: str
    strided_copies: int  # of inputs before the kernel, and into outputs after it
    runs_on_ai_cpu: bool
    whole_copy_bytes: int


def work_of(op: OpOverload, operator: Operator, call: Call, chip: Chip) -> DeviceWork:
    written = {*arguments.written(op), *operator.overwrites}
    outputs = {argument.name for argument in op._schema.arguments if argument.is_out}
    copies = 0
    whole_bytes = operator.whole_copy_bytes(call, chip)
    on_ai_cpu = operator.runs_on_ai_cpu(call, chip)
    for name, tensor in arguments.tensors(call):
        if name in written and name not in operator.reads_strided and not tensor.is_cpu:
            on_ai_cpu |= is_written_on_ai_cpu(tensor)
        if not _is_copied(operator, call, name, tensor):
            continue
        is_updated = name in written and name not in outputs and name not in operator.only_writes
        copies += 2 if is_updated else 1
        if name in operator.uses_part_of or (is_updated and tensor.nbytes >= _LARGE_BYTES):
            whole_bytes += tensor.nbytes
    return DeviceWork(op._schema.name, copies, on_ai_cpu, whole_bytes)


def _is_copied(operator: Operator, call: Call, name: str, tensor: Tensor) -> bool:
    if tensor.is_cpu or tensor.is_contiguous() or is_nz(tensor):
        return False
    if operator.reads_transposed and is_transposed(tensor):
        return False
    return not operator.takes_strided(call, name)
