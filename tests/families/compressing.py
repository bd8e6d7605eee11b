"""Turns any tiny checkpoint into a compressed-tensors one, with a float twin for the judge."""

import re

import torch
from compressed_tensors.compressors import pack_to_int32

from tests.quantized import Copy

_INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}
_INT8 = {"num_bits": 8, "type": "int", "strategy": "channel"}
W4A16 = {"weights": _INT4}
W8A8 = {"weights": _INT8, "input_activations": _INT8 | {"strategy": "token", "dynamic": True}}


def compress(model, folder, pattern, ignore, scheme=W4A16, section=None):
    """A copy with the matrices that `pattern` finds quantized, and one with their values as floats.

    The rules go into this `section` of config.json. Scales are powers of two, so that every dtype
    holds the same weights.
    """
    quantized, twin = Copy(model, folder / "quantized"), Copy(model, folder / "twin")
    bits, rounded = scheme["weights"]["num_bits"], {}

    def quantize(tensors):
        for name in [n for n in tensors if re.search(pattern, n) and n.endswith(".weight")]:
            weight = tensors.pop(name)
            size = scheme["weights"].get("group_size", weight.shape[1])
            groups = weight.float().unflatten(1, (-1, size))
            scales = (
                (groups.abs().amax(2, keepdim=True) / (2 ** (bits - 1) - 1)).log2().ceil().exp2()
            )
            steps = (groups / scales).round()
            rounded[name] = (steps * scales).flatten(1).to(weight.dtype)
            values = steps.flatten(1).to(torch.int8)
            tensors[f"{name}_scale"] = scales[..., 0].to(weight.dtype)
            if bits == 8:
                tensors[name] = values
            else:
                tensors[f"{name}_packed"] = pack_to_int32(values, bits)
                tensors[f"{name}_shape"] = torch.tensor(weight.shape)

    quantized.change_tensors(quantize)
    twin.change_tensors(lambda tensors: tensors.update(rounded))
    rules = {"quant_method": "compressed-tensors", "ignore": ignore}
    rules["format"] = "int-quantized" if bits == 8 else "pack-quantized"
    rules["config_groups"] = {"group_0": {"targets": ["Linear"], **scheme}}
    quantized.change_json(
        "config.json", lambda c: (c[section] if section else c).update(quantization_config=rules)
    )
    return quantized, str(twin)


def arrange_experts(tensors, pattern):
    """Store the layers of experts that `pattern` finds one by one, and the others stacked."""
    roles = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
    for module in {match[0] for name in tensors if (match := re.match(r".*\.experts", name))}:
        for leaf, parts in roles.items():
            if f"{module}.{leaf}" in tensors and re.search(pattern, module):
                for at, expert in enumerate(tensors.pop(f"{module}.{leaf}")):
                    for part, weight in zip(parts, expert.chunk(len(parts)), strict=True):
                        tensors[f"{module}.{at}.{part}.weight"] = weight.clone()
            elif f"{module}.{leaf}" not in tensors and not re.search(pattern, module):
                experts = []
                while f"{module}.{len(experts)}.{parts[0]}.weight" in tensors:
                    names = (f"{module}.{len(experts)}.{part}.weight" for part in parts)
                    experts.append(torch.cat([*map(tensors.pop, names)]))
                tensors[f"{module}.{leaf}"] = torch.stack(experts)
