"""A strict stand-in for CANN, below the real torch_npu wheel."""

import contextlib
import os
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from vllm_cann.hardware import Chip
from vllm_cann.simulator import datadist
from vllm_cann.simulator.cann import COUNTERS, Cann
from vllm_cann.simulator.dispatch import Dispatcher
from vllm_cann.simulator.errors import SimulatorError
from vllm_cann.simulator.hccl import Hccl
from vllm_cann.simulator.runtime import Runtime
from vllm_cann.simulator.streams import Traffic

__all__ = ["Counts", "Simulator", "SimulatorError", "install"]


@dataclass
class Counts:
    launches: int = 0  # kernels and copies within the device, outside captures and task updates
    syncs: int = 0
    copies_to_device: int = 0
    copies_to_host: int = 0
    replays: int = 0
    updated_launches: int = 0  # kernels given to task updates
    operators: Counter[str] = field(default_factory=Counter)  # launched, captured or updated
    collectives: Counter[str] = field(default_factory=Counter)  # launched or replayed
    bytes_sent: Counter[str] = field(default_factory=Counter)  # by them, to other ranks


class Simulator:
    def __init__(self, chip: Chip) -> None:
        if sys.modules.get("torch_npu") is not None:
            raise SimulatorError(
                "torch_npu has loaded a real CANN. Set VLLM_CANN_DEVICE before Python starts."
            )
        self.chip, self.runtime = chip, Runtime(chip)
        self._cann, hccl = Cann(chip, self.runtime), Hccl(self.runtime)
        _launch_directly()
        self._cann.import_torch_npu()
        self._dispatcher = Dispatcher(self._cann, self.runtime, hccl)
        self._cann.parts.update({b"hccl": hccl, b"dispatcher": self._dispatcher})
        self._dispatcher.attach()
        datadist.install(self.runtime)

    @contextlib.contextmanager
    def counting(self) -> Iterator[Counts]:
        """What the host asks of the device within the block, filled in when that ends."""
        counts, state = Counts(), self._cann.state
        before = [getattr(state, name) for name in COUNTERS]
        self._dispatcher.on_launch.append(lambda name: counts.operators.update([name]))
        timeline, traffic = self.runtime.timeline, Traffic(counts.collectives, counts.bytes_sent)
        with timeline.lock:
            timeline.traffic.append(traffic)
        try:
            yield counts
        finally:
            with timeline.lock:
                if traffic.unknown:  # how much MC2 sends is known only once it runs
                    timeline.run_until(lambda: not traffic.unknown)
                timeline.traffic.remove(traffic)
            self._dispatcher.on_launch.pop()
            for name, start in zip(COUNTERS, before, strict=True):
                setattr(counts, name, getattr(state, name) - start)

    def go_dry(self) -> None:
        """From now on as dry.py says, with this process standing for every rank of its groups."""
        _launch_directly()
        self.runtime.is_dry, self.runtime.memory.poisons_new_memory = True, False

    @contextlib.contextmanager
    def hollow(self) -> Iterator[None]:
        """Count work but neither check nor do it, and run no Python of the simulator's.

        What is left is the host's own time. Whatever is read back from the device is zero.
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
    """Kernels must be launched by the thread that called their operator."""
    os.environ["TASK_QUEUE_ENABLE"] = "0"


_installed: Simulator | None = None


def install(chip: Chip) -> Simulator:
    """Put the simulator below torch_npu and import that. No device is opened yet."""
    global _installed
    _installed = _installed or Simulator(chip)
    if _installed.chip != chip:
        raise SimulatorError(f"This process already simulates the {_installed.chip}.")
    return _installed
