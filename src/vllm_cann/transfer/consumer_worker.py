"""The decoder's worker side: reads each request's KV cache as the prefiller's layers get ready."""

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
from vllm_cann.transfer.metrics import TransferStatsRecorder
from vllm_cann.transfer.params import ENDED, FailedRecvs, RecvRequest
from vllm_cann.transfer.protocol import (
    Ack,
    Address,
    AgentMetadata,
    Check,
    LeaseGrant,
    LeaseRequest,
    Poll,
    Progress,
    Slice,
)
from vllm_cann.transfer.transports import RemoteKVRegions, Transport
from vllm_cann.transfer.wire import Channel, TransferError

logger = init_logger("vllm.cann")

_MOST_PREFILLERS = 256  # prefillers whose agent metadata is cached
_REST_SECONDS = 0.02  # the longest that an idle engine's sleep delays a new request


@dataclass
class _Job:
    """The state of one transfer, shared by its thread and the model's thread."""

    pull: RecvRequest
    earlier_work: StreamEvent  # may still write to the blocks for their previous owner
    shares: dict[str, list[Share]] = field(default_factory=dict)
    is_unwanted: bool = False
    failure: str = ""
    has_succeeded: bool | None = None  # set when the job's thread ends


class ConsumerWorker:
    """Runs each incoming transfer in its own thread, and reports the results to vLLM."""

    def __init__(
        self,
        transport: Transport,
        agent: AgentMetadata,
        block_size: int,
        stats: TransferStatsRecorder,
    ) -> None:
        self._transport = transport
        self._regions = transport.regions
        self._agent = agent
        self._block_size = block_size
        self._stats = stats
        self._jobs: dict[str, _Job] = {}
        self._has_ended = threading.Event()
        self._failures: dict[str, str] = {}
        self._known: dict[Address, tuple[str, list[AgentMetadata]]] = {}

    # In the model's thread

    def start(self, pull: RecvRequest) -> None:
        job = _Job(pull, self._regions.ops.pages.mark(), is_unwanted=pull.prefiller == ENDED)
        self._jobs[pull.request_id] = job
        threading.Thread(target=self._run, args=(job,), name="kv-pull", daemon=True).start()

    def rest(self) -> None:
        """Sleep briefly, or until a transfer ends. An idle vLLM engine polls every millisecond,
        which would take CPU time from the transfers."""
        self._has_ended.wait(_REST_SECONDS)
        self._has_ended.clear()

    def results(self, ended_requests: Collection[str]) -> KVConnectorTransferResults:
        results = KVConnectorTransferResults()
        for name, job in [*self._jobs.items()]:
            job.is_unwanted |= name in ended_requests
            if (has_succeeded := job.has_succeeded) is None:
                continue
            del self._jobs[name]
            results.finished_recving.add(name)
            if has_succeeded:
                self._interleave(job)
            else:
                results.failed_recving.add(name)
                self._failures[name] = job.failure
        if self._transport.fault:  # checked last: a fault is set before its job ends
            raise RuntimeError(
                "The transport cannot recover from a failed KV transfer: "
                f"{self._transport.fault}. Restart this server."
            )
        return results

    def take_failures(self) -> FailedRecvs | None:
        """Return and clear the reasons for the failures that `results` has reported."""
        reasons, self._failures = self._failures, {}
        return FailedRecvs(reasons) if reasons else None

    def _interleave(self, job: _Job) -> None:
        """Restore the row layout of blocks in which each worker's heads arrived as one range."""
        for name, shares in job.shares.items():
            layer = self._regions.layers[name]
            if len(shares) == 1 or (rows := layer.parts[0].rows) == 1:
                continue
            ids = [block for _, block in self._places(job.pull, layer.group)]
            blocks = self._regions.ops.to_device(ids, torch.int64)
            for tensor in self._regions.tensors[name]:
                flat = tensor.flatten(1)
                sizes = [share.heads * flat.shape[1] // layer.heads for share in shares]
                ranges = flat.index_select(0, blocks).split(sizes, 1)
                joined = torch.cat([part.reshape(len(ids), rows, -1) for part in ranges], 2)
                flat.index_copy_(0, blocks, joined.flatten(1))

    def _places(self, pull: RecvRequest, group: int) -> list[tuple[int, int]]:
        """Return (index in the request, block id) for each block to fill. Blocks that precede a
        sliding window have id 0 and are skipped."""
        first, end = pull.first_token // self._block_size, self._block_count(pull)
        return [(at, block) for at in range(first, end) if (block := pull.blocks[group][at])]

    def _block_count(self, pull: RecvRequest) -> int:
        return cdiv(pull.prompt_tokens - 1, self._block_size)  # the last token is computed here

    # In other threads

    def _run(self, job: _Job) -> None:
        start = time.perf_counter()
        has_succeeded = False
        try:
            size = self._pull(job)
            self._stats.add(transfers=1, bytes=size, seconds=time.perf_counter() - start)
            has_succeeded = True
        except Exception as error:  # the scheduler must get a result, whatever the error
            job.failure = str(error)
            if not job.is_unwanted:
                log = logger.error if isinstance(error, TransferError) else logger.exception
                log("The KV transfer for %s has failed: %s.", job.pull.request_id, error)
                self._stats.add(failures=1)
        finally:
            job.has_succeeded = has_succeeded
            self._has_ended.set()

    def _pull(self, job: _Job) -> int:
        """Take the lease, read from the needed workers in parallel, and return the bytes read."""
        pull = job.pull
        regions = self._regions
        if isinstance(pull.prefiller, str):
            raise TransferError(pull.prefiller)
        with self._connect(pull.prefiller) as engine:
            attempt_id, agents = self._claim(engine, pull)
            choice = zlib.crc32(pull.claimant.encode()) + regions.rank  # replicas share the load
            job.shares = shares_of(self._agent, agents, choice)
            if job.shares.keys() != regions.layers.keys():
                logger.warning_once(
                    "The prefiller lacks this server's drafter, so fewer draft tokens will be "
                    "accepted. Give both servers the same --speculative-config."
                )
            by_worker = defaultdict[int, dict[str, Share]](dict)
            for name, shares in job.shares.items():
                for share in shares:
                    by_worker[share.worker][name] = share
            lock = threading.Lock()

            def check_lease(is_last: bool = False) -> None:
                if job.is_unwanted:
                    raise TransferError(ENDED)
                with lock:
                    engine.ask(Check(is_last), Ack)

            def follow(worker: int) -> int:
                regions.ops.pages.enter_thread()
                job.earlier_work.synchronize()
                agent = agents[worker]
                size = 0
                with self._connect(agent.address) as channel:
                    start = RemoteKVRegions(agent, channel, attempt_id)
                    for source, copies in self._ready_copies(pull, start, by_worker[worker]):
                        if copies:
                            self._transport.read(source, copies)
                            size += sum(map(self._bytes_of, copies))
                        if not copies or job.is_unwanted:
                            check_lease()
                return size

            # Its exit joins all threads.
            with ThreadPoolExecutor(max(1, len(by_worker))) as threads:
                size = sum(threads.map(follow, by_worker))
            check_lease(is_last=True)
        return size

    def _connect(self, peer: Address) -> Channel:
        options = self._regions.options
        return Channel.connect(peer, options.link_seconds, options.secrets)

    def _claim(self, engine: Channel, pull: RecvRequest) -> tuple[str, list[AgentMetadata]]:
        known, agents = self._known.get(engine.peer, ("", []))
        claim = LeaseRequest(
            transfer_id=pull.transfer_id,
            prompt=pull.prompt,
            claimant=pull.claimant,
            rank=self._regions.rank,
            ranks=self._regions.options.ranks,
            known_engine=known,
            origin=pull.origin,
        )
        grant = engine.ask(claim, LeaseGrant)
        if grant.agents is None:
            return grant.attempt_id, agents
        if len(self._known) >= _MOST_PREFILLERS:
            self._known.clear()
        self._known[engine.peer] = grant.engine, grant.agents
        return grant.attempt_id, grant.agents

    def _ready_copies(
        self, pull: RecvRequest, source: RemoteKVRegions, shares: dict[str, Share]
    ) -> Iterator[tuple[RemoteKVRegions, list[Copy]]]:
        """Yield the copies that have become possible, until every layer is complete. The list is
        empty when a poll times out without progress."""
        groups = {self._regions.layers[name].group for name in shares}
        places = {group: self._places(pull, group) for group in groups}
        seen = 0
        next_places = dict.fromkeys(shares, 0)
        while next_places:
            progress = source.channel.ask(Poll(source.attempt_id, seen), Progress)
            seen = progress.seen
            copies = []
            for name in [name for name in progress.tokens if name in next_places]:
                first = next_places.pop(name)
                end = self._block_count(pull)
                if progress.tokens[name] < pull.prompt_tokens:
                    next_places[name] = end = progress.tokens[name] // self._block_size
                table = progress.blocks[source.agent.layers[name].group]
                share = shares[name]
                ours = places[self._regions.layers[name].group]
                if pairs := sorted((table[at], block) for at, block in ours if first <= at < end):
                    sources, targets = map(list, zip(*pairs, strict=True))
                    if not sources[0]:
                        raise TransferError(
                            f"the prefiller's sliding window in {name} is shorter than ours"
                        )
                    wanted = Slice(name, share.their_first_head, share.heads, sources)
                    copies.append(Copy(wanted, share.our_first_head, targets))
            agent = msgspec.structs.replace(source.agent, endpoint=progress.endpoint)
            yield RemoteKVRegions(agent, source.channel, source.attempt_id), copies

    def _bytes_of(self, copy: Copy) -> int:
        parts = self._regions.layers[copy.source.layer].parts
        return len(copy.blocks) * copy.source.heads * sum(p.rows * p.head_bytes for p in parts)
