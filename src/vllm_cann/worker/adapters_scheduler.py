"""Failing the requests whose adapter cannot be loaded.

A worker finds that out inside a step, where vLLM has no way but to stop the engine. So the step
runs those requests on the base model, and the scheduler throws away what it made of them.
"""

from dataclasses import dataclass, field, fields
from itertools import chain

import torch
from vllm.outputs import RequestError
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.outputs import AsyncModelRunnerOutput, KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import RequestStatus

from vllm_cann.scheduling import AsyncPrefillFirstScheduler, PrefillFirstScheduler


@dataclass
class FailingOutput(ModelRunnerOutput):
    problems: dict[str, str] = field(default_factory=dict)  # by request


@dataclass
class LaterFailingOutput(AsyncModelRunnerOutput):
    output: AsyncModelRunnerOutput
    problems: dict[str, str]

    def get_output(self) -> FailingOutput:
        output = self.output.get_output()
        values = {part.name: getattr(output, part.name) for part in fields(output) if part.init}
        return FailingOutput(**values, problems=self.problems)

    def get_kv_connector_output(self) -> KVConnectorOutput | None:
        return self.output.get_kv_connector_output()


class AdapterScheduler(Scheduler):
    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> dict[int, EngineCoreOutputs]:
        if not isinstance(model_runner_output, FailingOutput):
            return super().update_from_output(scheduler_output, model_runner_output)
        problems = model_runner_output.problems
        self._forget_blocks(scheduler_output, problems)
        failed = self.finish_requests(problems, RequestStatus.FINISHED_ERROR)
        outputs = super().update_from_output(scheduler_output, model_runner_output)
        for request in failed:
            outputs.setdefault(request.client_index, EngineCoreOutputs()).outputs.append(
                EngineCoreOutput(
                    request_id=request.request_id,
                    new_token_ids=[],
                    finish_reason=FinishReason.ERROR,
                    # A server answers with `error`. `LLM` drops it, and hands on these two.
                    stop_reason=problems[request.request_id],
                    pooling_output=torch.empty(0) if request.pooling_params else None,
                    events=request.take_events(),
                    trace_headers=request.trace_headers,
                    error=RequestError("validation_error", problems[request.request_id]),
                )
            )
        return outputs

    def _forget_blocks(self, step: SchedulerOutput, problems: dict[str, str]) -> None:
        """The prefix cache has them under the adapter's name, which a mended adapter shares."""
        cached = step.scheduled_cached_reqs
        given = dict(zip(cached.req_ids, cached.new_block_ids, strict=True))
        given |= {new.req_id: new.block_ids for new in step.scheduled_new_reqs}
        for request_id in problems:
            self.kv_cache_manager.evict_blocks({*chain.from_iterable(given[request_id] or ())})
            if request_id in self.requests:  # and the block that it was part of the way through
                held = self.kv_cache_manager.get_block_ids(request_id)
                self.kv_cache_manager.evict_blocks({*chain.from_iterable(held)})


class AsyncAdapterScheduler(AdapterScheduler, AsyncScheduler):
    pass


class PrefillFirstAdapterScheduler(AdapterScheduler, PrefillFirstScheduler):
    pass


class AsyncPrefillFirstAdapterScheduler(AdapterScheduler, AsyncPrefillFirstScheduler):
    pass
