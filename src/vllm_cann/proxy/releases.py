"""Tells prefillers to free the blocks that no decoder will read."""

import asyncio
import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial

from vllm_cann.config.api_keys import Secrets
from vllm_cann.proxy.instances import Instance
from vllm_cann.transfer.protocol import Address, Release
from vllm_cann.transfer.wire import TransferError, tell

logger = logging.getLogger(__name__)

_LINK_SECONDS = 3
_DELAY_SECONDS = 1  # lets an interrupted request reach the engine, or be dropped


@dataclass(eq=False)
class Lease:
    """The proxy's record that a prefiller may be keeping blocks for a transfer."""

    prefiller: Instance
    transfer_id: str
    secrets: Secrets = field(repr=False)
    is_answered: bool = False
    side_channel: Address | None = None  # set if a single engine has all the blocks


class Releases:
    """Sends `Release` messages in the background. One that cannot be delivered goes with the
    prefiller's next request, as `aborted_request`."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(32)  # not the loop's executor, which DNS lookups need
        self._tasks: set[asyncio.Task[None]] = set()

    def send(self, lease: Lease) -> None:
        """Release a lease. This has no effect if a decoder has already claimed it."""
        task = asyncio.create_task(self._send(lease))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def close(self) -> None:
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=_DELAY_SECONDS + _LINK_SECONDS)
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def _send(self, lease: Lease) -> None:
        prefiller = lease.prefiller
        loop = asyncio.get_running_loop()
        if not lease.is_answered:
            # The prefiller's side channel may be unknown.
            prefiller.unreleased.append(lease.transfer_id)
            await asyncio.sleep(_DELAY_SECONDS)
        for address in [lease.side_channel] if lease.side_channel else [*prefiller.side_channels]:
            try:
                send = partial(
                    tell, address, Release(lease.transfer_id), _LINK_SECONDS, lease.secrets
                )
                await loop.run_in_executor(self._threads, send)
            except TransferError as error:
                logger.debug(
                    "%s will be released with the next prefill: %s.", lease.transfer_id, error
                )
                prefiller.side_channels.discard(address)
                prefiller.unreleased.append(lease.transfer_id)
