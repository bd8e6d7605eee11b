"""A step's part for KV connectors, through vLLM's own driver of them."""

from copy import copy
from dataclasses import dataclass
from typing import Any

from vllm.config import VllmConfig
from vllm.distributed.kv_transfer import get_kv_transfer_group, has_kv_transfer_group
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import (
    EMPTY_MODEL_RUNNER_OUTPUT,
    AsyncModelRunnerOutput,
    KVConnectorOutput,
    ModelRunnerOutput,
)
from vllm.v1.worker.gpu.kv_connector import NO_OP_KV_CONNECTOR, get_kv_connector

from vllm_cann.transfer.connector import CannConnector


@dataclass
class _Reported(AsyncModelRunnerOutput):
    output: AsyncModelRunnerOutput | None  # an early pipeline stage has none
    transfers: KVConnectorOutput

    def get_output(self) -> ModelRunnerOutput:
        output = self.output.get_output() if self.output else copy(EMPTY_MODEL_RUNNER_OUTPUT)
        output.kv_connector_output = self.transfers
        return output

    def get_kv_connector_output(self) -> KVConnectorOutput:
        return self.transfers


class Connectors:
    def __init__(self) -> None:
        self._kv, self._finished = NO_OP_KV_CONNECTOR, set[str]()

    def open(self, config: VllmConfig, model: Any, caches: dict[str, Any]) -> None:
        if has_kv_transfer_group() and isinstance(own := get_kv_transfer_group(), CannConnector):
            own.model = model
        self._kv = get_kv_connector(config, caches)

    def without_tokens(self, step: SchedulerOutput) -> ModelRunnerOutput:
        return self._kv.no_forward(step)

    def before_step(self, step: SchedulerOutput) -> None:
        self._finished = step.finished_req_ids
        self._kv.pre_forward(step)

    def report(self, output: AsyncModelRunnerOutput | None) -> AsyncModelRunnerOutput | None:
        """Once the model and the drafter have been launched."""
        self._kv.finish_forward()
        transfers = self._kv.post_forward(self._finished)
        return output if transfers is None else _Reported(output, transfers)
