"""Simulates CANN's `llm_datadist`: its cache manager, two-sided links and `pull_blocks`."""

import json
import math
import os
import sys
from dataclasses import dataclass
from enum import Enum
from ipaddress import ip_address
from itertools import count
from typing import Any, ClassVar

from vllm_cann.hardware import devices as hardware_devices
from vllm_cann.simulator.datadist_link import DataDistLink, Span
from vllm_cann.simulator.errors import Source
from vllm_cann.simulator.runtime import Runtime

_MAX_ADDRESSES = 240
_MAX_BYTES = 50 * 2**30
_MAX_LINKS = 512
_ALIGNMENT = 2 * 2**20
# A request holds 112 KiB of 16-byte items. A tensor takes one, and a run of blocks two.
_MAX_REQUEST_ITEMS = 7000

_runtime: Runtime


def install(runtime: Runtime) -> None:
    global _runtime
    _runtime = runtime
    sys.modules["llm_datadist"] = sys.modules[__name__]


LLMRole = Enum("LLMRole", "PROMPT DECODER")
RegisterMemStatus = Enum("RegisterMemStatus", "OK PREPARING FAILED")
DataType = Enum("DataType", "DT_INT8 DT_FLOAT16 DT_BF16")


class LLMException(RuntimeError):
    pass


def _require(condition: object, limit: str, source: Source = Source.CANN) -> None:
    if not condition:
        raise LLMException(f"{limit} [source: {source.value}]")


def _require_integers(name: str, values: object) -> None:
    if not (isinstance(values, list | tuple) and all(isinstance(x, int) for x in values)):
        raise TypeError(f"{name} must be a list or a tuple of Python's integers")


@dataclass(slots=True)  # so that an option which is not modelled cannot be set
class LLMConfig:
    device_id: int | None = None
    enable_cache_manager: bool = False
    enable_remote_cache_accessible: bool = False
    sync_kv_timeout: int = 1000  # milliseconds
    link_total_time: int = 0  # seconds

    def generate_options(self) -> dict[str, str]:
        _require(self.device_id is not None, "device_id is required")
        options: dict[str, Any] = {
            "ge.exec.deviceId": self.device_id,
            "llm.EnableCacheManager": self.enable_cache_manager,
            "llm.EnableRemoteCacheAccessible": self.enable_remote_cache_accessible,
            "llm.SyncKvCacheWaitTime": self.sync_kv_timeout,
            "llm.LinkTotalTime": self.link_total_time,
        }
        _require_integers("The options", [*options.values()])
        return {key: str(int(value)) for key, value in options.items()}


@dataclass(frozen=True)
class CacheDesc:
    num_tensors: int
    shape: list[int]
    data_type: DataType

    def __post_init__(self) -> None:
        _require_integers("shape", self.shape)
        _require(self.shape and min(self.shape) > 0, "The shape must have elements")

    @property
    def size(self) -> int:
        return math.prod(self.shape) * (1 if self.data_type is DataType.DT_INT8 else 2)


@dataclass(frozen=True)
class BlocksCacheKey:
    cluster_id: int
    model_id: int = 0


@dataclass(frozen=True)
class Cache:
    cache_desc: CacheDesc
    tensor_addrs: list[int]


class CacheManager:
    def __init__(self, engine: "LLMDataDist", seconds: float) -> None:
        self._engine = engine
        self._seconds = seconds
        self._caches = dict[int, Cache]()
        self._has_linked = False

    def register_blocks_cache(
        self, cache_desc: CacheDesc, addrs: list[int], blocks_cache_key: BlocksCacheKey
    ) -> Cache:
        self._require_current()
        _require_integers("addrs", addrs)
        _require(not self._has_linked, "Device memory must be registered before the first link")
        _require(0 < len(addrs) == cache_desc.num_tensors, "addrs must be num_tensors long")
        _require(blocks_cache_key.model_id not in self._caches, "The key has a cache already")
        spans = [*self._spans(), *((start, cache_desc.size) for start in addrs)]
        _require(
            len(spans) <= _MAX_ADDRESSES,
            f"Up to {_MAX_ADDRESSES} addresses in all may be registered, not {len(spans)}",
        )
        _require(len(dict(spans)) == len(spans), "An address may be registered only once")
        _require(
            sum(size for _, size in spans) <= _MAX_BYTES, "Up to 50 GB in all may be registered"
        )
        for start in addrs:
            _require(not start % _ALIGNMENT, "For HCCS, an address must be a multiple of 2 MiB")
            _require(self._is_mapped(start, cache_desc.size), "A tensor is not the device's memory")
        cache = self._caches[blocks_cache_key.model_id] = Cache(cache_desc, [*addrs])
        return cache

    def pull_blocks(
        self,
        src_cache_key: BlocksCacheKey,
        dst_cache: Cache,
        src_blocks: list[int],
        dst_blocks: list[int],
        *,
        src_layer_range: range | None = None,
        dst_layer_range: range | None = None,
        tensor_num_per_layer: int = 2,
    ) -> None:
        self._require_current()
        _require_integers("src_blocks", src_blocks)
        _require_integers("dst_blocks", dst_blocks)
        _require(
            0 < len(src_blocks) == len(dst_blocks),
            "src_blocks and dst_blocks must list as many blocks, at least one, "
            f"not {len(src_blocks)} and {len(dst_blocks)}",
        )
        _require(dst_cache in self._caches.values(), "dst_cache is not registered")
        link = self._engine._link_to(src_cache_key.cluster_id)
        remote = link.peer_table.get(str(src_cache_key.model_id))
        _require(remote, "The peer has no cache with this key")
        blocks = remote["blocks"]
        desc = dst_cache.cache_desc
        stride = desc.size // desc.shape[0]
        # CANN would step through both caches by the local size.
        _require(remote["size"] == blocks * stride, "Blocks must be of one size", Source.ASSUMED)
        for ids, limit in (src_blocks, blocks), (dst_blocks, desc.shape[0]):
            _require(min(ids) >= 0 and max(ids) < limit, "A block index is out of range")
        sources = _select_layers(remote["addresses"], src_layer_range, tensor_num_per_layer)
        targets = _select_layers(dst_cache.tensor_addrs, dst_layer_range, tensor_num_per_layer)
        _require(
            len(sources) == len(targets),
            f"Both sides need as many tensors, not {len(sources)} and {len(targets)}",
        )
        is_mapped = all(self._is_mapped(start, desc.size) for start in targets)
        _require(is_mapped, "Registered memory has been freed")
        runs = _contiguous_runs(src_blocks, dst_blocks)
        items = len(targets) + 2 * len(runs)
        _require(items <= _MAX_REQUEST_ITEMS, "The request must fit in 112 KiB")
        spans = [
            (start + block * stride, length * stride)
            for start in sources
            for block, _, length in runs
        ]
        destinations = [start + block * stride for start in targets for _, block, _ in runs]
        try:
            link.read(spans, destinations, self._seconds)
        except OSError as error:
            raise LLMException(f"pull_blocks has failed: {error}") from None
        for traffic in _runtime.timeline.traffic:
            traffic.collectives["pull_blocks"] += 1

    def _require_current(self) -> None:
        _require(self._engine.cache_manager is self, "The cache manager has been finalized")

    def _spans(self) -> list[Span]:
        return [(at, c.cache_desc.size) for c in self._caches.values() for at in c.tensor_addrs]

    def _is_mapped(self, start: int, size: int) -> bool:
        with _runtime.lock:
            return _runtime.memory.device_of(start, size) == self._engine._device

    def _are_readable(self, spans: list[Span]) -> bool:
        registered = [(at, size) for at, size in self._spans() if self._is_mapped(at, size)]
        return all(
            any(at <= start <= at + size - n for at, size in registered) for start, n in spans
        )

    def _table(self) -> dict[int, object]:
        return {
            key: {"addresses": c.tensor_addrs, "size": c.cache_desc.size}
            | {"blocks": c.cache_desc.shape[0]}
            for key, c in self._caches.items()
        }


class LLMDataDist:
    _started: ClassVar["LLMDataDist | None"] = None

    def __init__(self, role: LLMRole, cluster_id: int) -> None:
        _require_integers("cluster_id", [cluster_id])
        if not isinstance(role, LLMRole):
            raise TypeError("role must be an LLMRole")
        self._cluster_id = cluster_id
        self._ids = count(1)
        # comm_id -> (peer's cluster id, link)
        self._links: dict[int, tuple[int, DataDistLink]] = {}

    def init(self, options: dict[str, str]) -> None:
        if LLMDataDist._started is self:
            return
        _require(LLMDataDist._started is None, "A process can have only one LLMDataDist")
        _require(_runtime.chip.name != "310p", "LLMDataDist is for the A2 and A3")
        _require(options.get("llm.EnableCacheManager") == "1", "enable_cache_manager is required")
        is_direct = options.get("llm.EnableRemoteCacheAccessible") == "1"
        _require(is_direct, "Only enable_remote_cache_accessible is modelled", Source.PRACTICE)
        self._device = int(options.get("ge.exec.deviceId", -1))
        _require(0 <= self._device < _runtime.device_count(), "device_id must name a device")
        self._link_seconds = int(options.get("llm.LinkTotalTime", 0)) or 120
        self._manager = CacheManager(self, int(options.get("llm.SyncKvCacheWaitTime", 1000)) / 1000)
        self._process = os.getpid()
        LLMDataDist._started = self

    def finalize(self) -> None:
        if LLMDataDist._started is self:
            for comm_id in [*self._links]:
                self.unlink(comm_id)
            LLMDataDist._started = None

    @property
    def cache_manager(self) -> CacheManager:
        self._require_started()
        return self._manager

    def link(self, comm_name: str, cluster_rank_info: dict[int, int], rank_table: str) -> int:
        manager = self.cache_manager
        ranks = cluster_rank_info
        _require_integers("cluster_rank_info", [*ranks, *ranks.values()])
        _require(0 < len(comm_name) < 128, "comm_name must have 1 to 127 characters")
        _require([*ranks.values()] == [0, 1], "Two ranks are modelled, and must be in order")
        _require(self._cluster_id in ranks, "cluster_rank_info lacks this cluster_id")
        _require(
            len(self._links) < _MAX_LINKS, f"Up to {_MAX_LINKS} links may be open; unlink one first"
        )
        (peer,) = ranks.keys() - {self._cluster_id}
        rank = ranks[self._cluster_id]
        is_new = all(peer != other for other, _ in [*self._links.values()])
        _require(is_new, "That cluster is linked already. Unlink it first", Source.ASSUMED)
        try:
            devices = _parse_rank_table(table := json.loads(rank_table))
        except (ValueError, LookupError, TypeError) as error:
            raise LLMException(f"HCCL cannot read the rank table: {error!r}") from None
        own_device = hardware_devices.visible_devices(_runtime.chip.devices_per_node)[self._device]
        _require(
            devices[rank] == own_device, f"The rank table must give this rank device {own_device}"
        )
        signature = [[*ranks], table]
        manager._has_linked = True
        link = DataDistLink(
            comm_name, rank, signature, manager._table(), self._link_seconds, manager._are_readable
        )
        self._links[comm_id := next(self._ids)] = peer, link
        return comm_id

    def query_register_mem_status(self, comm_id: int) -> RegisterMemStatus:
        if (link := self._link_by_id(comm_id)).peer_table is not None:
            return RegisterMemStatus.OK
        return RegisterMemStatus.FAILED if link.has_failed else RegisterMemStatus.PREPARING

    def unlink(self, comm_id: int) -> None:
        self._link_by_id(comm_id).close()
        del self._links[comm_id]

    def _require_started(self) -> None:
        _require(LLMDataDist._started is self, "LLMDataDist is not initialized")
        _require(
            self._process == os.getpid(), "A forked child may not use its parent's LLMDataDist"
        )

    def _link_by_id(self, comm_id: int) -> DataDistLink:
        self._require_started()
        _require(comm_id in self._links, "There is no link with this comm_id")
        return self._links[comm_id][1]

    def _link_to(self, cluster_id: int) -> DataDistLink:
        links = [link for peer, link in [*self._links.values()] if peer == cluster_id]
        _require(links, f"There is no link to cluster {cluster_id}")
        _require(links[0].peer_table is not None, "A pull must wait for the link's status OK")
        return links[0]


def _parse_rank_table(table: Any) -> list[int]:
    """Check the rank table, and return the device ids of ranks 0 and 1."""
    servers = table["server_list"]
    hosts = [server["server_id"] for server in servers]
    devices = [(server["server_id"], device) for server in servers for device in server["device"]]
    _require(table["status"] == "completed", 'The rank table\'s status must be "completed"')
    _require(table["version"] in ("1.0", "1.2"), 'The rank table\'s version is "1.0" or "1.2"')
    _require(
        table["server_count"] == str(len({*hosts})) == str(len(hosts)),
        f"Wrong server_count: it must be the string '{len(hosts)}', and server ids must differ",
    )
    _require(
        sorted(device["rank_id"] for _, device in devices) == ["0", "1"],
        'The rank table must give rank_id "0" and "1"',
    )
    _require(
        len({(at, device["device_id"]) for at, device in devices}) == 2,
        "The rank table gives one device two ranks",
    )
    for _, device in devices:
        ip_address(device["device_ip"])
        _require(
            all(isinstance(value, str) for value in device.values()),
            "A device's values in the rank table must be strings",
        )
    if _runtime.chip.name == "a3":
        pods = table.get("super_pod_list", ())
        members = sorted(server["server_id"] for pod in pods for server in pod["server_list"])
        has_super_pods = members == sorted(hosts) and all(
            "super_device_id" in device for _, device in devices
        )
        _require(has_super_pods, "The A3 needs super_pod_list and super_device_id", Source.PRACTICE)
    by_rank = {device["rank_id"]: int(device["device_id"]) for _, device in devices}
    return [by_rank["0"], by_rank["1"]]


def _select_layers(addresses: list[int], layers: range | None, tensors: int) -> list[int]:
    if layers is None:
        return addresses
    _require(tensors > 0 and not len(addresses) % tensors, "Layers must divide the tensors evenly")
    is_inside = 0 <= layers.start < layers.stop <= len(addresses) // tensors
    _require(is_inside and layers.step == 1, "A layer range has step 1, and lies in the cache")
    return addresses[layers.start * tensors : layers.stop * tensors]


def _contiguous_runs(sources: list[int], targets: list[int]) -> list[list[int]]:
    """The first source, first target and length of each run of consecutive blocks."""
    runs: list[list[int]] = []
    for source, target in zip(sources, targets, strict=True):
        if runs and source - runs[-1][0] == target - runs[-1][1] == runs[-1][2]:
            runs[-1][2] += 1
        else:
            runs.append([source, target, 1])
    return runs
