import logging
import os
from functools import cache

import pytest

from benchmarks.servers import LOCAL_ONLY
from tests.chips import ChipRuns
from vllm_cann import simulator as simulation
from vllm_cann.hardware import CHIPS

# Engines run in the test's own process, where a test can see their runner, and import vLLM once.
os.environ.update(LOCAL_ONLY, VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_LOGGING_LEVEL="WARNING")


# A process has one device. `chips.py` starts one for each simulated chip, and names its tests.
if os.environ.setdefault("VLLM_CANN_DEVICE", "cpu").startswith("sim-"):
    SIMULATOR = simulation.install(CHIPS[os.environ["VLLM_CANN_DEVICE"].removeprefix("sim-")])
else:
    SIMULATOR, collect_ignore = None, ["ascend"]


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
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
    items[:] = sorted(kept, key=_waits_for_a_chip)


def _waits_for_a_chip(item):
    return item.path.name == "test_chips.py"


@pytest.fixture(scope="session", autouse=True)
def chip_runs(request, tmp_path_factory):
    waiting = filter(_waits_for_a_chip, request.session.items)
    names = dict.fromkeys(item.callspec.params["chip_name"] for item in waiting)
    runs = ChipRuns(names, request.config, tmp_path_factory.mktemp)
    yield runs
    runs.stop()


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
