"""Dense decoders of many families: right, and replayed with no Python between kernels."""

import sys

import pytest
import torch
from safetensors.torch import load_file

from tests.engines import (
    TINY,
    assert_matches_transformers,
    engine,
    generate,
    greedy,
    random_prompts,
    runner_of,
    save_tiny,
    worker_of,
)

QUICK = {"llama3", "qwen2-window", "mistral", "gemma2", "phi3", "gpt2"}


def cases():
    for name in TINY:
        # vLLM's Bloom has the exact GELU and transformers' an approximation, which float32 shows.
        precise = "float16" if name == "bloom" else "float32"
        yield pytest.param(name, precise, marks=() if name in QUICK else pytest.mark.long)
        yield pytest.param(name, "bfloat16", marks=pytest.mark.long)


def sample(llm):
    return generate(llm, random_prompts([70, 23, 5]), greedy(12, logprobs=5, prompt_logprobs=1))


@pytest.mark.parametrize(("name", "dtype"), list(cases()))
def test_family_matches_transformers(tiny, name, dtype):
    # The prompts are longer than the sliding windows, and are prefilled in chunks.
    with engine(tiny(name), dtype=dtype, max_num_batched_tokens=20, max_num_seqs=4) as llm:
        outputs = sample(llm)
        graph_manager = runner_of(llm).state.graph_manager
        assert sum(count for desc, count in graph_manager.steps.items() if desc.mode) >= 10
        for recording in graph_manager.graphs.values():
            assert not recording.python_calls and len(recording.steps) == 1
    assert_matches_transformers(tiny(name), dtype, outputs)


def test_llama_through_transformers_is_replayed_too(tiny):
    model = tiny("llama3")
    with engine(model, dtype="float32", model_impl="transformers") as llm:
        outputs = sample(llm)
        assert type(runner_of(llm).model).__name__ == "TransformersForCausalLM"
        assert [
            len(graph.steps) for graph in runner_of(llm).state.graph_manager.graphs.values()
        ] == [1] * 10
    assert_matches_transformers(model, "float32", outputs)


@pytest.mark.parametrize(("name", "norms"), [("qwen2", 2), ("qwen3", 4), ("llama3", 2)])
def test_a_layer_is_a_handful_of_fused_kernels(tiny, name, norms):
    with engine(tiny(name), max_num_seqs=1) as llm:
        (recording,) = runner_of(llm).state.graph_manager.graphs.values()
    layer = {"linear": 4, "norm": norms, "rope": 2, "write_cache": 1, "attend": 1, "swiglu": 1}
    expected = {kernel: 2 * count for kernel, count in layer.items()}
    expected |= {"norm": 2 * norms + 1, "gather_rows": 1, "elementwise": 1}  # widening the ids
    assert recording.kernels == expected


def test_a_piecewise_graph_runs_attention_in_python_at_each_layer(tiny):
    entered = []

    def watch(frame, event, _):
        # The function that vLLM wraps in a connector's per-layer hooks.
        if event == "call" and frame.f_code.co_name == "unified_attention_with_output":
            entered.append(frame.f_locals["layer_name"])

    with engine(tiny("qwen2"), compilation_config={"cudagraph_mode": "PIECEWISE"}) as llm:
        sys.setprofile(watch)
        try:
            generate(llm, random_prompts([9]), greedy(3))
        finally:
            sys.setprofile(None)
        assert all(desc.mode for desc in runner_of(llm).state.graph_manager.steps)
    assert entered == [f"model.layers.{n}.self_attn.attn" for n in range(2)] * 3


def test_tied_weights_are_held_once_at_16_bits(tiny):
    stored = load_file(f"{tiny('qwen3')}/model.safetensors")
    with engine(tiny("qwen3")) as llm:
        model = runner_of(llm).model
        held = {w.data_ptr(): w.nbytes for _, w in model.named_parameters(remove_duplicate=False)}
    vocabulary_padding = 12 * 128 * 2
    assert sum(held.values()) == sum(w.nbytes for w in stored.values()) + vocabulary_padding


def test_weights_are_repacked_in_place_under_recorded_graphs(tiny, tmp_path):
    second = save_tiny("qwen3", tmp_path, seed=1)
    with engine(tiny("qwen3"), dtype="float32", enable_prefix_caching=False) as llm:
        addresses = [weight.data_ptr() for weight in runner_of(llm).model.parameters()]
        for model in (second, tiny("qwen3")):
            with runner_of(llm).loaded.weights.unpacked():
                runner_of(llm).model.load_weights(load_file(f"{model}/model.safetensors").items())
            assert_matches_transformers(model, "float32", sample(llm))
        assert addresses == [weight.data_ptr() for weight in runner_of(llm).model.parameters()]


def test_saved_weights_are_in_checkpoint_layout(tiny, tmp_path):
    model, name = tiny("qwen2"), "model.layers.1.mlp.down_proj.weight"
    with engine(model) as llm:
        worker_of(llm).save_sharded_state(str(tmp_path))
        assert_matches_transformers(model, "bfloat16", sample(llm))
    (saved,) = tmp_path.glob("*.safetensors")
    assert torch.equal(load_file(saved)[name], load_file(f"{model}/model.safetensors")[name])
