"""Adapters in PEFT's format, and transformers with them merged in as the judge."""

import copy
import json
import zlib
from dataclasses import dataclass
from functools import cache, partial
from itertools import count
from pathlib import Path

import torch
from safetensors.torch import load, save, save_file
from torch import nn
from transformers import AutoModelForCausalLM
from vllm.lora.request import LoRARequest

from tests.engines import logprob_errors
from tests.tolerance import Errors, assert_within_rounding

ATTENTION = "q_proj", "k_proj", "v_proj", "o_proj"
PROJECTIONS = *ATTENTION, "gate_proj", "up_proj", "down_proj"
TABLES = "embed_tokens", "lm_head"
_numbers = count(1)


@cache
def base_model(folder):
    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )
    return model.requires_grad_(False)


@dataclass
class Adapter:
    request: LoRARequest
    changes: dict  # of each parameter, by its name in transformers

    def merged_into(self, model):
        model = copy.deepcopy(model)
        for name, change in self.changes.items():  # a new parameter, which unties a head
            module, _, leaf = name.rpartition(".")
            weight = nn.Parameter(model.get_parameter(name) + change, requires_grad=False)
            setattr(model.get_submodule(module), leaf, weight)
        return model


def write(folder, tensors, **config):
    folder.mkdir(exist_ok=True)
    config = {"r": 8, "lora_alpha": 8, "target_modules": [], "peft_type": "LORA"} | config
    (folder / "adapter_config.json").write_text(json.dumps(config))
    tensors = {f"base_model.model.{name}": value.contiguous() for name, value in tensors.items()}
    save_file(tensors, folder / "adapter_model.safetensors")
    return LoRARequest(folder.name, next(_numbers), str(folder))


def rewrite(adapter, tensors=(), encoding="utf-8", **keys):
    """Add to an adapter's files, or replace what they have."""
    folder = Path(adapter.request.path)
    config, weights = folder / "adapter_config.json", folder / "adapter_model.safetensors"
    config.write_text(json.dumps(json.loads(config.read_bytes()) | keys), encoding)
    more = {f"base_model.model.{name}": value.clone() for name, value in dict(tensors).items()}
    weights.write_bytes(save(load(weights.read_bytes()) | more))
    return adapter


def make_adapter(folder, model, rank, targets=PROJECTIONS, *, rslora=False, fused_experts=False):
    """For a model of transformers. Each weight changes by about half its size. As with PEFT, an
    embedding or head that is adapted is saved too."""
    generator = torch.Generator().manual_seed(zlib.crc32(folder.name.encode()))
    scaling, tensors, changes = 2 * rank**0.5 if rslora else 2, {}, {}

    def factors(weight, names=None):
        outputs, inputs = weight.shape
        a = torch.randn(rank, inputs, generator=generator) / inputs**0.5
        size = weight.std() / 2 * (inputs / rank) ** 0.5 / scaling
        b = torch.randn(outputs, rank, generator=generator) * size
        a, b = a.bfloat16().float(), b.bfloat16().float()
        tensors.update(zip(names or (), (a, b), strict=False))
        return a, b, scaling * b @ a

    def linear(name, weight):
        return factors(weight, (f"{name}.lora_A.weight", f"{name}.lora_B.weight"))[2]

    def stacked(name, weights):
        a, b, change = zip(*map(factors, weights), strict=True)
        tensors[f"{name}.lora_A.weight"] = torch.cat(a)
        tensors[f"{name}.lora_B.weight"] = torch.stack(b, 2).flatten(1)
        return torch.stack(change)

    for name, module in model.named_modules():
        if (leaf := name.rpartition(".")[2]) not in targets:
            continue
        if leaf in TABLES:
            tensors[f"{name}.base_layer.weight"] = module.weight.clone()
        if isinstance(module, nn.Embedding):
            names = f"{name}.lora_embedding_A", f"{name}.lora_embedding_B"
            changes[f"{name}.weight"] = factors(module.weight.T, names)[2].T
        elif leaf != "experts":
            changes[f"{name}.weight"] = linear(name, module.weight)
        elif fused_experts:
            changes[f"{name}.gate_up_proj"] = stacked(f"{name}.base_layer", module.gate_up_proj)
            changes[f"{name}.down_proj"] = stacked(name, module.down_proj)
        else:
            weights = *module.gate_up_proj.chunk(2, 1), module.down_proj
            gate, up, down = (
                torch.stack([linear(f"{name}.{at}.{part}", w) for at, w in enumerate(experts)])
                for part, experts in zip(PROJECTIONS[-3:], weights, strict=True)
            )
            changes[f"{name}.gate_up_proj"] = torch.cat([gate, up], 1)
            changes[f"{name}.down_proj"] = down
    request = write(folder, tensors, r=rank, lora_alpha=2 * rank, use_rslora=rslora)
    return Adapter(request, changes)


def beside(model, adapter):
    """For a quantized model, into which nothing can be merged."""
    for name, change in adapter.changes.items() if adapter else ():
        model.get_submodule(name.removesuffix(".weight")).register_forward_hook(
            lambda _, x, out, change=change: out + (x[0].float() @ change.T).to(out.dtype)
        )
    return model


def generate_with(llm, prompts, adapters, params):
    """`adapters` has an `Adapter`, a request for one, or None for each prompt."""
    requests = [getattr(adapter, "request", adapter) for adapter in adapters]
    prompts = [{"prompt_token_ids": prompt} for prompt in prompts]
    return llm.generate(prompts, params, lora_request=requests, use_tqdm=False)


@torch.no_grad()
def logits_of(model, tokens):
    return model(torch.tensor([tokens]), use_cache=False).logits[0].float()


def merged(base, adapter, dtype):
    return (adapter.merged_into(base) if adapter else copy.deepcopy(base)).to(dtype)


def assert_each_matches(judge, dtype, outputs, adapters, logits_of=logits_of):
    """`judge(adapter, dtype)` is the model to match, as nearly as that dtype allows. And each
    adapter has an effect that is far greater."""
    assert_within_rounding(partial(_errors, judge, dtype, outputs, adapters, logits_of))


def _errors(judge, dtype, outputs, adapters, logits_of):
    parts = []
    base = partial(logits_of, judge(None, torch.float32))
    for adapter in {id(adapter): adapter for adapter in adapters}.values():
        own = [output for output, its in zip(outputs, adapters, strict=True) if its is adapter]
        exact, rounded = (judge(adapter, d) for d in (torch.float32, getattr(torch, dtype)))
        exact, rounded = partial(logits_of, exact), partial(logits_of, rounded)
        errors = logprob_errors(own, exact, rounded)
        parts.append((*errors, errors.margins, errors.all_margins))
        if adapter:
            assert logprob_errors(own, exact, base)[1].mean() > 5 * errors[0].mean()
    return Errors(*map(torch.cat, zip(*parts, strict=True)))
