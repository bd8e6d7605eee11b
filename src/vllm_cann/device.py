"""Choosing the back end from the settings."""

import sys
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING

from vllm_cann.config import Settings
from vllm_cann.config.env import CPU_LEVEL, CPU_THREADS, DEVICE
from vllm_cann.errors import LaunchError
from vllm_cann.hardware import Chip
from vllm_cann.hardware.devices import VISIBLE_DEVICES
from vllm_cann.ops import Backend

if TYPE_CHECKING:  # it imports vLLM's configuration, which imports this to find the platform
    from vllm_cann.config.ascend import TorchairOptions

_current: Backend | None = None


def load_torch_npu(settings: Settings) -> None:
    """Imports torch_npu, over the simulator or over CANN. This opens no device."""
    assert settings.chip is not None
    if settings.is_simulated:
        from vllm_cann import simulator

        simulator.install(settings.chip)
        return
    try:
        import_module("torch_npu")
    except (ImportError, OSError, RuntimeError) as error:
        is_hidden = sys.modules.get("torch_npu", ...) is None  # by vllm_cann_no_cann.pth
        cause = "this host has neither a card nor CANN." if is_hidden else error
        raise LaunchError(
            f"The device is npu, but torch_npu does not load: {cause}\nInstall the Ascend driver "
            f"and CANN, and source CANN's set_env.sh; or set {DEVICE} to cpu or sim-a2."
        ) from error


def check_device(settings: Settings) -> None:
    """Refuse settings that this machine cannot serve, without opening a device."""
    if settings.chip is not None:
        load_torch_npu(settings)
        settings.visible_devices()
        return
    import torch
    from vllm.utils.torch_utils import available_cpu_count

    from vllm_cann.backends.cpu import runnable_levels

    if torch.accelerator.current_accelerator() is None:
        raise LaunchError(
            "vLLM's model loader fails on the CPU build of torch, unless CANN is there too. For "
            "the cpu device, install torch from PyPI; it needs no GPU."
        )
    if settings.cpu_level not in (None, *runnable_levels()):
        raise LaunchError(
            f"This host cannot run {CPU_LEVEL}={settings.cpu_level}: its processor, its operating "
            "system or the compiler that built vllm-cann lacks those instructions. "
            f"Unset it, or choose from: {', '.join(runnable_levels())}."
        )
    if (settings.cpu_threads or 0) > available_cpu_count():
        raise LaunchError(
            f"{CPU_THREADS}={settings.cpu_threads} is more than the {available_cpu_count()} cores "
            "that this process may use, by its affinity and cgroup. Lower it, or unset it."
        )


def current_backend() -> Backend:
    """The back end that this process's worker opened, or else one with default options."""
    return _current or open_backend(Settings.from_environment())


def open_backend(
    settings: Settings,
    index: int = 0,
    nz_mode: int = 1,
    compiling: "TorchairOptions | None" = None,
) -> Backend:
    global _current
    check_device(settings)
    if settings.chip is None:
        _current = _cpu_backend(settings)
    else:
        _check_card(settings.chip, index)
        _current = _ascend_backend(settings.chip, index, nz_mode, compiling)
    return _current


def _ascend_backend(
    chip: Chip, index: int, nz_mode: int, compiling: "TorchairOptions | None"
) -> Backend:
    from vllm_cann.backends.ascend import AscendBackend

    if compiling is None:
        return AscendBackend(chip, index, nz_mode)
    from vllm_cann.backends.ascend.compile_cache import CompileCache
    from vllm_cann.backends.ascend.compiled import NpugraphBackend
    from vllm_cann.backends.ascend.ge import GeBackend

    cache = None
    if compiling.use_cached_graph:
        cache = CompileCache(compiling.cache_folder, compiling.most_cache_bytes)
    if not compiling.uses_ge:
        return NpugraphBackend(chip, index, nz_mode, cache)
    switches = compiling.enable_view_optimize, compiling.enable_frozen_parameter
    return GeBackend(chip, index, nz_mode, cache, *switches)


@cache
def _cpu_backend(settings: Settings) -> Backend:
    from vllm.utils.torch_utils import available_cpu_count

    from vllm_cann.backends.cpu import CpuBackend, runnable_levels
    from vllm_cann.backends.cpu.level_check import first_correct_library

    levels = [settings.cpu_level] if settings.cpu_level else runnable_levels()
    library = first_correct_library(levels)
    return CpuBackend(library, settings.cpu_threads or available_cpu_count())


def _check_card(chip: Chip, index: int) -> None:
    from torch_npu import npu

    if index >= npu.device_count():
        raise LaunchError(
            f"CANN sees {npu.device_count()} devices, and this worker needs number {index}. Check "
            f"the driver with `npu-smi info`, and {VISIBLE_DEVICES}."
        )
    if (version := npu.get_soc_version()) not in chip.soc_versions:
        raise LaunchError(
            f"The card has SoC version {version}, so it is not the {chip} that it was taken for. "
            "Set SOC_VERSION to the card's."
        )
