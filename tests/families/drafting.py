"""What each drafter should propose, from its checkpoint, in transformers' layers and with no cache.

A drafter's row p pairs token p + 1 with the target's state at p, and predicts token p + 2.
"""

import json
from functools import cache
from itertools import takewhile
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.llama import modeling_llama as llama

from tests.engines import ON_CPU, true_logits
from tests.families.dflash_models import DFlash
from tests.families.lora_adapters import base_model


def _tensors(folder, prefix=""):
    tensors = load_file(Path(folder, "model.safetensors")).items()
    tensors = {n: t.float() if t.is_floating_point() else t for n, t in tensors}
    return {n.removeprefix(prefix): t for n, t in tensors.items() if n.startswith(prefix)}


def _context(rope, x):
    """The arguments of a causal layer."""
    count = len(x)
    mask = torch.full((1, 1, count, count), -torch.inf).triu(1)
    return {"attention_mask": mask, "position_embeddings": rope(x, torch.arange(count)[None])}


class Ngram:
    """What followed the latest earlier match of the longest ending, over and over."""

    def __init__(self, target, config):
        self.sizes = range(config["prompt_lookup_max"], config["prompt_lookup_min"] - 1, -1)

    def propose(self, tokens, count):
        for size in self.sizes:
            for end in reversed(range(size, len(tokens))):
                if tokens[end - size : end] == tokens[-size:]:
                    return (tokens[end:] * count)[:count]
        return []


class Suffix:
    """The longest match in the text itself, or one of two tokens or more in an earlier answer."""

    def __init__(self, target, config, answers=()):
        self.depth, self.answers = config.get("suffix_decoding_max_tree_depth", 24), answers

    def longest(self, tokens, text):
        """The size and the end of the longest match that has a token after it."""
        sizes = range(1, min(self.depth, len(tokens)) + 1)
        places = ((size, end) for size in sizes for end in range(size, len(text)))
        return max(((n, e) for n, e in places if text[e - n : e] == tokens[-n:]), default=(0, 0))

    def own_match(self, tokens, count):
        size, end = self.longest(tokens, tokens)
        return size, (tokens[end:] * count)[:count] if size else []

    def propose(self, tokens, count):
        size, drafts = self.own_match(tokens, count)
        for answer in reversed(self.answers):
            other, end = self.longest(tokens, answer)
            if other > max(size, 1):
                size, drafts = other, answer[end : end + count]
        return drafts[:size] if ON_CPU and size < self.depth else drafts


class DraftModel:
    def __init__(self, target, config):
        self.folder = config["model"]

    def propose(self, tokens, count):
        drafts = []
        for _ in range(count):
            drafts.append(int(true_logits(self.folder, tokens + drafts)[-1].argmax()))
        return drafts


class OnStates:
    """`step` gives the last row's scores, and the state that goes with the token they give."""

    def __init__(self, target):
        self.target = base_model(target)
        self.rope = self.target.model.rotary_emb

    def norm(self, x, name):
        weight, epsilon = self.weights[f"{name}.weight"], self.target.config.rms_norm_eps
        return nn.functional.rms_norm(x, weight.shape, weight, epsilon)

    def states(self, tokens):
        return self.target.model(tokens[None], use_cache=False).last_hidden_state[0]

    @torch.no_grad()
    def propose(self, tokens, count):
        states, inputs = self.states(torch.tensor(tokens[:-1])), tokens[1:]
        for _ in range(count):
            scores, state = self.step(torch.tensor(inputs), states)
            states, inputs = torch.cat([states, state[None]]), [*inputs, int(scores.argmax())]
        return inputs[-count:]

    @torch.no_grad()
    def gaps(self, tokens, drafts):
        """How far each of these drafts lies below the best token, given those before it."""
        states, inputs, gaps = self.states(torch.tensor(tokens[:-1])), tokens[1:], []
        for draft in drafts:
            scores, state = self.step(torch.tensor(inputs), states)
            states, inputs = torch.cat([states, state[None]]), [*inputs, draft]
            gaps.append(float(scores.max() - scores[draft]))
        return gaps


class Eagle(OnStates):
    def __init__(self, target, config):
        super().__init__(target)
        self.weights = _tensors(config["model"])
        shape = AutoConfig.from_pretrained(config["model"], attn_implementation="eager")
        self.layer = llama.LlamaDecoderLayer(shape, 0)
        self.layer.input_layernorm = nn.Identity()
        self.layer.load_state_dict(_tensors(config["model"], "layers.0."))

    def step(self, tokens, states):
        x = torch.cat([self.weights["embed_tokens.weight"][tokens], states], 1)
        x = x @ self.weights["fc.weight"].T
        state = self.layer(x[None], **_context(self.rope, x))[0, -1]
        return self.target.lm_head(state), state


class Eagle3(OnStates):
    def __init__(self, target, config):
        super().__init__(target)
        self.weights = _tensors(config["model"])
        self.shape = AutoConfig.from_pretrained(config["model"], attn_implementation="eager")
        self.layer = llama.LlamaDecoderLayer(self.shape, 0)
        self.layer.hidden_norm = llama.LlamaRMSNorm(self.shape.hidden_size)
        for name, weight in _tensors(config["model"], "midlayer.").items():
            self.layer.get_parameter(name).data = weight  # attention's inputs are twice as wide

    def states(self, tokens):
        inner, x = self.target.model, self.target.model.embed_tokens(tokens)
        seen = [x]
        for layer in inner.layers:
            seen.append(layer(seen[-1][None], **_context(self.rope, x))[0])
        wanted = [seen[at] for at in self.shape.eagle_aux_hidden_state_layer_ids]
        return torch.cat(wanted, 1) @ self.weights["fc.weight"].T

    def step(self, tokens, states):
        layer, weights, embedded = self.layer, self.weights, self.target.model.embed_tokens(tokens)
        x = torch.cat([layer.input_layernorm(embedded), layer.hidden_norm(states)], 1)
        state = states[-1] + layer.self_attn(x[None], **_context(self.rope, x))[0][0, -1]
        state = state + layer.mlp(layer.post_attention_layernorm(state))
        known = torch.arange(len(weights["d2t"])) + weights["d2t"]
        scores = torch.full([self.shape.vocab_size], -torch.inf)
        scores[known] = weights["lm_head.weight"] @ self.norm(state, "norm")
        return scores, state


class Mtp(OnStates):
    def __init__(self, target, config):
        super().__init__(target)
        count = self.target.config.num_hidden_layers
        self.weights = _tensors(target, f"model.layers.{count}.")
        options = {"attn_implementation": "eager", "experts_implementation": "eager"}
        keys = json.loads(Path(target, "config.json").read_text())
        options["config"] = AutoConfig.for_model(**keys | {"num_hidden_layers": count + 1})
        self.layer = AutoModelForCausalLM.from_pretrained(
            target, dtype=torch.float32, **options
        ).model.layers[count]

    def step(self, tokens, states):
        embedded = self.weights["embed_tokens.weight"][tokens]
        embedded[0] = 0  # as vLLM defines it
        x = torch.cat([self.norm(embedded, "enorm"), self.norm(states, "hnorm")], 1)
        x = x @ self.weights["eh_proj.weight"].T
        state = self.layer(x[None], **_context(self.rope, x))[0].flatten(0, -2)[-1]
        state = self.norm(state, "shared_head.norm")
        return self.weights["shared_head.head.weight"] @ state, state


_KINDS = {"ngram": Ngram, "draft_model": DraftModel, "eagle": Eagle, "eagle3": Eagle3, "mtp": Mtp}
_KINDS |= {"suffix": Suffix, "dflash": DFlash, "dspark": DFlash}


def reference_of(target, config):
    return _reference(target, tuple(config.items()))


@cache
def _reference(target, items):
    config = dict(items)
    return _KINDS[config["method"]](target, config)


def accepted_at(drafter, prompt, answer, count, done):
    """How many drafts are accepted after `done` tokens of the answer. None if there are none."""
    drafts = drafter.propose(prompt + answer[:done], count)
    pairs = zip(drafts, answer[done:], strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs))) if drafts else None


def verdicts(drafter, prompt, answer, count):
    """How many drafts each verification accepts on the way through this answer."""
    accepted, done = [], 1
    while done < len(answer):
        run = accepted_at(drafter, prompt, answer, count, done)
        accepted += [] if run is None else [run]
        done += (run or 0) + 1
    return accepted
