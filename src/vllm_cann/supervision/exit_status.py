"""Makes `vllm serve` exit with 0 only if it was told to stop. vLLM's exits with 0 after an engine
fault too."""

import asyncio
import signal
import sys
from argparse import Namespace
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from types import FrameType
from typing import Any, NoReturn

from vllm import envs
from vllm.entrypoints.cli import serve
from vllm.entrypoints.launchers.api_server import entry
from vllm.entrypoints.launchers.dp_supervisor import DPSupervisor

from vllm_cann.config import Settings
from vllm_cann.supervision.health import check_weights_in_health
from vllm_cann.supervision.launch_watchdog import watch_launch

_CLOSING_SECONDS = 15  # for clients that neither finish their request nor read its answer
_serve_http = entry.serve_http
_run_supervisor = DPSupervisor.run
_run_headless = serve.run_headless
_run_multi_api_server = serve.run_multi_api_server


async def serve_http(app: Any, *args: Any, **options: Any) -> Coroutine[Any, Any, None]:
    """Wrap vLLM's `serve_http`, which returns a coroutine to await after the engine's shutdown."""
    check_weights_in_health(app)
    signals = _signals_from_now_on()
    options.setdefault("timeout_graceful_shutdown", _CLOSING_SECONDS)
    rest: Awaitable[None] = await _serve_http(app, *args, **options)

    async def finish() -> None:
        await rest
        if not signals:
            _fail()

    return finish()


async def run_supervisor(supervisor: DPSupervisor) -> None:
    _watch()
    signals = _signals_from_now_on()
    await _run_supervisor(supervisor)
    if not signals:
        _fail()


def run_headless(args: Namespace) -> None:
    _watch()
    _run_headless(args)  # a signal makes it raise SystemExit
    _fail()


def run_multi_api_server(args: Namespace) -> None:
    _watch()
    _run_multi_api_server(args)  # a signal makes it raise SystemExit
    _fail()


def run_server(args: Namespace, **options: Any) -> Coroutine[Any, Any, None]:
    _watch()  # vLLM's engine client starts the watchdog too, but later
    return entry.run_server(args, **options)


def _watch() -> None:
    watch_launch(Settings.from_environment().stall_timeout, envs.VLLM_PROCESS_NAME_PREFIX)


def _signals_from_now_on() -> list[int]:
    """Return a list to which each SIGINT and SIGTERM is appended.

    vLLM's handlers do not record that they ran, so this wraps them. vLLM installs them before it
    next yields to the event loop.
    """
    signals: list[int] = []

    def note(handler: Callable[..., object], number: int, frame: FrameType | None) -> None:
        signals.append(number)
        handler(number, frame)

    def listen() -> None:
        for number in signal.SIGINT, signal.SIGTERM:
            if callable(handler := signal.getsignal(number)):
                signal.signal(number, partial(note, handler))

    asyncio.get_running_loop().call_soon(listen)
    return signals


def _fail() -> NoReturn:
    sys.exit("The engine has ended, although this server was not told to stop. See the log above.")
