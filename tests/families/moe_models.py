"""Tiny mixtures of experts, with the real head sizes."""

import torch
from transformers import AutoModelForCausalLM

from tests.engines import tiny_config

_DECODER = {
    "hidden_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "pad_token_id": 0,
    "num_experts_per_tok": 4,
}
_NARROW = {"head_dim": 128, "intermediate_size": 128, "moe_intermediate_size": 64}
_GRANITE = {"num_attention_heads": 2, "num_key_value_heads": 1, "tie_word_embeddings": True}
_GRANITE |= {"embedding_multiplier": 3.0, "attention_multiplier": 0.1, "residual_multiplier": 0.5}
_GLM = {"n_routed_experts": 16, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5}
_GLM |= {"attention_bias": True, "use_qk_norm": True, "max_position_embeddings": 131072}
# A limit that many values reach, and a window that is shorter than the prompts.
_GPT_OSS = {"head_dim": 64, "intermediate_size": 64, "num_local_experts": 8, "swiglu_limit": 2.0}
_GPT_OSS |= {"sliding_window": 12, "max_position_embeddings": 131072}

# Name: transformers' model type, and its configuration.
MOE = {
    "Qwen3-MoE": ("qwen3_moe", _DECODER | _NARROW | {"num_experts": 16, "norm_topk_prob": True}),
    "Granite MoE": (
        "granitemoe",
        _DECODER
        | _GRANITE
        | {"num_local_experts": 8, "intermediate_size": 64, "logits_scaling": 2.0},
    ),
    "Qwen2-MoE": (
        "qwen2_moe",
        _DECODER | _NARROW | {"num_experts": 8, "shared_expert_intermediate_size": 96},
    ),
    "gpt-oss": ("gpt_oss", _DECODER | _GPT_OSS),
    "GLM-4.5": ("glm4_moe", _DECODER | _NARROW | _GLM | {"num_hidden_layers": 3}),
}


def save_mixture(config, folder, seed, deviation=lambda weight: 0.12):
    """Unlike `randomize`, this reaches a router's bias, which is no parameter."""
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for weight in model.state_dict().values():
            if weight.dim() > 1:
                weight.normal_(std=deviation(weight))
            else:
                weight.add_(torch.randn_like(weight) * 0.2)
    model.bfloat16().save_pretrained(folder)
    return str(folder)


def save_moe(name, folder, seed=0, **options):
    """With weights large enough that a wrong expert, weight or bias changes the result."""
    model_type, config = MOE[name]
    return save_mixture(tiny_config(model_type, config | options), folder, seed)
