"""What `vllm-cann check` prints and refuses."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.check.architectures import MODELS, save

GIB = 2**30
SMALL = "Qwen3-0.6B --max-model-len 4096 --max-num-seqs 8"
CUT = "DeepSeek-R1-w4a8-cut --max-model-len 2048 --max-num-seqs 8 --enforce-eager"
FP8 = json.dumps({"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}})


def parameters(name, is_counted=lambda name: True):
    """As transformers counts them."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**MODELS[name][0]))
    return sum(weight.numel() for name, weight in model.named_parameters() if is_counted(name))


def test_a_report_adds_up_and_carries_the_engines_warnings(check):
    code, report = check("a2", 1, f"VLLM_VERSION=1 {SMALL} --port 8123")
    assert (code, report["fits"], report["problems"]) == (0, True, [])
    (memory,), cache, bound = report["memory"], report["kv_cache"], report["bound"]
    assert memory["weights"] == 2 * parameters("Qwen3-0.6B")
    assert memory["kv_cache"] == cache["blocks"] * 128 * 28 * 2 * 8 * 128 * 2
    assert cache["full_length_requests"] == cache["tokens"] // 4096
    assert sum(memory.values()) - 64 * GIB == pytest.approx(0.92 * 64 * GIB, rel=0.001)
    assert report["graphs"]["decode_sizes"] == [1, 2, 4, 8]
    assert bound["one_request"] == pytest.approx(1.6e12 / memory["weights"], rel=0.001)
    assert [port["number"] for port in report["ports"]] == [8123]
    assert [warning.split()[0] for warning in report["warnings"]] == ["VLLM_VERSION"]


@pytest.mark.long
@pytest.mark.rare
def test_draft_tokens_multiply_the_states_of_a_hybrid(check):
    launch = "Qwen3.5-2B --max-model-len 2048 --max-num-seqs 4 --max-num-batched-tokens 256"
    launch += " --enforce-eager --no-enable-prefix-caching"
    drafts = json.dumps({"method": "qwen3_5_mtp", "num_speculative_tokens": 3})
    code, text = check.run("a2", 1, f"{launch} --speculative-config '{drafts}'")
    # The 18 states form 3 groups, with a block for each of 4 tokens. A block spans the 7 layers
    # with attention, MTP's included. In each, a state fills the values, and keys take as much.
    size = 3 * 4 * 7 * (2 * 16 * 128 * 128 * 4 + 3 * 6144 * 2) / 2**20
    assert code == 0
    assert re.search(f"takes up to {size:.0f} MiB .* 12 of [0-9,]+ blocks", " ".join(text.split()))


def test_the_text_has_each_part_and_calls_the_bound_a_bound(check):
    code, text = check.run("a2", 4, f"--model {CUT} -tp 2 -pp 2 --enable-expert-parallel")
    assert code == 0 and text.rstrip().endswith("The launch fits.")
    assert re.search(r"stage 0 +stage 1\n +Weights +\d\.\d\d +\d\.\d\d\n", text)
    for words in "4 simulated Ascend A2", "TP 2, PP 2", "all_gather for decode", "This is a bound":
        assert words in " ".join(text.split())


@pytest.mark.parametrize(
    ("launch", "words"),
    [
        ("./nothing", "There is no folder ./nothing"),
        (f"{SMALL} --tensor-paralel-size 2", r"Did you mean --tensor-parallel-size\?"),
        (f"{SMALL} -tp 3", "divisible.*Change --tensor-parallel-size"),
        (f"{SMALL} -tp 2 --enforce-eager", "2 ranks, and --devices is 1"),
        (f"{SMALL} --enforce-eager --port 70000", "no port 70000. Lower --port"),
        (f"{SMALL} --dtype float32 --kv-cache-dtype fp8", "--kv-cache-dtype(.|\n)*--dtype"),
        (f"{SMALL} --json", "Put --json before the `--`"),
        (f"{SMALL} --help", "run `vllm serve --help`"),
        (f"VLLM_PLUGINS=ascend {SMALL}", "VLLM_PLUGINS=ascend hides vllm-cann"),
        (f"VLLM_CANN_CPU_THREADS=x {SMALL}", "VLLM_CANN_CPU_THREADS"),
        (
            f"{SMALL} --enable-auto-tool-choice --tool-call-parser hermse",
            "-parser: invalid.*hermes",
        ),
        (f"{SMALL} --load-format nonsense", "Load format `nonsense`"),
        (f"{SMALL} --scheduler-cls no.such.S", "--scheduler-cls no.such.S cannot be imported"),
        ("Qwen3-32B", r"To mend it, (?!.*utilization)use --quantization w8a8, or raise --tensor-p"),
        (f"Qwen3-235B-A22B --hf-overrides '{FP8}'", "Use --quantization w8a8, choose"),
        ("Qwen3-235B-A22B", r"weights .* take 4\d\d\.\d GiB.*raise --tensor-parallel-size"),
    ],
)
def test_each_problem_comes_with_its_flag(check, launch, words):
    code, report = check("a2", 1, launch)
    assert (code, report["fits"]) == (1, False)
    assert re.search(words, "\n".join(report["problems"]))


def test_the_problems_behind_a_refused_option_are_listed_too(check):
    keys = json.dumps({"weight_nz_mode": 7, "enable_cpu_binding": True})
    flags = "--reasoning-parser qwen3 --swap-space 4 --enable_prompt_embeds --port 70000 -tp 2"
    launch = f"VLLM_BATCH_INVARIANT=1 {SMALL} --enforce-eager {flags} --additional-config '{keys}'"
    code, report = check("a2", 1, launch)
    causes = "--swap-space", "weight_nz_mode", "--enable-prompt-embeds", "VLLM_BATCH_INVARIANT"
    causes += "2 ranks, and --devices is 1", "no port 70000"
    assert code == 1 and report["memory"] == [] and len(report["problems"]) == len(causes)
    assert all(cause in "".join(report["problems"]) for cause in causes)


def test_a_wrong_parallel_size_brings_no_problems_of_another_layout(check):
    code, report = check("a2", 3, "Qwen3-32B -tp 3 --enable-prompt-embeds")
    size, embeds = report["problems"]
    assert code == 1 and "--tensor-parallel-size" in size and "--enable-prompt-embeds" in embeds


@pytest.mark.long
def test_hy3s_mtp_layer_is_captured_without_a_tokenizer(check):
    drafts = "--speculative-config.method mtp --speculative-config.num_speculative_tokens 1"
    launch = f"Hy3-cut --max-model-len 512 --max-num-seqs 2 --reasoning-parser hy_v3 {drafts}"
    code, report = check("a2", 1, launch)
    assert (code, report["problems"]) == (0, []) and report["graphs"]["decode_sizes"][-1] == 4


@pytest.mark.long
@pytest.mark.rare
def test_a_placement_must_fit_a_node(check):
    flags = "-tp 4 -dp 4 --data-parallel-size-local 3 --data-parallel-start-rank 2 --headless"
    code, report = check("a2", 16, f"{CUT} --enable-expert-parallel {flags} --device-ids 0,9")
    assert code == 1 and report["problems"] == [
        "--device-ids names [9], and a node has [0, 1, 2, 3, 4, 5, 6, 7].",
        "A node has 8 devices, and would get 12 ranks. Use --data-parallel-size-local 2.",
        "This node would run DP rank 4, and the last is 3. Lower --data-parallel-start-rank or "
        "--data-parallel-size-local.",
    ]


@pytest.mark.long
def test_the_length_that_a_refusal_offers_fits(check):
    launch = "Qwen3-0.6B --enforce-eager --gpu-memory-utilization 0.08"
    (problem,) = check("a2", 1, launch)[1]["problems"]
    while offer := re.search(r"--max-model-len \d+", problem):  # first estimated, then measured
        code, report = check("a2", 1, f"{launch} {offer[0]}")
        (problem,) = report["problems"] or [""]
    assert code == 0 and report["kv_cache"]["full_length_requests"] == 1


@pytest.mark.long
def test_suggestions_fit_and_come_best_first(check):
    code, report = check("a2", 2, f"{SMALL} --enforce-eager -tp 3", "--suggest")
    bounds = [one["bound"]["all_requests"] for one in report["suggestions"]]
    assert code == 1 and len(bounds) == 2 and bounds == sorted(bounds, reverse=True)
    best = report["suggestions"][0]
    code, again = check("a2", 2, f"{SMALL} --enforce-eager {' '.join(best['flags'])}")
    assert code == 0 and again["kv_cache"] == best["kv_cache"]


@pytest.mark.long
@pytest.mark.rare
def test_the_command_takes_a_smaller_device_and_prints_only_json(tmp_path):
    save("Qwen3-0.6B", tmp_path)
    command = [Path(sys.executable).with_name("vllm-cann"), "check", "--soc", "A2", "--json"]
    command += ["--devices", "1", "--memory", "32", "--", *SMALL.split()]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stderr) == (0, "")
    assert json.loads(done.stdout)["memory"][0]["total"] == 32 * GIB


@pytest.mark.long
def test_deepseeks_weights_agree_with_its_parameter_count(check):
    launch = "DeepSeek-V3 -dp 64 --enable-expert-parallel --max-model-len 4096 --max-num-seqs 8"
    code, report = check("a3", 64, f"{launch} --max-num-batched-tokens 256 --enforce-eager")
    everything = parameters("DeepSeek-V3")
    experts = parameters("DeepSeek-V3", lambda name: ".experts." in name)
    assert code == 0 and round(everything / 1e9) == 671
    held = 2 * (everything - experts + experts / 64)
    assert report["memory"][0]["weights"] == pytest.approx(held, rel=0.001)
