"""Dots3-Note, on prompts that are longer than `index_topk` and than its window."""

from functools import partial

import pytest
from vllm.config import CUDAGraphMode

from benchmarks.ranks import Ask
from tests.dequantized import save_widened
from tests.engines import (
    ON_CPU,
    assert_as_near_as,
    assert_replayed,
    configure,
    engine,
    generate,
    greedy,
    random_prompts,
    runner_of,
    scheduler_of,
)
from tests.families.cases import DTYPE, covers, runs
from tests.families.dots3_models import WINDOW, Mtp, save_dots3, true_logits, write_config
from tests.families.layouts import serve, shape_of
from tests.families.sparse_models import TOPK
from tests.families.speculating import (
    COUNTING,
    assert_drafts_as_the_reference,
    assert_proposes,
    recorded_drafts,
    speculating,
)
from tests.families.test_quantized_fp8 import FP8, to_fp8
from tests.families.test_sparse import GRAPHS, SMALL, rollout
from tests.families.test_speculation import TWO_REQUESTS, modes_of
from tests.quantized import Copy
from vllm_cann import LaunchError

NAME = "Dots3-Note"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_dots3(tmp_path_factory.mktemp("dots3"))


def assert_matches(model, outputs, **changes):
    assert_as_near_as(partial(true_logits, model, **changes), DTYPE, outputs)


def groups_of(llm):
    return scheduler_of(llm).kv_cache_config.kv_cache_groups


@covers(NAME, "graphs", "chunks", "prefix cache", on="cpu a2 a3", rare="a3")
def test_it_matches_transformers(model, log):
    options = {"compilation_config": {**GRAPHS}, "prefix_cache_retention_interval": None}
    with engine(model, **SMALL | options) as llm:
        outputs = rollout(llm)
        assert_replayed(llm, CUDAGraphMode.NONE, CUDAGraphMode.FULL, CUDAGraphMode.PIECEWISE)
        assert len(groups_of(llm)) > 1  # so the window layer frees its old blocks
    assert "serves only text" in log()
    assert_matches(model, outputs)
    more = 1 if ON_CPU else 4  # planted faults. In 16 bits, near-ties would hide a single token
    for planted in {"index_topk": TOPK + more}, {"sliding_window_size": WINDOW + more}:
        with pytest.raises(AssertionError, match="is over the limit"):
            assert_matches(model, outputs, **planted)


@covers(NAME, "eager", "weight update", on="cpu a2", rare="cpu a2")
def test_one_cache_group_and_a_reload(model, tmp_path):
    """A KV connector makes one group the default. A reload must scale the norms once more."""
    options = {"disable_hybrid_kv_cache_manager": True, "enforce_eager": True}
    with engine(save_dots3(tmp_path, seed=1), **SMALL | options) as llm:
        llm.collective_rpc("reload_weights", kwargs={"weights_path": model})
        outputs = rollout(llm)
        assert len(groups_of(llm)) == 1
    assert_matches(model, outputs)


@covers(NAME, "MTP", on="cpu a2 a3", rare="a2 a3")
def test_mtp_drafts_as_the_reference_does(tmp_path):
    target = save_dots3(tmp_path, has_four_answers=True)
    config = {"method": "mtp", "num_speculative_tokens": 3}
    prompts = random_prompts([140, WINDOW - 4])
    options = {"max_num_batched_tokens": 100, "compilation_config": TWO_REQUESTS}
    with speculating(target, {**config}, **options) as llm, recorded_drafts(llm) as proposals:
        outputs = generate(llm, prompts, [greedy(count, logprobs=2) for count in (10, 24)])
        state = runner_of(llm).state
        drafter = state.spec_decode.speculator
        for manager in state.graph_manager, drafter.graph_manager, drafter.decode_graph_manager:
            assert CUDAGraphMode.FULL in modes_of(manager)
    assert_matches(target, outputs)
    assert_drafts_as_the_reference(target, config, outputs, Mtp(target))
    if ON_CPU:  # in 16 bits, a near-tie of the indexer or of a router moves a draft's scores
        assert_proposes(Mtp(target), proposals)


@covers(NAME, "FP8", on="cpu a2", rare="cpu a2")
def test_an_fp8_checkpoint_is_widened(model, tmp_path):
    """With the gates and all of the indexer in FP8."""
    copy = Copy(model, tmp_path)
    copy.change_tensors(lambda t: to_fp8(t, lambda name: t[name].dim() == 2 and "_attn" in name))
    copy.change_json("config.json", lambda config: config.update(quantization_config=FP8))
    with engine(str(copy), enforce_eager=True, **SMALL) as llm:
        outputs = generate(llm, random_prompts([120]), greedy(4, logprobs=5, prompt_logprobs=1))
    assert_matches(save_widened(str(copy), tmp_path / "wide"), outputs)


@runs("cpu a2", rare="cpu a2")
def test_mtp_runs_on_several_ranks(tmp_path):
    target = save_dots3(tmp_path, has_four_answers=True)
    config = {"method": "mtp", "num_speculative_tokens": 3}
    waves = [[Ask(prompt, greedy(20, logprobs=2), 0) for prompt in random_prompts([140, 30])]]
    run = serve(target, "tp2 ep", waves=waves, speculative_config={**config}, **COUNTING)
    assert_matches(target, run.outputs)
    assert_drafts_as_the_reference(target, config, run.outputs, Mtp(target))


@pytest.mark.parametrize(
    "layout",
    [
        pytest.param("tp2 ep", marks=covers(NAME, "TP", "EP", on="cpu a2", rare="cpu a2")),
        pytest.param("tp2 dp2 ep", marks=covers(NAME, "DP", on="cpu a2", rare="cpu a2")),
        pytest.param("tp2 pp2", marks=covers(NAME, "PP", on="cpu a2", rare="cpu a2")),
    ],
)
def test_a_layout_matches_transformers(model, layout):
    run = serve(model, layout)
    assert list(shape_of(run, "layers.0.self_attn.q_b_proj.weight")) == [192, 96]  # of one head
    assert {mode for rank in run.ranks for mode, _, _ in rank["steps"]} >= {"NONE", "FULL"}
    assert_matches(model, run.outputs)


@covers(NAME, on="310p", quick="310p", refused=True)
def test_the_310p_refuses(tmp_path):
    with pytest.raises(LaunchError, match="310P has no sparse attention"):
        configure(write_config(tmp_path))


@runs("cpu", quick="cpu")
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"swa_attention_gate_type": "elementwise"}, "only swa_attention_gate_type headwise"),
        ({"rope_scaling": {"rope_type": "linear", "factor": 2.0}}, "only rope_type default"),
        ({"swa_v_head_dim": 32}, "swa_v_head_dim from 64 to 256"),
        ({"swa_num_attention_heads": 3}, "must divide the 3 heads"),
        ({"model_type": "dots3_note_text"}, "published layout"),
        ({"text_config": {"hidden_size": 128}}, "published layout"),
    ],
)
def test_other_variants_are_refused_by_name(tmp_path, changes, message):
    with pytest.raises(LaunchError, match=message):
        configure(write_config(tmp_path, **changes), max_model_len=256, tensor_parallel_size=2)


@runs("cpu", quick="cpu")
def test_the_fused_prolog_has_no_effect(tmp_path, log):
    configure(write_config(tmp_path), additional_config={"enable_mlapo": True})
    assert "no norm for the rope key" in log()
