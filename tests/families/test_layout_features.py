"""What one rank can do, on several: balancing, LoRA, updates, sleep, pictures and pooling."""

import json
import multiprocessing
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModel
from vllm import PoolingParams, SamplingParams
from vllm.sampling_params import StructuredOutputsParams
from vllm.utils.network_utils import get_open_port

from benchmarks.ranks import Ask, in_a_fork
from tests.engines import (
    ON_CPU,
    assert_matches_transformers,
    engine,
    generate,
    greedy,
    random_prompts,
    save_tiny,
    tokens_of,
    true_logits,
)
from tests.families import lora_adapters
from tests.families.cases import DTYPE, runs
from tests.families.layouts import (
    FLOAT32_TOLERANCE,
    assert_alike,
    assert_answers_as_one_rank,
    case,
    options_of,
    serve,
    waves_for,
)
from tests.families.moe_models import save_moe
from tests.families.test_pooling import as_ids, assert_near, unit
from tests.families.test_vision import qwen_prompts
from tests.families.vision_models import assert_sees_as_transformers, byte_tokenizer
from tests.quantized import assert_matches_reference, checkpoint
from vllm_cann.eplb.expert_map import read_recording

SOON = {"expert_heat_collection_interval": 8, "algorithm_execution_interval": 1}


def repeated(times):
    """One token, so that few experts have all the load. Ranks take turns."""
    asks = ([Ask([7] * 20, greedy(4, logprobs=5), at % 2)] for at in range(times))
    return {"waves": [*asks], "enable_prefix_caching": False}


@pytest.mark.parametrize(
    ("name", "layout"), [case("DeepSeek-V3", "dp2 pp2 ep", on="cpu", quick="cpu")]
)
def test_experts_move_while_serving_and_the_recording_is_a_map(models, name, layout, tmp_path):
    record = tmp_path / "experts.json"
    keys = SOON | {"num_redundant_experts": 2, "expert_map_record_path": str(record)}
    keys = {"eplb_config": keys | {"gate_eplb": True}}
    run = serve(models(name), layout, keys, {"DYNAMIC_EPLB": "True"}, **repeated(3))
    assert any(rank["moves"] for rank in run.ranks)
    assert_alike(run.outputs[:1], run.outputs[-1:], FLOAT32_TOLERANCE)
    assert_matches_transformers(models(name), DTYPE, run.outputs)

    recording = read_recording(record)
    assert (recording.loads.sum(1) == 4 * 23).all()  # the first request's tokens, and no padding
    held = [
        [layer for stage in run.ranks[2 * dp :][:2] for layer in stage["held"]] for dp in (0, 1)
    ]
    assert np.array_equal(np.swapaxes(held, 0, 1), recording.after)

    static = serve(models(name), "tp2 ep", {"expert_map_path": str(record)})
    assert [rank["held"] for rank in static.ranks] == held
    assert_answers_as_one_rank(models(name), static, "tp2 ep")


@runs("cpu a2")
def test_static_mode_reads_the_placement_file_and_moves_nothing(models, tmp_path):
    keys = SOON | {"num_redundant_experts": 2, "expert_placement_path": str(tmp_path / "plan.json")}
    dynamic, static = (
        serve(
            models("Qwen3-MoE"),
            "dp2 ep eager",
            {"eplb_config": keys | {"mode": mode}},
            enable_eplb=True,
            **repeated(3),
        )
        for mode in ("dynamic", "static")
    )
    assert any(rank["moves"] for rank in dynamic.ranks)
    assert not any(rank["moves"] for rank in static.ranks)
    assert [rank["held"] for rank in static.ranks] == [rank["held"] for rank in dynamic.ranks]
    assert_matches_transformers(models("Qwen3-MoE"), DTYPE, static.outputs)


@runs("cpu a3 310p", rare="a3")
def test_scales_move_with_their_weights(simulator):
    folder, keys = "families/moe-w8a8", {"eplb_config": SOON | {"dynamic_eplb": True}}
    keys["init_redundancy_expert"] = 2
    keys |= {"moe_comm_method": "mc2"} if simulator and simulator.chip.mc2 else {}
    # Four steps on one repeated token are too few for a mean, so a varied prompt follows the moves.
    options = repeated(3)
    options["waves"].append(
        [Ask(random_prompts([60])[0], greedy(4, logprobs=5, prompt_logprobs=5))]
    )
    run = serve(checkpoint(folder), "dp2 ep", keys, **options)
    assert any(rank["moves"] for rank in run.ranks)
    assert_matches_reference(folder, "bfloat16" if ON_CPU else DTYPE, run.outputs)
    assert_alike(run.outputs[:1], run.outputs[2:3], FLOAT32_TOLERANCE if ON_CPU else 0.02)


@runs("cpu")
def test_a_map_may_hold_an_expert_twice_on_one_rank(models, tmp_path):
    experts = [[15, 15, *range(7)], [*range(14, 6, -1), 3]]
    devices = [{"device_id": at, "device_expert": ids} for at, ids in enumerate(experts)]
    layers = [{"layer_id": at, "device_count": 2, "device_list": devices} for at in range(2)]
    (path := tmp_path / "map.json").write_text(
        json.dumps({"moe_layer_count": 2, "layer_list": layers})
    )
    run = serve(models("Qwen3-MoE"), "dp2 ep eager", {"expert_map_path": str(path)})
    assert [rank["held"][0] for rank in run.ranks] == experts
    assert_answers_as_one_rank(models("Qwen3-MoE"), run, "eager")


@pytest.mark.parametrize(
    ("name", "layout", "more"),
    [
        case("Qwen3", "tp2 pp2", ["embed_tokens"], features=["LoRA"], on="cpu"),
        case("Qwen3-MoE", "tp4", ["experts", "lm_head"], features=["LoRA"], on="cpu"),
        case("Qwen3-MoE", "tp2 ep", ["experts"], features=["LoRA"], on="cpu a3"),
        case("Qwen3-MoE", "dp2 ep", [], features=["LoRA"], on="cpu a2"),
    ],
)
def test_each_rank_takes_its_part_of_an_adapter(models, name, layout, more, tmp_path):
    base = lora_adapters.base_model(models(name))
    adapter = lora_adapters.make_adapter(
        tmp_path / "adapter", base, 8, (*lora_adapters.PROJECTIONS, *more)
    )
    chosen = [adapter, None, adapter]
    asks = zip(random_prompts([30, 5, 110]), chosen, strict=True)
    waves = [[Ask(prompt, greedy(4, logprobs=5), 0, one and one.request) for prompt, one in asks]]
    options = {"enable_lora": True, "max_lora_rank": 8, "enable_lora_embedding_modules": True}
    run = serve(models(name), layout, waves=waves, **options)

    def judge(adapter, dtype):
        return lora_adapters.merged(base, adapter, dtype)

    lora_adapters.assert_each_matches(judge, DTYPE, run.outputs, chosen)


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        case("Qwen3-MoE", "tp2 pp2", features=["sleep", "weight update"], on="cpu"),
        case("Qwen3-MoE", "tp2 dp2 ep", features=["sleep", "weight update"], on="cpu"),
        case("Qwen3-MoE", "dp2 ep", features=["sleep", "weight update"], on="a2"),
    ],
)
def test_ranks_sleep_and_wake_with_new_weights(models, name, layout, tmp_path):
    new = save_moe(name, tmp_path, seed=1)
    first, second = waves_for(layout)
    reload = {"method": "reload_weights", "kwargs": {"weights_path": new}}
    waves = [first, ("sleep", {"level": 2}), ("wake_up", {}), ("collective_rpc", reload), second]
    keys = {"init_redundancy_expert": 4} if "ep" in layout else {}
    run = serve(models(name), layout, keys, waves=waves, enable_sleep_mode=True)
    assert_matches_transformers(models(name), DTYPE, run.outputs[:1])
    assert_matches_transformers(new, DTYPE, run.outputs[1:])


@pytest.mark.parametrize(("name", "layout"), [case("Qwen2.5-VL", "tp2 pp2", on="cpu")])
def test_only_the_first_stage_sees_pictures(qwen_vl, name, layout):
    waves = [[Ask(prompt, greedy(4, logprobs=5)) for prompt in qwen_prompts()]]
    options = {"skip_tokenizer_init": False, "limit_mm_per_prompt": {"image": 2, "video": 0}}
    run = serve(qwen_vl, layout, waves=waves, **options)
    assert_sees_as_transformers(qwen_vl, DTYPE, qwen_prompts(), run.outputs)


@pytest.mark.parametrize(("name", "layout"), [case("Qwen3 embeddings", "tp2 pp2", on="cpu")])
def test_only_the_last_stage_pools(models, name, layout):
    prompts, model = random_prompts([130, 1, 45]), models("Qwen3")
    waves = [[Ask(prompt, PoolingParams(task="embed")) for prompt in prompts]]
    run = serve(model, layout, waves=waves, runner="pooling", compilation_config={})
    vectors = [output.outputs.data for output in run.outputs]
    assert_near(
        vectors, AutoModel, model, as_ids(prompts), lambda o: unit(o.last_hidden_state[0, -1])
    )


@runs("cpu")
@pytest.mark.parametrize("is_async", [True, False])
def test_a_pipeline_survives_preemption_and_early_ends(tmp_path, is_async):
    """Requests leave while their tokens are on the way back, and others take their rows."""
    model, prompts = save_tiny("qwen2", tmp_path), random_prompts([40, 44, 47, 9, 30, 46])
    counts = 30, 1, 28, 2, 25, 20
    waves = [[Ask(p, greedy(n, logprobs=2)) for p, n in zip(prompts, counts, strict=True)]]
    scarce = {"max_model_len": 80, "num_gpu_blocks_override": 10, "async_scheduling": is_async}
    run = serve(model, "pp2", waves=waves, **scarce)
    assert_matches_transformers(model, DTYPE, run.outputs)
    assert run.preemptions


@runs("cpu")
def test_grammars_and_random_draws_hold_across_ranks(tmp_path):
    """Sampling waits for a grammar while the rank takes idle steps, and TP ranks draw alike."""
    model = save_moe("Qwen3-MoE", tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    digits = StructuredOutputsParams(regex="[0-9]{6}")
    guided = SamplingParams(temperature=0, max_tokens=6, structured_outputs=digits)
    free = SamplingParams(max_tokens=8, logprobs=2, ignore_eos=True)
    prompt = [*range(10, 30)]
    waves = [[Ask(prompt, guided, 0)], [Ask(prompt, free, rank) for rank in (0, 1)]]
    run = serve(model, "tp2 pp2 dp2 ep", waves=waves, skip_tokenizer_init=False)
    text, first, second = (output.outputs[0] for output in run.outputs)
    allowed = byte_tokenizer().encode("0123456789", add_special_tokens=False)
    logits = true_logits(model, [*prompt, *text.token_ids])[-7:-1, allowed]
    assert [allowed[at] for at in logits.argmax(1)] == [*text.token_ids]
    assert first.token_ids != second.token_ids
    assert_matches_transformers(model, DTYPE, run.outputs[1:])


@runs("cpu")
def test_an_adapter_that_is_wrong_for_the_first_stage_fails_its_request(models, tmp_path):
    name = "model.layers.0.self_attn.o_proj"
    factors = {
        f"{name}.lora_A.weight": torch.ones(8, 9),
        f"{name}.lora_B.weight": torch.ones(128, 8),
    }
    wrong, prompt = lora_adapters.write(tmp_path / "wrong", factors), [5, 6, 7]
    waves = [[Ask(prompt, greedy(3), None, wrong)]]
    with pytest.raises(RuntimeError, match=rf"VLLMValidationError: .*{name} has factors of \[8, 9"):
        serve(models("Qwen3"), "pp2 eager", waves=waves, enable_lora=True)


@runs("cpu")
@pytest.mark.parametrize("layout", ["tp2 pp2 ep eager", "dp2 ep eager"])
def test_a_refused_update_changes_no_rank_and_the_engine_serves_on(models, layout, tmp_path):
    model, weights = models("Qwen3-MoE"), Path(save_moe("Qwen3-MoE", tmp_path, seed=1))
    tensors = load_file(weights / "model.safetensors")
    del tensors["model.layers.0.mlp.experts.3.down_proj.weight"]  # which one rank holds
    save_file(tensors, weights / "model.safetensors")
    reload = {"method": "reload_weights", "kwargs": {"weights_path": str(weights)}}
    run = serve(model, layout, waves=[("collective_rpc", reload), waves_for(layout)[1]])
    assert "w2 of expert 3" in run.outputs[0]
    assert_matches_transformers(model, DTYPE, run.outputs[1:])


def _trainer(model, rank, port, results):
    """As a trainer runs vLLM: in each of its own processes, whose random state differs."""
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 4, "MASTER_PORT": port}
    os.environ.update({name: str(n) for name, n in place.items()}, MASTER_ADDR="127.0.0.1")
    options = options_of("tp2 dp2 ep eager") | {"kv_cache_memory_bytes": 2**25, "dtype": DTYPE}
    with engine(model, distributed_executor_backend="external_launcher", seed=0, **options) as llm:
        torch.manual_seed(rank)
        params = SamplingParams(max_tokens=5, logprobs=2, ignore_eos=True)
        results.put((rank, generate(llm, random_prompts([9, 20][: 1 + rank // 2]), params)))


def _trainers(model):
    context = multiprocessing.get_context("fork")
    results, port = context.Queue(), get_open_port()
    for rank in range(4):
        context.Process(target=_trainer, args=(model, rank, port, results)).start()
    return dict(results.get(timeout=120) for _ in range(4))


@runs("cpu")
def test_an_external_launcher_may_give_dp_ranks_unequal_prompts(models):
    outputs = in_a_fork(_trainers, models("Qwen3-MoE"))
    assert [tokens_of(outputs[rank]) for rank in (0, 2)] == [tokens_of(outputs[r]) for r in (1, 3)]
    assert_matches_transformers(models("Qwen3-MoE"), DTYPE, outputs[0] + outputs[2])
