"""torchair's GE mode, as far as it goes without CANN: the graph is built and launched, not run."""

import json
import os
import subprocess
import sys
from collections import Counter

import pytest

from tests.families.moe_models import save_moe
from tests.quantized import checkpoint

pytestmark = pytest.mark.long
LAYERS, CACHE_SHAPE, NZ = 2, [9, 128, 2, 128], 29


@pytest.fixture(scope="module")
def reports(request, tiny, chip, tmp_path_factory):
    if chip.name != "a2":
        pytest.skip("the A3's graph is the A2's, and the 310P is refused")
    cached = {"model": tiny("qwen3"), "use_cached_graph": True}
    switches = {"enable_frozen_parameter": False, "enable_view_optimize": False}
    launches = {
        "cold": cached,
        "warm": cached,
        "resized": cached | {"blocks": 10},
        "switched off": {"model": tiny("qwen3")} | switches,
        "another family": {"model": tiny("glm4")},
        "quantized": {"model": checkpoint("w8a8")},
        "4 bits": {"model": checkpoint("w4a8-group")},
        "windowed": {"model": tiny("mistral")},
        "experts": {"model": save_moe("Qwen3-MoE", tmp_path_factory.mktemp("experts"))},
    }
    folder = tmp_path_factory.mktemp("ge")
    variables = {"PYTHONPATH": str(request.config.rootpath), "TORCHAIR_CACHE_HOME": str(folder)}
    command = [sys.executable, "-m", "tests.ascend.ge_probe", json.dumps(launches)]
    subprocess.run(command, cwd=folder, env=os.environ | variables, check=True, timeout=300)
    return json.loads((folder / "report.json").read_text())


def of_type(nodes, name):
    return [node for node in nodes.values() if node["type"] == name]


def test_the_whole_step_is_one_graph_of_fused_operators(reports):
    types = Counter(node["type"] for node in reports["cold"]["nodes"].values())
    for name in "FusedInferAttentionScore", "ScatterPaKvCache", "ApplyRotaryPosEmb", "SwiGlu":
        assert types[name] == LAYERS
    assert (types["AddRmsNorm"], types["MatMul"]) == (2 * LAYERS, 4 * LAYERS)
    inputs = of_type(reports["cold"]["nodes"], "Data")
    assert sum(node["format"] == NZ for node in inputs) == 4 * LAYERS
    assert len(of_type(reports["another family"]["nodes"], "RotaryMul")) == 2 * LAYERS


def test_quantized_layers_convert_too(reports):
    types = Counter(node["type"] for node in reports["quantized"]["nodes"].values())
    assert types["QuantBatchMatmulV3"] == 7
    inputs = of_type(reports["quantized"]["nodes"], "Data")
    assert sum(node["format"] == NZ for node in inputs) == 4 * LAYERS
    assert len(of_type(reports["4 bits"]["nodes"], "WeightQuantBatchMatmulV2")) == 4 * LAYERS


def test_attention_reads_a_cache_written_in_place_and_lengths_on_the_device(reports):
    nodes = reports["cold"]["nodes"]

    def source(node, port):
        node = nodes[node["inputs"][port]]
        return source(node, "x") if node["type"] in ("Reshape", "Cast") else node

    for attention in of_type(nodes, "FusedInferAttentionScore"):
        store = source(attention, "key0")
        assert store["type"] == "ScatterPaKvCache"
        for cache in source(store, "key_cache"), source(store, "value_cache"):
            assert (cache["type"], cache["shape"]) == ("Data", CACHE_SHAPE)
        lengths = source(attention, "actual_seq_lengths_kv")
        assert (lengths["type"], lengths["shape"]) == ("Data", [2])
    assert reports["cold"]["options"]["ge.tiling_schedule_optimize"] == "1"


@pytest.mark.parametrize("launch", ["cold", "warm", "switched off"])
def test_no_prefill_or_length_compiles_it_again(reports, launch):
    assert (reports[launch]["compiled"], reports[launch]["run"]) == (1, 1 + 2 * 4)


def test_the_cache_is_loaded_until_the_kv_cache_changes_size(reports):
    assert [reports[name]["conversions"] for name in ("cold", "warm", "resized")] == [1, 0, 1]
    assert reports["warm"]["nodes"] == reports["cold"]["nodes"]


def test_the_switches_reach_ge(reports):
    cold, switched = reports["cold"], reports["switched off"]
    inputs = zip(of_type(cold["nodes"], "Data"), cold["options"]["frozenInput"][::2], strict=True)
    for node, is_frozen in inputs:
        assert is_frozen == "1" or node["format"] != NZ
        assert is_frozen == "0" or node["shape"] not in (CACHE_SHAPE, [2])
    assert "1" not in switched["options"]["frozenInput"]
    assert len(of_type(switched["nodes"], "Reshape")) > len(of_type(cold["nodes"], "Reshape"))


def test_experts_convert_up_to_the_first_operator_that_needs_cann(reports):
    assert "npu_moe_token_unpermute" in reports["experts"]["error"]


def test_a_sliding_window_is_refused(reports):
    assert '"max-autotune" has no attention with a sliding window' in reports["windowed"]["error"]
