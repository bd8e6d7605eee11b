"""Suffix drafting: the draft tokens against plain loops, and the limits of its memory."""

import random

import pytest
from vllm.config import CUDAGraphMode

from benchmarks.ranks import Ask
from tests.engines import ON_CPU, configure, greedy, random_prompts, runner_of, tokens_of
from tests.families.cases import runs
from tests.families.drafting import Suffix
from tests.families.layouts import serve
from tests.families.lora_adapters import base_model, generate_with, make_adapter
from tests.families.speculating import (
    COUNTING,
    accepted,
    assert_greedy,
    plain,
    recorded_drafts,
    speculating,
)
from vllm_cann.model_runner.spec_decode.corpus import NO_OWNER, Corpus, owner_of
from vllm_cann.model_runner.spec_decode.suffix import own_match

SUFFIX = {"method": "suffix", "num_speculative_tokens": 5}
ONE, OTHER = owner_of("one"), owner_of("other")


def ask(llm, prompts, length, salt=None):
    salted = {"cache_salt": salt} if salt else {}
    inputs = [{"prompt_token_ids": prompt} | salted for prompt in prompts]
    return llm.generate(inputs, greedy(length), use_tqdm=False)


@pytest.mark.parametrize(
    "is_async",
    [
        pytest.param(True, marks=runs("cpu a2 310p", "cpu", rare="310p")),
        pytest.param(False, marks=runs("cpu a2", rare="a2")),
    ],
)
def test_an_answer_is_drafted_again_only_under_its_own_salt(drafted, is_async):
    target, config = drafted("eagle")[0], {**SUFFIX}  # this target seldom repeats itself
    (prompt,), length = random_prompts([140]), 20
    graphs = {"cudagraph_mode": "FULL_DECODE_ONLY", "decode_cudagraph_capture_request_sizes": [2]}
    options = {"async_scheduling": is_async, "max_num_batched_tokens": 100}
    answers, outputs = {}, []
    with speculating(target, {**config}, compilation_config=graphs, **options) as llm:
        for salt in ("one", "other", None, "one", None):
            with recorded_drafts(llm) as proposals:
                outputs += ask(llm, [prompt], length, salt)
            reference = Suffix(target, config, answers.get(salt, []))
            proposals = [(text, drafts) for text, drafts in proposals if text[:140] == prompt]
            assert all(drafts == reference.propose(text, 5) for text, drafts in proposals)
            answers[salt] = tokens_of(outputs[-1:])
        assert CUDAGraphMode.FULL in {d.mode for d in runner_of(llm).state.graph_manager.steps}
        assert len(runner_of(llm).state.spec_decode.speculator._texts) <= 1
    counts = [sum(accepted(output)) for output in outputs]
    assert counts[0] == counts[1] == counts[2] < 5 and counts[3] == counts[4] > 10
    assert outputs[3].num_cached_tokens == 128
    with plain(target) as judge:
        assert_greedy(judge, outputs)


@pytest.mark.parametrize(
    "layout",
    [
        pytest.param("tp2", marks=runs("cpu a2", rare="cpu a2")),
        pytest.param("pp2", marks=runs("cpu", rare="cpu")),
    ],
)
def test_several_ranks_draft_alike_from_answers_that_ended_together(drafted, layout):
    target = drafted("eagle")[0]
    wave = [Ask(prompt, greedy(16), 0) for prompt in random_prompts([23, 9, 5])]
    run = serve(target, layout, waves=[wave, wave], speculative_config={**SUFFIX}, **COUNTING)
    counts = [sum(accepted(output)) for output in run.outputs]
    assert max(counts[:3]) < 5 and min(counts[3:]) > 7
    with plain(target) as judge:
        assert_greedy(judge, run.outputs)


@runs("cpu a2", rare="a2")
def test_without_a_corpus_each_request_drafts_from_its_own_text(drafted):
    target, config = drafted("suffix")
    config |= {"suffix_decoding_max_cached_requests": 0, "suffix_decoding_max_tree_depth": 2}
    prompts = random_prompts([23, 1, 9, 40, 5])  # more than run at once
    with speculating(target, {**config}) as llm, recorded_drafts(llm) as proposals:
        outputs = ask(llm, prompts * (1 + ON_CPU), 20)
    reference = Suffix(target, config)
    assert all(drafts == reference.propose(text, 3) for text, drafts in proposals)
    assert {0, 1, 3} <= {count for output in outputs for count in accepted(output)}


@runs("cpu", rare="cpu")
def test_an_adapter_s_answers_are_not_drafted_for_the_base_model(drafted, tmp_path):
    target, prompts = drafted("eagle")[0], random_prompts([9])
    adapter = make_adapter(tmp_path / "adapter", base_model(target), 8, ["o_proj"]).request
    with speculating(target, {**SUFFIX}, enable_lora=True, max_lora_rank=8) as llm:
        (answer,) = tokens_of(generate_with(llm, prompts, [adapter], greedy(20)))
        for used in None, adapter:
            with recorded_drafts(llm) as proposals:
                forced = greedy(2, allowed_token_ids=[answer[8]])
                generate_with(llm, [answer[:8]], [used], forced)
            assert ((answer[:9], answer[9:14]) in proposals) == bool(used)


@pytest.mark.parametrize("depth", [1, 3, 70])
def test_the_search_of_a_text_finds_what_a_loop_finds(depth):
    rng = random.Random(0)
    loop = Suffix("", {"suffix_decoding_max_tree_depth": depth})
    for _ in range(200):
        text = rng.choices([0, 0xD800, 262143], k=rng.randint(1, 40))  # with a surrogate's code
        assert own_match("".join(map(chr, text)), depth, 4) == loop.own_match(text, 4)


def test_a_full_corpus_gives_only_true_matches_of_the_owner():
    """It is tiny, so that answers wrap around and entries collide."""
    rng = random.Random(0)
    corpus, answers, found = Corpus(61, 3), [], 0
    for _ in range(400):
        owner = rng.choice([ONE, OTHER, NO_OWNER])
        corpus.add(owner, answer := rng.choices(range(3), k=rng.choice([0, 3, 9, 20, 30, 70])))
        answers += [(owner, bytes(answer))] * (owner != NO_OWNER and len(answer) > 2)
        owners = [ONE, OTHER, NO_OWNER] * 3
        endings = [rng.choices(range(3), k=rng.randint(1, 24)) for _ in owners]
        for owner, ending, (size, following) in zip(
            owners, endings, corpus.matches(owners, endings, 4), strict=True
        ):
            assert bool(size) == bool(following)
            if size:
                found += 1
                text = bytes(ending[-size:] + following)
                assert any(text in answer for known, answer in answers[-3:] if known == owner)
        assert len(corpus._answers) <= 3
    assert found > 500


@pytest.mark.parametrize("limits", [(25, 100), (1000, 2)], ids=["tokens", "answers"])
def test_the_oldest_answer_is_forgotten(limits):
    corpus, answers = Corpus(*limits), [[*range(start, start + 11)] for start in (0, 20, 40)]
    for answer in answers:
        corpus.add(ONE, answer)
    found = corpus.matches([ONE] * 3, [answer[:9] for answer in answers], 4)
    assert found == [(0, []), (9, [29, 30]), (9, [49, 50])]


def test_an_older_and_longer_match_wins():
    corpus = Corpus(1000, 10)
    corpus.add(ONE, [1, 2, 3, 4, 5, 6])
    corpus.add(ONE, [9, 4, 5, 7])
    assert corpus.matches([ONE] * 2, [[1, 2, 3, 4, 5], [8, 4, 5]], 2) == [(5, [6]), (2, [7])]


def test_a_key_that_vllm_ignores_is_warned_about(drafted, log):
    config = SUFFIX | {"suffix_decoding_min_token_prob": 0.5}
    configure(drafted("suffix")[0], speculative_config=config)
    assert "suffix_decoding_min_token_prob has no effect" in log() and log().count("no effect") == 1
