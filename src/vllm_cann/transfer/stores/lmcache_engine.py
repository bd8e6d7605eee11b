"""Builds LMCache's engine around the plugin's KV cache, which LMCache's factory does not know."""

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import replace
from threading import Thread
from typing import Any

import torch
from lmcache.inprocess.integration.vllm.utils import ENGINE_NAME, lmcache_get_or_create_config
from lmcache.inprocess.integration.vllm.vllm_service_factory import VllmServiceFactory
from lmcache.inprocess.integration.vllm.vllm_v1_adapter import LMCacheConnectorV1Impl
from lmcache.inprocess.v1.cache_engine import LMCacheEngineBuilder
from lmcache.inprocess.v1.config_base import validate_and_set_config_value
from lmcache.inprocess.v1.manager import LMCacheManager
from vllm.config import VllmConfig
from vllm.distributed import get_tp_group
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1

from vllm_cann.config.spec_decode import METHODS_WITHOUT_MODEL
from vllm_cann.errors import LaunchError
from vllm_cann.transfer.stores.caches import digest, identity_of
from vllm_cann.transfer.stores.lmcache_gpu_connector import CannGPUConnector

_START_SECONDS = 600
_WHOLE_BLOCKS = "chunks hold whole blocks in the device's layout"
_OTHER_DEVICES = "it needs CUDA"
_REFUSED = {
    "save_unfull_chunk": _WHOLE_BLOCKS,
    "enable_blending": _WHOLE_BLOCKS,
    "use_gpu_connector_v3": _OTHER_DEVICES,
    "gds_path": _OTHER_DEVICES,
    "enable_pd": "CannConnector splits prefill from decode",
    "enable_scheduler_bypass_lookup": "each rank keeps its own chunks",
    "lookup_server_worker_ids": "each rank keeps its own chunks",
}


def options_of(extra: dict[str, Any]) -> Any:
    """Read LMCache's config file and variables, overridden by `kv_connector_extra_config`."""
    try:
        options = deepcopy(lmcache_get_or_create_config())
    except (OSError, ValueError, AssertionError) as error:
        raise LaunchError(f"LMCache cannot read its configuration: {error}. Correct it.") from None
    for key, value in extra.items():
        name = key.removeprefix("lmcache.")
        is_lmcaches = name != key or name == "use_layerwise"
        # LMCache's adapter reads this key itself.
        if not is_lmcaches or name == "max_tokens_per_load":
            continue
        if not validate_and_set_config_value(options, name, value):
            raise LaunchError(f"LMCache does not take {key}={value!r}. Correct or remove it.")
    if options.pre_caching_hash_algorithm == "builtin":  # Python's hash differs between processes
        options.pre_caching_hash_algorithm = "sha256_cbor"
    return options


def problems_of(options: Any, config: VllmConfig) -> Iterator[str]:
    for key, reason in _REFUSED.items():
        if getattr(options, key):
            yield f"LMCache's {key} is not supported: {reason}. Remove it."
    if options.remote_serde not in (None, "naive"):
        yield f"LMCache's remote_serde must be naive, as {_WHOLE_BLOCKS}. Remove it."
    size = options.chunk_size
    block = config.cache_config.block_size
    if size <= 0 or size % block:
        yield f"LMCache's chunk_size {size} does not fit. Use a multiple of --block-size {block}."
    if (drafts := config.speculative_config) and drafts.method not in METHODS_WITHOUT_MODEL:
        yield "LMCache cannot keep a drafter's cache. Use the method ngram, or ExampleConnector."


class _Services(VllmServiceFactory):  # type: ignore[misc]
    """LMCache's service factory, with this plugin's metadata and GPU connector."""

    def __init__(
        self, options: Any, config: VllmConfig, gpu_connector: CannGPUConnector | None
    ) -> None:
        super().__init__(options, config, "worker" if gpu_connector else "scheduler")
        self._gpu_connector = gpu_connector
        usual = super().get_or_create_metadata()
        self.metadata = replace(
            usual,
            model_name=identity_of(config),
            worker_id=usual.worker_id % usual.world_size,
            use_mla=False,  # with True, one rank would load and broadcast as on CUDA
            kv_dtype=torch.uint8,
        )
        if gpu_connector:
            self.metadata.kv_shape = (
                len(gpu_connector.layers),
                1,
                options.chunk_size,
                1,
                gpu_connector.token_bytes,
            )

    def get_or_create_lmcache_engine(self) -> Any:
        if self._gpu_connector:  # LMCache's factory then finds this engine by name
            ranks = get_tp_group()
            LMCacheEngineBuilder.get_or_create(
                ENGINE_NAME,
                self.lmcache_config,
                self.metadata,
                self._gpu_connector,
                ranks.broadcast,
                ranks.broadcast_object,
            )
        return super().get_or_create_lmcache_engine()

    def maybe_create_offload_server(self) -> None:
        """Start no offload server: it would copy blocks from its own thread in mid-step."""


class Adapter(LMCacheConnectorV1Impl):  # type: ignore[misc]
    """LMCache's vLLM adapter, built with `_Services`. The base constructor takes no factory."""

    def __init__(
        self,
        config: VllmConfig,
        parent: KVConnectorBase_V1,
        options: Any,
        gpu_connector: CannGPUConnector | None,
    ) -> None:
        assert config.kv_transfer_config is not None
        self._parent = parent
        self._vllm_config = config
        self._role = parent.role
        self.config = options
        self.kv_role = config.kv_transfer_config.kv_role
        self.device = torch.device("cpu")  # for slot mappings, which are read on the host
        services = _Services(options, config, gpu_connector)
        self._metadata = services.metadata
        self._model_name = services.metadata.model_name
        self._manager = LMCacheManager(options, services, connector=self)
        self._manager.start_services()
        self._init_connector_state(parent.role, config, options)
        if gpu_connector:
            self._open_stores(gpu_connector)
        if self._manager._init_failed:  # LMCache would keep running and cache nothing
            reason = self._manager._init_failed_reason.strip().splitlines()[-1]
            self.shutdown()
            raise LaunchError(f"LMCache cannot start: {reason}. Check its configuration.")
        self._setup_metrics()

    def set_namespace(self, namespace: str) -> None:
        """Make the namespace part of every key, through the model name. Chunks of other namespaces
        are eventually evicted."""
        self._metadata.model_name = f"{self._model_name}-{digest(namespace)}"

    def _open_stores(self, gpu_connector: CannGPUConnector) -> None:
        """Open the stores from a daemon thread. LMCache's threads inherit that status, so they
        cannot keep a failed worker alive."""
        layers = dict.fromkeys(gpu_connector.layers)
        opening = Thread(target=self.register_kv_caches, args=[layers], daemon=True)
        opening.start()
        opening.join(_START_SECONDS)
        if opening.is_alive():
            raise LaunchError(f"LMCache has not started in {_START_SECONDS} s. Check its stores.")
