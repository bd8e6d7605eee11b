"""A request with no token to sample fails with the cause, and its neighbours are served."""

import pytest
import torch
from vllm import SamplingParams
from vllm.sampling_params import StructuredOutputsParams

from tests.engines import engine, failure_of, generate, greedy, tokens_of
from tests.families.cases import DTYPE, runs
from tests.families.vision_models import byte_tokenizer
from tests.quantized import Copy

POISON = 9  # a token whose embedding is NaN
NGRAMS = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_min": 1}
NGRAMS["prompt_lookup_max"] = 2
SMALL = {"dtype": DTYPE, "max_num_seqs": 2, "max_num_batched_tokens": 64}
SMALL["skip_tokenizer_init"] = False


@pytest.fixture(scope="module")
def model(tiny, tmp_path_factory):
    def poison(tensors):
        tensors["model.embed_tokens.weight"][POISON] = torch.nan

    (copy := Copy(tiny("qwen2"), tmp_path_factory.mktemp("poisoned"))).change_tensors(poison)
    byte_tokenizer().save_pretrained(copy.folder)
    return str(copy)


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(None, id="plain", marks=runs("cpu a2 310p", quick="cpu 310p")),
        pytest.param(NGRAMS, id="speculating", marks=runs("cpu a2", quick="cpu")),
    ],
)
def llm(request, model):
    with engine(model, **SMALL, speculative_config=request.param and {**request.param}) as llm:
        yield llm


def failure_beside_a_neighbour(llm, prompt, params):
    (expected,) = tokens_of(generate(llm, [[5, 6]], greedy(6)))
    failed, served = generate(llm, [prompt, [5, 6]], [params, greedy(6)])
    assert failed.outputs[0].finish_reason == "error" and tokens_of([served]) == [expected]
    return failed.outputs[0]


@pytest.mark.parametrize("temperature", [0, 1])
def test_nan_logits_fail_their_request_alone(llm, temperature):
    params = SamplingParams(temperature=temperature, max_tokens=6)
    at_once = failure_beside_a_neighbour(llm, [5, POISON, 6], params)
    assert "NaN" in at_once.stop_reason and not at_once.token_ids
    params.logit_bias = {POISON: 100}
    later = failure_beside_a_neighbour(llm, [5, 5, 5], params)
    assert "NaN" in later.stop_reason and list(later.token_ids) == [POISON]


def test_rules_that_leave_no_first_token_are_refused(llm):
    (token,) = llm.get_tokenizer().encode("x", add_special_tokens=False)
    with pytest.raises(Exception, match=r"No token is left .* allowed_token_ids and min_tokens"):
        generate(llm, [[5]], greedy(4, allowed_token_ids=[7], stop_token_ids=[7], min_tokens=2))
    words = failure_of(llm, [5], greedy(4, allowed_token_ids=[token], bad_words=["x"]))
    assert "allowed_token_ids and bad_words" in words
    grammar = StructuredOutputsParams(choice=["yes", "no"])
    words = failure_of(llm, [5], greedy(4, allowed_token_ids=[token], structured_outputs=grammar))
    assert "allowed_token_ids and structured_outputs" in words


def test_rules_that_leave_no_later_token_end_the_request_there(llm):
    params = greedy(6, allowed_token_ids=[7], _bad_words_token_ids=[[7, 7, 7]])
    failed = failure_beside_a_neighbour(llm, [7, 7, 5], params)
    assert "allowed_token_ids and bad_words" in failed.stop_reason
    assert list(failed.token_ids) in ([7], [7, 7])


@runs("cpu a2", quick="cpu")
def test_a_nan_embedding_raises(model):
    with engine(model, **SMALL, runner="pooling", enforce_eager=True) as llm:
        with pytest.raises(Exception, match="NaN"):
            llm.embed([{"prompt_token_ids": [5, POISON]}], use_tqdm=False)
        (output,) = llm.embed([{"prompt_token_ids": [5, 6]}], use_tqdm=False)
    assert torch.tensor(output.outputs.embedding).isfinite().all()
