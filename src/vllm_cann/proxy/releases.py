"""Telling prefillers that nobody will come for what they may still hold."""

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
_SETTLING_SECONDS = 1  # for a request that was cut short to reach the engine, or be dropped


@dataclass(eq=False)
class Lease:
    prefiller: Instance
    ticket: str
    secrets: Secrets = field(repr=False)
    is_answered: bool = False
    side_channel: Address | None = None  # if one engine has all of it


class Releases:
    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(32)  # the loop's own would hold up name look-ups
        self._tasks: set[asyncio.Task[None]] = set()

    def send(self, hold: Lease) -> None:
        """It does no harm to a hold that has been claimed."""
        task = asyncio.create_task(self._send(hold))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def close(self) -> None:
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=_SETTLING_SECONDS + _LINK_SECONDS)
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def _send(self, hold: Lease) -> None:
        prefiller, loop = hold.prefiller, asyncio.get_running_loop()
        if not hold.is_answered:
            prefiller.unreleased.append(hold.ticket)  # its side channel may not be known
            await asyncio.sleep(_SETTLING_SECONDS)
        for address in [hold.side_channel] if hold.side_channel else [*prefiller.side_channels]:
            try:
                send = partial(tell, address, Release(hold.ticket), _LINK_SECONDS, hold.secrets)
                await loop.run_in_executor(self._threads, send)
            except TransferError as error:
                logger.debug("%s will be released with the next prefill: %s.", hold.ticket, error)
                prefiller.side_channels.discard(address)
                prefiller.unreleased.append(hold.ticket)
