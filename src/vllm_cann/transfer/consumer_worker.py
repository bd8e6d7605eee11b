"""A decoder's worker reads each request's cache in a thread of its own, as layers become ready."""

import threading
import time
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import msgspec
import torch
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults
from vllm.logger import init_logger
from vllm.utils.math_utils import cdiv

from vllm_cann.ops.pages import StreamEvent
from vllm_cann.transfer.block_mapping import Copy, Share, shares_of
from vllm_cann.transfer.metrics import Tally
from vllm_cann.transfer.params import ENDED, FailedRecvs, RecvRequest
from vllm_cann.transfer.protocol import (
    Address,
    AgentMetadata,
    Check,
    Claim,
    Offer,
    Poll,
    Progress,
    Slice,
    Yes,
)
from vllm_cann.transfer.transports import RemoteKVRegions, Transport
from vllm_cann.transfer.wire import Channel, TransferError

logger = init_logger("vllm.cann")

_MOST_PREFILLERS = 256  # whose cards are kept
_REST_SECONDS = 0.02  # which a new request may have to wait


@dataclass
class _Job:
    pull: RecvRequest
    earlier_work: StreamEvent  # which may still write to the blocks, for their last owner
    shares: dict[str, list[Share]] = field(default_factory=dict)
    is_unwanted: bool = False
    failure: str = ""
    is_good: bool | None = None  # once its thread has ended


class ConsumerWorker:
    def __init__(
        self, transport: Transport, card: AgentMetadata, block_size: int, tally: Tally
    ) -> None:
        self._transport, self._site, self._card = transport, transport.site, card
        self._block_size, self._tally = block_size, tally
        self._jobs: dict[str, _Job] = {}
        self._has_ended = threading.Event()
        self._failures: dict[str, str] = {}
        self._known: dict[Address, tuple[str, list[AgentMetadata]]] = {}

    # In the model's thread

    def start(self, pull: RecvRequest) -> None:
        job = _Job(pull, self._site.ops.pages.mark(), is_unwanted=pull.prefiller == ENDED)
        self._jobs[pull.request_id] = job
        threading.Thread(target=self._run, args=(job,), name="kv-pull", daemon=True).start()

    def rest(self) -> None:
        """Until a pull ends. vLLM polls each millisecond, which would take the transfers' core."""
        self._has_ended.wait(_REST_SECONDS)
        self._has_ended.clear()

    def results(self, ended_requests: Collection[str]) -> KVConnectorTransferResults:
        results = KVConnectorTransferResults()
        for name, job in [*self._jobs.items()]:
            job.is_unwanted |= name in ended_requests
            if (is_good := job.is_good) is None:
                continue
            del self._jobs[name]
            results.finished_recving.add(name)
            if is_good:
                self._interleave(job)
            else:
                results.failed_recving.add(name)
                self._failures[name] = job.failure
        if self._transport.fault:  # last, as it is set before its job ends
            raise RuntimeError(
                f"A failed KV transfer cannot be recovered from: {self._transport.fault}. Restart "
                "this server."
            )
        return results

    def take_failures(self) -> FailedRecvs | None:
        """Of the results so far."""
        reasons, self._failures = self._failures, {}
        return FailedRecvs(reasons) if reasons else None

    def _interleave(self, job: _Job) -> None:
        """Put the heads of each row side by side, where each worker's came as one range."""
        for name, shares in job.shares.items():
            layer = self._site.layers[name]
            if len(shares) == 1 or (rows := layer.parts[0].rows) == 1:
                continue
            ids = [block for _, block in self._places(job.pull, layer.group)]
            blocks = self._site.ops.to_device(ids, torch.int64)
            for tensor in self._site.tensors[name]:
                flat = tensor.flatten(1)
                sizes = [share.heads * flat.shape[1] // layer.heads for share in shares]
                ranges = flat.index_select(0, blocks).split(sizes, 1)
                joined = torch.cat([part.reshape(len(ids), rows, -1) for part in ranges], 2)
                flat.index_copy_(0, blocks, joined.flatten(1))

    def _places(self, pull: RecvRequest, group: int) -> list[tuple[int, int]]:
        """Each block to fill, and its place in the request. One before a window is block 0."""
        first, end = pull.first_token // self._block_size, self._block_count(pull)
        return [(at, block) for at in range(first, end) if (block := pull.blocks[group][at])]

    def _block_count(self, pull: RecvRequest) -> int:
        return cdiv(pull.prompt_tokens - 1, self._block_size)  # the last token is computed here

    # In other threads

    def _run(self, job: _Job) -> None:
        start, is_good = time.perf_counter(), False
        try:
            size = self._pull(job)
            self._tally.add(transfers=1, bytes=size, seconds=time.perf_counter() - start)
            is_good = True
        except Exception as error:  # whatever it is, the scheduler must get its answer
            job.failure = str(error)
            if not job.is_unwanted:
                log = logger.error if isinstance(error, TransferError) else logger.exception
                log("The KV transfer for %s has failed: %s.", job.pull.request_id, error)
                self._tally.add(failures=1)
        finally:
            job.is_good = is_good
            self._has_ended.set()

    def _pull(self, job: _Job) -> int:
        pull, site = job.pull, self._site
        if isinstance(pull.prefiller, str):
            raise TransferError(pull.prefiller)
        with self._connect(pull.prefiller) as engine:
            feed, cards = self._claim(engine, pull)
            choice = zlib.crc32(pull.claimant.encode()) + site.rank  # replicas share the load
            job.shares = shares_of(self._card, cards, choice)
            if job.shares.keys() != site.layers.keys():
                logger.warning_once(
                    "The prefiller lacks this server's drafter, so fewer drafts will be accepted. "
                    "Give both the same --speculative-config."
                )
            by_worker = defaultdict[int, dict[str, Share]](dict)
            for name, shares in job.shares.items():
                for share in shares:
                    by_worker[share.worker][name] = share
            lock = threading.Lock()

            def require_held(is_last: bool = False) -> None:
                if job.is_unwanted:
                    raise TransferError(ENDED)
                with lock:
                    engine.ask(Check(is_last), Yes)

            def follow(worker: int) -> int:
                site.ops.pages.enter_thread()
                job.earlier_work.synchronize()
                card, size = cards[worker], 0
                with self._connect(card.address) as channel:
                    start = RemoteKVRegions(card, channel, feed)
                    for source, copies in self._ready_copies(pull, start, by_worker[worker]):
                        if copies:
                            self._transport.read(source, copies)
                            size += sum(map(self._bytes_of, copies))
                        if not copies or job.is_unwanted:
                            require_held()
                return size

            with ThreadPoolExecutor(max(1, len(by_worker))) as threads:  # it waits for all
                size = sum(threads.map(follow, by_worker))
            require_held(is_last=True)
        return size

    def _connect(self, peer: Address) -> Channel:
        options = self._site.options
        return Channel.connect(peer, options.link_seconds, options.secrets)

    def _claim(self, engine: Channel, pull: RecvRequest) -> tuple[str, list[AgentMetadata]]:
        known, cards = self._known.get(engine.peer, ("", []))
        who = pull.claimant, self._site.rank, self._site.options.ranks
        claim = Claim(pull.ticket, pull.prompt, *who, known, pull.origin)
        offer = engine.ask(claim, Offer)
        if offer.cards is None:
            return offer.feed, cards
        if len(self._known) >= _MOST_PREFILLERS:
            self._known.clear()
        self._known[engine.peer] = offer.engine, offer.cards
        return offer.feed, offer.cards

    def _ready_copies(
        self, pull: RecvRequest, source: RemoteKVRegions, shares: dict[str, Share]
    ) -> Iterator[tuple[RemoteKVRegions, list[Copy]]]:
        """Until every layer is whole. An empty list comes when there is no news for a while."""
        groups = {self._site.layers[name].group for name in shares}
        places, seen = {group: self._places(pull, group) for group in groups}, 0
        next_places = dict.fromkeys(shares, 0)
        while next_places:
            progress = source.channel.ask(Poll(source.feed, seen), Progress)
            seen, copies = progress.seen, []
            for name in [name for name in progress.tokens if name in next_places]:
                first, end = next_places.pop(name), self._block_count(pull)
                if progress.tokens[name] < pull.prompt_tokens:
                    next_places[name] = end = progress.tokens[name] // self._block_size
                table, share = progress.blocks[source.card.layers[name].group], shares[name]
                ours = places[self._site.layers[name].group]
                if pairs := sorted((table[at], block) for at, block in ours if first <= at < end):
                    sources, targets = map(list, zip(*pairs, strict=True))
                    if not sources[0]:
                        raise TransferError(f"the prefiller's window in {name} is shorter")
                    wanted = Slice(name, share.their_first_head, share.heads, sources)
                    copies.append(Copy(wanted, share.our_first_head, targets))
            card = msgspec.structs.replace(source.card, endpoint=progress.endpoint)
            yield RemoteKVRegions(card, source.channel, source.feed), copies

    def _bytes_of(self, copy: Copy) -> int:
        parts = self._site.layers[copy.source.layer].parts
        return len(copy.blocks) * copy.source.heads * sum(p.rows * p.head_bytes for p in parts)
