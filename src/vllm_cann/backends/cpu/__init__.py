"""The CPU back end: the SIMD kernels of csrc/cpu/, and graphs that replay them."""

from vllm_cann.backends.cpu.backend import CpuBackend
from vllm_cann.backends.cpu.library import KernelLibrary, runnable_levels

__all__ = ["CpuBackend", "KernelLibrary", "runnable_levels"]
