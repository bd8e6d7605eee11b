"""Child pytest runs, whose results the main run reports as its own.

A process has one device, so each simulated chip gets a child. One more child takes the cpu's long
tests that mostly wait for servers and timeouts, which would otherwise leave a core idle.
"""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from pathlib import Path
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
WAITING = "waiting"  # the name of the cpu's child
WAITING_FILES = [
    "tests/families/test_cluster.py",
    "tests/families/test_faults.py",
    "tests/families/test_transfer_faults.py",
    "tests/families/test_transfer_stops.py",
]


def pytest_addoption(parser):
    """Children load this module as a plugin."""
    parser.addoption("--reports", type=Path, help="append each test report to this file, as JSON")


def pytest_configure(config):
    config.pluginmanager.register(_ReportWriter(config))


class _ReportWriter:
    def __init__(self, config):
        self._config = config

    def pytest_runtest_logreport(self, report):
        data = self._config.hook.pytest_report_to_serializable(config=self._config, report=report)
        with self._config.getoption("reports").open("a") as file:
            print(json.dumps(data, default=str), file=file)


class ChildRuns:
    """Starts the children. The chips take turns on one core until the main run has finished."""

    def __init__(self, names, config, make_folder):
        self._config = config
        self._processes = []
        self._is_stopped = False
        self._variables = dict(os.environ)  # before any test changes them
        self._turns = Semaphore(1)
        self._lock = Lock()
        self._folders = {name: make_folder(name) for name in names}
        threads = ThreadPoolExecutor()
        self._runs = {name: threads.submit(self._run, name) for name in names}

    def wait(self, name):
        """The child's exit code and the lines of its log."""
        self._turns.release(len(self._runs))  # the main run's own tests are over
        return self._runs[name].result(LIMIT_SECONDS)

    def reports(self, name):
        """The reports that the child has written so far. A chip's ids end with its name."""
        file = self._folders[name] / "reports"
        lines = file.read_text().split("\n")[:-1] if file.exists() else []
        reports = []
        for data in map(json.loads, lines):
            if name != WAITING:
                path, line, title = data["location"]
                data["nodeid"] += f"@{name}"
                data["location"] = path, line, f"{title}@{name}"
            if isinstance(data["longrepr"], list):  # a skip's place and reason
                data["longrepr"] = tuple(data["longrepr"])
            hook = self._config.hook
            reports.append(hook.pytest_report_from_serializable(config=self._config, data=data))
        return reports

    def stop(self):
        with self._lock:
            self._is_stopped = True
        for process in self._processes:
            process.send_signal(signal.SIGINT)  # so that its test ends any server that it started
            with suppress(subprocess.TimeoutExpired):
                process.wait(30)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

    def _run(self, name):
        folder = self._folders[name]
        if name == WAITING:
            selection = [*WAITING_FILES, "-k", self._config.getoption("keyword")]
            variables = {}
            turn = nullcontext()
        else:
            selection = [f"tests/ascend/{file}" for file in FILES.get(name, [""])]
            selection.append("tests/families")
            variables = {"VLLM_CANN_DEVICE": f"sim-{name}", "OMP_NUM_THREADS": "1"}
            turn = self._turns
        command = [sys.executable, "-m", "pytest", *selection, "-q"]
        command += ["-m", self._config.getoption("markexpr")]
        command += ["--tb", self._config.getoption("tbstyle")]
        command += ["--basetemp", folder / "temp", "-p", "no:cacheprovider"]
        command += ["-p", __name__, f"--reports={folder / 'reports'}"]
        with turn, (folder / "log").open("w") as log:
            with self._lock:
                if self._is_stopped:
                    return None
                process = subprocess.Popen(
                    command,
                    cwd=self._config.rootpath,
                    env=self._variables | variables,
                    stdout=log,
                    stderr=log,
                    process_group=0,
                )
                self._processes.append(process)
            return process.wait(LIMIT_SECONDS), (folder / "log").read_text().splitlines()
