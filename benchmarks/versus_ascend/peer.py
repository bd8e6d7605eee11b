"""Stands in for what vllm-ascend needs beyond torch_npu. Call `prepare` before importing vLLM.

No limit of the simulator is waived here. Each Triton kernel counts as one launch, and Triton's
interpreter runs it in the order of its stream. vllm-ascend's compiled operators do not load, so it
takes its own fallbacks to stock operators.
"""

import math
import sys
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter

from vllm_cann.simulator import Simulator
from vllm_cann.simulator.device_work import DeviceWork
from vllm_cann.simulator.memory import alias, on_host, span_of
from vllm_cann.simulator.streams import Task

OPTIONS: dict[str, Any] = {
    "additional_config": {"enable_cpu_binding": False},
    "kernel_config": {"enable_jit_warmup": False},
}
_interpret = interpreter.InterpretedFunction.run


def prepare(simulator: Simulator) -> None:
    _interpret_triton_on(simulator)
    _hide_missing_modules()
    from vllm.model_executor.models import registry
    from vllm.platforms import current_platform

    registry._run_in_subprocess = lambda inspect: inspect()  # a child would lack the simulator
    current_platform.pre_register_and_update()
    _sample_one_token_when_hollow(simulator)


def _interpret_triton_on(simulator: Simulator) -> None:
    interpreter.InterpretedFunction.run = lambda *a, **k: _launch(simulator, *a, **k)
    # The kernels get aliases of device memory, so nothing has to be copied in or out.
    interpreter.GridExecutor._init_args_hst = lambda _, args, kwargs: (args, kwargs)
    interpreter.GridExecutor._restore_args_dev = lambda *_: None
    interpreter.InterpreterBuilder.binary_op = _binary_op
    # On Ascend, a block's size need not be a power of two.
    interpreter.TritonSemantic.arange = _arange
    tl.core.validate_block_shape = math.prod
    cores = {"num_aicore": 24, "num_vectorcore": 48}
    utils = SimpleNamespace(get_device_properties=lambda _: cores)
    triton.runtime.driver.set_active(SimpleNamespace(utils=utils))


def _launch(
    simulator: Simulator, kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any
) -> None:
    if warmup:
        return
    state = simulator._cann.state
    state.launches += not torch.npu.is_current_stream_capturing()
    if state.is_hollow:
        return
    for listener in simulator._dispatcher.on_work:
        listener(DeviceWork(kernel.__name__, 0, False, 0))
    # A dry run needs the kernels that compute indices. No measured step has penalties, and
    # interpreting their warm-up over a whole vocabulary takes a minute.
    has_floats = any(map(_is_float, (*args, *kwargs.values())))
    if simulator.runtime.is_dry and (has_floats or kernel.fn.__module__.endswith(".penalties")):
        return
    with on_host():
        args = tuple(map(_on_host, args))
        kwargs = {name: _on_host(value) for name, value in kwargs.items()}
    task = Task(kernel.__name__, partial(_run, kernel, grid, args, kwargs))
    with simulator.runtime.lock:
        simulator.runtime.submit(torch.npu.current_stream().npu_stream, task)


def _is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def _on_host(value: Any) -> Any:
    return alias(value, span_of(value)) if isinstance(value, torch.Tensor) else value


def _run(kernel: Any, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    with on_host(), np.errstate(all="ignore"):
        if kernel.__name__ == "_triton_rope":  # it uses Ascend's extensions of the language
            _rope(query=args[0], key=args[2], table=args[8], positions=args[10])
        else:
            _interpret(kernel, *args, grid=grid, warmup=False, **kwargs)


def _rope(query: Any, key: Any, table: Any, positions: Any) -> None:
    turns = torch.complex(*table[positions].float()[:, None].chunk(2, -1))
    for heads in query, key:
        turned = torch.complex(*heads.float().chunk(2, -1)) * turns
        heads.copy_(torch.cat([turned.real, turned.imag], -1))


def _binary_op(builder: Any, left: Any, right: Any, op: Any) -> Any:
    """The interpreter would give a comparison the type of its operands."""
    data = op(left.data, right.data)
    return interpreter.TensorHandle(data, tl.int1 if data.dtype == bool else left.dtype.scalar)


def _arange(semantic: Any, start: int, end: int, ret_ty: Any = None) -> Any:
    handle = interpreter.TensorHandle(np.arange(start, end, dtype=np.int32), tl.int32)
    return tl.tensor(handle, tl.block_type(tl.int32, [end - start]))


class _MissingModule(ModuleType):
    """A module that is imported, but whose functions these runs must not call."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return lambda *_, **__: sys.exit(f"{self.__name__}.{name} has no stand-in")


def _hide_missing_modules() -> None:
    for name in "insert_slice", "extract_slice", "get_element":
        setattr(tl, name, getattr(_MissingModule("triton.language"), name))
    for name in "fla_npu", "fla_npu.ops", "fla_npu.ops.ascendc", "acl", "acl.rt":
        sys.modules[name] = _MissingModule(name)
    sys.modules["torch_npu._inductor"] = ModuleType("torch_npu._inductor")
    sys.modules["vllm.cumem_allocator"] = None  # it links to CUDA


def _sample_one_token_when_hollow(simulator: Simulator) -> None:
    """A device that computes nothing reads as zeros, which would mean that nothing was sampled."""
    from vllm.v1.worker.gpu.async_utils import AsyncOutput

    get_output = AsyncOutput.get_output

    def with_one_token(output: Any) -> Any:
        is_hollow = simulator._cann.state.is_hollow
        if simulator.runtime.is_dry and not is_hollow:
            output.copy_event.synchronize()  # or the copy would overwrite the ones
        if simulator.runtime.is_dry or is_hollow:
            output.num_sampled_tokens_np.fill(1)
        return get_output(output)

    AsyncOutput.get_output = with_one_token
