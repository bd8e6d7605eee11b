"""The prefiller's scheduler side: keeps a prompt's blocks until a decoder has read them.

The blocks are kept by a lease. A lease has its own references to them, so vLLM may free the request
at any time. Side-channel threads only mark a lease as over; the scheduler's thread frees its
blocks.
"""

import secrets
import threading
import time
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from vllm.logger import init_logger
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import KVCacheBlock
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request, RequestStatus

from vllm_cann.config.kv_transfer import TransferOptions
from vllm_cann.scheduler.connector_hooks import SupportsCacheKeys
from vllm_cann.transfer.metrics import TransferStatsRecorder
from vllm_cann.transfer.params import (
    ConnectorMetadata,
    KVTransferParams,
    PrefillChunk,
    digest_of,
    mismatch_of,
    origin_of,
    public_id,
    remote_params,
    transfer_id_of,
)
from vllm_cann.transfer.protocol import (
    Ack,
    Address,
    AgentMetadata,
    Announcement,
    Check,
    LeaseGrant,
    LeaseRequest,
    Origin,
)
from vllm_cann.transfer.wire import Channel, TransferError, tell

logger = init_logger("vllm.cann")

_STALL_SECONDS = 2


@dataclass(eq=False)
class _Lease:
    """The blocks of one prompt, and the state of the decoder that reads them."""

    transfer_id: str
    prompt: str  # a digest of the tokens
    is_awaited: bool  # a decoder has already allocated blocks for this prompt
    origin: Origin | None = None  # set when the request is scheduled, possibly after the claim
    expiry: float = float("inf")  # infinite until the request finishes or is claimed
    attempt_id: str = field(default_factory=secrets.token_hex)
    blocks: list[KVCacheBlock] = field(default_factory=list)
    block_ids: list[list[int]] = field(default_factory=list)  # by KV cache group
    is_complete: bool = False  # the prompt's last chunk has been scheduled
    is_over: bool = False
    claimant: str | None = None
    reading: set[int] = field(default_factory=set)  # the decoder's ranks that are still reading
    finished: set[int] = field(default_factory=set)


class ProducerScheduler:
    """The table of a prefiller's leases, which also answers decoders' claims on them."""

    def __init__(
        self,
        options: TransferOptions,
        cache: KVCacheManager,
        engine: str,
        stats: TransferStatsRecorder,
        keys: SupportsCacheKeys,
    ) -> None:
        self._keys = keys
        self._options = options
        self._cache = cache
        self._engine = engine
        self._stats = stats
        self.agents: list[AgentMetadata] = []
        self._lock = threading.Lock()
        self._leases: list[_Lease] = []
        self._running: dict[str, tuple[Request, _Lease]] = {}
        self._ended_attempts: list[str] = []  # not yet sent to the workers
        self._stalled_since: float | None = None

    def __len__(self) -> int:
        return len(self._leases)

    # In the scheduler's thread

    def add(self, request: Request, params: KVTransferParams, address: Address) -> None:
        for name in params.aborted_request or ():
            self.release(transfer_id_of(name), None)
        if not params.do_remote_decode:
            return
        transfer_id = params.remote_request_id or transfer_id_of(public_id(request))
        lease = _Lease(transfer_id, digest_of(request), is_awaited=params.peer is not None)
        self._running[request.request_id] = request, lease
        with self._lock:
            self._leases.append(lease)
        if params.peer:
            arguments = params.peer, Announcement(transfer_id, lease.prompt, address)
            threading.Thread(target=self._announce, args=arguments, daemon=True).start()

    def plan(self, step: SchedulerOutput, metadata: ConnectorMetadata) -> None:
        """Extend the leases by this step's chunks, and free those that are over or expired."""
        for name in self._running.keys() & (step.preempted_req_ids or ()):
            if not (lease := self._running[name][1]).is_complete:
                self._start_again(lease)
        for name in self._running.keys() & step.num_scheduled_tokens.keys():
            request, lease = self._running[name]
            if not (lease.is_complete or lease.is_over):
                tokens = request.num_computed_tokens + step.num_scheduled_tokens[name]
                metadata.chunks.append(self._advance(request, lease, tokens))
        now = time.monotonic()
        with self._lock:
            ended = [lease for lease in self._leases if lease.is_over or lease.expiry < now]
            for lease in ended:
                if not lease.is_over:
                    logger.warning(
                        "No decoder read transfer %s in time. Freed its blocks.", lease.transfer_id
                    )
                    self._stats.add(expired=1)
                lease.is_over = True
                self._leases.remove(lease)
                self._keep(lease, [])
                self._ended_attempts.append(lease.attempt_id)
        metadata.ended_attempts, self._ended_attempts = self._ended_attempts, []

    def invalidate(self, request: Request) -> None:
        """Restart the request's lease, because its blocks no longer match its origin."""
        if request.request_id in self._running:
            self._start_again(self._running[request.request_id][1])

    def make_room(self, is_idle: bool) -> None:
        """Break a deadlock by ending the newest unread lease.

        Unread leases can fill the cache while their reader waits for a prompt that needs room. That
        prompt may belong to the same HTTP request, or may occupy the decoder's free blocks.
        """
        with self._lock:
            unread = [h for h in self._leases if h.is_complete and not (h.claimant or h.is_over)]
            transfer_ids = {lease.transfer_id for lease in unread}
            waiting = (h for _, h in self._running.values() if not (h.is_complete or h.is_over))
            if not (unread and any(h.is_awaited or h.transfer_id in transfer_ids for h in waiting)):
                self._stalled_since = None
            elif is_idle:
                self._stalled_since = self._stalled_since or time.monotonic()
                if time.monotonic() > self._stalled_since + _STALL_SECONDS:
                    logger.warning(
                        "The KV cache is full. Freed the unread blocks of transfer %s, so "
                        "its decoder cannot load them.",
                        unread[-1].transfer_id,
                    )
                    unread[-1].is_over = True
                    self._stats.add(expired=1)

    def finish(self, request: Request, address: Address) -> dict[str, Any] | None:
        """Start the lease's timeout, and return the `kv_transfer_params` for the decoder."""
        if request.request_id not in self._running:
            return None
        _, lease = self._running.pop(request.request_id)
        has_failed = request.status in (
            RequestStatus.FINISHED_ABORTED,
            RequestStatus.FINISHED_ERROR,
        )
        with self._lock:
            if has_failed or not lease.is_complete:
                lease.is_over = True
                return None
            lease.expiry = min(lease.expiry, time.monotonic() + self._options.lease_seconds)
        flags = {"do_remote_prefill": True, "do_remote_decode": False}
        return (
            flags
            | {"remote_block_ids": lease.block_ids}
            | remote_params(address, lease.transfer_id, self._engine)
        )

    def _advance(self, request: Request, lease: _Lease, tokens: int) -> PrefillChunk:
        groups = self._cache.get_blocks(request.request_id).blocks
        # Drops blocks that left a sliding window.
        self._keep(lease, [*chain.from_iterable(groups)])
        lease.origin = lease.origin or origin_of(request, self._keys)
        lease.is_complete = tokens >= request.num_prompt_tokens
        blocks = lease.block_ids = [[block.block_id for block in group] for group in groups]
        tokens = min(tokens, request.num_prompt_tokens)
        return PrefillChunk(request.request_id, lease.attempt_id, tokens, blocks, lease.is_awaited)

    def _start_again(self, lease: _Lease) -> None:
        with self._lock:
            # Its reader has read blocks that are freed here.
            lease.is_over |= lease.claimant is not None
            self._ended_attempts.append(lease.attempt_id)
            lease.attempt_id = secrets.token_hex()
            lease.origin = None
            lease.is_complete = False
            self._keep(lease, [])

    def _keep(self, lease: _Lease, blocks: list[KVCacheBlock]) -> None:
        self._cache.block_pool.touch(blocks)
        self._cache.block_pool.free_blocks(reversed(lease.blocks))
        lease.blocks = blocks

    # In other threads

    def _announce(self, decoder: Address, announcement: Announcement) -> None:
        try:
            tell(decoder, announcement, self._options.link_seconds, self._options.secrets)
        except TransferError as error:
            logger.warning(
                "Could not announce transfer %s to its decoder: %s.",
                announcement.transfer_id,
                error,
            )

    def release(self, transfer_id: str, prompt: str | None) -> None:
        """End one unclaimed lease on `prompt`, or all of the transfer's if it is None."""
        with self._lock:
            leases = self._find(transfer_id, prompt, claimant=None)
            for lease in leases[: 1 if prompt else None]:
                lease.is_over = True

    def serve(self, claim: LeaseRequest, channel: Channel) -> None:
        """Serve a decoder worker's claim until its last check. An early disconnect ends the
        lease."""
        lease, attempt_id = self._join(claim)
        try:
            agents = None if claim.known_engine == self._engine else self.agents
            channel.send(LeaseGrant(attempt_id, self._engine, agents))
            channel.set_read_timeout(self._options.lease_seconds)
            while not self._check(lease, claim, channel.receive(Check)):
                channel.send(Ack())
        except BaseException:
            lease.is_over = True
            raise
        channel.send(Ack())

    def _join(self, claim: LeaseRequest) -> tuple[_Lease, str]:
        with self._lock:
            leases = self._find(claim.transfer_id, claim.prompt, claim.claimant)
            if not (leases := leases or self._find(claim.transfer_id, claim.prompt, None)):
                raise TransferError(
                    "it holds no such prompt: the blocks have expired or been read, or the two "
                    "servers tokenized the request differently"
                )
            if claim.rank in (lease := leases[0]).reading | lease.finished:
                raise TransferError("this rank has already claimed the prompt")
            _require_same_origin(lease, claim)
            lease.claimant = claim.claimant
            self._stalled_since = None
            lease.reading.add(claim.rank)
            lease.expiry = time.monotonic() + self._options.lease_seconds
            return lease, lease.attempt_id

    def _check(self, lease: _Lease, claim: LeaseRequest, check: Check) -> bool:
        """Refuse if the lease has ended. Returns whether this was the rank's last check."""
        with self._lock:
            if lease.is_over:
                raise TransferError("it has freed the blocks")
            _require_same_origin(lease, claim)
            if check.is_last:
                lease.reading.remove(claim.rank)
                lease.finished.add(claim.rank)
                lease.is_over = len(lease.finished) >= claim.ranks
                if not lease.reading:  # the other ranks started at the same time, so they are due
                    lease.expiry = min(lease.expiry, time.monotonic() + self._options.link_seconds)
        return check.is_last

    def _find(self, transfer_id: str, prompt: str | None, claimant: str | None) -> list[_Lease]:
        return [
            lease
            for lease in self._leases
            if (lease.transfer_id, lease.claimant, lease.is_over) == (transfer_id, claimant, False)
            and prompt in (None, lease.prompt)
        ]


def _require_same_origin(lease: _Lease, claim: LeaseRequest) -> None:
    if lease.origin and (mismatch := mismatch_of(lease.origin, claim.origin)):
        lease.is_over = True
        raise TransferError(mismatch)
