"""The Ascend back end, over the simulator's operators, against the reference."""

from itertools import product

import pytest
import torch

from tests.families.cases import CHIP
from vllm_cann.backends.ascend import AscendBackend
from vllm_cann.ops import UnsupportedError
from vllm_cann.ops.conformance import CASES, REFERENCE_CASES

REFUSED = {"ragged-head", "block-16", "block-80", "window-37", "soft-cap", "alibi"}
REFUSED |= {"latent-other-sizes", "indexer-other-sizes", "int8-soft-cap-window"}
REFUSED |= {case for case in CASES if case.startswith(("lut4", "fp4", "head-fp4"))}
REFUSED_BY = {
    "a2": REFUSED | {"block-64"},
    "a3": REFUSED | {"block-64"},
    "310p": REFUSED
    | {"block-256", "window-1", "window-128", "window-37-head-80", "replayed-window"}
    | {"int8", "int8-offsets", "replayed-int8", "encoder-attention-window"}
    | {f"drafts{way}-{kind}" for way in ("", "-replayed") for kind in ("window", "int8")}
    | {"not-causal-window", "not-causal-one-sided", "not-causal-int8"}
    | {"experts-ragged", "w8a16-experts", "w8a16-experts-move"}
    | {"w8a16-experts-biases", "images-window", "images-int8"}
    | {case.removeprefix("attention-") for case in CASES if "head-512" in case}
    | {case for case in CASES if case.startswith(("w4a8", "w4a16", "w8a16-groups", "latent"))}
    | {case for case in CASES if case.startswith("indexer")},
}
WEIGHTLESS = "norms", "rope", "swiglu", "attention", "route", "encoder", "argmax", "top", "sample"
WEIGHTLESS += "geglu", "indexer", "latent-sparse"  # dense MLA covers both layouts
# The 310P has only NZ weights.
WITH_ND = [] if CHIP.name == "310p" else [c for c in CASES if not c.startswith(WEIGHTLESS)]


@pytest.fixture(scope="module")
def backends(chip):
    return {"nd": AscendBackend(chip, 0, nz_mode=0), "nz": AscendBackend(chip, 0, nz_mode=2)}


@pytest.mark.parametrize(("layout", "case"), [*product(["nd"], WITH_ND), *product(["nz"], CASES)])
def test_the_back_end_conforms(backends, chip, layout, case):
    backend = backends[layout]
    for dtype in (getattr(torch, name) for name in chip.dtypes):
        has_float16_sinks = "sinks" in case and dtype == torch.float16
        if has_float16_sinks or case.removeprefix("attention-") in REFUSED_BY[chip.name]:
            with pytest.raises(UnsupportedError, match=f"{chip}|8-bit cache"):
                CASES[case](backend, dtype)
        else:
            CASES[case](backend, dtype)


@pytest.mark.parametrize("case", REFERENCE_CASES)
def test_the_back_end_refuses_what_only_the_reference_has(backends, chip, case):
    with pytest.raises(UnsupportedError):
        REFERENCE_CASES[case](backends["nz"], getattr(torch, chip.dtypes[0]))
