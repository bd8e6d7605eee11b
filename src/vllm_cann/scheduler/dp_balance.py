"""Balanced DP scheduling: while one DP rank runs its maximum of requests, no rank admits any.

The ranks of an MoE model step together, so a prefill on one rank slows the decodes of all.
"""

from collections.abc import Sequence
from typing import Any

from vllm.v1.core.sched.scheduler import Scheduler

from vllm_cann.config.scheduler import balances_dp


class BalancedScheduler(Scheduler):
    """A scheduler that shares whether it is full, through vLLM's sync of the DP ranks."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._balances = balances_dp(self.vllm_config)
        self.is_any_rank_full = False

    def collect_dp_state(self) -> Sequence[float] | None:
        state = super().collect_dp_state()
        if not self._balances:
            return state
        return [*(state or ()), len(self.running) >= self.max_num_active_reqs]

    def update_dp_state(self, scheduler_states: list[list[float]], all_idle: bool) -> None:
        if self._balances:
            self.is_any_rank_full = any(state[-1] for state in scheduler_states)
            scheduler_states = [state[:-1] for state in scheduler_states]
        super().update_dp_state(scheduler_states, all_idle)
