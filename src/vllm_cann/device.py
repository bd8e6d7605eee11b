"""Choosing the back end from the settings."""

from functools import cache

from vllm.utils.torch_utils import available_cpu_count

from vllm_cann.backends.cpu import CpuBackend, KernelLibrary, runnable_levels
from vllm_cann.errors import LaunchError
from vllm_cann.ops import Backend
from vllm_cann.settings import Settings
from vllm_cann.settings.environment import CPU_LEVEL, CPU_THREADS, DEVICE


def check_device(settings: Settings) -> None:
    """Refuse settings that this machine cannot serve, without opening a device."""
    if settings.device != "cpu":
        raise LaunchError(
            f"The device {settings.device} needs the Ascend back end, which this version does not "
            f"have. Set {DEVICE}=cpu."
        )
    if settings.cpu_level not in (None, *runnable_levels()):
        raise LaunchError(
            f"This processor cannot run {CPU_LEVEL}={settings.cpu_level}. "
            f"Unset it, or choose from: {', '.join(runnable_levels())}."
        )
    if (settings.cpu_threads or 0) > available_cpu_count():
        raise LaunchError(
            f"{CPU_THREADS}={settings.cpu_threads} is more than the {available_cpu_count()} cores "
            "that this process may use, by its affinity and cgroup. Lower it, or unset it."
        )


@cache
def current_backend() -> Backend:
    """This process's back end, opened on first use."""
    settings = Settings.from_environment()
    check_device(settings)
    library = KernelLibrary.installed(settings.cpu_level or runnable_levels()[0])
    return CpuBackend(library, settings.cpu_threads or available_cpu_count())
