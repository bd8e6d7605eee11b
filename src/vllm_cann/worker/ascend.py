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
from vllm_cann.config.hccl import layers_use_collectives
from vllm_cann.device import open_backend
from vllm_cann.distributed.comm_group import CommGroup
from vllm_cann.errors import LaunchError
from vllm_cann.hardware import Memory
from vllm_cann.hardware.cores import cores_near
from vllm_cann.hardware.devices import VISIBLE_DEVICES
from vllm_cann.kv_cache.saved_size import steady_kv_cache_bytes
from vllm_cann.kv_cache.sizing import (
    MemoryUse,
    block_use,
    kv_cache_bytes,
    largest_key_block,
    multimodal_bytes,
)
from vllm_cann.model_runner.capture_sizes import (
    EVENTS_PER_COLLECTIVE,
    MAX_SAMPLER_GRAPHS_WITH_EVENTS,
    CaptureSizes,
    ascend_decode_sizes,
    event_budget,
    stream_budget,
)
from vllm_cann.moe.comm_method import MoECommMethod
from vllm_cann.ops import Backend
from vllm_cann.worker.base import CannWorker, logger

_MAX_CACHE_ELEMENTS = 2**31 - 1  # in one layer's keys, which attention indexes with int32


class AscendWorker(CannWorker):
    memory_use: MemoryUse | None = None  # set by the profile run

    def open_backend(self) -> Backend:
        settings = Settings.from_environment()
        assert settings.chip is not None
        self._chip = settings.chip
        self._options = options = AscendOptions.of(self.vllm_config)
        self.local_rank = self._device_index(settings)
        self._is_dry = settings.is_dry_run
        if not self._is_dry:
            self._bind_to_cores(settings)  # first, so that CANN's threads inherit the affinity
        compiling = options.torchair if options.compiles and not self._is_dry else None
        npu.empty_cache()  # or the back end's masks may pin a large block that was freed earlier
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
        """The index of this rank's device among the visible devices."""
        parallel = self.parallel_config
        visible = settings.visible_devices()
        index = parallel.get_local_gpu_index(self.local_rank)
        assigned = parallel.assigned_physical_gpu_ids or visible
        if parallel.assigned_physical_gpu_ids and len(assigned) <= parallel.world_size:
            index = self.local_rank  # vLLM has already narrowed the list to this DP rank's devices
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
            logger.info("Bound to cores %s, which are near device %d.", cores, device)
        elif asked:
            logger.warning(
                "enable_cpu_binding has no effect: no cores are known to be near device %d.", device
            )

    def _open_groups(self, backend: str) -> None:
        super()._open_groups(backend)
        if self._chip.hccl.connects_first:  # a group connects at its first collective
            for group in self._used_groups():
                group.all_reduce(torch.zeros(1, device=self.device))

    def _used_groups(self) -> list[CommGroup]:
        """The groups that layers will use. Each takes device memory once it has connected."""
        layout = self._layout
        options = layout.options
        groups = [layout.tp, *(CommGroup(g.device_group) for g in layout.regrouped.values())]
        if not layout.owns_moe_comm:
            return groups
        exchanges = options.moe_comm_method == "all_to_all"
        if not exchanges:
            groups.append(layout.dp)
        if exchanges or layout.uses_flashcomm or options.eplb_config.dynamic_eplb:
            groups.append(layout.ep)
        return groups

    def size_kv_cache(self, layers: list[Any], weights: int) -> int:
        """Run the largest possible step, and give the KV cache the memory that remains."""
        config = self.vllm_config
        layer_configs = self.get_kv_cache_layer_configs()
        block_bytes, use = block_use(config, layer_configs)
        if not block_bytes:
            return 0
        npu.empty_cache()
        npu.reset_peak_memory_stats()
        try:
            dummy_cache = self.model_runner.profile_run()
        except torch.OutOfMemoryError:
            raise LaunchError(
                f"A step of {config.scheduler_config.max_num_batched_tokens} tokens does not fit "
                "beside the weights. Lower --max-num-batched-tokens or --max-num-seqs."
            ) from None
        peak = npu.max_memory_reserved() - dummy_cache
        npu.empty_cache()
        step = max(0, peak - npu.memory_reserved())
        tokens = config.scheduler_config.max_num_batched_tokens
        # Graphs keep their activations in a separate memory pool.
        graphs = (
            step * max((r.tokens for r in self._configured_sizes().distinct), default=0) // tokens
        )
        states = [prod(layer.shapes[-1]) for layer in layers if isinstance(layer, MambaSpec)]
        # A decode graph may need three float32 copies of one layer's Mamba states.
        decode_tokens = max((r.tokens for r in self._configured_sizes().decode), default=0)
        requests = decode_tokens // (1 + config.num_speculative_tokens)
        graphs += 12 * max(states, default=0) * requests
        if (mm_config := config.model_config.multimodal_config) and mm_config.skip_mm_profiling:
            step += multimodal_bytes(config)  # the profile run encoded no images
        # The splitfuse mask, as booleans and in the ND and NZ formats.
        if self._chip.attention == "atb":
            step += 5 * tokens * config.model_config.max_model_len
        # Memory that stays in use besides the weights: masks, tables, and CANN's own allocations,
        # which torch does not count.
        free, total = npu.mem_get_info()
        resident = max(0, self._free_at_start - free - weights)

        layers = [layer for layer in layers if isinstance(layer, AttentionSpec)]
        widest = max((layer.num_kv_heads * layer.head_size for layer in layers), default=1)
        max_blocks = _MAX_CACHE_ELEMENTS // largest_key_block(config, layer_configs)
        if any(layer.dtype == torch.int8 for layer in layers):
            # A prefill chunk dequantizes its request's keys and values: two outputs, two
            # temporaries.
            step += 8 * widest * config.model_config.max_model_len
        self.memory_use = MemoryUse(weights, step, graphs, resident)
        memory = Memory(total, free + resident)
        activations = step + graphs + resident
        size = kv_cache_bytes(
            config, block_bytes, weights, memory, activations, is_dedicated=True, use=use
        )
        logger.info(
            "Of %.1f GiB, weights take %.2f, a step %.2f, graphs about %.2f and the rest %.2f.",
            *(amount / 2**30 for amount in (total, weights, step, graphs, resident)),
        )
        if self._options.torchair.use_cached_kv_cache_bytes and not self._is_dry:
            size = steady_kv_cache_bytes(config, self.rank, block_bytes, use, size)
        if size // block_bytes > max_blocks:
            idle = size - max_blocks * block_bytes
            is_notable = config.cache_config.kv_cache_memory_bytes or idle > size / 4
            (logger.warning if is_notable else logger.info)(
                "The KV cache is cut to %d blocks, the most that attention indexes. That leaves "
                "%.1f GiB unused.",
                max_blocks,
                idle / 2**30,
            )
        return min(size, max_blocks * block_bytes)

    def capture_sizes(self) -> CaptureSizes:
        layers, drafts = self.attention_layers()
        wanted = self._within_events(replace(self._configured_sizes(), drafter_layers=drafts))
        budget = stream_budget(self.vllm_config, self._chip)
        sizes = wanted.within_budget(layers, budget)
        if sizes != wanted:
            logger.warning(
                "These graphs would take %d streams, and the budget is %d. Keeping sizes %s for "
                "decoding and %s for prompts.",
                wanted.streams(layers),
                budget,
                *([desc.tokens for desc in kept] for kept in (sizes.decode, sizes.mixed)),
            )
        with_breaks = [
            desc.tokens for desc in sizes.decode if desc.tokens in sizes.moe_graph_breaks
        ]
        if with_breaks and self._options.compiles:
            logger.warning(
                "Decode graphs of sizes %s are not compiled, because all-to-all breaks the graph. "
                "Only graphs that use MC2 or all-gather can be compiled.",
                with_breaks,
            )
        return sizes

    def _within_events(self, wanted: CaptureSizes) -> CaptureSizes:
        budget = event_budget(self.vllm_config, self._chip)
        has_graphs = wanted.distinct and not self.vllm_config.is_mm_encoder_only
        if budget is None or not (has_graphs and layers_use_collectives(self.vllm_config)):
            return wanted
        state = self.model_runner.state
        if state.sampler and self.vllm_config.parallel_config.tensor_parallel_size > 1:
            state.sampler.max_graphs = MAX_SAMPLER_GRAPHS_WITH_EVENTS
        speculator = state.draft_model_speculator
        tokens = max(desc.tokens for desc in wanted.distinct)
        events = EVENTS_PER_COLLECTIVE * state.graph_manager.count_collectives(tokens)
        if self._layout.options.multistream_overlap_shared_expert:  # it forks and joins a stream
            events += 2 * len(self.vllm_config.compilation_config.static_all_moe_layers)
        drafts = speculator.graph_manager.count_collectives(tokens) if speculator else 0
        wanted = replace(wanted, graph_events=events, drafter_events=EVENTS_PER_COLLECTIVE * drafts)
        sizes = wanted.within_events(budget)
        if sizes != wanted:
            logger.warning(
                "The collectives of these graphs would take %d events, and the budget is %d. "
                "Keeping sizes %s for decoding and %s for prompts.",
                wanted.events,
                budget,
                *([desc.tokens for desc in kept] for kept in (sizes.decode, sizes.mixed)),
            )
        return sizes

    def attention_layers(self) -> tuple[int, int]:
        """The number of attention layers in the model, and in its draft model."""
        modules = self.vllm_config.compilation_config.static_forward_context.values()
        drafter = self.get_draft_model()
        drafts = _attention_layers(drafter.modules()) if drafter else 0
        return _attention_layers(modules) - drafts, drafts

    def _configured_sizes(self) -> CaptureSizes:
        decode_sizes = ascend_decode_sizes(self.vllm_config, self._options.torchair)
        sizes = CaptureSizes.configured(self.vllm_config, decode_sizes, is_ragged=False)
        selector = self._layout.moe_comm_selector
        moe_layers = len(self.vllm_config.compilation_config.static_all_moe_layers)
        with_breaks = (
            r.tokens
            for r in sizes.distinct
            if selector.method(r.tokens) is MoECommMethod.ALL_TO_ALL
        )
        return replace(sizes, moe_graph_breaks=dict.fromkeys(with_breaks, moe_layers))


def _attention_layers(modules: Iterable[object]) -> int:
    return sum(isinstance(module, AttentionLayerBase) for module in modules)
