"""Checkpoints with integer experts, against the dequantized reference."""

import json
import re
from pathlib import Path

import pytest
import torch
from vllm.config import CUDAGraphMode

from tests.engines import (
    ON_CPU,
    assert_replayed,
    configure,
    engine,
    generate,
    greedy,
    random_prompts,
)
from tests.families.cases import DTYPE, covers
from tests.quantized import (
    FEW_GRAPHS,
    Copy,
    assert_matches_reference,
    checkpoint,
    packed_layers,
    reference_errors,
    sample,
)
from tests.test_quantized_refusals import double, fill, refusal, remove, widen
from vllm_cann import LaunchError

W8A8, GROUPED, MIXED = "families/moe-w8a8", "families/moe-w4a8-group", "families/deepseek-w4a8"
SAMPLED = "graphs", "chunks", "prefix cache"
EXPERT = "model.layers.1.mlp.experts.2"


def assert_serves(name, layers, **judged):
    """`layers` are those of the last decoder layer that must hold integers."""
    is_exact = ON_CPU and name != GROUPED  # whose scales are kept in float16
    with engine(checkpoint(name), dtype=DTYPE, **FEW_GRAPHS) as llm:
        outputs, packed = sample(llm), packed_layers(llm)
        assert_replayed(llm, CUDAGraphMode.FULL)
        if is_exact:
            params = greedy(2, logprobs=5, prompt_logprobs=2)
            short = generate(llm, random_prompts([4] * 9), params)
    assert {name.rpartition(".")[2] for name in packed if ".layers.1." in name} == {*layers.split()}
    gate_up, _ = packed["model.layers.1.mlp.experts.routed_experts"]
    judged["experts_round"] = gate_up.input_spec is not None
    assert judged["experts_round"] == (ON_CPU or name != GROUPED)
    assert_matches_reference(name, "bfloat16" if ON_CPU else DTYPE, outputs, **judged)
    if is_exact:  # every rounding is the reference's, until one falls across a tie
        assert reference_errors(name, DTYPE, short)[0].median() < 1e-5


@covers("Qwen3-MoE", "W8A8", *SAMPLED, quick="cpu")
def test_dynamic_w8a8_experts_match_the_reference():
    """Its routers are quantized too, and run on floats."""
    assert_serves(W8A8, "qkv_proj o_proj routed_experts")


@covers("Qwen3-MoE", "W4A8", *SAMPLED, on="cpu a2")
def test_w4a8_experts_in_groups_match_the_reference():
    assert_serves(GROUPED, "qkv_proj o_proj routed_experts", round_activations=ON_CPU)


@covers("DeepSeek-V3", "W8A8", "W4A8", *SAMPLED, on="cpu a2 a3", quick="a2")
def test_the_schemes_of_deepseek_r1_w4a8_match_the_reference():
    """Static attention, dynamic MLPs and shared experts, and 4-bit routed experts. `kv_b_proj` is
    static in one layer and float in the other."""
    assert_serves(MIXED, "fused_qkv_a_proj q_b_proj o_proj gate_up_proj down_proj routed_experts")


@covers("Qwen3-MoE", "W4A8", on="310p", quick="310p", refused=True)
def test_the_310p_refuses_w4a8_experts():
    with pytest.raises(LaunchError, match=r"asks for 4-bit weights, which the .*310P cannot"):
        configure(checkpoint(GROUPED), dtype=DTYPE)


@covers("Qwen3-MoE", "W8A8", on="cpu")
def test_compressed_tensors_experts_match_the_reference(tmp_path):
    """llm-compressor stores each expert as three linear layers, with ModelSlim's names."""
    copy = Copy(checkpoint(W8A8), tmp_path)
    source = json.loads(Path(checkpoint("compressed-dynamic"), "config.json").read_text())
    scheme = source["quantization_config"] | {"ignore": ["lm_head", "re:.*mlp.gate$"]}
    copy.change_json("config.json", lambda config: config.update(quantization_config=scheme))

    def rewrite(tensors):
        for name in [name for name in tensors if name.endswith("weight_offset")]:
            del tensors[name]
        for name in [name for name in tensors if name.endswith("mlp.gate.weight")]:
            tensors[name] = tensors[name] * tensors.pop(f"{name}_scale")

    copy.change_tensors(rewrite)
    copy.weights.rename(copy.folder / "model.safetensors")
    for file in list(copy.folder.glob("quant_model*")):
        file.unlink()
    assert_serves(str(copy), "qkv_proj o_proj routed_experts")


@pytest.mark.parametrize(
    ("name", "tensor", "change", "words"),
    [
        (W8A8, f"{EXPERT}.up_proj.weight", remove, "lacks"),
        (W8A8, f"{EXPERT}.down_proj.weight_scale", remove, "lacks"),
        (W8A8, f"{EXPERT}.gate_proj.weight", double, "has 256 outputs and 128 inputs"),
        (W8A8, f"{EXPERT}.down_proj.weight", torch.Tensor.half, "not an int8 matrix"),
        (W8A8, f"{EXPERT}.up_proj.weight_scale", fill(torch.nan), "not finite"),
        (GROUPED, f"{EXPERT}.down_proj.weight_scale_second", widen, "has 8 groups"),
    ],
)
def test_a_damaged_expert_is_named(tmp_path, name, tensor, change, words):
    copy = Copy(checkpoint(name), tmp_path)
    copy.change_tensor(tensor, change)
    message = refusal(copy)
    assert str(copy.weights) in message and tensor in message and words in message


def test_a_missing_expert_is_named(tmp_path):
    copy = Copy(checkpoint(W8A8), tmp_path)
    copy.change_tensors(lambda tensors: [tensors.pop(n) for n in list(tensors) if EXPERT in n])
    assert f"{copy.weights} lacks the tensor {EXPERT}.gate_proj.weight" in refusal(copy)


@pytest.mark.parametrize(
    ("changed", "scheme", "words"),
    [
        (f"{EXPERT}.up_proj", "W8A16", f"{EXPERT}.up_proj.weight W8A16. They run as one layer"),
        (r"experts\.\d\.down_proj", "FLOAT", "only one of .*gate_proj.weight and .*down_proj"),
        (r"experts\.\d\.\w+", "W8A8", "experts take no static input scales"),
    ],
)
def test_experts_with_schemes_that_cannot_run_are_named(tmp_path, changed, scheme, words):
    copy = Copy(checkpoint(W8A8), tmp_path)

    def change(description):
        description |= {name: scheme for name in description if re.search(changed, name)}

    copy.change_json(copy.description, change)
    assert re.search(f"{copy.description} .*{words}", refusal(copy))


def test_a_bias_on_one_of_mla_s_norms_is_applied_or_refused(tmp_path):
    def with_bias(norm):
        copy = Copy(checkpoint(MIXED), tmp_path / norm)
        name = f"model.layers.0.self_attn.{norm}"
        bias = f"{name}.bias"
        copy.change_tensors(lambda all_: all_.update({bias: all_[f"{name}.weight"].clone()}))
        copy.change_json(copy.description.name, lambda kinds: kinds.update({bias: "FLOAT"}))
        copy.shard()
        return copy

    def logprobs(model):
        with engine(str(model), enforce_eager=True) as llm:
            (output,) = generate(llm, random_prompts([20]), greedy(1, logprobs=0))
        return output.outputs[0].cumulative_logprob

    assert logprobs(with_bias("q_a_layernorm")) != logprobs(checkpoint(MIXED))
    assert "gives kv_a_layernorm a bias" in refusal(with_bias("kv_a_layernorm"))
