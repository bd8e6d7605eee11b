"""The float models, and how each checkpoint is made from one."""

from dataclasses import dataclass, field
from typing import ClassVar

VOCABULARY = 500
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_LLAMA = _SIZES | {"model_type": "llama", "head_dim": 64}
_QWEN3 = _SIZES | {"model_type": "qwen3", "head_dim": 64}
_EXPERTS = {"num_experts_per_tok": 2, "norm_topk_prob": True}
_DEEPSEEK = _SIZES | _EXPERTS | {"model_type": "deepseek_v3", "num_attention_heads": 2}
_DEEPSEEK |= {"q_lora_rank": 64, "kv_lora_rank": 512, "v_head_dim": 128}
_DEEPSEEK |= {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "first_k_dense_replace": 1}
_DEEPSEEK |= {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "moe_intermediate_size": 64}
_DEEPSEEK |= {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}
_TOWER = {"depth": 2, "hidden_size": 160, "num_heads": 2, "intermediate_size": 200}
_TOWER |= {"out_hidden_size": 128, "window_size": 56, "fullatt_block_indexes": [1]}
_VL = _SIZES | {"model_type": "qwen2_5_vl", "num_attention_heads": 2, "num_key_value_heads": 1}
_VL |= {"vision_config": _TOWER, "rope_scaling": {"type": "mrope", "mrope_section": [8, 12, 12]}}
_VL |= {"vision_start_token_id": 496, "vision_end_token_id": 497}
_VL |= {"image_token_id": 498, "video_token_id": 499}
_SMALL = {"intermediate_size": 192, "tie_word_embeddings": True}
_SMALL_MOE = _EXPERTS | {"model_type": "qwen3_moe", "num_experts": 4, "moe_intermediate_size": 128}
_NEXT = {"model_type": "qwen3_next", "layer_types": ["linear_attention", "full_attention"]}
_NEXT |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "head_dim": 128}
_NEXT |= {"shared_expert_intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
FAMILIES = {
    "llama": _LLAMA | {"head_dim": 32},  # m4 fails unless the heads add up to the hidden size
    "llama-biased": _LLAMA | {"attention_bias": True, "mlp_bias": True},
    "qwen2": _SIZES | {"model_type": "qwen2"},
    "qwen3": _QWEN3,
    "qwen3-tied": _QWEN3 | {"attention_bias": True, "tie_word_embeddings": True},
    "qwen3-moe": _QWEN3
    | _EXPERTS
    | {"model_type": "qwen3_moe", "num_experts": 4, "moe_intermediate_size": 256},
    "deepseek-v3": _DEEPSEEK,
    "qwen2.5-vl": _VL,
    "qwen3-next": _QWEN3 | _SMALL_MOE | _NEXT,
    "small": _LLAMA | _SMALL | {"attention_bias": True, "num_attention_heads": 2},
    "small-moe": _QWEN3 | _SMALL | _SMALL_MOE | {"num_attention_heads": 2},
}


@dataclass
class Recipe:
    # The packages of the environment that writes it. ModelSlim needs an older transformers.
    tools: ClassVar = "msmodelslim==26.1.0", "torch==2.13.0", "transformers==4.51.0"

    family: str
    dtype: str = field(default="bfloat16", kw_only=True)
    adapter: str = field(default="default", kw_only=True)


@dataclass
class V1(Recipe):
    """`msmodelslim quant` with the current pipeline."""

    steps: list
    save: dict = field(default_factory=dict)

    def plan(self, texts):
        save = [{"type": "ascendv1_saver"} | self.save]
        spec = {"dataset": texts, "process": self.steps, "save": save}
        return {"apiversion": "modelslim_v1", "spec": spec}


@dataclass
class V0(Recipe):
    """`msmodelslim quant` with the older pipeline."""

    options: dict

    def plan(self, texts):
        spec = {"calib_dataset": texts, "calib_cfg": self.options}
        return {"apiversion": "modelslim_v0", "spec": spec}


@dataclass
class Calibrated(Recipe):
    """The older pipeline through ModelSlim's `Calibrator` class."""

    options: dict
    save: dict
    outliers: str | None = None
    has_data: bool = True  # with data, it crashes if a sample leaves an expert without a token


@dataclass
class Compressed(Recipe):
    """The compressed-tensors library."""

    tools: ClassVar = ()  # the project has it

    inputs: dict | None
    weights: dict = field(default_factory=lambda: {"strategy": "channel"})
    format: str = "int-quantized"
    ignore: tuple[str, ...] = ("lm_head",)

    def config(self):
        int8 = {"num_bits": 8, "type": "int"}
        group = {"targets": ["Linear"], "weights": int8 | self.weights}
        group["input_activations"] = self.inputs and int8 | self.inputs
        return {"config_groups": {"group_0": group}, "ignore": [*self.ignore]}


@dataclass
class Awq(Recipe):
    tools: ClassVar = "autoawq==0.2.9", "torch==2.14.0", "transformers==4.51.0"

    group_size: int


@dataclass
class Gptq(Recipe):
    tools: ClassVar = "gptqmodel==7.7.0", "transformers==5.25.1"

    options: dict


def _rounding(scope, dtype="int8", symmetric=True, method="minmax", **more):
    return {"scope": scope, "dtype": dtype, "symmetric": symmetric, "method": method} | more


def _linears(inputs, weights=None, include=("*_proj",), exclude=()):
    qconfig = {"act": inputs, "weight": weights or _rounding("per_channel")}
    names = {"include": list(include), "exclude": list(exclude)}
    return {"type": "linear_quant", "qconfig": qconfig} | names


_STATIC = _rounding("per_tensor", symmetric=False)
_DYNAMIC = _rounding("per_token")
_FLOAT = _rounding("per_tensor", "float", method="none")
# Of the current pipeline's methods, only GPTQ gives int8 weights groups. It and the shift below
# crash on a bfloat16 model.
_GROUPS = _rounding("per_group", symmetric=False, method="gptq", ext={"group_size": 64})
_CACHE = {"type": "dynamic_cache", "qconfig": _rounding("per_channel", symmetric=False)}
_SHIFT = {"type": "iter_smooth", "alpha": 0.5, "symmetric": False}
_SHIFT |= {"enable_subgraph_type": ["norm-linear"]}
_W4A8 = {"w_bit": 4, "group_size": 64, "is_dynamic": True, "is_lowbit": True, "open_outlier": False}
_ROUTERS = [f"model.layers.{layer}.mlp.gate" for layer in range(2)]
_OLD_FORMAT = {"save_type": ["safe_tensor"]}
_W4A16 = {"w_bit": 4, "a_bit": 16, "w_sym": False, "mm_tensor": False}
_IN_GROUPS = {"group_size": 64, "is_lowbit": True, "open_outlier": False}
_NEW_FORMAT = {"save_type": ["ascendV1"]}
_MXFP8, _MXFP4 = _rounding("per_block", "mxfp8"), _rounding("per_block", "mxfp4")
_DESC_ACT = {"bits": 4, "group_size": 64, "sym": False, "desc_act": True, "act_group_aware": False}

RECIPES = {
    "w8a8": V1("qwen3-tied", [_linears(_STATIC, exclude=["model.layers.1.mlp.down_proj"])]),
    "w8a8-float16": V1("qwen2", [_linears(_STATIC)], dtype="float16"),
    "w8a8-dynamic": Calibrated(
        "llama-biased",
        {"is_dynamic": True, "mm_tensor": False, "disable_last_linear": False},
        {"save_type": ["ascendV1"], "part_file_size": 1},
    ),
    "w8a16": V1("qwen2", [_linears(_FLOAT)], {"part_file_size": 0}),
    "w8a16-asymmetric": V0("llama-biased", {"a_bit": 16, "w_sym": False, "mm_tensor": False}),
    "w8a16-group": V1("llama-biased", [_linears(_FLOAT, _GROUPS)], dtype="float32"),
    "w4a8-channel": V1("llama-biased", [_linears(_DYNAMIC, _rounding("per_channel", "int4"))]),
    "w4a8-group": V0("llama-biased", _W4A8),
    "w4a8-group-old": Calibrated("llama-biased", _W4A8, _OLD_FORMAT),
    "c8": V1("qwen3", [_linears(_STATIC), _CACHE]),
    "mixed": V1(
        "qwen3",
        [
            _linears(_STATIC, include=["*.self_attn.*_proj"]),
            _linears(_DYNAMIC, include=["*.mlp.*_proj"], exclude=["model.layers.0.mlp.*"]),
        ],
    ),
    "norm-bias": V1("qwen3", [_SHIFT, _linears(_STATIC)], adapter="Qwen3-8B", dtype="float32"),
    "norm-bias-old": Calibrated("llama", {"mm_tensor": False}, _OLD_FORMAT, outliers="m4"),
    "compressed-dynamic": Compressed("qwen2", {"strategy": "token", "dynamic": True}),
    "compressed-static": Compressed("llama-biased", {"strategy": "tensor", "symmetric": False}),
    "families/moe-w8a8": V1("qwen3-moe", [_linears(_DYNAMIC, include=["model.layers.*"])]),
    "families/moe-w4a8-group": Calibrated(
        "qwen3-moe",
        _W4A8 | {"disable_names": _ROUTERS},
        {"save_type": ["ascendV1"]},
        has_data=False,
    ),
    "families/deepseek-w4a8": V1(
        "deepseek-v3",
        [
            _linears(_STATIC, include=["*.self_attn.*"], exclude=["*.1.self_attn.kv_b_proj"]),
            _linears(_DYNAMIC, include=["*.mlp.*_proj"], exclude=["*.mlp.experts.*"]),
            _linears(_DYNAMIC, _rounding("per_channel", "int4"), include=["*.mlp.experts.*"]),
        ],
    ),
    "families/vl-w8a8": Calibrated(
        "qwen2.5-vl",
        {"mm_tensor": False, "disable_names": ["visual.blocks.0.mlp.down_proj"]},
        {"save_type": ["ascendV1"]},
    ),
    "formats/awq": Awq("small", 64, dtype="float16"),
    "formats/awq-moe": Awq("small-moe", 32, dtype="float16"),
    "formats/gptq": Gptq("small", {"bits": 4, "group_size": 128, "desc_act": False}),
    "formats/gptq-desc-act": Gptq("small", _DESC_ACT),
    "formats/gptq-desc-act-moe": Gptq("small-moe", _DESC_ACT),
    "formats/gptq-int8": Gptq("small", _DESC_ACT | {"bits": 8, "format": "gptq_v2"}),
    "formats/w4a16-channel": Calibrated("qwen2", _W4A16, _NEW_FORMAT),
    "formats/w4a16-group": Calibrated("qwen2", _W4A16 | _IN_GROUPS, _NEW_FORMAT),
    "formats/mx": V1(
        "small",
        [
            _linears(_MXFP8, _MXFP8, include=["*.self_attn.*_proj"]),
            _linears(_MXFP4, _MXFP4, include=["*.mlp.*_proj"]),
        ],
    ),
}

_INT4 = {"num_bits": 4, "strategy": "group", "group_size": 32}
_MX = {"type": "float", "strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
_BUT_EXPERTS = "lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.\w+_proj.*"
_PACKED = "pack-quantized"
# The tests write these themselves, so they are not committed.
UNCOMMITTED = {
    "w4a16": Compressed("small", None, _INT4 | {"symmetric": False, "group_size": 64}, _PACKED),
    "w8a16": Compressed("small-moe", None, _INT4 | {"num_bits": 8}, _PACKED),
    "w4a8": Compressed("small", {"strategy": "token", "dynamic": True}, _INT4),
    "kimi": Compressed("deepseek-v3", None, _INT4, _PACKED, _BUT_EXPERTS),
    "deepseek": Compressed("deepseek-v3", None, _INT4, _PACKED),
    "qwen3-next": Compressed("qwen3-next", None, _INT4 | {"symmetric": False}, _PACKED),
    "mxfp4": Compressed("small-moe", None, _MX | {"num_bits": 4}, f"mxfp4-{_PACKED}"),
    "mxfp8": Compressed("small-moe", None, _MX, "mxfp8-quantized"),
}
