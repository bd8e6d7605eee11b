"""torch's own operators, with the CPU's arithmetic and a chip's narrower limits."""

from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from vllm_cann.hardware import Chip
from vllm_cann.simulator.errors import Source, require
from vllm_cann.simulator.formats import is_nz
from vllm_cann.simulator.operators import aten_shapes, aten_types
from vllm_cann.simulator.operators.base import Blocks, Call, Operator, Results, round_robin
from vllm_cann.simulator.operators.limits import FLOATS, HALF_FLOATS, given, require_one_type


class Aten(Operator):
    def __init__(self, op: OpOverload) -> None:
        self._op = op
        name = op.overloadpacket.__name__
        self._name = name if name.endswith("__") else name.removesuffix("_")
        if self._name in ("max", "min") and op._overloadname.startswith("dim"):
            self._name += ".dim"

    def check(self, call: Call, chip: Chip) -> None:
        aten_types.check(self._name, call, chip)
        if not isinstance(self, Copy | OnWholeStorage):  # torch_npu has other ways to copy
            aten_shapes.check(call)

    def runs_on_ai_cpu(self, call: Call, chip: Chip) -> bool:
        if aten_types.runs_on_ai_cpu(self._name, call, chip):
            return True
        return aten_shapes.runs_on_ai_cpu(self._name, call, chip)

    def may_be_on_host(self, name: str, tensor: Tensor) -> bool:
        return tensor.dim() == 0  # a number

    def compute(self, call: Call, chip: Chip) -> Results:
        results: Results = self._op(
            **{a.name: getattr(call, a.name) for a in self._op._schema.arguments}
        )
        return results


class Copy(Aten):
    in_nz = "self", "src"
    crosses_devices = True
    only_writes = ("self",)

    def may_be_on_host(self, name: str, tensor: Tensor) -> bool:
        return True

    def takes_strided(self, call: Call, name: str) -> bool:
        """The copy of a strided tensor is the whole work, unless there is also a cast."""
        source = getattr(call, "src", call.self)
        dtype = getattr(call, "dtype", None) or call.self.dtype
        is_one_copy = source is getattr(call, name) or source.is_contiguous()
        return bool(source.dtype == dtype and is_one_copy)

    def runs_on_ai_cpu(self, call: Call, chip: Chip) -> bool:
        return _casts_on_ai_cpu(call, chip)


class OnWholeStorage(Aten):
    in_nz = ("self",)
    reads_strided = ("self",)


class Cast(Aten):
    in_nz = "self", "src", "input", "dst"

    def compute(self, call: Call, chip: Chip) -> Results:
        return getattr(call, "src", _first(call))  # NZ values stay in logical order

    def runs_on_ai_cpu(self, call: Call, chip: Chip) -> bool:
        return _casts_on_ai_cpu(call, chip)


class FormatCast(Cast):
    def check(self, call: Call, chip: Chip) -> None:
        is_float32 = _first(call).dtype == torch.float32
        require(not is_float32, "float32 is never cast to another format", Source.PRACTICE)


def matmul_in_float32(left: Tensor, right: Tensor) -> Tensor:
    """Convert the weight in slices that fit the host's cache, which is four times as fast."""
    return torch.cat([left @ part.float() for part in torch.split(right, 256, -1)], -1)


class Matmul(Aten):
    in_nz = "mat2", "other"
    reads_transposed = True

    def check(self, call: Call, chip: Chip) -> None:
        if hasattr(call, "out_dtype"):
            self._check_out_dtype(call, chip)
        dtypes = {value.dtype for value in vars(call).values() if isinstance(value, Tensor)}
        require(len(dtypes) == 1, "the operands must be of one type", Source.ASSUMED)
        require(dtypes.pop().is_floating_point, "the operands must be floats", Source.ASSUMED)

    def _check_out_dtype(self, call: Call, chip: Chip) -> None:
        is_modelled = self._op is torch.ops.aten.mm.dtype and call.out_dtype == torch.float32
        require(is_modelled, "out_dtype is not modelled, but for float32 from mm", Source.ASSUMED)
        require(
            not (chip.name == "310p" and is_nz(call.mat2)),
            "with an NZ weight, the result is rounded to float16 whatever out_dtype says",
            Source.CANN,
        )

    def compute(self, call: Call, chip: Chip) -> Results:
        """Sum in float32, as the matrix unit does. Most hosts are also slow at 16 bits."""
        left: Tensor = getattr(call, "mat1", call.self).float()
        right: Tensor = call.other if hasattr(call, "other") else call.mat2
        if right.dim() < 2:
            return left @ right.float()
        result = matmul_in_float32(left, right)
        if hasattr(call, "mat1"):
            result = result * call.alpha + (call.self.float() * call.beta if call.beta else 0)
        return result


class InFloat32(Aten):
    """An operator for which the host has no 16-bit kernel, or one that sums in 16 bits."""

    def compute(self, call: Call, chip: Chip) -> Results:
        widened = {
            name: value.float()
            for name, value in vars(call).items()
            if isinstance(value, Tensor) and value.dtype in HALF_FLOATS
        }
        return super().compute(Call(**vars(call) | widened), chip)


class WithWorkspace(InFloat32):
    """Its further results are for the backward pass, in a layout of CANN's own."""

    def compute(self, call: Call, chip: Chip) -> Results:
        results: Any = super().compute(call, chip)
        return [results[0]]


class Convolution(InFloat32):
    def check(self, call: Call, chip: Chip) -> None:
        require_one_type(call, given(call, "input weight bias"), FLOATS, Source.CANN)
        aten_shapes.check_convolution(call, chip)


class Indexed(Aten):
    """An operator that takes indices. The CPU kernel reports an index out of range."""

    uses_part_of = "self", "weight"

    def may_be_on_host(self, name: str, tensor: Tensor) -> bool:
        return name == "indices" or tensor.dim() == 0  # torch_npu copies them to the device


class IndexFill(Indexed):
    def whole_copy_bytes(self, call: Call, chip: Chip) -> int:
        """It has no kernel that works in place."""
        return int(call.self.nbytes)


class RowIndexed(Indexed):
    def whole_copy_bytes(self, call: Call, chip: Chip) -> int:
        """Along any other axis than the first, `index_copy_` transposes the whole tensor."""
        is_transposed = self._name == "index_copy" and call.dim % max(1, call.self.dim())
        return call.self.nbytes if is_transposed else 0

    def blocks_used(self, call: Call, chip: Chip) -> Blocks:
        return None if call.dim else ([call.self], call.index)


class TopK(Aten):
    def dry_run_results(self, call: Call) -> Results:
        return None, round_robin(call.self, call.k)


class Random(Aten):
    """A random operator. Values follow the NPU generator's state, but differ from a device's."""

    def save_host_state(self, call: Call) -> None:
        npu = torch.npu  # type: ignore[attr-defined]
        generator = call.generator or npu.default_generators[npu.current_device()]
        call.seed = hash((generator.initial_seed(), generator.get_offset())) % 2**32

    def compute(self, call: Call, chip: Chip) -> Results:
        call.generator = torch.Generator().manual_seed(call.seed)
        return super().compute(call, chip)


def _first(call: Call) -> Tensor:
    tensor: Tensor = next(iter(vars(call).values()))
    return tensor


def _casts_on_ai_cpu(call: Call, chip: Chip) -> bool:
    source = getattr(call, "src", _first(call))
    target = getattr(call, "dtype", None) or _first(call).dtype
    return aten_types.is_ai_cpu_cast(source.dtype, target, chip)


_NAMES = {
    Aten: """
        abs add addcmul all amax amin any arange argmax argmin bitwise_and bitwise_not bitwise_or
        cat clamp clamp_max clamp_min constant_pad_nd cos cumsum div eq erf exp fill floor_divide ge
        gelu gt isnan le log logical_and logical_not logical_or logsumexp lt masked_fill max maximum
        mean min minimum mul native_layer_norm ne neg ones ones_like pow reciprocal relu remainder
        repeat round rsqrt rsub sigmoid silu sin sort sqrt stack sub sum tanh tril triu where
        zeros zeros_like _log_softmax _softmax
        bucketize linalg_vector_norm linspace repeat_interleave __lshift__ __rshift__ softplus log1p
        _foreach_add
        acos addcdiv aminmax argsort asin asinh atan atan2 bitwise_xor ceil celu complex cosh
        count_nonzero cumprod elu erfc erfinv exp2 expm1 eye fill_diagonal flip floor fmod frac glu
        hardsigmoid hardswish hardtanh im2col col2im isfinite isin isneginf isposinf leaky_relu lerp
        log10 log2 logical_xor logit masked_scatter mish nan_to_num norm one_hot
        polar prod reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d
        replication_pad2d replication_pad3d roll scatter_reduce searchsorted sign sinh take
        threshold trunc _prelu_kernel
    """,
    InFloat32: """
        adaptive_avg_pool2d _adaptive_avg_pool2d adaptive_avg_pool3d _adaptive_avg_pool3d avg_pool2d
        avg_pool3d adaptive_max_pool2d max_pool3d_with_indices
        addmv baddbmm dot mv native_group_norm std std_mean var var_mean
        affine_grid_generator grid_sampler_2d grid_sampler_3d
        upsample_bicubic2d _upsample_bicubic2d_aa upsample_bilinear2d _upsample_bilinear2d_aa
        upsample_linear1d upsample_trilinear3d upsample_nearest1d upsample_nearest2d
        upsample_nearest3d _upsample_nearest_exact1d _upsample_nearest_exact2d
        _upsample_nearest_exact3d
    """,
    WithWorkspace: "log_sigmoid_forward max_pool2d_with_indices native_batch_norm",
    Convolution: "_convolution",
    Copy: "copy _to_copy",
    Cast: "_npu_dtype_cast npu_dtype_cast",
    OnWholeStorage: "clone zero",
    FormatCast: "npu_format_cast _npu_format_cast",
    Matmul: "addmm bmm matmul mm",
    Indexed: """
        embedding gather index index_copy index_put scatter scatter_add index_add _index_put_impl
    """,
    IndexFill: "index_fill",
    RowIndexed: "index_copy_ index_select",
    TopK: "topk",
    Random: "normal uniform",
}
_MODELS = {name: model for model, names in _NAMES.items() for name in names.split()}


def model_of(op: OpOverload) -> Operator | None:
    name = op.overloadpacket.__name__
    model = _MODELS.get(name) or _MODELS.get(name.removesuffix("_"))
    return model and model(op)
