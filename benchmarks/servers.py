"""Starting an OpenAI-compatible server on loopback, and watching what it costs."""

import json
import os
import signal
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
from prometheus_client.parser import text_string_to_metric_families

LOCAL_ONLY = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1"}
START_LIMIT_SECONDS = 400


@dataclass(frozen=True)
class Server:
    url: str
    process: psutil.Process
    log: Path
    start_seconds: float

    def post(self, route: str, body: object) -> Any:
        with self._send(route, body) as reply:
            return json.load(reply)

    def stream(self, route: str, body: Mapping[str, object]) -> Iterator[Any]:
        with self._send(route, {**body, "stream": True}) as reply:
            yield from (json.loads(line[5:]) for line in reply if line.startswith(b"data: {"))

    def metric(self, name: str) -> float:
        """Summed over its labels."""
        with urllib.request.urlopen(f"{self.url}/metrics", timeout=60) as reply:
            families = text_string_to_metric_families(reply.read().decode())
        return sum(sample.value for f in families for sample in f.samples if sample.name == name)

    def processes(self) -> list[psutil.Process]:
        return [self.process, *self.process.children(recursive=True)]

    def memory_bytes(self) -> int:
        """Over all its processes, with shared pages divided among those that map them."""
        return sum(process.memory_full_info().pss for process in self.processes())

    def cpu_seconds(self) -> float:
        return sum(sum(process.cpu_times()[:2]) for process in self.processes())

    def _send(self, route: str, body: object) -> Any:
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(self.url + route, json.dumps(body).encode(), headers)
        return urllib.request.urlopen(request, timeout=600)


@contextmanager
def serve(
    command: Sequence[object], variables: Mapping[str, str] | None = None
) -> Iterator[Server]:
    """Run the command, with --host and --port added, until the block ends."""
    port = _free_port()
    url = f"http://127.0.0.1:{port}"
    with tempfile.NamedTemporaryFile(suffix=".log") as log_file:
        log, started = Path(log_file.name), time.monotonic()
        process = subprocess.Popen(
            [*map(str, command), "--host", "127.0.0.1", "--port", str(port)],
            env={**os.environ, **LOCAL_ONLY, **(variables or {})},
            stdout=log_file,
            stderr=log_file,
            start_new_session=True,
        )
        try:
            while not _is_healthy(url):
                if process.poll() is not None or time.monotonic() - started > START_LIMIT_SECONDS:
                    raise RuntimeError(f"{log.read_text()[-6000:]}\n{command} did not start")
                time.sleep(0.1)
            yield Server(url, psutil.Process(process.pid), log, time.monotonic() - started)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait(timeout=60)


def wait_until_idle(servers: Collection[Server]) -> None:
    """vLLM's worker spins for a second after a request, which would cost the next server a core."""
    seconds = 0.3
    for _ in range(200):
        before = sum(server.cpu_seconds() for server in servers)
        time.sleep(seconds)
        if sum(server.cpu_seconds() for server in servers) - before < 0.15 * seconds:
            return
    raise RuntimeError("The servers are still busy a minute after their last request.")


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _is_healthy(url: str) -> bool:
    try:
        urllib.request.urlopen(f"{url}/health", timeout=5).close()
    except OSError:
        return False
    return True
