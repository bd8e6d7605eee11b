"""The conformance suite, which compares a back end with the reference.

A case raises `AssertionError` if it fails, and `UnsupportedError` if the device cannot run it.
"""

from collections.abc import Callable
from functools import partial

import torch

from vllm_cann.ops.conformance import (
    attention,
    encoders,
    graphs,
    indexer,
    kv_cache,
    layers,
    lora,
    mamba,
    mla,
    moe,
    quant,
    sampling,
)
from vllm_cann.ops.conformance.trial import Trial
from vllm_cann.ops.interface import Backend

_CHECKS = {
    **layers.CHECKS,
    **quant.CHECKS,
    **attention.CHECKS,
    **kv_cache.CHECKS,
    **moe.CHECKS,
    **mla.CHECKS,
    **indexer.CHECKS,
    **mamba.CHECKS,
    **lora.CHECKS,
    **encoders.CHECKS,
    **sampling.CHECKS,
    **graphs.CHECKS,
}


def _run(check: Callable[[Trial], None], backend: Backend, dtype: torch.dtype) -> None:
    with torch.inference_mode():
        check(Trial(backend, dtype))


CASES: dict[str, Callable[[Backend, torch.dtype], None]] = {
    name: partial(_run, check) for name, check in _CHECKS.items()
}
# Cases that the interface can express, but only the reference back end computes.
REFERENCE_CASES: dict[str, Callable[[Backend, torch.dtype], None]] = {
    name: partial(_run, check) for name, check in quant.REFERENCE_CHECKS.items()
}
