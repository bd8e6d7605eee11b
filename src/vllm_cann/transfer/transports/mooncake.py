"""Mooncake's transfer engine, which reads a peer's registered memory by address."""

import math
import os
import threading
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from vllm_cann.errors import LaunchError
from vllm_cann.ops.pages import Integers
from vllm_cann.settings.transfer import LINK_VARIABLE, TCP_FIX
from vllm_cann.transfer.blocks import Copy, paired_runs
from vllm_cann.transfer.transports import Site, Source, Transport
from vllm_cann.transfer.wire import TransferError

# Of one call. Over TCP, the library fails a batch that overfills its queue for a peer, and it
# gives up on one that takes longer than its time limit, even if bytes are flowing.
_MOST_RUNS, _MOST_BYTES = 512, 2**26


class Mooncake(Transport):
    def __init__(self, site: Site) -> None:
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
        host = f"[{options.host}]" if ":" in options.host else options.host
        name, protocol = options.mooncake_name(host, site.rank), options.mooncake_protocol
        self._engine = TransferEngine()
        self._require(self._engine.initialize(name, "P2PHANDSHAKE", protocol, ""), "start")
        self.endpoint = f"{host}:{self._engine.get_rpc_port()}"
        for start, size in _regions(site):
            self._require(self._engine.register_memory(start, size), "register the KV cache")
        self._turns = defaultdict[str, threading.Lock](threading.Lock)

    def read(self, source: Source, copies: Sequence[Copy]) -> None:
        peer, runs = source.card.endpoint, list[Integers]()
        for copy in copies:
            ours, theirs = (s.layers[copy.source.layer] for s in (self.site, source.card))
            runs += (paired_runs(ours, theirs, at, copy) for at in range(len(ours.parts)))
        table = np.concatenate(runs, 1)
        batches = np.arange(table.shape[1]) // _MOST_RUNS + table[2].cumsum() // _MOST_BYTES
        for batch in np.split(table, np.flatnonzero(np.diff(batches)) + 1, 1):
            turn = self._turns[peer]
            if not turn.acquire(timeout=self.site.options.link_seconds):
                raise TransferError(f"Mooncake is still busy with other reads from {peer}")
            try:
                code = self._engine.batch_transfer_sync_read(peer, *batch.tolist())
            finally:
                turn.release()
            if code:
                raise TransferError(f"Mooncake could not read from {peer} (error {code})")

    def _require(self, code: int, action: str) -> None:
        if code:
            raise LaunchError(
                f"Mooncake could not {action} (error {code}), for the reason that it has logged. "
                f"Check that {self.site.options.host} is an address of this host (VLLM_HOST_IP), "
                "and that its build has the kv_connector_extra_config.mooncake_protocol."
            )


def _regions(site: Site) -> list[tuple[int, int]]:
    """The library refuses regions that overlap, and layers may share tensors."""
    return sorted({(x.data_ptr(), x.nbytes) for parts in site.tensors.values() for x in parts})
