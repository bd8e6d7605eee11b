"""A device plugin that shows LMCache only host memory. `CannGPUConnector` reaches the device.

Without it LMCache would detect the NPU and require the kernels of LMCache-Ascend.
"""

import os

from lmcache.v1.platform.devices.cpu import CpuDeviceSpec


class Host(CpuDeviceSpec):  # type: ignore[misc]
    backend_name = "cann_host"  # as in the entry point, and in `config/stores.py`
    # LMCache stays on the host if this torch module reports no device. `torch.cpu` reports one, so
    # LMCache would ask it for streams and pinned memory.
    torch_module_name = "xpu"

    def is_available(self) -> bool:
        return os.environ.get("LMCACHE_DEVICE_BACKEND") == self.backend_name
