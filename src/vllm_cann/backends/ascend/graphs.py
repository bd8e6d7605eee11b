"""ACL graphs: capturing them in pieces, and replaying them with updated sequence lengths."""

from collections.abc import Callable, Hashable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch_npu
from torch import Tensor
from torch_npu import npu

from vllm_cann.backends.ascend.bound_call import bind, shared_list

T = TypeVar("T")
SeqLens = Callable[[], list[int]]


def borrowed(tensor: Tensor) -> Tensor:
    """A weak alias of `tensor`, which lets other graphs of the pool reuse its memory."""
    alias: Tensor = torch_npu._C._weak_ref_tensor(tensor)
    return alias


def lengths_argument(call: partial[object]) -> str:
    """The name of the keys' lengths, which differs between the two versions of attention."""
    return "actual_seq_kvlen" if "actual_seq_qlen" in call.keywords else "actual_seq_lengths_kv"


class GraphResources:
    """The memory pool and streams that a back end's graphs share. Graphs never run concurrently."""

    def __init__(self, main_stream: Any) -> None:
        self.main_stream = main_stream
        self.pool = npu.graph_pool_handle()
        self.capture_stream = npu.Stream()
        self.update_stream = npu.Stream()


class _Update(NamedTuple):
    """A captured attention call, whose sequence lengths are replaced at each replay."""

    call: Callable[[object], object]
    seq_lens: SeqLens
    task_group: Any
    done: Any  # an event that the graph waits for just before the call


@dataclass
class _Piece:
    """The captured part of a graph between two graph breaks."""

    resources: GraphResources
    graph: Any = field(default_factory=npu.NPUGraph)
    updates: list[_Update] = field(default_factory=list)

    def __call__(self) -> None:
        if not self.updates:
            self.graph.replay()
            return
        main = self.resources.main_stream
        side = self.resources.update_stream
        # Under async scheduling the previous replay may still be using the old arguments.
        side.wait_stream(main)
        # Launch before updating, so that the device runs each layer while the host updates the
        # next.
        self.graph.replay()
        npu.set_stream(side)
        try:
            self._update(side)
        finally:
            npu.set_stream(main)

    def _update(self, stream: Any) -> None:
        source = None
        lengths = None
        for at, (call, seq_lens, task_group, done) in enumerate(self.updates):
            try:
                if seq_lens is not source:
                    source = seq_lens
                    lengths = shared_list(seq_lens())
                npu.graph_task_update_begin(stream, task_group)
                try:
                    call(lengths)
                finally:
                    npu.graph_task_update_end(stream)
            except BaseException:
                for update in self.updates[at:]:  # or the replay would wait forever
                    update.done.record(stream)
                raise
            done.record(stream)


@dataclass(frozen=True)
class AclGraph:
    steps: list[Callable[[], object]]  # captured pieces, and the eager calls between them
    output: Tensor

    def replay(self) -> Tensor:
        for step in self.steps:
            step()
        return self.output


class Capture:
    """The interface that operators use during a capture.

    This base class captures nothing. It is for the warm-up run, in which CANN loads its kernels and
    layers set up their state, because neither is allowed during a real capture.
    """

    def __init__(self) -> None:
        self._shared: dict[Hashable, Any] = {}

    def shared(self, key: Hashable, make: Callable[[], T]) -> T:
        """Make one value for all layers that use this key, and keep it until the capture ends."""
        if key not in self._shared:
            self._shared[key] = make()
        value: T = self._shared[key]
        return value

    def updatable(self, call: partial[object], seq_lens: SeqLens) -> None:
        """Run an attention call, whose lengths each replay takes anew from `seq_lens`."""
        call(**{lengths_argument(call): seq_lens()})

    def graph_break(self, callback: Callable[..., None], *tensors: Tensor) -> None:
        """Leave `callback` out of the graph, and call it eagerly at each replay."""


class AclGraphPieces(Capture):
    """A real capture, which starts a new piece after each graph break."""

    def __init__(self, resources: GraphResources) -> None:
        super().__init__()
        self._resources = resources
        self._steps: list[Callable[[], object]] = []
        self._open_piece = ExitStack()

    def record(self, function: Callable[[], Tensor]) -> AclGraph:
        npu.synchronize()
        with npu.stream(self._resources.capture_stream), self._open_piece:
            self._begin_piece()
            output = borrowed(function())
        return AclGraph(self._steps, output)

    def updatable(self, call: partial[object], seq_lens: SeqLens) -> None:
        stream = self._resources.capture_stream
        done = npu.ExternalEvent()
        done.wait(stream)
        done.reset(stream)
        npu.graph_task_group_begin(stream)
        super().updatable(call, seq_lens)
        task_group = npu.graph_task_group_end(stream)
        bound = bind(call, lengths_argument(call))
        self._piece.updates.append(_Update(bound, seq_lens, task_group, done))

    def graph_break(self, callback: Callable[..., None], *tensors: Tensor) -> None:
        self._open_piece.close()
        self._steps.append(partial(callback, *map(borrowed, tensors)))
        self._begin_piece()

    def _begin_piece(self) -> None:
        self._piece = _Piece(self._resources)
        self._steps.append(self._piece)
        # Use thread-local mode, because another thread may be waiting for the last step's tokens.
        self._piece.graph.capture_begin(self._resources.pool, capture_error_mode="thread_local")
        self._open_piece.callback(self._piece.graph.capture_end)
