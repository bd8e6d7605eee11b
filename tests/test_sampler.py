"""Each sampling parameter, against transformers' logits and the rule written out plainly."""

from collections import Counter

import numpy as np
import pytest
import torch
from vllm import SamplingParams

from tests.engines import (
    VOCABULARY,
    engine,
    generate,
    greedy,
    random_prompts,
    tokens_of,
    true_logits,
)

EOS = 2


@pytest.fixture(scope="module")
def model(tiny):
    return tiny("qwen2")


def expected_logits(raw, prompt, output, params):
    """One position's logits after all that the request asks for."""
    logits, counts = raw.clone(), Counter(output)
    for token in range(VOCABULARY):
        logits[token] += (params.logit_bias or {}).get(token, 0)
        if token in prompt or token in counts:
            penalty = params.repetition_penalty
            logits[token] *= 1 / penalty if logits[token] > 0 else penalty
        if token in counts:
            logits[token] -= params.presence_penalty + params.frequency_penalty * counts[token]
        if params.allowed_token_ids and token not in params.allowed_token_ids:
            logits[token] = -torch.inf
    if len(output) < params.min_tokens:
        logits[[EOS, *params.stop_token_ids]] = -torch.inf
    for *beginning, last in params.bad_words_token_ids or ():
        if not beginning or output[-len(beginning) :] == beginning:
            logits[last] = -torch.inf
    if params.temperature:
        logits /= params.temperature
        probabilities = logits.softmax(0)
        logits[probabilities < params.min_p * probabilities.max()] = -torch.inf
        order = logits.argsort(descending=True)
        logits[logits < logits[order[: params.top_k or VOCABULARY][-1]]] = -torch.inf
        ranked = logits.softmax(0)[order].double()
        if params.top_p < 1:
            logits[order[ranked.cumsum(0) - ranked >= params.top_p]] = -torch.inf
    return logits


def every_kind_of_request():
    few = [7, 8, 9]
    kinds = [
        {"temperature": 0},
        {"temperature": 0.6},
        {"top_k": 7},
        {"top_k": 10**12},
        {"top_p": 0.6},
        {"min_p": 0.2},
        {"top_p": 1e-50},  # zero in float32
        {"temperature": 1.5, "top_k": 40, "top_p": 0.8, "min_p": 0.05},
        {"temperature": 0, "repetition_penalty": 1.7},
        {"allowed_token_ids": few, "frequency_penalty": 0.7},
        {"allowed_token_ids": few, "presence_penalty": -0.9, "repetition_penalty": 0.8},
        {"logit_bias": {3: 4.5, 499: -2.0}, "repetition_penalty": 1.2},
        {"min_tokens": 5, "stop_token_ids": [11], "logit_bias": {11: 50, EOS: 40}},
        {"allowed_token_ids": few, "_bad_words_token_ids": [[40], [7, 8], [9, 8], [8, 8, 9]]},
    ]
    common = {"max_tokens": 14, "logprobs": -1}
    return [SamplingParams(seed=seed, **common, **kind) for seed, kind in enumerate(kinds)]


@pytest.mark.parametrize(
    "mode", ["processed_logprobs", "processed_logits", "raw_logprobs", "raw_logits"]
)
def test_every_parameter_in_one_batch(model, mode):
    params = every_kind_of_request()
    prompts = random_prompts([3 + 5 * n for n in range(len(params))])
    prompts[-1][-1] = 7  # a bad word that begins in the prompt does not count
    options = {"logprobs_mode": mode, "max_logprobs": -1, "max_num_batched_tokens": 40}
    with engine(model, dtype="float32", **options) as llm:
        outputs = generate(llm, prompts, params)

    for prompt, asked, output in zip(prompts, params, outputs, strict=True):
        tokens = list(output.outputs[0].token_ids)
        assert len(tokens) == (6 if asked.min_tokens else 14) or tokens[-1] == EOS
        rows = true_logits(model, prompt + tokens)[len(prompt) - 1 :]
        for step, report in enumerate(output.outputs[0].logprobs):
            processed = expected_logits(rows[step], prompt, tokens[:step], asked)
            assert processed[tokens[step]] > -torch.inf
            assert asked.temperature or tokens[step] == processed.argmax()
            expected = processed if mode.startswith("processed") else rows[step]
            expected = expected if mode.endswith("logits") else expected.log_softmax(0)
            actual = torch.tensor([report[token].logprob for token in range(VOCABULARY)])
            torch.testing.assert_close(actual, expected, atol=2e-4, rtol=1e-4)
            assert report[tokens[step]].rank == (actual >= actual[tokens[step]]).sum()


def test_masked_token_ids_are_never_sampled(model):
    with engine(model, masked_token_ids=list(range(10, VOCABULARY))) as llm:
        (tokens,) = tokens_of(generate(llm, [[5]], SamplingParams(max_tokens=30, ignore_eos=True)))
    assert len(tokens) == 30 and max(tokens) < 10


class TestOnOneEngine:
    @pytest.fixture(scope="class")
    @staticmethod
    def llm(model):
        with engine(model, dtype="float32", max_num_batched_tokens=64, max_num_seqs=64) as llm:
            yield llm

    @pytest.mark.parametrize("seed", [None, 3])
    def test_draws_follow_the_filtered_distribution(self, llm, model, seed):
        prompt, draws = [5, 6, 7], 3000
        params = SamplingParams(n=draws, max_tokens=1, temperature=0.8, top_k=12, seed=seed)
        (output,) = generate(llm, [prompt], params)
        counts = torch.tensor([c.token_ids[0] for c in output.outputs]).bincount(
            minlength=VOCABULARY
        )
        logits = expected_logits(true_logits(model, prompt)[-1], prompt, [], params)
        expected = logits.softmax(0) * draws
        assert counts[expected == 0].sum() == 0
        # Exceeded by chance once in 100,000 runs, at 11 degrees of freedom.
        assert ((counts - expected).square() / expected)[expected > 0].sum() < 43.2

    def test_seeds_repeat_and_differ(self, llm):
        seeds = [1, 1, 2, -5, 2**63 - 1, None, None]
        params = [SamplingParams(seed=seed, max_tokens=12, ignore_eos=True) for seed in seeds]
        first, *others = tokens_of(generate(llm, [[5]] * len(seeds), params))
        assert first == others[0] and len(set(map(tuple, others))) == len(others)
        assert len(set(first)) > 6  # a position does not reuse the noise of the one before

    def test_named_tokens_get_logprobs_beside_a_top_request(self, llm, model):
        params = [greedy(1, logprob_token_ids=[400, 3, 77]), greedy(1, logprobs=2), greedy(1)]
        named, top, neither = (o.outputs[0] for o in generate(llm, [[5, 6]] * 3, params))
        expected = true_logits(model, [5, 6])[-1].log_softmax(0)
        assert set(named.logprobs[0]) == {400, 3, 77, named.token_ids[0]}
        assert set(top.logprobs[0]) == set(expected.topk(2).indices.tolist())
        assert neither.logprobs is None
        for token, entry in (named.logprobs[0] | top.logprobs[0]).items():
            assert entry.logprob == pytest.approx(expected[token].item(), abs=2e-4)

    def test_prompt_scores_from_a_start_over_several_chunks(self, llm, model):
        (prompt,), start = random_prompts([150]), 70
        asked = np.random.default_rng(0).integers(0, VOCABULARY, (149 - start, 3))
        asked[5, 2] = -1
        options = {"prompt_logprob_token_ids": asked, "prompt_logprob_start": start}
        (output,) = generate(llm, [prompt], greedy(1, prompt_logprobs=0, **options))
        logprobs = true_logits(model, prompt).log_softmax(-1)[start:-1]
        expected = logprobs.gather(1, torch.tensor(asked).clamp(min=0))
        expected[5, 2] = -torch.inf
        actual = torch.as_tensor(output.prompt_token_id_logprobs)
        torch.testing.assert_close(actual, expected, atol=2e-4, rtol=0)
        reports = [report for report in output.prompt_logprobs if report]
        for report, token, row in zip(reports, prompt[start + 1 :], logprobs, strict=True):
            assert report[token].logprob == pytest.approx(row[token].item(), abs=2e-4)

    def test_a_one_token_prompt_has_nothing_to_score(self, llm):
        (output,) = generate(llm, [[5]], greedy(2, prompt_logprobs=3))
        assert output.prompt_logprobs == [None]

    def test_extreme_requests_end_and_spare_their_neighbours(self, llm):
        (expected,) = tokens_of(generate(llm, [[5, 6]], greedy(8)))
        hostile = [
            {"_bad_words_token_ids": [[VOCABULARY], [VOCABULARY + 1, 4]]},  # only the tokenizer's
            {"logit_bias": {7: 1e300, 8: -1e300}, "top_k": 3, "min_p": 0.5},
            {"repetition_penalty": 1e-300, "top_p": 1e-300},
            {"repetition_penalty": 1e300, "temperature": 1e-30},
        ]
        params = [SamplingParams(max_tokens=8, logprobs=2, **options) for options in hostile]
        *others, neighbour = tokens_of(generate(llm, [[5, 6]] * 5, [*params, greedy(8)]))
        assert neighbour == expected
        assert all(0 <= token < VOCABULARY for tokens in others for token in tokens)
