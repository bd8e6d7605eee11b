"""CPU graphs: recording a step once, and replaying it in native code.

A graph is a tape, which is a list of encoded kernel calls. Operators append their own calls, and a
dispatch mode catches the plain torch calls between them. A torch call that has no kernel is a graph
break, made from Python at each replay. Any model therefore replays correctly, and common models
replay in a single native call.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from vllm_cann.backends.cpu import aten
from vllm_cann.backends.cpu.library import Call, KernelLibrary
from vllm_cann.backends.cpu.memory import GraphPool
from vllm_cann.backends.recordable import refuse_value_reads
from vllm_cann.ops import NotRecordableError

_UNINITIALISED = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_CONSTANT = {"arange", "scalar_tensor"} | {
    form.format(fill) for fill in ("zeros", "ones", "full") for form in ("{}", "{}_like", "new_{}")
}


@dataclass(frozen=True)
class CpuGraph:
    steps: list[Callable[[], object]]  # tape segments, and the Python calls between them
    output: Tensor
    kernels: Counter[str]
    python_calls: Counter[str]  # torch calls that no kernel covers
    referenced: list[object]  # owners of the memory that the tape points into

    def replay(self) -> Tensor:
        with torch.inference_mode():
            for step in self.steps:
                step()
        return self.output


class GraphRecorder(TorchDispatchMode):
    """The dispatch mode that records a graph.

    While it records, kernels do not run and nothing is modified in place. Other torch calls do run,
    on whatever their inputs contain, to learn the shapes of their results.
    """

    def __init__(self, library: KernelLibrary, pool: GraphPool) -> None:
        super().__init__()
        self._library = library
        self._pool = pool
        self._tape: list[bytes] = []
        self._steps: list[Callable[[], object]] = []
        self._kernels: Counter[str] = Counter()
        self._python_calls: Counter[str] = Counter()
        self._referenced: list[object] = [pool]

    def add(self, call: Call) -> None:
        self._tape.append(self._library.encode(call))
        self._kernels[call.kernel] += 1
        self._referenced += (
            argument
            for argument in call.arguments
            if isinstance(argument, Tensor) and not self._pool.owns(argument)
        )

    def graph_break(self, callback: Callable[..., object], *arguments: Any) -> None:
        with _disable_current_modes():
            aliases = tree_map_only(Tensor, self._pool.alias, arguments)
        self._cut_tape()
        self._steps.append(partial(callback, *aliases))

    def finish(self, output: Tensor) -> CpuGraph:
        self._cut_tape()
        output = self._pool.alias(output)
        return CpuGraph(self._steps, output, self._kernels, self._python_calls, self._referenced)

    def _cut_tape(self) -> None:
        if self._tape:
            self._steps.append(partial(self._library.run, b"".join(self._tape)))
            self._tape.clear()

    def __torch_dispatch__(
        self, op: OpOverload, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if _is_composite(op):
            with self:
                return op.decompose(*args, **kwargs)
        if _only_reshapes(op):
            return op(*args, **kwargs)
        name = op.overloadpacket.__name__
        if name in _UNINITIALISED:
            return self._pool.empty_like(op(*args, **kwargs))
        refuse_value_reads(op, args)
        if op._schema.is_mutable:
            return self._record_change(op, args, kwargs)

        example = op(*args, **kwargs)
        result = tree_map_only(Tensor, self._pooled_like, example)
        if name in _CONSTANT:
            op = torch.ops.aten.clone.default
            args = (example,)
            kwargs = {}
        if not self._add_kernels(op, args, kwargs, result):
            self._python_calls[str(op)] += 1
            self.graph_break(_call_into, result, op, args, kwargs)
        return result

    def _pooled_like(self, example: Tensor) -> Tensor:
        pooled = self._pool.empty_like(example)
        # Later calls may index with these values, so they must be in range.
        return pooled if example.is_floating_point() else pooled.copy_(example)

    def _record_change(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        schema = op._schema
        changes_self = len(schema.returns) == 1 and schema.name.endswith("_")
        if schema.returns and not changes_self:
            raise NotRecordableError(f"it calls {op}, which may resize its output")
        if not (changes_self and self._add_kernels(op, args, kwargs, args[0])):
            self._python_calls[str(op)] += 1
            self.graph_break(_call_into, (), op, args, kwargs)
        return args[0] if changes_self else None

    def _add_kernels(self, op: OpOverload, args: Any, kwargs: dict[str, Any], result: Any) -> bool:
        kernel_calls = aten.lower(op, args, kwargs, result)
        for call in kernel_calls or ():
            self.add(call)
        return kernel_calls is not None


def _call_into(result: Any, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> None:
    values = tree_leaves(op(*args, **kwargs))
    for target, value in zip(tree_leaves(result), values, strict=False):
        if isinstance(target, Tensor):
            target.copy_(value)


@cache
def _is_composite(op: OpOverload) -> bool:
    return op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)


@cache
def _only_reshapes(op: OpOverload) -> bool:
    unmarked_views = "aten::_unsafe_view", "aten::unsafe_split"
    return op.is_view or torch.Tag.inplace_view in op.tags or op._schema.name in unmarked_views
