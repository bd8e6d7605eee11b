"""MTP layers that zero their first position with `x[positions == 0] = 0`.

That statement copies its number from the host, which no graph on an Ascend chip may do.
"""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from vllm.model_executor.models import ernie_mtp, glm4_moe_lite_mtp, hy_v3_mtp


class _MaskedFillMode(TorchFunctionMode):
    """Turns the assignment of a number to masked rows into `masked_fill_`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__setitem__:
            rows, mask, value = args
            if getattr(mask, "dtype", None) == torch.bool and isinstance(value, int):
                rows.masked_fill_(mask.unsqueeze(-1), value)
                return None
        return func(*args, **(kwargs or {}))


class _WithMaskedFill(torch.nn.Module):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with _MaskedFillMode():
            return super().__call__(*args, **kwargs)


class ErnieMTPModel(_WithMaskedFill, ernie_mtp.ErnieMTP):
    pass


class Glm4MoeLiteMTPModel(_WithMaskedFill, glm4_moe_lite_mtp.Glm4MoeLiteMTP):
    pass


class HYV3MTPModel(_WithMaskedFill, hy_v3_mtp.HYV3MTP):
    pass
