"""The VLLM_CANN_* variables."""

import difflib
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from vllm_cann.errors import LaunchError
from vllm_cann.hardware import CHIPS, Chip
from vllm_cann.hardware.cards import has_ascend_card, installed_chip

DEVICE, CPU_LEVEL, CPU_THREADS = VARIABLES = (
    "VLLM_CANN_DEVICE",
    "VLLM_CANN_CPU_LEVEL",
    "VLLM_CANN_CPU_THREADS",
)
SERVERS_ON_HOST = "_VLLM_CANN_SERVERS_ON_HOST"  # from `vllm-cann split`, to its servers
DRY_RUN = "_VLLM_CANN_DRY_RUN"  # from `vllm-cann check`
DEVICES = ("cpu", "npu", *(f"sim-{name}" for name in CHIPS))
CPU_LEVELS = ("avx512_bf16", "avx512_vnni", "avx512", "avx2", "neon_dot", "neon", "portable")


@dataclass(frozen=True)
class Settings:
    device: str
    chip: Chip | None  # None on cpu
    cpu_level: str | None  # None: the best that the processor runs
    cpu_threads: int | None  # None: one for each core that the process may use
    is_dry_run: bool = False  # the launch is only checked, and may be meant for other hosts

    @classmethod
    def from_environment(cls, environment: Mapping[str, str] = os.environ) -> "Settings":
        device = _choice(environment, DEVICE, DEVICES) or ("npu" if has_ascend_card() else "cpu")
        simulated = CHIPS.get(device.removeprefix("sim-"))
        return cls(
            device=device,
            chip=installed_chip(environment) if device == "npu" else simulated,
            cpu_level=_choice(environment, CPU_LEVEL, CPU_LEVELS),
            cpu_threads=_count(environment, CPU_THREADS),
            is_dry_run=bool(environment.get(DRY_RUN)),
        )

    @property
    def is_simulated(self) -> bool:
        return self.device.startswith("sim-")


def suggestion(word: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    """A sentence that offers the nearest known word, or nothing."""
    nearest = difflib.get_close_matches(word, list(known), n=1, cutoff=cutoff)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def _choice(environment: Mapping[str, str], name: str, choices: tuple[str, ...]) -> str | None:
    value = environment.get(name, "").strip().lower()
    if value and value not in choices:
        raise LaunchError(
            f"{name}={environment[name]} is unknown.{suggestion(value, choices)} "
            f"Unset it, or choose from: {', '.join(choices)}."
        )
    return value or None


def _count(environment: Mapping[str, str], name: str) -> int | None:
    value = environment.get(name, "").strip()
    if value and not (value.isdecimal() and int(value) > 0):
        raise LaunchError(f"{name}={value} is not a count. Unset it, or give a number from 1 up.")
    return int(value) if value else None
