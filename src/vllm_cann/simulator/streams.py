"""When queued work runs, and whether its order is safe.

The device is as slow as it may be: nothing runs until the host waits. Host code that reads a
result or reuses a pinned buffer too early therefore gets wrong values. Between streams, vector
clocks find two uses of the same memory that no event orders, whichever happened to run first.

Other ranks wait for a collective whatever this host does, so a thread runs the work up to it.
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
from vllm_cann.simulator.links import Link, Outcome, Parcel

_RECHECK_SECONDS = 60  # every change is signalled, and a link has its own time limit

# For each stream, how many of its tasks are known to be over.
Clock = dict["Stream", int]


class Use(NamedTuple):
    span: range
    writes: bool
    parts: tuple[range, ...] | None = None  # all that it touches, such as some blocks of a cache


@dataclass(frozen=True)
class Task:
    name: str
    run: Callable[[], object]
    uses: Sequence[Use] | Callable[[], Sequence[Use]] = ()  # which may depend on device values


@dataclass(eq=False)
class Signal:
    """A point in a stream's work. It has a clock once the stream has got there."""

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
class Group:
    """Tasks in a graph that an update may replace. Its span stands for their arguments."""

    tasks: list[Task]
    span: range


@dataclass(frozen=True)
class Exchange:
    """A collective. Its stream stands still between `pack` and `unpack`, and others go on."""

    name: str
    uses: Sequence[Use]
    link: Link
    peers: Sequence[int]
    pack: Callable[[], tuple[dict[int, Parcel], int]]  # with the bytes sent, if they vary
    unpack: Callable[[dict[int, bytes]], None]
    bytes_sent: int | None  # None if the device's values decide


@dataclass(eq=False)
class Traffic:
    collectives: Counter[str] = field(default_factory=Counter)
    bytes_sent: Counter[str] = field(default_factory=Counter)
    unknown: set[int] = field(default_factory=set)  # queued exchanges whose bytes are yet to add


Work = Task | Record | Wait | Reset | Group | Exchange


@dataclass(eq=False)
class Stream:
    device: int
    queue: deque[tuple[int, Clock, Work]] = field(default_factory=deque)
    clock: Clock = field(default_factory=dict)
    history: dict[Use, tuple[int, str]] = field(default_factory=dict)  # the latest last


class Timeline:
    def __init__(self) -> None:
        self._active: set[Stream] = set()  # those with work that the host has not seen end
        self._host_clock: Clock = {}
        self._order = count()
        self._fault: BaseException | None = None  # until the host has waited, and so seen it
        self.lock = threading.Condition()  # re-entrant; a host that waits for a peer gives it up
        self.traffic: list[Traffic] = []  # those that are counting
        self._unsent: dict[Link, deque[int]] = {}  # a link's calls start in the host's order
        self._in_flight: set[Signal] = set()
        self._driver: threading.Thread | None = None
        self._host: int | None = None  # the thread that queued the latest collective
        self._awaited: dict[int, Callable[[], object]] = {}  # by thread

    def submit(self, stream: Stream, work: Work) -> None:
        self._active.add(stream)
        stream.queue.append((order := next(self._order), self._host_clock, work))
        if isinstance(work, Exchange):
            self._host = threading.get_ident()
            self._unsent.setdefault(work.link, deque()).append(order)
            for traffic in self.traffic if work.name != "recv" else ():
                traffic.collectives[work.name] += 1
                traffic.bytes_sent[work.name] += work.bytes_sent or 0
                if work.bytes_sent is None:
                    traffic.unknown.add(order)
            if self._driver is None:
                self._driver = threading.Thread(target=self._drive, name="device", daemon=True)
                self._driver.start()
        if isinstance(work, Exchange) or (self._unsent and len(stream.queue) == 1):
            self.lock.notify_all()

    def run_until(self, is_done: Callable[[], object]) -> None:
        """Or until a fault, or until nothing is left that other ranks could set going."""
        self.run()
        while not is_done() and self._in_flight and not self._fault:
            self._awaited[threading.get_ident()] = is_done
            try:
                self.lock.wait(_RECHECK_SECONDS)
            finally:
                del self._awaited[threading.get_ident()]
            self.run()

    def is_host_waiting(self) -> bool:
        """Then it queues no other collective until one has ended."""
        return self._host in self._awaited and not (self._fault or self._awaited[self._host]())

    def has_unsent(self, link: Link) -> bool:
        return link in self._unsent

    def can_run(self) -> bool:
        return any(stream.queue and self._is_ready(stream) for stream in self._active)

    def finish(self, signal: Signal) -> None:
        """Block the host until the signal is recorded."""
        self.run_until(lambda: signal.clock is not None)
        if self._fault:
            fault, self._fault = self._fault, None
            raise fault
        if signal.clock is None:
            fault = SimulatorError(
                "This would hang: a stream waits for an event that nobody records"
            )
            self._abandon(fault)
            raise fault
        self.observe(signal)

    def observe(self, signal: Signal) -> None:
        """The host has learnt that the signal is recorded."""
        assert signal.clock is not None
        self._host_clock = _merged(self._host_clock, signal.clock)
        if not any(stream.queue for stream in self._active):
            for stream in [s for s in self._active if s.clock.get(s) == self._host_clock.get(s)]:
                stream.history.clear()
                self._active.remove(stream)

    def finish_streams(self, *streams: Stream) -> None:
        """With none given, all of them."""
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
            if isinstance(work, Exchange):
                self._start(stream, order, work)
            else:
                stream.queue.popleft()
                self._perform(stream, work)
        except BaseException as fault:  # not raised here: torch_npu's polls ignore errors
            self._abandon(fault)
            self._fault = self._fault or fault
        return True

    def _is_ready(self, stream: Stream) -> bool:
        order, _, work = stream.queue[0]
        if isinstance(work, Exchange):
            return self._unsent[work.link][0] == order
        return not isinstance(work, Wait) or work.signal.clock is not None

    def _drive(self) -> None:
        with self.lock:
            while True:
                # A collection here could free a tensor, and so wait for torch_npu's allocator,
                # which the host may hold while it waits for this lock.
                was_collecting = gc.isenabled()
                gc.disable()
                while self._unsent and self._step():
                    pass
                if was_collecting:
                    gc.enable()
                self.lock.wait(_RECHECK_SECONDS)

    def _start(self, stream: Stream, order: int, exchange: Exchange) -> None:
        self._run_task(stream, Task(exchange.name, lambda: None, exchange.uses))
        parcels, sent = exchange.pack()
        for traffic in self.traffic:
            if order in traffic.unknown:
                traffic.unknown.remove(order)
                traffic.bytes_sent[exchange.name] += sent
        self._unsent[exchange.link].popleft()
        if not self._unsent[exchange.link]:
            del self._unsent[exchange.link]

        arrival, outcomes = Signal(), list[Outcome]()
        unpack = Task(exchange.name, partial(_unpack, exchange, outcomes), exchange.uses)
        stream.queue[0] = order, {}, unpack
        stream.queue.appendleft((order, {}, Wait(arrival)))
        self._in_flight.add(arrival)
        exchange.link.post(parcels, partial(self._arrive, arrival, outcomes))

    def _arrive(self, arrival: Signal, outcomes: list[Outcome], outcome: Outcome) -> None:
        outcomes.append(outcome)
        with self.lock:
            arrival.clock = {}
            self._in_flight.discard(arrival)
            self.lock.notify_all()

    def run_on_host(self, task: Task) -> None:
        """For a blocking copy, which is ordered after nothing but what the host has waited for."""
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
            case Group(tasks, span):
                self._run_task(stream, Task("a replay", lambda: None, [Use(span, False)]))
                for task in tasks:
                    self._run_task(stream, task)
            case Task():
                self._run_task(stream, work)

    def _run_task(self, stream: Stream, task: Task) -> None:
        tick = stream.clock[stream] = stream.clock.get(stream, 0) + 1
        uses = task.uses() if callable(task.uses) else task.uses
        for other in self._active:
            if other is not stream:
                _check_order(task.name, uses, other, known=stream.clock.get(other, 0))
        for use in uses:
            stream.history.pop(use, None)
            stream.history[use] = tick, task.name
        task.run()

    def _abandon(self, fault: BaseException) -> None:
        """A fault ends all queued work, but later work runs, so that a program can report it."""
        queued = sorted((entry for s in self._active for entry in s.queue), key=lambda e: e[0])
        notice = Parcel(f"nothing, after a fault: {fault}", "a fault")
        for _, _, work in queued:
            if isinstance(work, Exchange):  # or its peers would wait in vain
                work.link.post(dict.fromkeys(work.peers, notice), lambda _: None)
        self._unsent.clear()
        self._in_flight.clear()
        self.lock.notify_all()
        for stream in self._active:
            for _, _, work in stream.queue:
                if isinstance(work, Record):
                    work.signal.clock = {}
            stream.queue.clear()
            stream.history.clear()


def _unpack(exchange: Exchange, outcomes: list[Outcome]) -> None:
    if isinstance(outcomes[0], Exception):
        raise outcomes[0]
    exchange.unpack(outcomes[0])


def _merged(first: Clock, second: Clock) -> Clock:
    return first | {s: tick for s, tick in second.items() if tick > first.get(s, 0)}


def _check_order(task: str, uses: Sequence[Use], other: Stream, known: int) -> None:
    for earlier, (tick, name) in reversed(other.history.items()):
        if tick <= known:
            return
        for use in uses:
            if (use.writes or earlier.writes) and _overlap(use, earlier):
                raise SimulatorError(
                    f"A race: {task} {_verb(use)} memory that {name} {_verb(earlier)} on "
                    "another stream, with no event between them"
                )


def _overlap(one: Use, other: Use) -> bool:
    if one.span.start >= other.span.stop or other.span.start >= one.span.stop:
        return False
    parts = ([use.span] if use.parts is None else use.parts for use in (one, other))
    return any(a.start < b.stop and b.start < a.stop for a, b in product(*parts))


def _verb(use: Use) -> str:
    return "writes" if use.writes else "reads"
