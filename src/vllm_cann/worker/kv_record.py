"""The same KV cache size from one start to the next, since a GE graph is compiled for one size."""

import hashlib
from contextlib import suppress
from pathlib import Path

from vllm.config import VllmConfig
from vllm.logger import init_logger

from vllm_cann.files import write_atomically
from vllm_cann.memory import one_request_bytes
from vllm_cann.settings.ascend import kv_cache_tolerance

logger = init_logger("vllm.cann")


def steady_kv_cache_bytes(
    config: VllmConfig, folder: Path, rank: int, block_bytes: int, measured: int
) -> int:
    """The recorded size while it fits, or else a little less than `measured`, newly recorded."""
    cache = config.cache_config
    if cache.kv_cache_memory_bytes or cache.num_gpu_blocks_override is not None:
        return measured  # it was given, so it is steady already
    least = min(one_request_bytes(config, block_bytes), measured)
    record = folder / "kv_cache_bytes" / f"{_launch_key(config, block_bytes)}-rank{rank}"
    with suppress(OSError, ValueError):
        if least <= (size := int(record.read_text())) <= measured:
            logger.info("Of %d bytes for the KV cache, using the recorded %d.", measured, size)
            return size
    size = max(least, measured - kv_cache_tolerance())
    try:
        record.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(record, f"{size}\n")
    except OSError as error:
        logger.warning("use_cached_kv_cache_bytes has no effect: %s.", error)
        return measured
    logger.info("No recorded KV cache size fits. Recorded %d bytes in %s.", size, record)
    return size


def _launch_key(config: VllmConfig, block_bytes: int) -> str:
    """Of what sets the size, or a launch that could have more would keep another's smaller one."""
    model, scheduler = config.model_config, config.scheduler_config
    facts = (
        (model.model, model.revision, model.dtype, model.quantization, model.max_model_len),
        (scheduler.max_num_seqs, scheduler.max_num_batched_tokens),
        (config.parallel_config.world_size, config.parallel_config.data_parallel_rank),
        (config.cache_config.resolved_gpu_memory_utilization, block_bytes, kv_cache_tolerance()),
    )
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
