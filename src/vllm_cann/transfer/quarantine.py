"""A library's read cannot be called off, so after a failure its blocks stay out of use a while."""

import time
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorWorkerMetadata
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import KVCacheBlock
from vllm.v1.outputs import KVConnectorOutput

from vllm_cann.settings.transfer import TransferOptions
from vllm_cann.transfer.orders import Pull


@dataclass
class BrokenReads(KVConnectorWorkerMetadata):
    requests: set[str]

    def aggregate(self, other: Any) -> "BrokenReads":
        return BrokenReads(self.requests | other.requests)


class Quarantine:
    def __init__(self, options: TransferOptions, cache: KVCacheManager) -> None:
        self._options, self._pool = options, cache.block_pool
        self._pulls: dict[str, Pull] = {}
        self._broken = set[str]()
        self._kept = deque[tuple[float, list[KVCacheBlock]]]()  # with the times to free them

    def __len__(self) -> int:
        return len(self._kept)

    def watch(self, pulls: Iterable[Pull]) -> None:
        """Call it in every step."""
        if self._options.transport != "tcp":  # whose own threads do the writing
            self._pulls |= {p.request_id: p for p in pulls if not isinstance(p.prefiller, str)}
        while self._kept and self._kept[0][0] < time.monotonic():
            self._pool.free_blocks(self._kept.popleft()[1])

    def note(self, output: KVConnectorOutput) -> None:
        """Before vLLM frees the blocks."""
        if isinstance(news := output.kv_connector_worker_meta, BrokenReads):
            self._broken |= news.requests & self._pulls.keys()
        for name in output.finished_recving or ():
            if (pull := self._pulls.pop(name, None)) and name in self._broken:
                self._broken.remove(name)
                blocks = [self._pool.blocks[at] for at in chain.from_iterable(pull.blocks)]
                self._pool.touch(blocks)
                self._kept.append((time.monotonic() + self._options.link_seconds, blocks))
