import os
from functools import cache

import pytest

from benchmarks.servers import LOCAL_ONLY

# Engines run in the test's own process, where a test can see their runner, and import vLLM once.
os.environ.update(LOCAL_ONLY, VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_LOGGING_LEVEL="WARNING")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny model, by its name in `engines.TINY`."""
    from tests.engines import save_tiny

    return cache(lambda name: save_tiny(name, tmp_path_factory.mktemp(name)))
