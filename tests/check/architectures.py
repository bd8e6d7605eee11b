"""Public models at full size, as folders with a config.json and a ModelSlim description alone."""

import json
import re


def _model(name, kind, hidden, layers, heads, kv_heads, inner, vocabulary, positions, **more):
    return {
        **{"architectures": [name], "model_type": kind, "torch_dtype": "bfloat16"},
        **{"hidden_size": hidden, "num_hidden_layers": layers, "intermediate_size": inner},
        **{"num_attention_heads": heads, "num_key_value_heads": kv_heads, "hidden_act": "silu"},
        **{"vocab_size": vocabulary, "max_position_embeddings": positions, "rope_theta": 1e6},
        **{"rms_norm_eps": 1e-6, "tie_word_embeddings": False, **more},
    }


def _qwen3(*sizes, **more):
    return _model("Qwen3ForCausalLM", "qwen3", *sizes, 151936, 40960, head_dim=128) | more


def _qwen3_moe(*sizes, width):
    experts = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": width}
    kind = {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe"}
    return _qwen3(*sizes) | kind | experts | {"norm_topk_prob": True}


def _eagle3(hidden, heads, inner, vocabulary):
    sizes = hidden, 1, heads, 8, inner, vocabulary, 40960
    return _model("Eagle3LlamaForCausalLM", "llama", *sizes, head_dim=128, draft_vocab_size=32000)


_PADDLE_OCR = {
    **{"architectures": ["PaddleOCRVLForConditionalGeneration"], "model_type": "paddleocr_vl"},
    "dtype": "bfloat16",
    "rope_scaling": {"rope_type": "default", "mrope_section": [16, 24, 24]},
}
_DEEPSEEK_OCR_2 = {
    **{"architectures": ["DeepseekOCR2ForCausalLM"], "model_type": "deepseek_vl_v2"},
    **{"dtype": "bfloat16", "tile_tag": "2D", "vision_config": {"image_size": 1024}},
    "projector_config": {"input_dim": 896, "n_embed": 1280, "projector_type": "linear"},
    "language_config": _model(
        *("DeepseekV2ForCausalLM", "deepseek_v2", 1280, 12, 10, 10, 6848, 129280, 8192),
        **{"n_routed_experts": 64, "n_shared_experts": 2, "num_experts_per_tok": 6},
        **{"moe_intermediate_size": 896, "first_k_dense_replace": 1, "use_mla": False},
        **{"kv_lora_rank": None, "q_lora_rank": None, "qk_nope_head_dim": 0, "v_head_dim": 0},
        **{"qk_rope_head_dim": 0, "n_group": 1, "topk_group": 1, "topk_method": "greedy"},
    ),
}
_HY3_CUT = {
    **{"architectures": ["HYV3ForCausalLM"], "model_type": "hy_v3", "dtype": "bfloat16"},
    **{"num_hidden_layers": 2, "first_k_dense_replace": 1, "num_nextn_predict_layers": 1},
    **{"num_experts": 16, "expert_hidden_dim": 1536, "qk_norm": True, "route_norm": True},
    **{"moe_router_use_sigmoid": True, "moe_router_enable_expert_bias": True},
}
_DFLASH = {
    "architectures": ["DFlashDraftModel"],
    "dflash_config": {"mask_token_id": 151669, "target_layer_ids": [1, 9, 17, 25, 33]},
}
DEEPSEEK_V3 = _model(
    *("DeepseekV3ForCausalLM", "deepseek_v3", 7168, 61, 128, 128, 18432, 129280, 163840),
    **{"q_lora_rank": 1536, "kv_lora_rank": 512, "v_head_dim": 128, "rope_theta": 10000},
    **{"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "num_nextn_predict_layers": 1},
    **{"n_routed_experts": 256, "n_shared_experts": 1, "num_experts_per_tok": 8},
    **{"moe_intermediate_size": 2048, "first_k_dense_replace": 3, "moe_layer_freq": 1},
    **{"n_group": 8, "topk_group": 4, "topk_method": "noaux_tc", "scoring_func": "sigmoid"},
    **{"routed_scaling_factor": 2.5, "norm_topk_prob": True},
    rope_scaling={
        **{"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096},
        **{"beta_fast": 32, "beta_slow": 1, "mscale": 1.0, "mscale_all_dim": 1.0},
    },
)
_INDEXER = {"index_topk": 2048, "index_head_dim": 128, "index_n_heads": 64}
_DEEPSEEK_V32 = DEEPSEEK_V3 | _INDEXER
_DEEPSEEK_V32 |= {"architectures": ["DeepseekV32ForCausalLM"], "model_type": "deepseek_v32"}
_GLM5 = _DEEPSEEK_V32 | _model(
    *("GlmMoeDsaForCausalLM", "glm_moe_dsa", 6144, 78, 64, 64, 12288, 154880, 202752),
    **{"q_lora_rank": 2048, "qk_nope_head_dim": 192, "v_head_dim": 256, "index_n_heads": 32},
    **{"n_group": 1, "topk_group": 1, "rope_scaling": None},
)
# The other sizes are transformers' defaults, which are those of the published model.
_DOTS3 = {"architectures": ["Dots3NoteForCausalLM"], "model_type": "dots3_note"}
_DOTS3 |= {"dtype": "bfloat16", "sliding_window_size": 513}
_GLM = _model(
    *("Glm4MoeForCausalLM", "glm4_moe", 5120, 92, 96, 8, 12288, 151552, 202752),
    **{"head_dim": 128, "partial_rotary_factor": 0.5, "attention_bias": True, "use_qk_norm": True},
    **{"n_routed_experts": 160, "n_shared_experts": 1, "num_experts_per_tok": 8},
    **{"moe_intermediate_size": 1536, "first_k_dense_replace": 3, "num_nextn_predict_layers": 1},
    **{"n_group": 1, "topk_group": 1, "routed_scaling_factor": 2.5, "norm_topk_prob": True},
)
_MINIMAX = _model(
    *("MiniMaxM2ForCausalLM", "minimax_m2", 3072, 62, 48, 8, 1536, 200064, 196608),
    **{"head_dim": 128, "rotary_dim": 64, "use_qk_norm": True, "qk_norm_type": "per_layer"},
    **{"num_local_experts": 256, "num_experts_per_tok": 8, "scoring_func": "sigmoid"},
    use_routing_bias=True,
)
_QWEN3_NEXT = _model(
    *("Qwen3NextForCausalLM", "qwen3_next", 2048, 48, 16, 2, 5120, 151936, 262144),
    **{"head_dim": 256, "partial_rotary_factor": 0.25, "full_attention_interval": 4},
    **{"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_conv_kernel_dim": 4},
    **{"linear_num_key_heads": 16, "linear_num_value_heads": 32, "norm_topk_prob": True},
    **{"num_experts": 512, "num_experts_per_tok": 10, "moe_intermediate_size": 512},
    shared_expert_intermediate_size=512,
)
_QWEN35 = _model(
    *("Qwen3_5ForCausalLM", "qwen3_5_text", 2048, 24, 8, 2, 6144, 248320, 262144),
    **{"head_dim": 256, "linear_num_key_heads": 16, "linear_num_value_heads": 16},
    **{"mtp_num_hidden_layers": 1, "mamba_ssm_dtype": "float32", "tie_word_embeddings": True},
)
_QWEN35_VL = {
    **{"architectures": ["Qwen3_5ForConditionalGeneration"], "model_type": "qwen3_5"},
    **{"torch_dtype": "bfloat16", "tie_word_embeddings": True, "text_config": _QWEN35},
    "vision_config": {"depth": 24, "hidden_size": 1024, "out_hidden_size": 2048},
}
_QWEN25 = _model("Qwen2ForCausalLM", "qwen2", 3584, 28, 28, 4, 18944, 152064, 32768)
_QWEN25_VL = _QWEN25 | {
    **{"architectures": ["Qwen2_5_VLForConditionalGeneration"], "model_type": "qwen2_5_vl"},
    "max_position_embeddings": 128000,
    "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]},
    "vision_config": {
        **{"depth": 32, "hidden_size": 1280, "intermediate_size": 3420, "num_heads": 16},
        **{"out_hidden_size": 3584, "patch_size": 14, "spatial_merge_size": 2, "window_size": 112},
        **{"fullatt_block_indexes": [7, 15, 23, 31], "tokens_per_second": 2},
    },
}
_PANGU = _model(
    *("PanguProMoEForCausalLM", "PanguProMoE", 5120, 48, 40, 8, 0, 153376, 131072),
    **{"num_experts": 64, "num_experts_per_tok": 8, "moe_intermediate_size": 1344},
    shared_expert_intermediate_size=5376,
)
_GPT_OSS = {"architectures": ["GptOssForCausalLM"], "model_type": "gpt_oss", "dtype": "bfloat16"}
_GPT_OSS |= {"num_hidden_layers": 24, "num_local_experts": 32}  # the rest are the defaults
_GPT_OSS["quantization_config"] = {
    "quant_method": "mxfp4",
    "modules_to_not_convert": [
        *("model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head")
    ],
}
_GEMMA4_DFLASH = _DFLASH | {
    "layer_types": ["sliding_attention"] * 4 + ["full_attention"],
    **{"sliding_window": 2048, "use_sliding_window": True, "vocab_size": 262144},
}
_GEMMA4 = {
    **{"architectures": ["Gemma4ForConditionalGeneration"], "model_type": "gemma4"},
    "dtype": "bfloat16",
    "text_config": {
        **{"hidden_size": 5376, "num_hidden_layers": 60, "intermediate_size": 21504},
        **{"num_attention_heads": 32, "num_key_value_heads": 16, "num_global_key_value_heads": 4},
        **{"attention_k_eq_v": True, "sliding_window": 1024, "hidden_size_per_layer_input": 0},
        **{"max_position_embeddings": 262144, "use_bidirectional_attention": "vision"},
    },
    "vision_config": {
        **{"hidden_size": 1152, "num_hidden_layers": 27, "intermediate_size": 4304, "head_dim": 72},
        **{"num_attention_heads": 16, "num_key_value_heads": 16, "default_output_length": 280},
    },
}
_WHISPER = {
    **{"architectures": ["WhisperForConditionalGeneration"], "model_type": "whisper"},
    **{"d_model": 1280, "num_mel_bins": 128, "vocab_size": 51866, "torch_dtype": "float16"},
    **{"encoder_layers": 32, "encoder_attention_heads": 20, "encoder_ffn_dim": 5120},
    **{"decoder_layers": 32, "decoder_attention_heads": 20, "decoder_ffn_dim": 5120},
}
# The sizes that these three leave out are the defaults of transformers' classes.
_COHERE_TRANSCRIBE = {
    **{"architectures": ["CohereAsrForConditionalGeneration"], "model_type": "cohere_asr"},
    "torch_dtype": "bfloat16",
}
_QWEN3_ASR = {
    **{"architectures": ["Qwen3ASRForConditionalGeneration"], "model_type": "qwen3_asr"},
    "audio_config": {"output_dim": 2048, "conv_chunksize": 500, "max_source_positions": 1500},
    "torch_dtype": "bfloat16",
}
_QWEN3_OMNI = {
    **{"architectures": ["Qwen3OmniMoeForConditionalGeneration"], "model_type": "qwen3_omni_moe"},
    "torch_dtype": "bfloat16",
    "thinker_config": {
        "model_type": "qwen3_omni_moe_thinker",
        "text_config": _qwen3_moe(2048, 48, 32, 4, 6144, width=768)
        | {"model_type": "qwen3_omni_moe_text", "architectures": None, "vocab_size": 152064}
        | {"rope_scaling": {"mrope_interleaved": True, "mrope_section": [24, 20, 20]}},
        "vision_config": {
            "out_hidden_size": 2048,
            "image_size": 768,
            "apply_vit_abs_pos_embed": True,
        },
        "audio_config": {"output_dim": 2048, "n_window": 50, "n_window_infer": 800},
    },
}
_QWEN3_8B, _QWEN3_32B = _qwen3(4096, 36, 32, 8, 12288), _qwen3(5120, 64, 64, 8, 25600)
_QWEN3_235B = _qwen3_moe(4096, 94, 64, 4, 12288, width=1536)
_KIMI_K2 = DEEPSEEK_V3 | {
    **{"num_attention_heads": 64, "num_key_value_heads": 64, "vocab_size": 163840},
    **{"n_routed_experts": 384, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1},
    "num_nextn_predict_layers": 0,
}
_AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"}
_INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}
_INT4_EXPERTS = {
    **{"quant_method": "compressed-tensors", "format": "pack-quantized"},
    "config_groups": {"group_0": {"targets": ["Linear"], "weights": _INT4}},
    "ignore": ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.\w+_proj.*"],
}
_KIMI_K25 = {
    **{"architectures": ["KimiK25ForConditionalGeneration"], "model_type": "kimi_k25"},
    **{"dtype": "bfloat16", "tie_word_embeddings": False, "projection_hidden_size": 1152},
    "text_config": _KIMI_K2
    | {"max_position_embeddings": 262144, "quantization_config": _INT4_EXPERTS},
}

# By the last part of a model's name: its configuration, and the schemes of its attention, its
# dense MLPs and its experts.
_W8A8 = "W8A8", "W8A8_DYNAMIC", "W8A8_DYNAMIC"
MODELS = {
    "DeepSeek-V3": (DEEPSEEK_V3, None),
    "DeepSeek-R1-W8A8": (DEEPSEEK_V3, _W8A8),
    "DeepSeek-V3.1-W8A8": (DEEPSEEK_V3, _W8A8),
    "DeepSeek-V3.2-W8A8": (_DEEPSEEK_V32, _W8A8),
    "GLM-5.1-w4a8": (_GLM5, ("W8A8", "W8A8_DYNAMIC", "W4A8_DYNAMIC")),
    "DeepSeek-R1-w4a8": (DEEPSEEK_V3, ("W8A8", "W8A8_DYNAMIC", "W4A8_DYNAMIC")),
    "DeepSeek-R1-w4a8-cut": (
        DEEPSEEK_V3 | {"num_hidden_layers": 4},
        ("W8A8", "W8A8_DYNAMIC", "W4A8_DYNAMIC"),
    ),
    "Kimi-K2-Thinking": (_KIMI_K2 | {"quantization_config": _INT4_EXPERTS}, None),
    "Kimi-K2.5": (_KIMI_K25, None),
    "Qwen3-0.6B": (_qwen3(1024, 28, 16, 8, 3072, tie_word_embeddings=True), None),
    "Qwen3-Embedding-0.6B": (_qwen3(1024, 28, 16, 8, 3072, tie_word_embeddings=True), None),
    "Qwen3-8B": (_QWEN3_8B, None),
    "Qwen3-8B-AWQ": (_QWEN3_8B | {"quantization_config": _AWQ}, None),
    "Qwen3-8B-DFlash-b16": (_qwen3(4096, 5, 32, 8, 12288, **_DFLASH), None),
    "Qwen3-8B-W4A8": (_QWEN3_8B, ["W4A8_DYNAMIC"] * 3),
    "Qwen3-8B-w8a8sc": (_QWEN3_8B, ["W8A8SC"] * 3),
    "Qwen3-32B": (_QWEN3_32B, None),
    "Qwen3-32B-W8A8": (_QWEN3_32B, _W8A8),
    "Qwen3-32B-eagle3": (_eagle3(5120, 64, 25600, 151936), None),
    "Qwen3-30B-A3B": (_qwen3_moe(2048, 48, 32, 4, 6144, width=768), None),
    "Qwen3-235B-A22B": (_QWEN3_235B, None),
    "Qwen3-235B-A22B-W8A8": (_QWEN3_235B, _W8A8),
    "Qwen3-Next-80B-A3B-Instruct": (_QWEN3_NEXT, None),
    "Qwen3.5-2B": (_QWEN35_VL, None),
    "Qwen2.5-7B-Instruct": (_QWEN25, None),
    "Qwen2.5-VL-7B-Instruct": (_QWEN25_VL, None),
    "GLM-4.7-W8A8-floatmtp": (_GLM, _W8A8),
    "MiniMax-M2.7-w8a8-QuaRot": (_MINIMAX, _W8A8),
    "MiniMax-M2-eagle3": (_eagle3(3072, 24, 8192, 200064), None),
    "gpt-oss-20b": (_GPT_OSS, None),
    "dots3-note-prev": (_DOTS3, None),
    "gemma-4-31B-it": (_GEMMA4, None),
    "gemma-4-DFlash": (_qwen3(5376, 5, 64, 8, 10752, **_GEMMA4_DFLASH), None),
    "pangu-pro-moe-model": (_PANGU, None),
    "PaddleOCR-VL": (_PADDLE_OCR, None),
    "DeepSeek-OCR-2": (_DEEPSEEK_OCR_2, None),
    "Hy3-cut": (_HY3_CUT, None),
    "whisper-large-v3": (_WHISPER, None),
    "cohere-transcribe-03-2026": (_COHERE_TRANSCRIBE, None),
    "Qwen3-ASR-1.7B": (_QWEN3_ASR, None),
    "Qwen3-Omni-30B-A3B-Instruct": (_QWEN3_OMNI, None),
}
_TENSORS = {
    "W8A8": ("weight", "quant_bias", "input_scale", "input_offset", "deq_scale"),
    "W4A8_DYNAMIC": ("weight", "weight_scale", "weight_offset", "weight_scale_second"),
}


def save_those_in(launch, parent):
    for name in {*re.findall(r"[\w.-]+", launch)} & MODELS.keys():
        save(name, parent)


def save(name, parent):
    config, schemes = MODELS[name]
    if (folder := parent / name).exists():
        return folder
    folder.mkdir()
    if config is _PANGU:
        save_pangu_config(folder, config)
    else:
        (folder / "config.json").write_text(json.dumps(config))
    if schemes:
        layers = config["num_hidden_layers"]
        layers += config.get("num_nextn_predict_layers", 0) * ("floatmtp" not in name)
        description = {"version": "1.0.0", "group_size": 256 * ("W4A8_DYNAMIC" in schemes)}
        for module, scheme in _linear_layers(config, layers, *schemes):
            leaves = _TENSORS.get(scheme, ("weight", "weight_scale", "weight_offset"))
            description |= {f"{module}.{leaf}": scheme for leaf in leaves}
        (folder / "quant_model_description.json").write_text(json.dumps(description))
    return folder


def save_pangu_config(folder, config):
    from tests.families.pangu import CONFIG, CONFIG_CLASS

    (folder / "config.json").write_text(json.dumps(config | {"auto_map": CONFIG["auto_map"]}))
    (folder / "configuration_pangu_moe.py").write_text(CONFIG_CLASS)


def _linear_layers(config, layers, attention, dense, routed):
    names = "n_routed_experts", "num_experts", "num_local_experts"
    experts = next((config[name] for name in names if name in config), 0)
    projections = ["q_proj", "k_proj", "v_proj", "o_proj"]
    if "kv_lora_rank" in config:
        projections = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"]
        projections += ["indexer.wq_b"] * ("index_topk" in config)
    mlp, parts = "mlp", ("gate_proj", "up_proj", "down_proj")
    if config["model_type"] == "minimax_m2":
        mlp, parts = "block_sparse_moe", ("w1", "w3", "w2")
    for number in range(layers):
        layer = f"model.layers.{number}"
        yield from ((f"{layer}.self_attn.{name}", attention) for name in projections)
        blocks = {mlp: dense}
        if experts and number >= config.get("first_k_dense_replace", 0):
            blocks = {f"{mlp}.experts.{expert}": routed for expert in range(experts)}
            blocks |= {"mlp.shared_experts": dense} if config.get("n_shared_experts") else {}
        yield from (
            (f"{layer}.{b}.{part}", scheme) for b, scheme in blocks.items() for part in parts
        )
