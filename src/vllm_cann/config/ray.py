"""Preparing a launch on Ray."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING

from vllm_cann.config.env import CLUSTER_VARIABLES, DEVICE
from vllm_cann.config.network import is_late_server
from vllm_cann.errors import LaunchError
from vllm_cann.hardware.devices import VISIBLE_DEVICES

if TYPE_CHECKING:
    from vllm.config import ParallelConfig

RESOURCE = "NPU"  # on the cpu too: Ray's own resource "CPU" has no device numbers
_TIMEOUT_SECONDS = 60
# Runs in a subprocess: the engine is forked from this process, and a fork breaks Ray's connection.
_COUNT_SCRIPT = f"""
import ray
try:
    ray.init("auto", log_to_driver=False)
except ConnectionError:
    print("none")
else:
    both = ray.available_resources(), ray.cluster_resources()
    print(*(int(resources.get("{RESOURCE}", 0)) for resources in both))
"""
# A worker imports this with its node's variables, before vLLM adds the server's.
_UNSET_ON_NODE = {VISIBLE_DEVICES, "HCCL_IF_IP"} - os.environ.keys()


def pass_on_device(parallel: ParallelConfig) -> None:
    """Gives Ray's workers the device variable from their start.

    vLLM copies variables to a worker only after the worker has chosen its platform.
    """
    from ray.runtime_env import RuntimeEnv

    if device := os.environ.get(DEVICE):
        given = dict(parallel.ray_runtime_env or {})
        given["env_vars"] = {DEVICE: device} | given.get("env_vars", {})
        parallel.ray_runtime_env = RuntimeEnv(**given)


def pass_on_to_engines(ours: Iterable[str]) -> None:
    """Adds these variables to the list that vLLM copies to the engines that Ray places."""
    extra = "VLLM_RAY_EXTRA_ENV_VARS_TO_COPY"
    names = {*ours, *CLUSTER_VARIABLES} & os.environ.keys()
    os.environ[extra] = ",".join(sorted({*os.environ.get(extra, "").split(","), *names} - {""}))


def drop_servers_variables() -> None:
    """Removes from a worker's environment the variables that describe the server's node."""
    for name in _UNSET_ON_NODE:
        os.environ.pop(name, None)


def require_devices(parallel: ParallelConfig, cards: int) -> None:
    """Refuses a launch that Ray has too few devices for, where vLLM would wait half an hour.

    `cards` is the number of real devices on this host.
    """
    import ray

    if ray.is_initialized() or is_late_server(parallel):  # this very engine may hold the devices
        return
    needed = parallel.world_size * parallel.data_parallel_size_local
    start = f"""`ray start --resources '{{"{RESOURCE}": N}}'`"""
    if counts := _count_devices():
        free, total = counts
        if free < needed:
            raise LaunchError(
                f"This launch needs {needed} {RESOURCE}s, and the Ray cluster has {free} free of "
                f"{total}. Start more nodes first, or use fewer ranks. If Ray finds no cards on a "
                f"node, start that node with {start}."
            )
    elif cards < needed:
        raise LaunchError(
            f"No Ray cluster is running, and Ray would not find {needed} {RESOURCE}s on this host. "
            f"Start the nodes with {start}, or use --distributed-executor-backend mp."
        )


def _count_devices() -> tuple[int, int] | None:
    """The numbers of free and of all devices in the Ray cluster.

    None if there is no cluster, in which case vLLM starts one on this host.
    """
    fix = "Check RAY_ADDRESS and `ray status`."
    command = [sys.executable, "-c", _COUNT_SCRIPT]
    try:
        result = subprocess.run(command, capture_output=True, text=True, timeout=_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        raise LaunchError(f"Ray's head did not answer in {_TIMEOUT_SECONDS} s. {fix}") from None
    if result.returncode:
        cause = result.stderr.strip().rpartition("\n")[2]
        raise LaunchError(f"Ray cannot be reached ({cause}). {fix}")
    words = result.stdout.splitlines()[-1].split()
    return None if words == ["none"] else (int(words[0]), int(words[1]))
