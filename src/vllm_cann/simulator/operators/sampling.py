"""Filtering logits."""

import torch
from torch import Tensor

from vllm_cann.hardware import Chip
from vllm_cann.simulator.chips import A2_A3
from vllm_cann.simulator.errors import Source, require
from vllm_cann.simulator.operators.base import Call, Operator, Results
from vllm_cann.simulator.operators.limits import (
    FLOATS,
    require_ndim,
    require_one_type,
    require_shape,
)


class TopKTopP(Operator, name="npu::npu_top_k_top_p", chips=A2_A3):
    def check(self, call: Call, chip: Chip) -> None:
        require(call.p is not None or call.k is not None, "p or k must be given", Source.DOCS)
        require_ndim(call, "logits", 2, Source.DOCS)
        require_one_type(call, ("logits",), FLOATS, Source.DOCS)
        if call.p is not None:
            require_one_type(call, ("logits", "p"), FLOATS, Source.DOCS)
            require_shape(call, "p", call.logits.shape[:1], Source.DOCS)
        if call.k is not None:
            require_one_type(call, ("k",), (torch.int32,), Source.DOCS)
            require_shape(call, "k", call.logits.shape[:1], Source.DOCS)

    def check_values(self, call: Call, chip: Chip) -> None:
        if call.p is not None:
            require(((call.p >= 0) & (call.p <= 1)).all(), "p must lie in [0, 1]", Source.DOCS)

    def compute(self, call: Call, chip: Chip) -> Results:
        logits: Tensor = call.logits.float()
        ascending, order = logits.sort(dim=-1, stable=True)
        if call.k is not None:
            # CANN takes any k, though torch_npu documents 1 to 1,024. vllm-ascend relies on that.
            size = logits.shape[1]
            k = call.k.long().clamp(max=size).masked_fill(call.k <= 0, size)
            kth_largest = ascending.gather(1, size - k[:, None])
            ascending.masked_fill_(ascending < kth_largest, -torch.inf)
        if call.p is not None:
            in_tail = ascending.softmax(-1).cumsum(-1) <= 1 - call.p.float()[:, None]
            in_tail[:, -1] = False
            ascending.masked_fill_(in_tail, -torch.inf)
        return torch.empty_like(logits).scatter_(1, order, ascending)
