"""Mooncake's transfer engine, which reads a peer's registered memory by address.

The library cannot cancel a read, and goes on writing after it has reported a failure. Destroying
the engine ends its threads and connections, so a failed read returns only after a restart.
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

# Of one call. Over TCP, the library fails a batch that overfills its queue for a peer, and it
# gives up on one that takes longer than its time limit, even if bytes are flowing.
_MOST_RUNS, _MOST_BYTES = 512, 2**26
_STOP_SECONDS = 300  # beyond the library's own time limit, for its other calls to return


class Mooncake(Transport):
    def __init__(self, site: LocalKVRegions) -> None:
        super().__init__(site)
        options = site.options
        seconds = str(max(5, math.ceil(options.link_seconds)))  # the library's least
        for name in "TRANSFER_TIMEOUT", "TCP_PROGRESS_TIMEOUT_SEC", "TCP_STATUS_TIMEOUT_SEC":
            os.environ.setdefault(f"MC_{name}", seconds)
        os.environ.setdefault(LINK_VARIABLE, str(int(1000 * options.link_seconds)))
        try:
            from mooncake.engine import TransferEngine
        except ImportError as error:
            raise LaunchError(
                f"Mooncake cannot be loaded: {error}. Install that library (Debian has libibverbs "
                f"as libibverbs1), or {TCP_FIX}."
            ) from None
        self._new_engine = TransferEngine
        self._start()
        self._turns = defaultdict[str, threading.Lock](threading.Lock)
        self._failures = Counter[str]()  # by peer
        self._changed = threading.Condition()
        self._calls = self._restarts = 0
        self._needs_restart = False

    def _start(self) -> None:
        options = self.site.options
        host = f"[{options.host}]" if ":" in options.host else options.host
        name, protocol = options.mooncake_name(host, self.site.rank), options.mooncake_protocol
        self._engine = self._new_engine()
        self._require(self._engine.initialize(name, "P2PHANDSHAKE", protocol, ""), "start")
        for start, size in _regions(self.site):
            self._require(self._engine.register_memory(start, size), "register the KV cache")
        self.endpoint = f"{host}:{self._engine.get_rpc_port()}"

    def read(self, source: RemoteKVRegions, copies: Sequence[Copy]) -> None:
        peer, runs = source.card.endpoint, list[Integers]()
        for copy in copies:
            ours, theirs = (s.layers[copy.source.layer] for s in (self.site, source.card))
            runs += (paired_runs(ours, theirs, at, copy) for at in range(len(ours.parts)))
        table = np.concatenate(runs, 1)
        batches = np.arange(table.shape[1]) // _MOST_RUNS + table[2].cumsum() // _MOST_BYTES
        for batch in np.split(table, np.flatnonzero(np.diff(batches)) + 1, 1):
            turn, failures = self._turns[peer], self._failures[peer]
            if not turn.acquire(timeout=self.site.options.link_seconds):
                raise TransferError(f"Mooncake is still busy with other reads from {peer}")
            try:
                if self._failures[peer] > failures:  # or each that has waited would cost a restart
                    raise TransferError(f"Mooncake has just failed to read from {peer}")
                if code := self._read_batch(peer, batch):
                    self._failures[peer] += 1
                    raise TransferError(f"Mooncake could not read from {peer} (error {code})")
            finally:
                turn.release()

    def _read_batch(self, peer: str, batch: Integers) -> int:
        """Returns the library's error code, once the engine that made a failed call is gone."""
        seconds = self.site.options.link_seconds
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
                f"Mooncake could not {action} (error {code}), for the reason that it has logged. "
                f"Check that {self.site.options.host} is an address of this host (VLLM_HOST_IP), "
                "and that its build has the kv_connector_extra_config.mooncake_protocol."
            )


def _regions(site: LocalKVRegions) -> list[tuple[int, int]]:
    """The library refuses regions that overlap, and layers may share tensors."""
    return sorted({(x.data_ptr(), x.nbytes) for parts in site.tensors.values() for x in parts})
