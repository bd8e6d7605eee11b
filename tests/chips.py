"""Runs the tests of each simulated chip. A process has one device, so each chip gets its own."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from threading import Lock, Semaphore

LIMIT_SECONDS = 1800
# The A3 takes the same paths as the A2, so it runs only the tests that show it to be sound.
FILES = {
    "a3": [
        "test_collectives.py",
        "test_conformance.py",
        "test_datadist.py",
        "test_quantized.py",
        "test_server.py",
        "test_simulator.py",
    ]
}


class ChipRuns:
    """A simulator keeps one core busy, and so do most of the cpu's tests: they run side by side."""

    def __init__(self, names, config, make_folder):
        self._config, self._processes, self._is_stopped = config, [], False
        self._variables = dict(os.environ)  # before any test changes them
        self._turns, self._lock, threads = Semaphore(1), Lock(), ThreadPoolExecutor()
        self._runs = {name: threads.submit(self._run, name, make_folder(name)) for name in names}

    def result(self, name):
        """The exit code and the log's lines."""
        self._turns.release(len(self._runs))  # the cpu's tests are over
        return self._runs[name].result(LIMIT_SECONDS)

    def stop(self):
        with self._lock:
            self._is_stopped = True
        for process in self._processes:
            process.send_signal(signal.SIGINT)  # so that its test ends any server that it started
            with suppress(subprocess.TimeoutExpired):
                process.wait(30)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

    def _run(self, name, folder):
        paths = [f"tests/ascend/{file}" for file in FILES.get(name, [""])]
        command = [sys.executable, "-m", "pytest", *paths, "tests/families", "-q"]
        command += ["-m", self._config.getoption("markexpr"), "--durations", "60"]
        command += ["--basetemp", folder / "temp", "-p", "no:cacheprovider"]
        with self._turns, (folder / "log").open("w") as log:
            with self._lock:
                if self._is_stopped:
                    return None
                process = subprocess.Popen(
                    command,
                    cwd=self._config.rootpath,
                    env=self._variables
                    | {"VLLM_CANN_DEVICE": f"sim-{name}", "OMP_NUM_THREADS": "1"},
                    stdout=log,
                    stderr=log,
                    process_group=0,
                )
                self._processes.append(process)
            return process.wait(LIMIT_SECONDS), (folder / "log").read_text().splitlines()
