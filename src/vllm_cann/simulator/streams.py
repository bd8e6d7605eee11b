"""When queued work runs, and whether its order is safe.

The device is as slow as it may be: nothing runs until the host waits. Host code that reads a
result or reuses a pinned buffer too early therefore gets wrong values. Between streams, vector
clocks find two uses of the same memory that no event orders, whichever happened to run first.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from vllm_cann.simulator.errors import SimulatorError

# For each stream, how many of its tasks are known to be over.
Clock = dict["Stream", int]


class Use(NamedTuple):
    span: range
    writes: bool


@dataclass(frozen=True)
class Task:
    name: str
    run: Callable[[], object]
    uses: Sequence[Use] = ()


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


Work = Task | Record | Wait | Reset | Group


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

    def submit(self, stream: Stream, work: Work) -> None:
        self._active.add(stream)
        stream.queue.append((next(self._order), self._host_clock, work))

    def finish(self, signal: Signal) -> None:
        """Block the host until the signal is recorded."""
        self.run()
        if self._fault:
            fault, self._fault = self._fault, None
            raise fault
        if signal.clock is None:
            self._abandon()
            raise SimulatorError("This would hang: a stream waits for an event that nobody records")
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
        while ready := [s for s in self._active if s.queue and _is_ready(s.queue[0][2])]:
            stream = min(ready, key=lambda s: s.queue[0][0])
            _, host_clock, work = stream.queue.popleft()
            try:
                self._perform(stream, host_clock, work)
            except BaseException as fault:  # not raised here: torch_npu's polls ignore errors
                self._abandon()
                self._fault = self._fault or fault

    def run_on_host(self, task: Task) -> None:
        """For a blocking copy, which is ordered after nothing but what the host has waited for."""
        self.submit(stream := Stream(device=-1), task)
        self.finish_streams(stream)
        self._host_clock = {s: tick for s, tick in self._host_clock.items() if s is not stream}

    def _perform(self, stream: Stream, host_clock: Clock, work: Work) -> None:
        clock = stream.clock = _merged(stream.clock, host_clock)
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
        for other in self._active:
            if other is not stream:
                _check_order(task, other, known=stream.clock.get(other, 0))
        for use in task.uses:
            stream.history.pop(use, None)
            stream.history[use] = tick, task.name
        task.run()

    def _abandon(self) -> None:
        """A fault ends all queued work, but later work runs, so that a program can report it."""
        for stream in self._active:
            for _, _, work in stream.queue:
                if isinstance(work, Record):
                    work.signal.clock = {}
            stream.queue.clear()
            stream.history.clear()


def _is_ready(work: Work) -> bool:
    return not isinstance(work, Wait) or work.signal.clock is not None


def _merged(first: Clock, second: Clock) -> Clock:
    return first | {s: tick for s, tick in second.items() if tick > first.get(s, 0)}


def _check_order(task: Task, other: Stream, known: int) -> None:
    for earlier, (tick, name) in reversed(other.history.items()):
        if tick <= known:
            return
        for use in task.uses:
            overlaps = use.span.start < earlier.span.stop and earlier.span.start < use.span.stop
            if overlaps and (use.writes or earlier.writes):
                raise SimulatorError(
                    f"A race: {task.name} {_verb(use)} memory that {name} {_verb(earlier)} on "
                    "another stream, with no event between them"
                )


def _verb(use: Use) -> str:
    return "writes" if use.writes else "reads"
