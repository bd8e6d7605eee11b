"""Makes an engine core on `cpu` sleep while it waits for its workers' replies.

vLLM spins there, which is free beside a GPU. Here it takes half a core from one rank, and the other
ranks wait for that one at each collective.
"""

# mypy: disable-error-code="method-assign, assignment"

import time
from collections.abc import Sized
from functools import partial

from vllm.distributed.device_communicators.shm_broadcast import SpinCondition
from vllm.platforms import current_platform
from vllm.v1.executor.multiproc_executor import MultiprocExecutor

_SHORTEST_SLEEP_MS = 2
# The engine also looks for new requests while it waits. With PP, an idle stage can start on one.
_INPUT_CHECK_MS, _PP_INPUT_CHECK_MS = 50, 2
_post_init_executor = MultiprocExecutor._post_init_executor


def patch_executor() -> None:
    MultiprocExecutor._post_init_executor = _stop_spinning


def _stop_spinning(executor: MultiprocExecutor) -> None:
    _post_init_executor(executor)
    if current_platform.device_type != "cpu":
        return
    has_stages = executor.parallel_config.pipeline_parallel_size > 1
    limit = _PP_INPUT_CHECK_MS if has_stages else _INPUT_CHECK_MS
    for queue in executor.response_mqs:
        if queue._is_local_reader:
            condition = queue._spin_condition
            condition.__class__ = _SleepingCondition
            condition.busy_loop_s = 0
            queue.spin_until_readable = partial(_sleep_briefly, condition, limit)


class _SleepingCondition(SpinCondition):
    def wait(self, timeout_ms: int | None = None) -> None:
        # ZeroMQ may drop a notification that closely follows another, so look again soon after a
        # read, and then ever more rarely.
        limit = max(_SHORTEST_SLEEP_MS, int(4000 * (time.monotonic() - self.last_read)))
        super().wait(limit if timeout_ms is None else min(limit, timeout_ms))


def _sleep_briefly(condition: SpinCondition, limit: int, pending: Sized, deadline: float) -> None:
    condition.wait(limit)
