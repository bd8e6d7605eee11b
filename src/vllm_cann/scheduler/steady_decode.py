"""A short path through vLLM's scheduler, for steps in which every request decodes one token.

In such a step, vLLM spends about 20 microseconds a request on cases that do not apply. The short
path only advances each request's counters. A request that is at the edge of a block, or that stops,
still goes through vLLM's own code. `tests/test_steady_decode.py` compares the two paths.
"""

from copy import copy
from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.core.sched.output import CachedRequestData, SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus


class SteadyDecodeScheduler(Scheduler):
    """vLLM's scheduler, with the same results in less time."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.has_short_path = self._is_plain_launch()
        self.num_steady_steps = 0
        self._steady_steps_in_flight: set[int] = set()  # the ids of their `SchedulerOutput`s

    def _is_plain_launch(self) -> bool:
        """Whether no feature of the launch needs to see each request in each step."""
        config = self.vllm_config
        managers = self.kv_cache_manager.coordinator.single_type_managers
        other_classes = [
            cls
            for cls in type(self).__mro__
            if not (issubclass(AsyncScheduler, cls) or cls.__module__.startswith(__package__))
        ]
        return not (
            other_classes
            or any(type(manager) is not FullAttentionManager for manager in managers)
            or any(manager.block_size != self.block_size for manager in managers)
            or self.kv_cache_manager.block_pool.hash_block_size != self.block_size
            or self.num_sampled_tokens_per_step != 1
            or config.speculative_config
            or config.model_config.runner_type == "pooling"
            or self.use_pp  # vLLM would take `_empty_step` for an idle step
            or self.prefill_hold
            or self.connector
            or self.ec_connector
            or self.aux_output_connector
            or self.perf_metrics
            or self.return_sampling_mask
            or self.scheduler_config.prefill_schedule_interval > 1
            or self.observability_config.enable_logging_iteration_details
            or config.profiler_config.profiler
        )

    # Building a step

    def schedule(self, throttle_prefills: bool = False) -> SchedulerOutput:
        if self._may_be_steady() and (requests := self._decoding_requests()):
            return self._schedule_decodes(requests)
        return super().schedule(throttle_prefills)

    def _may_be_steady(self) -> bool:
        """Whether the step can neither admit a request nor preempt one."""
        if not self.has_short_path:
            return False
        count = len(self.running)
        is_full = count + self.num_waiting_for_streaming_input >= self.max_num_active_reqs
        most_tokens = min(
            self.max_num_scheduled_tokens, self.scheduler_config.max_num_batched_tokens
        )
        cache = self.kv_cache_manager
        return (
            self._pause_state == PauseState.UNPAUSED
            and (is_full or not self.waiting)
            and not (self.kv_holding_waiting or self.async_kv_waiting)
            and count <= most_tokens
            and count * cache.num_kv_cache_groups <= cache.block_pool.get_num_free_blocks()
        )

    def _decoding_requests(self) -> list[Request]:
        """The running requests that need a step. Empty if one needs more than a plain decode."""
        requests = []
        last_position = self.max_model_len - 2
        for request in self.running:
            position = request.num_computed_tokens
            if (
                request.is_prefill_chunk
                or request.mm_features
                or request.structured_output_request is not None
                or position + 1 != len(request._all_token_ids) + request.num_output_placeholders
                or position > last_position
            ):
                return []
            is_near_end = position + 1 >= request.num_prompt_tokens + request.max_tokens
            if not (is_near_end and self._needs_no_more_steps(request)):
                requests.append(request)
        return requests

    def _schedule_decodes(self, requests: list[Request]) -> SchedulerOutput:
        ids = [request.request_id for request in requests]
        positions = [request.num_computed_tokens for request in requests]
        num_outputs = [
            position + 1 - request.num_prompt_tokens
            for request, position in zip(requests, positions, strict=True)
        ]
        new_block_ids = self._allocate_at_block_edges(requests, positions)
        step = self._empty_step()
        step.scheduled_cached_reqs = CachedRequestData(
            req_ids=ids,
            new_token_ids=[],
            new_block_ids=new_block_ids,
            num_computed_tokens=positions,
            num_output_tokens=num_outputs,
        )
        step.num_scheduled_tokens = dict.fromkeys(ids, 1)
        step.total_num_scheduled_tokens = len(ids)
        for request in requests:
            request.num_computed_tokens += 1
            request.num_in_flight_tokens += 1
        if isinstance(self, AsyncScheduler):
            next_step = self.current_step + 1
            for request in requests:
                request.num_output_placeholders += 1
                request.num_output_placeholder_steps += 1
                request.next_decode_eligible_step = next_step
        self.num_steady_steps += 1
        self._steady_steps_in_flight.add(id(step))
        return step

    def _allocate_at_block_edges(
        self, requests: list[Request], positions: list[int]
    ) -> list[tuple[list[int], ...] | None]:
        """A token that fills a block caches it, and the next token needs a new block."""
        size = self.block_size
        new_block_ids: list[tuple[list[int], ...] | None] = [None] * len(requests)
        for at, position in enumerate(positions):
            if (position + 1) % size <= 1:
                blocks = self.kv_cache_manager.allocate_slots(requests[at], 1)
                assert blocks is not None, "`_may_be_steady` has counted the free blocks"
                new_block_ids[at] = blocks.get_block_ids(allow_none=True)
        return new_block_ids

    def _empty_step(self) -> SchedulerOutput:
        """Let vLLM fill in whatever a step carries besides its requests, such as finished ids."""
        self._pause_state = PauseState.PAUSED_ALL
        try:
            return super().schedule()
        finally:
            self._pause_state = PauseState.UNPAUSED

    # A step's output

    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> dict[int, EngineCoreOutputs]:
        step, output = scheduler_output, model_runner_output
        was_steady = id(step) in self._steady_steps_in_flight
        self._steady_steps_in_flight.discard(id(step))
        if (
            not was_steady
            or output.logprobs
            or output.req_ids != step.scheduled_cached_reqs.req_ids
        ):
            return super().update_from_output(step, output)
        rest = copy(step)
        by_client, rest.num_scheduled_tokens = self._append_plain_tokens(output)
        outputs = super().update_from_output(rest, output)
        for client, results in by_client.items():
            if client in outputs:
                outputs[client].outputs += results
            else:
                outputs[client] = EngineCoreOutputs(outputs=results)
        return outputs

    def _append_plain_tokens(
        self, output: ModelRunnerOutput
    ) -> tuple[dict[int, list[EngineCoreOutput]], dict[str, int]]:
        """Append each token that neither stops its request nor lies at the edge of a block.

        Returns those tokens by client, and the scheduled tokens of the other requests.
        """
        by_client: dict[int, list[EngineCoreOutput]] = {}
        others: dict[str, int] = {}
        size = self.block_size
        running = RequestStatus.RUNNING
        for request_id, tokens in zip(output.req_ids, output.sampled_token_ids, strict=True):
            request = self.requests.get(request_id)
            if request is None or request.status != running or len(tokens) != 1:
                others[request_id] = 1
                continue
            token = tokens[0]
            length = len(request._all_token_ids) + 1
            params: Any = request.sampling_params
            if (
                length % size <= 1
                or length >= self.max_model_len
                or length >= request.num_prompt_tokens + request.max_tokens
                or token == params.eos_token_id
                or token in params.stop_token_ids_set
                or params.repetition_detection is not None
                or request.num_stale_output_tokens
                or request.events
                or request.resumable
            ):
                others[request_id] = 1
                continue
            request._all_token_ids.append(token)
            request._output_token_ids.append(token)
            request.num_in_flight_tokens -= 1
            if request.num_output_placeholders:
                request.num_output_placeholders -= 1
                request.num_output_placeholder_steps -= 1
            result = EngineCoreOutput(request_id, tokens, trace_headers=request.trace_headers)
            by_client.setdefault(request.client_index, []).append(result)
        return by_client, others
