"""Runs the streams' queued work, and detects races between streams.

Nothing runs until the host waits. Host code that reads a result or reuses a pinned buffer too early
therefore gets wrong values. Vector clocks find accesses to the same memory from two streams that no
event orders, whichever ran first.

Collectives are the exception. Other ranks wait for them, so a background thread runs the queued
work up to each collective.
"""

import gc
import threading
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count, product
from typing import NamedTuple

from vllm_cann.simulator.errors import SimulatorError
from vllm_cann.simulator.links import HcclLink, Message, Outcome

_RECHECK_SECONDS = 60  # every change is signalled, and a link has its own time limit

# For each stream, how many of its tasks are known to be over.
Clock = dict["Stream", int]


class MemoryAccess(NamedTuple):
    """A range of addresses that a task reads or writes."""

    span: range
    writes: bool
    parts: tuple[range, ...] | None = None  # the ranges in use, such as some blocks of a cache


@dataclass(frozen=True)
class Task:
    name: str
    run: Callable[[], object]
    # a callable if they depend on device values
    accesses: Sequence[MemoryAccess] | Callable[[], Sequence[MemoryAccess]] = ()


@dataclass(eq=False)
class Signal:
    """A point in a stream's work. It gets a clock when the stream reaches that point."""

    clock: Clock | None = None
    was_queried: bool = False


@dataclass(frozen=True)
class Record:
    signal: Signal


@dataclass(frozen=True)
class Wait:
    signal: Signal


@dataclass(frozen=True)
class Reset:
    signal: Signal


@dataclass(eq=False)
class TaskGroup:
    """Tasks in a graph that an update may replace.

    `span` is a dummy address range for their arguments, so that an update can race with a replay.
    """

    tasks: list[Task]
    span: range


@dataclass(frozen=True)
class CollectiveTask:
    """A queued collective. Only its own stream blocks between `pack` and `unpack`."""

    name: str
    accesses: Sequence[MemoryAccess]
    link: HcclLink
    peers: Sequence[int]
    pack: Callable[[], tuple[dict[int, Message], int]]  # also returns the bytes sent
    unpack: Callable[[dict[int, bytes]], None]
    bytes_sent: int | None  # None if the device's values decide


@dataclass(eq=False)
class TrafficCounter:
    collectives: Counter[str] = field(default_factory=Counter)
    bytes_sent: Counter[str] = field(default_factory=Counter)
    # queued collectives with bytes still to count
    unknown: set[int] = field(default_factory=set)


Work = Task | Record | Wait | Reset | TaskGroup | CollectiveTask


@dataclass(eq=False)
class Stream:
    device: int
    queue: deque[tuple[int, Clock, Work]] = field(default_factory=deque)
    clock: Clock = field(default_factory=dict)
    history: dict[MemoryAccess, tuple[int, str]] = field(default_factory=dict)  # oldest first


class Timeline:
    """The scheduler of all streams' queued work."""

    def __init__(self) -> None:
        self._active: set[Stream] = set()  # streams with work that the host has not seen end
        self._host_clock: Clock = {}
        self._order = count()
        self._fault: BaseException | None = None  # raised at the host's next sync
        self.lock = threading.Condition()  # re-entrant; released while waiting for a peer
        self.traffic: list[TrafficCounter] = []  # the active counters
        self._unsent: dict[HcclLink, deque[int]] = {}  # a link's calls start in the host's order
        self._in_flight: set[Signal] = set()
        self._driver: threading.Thread | None = None
        self._host: int | None = None  # the thread that queued the latest collective
        self._awaited: dict[int, Callable[[], object]] = {}  # by thread

    def submit(self, stream: Stream, work: Work) -> None:
        self._active.add(stream)
        stream.queue.append((order := next(self._order), self._host_clock, work))
        if isinstance(work, CollectiveTask):
            self._host = threading.get_ident()
            self._unsent.setdefault(work.link, deque()).append(order)
            for traffic in self.traffic if work.name != "recv" else ():
                traffic.collectives[work.name] += 1
                traffic.bytes_sent[work.name] += work.bytes_sent or 0
                if work.bytes_sent is None:
                    traffic.unknown.add(order)
            if self._driver is None:
                self._driver = threading.Thread(
                    target=self._run_collectives, name="device", daemon=True
                )
                self._driver.start()
        if isinstance(work, CollectiveTask) or (self._unsent and len(stream.queue) == 1):
            self.lock.notify_all()

    def run_until(self, is_done: Callable[[], object]) -> None:
        """Run work until `is_done()`, a fault, or no collective is left to wait for."""
        self.run()
        while not is_done() and self._in_flight and not self._fault:
            self._awaited[threading.get_ident()] = is_done
            try:
                self.lock.wait(_RECHECK_SECONDS)
            finally:
                del self._awaited[threading.get_ident()]
            self.run()

    def is_host_waiting(self) -> bool:
        """Whether the host is blocked, and so cannot queue a collective until one ends."""
        return self._host in self._awaited and not (self._fault or self._awaited[self._host]())

    def has_unsent(self, link: HcclLink) -> bool:
        return link in self._unsent

    def can_run(self) -> bool:
        return any(stream.queue and self._is_ready(stream) for stream in self._active)

    def finish(self, signal: Signal) -> None:
        """Block the host until the signal is recorded."""
        self.run_until(lambda: signal.clock is not None)
        if self._fault:
            fault = self._fault
            self._fault = None
            raise fault
        if signal.clock is None:
            fault = SimulatorError(
                "This would hang: a stream waits for an event that nobody records"
            )
            self._drop_queued_work(fault)
            raise fault
        self.observe(signal)

    def observe(self, signal: Signal) -> None:
        """Note that the host has seen the signal, which orders the host's later work after it."""
        assert signal.clock is not None
        self._host_clock = _merged(self._host_clock, signal.clock)
        if not any(stream.queue for stream in self._active):
            for stream in [s for s in self._active if s.clock.get(s) == self._host_clock.get(s)]:
                stream.history.clear()
                self._active.remove(stream)

    def finish_streams(self, *streams: Stream) -> None:
        """Block the host until the given streams are done, or all streams if none is given."""
        for stream in streams or list(self._active):
            self.submit(stream, Record(signal := Signal()))
            self.finish(signal)

    def run(self) -> None:
        """Run all that can run, in the order in which it was submitted."""
        while self._step():
            pass

    def _step(self) -> bool:
        ready = [s for s in self._active if s.queue and self._is_ready(s)]
        if not ready:
            return False
        stream = min(ready, key=lambda s: s.queue[0][0])
        order, host_clock, work = stream.queue[0]
        try:
            stream.clock = _merged(stream.clock, host_clock)
            if isinstance(work, CollectiveTask):
                self._start(stream, order, work)
            else:
                stream.queue.popleft()
                self._perform(stream, work)
        except BaseException as fault:  # not raised here: torch_npu's polls ignore errors
            self._drop_queued_work(fault)
            self._fault = self._fault or fault
        return True

    def _is_ready(self, stream: Stream) -> bool:
        order, _, work = stream.queue[0]
        if isinstance(work, CollectiveTask):
            return self._unsent[work.link][0] == order
        return not isinstance(work, Wait) or work.signal.clock is not None

    def _run_collectives(self) -> None:
        with self.lock:
            while True:
                # Garbage collection here could free a tensor and wait for torch_npu's allocator
                # lock, which the host may hold while it waits for this lock.
                was_collecting = gc.isenabled()
                gc.disable()
                while self._unsent and self._step():
                    pass
                if was_collecting:
                    gc.enable()
                self.lock.wait(_RECHECK_SECONDS)

    def _start(self, stream: Stream, order: int, collective: CollectiveTask) -> None:
        self._run_task(stream, Task(collective.name, lambda: None, collective.accesses))
        messages, sent = collective.pack()
        for traffic in self.traffic:
            if order in traffic.unknown:
                traffic.unknown.remove(order)
                traffic.bytes_sent[collective.name] += sent
        self._unsent[collective.link].popleft()
        if not self._unsent[collective.link]:
            del self._unsent[collective.link]

        arrival = Signal()
        outcomes = list[Outcome]()
        unpack = Task(collective.name, partial(_unpack, collective, outcomes), collective.accesses)
        stream.queue[0] = order, {}, unpack
        stream.queue.appendleft((order, {}, Wait(arrival)))
        self._in_flight.add(arrival)
        collective.link.post(messages, partial(self._arrive, arrival, outcomes))

    def _arrive(self, arrival: Signal, outcomes: list[Outcome], outcome: Outcome) -> None:
        outcomes.append(outcome)
        with self.lock:
            arrival.clock = {}
            self._in_flight.discard(arrival)
            self.lock.notify_all()

    def run_on_host(self, task: Task) -> None:
        """Run a blocking copy, which is ordered only after work that the host has waited for."""
        self.submit(stream := Stream(device=-1), task)
        self.finish_streams(stream)
        self._active.discard(stream)  # `observe` keeps it while a collective is pending
        self._host_clock = {s: tick for s, tick in self._host_clock.items() if s is not stream}

    def _perform(self, stream: Stream, work: Work) -> None:
        clock = stream.clock
        match work:
            case Record(signal):
                signal.clock = clock
            case Wait(signal):
                stream.clock = _merged(clock, signal.clock or {})
            case Reset(signal):
                signal.clock = None
            case TaskGroup(tasks, span):
                self._run_task(stream, Task("a replay", lambda: None, [MemoryAccess(span, False)]))
                for task in tasks:
                    self._run_task(stream, task)
            case Task():
                self._run_task(stream, work)

    def _run_task(self, stream: Stream, task: Task) -> None:
        tick = stream.clock[stream] = stream.clock.get(stream, 0) + 1
        accesses = task.accesses() if callable(task.accesses) else task.accesses
        for other in self._active:
            if other is not stream:
                _check_race(task.name, accesses, other, synced_tick=stream.clock.get(other, 0))
        for access in accesses:
            stream.history.pop(access, None)
            stream.history[access] = tick, task.name
        task.run()

    def _drop_queued_work(self, fault: BaseException) -> None:
        """Drop all queued work after a fault. Later work runs, so the fault can be reported."""
        queued = sorted((entry for s in self._active for entry in s.queue), key=lambda e: e[0])
        fault_message = Message(f"nothing, after a fault: {fault}", "a fault")
        for _, _, work in queued:
            if isinstance(work, CollectiveTask):  # or its peers would wait forever
                work.link.post(dict.fromkeys(work.peers, fault_message), lambda _: None)
        self._unsent.clear()
        self._in_flight.clear()
        self.lock.notify_all()
        for stream in self._active:
            for _, _, work in stream.queue:
                if isinstance(work, Record):
                    work.signal.clock = {}
            stream.queue.clear()
            stream.history.clear()


def _unpack(collective: CollectiveTask, outcomes: list[Outcome]) -> None:
    if isinstance(outcomes[0], Exception):
        raise outcomes[0]
    collective.unpack(outcomes[0])


def _merged(first: Clock, second: Clock) -> Clock:
    return first | {s: tick for s, tick in second.items() if tick > first.get(s, 0)}


def _check_race(
    task: str, accesses: Sequence[MemoryAccess], other: Stream, synced_tick: int
) -> None:
    for earlier, (tick, name) in reversed(other.history.items()):
        if tick <= synced_tick:
            return
        for access in accesses:
            if (access.writes or earlier.writes) and _overlap(access, earlier):
                raise SimulatorError(
                    f"A race: {task} {_verb(access)} memory that {name} {_verb(earlier)} on "
                    "another stream, with no event between them"
                )


def _overlap(first: MemoryAccess, second: MemoryAccess) -> bool:
    if first.span.start >= second.span.stop or second.span.start >= first.span.stop:
        return False
    parts = ([access.span] if access.parts is None else access.parts for access in (first, second))
    return any(a.start < b.stop and b.start < a.stop for a, b in product(*parts))


def _verb(access: MemoryAccess) -> str:
    return "writes" if access.writes else "reads"
