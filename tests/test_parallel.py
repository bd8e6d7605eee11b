"""The rules for many ranks, at sizes that no test can start, and the launches that are refused."""

import json
from dataclasses import replace

import numpy as np
import pytest
from vllm.config import CUDAGraphMode

from tests.engines import config_only, configure
from tests.families.layouts import save_model
from vllm_cann import LaunchError
from vllm_cann.config import hccl, tuning
from vllm_cann.config.parallel import ParallelOptions
from vllm_cann.distributed.dbo import ubatch_split_point
from vllm_cann.eplb.expert_map import default_placement
from vllm_cann.hardware import CHIPS
from vllm_cann.model_runner.capture_sizes import (
    BatchExecutionDescriptor,
    CaptureSizes,
    stream_budget,
)
from vllm_cann.moe.comm_method import MoECommMethod, MoECommSelector
from vllm_cann.moe.placement import slot_table
from vllm_cann.platform.ascend import AscendPlatform

A2, A3, P310 = (CHIPS[name] for name in ("a2", "a3", "310p"))
GATHER, EXCHANGE, MC2 = MoECommMethod
DEEPSEEK_ON_64 = MoECommSelector(
    A3, 64, tensor_ranks=4, slots=4, hidden_size=7168, largest_graph=250, buffer_bytes=2**32
)
EP = {"data_parallel_size": 2, "enable_expert_parallel": True}


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    return save_model("DeepSeek-V3", tmp_path_factory.mktemp("deepseek"))


@pytest.mark.parametrize(
    ("changes", "tokens", "method"),
    [
        ({}, 1, MC2),
        ({}, 252, MC2),  # the largest graph, rounded up to the TP size
        ({}, 253, EXCHANGE),
        ({"largest_graph": 4096}, 2048, MC2),
        ({"largest_graph": 4096}, 2049, EXCHANGE),
        ({"expert_ranks": 320, "tensor_ranks": 1, "slots": 1}, 250, MC2),
        ({"expert_ranks": 2, "slots": 128}, 8, MC2),
        ({"buffer_bytes": 200 * 2**20}, 104, MC2),  # 26 tokens a rank, of 7.5 MiB each
        ({"buffer_bytes": 200 * 2**20}, 105, EXCHANGE),
        ({"hidden_size": 512}, 8, EXCHANGE),
        ({"expert_ranks": 1}, 8, GATHER),
        ({"expert_ranks": 1}, 8192, GATHER),
        ({"needs_every_token": True}, 8, GATHER),
        ({"needs_every_token": True}, 8192, GATHER),
        ({"chip": A2, "expert_ranks": 16, "slots": 24}, 252, MC2),
        ({"chip": A2, "expert_ranks": 16, "slots": 25}, 8, GATHER),
        ({"chip": A2, "expert_ranks": 8}, 8, GATHER),
        ({"chip": A2, "expert_ranks": 24}, 8, GATHER),
        ({"chip": A2, "expert_ranks": 320, "slots": 1}, 8, GATHER),
        ({"chip": A2}, 253, GATHER),
        ({"chip": A2, "largest_graph": 4096}, 1025, GATHER),
        ({"chip": P310}, 8, GATHER),
        ({"chip": None}, 8, GATHER),
        ({"chip": None, "forced": EXCHANGE}, 8, EXCHANGE),
        ({"forced": GATHER}, 8, GATHER),
        ({"forced": MC2, "hidden_size": 128}, 252, MC2),
        ({"forced": MC2}, 253, EXCHANGE),
    ],
    ids=str,
)
def test_the_method_follows_chip_ranks_and_tokens(changes, tokens, method):
    assert replace(DEEPSEEK_ON_64, **changes).method(tokens) is method


@pytest.mark.parametrize(
    ("lengths", "cut"),
    [
        ([128, 128], 1),
        ([127, 128], None),
        ([4000], None),
        ([1] * 512, None),
        ([400, 600], 1),
        ([399, 601], None),
        ([100, 100, 290, 30, 480], 3),
        ([1] * 300 + [300], 300),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_batch_is_cut_only_near_its_middle(lengths, cut):
    assert ubatch_split_point(np.cumsum([0, *lengths])) == cut


def test_tokens_take_the_copies_of_an_expert_in_turn():
    placement = default_placement(256, 320, 64)
    placement[-3:] = 9
    *replica_indices, padding = slot_table(placement)
    assert (placement.ravel()[np.array(replica_indices)] == np.arange(256)).all()
    assert np.unique(np.array(replica_indices)[:, 9], return_counts=True)[1].tolist() == [12] * 5
    assert (padding == 320).all()


@pytest.mark.parametrize(
    ("options", "variables", "expected"),
    [
        ({"lmhead_tp_size": 2}, {}, {"finegrained_tp_config.lmhead_tensor_parallel_size": 2}),
        ({"lmhead_tp_size": -1, "oproj_tensor_parallel_size": None}, {}, {}),
        (
            {"init_redundancy_expert": 2, "eplb_config": {"num_redundant_experts": 4}},
            {},
            {"eplb_config.num_redundant_experts": 4},
        ),
        (
            {"num_iterations_eplb_update": 400, "num_wait_worker_iterations": 30},
            {"DYNAMIC_EPLB": "TRUE"},
            {
                "eplb_config.dynamic_eplb": True,
                "eplb_config.expert_heat_collection_interval": 400,
                "eplb_config.algorithm_execution_interval": 30,
            },
        ),
        ({"dynamic_eplb": False}, {"DYNAMIC_EPLB": "1"}, {}),
        ({}, {"VLLM_ASCEND_ENABLE_FLASHCOMM": "1"}, {"enable_flashcomm1": True}),
        (
            {"torchair_graph_config": {"enable_multistream_moe": True}},
            {},
            {"multistream_overlap_shared_expert": True},
        ),
    ],
)
def test_each_spelling_sets_its_option(deepseek, options, variables, expected):
    config = configure(deepseek, **EP, additional_config=options)
    assert changed(ParallelOptions.of(config, variables)) == expected


def changed(options):
    groups = options.model_dump(exclude_defaults=True).items()
    flat = {
        f"{name}.{key}" if key else name: value
        for name, group in groups
        for key, value in (group.items() if isinstance(group, dict) else [("", group)])
    }
    return {name: value for name, value in flat.items() if value != -1}


def test_the_switches_of_vllm_become_ours(deepseek):
    theirs = {"enable_eplb": True, "eplb_config": {"step_interval": 70, "num_redundant_experts": 4}}
    config = configure(deepseek, **EP, **theirs, enable_dbo=True)
    assert not (config.parallel_config.enable_eplb or config.parallel_config.enable_dbo)
    assert changed(ParallelOptions.of(config)) == {
        "enable_dbo": True,
        "eplb_config.dynamic_eplb": True,
        "eplb_config.num_redundant_experts": 4,
        "eplb_config.expert_heat_collection_interval": 70,
    }


def test_the_defaults_of_enable_eplb_give_way_to_older_keys(deepseek):
    keys = {"init_redundancy_expert": 4, "num_iterations_eplb_update": 70}
    config = configure(deepseek, **EP, enable_eplb=True, additional_config=keys)
    options = ParallelOptions.of(config).eplb_config
    assert (options.num_redundant_experts, options.expert_heat_collection_interval) == (4, 70)


@pytest.mark.parametrize(
    ("options", "keys", "words"),
    [
        (EP, {"moe_comm_method": "alltoall"}, "moe_comm_method cannot be 'alltoall'.*all_to_all"),
        (EP, {"init_redundancy_expert": -2}, "init_redundancy_expert cannot be -2"),
        (EP, {"init_redundancy_expert": 3}, "3 redundant"),
        (EP, {"eplb_config": "on"}, "eplb_config cannot be 'on'"),
        (EP, {"expert_map_path": "/no/map.json"}, "/no/map.json"),
        (EP, {"expert_map_record_path": "/no/map.json"}, "/no/map.json cannot be written"),
        (EP, {"lmhead_tensor_parallel_size": 4}, "must divide --data-parallel-size 2"),
        ({"data_parallel_size": 3}, {"oproj_tensor_parallel_size": 3}, "the layer's width, 256"),
        (
            EP | {"tensor_parallel_size": 2},
            {"lmhead_tensor_parallel_size": 2},
            "--tensor-parallel-size divides",
        ),
        (
            EP | {"enable_lora": True},
            {"lmhead_tensor_parallel_size": 2},
            "--enable-lora does not work with finegrained",
        ),
        ({"tensor_parallel_size": 2, "pipeline_parallel_size": 4}, {}, "3 layers"),
        ({"data_parallel_size": 3}, {}, "experts of width 64"),
        ({"load_format": "bigtensorloader"}, {}, "a loader of vllm-ascend's"),
    ],
    ids=str,
)
def test_a_layout_is_refused_before_a_rank_starts(deepseek, options, keys, words):
    with pytest.raises(LaunchError, match=words):
        configure(deepseek, **options, additional_config=keys)


@pytest.mark.parametrize(
    ("ranks", "keys", "words"),
    [
        (8, {}, ""),
        (4, {"moe_comm_method": "all_to_all", "dynamic_eplb": True}, ""),
        (8, {"finegrained_tp_config": {"mlp_tensor_parallel_size": 8}}, ""),
        (
            8,
            {"moe_comm_method": "all_to_all"},
            "moe_comm_method all_to_all needs an all-to-all of 8",
        ),
        (8, {"dynamic_eplb": True}, "Moving experts"),
        (8, {"oproj_tensor_parallel_size": 8}, "oproj_tensor_parallel_size needs"),
    ],
    ids=str,
)
def test_the_310p_has_all_to_all_for_four_ranks(deepseek, ranks, keys, words):
    config = configure(deepseek, **EP | {"data_parallel_size": ranks}, additional_config=keys)
    found = " ".join(hccl.problems(config, P310))
    assert words in found if words else not found
    assert not [*hccl.problems(config, A2)]


def test_a_310p_s_groups_stay_on_one_host(deepseek, tiny):
    def problems(model, **sizes):
        config = configure(model, **sizes)
        config.parallel_config.nnodes = 2
        config.parallel_config.data_parallel_size_local = 1
        assert not [*hccl.problems(config, A2), *hccl.remarks(config, A2)]
        return " ".join(hccl.problems(config, P310))

    assert "only within one host" in problems(tiny("qwen3"), tensor_parallel_size=2)
    assert "only within one host" in problems(deepseek, **EP)
    assert not problems(tiny("qwen3"), data_parallel_size=2)  # its ranks serve apart


def test_doubtful_uses_of_hccl_get_a_remark(deepseek, monkeypatch):
    config = configure(deepseek, **EP, pipeline_parallel_size=2, enable_dbo=True)
    assert not [*hccl.remarks(config, A2)]
    monkeypatch.setenv("HCCL_OP_EXPANSION_MODE", "AIV")
    (on_a2,), (on_310p,) = (hccl.remarks(config, chip) for chip in (A2, P310))
    assert "at the same time" in on_a2 and "send and receive" in on_310p


def test_forced_mc2_needs_a_documented_group_size(deepseek):
    config = configure(deepseek, **EP)
    config.additional_config = {"moe_comm_method": "mc2"}
    assert not tuning.turn_off_unusable(config, A3)
    ((_, remark),) = tuning.turn_off_unusable(config, A2)
    assert "needs 16, 32, 64, 128 or 256 ranks" in remark


@pytest.mark.parametrize(
    ("options", "keys", "words"),
    [
        (EP, {"moe_comm_method": "mc2"}, "The cpu has no MC2"),
        ({}, {"moe_comm_method": "all_to_all"}, "It needs --enable-expert-parallel"),
        (EP | {"enable_lora": True}, {"dynamic_eplb": True}, "It does not work with --enable-lora"),
        (EP | {"enable_lora": True}, {"enable_dbo": True}, "It does not work with --enable-lora"),
    ],
    ids=str,
)
def test_a_speed_up_that_cannot_run_is_turned_off(deepseek, log, options, keys, words):
    config = configure(deepseek, **options, additional_config=keys)
    assert f"{next(iter(keys))} has no effect on cpu. {words}" in log()
    assert not changed(ParallelOptions.of(config))


def test_a_bad_map_names_its_layer_and_device(deepseek, tmp_path):
    def layer(number, last):
        ids = [*range(8)], [*range(8, 15), last]
        devices = [{"device_id": at, "device_expert": own} for at, own in enumerate(ids)]
        return {"layer_id": number, "device_count": 2, "device_list": devices}

    path = tmp_path / "map.json"
    path.write_text(json.dumps({"moe_layer_count": 2, "layer_list": [layer(0, 15), layer(1, 16)]}))
    with pytest.raises(LaunchError, match=r"layer 1.*device 1.*16"):
        configure(deepseek, **EP, additional_config={"expert_map_path": str(path)})


def test_flashcomm_is_turned_off_for_other_kinds_of_layer(tiny, log, monkeypatch):
    monkeypatch.setenv("VLLM_ASCEND_ENABLE_FLASHCOMM1", "1")
    config = configure(tiny("gemma2"), tensor_parallel_size=2)
    assert "but not Gemma2ForCausalLM" in log()
    assert not ParallelOptions.of(config).enable_flashcomm1


def test_an_option_that_the_layout_cannot_use_is_named(deepseek, log, monkeypatch):
    monkeypatch.setenv("EXPERT_MAP_RECORD", "true")
    switches = "flashcomm1", "dbo", "shared_expert_dp"
    keys = {f"enable_{name}": True for name in switches} | {"init_redundancy_expert": 2}
    keys |= {"multistream_overlap_shared_expert": True, "eplb_config": {"eplb_policy_type": 2}}
    flags = {"enable_expert_parallel": True, "dbo_prefill_token_threshold": 9}
    configure(deepseek, **flags, additional_config=keys | {"enable_db": 1})
    for name in (
        *("FlashComm1", "Dual-batch overlap", "enable_shared_expert_dp", "EXPERT_MAP_RECORD"),
        *("multistream_overlap_shared_expert", "eplb_config.eplb_policy_type", "DYNAMIC_EPLB)"),
        *("--enable-expert-parallel", "--dbo-prefill-token-threshold"),
    ):
        assert f"{name} has no effect" in log()
    assert "Did you mean enable_dbo?" in log()


def test_a_layout_that_uses_its_options_gets_no_warning(deepseek, log):
    keys = {"enable_flashcomm1": True, "enable_dbo": True, "enable_shared_expert_dp": True}
    configure(deepseek, **EP, tensor_parallel_size=2, additional_config=keys)
    assert "has no effect" not in log()


def test_the_memory_check_counts_one_rank(tmp_path):
    huge = {"hidden_size": 32768, "intermediate_size": 131072, "num_hidden_layers": 400}
    model, sizes = config_only(tmp_path, "llama", **huge), []
    for options in {}, {"tensor_parallel_size": 2, "pipeline_parallel_size": 4}:
        with pytest.raises(LaunchError, match="GiB") as refusal:
            configure(model, **options)
        sizes.append(float(str(refusal.value).partition("take ")[2].split()[0]))
    assert sizes[0] / sizes[1] == pytest.approx(8, rel=1e-3)


def test_collectives_take_from_the_streams_for_graphs(deepseek, monkeypatch):
    config = configure(deepseek, **EP, tensor_parallel_size=2)
    assert [stream_budget(configure(deepseek), chip) for chip in (A2, P310)] == [1736, 744]
    assert stream_budget(config, A2) == 331
    monkeypatch.setenv("HCCL_OP_EXPANSION_MODE", "AIV")
    assert (stream_budget(config, A2), stream_budget(config, P310)) == (434, 132)


def test_the_graphs_of_a_deep_model_are_thinned_to_that_budget(deepseek):
    sizes = AscendPlatform.get_decode_cudagraph_capture_grid(256)
    wanted = CaptureSizes(
        *(
            [BatchExecutionDescriptor(CUDAGraphMode[m], n) for n in sizes]
            for m in ("FULL", "PIECEWISE")
        )
    )
    budget = stream_budget(configure(deepseek, **EP, tensor_parallel_size=2), A2)
    kept = wanted.within_budget(94, budget)  # Qwen3-235B's layers
    assert kept.streams(94) <= budget and kept.decode == wanted.decode
    assert [desc.tokens for desc in kept.mixed] == [1, 48, 256]
    paused = replace(
        wanted, moe_graph_breaks={size: 94 for size in sizes if size > 24}
    )  # beyond MC2
    kept = paused.within_budget(94, budget)
    assert kept.streams(94) <= budget < paused.streams(0) and kept.decode[-1].tokens == 256
    assert kept.decode[:5] == wanted.decode[:5]


def test_files_by_rank_are_refused_where_they_would_lose_experts(deepseek):
    with pytest.raises(LaunchError, match="do not say which experts they hold"):
        configure(deepseek, **EP, load_format="sharded_state")
