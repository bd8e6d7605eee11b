"""The chips, and what this machine has. Nothing here opens a device."""

from vllm_cann.hardware.chips import CHIPS, Chip
from vllm_cann.hardware.devices import has_ascend_card
from vllm_cann.hardware.host import Memory, host_memory

__all__ = ["CHIPS", "Chip", "Memory", "has_ascend_card", "host_memory"]
