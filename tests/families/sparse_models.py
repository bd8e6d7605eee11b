"""Tiny models with sparse attention, with the real head sizes, and judges of their int8 caches."""

import json
import re

import torch
from transformers import AutoModelForCausalLM

from tests.engines import tiny_config
from tests.families.mla_models import LATENT
from tests.families.moe_models import save_mixture
from tests.quantized import Copy
from vllm_cann.ops.mla import round_rows

TOPK = 48
LAYER_LISTS = "layer_types", "mlp_layer_types", "indexer_types"  # which transformers can derive
_V3 = LATENT["DeepSeek-V3"][1] | {"index_topk": TOPK, "index_n_heads": 32}
_GLM = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}, "rms_norm_eps": 1e-6}
_GLM |= {"max_position_embeddings": 1024}

# Name: transformers' model type, and its configuration.
SPARSE = {"DeepSeek-V3.2": ("deepseek_v32", _V3), "GLM-5": ("glm_moe_dsa", _V3 | _GLM)}
# GLM's second layer has no indexer. Only transformers' own key says so.
_LAYERS = {"GLM-5": {"num_hidden_layers": 3, "indexer_types": ["full", "shared", "full"]}}


def sparse_config(name, **options):
    model_type, config = SPARSE[name]
    dense = {"first_k_dense_replace": 3}
    config = tiny_config(model_type, config | dense | _LAYERS.get(name, {}) | options)
    config.architectures = [type(config).__name__.replace("Config", "ForCausalLM")]
    return config


def save_sparse(name, folder, seed=0, **options):
    """With weights large enough that another selection changes the result."""
    config = sparse_config(name, **options)
    return save_mixture(config, folder, seed, lambda weight: 1.3 * weight.shape[-1] ** -0.5)


def save_as_modelslim(model, folder):
    """A copy with its indexers in W8A8, and with the entries for an int8 indexer."""
    copy, description = Copy(model, folder), {"indexer_quant_type": "INT8_DYNAMIC"}

    def quantize(tensors):
        description.update(dict.fromkeys(tensors, "FLOAT"))
        for name in [name for name in tensors if re.search(r"indexer\.w\w+\.weight", name)]:
            values, scales = round_rows(tensors[name])
            new = {name: values, f"{name}_scale": scales[:, None]}
            description.update(dict.fromkeys(new, "W8A8_DYNAMIC"))
            indexer = name.rsplit(".", 2)[0]
            description[f"{indexer}.quant_type"] = "INT8_DYNAMIC"
            tensors |= new | {f"{indexer}.{part}_rot": torch.eye(128) for part in "qk"}

    copy.change_tensors(quantize)
    copy.description.write_text(json.dumps(description))
    return str(copy)


def changed_transformers(model, dtype, int8=(), **changes):
    """A judge whose config has `changes`, and which rounds the outputs of the `int8` layers."""
    options = {"dtype": getattr(torch, dtype), "attn_implementation": "eager"}
    judge = AutoModelForCausalLM.from_pretrained(model, **options, **changes)
    for name, layer in judge.named_modules():
        if name.endswith(int8):
            layer.register_forward_hook(_through_int8)
    return torch.no_grad()(
        lambda tokens: judge(torch.tensor([tokens]), use_cache=False).logits[0].float()
    )


def _through_int8(layer, inputs, output):
    groups = output.float().unflatten(-1, (-1, 128))
    scales = groups.abs().amax(-1, keepdim=True) / 127
    return ((groups / scales).round() * scales).flatten(-2).to(output.dtype)
