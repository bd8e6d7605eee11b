"""What vLLM's executor of several workers lacks. Ray's derives from it.

A subclass cannot take its place, as vLLM compares the executor's name with "mp" and "ray".
"""

import io
import os
import pickle
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from vllm import envs
from vllm.logger import init_logger
from vllm.v1.executor.multiproc_executor import FutureWrapper, MultiprocExecutor, WorkerProc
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
    """vLLM stops reading replies at the first error or at a time-out, and would take the rest for
    the answers to its next call."""
    if of_a_step:  # whose error ends the engine
        return _send_call(executor, method, timeout, args, kwargs, non_block, **of_a_step)
    future = _send_call(executor, partial(_run, method), None, args, kwargs, non_block=True)
    future.get_response = _Replies(executor, method, timeout).read
    return future if non_block else future.result()


class _Replies:
    def __init__(self, executor: MultiprocExecutor, method: object, timeout: float | None) -> None:
        self._futures = executor.futures_queue
        self._unread = deque(executor.response_mqs)
        self._method = method
        self._deadline = None if timeout is None else time.monotonic() + timeout

    def read(self) -> list[Any]:
        replies = []
        while self._unread:
            left = None if self._deadline is None else max(self._deadline - time.monotonic(), 0)
            try:
                replies.append(self._unread[0].dequeue(timeout=left))
            except TimeoutError:
                self._discard_the_rest_later()
                raise TimeoutError(f"RPC call to {self._method} timed out.") from None
            self._unread.popleft()
        success = WorkerProc.ResponseStatus.SUCCESS
        if failed := [rank for rank, (status, _) in enumerate(replies) if status != success]:
            raise RuntimeError(
                f"Worker failed with error '{replies[failed[0]][1]}'. The log has the stack trace "
                f"of each rank that failed: {', '.join(map(str, failed))}."
            )
        return [result for _, result in replies]

    def _discard_the_rest_later(self) -> None:
        self._deadline = None
        FutureWrapper(self._futures, self.read, response_ready=self._have_come)
        self._futures.rotate(-1)  # it joined as the newest, and must be read first

    def _have_come(self) -> bool:
        return all(queue.readable() for queue in self._unread)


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
