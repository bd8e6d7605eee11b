"""The options that vllm-ascend takes in `--additional-config` and its variables."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, PositiveInt, ValidationError
from vllm.config import CUDAGraphMode, VllmConfig

from vllm_cann.errors import LaunchError
from vllm_cann.hardware import Chip
from vllm_cann.settings import scheduling
from vllm_cann.settings.environment import DEVICE, Settings
from vllm_cann.settings.groups import Group, given_keys
from vllm_cann.settings.parallel import ParallelOptions

NZ_VARIABLE = "VLLM_ASCEND_ENABLE_NZ"
TOLERANCE_VARIABLE = "VLLM_ASCEND_KV_CACHE_MEGABYTES_FLOATING_TOLERANCE"
_GE_SWITCHES = "enable_view_optimize", "enable_frozen_parameter"


def shared_keys() -> set[str]:
    """Those that hold on all devices, and that other modules read."""
    return {
        *ParallelOptions.known_keys(),
        scheduling.KEY,
        scheduling.HAND_BACK_KEY,
        scheduling.NESTED_KEY,
    }


class TorchairOptions(Group):
    enabled: bool = False
    mode: Literal["", "reduce-overhead", "max-autotune"] = ""
    graph_batch_sizes: tuple[PositiveInt, ...] = ()
    graph_batch_sizes_init: bool = False
    use_cached_graph: bool = False
    use_cached_kv_cache_bytes: bool = False
    enable_view_optimize: bool = True
    enable_frozen_parameter: bool = True
    enable_multistream_moe: bool = False  # `ParallelOptions` reads these two
    enable_multistream_shared_expert: bool = False

    @property
    def uses_ge(self) -> bool:
        return self.enabled and self.mode == "max-autotune"

    @property
    def cache_folder(self) -> Path:
        """Ours alone, as torchair's own tools write beside it. The number is the layout's."""
        home = os.environ.get("TORCHAIR_CACHE_HOME") or Path.cwd()
        return Path(home, ".torchair_cache", "vllm-cann-1").absolute()


class _CompilationOptions(Group):
    enable_npugraph_ex: bool | None = None


class AscendOptions(Group):
    weight_nz_mode: Annotated[int, Field(ge=0, le=2)] = 1
    enable_cpu_binding: bool | None = None  # None: on Arm hosts
    refresh: bool = False  # every engine reads its options anew
    enable_npugraph_ex: bool = False
    ascend_compilation_config: _CompilationOptions = _CompilationOptions()
    torchair_graph_config: TorchairOptions = TorchairOptions()

    @classmethod
    def known_keys(cls) -> set[str]:
        return super().known_keys() | shared_keys()

    @classmethod
    def of(cls, config: VllmConfig, environment: Mapping[str, str] = os.environ) -> "AscendOptions":
        keys = {k: v for k, v in given_keys(config).items() if k not in shared_keys()}
        variable = environment.get(NZ_VARIABLE, "").strip()
        try:
            return cls.model_validate(({"weight_nz_mode": variable} if variable else {}) | keys)
        except ValidationError as error:
            lines = []
            for problem in error.errors():
                key = ".".join(map(str, problem["loc"]))
                name = f"--additional-config {key}" if problem["loc"][0] in keys else NZ_VARIABLE
                lines.append(f"{name} cannot be {problem['input']!r}. {problem['msg']}.")
            raise LaunchError("\n".join(lines)) from None

    @property
    def torchair(self) -> TorchairOptions:
        return self.torchair_graph_config

    @property
    def compiles(self) -> bool:
        nested = self.ascend_compilation_config.enable_npugraph_ex
        return self.torchair.enabled or (self.enable_npugraph_ex if nested is None else nested)

    def without_effect(self, config: VllmConfig, chip: Chip) -> Iterator[tuple[str, str]]:
        """Keys, each with a sentence that says more, or nothing."""
        yield from self.unknown_keys()
        if chip.is_inference_series and self.weight_nz_mode == 0:
            yield "weight_nz_mode", " Its weights are always NZ."
        if self.compiles and not self.torchair.enabled and not _has_full_graphs(config):
            yield "enable_npugraph_ex", " It compiles full decode graphs, and those are off."
        for key in _GE_SWITCHES if not self.torchair.uses_ge else ():
            if key in self.torchair.model_fields_set:
                yield f"torchair_graph_config.{key}", ' It is for "mode": "max-autotune".'

    def problems(self, config: VllmConfig) -> Iterator[str]:
        torchair, group = self.torchair, "torchair_graph_config"
        for name in ("TORCH_COMPILE_DISABLE", "TORCHDYNAMO_DISABLE") if self.compiles else ():
            if os.environ.get(name) == "1":
                yield f"{name}=1 rules out {group} and enable_npugraph_ex. Unset it."
        if not torchair.enabled:
            given = torchair.model_fields_set & TorchairOptions.model_fields.keys()
            for key in sorted(given - {*_GE_SWITCHES}):
                if getattr(torchair, key):
                    yield f'{group}.{key} needs "enabled": true. Add that, or remove it.'
            return
        if not _has_full_graphs(config):
            yield (
                f"{group} compiles full decode graphs, which --enforce-eager or cudagraph_mode "
                "turns off. Remove one of them."
            )
        if torchair.graph_batch_sizes and torchair.graph_batch_sizes_init:
            yield f"{group} has graph_batch_sizes and graph_batch_sizes_init. Remove one of them."
        if torchair.use_cached_kv_cache_bytes and not torchair.use_cached_graph:
            yield f'{group}.use_cached_kv_cache_bytes needs "use_cached_graph": true. Add that.'
        if torchair.use_cached_kv_cache_bytes:
            kv_cache_tolerance()
        if torchair.uses_ge and (obstacle := _obstacle_to_ge(Settings.from_environment())):
            yield f'{group}.mode "max-autotune" {obstacle}. Remove "mode", to use npugraph_ex.'


def kv_cache_tolerance() -> int:
    """The bytes held back from a KV cache whose size is recorded, so that it fits next time."""
    value = os.environ.get(TOLERANCE_VARIABLE, "").strip() or "64"
    if not value.isdecimal():
        raise LaunchError(
            f"{TOLERANCE_VARIABLE}={value} is not a size. Unset it, or give a whole number of MiB."
        )
    return int(value) * 2**20


def _obstacle_to_ge(settings: Settings) -> str | None:
    if settings.chip is not None and settings.chip.is_inference_series:
        return f"cannot convert the {settings.chip}'s attention operators to GE"
    if settings.is_simulated:
        return f"needs CANN's graph engine, which {DEVICE}={settings.device} lacks"
    return None


def chip_problems(config: VllmConfig, chip: Chip) -> Iterator[str]:
    """What the chip or CANN cannot do, as far as the configuration shows."""
    model, block_size = config.model_config, config.cache_config.block_size
    if (dtype := str(model.dtype).removeprefix("torch.")) not in chip.dtypes:
        yield f"The {chip} has no attention in {dtype}. Use --dtype {' or '.join(chip.dtypes)}."
    head_size = model.get_head_size()
    if model.use_mla:
        pass  # `latent.py` has its limits
    elif not (block_sizes := chip.block_sizes_for(head_size)):
        yield (
            f"The model's heads have size {head_size}, and the {chip} takes multiples of 16 up to "
            f"{chip.largest_head}. Serve another model."
        )
    elif model.is_hybrid and not all(block_size % size for size in block_sizes):
        pass  # the runner splits each block
    elif block_size not in block_sizes and not config.cache_config.num_gpu_blocks:
        yield (
            f"--block-size {block_size} does not fit the {chip} at head size {head_size}. "
            f"Remove it, or use {' or '.join(map(str, block_sizes))}."
        )
    limits, parallel = config.scheduler_config, config.parallel_config
    for flag, given, most in (
        ("--max-num-seqs", limits.max_num_seqs, chip.most_requests),
        ("--max-num-batched-tokens", limits.max_num_batched_tokens, chip.most_tokens),
    ):
        if most and given > most:
            yield f"{flag} is {given}, and attention on the {chip} takes {most}. Lower it."
    group = model.get_num_attention_heads(parallel) // model.get_num_kv_heads(parallel)
    if not model.use_mla and group > (chip.most_heads_per_kv_head or group):
        yield (
            f"The model has {group} query heads for each KV head, and the {chip} takes "
            f"{chip.most_heads_per_kv_head}. Serve another model."
        )
    if _graph_mode(config):
        for name, value in ("ASCEND_LAUNCH_BLOCKING", "1"), ("TASK_QUEUE_ENABLE", "2"):
            if os.environ.get(name, "").strip() == value:
                yield f"{name}={value} rules out graphs. Unset it, or add --enforce-eager."


def _graph_mode(config: VllmConfig) -> CUDAGraphMode:
    mode = config.compilation_config.cudagraph_mode
    return CUDAGraphMode.NONE if mode is None or config.model_config.enforce_eager else mode


def _has_full_graphs(config: VllmConfig) -> bool:
    return _graph_mode(config).decode_mode() == CUDAGraphMode.FULL
