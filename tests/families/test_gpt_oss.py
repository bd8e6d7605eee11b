"""gpt-oss: sinks, windows, and experts with biases and a clamped SwiGLU."""

from copy import deepcopy
from functools import partial

import pytest
import torch
from vllm.config import CUDAGraphMode

from tests.engines import (
    _transformers,
    assert_as_near_as,
    assert_matches_transformers,
    assert_replayed,
    engine,
)
from tests.families.cases import DTYPE, covers
from tests.families.layouts import assert_answers_as_one_rank, case, serve
from tests.families.test_moe import SMALL, sample

MODEL = "gpt-oss"
GRAPHS = {"cudagraph_mode": "FULL_AND_PIECEWISE", "prefill_cudagraph_capture_token_sizes": [32]}
GRAPHS |= {"decode_cudagraph_capture_request_sizes": [3]}  # a whole chunk runs eagerly


@torch.no_grad()
def logits_without(suffix, value, model, tokens, dtype=torch.float32):
    faulty = deepcopy(_transformers(model, dtype))
    for name, parameter in faulty.named_parameters():
        if name.endswith(suffix):
            parameter.fill_(value)
    return faulty(torch.tensor([tokens]), use_cache=False).logits[0].float()


@covers(MODEL, "eager", "graphs", "chunks", "prefix cache", on="cpu a2 a3", quick="cpu", rare="a3")
def test_it_matches_transformers(models):
    model = models(MODEL)
    with engine(model, **SMALL, compilation_config=GRAPHS) as llm:
        outputs = sample(llm)
        assert_replayed(llm, CUDAGraphMode.NONE, CUDAGraphMode.FULL, CUDAGraphMode.PIECEWISE)
    assert_matches_transformers(model, DTYPE, outputs)
    for fault in ("sinks", -30), ("gate_up_proj_bias", 0), ("down_proj_bias", 0):
        with pytest.raises(AssertionError, match="over the limit"):
            assert_as_near_as(partial(logits_without, *fault, model), DTYPE, outputs)


@pytest.mark.parametrize(
    ("name", "layout"),
    [case(MODEL, "tp2", on="cpu"), case(MODEL, "tp2 ep", on="cpu")],
)
def test_several_ranks_answer_as_one(models, name, layout):
    assert_answers_as_one_rank(models(name), serve(models(name), layout), layout)
