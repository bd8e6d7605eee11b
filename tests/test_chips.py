"""The verdicts of the chips' own processes, which `conftest.py` starts and waits for last."""

import pytest

from tests.chips import LIMIT_SECONDS
from vllm_cann.hardware import CHIPS

# A chip's run makes this run's selection, so it is listed under each mark that may select it.
PARTS = [
    "quick",
    pytest.param("long", marks=pytest.mark.long),
    pytest.param("rare", marks=[pytest.mark.long, pytest.mark.rare]),
]


@pytest.mark.timeout(LIMIT_SECONDS + 60)
@pytest.mark.parametrize("part", PARTS)
@pytest.mark.parametrize("chip_name", CHIPS)
def test_the_chip_passes_its_tests(chip_runs, chip_name, part):
    failed, lines = chip_runs.result(chip_name)
    print(*lines[-300:] if failed else lines[-1:], sep="\n")
    alone = f"VLLM_CANN_DEVICE=sim-{chip_name} pytest tests/ascend tests/families"
    assert not failed, f"run them alone with: {alone}"
