"""The fields that the plugin adds to vLLM's `SchedulerOutput` and `ModelRunnerOutput`.

Weights and LoRA adapters change through calls that bypass the scheduler. Each step therefore
carries the scheduler's assumptions about them, and a worker reports any difference in its output.
"""

from dataclasses import dataclass, field, fields
from typing import NamedTuple

from vllm.lora.request import LoRARequest
from vllm.outputs import RequestError
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import AsyncModelRunnerOutput, KVConnectorOutput, ModelRunnerOutput

CLIENT_ERROR = "validation_error"  # the code of a `RequestError` that a server answers with 400


class WeightsState(NamedTuple):
    """The version of the model's weights, and whether they are usable."""

    version: int = 0  # grows with every change of the weights, or of the fields below
    # A hash of the weights; set only with a connector, whose caches outlive the engine.
    identity: str = ""
    problem: str | None = None  # why no step may run
    is_updating: bool = False  # the problem is expected to pass, so requests wait


@dataclass(frozen=True)
class StepMetadata:
    """The scheduler's assumptions about weights and adapters, sent with a step."""

    weights: WeightsState = field(default_factory=WeightsState)
    # `time.monotonic` of the call that ended a weight update.
    update_finished_at: float | None = None
    lora_digests: dict[int, str] = field(default_factory=dict)  # of the running adapters, by id
    pinned_loras: frozenset[int] = frozenset()
    loras_to_load: dict[str, LoRARequest] = field(default_factory=dict)  # by waiting request's id
    # By new request's id, for a speculator that remembers answers.
    cache_salts: dict[str, str | None] = field(default_factory=dict)

    def attach_to(self, step: SchedulerOutput) -> None:
        if self != _DEFAULT:  # most launches never send more than vLLM does
            vars(step)[_ATTRIBUTE] = self

    @staticmethod
    def of(step: SchedulerOutput) -> "StepMetadata":
        return getattr(step, _ATTRIBUTE, _DEFAULT)


_ATTRIBUTE = "cann_metadata"
_DEFAULT = StepMetadata()


@dataclass
class CannModelRunnerOutput(ModelRunnerOutput):
    """vLLM's output, with per-request errors and corrections to the `StepMetadata`."""

    errors: dict[str, RequestError] = field(default_factory=dict)  # these requests fail
    # The fields below are set only where the step's metadata was wrong.
    weights: WeightsState | None = None  # if set, the step did not run
    lora_digests: dict[int, str | None] = field(default_factory=dict)  # None: not in a slot
    pinned_loras: frozenset[int] | None = None


@dataclass
class StepReport:
    """A collector of the `CannModelRunnerOutput` fields, filled while a step is launched."""

    errors: dict[str, RequestError] = field(default_factory=dict)
    weights: WeightsState | None = None
    lora_digests: dict[int, str | None] = field(default_factory=dict)
    pinned_loras: frozenset[int] | None = None

    def __bool__(self) -> bool:
        has_news = self.weights is not None or self.pinned_loras is not None
        return has_news or bool(self.errors or self.lora_digests)

    def added_to(self, output: ModelRunnerOutput) -> ModelRunnerOutput:
        if not self:
            return output
        values = {part.name: getattr(output, part.name) for part in fields(output) if part.init}
        errors = values.get("errors", {}) | self.errors
        return CannModelRunnerOutput(**values | vars(self) | {"errors": errors})

    def added_later(self, output: AsyncModelRunnerOutput) -> AsyncModelRunnerOutput:
        return _ReportedOutput(output, self) if self else output


@dataclass
class _ReportedOutput(AsyncModelRunnerOutput):
    output: AsyncModelRunnerOutput
    report: StepReport

    def get_output(self) -> ModelRunnerOutput:
        return self.report.added_to(self.output.get_output())

    def get_kv_connector_output(self) -> KVConnectorOutput | None:
        return self.output.get_kv_connector_output()
