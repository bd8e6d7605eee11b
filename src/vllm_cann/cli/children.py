"""Runs `vllm serve` child processes, which end whenever this process ends."""

import asyncio
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import aiohttp

from vllm_cann.process import end_with_parent
from vllm_cann.transfer.protocol import Address

_GRACE_SECONDS = 15


class Child:
    def __init__(self, name: str, words: list[str], address: Address, variables: dict[str, str]):
        self.name = name
        self._address = address
        self.is_ready = False
        command = [sys.executable, "-P", "-m", "vllm.entrypoints.cli.main", "serve", *words]
        self.process = subprocess.Popen(
            [*command, "--host", address.host, "--port", str(address.port)],
            env=os.environ | {"PYTHONUNBUFFERED": "1"} | variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # a group that holds its engines and workers too
            preexec_fn=lambda: end_with_parent(signal.SIGTERM),
        )
        self.log = threading.Thread(target=self._copy_log, daemon=True)

    @property
    def ending(self) -> str | None:
        if (status := self.process.poll()) is None:
            return None
        return f"ended with status {status}" if status >= 0 else f"been ended by signal {-status}"

    async def ready(self) -> None:
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(10)) as session:
            while not self.is_ready:
                await asyncio.sleep(0.2)
                with suppress(aiohttp.ClientError, TimeoutError):
                    async with session.get(f"http://{self._address}/health") as reply:
                        self.is_ready = reply.ok

    def _copy_log(self) -> None:
        for line in self.process.stdout or ():
            with suppress(OSError):  # the child must not block because nobody reads our output
                os.write(1, b"[%s] %s" % (self.name.encode(), line))


@contextmanager
def running(launches: dict[str, Any]) -> Iterator[list[Child]]:
    children = []
    try:
        for name, launch in launches.items():
            children.append(Child(name, *launch))
        for child in children:  # only now, as threads and `preexec_fn` do not go together
            child.log.start()
        yield children
    finally:
        for child in children:
            child.process.terminate()
        deadline = time.monotonic() + _GRACE_SECONDS
        for child in children:
            with suppress(subprocess.TimeoutExpired):
                child.process.wait(max(0, deadline - time.monotonic()))
            with suppress(ProcessLookupError):
                os.killpg(child.process.pid, signal.SIGKILL)
            if child.log.is_alive():
                child.log.join(_GRACE_SECONDS)  # until the last of the group has closed the pipe
