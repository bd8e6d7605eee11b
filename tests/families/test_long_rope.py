"""Ropes whose frequencies depend on a request's length."""

from functools import partial

import pytest
import torch
from transformers import AutoModelForCausalLM
from vllm.config import CUDAGraphMode

from tests.engines import (
    TINY,
    assert_as_near_as,
    assert_matches_transformers,
    assert_replayed,
    config_only,
    configure,
    engine,
    generate,
    greedy,
    random_prompts,
    randomize,
    tiny_config,
    tokens_of,
    true_logits,
)
from tests.families.cases import DTYPE, covers, runs
from tests.families.speculating import accepted, speculating
from vllm_cann.errors import LaunchError

ORIGINAL = 160  # above a chip's block, so that short requests share prefixes too
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "original_max_position_embeddings": ORIGINAL,
    "short_factor": [1 + at / 32 for at in range(32)],
    "long_factor": [2 + at / 4 for at in range(32)],
}
DYNAMIC = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
GRAPHS = {
    "cudagraph_mode": "FULL_AND_PIECEWISE",
    "prefill_cudagraph_capture_token_sizes": [96],
    "decode_cudagraph_capture_request_sizes": [4],
}


def save(folder, model_type, rope, **options):
    torch.manual_seed(0)
    sizes = TINY["phi3"][1] | {"num_attention_heads": 2, "num_key_value_heads": 1}
    config = tiny_config(model_type, sizes | options | {"rope_parameters": dict(rope)})
    randomize(AutoModelForCausalLM.from_config(config)).save_pretrained(folder)
    return str(folder)


def logits_as_generated(model, tokens, dtype=torch.float32):
    """Each row has the factors that the tokens up to it call for."""
    short = true_logits(model, tokens[:ORIGINAL], dtype)
    return torch.cat([short, true_logits(model, tokens, dtype)[ORIGINAL:]])


def assert_generates_as_transformers(model, outputs):
    assert_as_near_as(partial(logits_as_generated, model), DTYPE, outputs)


@covers("Phi-3 with LongRoPE", "graphs", "chunks", "prefix cache", on="cpu a2", quick="cpu a2")
def test_each_request_takes_the_factors_of_its_own_length(tmp_path):
    model = save(tmp_path, "phi3", LONG_ROPE, original_max_position_embeddings=ORIGINAL)
    (text,) = random_prompts([ORIGINAL + 10])
    short, params = text[:140], greedy(8, logprobs=5)
    # The second and third grow past the original length.
    mixed = random_prompts([9, ORIGINAL - 3, ORIGINAL, ORIGINAL + 1], seed=1)
    options = {"max_num_seqs": 4, "max_num_batched_tokens": 96, "compilation_config": GRAPHS}
    with engine(model, dtype=DTYPE, async_scheduling=True, **options) as llm:
        in_turn = [generate(llm, [prompt], params)[0] for prompt in (short, text, short, text)]
        together = generate(llm, mixed, params)
        # Its blocks are short, although it ends with one token more than the original length.
        (ending,) = generate(llm, random_prompts([ORIGINAL], seed=2), greedy(1, logprobs=5))
        followers = generate(llm, [ending.prompt_token_ids + text[:2]], params)
        assert_replayed(llm, CUDAGraphMode.FULL, CUDAGraphMode.PIECEWISE)
    assert [output.num_cached_tokens >= 128 for output in in_turn] == [False, False, True, True]
    assert_generates_as_transformers(model, [*in_turn, *together, ending, *followers])
    if DTYPE == "float32":
        judge = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        grown = judge.generate(torch.tensor([mixed[1]]), do_sample=False, max_new_tokens=8)
        assert tokens_of(together)[1] == grown[0, -8:].tolist()


@pytest.mark.parametrize(
    "is_async",
    [
        pytest.param(True, id="async", marks=runs("cpu a2", quick="cpu")),
        pytest.param(False, id="sync", marks=runs("cpu a2", rare="a2")),
    ],
)
def test_drafts_do_not_carry_the_short_factors_past_the_original_length(tmp_path, is_async):
    """Llama has vLLM's own layer, as PhiMoE and MiniCPM do. It drafts for itself, so that drafts
    stand on both sides of the threshold, and each request meets it at another draft."""
    model = save(tmp_path, "llama", LONG_ROPE | {"attention_factor": 1.4})
    drafter = {"method": "draft_model", "model": model, "num_speculative_tokens": 3}
    prompts = random_prompts(range(ORIGINAL - 6, ORIGINAL - 2))
    graphs = GRAPHS | {"cudagraph_mode": "FULL_DECODE_ONLY"}
    with speculating(model, drafter, async_scheduling=is_async, compilation_config=graphs) as llm:
        outputs = generate(llm, prompts, greedy(20, logprobs=5))
        assert_replayed(llm, CUDAGraphMode.FULL)
    assert_generates_as_transformers(model, outputs)
    assert all(len(tokens) == 20 for tokens in tokens_of(outputs))
    assert sum(accepted(output)[0] for output in outputs) >= 8
    assert sum(accepted(output)[-2] for output in outputs) >= 8


@runs("cpu a2", rare="a2")
def test_dynamic_ntk_scales_nothing_within_the_trained_length(tmp_path):
    model = save(tmp_path, "llama", DYNAMIC)
    trained = {"rope_parameters": DYNAMIC | {"max_trained_positions": 256}}
    with engine(model, dtype=DTYPE, enforce_eager=True, hf_overrides=trained) as llm:
        outputs = generate(llm, random_prompts([40]), greedy(3, logprobs=5))
    assert_matches_transformers(model, DTYPE, outputs)


@runs("cpu a2", quick="cpu a2")
def test_dynamic_ntk_is_refused_beyond_the_trained_length(tmp_path):
    model = config_only(tmp_path, "llama", rope_parameters=DYNAMIC)
    with pytest.raises(LaunchError, match=r"dynamic NTK.*Set --max-model-len 512\."):
        configure(model)
