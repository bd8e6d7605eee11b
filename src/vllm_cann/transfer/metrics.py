"""The connector's counters, for vLLM's log and for Prometheus."""

import threading
from collections import Counter
from dataclasses import dataclass
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)

COUNTERS = {
    "transfers": "KV transfers that a decoder's worker has completed.",
    "bytes": "Bytes of those transfers.",
    "seconds": "Duration of those transfers, with any wait for the prefill.",
    "failures": "KV transfers that have failed in a decoder's worker.",
    "handed_back": "Preempted requests that a decoder has handed back to the proxy.",
    "expired": "Prompts whose blocks a prefiller has freed unread, for lack of time or room.",
}


@dataclass
class Stats(KVConnectorStats):
    def reset(self) -> None:
        self.data = {}

    def aggregate(self, other: KVConnectorStats) -> "Stats":
        return Stats(dict(Counter(self.data) + Counter(other.data)))

    def reduce(self) -> dict[str, int | float]:
        return {name: round(value, 3) for name, value in self.data.items()}

    def is_empty(self) -> bool:
        return not self.data


class TransferStatsRecorder:
    """A thread-safe accumulator of `COUNTERS`, which vLLM drains after each step."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._stats = Stats()

    def add(self, **amounts: float) -> None:
        with self._lock:
            self._stats = self._stats.aggregate(Stats(amounts))

    def take(self) -> Stats | None:
        with self._lock:
            stats, self._stats = self._stats, Stats()
        return None if stats.is_empty() else stats


class Prometheus(KVConnectorPromMetrics):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._counters: dict[tuple[str, int], Any] = {}
        for name, text in COUNTERS.items():
            counter = self._counter_cls(f"vllm:cann_kv_{name}", text, self._labelnames)
            for engine, labels in self.per_engine_labelvalues.items():
                self._counters[name, engine] = counter.labels(*labels)

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        for name, amount in transfer_stats_data.items():
            self._counters[name, engine_idx].inc(amount)
