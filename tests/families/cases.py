"""What each test in this folder shows, and on which devices. The docs' table is made from it."""

import os
from typing import NamedTuple

import pytest

from vllm_cann.hardware import CHIPS

DEVICE = os.environ.get("VLLM_CANN_DEVICE", "cpu").removeprefix("sim-")
CHIP = CHIPS.get(DEVICE)
DTYPE = CHIP.dtypes[0] if CHIP else "float32"  # the one in which to judge an engine here

DEVICES = "cpu", "a2", "a3", "310p"
FEATURES = (
    *("eager", "graphs", "compiled", "chunks", "prefix cache"),
    *("W8A8", "W4A8", "W4A16", "MX", "FP8", "LoRA", "sleep", "weight update", "MTP"),
    *("TP", "PP", "DP", "EP", "P/D"),
)


class Case(NamedTuple):
    model: str
    features: tuple[str, ...]
    devices: tuple[str, ...]
    is_refused: bool
    rare_devices: tuple[str, ...]  # those of `devices` on which CI does not run it


CASES: list[Case] = []


def covers(model, *features, on="cpu a2 310p", quick="", rare="", refused=False):
    """Mark a test or a parameter. It runs only `on` these devices, and is long except on `quick`.
    On those in `rare`, CI has no time for it.

    With `refused`, it shows that the launch is refused there. Without features, the whole model is.
    """
    assert {*features} <= {*FEATURES}
    CASES.append(Case(model, features, tuple(on.split()), refused, tuple(rare.split())))
    return runs(on, quick, rare)


def runs(on, quick="", rare=""):
    """The same mark, for a test that the table does not list."""
    assert {*quick.split(), *rare.split()} <= {*on.split()} <= {*DEVICES}
    return pytest.mark.covers.with_args(on=on.split(), quick=quick.split(), rare=rare.split())
