"""The worker for an Ascend chip, real or simulated."""

import os
import platform
from collections.abc import Iterable
from dataclasses import replace
from math import prod
from typing import Any

import psutil
import torch
from torch_npu import npu
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.kv_cache_interface import AttentionSpec, MambaSpec

from vllm_cann.config import Settings, kv_transfer
from vllm_cann.config.ascend import AscendOptions
from vllm_cann.device import open_backend
from vllm_cann.errors import LaunchError
from vllm_cann.hardware import Memory
from vllm_cann.hardware.devices import VISIBLE_DEVICES, cores_near
from vllm_cann.kv_cache.recorded_size import steady_kv_cache_bytes
from vllm_cann.kv_cache.sizing import Use, block_use, kv_cache_bytes, multimodal_bytes
from vllm_cann.model_runner.capture_sizes import CaptureSizes, ascend_decode_sizes, stream_budget
from vllm_cann.moe.comm_method import MoECommMethod
from vllm_cann.ops import Backend
from vllm_cann.worker.base import CannWorker, logger

_MOST_CACHE_ELEMENTS = 2**31 - 1  # of one layer's keys: attention indexes them in 32 bits


class AscendWorker(CannWorker):
    memory_use: Use | None = None  # once it is measured

    def open_backend(self) -> Backend:
        settings = Settings.from_environment()
        assert settings.chip is not None
        self._chip = settings.chip
        self._options = options = AscendOptions.of(self.vllm_config)
        self.local_rank = self._device_index(settings)
        self._is_dry = settings.is_dry_run
        if not self._is_dry:
            self._bind_to_cores(settings)  # first, so that CANN's threads inherit it
        compiling = options.torchair if options.compiles and not self._is_dry else None
        ops = open_backend(settings, self.local_rank, options.weight_nz_mode, compiling)
        ops.pages.alignment = kv_transfer.cache_alignment(self.vllm_config)
        if self.parallel_config.world_size_across_dp > 1:
            device = settings.visible_devices()[npu.current_device()]
            logger.info("Rank %d has device %d of its node.", self.rank, device)
        if settings.is_simulated:
            logger.info("This chip is simulated: the host does its arithmetic, slowly.")
        npu.empty_cache()
        self._free_at_start = npu.mem_get_info()[0]
        return ops

    def _device_index(self, settings: Settings) -> int:
        """Among the visible devices."""
        parallel, visible = self.parallel_config, settings.visible_devices()
        index = parallel.get_local_gpu_index(self.local_rank)
        assigned = parallel.assigned_physical_gpu_ids or visible
        if parallel.assigned_physical_gpu_ids and len(assigned) <= parallel.world_size:
            index = self.local_rank  # vLLM has cut out this DP rank's devices already
        if index >= len(assigned) or assigned[index] not in visible:
            raise LaunchError(
                f"This node's ranks need at least {index + 1} devices, and may use {assigned} of "
                f"{visible}. Check {VISIBLE_DEVICES} and --device-ids, or use more nodes."
            )
        return visible.index(assigned[index])

    def _bind_to_cores(self, settings: Settings) -> None:
        asked = self._options.enable_cpu_binding
        if not (platform.machine() == "aarch64" if asked is None else asked):
            return
        device = settings.visible_devices()[self.local_rank]
        if cores := cores_near(self._chip, device, os.sched_getaffinity(0)):
            for thread in psutil.Process().threads():
                os.sched_setaffinity(thread.id, cores)
            logger.info("Bound to cores %s, beside device %d.", cores, device)
        elif asked:
            logger.warning(
                "enable_cpu_binding has no effect: no cores are known to be near device %d.", device
            )

    def size_kv_cache(self, layers: list[Any], weights: int) -> int:
        """From the memory that the largest step really takes."""
        config = self.vllm_config
        block_bytes, use = block_use(config, self.get_kv_cache_layer_configs())
        if not block_bytes:
            return 0
        npu.empty_cache()
        npu.reset_peak_memory_stats()
        try:
            stand_in_cache = self.model_runner.profile_run()
        except torch.OutOfMemoryError:
            raise LaunchError(
                f"A step of {config.scheduler_config.max_num_batched_tokens} tokens does not fit "
                "beside the weights. Lower --max-num-batched-tokens or --max-num-seqs."
            ) from None
        peak = npu.max_memory_reserved() - stand_in_cache
        npu.empty_cache()
        step = max(0, peak - npu.memory_reserved())
        tokens = config.scheduler_config.max_num_batched_tokens
        # Graphs keep their activations in a pool of their own.
        graphs = step * max((r.tokens for r in self._routes().distinct), default=0) // tokens
        states = [prod(layer.shapes[-1]) for layer in layers if isinstance(layer, MambaSpec)]
        # A decode graph may work on three float32 copies of one layer's states.
        graphs += (
            12 * max(states, default=0) * max((r.tokens for r in self._routes().decode), default=0)
        )
        if (media := config.model_config.multimodal_config) and media.skip_mm_profiling:
            step += multimodal_bytes(config)  # the rehearsal had no pictures
        if self._chip.attention == "atb":  # the splitfuse mask: as flags, in ND and in NZ
            step += 5 * tokens * config.model_config.max_model_len
        # What stays taken beside the weights: masks, tables, and CANN's own, which torch misses.
        free, total = npu.mem_get_info()
        held = max(0, self._free_at_start - free - weights)

        layers = [layer for layer in layers if isinstance(layer, AttentionSpec)]
        widest = max((layer.num_kv_heads * layer.head_size for layer in layers), default=1)
        most_blocks = _MOST_CACHE_ELEMENTS // (widest * config.cache_config.block_size)
        if any(layer.dtype == torch.int8 for layer in layers):
            # A chunk widens its request's keys and values: two results, and two steps towards one.
            step += 8 * widest * config.model_config.max_model_len
        self.memory_use = Use(weights, step, graphs, held)
        memory, activations = Memory(total, free + held), step + graphs + held
        size = kv_cache_bytes(
            config, block_bytes, weights, memory, activations, is_dedicated=True, use=use
        )
        logger.info(
            "Of %.1f GiB, weights take %.2f, a step %.2f, graphs about %.2f and the rest %.2f.",
            *(amount / 2**30 for amount in (total, weights, step, graphs, held)),
        )
        if self._options.torchair.use_cached_kv_cache_bytes and not self._is_dry:
            size = steady_kv_cache_bytes(config, self.rank, block_bytes, use, size)
        if size // block_bytes > most_blocks:
            log = logger.warning if config.cache_config.kv_cache_memory_bytes else logger.info
            log("The KV cache is cut to %d blocks, the most that attention indexes.", most_blocks)
        return min(size, most_blocks * block_bytes)

    def graph_routes(self) -> CaptureSizes:
        layers, drafts = self.attention_layers()
        wanted = replace(self._routes(), drafter_layers=drafts)
        budget = stream_budget(self.vllm_config)
        routes = wanted.within_budget(layers, budget)
        if routes != wanted:
            logger.warning(
                "These graphs would take %d streams, and the budget is %d. Keeping sizes %s for "
                "decoding and %s for prompts.",
                *(wanted.streams(layers), budget),
                *([route.tokens for route in kept] for kept in (routes.decode, routes.mixed)),
            )
        paused = [route.tokens for route in routes.decode if route.tokens in routes.exchanges]
        if paused and self._options.compiles:
            logger.warning(
                "Decode graphs of sizes %s are not compiled, as all-to-all pauses them. Only those "
                "with MC2 or all-gather can be.",
                paused,
            )
        return routes

    def attention_layers(self) -> tuple[int, int]:
        """Of the model, and of its drafter."""
        modules = self.vllm_config.compilation_config.static_forward_context.values()
        drafter = self.get_draft_model()
        drafts = _attention_layers(drafter.modules()) if drafter else 0
        return _attention_layers(modules) - drafts, drafts

    def _routes(self) -> CaptureSizes:
        sizes = ascend_decode_sizes(self.vllm_config, self._options.torchair)
        routes, rule = (
            CaptureSizes.configured(self.vllm_config, sizes, is_ragged=False),
            self._layout.moe_comm_selector,
        )
        mixtures = len(self.vllm_config.compilation_config.static_all_moe_layers)
        paused = (
            r.tokens for r in routes.distinct if rule.method(r.tokens) is MoECommMethod.ALL_TO_ALL
        )
        return replace(routes, exchanges=dict.fromkeys(paused, mixtures))


def _attention_layers(modules: Iterable[object]) -> int:
    return sum(isinstance(module, AttentionLayerBase) for module in modules)
