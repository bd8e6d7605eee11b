"""Tracing a step into a flat graph of torch operators, so that compilers never see model code."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from typing import Any

import torch
import torch_npu
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx

_numbers = count()


@dataclass(frozen=True)
class Trace:
    module: fx.GraphModule
    inputs: list[Tensor]  # every tensor that the step reads: weights, tables and input buffers

    @classmethod
    def of(cls, function: Callable[[], Tensor]) -> "Trace":
        """Trace `function` with fake tensors. Nothing runs on the device."""
        traced = make_fx(lambda: function(), tracing_mode="fake", _allow_non_fake_inputs=True)()
        _keep_copies_for_rope(traced.graph)
        graph = fx.Graph()
        inputs: dict[str, fx.Node] = {}
        copies: dict[fx.Node, fx.Node] = {}
        for node in traced.graph.find_nodes(op="get_attr"):
            if node.target not in inputs:
                inputs[node.target] = graph.placeholder(f"input_{len(inputs)}")
            copies[node] = inputs[node.target]
        graph.output(graph.graph_copy(traced.graph, copies))
        module = fx.GraphModule({}, graph)
        # Give each trace a unique name, or the compilers' caches treat equal code as a
        # recompilation.
        forward = type(module).forward
        forward.__code__ = forward.__code__.replace(co_name=f"step_{next(_numbers)}")
        return cls(module, [getattr(traced, name) for name in inputs])

    def __str__(self) -> str:
        """Everything that a compiler sees of the trace, for use as a cache key.

        The code alone does not show the result shapes of hidden calls, or which inputs share
        memory, and a compiler removes copies and slices based on those.
        """
        lines = [self.module.code]
        storages: dict[int, int] = {}
        for tensor in self.inputs:
            storage = storages.setdefault(tensor.untyped_storage().data_ptr(), len(storages))
            layout = torch_npu.get_npu_format(tensor) if tensor.device.type == "npu" else "host"
            lines.append(f"{type(tensor).__name__} {_describe(tensor)} {layout} storage {storage}")
        for node in self.module.graph.nodes:
            if isinstance(result := node.meta.get("val"), Tensor):
                lines.append(f"{node.name} {_describe(result)}")
        return "\n".join(lines)


def _keep_copies_for_rope(graph: fx.Graph) -> None:
    """Replace the clones that feed rope with multiplications by 1.

    The operator overwrites its inputs without declaring so, and a compiler would remove the clones.
    """
    rope = torch.ops.npu.npu_apply_rotary_pos_emb.default
    for call in graph.find_nodes(op="call_function", target=rope):
        node: Any
        for node in call.args[:2]:
            while node.target is operator.getitem or getattr(node.target, "is_view", False):
                node = node.args[0]
            is_clone = node.target is torch.ops.aten.clone.default
            if is_clone and node.meta["val"].stride() == node.args[0].meta["val"].stride():
                node.target = torch.ops.aten.mul.Tensor
                node.args = (*node.args, 1)
                node.kwargs = {}


def _describe(tensor: Tensor) -> str:
    return f"{tensor.dtype} {tensor.shape} {tensor.stride()} {tensor.storage_offset()}"
