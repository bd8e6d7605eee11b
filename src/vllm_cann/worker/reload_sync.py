"""Deciding, on all ranks of an engine at once, whether a weight update has ended, and how."""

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
_MOST_CHARACTERS = 900  # that ranks exchange
_UNFINISHED = (
    "A weight update has replaced only some tensors, and has not been finished. Send the rest, or "
    "end it with reset_prefix_cache() or finish_weight_update()."
)


class ReloadSync:
    def __init__(self, config: VllmConfig, updates: WeightReloader, gate: WeightsGate) -> None:
        self._updates, self._gate = updates, gate
        parallel = config.parallel_config
        self._shares_clock = parallel.nnodes_within_dp == 1 and not parallel.use_ray
        self._is_open = False

    def run(self, finished_at: float | None) -> None:
        """Before a step. The ranks talk only if an update has touched the weights since the last.

        `finished_at` is when the scheduler last saw a call that ends an update.
        """
        updates = self._updates
        if not (updates.needs_sync or (self._is_open and finished_at is not None)):
            return
        is_finished = finished_at is not None
        if finished_at is not None and self._shares_clock:
            is_finished = finished_at > updates.last_bucket_at
        has_failed = _reduced(updates.has_failed, any)
        awaits_buckets = _reduced(updates.awaits_buckets and not is_finished, any)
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
        except (ValueError, LaunchError) as error:  # nobody waits for it, and it must not stop us
            logger.error("The weight update has failed. %s", error)
        has_written_elsewhere = _reduced(not updates.has_failed, any)
        if updates.has_failed and has_written_elsewhere and updates.problem is None:
            updates.note_discarded()  # it has refused a bucket that other ranks have taken
        problem = _reduced((updates.problem or "")[:_MOST_CHARACTERS], max)
        identity = _reduced(updates.digest.value, _common) if updates.digest else None
        state = WeightsState(
            identity="" if identity is None else f"{identity:064x}",
            problem=problem or None,
        )
        # A DP rank whose last update has failed does not have the weights of one where it worked.
        update_tag = 2 * _reduced(updates.tag, max) + has_failed
        self._gate.publish(state, update_tag, _reduced(updates.has_changed, any))


def _reduced(value: T, reduce: Callable[[list[T]], T]) -> T:
    for group in get_tp_group(), get_pp_group():
        value = reduce([json.loads(text) for text in gather_texts(json.dumps(value), group)])
    return value


def _common(digests: list[int]) -> int:
    """Ranks differ if a trainer has sent each only its own tensors."""
    return digests[0] if len(set(digests)) == 1 else chained(*digests)
