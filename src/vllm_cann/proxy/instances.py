"""The prefill or decode servers behind the proxy: health checks, load balancing and retries."""

import asyncio
import errno
import logging
import time
from collections import Counter, deque
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any, TypeVar

from aiohttp import (
    ClientConnectorError,
    ClientError,
    ClientResponse,
    ClientSession,
    SocketTimeoutError,
    web,
)

from vllm_cann.proxy.metrics import Metrics
from vllm_cann.proxy.options import Options
from vllm_cann.proxy.replies import copy_of
from vllm_cann.transfer.protocol import Address

logger = logging.getLogger(__name__)

T = TypeVar("T")


class Failure(Exception):
    """A failed call, which may be retried on another instance."""

    def __init__(self, reason: str, answer: web.Response | None = None, was_sent: bool = True):
        super().__init__(reason)
        self.answer = answer
        self.was_sent = was_sent


class TooSlow(Failure):
    """A call that exceeded --timeout. The instance is not marked as down and the call is not
    retried, because another instance would probably take as long."""


class Instance:
    """One vLLM server, with its health and its current load."""

    def __init__(self, role: str, address: Address, session: ClientSession) -> None:
        self.address = address
        self._session = session
        self.name = f"the {role} server at {address}"
        self.is_up = False
        self.is_silent = False  # a call would time out instead of failing at once
        self._last_heard = time.monotonic()
        self.load = self.last_chosen = 0
        self.calls: set[asyncio.Timeout] = set()
        # For a prefiller: each engine's side channel, and the transfer ids to release with its next
        # request.
        self.side_channels: set[Address] = set()
        self.unreleased = deque[str](maxlen=1024)

    @contextmanager
    def adding_load(self, cost: int) -> Iterator[None]:
        self.load += cost
        try:
            yield
        finally:
            self.load -= cost

    @asynccontextmanager
    async def call(
        self, method: str, route: str, seconds: float | None = None, **options: Any
    ) -> AsyncIterator[ClientResponse]:
        """Make an HTTP call. Raises `Failure` on a 5xx, or if the connection breaks in the
        block."""
        url = f"http://{self.address}{route}"
        limit = asyncio.timeout(seconds)
        self.calls.add(limit)
        try:
            async with (
                limit,
                self._session.request(method, url, allow_redirects=False, **options) as reply,
            ):
                self.is_silent = False
                if reply.status >= 500:
                    raise Failure(f"{self.name} answers {reply.status}", await copy_of(reply))
                yield reply
        except SocketTimeoutError:
            raise TooSlow(f"{self.name} has sent nothing within the proxy's --timeout") from None
        except (ClientError, TimeoutError) as error:
            never_met = isinstance(error, ClientConnectorError)
            if isinstance(error, TimeoutError):
                reason = f"{self.name} has not answered in time"
                self.is_silent = True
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
        """Poll /health, and abort the open calls of a server that has been silent for `seconds`."""
        try:
            async with self.call("GET", "/health", seconds) as reply:
                await reply.read()
        except Failure as failure:
            self._note_down(str(failure))
        else:
            if not self.is_up:
                logger.info("Using %s.", self.name)
            self.is_up = True
        if not self.is_silent:
            self._last_heard = time.monotonic()
        elif time.monotonic() - self._last_heard >= seconds:  # it is frozen, or cut off
            for limit in self.calls:
                if not limit.expired():
                    limit.reschedule(0)

    def _note_down(self, reason: str) -> None:
        if self.is_up:
            logger.warning("Avoiding an instance until it answers again: %s.", reason)
        self.is_up = False


class InstancePool:
    """The instances of one role, prefill or decode."""

    def __init__(self, role: str, options: Options, session: ClientSession, metrics: Metrics):
        self.role = role
        self._options = options
        self._session = session
        self._metrics = metrics
        self.instances: dict[Address, Instance] = {}
        self._waiting: dict[Address, Instance] = {}  # added, but not yet answering
        self._tasks: set[asyncio.Task[None]] = set()
        self._turn = 0

    def candidates(self) -> list[Instance]:
        """Return the instances worth calling. One that is down but fails fast is included as a last
        resort, since it may have come back."""
        return [instance for instance in self.instances.values() if not instance.is_silent]

    async def attempt(self, call: Callable[[Instance], Awaitable[T]]) -> T:
        """Run `call` on the least loaded instance. After a `Failure`, retry on another if any."""
        tried = Counter[Instance]()
        last = Failure(f"no {self.role} server answers")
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
                if isinstance(last := failure, TooSlow):
                    break
        raise last

    def start(self, addresses: list[Address]) -> None:
        """Add the initial instances, whether or not they answer yet."""
        for address in dict.fromkeys(addresses):
            self._enlist(Instance(self.role, address, self._session))

    async def add(self, address: Address, headers: dict[str, str]) -> bool:
        """Add an instance if it answers, and return whether it did. If not, keep trying in the
        background."""
        if address not in self.instances and address not in self._waiting:
            self._waiting[address] = new = Instance(self.role, address, self._session)
            first_try = self._spawn(self._admit(new, headers))
            self._spawn(self._keep_trying(first_try, new, headers))
            await asyncio.wait([first_try])
        return address in self.instances

    def remove(self, address: Address) -> bool:
        """Stop choosing an instance, and return whether it was known. Its open calls continue."""
        return bool(self.instances.pop(address, None) or self._waiting.pop(address, None))

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    def _enlist(self, instance: Instance) -> None:
        self.instances[instance.address] = instance
        self._spawn(self._watch(instance))

    async def _watch(self, instance: Instance) -> None:
        while self.instances.get(instance.address) is instance or instance.calls:
            await instance.check(self._options.health_timeout)
            await asyncio.sleep(self._options.health_interval)

    async def _admit(self, new: Instance, headers: dict[str, str]) -> None:
        with suppress(Failure):
            seconds = self._options.health_timeout
            async with new.call("GET", "/v1/models", seconds, headers=headers) as reply:
                # On 401, the clients may still have its key.
                new.is_up = reply.status in (200, 401)
        if new.is_up and self._waiting.get(new.address) is new:
            self._enlist(self._waiting.pop(new.address))

    async def _keep_trying(
        self, first_try: Awaitable[None], new: Instance, headers: dict[str, str]
    ) -> None:
        await first_try
        for _ in range(self._options.max_waiting_retries):
            if self._waiting.get(new.address) is new:
                await asyncio.sleep(self._options.waiting_retry_interval)
                await self._admit(new, headers)
        if self._waiting.get(new.address) is new:
            logger.warning("Cannot add an instance: %s does not answer at /v1/models.", new.name)
            del self._waiting[new.address]
