"""Tensor, pipeline, data and expert parallelism, and the options that change what they send."""

from functools import partial

import pytest

from benchmarks.ranks import Ask
from tests.engines import (
    ON_CPU,
    assert_as_near_as,
    assert_matches_transformers,
    greedy,
    random_prompts,
)
from tests.families.cases import DTYPE, runs
from tests.families.layouts import (
    assert_alike,
    assert_answers_as_one_rank,
    case,
    collectives_of,
    serve,
    shape_of,
)
from tests.families.mla_models import save_latent
from tests.families.pangu import pangu_logits, save_pangu
from tests.quantized import assert_matches_reference, checkpoint

DEEPSEEK = "DeepSeek-V3"
FLASHCOMM, REPLICATED = {"enable_flashcomm1": True}, {"enable_shared_expert_dp": True}
VARIABLE = "VLLM_ASCEND_ENABLE_FLASHCOMM1"
BESIDE = {"multistream_overlap_shared_expert": True}


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        case("Qwen3", "tp2 pp2", on="cpu a2 310p", quick="cpu"),
        case("Qwen3", "tp4 eager", on="cpu"),  # more ranks than KV heads
        case(DEEPSEEK, "tp2 dp2 ep", on="cpu a2", quick="cpu a2"),
        case(DEEPSEEK, "dp2 pp2 eager", on="a3", rare="a3"),
        case("Qwen3-MoE", "tp2 dp2 ep", on="310p", rare="310p"),
        case("Qwen3-MoE", "dp3 ep eager", on="cpu"),  # 16 experts in 18 slots
        case("Qwen2-MoE", "dp2 ep", on="cpu"),
        case("Qwen3-Next", "tp2 pp2 ep", on="cpu"),
        case("Qwen3-Next", "dp4 ep", on="a2"),  # one expert on each rank
        case("Mamba-2", "tp2", on="cpu"),
    ],
)
def test_a_layout_answers_as_one_rank(models, name, layout):
    assert_answers_as_one_rank(models(name), serve(models(name), layout), layout)


@runs("cpu")
def test_dense_dp_ranks_serve_apart(models):
    run = serve(models("Qwen3"), "dp2")
    assert_answers_as_one_rank(models("Qwen3"), run, "dp2")
    first, second = (sum(count for *_, count in rank["steps"]) for rank in run.ranks)
    assert 0 < second < first


@pytest.mark.parametrize(
    ("name", "layout", "method", "keys"),
    [
        case(DEEPSEEK, "tp2 dp2 ep", "all_to_all", {}, on="cpu"),
        case(DEEPSEEK, "tp2 dp2 ep flashcomm", "all_gather", FLASHCOMM, on="cpu"),
        case(DEEPSEEK, "tp2 pp2 ep both", "all_to_all", FLASHCOMM | REPLICATED, on="cpu"),
        case("GLM-4.5", "tp2 dp2 ep eager replicated", "all_gather", REPLICATED, on="cpu"),
        case("GLM-4.5", "tp2 flashcomm", "all_gather", FLASHCOMM | REPLICATED, on="cpu"),
        case(DEEPSEEK, "tp2 ep beside", "all_gather", BESIDE, on="a3"),
        case(DEEPSEEK, "tp2 ep replicated", "all_to_all", BESIDE | REPLICATED, on="a3"),
        case(DEEPSEEK, "tp2 dp2 ep mc2", "mc2", BESIDE, on="a3", quick="a3"),
        case(DEEPSEEK, "tp2 ep added", "mc2", REPLICATED, on="a3", rare="a3"),
        case(DEEPSEEK, "tp2 ep all", "mc2", BESIDE | REPLICATED | FLASHCOMM, on="a3"),
    ],
)
def test_each_method_and_option_gives_the_same_sum(models, name, layout, method, keys):
    run = serve(models(name), layout, keys | {"moe_comm_method": method})
    assert_answers_as_one_rank(models(name), run, layout)
    is_whole = shape_of(run, "shared_experts.down_proj.weight")[1] == 64
    assert is_whole == (keys.items() >= REPLICATED.items())
    if ON_CPU:
        return
    assert run.ranks[0]["shared_experts_ran_beside"] == (keys.items() >= BESIDE.items())
    calls, steps = collectives_of(run), sum(count for *_, count in run.ranks[0]["steps"])
    assert bool(calls["mc2_dispatch"]) == (method == "mc2")
    assert bool(calls["all_to_all"]) == (method != "all_gather")  # it serves beyond MC2's capacity
    # One for the embedding. Else one after each block, and none after experts that are complete.
    blocks = 0 if "enable_flashcomm1" in keys else 4 if is_whole and method != "all_gather" else 6
    assert calls["all_reduce"] == steps * (1 + blocks)


@pytest.mark.parametrize(
    ("name", "layout", "more"),
    [
        case(DEEPSEEK, "dp4 ep", {}, on="cpu"),
        case(
            *(DEEPSEEK, "dp2 ep compiled"),
            {"moe_comm_method": "mc2", "torchair_graph_config": {"enabled": True}} | BESIDE,
            features=["compiled"],
            on="a3",
        ),
    ],
)
def test_dp_ranks_divide_the_head_o_proj_and_the_mlp(models, name, layout, more):
    keys = {"lmhead_tensor_parallel_size": 2, "oproj_tensor_parallel_size": 2} | more
    run = serve(models(name), layout, keys, {"VLLM_ASCEND_ENABLE_MLP_OPTIMIZE": "1"})
    assert_answers_as_one_rank(models(name), run, layout)
    assert shape_of(run, "lm_head.weight") == [512 // 2, 128]
    assert shape_of(run, "o_proj.weight") == [128, 256 // 2]
    assert shape_of(run, "mlp.down_proj.weight") == [128, 192 // len(run.ranks)]


@pytest.mark.parametrize(
    ("name", "layout", "folder", "keys"),
    [
        case("Qwen3", "tp2 static", "w8a8", {}, features=["W8A8"], on="cpu 310p"),
        case("Qwen3", "tp2 pp2 c8", "c8", {}, on="cpu a2"),
        case("Qwen3", "tp2 groups", "w4a8-group", {}, on="cpu"),
        case("Qwen3", "tp2 pp2 biases", "norm-bias", {}, on="cpu"),
        case(DEEPSEEK, "tp2 ep", "families/deepseek-w4a8", FLASHCOMM, on="cpu"),
        case(
            *(DEEPSEEK, "dp2 ep", "families/deepseek-w4a8"),
            {"moe_comm_method": "mc2", "oproj_tensor_parallel_size": 2},
            on="a3",
        ),
        case("Qwen3-MoE", "tp2 dp2", "families/moe-w8a8", {}, on="cpu"),
    ],
)
def test_quantized_layers_are_divided(name, layout, folder, keys):
    """A rank rounds its own part of a row, by a scale of its own, so the judge is in 16 bits."""
    run = serve(checkpoint(folder), layout, keys)
    assert_matches_reference(folder, "bfloat16" if ON_CPU else DTYPE, run.outputs)


@runs("cpu a2")
def test_flashcomm_scatters_a_long_step_of_a_dense_model():
    prompts = random_prompts([250, 250, 250, 251])
    waves = [[Ask(prompt, greedy(2, logprobs=5)) for prompt in prompts]]
    sizes = {"max_num_seqs": 4, "max_num_batched_tokens": 1024}
    run, plain = (
        serve(checkpoint("w8a8-dynamic"), "tp2 eager", None, {VARIABLE: value}, waves, **sizes)
        for value in "10"
    )
    assert_alike(run.outputs, plain.outputs, 0)  # two ranks make the same sums either way
    if not ON_CPU:  # in one step of two, and what is gathered has been rounded to 8 bits
        sent = run.ranks[0]["bytes_sent"]
        assert collectives_of(run)["reduce_scatter"] == 4
        assert sent["all_gather"] < 0.7 * sent["reduce_scatter"]


@runs("a2")
@pytest.mark.parametrize("is_compiled", [False, pytest.param(True, marks=pytest.mark.rare)])
def test_flashcomm_fuses_a_matmul_with_its_reduce_scatter(tmp_path, is_compiled):
    """In a dense layer and one with experts, whose matmuls are just deep enough."""
    sizes = {"num_attention_heads": 4, "num_key_value_heads": 4, "intermediate_size": 512}
    model = save_latent(DEEPSEEK, tmp_path, first_k_dense_replace=1, **sizes)
    keys = FLASHCOMM | {"torchair_graph_config": {"enabled": is_compiled}}
    run = serve(model, "tp2 ep", keys)
    assert_answers_as_one_rank(model, run, "tp2 ep")
    calls, steps = collectives_of(run), sum(count for *_, count in run.ranks[0]["steps"])
    assert calls["matmul_reduce_scatter"] == 3 * steps
    assert calls["reduce_scatter"] == 2 * steps  # of the routed and the shared experts


@pytest.mark.parametrize(
    ("name", "layout", "keys"),
    [
        case(DEEPSEEK, "dp2 pp2 ep", {}, on="cpu"),
        case("DeepSeek-V2", "tp2 ep", FLASHCOMM, on="cpu a2"),
        case(DEEPSEEK, "dp2 ep", BESIDE, on="a3"),
    ],
)
def test_halves_of_a_prefill_overlap(models, name, layout, keys):
    def wave(seed, *lengths_by_rank):
        return [
            Ask(prompt, greedy(2, logprobs=5), rank)
            for rank, lengths in enumerate(lengths_by_rank[: 1 + ("dp2" in layout)])
            for prompt in random_prompts(lengths, 2 * seed + rank)
        ]

    waves = [wave(0, [140, 60, 65], [130, 131]), wave(1, [250, 20], [130, 131])]
    sizes = {"max_num_batched_tokens": 300, "variables": {"VLLM_ASCEND_ENABLE_DBO": "1"}}
    run = serve(models(name), layout, keys, waves=waves, **sizes)
    assert_matches_transformers(models(name), DTYPE, run.outputs)
    # In the second wave one rank has no cut near its middle, which stops all.
    assert {rank["overlapped_steps"] for rank in run.ranks} == {1}


@pytest.mark.parametrize(("name", "layout"), [case("Pangu Pro MoE", "dp2 ep", on="cpu")])
def test_a_divided_o_proj_adds_its_bias_once(name, layout, tmp_path):
    keys = {"finegrained_tp_config": {"oproj_tensor_parallel_size": 2}}
    run = serve(save_pangu(tmp_path), layout, keys, trust_remote_code=True)
    assert shape_of(run, "o_proj.bias")
    assert_as_near_as(partial(pangu_logits, tmp_path), DTYPE, run.outputs)


@runs("cpu")
def test_deepseek_scales_its_experts_once_in_float16(models):
    """There it scales all else down instead, against overflow."""
    keys = FLASHCOMM | {"moe_comm_method": "all_to_all"}
    run = serve(models(DEEPSEEK), "tp2 ep eager", keys, dtype="float16")
    assert_matches_transformers(models(DEEPSEEK), "float16", run.outputs)


@runs("a3")
def test_memory_is_measured_through_mc2_and_with_even_loads(models, tmp_path):
    keys = {"moe_comm_method": "mc2", "expert_map_record_path": str(tmp_path / "map.json")}
    waves = [("collective_rpc", {"method": "determine_available_memory"})]
    run = serve(models("Qwen3-MoE"), "dp2 ep eager", keys, waves=waves)
    assert collectives_of(run)["mc2_dispatch"] and collectives_of(run)["all_to_all"]
    loads = {load for rank in run.ranks for layer in rank["loads"] for load in layer}
    assert loads == {2 * 100 * 4 // 16}
