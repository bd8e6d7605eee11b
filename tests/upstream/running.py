"""Runs some of vLLM's tests in a pytest of their own, with no access to the hub."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.servers import LOCAL_ONLY

INSIDE = Path(__file__).with_name("inside")
TEST_LIMIT_SECONDS, SUITE_LIMIT_SECONDS = 600, 3600


def run_tests(arguments, left_out, folder, packages, log):
    """pytest's exit code, and a result for each test. `folder` has `tests/` and the models."""
    results, steps = folder / "results.jsonl", folder / "steps.txt"
    results.write_text("")
    steps.write_text("")
    variables = {
        **{name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")},
        **LOCAL_ONLY,
        "VLLM_CANN_DEVICE": "cpu",
        "OMP_NUM_THREADS": "1",  # or transformers, as the reference, spins against the engine
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_CACHE": str(folder / "hub"),
        "PATH": f"{INSIDE}:{os.environ['PATH']}",
        "PYTHONPATH": f"{INSIDE}:{packages}",
        "UPSTREAM_VLLM": str(Path(sys.executable).with_name("vllm")),
        "UPSTREAM_LEFT_OUT": json.dumps(left_out),
        "UPSTREAM_RESULTS": str(results),
        "UPSTREAM_STEPS": str(steps),
    }
    command = [sys.executable, "-m", "pytest", *arguments]
    command += ["-p", "upstream_recorder", "-p", "no:cacheprovider", "--rootdir", folder]
    command += ["-v", "--tb=short", "--disable-warnings", "--durations=20"]
    command += [f"--timeout={TEST_LIMIT_SECONDS}"]
    with log.open("w") as output:
        process = subprocess.Popen(
            command, cwd=folder, env=variables, stdout=output, stderr=output, process_group=0
        )
        try:
            with suppress(subprocess.TimeoutExpired):
                process.wait(SUITE_LIMIT_SECONDS)
        finally:
            _end(process)
    return process.returncode, [json.loads(line) for line in results.read_text().splitlines()]


def _end(process):
    """Servers have sessions of their own, and engines may outlive pytest in its group."""
    if process.poll() is None:
        for child in psutil.Process(process.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                child.kill()
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait(60)
