"""Tiny targets, and drafters that are built to guess them often.

A target's hidden state has three parts: the token, the token before it, and an answer that the head
reads. Layer 0 fetches the token before. Layer 1 is random, and makes the answer from both and from
attention over the context, above all over the last few tokens.

EAGLE and MTP have a copy of layer 1, and take the token before from the hidden state that they are
given. So they guess well only with the right state, the right shift and a sound cache. The final
norm is negative, so that a state from the wrong side of it is wrong too.
"""

import copy
import json
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.engines import VOCABULARY, random_prompts, tiny_config
from tests.families.dflash_models import save_dflash
from tests.families.mla_models import LATENT
from tests.families.moe_models import MOE
from tests.families.sparse_models import LAYER_LISTS, SPARSE

METHODS = "ngram", "draft_model", "eagle", "eagle3", "mtp", "glm_mtp"
DRAFTS = 3
_HIDDEN, _HEAD, _PART = 128, 64, 32
_TOKEN, _BEFORE, _ANSWER = slice(0, _PART), slice(_PART, 2 * _PART), slice(2 * _PART, -1)
_ONE = -1  # the feature that is always 1, from which rope makes attention by distance
_EMBEDDED, _FETCHED = ((_PART + 1) / _HIDDEN) ** 0.5, ((2 * _PART + 1) / _HIDDEN) ** 0.5  # RMS
_SHARP, _FREQUENCIES = 64, 8  # the score at the wanted distance, and the pairs that make it up
_REPEATED_TOKENS, _DRAFT_VOCABULARY = 6, 470

_LLAMA = {"hidden_size": _HIDDEN, "intermediate_size": 192, "num_hidden_layers": 2}
_LLAMA |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": _HEAD}
_LLAMA |= {"max_position_embeddings": 512, "pad_token_id": 0}
_WITH_MTP = {"num_hidden_layers": 3, "first_k_dense_replace": 1, "num_nextn_predict_layers": 1}
_WITH_MTP |= {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "num_experts_per_tok": 2}
_MTP_TARGETS = {"mtp": LATENT["DeepSeek-V3"], "glm_mtp": MOE["GLM-4.5"]}
_MTP_TARGETS |= {f"{name} mtp": target for name, target in SPARSE.items()}


@torch.no_grad()
def save_drafted(method, folder, has_experts=False):
    """A target's folder, and its `speculative_config`. The 310P refuses the target of "mtp".

    Those of MTP always have experts.
    """
    torch.manual_seed(0)
    target, draft = Path(folder, "target"), Path(folder, "draft")
    config = {"method": method, "num_speculative_tokens": DRAFTS}
    if method in _MTP_TARGETS:
        model_type, options = _MTP_TARGETS[method]
        _save_with_mtp(_target(model_type, options | _WITH_MTP), target)
        return str(target), config | {"method": "mtp"}
    model = _target("llama", _LLAMA)
    if method in ("ngram", "suffix", "dflash", "dspark"):
        # With so few tokens to choose from, it repeats itself in part, and is guessed by chance.
        model.lm_head.weight[:, _ONE] = 20
        model.lm_head.weight[10 : 10 + _REPEATED_TOKENS, _ONE] = 0
    if method == "ngram":
        config |= {"prompt_lookup_min": 2, "prompt_lookup_max": 4}
    elif method != "suffix":
        save = {"draft_model": _save_draft_model, "eagle": _save_eagle, "eagle3": _save_eagle3}
        save |= {name: partial(save_dflash, name) for name in ("dflash", "dspark")}
        save[method](model, draft)
        config["model"] = str(draft)
    (_as_mixture(model) if has_experts else model).bfloat16().save_pretrained(target)
    return str(target), config


def _as_mixture(model):
    """Nearly the same function: each expert is the dense layer with noise."""
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 192}
    sizes |= {"shared_expert_intermediate_size": 32, "norm_topk_prob": True}
    mixture = AutoModelForCausalLM.from_config(tiny_config("qwen2_moe", _LLAMA | sizes))
    mixture.load_state_dict(model.state_dict(), strict=False)
    for layer, dense in zip(mixture.model.layers, model.model.layers, strict=True):
        experts, mlp = layer.mlp.experts, dense.mlp
        experts.gate_up_proj[:] = torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight])
        experts.down_proj.normal_(1, 0.05).mul_(mlp.down_proj.weight)
        layer.mlp.gate.weight.normal_(std=_HIDDEN**-0.5)
        layer.mlp.shared_expert.down_proj.weight.zero_()
    return mixture


def _target(model_type, options):
    model = AutoModelForCausalLM.from_config(tiny_config(model_type, options))
    for weight in model.parameters():
        if weight.dim() > 1:
            weight.normal_(std=weight.shape[-1] ** -0.5)
    embedding = model.model.embed_tokens.weight.zero_()
    embedding[:, _TOKEN], embedding[:, _ONE] = torch.randn(VOCABULARY, _PART).sign(), 1
    first, second = model.model.layers[:2]
    for layer, size in ((first, 0.03), (second, 1.0)):
        for name, weight in layer.named_parameters():
            if "o_proj" in name or "down_proj" in name:
                _keep(weight.mT, _ANSWER).mul_(size / 4 if ".experts" in name else size)
            elif weight.dim() > 1 and weight.shape[-1] == _HIDDEN:
                weight[..., _ONE] = 0
    angles = model.model.rotary_emb.inv_freq[:_FREQUENCIES]
    wire = _wire_latent if hasattr(model.config, "kv_lora_rank") else _wire
    wire(first.self_attn, second.self_attn, angles)
    for layer in (first, second) if hasattr(model.config, "index_topk") else ():
        _wire_indexer(layer.self_attn.indexer, is_interleaved=model_type == "glm_moe_dsa")
    _keep(model.lm_head.weight, _ANSWER).mul_(-3)
    model.model.norm.weight.fill_(-_final_size(model))
    return model


def _keep(weight, columns):
    kept = weight[..., columns].clone()
    weight.zero_()[..., columns] = kept
    return weight


def _final_size(model):
    """The usual RMS of the state after layer 1."""
    states = []
    with model.model.layers[1].register_forward_hook(lambda _, __, out: states.append(out)):
        model(torch.tensor(random_prompts([64])), use_cache=False)
    state = states[0][0]  # of the one sequence, or without the indices that GLM-5 adds
    return state.square().mean().sqrt()


def _aim(attention, angles, distance, score, size, pairs):
    """A query and a key that score most at this distance. `pairs` are the features rope turns."""
    query, key = torch.zeros(2, size)
    query[pairs[0]], query[pairs[1]] = (distance * angles).cos(), -(distance * angles).sin()
    key[pairs[0]] = 1
    length = (score / attention.scaling / _FREQUENCIES) ** 0.5
    return query * length, key * length


def _halves(rotated):
    return torch.arange(_FREQUENCIES), torch.arange(_FREQUENCIES) + rotated // 2


def _by_head(linear, size):
    return linear.weight.view(-1, size, linear.weight.shape[1])


def _fetch_with(attention, heads):
    """Every head has the token before in its first values, and adds its share."""
    output = attention.o_proj.weight.zero_().view(_HIDDEN, heads, -1)
    output[_BEFORE, :, :_PART] = torch.eye(_PART)[:, None] / heads


def _wire(first, second, angles):
    size, pairs = first.head_dim, _halves(_HEAD)  # GLM turns half of its 128
    query, key = _aim(first, angles, 1, _SHARP, size, pairs)
    for linear, vector in ((first.q_proj, query), (first.k_proj, key)):
        _by_head(linear, size).zero_()[:, :, _ONE] = vector * _EMBEDDED
    _by_head(first.v_proj, size).zero_()[:, :_PART, _TOKEN] = torch.eye(_PART) * _EMBEDDED
    _fetch_with(first, first.config.num_attention_heads)
    query, key = _aim(second, angles, 2, 8, size, pairs)
    _by_head(second.q_proj, size)[::2, :, _ONE] = query * _FETCHED
    _by_head(second.k_proj, size)[:, :, _ONE] = key * _FETCHED
    if hasattr(first, "q_norm"):
        for attention, gain in ((first, (_SHARP / size**0.5) ** 0.5), (second, 1.3)):
            attention.q_norm.weight.fill_(gain), attention.k_norm.weight.fill_(gain)


def _wire_latent(first, second, angles):
    config, rope = first.config, first.config.qk_rope_head_dim
    size, plain = config.qk_nope_head_dim + rope, config.qk_nope_head_dim
    pairs = 2 * torch.arange(_FREQUENCIES), 2 * torch.arange(_FREQUENCIES) + 1
    query, key = _aim(first, angles, 1, _SHARP, rope, pairs)
    first.q_a_proj.weight.zero_()[:, _ONE] = 1
    _by_head(first.q_b_proj, size).zero_()[:, plain:, 0] = query
    latent = first.kv_a_proj_with_mqa.weight.zero_()
    latent[:-rope, _TOKEN] = torch.eye(_PART).repeat(config.kv_lora_rank // _PART, 1)
    latent[-rope:, _ONE] = key * _EMBEDDED
    values = _by_head(first.kv_b_proj, plain + config.v_head_dim).zero_()[:, plain:]
    values[:, :_PART, :_PART] = torch.eye(_PART)
    _fetch_with(first, config.num_attention_heads)
    query, key = _aim(second, angles, 2, 8, rope, pairs)
    second.q_a_proj.weight[0].zero_()[_ONE] = _FETCHED
    _by_head(second.q_b_proj, size)[::2, plain:, 0] = query
    second.kv_a_proj_with_mqa.weight[-rope:, _ONE] = key * _FETCHED


def _wire_indexer(indexer, is_interleaved):
    """The last few tokens score most, but only with the right rope. Chance selects the others."""
    firsts = torch.arange(_FREQUENCIES) * (2 if is_interleaved else 1)
    indexer.k_norm.bias[firsts] = 4
    _by_head(indexer.wq_b, indexer.head_dim)[:, firsts, 0] = 1
    indexer.weights_proj.weight[:, _ONE] = 1


def _joining(embedding_gain, state_gain):
    """From an embedding and the state of the token before, to the input of layer 1."""
    of_embedding, of_state = torch.eye(_HIDDEN) * embedding_gain, torch.zeros(_HIDDEN, _HIDDEN)
    of_state[_BEFORE, _TOKEN] = torch.eye(_PART) * state_gain
    return torch.cat([of_embedding, of_state], 1)


def _write(folder, tensors, config=None, **changes):
    if config:
        config.architectures = ["LlamaForCausalLM"]
        config.save_pretrained(folder)
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    tensors = {n: t.bfloat16() if t.is_floating_point() else t for n, t in tensors.items()}
    tensors = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def _save_draft_model(model, folder):
    """The target with noise, and with a cache of another shape."""
    tensors = copy.deepcopy(model.state_dict())
    for name, weight in tensors.items():
        if "k_proj" in name or "v_proj" in name:
            tensors[name] = weight.view(2, _HEAD, -1).repeat_interleave(2, 0).flatten(0, 1)
        elif "down_proj" in name:
            weight *= 1 + 0.15 * torch.randn_like(weight)
    _write(folder, tensors, tiny_config("llama", _LLAMA | {"num_key_value_heads": 4}))


def _save_eagle(model, folder):
    """It has no norm before attention or at its end, so its state is negative throughout."""
    layer = copy.deepcopy(model.model.layers[1].state_dict())
    del layer["input_layernorm.weight"]
    for name, weight in layer.items():
        if any(part in name for part in ("q_proj", "k_proj", "v_proj")):
            weight /= -_FETCHED
        elif any(part in name for part in ("o_proj", "layernorm", "down_proj")):
            weight.neg_()
    tensors = {f"layers.0.{name}": weight for name, weight in layer.items()}
    tensors["fc.weight"] = _joining(-1, 1)
    tensors["embed_tokens.weight"] = model.model.embed_tokens.weight
    _write(folder, tensors, tiny_config("llama", _LLAMA | {"num_hidden_layers": 1}))


def _save_eagle3(model, folder):
    """Its residual starts as the state, not the embedding. So two more heads attend to their own
    token, and put the input of layer 1 in the state's place. It borrows the target's embedding."""
    second, size = model.model.layers[1], -model.model.norm.weight[0]
    attention, layer = second.self_attn, dict(second.state_dict())
    joined = _joining(_EMBEDDED, size)
    state = torch.cat([torch.zeros(_HIDDEN, _HIDDEN), torch.eye(_HIDDEN) * size], 1)
    angles = model.model.rotary_emb.inv_freq[:_FREQUENCIES]
    query, key = _aim(attention, angles, 0, _SHARP, _HEAD, _halves(_HEAD))
    more = {"q": query.repeat(4)[:, None] * joined[_ONE], "v": joined - state}
    more["k"] = key.repeat(2)[:, None] * joined[_ONE]
    for part, rows in more.items():
        name = f"self_attn.{part}_proj.weight"
        layer[name] = torch.cat([layer[name] @ joined / _FETCHED, rows])
    copying = torch.eye(_HIDDEN).view(_HIDDEN, 2, _HEAD).repeat_interleave(2, 1).flatten(1) / 2
    layer["self_attn.o_proj.weight"] = torch.cat([attention.o_proj.weight, copying], 1)
    layer["hidden_norm.weight"] = torch.ones(_HIDDEN)

    # The embedding, and the state after each layer. All but the last cancel, if they are in order.
    fc = torch.cat([torch.zeros(_HIDDEN, 2, _HIDDEN), torch.eye(_HIDDEN)[:, None]], 1)
    fc[_TOKEN, :, _BEFORE] = torch.eye(_PART)[:, None] * torch.tensor([2.0, 1, -1])[:, None]
    fc[_TOKEN, 1, 2 * _PART : 3 * _PART] = torch.eye(_PART)
    known = torch.randperm(VOCABULARY)[:_DRAFT_VOCABULARY].sort().values
    tensors = {f"midlayer.{name}": weight for name, weight in layer.items()}
    tensors |= {"fc.weight": fc.flatten(1), "norm.weight": model.model.norm.weight}
    tensors |= {"lm_head.weight": model.lm_head.weight[known]}
    tensors |= {"d2t": known - torch.arange(len(known))}
    tensors |= {"t2d": torch.isin(torch.arange(VOCABULARY), known)}
    shape = {"num_hidden_layers": 1, "num_attention_heads": 8, "num_key_value_heads": 4}
    changes = {"draft_vocab_size": len(known), "eagle_aux_hidden_state_layer_ids": [0, 1, 2]}
    _write(folder, tensors, tiny_config("llama", _LLAMA | shape), **changes)


def _save_with_mtp(model, folder):
    """The model has one layer too many, which becomes the drafter's."""
    inner, size = model.model, -model.model.norm.weight[0]
    inner.layers[2].load_state_dict(inner.layers[1].state_dict())
    more = {"enorm": torch.ones(_HIDDEN), "hnorm": torch.ones(_HIDDEN)}
    more |= {"eh_proj": _joining(_EMBEDDED, -size), "embed_tokens": inner.embed_tokens.weight}
    more |= {"shared_head.norm": inner.norm.weight, "shared_head.head": model.lm_head.weight}
    more = {f"model.layers.2.{name}.weight": weight.clone() for name, weight in more.items()}
    model.bfloat16().save_pretrained(folder)
    lists = {key: None for key in LAYER_LISTS if hasattr(model.config, key)}
    _write(folder, load_file(folder / "model.safetensors") | more, num_hidden_layers=2, **lists)
