"""Requests that arrive, abort, are preempted and reach `max_model_len`, all at random."""

import random
from contextlib import nullcontext

import pytest
from vllm import SamplingParams

from tests.engines import (
    ON_CPU,
    engine,
    generate,
    random_prompts,
    runner_of,
    scheduler_of,
    tokens_of,
)
from tests.families.cases import DTYPE, runs
from tests.families.drafting import reference_of
from tests.families.speculating import (
    COUNTING,
    assert_greedy,
    assert_proposes,
    first_draft_rate,
    plain,
    recorded_drafts,
)

# A chip's blocks are larger, and its steps are slow to simulate.
LENGTH, BLOCKS, REQUESTS = (80, 13, 60) if ON_CPU else (140, 5, 16)


def requests_of(chance):
    """On a chip rounding depends on the batch, so there they are greedy, and ties are judged."""
    prefixes, edge = random_prompts([LENGTH] * 2), 128 if not ON_CPU else 32
    for number in range(REQUESTS):
        length = chance.choice([1, 5, edge - 3, edge - 1, edge + 1, LENGTH - 9, LENGTH - 1])
        shared = chance.choice([0, length // 2, length])
        prompt = chance.choice(prefixes)[:shared] + random_prompts([length - shared], number)[0]
        sampling = {"seed": number, "presence_penalty": number % 3 / 2, "temperature": 0.5}
        options = sampling if ON_CPU and number % 2 else {"temperature": 0}
        most = chance.randint(1, 50 if ON_CPU else 20)
        yield prompt, SamplingParams(max_tokens=most, ignore_eos=True, **options)


def churn(llm, requests, chance):
    core, waiting, finished, aborted = llm.llm_engine, [*enumerate(requests)], {}, set()
    for _ in range(5000):
        while waiting and chance.random() < 0.3:
            number, (prompt, params) = waiting.pop(0)
            core.add_request(str(number), {"prompt_token_ids": prompt}, params)
        if core.has_unfinished_requests():
            finished |= {int(out.request_id): out for out in core.step() if out.finished}
        elif not waiting:
            break
        running = [int(r.request_id.partition("-")[0]) for r in scheduler_of(llm).running]
        if running and chance.random() < (0.05 if aborted else 0.2):
            aborted.add(victim := chance.choice(running))
            core.abort_request([str(victim)])
    assert aborted and aborted | {*finished} == {*range(len(requests))}
    for _ in range(3):  # the steps still in flight, and the one that tells the worker
        core.step()
    return finished


@pytest.mark.parametrize(
    ("method", "is_async", "is_prefill_first", "seed"),
    [
        pytest.param("ngram", True, False, 0, marks=runs("cpu 310p", "cpu")),
        pytest.param("ngram", False, True, 1, marks=runs("cpu a2")),
        pytest.param("draft_model", True, True, 2, marks=runs("cpu a2", "cpu")),
        pytest.param("draft_model", False, False, 3, marks=runs("cpu")),
        pytest.param("eagle", True, False, 4, marks=runs("cpu 310p", "cpu")),
        pytest.param("eagle3", False, False, 5, marks=runs("cpu")),
        pytest.param("mtp", True, True, 6, marks=runs("cpu a2")),
        pytest.param("glm_mtp", False, True, 7, marks=runs("cpu")),
        pytest.param("dflash", True, False, 9, marks=runs("cpu")),
        pytest.param("dspark", True, True, 2, marks=runs("cpu a2", rare="cpu a2")),
        pytest.param("suffix", True, False, 11, marks=runs("cpu a2", rare="cpu a2")),
        pytest.param(None, True, True, 8, marks=runs("cpu")),
    ],
)
def test_each_gets_the_tokens_that_it_gets_alone(drafted, method, is_async, is_prefill_first, seed):
    chance, (target, config) = random.Random(seed), drafted(method or "eagle")
    requests, wanted_drafts = [*requests_of(chance)], {**config}
    options = {"max_model_len": LENGTH, "num_gpu_blocks_override": BLOCKS, "max_num_seqs": 4}
    options |= {"max_num_batched_tokens": LENGTH // 2, "async_scheduling": is_async}
    options["additional_config"] = {"ascend_scheduler_config": {"enabled": is_prefill_first}}
    options |= {"speculative_config": config, **COUNTING} if method else {}
    with engine(target, dtype=DTYPE, **options | {"disable_log_stats": False}) as llm:
        is_block = method in ("dflash", "dspark")  # these are accepted only by chance
        with recorded_drafts(llm) if is_block else nullcontext([]) as proposals:
            finished = churn(llm, requests, chance)
        assert scheduler_of(llm).kv_cache_manager.block_pool.get_num_free_blocks() == BLOCKS - 1
        assert len(runner_of(llm).state.req_states) == 0
        assert next(m.value for m in llm.get_metrics() if m.name == "vllm:num_preemptions") > 0

    outputs, (prompts, params) = [*finished.values()], zip(*(requests[n] for n in finished))  # noqa: B905
    room = [LENGTH - len(prompt) for prompt in prompts]
    lengths = [min(left, wanted.max_tokens) for left, wanted in zip(room, params, strict=True)]
    assert [*map(len, tokens_of(outputs))] == lengths and any(map(int.__eq__, lengths, room))
    if is_block:
        assert_proposes(reference_of(target, wanted_drafts), proposals[::5])
    else:
        assert not method or first_draft_rate(outputs) > 0.3
    with plain(target, max_num_seqs=1, enable_prefix_caching=False) as alone:
        if ON_CPU:
            limited = [wanted.clone() for wanted in params]
            for wanted, length in zip(limited, lengths, strict=True):
                wanted.max_tokens = length
            assert tokens_of(outputs) == tokens_of(generate(alone, prompts, limited))
        else:
            assert_greedy(alone, outputs)
