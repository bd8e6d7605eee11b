"""Configures the connectors that keep KV caches or embeddings in a store."""

import math
import os
import shutil
from collections.abc import Iterator
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from vllm.config import CUDAGraphMode, ECTransferConfig, KVTransferConfig, VllmConfig
from vllm.logger import init_logger

from vllm_cann.config import Settings
from vllm_cann.config import kv_transfer as transfer
from vllm_cann.config.ascend import AscendOptions
from vllm_cann.config.failure_policy import is_policy_given
from vllm_cann.config.mamba import has_mamba_layers
from vllm_cann.config.naming import architecture_of
from vllm_cann.config.network import is_late_server
from vllm_cann.config.options import suggestion
from vllm_cann.config.parallel import ParallelOptions
from vllm_cann.errors import LaunchError
from vllm_cann.hardware import Chip

logger = init_logger("vllm.cann")

_KV = "--kv-transfer-config"
_EC = "--ec-transfer-config"
PATH_KEY = "shared_storage_path"
_SIZE_KEY = "max_storage_gib"
_FOLDER_KEYS = PATH_KEY, _SIZE_KEY
_SHARE_OF_DISK = 0.1  # a folder's size limit, unless one is given
_FOLDER, _LMCACHE, _EMBEDDINGS = (
    f"vllm_cann.transfer.stores.{name}" for name in ("folder", "lmcache", "encoder_cache")
)
_MODULES = {
    "ExampleConnector": _FOLDER,
    "SharedStorageConnector": _FOLDER,
    "LMCacheConnectorV1": _LMCACHE,
    "LMCacheConnectorV1Dynamic": _LMCACHE,
}
_UPSTREAM_PREFIXES = "vllm.", "vllm_ascend."  # their connectors assume other KV cache layouts
_KV_STORES = _FOLDER, _LMCACHE
_KV_NAMES = "CannConnector", "ExampleConnector", "LMCacheConnectorV1"
_UPSTREAM_EC_NAMES = "ECCPUConnector", "ECTieringConnector", "ECMooncakeConnector"
_LMCACHE_KEYS = "use_layerwise", "skip_last_n_tokens", "discard_partial_chunks"


def apply_defaults(config: VllmConfig) -> None:
    """Points store connectors at the plugin's modules. This must run before vLLM imports them."""
    # vLLM looks an encoder cache's name up before its module, so the name changes too.
    if (ec := config.ec_transfer_config) and ec.ec_connector == "ECExampleConnector":
        ec.ec_connector = "EmbeddingFiles"
        ec.ec_connector_module_path = _EMBEDDINGS
    if config.is_mm_encoder_only:
        config.compilation_config.cudagraph_mode = CUDAGraphMode.NONE
    if (kv := config.kv_transfer_config) is None:
        return
    module = kv.kv_connector_module_path or "vllm."
    if kv.kv_connector in _MODULES and module.startswith((*_UPSTREAM_PREFIXES, "lmcache.")):
        kv.kv_connector_module_path = _MODULES[str(kv.kv_connector)]
    if kv.kv_connector_module_path in _KV_STORES and not is_policy_given(kv):
        kv.kv_load_failure_policy = "recompute"  # a store may lose an entry at any time
    if kv.kv_connector_module_path == _LMCACHE:
        os.environ.setdefault("LMCACHE_TRACK_USAGE", "false")  # turns off LMCache's usage reporting
        os.environ.setdefault("LMCACHE_DEVICE_BACKEND", "cann_host")
    mode = config.compilation_config.cudagraph_mode
    if mode and mode.has_full_cudagraphs() and not _compiles(config) and _needs_hooks(config):
        config.compilation_config.cudagraph_mode = CUDAGraphMode.PIECEWISE
        if not (config.model_config.enforce_eager or is_late_server(config.parallel_config)):
            logger.warning(
                "Using cudagraph_mode PIECEWISE instead of %s, because full graphs would skip the "
                "per-layer hooks of %s.",
                mode.name,
                kv.kv_connector,
            )


def _compiles(config: VllmConfig) -> bool:
    return Settings.from_environment().chip is not None and AscendOptions.of(config).compiles


def _needs_hooks(config: VllmConfig) -> bool:
    """Whether the connector needs per-layer hooks.

    It is assumed to unless its own class says otherwise, since vLLM's default of False tells
    nothing.
    """
    from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1

    kv = config.kv_transfer_config
    if kv is None or transfer.is_ours(config) or _unusable(kv):
        return False
    if _lacks_lmcache(kv):  # in a dry run
        return kv.kv_connector_extra_config.get("use_layerwise") is True
    answer = _import_class(_KV, kv.kv_connector_module_path, kv.kv_connector)
    answer = answer.requires_piecewise_for_cudagraph
    default: Any = KVConnectorBase_V1.requires_piecewise_for_cudagraph
    is_inherited = getattr(answer, "__func__", None) is default.__func__
    return is_inherited or bool(answer(kv.kv_connector_extra_config))


def _import_class(flag: str, module: str | None, name: str | None) -> Any:
    try:
        return getattr(import_module(str(module)), str(name))
    except (ImportError, AttributeError) as error:
        raise LaunchError(
            f"{flag} cannot import {name} from {module}: {error}. Install the module, or correct "
            "the connector's name and module path."
        ) from None


def _unusable(kv: KVTransferConfig) -> str | None:
    name = kv.kv_connector
    module = kv.kv_connector_module_path
    if (module or "vllm.").startswith(_UPSTREAM_PREFIXES):
        hint = suggestion(str(name), [*_MODULES, *transfer.TRANSPORTS], 0.85)
        return (
            f"{_KV} {name} is not supported.{hint} Use one of {', '.join(_KV_NAMES)}, or give the "
            "kv_connector_module_path of a connector that supports this plugin's KV cache layout."
        )
    if _lacks_lmcache(kv) and not Settings.from_environment().is_dry_run:
        return (
            f"{name} needs LMCache, which is not installed. See docs/stores.md for how to install "
            "it."
        )
    return None


def _lacks_lmcache(kv: KVTransferConfig) -> bool:
    return kv.kv_connector_module_path == _LMCACHE and find_spec("lmcache") is None


def problems(config: VllmConfig, chip: Chip | None) -> Iterator[str]:
    if (kv := config.kv_transfer_config) and not transfer.is_ours(config):
        yield from [problem] if (problem := _unusable(kv)) else _kv_problems(config, kv)
    ec = config.ec_transfer_config
    if ec:
        yield from _ec_problems(config, ec)
    if config.is_mm_encoder_only and not (ec and ec.is_encode_only):
        yield (
            f"--mm-encoder-only needs {_EC} with the ec_role ec_producer. Add that config, or "
            "remove --mm-encoder-only."
        )


def _kv_problems(config: VllmConfig, kv: KVTransferConfig) -> Iterator[str]:
    name = kv.kv_connector
    module = kv.kv_connector_module_path
    model = config.model_config
    if _needs_hooks(config):
        hooks = f"the per-layer hooks of {name}. Remove that option or {_KV}."
        if _compiles(config):
            key = "torchair_graph_config" if AscendOptions.of(config).torchair.enabled else None
            yield f"{key or 'enable_npugraph_ex'} would compile graphs that skip {hooks}"
        if ParallelOptions.of(config).enable_dbo:
            yield f"Dual-batch overlap (enable_dbo) would call twice {hooks}"
    if module not in _KV_STORES:
        return
    if model.runner_type == "pooling" or has_mamba_layers(model):
        reason = (
            "it has Mamba layers, and its states are not stored"
            if has_mamba_layers(model)
            else "it is a pooling model"
        )
        yield f"{architecture_of(model)} cannot use {name}: {reason}. Remove {_KV}."
    elif config.scheduler_config.disable_hybrid_kv_cache_manager is False:
        yield f"{name} needs a single KV cache group. Remove --no-disable-hybrid-kv-cache-manager."
    if module == _FOLDER:
        yield from _folder_problems(_KV, "kv", kv.kv_connector_extra_config)
    elif not _lacks_lmcache(kv):
        yield from _import_class(_KV, module, name).problems(config)


def _ec_problems(config: VllmConfig, ec: ECTransferConfig) -> Iterator[str]:
    name = ec.ec_connector
    module = ec.ec_connector_module_path
    model = config.model_config
    if module == _EMBEDDINGS:
        yield from _folder_problems(_EC, "ec", ec.ec_connector_extra_config)
    elif name in _UPSTREAM_EC_NAMES or (module or "vllm.").startswith(_UPSTREAM_PREFIXES):
        yield f"{_EC} {name} is not supported. Use ECExampleConnector."
    else:
        _import_class(_EC, module, name)
    if not model.supports_multimodal_inputs:
        yield (
            f"{architecture_of(model)} has no media to encode, because it takes no multimodal "
            f"inputs. Remove {_EC}."
        )
    parallel = config.parallel_config
    others = {
        "--pipeline-parallel-size": parallel.pipeline_parallel_size > 1,
        "--data-parallel-size": parallel.data_parallel_size > 1,
        "--speculative-config": config.speculative_config,
        "--enable-lora": config.lora_config,
        _KV: config.kv_transfer_config,
    }
    for flag in (flag for flag, is_given in others.items() if is_given and ec.is_encode_only):
        yield f"An ec_producer runs only the encoder, and cannot take {flag}. Remove that flag."


def size_limit(extra: dict[str, Any]) -> int:
    """The size limit of a store's folder, in bytes."""
    if _SIZE_KEY in extra:
        return int(extra[_SIZE_KEY] * 2**30)
    Path(extra[PATH_KEY]).mkdir(parents=True, exist_ok=True)  # on another node it may be missing
    return int(shutil.disk_usage(extra[PATH_KEY]).total * _SHARE_OF_DISK)


def _folder_problems(flag: str, kind: str, extra: dict[str, Any]) -> Iterator[str]:
    size = extra.get(_SIZE_KEY, 1)
    if type(size) not in (int, float) or not 0 < size < math.inf:
        yield f"{flag} {_SIZE_KEY} is {size!r}. Give a positive number of GiB."
    if not (isinstance(folder := extra.get(PATH_KEY), str) and folder):
        key = f'"{kind}_connector_extra_config": {{"{PATH_KEY}": "..."}}'
        yield f"{flag} needs a folder. Add {key}."
        return
    if Settings.from_environment().is_dry_run:
        return
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        yield f"{flag} {PATH_KEY} cannot be {folder!r}: {error}. Give a folder."


def options_without_effect(config: VllmConfig) -> Iterator[tuple[str, str]]:
    kv = config.kv_transfer_config
    ec = config.ec_transfer_config
    if kv and (module := kv.kv_connector_module_path) in _KV_STORES:
        known = _FOLDER_KEYS if module == _FOLDER else _LMCACHE_KEYS
        for key in sorted(kv.kv_connector_extra_config.keys() - {*known}):
            if not (module == _LMCACHE and key.startswith("lmcache.")):
                yield f"{_KV} kv_connector_extra_config.{key}", suggestion(key, known)
    if ec and ec.ec_connector_module_path == _EMBEDDINGS:
        for key in sorted(ec.ec_connector_extra_config.keys() - {*_FOLDER_KEYS}):
            yield f"{_EC} ec_connector_extra_config.{key}", suggestion(key, _FOLDER_KEYS)
        for key in "ec_buffer_device", "ec_buffer_size", "ec_ip", "ec_port":
            if getattr(ec, key) != getattr(ECTransferConfig, key):
                yield f"{_EC} {key}", " Embeddings are shared through files."
