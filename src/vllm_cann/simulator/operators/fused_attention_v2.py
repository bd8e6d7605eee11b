"""The second version of fused infer attention, for sinks and for vllm-ascend's MLA decode."""

import torch

from vllm_cann.hardware import Chip
from vllm_cann.simulator.chips import A2_A3
from vllm_cann.simulator.errors import Source, require
from vllm_cann.simulator.operators.base import Blocks, Call, Results
from vllm_cann.simulator.operators.fused_attention import FusedInferAttention, attend_tnd
from vllm_cann.simulator.operators.limits import refuse_unmodelled, require_one_type, require_shape
from vllm_cann.simulator.operators.mla_decode import is_mla_call

_RENAMED = {
    "actual_seq_qlen": "actual_seq_lengths",
    "actual_seq_kvlen": "actual_seq_lengths_kv",
    "num_query_heads": "num_heads",
    "softmax_scale": "scale",
    "return_softmax_lse": "softmax_lse_flag",
}


class FusedInferAttentionV2(
    FusedInferAttention, name="npu::npu_fused_infer_attention_score_v2", chips=A2_A3
):
    """It runs the first version's kernels, under other names for some arguments."""

    def check(self, call: Call, chip: Chip) -> None:
        if call.learnable_sink is None:
            require(is_mla_call(call), "only MLA's decode and sinks are modelled", Source.ASSUMED)
        else:
            _check_sinks(call)
        for name in vars(call):
            if "quant" in name or name.endswith("_dtype"):
                refuse_unmodelled(call, {name: 0 if name.endswith("_mode") else None})
        super().check(_first_version(call), chip)

    def check_values(self, call: Call, chip: Chip) -> None:
        super().check_values(_first_version(call), chip)

    def blocks_used(self, call: Call, chip: Chip) -> Blocks:
        return super().blocks_used(_first_version(call), chip)

    def compute(self, call: Call, chip: Chip) -> Results:
        first = _first_version(call)
        if call.learnable_sink is None:
            return super().compute(first, chip)
        output, lse = attend_tnd(first)
        return output * (lse - call.learnable_sink[:, None]).sigmoid(), None


def _check_sinks(call: Call) -> None:
    refuse_unmodelled(call, {"return_softmax_lse": False, "query_rope": None})
    require(
        call.input_layout == "TND" and call.query.shape[-1] in (64, 128),
        "sinks need the TND layout and heads of 64 or 128",
        Source.CANN,
    )
    require_one_type(call, ("learnable_sink",), (torch.bfloat16,), Source.DOCS)
    require_shape(call, "learnable_sink", (call.num_query_heads,), Source.CANN)


def _first_version(call: Call) -> Call:
    schema = torch.ops.npu.npu_fused_infer_attention_score.default._schema
    defaults = {argument.name: argument.default_value for argument in schema.arguments}
    renamed = {_RENAMED.get(name, name): value for name, value in vars(call).items()}
    return Call(**defaults | renamed)
