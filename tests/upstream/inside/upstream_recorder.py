"""A pytest plugin that writes a line for each test: its outcome, and the models that it ran."""

import json
import os
from pathlib import Path

import pytest

STEPS, RESULTS = Path(os.environ["UPSTREAM_STEPS"]), Path(os.environ["UPSTREAM_RESULTS"])


def pytest_collection_modifyitems(items):
    left_out = json.loads(os.environ["UPSTREAM_LEFT_OUT"])
    for item in items:
        if "test_spec_decode_logprobs[ngram" in item.nodeid:  # its stand-in needs no large GPU
            item.own_markers[:] = [mark for mark in item.own_markers if mark.name != "skipif"]
        for name in filter(item.nodeid.__contains__, left_out):
            item.add_marker(pytest.mark.skip(reason=left_out[name]))


def pytest_runtest_logreport(report):
    if report.when == "call" or not report.passed:
        models = sorted(set(STEPS.read_text().split())) if report.when == "call" else []
        result = {"test": report.nodeid, "outcome": report.outcome, "models": models}
        with RESULTS.open("a") as results:
            print(json.dumps(result), file=results)
    STEPS.write_text("")
