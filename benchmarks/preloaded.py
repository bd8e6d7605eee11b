"""What every engine of `ranks.py` imports. This opens no device."""

import gc
import os
import time
from functools import partial
from importlib import import_module


def _preload() -> None:
    # Once torch has looked for a GPU, vLLM no longer forks its workers.
    os.environ.update(CUDA_VISIBLE_DEVICES="", PYTORCH_NVML_BASED_CUDA_CHECK="1")
    # vLLM's idle processes spin on this call. Here there are more ranks than cores, so spinning
    # would slow the ranks that have work.
    os.sched_yield = partial(time.sleep, 0.002)
    from vllm.platforms import current_platform
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    current_platform.import_ir_kernels()
    models = "deepseek_v2", "qwen3_moe", "glm4_moe"
    commands = "serve", "openai", "run_batch", "launch", "benchmark.main"
    for name in (
        *("vllm.v1.engine.async_llm", "vllm.v1.executor.multiproc_executor", "tests.engines"),
        *(f"vllm.entrypoints.cli.{name}" for name in commands),
        *(f"vllm.model_executor.models.{name}" for name in models),
        *("vllm.distributed.elastic_ep.elastic_execute", "vllm.v1.executor.ray_utils"),
        current_platform.worker_class.rpartition(".")[0],
    ):
        import_module(name)
    gc.freeze()


_preload()
