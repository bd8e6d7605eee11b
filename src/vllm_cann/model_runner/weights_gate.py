"""Whether a step may run: the weights must be whole, be those that the scheduler has assumed, and
be of the same update on all DP ranks, whose experts serve one another's tokens."""

from collections.abc import Callable

from vllm_cann.distributed.dp_sync import DPSyncState
from vllm_cann.scheduler.outputs import WeightsState

_OTHER_RANKS = (
    "Another data-parallel rank has incomplete weights, or has not had the same weight updates. "
    "Send every update to all ranks, and repeat it on those whose logs show that it has failed."
)


class WeightsGate:
    def __init__(self, on_change: Callable[[WeightsState], None]) -> None:
        self.state = self._own = WeightsState()
        self._on_change = on_change
        self._update_tag = 0
        self._awaits_other_ranks = False

    def publish(self, own: WeightsState, update_tag: int, has_changed: bool) -> None:
        """What the ranks of this engine have agreed on. The gate gives it its version."""
        self._update_tag = update_tag
        if has_changed or own != self._own:
            self._own = own
            self._advance()

    def extend_dp_state(self, needs: DPSyncState) -> DPSyncState:
        lacks_weights = self._own.problem is not None
        if not (lacks_weights or self._update_tag):
            return needs
        tag = self._update_tag
        return needs._replace(lacks_weights=lacks_weights, update_tag=tag, negated_update_tag=-tag)

    def admits(self, dp_state: DPSyncState) -> bool:
        """All DP ranks give the same answer."""
        is_blocked = (
            bool(dp_state.lacks_weights) or dp_state.update_tag != -dp_state.negated_update_tag
        )
        awaits_other_ranks = is_blocked and self._own.problem is None
        if awaits_other_ranks != self._awaits_other_ranks:
            self._awaits_other_ranks = awaits_other_ranks
            self._advance()
        return not is_blocked

    def _advance(self) -> None:
        state = self._own._replace(version=self.state.version + 1)
        if self._awaits_other_ranks and state.problem is None:
            state = state._replace(problem=_OTHER_RANKS, is_updating=True)
        self.state = state
        self._on_change(state)
