"""Formats with float activations: compressed-tensors, AWQ, GPTQ, ModelSlim's W4A16, and MX."""

import re
from functools import cache, partial

import pytest
import torch
from vllm.config import CUDAGraphMode

from tests.checkpoints.make import write_compressed
from tests.checkpoints.recipes import UNCOMMITTED
from tests.dequantized import reference_model
from tests.engines import (
    ON_CPU,
    assert_replayed,
    configure,
    engine,
    generate,
    greedy,
    logprob_errors,
    random_prompts,
    runner_of,
)
from tests.families.cases import DEVICE, DTYPE, covers, runs
from tests.families.layouts import case, serve
from tests.quantized import (
    FEW_GRAPHS,
    Copy,
    assert_matches_reference,
    checkpoint,
    packed_layers,
    sample,
)
from tests.test_quantized_models import recorded_kernels
from tests.test_quantized_refusals import DOWN, KEY, double, fill, refusal, remove
from tests.tolerance import assert_within_rounding
from vllm_cann import LaunchError
from vllm_cann.ops.quant import QuantizedWeight
from vllm_cann.quantization.groups import LoadedMatrix, kernel_weights
from vllm_cann.quantization.method import quantized_methods
from vllm_cann.quantization.scheme import Scheme

SAMPLED = "graphs", "chunks", "prefix cache"
HALF = "bfloat16" if ON_CPU else DTYPE
EXPERT = "model.layers.1.mlp.experts.2"


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    @cache
    def folder(name):
        if name not in UNCOMMITTED:
            return checkpoint(f"formats/{name}")
        write_compressed(UNCOMMITTED[name], out := tmp_path_factory.mktemp(name))
        return str(out)

    return folder


def assert_is_right(folder, outputs, dtype=HALF):
    """The judge has float32 activations. On `cpu`, a 16-bit model rounds them to int8 in groups.

    The kernels keep a group's scale in float16, so float32 is held to the error of float16.
    """
    rounds = ON_CPU and dtype != "float32"
    narrow = torch.float16 if dtype == "float32" else getattr(torch, dtype)
    models = reference_model(folder), reference_model(folder, dtype=narrow, rounds_in_groups=rounds)

    def logits(model, tokens):
        return model(torch.tensor([tokens]), use_cache=False).logits[0].float()

    judges = [partial(logits, model) for model in models]
    assert_within_rounding(partial(logprob_errors, outputs, *judges), 0, 0)


def held_bytes(llm):
    """Of the packed matrices, without their scales."""
    layers = quantized_methods(runner_of(llm).model).values()
    tensors = (packed.tensors for method in layers for packed in method.packed_weights)
    names = "values", "0.weight", "matrices"
    return sum(each[name].nbytes for each in tensors for name in names if name in each)


def served(name, model, kind, weights, bits=4, on="cpu a2 310p", **marks):
    """`weights` counts those that stay quantized, and `bits` is their size on `cpu` and the A2."""
    marks = covers(model, kind, *SAMPLED, on=on, **marks)
    return pytest.param(name, weights, bits, marks=marks, id=name)


_ATTENTION, _MLP, _EXPERTS = 2 * 4 * 128 * 128, 2 * 3 * 128 * 192, 2 * 4 * 3 * 128 * 128
_QWEN2 = 2 * (3 * 128 * 128 + 3 * 128 * 256)
_DENSE, _MOE = _ATTENTION + _MLP, _ATTENTION + _EXPERTS
_MXFP4 = 4 if ON_CPU else 8


@pytest.mark.parametrize(
    ("name", "weights", "bits"),
    [
        served("awq", "Llama", "W4A16", _DENSE, quick="cpu", rare="310p"),
        served("awq-moe", "Qwen3-MoE", "W4A16", _MOE, rare="cpu 310p"),
        served("gptq", "Llama", "W4A16", _DENSE, rare="a2 310p"),
        served("gptq-desc-act", "Llama", "W4A16", _DENSE, rare="cpu a2 310p"),
        served("gptq-desc-act-moe", "Qwen3-MoE", "W4A16", _MOE, quick="cpu"),
        served("gptq-int8", "Llama", "graphs", _DENSE, 8, rare="a2 310p"),
        served("w4a16", "Llama", "W4A16", _DENSE, rare="a2 310p"),
        served("w8a16", "Qwen3-MoE", "graphs", _MOE, 8, rare="cpu a2 310p"),
        served("kimi", "DeepSeek-V3", "W4A16", 8 * 3 * 128 * 64, on="cpu a2 a3", rare="a2"),
        served("w4a16-channel", "Qwen2", "W4A16", _QWEN2, rare="a2 310p"),
        served("w4a16-group", "Qwen2", "W4A16", _QWEN2, rare="a2 310p"),
        served("mx", "Llama", "MX", _MLP, _MXFP4, rare="310p"),
        served("mxfp4", "Qwen3-MoE", "MX", _MOE, _MXFP4, rare="310p"),
        served("mxfp8", "Qwen3-MoE", "MX", 0, rare="a2 310p"),
    ],
)
def test_a_checkpoint_matches_the_reference_and_keeps_its_size(folder_of, log, name, weights, bits):
    """The 310P has no kernel for any of them."""
    weights = 0 if DEVICE == "310p" else weights
    with engine(folder_of(name), dtype=HALF, **FEW_GRAPHS) as llm:
        outputs = sample(llm)
        assert_replayed(llm, CUDAGraphMode.FULL)
        assert held_bytes(llm) == weights * bits // 8
        if ON_CPU:
            kernels = recorded_kernels(llm)
            ours = "integer_linear" if bits == 4 else "widening_linear"
            matmuls = sum(len(x) if type(x) is tuple else 1 for x in packed_layers(llm).values())
            assert kernels[ours] + kernels[f"grouped_{ours}"] == matmuls
    assert ("They are served as" in log()) == (weights == 0 or name == "mx")
    assert_is_right(folder_of(name), outputs)


@runs("cpu")
@pytest.mark.parametrize("name", ["gptq-desc-act-moe", "mxfp4"])
def test_in_float32_activations_are_not_rounded(folder_of, name):
    with engine(folder_of(name), dtype="float32", **FEW_GRAPHS) as llm:
        outputs, kernels = sample(llm), recorded_kernels(llm)
    assert kernels["widening_linear"] == kernels["grouped_widening_linear"] == 4
    assert_is_right(folder_of(name), outputs, "float32")


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("deepseek", marks=covers("DeepSeek-V3", "W4A16", on="cpu a2", rare="cpu a2")),
        pytest.param("qwen3-next", marks=covers("Qwen3-Next", "W4A16", on="cpu a2", rare="cpu a2")),
    ],
)
def test_latent_and_linear_attention_may_be_quantized_too(folder_of, name):
    """Their projections that must be floats, such as `kv_b_proj`, are dequantized."""
    with engine(folder_of(name), dtype=HALF, **FEW_GRAPHS) as llm:
        outputs = generate(llm, random_prompts([140, 23]), greedy(6, logprobs=5, prompt_logprobs=1))
        assert {"q_b_proj", "in_proj_qkvz"} & {n.rpartition(".")[2] for n in packed_layers(llm)}
    assert_is_right(folder_of(name), outputs)


@runs("cpu")
def test_the_tolerance_catches_one_layer_s_zero_points_off_by_one(folder_of, tmp_path):
    copy = Copy(folder_of("awq"), tmp_path)
    copy.change_tensor(f"{DOWN}.qzeros", lambda words: words ^ 0x11111111)
    with engine(str(copy), dtype=HALF, **FEW_GRAPHS) as llm:
        outputs = sample(llm)
    with pytest.raises(AssertionError, match="over the limit"):
        assert_is_right(folder_of("awq"), outputs)


@covers("Llama", "W4A8", on="cpu a2", rare="a2")
def test_compressed_tensors_w4a8_matches_the_reference(folder_of):
    with engine(folder_of("w4a8"), dtype=HALF, **FEW_GRAPHS) as llm:
        outputs = sample(llm)
        assert held_bytes(llm) == _DENSE // 2
    assert_matches_reference(folder_of("w4a8"), HALF, outputs, round_activations=ON_CPU)


@runs("cpu")
def test_older_compressed_tensors_scatter_their_groups(folder_of, tmp_path):
    """The library no longer writes actorder=group, so the test gives each input a random group."""
    copy = Copy(folder_of("w4a16"), tmp_path)

    def scatter(tensors):
        for name in [name for name in tensors if name.endswith("weight_shape")]:
            inputs = torch.randperm(int(tensors[name][1]), generator=torch.manual_seed(0))
            tensors[name.replace("shape", "g_idx")] = (inputs // 64).int()

    copy.change_tensors(scatter)
    assert "weight_g_idx does not put consecutive inputs in each group" in refusal(copy)
    copy.change_json("config.json", lambda config: weights_of(config).update(actorder="group"))
    with engine(str(copy), dtype="float32", **FEW_GRAPHS) as llm:
        assert_is_right(str(copy), sample(llm), "float32")


def weights_of(config):
    return config["quantization_config"]["config_groups"]["group_0"]["weights"]


@pytest.mark.parametrize(
    ("name", "layout", "source"),
    [
        case("Llama", "tp2 gptq", "gptq", features=["W4A16"], on="cpu a2", rare="cpu a2"),
        case("Qwen3-MoE", "tp2 desc_act", "gptq-desc-act-moe", features=["W4A16"], on="cpu a2"),
        case("Qwen3-MoE", "tp2 ep awq", "awq-moe", features=["W4A16"], on="cpu a2", rare="a2"),
        case("Qwen3-MoE", "dp2 ep desc_act", "gptq-desc-act-moe", on="cpu a3", rare="cpu a3"),
        case("Qwen3-MoE", "tp2 mx", "mxfp4", features=["MX"], on="cpu a2", rare="cpu a2"),
        case("DeepSeek-V3", "tp2 ep int4", "kimi", features=["W4A16"], on="cpu a3", rare="cpu a3"),
    ],
)
def test_groups_are_divided_among_ranks(folder_of, name, layout, source):
    assert_is_right(folder_of(source), serve(folder_of(source), layout).outputs, DTYPE)


@pytest.mark.parametrize("is_scattered", [False, True])
@pytest.mark.parametrize(
    ("inputs", "size", "ranks", "padded"),
    [(256, 64, 1, 256), (192, 128, 2, 96), (256, 128, 4, 64), (2880, 32, 4, 736), (80, 32, 1, 96)],
)
def test_each_rank_gets_groups_that_the_kernels_take(inputs, size, ranks, padded, is_scattered):
    scheme = Scheme("W4A16", "int4", None, group_size=size)
    generator = torch.manual_seed(0)
    groups = (torch.randperm if is_scattered else torch.arange)(inputs) // size
    values = torch.randint(-8, 8, (3, inputs), dtype=torch.int8, generator=generator)
    scales, offsets = torch.randn(2, 3, scheme.groups(inputs))
    weights: list[QuantizedWeight] = []
    for rank, own in enumerate(values.chunk(ranks, 1)):
        matrix = LoadedMatrix(own, scales, offsets, groups if is_scattered else None)
        weights += kernel_weights(scheme, [matrix], rank, ranks)
    whole = torch.cat([weight.dequantize() for weight in weights], 1)
    assert whole.equal((values - offsets[:, groups]) * scales[:, groups])
    assert all(weight.group_size % 32 == 0 for weight in weights)
    if ranks == 1 or not is_scattered:
        assert {weight.values.shape[1] for weight in weights} == {padded}


@pytest.mark.parametrize(
    ("name", "tensor", "change", "words"),
    [
        ("awq", f"{KEY}.qzeros", remove, "lacks"),
        ("awq", f"{KEY}.scales", double, r"shape \[4, 128\], where \[2, 128\]"),
        ("awq", f"{KEY}.qweight", torch.Tensor.long, "where torch.int32"),
        ("gptq", f"{KEY}.qzeros", fill(0), "not those of symmetric weights"),
        ("gptq", f"{DOWN}.g_idx", lambda g: g.flip(0), "does not put consecutive inputs"),
        ("gptq-desc-act", f"{DOWN}.g_idx", remove, "lacks"),
        ("gptq-desc-act", f"{DOWN}.g_idx", fill(3), "outside 0 to 2"),
        ("gptq-desc-act-moe", f"{EXPERT}.up_proj.g_idx", lambda g: g.flip(0), "fused with"),
        ("gptq-desc-act", "model.layers.0.mlp.up_proj.g_idx", lambda g: g.flip(0), "fused with"),
        ("w4a16", f"{KEY}.weight_zero_point", remove, "lacks"),
        ("mx", f"{DOWN}.weight_scale", fill(255), "not finite"),
    ],
)
def test_a_wrong_tensor_is_named(folder_of, tmp_path, name, tensor, change, words):
    copy = Copy(folder_of(name), tmp_path)
    copy.change_tensor(tensor, change)
    message = refusal(copy)
    assert str(copy.weights) in message and tensor in message and re.search(words, message)


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("awq", {"version": "gemv"}, 'the version "gemv"'),
        ("awq", {"zero_point": False}, "the zero_point false"),
        ("gptq", {"bits": 3}, "has 3 bits"),
        ("gptq", {"group_size": 16}, "the group_size 16"),
        ("gptq", {"checkpoint_format": "marlin"}, 'the checkpoint_format "marlin"'),
        ("gptq", {"dynamic": {"+:(": {}}}, "dynamic rules .* not valid"),
    ],
)
def test_other_settings_are_named(folder_of, tmp_path, name, change, words):
    copy = Copy(folder_of(name), tmp_path)
    copy.change_json("config.json", lambda config: config["quantization_config"].update(change))
    with pytest.raises(LaunchError, match=words):
        configure(str(copy))


@pytest.mark.parametrize(
    ("name", "flag"), [("awq", "awq_marlin"), ("gptq", "gptq_marlin"), ("awq-moe", "moe_wna16")]
)
def test_the_name_of_a_gpu_kernel_means_its_format(folder_of, name, flag):
    assert configure(folder_of(name), quantization=flag).quant_config.name in name


@runs("cpu")
def test_the_scales_of_8_bit_latent_attention_are_left_out(tmp_path, log):
    """The names and types are those of ModelSlim's saver, whose adapter needs DeepSeek's code."""
    source = checkpoint("families/deepseek-w4a8")
    copy, attention = Copy(source, tmp_path), "model.layers.0.self_attn"
    tensors = {f"{attention}.fa_{part}.scale": torch.ones(1, 1) for part in "qkv"}
    tensors |= {f"{attention}.fa_{part}.offset": torch.zeros(1, 1).char() for part in "qkv"}
    entries = dict.fromkeys(tensors, "FAQuant") | {f"{attention}.quant_type": "INT8"}
    copy.change_json(copy.description, lambda d: d.update(entries, fa_quant_type="FAKQuant"))
    copy.change_tensors(lambda stored: stored.update(tensors))
    copy.shard()
    with engine(str(copy), dtype="bfloat16", **FEW_GRAPHS) as llm:
        assert_matches_reference(source, "bfloat16", sample(llm))
    assert "(FAKQuant) have no effect" in log()
