"""The plugin's VLLM_CANN_* variables, and the names of the variables that CANN reads."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Literal, get_args

from pydantic import BeforeValidator

from vllm_cann.config.options import Count, Only, OptionGroup, PositiveCount
from vllm_cann.config.options import suggestion as suggestion
from vllm_cann.hardware import CHIPS, Chip
from vllm_cann.hardware.devices import (
    VISIBLE_DEVICES,
    device_count,
    has_ascend_card,
    installed_chip,
    visible_devices,
)

DEVICE = "VLLM_CANN_DEVICE"
CPU_LEVEL = "VLLM_CANN_CPU_LEVEL"
CPU_THREADS = "VLLM_CANN_CPU_THREADS"
STALL_TIMEOUT = "VLLM_CANN_STALL_TIMEOUT_SECONDS"
VARIABLES = DEVICE, CPU_LEVEL, CPU_THREADS, STALL_TIMEOUT
SERVERS_ON_HOST = "_VLLM_CANN_SERVERS_ON_HOST"  # from `vllm-cann split`, to its servers
DRY_RUN = "_VLLM_CANN_DRY_RUN"  # from `vllm-cann check`
_Device = Literal["cpu", "npu", "sim-310p", "sim-a2", "sim-a3"]
_Level = Literal[
    "amx",
    "avx512_bf16",
    "avx512_vnni",
    "avx512",
    "avx2_vnni",
    "avx2",
    "neon_i8mm",
    "neon_dot",
    "neon",
    "portable",
]
DEVICES = get_args(_Device)
CPU_LEVELS = get_args(_Level)
_ANY_CASE = BeforeValidator(str.lower)

# Read below the plugin, by CANN, torch_npu and gloo. The first describe one node.
NODE_VARIABLES = (
    VISIBLE_DEVICES,
    "SOC_VERSION",
    "HCCL_IF_IP",
    "HCCL_SOCKET_IFNAME",
    "GLOO_SOCKET_IFNAME",
    "TP_SOCKET_IFNAME",
)
CLUSTER_VARIABLES = (
    "PYTORCH_NPU_ALLOC_CONF",
    "TASK_QUEUE_ENABLE",
    "CPU_AFFINITY_CONF",
    "ACL_OP_INIT_MODE",
    "ASCEND_LAUNCH_BLOCKING",
    "ASCEND_CONNECT_TIMEOUT",
    "HCCL_OP_EXPANSION_MODE",
    "HCCL_BUFFSIZE",
    "HCCL_CONNECT_TIMEOUT",
    "HCCL_EXEC_TIMEOUT",
    "HCCL_DETERMINISTIC",
    "HCCL_INTRA_PCIE_ENABLE",
    "HCCL_INTRA_ROCE_ENABLE",
)


class DeviceVariables(OptionGroup):
    device: Annotated[_Device | None, _ANY_CASE, Only(DEVICE)] = None
    """Unset: `npu` if there is an Ascend card, else `cpu`."""
    cpu_level: Annotated[_Level | None, _ANY_CASE, Only(CPU_LEVEL)] = None
    """The SIMD kernels of `cpu`. Unset: the best that the processor runs. At start, `amx` and the
    `neon` levels are checked against `portable`. If one fails, the next level is used with a
    warning, unless it was named here."""
    cpu_threads: Annotated[PositiveCount | None, Only(CPU_THREADS)] = None
    """The number of kernel threads on `cpu`. The default and the maximum is the number of cores
    that the affinity and the cgroup's quota allow."""
    stall_timeout: Annotated[Count, Only(STALL_TIMEOUT)] = 45
    """The engine ends after this many seconds in which a process is stopped, a node is silent, or
    no rank makes progress in a step. 0 turns the check off, as for a debugger."""


@dataclass(frozen=True)
class Settings:
    device: str
    chip: Chip | None  # None on cpu
    cpu_level: str | None
    cpu_threads: int | None
    is_dry_run: bool = False  # the launch is only checked, and may be meant for other hosts
    stall_timeout: int = 0  # seconds

    @classmethod
    def from_environment(cls, environment: Mapping[str, str] = os.environ) -> "Settings":
        given = DeviceVariables.from_environment(environment)
        device = given.device or ("npu" if has_ascend_card() else "cpu")
        simulated = CHIPS.get(device.removeprefix("sim-"))
        return cls(
            device=device,
            chip=installed_chip(environment) if device == "npu" else simulated,
            cpu_level=given.cpu_level,
            cpu_threads=given.cpu_threads,
            is_dry_run=bool(environment.get(DRY_RUN)),
            stall_timeout=given.stall_timeout,
        )

    @property
    def is_simulated(self) -> bool:
        return self.device.startswith("sim-")

    def visible_devices(self) -> list[int]:
        assert self.chip is not None
        files = 0 if self.is_simulated else device_count()
        return visible_devices(files or self.chip.devices_per_node)
