"""The scheduler of every launch: vLLM's, kept from using caches that other weights have made.

It also ends the requests that a step could not serve, where vLLM could only stop the engine.
"""

import json
import time
from collections import deque
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import torch
from vllm.logger import init_logger
from vllm.outputs import RequestError
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus

from vllm_cann.scheduler.connector_hooks import SupportsCacheKeys
from vllm_cann.scheduler.dp_balance import BalancedScheduler
from vllm_cann.scheduler.long_rope import LongRopeRequests
from vllm_cann.scheduler.lora import LoRATracker
from vllm_cann.scheduler.outputs import (
    CLIENT_ERROR,
    CannModelRunnerOutput,
    StepMetadata,
    WeightsState,
)
from vllm_cann.scheduler.steady_decode import SteadyDecodeScheduler

logger = init_logger("vllm.cann")

UPDATE_TIMEOUT_SECONDS = 30  # for the next bucket of a weight update, while requests wait
_SALT_PREFIX = "vllm-cann:"
_UNKNOWN_WEIGHTS = WeightsState(-1, problem="The workers have not answered.", is_updating=True)


class _Step(NamedTuple):
    admitted: list[NewRequestData]
    held: list[str]  # the requests that waited for weights when it was built


class CannScheduler(SteadyDecodeScheduler, BalancedScheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        connectors: tuple[object, ...] = self.connector, self.ec_connector
        self._keyed_connectors = [c for c in connectors if isinstance(c, SupportsCacheKeys)]
        for connector in self._keyed_connectors:
            connector.cache_key = self.cache_key
        self._weights = _UNKNOWN_WEIGHTS if self._keyed_connectors else WeightsState()
        self._update_finished_at: float | None = None
        self._waiting_since: float | None = None  # for the next bucket
        self._loras = LoRATracker(self.lora_config.max_loras if self.lora_config else 0)
        self._long_rope = LongRopeRequests(self.vllm_config.model_config)
        self._client_salts = WeakKeyDictionary[Request, str | None]()  # where ours replaced them
        self._holding_invalid_blocks = WeakSet[Request]()  # waiting requests
        self._refusals: dict[str, RequestError] = {}  # sent with the next step's output
        self._steps_in_flight = deque[_Step](
            maxlen=self.vllm_config.max_concurrent_batches + 1  # with one that awaits a grammar
        )

    # Cache keys

    def cache_key(self, request: Request) -> str:
        """See `SupportsCacheKeys`. Servers that compute alike have equal keys."""
        return json.dumps([self._weights.identity, self._variant(request), self._salt_of(request)])

    def _variant(self, request: Request) -> str:
        digest = self._loras.digest(request.lora_request) if request.lora_request else ""
        return digest + self._long_rope.cache_key(request)

    def _salt_of(self, request: Request) -> str | None:
        return self._client_salts.get(request, request.cache_salt)

    def _update_salt(self, request: Request) -> None:
        """The weights are not in it: their change empties the prefix cache, and so the hashes of
        plain requests stay those that routers compute from KV events."""
        variant, given = self._variant(request), self._salt_of(request)
        if not variant and not (given or "").startswith(_SALT_PREFIX):
            return
        generation = self._loras.generation(request.lora_request) if request.lora_request else 0
        salt = _SALT_PREFIX + json.dumps([variant, generation, given])
        if salt != request.cache_salt:
            self._client_salts[request] = given
            request.cache_salt = salt
            request.block_hashes.clear()
            request.update_block_hashes()

    # Building a step

    def add_request(self, request: Request) -> None:
        # vLLM adds generation_config.json's stop tokens to this set only if a request is decoded,
        # so an engine in the caller's process would run past them.
        if params := request.sampling_params:
            params._stop_token_ids_set = frozenset(params.stop_token_ids or ())
        self._long_rope.add(request)
        if self.scheduler_config.disable_chunked_mm_input:
            self._refuse_oversized_items(request)
        super().add_request(request)

    def _refuse_oversized_items(self, request: Request) -> None:
        """vLLM would wait forever for a step that holds all tokens of an image or a video."""
        speculation = self.vllm_config.speculative_config
        draft_slots = speculation.max_num_new_slots_for_drafting if speculation else 0
        limits = self.scheduler_config
        most = min(self.max_num_scheduled_tokens, limits.max_num_batched_tokens - draft_slots)
        flag = "--max-num-batched-tokens"
        if 0 < limits.long_prefill_token_threshold < most:
            most, flag = limits.long_prefill_token_threshold, "--long-prefill-token-threshold"
        for item in request.mm_features:
            if (tokens := item.mm_position.length) > most:
                self._refusals[request.request_id] = RequestError(
                    CLIENT_ERROR,
                    f"The request's {item.modality} has {tokens} tokens, which must all be in one "
                    f"step, and a step has {most}. Send a smaller one, or raise {flag}.",
                )

    def schedule(self, throttle_prefills: bool = False) -> SchedulerOutput:
        for request in self._long_rope.take_outgrown(self.requests):
            self.recompute(request)
        if self.lora_config:
            self._loras.begin_step(self.running)
        pause_state = self._pause_state
        max_requests = self.max_num_active_reqs
        if self.is_any_rank_full:
            self.max_num_active_reqs = 0
        if self._weights.problem:  # an empty step asks the workers whether that is still so
            self._pause_state = PauseState.PAUSED_ALL
        try:
            step = self._schedule(throttle_prefills)
        finally:
            self._pause_state = pause_state
            self.max_num_active_reqs = max_requests
        StepMetadata(
            weights=self._weights,
            update_finished_at=self._update_finished_at,
            lora_digests=self._loras.digests_in_slots(),
            pinned_loras=self._loras.pinned,
            loras_to_load=self._loras.to_load,
            cache_salts=self._salts_for_workers(step),
        ).attach_to(step)
        self._update_finished_at = None
        is_held = self._weights.problem and pause_state == PauseState.UNPAUSED
        held = list(self.requests) if is_held else []
        self._steps_in_flight.append(_Step(step.scheduled_new_reqs, held))
        return step

    def _salts_for_workers(self, step: SchedulerOutput) -> dict[str, str | None]:
        speculation = self.vllm_config.speculative_config
        if speculation is None or speculation.method != "suffix":
            return {}
        return {new.req_id: self.requests[new.req_id].cache_salt for new in step.scheduled_new_reqs}

    def _schedule(self, throttle_prefills: bool) -> SchedulerOutput:
        return super().schedule(throttle_prefills)

    def _handle_stopped_request(self, request: Request) -> bool:
        is_finished = super()._handle_stopped_request(request)
        # A session with streaming input goes on. Steps in flight and draft tokens may have taken
        # its Mamba states past the stop, so it starts again from the prefix cache.
        may_have_run_on = request.num_in_flight_tokens or self.num_spec_tokens
        if not is_finished and self.has_mamba_layers and may_have_run_on:
            self._holding_invalid_blocks.add(request)
        return is_finished

    def _handle_blocked_waiting_request(self, request: Request) -> bool:
        if not super()._handle_blocked_waiting_request(request):
            return False
        if request in self._holding_invalid_blocks:
            self._holding_invalid_blocks.remove(request)
            self._free_request_blocks(request)
            request.num_computed_tokens = 0
            request.num_output_placeholders = 0
        if self.lora_config and request.lora_request and not self._loras.admits(request):
            return False
        self._update_salt(request)
        return True

    # The end of a weight update, which trainers mark by one of these two calls

    def reset_prefix_cache(
        self, reset_running_requests: bool = False, reset_connector: bool = False
    ) -> bool:
        if self._pause_state == PauseState.UNPAUSED:  # a pause resets it before the update
            self._finish_update()
        return super().reset_prefix_cache(reset_running_requests, reset_connector)

    def set_pause_state(self, pause_state: PauseState) -> None:
        super().set_pause_state(pause_state)
        self._update_finished_at = None
        if pause_state == PauseState.UNPAUSED:
            self._finish_update()

    def _finish_update(self) -> None:
        self._update_finished_at = time.monotonic()
        self._idle_step = None

    def has_requests(self) -> bool:
        """An idle engine tells the workers at once, or it might end a later update."""
        return self._update_finished_at is not None or super().has_requests()

    # A step's output

    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> dict[int, EngineCoreOutputs]:
        step, output = scheduler_output, model_runner_output
        errors: dict[str, RequestError] = {}
        if isinstance(output, CannModelRunnerOutput):
            errors = self._read_report(step, output)
        errors |= self._refusals
        self._refusals.clear()
        if step.has_sync_kv_loads:
            errors |= self._handle_failed_loads(step, output)
        errors |= self._errors_without_weights(self._steps_in_flight.popleft().held)
        self._note_loaded_loras(step, output)
        self._long_rope.trim(output, self.requests)
        failed = self.finish_requests(errors, RequestStatus.FINISHED_ERROR) if errors else []
        outputs = super().update_from_output(step, output)
        for request in failed:
            error = errors[request.request_id]
            logger.error("Request %s fails. %s", request.request_id, error.message)
            client = outputs.setdefault(request.client_index, EngineCoreOutputs())
            client.outputs.append(_failure(request, error))
            if (packed := client.packed_logprobs) and packed.cu_num_generated_tokens is not None:
                packed.cu_num_generated_tokens.append(len(packed.logprobs))  # it has no rows
        if output.kv_connector_output and output.kv_connector_output.failed_recving:
            self._explain_failed_transfers(outputs)
        return outputs

    def _explain_failed_transfers(self, outputs: dict[int, EngineCoreOutputs]) -> None:
        """Under the policy `fail`, vLLM ends their requests without a word."""
        if not isinstance(self.connector, SupportsCacheKeys):
            return
        for output in (output for client in outputs.values() for output in client.outputs):
            reason = self.connector.failure_of(output.request_id)
            if reason and output.finish_reason == FinishReason.ERROR and output.error is None:
                output.stop_reason = f"The KV transfer has failed: {reason}."
                output.error = RequestError("kv_load_failed", output.stop_reason)

    def _read_report(
        self, step: SchedulerOutput, output: CannModelRunnerOutput
    ) -> dict[str, RequestError]:
        if output.weights is not None and output.weights != self._weights:
            self._change_weights(output.weights)
        if output.pinned_loras is not None:
            self._loras.pinned = output.pinned_loras
        if changed := self._loras.update_digests(output.lora_digests):
            self._change_loras(changed)
        errors = {}
        for request_id, error in output.errors.items():
            request = self.requests.get(request_id)
            if request is None or request.is_finished():
                continue
            was_discarded = request.num_stale_output_tokens and request.drop_stale_output
            if was_discarded and request_id in step.num_scheduled_tokens:
                continue
            errors[request_id] = error
            if error.code != CLIENT_ERROR:  # a client must not be able to evict shared prefixes
                self._evict_blocks_of(request)
                self._invalidate_in_connectors(request)
        return errors

    def _change_weights(self, weights: WeightsState) -> None:
        before, self._weights = self._weights, weights
        self._waiting_since = None
        if before.problem is None:  # or nothing has been scheduled since the last time
            self._recompute_all(list(self.requests.values()))
            self._evict_all_blocks()
            # Not `reset_encoder_cache`, which would empty a store that is keyed by the weights.
            self.encoder_cache_manager.reset()
            self._encoder_cache_epoch += 1
            self._publish_ec_events(self.encoder_cache_manager.take_events())
            if self.connector and not isinstance(self.connector, SupportsCacheKeys):
                self.reset_connector_cache()
        for connector in self._keyed_connectors:
            connector.set_weights_identity(weights.identity)

    def _change_loras(self, lora_ids: set[int]) -> None:
        """Requests of one name share blocks, whatever their adapters' ids."""
        adapters = {r: r.lora_request for r in self.requests.values() if r.lora_request}
        new_requests = (new for step in self._steps_in_flight for new in step.admitted)
        used = [*adapters.values(), *(new.lora_request for new in new_requests)]
        names = {one.lora_name for one in used if one and one.lora_int_id in lora_ids}
        self._loras.forget_blocks(names)
        self._recompute_all([r for r, adapter in adapters.items() if adapter.lora_name in names])

    def _note_loaded_loras(self, step: SchedulerOutput, output: ModelRunnerOutput) -> None:
        has_run = not (isinstance(output, CannModelRunnerOutput) and output.weights)
        for request_id, adapter in StepMetadata.of(step).loras_to_load.items():
            self._loras.note_loaded(adapter, self.requests.get(request_id) if has_run else None)

    def _errors_without_weights(self, held: list[str]) -> dict[str, RequestError]:
        """Only for those: a request that came later may have come after a good reload."""
        if not (held and self._weights.problem):
            self._waiting_since = None
            return {}
        if self._weights.is_updating:
            self._waiting_since = self._waiting_since or time.monotonic()
            if time.monotonic() - self._waiting_since < UPDATE_TIMEOUT_SECONDS:
                return {}
        self._waiting_since = None
        error = RequestError("weights_incomplete", self._weights.problem, retryable=True)
        return dict.fromkeys(held, error)

    def _handle_failed_loads(
        self, step: SchedulerOutput, output: ModelRunnerOutput
    ) -> dict[str, RequestError]:
        """vLLM would rewind a request under the steps that are in flight, and it would hang."""
        transfers = output.kv_connector_output
        if transfers is None or not transfers.invalid_block_ids:
            return {}
        # Whatever has been admitted since may have found the missing blocks in the prefix cache.
        admitted = [new for one in self._steps_in_flight for new in one.admitted]
        requests = [self.requests[new.req_id] for new in admitted if new.req_id in self.requests]
        self._recompute_all(requests)
        self._evict_all_blocks()
        lacking = [
            new.req_id
            for new in step.scheduled_new_reqs
            if new.req_id in self.requests
            and any(transfers.invalid_block_ids.intersection(ids) for ids in new.block_ids)
        ]
        if not self.recompute_kv_load_failures:
            message = "The store has lost this prompt's KV cache. kv_load_failure_policy is fail."
            return dict.fromkeys(lacking, RequestError("kv_load_failed", message, retryable=True))
        logger.warning("The store has lost the KV cache of %s, which is computed anew.", lacking)
        for request_id in lacking:  # any limit keeps it from asking the store again
            request = self.requests[request_id]
            request.prefix_cache_hit_limit = request.get_max_cache_hit_length(None)
        return {}

    # Throwing KV caches away

    def recompute(self, request: Request) -> None:
        """Drop its KV cache and its steps in flight. It keeps the tokens that it has generated."""
        self._recompute_all([request])

    def _recompute_all(self, requests: list[Request]) -> None:
        for request in requests:
            if request.is_finished():
                continue
            was_admitted = request.status != RequestStatus.WAITING or request.num_computed_tokens
            if (
                was_admitted
                and request.status != RequestStatus.WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR
            ):
                self._invalidate_in_connectors(request)
            if request.status == RequestStatus.WAITING_FOR_REMOTE_KVS:
                request.num_computed_tokens = 0
                self.failed_recving_kv_req_ids.add(request.request_id)
            elif request.status != RequestStatus.RUNNING:
                request.drop_stale_output = True
                if request.num_computed_tokens:  # a streaming session needs that count until then
                    self._holding_invalid_blocks.add(request)
        chosen = set(requests)
        preempted = [request for request in self.running if request in chosen]
        self.running = [request for request in self.running if request not in chosen]
        for request in reversed(preempted):  # so that they keep their order
            self._preempt_request(request, time.monotonic(), drop_stale_output=True)
            # The cache was not full. This also has its hits counted anew.
            request.num_preemptions -= 1
            self._num_preempted_reqs -= self.collect_stats

    def _invalidate_in_connectors(self, request: Request) -> None:
        for connector in self._keyed_connectors:
            connector.invalidate_request(request)

    def _evict_blocks_of(self, request: Request) -> None:
        groups = self.kv_cache_manager.get_block_ids(request.request_id)
        self.kv_cache_manager.evict_blocks({block for group in groups for block in group})

    def _evict_all_blocks(self) -> None:
        """vLLM's reset refuses while a transfer holds any block."""
        self.kv_cache_manager.evict_blocks(set(range(self.kv_cache_config.num_blocks)))


def _failure(request: Request, error: RequestError) -> EngineCoreOutput:
    return EngineCoreOutput(
        request_id=request.request_id,
        new_token_ids=[],
        finish_reason=FinishReason.ERROR,
        # A server answers with `error`. `LLM` drops it, and hands on these two.
        stop_reason=error.message,
        pooling_output=torch.empty(0) if request.pooling_params else None,
        events=request.take_events(),
        trace_headers=request.trace_headers,
        error=error,
    )
