"""Chooses the back end of a worker's process groups, and the interface on which they listen."""

import os

from vllm.config import ParallelConfig
from vllm.platforms import current_platform

from vllm_cann.config.network import GLOO_INTERFACE, choose_interface


def choose_backend(parallel: ParallelConfig) -> str:
    if parallel.world_size_across_dp == 1:
        # vLLM makes groups even for one worker, and they would listen on the host's address.
        os.environ.setdefault(GLOO_INTERFACE, "lo")
        return "gloo"
    choose_interface(parallel)
    return current_platform.dist_backend
