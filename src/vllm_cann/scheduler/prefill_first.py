"""A scheduler whose steps are either all prefill or all decode.

It only chooses which requests take part. vLLM's `schedule` builds the step, and skips the other
requests because `_needs_no_more_steps` and `_handle_blocked_waiting_request` are overridden.
"""

from collections.abc import Iterator
from itertools import chain
from typing import Any
from weakref import WeakKeyDictionary

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request

from vllm_cann.config.scheduler import SchedulerOptions
from vllm_cann.scheduler.budget import PrefillBudget
from vllm_cann.scheduler.scheduler import CannScheduler

MOST_PREFILLS_IN_A_ROW = 4  # while a request waits to decode
MOST_TIMES_OVERTAKEN = 8  # after that, no prompt behind it is admitted
MOST_SKIPPED = 16  # for each step, since each skip costs a prefix cache lookup


class PrefillFirstScheduler(CannScheduler):
    """A scheduler that prefers prefill steps, with limits that keep decodes from starving."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.pp_microbatch_cap = None  # the cap would chunk prompts that fit
        self._options = SchedulerOptions.of(self.vllm_config)
        self._times_overtaken = WeakKeyDictionary[Request, int]()
        self._prefills_in_a_row = 0
        self._is_decode_due = False
        # State of the step that is being built.
        self._is_prefill: bool | None = None
        self._admitted: set[Request] = set()

    def _schedule(self, throttle_prefills: bool) -> SchedulerOutput:
        can_decode = any(map(self._can_decode, self.running))
        may_prefill = not (can_decode and (self._is_decode_due or throttle_prefills))
        admitted = self._admit() if may_prefill else set()
        has_chunks = any(request.is_prefill_chunk for request in self.running)
        is_prefill = may_prefill and (has_chunks or bool(admitted))
        step = self._build(is_prefill, admitted)

        self._prefills_in_a_row = self._prefills_in_a_row + 1 if is_prefill and can_decode else 0
        # vLLM may refuse a prompt for reasons of its own, such as a full encoder cache.
        is_stuck = is_prefill and not step.total_num_scheduled_tokens
        self._is_decode_due = is_stuck or (
            self._prefills_in_a_row >= MOST_PREFILLS_IN_A_ROW
            and not self._options.enable_pd_transfer
        )
        return step

    def _can_decode(self, request: Request) -> bool:
        known = request.num_tokens + request.num_output_placeholders
        return (
            not request.is_prefill_chunk
            and known > request.num_computed_tokens
            and request.next_decode_eligible_step <= self.current_step + 1
            and not self._needs_no_more_steps(request)
        )

    def _admit(self) -> set[Request]:
        admitted: set[Request] = set()
        if not (self.waiting or self.kv_holding_waiting or self.async_kv_waiting):
            return admitted
        budget = PrefillBudget(self, self._options)
        skipped = list[Request]()
        overtaken = 0
        for request in self._candidates():
            if budget.is_full:
                break
            if budget.take(request):
                admitted.add(request)
                overtaken = len(skipped)
                continue
            skipped.append(request)
            is_owed = self._times_overtaken.get(request, 0) >= MOST_TIMES_OVERTAKEN
            if is_owed or len(skipped) == MOST_SKIPPED:
                break
        for request in skipped[:overtaken]:
            self._times_overtaken[request] = self._times_overtaken.get(request, 0) + 1
        return admitted

    def _candidates(self) -> Iterator[Request]:
        """Yield waiting requests in order, except those that wait for a grammar, for streaming
        input or for tokens from before a preemption."""
        queues = [self.kv_holding_waiting] if self.pause_state != PauseState.PAUSED_ALL else []
        if self.pause_state == PauseState.UNPAUSED:
            queues += self.waiting, self.async_kv_waiting
        for request in chain(*queues):
            awaits_tokens = request.num_stale_output_tokens and not request.drop_stale_output
            if super()._handle_blocked_waiting_request(request) and not awaits_tokens:
                yield request

    def _build(self, is_prefill: bool, admitted: set[Request]) -> SchedulerOutput:
        max_requests = self.max_num_active_reqs
        deferred = set(self.deferred_waiting)
        taken = len(self.running) + self.num_waiting_for_streaming_input
        self._is_prefill = is_prefill
        self._admitted = admitted
        # This limit makes vLLM stop scanning the queue after the last admitted request.
        self.max_num_active_reqs = taken + len(admitted) if admitted else 0
        try:
            return super()._schedule(False)
        finally:
            self.max_num_active_reqs = max_requests
            self._is_prefill = None
            self._admitted = set()
            # vLLM's metrics should count a prompt skipped here as waiting for capacity, not
            # deferred.
            self.deferred_waiting &= deferred | admitted

    def _needs_no_more_steps(self, request: Request) -> bool:
        sits_out = self._is_prefill is not None and self._is_prefill != request.is_prefill_chunk
        return sits_out or super()._needs_no_more_steps(request)

    def _handle_blocked_waiting_request(self, request: Request) -> bool:
        return request in self._admitted


class AsyncPrefillFirstScheduler(PrefillFirstScheduler, AsyncScheduler):
    """`PrefillFirstScheduler` with async scheduling."""
