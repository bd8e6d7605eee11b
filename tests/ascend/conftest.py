"""A process has one device, so `test_chips.py` runs this folder once for each simulated chip."""

import os

import pytest
import torch

from vllm_cann import simulator as simulation
from vllm_cann.hardware import CHIPS

SIMULATOR = simulation.install(CHIPS[os.environ["VLLM_CANN_DEVICE"].removeprefix("sim-")])


@pytest.fixture(scope="session", autouse=True)
def _allow_nz():
    torch.npu.config.allow_internal_format = True


@pytest.fixture(scope="session")
def simulator():
    return SIMULATOR


@pytest.fixture(scope="session")
def chip():
    return SIMULATOR.chip
