"""The committed quantized checkpoints: serving them, judging the result, and damaging a copy."""

import json
import math
import re
import shutil
from functools import cache, partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from tests.dequantized import Experts, reference_model
from tests.engines import (
    ON_CPU,
    generate,
    greedy,
    logprob_errors,
    random_prompts,
    runner_of,
    true_logits,
)
from tests.tolerance import assert_within_rounding
from vllm_cann.device import current_backend

FOLDER = Path(__file__).with_name("checkpoints")
NAMES = sorted(path.parent.name for path in FOLDER.glob("*/config.json"))
SMALL = {"max_num_seqs": 4, "max_num_batched_tokens": 100}
FEW_GRAPHS = {"compilation_config": {"cudagraph_mode": "FULL_DECODE_ONLY"}, **SMALL}
FEW_GRAPHS["compilation_config"]["decode_cudagraph_capture_request_sizes"] = [4]
_KEPT_FLOAT = r"visual|pooler|(router\.layer|_gate|in_proj_ba|kv_b_proj|classifier|score)$"
_KEPT_FLOAT += r"|indexer\.(wk|weights_proj)$"


def checkpoint(name):
    return str(FOLDER / name)


def sample(llm):
    """Fresh prompts, chunks, a prefix hit, and decoding beside them and alone."""
    first, *others = random_prompts([140, 1, 23, 60])
    outputs = generate(llm, [first], greedy(3, logprobs=5, prompt_logprobs=2))
    params = [greedy(count, logprobs=5) for count in (12, 9, 4, 6)]
    outputs += generate(llm, [*others, first[:130] + others[1]], params)
    assert outputs[-1].num_cached_tokens == 128
    return outputs


def packed_layers(llm):
    layers = runner_of(llm).model.named_modules()
    methods = {name: vars(layer).get("quant_method") for name, layer in layers}
    packed = {name: getattr(method, "packed_weights", ()) for name, method in methods.items()}
    return {name: each[0] if len(each) == 1 else each for name, each in packed.items() if each}


@cache
def _reference(name, **options):
    return reference_model(checkpoint(name), **options)


def _logits(name, tokens, **options):
    return _reference(name, **options)(torch.tensor([tokens]), use_cache=False).logits[0].float()


def reference_errors(name, dtype, outputs, **options):
    exact = partial(_logits, name, **options)
    return logprob_errors(outputs, exact, partial(exact, dtype=getattr(torch, dtype)))


def assert_matches_reference(name, dtype, outputs, **options):
    """As for float models, the tolerance is the reference's own error in that dtype."""
    assert_within_rounding(partial(reference_errors, name, dtype, outputs, **options), 0, 0)


def assert_is_near_float(model, bits, outputs, has_short_sums=False):
    """For quantizing on load, the tolerance is the error of plain rounding to that many bits."""
    rounded = plainly_rounded(model, bits, has_short_sums)

    @torch.no_grad()
    def plain(tokens):
        return rounded(torch.tensor([tokens]), use_cache=False).logits[0]

    error, allowed = logprob_errors(outputs, partial(true_logits, model), plain)
    assert error.mean() <= 1.25 * allowed.mean()


def has_short_sums(bits):
    return bits == 8 and ON_CPU and current_backend().library.level in ("avx2", "avx512")


@cache
def plainly_rounded(model, bits, has_short_sums, kind=AutoModelForCausalLM):
    """Weights by output or in groups of 32, and activations by token. Where the kernels have 16-bit
    sums, activations keep about 6 bits in groups of 32, which is coarser if there is no outlier."""

    def rounded(x, steps, group):
        groups = x.reshape(-1, group)
        scales = groups.abs().amax(1, keepdim=True).clamp(min=1e-30) / steps
        return ((groups / scales).round() * scales).view(x.shape)

    def round_input(_, inputs):
        size = inputs[0].shape[-1]
        return rounded(inputs[0], *((31, math.gcd(size, 32)) if has_short_sums else (127, size)))

    def round_layer(layer, bits):
        turn = torch.t if isinstance(layer, Conv1D) else torch.clone
        weight = turn(layer.weight.data)
        is_narrow = bits == 4 and weight.shape[1] % 32 == 0
        weight = rounded(weight, *((7, 32) if is_narrow else (127, weight.shape[1])))
        layer.weight = torch.nn.Parameter(turn(weight))
        layer.register_forward_pre_hook(round_input)
        return layer

    def unstacked(stack):
        experts = Experts()
        for at, (gate_up, down) in enumerate(zip(stack.gate_up_proj, stack.down_proj, strict=True)):
            for role, weight in zip(("gate", "up", "down"), (*gate_up.chunk(2), down), strict=True):
                layer = torch.nn.Linear(*weight.shape[::-1], bias=False, device="meta")
                layer.weight = torch.nn.Parameter(weight)
                experts.layers[at][role] = round_layer(layer, bits)
        return experts

    result = kind.from_pretrained(model, dtype=torch.float32)
    for name, layer in list(result.named_modules()):
        if name.endswith(".experts"):
            result.set_submodule(name, unstacked(layer))
        elif isinstance(layer, torch.nn.Linear | Conv1D) and not re.search(_KEPT_FLOAT, name):
            round_layer(layer, 8 if name == "lm_head" else bits)
    return result


class Copy:
    """A checkpoint that a test may change."""

    def __init__(self, source, folder):
        self.folder = Path(shutil.copytree(source, folder / "model"))
        (self.weights,) = self.folder.glob("*.safetensors")
        self.description = self.folder / "quant_model_description.json"

    def __str__(self):
        return str(self.folder)

    def change_tensors(self, change):
        tensors = load_file(self.weights, backend="pread")
        change(tensors)
        save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, self.weights)

    def change_tensor(self, name, change):
        """It is removed if the change returns None."""

        def replace(tensors):
            if (changed := change(tensors.pop(name))) is not None:
                tensors[name] = changed

        self.change_tensors(replace)

    def change_json(self, file, change):
        content = json.loads((self.folder / file).read_text())
        change(content)
        (self.folder / file).write_text(json.dumps(content))

    def shard(self, stem="quant_model_weights"):
        """Into two files, with each layer's tensors spread over both."""
        tensors, places = load_file(self.weights, backend="pread"), {}
        for old in self.folder.glob("*.safetensors*"):
            old.unlink()
        for part in (0, 1):
            file = f"{stem}-0000{part + 1}-of-00002.safetensors"
            names = sorted(tensors)[part::2]
            save_file({name: tensors[name] for name in names}, self.folder / file)
            places |= dict.fromkeys(names, file)
        index = self.folder / f"{stem}.safetensors.index.json"
        index.write_text(json.dumps({"weight_map": places}))
        return self.folder / file
