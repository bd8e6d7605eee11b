"""Tiny hybrids that count upwards, their drafters, and what those drafters should propose.

A target's likeliest token is the one after its input, by a margin that no rounding closes. So a
test knows the answer beforehand. The other tokens' log-probabilities depend on the states.
"""

import json
from copy import deepcopy
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.llama import modeling_llama as llama

from tests.engines import VOCABULARY, randomize, tiny_config
from tests.families.drafting import Eagle3, OnStates
from tests.families.hybrid_models import hybrid_config, randomize_hybrid
from tests.families.vision_models import save_tiny_qwen3_vl

_HIDDEN = 128
_EMBEDDED = 7.0  # the size of an embedding's values: somewhat more than all layers add to them
# With these the values of 128 tokens hold a state, and the fused operators still take it.
_SMALL_STATES = {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
_EXPERTS, _PROJECTIONS = "layers.0.mlp.experts", ("gate_proj", "up_proj", "down_proj")
_ROPE = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.25}
_MROPE = _ROPE | {"mrope_section": [11, 11, 10], "mrope_interleaved": True}


@torch.no_grad()
def save_counting(name, folder, has_tower=False, **changes):
    """Qwen's have their MTP layer. With `has_tower`, Qwen3.5 is saved as a vision model."""
    is_qwen = name.startswith("qwen")
    if is_qwen:
        changes = _SMALL_STATES | {"rope_parameters": _MROPE if has_tower else {**_ROPE}} | changes
        changes |= {"mlp_only_layers": []} if name == "qwen3-next" else {"mtp_num_hidden_layers": 1}
    config = hybrid_config(name, **changes)
    whole = _with_tower(config, folder) if has_tower else config
    torch.manual_seed(0)
    kind = AutoModelForImageTextToText if has_tower else AutoModelForCausalLM
    model = randomize_hybrid(kind.from_config(whole))
    directions = torch.randn(VOCABULARY, _HIDDEN).sign()
    model.lm_head.weight.copy_(directions.roll(1, 0) * 0.12)
    model.get_input_embeddings().weight.copy_(directions * _EMBEDDED)
    if config.tie_word_embeddings:  # it then repeats its input, and the norm keeps logits small
        model.model.norm.weight.fill_(0.12 / _EMBEDDED - 1)
    model.save_pretrained(folder)
    if is_qwen:
        file = Path(folder, "model.safetensors")
        tensors = {f"mtp.{key}": x.bfloat16().clone() for key, x in _mtp_tensors(config).items()}
        save_file(load_file(file) | tensors, file, {"format": "pt"})
    return str(folder)


def _with_tower(text, folder):
    """Qwen3.5 has the processor and the tower of Qwen3-VL, less its deepstack."""
    other = AutoConfig.from_pretrained(save_tiny_qwen3_vl(folder)).to_dict()
    ids = {key: value for key, value in other.items() if key.endswith("_token_id")}
    sizes = "depth", "hidden_size", "num_heads", "intermediate_size"
    vision = {key: other["vision_config"][key] for key in sizes} | {"out_hidden_size": _HIDDEN}
    model_type = text.model_type.removesuffix("_text")
    return AutoConfig.for_model(model_type, text_config=text.to_dict(), vision_config=vision, **ids)


def _mtp_stack(config):
    """A model of one attention layer, which has the MTP layer's block and final norm."""
    config = deepcopy(config)
    config.update({"num_hidden_layers": 1, "layer_types": ["full_attention"]})
    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    stack = AutoModelForCausalLM.from_config(config, dtype=torch.float32, **options).model
    del stack.embed_tokens
    return stack


def _mtp_tensors(config):
    """It passes the embedding on, under enough noise from the state and its block to err often."""
    tensors = randomize(_mtp_stack(config)).state_dict()
    tensors["fc.weight"] = torch.cat([torch.eye(_HIDDEN), torch.randn(_HIDDEN, _HIDDEN) * 0.17], 1)
    for name in "embedding", "hidden":
        tensors[f"pre_fc_norm_{name}.weight"] = torch.randn(_HIDDEN) * 0.2
    if config.model_type == "qwen3_next":  # whose checkpoints store each expert apart
        parts = (
            *tensors.pop(f"{_EXPERTS}.gate_up_proj").chunk(2, 1),
            tensors.pop(f"{_EXPERTS}.down_proj"),
        )
        for part, stacked in zip(_PROJECTIONS, parts, strict=True):
            tensors |= {f"{_EXPERTS}.{n}.{part}.weight": one for n, one in enumerate(stacked)}
    return tensors


class QwenMtp(OnStates):
    def __init__(self, target):
        super().__init__(target)
        stored = load_file(Path(target, "model.safetensors")).items()
        own = {n.removeprefix("mtp."): t.float() for n, t in stored if n.startswith("mtp.")}
        self.stack = _mtp_stack(self.target.config)
        if f"{_EXPERTS}.0.up_proj.weight" in own:
            experts = range(self.target.config.num_experts)
            gate, up, down = (
                torch.stack([own[f"{_EXPERTS}.{n}.{part}.weight"] for n in experts])
                for part in _PROJECTIONS
            )
            own[f"{_EXPERTS}.gate_up_proj"] = torch.cat([gate, up], 1)
            own[f"{_EXPERTS}.down_proj"] = down
        self.stack.load_state_dict({name: own[name] for name in self.stack.state_dict()})
        self.weights = {name: weight + ("norm" in name) for name, weight in own.items()}

    def step(self, tokens, states):
        embedded = self.norm(self.target.model.embed_tokens(tokens), "pre_fc_norm_embedding")
        x = torch.cat([embedded, self.norm(states, "pre_fc_norm_hidden")], 1)
        x = x @ self.weights["fc.weight"].T
        state = self.stack(inputs_embeds=x[None], use_cache=False).last_hidden_state[0, -1]
        return self.target.lm_head(state), state


@torch.no_grad()
def save_eagle3(target, folder):
    """Each token attends to itself, and fetches its embedding. The values of a block of its
    cache are smaller than the target's, and cannot hold a state."""
    torch.manual_seed(0)
    sizes = {"hidden_size": _HIDDEN, "intermediate_size": 192, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 1024}
    config = tiny_config("llama", sizes)
    layer = randomize(llama.LlamaDecoderLayer(config, 0), 0.09).state_dict()
    layer |= {f"self_attn.{part}_proj.weight": torch.eye(_HIDDEN, 2 * _HIDDEN) for part in "qkv"}
    layer |= {"self_attn.o_proj.weight": torch.eye(_HIDDEN)}
    layer |= {"hidden_norm.weight": torch.ones(_HIDDEN)}
    tensors = {f"midlayer.{name}": weight for name, weight in layer.items()}
    tensors["fc.weight"] = torch.randn(_HIDDEN, 3 * _HIDDEN) * 0.013
    tensors["norm.weight"] = torch.ones(_HIDDEN)
    tensors["lm_head.weight"] = load_file(Path(target, "model.safetensors"))["lm_head.weight"]
    tensors = {name: tensor.bfloat16() for name, tensor in tensors.items()}
    more = {"architectures": ["LlamaForCausalLM"], "draft_vocab_size": VOCABULARY}
    more["eagle_aux_hidden_state_layer_ids"] = [0, 1, 2]
    Path(folder, "config.json").write_text(json.dumps(config.to_dict() | more))
    save_file(tensors, Path(folder, "model.safetensors"), {"format": "pt"})
    return str(folder)


class HybridEagle3(Eagle3):
    def __init__(self, target, folder):
        super().__init__(target, {"model": folder})
        self.weights["d2t"] = torch.zeros(VOCABULARY, dtype=torch.int64)
        self.rope = llama.LlamaRotaryEmbedding(self.shape)

    def states(self, tokens):
        seen = self.target.model(tokens[None], use_cache=False, output_hidden_states=True)
        wanted = [seen.hidden_states[at][0] for at in self.shape.eagle_aux_hidden_state_layer_ids]
        return nn.functional.linear(torch.cat(wanted, 1), self.weights["fc.weight"])


def scripted_prompt(counts, length, seed):
    """A prompt after which n-grams of one token have exactly these numbers of drafts accepted.

    For each step it has the newest token and the right drafts, and then a wrong one.
    """
    generator = torch.Generator().manual_seed(seed)
    prompt = torch.randint(250, VOCABULARY, (length,), generator=generator).tolist()
    newest = first = 20 + seed % 100
    for at, count in enumerate(counts):
        start = newest - first + at
        prompt[start : start + count + 1] = range(newest, newest + count + 1)
        newest += count + 1
    assert start + count + 2 < length
    return [*prompt[:-1], first - 1]
