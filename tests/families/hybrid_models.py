"""Tiny models whose layers keep a state, with the real sizes of heads."""

import torch
from transformers import AutoModelForCausalLM

from tests.engines import randomize, tiny_config

_COMMON = {"hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 3, "pad_token_id": 0}
_COMMON |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 1024}
_DELTA = {"head_dim": 256, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
_DELTA |= {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 64}
_EXPERTS |= {"shared_expert_intermediate_size": 64, "mlp_only_layers": [0]}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 64, "mamba_d_state": 128, "mamba_chunk_size": 16}
_GRANITE = {"layer_types": ["mamba", "attention", "mamba"], "num_attention_heads": 1}
_GRANITE |= {"num_local_experts": 0, "shared_intermediate_size": 192}
_GRANITE |= {"position_embedding_type": "nope", "attention_multiplier": 0.09}
_NEMOTRON = {"hybrid_override_pattern": "M*-M", "num_hidden_layers": 4, "head_dim": 128}
_NEMOTRON |= {"mamba_num_heads": 4, "mamba_head_dim": 64, "n_groups": 2, "chunk_size": 16}
_FALCON = {"mamba_d_ssm": 256, "head_dim": 128, "ssm_multipliers": [0.5, 1.5, 0.7, 1.2, 0.8]}
_MAMBA2 = {"hidden_size": 128, "num_hidden_layers": 2, "num_heads": 4, "n_groups": 1}

# Name: transformers' model type, and its configuration.
HYBRIDS = {
    "qwen3-next": ("qwen3_next", _COMMON | _DELTA | _EXPERTS),
    "qwen3.5": ("qwen3_5_text", _COMMON | _DELTA),
    "qwen3.5-moe": ("qwen3_5_moe_text", _COMMON | _DELTA | _EXPERTS | {"mlp_only_layers": []}),
    "granite": ("granitemoehybrid", _COMMON | _MAMBA | _GRANITE),
    "nemotron-h": ("nemotron_h", _COMMON | _NEMOTRON),
    "falcon-h1": ("falcon_h1", _COMMON | _MAMBA | _FALCON),
    "mamba2": ("mamba2", _MAMBA2 | {"chunk_size": 16}),
}


def hybrid_config(name, **changes):
    model_type, config = HYBRIDS[name]
    return tiny_config(model_type, config | changes)


def save_hybrid(name, folder, seed=0, **changes):
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(hybrid_config(name, **changes))
    randomize_hybrid(model).save_pretrained(folder)
    return str(folder)


@torch.no_grad()
def randomize_hybrid(model):
    randomize(model)
    for path, weight in model.named_parameters():
        if path.endswith("A_log"):  # some heads remember a whole prompt, so a lost state shows
            weight.copy_(torch.linspace(-6, 0, len(weight)))
        elif path.endswith("dt_bias"):
            weight.normal_(-1, 0.5)
        elif path.endswith("conv1d.weight"):
            weight.normal_(std=0.4)
    return model
