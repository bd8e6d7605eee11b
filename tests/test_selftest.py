"""`vllm-cann selftest`, as a user runs it."""

import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

COMMAND = Path(sys.executable).with_name("vllm-cann")

# Loaded into the command's processes, it gives the CPU back end three kinds of fault.
FAULTS = """
import os, sys, time
if "vllm_cann.cli.selftest_checks" in sys.orig_argv:
    from vllm_cann.backends.cpu import CpuBackend
    from vllm_cann.ops.conformance import CASES
    CpuBackend.argmax = lambda self, logits: logits.argmin(1)
    def in_float16(fault):
        return lambda backend, dtype: str(dtype) == "torch.float16" and fault()
    kept = {"crash": in_float16(os.abort), "hang": in_float16(lambda: time.sleep(999))}
    kept |= {name: CASES[name] for name in ("argmax", "swiglu")}
    CASES.clear()
    CASES.update(kept)
"""


def selftest(folder, device, *flags, **variables):
    variables = os.environ | {"VLLM_CANN_DEVICE": device, "HF_TOKEN": "secret"} | variables
    result = subprocess.run(
        [COMMAND, "selftest", *flags],
        cwd=folder,
        env=variables,
        capture_output=True,
        text=True,
        timeout=550,
    )
    report = folder / "vllm-cann-selftest.json"
    return result, json.loads(report.read_text()) if report.exists() else None


@pytest.mark.long
@pytest.mark.parametrize("device", [pytest.param("cpu", marks=pytest.mark.rare), "sim-310p"])
def test_a_sound_device_passes(tmp_path, device):
    result, report = selftest(tmp_path, device)
    assert result.returncode == 0, result.stdout + result.stderr
    assert (report["format"], report["finished"], report["device"]) == (1, True, device)
    assert report["simulated"] == ("simulated" in result.stdout) == (device != "cpu")
    statuses = Counter(check["status"] for check in report["checks"])
    assert statuses["passed"] > 40 and bool(statuses["unsupported"]) == (device != "cpu")
    assert report["checks"][-1] == {"name": "generation, with graphs", "status": "passed"}
    assert report["packages"]["torch-npu"] and "secret" not in json.dumps(report)


@pytest.mark.long
@pytest.mark.rare
def test_wrong_results_crashes_and_hangs_are_reported_and_the_rest_still_runs(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(FAULTS)
    result, report = selftest(tmp_path, "cpu", "--timeout", "40", PYTHONPATH=str(tmp_path))
    checks = {check["name"]: check for check in report["checks"]}
    assert result.returncode == 1 and report["finished"] and "FAILED argmax" in result.stdout
    assert "ended the process" in checks["crash float16"]["detail"]
    assert "no result in 40 s" in checks["hang float16"]["detail"]
    assert "AssertionError" in checks["argmax float16"]["detail"]
    assert checks["swiglu float16"]["status"] == "passed"


def test_a_card_that_does_not_open_is_reported(tmp_path):
    result, report = selftest(tmp_path, "npu", SOC_VERSION="ascend910b1")
    (check,) = report["checks"]
    assert result.returncode == 1 and "torch_npu does not load" in check["detail"]


@pytest.mark.parametrize(
    ("flags", "variables", "words"),
    [
        (["--report", "missing/report.json"], {}, "Give another --report"),
        (["--report", "pipe"], {}, "not a regular file"),
        (["--timeout", "0"], {}, "whole number of seconds"),
        ([], {"ASCEND_RT_VISIBLE_DEVICES": "3,1"}, "rising order"),
        pytest.param(["--model", "./"], {}, "--model ./ cannot be read", marks=pytest.mark.long),
    ],
)
def test_a_wrong_command_is_refused_before_any_check(tmp_path, flags, variables, words):
    os.mkfifo(tmp_path / "pipe")
    result, report = selftest(tmp_path, "sim-a2", *flags, **variables)
    assert result.returncode == 2 and words in result.stderr and not (report or {}).get("checks")
    assert (tmp_path / "pipe").is_fifo()
