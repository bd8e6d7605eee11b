"""The servers of one role: which of them answer, and which is to be called next."""

import asyncio
import errno
import logging
from collections import Counter, deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any, TypeVar

from aiohttp import ClientConnectorError, ClientError, ClientResponse, ClientSession, web

from vllm_cann.transfer.messages import Address
from vllm_cann.transfer.proxy.metrics import Metrics
from vllm_cann.transfer.proxy.options import Options
from vllm_cann.transfer.proxy.replies import copy_of

logger = logging.getLogger(__name__)

T = TypeVar("T")


class Failure(Exception):
    """A call has failed that another instance might serve."""

    def __init__(self, reason: str, answer: web.Response | None = None, was_sent: bool = True):
        super().__init__(reason)
        self.answer, self.was_sent = answer, was_sent


class Instance:
    def __init__(self, role: str, address: Address, session: ClientSession) -> None:
        self.address, self._session = address, session
        self.name = f"the {role} server at {address}"
        self.is_up = False
        self.is_silent = False  # so that a call would not fail at once, but take a time-out
        self.load = self.last_chosen = 0
        self.calls: set[asyncio.Timeout] = set()
        # Of a prefiller: one address for each engine, and tickets to give up with its next request.
        self.side_channels: set[Address] = set()
        self.unreleased = deque[str](maxlen=1024)

    @contextmanager
    def bearing(self, cost: int) -> Iterator[None]:
        self.load += cost
        try:
            yield
        finally:
            self.load -= cost

    @asynccontextmanager
    async def call(
        self, method: str, route: str, seconds: float | None = None, **options: Any
    ) -> AsyncIterator[ClientResponse]:
        """A 5xx is a `Failure`, and so is a connection that breaks within the block."""
        url, limit = f"http://{self.address}{route}", asyncio.timeout(seconds)
        self.calls.add(limit)
        try:
            async with (
                limit,
                self._session.request(method, url, allow_redirects=False, **options) as reply,
            ):
                if reply.status >= 500:
                    raise Failure(f"{self.name} answers {reply.status}", await copy_of(reply))
                yield reply
        except (ClientError, TimeoutError) as error:
            never_met = isinstance(error, ClientConnectorError)
            if isinstance(error, TimeoutError):
                reason, self.is_silent = f"{self.name} has not answered in time", True
            elif isinstance(error, ClientConnectorError):
                reason = f"{self.name} cannot be reached"
                self.is_silent = error.errno != errno.ECONNREFUSED
            else:
                reason = f"{self.name} has broken the connection"
            self._note_down(reason)
            raise Failure(reason, was_sent=not never_met) from None
        finally:
            self.calls.remove(limit)

    async def check(self, seconds: float) -> None:
        loop = asyncio.get_running_loop()
        deadline = loop.time() + seconds
        try:
            async with self.call("GET", "/health", seconds) as reply:
                await reply.read()
        except Failure as failure:
            self._note_down(str(failure))
            if loop.time() > deadline - 0.01:  # it is frozen or cut off, so its calls will not end
                for limit in self.calls:
                    if not limit.expired():
                        limit.reschedule(loop.time())
        else:
            if not self.is_up:
                logger.info("Using %s.", self.name)
            self.is_up, self.is_silent = True, False

    def _note_down(self, reason: str) -> None:
        if self.is_up:
            logger.warning("An instance is avoided until it answers again: %s.", reason)
        self.is_up = False


class Pool:
    def __init__(self, role: str, options: Options, session: ClientSession, metrics: Metrics):
        self.role, self._options, self._session, self._metrics = role, options, session, metrics
        self.instances: dict[Address, Instance] = {}
        self._watchers: dict[Address, asyncio.Task[None]] = {}  # of those that wait to join too
        self._turn = 0

    def candidates(self) -> list[Instance]:
        """One that is down is a last resort: it may be back since it was checked."""
        return [instance for instance in self.instances.values() if not instance.is_silent]

    async def attempt(self, call: Callable[[Instance], Awaitable[T]]) -> T:
        """With the least loaded instance, and after a `Failure` with another if there is one."""
        tried, last = Counter[Instance](), Failure(f"no {self.role} server answers")
        for number in range(self._options.max_retries):
            if number:
                await asyncio.sleep(self._options.retry_delay * 2 ** min(number - 1, 10))
            if not (candidates := self.candidates()):
                break
            chosen = min(candidates, key=lambda i: (not i.is_up, tried[i], i.load, i.last_chosen))
            if tried[chosen] and not chosen.is_up:
                chosen = min(candidates, key=lambda i: tried[i])
            chosen.last_chosen = self._turn = self._turn + 1
            tried[chosen] += 1
            if number:
                self._metrics.retries.labels(self.role).inc()
            try:
                return await call(chosen)
            except Failure as failure:
                self._metrics.failures.labels(self.role).inc()
                last = failure
        raise last

    def start(self, addresses: list[Address]) -> None:
        """These belong to it even if they do not answer yet."""
        for address in dict.fromkeys(addresses):
            self.instances[address] = instance = Instance(self.role, address, self._session)
            self._watchers[address] = asyncio.create_task(self._watch(instance))

    async def add(self, address: Address, headers: dict[str, str]) -> bool:
        """Whether it has joined. If not, it is tried for a while."""
        if address not in self._watchers:
            instance = Instance(self.role, address, self._session)
            first_try = asyncio.Event()
            self._watchers[address] = asyncio.create_task(self._admit(instance, headers, first_try))
            self._watchers[address].add_done_callback(lambda _: first_try.set())
            await first_try.wait()  # for as long as that call may take
        return address in self.instances

    def remove(self, address: Address) -> bool:
        """Its open calls go on."""
        if watcher := self._watchers.pop(address, None):
            watcher.cancel()
        self.instances.pop(address, None)
        return watcher is not None

    def close(self) -> None:
        for address in [*self._watchers]:
            self.remove(address)

    async def _admit(self, new: Instance, headers: dict[str, str], tried: asyncio.Event) -> None:
        options = self._options
        for number in range(1 + options.max_waiting_retries):
            try:
                await asyncio.sleep(options.waiting_retry_interval * bool(number))
                seconds = options.health_timeout
                async with new.call("GET", "/v1/models", seconds, headers=headers) as reply:
                    new.is_up = reply.status in (200, 401)  # the clients may have its key
            except Failure:
                continue
            finally:
                tried.set()
            if new.is_up:
                logger.info("Using %s.", new.name)
                self.instances[new.address], new.is_silent = new, False
                return await self._watch(new)
        logger.warning("The /v1/models of %s does not answer. It has not been added.", new.name)
        del self._watchers[new.address]
        return None

    async def _watch(self, instance: Instance) -> None:
        while True:
            await instance.check(self._options.health_timeout)
            await asyncio.sleep(self._options.health_interval)
