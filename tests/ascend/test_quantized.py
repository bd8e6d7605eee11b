"""Quantized models on a simulated chip: right, on the intended operators, and inside graphs."""

import pytest
import torch
import torch_npu
from vllm.config import CUDAGraphMode

from tests.engines import TINY, engine, generate, greedy, random_prompts, runner_of, tiny_config
from tests.quantized import (
    NAMES,
    SMALL,
    assert_is_near_float,
    assert_matches_reference,
    checkpoint,
    packed_layers,
    sample,
)
from vllm_cann import LaunchError

QUICK = {"w8a8", "w8a8-dynamic", "w4a8-group", "w8a16-asymmetric", "c8"}
FEW_GRAPHS = {"compilation_config": {"cudagraph_capture_sizes": [1, 4, 32]}, **SMALL}
NZ = 29


def judged_as(name, chip):
    """Dense 4-bit layers keep their inputs in float, and the 310P its cache."""
    return {"round_activations": "w4a8" not in name, "int8_cache": chip.name != "310p"}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n in QUICK else pytest.mark.long) for n in NAMES]
)
def test_a_checkpoint_matches_the_reference_or_is_refused_by_name(chip, log, name):
    dtype = "float16" if "float16" in name else chip.dtypes[0]
    if chip.name == "310p" and "w4a8" in name:
        reason = "310P cannot multiply.* --quantization w8a8"
        with pytest.raises(LaunchError, match=reason), engine(checkpoint(name), dtype=dtype):
            pass
        return
    with engine(checkpoint(name), dtype=dtype, **FEW_GRAPHS) as llm:
        outputs, runner = sample(llm), runner_of(llm)
        assert {CUDAGraphMode.FULL, CUDAGraphMode.PIECEWISE} <= {
            r.mode for r in runner.state.graph_manager.steps
        }
        cache = runner.model.model.layers[0].self_attn.attn.kv_cache
    assert (cache.keys.dtype == torch.int8) == (name == "c8" and chip.name != "310p")
    assert ("(C8) has no effect" in log()) == (name == "c8" and chip.name == "310p")
    assert_matches_reference(name, dtype, outputs, **judged_as(name, chip))


@pytest.mark.parametrize(
    ("name", "fused", "alone", "products"),
    [
        ("norm-bias", "npu_add_rms_norm_quant", "npu_quantize", 8),
        ("w8a8-dynamic", "npu_add_rms_norm_dynamic_quant", "npu_dynamic_quant", 9),
    ],
)
def test_norms_round_for_their_projections(simulator, chip, name, fused, alone, products):
    with engine(checkpoint(name), dtype="float16", enforce_eager=True, **SMALL) as llm:
        with simulator.counting() as counts:
            generate(llm, random_prompts([9]), greedy(1))
        assert_matches_reference(name, "float16", sample(llm))
    calls = {operator.split("::")[-1]: count for operator, count in counts.operators.items()}
    if chip.name == "310p":  # its quantized product cannot give the head's float32 logits
        products = 8
    norms = 0 if chip.name == "310p" else 3  # the first has no sum, and the last feeds the head
    assert (calls.get(fused, 0), calls[alone]) == (norms, products - norms)
    assert calls["npu_quant_matmul"] == products and "npu_trans_quant_param" not in calls


@pytest.mark.parametrize("mode", [None, 0])
def test_int8_weights_are_nz_unless_that_is_turned_off(chip, mode):
    options = {"additional_config": {"weight_nz_mode": mode}, "enforce_eager": True}
    with engine(checkpoint("w8a8"), **options, **SMALL) as llm:
        weights = [call["x2"] for layer in packed_layers(llm).values() for call in layer._calls]
    in_nz = mode is None or chip.name == "310p"
    assert [torch_npu.get_npu_format(weight) == NZ for weight in weights] == [in_nz] * 7


@pytest.mark.parametrize("bits", [8, 4])
def test_quantizing_on_load_is_as_good_as_plain_rounding(tiny, chip, bits):
    options = {"quantization": f"w{bits}a8", "dtype": "float16", **FEW_GRAPHS}
    if bits not in chip.weight_bits:
        with (
            pytest.raises(LaunchError, match="w4a8 asks for 4-bit"),
            engine(tiny("qwen3"), **options),
        ):
            pass
        return
    with engine(tiny("qwen3"), **options) as llm:
        outputs = sample(llm)
        assert len(packed_layers(llm)) == (9 if chip.name != "310p" else 8)  # with the head
    assert_is_near_float(tiny("qwen3"), bits, outputs)


@pytest.mark.long
def test_a_head_of_more_outputs_than_the_operator_takes(tmp_path):
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    options = TINY["qwen2"][1] | {"vocab_size": 70001, "initializer_range": 0.12}
    AutoModelForCausalLM.from_config(tiny_config("qwen2", options)).half().save_pretrained(tmp_path)
    with engine(str(tmp_path), quantization="w8a8", **FEW_GRAPHS) as llm:
        outputs = generate(llm, random_prompts([30]), greedy(20, logprobs=20))
    assert max(token for step in outputs[0].outputs[0].logprobs for token in step) > 65535
    assert_is_near_float(str(tmp_path), 8, outputs)


@pytest.mark.long
@pytest.mark.parametrize("name", ["c8", "mixed", "w8a16"])
def test_compiled_graphs_match_the_reference(chip, log, tmp_path, monkeypatch, name):
    monkeypatch.setenv("TORCHAIR_CACHE_HOME", str(tmp_path))
    options = {"enabled": True, "graph_batch_sizes": [4], "use_cached_graph": True}
    torchair = {"torchair_graph_config": options}
    with engine(checkpoint(name), additional_config=torchair, **SMALL) as llm:
        outputs = sample(llm)
        assert CUDAGraphMode.FULL in {
            desc.mode for desc in runner_of(llm).state.graph_manager.steps
        }
    assert list(tmp_path.rglob("compiled_module")) and "without the cache" not in log()
    assert_matches_reference(name, chip.dtypes[0], outputs, **judged_as(name, chip))
