"""The options that vllm-ascend takes in `--additional-config` and its variables."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field
from vllm import envs
from vllm.config import CUDAGraphMode, VllmConfig

from vllm_cann.config.env import DEVICE, Settings
from vllm_cann.config.options import (
    Also,
    Count,
    FileName,
    Only,
    OptionGroup,
    PositiveCount,
    source_of,
)
from vllm_cann.hardware import Chip

TOLERANCE_VARIABLE = "VLLM_ASCEND_KV_CACHE_MEGABYTES_FLOATING_TOLERANCE"
_GE_SWITCHES = "enable_view_optimize", "enable_frozen_parameter"
_NEED_ENABLED = (
    "mode",
    "graph_batch_sizes",
    "graph_batch_sizes_init",
    "use_cached_graph",
    "use_cached_kv_cache_bytes",
)
_ACCEPT_BOOLEAN = BeforeValidator(
    lambda given: {"true": 1, "false": 0}.get(str(given).lower(), given)
)


class TorchairOptions(OptionGroup):
    enabled: bool = False
    """Compiles decode graphs. Prefill runs eagerly, unless `cudagraph_mode` is
    `FULL_AND_PIECEWISE`."""
    mode: Literal["reduce-overhead", "max-autotune"] | None = None
    """`max-autotune` compiles for GE. Otherwise the compiler is `npugraph_ex`, the successor of
    torchair's `reduce-overhead`."""
    graph_batch_sizes: tuple[PositiveCount, ...] = ()
    """The batch sizes, in requests, to compile graphs for. Unset: 1. Sizes above `--max-num-seqs`
    are dropped, and `--max-num-seqs` itself is added."""
    graph_batch_sizes_init: bool = False
    """Compiles the batch sizes 4, 8, 16 and so on, in place of `graph_batch_sizes`."""
    use_cached_graph: bool = False
    """Compiles through the [disk cache](ascend.md#the-disk-cache)."""
    use_cached_kv_cache_bytes: bool = False
    """Keeps the KV cache's size from one start to the next. Needs `use_cached_graph`."""
    enable_view_optimize: bool = True
    """GE only: lets torchair merge chains of views."""
    enable_frozen_parameter: bool = True
    """GE only: tells the compiler that the weights' addresses never change."""
    cache_home: Annotated[FileName | None, Only("TORCHAIR_CACHE_HOME")] = None
    """The folder that contains `.torchair_cache/`. Unset: `VLLM_CACHE_ROOT`, which defaults to
    `~/.cache/vllm`."""
    max_cache_mib: PositiveCount = 4096
    """The disk cache's size limit. The least recently used graphs are deleted."""
    tolerance: Annotated[Count, Only(TOLERANCE_VARIABLE)] = 64
    """MiB subtracted from a newly recorded KV cache size, so that the size still fits at the next
    start."""

    @property
    def uses_ge(self) -> bool:
        return self.enabled and self.mode == "max-autotune"

    @property
    def cache_folder(self) -> Path:
        """The plugin's own subfolder of `.torchair_cache`, numbered by its format's version."""
        home = Path(self.cache_home or envs.VLLM_CACHE_ROOT or envs.get_default_cache_root())
        return (home / ".torchair_cache" / "vllm-cann-1" / "graphs").absolute()

    @property
    def most_cache_bytes(self) -> int:
        return self.max_cache_mib * 2**20


class AscendOptions(OptionGroup):
    weight_nz_mode: Annotated[
        int,
        Field(ge=0, le=2),
        _ACCEPT_BOOLEAN,
        Also("VLLM_ASCEND_ENABLE_NZ", "enable_weight_nz_layout"),
    ] = 1
    """Which weights are stored in NZ, the matrix unit's layout. 0 (or false): none. 1 (or true):
    the weights of [W8A8 layers](quantization.md). 2: float weights too, except the LM head. The
    310P always uses NZ for these layers."""
    enable_mlapo: Annotated[bool | None, Also("VLLM_ASCEND_ENABLE_MLAPO")] = None
    """Runs [all of MLA before attention](models/mla.md#the-fused-prolog) as one kernel in decode
    steps, where the model fits it. That takes a second copy of three weights. Unset: on if the copy
    takes at most 3 GiB on a device."""
    enable_cpu_binding: bool | None = None
    """Pins the worker to its share of the cores on its card's NUMA node. Unset: on for Arm hosts,
    and off for others."""
    refresh: bool = False
    """Accepted for compatibility. It is not needed, because every engine reads its own options."""
    enable_npugraph_ex: Annotated[
        bool, Only("ascend_compilation_config.enable_npugraph_ex", "enable_npugraph_ex")
    ] = False
    """[Compiles](ascend.md#compiled-decode-graphs) the decode graphs at vLLM's usual capture sizes,
    without the disk cache. Piecewise graphs are not compiled."""
    torchair_graph_config: TorchairOptions = TorchairOptions()

    @classmethod
    def of(cls, config: VllmConfig, environment: Mapping[str, str] = os.environ) -> "AscendOptions":
        return cls.read(source_of(config, environment))

    @property
    def torchair(self) -> TorchairOptions:
        return self.torchair_graph_config

    @property
    def compiles(self) -> bool:
        return self.torchair.enabled or self.enable_npugraph_ex

    def without_effect(self, config: VllmConfig, chip: Chip | None) -> Iterator[tuple[str, str]]:
        """The given options that have no effect, each as the user spelt it and with the reason."""
        source = source_of(config)
        torchair = self.torchair
        group = "torchair_graph_config"
        given = self.given(source)
        remarks = {}
        if chip and chip.features.nz_weights_only and self.weight_nz_mode == 0:
            remarks["weight_nz_mode"] = f"The {chip} always stores weights in NZ."
        if self.compiles and not torchair.enabled and not _has_full_graphs(config):
            remarks["enable_npugraph_ex"] = (
                "It compiles full decode graphs, which --enforce-eager or cudagraph_mode turns off."
            )
        for key in _GE_SWITCHES if not torchair.uses_ge else ():
            remarks[f"{group}.{key}"] = 'It needs "mode": "max-autotune".'
        if not torchair.use_cached_graph:
            remarks[f"{group}.max_cache_mib"] = "It needs use_cached_graph."
        if not torchair.use_cached_kv_cache_bytes:
            remarks[f"{group}.tolerance"] = "It needs use_cached_kv_cache_bytes."
        if chip is None:
            remarks = dict.fromkeys(given.keys() - {"refresh"}, "It is for Ascend chips.")
        for path, (name, *_) in given.items():
            if path in remarks:
                yield source.label(name), f" {remarks[path]}"

    def contradictions(self) -> Iterator[str]:
        """Conflicts between the keys. These are refused on every device."""
        torchair = self.torchair
        group = "torchair_graph_config"
        if not torchair.enabled:
            for key in filter(dict(torchair).get, _NEED_ENABLED):
                yield f'{group}.{key} needs "enabled": true. Add that key, or remove {key}.'
            return
        if torchair.graph_batch_sizes and torchair.graph_batch_sizes_init:
            yield (
                f"{group} sets both graph_batch_sizes and graph_batch_sizes_init. Remove one of "
                "them."
            )
        if torchair.use_cached_kv_cache_bytes and not torchair.use_cached_graph:
            yield f'{group}.use_cached_kv_cache_bytes needs "use_cached_graph": true. Add that key.'

    def problems(self, config: VllmConfig) -> Iterator[str]:
        """The reasons to refuse these options on an Ascend chip."""
        torchair = self.torchair
        group = "torchair_graph_config"
        for name in ("TORCH_COMPILE_DISABLE", "TORCHDYNAMO_DISABLE") if self.compiles else ():
            if os.environ.get(name) == "1":
                yield (
                    f"{name}=1 rules out {group} and enable_npugraph_ex, which need torch.compile. "
                    f"Unset {name}."
                )
        if torchair.enabled and not _has_full_graphs(config):
            yield (
                f"{group} compiles full decode graphs, which --enforce-eager or cudagraph_mode "
                "turns off. Remove one of these settings."
            )
        if torchair.uses_ge and (obstacle := _obstacle_to_ge(Settings.from_environment())):
            yield f'{group}.mode "max-autotune" {obstacle}. Remove "mode", to use npugraph_ex.'


def kv_cache_tolerance() -> int:
    """The bytes to subtract from a newly recorded KV cache size."""
    return TorchairOptions.from_environment().tolerance * 2**20


def _obstacle_to_ge(settings: Settings) -> str | None:
    if settings.chip is not None and not settings.chip.features.ge:
        return f"cannot convert the {settings.chip}'s attention operators to GE"
    if settings.is_simulated and not settings.is_dry_run:
        return f"needs CANN's graph engine, which {DEVICE}={settings.device} lacks"
    return None


def chip_problems(config: VllmConfig, chip: Chip) -> Iterator[str]:
    """The reasons why the chip or CANN cannot run this configuration."""
    model = config.model_config
    block_size = config.cache_config.block_size
    if (dtype := str(model.dtype).removeprefix("torch.")) not in chip.dtypes:
        yield f"The {chip} has no attention in {dtype}. Use --dtype {' or '.join(chip.dtypes)}."
    head_size = model.get_head_size()
    if model.use_mla:
        pass  # `config/mla.py` checks these models
    elif not (block_sizes := chip.block_sizes_for(head_size)):
        yield (
            f"The model's heads have size {head_size}, but attention on the {chip} supports only "
            f"multiples of 16 up to {chip.largest_paged_head}. Serve another model."
        )
    elif model.is_hybrid and not all(block_size % size for size in block_sizes):
        pass  # the runner splits each block
    elif block_size not in block_sizes and not config.cache_config.num_gpu_blocks:
        yield (
            f"--block-size {block_size} does not fit the {chip} at head size {head_size}. "
            f"Remove it, or use {' or '.join(map(str, block_sizes))}."
        )
    limits = config.scheduler_config
    parallel = config.parallel_config
    for flag, given, most in (
        ("--max-num-seqs", limits.max_num_seqs, chip.most_requests),
        ("--max-num-batched-tokens", limits.max_num_batched_tokens, chip.most_tokens),
    ):
        if most and given > most:
            yield (
                f"{flag} is {given}, but attention on the {chip} supports at most {most}. Lower it "
                f"to {most} or less."
            )
    group = model.get_num_attention_heads(parallel) // model.get_num_kv_heads(parallel)
    if not model.use_mla and group > (chip.most_heads_per_kv_head or group):
        yield (
            f"The model has {group} query heads for each KV head, but the {chip} supports at most "
            f"{chip.most_heads_per_kv_head}. Serve another model."
        )
    if graph_mode(config) and os.environ.get("ASCEND_LAUNCH_BLOCKING", "").strip() == "1":
        yield "ASCEND_LAUNCH_BLOCKING=1 rules out graph capture. Unset it, or add --enforce-eager."


def graph_mode(config: VllmConfig) -> CUDAGraphMode:
    mode = config.compilation_config.cudagraph_mode
    return CUDAGraphMode.NONE if config.model_config.enforce_eager else mode


def _has_full_graphs(config: VllmConfig) -> bool:
    return graph_mode(config).decode_mode() == CUDAGraphMode.FULL
