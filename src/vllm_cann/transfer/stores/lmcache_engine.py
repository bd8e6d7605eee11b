"""LMCache's engine, put together around our caches. Its own factory knows only other devices."""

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

from vllm_cann.errors import LaunchError
from vllm_cann.transfer.stores.caches import digest, identity_of
from vllm_cann.transfer.stores.lmcache_gpu_connector import CannGPUConnector

_START_SECONDS = 600
_WHOLE_BLOCKS, _OTHER_DEVICES = "chunks hold whole blocks in the device's layout", "it needs CUDA"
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
    """LMCache's file and variables, and over them `kv_connector_extra_config`."""
    try:
        options = deepcopy(lmcache_get_or_create_config())
    except (OSError, ValueError, AssertionError) as error:
        raise LaunchError(f"LMCache cannot read its configuration: {error}. Mend it.") from None
    for key, value in extra.items():
        name = key.removeprefix("lmcache.")
        is_lmcaches = name != key or name == "use_layerwise"
        if not is_lmcaches or name == "max_tokens_per_load":  # which its adapter reads itself
            continue
        if not validate_and_set_config_value(options, name, value):
            raise LaunchError(f"LMCache does not take {key}={value!r}. Mend it, or remove it.")
    if options.pre_caching_hash_algorithm == "builtin":  # which differs from process to process
        options.pre_caching_hash_algorithm = "sha256_cbor"
    return options


def problems_of(options: Any, config: VllmConfig) -> Iterator[str]:
    for key, reason in _REFUSED.items():
        if getattr(options, key):
            yield f"LMCache's {key} is not supported: {reason}. Remove it."
    if options.remote_serde not in (None, "naive"):
        yield f"LMCache's remote_serde must be naive, as {_WHOLE_BLOCKS}. Remove it."
    size, block = options.chunk_size, config.cache_config.block_size
    if size <= 0 or size % block:
        yield f"LMCache's chunk_size {size} does not fit. Use a multiple of --block-size {block}."
    if (drafts := config.speculative_config) and not str(drafts.method).startswith("ngram"):
        yield "LMCache cannot keep a drafter's cache. Use the method ngram, or ExampleConnector."


class _Services(VllmServiceFactory):  # type: ignore[misc]
    def __init__(self, options: Any, config: VllmConfig, mover: CannGPUConnector | None) -> None:
        super().__init__(options, config, "worker" if mover else "scheduler")
        self._mover, usual = mover, super().get_or_create_metadata()
        self.metadata = replace(
            usual,
            model_name=identity_of(config),
            worker_id=usual.worker_id % usual.world_size,
            use_mla=False,  # or one rank would load, and broadcast as on CUDA
            kv_dtype=torch.uint8,
        )
        if mover:
            self.metadata.kv_shape = len(mover.layers), 1, options.chunk_size, 1, mover.token_bytes

    def get_or_create_lmcache_engine(self) -> Any:
        if self._mover:  # LMCache's factory then finds it
            parts, ranks = (self.lmcache_config, self.metadata, self._mover), get_tp_group()
            LMCacheEngineBuilder.get_or_create(
                ENGINE_NAME, *parts, ranks.broadcast, ranks.broadcast_object
            )
        return super().get_or_create_lmcache_engine()

    def maybe_create_offload_server(self) -> None:
        """It would copy blocks from a thread of its own, at any point of a step."""


class Adapter(LMCacheConnectorV1Impl):  # type: ignore[misc]
    """With `_Services`, for which the base's constructor has no argument."""

    def __init__(
        self,
        config: VllmConfig,
        parent: KVConnectorBase_V1,
        options: Any,
        mover: CannGPUConnector | None,
    ) -> None:
        assert config.kv_transfer_config is not None
        self._parent, self._vllm_config, self._role = parent, config, parent.role
        self.config, self.kv_role = options, config.kv_transfer_config.kv_role
        self.device = torch.device("cpu")  # of slots, which `CannGPUConnector` reads on the host
        services = _Services(options, config, mover)
        self._metadata, self._model_name = services.metadata, services.metadata.model_name
        self._manager = LMCacheManager(options, services, connector=self)
        self._manager.start_services()
        self._init_connector_state(parent.role, config, options)
        if mover:
            self._open_stores(mover)
        if self._manager._init_failed:  # it would go on, and cache nothing
            reason = self._manager._init_failed_reason.strip().splitlines()[-1]
            self.shutdown()
            raise LaunchError(f"LMCache cannot start: {reason}. Check its configuration.")
        self._setup_metrics()

    def set_namespace(self, namespace: str) -> None:
        """Every key holds the model's name. Chunks of other namespaces are evicted in time."""
        self._metadata.model_name = f"{self._model_name}-{digest(namespace)}"

    def _open_stores(self, mover: CannGPUConnector) -> None:
        """From a daemon, as LMCache's threads then are: one would keep a failed worker alive."""
        layers = dict.fromkeys(mover.layers)
        opening = Thread(target=self.register_kv_caches, args=[layers], daemon=True)
        opening.start()
        opening.join(_START_SECONDS)
        if opening.is_alive():
            raise LaunchError(f"LMCache has not started in {_START_SECONDS} s. Check its stores.")
