"""Waits for the child runs of `chips.py`. `conftest.py` then reports each child's tests."""

import pytest

from tests.chips import LIMIT_SECONDS, WAITING
from vllm_cann.hardware import CHIPS

# A chip's run makes this run's selection, so it is listed under each mark that may select it.
PARTS = {"quick": [], "long": [pytest.mark.long], "rare": [pytest.mark.long, pytest.mark.rare]}
CHILDREN = [
    pytest.param(chip, id=f"{chip}-{part}", marks=marks)
    for chip in CHIPS
    for part, marks in PARTS.items()
]


@pytest.mark.timeout(LIMIT_SECONDS + 60)
@pytest.mark.parametrize("child", [*CHILDREN, pytest.param(WAITING, marks=pytest.mark.long)])
def test_the_child_run_finishes(child_runs, child):
    """Fails if the child crashed or could not collect. A failed test is reported on its own."""
    code, log = child_runs.wait(child)
    has_failures = any(report.failed for report in child_runs.reports(child))
    expected = pytest.ExitCode.TESTS_FAILED if has_failures else pytest.ExitCode.OK
    assert code == expected, "\n".join(log[-100:])
