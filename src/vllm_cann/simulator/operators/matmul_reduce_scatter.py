"""A row-parallel matmul that is fused with the reduce-scatter of its result."""

import torch
from torch import Tensor

from vllm_cann.hardware import Chip
from vllm_cann.simulator.chips import A2_A3
from vllm_cann.simulator.errors import Source, require
from vllm_cann.simulator.operators.base import Call, Collective, Group, Results
from vllm_cann.simulator.operators.limits import (
    HALF_FLOATS,
    refuse_unmodelled,
    require_contiguous,
    require_dense,
    require_ndim,
    require_one_type,
)

_GROUP_SIZES = 2, 4, 8  # torch_npu adds 16 and 32 on the A3, but CANN does not for this mode
_DEPTHS = range(256, 65535)


class MatmulReduceScatter(Collective, name="npu::npu_mm_reduce_scatter_base", chips=A2_A3):
    """The form for 16-bit operands, in which the vector cores communicate."""

    counted_as = "matmul_reduce_scatter"
    needs_own_group = False
    reads_transposed = True

    def group(self, call: Call) -> Group:
        return Group(call.hcom, call.world_size, rank=None)

    def check(self, call: Call, chip: Chip) -> None:
        refuse_unmodelled(call, dict.fromkeys(("bias", "x1_scale", "x2_scale", "output_dtype")))
        require(call.comm_mode == "aiv", 'comm_mode must be "aiv" in inference', Source.DOCS)
        require(call.reduce_op == "sum", 'reduce_op must be "sum"', Source.DOCS)
        require(call.comm_turn == 0, "comm_turn must be 0", Source.DOCS)
        require(call.world_size in _GROUP_SIZES, "world_size must be 2, 4 or 8", Source.CANN)
        require_one_type(call, ("input", "x2"), HALF_FLOATS, Source.DOCS)
        for name in "input", "x2":
            require_ndim(call, name, 2, Source.DOCS)
        require_contiguous(call, ("input",), Source.CANN)
        require_dense(call, ("x2",), Source.CANN)
        rows, depth = call.input.shape
        require(depth in _DEPTHS, f"K must be from {_DEPTHS[0]} to {_DEPTHS[-1]}", Source.DOCS)
        require(
            rows and rows % call.world_size == 0,
            "the rows must be a positive multiple of world_size",
            Source.CANN,
        )

    def signature(self, call: Call, chip: Chip) -> str:
        return f"{self.counted_as} of {len(call.input)} x {call.x2.shape[1]} {call.input.dtype}"

    def buffer_bytes(self, call: Call, chip: Chip) -> int:
        return 180 * 2**20  # CANN's tiling takes this much for granted

    def pack(self, call: Call, chip: Chip) -> list[tuple[Tensor, Tensor]]:
        product = (call.input.float() @ call.x2.float()).to(call.input.dtype)
        no_labels = torch.empty(0, 2, dtype=torch.int32)
        return [(no_labels, rows.view(torch.uint8)) for rows in product.chunk(call.world_size)]

    def unpack(self, call: Call, chip: Chip, arrived: list[tuple[Tensor, Tensor]]) -> Results:
        parts = torch.stack([rows for _, rows in arrived])
        return parts.view(call.input.dtype).float().sum(0)
