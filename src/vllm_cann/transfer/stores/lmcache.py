"""vLLM's connector to LMCache, for our caches. It also keeps LMCache from serving what it should
not, and from stopping the engine."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1 import lmcache_connector as vllms
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorRole
from vllm.logger import init_logger
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.request import Request

from vllm_cann.process import brief_in_a_subprocess
from vllm_cann.transfer.stores.base import KVStore
from vllm_cann.transfer.stores.caches import BlockRows
from vllm_cann.transfer.stores.lmcache_engine import Adapter, options_of, problems_of
from vllm_cann.transfer.stores.lmcache_gpu_connector import CannGPUConnector

logger = init_logger("vllm.cann")

_LONG_AGO = 2**31


class LMCacheConnectorV1(KVStore, vllms.LMCacheConnectorV1):
    _lmcache_engine: Any = None

    @brief_in_a_subprocess()
    def __init__(
        self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        # vLLM's own constructor imports a module that LMCache no longer has.
        KVConnectorBase_V1.__init__(self, vllm_config, role, kv_cache_config)
        self._options = options_of(self._kv_transfer_config.kv_connector_extra_config)
        self._kv_cache_events = None
        self._private: set[str] = set()  # requests whose cache depends on more than LMCache's keys
        self._due: dict[str, set[int]] = {}  # the blocks that each request loads in this step
        self._entered: set[str] = set()
        self._left: set[str] = set()
        self._saves: list[Callable[[], None]] = []  # of layers
        self._failed_blocks: set[int] = set()
        self._resets = 0  # part of every key, as LMCache can empty only its host memory
        self._steps_since_reset = _LONG_AGO
        if role == KVConnectorRole.SCHEDULER:
            self._lmcache_engine = Adapter(vllm_config, self, self._options, None)

    @classmethod
    def problems(cls, config: VllmConfig) -> Iterator[str]:
        assert config.kv_transfer_config is not None
        return problems_of(options_of(config.kv_transfer_config.kv_connector_extra_config), config)

    @classmethod
    def requires_piecewise_for_cudagraph(cls, extra_config: dict[str, Any]) -> bool:
        return bool(options_of(extra_config).use_layerwise)

    def shutdown(self) -> None:
        if adapter := vars(self).pop("_lmcache_engine", None):
            adapter.shutdown()

    # In the scheduler

    def on_new_request(self, request: Request) -> None:
        given = {*map(str, request.kv_transfer_params or ())} - {"lmcache.skip_save"}
        is_tagged = any(key.startswith("lmcache.") for key in given)  # which layers' keys ignore
        if is_tagged:
            self._private.add(request.request_id)
        request.kv_transfer_params = None  # LMCache would read them unchecked, for its own split

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        if request.cache_salt:  # which the scheduler also gives to a request with an adapter
            self._private.add(request.request_id)
        if request.request_id in self._private or request.skip_reading_external_kv:
            return 0, False
        if self._steps_since_reset <= self._vllm_config.max_concurrent_batches:
            return None, False  # until the workers, which do the looking, have heard of the reset
        # After a preemption it would count hits among the output too, and load only the prompt.
        prompt: Any = SimpleNamespace(**vars(request), num_tokens=request.num_tokens)
        prompt.all_token_ids = request.prompt_token_ids
        return super().get_num_new_matched_tokens(prompt, num_computed_tokens)

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> Any:
        # LMCache needs a field that vLLM has dropped, as resumed requests now come as new ones.
        cached: Any = SimpleNamespace(resumed_req_ids=())
        cached.req_ids = scheduler_output.scheduled_cached_reqs.req_ids
        cached.new_block_ids = scheduler_output.scheduled_cached_reqs.new_block_ids
        step = replace(scheduler_output, scheduled_cached_reqs=cached)
        orders: Any = super().build_connector_meta(step)
        orders.requests = [one for one in orders.requests if one.req_id not in self._private]
        orders.resets = self._resets
        self._steps_since_reset += 1
        return orders

    def reset_cache(self) -> bool:
        self._resets += 1
        self._steps_since_reset = 0
        return True

    def invalidate_request(self, request: Request) -> None:
        """Or LMCache would remember its hit."""
        self._lmcache_engine.lookup_client.clear_lookup_status(request.request_id)

    def request_finished(self, request: Request, block_ids: list[int]) -> Any:
        self._private.discard(request.request_id)
        return super().request_finished(request, block_ids)

    # In a worker

    @brief_in_a_subprocess()
    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        config = self._vllm_config
        size, is_layerwise = config.cache_config.block_size, self._options.use_layerwise
        self._mover = CannGPUConnector(BlockRows(kv_caches), size, is_layerwise)
        self._lmcache_engine = Adapter(config, self, self._options, self._mover)

    def bind_connector_metadata(self, connector_metadata: Any) -> None:
        super().bind_connector_metadata(connector_metadata)
        self._lmcache_engine.set_namespace(f"{self.weights_identity}-{connector_metadata.resets}")
        self._keep_requests(self._may_load)
        self._due, self._entered, self._left = {}, set(), set()
        for blocks in self._mover.loaded.values():
            blocks.clear()
        for request in connector_metadata.requests:
            if (load := request.load_spec) and load.can_load:
                slots = request.slot_mapping[load.vllm_cached_tokens : load.lmcache_cached_tokens]
                self._due[request.req_id] = {*self._mover.blocks_of(slots)}

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        with self._surviving():
            super().start_load_kv(forward_context, **kwargs)
        if not self._options.use_layerwise:
            self._check(self._mover.layers)

    def wait_for_layer_load(self, layer_name: str) -> None:
        """LMCache counts these calls, and a DP rank that waits for a grammar repeats them."""
        if self._options.use_layerwise and layer_name not in self._entered:
            self._entered.add(layer_name)
            with self._surviving():
                # It is one layer ahead. Otherwise it would unpin each chunk now, and again later.
                for name in self._due if layer_name == self._mover.layers[-1] else ():
                    self._lmcache_engine.lmcache_engine.lookup_unpin(name)
                super().wait_for_layer_load(layer_name)
            self._check([layer_name])

    def save_kv_layer(self, layer_name: str, *arguments: Any, **kwargs: Any) -> None:
        if layer_name in self._left:
            return
        self._left.add(layer_name)
        self._saves.append(partial(super().save_kv_layer, layer_name, *arguments, **kwargs))
        if not (self._due or self._steps_without_saves):  # or else it may be of no use
            self._save_layers()

    def wait_for_save(self) -> None:
        if self._due:
            self._agree_on_loads(has_failed=bool(self._failed_blocks))
        self._keep_requests(self._may_save)
        self._save_layers()
        with self._surviving():
            super().wait_for_save()

    def get_finished(self, finished_req_ids: set[str]) -> Any:
        for name in finished_req_ids:  # a request may have been looked up, and never scheduled
            self._lmcache_engine.lmcache_engine.lookup_unpin(name)
        return super().get_finished(finished_req_ids)

    def get_block_ids_with_load_errors(self) -> set[int]:
        super().get_block_ids_with_load_errors()  # its own list misses layerwise loads
        failed, self._failed_blocks = self._failed_blocks, set()
        return failed

    def _check(self, layers: list[str]) -> None:
        for blocks in self._due.values():
            for layer in layers:
                self._failed_blocks |= blocks - self._mover.loaded[layer]

    def _save_layers(self) -> None:
        saves, self._saves = self._saves, []
        with self._surviving():
            for save in saves:
                save()

    def _keep_requests(self, keeps: Callable[[str], bool]) -> None:
        orders: Any = self._get_connector_metadata()
        for request in orders.requests:
            if not keeps(request.req_id):
                self._lmcache_engine.lmcache_engine.lookup_unpin(request.req_id)
        orders.requests = [request for request in orders.requests if keeps(request.req_id)]

    @contextmanager
    def _surviving(self) -> Iterator[None]:
        """A failed save costs a later miss, and `_check` reports what a failed load has left."""
        try:
            yield
        except Exception:
            logger.exception("LMCache has failed in this step.")
            self._lmcache_engine.layerwise_retrievers = []
            self._lmcache_engine._layerwise_save_storers.clear()
            orders: Any = self._get_connector_metadata()
            orders.requests = []


LMCacheConnectorV1Dynamic = LMCacheConnectorV1
