from contextlib import closing

import pytest
import torch

from tests.native.builds import Replayers
from vllm_cann.backends.cpu import CpuBackend


@pytest.fixture(scope="module")
def replayers(request):
    """Builds are kept between runs, so that only what has changed is compiled again."""
    with closing(Replayers(request.config.cache.mkdir("native"))) as replayers:
        yield replayers


@pytest.fixture
def backend(replayers, build):
    return CpuBackend(replayers.library(build), threads=3)


@pytest.fixture(autouse=True)
def _outputs_start_as_nans():
    """Or an element that no kernel wrote could hold the right value from an earlier test."""
    before = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("warn")
    yield
    torch.set_deterministic_debug_mode(before)
