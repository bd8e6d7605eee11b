"""Sliding windows, exact at the boundary."""

import pytest
import torch
from transformers import AutoModelForCausalLM
from vllm.config import CUDAGraphMode

from tests.engines import (
    TINY,
    assert_matches_transformers,
    assert_replayed,
    engine,
    generate,
    greedy,
    random_prompts,
    randomize,
    runner_of,
    tiny_config,
)
from tests.families.cases import DTYPE, covers, runs
from tests.quantized import checkpoint
from vllm_cann import LaunchError

MODEL, WINDOW = "Mistral (sliding window)", 12


def windowed(folder, head_size, window):
    torch.manual_seed(0)
    config = tiny_config("mistral", TINY["mistral"][1] | {"head_dim": head_size})
    config.sliding_window = window
    randomize(AutoModelForCausalLM.from_config(config)).save_pretrained(folder / str(window))
    return str(folder / str(window))


def case(head_size, mode, quick=""):
    features = mode, "chunks", "prefix cache"
    return pytest.param(head_size, mode, marks=covers(MODEL, *features, on="cpu a2", quick=quick))


@pytest.mark.parametrize(
    ("head_size", "mode"),
    [case(64, "eager"), case(80, "graphs", "cpu a2"), case(128, "eager"), case(256, "graphs")],
)
def test_a_window_is_exact_in_prefill_chunks_and_decode(tmp_path, head_size, mode):
    model, params = windowed(tmp_path, head_size, WINDOW), greedy(6, logprobs=5, prompt_logprobs=1)
    *whole, chunked = random_prompts([WINDOW - 3, WINDOW, WINDOW + 1, 48, 170])
    options = {"max_num_seqs": 4, "max_num_batched_tokens": 48, "enforce_eager": mode == "eager"}
    with engine(model, dtype=DTYPE, **options) as llm:
        outputs = [generate(llm, [prompt], params)[0] for prompt in whole]
        outputs += generate(llm, [whole[0], chunked], params)
        outputs += generate(llm, [[*chunked, 5]], greedy(4, logprobs=5))
        assert outputs[-1].num_cached_tokens >= 128
        assert_replayed(llm, CUDAGraphMode.NONE if mode == "eager" else CUDAGraphMode.FULL)
    assert_matches_transformers(model, DTYPE, outputs)
    for wrong in WINDOW - 1, WINDOW + 1:
        with pytest.raises(AssertionError):
            assert_matches_transformers(windowed(tmp_path, head_size, wrong), DTYPE, outputs)


@covers(MODEL, on="310p", refused=True)
def test_the_310p_refuses_a_window_that_a_request_could_outgrow(tmp_path):
    model = windowed(tmp_path, 128, WINDOW)
    with pytest.raises(LaunchError, match=f"Set --max-model-len {WINDOW}"), engine(model):
        pass


@runs("cpu a2", quick="cpu a2")
def test_layers_with_unlike_caches_share_blocks():
    """Each layer of this checkpoint has its own KV scales. On the A2, a window's cache is float."""
    windows = {"use_sliding_window": True, "sliding_window": WINDOW}
    windows["layer_types"] = ["sliding_attention", "full_attention"]
    options = {"hf_overrides": windows, "enforce_eager": True, "max_num_batched_tokens": 64}
    options["model_impl"] = "transformers"  # vLLM's own Qwen3 has one window for all layers
    scores = []
    for is_one_group in True, False:
        with engine(
            checkpoint("c8"), **options, disable_hybrid_kv_cache_manager=is_one_group
        ) as llm:
            outputs = generate(llm, random_prompts([150, 9]), greedy(4, logprobs=1))
            assert len(runner_of(llm).state.req_states.groups) == (1 if is_one_group else 2)
        scores.append([output.outputs[0].cumulative_logprob for output in outputs])
    assert scores[0] == scores[1]
