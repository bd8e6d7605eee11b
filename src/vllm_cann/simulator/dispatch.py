"""Wraps each of torch_npu's kernels in torch's dispatcher.

The real kernel checks its arguments, allocates its outputs and launches CANN kernels, which are
empty here. If there was a launch, the operator's arithmetic is queued on the launch's stream.
"""

import ctypes
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import _disable_current_modes

from vllm_cann.simulator import arguments, dry
from vllm_cann.simulator.cann import Cann
from vllm_cann.simulator.device_work import DeviceWork, work_of
from vllm_cann.simulator.errors import SimulatorError, Source, require
from vllm_cann.simulator.hccl import Hccl
from vllm_cann.simulator.links import Message
from vllm_cann.simulator.memory import on_host, span_of
from vllm_cann.simulator.operators import Call, Collective, Operator, operator_for
from vllm_cann.simulator.runtime import Runtime
from vllm_cann.simulator.streams import CollectiveTask, MemoryAccess, Task

_KEY = "PrivateUse1"
_NAMESPACES = "aten", "npu", "atb"
_ALLOCATORS = "aten::empty", "aten::empty_like", "aten::empty_strided", "npu::empty_with_format"
_INDEXING = "aten::index", "aten::index_put", "aten::index_put_", "aten::_index_put_impl_"
_READ_BACK = "aten::copy_", "aten::_to_copy", "aten::_local_scalar_dense"
_ITEM_BYTES = {0: 4, 1: 2, 2: 1, 3: 4, 4: 1, 6: 2, 9: 8, 27: 2}  # by aclDataType


@dataclass
class _Frame:
    """One call to a real kernel, which may call other operators."""

    stream: int | None = None  # the stream of this call's own launches


class _Frames(threading.local):
    current: _Frame | None = None


class Dispatcher:
    """The wrappers of torch_npu's kernels, which check each call and queue its arithmetic."""

    def __init__(self, cann: Cann, runtime: Runtime, hccl: Hccl) -> None:
        self._cann = cann
        self._runtime = runtime
        self._chip = runtime.chip
        self._libraries: list[torch.library.Library] = []
        self._hccl = hccl
        self._frames = _Frames()
        self.on_launch: list[Callable[[str], None]] = []
        self.on_work: list[Callable[[DeviceWork], None]] = []  # not called for task updates

    def attach(self) -> None:
        libraries = {name: torch.library.Library(name, "IMPL") for name in _NAMESPACES}
        self._libraries += libraries.values()
        for op in _overloads():
            kernel: Callable[..., Any]
            if op.has_kernel_for_dispatch_key(getattr(torch.DispatchKey, _KEY)):
                if op.is_view:
                    continue
                kernel = partial(self._call, op, torch.library.get_kernel(op, _KEY))
            elif _falls_back(op):
                kernel = partial(_refuse_fallback, op)
            else:
                continue
            libraries[op.namespace].impl(op, kernel, _KEY, with_keyset=True, allow_override=True)

    def detach(self) -> None:
        while self._libraries:
            self._libraries.pop()._destroy()

    def pad_row(
        self,
        stream: int,
        dtype_code: int,
        storage: int,
        offset: int,
        length: int,
        target_address: int,
        width: int,
    ) -> None:
        """Pad a row with zeros. ProcessGroupHCCL launches this kernel outside any operator."""
        if self._frames.current is not None:
            return
        self._cann.take_launch()
        itemsize = _ITEM_BYTES[dtype_code]
        source = range(storage + offset * itemsize, storage + (offset + length) * itemsize)
        target = range(target_address, target_address + width * itemsize)

        def run() -> None:
            ctypes.memset(target_address, 0, len(target))
            ctypes.memmove(target_address, source.start, len(source))

        with self._runtime.lock:
            self._runtime.submit(
                stream,
                Task("a pad", run, [MemoryAccess(source, False), MemoryAccess(target, True)]),
            )

    def _call(
        self, op: OpOverload, real_kernel: Any, keys: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        outer = self._frames.current
        take_launch = self._cann.take_launch
        if stream := take_launch():
            if outer is None:
                raise SimulatorError("A kernel was launched outside any known operator")
            outer.stream = stream
        if op is torch.ops.aten.nonzero.default:  # a real device also syncs for the size
            return args[0].cpu().nonzero().to(args[0].device)
        if op._schema.name in _INDEXING:
            args = (args[0], _masks_to_indices(args[1]), *args[2:])
        boxed = arguments.boxed(op, args)
        # This call processes the results of the outer operator's launch, so it is part of that
        # operator.
        if outer and outer.stream:
            return real_kernel.call_boxed(keys, *boxed, **kwargs)

        operator = operator_for(op)
        call = arguments.bind(op, args, kwargs)
        frame = self._frames.current = _Frame(stream=-1)  # checks may ask for a tensor's format
        self._cann.fault = None
        is_dry = self._runtime.is_dry
        thread = self._runtime.this_thread
        is_skipped = is_dry and not dry.is_bookkeeping(args, *kwargs.values())
        was_dropping_copies = self._runtime.drops_copies
        self._runtime.drops_copies = is_skipped
        try:
            if operator is not None:
                self._check(op, partial(arguments.check, operator, call, self._chip))
                if operator.chips:
                    self._check(op, partial(operator.chips.check, self._chip))
                self._check(op, partial(operator.check, call, self._chip))
                if isinstance(operator, Collective):
                    self._check(op, partial(self._check_group, operator, call))
                operator.save_host_state(call)
            frame.stream = None
            waits = thread.waits
            reads = thread.reads
            updates = self._cann.state.updated_launches
            result = real_kernel.call_boxed(keys, *boxed, **kwargs)
        except RuntimeError as error:  # torch_npu may report no more than an error code
            raise self._cann.fault or error from None
        finally:
            frame.stream = take_launch() or frame.stream
            self._frames.current = outer
            self._runtime.drops_copies = was_dropping_copies

        name = op._schema.name
        if operator is None and name not in _READ_BACK and thread.reads > reads:
            _refuse_fallback(op)
        if frame.stream is None:  # an allocation, a plain copy, or other operators in sequence
            if name in _ALLOCATORS and outer is None and (not is_dry or dry.has_integers(result)):
                self._poison(result)
            return result
        if operator is None:
            raise SimulatorError(
                f"The simulator does not know the operator {op}, though a card may have it. "
                "Model it in simulator/operators/."
            )
        self._check(op, partial(arguments.check_results, result, self._chip))
        for listener in self.on_launch:
            listener(name)
        if self.on_work and self._cann.state.updated_launches == updates:
            work = work_of(op, operator, call, self._chip)
            for work_listener in self.on_work:
                work_listener(work)
        with _disable_current_modes(), self._runtime.lock:
            if not (is_skipped or (is_dry and not dry.is_bookkeeping(result))):
                self._runtime.submit(frame.stream, self._task(op, operator, call, result))
            elif dry.has_integers(result):
                dry_run_results = partial(
                    self._run_dry, op, arguments.QueuedCall(op, operator, call, result)
                )
                self._runtime.submit(frame.stream, Task(name, partial(dry_run_results, operator)))
            if thread.waits > waits:  # the kernel synced after its launch
                self._runtime.finish_stream(frame.stream)
        return result

    def _check(self, op: OpOverload, check: Callable[[], None]) -> None:
        try:
            check()
        except SimulatorError as error:
            raise SimulatorError(f"{op} on the {self._chip}: {error}") from None

    def _check_group(self, operator: Collective, call: Call) -> None:
        group = operator.group(call)
        comm = self._hccl.by_name(group.name)
        require(
            group.rank in (None, comm.link.rank) and group.size == comm.link.size,
            f"the rank and world size must be the group's {comm.link.rank} and {comm.link.size}",
            Source.DOCS,
        )
        needed = operator.buffer_bytes(call, self._chip)
        require(
            needed <= len(comm.buffer) // 2,
            f"HCCL_BUFFSIZE must be {-(-needed // 2**20)} or more for this call",
            Source.DOCS,
        )
        comm.claim(for_mc2=operator.needs_own_group)

    def _task(
        self, op: OpOverload, operator: Operator, call: Call, result: Any
    ) -> Task | CollectiveTask:
        queued = arguments.QueuedCall(op, operator, call, result)
        if isinstance(operator, Collective):
            return self._collective_task(op, operator, queued)
        run = partial(self._run, op, operator, queued)
        if type(operator).blocks_used is Operator.blocks_used:
            return Task(op._schema.name, run, queued.accesses)
        return Task(op._schema.name, run, partial(self._block_accesses, op, operator, queued))

    def _block_accesses(
        self, op: OpOverload, operator: Operator, queued: arguments.QueuedCall
    ) -> list[MemoryAccess]:
        with self._running(op, queued):
            if (used := operator.blocks_used(queued.call, self._chip)) is None:
                return queued.accesses
            blocks = {*used[1].flatten().tolist()}
            parts = {}
        for tensor in filter(Tensor.is_contiguous, used[0]):
            span = span_of(tensor)
            size = tensor.stride(0) * tensor.itemsize
            parts[span] = tuple(span[at * size : (at + 1) * size] for at in blocks)
        return [access._replace(parts=parts.get(access.span)) for access in queued.accesses]

    def _run(self, op: OpOverload, operator: Operator, queued: arguments.QueuedCall) -> None:
        with self._running(op, queued):
            if op is torch.ops.aten.zero_.default and queued.call.self.is_contiguous():
                span = span_of(queued.call.self)
                self._runtime.memory.zero(span.start, len(span))  # a KV cache stays virtual
            else:
                operator.check_values(queued.call, self._chip)
                queued.store(operator.compute(queued.call, self._chip))

    def _run_dry(self, op: OpOverload, queued: arguments.QueuedCall, operator: Operator) -> None:
        with self._running(op, queued):
            for output in queued.outputs:
                if dry.is_integer(output) and output.is_contiguous():
                    self._runtime.memory.zero(output.data_ptr(), output.nbytes)
            queued.store(operator.dry_run_results(queued.call))

    def _collective_task(
        self, op: OpOverload, operator: Collective, queued: arguments.QueuedCall
    ) -> CollectiveTask:
        call = queued.call
        chip = self._chip
        comm = self._hccl.by_name(operator.group(call).name)
        signature = operator.signature(call, chip)

        def pack() -> tuple[dict[int, Message], int]:
            with self._running(op, queued):
                operator.check_values(call, chip)
                parts = dict(enumerate(operator.pack(call, chip)))
                sent = sum(rows.numel() for p, (_, rows) in parts.items() if p != comm.link.rank)
                messages = {
                    peer: Message(signature, signature, _serialize(*part))
                    for peer, part in parts.items()
                }
                return messages, sent

        def unpack(arrived: dict[int, bytes]) -> None:
            with self._running(op, queued):
                queued.store(operator.unpack(call, chip, [*map(_deserialize, arrived.values())]))

        # Writing the communicator's buffer makes calls on two streams race.
        accesses = [*queued.accesses, MemoryAccess(comm.buffer, True)]
        peers = range(comm.link.size)
        return CollectiveTask(operator.counted_as, accesses, comm.link, peers, pack, unpack, None)

    @contextmanager
    def _running(self, op: OpOverload, queued: arguments.QueuedCall) -> Iterator[None]:
        memory = self._runtime.memory
        try:
            if any(memory.device_of(u.span.start, len(u.span)) is None for u in queued.accesses):
                raise SimulatorError("its memory was freed after it was queued or captured")
            with on_host():
                yield
        except (RuntimeError, IndexError) as error:
            raise SimulatorError(f"{op} faulted on the {self._chip}: {error}") from error

    def _poison(self, tensor: Tensor) -> None:
        """Poison a new tensor. torch_npu reuses memory, whose old values might look right."""
        if tensor.device.type == "npu" and (span := span_of(tensor)):
            stream = torch.get_device_module("npu").current_stream(tensor.device).npu_stream
            memory = self._runtime.memory
            fill = memory.zero if self._runtime.is_dry else memory.poison
            run = partial(fill, span.start, len(span))
            with self._runtime.lock:
                self._runtime.submit(stream, Task("an allocation", run))


def _serialize(labels: Tensor, rows: Tensor) -> bytes:
    return len(labels).to_bytes(8) + labels.numpy().tobytes() + rows.numpy().tobytes()


def _deserialize(data: bytes) -> tuple[Tensor, Tensor]:
    whole = torch.frombuffer(bytearray(data), dtype=torch.uint8)
    end = 8 + 8 * int.from_bytes(data[:8])
    return whole[8:end].view(torch.int32).view(-1, 2), whole[end:]


def _masks_to_indices(indices: list[Tensor | None]) -> list[Tensor | None]:
    """Convert boolean masks to indices on the host.

    On a real device, the host waits for a kernel to count the true elements. The simulator's
    kernels are empty and count nothing.
    """
    converted: list[Tensor | None] = []
    for index in indices:
        if index is not None and index.dtype == torch.bool:
            converted += (axis.contiguous() for axis in index.cpu().nonzero(as_tuple=True))
        else:
            converted.append(index)
    return converted


def _overloads() -> Iterator[OpOverload]:
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, name = qualified.partition("::")
        if namespace in _NAMESPACES:
            packet, _, overload = name.partition(".")
            packet = getattr(getattr(torch.ops, namespace), packet, None)  # type: ignore[assignment]
            if op := getattr(packet, overload or "default", None):  # a few have no schema
                yield op


def _falls_back(op: OpOverload) -> bool:
    has = partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    composites = "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional"
    return has("CPU") and not any(map(has, (*composites, "CompositeImplicitAutograd")))


def _refuse_fallback(op: OpOverload, *args: Any, **kwargs: Any) -> None:
    raise SimulatorError(f"torch_npu would silently run {op} on the CPU")
