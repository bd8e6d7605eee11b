"""Tiny DeepSeek models, with the real head sizes and the real YaRN."""

from tests.engines import tiny_config
from tests.families.moe_models import save_mixture

_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 40.0, "beta_fast": 32.0}
_YARN |= {"beta_slow": 1.0, "original_max_position_embeddings": 4096, "mscale": 1.0}
_DECODER = {
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 163840,
    "pad_token_id": 0,
    "first_k_dense_replace": 2,
    "moe_intermediate_size": 64,
    "n_routed_experts": 16,
    "num_experts_per_tok": 4,
}
_V2 = {"q_lora_rank": None, "n_group": 1, "topk_group": 1}
_V2 |= {"rope_parameters": _YARN | {"mscale_all_dim": 0.707}}  # so that the table is scaled too
_V3 = {"q_lora_rank": 96, "n_group": 4, "topk_group": 2, "topk_method": "noaux_tc"}
_V3 |= {"scoring_func": "sigmoid", "rope_parameters": _YARN | {"mscale_all_dim": 1.0}}

# Name: transformers' model type, and its configuration.
LATENT = {
    "DeepSeek-V2": ("deepseek_v2", _DECODER | _V2),
    "DeepSeek-V3": ("deepseek_v3", _DECODER | _V3),
}


def save_latent(name, folder, seed=0, **options):
    """With weights large enough that a wrong mask, rope or scale changes the result."""
    model_type, config = LATENT[name]
    return save_mixture(
        tiny_config(model_type, config | options),
        folder,
        seed,
        lambda weight: 1.3 * weight.shape[-1] ** -0.5,
    )
