"""The launch lines of vllm-ascend's tutorials, on the chips that they name. Each is configured as a
dry run, since its other nodes do not exist, for a model that is only a config.json."""

import json
import re
from functools import cache

import pytest

from tests.engines import TINY, tiny_config
from tests.families.cases import runs
from tests.families.hybrid_models import HYBRIDS
from tests.families.latent_models import LATENT
from tests.families.moe_models import MOE
from tests.families.pangu import save_pangu
from tests.lines import configure_server
from vllm_cann import LaunchError
from vllm_cann.settings import DRY_RUN
from vllm_cann.settings.ascend import AscendOptions
from vllm_cann.settings.parallel import ParallelOptions
from vllm_cann.settings.transfer import TransferOptions
from vllm_cann.worker.graph_sizes import ascend_decode_sizes

WIDE = {"num_attention_heads": 16, "num_key_value_heads": 8, "max_position_embeddings": 163840}
MTP = {"num_nextn_predict_layers": 1}
DEEPSEEK = {"n_routed_experts": 256, "first_k_dense_replace": 1, "vocab_size": 2048} | MTP
MODELS = {
    "DeepSeek": (*LATENT["DeepSeek-V3"], DEEPSEEK | {"num_key_value_heads": 16}),
    "Qwen2": (*TINY["qwen2"], {"hidden_size": 1024}),
    "Qwen3": (*TINY["qwen3"], {}),
    "Qwen3-MoE": (*MOE["Qwen3-MoE"], {}),
    "Qwen3-Next": (*HYBRIDS["qwen3-next"], {}),
    "GLM": (*MOE["GLM-4.5"], MTP),
    "MiniMax": ("minimax_m2", MOE["Qwen3-MoE"][1], {"num_local_experts": 16}),
    "EAGLE-3": (*TINY["llama3"], {"num_hidden_layers": 1, "head_dim": 128}),
}


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory, qwen_vl):
    @cache
    def folder_of(name, scheme=None):
        folder = tmp_path_factory.mktemp("model")
        if name in ("Qwen-VL", "Pangu"):
            return qwen_vl if name == "Qwen-VL" else save_pangu(folder)
        model_type, tiny, more = MODELS[name]
        config = tiny_config(model_type, tiny | WIDE | more)
        architecture = type(config).__name__.replace("Config", "ForCausalLM")
        config.architectures = ["Eagle3" * (name == "EAGLE-3") + architecture]
        config.dtype = "bfloat16"
        config.save_pretrained(folder)
        if scheme:
            description = {"model.layers.0.self_attn.o_proj.weight": scheme}
            (folder / "quant_model_description.json").write_text(json.dumps(description))
        return str(folder)

    return folder_of


@pytest.fixture
def launch(folder_of, monkeypatch):
    def launch(model, line):
        monkeypatch.setenv(DRY_RUN, "1")
        if model in ("Qwen-VL", "Pangu"):  # these tiny ones have few positions
            monkeypatch.setenv("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "1")
        line = line.replace("DRAFT", folder_of("EAGLE-3")) + " --trust-remote-code"
        return configure_server(folder_of(*model.split()), line, monkeypatch)

    return launch


def flag(name, **keys):
    return f" --{name}-config '{json.dumps(keys)}'"


def drafts(method, count, **more):
    return flag("speculative", method=method, num_speculative_tokens=count, **more)


def limits(length, requests=None, tokens=None, share=None):
    flags = "max-model-len", "max-num-seqs", "max-num-batched-tokens", "gpu-memory-utilization"
    values = zip(flags, (length, requests, tokens, share), strict=True)
    return "".join(f" --{name} {value}" for name, value in values if value)


def mooncake(role, port, name="MooncakeConnectorV1", prefill=(2, 8), decode=(32, 1)):
    sides = {"prefill": prefill, "decode": decode}
    sizes = {side: {"dp_size": dp, "tp_size": tp} for side, (dp, tp) in sides.items()}
    keys = {"kv_role": f"kv_{role}", "kv_port": str(port), "kv_connector_extra_config": sizes}
    return flag("kv-transfer", kv_connector=name, **keys)


def datadist(role, size):
    keys = {"kv_connector": "LLMDataDistCMgrConnector", "kv_role": f"kv_{role}", "engine_id": "0"}
    keys |= {"kv_buffer_device": "npu", "kv_parallel_size": size, "kv_port": "20001"}
    module = "vllm_ascend.distributed.llmdatadist_c_mgr_connector"
    return flag("kv-transfer", **keys, kv_connector_module_path=module)


ALLOC = "PYTORCH_NPU_ALLOC_CONF=expandable_segments:True"
COMMON = f"{ALLOC} TASK_QUEUE_ENABLE=1 HCCL_OP_EXPANSION_MODE=AIV"
TABLE = "DISAGGREGATED_PREFILL_RANK_TABLE_PATH=ranktable.json VLLM_USE_V1=1"
SLIM, EP, EAGER = " --quantization ascend", " --enable-expert-parallel", " --enforce-eager"
NO_CACHE, HALF = " --no-enable-prefix-caching", " --dtype float16"
DECODE = flag("compilation", cudagraph_mode="FULL_DECODE_ONLY")
TWO_NODES = " -tp 4 -dp 4 --data-parallel-size-local 2 --data-parallel-address NODE0"
TWO_NODES += " --data-parallel-rpc-port 13389"
RANK = " --data-parallel-rank 1 --data-parallel-address MASTER --data-parallel-rpc-port 12321"
YARN = {"rope_type": "yarn", "rope_theta": 1000000, "factor": 4}
YARN = json.dumps({"rope_parameters": YARN | {"original_max_position_embeddings": 32768}})
PREFILL_FIRST = {"enabled": True, "enable_chunked_prefill": False}

R1 = SLIM + EP + limits(16384, 16, 4096, 0.92) + drafts("mtp", 3) + DECODE
R1_A2 = f"{ALLOC} HCCL_BUFFSIZE=200 VLLM_ASCEND_BALANCE_SCHEDULING=1 HCCL_INTRA_PCIE_ENABLE=1"
R1_A2 += " HCCL_INTRA_ROCE_ENABLE=0" + R1 + TWO_NODES
SPLIT = f"{COMMON} VLLM_USE_V1=1 HCCL_EXEC_TIMEOUT=204 HCCL_CONNECT_TIMEOUT=120 HCCL_BUFFSIZE=256"
SPLIT += " VLLM_RPC_TIMEOUT=3600000" + SLIM + EP + NO_CACHE + RANK
PREFILLER = SPLIT + " -dp 2 -tp 8" + EAGER + limits(65536, 8, 16384, 0.9)
DECODER = SPLIT + " -dp 32 -tp 1" + limits(65536, 28, 256, 0.92) + DECODE
DECODER += flag(
    "additional",
    recompute_scheduler_enable=True,
    multistream_overlap_shared_expert=True,
    finegrained_tp_config={"lmhead_tensor_parallel_size": 16},
)
DENSE = f"{COMMON} ASCEND_RT_VISIBLE_DEVICES=0,1,2,3{SLIM} -tp 4 --distributed-executor-backend mp"
DENSE += limits(5500, None, 40960, 0.9)
VISION = "PYTORCH_NPU_ALLOC_CONF=max_split_size_mb:256 --dtype bfloat16"
LARGE_EP = f"{TABLE} VLLM_ASCEND_EXTERNAL_DP_LB_ENABLED=1 HCCL_BUFFSIZE=1024{SLIM}{EP}"
LARGE_EP += drafts("deepseek_mtp", 1)
TORCHAIR = {"enabled": True, "enable_multistream_mla": True, "enable_multistream_moe": True}
TORCHAIR |= {"graph_batch_sizes": [28], "enable_super_kernel": True, "use_cached_graph": True}
OLD_KEYS = {"ascend_scheduler_config": {"enabled": False}, "enable_weight_nz_layout": True}
OLD_DECODER = LARGE_EP + " -tp 1" + limits(17000, 28, 256, 0.9) + datadist("consumer", "1")
OLD_DECODER += flag("additional", **OLD_KEYS, torchair_graph_config=TORCHAIR)
SMALL_EP = f"{TABLE} -tp 2{EP}{NO_CACHE}{limits(6144, None, 6144, 0.9)}" + flag(
    "additional",
    torchair_graph_config={"enabled": False, "enable_multistream_shared_expert": False},
    ascend_scheduler_config=PREFILL_FIRST,
)
OLD_SPLIT = "VLLM_USE_V1 kv_parallel_size kv_port"

# The chips, the model, the names that are warned about, and the line.
LAUNCHES = {
    "R1": ("a2", "DeepSeek W8A8", "VLLM_ASCEND_BALANCE_SCHEDULING", R1_A2),
    "R1, second node": (
        *("a2", "DeepSeek W8A8", "VLLM_ASCEND_BALANCE_SCHEDULING"),
        R1_A2 + " --headless --data-parallel-start-rank 2",
    ),
    "R1, one node": ("a3", "DeepSeek W8A8", "", COMMON + R1 + " -tp 4 -dp 4"),
    "Mooncake, prefill": (
        *("a3", "DeepSeek W8A8", "VLLM_USE_V1 VLLM_RPC_TIMEOUT recompute_scheduler_enable"),
        PREFILLER + drafts("mtp", 1) + mooncake("producer", 30000),
        flag("additional", recompute_scheduler_enable=True),
    ),
    "Mooncake, decode": (
        *("a3", "DeepSeek W8A8", "VLLM_USE_V1 VLLM_RPC_TIMEOUT"),
        DECODER + drafts("mtp", 1) + mooncake("consumer", 30200),
    ),
    "layerwise, prefill": (
        *("a3", "DeepSeek W8A8", "VLLM_USE_V1 VLLM_RPC_TIMEOUT"),
        PREFILLER + limits(40000) + drafts("deepseek_mtp", 1),
        mooncake("producer", 36000, "MooncakeLayerwiseConnector"),
        flag("additional", enable_shared_expert_dp=True),
    ),
    "layerwise, decode": (
        *("a3", "DeepSeek W8A8", "VLLM_USE_V1 VLLM_RPC_TIMEOUT"),
        DECODER + limits(40000, 40) + drafts("deepseek_mtp", 1),
        mooncake("consumer", 36200, "MooncakeLayerwiseConnector"),
    ),
    "Qwen3": ("a2 a3", "Qwen3 W8A8", "", DENSE + DECODE),
    "Qwen3, throughput": (
        *("a2 a3", "Qwen3 W8A8", "weight_prefetch_config pa_shape_list"),
        DENSE + NO_CACHE + " --block-size 128",
        flag(
            "compilation",
            cudagraph_mode="FULL_DECODE_ONLY",
            cudagraph_capture_sizes=[4, *range(40, 601, 20)],
        ),
        flag("additional", weight_prefetch_config={"enabled": True}, pa_shape_list=[32, 256]),
    ),
    "Qwen3, long": (
        *("a2 a3", "Qwen3 W8A8", ""),
        f"VLLM_ALLOW_LONG_MAX_MODEL_LEN=1 {DENSE}{DECODE}{limits(135000)} --hf-overrides '{YARN}'",
        drafts("eagle3", 3, model="DRAFT"),
    ),
    "Qwen3-MoE": (
        *("a2", "Qwen3-MoE W8A8", ""),
        f"{ALLOC} TASK_QUEUE_ENABLE=1 HCCL_BUFFSIZE=512{SLIM} -tp 8 -dp 1{EP}{DECODE}",
        f"{limits(131072, 32, 8096, 0.95)} --hf-overrides '{YARN}'",
    ),
    "Qwen3-MoE, Ray": (
        *("a2", "Qwen3-MoE", ""),
        f"--distributed-executor-backend ray -pp 2 -tp 8{EP}{limits(8192, 25)}",
    ),
    "vision": ("a2", "Qwen-VL", "", VISION + " --max_model_len 16384" + limits(None, None, 16384)),
    "vision, split": (
        *("a2", "Qwen-VL", ""),
        f"ASCEND_RT_VISIBLE_DEVICES=1 {VISION}{NO_CACHE}{limits(40000, None, 40000)}",
        mooncake("consumer", 30100, prefill=(1, 1), decode=(1, 1)),
    ),
    "GLM": (
        *("a3", "GLM W8A8"),
        "VLLM_ASCEND_BALANCE_SCHEDULING VLLM_ASCEND_ENABLE_TOPK_OPTIMIZE ascend_fusion_config",
        f"{ALLOC} HCCL_OP_EXPANSION_MODE=AIV HCCL_BUFFSIZE=512 VLLM_ASCEND_BALANCE_SCHEDULING=1",
        f" VLLM_ASCEND_ENABLE_TOPK_OPTIMIZE=1{SLIM} -dp 2 -tp 8{EP}{limits(133000, 16, 8192, 0.9)}",
        drafts("mtp", 3, enforce_eager=True),
        flag(
            "compilation",
            cudagraph_mode="FULL_DECODE_ONLY",
            cudagraph_capture_sizes=[2**n for n in range(10)],
        ),
        flag(
            "additional",
            enable_shared_expert_dp=True,
            ascend_fusion_config={"fusion_ops_gmmswigluquant": False},
        ),
    ),
    "MiniMax": (
        *("a3", "MiniMax W8A8", "VLLM_ASCEND_BALANCE_SCHEDULING enable_fused_mc2"),
        f"{COMMON} HCCL_BUFFSIZE=1024 VLLM_ASCEND_BALANCE_SCHEDULING=0{SLIM} -tp 4 -dp 4{EP}",
        limits(40690, 48, 16384, 0.85) + DECODE,
        flag("additional", enable_cpu_binding=True, enable_fused_mc2=True, weight_nz_mode=True),
        drafts("eagle3", 3, model="DRAFT", enforce_eager=True).replace("-config", "_config"),
    ),
    "hybrid": ("a2 a3", "Qwen3-Next", "", "-tp 4" + limits(32768, None, 4096, 0.8) + DECODE),
    "embeddings": ("a2 a3", "Qwen3", "", "--runner pooling" + limits(1024)),
    "embeddings, 310P": (
        *("310p", "Qwen3", "fuse_norm_quant", "--task embed" + limits(1024) + HALF),
        flag("compilation", cudagraph_capture_sizes=[1024, 512]),
        flag("additional", ascend_compilation_config={"fuse_norm_quant": False}),
    ),
    "310P": (
        *("310p", "Qwen2", "", "--tensor-parallel-size 2" + EAGER + HALF),
        flag("compilation", custom_ops=["none", "+rms_norm", "+rotary_embedding"]),
    ),
    "Pangu": ("a2", "Pangu", "", "-tp 4" + EP + EAGER),
    "Pangu, 310P": ("310p", "Pangu", "", "-tp 4" + EP + EAGER + HALF),
    "Pangu, torchair": (
        *("a2", "Pangu", "", "-tp 4" + EP + limits(1024)),
        flag(
            "additional",
            torchair_graph_config={"enabled": True},
            ascend_scheduler_config=PREFILL_FIRST | {"chunked_prefill_enabled": False},
        ),
    ),
    "torchair": (
        *("a2", "DeepSeek W8A8", "VLLM_USE_V1"),
        f"HCCL_BUFFSIZE=1024 VLLM_USE_V1=1{SLIM}{EP}{NO_CACHE}{TWO_NODES}",
        limits(32768, 16, 4096, 0.9),
        flag(
            "additional",
            ascend_scheduler_config={"enabled": True},
            torchair_graph_config={"enabled": True},
        ),
    ),
    "large EP, decode": (
        *("a3", "DeepSeek W8A8", f"{OLD_SPLIT} enable_multistream_mla enable_super_kernel"),
        OLD_DECODER + " -dp 64" + RANK,
    ),
    "large EP, prefill": (
        *("a3", "DeepSeek W8A8", f"{OLD_SPLIT} enable_prefill_optimizations"),
        LARGE_EP + " -dp 2 -tp 8" + RANK + EAGER + limits(17000, 4, 16384, 0.9),
        datadist("producer", "1"),
        flag(
            "additional",
            **OLD_KEYS,
            torchair_graph_config={"enabled": False},
            enable_prefill_optimizations=True,
        ),
    ),
    "1P2D, prefill": ("a2", "Qwen3-MoE", OLD_SPLIT, SMALL_EP + EAGER + datadist("producer", 1)),
    "1P2D, decode": ("a2", "Qwen3-MoE", OLD_SPLIT, SMALL_EP + datadist("consumer", 1)),
    "W4A8": ("a2", "Qwen3 W4A8_DYNAMIC", "", SLIM + " --tensor_parallel_size 2" + EAGER),
    "W4A8, experts": (
        *("a2", "DeepSeek W4A8_DYNAMIC", ""),
        SLIM + " -tp 2 -dp 2 --enable_expert_parallel" + limits(2048, 128) + EAGER,
    ),
}


def launched(launch, name):
    _, model, _, *parts = LAUNCHES[name]
    return launch(model, "".join(parts))


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=runs(on, on)) for name, (on, *_) in LAUNCHES.items()]
)
def test_a_launch_is_configured_with_one_warning_for_each_stale_name(launch, log, name):
    launched(launch, name)
    warned = re.findall(r"(\w+) has no effect", log())
    assert sorted(warned) == sorted(LAUNCHES[name][2].split())
    assert "Unknown vLLM environment" not in log() and "Did you mean" not in log()


@runs("a3", "a3")
def test_a_decoder_gets_its_port_head_groups_and_graph(launch):
    config = launched(launch, "Mooncake, decode")
    transfer = TransferOptions.of(config)
    assert (transfer.port, transfer.hands_back) == (30201, True)
    assert ParallelOptions.of(config).finegrained_tp_config.sizes == {"lmhead": 16}
    config = launched(launch, "large EP, decode")
    assert list(ascend_decode_sizes(config, AscendOptions.of(config).torchair)) == [28]


@runs("a3", "a3")
def test_a_server_with_its_dp_rank_in_variables_is_told_the_flags(launch):
    variables = "VLLM_DP_SIZE=64 VLLM_DP_RANK=1 VLLM_DP_RANK_LOCAL=1 VLLM_DP_SIZE_LOCAL=16"
    variables += " VLLM_DP_MASTER_IP=MASTER VLLM_DP_MASTER_PORT=12321"
    with pytest.raises(LaunchError, match=f"add --data-parallel-size 64{RANK}, with ASCEND"):
        launch("DeepSeek W8A8", f"{variables} {OLD_DECODER}")


@runs("310p", "310p")
def test_a_sparse_checkpoint_is_refused_by_its_scheme(launch):
    line = f"{SLIM} --load-format sharded_state{HALF} -tp 1{NO_CACHE}{limits(20480, 32, None, 0.9)}"
    line += flag("additional", ascend_compilation_config={"enable_npugraph_ex": False})
    line += flag(
        "compilation",
        cudagraph_mode="FULL_DECODE_ONLY",
        cudagraph_capture_sizes=[1, 2, 4, 8, 16, 32],
    )
    with pytest.raises(LaunchError, match="the scheme W8A8SC, which is not supported"):
        launch("Qwen3 W8A8SC", line)
