"""A device plugin for LMCache, under which it sees only host memory: `Mover` does the rest.

Left to itself it would find the chip, and then insist on the kernels of LMCache-Ascend.
"""

import os

from lmcache.v1.platform.devices.cpu import CpuDeviceSpec


class Host(CpuDeviceSpec):  # type: ignore[misc]
    backend_name = "cann_host"  # as in the entry point, and in `config/stores.py`
    # LMCache keeps to the host if this module of torch says that it is not available. `torch.cpu`
    # says that it is, and gets streams and pinned memory.
    torch_module_name = "xpu"

    def is_available(self) -> bool:
        return os.environ.get("LMCACHE_DEVICE_BACKEND") == self.backend_name
