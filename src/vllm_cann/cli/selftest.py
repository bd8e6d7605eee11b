"""`vllm-cann selftest`: runs the checks, and reports on them.

They run in a child process. A faulting operator can crash or hang a process, or leave its device
unusable, so after each failure a new child goes on with the next check.
"""

import argparse
import json
import os
import platform
import selectors
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import IO, Any

from vllm_cann.cli.values import whole_seconds
from vllm_cann.config import Settings
from vllm_cann.errors import LaunchError
from vllm_cann.files import write_for_user

SUMMARY = "check every operator and a short generation on the device (VLLM_CANN_DEVICE)"
REPORT_FORMAT = 1
_PACKAGES = "vllm-cann", "vllm", "torch", "torch-npu", "transformers"
# By name, so that no token or password gets into a file that is meant to be shared.
_VARIABLES = (
    "VLLM_CANN_DEVICE",
    "VLLM_CANN_CPU_LEVEL",
    "VLLM_CANN_CPU_THREADS",
    "SOC_VERSION",
    "ASCEND_RT_VISIBLE_DEVICES",
    "ASCEND_LAUNCH_BLOCKING",
    "TASK_QUEUE_ENABLE",
    "PYTORCH_NPU_ALLOC_CONF",
    "VLLM_ASCEND_ENABLE_NZ",
)
_LOG_TAIL_BYTES = 6000

Message = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--report",
        type=Path,
        default=Path("vllm-cann-selftest.json"),
        help="the file to write, to attach to a bug report (default: %(default)s)",
    )
    parser.add_argument(
        "--model",
        help="generate with this model, instead of a tiny random model that needs no download",
    )
    parser.add_argument(
        "--timeout",
        type=whole_seconds,
        default=600,
        help="the seconds after which one check counts as hung (default: %(default)s)",
    )


def run(arguments: argparse.Namespace) -> int:
    report_path = arguments.report
    model = arguments.model
    timeout = arguments.timeout
    settings = Settings.from_environment()
    if settings.chip:
        settings.visible_devices()
    report: Message = {
        "format": REPORT_FORMAT,
        "device": settings.device,
        "simulated": settings.is_simulated,
        "finished": False,
        "host": {"machine": platform.machine(), "python": platform.python_version()},
        "packages": {name: _version(name) for name in _PACKAGES},
        "variables": {name: os.environ[name] for name in _VARIABLES if name in os.environ},
        "checks": [],
    }
    _save(report, report_path)  # now, so that a bad path does not waste the run
    checks = report["checks"]
    while not report["finished"]:
        for message in _child(len(checks), model, timeout):
            if "refused" in message:
                raise LaunchError(message["refused"])
            if "status" not in message:
                report |= message
                continue
            checks.append(message)
            if message["status"] == "failed":
                print(f"FAILED {message['name']}: {message['detail'].strip().splitlines()[-1]}")
            _save(report, report_path)
    _save(report, report_path)

    counts = Counter(check["status"] for check in checks)
    device = report.get("backend", settings.device) + (", simulated" * settings.is_simulated)
    print(
        f"{device}: {counts['passed']} passed, {counts['failed']} failed, {counts['unsupported']} "
        f"not supported by the device.\nThe report is in {report_path}."
    )
    return 1 if counts["failed"] else 0


def _child(first: int, model: str | None, timeout: int) -> Iterator[Message]:
    """Runs a child process and yields its messages.

    If the child dies or hangs, yields a failure for the running check.
    """
    read, write = os.pipe()
    command = [sys.executable, "-X", "faulthandler", "-m", "vllm_cann.cli.selftest_checks"]
    command += str(write), str(first), model or ""
    with tempfile.TemporaryFile() as log, os.fdopen(read, "rb", buffering=0) as pipe:
        child = subprocess.Popen(command, stdout=log, stderr=log, pass_fds=[write])
        os.close(write)
        running = None
        try:
            for message in _messages(pipe, timeout):
                if "running" in message:
                    running = message["running"]
                    continue
                yield message
                if message.get("finished") or message.get("status") == "failed":
                    return
            cause = f"ended the process, with status {child.wait(timeout)}"
        except (TimeoutError, subprocess.TimeoutExpired):
            cause = f"gave no result in {timeout} s"
        finally:
            child.kill()
            child.wait(timeout=60)
        log.seek(max(0, log.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES))
        tail = log.read().decode(errors="replace").strip()
    is_refusal = running is None and child.returncode == 1  # the log's last line says why
    detail = tail if is_refusal and tail else f"{tail}\nThe check {cause}."
    yield {"name": running or "start", "status": "failed", "detail": detail}
    if running is None:
        yield {"finished": True}


def _messages(pipe: IO[bytes], timeout: int) -> Iterator[Message]:
    with selectors.DefaultSelector() as selector:
        selector.register(pipe, selectors.EVENT_READ)
        while True:
            if not selector.select(timeout):
                raise TimeoutError
            if not (line := pipe.readline()).endswith(b"\n"):
                return
            yield json.loads(line)


def _save(report: Message, path: Path) -> None:
    write_for_user(path, json.dumps(report, indent=1) + "\n", "--report")


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
