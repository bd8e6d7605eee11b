"""A strict simulator of CANN, which runs below the real torch_npu wheel."""

import contextlib
import os
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from vllm_cann.hardware import Chip
from vllm_cann.simulator import datadist
from vllm_cann.simulator.cann import COUNTERS, Cann
from vllm_cann.simulator.device_work import DeviceWork
from vllm_cann.simulator.dispatch import Dispatcher
from vllm_cann.simulator.errors import SimulatorError
from vllm_cann.simulator.hccl import Hccl
from vllm_cann.simulator.runtime import Runtime
from vllm_cann.simulator.streams import TrafficCounter

__all__ = ["Counts", "Simulator", "SimulatorError", "install"]


@dataclass
class Counts:
    """The work that the host gave the device within `Simulator.counting`."""

    launches: int = 0  # kernels and copies within the device, outside captures and task updates
    syncs: int = 0
    copies_to_device: int = 0
    copies_to_host: int = 0
    replays: int = 0
    updated_launches: int = 0  # kernels given to task updates
    operators: Counter[str] = field(default_factory=Counter)  # launched, captured or updated
    collectives: Counter[str] = field(default_factory=Counter)  # launched or replayed
    bytes_sent: Counter[str] = field(default_factory=Counter)  # to other ranks, by collective
    # The rest is by operator, for calls that were launched or captured. "contiguous" stands for
    # the copies that CANN makes of strided inputs, and back into strided outputs.
    kernels: Counter[str] = field(default_factory=Counter)
    ai_cpu: Counter[str] = field(default_factory=Counter)  # calls that run on the AI CPU
    # The bytes of caches, states and tables that a call copies in full to use a part of them.
    whole_copies: Counter[str] = field(default_factory=Counter)

    def add_work(self, work: DeviceWork) -> None:
        self.kernels.update([work.name, *["contiguous"] * work.strided_copies])
        if work.runs_on_ai_cpu:
            self.ai_cpu[work.name] += 1
        if work.whole_copy_bytes:
            self.whole_copies[work.name] += work.whole_copy_bytes


class Simulator:
    def __init__(self, chip: Chip) -> None:
        if sys.modules.get("torch_npu") is not None:
            raise SimulatorError(
                "torch_npu has loaded a real CANN. Set VLLM_CANN_DEVICE before Python starts."
            )
        self.chip = chip
        self.runtime = Runtime(chip)
        self._cann = Cann(chip, self.runtime)
        hccl = Hccl(self.runtime)
        _launch_directly()
        self._cann.import_torch_npu()
        self._dispatcher = Dispatcher(self._cann, self.runtime, hccl)
        self._cann.handlers.update({b"hccl": hccl, b"dispatcher": self._dispatcher})
        self._dispatcher.attach()
        datadist.install(self.runtime)

    @contextlib.contextmanager
    def counting(self) -> Iterator[Counts]:
        """Count the host's device work within the block. The counts are complete when it exits."""
        counts = Counts()
        state = self._cann.state
        before = [getattr(state, name) for name in COUNTERS]
        self._dispatcher.on_launch.append(lambda name: counts.operators.update([name]))
        self._dispatcher.on_work.append(counts.add_work)
        timeline = self.runtime.timeline
        traffic = TrafficCounter(counts.collectives, counts.bytes_sent)
        with timeline.lock:
            timeline.traffic.append(traffic)
        try:
            yield counts
        finally:
            with timeline.lock:
                if traffic.unknown:  # MC2's byte count is known only once it runs
                    timeline.run_until(lambda: not traffic.unknown)
                timeline.traffic.remove(traffic)
            self._dispatcher.on_launch.pop()
            self._dispatcher.on_work.pop()
            for name, start in zip(COUNTERS, before, strict=True):
                setattr(counts, name, getattr(state, name) - start)

    def go_dry(self) -> None:
        """Switch to a dry run (see dry.py), in which this process stands for all ranks."""
        _launch_directly()
        self.runtime.is_dry = True
        self.runtime.memory.poisons_new_memory = False

    @contextlib.contextmanager
    def hollow(self) -> Iterator[None]:
        """Count device work without checking or running it, to measure the host's time alone.

        None of the simulator's Python runs. Everything that is read from the device is zero.
        """
        with self.runtime.lock:
            self.runtime.finish_device()
        self._dispatcher.detach()
        self._cann.state.is_hollow = True
        try:
            yield
        finally:
            self._cann.state.is_hollow = False
            self._cann.take_launch()
            self._dispatcher.attach()


def _launch_directly() -> None:
    """Turn off torch_npu's task queue, so that an operator's own thread launches its kernels."""
    os.environ["TASK_QUEUE_ENABLE"] = "0"


_installed: Simulator | None = None


def install(chip: Chip) -> Simulator:
    """Install the simulator and import torch_npu above it. No device is opened yet."""
    global _installed
    _installed = _installed or Simulator(chip)
    if _installed.chip != chip:
        raise SimulatorError(f"This process already simulates the {_installed.chip}.")
    return _installed
