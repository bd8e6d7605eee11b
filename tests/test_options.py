"""vllm-ascend's keys, variables and flags, as its users spell them. No engine starts."""

import json
import random
import re
from functools import partial, reduce
from operator import attrgetter
from pathlib import Path

import pytest
from vllm.ray.ray_env import get_env_vars_to_copy

from tests import options_page
from tests.engines import config_only, configure
from tests.lines import configure_server
from vllm_cann import LaunchError
from vllm_cann.config import DRY_RUN, Settings, catalog, ignored, kv_transfer, scheduler
from vllm_cann.config.ascend import AscendOptions
from vllm_cann.config.env import DEVICES
from vllm_cann.config.kv_transfer import ExtraOptions, TransferOptions, TransferVariables
from vllm_cann.config.options import OptionSource
from vllm_cann.config.parallel import ParallelOptions
from vllm_cann.config.scheduler import SchedulingKeys
from vllm_cann.hardware import CHIPS

TRANSFER = {"kv_connector": "CannConnector", "kv_role": "kv_consumer"}
ALSO_IGNORED = " The closest known option is {}, which this plugin also ignores."


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return config_only(tmp_path_factory.mktemp("model"), "qwen3_moe", moe_intermediate_size=64)


@pytest.fixture
def serve(model, monkeypatch):
    return partial(configure_server, model, monkeypatch=monkeypatch)


@pytest.fixture
def said(log, caplog):
    """The plugin's warnings, and vLLM's about variables."""

    def said():
        records = [r for r in caplog.records if r.levelname == "WARNING"]
        return [r.getMessage() for r in records if r.name == "vllm.cann" or "Unknown" in r.msg]

    return said


def nested(path, value):
    return reduce(lambda inner, key: {key: inner}, reversed(path.split(".")), value)


def keys(given, flag="--additional-config"):
    return f"{flag} '{json.dumps(given)}'"


def spelt(name, value):
    """As a part of a command line."""
    return f"{name}={value}" if name.isupper() else keys(nested(name, value))


def source(name, value):
    return (
        OptionSource({}, {name: str(value)})
        if name.isupper()
        else OptionSource(nested(name, value), {})
    )


def test_the_reference_is_current():
    assert options_page.PAGE.read_text() == options_page.page(), "run: python -m tests.options_page"
    assert {*DEVICES} == {"cpu", "npu", *(f"sim-{name}" for name in CHIPS)}


# A group, its field, a value that is not the default, and the other spellings.
SPELLINGS = [
    (AscendOptions, "weight_nz_mode", 2, "VLLM_ASCEND_ENABLE_NZ"),
    (AscendOptions, "weight_nz_mode", False, "VLLM_ASCEND_ENABLE_NZ enable_weight_nz_layout"),
    (AscendOptions, "enable_cpu_binding", True, ""),
    (AscendOptions, "enable_mlapo", False, "VLLM_ASCEND_ENABLE_MLAPO"),
    (AscendOptions, "refresh", True, ""),
    (AscendOptions, "enable_npugraph_ex", True, "ascend_compilation_config.enable_npugraph_ex"),
    (AscendOptions, "torchair_graph_config.enabled", True, ""),
    (AscendOptions, "torchair_graph_config.graph_batch_sizes", (4, 28), ""),
    (AscendOptions, "torchair_graph_config.graph_batch_sizes_init", True, ""),
    (AscendOptions, "torchair_graph_config.use_cached_graph", True, ""),
    (AscendOptions, "torchair_graph_config.use_cached_kv_cache_bytes", True, ""),
    (
        *(ParallelOptions, "finegrained_tp_config.lmhead_tensor_parallel_size", 16),
        "lmhead_tensor_parallel_size lmhead_tp_size",
    ),
    (
        *(ParallelOptions, "finegrained_tp_config.oproj_tensor_parallel_size", 8),
        "oproj_tensor_parallel_size",
    ),
    (ParallelOptions, "eplb_config.dynamic_eplb", True, "dynamic_eplb DYNAMIC_EPLB"),
    (ParallelOptions, "eplb_config.expert_map_path", Path("a.json"), "expert_map_path"),
    (ParallelOptions, "eplb_config.expert_map_record_path", Path("b"), "expert_map_record_path"),
    (ParallelOptions, "eplb_config.num_redundant_experts", 16, "init_redundancy_expert"),
    (
        *(ParallelOptions, "eplb_config.expert_heat_collection_interval", 400),
        "num_iterations_eplb_update",
    ),
    (ParallelOptions, "eplb_config.algorithm_execution_interval", 30, "num_wait_worker_iterations"),
    (ParallelOptions, "enable_shared_expert_dp", True, ""),
    (
        *(ParallelOptions, "multistream_overlap_shared_expert", True),
        "torchair_graph_config.enable_multistream_moe "
        "torchair_graph_config.enable_multistream_shared_expert",
    ),
    (
        *(ParallelOptions, "enable_flashcomm1", True),
        "VLLM_ASCEND_ENABLE_FLASHCOMM1 VLLM_ASCEND_ENABLE_FLASHCOMM",
    ),
    (ParallelOptions, "enable_dbo", True, "VLLM_ASCEND_ENABLE_DBO"),
    (SchedulingKeys, "ascend_scheduler_config.enabled", True, ""),
    (SchedulingKeys, "ascend_scheduler_config.enable_chunked_prefill", True, ""),
    (SchedulingKeys, "ascend_scheduler_config.chunked_prefill_enabled", True, ""),
]
# The same, for fields whose own name is no key.
ONLY_SPELLINGS = [
    (AscendOptions, "torchair.cache_home", Path("/cache"), "TORCHAIR_CACHE_HOME"),
    (ParallelOptions, "mlp_over_all_ranks", True, "VLLM_ASCEND_ENABLE_MLP_OPTIMIZE"),
    (ParallelOptions, "wants_a_recording", True, "EXPERT_MAP_RECORD"),
    (
        *(SchedulingKeys, "returns_preempted", True),
        "recompute_scheduler_enable scheduler_config.recompute_scheduler_enable",
    ),
    (
        *(SchedulingKeys, "balances_dp", True),
        "scheduler_config.enable_balance_scheduling enable_balance_scheduling "
        "VLLM_ASCEND_BALANCE_SCHEDULING",
    ),
    (TransferVariables, "rank_table", Path("t.json"), "DISAGGREGATED_PREFILL_RANK_TABLE_PATH"),
    (TransferVariables, "host", "192.0.2.1", "VLLM_ASCEND_LLMDD_RPC_IP"),
    (TransferVariables, "port", 6000, "VLLM_ASCEND_LLMDD_RPC_PORT VLLM_LLMDD_RPC_PORT"),
    (TransferVariables, "is_external", True, "VLLM_ASCEND_EXTERNAL_DP_LB_ENABLED"),
    (
        *(TransferVariables, "lease_seconds", 250),
        "VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT VLLM_NIXL_ABORT_REQUEST_TIMEOUT "
        "VLLM_ASCEND_KVCACHE_DELAY_FREE_TIMEOUT VLLM_LLMDD_ABORT_REQUEST_TIMEOUT",
    ),
]


@pytest.mark.parametrize(
    ("group", "field", "value", "names"),
    [(*row[:3], f"{row[1]} {row[3]}") for row in SPELLINGS] + ONLY_SPELLINGS,
    ids=[row[1] for row in SPELLINGS + ONLY_SPELLINGS],
)
def test_each_spelling_sets_its_option_in_each_loose_form(group, field, value, names):
    forms = [list(map(str, value))] if isinstance(value, tuple) else [str(value), f" {value} "]
    if isinstance(value, int):
        forms += value, int(value), str(int(value)), json.dumps(value)
    assert attrgetter(field)(group.read(OptionSource({}, {}))) != value
    for name in names.split():
        assert name in (*catalog.KEYS, *catalog.VARIABLES)
        for form in forms:
            assert attrgetter(field)(group.read(source(name, form))) == value, (name, form)


def test_the_newer_spelling_wins_and_a_different_loser_is_named(serve, said):
    given = {"weight_nz_mode": 2, "enable_weight_nz_layout": True, "dynamic_eplb": False}
    given |= {"recompute_scheduler_enable": 0} | nested(
        "scheduler_config.recompute_scheduler_enable", "true"
    )
    line = f"VLLM_ASCEND_ENABLE_NZ=2 DYNAMIC_EPLB=0 {keys(given)}"
    config = serve(f"{line} {keys(TRANSFER, '--kv-transfer-config')}")
    assert (
        AscendOptions.of(config).weight_nz_mode == 2
        and TransferOptions.of(config).returns_preempted
    )
    assert [line.replace(" has no effect on cpu.", ":").split(" ", 1)[1] for line in said()] == [
        "enable_weight_nz_layout: weight_nz_mode is also set, and takes precedence.",
        (
            "recompute_scheduler_enable: scheduler_config.recompute_scheduler_enable is also set, "
            "and takes precedence."
        ),
        "weight_nz_mode: It is for Ascend chips.",
    ]


def test_the_oldest_key_for_the_head_gives_way_to_tp(serve, said):
    config = serve(f"-tp 2 {keys({'lmhead_tp_size': 8})}")
    assert not ParallelOptions.of(config).finegrained_tp_config.sizes
    (warning,) = said()
    assert (
        warning.startswith("lmhead_tp_size has no effect") and "TP ranks already shard" in warning
    )


IGNORED_KEYS = """
finegrained_tp_config.embedding_tensor_parallel_size
finegrained_tp_config.olora_tensor_parallel_size eplb_config.eplb_policy_type eplb_policy_type
eplb_config.eplb_heat_collection_stage eplb_config.load_collection_phase enable_kv_nz
torchair_graph_config.enable_kv_nz profiling_chunk_config scheduler_config.profiling_chunk_config
scheduler_config.short_request_first_config scheduler_config.batch_job_sched_config
scheduler_config.dyntra_lb_config short_request_first_config
ascend_compilation_config.fuse_norm_quant ascend_compilation_config.fuse_qknorm_rope
ascend_compilation_config.fuse_muls_add ascend_compilation_config.enable_static_kernel
ascend_fusion_config pa_shape_list enable_fused_mc2 mega_moe_max_tokens rl_config
enable_prefill_mc2 enable_mc2_hierarchy_comm kv_cache_dtype xlite_graph_config dump_config
torchair_graph_config.enable_multistream_mla torchair_graph_config.enable_super_kernel
dump_config_path msmonitor_use_daemon enable_dsa_cp
c8_enable_reshape_optim enable_transpose_kv_cache_by_block enable_reduce_sample mix_placement
rejection_sampler_config dynamic_spec_config multistream_dsv4_dsa_overlap
finegrained_tp_config.shared_expert_tensor_parallel_size mc2_comm_alg eplb_config.stair_config
finegrained_tp_config.qkv_iproj_tensor_parallel_size enable_force_eplb force_eplb_peak_to_mean
finegrained_tp_config.gproj_tensor_parallel_size quantized_all_reduce_config combine_quant_mode
enable_kvpp expert_offload_config engram_config shared_engram enable_pcp_o_proj_weight_sharding
enable_pcp_embedding_lmhead_weight_sharding sfa_dcp_force_tmajor_restore fp8_mode
mlapo_keep_prefill_weights gdn_internal_prefill_checkpoints multistream_engram_overlap
ascend_compilation_config.enable_super_kernel ascend_warmup_config npu_op_timeout_seconds
scheduler_config.decoder_append_prefill_enable runtime_config runtime_config_path
runtime_config_hot_reload runtime_report_dir runtime_dump_dir kv_pool_range_debug
torch_npu_profiler_with_stack ascend_log_path megamoe_shared_expert_fusion enable_sparse_li_c4
enable_sparse_sfa_turboquant sparse_kv_offload_config
"""
IGNORED_VARIABLES = """
VLLM_ASCEND_ENABLE_TOPK_OPTIMIZE VLLM_ASCEND_ENABLE_DENSE_OPTIMIZE
VLLM_ASCEND_ENABLE_FUSED_MC2 HCCL_SO_PATH
COMPILE_CUSTOM_KERNELS VLLM_VERSION VLLM_ASCEND_ENABLE_BATCH_MEMCPY
VLLM_ASCEND_FUSION_OP_TRANSPOSE_KV_CACHE_BY_BLOCK
"""


def test_each_ignored_name_gets_one_warning_with_a_reason(serve, said):
    given = {}
    for path in IGNORED_KEYS.split():
        group, _, key = path.rpartition(".")
        (given.setdefault(group, {}) if group else given)[key] = {"enabled": True, "ratio": 1}
    variables = " ".join(f"{name}=1" for name in IGNORED_VARIABLES.split())
    serve(f"{variables} {keys(given)} --fail-on-environ-validation")
    pattern = r"(?:--additional-config )?(\S+) has no effect on cpu\. (?!Did you|The closest)\w.*"
    named = [re.fullmatch(pattern, line)[1] for line in said()]
    assert sorted(named) == sorted((IGNORED_KEYS + IGNORED_VARIABLES).split())


def test_what_the_newer_mooncake_connectors_add_is_named(serve, said):
    extra = ["use_layerwise", "kv_lease_duration", "pull_transfer_mode", "transfer_max_workers"]
    extra += "qos_priority", "transfer_backend", "memfabric_transfer_protocol"
    extra += ["local_decode_benchmark"]
    given = TRANSFER | {"kv_connector": "MooncakeD2RHConnectorV1"}
    given |= {"kv_connector_extra_config": dict.fromkeys(extra, 1) | {"transport": "tcp"}}
    serve(keys(given, "--kv-transfer-config"))
    *of_keys, of_name = said()
    pattern = r".*\.(\w+) has no effect on cpu\. (?!Did you|The closest)\w.*"
    assert [re.fullmatch(pattern, line)[1] for line in of_keys] == extra
    assert of_name.endswith("It runs as MooncakeConnectorV1.")


def test_vllm_ascends_moe_back_end_is_named(serve, said):
    serve("--moe-backend deep_gemm_mega_moe")
    assert said() == ["--kernel-config moe_backend has no effect on cpu."]


def test_honoured_variables_get_no_warning(serve, said):
    line = "VLLM_ASCEND_ENABLE_FLASHCOMM1=1 VLLM_ASCEND_ENABLE_DBO=0 VLLM_LLMDD_RPC_PORT=6000"
    serve(f"{line} VLLM_ASCEND_EXTERNAL_DP_LB_ENABLED=1 -tp 2 --fail-on-environ-validation")
    assert said() == []


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("VLLM_ASCEND_ENABLE_FLASHCOM1", " Did you mean VLLM_ASCEND_ENABLE_FLASHCOMM1?"),
        ("VLLM_ASCNED_ENABLE_NZ", " Did you mean VLLM_ASCEND_ENABLE_NZ?"),
        ("VLLM_CANN_DEVISE", " Did you mean VLLM_CANN_DEVICE?"),
        ("VLLM_ASCEND_ENABLE_MLAP", " Did you mean VLLM_ASCEND_ENABLE_MLAPO?"),
        ("VLLM_ASCEND_SOMETHING_ELSE", ""),
        ("enable_cpu_bindng", " Did you mean enable_cpu_binding?"),
        ("torchair_config", " Did you mean torchair_graph_config?"),
        ("torchair_graph_config.enable", " Did you mean enabled?"),
        ("eplb_config.dynamic_epbl", " Did you mean dynamic_eplb?"),
        ("scheduler_config.recompute_scheduler", " Did you mean recompute_scheduler_enable?"),
        ("use_cached_graph", " Did you mean torchair_graph_config.use_cached_graph?"),
        ("num_redundant_expert", " Did you mean eplb_config.num_redundant_experts?"),
        ("eplb_config.enable_dbo", " Did you mean enable_dbo, at the top level?"),
        ("pa_shape_lis", ALSO_IGNORED.format("pa_shape_list")),
        ("mlp_over_all_ranks", ""),
    ],
)
def test_a_typo_gets_the_nearest_name(serve, said, name, hint):
    serve(spelt(name, 1))
    (warning,) = said()
    assert warning.endswith(f"{name} has no effect on cpu.{hint}")


def test_a_dotted_key_is_not_taken_for_a_nested_one(serve, said):
    assert not ParallelOptions.of(serve(keys({"eplb_config.gate_eplb": 1}))).eplb_config.gate_eplb
    assert "one object inside another" in said()[0]


def test_only_the_launcher_of_several_servers_warns(serve, said):
    line = f"VLLM_VERSION=1 VLLM_ASCEND_ENABLE_NZZ=1 {keys({'enable_mlapo': 1, 'enable_dbo': 1})}"
    for rank in -1, 0, 1:  # as `vllm serve --api-server-count 2` does
        config = serve(line, _api_process_count=2, _api_process_rank=rank)
        config.__post_init__()  # as its engine does
    assert len(said()) == len({*said()}) == 4


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("VLLM_ASCEND_ENABLE_DB0=1 --fail-on-environ-validation", "mean VLLM_ASCEND_ENABLE_DBO"),
        ("VLLM_ASCEND_ENABLE_NZ=3", "VLLM_ASCEND_ENABLE_NZ cannot be '3'"),
        (spelt("enable_cpu_binding", "often"), "enable_cpu_binding cannot be 'often'"),
        (spelt("torchair_graph_config", True), "torchair_graph_config cannot be True"),
        (spelt("torchair_graph_config.mode", "max_autotune"), r"Did you mean max-autotune\?"),
        (spelt("torchair_graph_config.use_cached_graph", 1), 'needs "enabled": true'),
        (spelt("expert_map_path", "a\0b"), "expert_map_path cannot be .* No file can have"),
        (spelt("dump_config", "x" * 2**16), "may have 65536 characters and 16 levels"),
        (keys({"backend": "sparse_hccl"}, "--weight-transfer-config"), "config is not supported"),
        (spelt("a." * 16 + "a", 1), "16 levels"),
    ],
    ids=lambda text: text[:60],
)
def test_a_mistake_is_refused_by_name(serve, line, words):
    with pytest.raises(LaunchError, match=words):
        serve(line)


@pytest.mark.parametrize("line", ["--task embed", "--swap-space 4", "--rope-scaling {}"])
def test_a_flag_that_vllm_has_removed_gets_vllms_error(serve, capsys, line):
    with pytest.raises(SystemExit):
        serve(line)
    assert f"unrecognized arguments: {line.split()[0]}" in capsys.readouterr().err


def test_a_transfer_config_may_quote_numbers_and_its_typos_are_named(serve, said):
    given = {"kv_port": "30000"}
    given |= {"kv_connector_extra_config": {"decode": {"tp_size": "1", "dp_sise": 1}}}
    config = serve(keys(TRANSFER | given, "--kv-transfer-config"))
    assert TransferOptions.of(config).port == 30000
    (misspelt,) = said()
    assert misspelt.endswith("mean dp_size?")


def test_each_change_to_vllms_settings_is_logged(serve, log, caplog):
    caplog.set_level("INFO", "vllm.cann")
    serve(f"-tp 2 --enable-expert-parallel --enable-eplb {keys(TRANSFER, '--kv-transfer-config')}")
    (line,) = (line for line in log().splitlines() if "changed these settings" in line)
    assert "parallel_config.enable_eplb=False (was True)" in line
    assert "kv_transfer_config.kv_load_failure_policy=recompute (was fail)" in line
    assert "compilation_config.cudagraph_mode=FULL_DECODE_ONLY (was unset)" in line
    assert "tensor_parallel_size" not in line


def test_engines_that_ray_places_get_the_variables_but_not_a_nodes_own(serve):
    """This only configures. Ray is not started."""
    line = "VLLM_RAY_EXTRA_ENV_VARS_TO_COPY=MINE HCCL_BUFFSIZE=512 DYNAMIC_EPLB=0 HCCL_IF_IP=::1"
    serve(f"{line} -dp 2 --data-parallel-backend ray --data-parallel-address 127.0.0.1")
    copied = get_env_vars_to_copy()
    assert copied >= {"MINE", "HCCL_BUFFSIZE", "DYNAMIC_EPLB"} and "HCCL_IF_IP" not in copied


def test_a_dry_run_needs_no_network_and_makes_no_folder(serve, tmp_path):
    store = {"kv_connector": "ExampleConnector", "kv_role": "kv_both"}
    store |= {"kv_connector_extra_config": {"shared_storage_path": str(tmp_path / "store")}}
    line = f"{DRY_RUN}=1 -dp 2 --enable-expert-parallel --data-parallel-address node0.invalid"
    serve(
        f"{line} {spelt('expert_map_record_path', '/no/a')} {keys(store, '--kv-transfer-config')}"
    )
    assert not (tmp_path / "store").exists()


def random_text(rng):
    words = "true", "0", "1", "-1", "2", "1.5", "nan", "1e9", "auto", "9" * 30, "x" * 300, "٣", "²"
    return rng.choice(["", "", " ", ","]).join(rng.choices((*words, "", "/"), k=rng.randint(1, 2)))


def random_json(rng, depth=2):
    numbers = True, False, 0, 1, 2, -1, 64, 2**31, 10**30, 0.5, float("inf"), float("nan")
    makers = [lambda: rng.choice((*numbers, None, "\0", "\ud800")), lambda: random_text(rng)] * 2
    if depth:
        makers.append(lambda: [random_json(rng, depth - 1) for _ in range(rng.randrange(3))])
        makers.append(lambda: {rng.choice(["enabled", "", "a.b"]): random_json(rng, depth - 1)})
    return rng.choice(makers)()


def test_any_value_anywhere_is_read_or_refused_by_name(model, monkeypatch):
    rng, refused = random.Random(0), 0
    config = configure(model, kv_transfer_config=TRANSFER)
    limits, extra = vars(config.scheduler_config).copy(), [o.path for o in ExtraOptions.options()]
    paths = [*catalog.KEYS, *ignored.KEYS]
    names = [*paths, *sorted({path.partition(".")[0] for path in paths} - {*paths})]
    names += *extra, "prefill", *catalog.VARIABLES, *ignored.VARIABLES
    for name in names * 12:
        vars(config.scheduler_config).update(limits)
        given = nested(name, value := random_json(rng))
        if name.startswith("ascend_scheduler_config."):  # or vLLM's fields would not be read
            given["ascend_scheduler_config"].setdefault("enabled", True)
        is_extra = name in (*extra, "prefill")
        config.additional_config = {} if is_extra or name.isupper() else given
        config.kv_transfer_config.kv_connector_extra_config = given if is_extra else {}
        with monkeypatch.context() as patch:
            if name.isupper():
                patch.setenv(name, value := random_text(rng))
            try:
                Settings.from_environment(), AscendOptions.of(config), ParallelOptions.of(config)
                scheduler.apply_defaults(config)
                [*catalog.names_without_effect(config), *kv_transfer.options_without_effect(config)]
            except LaunchError as error:
                assert name.rpartition(".")[2] in str(error) and len(str(error)) < 999, value
                refused += 1
    assert len(names) * 2 < refused < len(names) * 10
