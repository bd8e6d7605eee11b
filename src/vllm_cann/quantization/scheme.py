"""A layer's quantization scheme, and the names of the tensors that a quantized layer loads."""

from dataclasses import dataclass

from vllm_cann.ops.quant import BITS, GROUP, QuantDtype, QuantSpec

# Every format converts its tensors to these. Each has one row for each output, so vLLM's weight
# loaders fuse and shard them all in the same way.
WEIGHT = "weight"  # one element to a byte; a format yields it first
OFFSETS = "weight_offset"  # [outputs, groups], for asymmetric weights
GROUPS = "weight_groups"  # each input's group, if they are scattered; the same in every row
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
    group_size: int = 0  # from the checkpoint's description, or 0 for scales per channel
    has_offsets: bool = False  # always; without this, a layer keeps those that are not zero
    is_scattered: bool = False  # a group's inputs are not side by side, as with GPTQ's desc_act

    @property
    def bits(self) -> int:
        return BITS[self.dtype]

    def groups(self, inputs: int) -> int:
        """The number of scales for each output, by the description. The last group may be short."""
        size = self.group_size
        return -(-inputs // size) if size and size % GROUP == 0 else 1

    def group_size_of(self, inputs: int, groups: int) -> int:
        """The group size of a layer with this many scales. ModelSlim may not describe it."""
        return self.group_size if 1 < groups == self.groups(inputs) else inputs // groups
