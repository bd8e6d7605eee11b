"""The decoder's scheduler side: finds each request's prefiller and tells the workers to pull.

A request may name its prefiller in `kv_transfer_params`. Otherwise the decoder asks the proxy (the
metaserver) for a prefill, and the prefiller that the proxy chooses announces itself. A preempted
request always goes through the proxy.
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
from vllm_cann.transfer.metrics import TransferStatsRecorder
from vllm_cann.transfer.params import (
    ENDED,
    ConnectorMetadata,
    KVTransferParams,
    RecvRequest,
    digest_of,
    origin_of,
    public_id,
    remote_params,
    transfer_id_of,
)
from vllm_cann.transfer.protocol import Address, Announcement, Release
from vllm_cann.transfer.wire import TransferError, tell

logger = init_logger("vllm.cann")

_MOST_ANNOUNCEMENTS = 4096


@dataclass
class _RemotePrefill:
    """A request whose prompt is computed on a prefiller."""

    params: KVTransferParams
    transfer_id: str
    allocated_tokens: int = 0  # the request's length when it was last given blocks


@dataclass
class _Lookup:
    """A request that has its blocks and waits to learn the address of its prefiller."""

    pull: RecvRequest
    deadline: float
    result: Address | str | None = None  # the prefiller's address, or why there is none


class ConsumerScheduler:
    """The scheduler-side state of the requests whose KV cache comes from a prefiller."""

    def __init__(
        self,
        options: TransferOptions,
        engine: str,
        block_size: int,
        stats: TransferStatsRecorder,
        keys: SupportsCacheKeys,
    ) -> None:
        self._keys = keys
        self._options = options
        self._engine = engine
        self._stats = stats
        self._block_size = block_size
        self._prefills: dict[str, _RemotePrefill] = {}
        self._lookups: dict[str, _Lookup] = {}
        self._announced = OrderedDict[tuple[str, str], list[Address]]()
        self._lock = threading.Lock()

    def add(self, request: Request, params: KVTransferParams) -> None:
        if params.do_remote_prefill and (params.peer or params.metaserver):
            transfer_id = params.remote_request_id or transfer_id_of(public_id(request))
            self._prefills[request.request_id] = _RemotePrefill(params, transfer_id)

    def is_due(self, request: Request) -> bool:
        """Whether the request is to load its KV cache from a prefiller when it next gets blocks."""
        if (prefill := self._prefills.get(request.request_id)) is None:
            return False
        if not prefill.allocated_tokens:
            return True
        # A preempted request goes back to the proxy as token ids, which cannot carry images. It
        # must have grown since its last transfer, or it could go back forever.
        can_go_back = (
            self._options.returns_preempted
            and prefill.params.metaserver
            and not request.mm_features
        )
        return bool(can_go_back) and request.num_tokens > prefill.allocated_tokens

    def start(self, request: Request, blocks: KVCacheBlocks, tokens: int, address: Address) -> None:
        """Prepare to load `tokens` tokens into the blocks that the request was just given."""
        if not self.is_due(request):
            return
        prefill = self._prefills[request.request_id]
        length = request.num_tokens
        was_preempted = bool(prefill.allocated_tokens)
        prefill.allocated_tokens = length
        transfer_id = secrets.token_hex(16) if was_preempted else prefill.transfer_id
        prompt = digest_of(request)
        peer = None
        if not was_preempted:
            peer = prefill.params.peer or self._take_announced(transfer_id, prompt)
        if not tokens:
            self._release(peer, Release(transfer_id, prompt))
            return
        origin = origin_of(request, self._keys)
        claimant = secrets.token_hex(16)
        first_token = length - 1 - tokens
        for ours, theirs in zip(blocks.blocks, prefill.params.remote_block_ids or (), strict=False):
            _order_alike(
                cast(list[KVCacheBlock], ours), theirs, cdiv(first_token, self._block_size)
            )
        pull = RecvRequest(
            request_id=request.request_id,
            transfer_id=transfer_id,
            prompt=prompt,
            origin=origin,
            prompt_tokens=length,
            claimant=claimant,
            first_token=first_token,
            blocks=blocks.get_block_ids(),
            prefiller="",
        )
        lookup = _Lookup(pull, time.monotonic() + self._options.lease_seconds, peer)
        self._lookups[request.request_id] = lookup
        if peer is None:
            body = {"do_remote_decode": True, "do_remote_prefill": False}
            body |= remote_params(address, transfer_id, self._engine)
            tokens_so_far = {"token_ids": request.all_token_ids[:] * was_preempted}
            arguments = lookup, prefill.params.metaserver, body | tokens_so_far
            threading.Thread(target=self._ask_the_proxy, args=arguments, daemon=True).start()
            self._stats.add(handed_back=was_preempted)

    def plan(self, metadata: ConnectorMetadata) -> None:
        """Hand the workers each request whose prefiller is now known, or whose wait has failed."""
        for name, lookup in [*self._lookups.items()]:
            found = lookup.result or self._take_announced(
                lookup.pull.transfer_id, lookup.pull.prompt
            )
            if not found and lookup.deadline < time.monotonic():
                found = (
                    f"no prefiller has announced itself within {self._options.lease_seconds:g} s"
                )
            if found:
                metadata.pulls.append(replace(lookup.pull, prefiller=found))
                del self._lookups[name]

    def finish(self, request: Request) -> None:
        if (prefill := self._prefills.pop(request.request_id, None)) is None:
            return
        # vLLM keeps the blocks until the workers report the transfer as finished or failed.
        if (lookup := self._lookups.get(request.request_id)) and lookup.result is None:
            lookup.result = ENDED
        if not prefill.allocated_tokens:
            self._release(prefill.params.peer, Release(prefill.transfer_id))

    def _take_announced(self, transfer_id: str, prompt: str) -> Address | None:
        """Consume one announcement. Each is used once, because the prefiller may not yet have a
        lease for the next sample of the same prompt."""
        with self._lock:
            addresses = self._announced.get((transfer_id, prompt))
            return addresses.pop() if addresses else None

    def _release(self, peer: Address | None, message: Release) -> None:
        def send(peer: Address) -> None:
            try:
                tell(peer, message, self._options.link_seconds, self._options.secrets)
            except TransferError as error:
                logger.warning("Could not release transfer %s: %s.", message.transfer_id, error)

        if peer:
            threading.Thread(target=send, args=(peer,), daemon=True).start()

    # In other threads

    def note(self, announcement: Announcement) -> None:
        """Store an announcement until its prompt or sample has been given blocks."""
        with self._lock:
            self._announced.setdefault((announcement.transfer_id, announcement.prompt), []).append(
                announcement.address
            )
            while len(self._announced) > _MOST_ANNOUNCEMENTS:
                self._announced.popitem(last=False)

    def _ask_the_proxy(self, lookup: _Lookup, url: str, body: dict[str, Any]) -> None:
        """Request a prefill. The proxy replies when the prefill is done, so its reply is used only
        if no announcement has arrived by then."""
        lookup.result = ask_for_prefill(url, body, self._options)


def _order_alike(ours: list[KVCacheBlock], theirs: list[int], first: int) -> None:
    """Reorder a request's empty blocks so that blocks adjacent on the prefiller are adjacent here
    and transfer as one run. vLLM frees blocks in reverse, so their order flips with each use."""
    places = [at for at in range(first, min(len(ours), len(theirs))) if not ours[at].is_null]
    ascending = sorted((ours[at] for at in places), key=lambda block: block.block_id)
    for at, block in zip(sorted(places, key=theirs.__getitem__), ascending, strict=True):
        ours[at] = block
