"""Mixtures of experts: right, and replayed from graphs."""

from copy import deepcopy
from functools import cache, partial
from pydoc_data.topics import topics

import pytest
import torch
from torch._dynamo.utils import counters
from transformers.models.glm4_moe import modeling_glm4_moe as glm
from vllm.config import CUDAGraphMode, set_current_vllm_config
from vllm.model_executor.layers.fused_moe import FusedMoEFactory

from tests.engines import (
    _transformers,
    assert_as_near_as,
    assert_matches_transformers,
    assert_replayed,
    engine,
    generate,
    greedy,
    random_prompts,
    runner_of,
    true_logits,
)
from tests.families.cases import DTYPE, covers, runs
from tests.families.moe_models import save_moe
from tests.families.pangu import pangu_logits, save_pangu
from tests.hub import GRANITE
from vllm_cann import LaunchError

PANGU = "Pangu Pro MoE"
SMALL = {"dtype": DTYPE, "max_num_seqs": 3, "max_num_batched_tokens": 48}


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    """A tiny model's folder, and the judge of its logits."""

    @cache
    def save(name):
        folder = tmp_path_factory.mktemp("moe")
        if name == PANGU:
            return save_pangu(folder), partial(pangu_logits, folder)
        return save_moe(name, folder), partial(true_logits, str(folder))

    return save


def sample(llm):
    """Requests end at different steps, so that padded rows hold what a larger batch left there."""
    params = [greedy(count, logprobs=5, prompt_logprobs=2) for count in (14, 4, 9)]
    prompts = random_prompts([140, 1, 23])
    outputs = generate(llm, prompts, params)
    outputs += generate(llm, prompts[:1], greedy(3, logprobs=5))
    assert outputs[-1].num_cached_tokens >= 128
    return outputs


def served(name, **where):
    marks = covers(name, "eager", "graphs", "chunks", "prefix cache", **where)
    return pytest.param(name, marks=marks)


@pytest.mark.parametrize(
    "name",
    [
        served("Qwen3-MoE", on="cpu a2 a3 310p", quick="a2"),
        served("Granite MoE"),
        served("GLM-4.5", quick="cpu"),
        served(PANGU, quick="310p"),
    ],
)
def test_a_family_matches_its_reference(family, name):
    model, judge = family(name)
    graphs = {"cudagraph_mode": "FULL_AND_PIECEWISE", "prefill_cudagraph_capture_token_sizes": [32]}
    graphs |= {"decode_cudagraph_capture_request_sizes": [3]}  # a whole chunk runs eagerly
    options = {"compilation_config": graphs, "trust_remote_code": name == PANGU}
    with engine(model, **SMALL, **options) as llm:
        outputs = sample(llm)
        assert_replayed(llm, CUDAGraphMode.NONE, CUDAGraphMode.FULL, CUDAGraphMode.PIECEWISE)
        if name == "GLM-4.5":
            assert_turns_half_of_each_head(llm)
    assert_as_near_as(judge, DTYPE, outputs)


def wrong_expert(experts):
    experts.down_proj[3] = experts.down_proj[4]


def wrong_scale(experts):
    experts.down_proj *= 1.125


@runs("cpu", quick="cpu")
@pytest.mark.parametrize("name", ["Qwen3-MoE", "GLM-4.5"])
def test_the_tolerance_catches_a_wrong_expert_and_a_wrong_scale(family, name):
    """In bfloat16, where it is widest. The faults are planted in the reference."""
    model, judge = family(name)
    with engine(model, **SMALL | {"dtype": "bfloat16"}, enforce_eager=True) as llm:
        outputs = sample(llm)
    assert_as_near_as(judge, "bfloat16", outputs)

    @torch.no_grad()
    def faulty_logits(plant, tokens, dtype=torch.float32):
        faulty = deepcopy(_transformers(model, dtype))
        for layer in faulty.model.layers:
            if hasattr(layer.mlp, "experts"):
                plant(layer.mlp.experts)
        return faulty(torch.tensor([tokens]), use_cache=False).logits[0].float()

    for plant in wrong_expert, wrong_scale:
        with pytest.raises(AssertionError, match="over the limit"):
            assert_as_near_as(partial(faulty_logits, plant), "bfloat16", outputs)


def assert_turns_half_of_each_head(llm):
    """At positions that no test could reach by generating."""
    runner, dtype = runner_of(llm), getattr(torch, DTYPE)
    positions = torch.tensor([0, 1, 1000, 4097, 65536, 131071])
    query, key = (torch.randn(6, heads, 128).to(dtype) for heads in (4, 2))
    angles = glm.Glm4MoeRotaryEmbedding(llm.model_config.hf_config)(query.float(), positions[None])
    expected = glm.apply_rotary_pos_emb(query[None].float(), key[None].float(), *angles, 2)
    inputs = (x.to(runner.ops.device, copy=True) for x in (positions, query, key))
    with torch.inference_mode():
        turned = runner.model.model.layers[1].self_attn.rotary_emb(*inputs)
    step = 4 * torch.finfo(dtype).eps
    for actual, wanted, before in zip(turned, expected, (query, key), strict=True):
        assert actual.cpu()[..., 64:].equal(before[..., 64:])
        torch.testing.assert_close(actual.cpu().float(), wanted[0], rtol=step, atol=step)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("GLM-4.5", marks=covers("GLM-4.5", "compiled", on="a2")),
        pytest.param(PANGU, marks=covers(PANGU, "compiled", on="310p")),
    ],
)
def test_compiled_graphs_match_too(family, name):
    (model, judge), before = family(name), counters["stats"]["unique_graphs"]
    torchair = {"torchair_graph_config": {"enabled": True, "graph_batch_sizes": [3]}}
    with engine(model, **SMALL, additional_config=torchair, trust_remote_code=name == PANGU) as llm:
        outputs = sample(llm)
        assert_replayed(llm, CUDAGraphMode.FULL)
    assert counters["stats"]["unique_graphs"] == before + 1
    assert_as_near_as(judge, DTYPE, outputs)


@covers("Granite MoE", "graphs", on="cpu", rare="cpu")
def test_the_real_granite_answers_from_one_native_call():
    question = [{"role": "user", "content": "What is the capital of France?"}]
    with engine(GRANITE, skip_tokenizer_init=False, max_num_seqs=1, max_model_len=128) as llm:
        (answer,) = llm.chat(question, greedy(16), use_tqdm=False)
        # In bfloat16 the chat template's tokens change experts by chance, in transformers too.
        params = greedy(8, logprobs=5, prompt_logprobs=3)
        outputs = llm.generate(topics["assert"][:400], params, use_tqdm=False)
        assert_replayed(llm, CUDAGraphMode.FULL)
        (recording,) = runner_of(llm).state.graph_manager.graphs.values()
    assert len(recording.steps) == 1 and recording.kernels["grouped_linear"] == 2 * 24
    assert "Paris" in answer.outputs[0].text
    try:
        assert_matches_transformers(GRANITE, "bfloat16", outputs)
    finally:
        _transformers.cache_clear()  # 8 GB


REFUSED = {
    "the activation relu2": {"activation": "relu2"},
    "a clamped or shifted GELU": {"activation": "gelu", "swiglu_limit": 7.0},
    "limit that is not positive": {"swiglu_limit": 0.0},
    "sqrtsoftplus scores": {"scoring_func": "sqrtsoftplus"},
    "hashed routing": {"hash_indices_table": torch.zeros(9, 2, dtype=torch.int32)},
    "the router ZeroExpertRouter": {
        "zero_expert_type": "identity",
        "e_score_correction_bias": torch.zeros(8),
    },
    "8 experts do not form 3 equal groups": {"num_expert_group": 3, "topk_group": 1},
    "5 of 4 groups cannot be chosen": {"num_expert_group": 4, "topk_group": 5},
    "2 experts cannot be chosen out of 1": {"num_expert_group": 8, "topk_group": 1},
}


@covers("Qwen2-MoE", "graphs", on="cpu")
def test_transformers_own_models_run_and_other_experts_are_refused_by_name(family):
    model, judge = family("Qwen2-MoE")
    with engine(model, **SMALL) as llm:
        outputs = sample(llm)
        assert type(runner_of(llm).model).__name__ == "TransformersMoEForCausalLM"
        assert_replayed(llm, CUDAGraphMode.FULL)
        with set_current_vllm_config(llm.llm_engine.vllm_config):
            for number, (reason, options) in enumerate(REFUSED.items()):
                options = options | {"use_grouped_topk": "topk_group" in options}
                with pytest.raises(LaunchError, match=reason):
                    FusedMoEFactory(8, 2, 64, 64, prefix=f"layers.{number}.other", **options)
    assert_as_near_as(judge, DTYPE, outputs)
