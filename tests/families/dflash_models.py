"""Tiny DFlash and DSpark drafters, and what they should propose, in plain torch and with no cache.

The weights are random. A target that chooses among few tokens accepts their drafts by chance.
"""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional

from tests.families.lora_adapters import base_model

_HEADS, _KV_HEADS, _HEAD, _WIDE, _RANK, _THETA = 4, 2, 64, 192, 16, 1000.0
_MASK, _LAYERS, _TARGET_LAYERS = 7, 2, [0, 1]


def save_dflash(method, target, folder):
    """DFlash borrows the target's embedding and head. DSpark has a head for part of the tokens."""
    vocabulary, size = target.lm_head.weight.shape
    tensors = {}

    def add(name, *shape, gain=1.0):
        noise = torch.randn(shape)
        is_norm = len(shape) == 1
        tensors[f"{name}.weight"] = 1 + noise / 4 if is_norm else noise * gain / shape[1] ** 0.5
        return tensors[f"{name}.weight"]

    add("fc", size, size * len(_TARGET_LAYERS))
    add("hidden_norm", size)
    add("norm", size)[-1] = -4  # the last feature is always 1, and makes the head's few choices
    for layer in (f"layers.{at}." for at in range(_LAYERS)):
        for name, heads in (("q", _HEADS), ("k", _KV_HEADS), ("v", _KV_HEADS)):
            add(f"{layer}self_attn.{name}_proj", heads * _HEAD, size)
        add(f"{layer}self_attn.q_norm", _HEAD).mul_(2)
        add(f"{layer}self_attn.k_norm", _HEAD)
        add(f"{layer}self_attn.o_proj", size, _HEADS * _HEAD, gain=2)[-1] = 0
        add(f"{layer}mlp.gate_proj", _WIDE, size)
        add(f"{layer}mlp.up_proj", _WIDE, size)
        add(f"{layer}mlp.down_proj", size, _WIDE)[-1] = 0
        add(f"{layer}input_layernorm", size)
        add(f"{layer}post_attention_layernorm", size)
    config = {"model_type": "qwen3", "dtype": "bfloat16", "vocab_size": vocabulary}
    config |= {"hidden_size": size, "intermediate_size": _WIDE, "num_hidden_layers": _LAYERS}
    config |= {"num_attention_heads": _HEADS, "num_key_value_heads": _KV_HEADS, "head_dim": _HEAD}
    config |= {"max_position_embeddings": 512, "rope_theta": _THETA, "rms_norm_eps": 1e-6}
    config["hidden_act"] = "silu"
    keys = {"mask_token_id": _MASK, "target_layer_ids": _TARGET_LAYERS}
    if method == "dflash":
        config |= {"architectures": ["DFlashDraftModel"], "dflash_config": keys}
    else:
        known = torch.cat([torch.arange(5, 20), torch.arange(20, vocabulary, 3)])
        tensors["lm_head.weight"] = target.lm_head.weight[known]
        add("markov_head.markov_w1", vocabulary, _RANK, gain=_RANK**0.5)
        add("markov_head.markov_w2", len(known), _RANK, gain=2)
        add("confidence_head.proj", 1, size)
        tensors["confidence_head.proj.bias"] = torch.zeros(1)
        tensors["d2t"] = known - torch.arange(len(known))
        tensors["t2d"] = torch.isin(torch.arange(vocabulary), known)
        config |= keys | {"architectures": ["Qwen3DSparkModel"], "draft_vocab_size": len(known)}
        config |= {"markov_rank": _RANK, "enable_confidence_head": True}
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {n: t.bfloat16() if t.is_floating_point() else t for n, t in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


class DFlash:
    """A block of the newest token and masks attends to the target's states, and to itself."""

    def __init__(self, target, config):
        self.target = base_model(target)
        tensors = load_file(Path(config["model"], "model.safetensors")).items()
        self.weights = {n: t.float() if t.is_floating_point() else t for n, t in tensors}
        self.predicts_next = config["method"] == "dspark"  # or else a mask predicts its own token
        self.windows = [None] * _LAYERS
        self.is_causal = [False] * _LAYERS
        self.value_scale = 1
        self.embed = self.target.model.embed_tokens

    def linear(self, x, name):
        return x @ self.weights[f"{name}.weight"].T

    def norm(self, x, name):
        return functional.rms_norm(x, x.shape[-1:], self.weights[f"{name}.weight"], 1e-6)

    def states(self, tokens):
        seen, layers = [], self.target.model.layers
        hooks = [
            layers[at].register_forward_hook(lambda _, __, out: seen.append(out[0]))
            for at in _TARGET_LAYERS
        ]
        self.target.model(tokens[None], use_cache=False)
        for hook in hooks:
            hook.remove()
        return self.norm(self.linear(torch.cat(seen, 1), "fc"), "hidden_norm")

    def attention(self, at, context, block):
        name, both = f"layers.{at}.self_attn.", torch.cat([context, block])
        query, key, value = (
            self.linear(both, f"{name}{part}_proj").view(len(both), -1, _HEAD) for part in "qkv"
        )
        query = _rope(self.norm(query, f"{name}q_norm"))[len(context) :]
        key = _rope(self.norm(key, f"{name}k_norm"))
        key, value = (x.repeat_interleave(_HEADS // _KV_HEADS, 1) for x in (key, value))
        behind = torch.arange(len(context), len(both))[:, None] - torch.arange(len(both))
        is_hidden = behind.abs() >= (self.windows[at] or len(both))
        is_hidden |= (behind < 0) & self.is_causal[at]
        scores = torch.einsum("qhd,khd->hqk", query, key) / _HEAD**0.5
        shares = scores.masked_fill(is_hidden, -torch.inf).softmax(2)
        mixed = torch.einsum("hqk,khd->qhd", shares, value * self.value_scale)
        return self.linear(mixed.flatten(1), f"{name}o_proj")

    def outputs(self, tokens, count):
        context = self.states(torch.tensor(tokens[:-1]))
        ids = tokens[-1:] + [_MASK] * (count - self.predicts_next)
        x = self.embed(torch.tensor(ids))
        for at in range(_LAYERS):
            name = f"layers.{at}."
            x = x + self.attention(at, context, self.norm(x, f"{name}input_layernorm"))
            normed = self.norm(x, f"{name}post_attention_layernorm")
            gate, up = (self.linear(normed, f"{name}mlp.{part}_proj") for part in ("gate", "up"))
            x = x + self.linear(functional.silu(gate) * up, f"{name}mlp.down_proj")
        return self.norm(x, "norm")[-count:]

    def scores(self, output, previous):
        if "d2t" not in self.weights:
            return self.target.lm_head(output)
        embedded = self.weights["markov_head.markov_w1.weight"][previous]
        own = self.linear(output, "lm_head") + self.linear(embedded, "markov_head.markov_w2")
        scores = torch.full(self.weights["t2d"].shape, -torch.inf)
        scores[self.weights["t2d"]] = own
        return scores

    @torch.no_grad()
    def propose(self, tokens, count):
        chain = tokens[-1:]
        for output in self.outputs(tokens, count):
            chain.append(int(self.scores(output, chain[-1]).argmax()))
        return chain[1:]

    @torch.no_grad()
    def gaps(self, tokens, drafts):
        """How far each of these drafts lies below the best token, given those before it."""
        rows = map(self.scores, self.outputs(tokens, len(drafts)), tokens[-1:] + drafts)
        return [float(row.max() - row[draft]) for row, draft in zip(rows, drafts, strict=True)]


def _rope(x):
    angles = torch.arange(len(x))[:, None, None] / _THETA ** (torch.arange(0, _HEAD, 2) / _HEAD)
    turned = torch.complex(*x.chunk(2, 2)) * torch.exp(1j * angles)
    return torch.cat([turned.real, turned.imag], 2)
