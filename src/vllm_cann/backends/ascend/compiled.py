"""Whole-model decode graphs, optimised by npugraph_ex and then captured as ACL graphs."""

import logging
from abc import abstractmethod
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from vllm_cann.backends.ascend.backend import AscendBackend
from vllm_cann.backends.ascend.compile_cache import CompileCache
from vllm_cann.backends.ascend.compiler import Compiler, import_compiler
from vllm_cann.backends.ascend.graphs import Capture
from vllm_cann.backends.ascend.mla import AscendMLA
from vllm_cann.backends.ascend.tracing import Trace
from vllm_cann.hardware import Chip
from vllm_cann.ops import AttentionMetadata, AttentionOptions, Graph, KVCache
from vllm_cann.ops.mla import MLAInputs


class CompilingBackend(AscendBackend):
    """A back end that compiles what it captures.

    A function is not compiled if it has graph breaks, or writes a cache apart from attention. A
    compiler would copy that whole cache, or drop the write.
    """

    _stays_plain = is_tracing = False

    @abstractmethod
    def _compile(self, function: Callable[[], Tensor]) -> Graph: ...

    @abstractmethod
    def _traced_attention(
        self,
        query: Tensor,
        key: Tensor | None,
        value: Tensor | None,
        cache: KVCache,
        batch: AttentionMetadata,
        options: AttentionOptions,
    ) -> Tensor:
        """Attention as the compiler traces it. All requests have the same number of tokens."""

    def capture(self, function: Callable[[], Tensor]) -> Graph:
        self._stays_plain = False
        self._warm_up(function)
        return self._record(function) if self._stays_plain else self._compile(function)

    def graph_break(self, callback: Callable[..., None], *tensors: Tensor) -> None:
        self._stays_plain = True
        super().graph_break(callback, *tensors)

    def write_cache(self, key: Tensor, value: Tensor, cache: KVCache, slots: Tensor) -> None:
        self._stays_plain = True
        super().write_cache(key, value, cache, slots)

    def attention(
        self,
        query: Tensor,
        key: Tensor | None,
        value: Tensor | None,
        cache: KVCache,
        batch: AttentionMetadata,
        options: AttentionOptions,
        out: Tensor,
    ) -> None:
        if self.is_tracing:  # compilers remove this copy, but would add one for an in-place call
            out.copy_(self._traced_attention(query, key, value, cache, batch, options))
        else:
            super().attention(query, key, value, cache, batch, options, out)

    def _trace(self, function: Callable[[], Tensor]) -> Trace:
        self.is_tracing = True
        try:
            with self._capturing(Capture()):
                return Trace.of(function)
        finally:
            self.is_tracing = False


# The calls that `hide` has registered for the function being compiled. Replays do not use them.
_hidden: list[tuple[Callable[..., list[Tensor]], list[tuple[int, ...]]]] = []


@torch.library.custom_op("vllm_cann::hidden", mutates_args=())
def _call_hidden(inputs: list[Tensor], number: int) -> list[Tensor]:
    return _hidden[number][0](*inputs)


_call_hidden.register_fake(lambda inputs, number: [*map(inputs[0].new_empty, _hidden[number][1])])


def hide(
    function: Callable[..., list[Tensor]], inputs: list[Tensor], shapes: list[tuple[int, ...]]
) -> list[Tensor]:
    """Trace a call as one opaque node, so that no cache or length in it is compiled in.

    The call returns new contiguous tensors with these shapes and the first input's dtype. Only
    these results and the inputs keep the node in the graph, and in order.
    """
    _hidden.append((function, shapes))
    results: list[Tensor] = _call_hidden(inputs, len(_hidden) - 1)
    return results


class _HiddenLatentAttention(AscendMLA):
    _backend: CompilingBackend

    def _write(self, compressed: Tensor, cos: Tensor, sin: Tensor, *fixed: Any) -> list[Tensor]:
        write = super()._write
        if not self._backend.is_tracing:
            return write(compressed, cos, sin, *fixed)
        sizes = cos.shape[-1], fixed[0].shape.kv_lora_rank
        shapes: list[tuple[int, ...]] = [(len(compressed), 1, 1, size) for size in sizes]
        return hide(lambda *inputs: write(*inputs, *fixed)[2:], [compressed, cos, sin], shapes)

    def _decode_in_graph(self, query: Tensor, new: MLAInputs, *fixed: Any) -> Tensor:
        decode = super()._decode_in_graph
        if not self._backend.is_tracing:
            return decode(query, new, *fixed)

        def call(query: Tensor, *others: Tensor) -> list[Tensor]:
            return [decode(query, MLAInputs(query, *others), *fixed)]

        tokens, heads, rank = query.shape
        others = [x for x in new[1:] if x is not None]
        return hide(call, [query, *others], [(heads, tokens, rank)])[0]


class NpugraphBackend(CompilingBackend):
    def __init__(self, chip: Chip, index: int, nz_mode: int, cache: CompileCache | None) -> None:
        super().__init__(chip, index, nz_mode)
        self.mla = _HiddenLatentAttention(self)
        package = import_compiler("npugraph_ex")
        # For a weight-only matmul, npugraph_ex sets an option that only torchair's config class
        # has.
        missing = {"experimental_config": SimpleNamespace()}
        config = type("CompilerConfig", (package.CompilerConfig,), missing)()
        # Use it only to optimise: its own replay would check guards and inputs at every step.
        config.force_eager = True
        package.logger.addFilter(_concerns_the_user)
        # Its fused operators exist only on the A2 and A3.
        config.pattern_fusion_pass = chip.features.fusion_patterns
        self._compiler = Compiler("npugraph_ex", package, config, cache)

    def _compile(self, function: Callable[[], Tensor]) -> Graph:
        try:
            trace = self._trace(function)
            with self._capturing(Capture()):
                step = self._compiler.compile(trace)
            return self._record(step)
        finally:
            _hidden.clear()

    def call_untraced(
        self,
        function: Callable[..., list[Tensor]],
        inputs: list[Tensor],
        shapes: list[tuple[int, ...]],
    ) -> list[Tensor]:
        return hide(function, inputs, shapes) if self.is_tracing else function(*inputs)

    def collective(
        self, call: Callable[[Tensor, Tensor], None], x: Tensor, rows: int | None
    ) -> Tensor:
        run = super().collective
        if not self.is_tracing:
            return run(call, x, rows)
        shape = rows or len(x), *x.shape[1:]
        return hide(lambda x: [run(call, x if rows else x.clone(), rows)], [x], [shape])[0]

    def on_side_stream(
        self, function: Callable[[Tensor], Tensor], x: Tensor
    ) -> Callable[[], Tensor]:
        start = super().on_side_stream
        started = []
        if not self.is_tracing:
            return start(function, x)

        def begin(x: Tensor) -> list[Tensor]:
            started.append(start(function, x))
            return [x.new_empty(1)]

        # A trace has no streams, so hide both the start and the wait. A dummy tensor orders them.
        token = hide(begin, [x], [(1,)])[0]
        return lambda: hide(lambda *_: [started.pop()()], [token, x], [x.shape])[0]

    def _traced_attention(
        self,
        query: Tensor,
        key: Tensor | None,
        value: Tensor | None,
        cache: KVCache,
        batch: AttentionMetadata,
        options: AttentionOptions,
    ) -> Tensor:
        def attend(
            query: Tensor, key: Tensor | None = None, value: Tensor | None = None
        ) -> list[Tensor]:
            out = query.new_empty(query.shape)
            self.attention(query, key, value, cache, batch, options, out)
            return [out]

        return hide(attend, [x for x in (query, key, value) if x is not None], [query.shape])[0]


def _concerns_the_user(record: logging.LogRecord) -> bool:
    """Filter out two misleading warnings: about that option, and that the graph runs eagerly."""
    return not any(word in str(record.msg) for word in ("force_eager=True", "view_optimize"))
