"""How many kernels an MoE block launches in a decode step."""

import pytest

from benchmarks.ranks import Ask
from tests.engines import greedy, random_prompts
from tests.families.cases import runs
from tests.families.layouts import serve
from tests.families.moe_probe import MoEProbe

QWEN3, DEEPSEEK, QWEN35 = "Qwen3-MoE", "DeepSeek-V3", "Qwen3-Next"  # which has Qwen3.5's block


def counted(name, layout, kernels, on, rare=True):
    marks = runs(on, rare=on if rare else "")
    return pytest.param(name, layout, kernels, marks=marks, id=f"{name} {layout}")


@pytest.mark.parametrize(
    ("name", "layout", "kernels"),
    [
        counted(QWEN3, "alone", 7, "a2"),
        counted(QWEN3, "w8a8", 6, "a2"),
        counted(QWEN3, "w8a8", None, "310p"),
        counted(QWEN3, "tp2 ep", 8, "a2"),
        counted(QWEN3, "dp2 ep", 12, "a2", rare=False),
        counted(QWEN3, "dp2 ep w8a8", 11, "a2"),
        counted(QWEN3, "dp2 ep mc2", 7, "a3"),
        counted(QWEN3, "dp2 ep mc2 w8a8", 6, "a3"),
        counted(DEEPSEEK, "alone", 11, "a2"),
        counted(DEEPSEEK, "w8a8", 11, "a2"),
        counted(DEEPSEEK, "dp2 ep", 16, "a2"),
        counted(DEEPSEEK, "dp2 ep w8a8", 16, "a2"),
        counted(DEEPSEEK, "dp2 ep mc2", 10, "a3"),
        counted(DEEPSEEK, "dp2 ep mc2 w8a8", 10, "a3", rare=False),
        counted(QWEN35, "alone", 14, "a2"),
        counted(QWEN35, "w8a8", 14, "a2"),
        counted(QWEN35, "dp2 ep", 19, "a2"),
        counted(QWEN35, "dp2 ep w8a8", 19, "a2"),
        counted(QWEN35, "dp2 ep mc2", 14, "a3"),
        counted(QWEN35, "dp2 ep mc2 w8a8", 14, "a3"),
    ],
)
def test_a_block_launches_few_kernels_and_none_on_the_ai_cpu(models, name, layout, kernels):
    ranks = 2 if "dp2" in layout else 1
    prompts = random_prompts([5] * 2 * ranks)
    waves = [[Ask(prompt, greedy(6), at % ranks) for at, prompt in enumerate(prompts)]]
    options = {"worker_extension_cls": f"{MoEProbe.__module__}.MoEProbe"}
    options |= {"quantization": "w8a8"} if "w8a8" in layout else {}
    keys = {"moe_comm_method": "mc2"} if "mc2" in layout else {}
    facts = serve(models(name), f"{layout} eager", keys, waves=waves, **options).ranks[0]
    assert facts["moe_kernels"] and not facts["moe_ai_cpu"]
    # The other steps pad a DP rank's tokens, which a graph does not have to.
    fewest = min(facts["moe_kernels"], key=len)
    assert kernels is None or len(fewest) == kernels, fewest
    assert kernels is None or facts["logits_dtype"] == "torch.float32"
