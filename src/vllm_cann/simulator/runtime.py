"""The ACL calls that csrc/simulator/runtime.cpp forwards. Every argument is an integer."""

import ctypes
import os
import threading
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import count

from vllm_cann.hardware import Chip
from vllm_cann.simulator.errors import SimulatorError, Source, require
from vllm_cann.simulator.memory import HOST, Memory
from vllm_cann.simulator.streams import (
    Exchange,
    Group,
    Record,
    Reset,
    Signal,
    Stream,
    Task,
    Timeline,
    Use,
    Wait,
    Work,
)

_HBM_KINDS = 4, 5


@dataclass(eq=False)
class Graph:
    id: int
    lanes: dict[Stream, Stream]  # for each stream that was captured, the graph's own
    thread: int | None  # the one that may not block during the capture; None for all
    tape: list[tuple[Stream, Work]] = field(default_factory=list)
    signals: set[Signal] = field(default_factory=set)  # between its lanes
    groups: list[int] = field(default_factory=list)


class _ThreadCounts(threading.local):
    """A KV transfer's threads copy and block while the model's thread is within an operator."""

    waits = reads = 0  # how often it has blocked, and copied from a device to the host


class Runtime:
    def __init__(self, chip: Chip) -> None:
        self.chip, self.memory, self.timeline = chip, Memory(chip.memory), Timeline()
        self.lock = self.timeline.lock  # vLLM may wait for outputs in another thread
        self.this_thread = _ThreadCounts()
        self.is_dry = self.drops_copies = False  # see dry.py
        self._streams: dict[int, Stream] = {}
        self._signals: dict[int, Signal] = {}  # each event's latest record
        self._flags: dict[int, Signal] = defaultdict(Signal)  # external events, by address
        self._graphs: dict[int, Graph] = {}
        self._groups: dict[int, Group] = {}
        self._capturing: dict[int, Graph] = {}  # by stream
        self._grouping: dict[int, Group] = {}  # by stream: what collects its tasks
        self._serials = count(1)

    def submit(self, stream: int, work: Work) -> None:
        if isinstance(work, Exchange) and stream in self._grouping:
            raise SimulatorError(f"{work.name} in a task group is not modelled; capture it outside")
        if stream in self._grouping and isinstance(work, Task):
            self._grouping[stream].tasks.append(work)
        elif graph := self._capturing.get(stream):
            graph.tape.append((graph.lanes[self._streams[stream]], work))
        else:
            self.timeline.submit(self._streams[stream], work)

    # Devices and memory

    def device_count(self) -> int:
        """The visible ones end at the first entry that is not a device, or not in rising order."""
        listed = os.environ.get("ASCEND_RT_VISIBLE_DEVICES")
        if listed is None:
            return self.chip.devices_per_node
        visible = [-1]
        for entry in listed.split(","):
            if not (
                entry.strip().isdecimal() and visible[-1] < int(entry) < self.chip.devices_per_node
            ):
                break
            visible.append(int(entry))
        return len(visible) - 1

    def memory_info(self, device: int, free: int, total: int) -> None:
        _store(free, self.memory.capacity - self.memory.used[device])
        _store(total, self.memory.capacity)

    def allocate(self, device: int, size: int, out: int) -> None:
        _store(out, self.memory.allocate(device, size))

    def free(self, address: int) -> None:
        self.timeline.run()
        self.memory.free(address)

    def copy(self, target: int, source: int, size: int, stream: int) -> None:
        to, origin = (self.memory.device_of(at, size) for at in (target, source))
        uses = [Use(range(source, source + size), False), Use(range(target, target + size), True)]
        for address in target, source:
            self.memory.require_mapped(address, size)
        self.this_thread.reads += to in (None, HOST) and origin not in (None, HOST)
        run: Callable[[], object] = partial(self._move, target, source, size)
        if self.drops_copies:  # but the host must not read what its memory held before
            run = partial(ctypes.memset, target, 0, size * (to in (None, HOST)))
        if not stream:
            self._block("a blocking copy")
            return self.timeline.run_on_host(Task("a blocking copy", run, uses))
        if None in (to, origin):
            self._refuse_during_capture("a copy with pageable host memory")
        if origin is None and not self.drops_copies:  # the runtime stages it before it returns
            run = partial(self._move, target, ctypes.string_at(source, size), size)
        on_device = [
            use for use, at in zip(uses, (origin, to), strict=True) if at not in (None, HOST)
        ]
        self.submit(stream, Task("a copy", run, on_device))
        if to is None:
            self.finish_stream(stream)
        return None

    def _move(self, target: int, source: int | bytes, size: int) -> None:
        for address in target, source:
            if isinstance(address, int):  # it may have been unmapped since the copy was queued
                self.memory.require_mapped(address, size)
        ctypes.memmove(target, source, size)

    def fill(self, target: int, value: int, size: int) -> None:
        self.memory.require_mapped(target, size)
        if value:
            ctypes.memset(target, value, size)
        else:
            self.memory.zero(target, size)

    # Virtual memory. Unlike `free`, none of these waits for the work that is queued.

    def reserve(self, out: int, size: int, alignment: int, wanted: int, flags: int) -> None:
        require(
            size and not alignment, "The size must not be 0, and the alignment must", Source.CANN
        )
        require(not wanted, "The address cannot be chosen", Source.WHEEL)
        require(flags == 1, "The range must be for huge pages, as physical memory is", Source.CANN)
        _store(out, self.memory.reserve(size))

    def unreserve(self, address: int) -> None:
        self.memory.unreserve(address)

    def allocate_pages(
        self, out: int, size: int, kind: int, location: int, device: int, flags: int
    ) -> None:
        require(kind in _HBM_KINDS, "Physical memory is ACL_HBM_MEM_HUGE or _NORMAL", Source.CANN)
        require(location == 1 and device < self.device_count(), "No such device", Source.WHEEL)
        require(not flags, "The flags must be 0", Source.WHEEL)
        _store(out, self.memory.allocate_pages(device, size))

    def free_pages(self, handle: int) -> None:
        self.memory.free_pages(handle)

    def map(self, address: int, size: int, offset: int, handle: int, flags: int) -> None:
        require(not flags, "The flags must be 0", Source.WHEEL)
        require(not offset, "A handle's memory is mapped whole", Source.ASSUMED)
        self.memory.map(address, size, handle)

    def unmap(self, address: int) -> None:
        self.memory.unmap(address)

    # Streams and events

    def create_stream(self, handle: int, device: int) -> None:
        self._streams[handle] = self._new_stream(device)

    def destroy_stream(self, handle: int) -> None:
        del self._streams[handle]

    def finish_stream(self, stream: int) -> None:
        self._block("a host sync")
        self.timeline.finish_streams(self._streams[stream])

    def finish_device(self) -> None:
        self._block("a host sync")
        self.timeline.finish_streams()

    def finish_event(self, event: int) -> None:
        self._block("a host sync")
        if event in self._signals:
            self.timeline.finish(self._signals[event])

    def query_event(self, event: int, is_complete: int) -> None:
        """The device is slow, but not to a host that polls: the second query finds it done."""
        if event not in self._signals:
            return
        signal = self._signals[event]
        if all(thread.ident != threading.get_ident() for thread in threading.enumerate()):
            # ProcessGroupHCCL's watchdog: what it learns orders none of the host's work.
            ctypes.c_int32.from_address(is_complete).value = signal.clock is not None
            return
        if signal.was_queried:
            self.timeline.run()
        signal.was_queried = True
        if signal.clock is None:
            ctypes.c_int32.from_address(is_complete).value = 0
        else:
            self.timeline.observe(signal)

    def record(self, stream: int, event: int) -> None:
        signal = self._signals[event] = Signal()
        if graph := self._capturing.get(stream):
            graph.signals.add(signal)
        self.submit(stream, Record(signal))

    def wait(self, stream: int, event: int) -> None:
        """For the event's latest record so far."""
        if (signal := self._signals.get(event)) is None:
            return
        graph = next((g for g in self._capturing.values() if signal in g.signals), None)
        require(
            graph or stream not in self._capturing,
            "A capture cannot wait for an event from outside it, unless that is external",
            Source.ASSUMED,
        )
        if graph and stream not in self._capturing:
            self._join(stream, graph)
        self.submit(stream, Wait(signal))

    def write_flag(self, stream: int, address: int, value: int) -> None:
        self.submit(stream, (Record if value else Reset)(self._flags[address]))

    def wait_for_flag(self, stream: int, address: int) -> None:
        """For whichever write comes next, which is how a graph can wait for work outside it."""
        self.submit(stream, Wait(self._flags[address]))

    def destroy_event(self, event: int) -> None:
        self._signals.pop(event, None)

    # Graphs

    def begin_capture(self, stream: int, is_global: int) -> None:
        graph = Graph(next(self._serials), {}, None if is_global else threading.get_ident())
        self._join(stream, graph)
        self._graphs[graph.id] = graph

    def end_capture(self, stream: int) -> None:
        graph = self._capturing[stream]
        for handle in [handle for handle, g in self._capturing.items() if g is graph]:
            del self._capturing[handle]
            self._grouping.pop(handle, None)
            _store(handle, 0)

    def destroy_graph(self, graph: int) -> None:
        for handle in self._graphs.pop(graph).groups:
            del self._groups[handle]

    def replay(self, stream: int, graph_id: int) -> None:
        graph = self._graphs[graph_id]
        first, fresh = next(iter(graph.lanes.values())), {s: Signal() for s in graph.signals}
        for lane, work in graph.tape:
            if isinstance(work, Record | Wait) and work.signal in fresh:
                work = type(work)(fresh[work.signal])
            self.timeline.submit(self._streams[stream] if lane is first else lane, work)

    def begin_group(self, stream: int) -> None:
        require(stream in self._capturing, "A task group belongs in a capture", Source.WHEEL)
        serial = next(self._serials)
        self._grouping[stream] = Group([], span=range(-serial, -serial + 1))

    def end_group(self, stream: int, out: int) -> None:
        group = self._grouping.pop(stream)
        self._groups[handle := -group.span.start] = group
        self._capturing[stream].groups.append(handle)
        self.submit(stream, group)
        _store(out, handle)

    def begin_update(self, stream: int, handle: int) -> None:
        self._grouping[stream] = Group([], self._groups[handle].span)

    def end_update(self, stream: int) -> None:
        new = self._grouping.pop(stream)
        group = self._groups[-new.span.start]
        require(
            [task.name for task in new.tasks] == [task.name for task in group.tasks],
            "A task update must make the same calls as the group that it updates",
            Source.ASSUMED,
        )
        # Assumed: it takes effect in stream order, so it can race with a replay.
        run = partial(setattr, group, "tasks", new.tasks)
        self.submit(stream, Task("a task update", run, [Use(group.span, True)]))

    def _join(self, stream: int, graph: Graph) -> None:
        captured = self._streams[stream]
        graph.lanes[captured] = self._new_stream(captured.device)
        self._capturing[stream] = graph
        _store(stream, graph.id)

    def _new_stream(self, device: int) -> Stream:
        lanes = (lane for graph in list(self._graphs.values()) for lane in graph.lanes.values())
        used = sum(stream.device == device for stream in (*self._streams.values(), *lanes))
        require(
            used < self.chip.streams,
            f"Too many streams: a device has {self.chip.streams}, and each graph takes one or more",
            Source.PRACTICE,
        )
        return Stream(device)

    def _block(self, action: str) -> None:
        self._refuse_during_capture(action)
        self.this_thread.waits += 1

    def _refuse_during_capture(self, action: str) -> None:
        if any(g.thread in (None, threading.get_ident()) for g in self._capturing.values()):
            raise SimulatorError(f"A graph is being captured, which rules out {action}")


def _store(address: int, value: int) -> None:
    ctypes.c_int64.from_address(address).value = value
