"""Calling the KV and encoder cache connectors around each step, through vLLM's own wrapper."""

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
class _OutputWithTransfers(AsyncModelRunnerOutput):
    """A step's output together with what the connectors report for that step."""

    output: AsyncModelRunnerOutput | None  # None on pipeline stages before the last
    transfers: KVConnectorOutput | None
    embeddings: ECConnectorOutput | None
    # Set if the connector polls for results.
    add_held_results: Callable[[ModelRunnerOutput], None] | None

    def get_output(self) -> ModelRunnerOutput:
        output = self.output.get_output() if self.output else copy(EMPTY_MODEL_RUNNER_OUTPUT)
        output.kv_connector_output = self.transfers
        output.ec_connector_output = self.embeddings
        if self.add_held_results:
            self.add_held_results(output)
        return output

    def get_kv_connector_output(self) -> KVConnectorOutput | None:
        return self.transfers


class KVConnectorRunner:
    """The runner's side of the connectors. It does nothing until `open` is called."""

    def __init__(self) -> None:
        self._kv = NO_OP_KV_CONNECTOR
        self._finished = set[str]()
        self._multimodal: MultiModalRunner | None = None
        self._keyed: list[SupportsCacheKeys] = []

    def open(
        self,
        config: VllmConfig,
        kv_cache_config: KVCacheConfig,
        model: Any,
        caches: dict[str, Any],
        multimodal: MultiModalRunner | None,
    ) -> None:
        if has_kv_transfer_group() and isinstance(
            connector := get_kv_transfer_group(), CannConnector
        ):
            connector.model = model
        self._config = config
        self._multimodal = multimodal
        # The last argument is a stream that only KV checksums use, and those are unsupported.
        self._kv = get_kv_connector(config, kv_cache_config, caches, None)  # type: ignore[arg-type]
        self._keyed = _keyed_connectors()

    def set_weights_identity(self, identity: str) -> None:
        for connector in _keyed_connectors():
            connector.set_weights_identity(identity)

    def handle_preemptions(self, step: SchedulerOutput) -> None:
        """Call this before anything can overwrite the preempted requests' blocks."""
        self._kv.handle_preemptions(step)

    def without_forward(self, step: SchedulerOutput) -> ModelRunnerOutput:
        self._discard(step.num_scheduled_tokens)
        return ModelRunnerOutput.with_ec_conn_output(self._kv.no_forward(step), self._embeddings)

    def before_step(self, step: SchedulerOutput, discarded: Collection[str]) -> None:
        self._discard(discarded)
        self._finished = step.finished_req_ids
        if not step.has_sync_kv_loads:
            return self._kv.pre_forward(step)
        # A connector loads nothing if the attention metadata is None, so give it an empty dict.
        with override_forward_context(create_forward_context({}, self._config)):
            return self._kv.pre_forward(step)

    def report(self, output: AsyncModelRunnerOutput | None) -> AsyncModelRunnerOutput | None:
        """Attach the connectors' results.

        Call this after the model and the drafter are launched.
        """
        self._kv.finish_forward()
        transfers = self._kv.post_forward(self._finished)
        if transfers is None and self._embeddings is None:
            return output
        return _OutputWithTransfers(
            output, transfers, self._embeddings, self._kv.transfer_results_taker()
        )

    def report_alone(self) -> AsyncModelRunnerOutput:
        """The connectors' results alone, for a step that has run but will not be sampled."""
        return self.report(None) or _OutputWithTransfers(None, None, None, None)

    def _discard(self, request_ids: Collection[str]) -> None:
        for connector in self._keyed:
            connector.discard_requests(request_ids)

    @property
    def _embeddings(self) -> ECConnectorOutput | None:
        return self._multimodal.transfers if self._multimodal else None


def _keyed_connectors() -> list[SupportsCacheKeys]:
    kv: object = get_kv_transfer_group() if has_kv_transfer_group() else None
    ec: object = get_ec_transfer() if has_ec_transfer() else None
    return [connector for connector in (kv, ec) if isinstance(connector, SupportsCacheKeys)]
