"""Remake the quantized checkpoints with the real tools, and compare each with its float source.

Run `python -m tests.checkpoints.make [--check] [NAME ...]` in the project's environment.
"""

import argparse
import contextlib
import copy
import json
import shutil
import subprocess
import sys
import tempfile
import zlib
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    BertTokenizer,
)

from tests.checkpoints.recipes import (
    FAMILIES,
    RECIPES,
    VOCABULARY,
    Awq,
    Calibrated,
    Compressed,
    Gptq,
)

HERE = Path(__file__).resolve().parent
KEPT = ["config.json", "quant_model_description*.json", "*.safetensors", "*.index.json"]


@torch.no_grad()
def source_model(recipe):
    """The float model behind a checkpoint. Seeded by tensor, so alike in any transformers."""
    config = AutoConfig.for_model(**copy.deepcopy(FAMILIES[recipe.family]))
    model = model_class(config).from_config(config, attn_implementation="eager")
    for key, weight in stored_weights(model):
        generator = torch.Generator().manual_seed(zlib.crc32(key.encode()))
        weight.normal_(generator=generator)
        if weight.dim() == 1:
            weight.mul_(0.2).add_(0 if key.endswith("bias") else 1)
            continue
        # Rows, and groups within a row, differ in size, so that a misplaced scale shows.
        rows, inputs = (weight := weight.flatten(1)).shape
        sizes = 2 ** (1.5 * torch.rand(rows, 1, generator=generator) - 1)
        sizes = sizes * 2 ** (torch.rand(rows, -(-inputs // 64), generator=generator) - 0.5)
        weight.mul_(0.1 * sizes.repeat_interleave(64, dim=1)[:, :inputs])
    # A lopsided channel, as real models have, keeps the offsets of static inputs away from zero.
    model.get_input_embeddings().weight[:, 5] += 0.6
    for weight in model.parameters():  # not model.to(), which would round rope's frequencies
        weight.data = weight.data.to(getattr(torch, recipe.dtype))
    return model.eval()


def model_class(config):
    return AutoModelForImageTextToText if "vl" in config.model_type else AutoModelForCausalLM


def stored_weights(model):
    """By the names in checkpoints. Newer transformers stacks experts, and renames towers."""
    for key, weight in model.state_dict().items():
        key = key.replace("model.visual.", "visual.").replace(".language_model.", ".")
        module, _, leaf = key.rpartition(".")
        if not module.endswith(".experts"):
            if key != "lm_head.weight" or not model.config.tie_word_embeddings:
                yield key, weight
            continue
        parts = leaf.removesuffix("_proj").split("_")
        for expert, matrix in enumerate(weight):
            for part, rows in zip(parts, matrix.chunk(len(parts)), strict=True):
                yield f"{module}.{expert}.{part}_proj.weight", rows


def with_a_picture(row, config):
    """Inputs in which noise of 8 by 8 patches comes before the tokens."""
    pixels = torch.randn(64, 3 * 2 * 14 * 14, generator=torch.Generator().manual_seed(int(row[0])))
    start, end = config.vision_start_token_id, config.vision_end_token_id
    ids = torch.tensor([[start, *[config.image_token_id] * 16, end, *row[row < start]]])
    return {"input_ids": ids, "pixel_values": pixels, "image_grid_thw": torch.tensor([[1, 8, 8]])}


def calibration():
    """Every token four times, in rows long enough to turn the keys through rope."""
    generator = torch.Generator().manual_seed(0)
    rounds = [torch.randperm(VOCABULARY, generator=generator) for _ in range(4)]
    return torch.cat(rounds).view(-1, 250)


def word(token):
    return f"t{token:03}"


def save_tokenizer(folder):
    """One word for each id, since ModelSlim's command calibrates on text."""
    words = folder / "vocab.txt"
    words.write_text("".join(f"{word(n)}\n" for n in range(VOCABULARY)))
    roles = ["unk", "sep", "pad", "cls", "mask"]
    special = {f"{role}_token": word(0) for role in roles}
    BertTokenizer(str(words), **special).save_pretrained(folder)


def run_command(recipe, source, out):
    """`msmodelslim quant`, without another start of the interpreter."""
    import yaml
    from msmodelslim.cli.naive_quantization.__main__ import main as quant

    save_tokenizer(source)
    texts, plan = source.with_name("texts.jsonl"), source.with_name("recipe.yaml")
    lines = [" ".join(map(word, row)) for row in calibration().tolist()]
    texts.write_text("".join(json.dumps({"inputs_pretokenized": text}) + "\n" for text in lines))
    plan.write_text(yaml.safe_dump(recipe.plan(str(texts))))
    paths = {"model_path": str(source), "config_path": str(plan), "save_path": str(out)}
    rest = {"device": "cpu", "quant_type": None, "debug": False, "trust_remote_code": False}
    quant(argparse.Namespace(model_type=recipe.adapter, **paths, **rest))


def run_calibrator(recipe, source, out):
    """ModelSlim's Python interface, the only way to its older format."""
    from msmodelslim.pytorch.llm_ptq.anti_outlier import AntiOutlier, AntiOutlierConfig
    from msmodelslim.pytorch.llm_ptq.llm_ptq_tools import Calibrator, QuantConfig

    model = model_class(AutoConfig.from_pretrained(source))
    model = model.from_pretrained(source, torch_dtype="auto")
    data = [[row[None], torch.ones_like(row)[None]] for row in calibration()]
    if hasattr(model, "visual"):
        data = [with_a_picture(row, model.config) for row in calibration()]
    if recipe.outliers:
        config = AntiOutlierConfig(anti_method=recipe.outliers, dev_type="cpu")
        AntiOutlier(model, calib_data=data, cfg=config).process()
    data = data if recipe.has_data else None
    calibrator = Calibrator(model, QuantConfig(dev_type="cpu", **recipe.options), calib_data=data)
    calibrator.run()
    calibrator.save(str(out), json_name="quant_model_description.json", **recipe.save)
    shutil.copy(source / "config.json", out)


def write_awq(recipe, out):
    from awq import AutoAWQForCausalLM

    source_model(recipe).save_pretrained(source := out.with_name("source"))
    model = AutoAWQForCausalLM.from_pretrained(source, device_map="cpu")
    options = {"zero_point": True, "q_group_size": recipe.group_size, "w_bit": 4, "version": "GEMM"}
    options["modules_to_not_convert"] = ["mlp.gate"] if "moe" in recipe.family else None
    model.quantize(None, options, calib_data=calibration().tolist(), max_calib_seq_len=250)
    model.save_quantized(str(out))


def write_gptq(recipe, out):
    from gptqmodel import GPTQModel, QuantizeConfig

    source_model(recipe).save_pretrained(source := out.with_name("source"))
    save_tokenizer(source)
    options = QuantizeConfig(**recipe.options, device="cpu", offload_to_disk=False)
    model = GPTQModel.load(str(source), options)
    rows = calibration()
    model.quantize([{"input_ids": row, "attention_mask": torch.ones_like(row)} for row in rows])
    model.save(str(out))


def write_modelslim(recipe, out):
    source = out.with_name("source")
    (model := source_model(recipe)).save_pretrained(source)
    (run_calibrator if isinstance(recipe, Calibrated) else run_command)(recipe, source, out)
    if biases := {k: v for k, v in model.state_dict().items() if "correction_bias" in k}:
        add_float_tensors(out, biases)


def add_float_tensors(out, tensors):
    """ModelSlim saves no buffers. DeepSeek's own code, unlike transformers, has none to lose."""
    (weights,), (index,) = out.glob("*.safetensors"), out.glob("*.index.json")
    save_file(load_file(weights) | tensors, added := out / "added")
    added.replace(weights)
    places = json.loads(index.read_text())
    places["weight_map"] |= dict.fromkeys(tensors, weights.name)
    index.write_text(json.dumps(places, indent=2))
    file = out / "quant_model_description.json"
    description = json.loads(file.read_text()) | dict.fromkeys(tensors, "FLOAT")
    file.write_text(json.dumps(description, indent=2))


@torch.no_grad()
def write_compressed(recipe, out):
    """The library has no observers, so the ranges are measured here, by minimum and maximum."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    model, ranges = source_model(recipe), {}
    linears = [m for m in model.model.modules() if isinstance(m, torch.nn.Linear)]

    def observe(linear, inputs):
        ranges[linear] = inputs[0].aminmax()

    hooks = [linear.register_forward_pre_hook(observe) for linear in linears]
    if recipe.inputs and not recipe.inputs.get("dynamic"):
        model(calibration(), use_cache=False)
    for hook in hooks:
        hook.remove()

    unstack_experts(model)
    apply_quantization_config(model, QuantizationConfig(**recipe.config()))
    for linear in model.modules():
        if not (scheme := getattr(linear, "quantization_scheme", None)):
            continue
        size = scheme.weights.group_size or linear.in_features
        extremes = linear.weight.unflatten(1, (-1, size)).aminmax(dim=2)
        scale, zero = calculate_qparams(*extremes, scheme.weights)
        linear.weight_scale.copy_(scale)
        if not scheme.weights.symmetric:
            linear.weight_zero_point.copy_(zero)
        if linear in ranges:
            scale, zero = calculate_qparams(*ranges[linear], scheme.input_activations)
            linear.input_scale.copy_(scale)
            linear.input_zero_point.copy_(zero)
    compressor = ModelCompressor.from_pretrained_model(model, recipe.format)
    compressor.compress_model(model)
    model.save_pretrained(out)
    compressor.update_config(out)


def unstack_experts(model):
    """Make each expert three linear layers, as llm-compressor does before it quantizes."""
    experts = {}
    for key, weight in list(stored_weights(model)):
        if ".experts." in key:
            module, number, part, _ = key.rsplit(".", 3)
            linear = torch.nn.Linear(*weight.shape[::-1], bias=False, device="meta")
            linear.weight = torch.nn.Parameter(weight.clone())
            experts.setdefault(module, {}).setdefault(number, torch.nn.ModuleDict())[part] = linear
    for module, layers in experts.items():
        model.set_submodule(module, torch.nn.ModuleDict(layers))


def write(name):
    recipe = RECIPES[name]
    writers = {Compressed: write_compressed, Awq: write_awq, Gptq: write_gptq}
    writer = writers.get(type(recipe), write_modelslim)
    with tempfile.TemporaryDirectory() as stage:
        out = Path(stage).resolve() / "out"
        with contextlib.chdir(stage):  # ModelSlim leaves files in the working folder
            writer(recipe, out)
        shutil.rmtree(HERE / name, ignore_errors=True)
        (HERE / name).mkdir(parents=True)
        for file in (file for pattern in KEPT for file in out.glob(pattern)):
            shutil.copyfile(file, HERE / name / file.name)


def write_in_environment(tools, names):
    venv = Path.home() / ".cache" / f"vllm-cann-{tools[0].replace('==', '-')}"
    python = venv / "bin" / "python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    subprocess.run([python, "-m", "pip", "install", "--quiet", *tools], check=True)
    command = [python, "-m", __spec__.name, "--write", *names]
    # ModelSlim refuses input files that others can write to.
    subprocess.run(command, check=True, cwd=HERE.parents[1], umask=0o022)


@torch.no_grad()
def is_near_source(name):
    from tests.dequantized import reference_model

    tokens = torch.randint(3, VOCABULARY, (4, 128), generator=torch.Generator().manual_seed(1))
    models = reference_model(HERE / name), source_model(RECIPES[name]).float()
    ours, exact = (model(tokens, use_cache=False).logits.log_softmax(-1) for model in models)
    error = (ours - exact).abs().mean().item()
    print(f"{name:20} mean |log-probability difference| {error:.3f}")
    return error < (0.6 if "w4" in name or "formats" in name else 0.15)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(RECIPES))
    parser.add_argument("--check", action="store_true", help="only compare")
    parser.add_argument("--write", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    names = args.names or list(RECIPES)
    if unknown := set(names) - set(RECIPES):
        parser.error(f"no recipe for {', '.join(sorted(unknown))}")
    if not args.check:
        for tools in {RECIPES[name].tools for name in names}:
            own = [name for name in names if RECIPES[name].tools == tools]
            if tools and not args.write:
                write_in_environment(tools, own)
                continue
            for name in own:
                write(name)
    if not args.write and (far := [name for name in names if not is_near_source(name)]):
        sys.exit(f"Too far from the float model: {', '.join(far)}")


if __name__ == "__main__":
    main()
