"""Layouts of several ranks: how to write one, the requests that each must answer, and the judge."""

import re
from collections import Counter
from functools import cache

import pytest

from benchmarks import ranks
from benchmarks.ranks import Ask
from tests.engines import (
    ON_CPU,
    TINY,
    assert_matches_transformers,
    greedy,
    random_prompts,
    save_tiny,
)
from tests.families.cases import DTYPE, covers
from tests.families.gemma_models import GEMMA4, save_gemma4
from tests.families.hybrid_models import save_hybrid
from tests.families.mla_models import LATENT, save_latent
from tests.families.moe_models import MOE, save_moe
from tests.families.sparse_models import SPARSE, save_sparse

FLOAT32_TOLERANCE = 3e-4  # between the log-probabilities of a layout and of one rank
_FLAGS = {"tp": "tensor_parallel_size", "pp": "pipeline_parallel_size", "dp": "data_parallel_size"}
# 3 and 25 divide among no TP ranks, and 1 leaves a rank without a token.
_GRAPHS = {
    "cudagraph_mode": "FULL_AND_PIECEWISE",
    "decode_cudagraph_capture_request_sizes": [1, 3],
    "prefill_cudagraph_capture_token_sizes": [25],
}
_OTHER_NAMES = {"Qwen3": "qwen3", "Qwen3-Next": "qwen3-next", "Mamba-2": "mamba2"}


def case(name, layout, *more, features=(), on, quick="", rare=""):
    """A parameter for a test, which the docs' table lists."""
    kinds = [kind.upper() for kind in re.findall(r"[tpde]p", layout)]
    marks = covers(name, *kinds, *features, on=on, quick=quick, rare=rare)
    return pytest.param(name, layout, *more, marks=marks, id=f"{name} {layout}")


def save_model(name, folder):
    if name in GEMMA4:
        return save_gemma4(name, folder)
    if name in LATENT:  # a dense layer and two with experts
        return save_latent(name, folder, first_k_dense_replace=1, num_hidden_layers=3)
    if name in SPARSE:
        return save_sparse(name, folder, first_k_dense_replace=1)
    name = _OTHER_NAMES.get(name, name)
    return (save_moe if name in MOE else save_tiny if name in TINY else save_hybrid)(name, folder)


def options_of(layout):
    """Such as "tp2 dp2 ep eager"."""
    options = {_FLAGS[kind]: int(n) for kind, n in re.findall(r"(\wp)(\d)", layout)}
    options["enable_expert_parallel"] = "ep" in layout.split()
    if "eager" in layout:
        return options | {"enforce_eager": True}
    return options | {"compilation_config": _GRAPHS}


def waves_for(layout):
    """First the other DP ranks idle while one works through chunks. Then they have unequal
    batches, end at different times, and one decodes while another reads a prompt."""
    last = options_of(layout).get("data_parallel_size", 1) - 1
    first, *others = random_prompts([140, 1, 23, 60])
    others.append(first[:130] + others[1])
    places = zip(others, (7, 5, 3, 3), (last, 0, 0, 0), strict=True)
    return [
        [Ask(first, greedy(2, logprobs=5, prompt_logprobs=2), 0)],
        [Ask(prompt, greedy(count, logprobs=5), rank) for prompt, count, rank in places],
    ]


def serve(model, layout, keys=None, variables=None, waves=None, **options):
    defaults = {"dtype": DTYPE, "max_model_len": 256, "block_size": 16 if ON_CPU else None}
    defaults |= {"max_num_seqs": 3, "max_num_batched_tokens": 100, "additional_config": keys or {}}
    defaults |= {"kv_cache_memory_bytes": 2**25, **options_of(layout)}
    return ranks.run(model, waves or waves_for(layout), variables, **defaults | options)


@cache
def _one_rank(model):
    return serve(model, "eager").outputs


def assert_alike(outputs, others, tolerance):
    for output, other in zip(outputs, others, strict=True):
        (ours,), (theirs,) = output.outputs, other.outputs
        assert ours.token_ids == theirs.token_ids
        for token, mine, yours in zip(ours.token_ids, ours.logprobs, theirs.logprobs, strict=True):
            assert mine[token].logprob == pytest.approx(yours[token].logprob, abs=tolerance)


def assert_answers_as_one_rank(model, run, layout):
    """In 16 bits each order of sums rounds anew, so there both are held to transformers."""
    assert_matches_transformers(model, DTYPE, run.outputs)
    if ON_CPU:
        assert_alike(run.outputs, _one_rank(model), FLOAT32_TOLERANCE)
    modes = {mode for rank in run.ranks for mode, _, _ in rank["steps"]}
    assert modes == {"NONE"} if "eager" in layout else modes >= {"NONE", "FULL"}


def collectives_of(run):
    """Of the first rank. Only a simulated chip counts them."""
    return Counter(run.ranks[0]["collectives"])


def shape_of(run, suffix):
    return next(shape for name, shape in run.ranks[0]["shapes"].items() if name.endswith(suffix))
