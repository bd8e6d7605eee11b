"""The ACL calls that csrc/simulator/runtime.cpp forwards. Every argument is an integer."""

import ctypes
import os
import re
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
    CollectiveTask,
    MemoryAccess,
    Record,
    Reset,
    Signal,
    Stream,
    Task,
    TaskGroup,
    Timeline,
    Wait,
    Work,
)

_HBM_KINDS = 4, 5
_STREAMS = {"310p": 992, "a2": 1984, "a3": 1984}
# The A2 and A3 have 65,536 events, and their graphs take software events when those run short.
_EVENTS = {"310p": 1023}


@dataclass(eq=False)
class Graph:
    """A captured ACL graph."""

    id: int
    streams: dict[Stream, Stream]  # captured stream -> the graph's own stream
    thread: int | None  # the thread that may not sync during capture; None for all
    work_items: list[tuple[Stream, Work]] = field(default_factory=list)
    signals: set[Signal] = field(default_factory=set)  # between the graph's streams
    groups: list[int] = field(default_factory=list)
    events: int = 0  # the hardware events that it holds until it is destroyed


class _ThreadCounts(threading.local):
    """Per-thread counters, since KV transfer threads copy and sync during an operator."""

    waits = 0  # host syncs
    reads = 0  # copies from a device to the host


class Runtime:
    """The simulated ACL runtime: memory, streams, events and graphs."""

    def __init__(self, chip: Chip) -> None:
        self.chip = chip
        self.memory = Memory(chip.memory)
        self.timeline = Timeline()
        self.lock = self.timeline.lock  # vLLM may wait for outputs in another thread
        self.this_thread = _ThreadCounts()
        self.is_dry = self.drops_copies = False  # see dry.py
        self._streams: dict[int, Stream] = {}
        self._signals: dict[int, Signal] = {}  # each event's latest record
        self._flags: dict[int, Signal] = defaultdict(Signal)  # external events, by address
        self._graphs: dict[int, Graph] = {}
        self._groups: dict[int, TaskGroup] = {}
        self._capturing: dict[int, Graph] = {}  # by stream
        # stream -> the group that collects its tasks
        self._open_groups: dict[int, TaskGroup] = {}
        self._ids = count(1)

    def submit(self, stream: int, work: Work) -> None:
        if isinstance(work, CollectiveTask) and stream in self._open_groups:
            raise SimulatorError(f"{work.name} in a task group is not modelled; capture it outside")
        if stream in self._open_groups and isinstance(work, Task):
            self._open_groups[stream].tasks.append(work)
        elif graph := self._capturing.get(stream):
            graph.work_items.append((graph.streams[self._streams[stream]], work))
        else:
            self.timeline.submit(self._streams[stream], work)

    # Devices and memory

    def device_count(self) -> int:
        """Count the visible devices. The list ends at the first invalid or out-of-order entry."""
        listed = os.environ.get("ASCEND_RT_VISIBLE_DEVICES")
        if listed is None:
            return self.chip.devices_per_node
        visible = [-1]
        # CANN stops reading at any other character, even a space.
        for entry in re.split("[^0-9,]", listed)[0].split(","):
            if not (entry and visible[-1] < int(entry) < self.chip.devices_per_node):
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
        target_device, source_device = (
            self.memory.device_of(location, size) for location in (target, source)
        )
        accesses = [
            MemoryAccess(range(source, source + size), False),
            MemoryAccess(range(target, target + size), True),
        ]
        for address in target, source:
            self.memory.require_mapped(address, size)
        self.this_thread.reads += target_device in (None, HOST) and source_device not in (
            None,
            HOST,
        )
        run: Callable[[], object] = partial(self._move, target, source, size)
        if self.drops_copies:  # zero host targets, so that no stale values are read
            run = partial(ctypes.memset, target, 0, size * (target_device in (None, HOST)))
        if not stream:
            self._note_host_sync("a blocking copy")
            return self.timeline.run_on_host(Task("a blocking copy", run, accesses))
        if None in (target_device, source_device):
            self._refuse_during_capture("a copy with pageable host memory")
        # ACL stages pageable memory at once
        if source_device is None and not self.drops_copies:
            run = partial(self._move, target, ctypes.string_at(source, size), size)
        on_device = [
            access
            for access, location in zip(accesses, (source_device, target_device), strict=True)
            if location not in (None, HOST)
        ]
        self.submit(stream, Task("a copy", run, on_device))
        if target_device is None:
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

    def reserve(self, out: int, size: int, alignment: int, fixed_address: int, flags: int) -> None:
        require(
            size and not alignment,
            f"The size must not be 0, and the alignment must be 0; they are {size} and {alignment}",
            Source.CANN,
        )
        require(
            not fixed_address, "The address cannot be chosen; pass a null address", Source.WHEEL
        )
        require(flags == 1, "The range must be for huge pages, as physical memory is", Source.CANN)
        _store(out, self.memory.reserve(size))

    def unreserve(self, address: int) -> None:
        self.memory.unreserve(address)

    def allocate_pages(
        self, out: int, size: int, kind: int, location: int, device: int, flags: int
    ) -> None:
        require(kind in _HBM_KINDS, "Physical memory is ACL_HBM_MEM_HUGE or _NORMAL", Source.CANN)
        require(
            location == 1 and device < self.device_count(),
            f"No such device: location type {location}, device {device}",
            Source.WHEEL,
        )
        require(not flags, f"The flags must be 0, not {flags}", Source.WHEEL)
        _store(out, self.memory.allocate_pages(device, size))

    def free_pages(self, handle: int) -> None:
        self.memory.free_pages(handle)

    def map(self, address: int, size: int, offset: int, handle: int, flags: int) -> None:
        require(not flags, f"The flags must be 0, not {flags}", Source.WHEEL)
        require(
            not offset,
            f"A handle's memory is mapped whole: the offset must be 0, not {offset}",
            Source.ASSUMED,
        )
        self.memory.map(address, size, handle)

    def unmap(self, address: int) -> None:
        self.memory.unmap(address)

    # Streams and events

    def create_stream(self, handle: int, device: int) -> None:
        self._streams[handle] = self._new_stream(device)

    def destroy_stream(self, handle: int) -> None:
        del self._streams[handle]

    def finish_stream(self, stream: int) -> None:
        self._note_host_sync("a host sync")
        self.timeline.finish_streams(self._streams[stream])

    def finish_device(self) -> None:
        self._note_host_sync("a host sync")
        self.timeline.finish_streams()

    def finish_event(self, event: int) -> None:
        self._note_host_sync("a host sync")
        if event in self._signals:
            self.timeline.finish(self._signals[event])

    def query_event(self, event: int, is_complete: int) -> None:
        """Report whether an event is complete.

        The first query runs no work. A second query does, so that a host that polls makes progress.
        """
        if event not in self._signals:
            return
        signal = self._signals[event]
        if all(thread.ident != threading.get_ident() for thread in threading.enumerate()):
            # This thread is ProcessGroupHCCL's watchdog. Its queries order none of the host's work.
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
            self._take_event(graph)
            graph.signals.add(signal)
        self.submit(stream, Record(signal))

    def wait(self, stream: int, event: int) -> None:
        """Make the stream wait for the event's latest record."""
        if (signal := self._signals.get(event)) is None:
            return
        graph = next((g for g in self._capturing.values() if signal in g.signals), None)
        require(
            graph or stream not in self._capturing,
            "A capture cannot wait for an event from outside it, unless that is external",
            Source.ASSUMED,
        )
        if graph and stream not in self._capturing:
            self._join_capture(stream, graph)
        self.submit(stream, Wait(signal))

    def write_flag(self, stream: int, address: int, value: int) -> None:
        self.submit(stream, (Record if value else Reset)(self._flags[address]))

    def wait_for_flag(self, stream: int, address: int) -> None:
        """Wait for the flag's next write. This is how a graph waits for work outside it."""
        self.submit(stream, Wait(self._flags[address]))

    def destroy_event(self, event: int) -> None:
        self._signals.pop(event, None)

    # Graphs

    def graph_of(self, stream: int) -> Graph | None:
        """The graph that the stream is being captured into."""
        return self._capturing.get(stream)

    def _take_event(self, graph: Graph) -> None:
        if limit := _EVENTS.get(self.chip.name):
            require(
                sum(other.events for other in list(self._graphs.values())) < limit,
                f"Too many events: the {self.chip} has {limit}, and a graph keeps one for each "
                "record that it captures. torch_npu records three around a collective",
                Source.CANN,
            )
            graph.events += 1

    def begin_capture(self, stream: int, is_global: int) -> None:
        graph = Graph(next(self._ids), {}, None if is_global else threading.get_ident())
        self._join_capture(stream, graph)
        self._graphs[graph.id] = graph

    def end_capture(self, stream: int) -> None:
        graph = self._capturing[stream]
        for handle in [handle for handle, g in self._capturing.items() if g is graph]:
            del self._capturing[handle]
            self._open_groups.pop(handle, None)
            _store(handle, 0)

    def destroy_graph(self, graph: int) -> None:
        for handle in self._graphs.pop(graph).groups:
            del self._groups[handle]

    def replay(self, stream: int, graph_id: int) -> None:
        graph = self._graphs[graph_id]
        first = next(iter(graph.streams.values()))
        replay_signals = {s: Signal() for s in graph.signals}
        for graph_stream, work in graph.work_items:
            if isinstance(work, Record | Wait) and work.signal in replay_signals:
                work = type(work)(replay_signals[work.signal])
            self.timeline.submit(
                self._streams[stream] if graph_stream is first else graph_stream, work
            )

    def begin_group(self, stream: int) -> None:
        require(stream in self._capturing, "A task group belongs in a capture", Source.WHEEL)
        group_id = next(self._ids)
        self._open_groups[stream] = TaskGroup([], span=range(-group_id, -group_id + 1))

    def end_group(self, stream: int, out: int) -> None:
        group = self._open_groups.pop(stream)
        self._groups[handle := -group.span.start] = group
        self._capturing[stream].groups.append(handle)
        self.submit(stream, group)
        _store(out, handle)

    def begin_update(self, stream: int, handle: int) -> None:
        self._open_groups[stream] = TaskGroup([], self._groups[handle].span)

    def end_update(self, stream: int) -> None:
        new = self._open_groups.pop(stream)
        group = self._groups[-new.span.start]
        require(
            [task.name for task in new.tasks] == [task.name for task in group.tasks],
            "A task update must make the same calls as the group that it updates",
            Source.ASSUMED,
        )
        # Assumed: an update takes effect in stream order, so it can race with a replay.
        run = partial(setattr, group, "tasks", new.tasks)
        self.submit(stream, Task("a task update", run, [MemoryAccess(group.span, True)]))

    def _join_capture(self, stream: int, graph: Graph) -> None:
        captured = self._streams[stream]
        graph.streams[captured] = self._new_stream(captured.device)
        self._capturing[stream] = graph
        _store(stream, graph.id)

    def _new_stream(self, device: int) -> Stream:
        graph_streams = (
            stream for graph in list(self._graphs.values()) for stream in graph.streams.values()
        )
        used = sum(stream.device == device for stream in (*self._streams.values(), *graph_streams))
        limit = _STREAMS[self.chip.name]
        require(
            used < limit,
            f"Too many streams: a device has {limit}, and each graph takes one or more",
            Source.CANN,
        )
        return Stream(device)

    def _note_host_sync(self, action: str) -> None:
        self._refuse_during_capture(action)
        self.this_thread.waits += 1

    def _refuse_during_capture(self, action: str) -> None:
        if any(g.thread in (None, threading.get_ident()) for g in self._capturing.values()):
            raise SimulatorError(f"A graph is being captured, which rules out {action}")


def _store(address: int, value: int) -> None:
    ctypes.c_int64.from_address(address).value = value
