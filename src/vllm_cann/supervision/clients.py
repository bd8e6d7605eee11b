"""An engine core and its client, each of which would wait for ever once the other is gone.

vLLM's client watches only the engine cores that it has started. When one is killed, it fails
neither the calls that are under way nor `LLM.generate`.
"""

import asyncio
import concurrent.futures
import select
import socket
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import psutil
from vllm import envs
from vllm.logger import init_logger
from vllm.v1.engine.core import EngineCoreProc
from vllm.v1.engine.core_client import BackgroundResources, MPClient, SyncMPClient
from vllm.v1.engine.exceptions import EngineDeadError

from vllm_cann.config import Settings
from vllm_cann.config.network import keep_alive
from vllm_cann.supervision.executor import end_engine_soon
from vllm_cann.supervision.launch_watchdog import watch_launch

logger = init_logger("vllm.cann")

_POLL_SECONDS = 1
_start_engine_core_monitor = MPClient.start_engine_core_monitor
_process_input_sockets = EngineCoreProc.process_input_sockets


def start_engine_core_monitor(client: MPClient) -> None:
    _start_engine_core_monitor(client)
    if client.resources.engine_manager is not None:
        watch_launch(Settings.from_environment().stall_timeout, envs.VLLM_PROCESS_NAME_PREFIX)
    port = _tcp_port(client.input_address)
    remotes = _Connections(lambda local, _: local.port == port) if port else _Connections()
    watch = partial(_watch_engines, weakref.ref(client), client.resources, remotes)
    threading.Thread(target=watch, name="engine-watch", daemon=True).start()


def _watch_engines(
    reference: Callable[[], MPClient | None],
    resources: BackgroundResources,
    remotes: "_Connections",
) -> None:
    lost = None
    while not (resources.engine_dead or lost):
        lost = remotes.await_loss()
    remotes.close()
    if (client := reference()) is None:
        return
    if not (resources.engine_dead or resources.stop_requested):
        logger.error("The engine core on %s has died or been cut off. See that node's log.", lost)
        _fail_open_requests(client)
        resources.engine_dead = True
        client.shutdown()
    while not resources.engine_dead:  # in an orderly end, the other engines finish their requests
        time.sleep(_POLL_SECONDS)
    for future in list(client.utility_results.values()):
        if isinstance(future, asyncio.Future):
            with suppress(RuntimeError):  # its loop is closed
                future.get_loop().call_soon_threadsafe(_fail, future)
        else:
            _fail(future)
    _fail_open_requests(client)


def _fail_open_requests(client: Any) -> None:
    """Before a server sees that the engine is dead, as it then stops reading this queue."""
    if isinstance(client, SyncMPClient):
        client.outputs_queue.put_nowait(EngineDeadError())
    elif reader := getattr(client.resources, "output_queue_task", None):  # gone after a shutdown
        with suppress(RuntimeError):  # its loop is closed
            reader.get_loop().call_soon_threadsafe(
                client.outputs_queue.put_nowait, EngineDeadError()
            )


def _fail(future: Any) -> None:
    with suppress(asyncio.InvalidStateError, concurrent.futures.InvalidStateError):
        future.set_exception(EngineDeadError())


def process_input_sockets(engine: EngineCoreProc, addresses: list[str], *args: Any) -> None:
    """The body of a thread of the engine core."""
    if port := _tcp_port(addresses[0]):
        threading.Thread(
            target=_watch_server, args=[port], name="server-watch", daemon=True
        ).start()
    _process_input_sockets(engine, addresses, *args)


def _watch_server(port: int) -> None:
    # The launch's own time-out bounds this wait for ZeroMQ to connect.
    while not (server := _Connections(lambda _, remote: remote.port == port)):
        time.sleep(_POLL_SECONDS)
    while not (lost := server.await_loss()):
        pass
    end_engine_soon(f"The server on {lost} has ended or been cut off")


def _tcp_port(address: str) -> int | None:
    return urlsplit(address).port if address.startswith("tcp:") else None


class _Connections:
    """Some that this process has now. ZeroMQ hides their end, and connects again for ever."""

    def __init__(self, is_wanted: Callable[[Any, Any], bool] | None = None) -> None:
        """`is_wanted` gets the local and the remote address."""
        self._poll = select.poll()
        self._hosts: dict[int, str] = {}
        self._copies = ExitStack()
        for found in psutil.Process().net_connections("tcp") if is_wanted else ():
            is_open = found.status == psutil.CONN_ESTABLISHED
            if is_open and is_wanted and is_wanted(found.laddr, found.raddr):
                copy = self._copies.enter_context(socket.fromfd(found.fd, found.family, found.type))
                keep_alive(copy)
                self._poll.register(copy, select.POLLRDHUP)
                self._hosts[copy.fileno()] = found.raddr[0]

    def __bool__(self) -> bool:
        return bool(self._hosts)

    def await_loss(self) -> str | None:
        """The host of one that has ended, or None after a moment."""
        events = self._poll.poll(1000 * _POLL_SECONDS)
        return self._hosts[events[0][0]] if events else None

    def close(self) -> None:
        self._copies.close()
