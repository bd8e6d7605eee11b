"""DFlash and DSpark: the draft tokens themselves, against a plain reference."""

import json
import shutil
from copy import copy
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from vllm.config import CUDAGraphMode

from tests.engines import ON_CPU, configure, generate, greedy, random_prompts, runner_of
from tests.families.cases import covers, runs
from tests.families.dflash_models import DFlash
from tests.families.speculating import (
    W8A8_NEAR_TIE,
    accepted,
    assert_greedy,
    assert_proposes,
    plain,
    recorded_drafts,
    speculating,
)
from vllm_cann import LaunchError
from vllm_cann.quantization.method import quantized_methods

TWO_REQUESTS = {
    "cudagraph_mode": "FULL_DECODE_ONLY",
    "decode_cudagraph_capture_request_sizes": [2],
}
_NESTED = {"mask_token_id": 7, "target_layer_ids": [0, 1]}


def changed(config, folder, changes):
    """A copy of the drafter with another config.json. `changes` may be a function of the old."""
    file = Path(shutil.copytree(config["model"], folder), "config.json")
    old = json.loads(file.read_text())
    file.write_text(json.dumps(changes(old) if callable(changes) else old | changes))
    return config | {"model": str(folder)}


def assert_would_show(reference, proposals, **faults):
    for name, value in faults.items():
        faulty = copy(reference)
        setattr(faulty, name, value)
        with pytest.raises(AssertionError, match="not the reference's"):
            assert_proposes(faulty, proposals)


def _covers(name, **where):
    return covers(name, "graphs", "chunks", "prefix cache", **where)


@pytest.mark.parametrize(
    ("method", "count"),
    [
        pytest.param("dflash", 3, marks=_covers("DFlash drafter", quick="cpu", rare="a2")),
        pytest.param("dspark", 3, marks=_covers("DSpark drafter", rare="310p")),
        pytest.param("dflash", 15, marks=runs("cpu a2 a3 310p", rare="cpu a2 a3 310p")),
        pytest.param("dspark", 1, marks=runs("cpu a2", rare="cpu a2")),
    ],
)
def test_drafts_are_those_of_a_reference(drafted, method, count):
    """Through chunks, a prefix hit, padded graphs, and on the cpu a batch above the largest."""
    target, config = drafted(method)
    config["num_speculative_tokens"] = count
    first, *others = random_prompts([140, 1, 23, 9])
    lengths = (24, 20, 12, 16) if ON_CPU else (14, 12, 6)
    prompts = [first[:135] + others[2], *others][: len(lengths)]
    options = {"max_num_batched_tokens": 100, "compilation_config": TWO_REQUESTS}
    with speculating(target, {**config}, async_scheduling=True, **options) as llm:
        generate(llm, [first], greedy(1))
        with recorded_drafts(llm) as proposals:
            outputs = generate(llm, prompts, [greedy(length) for length in lengths])
        drafter = runner_of(llm).state.spec_decode.speculator
        for manager in (drafter.graph_manager, drafter.decode_graph_manager):
            assert CUDAGraphMode.FULL in {desc.mode for desc in manager.steps}
    assert outputs[0].num_cached_tokens == 128
    counts = [n for output in outputs for n in accepted(output)]
    assert len(proposals) >= len(counts) and {0, 1} <= {*counts}
    assert_proposes(reference := DFlash(target, config), proposals)
    with plain(target) as judge:
        assert_greedy(judge, outputs)
    faults = {"states": lambda tokens: reference.states(tokens).roll(1, 0)}
    faults["predicts_next"] = not reference.predicts_next
    faults |= {"is_causal": [True, True]} if count > 1 else {}
    assert_would_show(reference, proposals, **faults)


def in_speculators_format(old):
    own = ("mask_token_id", "draft_vocab_size", "markov_rank", "enable_confidence_head")
    proposal = {"proposal_type": "greedy", "speculative_tokens": 3}
    verifier = {"name_or_path": "unused", "architectures": ["LlamaForCausalLM"]}
    new = {key: old.pop(key) for key in own} | {"aux_hidden_state_layer_ids": [1, 2]}
    del old["target_layer_ids"], old["architectures"]
    new |= {"speculators_model_type": "dspark", "transformer_layer_config": old}
    return new | {"speculators_config": {"proposal_methods": [proposal], "verifier": verifier}}


_MIXED = {"layer_types": ["sliding_attention", "full_attention"], "use_sliding_window": True}
_BOTH_WAYS = {"use_swa": True, "swa_window_size": 3}
_OTHERS = {"sample_from_anchor": True, "attention_value_scale": 0.5, "causal": True}


@pytest.mark.parametrize(
    ("method", "changes", "meaning"),
    [
        pytest.param(
            *("dflash", _MIXED | {"sliding_window": 20}),
            {"windows": [20, None], "is_causal": [True, False]},
            marks=runs("cpu a2", rare="a2"),
            id="a causal window in one layer",
        ),
        pytest.param(
            *("dflash", {"dflash_config": _NESTED | _BOTH_WAYS}, {"windows": [3, 3]}),
            marks=runs("cpu a2", rare="cpu a2"),
            id="windows that look ahead",
        ),
        pytest.param(
            *("dflash", {"dflash_config": _NESTED | _OTHERS}),
            {"predicts_next": True, "value_scale": 0.5, "is_causal": [True, True]},
            marks=runs("cpu"),
            id="causal, with scaled values",
        ),
        pytest.param(
            *("dspark", in_speculators_format, {"predicts_next": False}),
            marks=runs("cpu"),
            id="the speculators format",
        ),
    ],
)
def test_a_checkpoint_s_variant_is_followed(drafted, tmp_path, method, changes, meaning):
    """Without async scheduling, in piecewise graphs, and up to the longest length."""
    target, config = drafted(method)
    config = changed(config, tmp_path / "draft", changes)
    pieces = TWO_REQUESTS | {"cudagraph_mode": "PIECEWISE"}
    pieces["prefill_cudagraph_capture_token_sizes"] = [100]
    options = {"async_scheduling": False, "compilation_config": pieces, "max_model_len": 160}
    with (
        speculating(target, {**config}, max_num_batched_tokens=100, **options) as llm,
        recorded_drafts(llm) as proposals,
    ):
        outputs = generate(llm, random_prompts([148, 9]), greedy(16))
    assert [len(output.outputs[0].token_ids) for output in outputs] == [12, 16]
    reference = DFlash(target, config)
    usual = {name: getattr(reference, name) for name in meaning}
    vars(reference).update(meaning)
    assert_proposes(reference, proposals)
    assert_would_show(reference, proposals, **usual)


@runs("cpu a2", rare="cpu a2")
@pytest.mark.parametrize("has_own_head", [False, True])
def test_a_bfloat16_drafter_stays_so_beside_a_float16_target(drafted, tmp_path, has_own_head):
    target, config = drafted("dflash")
    if has_own_head:  # which chooses as the target's does
        config = changed(config, tmp_path / "draft", {})
        head = 2 * load_file(Path(target, "model.safetensors"))["lm_head.weight"]
        tensors = load_file(file := Path(config["model"], "model.safetensors"))
        save_file({n: x.clone() for n, x in tensors.items()} | {"lm_head.weight": head}, file)
    options = {"dtype": "float16", "compilation_config": TWO_REQUESTS}
    with speculating(target, {**config}, **options) as llm, recorded_drafts(llm) as proposals:
        generate(llm, random_prompts([23, 9]), greedy(12))
        assert str(runner_of(llm).get_draft_model().model.norm.weight.dtype) == "torch.bfloat16"
    assert_proposes(DFlash(target, config), proposals, near_tie=0.1)


@runs("cpu a2", rare="cpu a2")
def test_a_drafter_is_quantized_as_it_loads(drafted):
    target, config = drafted("dspark")
    quantized, options = config | {"quantization": "w8a8"}, {"compilation_config": TWO_REQUESTS}
    with speculating(target, quantized, **options) as llm, recorded_drafts(llm) as proposals:
        generate(llm, random_prompts([23, 9]), greedy(12))
        assert quantized_methods(runner_of(llm).get_draft_model())
    assert_proposes(DFlash(target, config), proposals, W8A8_NEAR_TIE)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"dflash_config": _NESTED | {"target_layer_ids": [0, 2]}}, r"\[0, 2\], and needs dist"),
        ({"dflash_config": {"mask_token_id": 7}}, r"has target_layer_ids \[\]"),
        ({"dflash_config": _NESTED | {"mask_token_id": 500}}, "no mask_token_id within"),
        ({"dflash_config": {"target_layer_ids": [0]}}, "no mask_token_id within"),
        ({"target_hidden_size": 64}, "hidden states of size 64, and the model's have 128"),
        ({"vocab_size": 400}, "has a vocab_size of 400, and the model 500"),
        ({"use_aux_hidden_state": False}, "turns use_aux_hidden_state off"),
        ({"architectures": ["DFlash2DraftModel"]}, "a DFlash2DraftModel, which is not supported"),
        ({}, "has a pickled mask_embedding.pt"),
    ],
    ids=str,
)
def test_a_checkpoint_that_cannot_draft_is_refused(drafted, tmp_path, changes, words):
    target, config = drafted("dflash")
    config = changed(config, tmp_path / "draft", changes)
    if not changes:
        Path(config["model"], "mask_embedding.pt").touch()
    with pytest.raises(LaunchError, match=words):
        configure(target, speculative_config=config)


@runs("cpu")
@pytest.mark.parametrize("lost", ["hidden_norm.weight", "markov_head.markov_w1.weight", "d2t"])
def test_a_missing_tensor_is_named(drafted, tmp_path, lost):
    target, config = drafted("dspark")
    config = changed(config, tmp_path / "draft", {})
    tensors = load_file(file := Path(config["model"], "model.safetensors"))
    save_file({name: x.clone() for name, x in tensors.items() if name != lost}, file)
    with pytest.raises(LaunchError, match=lost), speculating(target, config):
        pass


@runs("cpu")
def test_a_padded_vocabulary_needs_no_d2t_and_a_mask_embedding_is_dropped(drafted, tmp_path):
    target, config = drafted("dflash")
    padded = changed(config, tmp_path / "draft", {"draft_vocab_size": 512})
    head = load_file(Path(target, "model.safetensors"))["lm_head.weight"]
    tensors = load_file(file := Path(padded["model"], "model.safetensors"))
    tensors["lm_head.weight"] = torch.cat([head, 4 * head[5:17]])  # the padding would be chosen
    tensors["mask_embedding"] = head[0]
    save_file({name: x.clone() for name, x in tensors.items()}, file)
    with speculating(target, padded, enforce_eager=True) as llm, recorded_drafts(llm) as proposals:
        generate(llm, random_prompts([9]), greedy(6))
    assert_proposes(DFlash(target, config), proposals)
