"""The simulated HCCL and MC2, below the real ProcessGroupHCCL, on three ranks."""

import ctypes
import json
import os
import signal
import subprocess
import sys
from contextlib import nullcontext, suppress

import pytest

from tests.ascend import collective_calls, mc2_calls, ranks  # noqa: F401 (they add scenarios)
from vllm_cann.simulator import SimulatorError
from vllm_cann.simulator.hccl import Hccl
from vllm_cann.simulator.runtime import Runtime

LAST = collective_calls.a_dead_peer_is_noticed  # it ends a rank
SCENARIOS = ranks.SCENARIOS | {LAST.__name__: LAST}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory, pytestconfig):
    """For each rank, the traceback or None of each scenario that it ended; and the log."""
    folder = tmp_path_factory.mktemp("ranks")
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(
            [sys.executable, "-m", "tests.ascend.ranks", folder],
            cwd=pytestconfig.rootpath,
            stdout=log,
            stderr=log,
            process_group=0,
        )
    try:
        process.wait(ranks.LIMIT_SECONDS + 120)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    paths = [folder / f"{index}.jsonl" for index in range(ranks.SIZE)]
    lines = [path.read_text().splitlines() if path.exists() else [] for path in paths]
    return [dict(json.loads(line)[:2] for line in own) for own in lines], folder / "log"


@pytest.mark.parametrize("name", SCENARIOS)
def test_on_three_ranks(outcomes, name):
    by_rank, log = outcomes
    for index, results in enumerate(by_rank[:-1] if name == LAST.__name__ else by_rank):
        assert name in results, f"Rank {index} did not get that far:\n{log.read_text()}"
        assert results[name] is None, f"Rank {index}:\n{results[name]}"


@pytest.mark.parametrize("size", [4, 5])
def test_all_to_all_on_a_310p_reaches_four_ranks(chip, size):
    """In a dry run, where one process stands for a group of any size."""
    runtime = Runtime(chip)
    runtime.is_dry = True
    hccl, text, handle = Hccl(runtime), ctypes.create_string_buffer(8), ctypes.c_int64()
    empty = ctypes.addressof(text)
    hccl.create(0, size, empty, 0, 1, empty, ctypes.addressof(handle))
    is_refused = chip.name == "310p" and size > 4
    with pytest.raises(SimulatorError, match="reaches 4 ranks") if is_refused else nullcontext():
        hccl.all_to_all(0, handle.value, 0, 0, 0, 0, 0, 0)
    hccl.destroy(handle.value)
