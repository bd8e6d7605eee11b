"""The Ascend back end, over the simulator's operators, against the reference."""

import pytest
import torch

from vllm_cann.backends.ascend import AscendBackend
from vllm_cann.ops import UnsupportedError
from vllm_cann.ops.conformance import CASES

REFUSED = {"ragged-head", "block-16", "block-80", "window-37", "soft-cap", "alibi"}
REFUSED_BY = {
    "a2": REFUSED | {"block-64"},
    "a3": REFUSED | {"block-64"},
    "310p": REFUSED
    | {"block-256", "window-1", "window-128", "window-37-head-80", "replayed-window"},
}


@pytest.fixture(scope="module", params=[False, True], ids=["nd", "nz"])
def backend(request, chip):
    return AscendBackend(chip, 0, weights_in_nz=request.param)


@pytest.mark.parametrize("case", CASES)
def test_the_back_end_conforms(backend, chip, case):
    for dtype in (getattr(torch, name) for name in chip.dtypes):
        if case.removeprefix("attention-") in REFUSED_BY[chip.name]:
            with pytest.raises(UnsupportedError, match=str(chip)):
                CASES[case](backend, dtype)
        else:
            CASES[case](backend, dtype)
