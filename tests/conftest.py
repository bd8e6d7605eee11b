import logging
import os
from functools import cache

import pytest

from benchmarks.servers import LOCAL_ONLY
from tests.chips import WAITING, WAITING_FILES, ChildRuns
from vllm_cann import simulator as simulation
from vllm_cann.hardware import CHIPS

# Engines run in the test's own process, where a test can see their runner, and import vLLM once.
os.environ.update(LOCAL_ONLY, VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_LOGGING_LEVEL="WARNING")


# A process has one device. `chips.py` starts one for each simulated chip, and names its tests.
if os.environ.setdefault("VLLM_CANN_DEVICE", "cpu").startswith("sim-"):
    SIMULATOR = simulation.install(CHIPS[os.environ["VLLM_CANN_DEVICE"].removeprefix("sim-")])
else:
    SIMULATOR, collect_ignore = None, ["ascend"]


_UNREPORTED = pytest.StashKey[dict[str, ChildRuns]]()


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(items):
    """Apply `families.cases.covers`. In that folder, a test without it runs on the cpu alone."""
    device, kept = os.environ["VLLM_CANN_DEVICE"].removeprefix("sim-"), []
    for item in items:
        marks = [mark.kwargs for mark in item.iter_markers("covers")]
        if marks and not any(device in mark["quick"] for mark in marks):
            item.add_marker(pytest.mark.long)
        if any(device in mark.get("rare", ()) for mark in marks):
            item.add_marker(pytest.mark.rare)
        is_for_cpu = not marks and item.path.parent.name == "families"
        if (
            any(device in mark["on"] for mark in marks)
            if marks
            else device == "cpu" or not is_for_cpu
        ):
            kept.append(item)
    items[:] = sorted(kept, key=lambda item: _child_of(item) is not None)

    result = yield  # `-m` and `-k` select
    if any(_child_of(item) == WAITING for item in items):
        own = [item for item in items if item.nodeid.partition("::")[0] not in WAITING_FILES]
        if len(own) == len(items):  # nothing is left to that child
            own = [item for item in own if _child_of(item) != WAITING]
        items[:] = own
    return result


def _child_of(item):
    """The name of the child run that this test waits for, if any."""
    return item.callspec.params["child"] if item.path.name == "test_chips.py" else None


@pytest.fixture(scope="session", autouse=True)
def child_runs(request, tmp_path_factory):
    names = dict.fromkeys(filter(None, map(_child_of, request.session.items)))
    runs = ChildRuns(names, request.config, tmp_path_factory.mktemp)
    request.config.stash[_UNREPORTED] = dict.fromkeys(names, runs)
    yield runs
    runs.stop()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """After waiting for a child run, report each of its tests as a test of this run."""
    result = yield
    name = _child_of(item)
    if runs := item.config.stash.get(_UNREPORTED, {}).pop(name, None):
        reports = runs.reports(name)
        item.session.testscollected += len({report.nodeid for report in reports})
        hook = item.config.hook
        for report in reports:
            if report.when == "setup":
                hook.pytest_runtest_logstart(nodeid=report.nodeid, location=report.location)
            hook.pytest_runtest_logreport(report=report)
            if report.when == "teardown":
                hook.pytest_runtest_logfinish(nodeid=report.nodeid, location=report.location)
    return result


@pytest.fixture(scope="session")
def simulator():
    """None on the cpu."""
    return SIMULATOR


@pytest.fixture
def log(caplog):
    """What vLLM and the plugin have logged so far in the test."""
    from vllm.config import LoggingConfig
    from vllm.logger import configure_logging_if_needed

    configure_logging_if_needed(LoggingConfig())  # or the first engine would drop the handler
    logger = logging.getLogger("vllm")  # it does not pass records up to pytest's handler
    logger.addHandler(caplog.handler)
    yield lambda: caplog.text
    logger.removeHandler(caplog.handler)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny model, by its name in `engines.TINY`."""
    from tests.engines import save_tiny

    return cache(lambda name: save_tiny(name, tmp_path_factory.mktemp(name)))
