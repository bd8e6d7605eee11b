"""A tiny Pangu Pro MoE, and a plain implementation of it, as transformers has none."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional

from tests.engines import VOCABULARY

HIDDEN, HEAD, EXPERTS, GROUPS, LAYERS, THETA, EPSILON = 256, 128, 32, 8, 2, 16e6, 1e-5
CONFIG = {
    "architectures": ["PanguProMoEForCausalLM"],
    "model_type": "PanguProMoE",
    "auto_map": {"AutoConfig": "configuration_pangu_moe.PanguProMoEConfig"},
    **{"hidden_size": HIDDEN, "num_hidden_layers": LAYERS, "vocab_size": VOCABULARY},
    **{"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 512},
    **{"num_experts": EXPERTS, "num_experts_per_tok": GROUPS, "hidden_act": "silu"},
    **{"moe_intermediate_size": 64, "shared_expert_intermediate_size": 128},
    **{"rope_theta": THETA, "rms_norm_eps": EPSILON, "tie_word_embeddings": False},
    "torch_dtype": "bfloat16",
}
# The real checkpoint brings its configuration class too, and so needs --trust-remote-code.
CONFIG_CLASS = """
from transformers import PretrainedConfig

class PanguProMoEConfig(PretrainedConfig):
    model_type = "PanguProMoE"
"""


def save_pangu(folder, seed=0):
    torch.manual_seed(seed)
    weights = {"model.norm.weight": 1 + torch.randn(HIDDEN) * 0.2}

    def linear(name, outputs, inputs=HIDDEN, has_bias=False):
        weights[f"{name}.weight"] = torch.randn(outputs, inputs) * 0.1
        if has_bias:
            weights[f"{name}.bias"] = torch.randn(outputs) * 0.2

    linear("model.embed_tokens", VOCABULARY)
    linear("lm_head", VOCABULARY)
    for layer in (f"model.layers.{n}" for n in range(LAYERS)):
        for norm in "input_layernorm", "post_attention_layernorm":
            weights[f"{layer}.{norm}.weight"] = 1 + torch.randn(HIDDEN) * 0.2
        for name, size in {"q": HIDDEN, "k": HEAD, "v": HEAD, "o": HIDDEN}.items():
            linear(f"{layer}.self_attn.{name}_proj", size, has_bias=True)
        linear(f"{layer}.mlp.gate", EXPERTS)
        weights[f"{layer}.mlp.router_scale"] = torch.rand(1, EXPERTS) * 2 + 0.5
        for name, size in {
            "shared_expert": 128,
            **{f"experts.{n}": 64 for n in range(EXPERTS)},
        }.items():
            linear(f"{layer}.mlp.{name}.gate_proj", size)
            linear(f"{layer}.mlp.{name}.up_proj", size)
            linear(f"{layer}.mlp.{name}.down_proj", HIDDEN, size)
    save_file({n: w.bfloat16() for n, w in weights.items()}, Path(folder, "model.safetensors"))
    Path(folder, "config.json").write_text(json.dumps(CONFIG))
    Path(folder, "configuration_pangu_moe.py").write_text(CONFIG_CLASS)
    return str(folder)


def pangu_logits(folder, tokens, dtype=torch.float32):
    """Row p predicts token p + 1. Every expert runs on every token, and most get no weight."""
    weights = {n: w.to(dtype) for n, w in load_file(Path(folder, "model.safetensors")).items()}
    angles = torch.outer(torch.arange(len(tokens)), THETA ** -(torch.arange(0, HEAD, 2) / HEAD))
    cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)

    def linear(name, x):
        return functional.linear(x, weights[f"{name}.weight"], weights.get(f"{name}.bias"))

    def norm(name, x):
        normed = functional.rms_norm(x.float(), [HIDDEN], eps=EPSILON)
        return normed.to(dtype) * weights[f"{name}.weight"]

    def turned(x):
        first, second = x.chunk(2, -1)
        return torch.cat((first * cos - second * sin, second * cos + first * sin), -1)

    def attention(name, x):
        q, k, v = (linear(f"{name}.{part}_proj", x) for part in "qkv")
        scores = turned(torch.stack(q.split(HEAD, 1))) @ turned(k).T * HEAD**-0.5
        scores = scores + torch.full_like(scores, -torch.inf).triu(1)
        return linear(
            f"{name}.o_proj", torch.cat(tuple(scores.float().softmax(2).to(dtype) @ v), 1)
        )

    def mlp(name, x):
        inner = functional.silu(linear(f"{name}.gate_proj", x)) * linear(f"{name}.up_proj", x)
        return linear(f"{name}.down_proj", inner)

    def mixture(name, x):
        scores = linear(f"{name}.gate", x).float().softmax(1)
        best = scores.view(len(x), GROUPS, -1).topk(1).indices
        winners = functional.one_hot(best, EXPERTS // GROUPS)
        shares = (scores * winners.flatten(1) * weights[f"{name}.router_scale"]).to(dtype)
        routed = [mlp(f"{name}.experts.{n}", x) * shares[:, n, None] for n in range(EXPERTS)]
        return torch.stack(routed).sum(0) + mlp(f"{name}.shared_expert", x)

    x = functional.embedding(torch.tensor(tokens), weights["model.embed_tokens.weight"])
    for layer in (f"model.layers.{n}" for n in range(LAYERS)):
        x = x + attention(f"{layer}.self_attn", norm(f"{layer}.input_layernorm", x))
        x = x + mixture(f"{layer}.mlp", norm(f"{layer}.post_attention_layernorm", x))
    return linear("lm_head", norm("model.norm", x)).float()
