"""vllm-ascend runs on cards, so the simulator must accept its calls and give its results."""

import json
import platform
import subprocess
import sys

import pytest

from benchmarks.versus_ascend.engine import REPLY
from benchmarks.versus_ascend.install import variables
from tests.engines import random_prompts, true_logits, with_other_projections
from tests.families.cases import runs

NEAR_TIE = 0.02  # in float16, among logits of about 4


def worst_choice(model, prompts, answers):
    """How far below the best logit of transformers the least likely of the chosen tokens lies."""
    gaps = []
    for prompt, tokens in zip(prompts, answers, strict=True):
        rows = true_logits(model, [*prompt, *tokens])[len(prompt) - 1 : -1]
        gaps += [row.max() - row[token] for row, token in zip(rows, tokens, strict=True)]
    return max(gaps)


@runs("a2")
@pytest.mark.skipif(platform.machine() != "x86_64", reason="it has only been run on x86-64")
def test_vllm_ascend_runs_with_no_limit_waived(tiny, tmp_path):
    # One prompt is prefilled in chunks, and the three are padded to a graph for four.
    prompts = random_prompts([5, 40, 150])
    model = tiny("qwen3")
    command = [sys.executable, "-m", "tests.ascend.peer_engine", model, json.dumps(prompts)]
    environment = variables("peer", tmp_path)
    run = subprocess.run(
        command, env=environment, cwd=tmp_path, capture_output=True, text=True, timeout=400
    )
    assert REPLY in run.stdout, run.stderr[-4000:]
    report = json.loads(run.stdout.partition(REPLY)[2].splitlines()[0])
    assert report["platform"].startswith("vllm_ascend")
    assert report["updates"], "no graph was replayed"
    assert worst_choice(model, prompts, report["tokens"]) < NEAR_TIE
    other_model = with_other_projections(model, tmp_path / "other")
    assert worst_choice(other_model, prompts, report["tokens"]) > NEAR_TIE
