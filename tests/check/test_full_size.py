"""The docs' recipes and vllm-ascend's launches, at full size."""

import re
from pathlib import Path

import pytest

from tests.check.launches import LAUNCHES, REFUSED

pytestmark = pytest.mark.long
_PAGE = (Path(__file__).parents[2] / "docs/recipes.md").read_text()
RECIPES = re.findall(r"```sh\n# --soc (\w+) --devices (\d+)\n(.*?)```", _PAGE, re.DOTALL)
_IN_CI = re.compile("DeepSeek-R1|Qwen3-8B|GLM-5|gpt-oss|whisper")
_GATHERING = {"prefill": "all_gather", "decode": "all_gather"}
# Parts of the report that follow from the rules of the chips.
EXPECTED = {
    "deepseek-a2": {"moe": {"prefill": "all_gather", "decode": "mc2"}},
    "deepseek-a3": {"moe": {"prefill": "all_to_all", "decode": "mc2"}},
    "deepseek-a2-second-node": {"layout": {"expert_parallel_size": 16}},
    "qwen3-235b": {"moe": _GATHERING, "kv_cache": {"max_model_len": 131072}},
    "qwen3-next": {"kv_cache": {"block_size": 512}},
    "datadist-decoder": {"graphs": {"decode_sizes": [56]}},
}


@pytest.mark.parametrize(
    ("soc", "devices", "line"),
    [pytest.param(*c, marks=[pytest.mark.rare] * (not _IN_CI.search(c[2]))) for c in RECIPES],
    ids=lambda text: re.sub(r"(?s).*/| .*", "", text),
)
def test_a_recipe_fits(check, soc, devices, line):
    assert len(RECIPES) == _PAGE.count("```sh")
    code, report = check(soc, devices, re.sub(r"vllm serve [\w-]+/|z-lab/|\\\n", "", line))
    assert (code, report["problems"]) == (0, [])
    assert not re.search("no effect|streams|events|HCCL_BUFFSIZE", str(report["warnings"]))


@pytest.mark.rare
def test_gemma_4_keeps_its_kv_cache_beside_a_drafter(check):
    drafts = '{"method": "dflash", "model": "gemma-4-DFlash", "num_speculative_tokens": 15}'
    launch = "gemma-4-31B-it -tp 4 --max-model-len 32768 --max-num-seqs 8 --language-model-only"
    code, report = check("a2", 4, f"{launch} --enforce-eager --speculative-config '{drafts}'")
    assert code == 0 and report["memory"][0]["kv_cache"] > 40 * 2**30
    assert "is cut" not in str(report["warnings"])


@pytest.mark.rare
def test_memory_that_attention_cannot_index_is_warned_about(check):
    one_layer = """--hf-overrides '{"num_hidden_layers": 1, "layer_types": ["full_attention"]}'"""
    code, report = check("a2", 1, f"Qwen3-0.6B --max-model-len 512 --enforce-eager {one_layer}")
    assert code == 0 and report["memory"][0]["kv_cache"] <= 8 * 2**30
    assert re.search(r"is cut to 16383 blocks.*leaves \d\d\.\d GiB", str(report["warnings"]))


def test_a_310p_with_tp_captures_the_graphs_that_its_events_allow(check):
    launch = "Qwen3-8B -tp 2 --dtype float16 --max-model-len 2048 --max-num-seqs 32"
    code, report = check("310p", 2, launch)
    assert (code, report["graphs"]["decode_sizes"]) == (0, [1, 4, 8, 32])
    assert "would take 1314 events" in str(report["warnings"])  # 6 sizes, 73 all-reduces, 3 events


@pytest.mark.rare
@pytest.mark.parametrize("name", [name for name in LAUNCHES if name not in REFUSED])
def test_a_published_launch_fits(check, name):
    code, report = check(*LAUNCHES[name])
    assert (code, report["problems"]) == (0, [])
    for part, values in EXPECTED.get(name, {}).items():
        assert {key: report[part][key] for key in values} == values


@pytest.mark.rare
@pytest.mark.parametrize("name", REFUSED)
def test_a_published_launch_is_refused_for_its_reason(check, name):
    code, report = check(*LAUNCHES[name])
    assert code == 1 and REFUSED[name] in " ".join(report["problems"])


@pytest.mark.rare
def test_only_mc2_takes_a_raised_buffer(check):
    launch = "DeepSeek-R1-w4a8-cut -tp 2 -dp 2 --enable-expert-parallel --max-num-seqs 8"
    launch += " --max-model-len 2048 --enforce-eager"
    small, large = (check("a3", 4, f"HCCL_BUFFSIZE={n} {launch}")[1] for n in (200, 1200))
    assert large["memory"][0]["other"] - small["memory"][0]["other"] == 2 * 1000 * 2**20
