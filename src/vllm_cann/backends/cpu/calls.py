"""Kernel calls that both the operators and the graph recorder build."""

from torch import Tensor

from vllm_cann.backends.cpu.library import Call, typed


def require(condition: bool, problem: str) -> None:
    """Check a kernel's arguments. Kernels check nothing, and would read out of bounds."""
    if not condition:
        raise ValueError(problem)


def as_rows(x: Tensor) -> Tensor:
    """`x` as [rows, last dimension] with contiguous rows, copied only if necessary."""
    rows = x if x.dim() == 2 else x.reshape(-1, x.shape[-1])
    return rows if rows.stride(1) == 1 else rows.contiguous()


def source_for(packed: Tensor, weight: Tensor) -> Tensor:
    """`weight` as a packing kernel reads it: dense, of the packed type, and in other memory."""
    require(weight.shape == packed.shape, "the new weight has another shape")
    return weight.to(packed.dtype, copy=weight.data_ptr() == packed.data_ptr()).contiguous()


def gather_rows(out: Tensor, table: Tensor, ids: Tensor, *, is_packed: bool) -> Call:
    return Call("gather_rows", (out, *typed(table), *table.shape, is_packed, ids, ids.numel()))


def norm(
    out: Tensor,
    x: Tensor,
    weight: Tensor | None,
    epsilon: float,
    residual: Tensor | None = None,
    total: Tensor | None = None,
    *,
    bias: Tensor | None = None,
    centred: bool = False,
) -> Call:
    # With two strides, the kernel reads a query's heads inside a fused projection without a copy.
    grid = x.flatten(0, -3) if x.dim() > 2 else x.view(1, -1, x.shape[-1])
    if grid.stride(2) != 1:
        grid = grid.contiguous()
    outer, inner, size = grid.shape
    tensors = (field for t in (out, grid, weight, bias, residual, total) for field in typed(t))
    sizes = outer, grid.stride(0), inner, grid.stride(1), size
    return Call("norm", (*tensors, *sizes, float(epsilon), centred))
