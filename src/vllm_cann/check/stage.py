"""Starts one pipeline stage in a dry run, runs steps on it, and measures its memory."""

from dataclasses import asdict
from typing import Any

import torch
from msgspec import Struct
from torch_npu import npu
from vllm.config import VllmConfig
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.v1.core.kv_cache_utils import get_kv_cache_capacity

from vllm_cann import simulator
from vllm_cann.check.report import Capacity, DeviceMemory, Graphs, Methods
from vllm_cann.check.steps import take_steps
from vllm_cann.check.worker import DryWorker, StageExecutor
from vllm_cann.errors import LaunchError
from vllm_cann.hardware import Chip
from vllm_cann.kv_cache.sizing import MemoryUse, block_use, weight_bytes
from vllm_cann.model_runner.capture_sizes import stream_budget


class DryStage(Struct):
    """The measurements of one pipeline stage, filled in as far as its start gets."""

    memory: DeviceMemory | None = None
    kv_cache: Capacity | None = None
    graphs: Graphs | None = None
    moe: Methods | None = None
    dense_bytes: int = 0  # the weights that every decode step reads
    expert_bytes: int = 0  # all routed experts; a step reads only the chosen ones


def examine(config: VllmConfig, chip: Chip, number: int, stage: DryStage) -> None:
    simulator.install(chip).go_dry()
    parallel = config.parallel_config
    parallel.data_parallel_rank = parallel.data_parallel_index = 0
    parallel.data_parallel_rank_local = 0
    parallel.assigned_physical_gpu_ids = None
    if not config.model_config.is_moe:
        parallel.reconfigure_for_independent_dp_rank()
    executor = StageExecutor(config, number)
    worker: Any = executor.driver_worker.worker
    stage.dense_bytes, stage.expert_bytes = _bytes_read_per_step(config, worker.get_model())
    stage.moe = _moe_comm_methods(config, worker)
    try:
        plan = executor.start()
    finally:
        if worker.memory_use:
            stage.memory = DeviceMemory(chip.memory, **asdict(worker.memory_use))
    stage.graphs = _graphs(config, chip, worker)
    held = npu.memory_reserved()
    npu.reset_peak_memory_stats()
    try:
        if not config.is_mm_encoder_only:
            take_steps(config, plan, worker)
    except torch.OutOfMemoryError:
        raise LaunchError(
            "The KV cache leaves too little memory for a step at the longest context. Lower "
            "--gpu-memory-utilization or --max-num-batched-tokens."
        ) from None
    if stage.memory is None:  # the engine does not profile a model that has no KV cache
        weights = weight_bytes(worker.get_model())
        other = chip.memory - npu.mem_get_info()[0] - npu.memory_reserved() + held - weights
        use = MemoryUse(weights, npu.max_memory_reserved() - held, other=other)
        stage.memory = DeviceMemory(chip.memory, **asdict(use))
        return
    blocks = plan.num_blocks
    tokens, requests = get_kv_cache_capacity(config, plan)
    block_bytes, block_counts = block_use(config, worker.get_kv_cache_layer_configs())
    stage.memory.kv_cache = blocks * block_bytes
    stage.kv_cache = Capacity(
        blocks=blocks,
        block_size=config.cache_config.block_size,
        tokens=tokens,
        max_model_len=config.model_config.max_model_len,
        full_length_requests=int(requests),
        state_blocks=block_counts.state_blocks,
        state_bytes=block_counts.state_blocks * block_bytes,
    )


def _graphs(config: VllmConfig, chip: Chip, worker: DryWorker) -> Graphs | None:
    if config.is_mm_encoder_only or not worker.model_runner.state.graph_manager.graphs:
        return None
    sizes = worker.sizes
    pools = config.model_config.runner_type == "pooling"
    return Graphs(
        mode=config.compilation_config.cudagraph_mode.name,
        decode_sizes=[] if pools else [desc.tokens for desc in sizes.decode],
        prefill_sizes=[desc.tokens for desc in sizes.mixed],
        streams=sizes.streams(worker.attention_layers()[0]),
        stream_budget=stream_budget(config, chip),
    )


def _moe_comm_methods(config: VllmConfig, worker: DryWorker) -> Methods | None:
    if not config.model_config.is_moe:
        return None
    limits = config.scheduler_config
    selector = worker.model_runner.parallel_state.moe_comm_selector
    most = limits.max_num_batched_tokens
    decode = min(most, limits.max_num_seqs * (1 + config.num_speculative_tokens))
    return Methods(
        selector.method(most).value, selector.method(decode).value, selector.mc2_capacity
    )


def _bytes_read_per_step(config: VllmConfig, model: Any) -> tuple[int, int]:
    if config.model_config.is_multimodal_model and hasattr(model, "get_language_model"):
        model = model.get_language_model()
    experts = weight_bytes(*(m for m in model.modules() if isinstance(m, RoutedExperts)))
    tables = [m for m in model.modules() if type(m).__name__.endswith("Embedding")]
    tables = [m for m in tables if isinstance(m, VocabParallelEmbedding)]
    is_tied = getattr(config.model_config.hf_text_config, "tie_word_embeddings", False)
    return weight_bytes(model) - experts - (0 if is_tied else weight_bytes(*tables)), experts
