"""What `check` predicts, against the allocator of an engine that really computes."""

import pytest
import torch
from vllm import SamplingParams

from tests.check.checker import Checker
from tests.engines import config_only, engine, generate, random_prompts
from tests.families.cases import runs
from tests.families.mla_models import LATENT
from tests.families.moe_models import MOE
from tests.families.sparse_models import SPARSE

# Wide enough that a step's memory is many of the allocator's 20 MiB segments.
WIDE = {"intermediate_size": 32768, "num_hidden_layers": 1, "vocab_size": 4096}
MODELS = {
    "dense": ("qwen3", WIDE | {"head_dim": 128}),
    "experts": ("qwen3_moe", MOE["Qwen3-MoE"][1] | WIDE | {"moe_intermediate_size": 8192}),
    "latent": ("deepseek_v3", LATENT["DeepSeek-V3"][1] | WIDE),
    "sparse": ("deepseek_v32", SPARSE["DeepSeek-V3.2"][1] | WIDE | {"index_topk": 2048}),
}
OPTIONS = {"max_model_len": 256, "max_num_seqs": 8, "max_num_batched_tokens": 2048}
OPTIONS |= {"gpu_memory_utilization": 0.02, "dtype": "float16"}
HEAVIEST = SamplingParams(
    max_tokens=1, top_p=0.9, presence_penalty=1, logprobs=1, prompt_logprobs=1
)


@pytest.fixture(scope="module")
def check(tmp_path_factory):
    checker = Checker(tmp_path_factory.mktemp("check"))
    yield checker
    checker.close()


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("dense", marks=runs("a2 310p", rare="310p")),
        pytest.param("experts", marks=runs("a2 310p", rare="310p")),
        pytest.param("latent", marks=runs("a2", rare="a2")),
        pytest.param("sparse", marks=runs("a2", rare="a2")),
    ],
)
def test_activations_and_capacity_are_predicted_within_five_percent(check, chip, tmp_path, name):
    model = config_only(tmp_path, MODELS[name][0], **MODELS[name][1])
    flags = " ".join(f"--{key} {value}" for key, value in OPTIONS.items())
    _, report = check(chip.name, 1, f"{model} {flags}")
    assert report["fits"], report["problems"]
    with engine(model, load_format="dummy", **OPTIONS) as llm:
        torch.npu.empty_cache()
        torch.npu.reset_peak_memory_stats()
        before = torch.npu.memory_reserved()
        generate(llm, random_prompts([255] * 8), HEAVIEST)
        peak = torch.npu.max_memory_reserved() - before
        blocks = llm.llm_engine.vllm_config.cache_config.num_gpu_blocks
    assert report["memory"][0]["activations"] == pytest.approx(peak, rel=0.05)
    assert report["kv_cache"]["blocks"] == pytest.approx(blocks, rel=0.05)
