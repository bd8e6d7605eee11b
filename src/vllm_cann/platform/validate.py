"""Checks a launch, and adapts vLLM's configuration to the plugin.

Each module in `vllm_cann.config` offers some of three functions, which are called from here:
`apply_defaults` changes the configuration, `problems` gives the reasons to refuse the launch, and
`options_without_effect` gives the options to warn about.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from enum import Enum
from typing import Protocol

from vllm import envs
from vllm.config import CompilationMode, CUDAGraphMode, ParallelConfig, VllmConfig
from vllm.config.utils import is_runtime_default
from vllm.logger import init_logger

from vllm_cann.config import (
    Settings,
    catalog,
    datadist,
    dots3_note,
    encoder_decoder,
    gemma,
    hccl,
    ignored,
    kv_transfer,
    lora,
    mamba,
    model_files,
    network,
    parallel_checks,
    ray,
    rope,
    scheduler,
    sparse,
    spec_decode,
    stores,
    tuning,
    unsupported,
)
from vllm_cann.config.parallel import adopt_vllm_options
from vllm_cann.device import check_device
from vllm_cann.errors import LaunchError, UnknownVariableError
from vllm_cann.hardware.devices import VISIBLE_DEVICES
from vllm_cann.models import choose_implementation
from vllm_cann.quantization import registry as quantization

logger = init_logger("vllm.cann")

_RUNNER_VARIABLE = "VLLM_USE_V2_MODEL_RUNNER"


class PlatformDefaults(Protocol):
    """What `apply_defaults` needs from a platform class."""

    worker_class: str
    default_graph_mode: str

    def apply_device_defaults(self, vllm_config: VllmConfig) -> None: ...

    def check_memory(self, vllm_config: VllmConfig) -> None: ...


def check_environment(hard_fail: bool) -> None:
    """Does what vLLM's `validate_environ` does, but also knows the plugin's variables."""
    check_device(Settings.from_environment())
    misspelt = catalog.unknown_variables()  # otherwise `apply_defaults` warns about these
    if hard_fail and misspelt:
        lines = (f"{name} is not a setting.{hint}" for name, hint in misspelt.items())
        raise UnknownVariableError("\n".join(lines))
    known = {*envs.environment_variables, *catalog.VARIABLES, *ignored.VARIABLES, *misspelt}
    for name, value in os.environ.items():
        if name == _RUNNER_VARIABLE:
            if value != "1":
                raise ValueError(f"{name}={value} is no longer supported. Unset it.")
            logger.warning("%s=1 is redundant and can be unset.", name)
        elif hint := envs.removed_environment_variables.get(name):
            raise ValueError(f"{name} has been removed. {hint}")
        elif name.startswith("VLLM_") and name not in known:
            message = f"Unknown vLLM environment variable detected: {name}"
            if hard_fail:
                raise ValueError(message)
            logger.warning("%s", message)


def apply_defaults(config: VllmConfig, platform: PlatformDefaults) -> None:
    """Adapts the configuration, or raises a `LaunchError` that lists every problem."""
    parallel = config.parallel_config
    compilation = config.compilation_config
    if config.model_config is None:  # vLLM's placeholder, outside any engine
        compilation.mode = CompilationMode.NONE
        return
    # vLLM comes here again once the weights are loaded and its own defaults are filled in.
    is_first_pass = parallel.worker_cls == "auto" or is_runtime_default(
        compilation.ir_enable_torch_wrap
    )
    settings = Settings.from_environment()
    should_warn = is_first_pass and not network.is_late_server(parallel)

    def warn(options: Iterable[tuple[str, str]]) -> None:
        for option, remark in options if should_warn else ():
            logger.warning("%s has no effect on %s.%s", option, settings.device, remark)

    with _logging_changes(config):
        platform.apply_device_defaults(config)
        if is_runtime_default(compilation.cudagraph_mode):
            compilation.cudagraph_mode = _default_graph_mode(config, platform)
        adopt_vllm_options(config)
        gemma.apply_defaults(config)
        dots3_note.apply_defaults(config)
        warn(catalog.names_without_effect(config))  # first, as a typo may explain a refusal
        warn(tuning.turn_off_unusable(config, settings.chip))
        for module in sparse, scheduler, quantization, encoder_decoder, mamba, kv_transfer, stores:
            module.apply_defaults(config)
        if problems := list(_problems(config, settings)):
            raise LaunchError("\n".join(problems))
        if is_first_pass:
            model_files.check_generation_config(config.model_config)
            platform.check_memory(config)
            _prepare_nodes(parallel, settings)
            choose_implementation(config.model_config)
            warn(_options_without_effect(config, settings))
            for remark in *datadist.remarks(config), *hccl.remarks(config, settings.chip):
                logger.warning("%s", remark)
        if parallel.worker_cls == "auto":
            parallel.worker_cls = platform.worker_class
        if parallel.use_sequence_parallel_moe:  # vLLM's models would split tokens by themselves
            parallel.all2all_backend = "alltoall_batched"
        scheduler.choose_scheduler(config)
        compilation.mode = CompilationMode.NONE
        compilation.ir_enable_torch_wrap = False


def _default_graph_mode(config: VllmConfig, platform: PlatformDefaults) -> CUDAGraphMode:
    if config.optimization_level == 0:
        return CUDAGraphMode.NONE
    if config.model_config.runner_type == "pooling":  # vLLM allows it no other mode
        return CUDAGraphMode.PIECEWISE
    return CUDAGraphMode[platform.default_graph_mode]


def _problems(config: VllmConfig, settings: Settings) -> Iterator[str]:
    for module in (
        lora,
        unsupported,
        encoder_decoder,
        gemma,
        dots3_note,
        quantization,
        mamba,
        sparse,
        spec_decode,
        parallel_checks,
        hccl,
        scheduler,
        kv_transfer,
        datadist,
        stores,
        rope,
    ):
        yield from module.problems(config, settings.chip)


def _options_without_effect(config: VllmConfig, settings: Settings) -> Iterator[tuple[str, str]]:
    yield from unsupported.options_without_effect(config, settings)
    for module in quantization, mamba, sparse, lora, spec_decode, scheduler, kv_transfer, stores:
        yield from module.options_without_effect(config)
    yield from dots3_note.options_without_effect(config)
    yield from parallel_checks.options_without_effect(config, settings.chip)


def _prepare_nodes(parallel: ParallelConfig, settings: Settings) -> None:
    if settings.is_dry_run:
        pass
    elif network.is_placed_by_ray(parallel):  # Ray's workers choose their own interfaces
        ray.pass_on_device(parallel)
        if parallel.data_parallel_backend == "ray":  # there vLLM counts the devices itself
            ray.pass_on_to_engines(catalog.VARIABLES)
        else:
            has_cards = settings.chip is not None and not settings.is_simulated
            cards = len(settings.visible_devices()) if has_cards else 0
            ray.require_devices(parallel, cards)
    elif parallel.world_size_across_dp > 1:  # engine cores talk to other nodes too
        network.choose_interface(parallel)
    if parallel.nnodes_within_dp > 1:  # or vLLM assumes a rank on every device of a node
        count = parallel.local_world_size
        usable = settings.visible_devices() if settings.chip else [*range(count)]
        devices = parallel.assigned_physical_gpu_ids or usable
        if len(devices) < count:
            raise LaunchError(
                f"This node has {count} ranks, but only the devices {devices}. Check "
                f"{VISIBLE_DEVICES} and --device-ids, or use more nodes."
            )
        parallel.assigned_physical_gpu_ids = devices[:count]


@contextmanager
def _logging_changes(config: VllmConfig) -> Iterator[None]:
    """Logs one line that names each of vLLM's settings that the block has changed."""
    before = _plain_settings(config)
    yield
    changes = [
        f"{name}={value} (was {before.get(name, 'unset')})"
        for name, value in _plain_settings(config).items()
        if value != before.get(name)
    ]
    if changes and not network.is_late_server(config.parallel_config):
        logger.info("The plugin has changed these settings of vLLM: %s.", ", ".join(changes))


def _plain_settings(config: VllmConfig) -> dict[str, str]:
    """The numbers, strings, enums and lists in the parts of the configuration that we change."""
    parts = {
        "model_config": config.model_config,
        "multimodal_config": config.model_config.multimodal_config,
        "cache_config": config.cache_config,
        "parallel_config": config.parallel_config,
        "eplb_config": config.parallel_config.eplb_config,
        "scheduler_config": config.scheduler_config,
        "compilation_config": config.compilation_config,
        "kv_transfer_config": config.kv_transfer_config,
        "ec_transfer_config": config.ec_transfer_config,
    }
    return {
        f"{part_name}.{name}": value.name if isinstance(value, Enum) else str(value)
        for part_name, part in parts.items()
        if part is not None
        for name, value in vars(part).items()
        if isinstance(value, int | float | str | Enum | list) and not name.startswith("_")
    }
