"""What vLLM's executor of several workers lacks. Ray's derives from it.

A subclass cannot take its place, as vLLM compares the executor's name with "mp" and "ray".
"""

import io
import os
import pickle
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from vllm import envs
from vllm.logger import init_logger
from vllm.v1.executor.multiproc_executor import MultiprocExecutor
from vllm.v1.serial_utils import run_method

from vllm_cann.config import Settings
from vllm_cann.supervision.activity import watched_call
from vllm_cann.supervision.launch_watchdog import watch_launch

logger = init_logger("vllm.cann")

_GRACE_SECONDS = 5
_send_call = MultiprocExecutor.collective_rpc
_register_failure_callback = MultiprocExecutor.register_failure_callback


def collective_rpc(
    executor: MultiprocExecutor,
    method: str | Callable[..., Any],
    timeout: float | None = None,
    args: tuple[Any, ...] = (),
    kwargs: dict[str, Any] | None = None,
    non_block: bool = False,
    **of_a_step: Any,
) -> Any:
    """Each worker runs the call through `_run`, so that its watchdog knows of it."""
    if not of_a_step:  # a step is marked by the worker's own methods
        method = partial(_run, method)
    return _send_call(executor, method, timeout, args, kwargs, non_block, **of_a_step)


def _run(method: str | Callable[..., Any], worker: Any, /, *args: Any, **kwargs: Any) -> Any:
    """In each worker."""
    with watched_call():
        result = run_method(worker, method, args, kwargs)
        # A result that cannot be sent would end the thread that sends all replies.
        _PicklerWithoutData(io.BytesIO(), protocol=5, buffer_callback=lambda _: False).dump(result)
        return result


class _PicklerWithoutData(pickle.Pickler):
    def persistent_id(self, obj: Any) -> int | None:
        return 0 if isinstance(obj, torch.Tensor) else None


def register_failure_callback(executor: MultiprocExecutor, callback: Callable[[], None]) -> None:
    """Only an engine core in a process of its own has such a callback."""
    if executor.parallel_config.data_parallel_backend == "ray":  # it descends from no launcher
        limit = Settings.from_environment().stall_timeout
        watch_launch(limit, envs.VLLM_PROCESS_NAME_PREFIX, includes_self=True)

    def fail() -> None:
        # vLLM leaves a note for the engine's loop, which may be waiting for another node.
        callback()
        end_engine_soon("A worker has died")

    _register_failure_callback(executor, fail)


def end_engine_soon(cause: str) -> None:
    """Unless it ends by itself."""

    def end() -> None:
        logger.error("%s, so this engine core stops too.", cause)
        os._exit(1)

    timer = threading.Timer(_GRACE_SECONDS, end)
    timer.daemon = True
    timer.start()
