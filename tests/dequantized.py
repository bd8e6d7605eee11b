"""Quantized checkpoints run by transformers, with each format's formulas written out.

This is the judge of the plugin's loader, so it shares no code with it.
"""

import itertools
import json
import re
from collections import defaultdict
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)
from transformers.masking_utils import eager_mask
from transformers.models.llama.modeling_llama import eager_attention_forward

_ROLES = {"gate_proj": "gate", "up_proj": "up", "down_proj": "down"}
_ROLES |= {"w1": "gate", "w3": "up", "w2": "down"}
# The manual says that these are served as floats.
_FLOAT_LAYERS = ".gate", ".kv_b_proj", ".in_proj_ba", ".shared_expert_gate"


def _to_int8(x, scale, offset=0):
    return (x.float() / scale.float() + offset).round().clamp(-128, 127)


def _product(x, weight):
    """In float64, where sums of integers are exact."""
    return x.double() @ weight.double().T


def _over_groups(values, weight):
    """[N, 1] or [N, K/G] to [N, K]."""
    return values.double().repeat_interleave(weight.shape[1] // values.shape[1], dim=1)


def _static(x, stored):
    """`quant_bias` holds both the layer's bias and the correction for the input's offset."""
    scale = stored["deq_scale"]
    if scale.dtype == torch.int64:
        scale = scale.to(torch.int32).view(torch.float32)
    x = _to_int8(x, stored["input_scale"], stored["input_offset"])
    return (_product(x, stored["weight"]) + stored["quant_bias"]) * scale


def _compressed_static(x, stored):
    scale, zero = stored["input_scale"], stored.get("input_zero_point", 0)
    y = _product(_to_int8(x, scale, zero) - zero, _float_weight(stored))
    return y * scale + stored.get("bias", 0)


def _dynamic(x, stored):
    """127 steps for compressed-tensors too, as in vLLM's kernels. Its library takes 127.5."""
    scale = x.float().abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
    return _product(_to_int8(x, scale), _float_weight(stored)) * scale + stored.get("bias", 0)


def _weights_only(x, stored):
    return _product(x, _float_weight(stored)) + stored.get("bias", 0)


def _float_weight(stored):
    weight = stored["weight"].double()
    if "weight_offset" in stored:
        weight = weight - _over_groups(stored["weight_offset"], weight)
    if "weight_scale_second" in stored:
        weight = weight * _over_groups(stored["weight_scale_second"], weight)
    return weight * _over_groups(stored["weight_scale"], weight)


def _unpack(packed):
    """Byte [i, k] has row 2i in its low nibble and row 2i + 1 in its high one."""
    octets = packed.view(torch.uint8).int()
    nibbles = torch.empty(2 * len(packed), packed.shape[1], dtype=torch.int32)
    nibbles[0::2], nibbles[1::2] = octets % 16, octets // 16
    return torch.where(nibbles < 8, nibbles, nibbles - 16)


def _fields(words, bits, order=None):
    """[rows, words] to [rows, fields], unsigned. A word's lowest field is the first of `order`."""
    places = torch.tensor(order or range(32 // bits)).argsort()
    return (words.long()[..., None] >> places * bits & 2**bits - 1).flatten(1)


def _mx_weight(elements, exponents):
    if elements.dtype == torch.uint8:
        codes = torch.stack([elements % 16, elements // 16], -1).flatten(1).long()
        elements = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes % 8] * (-1) ** (codes // 8)
    return elements.double() * _over_groups(2.0 ** (exponents.double() - 127), elements)


def _qweight(stored, settings):
    """AWQ and GPTQ. GPTQ's first format stores each zero point less one."""
    bits, size = settings["bits"], settings["group_size"]
    if settings["quant_method"] == "awq":
        order = [0, 2, 4, 6, 1, 3, 5, 7]
        values, zeros = (_fields(stored[key], bits, order) for key in ("qweight", "qzeros"))
    else:
        values, zeros = _fields(stored["qweight"].T, bits).T, _fields(stored["qzeros"], bits)
        zeros = (zeros + (settings["checkpoint_format"] == "gptq")) % 2**bits
    groups = stored.get("g_idx", torch.arange(len(values)) // size)
    return ((values - zeros[groups]) * stored["scales"].double()[groups]).T


def _packed_weight(stored, settings):
    """compressed-tensors adds half the range to each value and zero point before it packs them."""
    weights = settings["config_groups"]["group_0"]["weights"]
    bits = weights["num_bits"]
    values = _fields(stored["weight_packed"], bits)
    groups = stored.get("weight_g_idx", torch.arange(values.shape[1]) // weights["group_size"])
    zeros = 2 ** (bits - 1)
    if not weights["symmetric"]:
        zeros = _fields(stored["weight_zero_point"].T, bits).T[: len(values), groups]
    return (values - zeros) * stored["weight_scale"].double()[:, groups]


def _w4a16_weight(stored):
    """ModelSlim packs along the outputs if there are groups, and otherwise along the inputs."""
    is_grouped = stored["weight_scale"].shape[1] > 1
    values = _unpack(stored["weight"]) if is_grouped else _unpack(stored["weight"].T).T
    return _float_weight(stored | {"weight": values})


def _weight_only_matrix(stored, settings, scheme):
    """The matrix of a layer in one of the packed formats for float activations, or None."""
    if "qweight" in stored:
        return _qweight(stored, settings)
    if "weight_scale" in stored and stored["weight_scale"].dtype == torch.uint8:
        return _mx_weight(stored.get("weight_packed", stored.get("weight")), stored["weight_scale"])
    if "weight_packed" in stored:
        return _packed_weight(stored, settings)
    return _w4a16_weight(stored) if scheme == "W4A16" else None


def _rounded_in_groups(x, stored):
    """Activations with an int8 scale for each 64 values."""
    groups = x.float().unflatten(-1, (-1, 64))
    scale = groups.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
    return _weights_only((_to_int8(groups, scale) * scale).flatten(-2), stored)


class _Linear(nn.Module):
    def __init__(self, formula, stored):
        super().__init__()
        self.formula, self.stored = formula, stored

    def forward(self, x):
        return self.formula(x, self.stored).to(x.dtype)


class Experts(nn.Module):
    """Each is three layers, as a checkpoint has them. transformers' own stacks their weights."""

    def __init__(self):
        super().__init__()
        self.layers = defaultdict(dict)

    def forward(self, x, chosen, weights):
        total = torch.zeros_like(x)
        for expert, layers in self.layers.items():
            tokens, choices = (chosen == expert).nonzero().T
            inner = nn.functional.silu(layers["gate"](x[tokens])) * layers["up"](x[tokens])
            result = layers["down"](inner) * weights[tokens, choices, None]
            total.index_add_(0, tokens, result.to(x.dtype))
        return total


class _BiasedNorm(nn.Module):
    def __init__(self, norm, bias):
        super().__init__()
        self.norm, self.bias = norm, bias

    def forward(self, x):
        return self.norm(x) + self.bias.to(x.dtype)


def _through_cache(states, scale, offset):
    """`states` is [batch, KV heads, tokens, head size]."""
    scale, offset = (v.float().view(states.shape[1], 1, -1) for v in (scale, offset))
    return ((_to_int8(states, scale, offset) - offset) * scale).to(states.dtype)


def _attention(module, query, key, value, *args, **kwargs):
    if cache := getattr(module, "int8_cache", None):
        key, value = _through_cache(key, *cache["k_proj"]), _through_cache(value, *cache["v_proj"])
    return eager_attention_forward(module, query, key, value, *args, **kwargs)


AttentionInterface.register("int8_cache", _attention)
AttentionMaskInterface.register("int8_cache", eager_mask)


def _read_modules(folder):
    modules = defaultdict(dict)
    for file in folder.glob("*.safetensors"):
        for key, tensor in load_file(file).items():
            name, _, leaf = key.rpartition(".")
            if not name.endswith("norm.module"):  # old exports store a biased norm twice
                modules[name][leaf] = tensor
    return modules


def _place(model, name):
    """Where transformers has the module that a checkpoint names so."""
    if hasattr(model.model, "visual") and not name.startswith(("model.visual", "model.language")):
        name = name.replace("model.", "model.language_model.").replace("visual.", "model.visual.")
    return name.replace("block_sparse_moe", "mlp")


def _widened(linear):
    stored = linear.stored
    if "deq_scale" in stored:
        return stored["weight"] * (stored["deq_scale"] / stored["input_scale"])[:, None]
    return _float_weight(stored)


def _quantized_linear(name, stored, description, round_activations, experts_round):
    dynamic = (
        _dynamic if (experts_round if ".experts." in name else round_activations) else _weights_only
    )
    if description is None:
        return _Linear(_compressed_static if "input_scale" in stored else dynamic, stored)
    scheme = description[f"{name}.weight"]
    if scheme == "W4A8_DYNAMIC" and "version" in description:
        stored = stored | {"weight": _unpack(stored["weight"])}
    formulas = {"W8A8": _static, "W8A16": _weights_only}
    formulas |= {"W8A8_DYNAMIC": dynamic, "W4A8_DYNAMIC": dynamic}
    return _Linear(formulas[scheme], stored)


@torch.no_grad()
def reference_model(
    folder,
    *,
    round_activations=True,
    experts_round=True,
    int8_cache=True,
    dtype=torch.float32,
    rounds_in_groups=False,
):
    """The checkpoint as a transformers model, whose activations between layers have `dtype`.

    Without `round_activations`, the dynamic schemes take float inputs; static ones still round.
    `experts_round` says the same of routed experts.
    Without `int8_cache`, keys and values stay float even if the checkpoint has scales for them.
    With `rounds_in_groups`, the packed formats for float activations take int8 ones.
    """
    folder = Path(folder)
    file, config = folder / "quant_model_description.json", AutoConfig.from_pretrained(folder)
    description = json.loads(file.read_text()) if file.exists() else None
    settings = getattr(config, "quantization_config", None)
    modules, caches = _read_modules(folder), defaultdict(dict)
    for name, stored in modules.items():
        if int8_cache and "kv_cache_scale" in stored:
            attention, _, part = name.rpartition(".")
            caches[attention][part] = stored["kv_cache_scale"], stored["kv_cache_offset"]

    with torch.random.fork_rng(devices=[]):  # the initial weights must not use up a test's seed
        attention = "int8_cache" if caches else "eager"
        kind = AutoModelForImageTextToText if "vl" in config.model_type else AutoModelForCausalLM
        model = kind.from_config(config, dtype=dtype, attn_implementation=attention)
    unset = {id(weight): key for key, weight in model.named_parameters()}
    for name, stored in modules.items():
        place, linear = _place(model, name), None
        scheme = (description or {}).get(f"{name}.weight")
        if (matrix := _weight_only_matrix(stored, settings, scheme)) is not None:
            plain = {"weight": matrix, "weight_scale": torch.ones(1, 1)}
            formula = _rounded_in_groups if rounds_in_groups else _weights_only
            linear = _Linear(formula, plain | {"bias": stored.get("bias", 0)})
        elif "weight" in stored and stored["weight"].dtype == torch.int8:
            linear = _quantized_linear(name, stored, description, round_activations, experts_round)
        if expert := re.fullmatch(r"(.*\.experts)\.(\d+)\.(\w+)", place):
            if not isinstance(model.get_submodule(expert[1]), Experts):
                model.set_submodule(expert[1], Experts())
            linear = linear or _Linear(lambda x, floats: _product(x, floats["weight"]), stored)
            model.get_submodule(expert[1]).layers[int(expert[2])][_ROLES[expert[3]]] = linear
            continue
        module = model.get_submodule(place)
        if linear and name.endswith(_FLOAT_LAYERS):
            stored = {"weight": _widened(linear)}
        elif linear:
            model.set_submodule(place, linear)
            continue
        for leaf, weight in module.named_buffers(recurse=False):
            weight.copy_(stored[leaf])
        for leaf, weight in module.named_parameters(recurse=False):
            weight.copy_(stored[leaf])
            unset.pop(id(weight), None)
        if "bias" in stored and isinstance(module, nn.Linear):
            module.bias = nn.Parameter(stored["bias"].to(dtype))  # smoothing can add one
        elif "bias" in stored and not hasattr(module, "bias"):
            model.set_submodule(place, _BiasedNorm(module, stored["bias"]))
    missing = [key for key, weight in model.named_parameters() if unset.get(id(weight)) == key]
    assert not missing, f"{folder} lacks {missing}"
    for name, cache in caches.items():
        model.get_submodule(name).int8_cache = cache
    return model.eval().requires_grad_(False)


def save_widened(folder, out):
    """A block FP8 checkpoint as a float32 one: each tile times its `weight_scale_inv`."""
    config = json.loads((Path(folder) / "config.json").read_text())
    height, width = config.pop("quantization_config")["weight_block_size"]
    tensors = {}
    for name, stored in _read_modules(Path(folder)).items():
        if (scales := stored.pop("weight_scale_inv", None)) is not None:
            weight = stored["weight"] = stored["weight"].float()
            for row, column in itertools.product(*map(range, scales.shape)):
                tile = weight[row * height :, column * width :][:height, :width]
                tile *= scales[row, column]
        tensors |= {f"{name}.{leaf}": tensor for leaf, tensor in stored.items()}
    out.mkdir()
    (out / "config.json").write_text(json.dumps(config))
    save_file(tensors, out / "model.safetensors", {"format": "pt"})
    return str(out)
