"""Keeping the KV cache size the same across starts, because a GE graph is compiled for one size."""

from contextlib import suppress

from vllm.config import VllmConfig
from vllm.logger import init_logger

from vllm_cann.backends.ascend.compile_cache import CompileCache
from vllm_cann.config.ascend import AscendOptions, kv_cache_tolerance
from vllm_cann.files import write_atomically
from vllm_cann.kv_cache.sizing import BlockUse, one_request_bytes

logger = init_logger("vllm.cann")

_MAX_UNUSED = 0.05  # a fraction of the measured size, in addition to the tolerance


def steady_kv_cache_bytes(
    config: VllmConfig, rank: int, block_bytes: int, use: BlockUse, measured: int
) -> int:
    """The recorded size if it is slightly below `measured`. Otherwise record and return a new one.

    No key can cover everything that uses memory, such as another process on the device, so a record
    is used only while it agrees with the measurement.
    """
    cache_config = config.cache_config
    if cache_config.kv_cache_memory_bytes or cache_config.num_gpu_blocks_override is not None:
        return measured  # the user has fixed the size
    one_request = min(one_request_bytes(config, block_bytes, use), measured)
    size = max(one_request, measured - kv_cache_tolerance())
    minimum = max(one_request, size - int(_MAX_UNUSED * measured))
    options = AscendOptions.of(config).torchair
    cache = CompileCache(options.cache_folder, options.most_cache_bytes)
    try:
        record = cache.entry(_launch_key(config, rank, block_bytes)) / "kv_cache_bytes"
        with suppress(FileNotFoundError, ValueError):
            if minimum <= (recorded := int(record.read_text())) <= measured:
                logger.info(
                    "Of %d bytes for the KV cache, using the recorded %d.", measured, recorded
                )
                return recorded
        write_atomically(record, f"{size}\n")
        cache.note_saved(record.parent)
    except OSError as error:
        logger.warning("use_cached_kv_cache_bytes has no effect: %s.", error)
        return measured
    logger.info("No recorded KV cache size fits. Recorded %d bytes in %s.", size, record)
    return size


def _launch_key(config: VllmConfig, rank: int, block_bytes: int) -> str:
    """A key of the settings that affect the size, so that launches keep separate records."""
    model = config.model_config
    scheduler = config.scheduler_config
    facts = (
        (model.model, model.revision, model.dtype, model.quantization, model.max_model_len),
        (scheduler.max_num_seqs, scheduler.max_num_batched_tokens),
        (rank, config.parallel_config.world_size, config.parallel_config.data_parallel_rank),
        (config.cache_config.resolved_gpu_memory_utilization, block_bytes, kv_cache_tolerance()),
    )
    return repr(facts)
