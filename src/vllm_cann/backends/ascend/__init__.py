"""The Ascend back end, on stock torch_npu operators. Importing it loads torch_npu."""

from vllm_cann.backends.ascend.backend import AscendBackend

__all__ = ["AscendBackend"]
