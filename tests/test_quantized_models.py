"""Quantized models on the CPU, against the dequantized reference or the float model."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from vllm.config import CUDAGraphMode
from vllm.model_executor.models.utils import WeightsMapper

from tests.engines import (
    TINY,
    VOCABULARY,
    config_only,
    configure,
    engine,
    generate,
    greedy,
    random_prompts,
    runner_of,
    scheduler_of,
    tokens_of,
)
from tests.quantized import (
    NAMES,
    SMALL,
    Copy,
    assert_is_near_float,
    assert_matches_reference,
    checkpoint,
    has_short_sums,
    packed_layers,
    reference_errors,
    sample,
)
from tests.test_launch import HUGE
from vllm_cann import LaunchError
from vllm_cann.ops.lut4 import lut4_table
from vllm_cann.ops.quant import QuantizedWeight, row_spec
from vllm_cann.quantization.quantize import estimate_importance, quantize


def recorded_kernels(llm):
    graph_manager = runner_of(llm).state.graph_manager
    assert CUDAGraphMode.FULL in {desc.mode for desc in graph_manager.steps}
    graph = next(iter(graph_manager.graphs.values()))
    assert not graph.python_calls
    return graph.kernels


@pytest.mark.parametrize("name", NAMES)
def test_a_checkpoint_matches_the_reference(name):
    with engine(checkpoint(name), dtype="bfloat16", **SMALL) as llm:
        outputs, kernels = sample(llm), recorded_kernels(llm)
    float_layers = {"w8a8": 1, "mixed": 2}.get(name, 0)
    ours = "widening_linear" if name.startswith("w8a16") else "integer_linear"
    assert (kernels[ours], kernels["linear"]) == (8 - float_layers, float_layers)
    assert_matches_reference(name, "bfloat16", outputs)


@pytest.mark.parametrize("name", [name for name in NAMES if "group" not in name])
def test_in_float32_every_rounding_is_the_references(name):
    """Until a value falls on the other side of a tie, which is rare in so short a prompt. Group
    scales are kept in float16, which moves too many values."""
    with engine(checkpoint(name), dtype="float32", enforce_eager=True) as llm:
        outputs = generate(llm, random_prompts([4] * 9), greedy(2, logprobs=5, prompt_logprobs=2))
    error, _ = reference_errors(name, "float32", outputs)
    assert error.median() < 1e-5


def test_an_int8_cache_holds_twice_the_tokens_of_a_float_one(tmp_path, log):
    half = Copy(checkpoint("c8"), tmp_path)

    def drop_first_layer(description):
        for name in [name for name in description if "layers.0" in name and "kv_cache" in name]:
            del description[name]

    half.change_json(half.description, drop_first_layer)
    blocks = []
    for model in checkpoint("w8a8"), str(half), checkpoint("c8"):
        with engine(model, kv_cache_memory_bytes=3 << 20, **SMALL) as llm:
            blocks.append(scheduler_of(llm).kv_cache_config.num_blocks)
            assert len(tokens_of(sample(llm))) == 5
    assert blocks == [192, 256, 384]
    assert "layers.0.self_attn.k_proj.kv_cache_offset has no effect" in log()


def test_the_flag_gives_a_c8_checkpoint_a_float_cache():
    options = {"kv_cache_dtype": "bfloat16", "kv_cache_memory_bytes": 3 << 20}
    with engine(checkpoint("c8"), **options, **SMALL) as llm:
        assert scheduler_of(llm).kv_cache_config.num_blocks == 192
        assert_matches_reference("c8", "bfloat16", sample(llm), int8_cache=False)


def test_old_exports_mark_the_cache_with_its_layers_scheme(tmp_path):
    copy = Copy(checkpoint("c8"), tmp_path)
    copy.description.write_text(copy.description.read_text().replace('"C8"', '"W8A8"'))
    assert len(configure(str(copy)).quant_config.kv_cache_scales()) == 2


def test_an_empty_quantization_config_is_no_modelslim_description(tiny, tmp_path):
    copy = Copy(tiny("qwen3"), tmp_path)
    copy.change_json("config.json", lambda config: config.update(quantization_config={}))
    assert configure(str(copy)).quant_config is None


def quantize_linears(copy, float_layers):
    """Writes int8 weights with a scale for each output, as both formats name them."""
    quantized = []

    def change(tensors):
        for name in [name for name in tensors if re.search(r"(proj|fc|attn)\.weight", name)]:
            if name.removesuffix(".weight") not in float_layers:
                tensors[name], tensors[f"{name}_scale"] = quantize(tensors[name], "int8")
                quantized.append(name)

    copy.change_tensors(change)
    return quantized


def describe_as_compressed(copy, ignored):
    source = json.loads(Path(checkpoint("compressed-dynamic"), "config.json").read_text())
    config = source["quantization_config"] | {"ignore": ["lm_head", *ignored]}
    config["sparsity_config"] = {"format": "dense", "sparsity_structure": "2:4"}
    copy.change_json("config.json", lambda whole: whole.update(quantization_config=config))


@pytest.mark.long
@pytest.mark.parametrize("format", ["ascend", "compressed-tensors"])
@pytest.mark.parametrize(
    ("name", "kept"),
    [("glm4", "model.layers.0.mlp.gate_up_proj"), ("starcoder2", "model.layers.0.mlp.c_fc")],
)
def test_layers_are_found_whether_the_checkpoint_fuses_them_or_not(
    tiny, tmp_path, format, name, kept
):
    quantized = quantize_linears(copy := Copy(tiny(name), tmp_path), [kept])
    if format == "ascend":
        copy.description.write_text(json.dumps(dict.fromkeys(quantized, "W8A8_DYNAMIC")))
    else:
        describe_as_compressed(copy, [kept])
    with engine(str(copy), dtype="bfloat16", **SMALL) as llm:
        outputs = sample(llm)
        assert len(packed_layers(llm)) == 7
    assert_matches_reference(str(copy), "bfloat16", outputs)


def test_ignored_layers_follow_vllms_renaming():
    format = configure(checkpoint("compressed-dynamic")).quant_config
    format.apply_vllm_mapper(WeightsMapper(orig_to_new_prefix={"lm_head.": "text.lm_head."}))
    assert format.scheme_of("text.lm_head") is None and format.scheme_of("text.other")


def rewrite_as_an_early_export(copy):
    description = json.loads(copy.description.read_text())
    copy.change_json("config.json", lambda config: config.update(quantization_config=description))
    copy.description.unlink()


def rewrite_as_for_mindie(copy):
    copy.change_json(copy.description, lambda description: description.update(group_size=0))
    copy.change_json("config.json", lambda c: c.update(quantization_config={"group_size": 0}))
    copy.description.rename(copy.folder / "quant_model_description_w4a8_dynamic.json")


def leave_the_float_model_beside_it(copy):
    shutil.copy(checkpoint("compressed-static") + "/model.safetensors", copy.folder)
    index = {"weight_map": {"lm_head.weight": "model.safetensors"}}
    (copy.folder / "model.safetensors.index.json").write_text(json.dumps(index))


def describe_only_quantized_weights(copy):
    kept = {k: v for k, v in json.loads(copy.description.read_text()).items() if v != "FLOAT"}
    kept = {name: scheme for name, scheme in kept.items() if name.endswith(".weight")}
    copy.description.write_text(json.dumps(kept), encoding="utf-8-sig")


@pytest.fixture(scope="module")
def grouped_tokens():
    with engine(checkpoint("w4a8-group"), quantization="ascend", **SMALL) as llm:
        return tokens_of(sample(llm))


@pytest.mark.parametrize(
    "change",
    [
        Copy.shard,
        rewrite_as_an_early_export,
        rewrite_as_for_mindie,
        leave_the_float_model_beside_it,
        describe_only_quantized_weights,
    ],
)
def test_other_layouts_of_a_checkpoint_give_the_same_tokens(tmp_path, grouped_tokens, change):
    change(copy := Copy(checkpoint("w4a8-group"), tmp_path))
    with engine(str(copy), **SMALL) as llm:
        assert tokens_of(sample(llm)) == grouped_tokens


def test_a_float_layer_takes_the_bias_that_smoothing_gave_it(tmp_path):
    copy, layer = Copy(checkpoint("mixed"), tmp_path), "model.layers.0.mlp"
    biases = {f"{layer}.{part}_proj.bias": torch.full((256,), 0.5) for part in ("gate", "up")}
    copy.change_tensors(lambda tensors: tensors.update(biases))
    with engine(str(copy), dtype="bfloat16", **SMALL) as llm:
        assert_matches_reference(str(copy), "bfloat16", sample(llm))


def on_load_matrix():
    for name in TINY:
        for bits in (8, 4):
            is_quick = name in ("qwen2", "qwen3") or (name, bits) in (
                ("gpt2", 8),
                ("llama-gelu", 4),
            )
            if is_quick or bits == 8:
                yield pytest.param(name, bits, marks=() if is_quick else pytest.mark.long)


@pytest.mark.parametrize(("name", "bits"), list(on_load_matrix()))
def test_quantizing_on_load_is_as_good_as_plain_rounding(tiny, name, bits):
    with engine(tiny(name), quantization=f"w{bits}a8", dtype="float32", **SMALL) as llm:
        outputs, layers = sample(llm), packed_layers(llm)
        assert (
            len(layers) >= 8
            and not runner_of(llm).state.graph_manager.graphs.popitem()[1].kernels["linear"]
        )
    assert_is_near_float(tiny(name), bits, outputs, has_short_sums(bits))


@pytest.mark.long
def test_a_head_keeps_a_bias_that_is_loaded_after_its_weight(tiny, tmp_path):
    copy = Copy(tiny("phi"), tmp_path)
    bias = {"lm_head.bias": torch.zeros(VOCABULARY).index_fill(0, torch.tensor(77), 100)}
    copy.change_tensors(lambda tensors: tensors.pop("lm_head.bias"))
    save_file(bias, copy.folder / "z.safetensors")
    with engine(str(copy), quantization="w8a8", model_impl="transformers", **SMALL) as llm:
        assert generate(llm, [[5]], greedy(2))[0].outputs[0].token_ids == [77, 77]
        assert "lm_head" in packed_layers(llm)


def test_int4_takes_4_bits_and_leaves_no_float_copy(tiny):
    with engine(tiny("qwen3"), quantization="w4a8", enforce_eager=True) as llm:
        layers, model = packed_layers(llm), runner_of(llm).model
        floats = sum(parameter.nbytes for parameter in model.parameters())
    assert floats < 1.05 * model.model.embed_tokens.weight.nbytes
    bits = {name: 8 * layer.nbytes / layer.columns / layer.depth for name, layer in layers.items()}
    assert 4.5 < bits["model.layers.0.self_attn.o_proj"] < 4.7  # with its scales
    assert any(
        field is lut4_table() for field in layers["model.layers.0.self_attn.o_proj"].arguments
    )
    assert 8 < bits["lm_head"] < 8.7
    assert 8 < bits["model.layers.0.mlp.down_proj"] <= 9  # 208 inputs make no whole groups


def test_int4_rounding_beats_scaling_by_the_largest_weight():
    weight = torch.randn(64, 256)
    weight[3] = 0
    values, scales = quantize(weight, "int4")
    groups = weight.view(-1, 32)
    step = groups.gather(1, groups.abs().argmax(1, keepdim=True)) / -8
    plain = (groups / step).nan_to_num(0).round().clamp(-8, 7) * step
    assert (int(values.min()), int(values.max())) == (-8, 7)
    assert (values.view(-1, 32) * scales.view(-1, 1) - groups).norm() < 0.96 * (
        plain - groups
    ).norm()


def squared_errors(weight, dtype):
    values, scales = quantize(weight, dtype)
    quantized = QuantizedWeight(values, scales, row_spec(dtype, values, scales), None)
    return (quantized.dequantize() - weight).square()


def test_lut4_rounds_better_than_int4_and_best_in_columns_with_heavy_tails():
    weight = torch.randn(2048, 128, generator=torch.Generator().manual_seed(0))
    assert squared_errors(weight, "lut4").sum() < 0.85 * squared_errors(weight, "int4").sum()
    weight[:, 5] *= weight[:, 6].abs()
    weight[3] = weight[:, 9] = 0
    importance, errors = estimate_importance(weight), squared_errors(weight, "lut4")
    assert importance[5] > 10 and (importance > 3).sum() == 1 and importance[9] == 1
    assert errors[:, 5].mean() < 0.5 * errors[:, 32:].mean()
    assert not errors[3].any() and not errors[:, 9].any()


@pytest.mark.parametrize("options", [{"quantization": "w4a8"}, {}], ids=["on-load", "checkpoint"])
def test_dummy_weights_need_no_weight_files(tiny, tmp_path, options):
    copy = Copy(tiny("qwen3") if options else checkpoint("c8"), tmp_path)
    copy.weights.unlink()
    with engine(str(copy), load_format="dummy", **options, **SMALL) as llm:
        outputs = sample(llm)
        assert len(packed_layers(llm)) >= 8
    assert all(output.outputs[0].cumulative_logprob > -1000 for output in outputs)


def test_a_quantized_request_does_not_depend_on_its_batch(tiny):
    prompts, params = random_prompts([50, 3, 29, 11]), greedy(8, logprobs=0)
    with engine(tiny("qwen3"), quantization="w8a8", enable_prefix_caching=False, **SMALL) as llm:
        together = generate(llm, prompts, params)
        alone = [generate(llm, [prompt], params)[0] for prompt in prompts]
    totals = ([o.outputs[0].cumulative_logprob for o in outputs] for outputs in (together, alone))
    assert next(totals) == next(totals)


def test_the_memory_check_counts_quantized_weights(tmp_path):
    with pytest.raises(LaunchError, match=r"take 3000\.1 GiB"):
        configure(config_only(tmp_path, "llama", **HUGE), quantization="w4a8")
