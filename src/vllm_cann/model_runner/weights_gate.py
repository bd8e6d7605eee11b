"""Deciding whether a step may run with the current weights.

The weights must be complete and must be the version that the scheduler assumed. All DP ranks must
also have had the same updates, because their experts process one another's tokens.
"""

from collections.abc import Callable

from vllm_cann.distributed.dp_sync import DPSyncState
from vllm_cann.scheduler.outputs import WeightsState

_OTHER_RANKS = (
    "Another data-parallel rank has incomplete weights, or has not had the same weight updates. "
    "Send every update to all ranks, and repeat it on those whose logs show that it has failed."
)


class WeightsGate:
    """The state of this engine's weights, with a version that rises whenever the state changes."""

    def __init__(self, on_change: Callable[[WeightsState], None]) -> None:
        self.state = self._engine_state = WeightsState()
        self._on_change = on_change
        self._update_tag = 0
        self._awaits_other_ranks = False

    def publish(self, engine_state: WeightsState, update_tag: int, has_changed: bool) -> None:
        """Record the state that the ranks agreed on, under a new version if it changed."""
        self._update_tag = update_tag
        if has_changed or engine_state != self._engine_state:
            self._engine_state = engine_state
            self._advance()

    def extend_dp_state(self, dp_state: DPSyncState) -> DPSyncState:
        lacks_weights = self._engine_state.problem is not None
        if not (lacks_weights or self._update_tag):
            return dp_state
        tag = self._update_tag
        return dp_state._replace(
            lacks_weights=lacks_weights, update_tag=tag, negated_update_tag=-tag
        )

    def admits(self, dp_state: DPSyncState) -> bool:
        """Whether the step may run. All DP ranks get the same answer."""
        is_blocked = (
            bool(dp_state.lacks_weights) or dp_state.update_tag != -dp_state.negated_update_tag
        )
        awaits_other_ranks = is_blocked and self._engine_state.problem is None
        if awaits_other_ranks != self._awaits_other_ranks:
            self._awaits_other_ranks = awaits_other_ranks
            self._advance()
        return not is_blocked

    def _advance(self) -> None:
        state = self._engine_state._replace(version=self.state.version + 1)
        if self._awaits_other_ranks and state.problem is None:
            state = state._replace(problem=_OTHER_RANKS, is_updating=True)
        self.state = state
        self._on_change(state)
