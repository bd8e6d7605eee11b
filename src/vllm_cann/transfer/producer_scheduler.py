"""A prefiller's scheduler keeps a prompt's blocks until a decoder has read them.

A hold has references of its own to the blocks, so it does not matter when vLLM frees the request's.
The side channel's threads only mark a hold as over; the scheduler's thread then frees it.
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
from vllm_cann.transfer.metrics import Tally
from vllm_cann.transfer.params import (
    ConnectorMetadata,
    KVTransferParams,
    PrefillChunk,
    digest_of,
    mismatch_of,
    offer_params,
    origin_of,
    public_id,
    ticket_of,
)
from vllm_cann.transfer.protocol import (
    Address,
    AgentMetadata,
    Announcement,
    Check,
    Claim,
    Offer,
    Origin,
    Yes,
)
from vllm_cann.transfer.wire import Channel, TransferError, tell

logger = init_logger("vllm.cann")

_STALL_SECONDS = 2


@dataclass(eq=False)
class _Hold:
    ticket: str
    prompt: str
    is_awaited: bool
    origin: Origin | None = None  # once it is scheduled, which may be after its claim
    expiry: float = float("inf")  # while its request runs unclaimed
    feed: str = field(default_factory=secrets.token_hex)
    blocks: list[KVCacheBlock] = field(default_factory=list)
    block_ids: list[list[int]] = field(default_factory=list)  # by group
    is_whole: bool = False
    is_over: bool = False
    claimant: str | None = None
    reading: set[int] = field(default_factory=set)  # the claimant's ranks
    finished: set[int] = field(default_factory=set)


class ProducerScheduler:
    def __init__(
        self,
        options: TransferOptions,
        cache: KVCacheManager,
        engine: str,
        tally: Tally,
        keys: SupportsCacheKeys,
    ) -> None:
        self._keys = keys
        self._options, self._cache, self._engine, self._tally = options, cache, engine, tally
        self.cards: list[AgentMetadata] = []
        self._lock = threading.Lock()
        self._holds: list[_Hold] = []
        self._running: dict[str, tuple[Request, _Hold]] = {}
        self._ended_feeds: list[str] = []  # of which the workers have not heard yet
        self._stalled_since: float | None = None

    def __len__(self) -> int:
        return len(self._holds)

    # In the scheduler's thread

    def add(self, request: Request, wishes: KVTransferParams, address: Address) -> None:
        for name in wishes.aborted_request or ():
            self.release(ticket_of(name), None)
        if not wishes.do_remote_decode:
            return
        ticket = wishes.remote_request_id or ticket_of(public_id(request))
        hold = _Hold(ticket, digest_of(request), is_awaited=wishes.peer is not None)
        self._running[request.request_id] = request, hold
        with self._lock:
            self._holds.append(hold)
        if wishes.peer:
            arguments = wishes.peer, Announcement(ticket, hold.prompt, address)
            threading.Thread(target=self._announce, args=arguments, daemon=True).start()

    def plan(self, step: SchedulerOutput, orders: ConnectorMetadata) -> None:
        for name in self._running.keys() & (step.preempted_req_ids or ()):
            if not (hold := self._running[name][1]).is_whole:
                self._start_again(hold)
        for name in self._running.keys() & step.num_scheduled_tokens.keys():
            request, hold = self._running[name]
            if not (hold.is_whole or hold.is_over):
                tokens = request.num_computed_tokens + step.num_scheduled_tokens[name]
                orders.chunks.append(self._advance(request, hold, tokens))
        now = time.monotonic()
        with self._lock:
            ended = [hold for hold in self._holds if hold.is_over or hold.expiry < now]
            for hold in ended:
                if not hold.is_over:
                    logger.warning("Nobody has read the blocks of %s in time.", hold.ticket)
                    self._tally.add(expired=1)
                hold.is_over = True
                self._holds.remove(hold)
                self._keep(hold, [])
                self._ended_feeds.append(hold.feed)
        orders.ended_feeds, self._ended_feeds = self._ended_feeds, []

    def invalidate(self, request: Request) -> None:
        """Its blocks are not what its origin says."""
        if request.request_id in self._running:
            self._start_again(self._running[request.request_id][1])

    def make_room(self, is_idle: bool) -> None:
        """Holds may fill the cache while they wait for a prompt that needs room: another of their
        own request, or one for which a decoder keeps the blocks that they are to be read into."""
        with self._lock:
            unread = [h for h in self._holds if h.is_whole and not (h.claimant or h.is_over)]
            tickets = {hold.ticket for hold in unread}
            waiting = (h for _, h in self._running.values() if not (h.is_whole or h.is_over))
            if not (unread and any(h.is_awaited or h.ticket in tickets for h in waiting)):
                self._stalled_since = None
            elif is_idle:
                self._stalled_since = self._stalled_since or time.monotonic()
                if time.monotonic() > self._stalled_since + _STALL_SECONDS:
                    logger.warning("The cache is full, so %s is given up.", unread[-1].ticket)
                    unread[-1].is_over = True
                    self._tally.add(expired=1)

    def finish(self, request: Request, address: Address) -> dict[str, Any] | None:
        """Returns what a decoder needs to claim it."""
        if request.request_id not in self._running:
            return None
        _, hold = self._running.pop(request.request_id)
        has_failed = request.status in (
            RequestStatus.FINISHED_ABORTED,
            RequestStatus.FINISHED_ERROR,
        )
        with self._lock:
            if has_failed or not hold.is_whole:
                hold.is_over = True
                return None
            hold.expiry = min(hold.expiry, time.monotonic() + self._options.hold_seconds)
        flags = {"do_remote_prefill": True, "do_remote_decode": False}
        return (
            flags
            | {"remote_block_ids": hold.block_ids}
            | offer_params(address, hold.ticket, self._engine)
        )

    def _advance(self, request: Request, hold: _Hold, tokens: int) -> PrefillChunk:
        groups = self._cache.get_blocks(request.request_id).blocks
        self._keep(hold, [*chain.from_iterable(groups)])  # a window's earlier blocks go here
        hold.origin = hold.origin or origin_of(request, self._keys)
        hold.is_whole = tokens >= request.num_prompt_tokens
        blocks = hold.block_ids = [[block.block_id for block in group] for group in groups]
        tokens = min(tokens, request.num_prompt_tokens)
        return PrefillChunk(request.request_id, hold.feed, tokens, blocks, hold.is_awaited)

    def _start_again(self, hold: _Hold) -> None:
        with self._lock:
            hold.is_over |= hold.claimant is not None  # it has read blocks that are now given up
            self._ended_feeds.append(hold.feed)
            hold.feed = secrets.token_hex()
            hold.origin = None
            hold.is_whole = False
            self._keep(hold, [])

    def _keep(self, hold: _Hold, blocks: list[KVCacheBlock]) -> None:
        self._cache.block_pool.touch(blocks)
        self._cache.block_pool.free_blocks(reversed(hold.blocks))
        hold.blocks = blocks

    # In other threads

    def _announce(self, decoder: Address, news: Announcement) -> None:
        try:
            tell(decoder, news, self._options.link_seconds, self._options.secrets)
        except TransferError as error:
            logger.warning("The decoder of %s has not been told: %s.", news.ticket, error)

    def release(self, ticket: str, prompt: str | None) -> None:
        with self._lock:
            holds = self._with(ticket, prompt, claimant=None)
            for hold in holds[: 1 if prompt else None]:
                hold.is_over = True

    def serve(self, claim: Claim, channel: Channel) -> None:
        """Until the decoder's worker has finished. If it goes before that, the hold is over."""
        hold, feed = self._join(claim)
        try:
            cards = None if claim.known_engine == self._engine else self.cards
            channel.send(Offer(feed, self._engine, cards))
            channel.be_patient(self._options.hold_seconds)
            while not self._check(hold, claim, channel.receive(Check)):
                channel.send(Yes())
        except BaseException:
            hold.is_over = True
            raise
        channel.send(Yes())

    def _join(self, claim: Claim) -> tuple[_Hold, str]:
        with self._lock:
            holds = self._with(claim.ticket, claim.prompt, claim.claimant)
            if not (holds := holds or self._with(claim.ticket, claim.prompt, None)):
                raise TransferError(
                    "it holds no such prompt: the blocks have expired or been read, or the two "
                    "servers made different tokens of the request"
                )
            if claim.rank in (hold := holds[0]).reading | hold.finished:
                raise TransferError("this claim has been made already")
            _require_same_origin(hold, claim)
            hold.claimant, self._stalled_since = claim.claimant, None
            hold.reading.add(claim.rank)
            hold.expiry = time.monotonic() + self._options.hold_seconds
            return hold, hold.feed

    def _check(self, hold: _Hold, claim: Claim, check: Check) -> bool:
        with self._lock:
            if hold.is_over:
                raise TransferError("it has given the blocks up")
            _require_same_origin(hold, claim)
            if check.is_last:
                hold.reading.remove(claim.rank)
                hold.finished.add(claim.rank)
                hold.is_over = len(hold.finished) >= claim.ranks
                if not hold.reading:  # the other ranks got their orders at the same time
                    hold.expiry = min(hold.expiry, time.monotonic() + self._options.link_seconds)
        return check.is_last

    def _with(self, ticket: str, prompt: str | None, claimant: str | None) -> list[_Hold]:
        return [
            hold
            for hold in self._holds
            if (hold.ticket, hold.claimant, hold.is_over) == (ticket, claimant, False)
            and prompt in (None, hold.prompt)
        ]


def _require_same_origin(hold: _Hold, claim: Claim) -> None:
    if hold.origin and (mismatch := mismatch_of(hold.origin, claim.origin)):
        hold.is_over = True
        raise TransferError(mismatch)
