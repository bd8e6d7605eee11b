"""A decoder's scheduler finds out where each request's cache is, and has its workers pull it.

Either the request names a prefiller, or the decoder goes first: it asks the proxy (the metaserver)
for a prefill, and the chosen prefiller announces itself. A preempted request takes the second way.
"""

import secrets
import threading
import time
from collections import OrderedDict
from dataclasses import dataclass, replace
from typing import Any, cast

from vllm.logger import init_logger
from vllm.utils.math_utils import cdiv
from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.core.kv_cache_utils import KVCacheBlock
from vllm.v1.request import Request

from vllm_cann.config.kv_transfer import TransferOptions
from vllm_cann.scheduler.connector_hooks import SupportsCacheKeys
from vllm_cann.transfer.metaserver import ask_for_prefill
from vllm_cann.transfer.metrics import Tally
from vllm_cann.transfer.params import (
    ENDED,
    ConnectorMetadata,
    KVTransferParams,
    RecvRequest,
    digest_of,
    offer_params,
    origin_of,
    public_id,
    ticket_of,
)
from vllm_cann.transfer.protocol import Address, Announcement, Release
from vllm_cann.transfer.wire import TransferError, tell

logger = init_logger("vllm.cann")

_MOST_ANNOUNCEMENTS = 4096


@dataclass
class _Want:
    wishes: KVTransferParams
    ticket: str
    settled_tokens: int = 0  # the request's length when it was last given blocks


@dataclass
class _Search:
    pull: RecvRequest
    deadline: float
    result: Address | str | None = None  # the proxy's answer, or why there is none


class ConsumerScheduler:
    def __init__(
        self,
        options: TransferOptions,
        engine: str,
        block_size: int,
        tally: Tally,
        keys: SupportsCacheKeys,
    ) -> None:
        self._keys = keys
        self._options, self._engine, self._tally = options, engine, tally
        self._block_size = block_size
        self._wants: dict[str, _Want] = {}
        self._searches: dict[str, _Search] = {}
        self._announced = OrderedDict[tuple[str, str], list[Address]]()
        self._lock = threading.Lock()

    def add(self, request: Request, wishes: KVTransferParams) -> None:
        if wishes.do_remote_prefill and (wishes.peer or wishes.metaserver):
            ticket = wishes.remote_request_id or ticket_of(public_id(request))
            self._wants[request.request_id] = _Want(wishes, ticket)

    def is_due(self, request: Request) -> bool:
        if (want := self._wants.get(request.request_id)) is None:
            return False
        if not want.settled_tokens:
            return True
        # The proxy is sent only tokens. Without progress between the times, it might never end.
        can_go_back = (
            self._options.returns_preempted and want.wishes.metaserver and not request.mm_features
        )
        return bool(can_go_back) and request.num_tokens > want.settled_tokens

    def start(self, request: Request, blocks: KVCacheBlocks, tokens: int, address: Address) -> None:
        """It has got its blocks, of which `tokens` are to be loaded."""
        if not self.is_due(request):
            return
        want, length = self._wants[request.request_id], request.num_tokens
        is_back, want.settled_tokens = bool(want.settled_tokens), length
        ticket, prompt = secrets.token_hex(16) if is_back else want.ticket, digest_of(request)
        peer = None if is_back else want.wishes.peer or self._take_announced(ticket, prompt)
        if not tokens:
            self._release(peer, Release(ticket, prompt))
            return
        origin, claimant = origin_of(request, self._keys), secrets.token_hex(16)
        names = request.request_id, ticket, prompt, origin, length, claimant
        first_token = length - 1 - tokens
        for ours, theirs in zip(blocks.blocks, want.wishes.remote_block_ids or (), strict=False):
            _order_alike(
                cast(list[KVCacheBlock], ours), theirs, cdiv(first_token, self._block_size)
            )
        pull = RecvRequest(*names, first_token, blocks.get_block_ids(), "")
        search = _Search(pull, time.monotonic() + self._options.hold_seconds, peer)
        self._searches[request.request_id] = search
        if peer is None:
            body = {"do_remote_decode": True, "do_remote_prefill": False}
            body |= offer_params(address, ticket, self._engine)
            tokens_so_far = {"token_ids": request.all_token_ids[:] * is_back}
            arguments = search, want.wishes.metaserver, body | tokens_so_far
            threading.Thread(target=self._ask_the_proxy, args=arguments, daemon=True).start()
            self._tally.add(handed_back=is_back)

    def plan(self, orders: ConnectorMetadata) -> None:
        for name, search in [*self._searches.items()]:
            found = search.result or self._take_announced(search.pull.ticket, search.pull.prompt)
            if not found and search.deadline < time.monotonic():
                found = f"no prefiller has come in {self._options.hold_seconds:g} s"
            if found:
                orders.pulls.append(replace(search.pull, prefiller=found))
                del self._searches[name]

    def finish(self, request: Request) -> None:
        if (want := self._wants.pop(request.request_id, None)) is None:
            return
        # vLLM keeps the blocks until the workers have answered for them.
        if (search := self._searches.get(request.request_id)) and search.result is None:
            search.result = ENDED
        if not want.settled_tokens:
            self._release(want.wishes.peer, Release(want.ticket))

    def _take_announced(self, ticket: str, prompt: str) -> Address | None:
        """Once each: the prefiller may not yet hold the next sample of the same prompt."""
        with self._lock:
            addresses = self._announced.get((ticket, prompt))
            return addresses.pop() if addresses else None

    def _release(self, peer: Address | None, message: Release) -> None:
        def send(peer: Address) -> None:
            try:
                tell(peer, message, self._options.link_seconds, self._options.secrets)
            except TransferError as error:
                logger.warning(
                    "The blocks of %s have not been released: %s.", message.ticket, error
                )

        if peer:
            threading.Thread(target=send, args=(peer,), daemon=True).start()

    # In other threads

    def note(self, news: Announcement) -> None:
        """It is kept, as other prompts and samples of the request may not have blocks yet."""
        with self._lock:
            self._announced.setdefault((news.ticket, news.prompt), []).append(news.address)
            while len(self._announced) > _MOST_ANNOUNCEMENTS:
                self._announced.popitem(last=False)

    def _ask_the_proxy(self, search: _Search, url: str, body: dict[str, Any]) -> None:
        """It answers after the prefill, which is of use only if no announcement has come."""
        search.result = ask_for_prefill(url, body, self._options)


def _order_alike(ours: list[KVCacheBlock], theirs: list[int], first: int) -> None:
    """Rearrange a request's empty blocks, so that neighbours there are neighbours here and travel
    as one run. vLLM frees blocks last first, so their order turns around with each use."""
    places = [at for at in range(first, min(len(ours), len(theirs))) if not ours[at].is_null]
    ascending = sorted((ours[at] for at in places), key=lambda block: block.block_id)
    for at, block in zip(sorted(places, key=theirs.__getitem__), ascending, strict=True):
        ours[at] = block
