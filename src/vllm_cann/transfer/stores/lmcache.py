"""vLLM's LMCache connector, adapted to the plugin's KV cache."""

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
    """A KV store in LMCache. It bypasses LMCache for requests that its keys cannot tell apart, and
    keeps LMCache's exceptions from stopping the engine."""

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
        self._loaded_layers: set[str] = set()  # layers loaded in this step
        self._saved_layers: set[str] = set()  # layers whose save is done or queued in this step
        self._saves: list[Callable[[], None]] = []  # queued layer saves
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
        # LMCache's layerwise keys ignore these tags.
        is_tagged = any(key.startswith("lmcache.") for key in given)
        if is_tagged:
            self._private.add(request.request_id)
        # LMCache would use them unchecked for its own disaggregation.
        request.kv_transfer_params = None

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        if request.cache_salt:  # the scheduler also sets a salt on LoRA requests
            self._private.add(request.request_id)
        if request.request_id in self._private or request.skip_reading_external_kv:
            return 0, False
        if self._steps_since_reset <= self._vllm_config.max_concurrent_batches:
            return None, False  # the workers do the lookup, and have not seen the reset yet
        # Show LMCache only the prompt. After a preemption it would count hits among the output
        # tokens too, but load only the prompt.
        prompt: Any = SimpleNamespace(**vars(request), num_tokens=request.num_tokens)
        prompt.all_token_ids = request.prompt_token_ids
        return super().get_num_new_matched_tokens(prompt, num_computed_tokens)

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> Any:
        # LMCache needs a field that vLLM has dropped, as resumed requests now come as new ones.
        cached: Any = SimpleNamespace(resumed_req_ids=())
        cached.req_ids = scheduler_output.scheduled_cached_reqs.req_ids
        cached.new_block_ids = scheduler_output.scheduled_cached_reqs.new_block_ids
        step = replace(scheduler_output, scheduled_cached_reqs=cached)
        metadata: Any = super().build_connector_meta(step)
        metadata.requests = [one for one in metadata.requests if one.req_id not in self._private]
        metadata.resets = self._resets
        self._steps_since_reset += 1
        return metadata

    def reset_cache(self) -> bool:
        self._resets += 1
        self._steps_since_reset = 0
        return True

    def invalidate_request(self, request: Request) -> None:
        """Make LMCache forget its hit for this request."""
        self._lmcache_engine.lookup_client.clear_lookup_status(request.request_id)

    def request_finished(self, request: Request, block_ids: list[int]) -> Any:
        self._private.discard(request.request_id)
        return super().request_finished(request, block_ids)

    # In a worker

    @brief_in_a_subprocess()
    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        config = self._vllm_config
        size = config.cache_config.block_size
        is_layerwise = self._options.use_layerwise
        self._gpu_connector = CannGPUConnector(BlockRows(kv_caches), size, is_layerwise)
        self._lmcache_engine = Adapter(config, self, self._options, self._gpu_connector)

    def bind_connector_metadata(self, connector_metadata: Any) -> None:
        super().bind_connector_metadata(connector_metadata)
        self._lmcache_engine.set_namespace(f"{self.weights_identity}-{connector_metadata.resets}")
        self._keep_requests(self._may_load)
        self._due = {}
        self._loaded_layers = set()
        self._saved_layers = set()
        for blocks in self._gpu_connector.loaded.values():
            blocks.clear()
        for request in connector_metadata.requests:
            if (load := request.load_spec) and load.can_load:
                slots = request.slot_mapping[load.vllm_cached_tokens : load.lmcache_cached_tokens]
                self._due[request.req_id] = {*self._gpu_connector.blocks_of(slots)}

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        with self._logging_errors():
            super().start_load_kv(forward_context, **kwargs)
        if not self._options.use_layerwise:
            self._check(self._gpu_connector.layers)

    def wait_for_layer_load(self, layer_name: str) -> None:
        """Load a layer at most once a step. LMCache counts these calls, and a DP rank that waits
        for a grammar repeats them."""
        if layer_name not in self._gpu_connector.layers:  # it reads another layer's cache
            return
        if self._options.use_layerwise and layer_name not in self._loaded_layers:
            self._loaded_layers.add(layer_name)
            with self._logging_errors():
                # LMCache runs one layer ahead. Without this it would unpin each chunk twice.
                for name in self._due if layer_name == self._gpu_connector.layers[-1] else ():
                    self._lmcache_engine.lmcache_engine.lookup_unpin(name)
                super().wait_for_layer_load(layer_name)
            self._check([layer_name])

    def save_kv_layer(self, layer_name: str, *arguments: Any, **kwargs: Any) -> None:
        if layer_name in self._saved_layers or layer_name not in self._gpu_connector.layers:
            return
        self._saved_layers.add(layer_name)
        self._saves.append(partial(super().save_kv_layer, layer_name, *arguments, **kwargs))
        # Otherwise wait until all ranks' loads are known to be good.
        if not (self._due or self._steps_without_saves):
            self._save_layers()

    def wait_for_save(self) -> None:
        if self._due:
            self._agree_on_loads(has_failed=bool(self._failed_blocks))
        self._keep_requests(self._may_save)
        self._save_layers()
        with self._logging_errors():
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
                self._failed_blocks |= blocks - self._gpu_connector.loaded[layer]

    def _save_layers(self) -> None:
        saves, self._saves = self._saves, []
        with self._logging_errors():
            for save in saves:
                save()

    def _keep_requests(self, keeps: Callable[[str], bool]) -> None:
        metadata: Any = self._get_connector_metadata()
        for request in metadata.requests:
            if not keeps(request.req_id):
                self._lmcache_engine.lmcache_engine.lookup_unpin(request.req_id)
        metadata.requests = [request for request in metadata.requests if keeps(request.req_id)]

    @contextmanager
    def _logging_errors(self) -> Iterator[None]:
        """Log an LMCache exception and skip its other work in this step. A failed save only costs a
        later miss, and `_check` reports the blocks that a failed load left unfilled."""
        try:
            yield
        except Exception:
            logger.exception("LMCache has failed in this step.")
            self._lmcache_engine.layerwise_retrievers = []
            self._lmcache_engine._layerwise_save_storers.clear()
            metadata: Any = self._get_connector_metadata()
            metadata.requests = []


LMCacheConnectorV1Dynamic = LMCacheConnectorV1
