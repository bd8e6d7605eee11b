"""Agreeing across an engine's ranks on whether a weight update has ended, and whether it worked."""

import json
from collections.abc import Callable
from typing import TypeVar

from vllm.config import VllmConfig
from vllm.distributed import get_pp_group, get_tp_group
from vllm.logger import init_logger

from vllm_cann.distributed.messages import gather_texts
from vllm_cann.errors import LaunchError
from vllm_cann.model_loader.reload import WeightReloader
from vllm_cann.model_loader.weights_identity import chained
from vllm_cann.model_runner.weights_gate import WeightsGate
from vllm_cann.scheduler.outputs import WeightsState

logger = init_logger("vllm.cann")

T = TypeVar("T")
_MAX_MESSAGE_LENGTH = 900  # of an error message that ranks exchange
_UNFINISHED = (
    "A weight update has replaced only some tensors, and has not been finished. Send the rest, or "
    "end it with reset_prefix_cache() or finish_weight_update()."
)


class ReloadSync:
    """The collective that ends a weight update, and publishes its result to the `WeightsGate`."""

    def __init__(self, config: VllmConfig, updates: WeightReloader, gate: WeightsGate) -> None:
        self._updates = updates
        self._gate = gate
        parallel = config.parallel_config
        self._shares_clock = parallel.nnodes_within_dp == 1 and not parallel.use_ray
        self._is_open = False

    def run(self, finished_at: float | None) -> None:
        """Call this before each step. Ranks communicate only if an update has touched the weights.

        `finished_at` is when the scheduler last saw a call that ends an update.
        """
        updates = self._updates
        if not (updates.needs_sync or (self._is_open and finished_at is not None)):
            return
        is_finished = finished_at is not None
        if finished_at is not None and self._shares_clock:
            is_finished = finished_at > updates.last_bucket_at
        has_failed = _all_reduce(updates.has_failed, any)
        awaits_buckets = _all_reduce(updates.awaits_buckets and not is_finished, any)
        self._is_open = awaits_buckets and not has_failed
        if self._is_open:
            state = WeightsState(problem=_UNFINISHED, is_updating=True)
            self._gate.publish(state, update_tag=0, has_changed=True)
        else:
            self._finish(has_failed)
        updates.note_synced()

    def _finish(self, has_failed: bool) -> None:
        updates = self._updates
        try:
            updates.finish_reload()
        # No caller awaits this, and the engine must go on.
        except (ValueError, LaunchError) as error:
            logger.error("The weight update has failed. %s", error)
        has_written_elsewhere = _all_reduce(not updates.has_failed, any)
        if updates.has_failed and has_written_elsewhere and updates.problem is None:
            updates.note_discarded()  # this rank rejected a bucket that other ranks have written
        problem = _all_reduce((updates.problem or "")[:_MAX_MESSAGE_LENGTH], max)
        identity = _all_reduce(updates.digest.value, _combined_digest) if updates.digest else None
        state = WeightsState(
            identity="" if identity is None else f"{identity:064x}",
            problem=problem or None,
        )
        # Include failure in the tag: a DP rank where the update failed has different weights.
        update_tag = 2 * _all_reduce(updates.tag, max) + has_failed
        self._gate.publish(state, update_tag, _all_reduce(updates.has_changed, any))


def _all_reduce(value: T, reduce: Callable[[list[T]], T]) -> T:
    for group in get_tp_group(), get_pp_group():
        value = reduce([json.loads(text) for text in gather_texts(json.dumps(value), group)])
    return value


def _combined_digest(digests: list[int]) -> int:
    """One digest for all ranks. Theirs differ if a trainer sent each rank only its own tensors."""
    return digests[0] if len(set(digests)) == 1 else chained(*digests)
