"""The transport over CANN's LLMDataDist, which pulls equal-sized pieces between linked devices.

The unit that is registered as an LLMDataDist "block" is a piece: one head's share of a KV block. A
prefiller's block is then a run of pieces, which also fits into a decoder's block with more heads.
"""

import json
import math
import secrets
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import llm_datadist as library
from vllm.logger import init_logger

from vllm_cann.config.datadist import own_entry
from vllm_cann.config.kv_transfer import TCP_FIX
from vllm_cann.errors import LaunchError
from vllm_cann.hardware.rank_table import Entry, pair_table
from vllm_cann.transfer.block_mapping import Copy
from vllm_cann.transfer.protocol import Ack, Layer, LinkRequest
from vllm_cann.transfer.transports import LocalKVRegions, RemoteKVRegions, Transport
from vllm_cann.transfer.wire import TransferError

logger = init_logger("vllm.cann")

_MOST_TENSORS, _MOST_BYTES = 240, 50 * 2**30  # the library's limits on registration
_MOST_PIECES = 2048  # for each pull, whose request must fit a buffer of 112 KiB
_POLL_SECONDS = 0.01


class _Slot(NamedTuple):
    """Where a tensor is registered: the library's cache, and the tensor's index in it."""

    model_id: int
    place: int


class _Pull(NamedTuple):
    theirs: _Slot
    ours: _Slot
    sources: list[int]
    targets: list[int]
    tensors: int = 1  # consecutive tensors on both sides


@dataclass
class _Link:
    """A link to one cluster id. The library runs one pull at a time on a link."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    comm_id: int | None = None
    endpoint: str = ""  # the peer's, when the link was made


class DataDist(Transport):
    """The LLMDataDist transport. It links to each peer on the first read."""

    def __init__(self, regions: LocalKVRegions) -> None:
        super().__init__(regions)
        options = regions.options
        index = regions.ops.device.index
        self._entry = own_entry(options, index)
        self.endpoint = _endpoint(self._entry)
        self._slots = _slots_of(regions.layers)
        kinds = _kinds_of(regions.layers)
        _require_registrable(kinds)
        config = library.LLMConfig()
        config.device_id = index
        config.enable_cache_manager = config.enable_remote_cache_accessible = True
        config.sync_kv_timeout = math.ceil(1000 * options.link_seconds)
        config.link_total_time = math.ceil(options.link_seconds)
        role = library.LLMRole.PROMPT if options.is_producer else library.LLMRole.DECODER
        self._engine = library.LLMDataDist(role, self._entry.cluster_id)
        self._caches = list[Any]()
        try:
            self._engine.init(config.generate_options())
            for model_id, (shape, addresses) in enumerate(kinds.items()):
                about = library.CacheDesc(len(addresses), [*shape], library.DataType.DT_INT8)
                key = library.BlocksCacheKey(self._entry.cluster_id, model_id)
                cache = self._engine.cache_manager.register_blocks_cache(about, addresses, key)
                self._caches.append(cache)
        except library.LLMException as error:
            self._engine.finalize()
            raise LaunchError(
                f"LLMDataDist does not start on {self._entry}: {error}. See CANN's log, or "
                f"{TCP_FIX}."
            ) from None
        self._links = dict[int, _Link]()
        self._is_closed = False
        self._link_executor = ThreadPoolExecutor(1, "kv-link", regions.ops.pages.enter_thread)

    def close(self) -> None:
        """Finalize the library once no other call into it is running, as it requires."""
        self._is_closed = True
        self._link_executor.shutdown(cancel_futures=True)
        for link in [*self._links.values()]:
            if not link.lock.acquire(timeout=self.regions.options.link_seconds):
                return
            link.lock.release()
        self._engine.finalize()

    # On a prefiller

    def accept_link(self, endpoint: str) -> None:
        if self._is_closed or not self.regions.options.is_producer:
            raise TransferError("it is not a running prefiller")
        self._link_executor.submit(self._meet, *self._peer_at(endpoint), endpoint)

    def _meet(self, peer: Entry, token: str, endpoint: str) -> None:
        """Link to a decoder, replacing any old link: a decoder asks only when it has none."""
        link = self._links.setdefault(peer.cluster_id, _Link())
        if link.endpoint == endpoint:
            return
        self._unlink(link)
        try:
            self._link(link, self._entry, peer, token)
            link.endpoint = endpoint
        except library.LLMException as error:
            logger.error("LLMDataDist cannot link to %s: %s", peer, error)

    # On a decoder

    def read(self, source: RemoteKVRegions, copies: Sequence[Copy]) -> None:
        peer, _ = self._peer_at(source.agent.endpoint)
        pulls = self._pulls(source.agent.layers, copies)
        link = self._links.setdefault(peer.cluster_id, _Link())
        if not link.lock.acquire(timeout=self.regions.options.lease_seconds):
            raise TransferError(f"LLMDataDist is still busy with other reads from {peer}")
        try:
            self._require_open()
            # The endpoint changes when the peer restarts.
            if link.endpoint != source.agent.endpoint:
                self._connect(link, peer, source)
            for pull in pulls:
                self._pull(peer, pull)
        except library.LLMException as error:
            if not self._unlink(link):  # unlinking is what stops a pull that timed out
                self.fault = f"LLMDataDist could not end its link to {peer} after a failed pull"
            raise TransferError(f"LLMDataDist could not read from {peer} ({error})") from None
        finally:
            link.lock.release()

    def _connect(self, link: _Link, peer: Entry, source: RemoteKVRegions) -> None:
        self._unlink(link)
        token = secrets.token_hex(16)
        seconds = self.regions.options.link_seconds
        source.channel.ask(LinkRequest(_endpoint(self._entry, token)), Ack)
        self._link(link, peer, self._entry, token)
        deadline = time.monotonic() + seconds
        states = library.RegisterMemStatus
        while (state := self._engine.query_register_mem_status(link.comm_id)) != states.OK:
            if state == states.FAILED or time.monotonic() > deadline or self._is_closed:
                self._unlink(link)
                raise TransferError(
                    f"LLMDataDist has made no link from {self._entry} to {peer}. Check the "
                    f"rank table, and that {self._entry.device_ip} reaches {peer.device_ip}"
                )
            time.sleep(_POLL_SECONDS)
        link.endpoint = source.agent.endpoint
        logger.info("LLMDataDist has linked %s to %s.", self._entry, peer)

    def _pulls(self, layers: Mapping[str, Layer], copies: Sequence[Copy]) -> list[_Pull]:
        """Merge the copies into as few pulls as the tensor order allows: usually one, two for
        MLA."""
        slots = _slots_of(layers)
        singles = []
        for copy in copies:
            theirs, ours = layers[copy.source.layer], self.regions.layers[copy.source.layer]
            if copy.source.heads != theirs.heads:
                raise TransferError(
                    f"LLMDataDist moves whole blocks, but a prefiller's rank has {theirs.heads} KV "
                    f"heads, of which this rank needs {copy.source.heads}. Make the prefiller's "
                    f"--tensor-parallel-size a multiple of the decoder's, or {TCP_FIX} on both"
                )
            heads = range(theirs.heads)
            sources = [at * theirs.heads + head for at in copy.source.blocks for head in heads]
            targets = [at * ours.heads + copy.first_head + h for at in copy.blocks for h in heads]
            for their_part, our_part in zip(theirs.parts, ours.parts, strict=True):
                ends = slots[their_part.address], self._slots[our_part.address]
                singles.append(_Pull(*ends, sources, targets))
        return [*_joined(sorted(singles))]

    def _pull(self, peer: Entry, pull: _Pull) -> None:
        for at in range(0, len(pull.sources), _MOST_PIECES):
            self._require_open()
            self._engine.cache_manager.pull_blocks(
                library.BlocksCacheKey(peer.cluster_id, pull.theirs.model_id),
                self._caches[pull.ours.model_id],
                pull.sources[at : at + _MOST_PIECES],
                pull.targets[at : at + _MOST_PIECES],
                src_layer_range=range(pull.theirs.place, pull.theirs.place + pull.tensors),
                dst_layer_range=range(pull.ours.place, pull.ours.place + pull.tensors),
                tensor_num_per_layer=1,
            )

    def _require_open(self) -> None:
        if self._is_closed:
            raise TransferError("this server is shutting down")

    # On both

    def _peer_at(self, endpoint: str) -> tuple[Entry, str]:
        try:
            given, token = json.loads(endpoint)
            peer = Entry.of(given, "it")
            ours = self._entry
            if not (isinstance(token, str) and token.isascii() and 0 < len(token) <= 64):
                raise ValueError("it has no token")
        except (ValueError, TypeError, RecursionError) as error:
            raise TransferError(f"the endpoint is malformed ({error})") from None
        if peer.cluster_id == ours.cluster_id or str(peer) == str(ours):
            raise TransferError(
                f"{peer} and {ours} share a device or a cluster_id. Give both servers the same "
                "rank table"
            )
        return peer, token

    def _link(self, link: _Link, prefiller: Entry, decoder: Entry, token: str) -> None:
        ranks = {prefiller.cluster_id: 0, decoder.cluster_id: 1}
        link.comm_id = self._engine.link(f"kv_{token}", ranks, pair_table(prefiller, decoder))

    def _unlink(self, link: _Link) -> bool:
        """End the link. Returns whether the library confirmed it."""
        comm_id = link.comm_id
        link.comm_id = None
        link.endpoint = ""
        if comm_id is not None:
            try:
                self._engine.unlink(comm_id)
            except library.LLMException as error:  # the library forgets the link regardless
                logger.warning("LLMDataDist could not end a link cleanly: %s", error)
                return False
        return True


def _endpoint(entry: Entry, token: str = "") -> str:
    return json.dumps([entry.as_json(), token or secrets.token_hex(16)])


def _kinds_of(layers: Mapping[str, Layer]) -> dict[tuple[int, int], list[int]]:
    """Group the tensors' addresses by (number of pieces, piece size). Each group is registered as
    one cache."""
    kinds = defaultdict[tuple[int, int], list[int]](list)
    for layer in layers.values():
        for part in layer.parts:
            addresses = kinds[part.blocks * layer.heads, part.rows * part.head_bytes]
            if part.address not in addresses:  # layers may share tensors
                addresses.append(part.address)
    return kinds


def _slots_of(layers: Mapping[str, Layer]) -> dict[int, _Slot]:
    """Map each tensor's address to its slot. This also works on a peer's agent metadata."""
    kinds = enumerate(_kinds_of(layers).values())
    return {start: _Slot(kind, at) for kind, starts in kinds for at, start in enumerate(starts)}


def _joined(pulls: Sequence[_Pull]) -> Iterator[_Pull]:
    run = pulls[0]
    for pull in pulls[1:]:
        nexts = (_Slot(slot.model_id, slot.place + run.tensors) for slot in (run.theirs, run.ours))
        if pull[:4] == (*nexts, run.sources, run.targets):
            run = run._replace(tensors=run.tensors + 1)
        else:
            yield run
            run = pull
    yield run


def _require_registrable(kinds: Mapping[tuple[int, int], Sequence[int]]) -> None:
    if (tensors := sum(map(len, kinds.values()))) > _MOST_TENSORS:
        raise LaunchError(
            f"LLMDataDist registers up to {_MOST_TENSORS} tensors, and this rank's KV cache has "
            f"{tensors}. Raise --pipeline-parallel-size, or {TCP_FIX}."
        )
    size = sum(math.prod(shape) * len(addresses) for shape, addresses in kinds.items())
    if size > _MOST_BYTES:
        raise LaunchError(
            f"LLMDataDist registers up to {_MOST_BYTES // 2**30} GiB, and this rank's KV cache has "
            f"{size / 2**30:.1f}. Set --kv-cache-memory-bytes to {_MOST_BYTES} or less."
        )
