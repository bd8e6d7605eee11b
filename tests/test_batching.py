"""Log-probabilities in every batching mode, eager and replayed."""

import random
from itertools import product

import pytest
from vllm import SamplingParams
from vllm.config import CUDAGraphMode

from tests.engines import (
    SMOLLM,
    assert_matches_transformers,
    engine,
    generate,
    greedy,
    random_prompts,
    runner_of,
    scheduler_of,
    tokens_of,
)
from vllm_cann.model_runner.request_state import RequestState

MODES = {
    "whole": {"enable_chunked_prefill": False, "enable_prefix_caching": False},
    "synchronous": {"async_scheduling": False},
    "chunked": {"max_num_batched_tokens": 19, "enable_prefix_caching": False},
    "prefix": {},
    "chunked-prefix": {"max_num_batched_tokens": 19},
    "preempting": {"num_gpu_blocks_override": 9, "max_model_len": 96, "disable_log_stats": False},
}
SMOLLM_TOO = ("bfloat16", "whole", 1), ("bfloat16", "preempting", 0)


def matrix():
    dtypes = "bfloat16", "float16", "float32"
    for model, dtype, mode, eager in product(("smollm", "qwen2", "qwen3"), dtypes, MODES, (0, 1)):
        every_mode = (model, dtype) in (("qwen2", "bfloat16"), ("qwen3", "float32"))
        quick = every_mode or (mode == "chunked-prefix" and not eager)
        if model == "smollm":  # it is slow, and takes the same paths as the tiny ones
            if not (quick or (dtype, mode, eager) in SMOLLM_TOO):
                continue
            quick &= dtype == "bfloat16"
        name = f"{model}-{dtype}-{mode}-{'eager' if eager else 'replayed'}"
        marks = [] if quick else [pytest.mark.long, *[pytest.mark.rare] * (model == "smollm")]
        yield pytest.param(model, dtype, mode, bool(eager), id=name, marks=marks)


def preemptions(llm):
    return next(m.value for m in llm.get_metrics() if m.name == "vllm:num_preemptions")


def replays(llm):
    return {
        desc: count for desc, count in runner_of(llm).state.graph_manager.steps.items() if desc.mode
    }


@pytest.mark.parametrize(("model", "dtype", "mode", "eager"), list(matrix()))
def test_logprobs_match_transformers(tiny, model, dtype, mode, eager):
    model = SMOLLM if model == "smollm" else tiny(model)
    first, *others = random_prompts([45, 1, 30, 14])
    sharing = [first[:40] + others[2], first[:32]]  # part of a block, and exactly two blocks
    with engine(model, dtype=dtype, enforce_eager=eager, max_num_seqs=4, **MODES[mode]) as llm:
        outputs = generate(llm, [first], greedy(3, logprobs=5, prompt_logprobs=2))
        steps = runner_of(llm).state.graph_manager.steps.total()
        params = [greedy(count, logprobs=5) for count in (20, 9, 24, 22, 5)]
        outputs += generate(llm, sharing + others, params)

        assert bool(replays(llm)) != eager
        assert llm.llm_engine.vllm_config.scheduler_config.async_scheduling != (
            mode == "synchronous"
        )
        assert steps == (5 if "chunked" in mode else 3)
        if "prefix" in mode:
            assert [output.num_cached_tokens for output in outputs[1:3]] == [32, 16]
        if mode == "preempting":
            assert preemptions(llm) > 0
    assert_matches_transformers(model, dtype, outputs)


@pytest.fixture(scope="module")
def alone(tiny):
    """Seeded requests, and what each gets when it is served by itself, eagerly and unchunked."""
    lengths = random.Random(0).choices(range(1, 70), k=20)
    prompts = random_prompts(lengths)
    params = [
        SamplingParams(
            seed=n, max_tokens=10 + n, ignore_eos=True, logprobs=0, presence_penalty=n % 2
        )
        for n in range(len(prompts))
    ]
    with engine(
        tiny("qwen3"), enforce_eager=True, max_num_seqs=1, max_num_batched_tokens=256
    ) as llm:
        return prompts, params, generate(llm, prompts, params)


@pytest.mark.parametrize("mode", ["FULL_DECODE_ONLY", "PIECEWISE", "FULL", "FULL_AND_PIECEWISE"])
def test_a_request_gets_the_same_bits_in_any_batch(tiny, alone, mode):
    prompts, params, expected = alone
    options = MODES["preempting"] | {"num_gpu_blocks_override": 30, "max_model_len": 128}
    compilation = {"cudagraph_mode": mode}
    with engine(
        tiny("qwen3"), max_num_batched_tokens=50, compilation_config=compilation, **options
    ) as llm:
        outputs = generate(llm, prompts, params)
        assert preemptions(llm) > 0
        wanted = CUDAGraphMode[mode]
        used = {desc.mode for desc in runner_of(llm).state.graph_manager.steps}
        assert used == {wanted.decode_mode(), wanted.mixed_mode()}
    assert tokens_of(outputs) == tokens_of(expected)
    totals = [[o.outputs[0].cumulative_logprob for o in run] for run in (outputs, expected)]
    assert totals[0] == totals[1]


def test_steady_decodes_reuse_the_batch_and_skip_vllm_s_loop(tiny, alone, monkeypatch):
    prompts, params, expected = alone
    reused = []
    next_decodes = RequestState._next_decodes

    def spy(*arguments):
        reused.append(next_decodes(*arguments))
        return reused[-1]

    monkeypatch.setattr(RequestState, "_next_decodes", spy)
    with engine(tiny("qwen3"), enforce_eager=True) as llm:
        assert tokens_of(generate(llm, prompts, params)) == tokens_of(expected)
        assert scheduler_of(llm).num_steady_steps and any(reused)


def test_aborts_free_everything_and_disturb_nobody(tiny, alone):
    prompts, params, expected = alone
    finished, aborted, chance = {}, set(), random.Random(1)
    with engine(tiny("qwen3"), max_num_batched_tokens=40) as llm:
        core, blocks = llm.llm_engine, scheduler_of(llm).kv_cache_manager.block_pool
        free = blocks.get_num_free_blocks()
        waiting = list(range(len(prompts)))
        while waiting or core.has_unfinished_requests():
            if waiting:
                n = waiting.pop(0)
                core.add_request(str(n), {"prompt_token_ids": prompts[n]}, params[n])
            finished |= {int(o.request_id): o for o in core.step() if o.finished}
            if (victim := chance.randrange(60)) <= n and victim not in finished and victim % 2:
                core.abort_request([str(victim)])
                aborted.add(victim)
        for _ in range(3):  # the steps still in flight, and the one that tells the worker
            core.step()
        assert blocks.get_num_free_blocks() == free
        assert len(runner_of(llm).state.req_states) == 0
    assert len(aborted) >= 3 and len(aborted | set(finished)) == len(prompts)
    assert tokens_of(finished.values()) == tokens_of(expected[n] for n in finished)


@pytest.mark.parametrize("requests", [12, 20, 23])
def test_a_full_batch_replays(tiny, requests):
    with engine(tiny("qwen2"), max_num_seqs=requests) as llm:
        generate(llm, random_prompts([4] * requests), greedy(6))
        assert [(desc.tokens, count) for desc, count in replays(llm).items()] == [(requests, 5)]


def test_given_sizes_are_padded_to_and_larger_batches_run_eagerly(tiny):
    model, sizes = tiny("qwen2"), {"cudagraph_capture_sizes": [2, 8]}
    with engine(model, dtype="float32", compilation_config=sizes) as llm:
        params = [greedy(n + 2, logprobs=1) for n in range(10)]
        outputs = generate(llm, random_prompts([5] * 10), params)
        steps = {
            desc.tokens: count for desc, count in runner_of(llm).state.graph_manager.steps.items()
        }
        assert steps == {0: 3, 8: 6, 2: 2}
    assert_matches_transformers(model, "float32", outputs)


@pytest.mark.long
def test_a_worker_in_a_process_of_its_own(tiny, alone):
    prompts, params, expected = alone
    with engine(tiny("qwen3"), distributed_executor_backend="mp") as llm:
        assert tokens_of(generate(llm, prompts, params)) == tokens_of(expected)


def test_generation_runs_up_to_the_model_length(tiny):
    model = tiny("qwen2")
    with engine(model, dtype="float32", max_model_len=64) as llm:
        outputs = generate(llm, random_prompts([63, 50]), greedy(None, logprobs=1))
    assert [len(tokens) for tokens in tokens_of(outputs)] == [1, 14]
    assert_matches_transformers(model, "float32", outputs)
