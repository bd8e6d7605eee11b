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
    configure,
    engine,
    greedy,
    random_prompts,
)
from tests.families import lora_adapters
from tests.families.cases import DTYPE, covers, runs
from tests.families.layouts import assert_answers_as_one_rank, case, serve
from tests.families.test_layout_features import SOON, repeated
from tests.families.test_moe import SMALL, sample
from vllm_cann import LaunchError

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
    [
        case(MODEL, "tp2", on="cpu a2", rare="a2"),
        case(MODEL, "tp2 ep", on="cpu a2", rare="cpu a2"),
        case(MODEL, "dp2 ep", on="a3", rare="a3"),
    ],
)
def test_several_ranks_answer_as_one(models, name, layout):
    assert_answers_as_one_rank(models(name), serve(models(name), layout), layout)


@covers(MODEL, "DP", "EP", on="cpu", rare="cpu")
def test_biases_move_with_their_experts(models):
    keys = {"eplb_config": SOON | {"dynamic_eplb": True, "num_redundant_experts": 2}}
    run = serve(models(MODEL), "dp2 ep", keys, **repeated(3))
    assert any(rank["moves"] for rank in run.ranks)
    assert_matches_transformers(models(MODEL), DTYPE, run.outputs)


@runs("a2", quick="a2")
def test_its_graph_sizes_are_the_platforms(models):
    ours, usual = (configure(models(name)).compilation_config for name in (MODEL, "Qwen3-MoE"))
    assert ours.prefill_cudagraph_capture_token_sizes == usual.prefill_cudagraph_capture_token_sizes


@covers(MODEL, "LoRA", on="cpu")
def test_an_adapter_has_gates_and_ups_interleaved_too(models, tmp_path):
    base = lora_adapters.base_model(models(MODEL))
    by_output = deepcopy(base)  # PEFT's factors are those of [outputs, inputs]
    for layer in by_output.model.layers:
        for stack in layer.mlp.experts.gate_up_proj, layer.mlp.experts.down_proj:
            stack.data = stack.data.mT
    targets = "experts", "q_proj"
    adapter = lora_adapters.make_adapter(tmp_path / "a", by_output, 8, targets, fused_experts=True)
    adapter.changes = {n: c.mT if "experts" in n else c for n, c in adapter.changes.items()}
    options = {"enable_lora": True, "max_lora_rank": 8, "enforce_eager": True}
    with engine(models(MODEL), **SMALL, **options) as llm:
        prompts, params = random_prompts([30, 20]), greedy(3, logprobs=5)
        outputs = lora_adapters.generate_with(llm, prompts, [adapter, None], params)
    judge = partial(lora_adapters.merged, base)
    lora_adapters.assert_each_matches(judge, DTYPE, outputs, [adapter, None])


@pytest.mark.parametrize(
    "reason",
    [
        pytest.param("sinks in float16. Use --dtype bfloat16", marks=runs("a2", quick="a2")),
        pytest.param("window or sinks", marks=covers(MODEL, on="310p", quick="310p", refused=True)),
    ],
)
def test_a_chip_refuses_sinks_in_float16(models, reason):
    with pytest.raises(LaunchError, match=reason), engine(models(MODEL), dtype="float16"):
        pass
