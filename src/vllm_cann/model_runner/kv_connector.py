"""A step's part for connectors, through vLLM's own driver of them."""

from collections.abc import Callable, Collection
from copy import copy
from dataclasses import dataclass
from typing import Any

from vllm.config import VllmConfig
from vllm.distributed.ec_transfer import get_ec_transfer, has_ec_transfer
from vllm.distributed.kv_transfer import get_kv_transfer_group, has_kv_transfer_group
from vllm.forward_context import create_forward_context, override_forward_context
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.outputs import (
    EMPTY_MODEL_RUNNER_OUTPUT,
    AsyncModelRunnerOutput,
    ECConnectorOutput,
    KVConnectorOutput,
    ModelRunnerOutput,
)
from vllm.v1.worker.gpu.kv_connector import NO_OP_KV_CONNECTOR, get_kv_connector

from vllm_cann.model_runner.multimodal import MultiModalRunner
from vllm_cann.scheduler.connector_hooks import SupportsCacheKeys
from vllm_cann.transfer.connector import CannConnector


@dataclass
class _Reported(AsyncModelRunnerOutput):
    output: AsyncModelRunnerOutput | None  # an early pipeline stage has none
    transfers: KVConnectorOutput | None
    embeddings: ECConnectorOutput | None
    add_held_results: Callable[[ModelRunnerOutput], None] | None  # of a connector that polls

    def get_output(self) -> ModelRunnerOutput:
        output = self.output.get_output() if self.output else copy(EMPTY_MODEL_RUNNER_OUTPUT)
        output.kv_connector_output, output.ec_connector_output = self.transfers, self.embeddings
        if self.add_held_results:
            self.add_held_results(output)
        return output

    def get_kv_connector_output(self) -> KVConnectorOutput | None:
        return self.transfers


class KVConnectorRunner:
    def __init__(self) -> None:
        self._kv, self._finished = NO_OP_KV_CONNECTOR, set[str]()
        self._media: MultiModalRunner | None = None
        self._keyed: list[SupportsCacheKeys] = []

    def open(
        self,
        config: VllmConfig,
        plan: KVCacheConfig,
        model: Any,
        caches: dict[str, Any],
        media: MultiModalRunner | None,
    ) -> None:
        if has_kv_transfer_group() and isinstance(own := get_kv_transfer_group(), CannConnector):
            own.model = model
        self._config = config
        self._media = media
        # The stream is only for KV checksums, which are refused.
        self._kv = get_kv_connector(config, plan, caches, None)  # type: ignore[arg-type]
        self._keyed = _keyed_connectors()

    def set_weights_identity(self, identity: str) -> None:
        for connector in _keyed_connectors():
            connector.set_weights_identity(identity)

    def handle_preemptions(self, step: SchedulerOutput) -> None:
        """Before anything can overwrite the blocks of the preempted requests."""
        self._kv.handle_preemptions(step)

    def without_forward(self, step: SchedulerOutput) -> ModelRunnerOutput:
        self._discard(step.num_scheduled_tokens)
        return ModelRunnerOutput.with_ec_conn_output(self._kv.no_forward(step), self._embeddings)

    def before_step(self, step: SchedulerOutput, discarded: Collection[str]) -> None:
        self._discard(discarded)
        self._finished = step.finished_req_ids
        if not step.has_sync_kv_loads:
            return self._kv.pre_forward(step)
        # Connectors take metadata of None to mean that no model will run, and then load nothing.
        with override_forward_context(create_forward_context({}, self._config)):
            return self._kv.pre_forward(step)

    def report(self, output: AsyncModelRunnerOutput | None) -> AsyncModelRunnerOutput | None:
        """Once the model and the drafter have been launched."""
        self._kv.finish_forward()
        transfers = self._kv.post_forward(self._finished)
        if transfers is None and self._embeddings is None:
            return output
        return _Reported(output, transfers, self._embeddings, self._kv.transfer_results_taker())

    def report_alone(self) -> AsyncModelRunnerOutput:
        """For a step that has run, and whose tokens are not sampled."""
        return self.report(None) or _Reported(None, None, None, None)

    def _discard(self, request_ids: Collection[str]) -> None:
        for connector in self._keyed:
            connector.discard_requests(request_ids)

    @property
    def _embeddings(self) -> ECConnectorOutput | None:
        return self._media.transfers if self._media else None


def _keyed_connectors() -> list[SupportsCacheKeys]:
    kv: object = get_kv_transfer_group() if has_kv_transfer_group() else None
    ec: object = get_ec_transfer() if has_ec_transfer() else None
    return [connector for connector in (kv, ec) if isinstance(connector, SupportsCacheKeys)]
