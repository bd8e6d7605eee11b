"""A layer's quantization scheme, and the names of the tensors that a quantized layer loads."""

from dataclasses import dataclass

from vllm_cann.ops.quant import BITS, GROUP, QuantDtype, QuantSpec

# Every format converts its tensors to these. Each has one row for each output, so vLLM's weight
# loaders fuse and shard them all in the same way.
WEIGHT = "weight"  # one element to a byte; a format yields it first
OFFSETS = "weight_offset"  # [outputs, groups], for asymmetric weights
BIAS = "inner_bias"  # [outputs, 1]; a checkpoint may have a bias where the model has none
INPUT = "input_quant"  # [outputs, 2]: a static input's scale and offset, the same in every row
SCALES = "weight_scale"  # [outputs, groups]; a format yields it last


@dataclass(frozen=True)
class Scheme:
    """How a layer is quantized, as far as is known before its tensors are read.

    The weight's `QuantSpec` is made later, because only the scales' shape gives its blocks.
    """

    name: str
    dtype: QuantDtype  # of the weight
    input_spec: QuantSpec | None  # None if activations stay floats
    is_online: bool = False  # the checkpoint has only a float `WEIGHT`, which is quantized on load
    group_size: int = 0  # from the checkpoint's description; used only for dummy weights

    @property
    def bits(self) -> int:
        return BITS[self.dtype]

    def groups(self, inputs: int) -> int:
        """The number of scales in each row of a dummy weight."""
        size = self.group_size
        return inputs // size if size and size % GROUP == 0 and inputs % size == 0 else 1
