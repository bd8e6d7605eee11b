"""The transport over Mooncake's transfer engine, which reads registered memory by address.

The library cannot cancel a read, and keeps writing after it has reported a failure. Only destroying
the engine ends its threads and connections, so a failed read restarts the engine before it returns.
"""

import math
import os
import threading
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np
from vllm.logger import init_logger

from vllm_cann.config.kv_transfer import LINK_VARIABLE, TCP_FIX
from vllm_cann.errors import LaunchError
from vllm_cann.ops.pages import Integers
from vllm_cann.transfer.block_mapping import Copy, paired_runs
from vllm_cann.transfer.transports import LocalKVRegions, RemoteKVRegions, Transport
from vllm_cann.transfer.wire import TransferError

logger = init_logger("vllm.cann")

# Limits on one call. Over TCP, the library fails a batch that overfills its queue for a peer. It
# also fails a batch that exceeds its timeout, even if bytes are still flowing.
_MOST_RUNS, _MOST_BYTES = 512, 2**26
_STOP_SECONDS = 300  # how long past the library's timeout to wait for its other calls


class Mooncake(Transport):
    """The Mooncake transport. It reads one batch at a time from each peer."""

    def __init__(self, regions: LocalKVRegions) -> None:
        super().__init__(regions)
        options = regions.options
        seconds = str(max(5, math.ceil(options.link_seconds)))  # 5 is the library's minimum
        for name in "TRANSFER_TIMEOUT", "TCP_PROGRESS_TIMEOUT_SEC", "TCP_STATUS_TIMEOUT_SEC":
            os.environ.setdefault(f"MC_{name}", seconds)
        os.environ.setdefault(LINK_VARIABLE, str(int(1000 * options.link_seconds)))
        if options.mooncake_protocol == "tcp":  # or the library takes RDMA if it finds an adapter
            os.environ.setdefault("MC_FORCE_TCP", "1")
        try:
            from mooncake.engine import TransferEngine
        except ImportError as error:
            raise LaunchError(
                f"Mooncake cannot be loaded: {error}. Install that library (Debian has libibverbs "
                f"as libibverbs1), or {TCP_FIX}."
            ) from None
        self._new_engine = TransferEngine
        self._start()
        self._locks = defaultdict[str, threading.Lock](threading.Lock)
        self._failures = Counter[str]()  # by peer
        self._changed = threading.Condition()
        self._calls = self._restarts = 0
        self._needs_restart = False

    def _start(self) -> None:
        options = self.regions.options
        host = f"[{options.host}]" if ":" in options.host else options.host
        name = options.mooncake_name(host, self.regions.rank)
        protocol = options.mooncake_protocol
        self._engine = self._new_engine()
        self._require(self._engine.initialize(name, "P2PHANDSHAKE", protocol, ""), "start")
        for start, size in _memory_ranges(self.regions):
            self._require(self._engine.register_memory(start, size), "register the KV cache")
        self.endpoint = f"{host}:{self._engine.get_rpc_port()}"

    def read(self, source: RemoteKVRegions, copies: Sequence[Copy]) -> None:
        peer = source.agent.endpoint
        runs = list[Integers]()
        for copy in copies:
            ours, theirs = (s.layers[copy.source.layer] for s in (self.regions, source.agent))
            runs += (paired_runs(ours, theirs, at, copy) for at in range(len(ours.parts)))
        table = np.concatenate(runs, 1)
        batches = np.arange(table.shape[1]) // _MOST_RUNS + table[2].cumsum() // _MOST_BYTES
        for batch in np.split(table, np.flatnonzero(np.diff(batches)) + 1, 1):
            lock = self._locks[peer]
            failures = self._failures[peer]
            if not lock.acquire(timeout=self.regions.options.link_seconds):
                raise TransferError(f"Mooncake is still busy with other reads from {peer}")
            try:
                # Otherwise each waiting read would cause another restart.
                if self._failures[peer] > failures:
                    raise TransferError(f"Mooncake has just failed to read from {peer}")
                if code := self._read_batch(peer, batch):
                    self._failures[peer] += 1
                    raise TransferError(f"Mooncake could not read from {peer} (error {code})")
            finally:
                lock.release()

    def _read_batch(self, peer: str, batch: Integers) -> int:
        """Return the library's error code. After a failure, first wait for the engine's restart."""
        seconds = self.regions.options.link_seconds
        with self._changed:
            if not self._changed.wait_for(lambda: not self._needs_restart, seconds):
                raise TransferError("Mooncake is restarting after a failed read")
            self._calls += 1
            restarts = self._restarts
        code: int = -1
        try:
            code = self._engine.batch_transfer_sync_read(peer, *batch.tolist())
        finally:
            with self._changed:
                self._calls -= 1
                self._needs_restart |= bool(code)
                if self._needs_restart and not self._calls:
                    self._restart()
                if code and not self._changed.wait_for(
                    lambda: self._restarts > restarts, seconds + _STOP_SECONDS
                ):
                    self.fault = "Mooncake cannot be restarted, as one of its calls hangs"
        return code

    def _restart(self) -> None:
        logger.warning("Mooncake restarts, to stop a read that has failed.")
        del self._engine  # the only reference, as no call is open
        try:
            self._start()
        except LaunchError as error:
            self.fault = str(error).removesuffix(".")
        else:
            self._needs_restart = False
        self._restarts += 1
        self._changed.notify_all()

    def _require(self, code: int, action: str) -> None:
        if code:
            raise LaunchError(
                f"Mooncake could not {action} (error {code}); see its log above. Check that "
                f"{self.regions.options.host} is an address of this host (VLLM_HOST_IP), and that "
                "this build of Mooncake supports kv_connector_extra_config.mooncake_protocol."
            )


def _memory_ranges(regions: LocalKVRegions) -> list[tuple[int, int]]:
    """List each tensor once: layers may share tensors, and the library refuses overlaps."""
    return sorted({(x.data_ptr(), x.nbytes) for parts in regions.tensors.values() for x in parts})
