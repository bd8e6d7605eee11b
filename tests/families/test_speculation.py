"""Each drafter against a reference, and what speculation must leave as it is."""

import shutil
from collections import Counter
from copy import deepcopy
from functools import cache
from itertools import product

import pytest
import torch
from vllm import SamplingParams
from vllm.config import CUDAGraphMode
from vllm.sampling_params import StructuredOutputsParams

from tests.engines import (
    ON_CPU,
    generate,
    greedy,
    random_prompts,
    runner_of,
    tokens_of,
    true_logits,
)
from tests.families.cases import covers, runs
from tests.families.drafting import reference_of, verdicts
from tests.families.speculating import (
    NEAR_TIE,
    W8A8_NEAR_TIE,
    accepted,
    assert_drafts_as_the_reference,
    assert_greedy,
    first_draft_rate,
    plain,
    speculating,
)
from tests.families.vision_models import byte_tokenizer
from tests.test_sampler import every_kind_of_request
from vllm_cann.model_runner.spec_decode.ngram import continuations

TWO_REQUESTS = {
    "cudagraph_mode": "FULL_DECODE_ONLY",
    "decode_cudagraph_capture_request_sizes": [2],
}


def modes_of(graph_manager):
    return {desc.mode for desc in graph_manager.steps}


@pytest.mark.parametrize(
    ("method", "count"),
    [
        pytest.param("ngram", 15, marks=runs("cpu a2", "cpu")),
        pytest.param("draft_model", 3, marks=runs("cpu", "cpu")),
        pytest.param("eagle", 1, marks=runs("cpu")),
        pytest.param("eagle", 3, marks=runs("cpu", "cpu")),
        pytest.param("eagle3", 3, marks=runs("cpu a2", "cpu")),
        pytest.param("mtp", 3, marks=covers("DeepSeek-V3", "MTP", on="cpu a2", quick="cpu a2")),
        pytest.param("glm_mtp", 2, marks=covers("GLM-4.5", "MTP", quick="cpu")),
    ],
)
def test_drafts_are_accepted_as_often_as_a_reference_s(drafted, monkeypatch, method, count):
    """Through chunks, a prefix hit, padded graphs, and on the cpu a batch above the largest."""
    target, config = drafted(method)
    config["num_speculative_tokens"] = count
    first, *others = random_prompts([140, 1, 23, 9])
    lengths = (40, 30, 20, 25) if ON_CPU else (20, 14, 8)
    if method == "ngram":  # short answers do not repeat
        lengths = (40, 30, 20, 25)[: len(lengths)]
    prompts = [first[:135] + others[2], *others][: len(lengths)]
    options = {"max_num_batched_tokens": 100, "compilation_config": TWO_REQUESTS}
    with speculating(target, {**config}, **options) as llm:
        generate(llm, [first], greedy(1))
        outputs = generate(llm, prompts, [greedy(length) for length in lengths])
        runner, metrics = runner_of(llm), {m.name: m for m in llm.get_metrics()}
        assert modes_of(runner.state.graph_manager) == {CUDAGraphMode.NONE, CUDAGraphMode.FULL}
        if method != "ngram":
            drafter = runner.state.spec_decode.speculator
            assert CUDAGraphMode.FULL in modes_of(drafter.graph_manager)
            assert (CUDAGraphMode.FULL in modes_of(drafter.decode_graph_manager)) == (count > 1)
    assert outputs[0].num_cached_tokens == 128
    assert_drafts_as_the_reference(target, config, outputs)
    counts = [n for output in outputs for n in accepted(output)]
    by_position = metrics["vllm:spec_decode_num_accepted_tokens_per_pos"].values
    assert by_position == [sum(n > at for n in counts) for at in range(count)]
    assert metrics["vllm:spec_decode_num_accepted_tokens"].value == sum(counts)
    with plain(target) as judge:
        assert_greedy(judge, outputs)

        # Planted faults: a skipped position in the answer, and states that are one position late.
        skipping = deepcopy(outputs)
        for output in skipping:
            del output.outputs[0].token_ids[4]
        with pytest.raises(AssertionError, match="not the likeliest"):
            assert_greedy(judge, skipping, near_tie=W8A8_NEAR_TIE)  # the widest limit
    if method not in ("ngram", "draft_model"):
        reference = reference_of(target, config)
        states = reference.states
        monkeypatch.setattr(reference, "states", lambda tokens: states(tokens).roll(1, 0))
        with pytest.raises(AssertionError, match="steps differ"):
            assert_drafts_as_the_reference(target, config, outputs)


@pytest.mark.parametrize("method", ["eagle", "eagle3", "mtp"])
def test_a_wrong_shift_would_show(drafted, method):
    target, config = drafted(method)
    (prompt,), answer = random_prompts([20]), []
    for _ in range(24):
        answer.append(int(true_logits(target, prompt + answer)[-1].argmax()))
    right = reference_of(target, config)

    class Shifted(type(right)):
        def states(self, tokens):
            return super().states(tokens).roll(1, 0)

    means = [
        sum(counts := verdicts(drafter, prompt, answer, 3)) / len(counts)
        for drafter in (right, Shifted(target, config))
    ]
    assert means[0] > 1 > 2 * means[1]


@pytest.mark.parametrize("sizes", [(1, 1), (2, 4), (5, 70)])
def test_the_search_for_n_grams_finds_what_a_loop_finds(sizes):
    torch.manual_seed(0)
    texts, newest = torch.randint(3, (200, 40), dtype=torch.int32), torch.randint(40, (200, 1))
    loop = reference_of(
        "", {"method": "ngram", "prompt_lookup_min": sizes[0], "prompt_lookup_max": sizes[1]}
    )
    wanted = [
        loop.propose(text[: end + 1].tolist(), 4) for text, end in zip(texts, newest, strict=True)
    ]
    found = continuations(texts, newest, torch.arange(4), *sizes).tolist()
    assert found == [drafts or [-1] * 4 for drafts in wanted] and [] in wanted and any(wanted)


@pytest.mark.parametrize(("method", "is_async"), [("ngram", True), ("draft_model", False)])
def test_every_sampling_parameter_gives_what_it_gives_without_drafts(drafted, method, is_async):
    target, config = drafted(method)
    params = every_kind_of_request()
    prompts = random_prompts([3 + 5 * n for n in range(len(params))])
    options = {"logprobs_mode": "processed_logprobs", "max_logprobs": -1, "max_num_seqs": 8}
    with speculating(target, config, async_scheduling=is_async, **options) as llm:
        outputs = generate(llm, prompts, params)
    with plain(target, **options) as judge:
        expected = generate(judge, prompts, params)
    assert tokens_of(outputs) == tokens_of(expected)
    assert sum(any(accepted(output)) for output in outputs) > len(outputs) / 2
    for output, other in zip(outputs, expected, strict=True):
        for ours, theirs in zip(output.outputs[0].logprobs, other.outputs[0].logprobs, strict=True):
            values = [{token: p.logprob for token, p in row.items()} for row in (ours, theirs)]
            assert values[0] == pytest.approx(values[1], abs=1e-3)


def test_sampled_answers_keep_the_distribution(drafted):
    target, config = drafted("eagle")
    (prompt,), draws, choices, drafter = random_prompts([9]), 3000, 3, reference_of(target, config)
    params = SamplingParams(n=draws, max_tokens=3, temperature=1.5, top_k=choices, ignore_eos=True)
    with speculating(target, {**config}, max_num_seqs=64) as llm:
        (output,) = generate(llm, [prompt], params)
        metrics = {metric.name: metric for metric in llm.get_metrics()}
    assert metrics["vllm:spec_decode_num_accepted_tokens"].value > draws / 4
    counts = Counter(tuple(answer.token_ids) for answer in output.outputs)

    @cache
    def chances(answer, is_biased):
        """With the bias of drawing anew from all tokens once the first draft is rejected."""
        scores, tokens = true_logits(target, [*prompt, *answer])[-1].topk(choices)
        shares = (scores / params.temperature).softmax(0)
        if is_biased and len(answer) == 1:
            stands = shares * (tokens == drafter.propose([*prompt, *answer], 1)[0])
            shares = stands + (1 - stands.sum()) * shares
        return [*zip(tokens.tolist(), shares.tolist(), strict=True)]

    def chi_square(is_biased):
        expected = {}
        for path in product(range(choices), repeat=3):
            answer, count = (), draws
            for rank in path:
                token, share = chances(answer, is_biased)[rank]
                answer, count = (*answer, token), count * share
            expected[answer] = count
        assert counts.keys() <= expected.keys() and min(expected.values()) > 5
        return sum((counts[answer] - count) ** 2 / count for answer, count in expected.items())

    # Exceeded by chance once in 100,000 runs, at 26 degrees of freedom.
    assert chi_square(False) < 68.8 < chi_square(True)


@pytest.mark.parametrize(
    ("method", "is_async"),
    [
        pytest.param("ngram", True, marks=runs("cpu a2", "cpu")),
        pytest.param("ngram", False, marks=runs("cpu")),
        pytest.param("suffix", True, marks=runs("cpu a2", rare="cpu a2")),
    ],
)
def test_grammars_and_limits_hold_among_drafts(drafted, tmp_path, method, is_async):
    source, config = drafted(method)
    target, tokenizer = str(shutil.copytree(source, tmp_path / "target")), byte_tokenizer()
    tokenizer.save_pretrained(target)
    kinds = "[*+,./-]", "[*+,]"  # the tokens that the target repeats, and half of them
    grammar = StructuredOutputsParams(regex=f"({kinds[0]}{{5}}{kinds[1]}{{2}}){{6}}")
    guided = SamplingParams(temperature=0, max_tokens=42, structured_outputs=grammar)
    warm = SamplingParams(temperature=0.7, max_tokens=64, ignore_eos=True)
    options = {"async_scheduling": is_async, "skip_tokenizer_init": False}
    options["compilation_config"] = TWO_REQUESTS
    with speculating(target, config | {"num_speculative_tokens": 5}, **options) as llm:
        outputs = generate(llm, [prompt := [*range(10, 16)] * 2] * 2, [guided, warm])
    text, free = tokens_of(outputs)
    assert (len(text), len(free)) == (42, 64) and first_draft_rate(outputs[:1]) > 0.1
    characters = "*+,./-", "*+,"
    for at, row in enumerate(true_logits(target, prompt + text)[len(prompt) - 1 : -1]):
        allowed = tokenizer.encode(characters[at % 7 >= 5], add_special_tokens=False)
        assert text[at] in allowed
        assert row[allowed].max() - row[text[at]] <= NEAR_TIE


@pytest.mark.parametrize(
    "method",
    [
        pytest.param("mtp", marks=runs("cpu a2")),
        pytest.param("eagle3", marks=runs("cpu")),
        pytest.param("dflash", marks=runs("cpu a2", rare="cpu a2")),
    ],
)
def test_a_drafter_outlasts_sleep_and_follows_the_weights_that_it_borrows(drafted, method):
    target, config = drafted(method)
    options = {"enable_sleep_mode": True, "compilation_config": TWO_REQUESTS, "max_num_seqs": 2}
    with speculating(target, config, **options) as llm:
        (before,) = generate(llm, random_prompts([9]), greedy(12))
        llm.sleep(2)
        llm.wake_up()
        llm.collective_rpc("reload_weights")
        (after,) = generate(llm, random_prompts([9]), greedy(12))
    assert tokens_of([after]) == tokens_of([before])
    assert accepted(after) == accepted(before) and any(accepted(after))
