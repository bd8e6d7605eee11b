"""The KV connector for disaggregated prefill. The names that it goes by only select a transport.

vLLM creates a connector in the scheduler and in each worker. Each delegates to these classes:

|           | Scheduler           | Worker           |
| Prefiller | `ProducerScheduler` | `ProducerWorker` |
| Decoder   | `ConsumerScheduler` | `ConsumerWorker` |
"""

import secrets
from collections import OrderedDict
from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorHandshakeMetadata,
    KVConnectorRole,
    KVConnectorTransferResults,
    SupportsHMA,
)
from vllm.logger import init_logger
from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

from vllm_cann.config.api_keys import NO_KEY
from vllm_cann.config.kv_transfer import TransferOptions
from vllm_cann.device import current_backend
from vllm_cann.errors import LaunchError
from vllm_cann.process import brief_in_a_subprocess
from vllm_cann.scheduler.connector_hooks import SupportsCacheKeys
from vllm_cann.transfer.agent_metadata import identity_of, local_regions_of
from vllm_cann.transfer.consumer_scheduler import ConsumerScheduler
from vllm_cann.transfer.consumer_worker import ConsumerWorker
from vllm_cann.transfer.metrics import Prometheus, Stats, TransferStatsRecorder
from vllm_cann.transfer.params import ConnectorMetadata, FailedRecvs, KVTransferParams
from vllm_cann.transfer.producer_scheduler import ProducerScheduler
from vllm_cann.transfer.producer_worker import ProducerWorker
from vllm_cann.transfer.protocol import (
    Ack,
    Address,
    AgentMetadata,
    Announcement,
    LeaseRequest,
    Release,
)
from vllm_cann.transfer.transports import open_transport
from vllm_cann.transfer.wire import Channel, Listener

logger = init_logger("vllm.cann")

_KEY_FIX = "Give every node the same --api-key or VLLM_API_KEY, the headless ones too."
_MOST_FAILURES = 4096  # recent failures whose reasons are kept


@dataclass
class _WorkerHandshake(KVConnectorHandshakeMetadata):
    agent: AgentMetadata
    has_key: bool


class CannConnector(SupportsCacheKeys, KVConnectorBase_V1, SupportsHMA):
    """vLLM's connector interface, delegating to the producer and consumer classes."""

    _cache_hit_source = CacheHitSource.P2P
    _discarded: Collection[str] = ()
    model: Any  # set by the model runner before it registers the caches

    def __init__(
        self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._options = TransferOptions.of(vllm_config)
        self._stats = TransferStatsRecorder()
        self._opened = ExitStack()
        self._idle_steps = 0
        self._has_key = self._options.secrets != NO_KEY

    def shutdown(self) -> None:
        self._opened.close()

    def _listen(self, port: int, serve: Any) -> Address:
        options = self._options
        listener = Listener(options.host, port, options.link_seconds, serve, options.secrets)
        self._opened.callback(listener.close)
        return listener.address

    # In the scheduler

    @brief_in_a_subprocess()
    def bind_kv_cache_manager(self, kv_cache_manager: KVCacheManager) -> None:
        super().bind_kv_cache_manager(kv_cache_manager)
        options = self._options
        engine = secrets.token_hex(16)  # not engine_id, which launch scripts reuse across servers
        self._producer = ProducerScheduler(options, kv_cache_manager, engine, self._stats, self)
        block_size = self._vllm_config.cache_config.block_size
        self._consumer = ConsumerScheduler(options, engine, block_size, self._stats, self)
        self._failures = OrderedDict[str, str]()
        self.address = self._listen(options.port, self._serve)
        logger.info(
            "KV transfers use %s, with the side channel at %s, which needs %s. "
            "kv_load_failure_policy is %s.",
            options.transport,
            self.address,
            "the API key" if self._has_key else "no key",
            self._kv_transfer_config.kv_load_failure_policy,
        )

    def _serve(self, channel: Channel) -> None:
        message = channel.receive(LeaseRequest | Release | Announcement)
        if isinstance(message, LeaseRequest):
            return self._producer.serve(message, channel)
        if isinstance(message, Release):
            self._producer.release(message.transfer_id, message.prompt)
        else:
            self._consumer.note(message)
        return channel.send(Ack())

    @brief_in_a_subprocess()
    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[tuple[int, int], Any]) -> None:
        for worker in metadata.values():
            if worker.has_key != self._has_key:
                raise LaunchError(
                    f"Only one of the engine at {self.address.host} and its worker at "
                    f"{worker.agent.address.host} has an API key. {_KEY_FIX}"
                )
        self._producer.agents = [metadata[place].agent for place in sorted(metadata)]

    @property
    def requires_kv_delivery(self) -> bool:
        return False  # a lease survives preemption

    def on_new_request(self, request: Request) -> None:
        params = KVTransferParams.of(request)
        options = self._options
        if params.server_has_key and not self._has_key:
            logger.error(
                "Request %s is served without KV transfer, because this node lacks its API "
                "server's key. %s",
                request.request_id,
                _KEY_FIX,
            )
            return
        if options.is_producer:
            self._producer.add(request, params, self.address)
        if options.is_consumer:
            self._consumer.add(request, params)
        if params.do_remote_decode and not options.is_producer:
            logger.warning_once("Ignoring do_remote_decode: this server is a kv_consumer.")
        if params.do_remote_prefill and not options.is_consumer:
            logger.warning_once("Ignoring do_remote_prefill: this server is a kv_producer.")

    def may_load_async(self, request: Request) -> bool:
        return self._consumer.is_due(request)

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int, bool]:
        tokens = max(0, request.num_tokens - 1 - num_computed_tokens) * self._consumer.is_due(
            request
        )
        return tokens, tokens > 0

    def update_state_after_alloc(
        self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int
    ) -> None:
        self._consumer.start(request, blocks, num_external_tokens, self.address)

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> ConnectorMetadata:
        metadata = ConnectorMetadata(scheduler_output.total_num_scheduled_tokens)
        self._producer.plan(scheduler_output, metadata)
        self._consumer.plan(metadata)
        self._idle_steps = self._idle_steps + 1 if metadata == ConnectorMetadata() else 0
        is_idle = self._idle_steps > self._vllm_config.max_concurrent_batches
        self._producer.make_room(is_idle)
        # DP ranks may step in lockstep, so one that slept would delay the others.
        metadata.may_rest = is_idle and self._vllm_config.parallel_config.data_parallel_size == 1
        return metadata

    def request_finished_all_groups(
        self, request: Request, block_ids: tuple[list[int], ...]
    ) -> tuple[bool, dict[str, Any] | None]:
        self._consumer.finish(request)
        return False, self._producer.finish(request, self.address)

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        if isinstance(report := connector_output.kv_connector_worker_meta, FailedRecvs):
            self._failures.update(report.reasons)
            while len(self._failures) > _MOST_FAILURES:
                self._failures.popitem(last=False)

    def invalidate_request(self, request: Request) -> None:
        self._producer.invalidate(request)

    def failure_of(self, request_id: str) -> str | None:
        return self._failures.get(request_id)

    def has_pending_push_work(self) -> bool:
        """Keep the engine stepping while leases exist, because only a step frees their blocks."""
        return bool(self._producer)

    # In a worker

    @brief_in_a_subprocess()
    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        config = self._vllm_config
        regions = local_regions_of(
            config, current_backend(), self._kv_cache_config, self.model, kv_caches
        )
        transport = open_transport(regions)
        self._opened.callback(transport.close)
        self._producer_worker = ProducerWorker(transport)
        address = self._listen(0, self._producer_worker.serve)
        self._agent = AgentMetadata(
            address, identity_of(config, regions), transport.endpoint, {**regions.layers}
        )
        self._consumer_worker = ConsumerWorker(
            transport, self._agent, config.cache_config.block_size, self._stats
        )

    def get_handshake_metadata(self) -> _WorkerHandshake:
        return _WorkerHandshake(self._agent, self._has_key)

    def discard_requests(self, request_ids: Collection[str]) -> None:
        self._discarded = request_ids

    def bind_connector_metadata(self, connector_metadata: Any) -> None:
        super().bind_connector_metadata(connector_metadata)
        chunks = [one for one in connector_metadata.chunks if one.request_id not in self._discarded]
        self._producer_worker.begin(replace(connector_metadata, chunks=chunks))
        # Started before the forward pass, to overlap with it.
        for pull in connector_metadata.pulls:
            self._consumer_worker.start(pull)
        if connector_metadata.may_rest:
            self._consumer_worker.rest()

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        """Do nothing: `bind_connector_metadata` has already started the loads."""

    def wait_for_layer_load(self, layer_name: str) -> None:
        """Do nothing: a request is scheduled only after all its layers have arrived."""

    def save_kv_layer(
        self, layer_name: str, kv_layer: Any, attn_metadata: Any, **kwargs: Any
    ) -> None:
        self._producer_worker.note_layer(
            layer_name, int(attn_metadata.batch.query_start_loc_np[-1])
        )

    def wait_for_save(self) -> None:
        self._producer_worker.finish()

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        return self._consumer_worker.results(finished_req_ids)

    def build_connector_worker_meta(self) -> FailedRecvs | None:
        return self._consumer_worker.take_failures()

    # Metrics

    def get_kv_connector_stats(self) -> Stats | None:
        return self._stats.take()

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Stats:
        return Stats(data or {})

    @classmethod
    def build_prom_metrics(cls, *arguments: Any) -> Prometheus:
        return Prometheus(*arguments)


MooncakeConnectorV1 = MooncakeConnector = MooncakeHybridConnector = CannConnector
MooncakeConnectorV2 = MooncakePullConnector = MooncakePushConnector = CannConnector
MooncakeD2RHConnectorV1 = MooncakeLayerwiseConnector = LLMDataDistCMgrConnector = CannConnector
