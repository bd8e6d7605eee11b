"""Sleeping, and replacing weights in place."""

import re
import runpy
import sys
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file

from tests.engines import (
    ON_CPU,
    assert_matches_transformers,
    engine,
    failure_of,
    greedy,
    random_prompts,
    runner_of,
    save_tiny,
    worker_of,
)
from tests.families.cases import DTYPE, covers
from tests.families.hybrid_models import save_hybrid
from tests.families.lora_adapters import base_model, make_adapter
from tests.families.mla_models import save_latent
from tests.families.moe_models import save_moe
from tests.hub import SMOLLM, downloaded
from tests.quantized import Copy, checkpoint, packed_layers
from vllm_cann import LaunchError

PROMPTS = random_prompts([5, 37])
RL = "sleep", "weight update", "graphs"
OPTIONS = {
    "dtype": DTYPE,
    "enable_sleep_mode": True,
    "max_num_seqs": 2,
    "max_num_batched_tokens": 64,
    "compilation_config": {"cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [2]},
    "worker_extension_cls": f"{__name__}.Trainer",
    **({} if ON_CPU else {"additional_config": {"weight_nz_mode": 2}}),
}


class Trainer:
    """A worker extension, as verl and TRL have."""

    def receive(self, tensors, bucket):
        tensors, loaded = list(tensors.items()), set()
        for at in range(0, len(tensors), bucket):
            loaded |= self.model_runner.model.load_weights(weights=tensors[at : at + bucket])
        return loaded


def tensors_of(model):
    (file,) = Path(model).glob("*.safetensors")
    return load_file(file)


def reload(llm, **arguments):
    llm.collective_rpc("reload_weights", kwargs=arguments)


def rollout(llm, **options):
    """It shows too that the graphs were replayed."""
    llm.reset_prefix_cache()
    steps = runner_of(llm).state.graph_manager.steps
    steps.clear()
    params = greedy(6, logprobs=20)
    outputs = llm.generate(
        [{"prompt_token_ids": p} for p in PROMPTS], params, use_tqdm=False, **options
    )
    assert sum(count for desc, count in steps.items() if desc.mode) >= 3
    return outputs


def numbers(outputs):
    steps = (step for output in outputs for step in output.outputs[0].logprobs)
    return [{token: entry.logprob for token, entry in step.items()} for step in steps]


def layout_of(llm):
    model = runner_of(llm).model
    tensors = (*model.named_parameters(), *model.named_buffers())
    return {name: (t.data_ptr(), t.shape, getattr(t, "weight_loader", None)) for name, t in tensors}


def memory_in_use():
    return psutil.Process().memory_info().rss if ON_CPU else -torch.npu.mem_get_info()[0]


def family(name, save, *marks):
    return pytest.param(save, id=name, marks=marks)


@pytest.mark.parametrize(
    "save",
    [
        family(
            "Qwen3",  # with tied embeddings
            partial(save_tiny, "qwen3"),
            covers("Qwen3", *RL, on="cpu a2 a3 310p", quick="cpu a2"),
        ),
        family("GLM-4.5", partial(save_moe, "GLM-4.5"), covers("GLM-4.5", *RL, on="cpu 310p")),
        family(
            "gpt-oss", partial(save_moe, "gpt-oss"), covers("gpt-oss", *RL, on="cpu", rare="cpu")
        ),
        family(
            "DeepSeek-V3",  # whose latent attention derives weights of its own
            partial(save_latent, "DeepSeek-V3", first_k_dense_replace=1),
            covers("DeepSeek-V3", *RL, on="cpu a2", quick="cpu"),
        ),
        family(
            "Qwen3-Next", partial(save_hybrid, "qwen3-next"), covers("Qwen3-Next", *RL, on="cpu a2")
        ),
    ],
)
def test_sleep_and_updates_in_any_order_equal_a_fresh_start(save, tmp_path):
    old, new = (save(tmp_path / str(seed), seed=seed) for seed in (0, 1))
    with engine(old, **OPTIONS) as llm:
        assert_matches_transformers(old, DTYPE, first := rollout(llm))
        fresh, layout, graphs = (
            numbers(first),
            layout_of(llm),
            {**runner_of(llm).state.graph_manager.graphs},
        )
        sums = llm.collective_rpc("compute_weight_checksums")

        llm.sleep(1)
        llm.wake_up()
        assert numbers(rollout(llm)) == fresh

        reload(llm, weights_path=new)
        assert_matches_transformers(new, DTYPE, updated := rollout(llm))
        assert numbers(updated) != fresh

        llm.sleep(2)  # buffers, such as rope's tables, must survive it
        llm.wake_up(["weights"])
        assert llm.llm_engine.is_sleeping() and worker_of(llm).has_incomplete_weight_update()
        reload(llm, weights_iterator=iter(tensors_of(old).items()))
        llm.wake_up(["kv_cache"])
        assert numbers(rollout(llm)) == fresh
        assert llm.collective_rpc("compute_weight_checksums") == sums

        llm.sleep(2)
        llm.wake_up(["kv_cache"])
        llm.wake_up(["weights"])
        llm.collective_rpc("receive", args=(tensors_of(new), 3))
        assert not worker_of(llm).has_incomplete_weight_update()
        assert numbers(rollout(llm)) == numbers(updated)

        if (name := "model.layers.0.linear_attn.A_log") in layout:  # the kernels read a derivative
            assert (
                runner_of(llm).model.get_parameter(name).cpu().equal(tensors_of(new)[name].float())
            )

        assert layout_of(llm) == layout and runner_of(llm).state.graph_manager.graphs == graphs


def turn_outputs_around(tensors):
    """Other weights of the same scheme."""
    changed = "down_proj.weight", "down_proj.qweight", "down_proj.g_idx", "norm.weight"
    for name in [name for name in tensors if name.endswith(changed)]:
        tensors[name] = tensors[name].flip(0)


def quantized(name, scheme, source, on, quick="", rare="", **options):
    marks = covers(name, scheme, *RL, on=on, quick=quick, rare=rare)
    return pytest.param(source, options, id=f"{name}-{scheme}", marks=marks)


@pytest.mark.parametrize(
    ("source", "options"),
    [
        quantized("Qwen3", "W8A8", None, "cpu a2 310p", quick="cpu", quantization="w8a8"),
        quantized("Qwen3-MoE", "W8A8", "families/moe-w8a8", "cpu 310p"),
        quantized("DeepSeek-V3", "W4A8", "families/deepseek-w4a8", "cpu a2"),
        quantized("Qwen3-MoE", "W4A16", "formats/gptq-desc-act-moe", "cpu a2", rare="cpu a2"),
    ],
)
def test_a_quantized_model_takes_updates_in_its_own_format(source, options, tiny, tmp_path):
    old = checkpoint(source) if source else tiny("qwen3")
    (new := Copy(old, tmp_path)).change_tensors(turn_outputs_around)
    with engine(str(new), **OPTIONS, **options) as llm:
        expected = numbers(rollout(llm))
    with engine(old, **OPTIONS, **options) as llm:
        fresh, layers = numbers(rollout(llm)), packed_layers(llm)
        reload(llm, weights_path=str(new))
        assert numbers(rollout(llm)) == expected != fresh

        llm.sleep(2)
        llm.wake_up()
        assert worker_of(llm).has_incomplete_weight_update()
        llm.collective_rpc("receive", args=(tensors_of(old), 5))
        assert not worker_of(llm).has_incomplete_weight_update()
        assert numbers(rollout(llm)) == fresh

        tensors = tensors_of(new.folder)
        some = [pair for pair in tensors.items() if "layers.1.self_attn.o_proj" not in pair[0]]
        with pytest.raises((ValueError, LaunchError), match=r"lack.* \S*1.self_attn.o_proj"):
            reload(llm, weights_iterator=some)
        assert worker_of(llm).has_incomplete_weight_update()
        reload(llm, weights_iterator=iter(tensors.items()))
        assert numbers(rollout(llm)) == expected

        for round_ in tensors, tensors_of(old):  # with no step between them
            llm.collective_rpc("receive", args=(round_, 50))
        assert numbers(rollout(llm)) == fresh
        llm.collective_rpc(
            "receive", args=({n: t for n, t in tensors.items() if ".0.self_attn.q_" in n}, 50)
        )
        llm.reset_prefix_cache()
        assert "are incomplete" in failure_of(llm, PROMPTS[0])  # it was fused with others
        assert worker_of(llm).has_incomplete_weight_update()
        llm.collective_rpc("receive", args=(tensors, 50))
        assert numbers(rollout(llm)) == expected
        assert not worker_of(llm).has_incomplete_weight_update()
        assert all(packed is layers[name] for name, packed in packed_layers(llm).items())


NORM, PROJECTION = "model.norm.weight", "model.layers.1.self_attn.k_proj.weight"


@covers("Qwen3", "sleep", "weight update", "LoRA", on="cpu a2", quick="cpu")
class TestMistakes:
    @pytest.fixture(scope="class")
    def llm(self, tiny):
        with engine(tiny("qwen3"), **OPTIONS, enable_lora=True) as llm:
            yield llm

    @pytest.mark.parametrize(
        ("change", "words"),
        [
            (lambda t: t.pop(PROJECTION), f"lack {PROJECTION}"),
            (lambda t: t.update({PROJECTION: t[PROJECTION].repeat(2, 1)}), r"needs \[256, 128\]"),
            (lambda t: t.update({PROJECTION: t[PROJECTION].char()}), "is not quantized"),
            (lambda t: t.update({"model.other.weight": t[NORM].clone()}), "model.other.weight"),
        ],
        ids=["missing", "oversized", "integers", "unknown"],
    )
    def test_a_wrong_checkpoint_changes_nothing(self, llm, tiny, tmp_path, change, words):
        before, wrong = numbers(rollout(llm)), Copy(tiny("qwen3"), tmp_path)
        wrong.change_tensors(lambda tensors: (turn_outputs_around(tensors), change(tensors)))
        with pytest.raises(ValueError, match=words):
            reload(llm, weights_path=str(wrong))
        assert not worker_of(llm).has_incomplete_weight_update()
        assert numbers(rollout(llm)) == before

    def test_a_fault_in_an_iterator_leaves_the_weights_incomplete(self, llm, tiny):
        tensors, load = tensors_of(tiny("qwen3")), runner_of(llm).model.load_weights
        with pytest.raises(ValueError, match=PROJECTION):
            load(iter([(NORM, tensors[NORM]), (PROJECTION, tensors[NORM])]))
        assert worker_of(llm).has_incomplete_weight_update()
        load(iter(tensors.items()))
        assert not worker_of(llm).has_incomplete_weight_update()

    def test_a_folder_without_weights_is_named(self, llm, tmp_path):
        with pytest.raises(ValueError, match=f"Cannot read weights from {tmp_path}"):
            reload(llm, weights_path=str(tmp_path))
        reload(llm)  # from where the engine started

    def test_a_sleeping_engine_says_so_and_keeps_its_adapters(self, llm, tiny, tmp_path):
        adapter = make_adapter(tmp_path / "a", base_model(tiny("qwen3")), 8).request
        before = numbers(rollout(llm, lora_request=adapter))
        llm.sleep(2)
        with pytest.raises(ValueError, match="The engine is asleep"):
            rollout(llm)
        with pytest.raises(ValueError, match="The weights are asleep"):
            reload(llm)
        llm.wake_up()
        reload(llm)
        assert numbers(rollout(llm, lora_request=adapter)) == before != numbers(rollout(llm))


def test_a_paused_engine_says_so_without_sleep_mode(tiny):
    with engine(tiny("qwen3"), **OPTIONS | {"enable_sleep_mode": False}) as llm:
        llm.sleep()
        with pytest.raises(ValueError, match="The engine is asleep"):
            rollout(llm)
        llm.enqueue([{"prompt_token_ids": PROMPTS[0]}], greedy(3), use_tqdm=False)
        with pytest.raises(ValueError, match="The engine is asleep"):
            rollout(llm)
        llm.wake_up()
        (queued,) = llm.wait_for_completion(use_tqdm=False)
        assert len(queued.outputs[0].token_ids) == 3


@covers("Llama", "sleep", on="cpu a2", rare="a2")
def test_sleep_gives_the_memory_back():
    with engine(SMOLLM, **OPTIONS) as llm:
        weights, first = sum(p.nbytes for p in runner_of(llm).model.parameters()), rollout(llm)
        for level in 1, 2:
            awake = memory_in_use()
            llm.sleep(level)
            assert awake - memory_in_use() > 0.95 * weights
            llm.wake_up()
            if level == 2:
                reload(llm)
            assert numbers(rollout(llm)) == numbers(first)


@covers("Llama", "sleep", "weight update", on="cpu", rare="cpu")
def test_the_example_learns(request, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["rollout.py", "--rounds", "2", "--model", downloaded(SMOLLM)])
    runpy.run_path(request.config.rootpath / "examples/rollout.py", run_name="__main__")
    rounds = re.findall(r"reward (\S+), .* by (\S+)", capsys.readouterr().out)
    assert len(rounds) == 2 and float(rounds[1][0]) > float(rounds[0][0])
    assert all(float(gap) < 1e-3 for _, gap in rounds)
