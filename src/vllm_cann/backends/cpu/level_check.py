"""Checking a SIMD level that has only run under emulation, before a model is trusted to it."""

import logging
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from vllm_cann.backends.cpu.backend import CpuBackend
from vllm_cann.backends.cpu.library import KernelLibrary
from vllm_cann.errors import LaunchError
from vllm_cann.ops.conformance.quant import KINDS
from vllm_cann.ops.conformance.trial import Trial

logger = logging.getLogger("vllm.cann")

ONLY_EMULATED = "amx", "neon_i8mm", "neon_dot", "neon"
# More than one block of a matrix unit each way. The depths end inside a tile, or a run.
_ROWS, _COLUMNS, _INTEGER_DEPTH = 37, 80, 192
_FLOAT_DEPTHS = 70, 200  # the second weight is stored in 12 bits
_TOLERANCE = 1e-4  # results are near 1, and levels differ only in how they round float32 sums


def first_correct_library(
    levels: Sequence[str], load: Callable[[str], KernelLibrary] = KernelLibrary.installed
) -> KernelLibrary:
    """The first of these levels that has run on real processors, or that passes the check."""
    for level in levels:
        library = load(level)
        fault = find_fault(library) if level in ONLY_EMULATED else None
        if fault is None:
            return library
        logger.warning("Not using the %s kernels, as %s. Please report this.", level, fault)
    raise LaunchError(
        f"The {' and '.join(levels)} kernels give wrong results on this processor. Unset "
        "VLLM_CANN_CPU_LEVEL, so that the next level is used."
    )


def find_fault(library: KernelLibrary) -> str | None:
    """How the level's products differ from the portable kernels', or depend on the batch."""
    portable = _products(KernelLibrary.installed("portable"))
    for (name, x, multiply), (*_, expected) in zip(_products(library), portable, strict=True):
        whole = multiply(x)
        if not torch.allclose(whole, expected(x), rtol=_TOLERANCE, atol=_TOLERANCE):
            return f"their {name} product differs from that of the portable kernels"
        if not all(torch.equal(multiply(x[-rows:]), whole[-rows:]) for rows in (1, 2, 19)):
            return f"a row of their {name} product depends on its batch"
    return None


def _products(library: KernelLibrary) -> Iterator[tuple[str, Tensor, Callable[[Tensor], Tensor]]]:
    """Each product's name, its input and its function. The values are the same in each call."""
    ops = CpuBackend(library, threads=1)
    trial = Trial(ops, torch.bfloat16)
    for depth in _FLOAT_DEPTHS:
        weight = ops.pack_weight(trial.random(_COLUMNS, depth, scale=depth**-0.5))
        linear = partial(ops.linear, packed=weight, bias=None, dtype=torch.float32)
        yield "bfloat16", trial.random(_ROWS, depth), linear
    for name in "w8a8", "w8a8-fine", "w4a8-fine", "w4a8-offsets", "lut4":
        quantized = KINDS[name].weight(trial, _COLUMNS, _INTEGER_DEPTH)
        packed = ops.pack_quantized(quantized, trial.dtype)
        linear = partial(ops.quantized_linear, packed=packed, dtype=torch.float32)
        yield name, trial.random(_ROWS, _INTEGER_DEPTH), linear
