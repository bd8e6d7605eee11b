"""What a quantized layer does, and the tensors that it loads, whatever the format."""

from dataclasses import dataclass

from vllm_cann.ops import ActivationQuant

# Each is a matrix with a row for each output, so all are fused and sharded alike.
WEIGHT = "weight"  # int8, one value to a byte; it comes first
OFFSETS = "weight_offset"  # [outputs, groups], if the weights are not symmetric
BIAS = "inner_bias"  # [outputs, 1]; a checkpoint may have one where the model has none
INPUT = "input_rounding"  # [outputs, 2]: a static input's scale and offset, alike in every row
SCALES = "weight_scale"  # [outputs, groups]; it comes last


@dataclass(frozen=True)
class Scheme:
    name: str
    bits: int
    activation_quant: ActivationQuant
    is_online: bool = False  # the checkpoint holds floats, and only `WEIGHT`
    group_size: int = 0  # as described, for weights that are made up; a real one's scales tell

    def groups(self, inputs: int) -> int:
        return max(1, inputs // (self.group_size or inputs))
