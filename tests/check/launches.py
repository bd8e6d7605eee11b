"""Launches that vllm-ascend's tutorials publish: the chip, the devices, and the command.

What vLLM has removed since then is rewritten as docs/migrating.md says.
"""

import json
import shlex


def _json(flag, **keys):
    return f"--{flag}-config {shlex.quote(json.dumps(keys))}"


def _additional(**keys):
    return _json("additional", **keys)


def _drafts(method, count, **more):
    return _json("speculative", method=method, num_speculative_tokens=count, **more)


def _graphs(**more):
    return _json("compilation", cudagraph_mode="FULL_DECODE_ONLY", **more)


def _limits(length, tokens, requests, share):
    flags = {"max-model-len": length, "max-num-batched-tokens": tokens, "max-num-seqs": requests}
    flags["gpu-memory-utilization"] = share
    return " ".join(f"--{flag} {value}" for flag, value in flags.items() if value)


def _yarn(original):
    rope = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 4}
    rope["original_max_position_embeddings"] = original
    overrides = {"rope_parameters": rope, "max_position_embeddings": 4 * original}
    return f"--hf-overrides {shlex.quote(json.dumps(overrides))}"


def _mooncake(role, port, name="MooncakeConnectorV1", prefill=(2, 8), decode=(32, 1)):
    sizes = {"prefill": prefill, "decode": decode}
    extra = {side: {"dp_size": dp, "tp_size": tp} for side, (dp, tp) in sizes.items()}
    keys = {"kv_role": f"kv_{role}", "kv_port": str(port), "kv_connector_extra_config": extra}
    return _json("kv-transfer", kv_connector=name, **keys)


def _datadist(role):
    keys = {"kv_connector": "LLMDataDistCMgrConnector", "kv_buffer_device": "npu"}
    keys |= {"kv_role": f"kv_{role}", "kv_port": "20001"}
    module = "vllm_ascend.distributed.llmdatadist_c_mgr_connector"
    return _json("kv-transfer", **keys, engine_id="0", kv_connector_module_path=module)


_SEGMENTS, _AIV = "PYTORCH_NPU_ALLOC_CONF=expandable_segments:True", "HCCL_OP_EXPANSION_MODE=AIV"
_COMMON = f"{_SEGMENTS} TASK_QUEUE_ENABLE=1 {_AIV}"
_EP = "--quantization ascend --enable-expert-parallel"
_NO_PREFIXES = "--no-enable-prefix-caching"
_TWO_NODES = (
    "--data-parallel-size 4 --data-parallel-size-local 2 --data-parallel-address NODE0 "
    "--data-parallel-rpc-port 13389 --tensor-parallel-size 4"
)
_R1 = f"DeepSeek-R1-W8A8 {_EP} {_limits(16384, 4096, 16, 0.92)} {_drafts('mtp', 3)} {_graphs()}"
_R1_A2 = (
    f"{_SEGMENTS} HCCL_BUFFSIZE=200 VLLM_ASCEND_BALANCE_SCHEDULING=1 HCCL_INTRA_PCIE_ENABLE=1 "
    f"HCCL_INTRA_ROCE_ENABLE=0 {_R1} {_TWO_NODES}"
)
_SPLIT = (
    f"{_COMMON} VLLM_USE_V1=1 HCCL_EXEC_TIMEOUT=204 HCCL_CONNECT_TIMEOUT=120 "
    f"VLLM_RPC_TIMEOUT=3600000 DeepSeek-V3.1-W8A8 {_EP} {_NO_PREFIXES} --data-parallel-rank 1 "
    "--data-parallel-address MASTER --data-parallel-rpc-port 12321"
)
_PREFILLER = (
    f"HCCL_BUFFSIZE=256 ASCEND_RT_VISIBLE_DEVICES=8,9,10,11,12,13,14,15 {_SPLIT} "
    "--data-parallel-size 2 --tensor-parallel-size 8 --enforce-eager"
)
_DECODER = (
    f"HCCL_BUFFSIZE=1100 ASCEND_RT_VISIBLE_DEVICES=1 {_SPLIT} --data-parallel-size 32 "
    f"--tensor-parallel-size 1 {_graphs()} "
) + _additional(
    recompute_scheduler_enable=True,
    multistream_overlap_shared_expert=True,
    finegrained_tp_config={"lmhead_tensor_parallel_size": 16},
)
_LAYERWISE = "MooncakeLayerwiseConnector"
_QWEN3_32B = (
    f"{_COMMON} ASCEND_RT_VISIBLE_DEVICES=0,1,2,3 Qwen3-32B-W8A8 --quantization ascend "
    "--tensor-parallel-size 4 --distributed-executor-backend mp"
)
_VL = (
    "PYTORCH_NPU_ALLOC_CONF=max_split_size_mb:256 Qwen2.5-VL-7B-Instruct --dtype bfloat16 "
    "--max_model_len {0} --max-num-batched-tokens {0}"
)
_NEXT = f"Qwen3-Next-80B-A3B-Instruct -tp 4 {_limits(32768, 4096, None, 0.8)} {_graphs()}"
_EMBEDDING = "Qwen3-Embedding-0.6B --max-model-len 1024"
_PANGU = "pangu-pro-moe-model --trust-remote-code --tensor-parallel-size 4 --enable-expert-parallel"
_TABLE = "DISAGGREGATED_PREFILL_RANK_TABLE_PATH=ranktable.json VLLM_USE_V1=1"
_OLD_R1 = (
    f"{_TABLE} VLLM_ASCEND_EXTERNAL_DP_LB_ENABLED=1 HCCL_BUFFSIZE=1024 DeepSeek-R1-W8A8 {_EP} "
    f"{_drafts('deepseek_mtp', 1)}"
)
_OLD_DECODER = f"{_OLD_R1} -tp 1 {_limits(17000, 256, 28, 0.9)} {_datadist('consumer')} " + (
    _additional(
        ascend_scheduler_config={"enabled": False},
        torchair_graph_config={
            **{"enabled": True, "enable_multistream_mla": True, "enable_multistream_moe": True},
            **{"graph_batch_sizes": [28], "enable_super_kernel": True, "use_cached_graph": True},
        },
        enable_weight_nz_layout=True,
    )
)
_QWEN3_30B = (
    f"{_TABLE} Qwen3-30B-A3B --tensor-parallel-size 2 --enable-expert-parallel {_NO_PREFIXES} "
    f"{_limits(6144, 6144, None, 0.9)} "
) + _additional(
    torchair_graph_config={"enabled": False, "enable_multistream_shared_expert": False},
    ascend_scheduler_config={"enabled": True, "enable_chunked_prefill": False},
)
_CUT = (
    "--model DeepSeek-R1-w4a8-cut --quantization ascend --enable_expert_parallel "
    "--max-model-len 2048 --max-num-seqs 128 --enforce-eager"
)

LAUNCHES = {
    "deepseek-a2": ("a2", 16, _R1_A2),
    "deepseek-a2-second-node": ("a2", 16, f"{_R1_A2} --headless --data-parallel-start-rank 2"),
    "deepseek-a3": ("a3", 16, f"{_SEGMENTS} {_AIV} {_R1} -tp 4 --data-parallel-size 4"),
    "kimi-k2-thinking": (
        *("a3", 16),
        f"{_COMMON} HCCL_BUFFSIZE=1024 Kimi-K2-Thinking -tp 16 --enable-expert-parallel "
        f"{_NO_PREFIXES} {_limits(8192, 8192, 12, 0.9)}",
    ),
    "mooncake-prefiller": (
        *("a3", 16),
        f"{_PREFILLER} {_limits(65536, 16384, 8, 0.9)} {_drafts('mtp', 1)} "
        f"{_additional(recompute_scheduler_enable=True)} {_mooncake('producer', 30000)}",
    ),
    "mooncake-decoder": (
        *("a3", 32),
        f"{_DECODER} {_limits(65536, 256, 28, 0.92)} {_drafts('mtp', 1)} "
        f"{_mooncake('consumer', 30200)}",
    ),
    "layerwise-prefiller": (
        *("a3", 16),
        f"{_PREFILLER} {_limits(40000, 16384, 8, 0.9)} {_drafts('deepseek_mtp', 1)} "
        f"{_additional(enable_shared_expert_dp=True)} {_mooncake('producer', 36000, _LAYERWISE)}",
    ),
    "layerwise-decoder": (
        *("a3", 32),
        f"{_DECODER} {_limits(40000, 256, 40, 0.92)} {_drafts('deepseek_mtp', 1)} "
        f"{_mooncake('consumer', 36200, _LAYERWISE)}",
    ),
    "qwen3-32b": ("a2", 4, f"{_QWEN3_32B} {_limits(5500, 40960, None, 0.9)} {_graphs()}"),
    "qwen3-32b-throughput": (
        *("a3", 4),
        f"{_QWEN3_32B} {_limits(5500, 40960, None, 0.9)} --block-size 128 {_NO_PREFIXES} "
        f"{_graphs(cudagraph_capture_sizes=[4, *range(40, 601, 20)])} "
        + _additional(weight_prefetch_config={"enabled": True}, pa_shape_list=[32, 64, 128, 256]),
    ),
    "qwen3-32b-long": (
        *("a2", 4),
        f"{_QWEN3_32B} {_limits(135000, 40960, None, 0.9)} {_graphs()} "
        f"{_drafts('eagle3', 3, model='Qwen3-32B-eagle3')} {_yarn(40960)}",
    ),
    "qwen3-235b": (
        *("a2", 8),
        f"{_SEGMENTS} TASK_QUEUE_ENABLE=1 HCCL_BUFFSIZE=512 Qwen3-235B-A22B-W8A8 {_EP} -tp 8 "
        f"--data-parallel-size 1 {_limits(131072, 8096, 32, 0.95)} {_yarn(32768)} {_graphs()}",
    ),
    "qwen3-235b-ray": (
        *("a2", 16),
        "Qwen3-235B-A22B --distributed-executor-backend ray --pipeline-parallel-size 2 -tp 8 "
        f"--enable-expert-parallel {_limits(8192, None, 25, None)}",
    ),
    "qwen2.5-vl": ("a2", 1, _VL.format(16384)),
    "qwen2.5-vl-prefiller": (
        *("a2", 1),
        f"ASCEND_RT_VISIBLE_DEVICES=1 {_VL.format(40000)} {_NO_PREFIXES} "
        + _mooncake("producer", 30000, prefill=(1, 1), decode=(1, 1)),
    ),
    "glm": (
        *("a3", 16),
        f"{_SEGMENTS} {_AIV} HCCL_BUFFSIZE=512 VLLM_ASCEND_BALANCE_SCHEDULING=1 "
        f"VLLM_ASCEND_ENABLE_TOPK_OPTIMIZE=1 GLM-4.7-W8A8-floatmtp {_EP} -dp 2 -tp 8 "
        f"{_limits(133000, 8192, 16, 0.9)} {_drafts('mtp', 3, enforce_eager=True)} "
        f"{_graphs(cudagraph_capture_sizes=[2**n for n in range(10)])} "
        + _additional(
            enable_shared_expert_dp=True, ascend_fusion_config={"fusion_ops_gmmswigluquant": False}
        ),
    ),
    "minimax": (
        *("a3", 16),
        f"{_COMMON} HCCL_BUFFSIZE=1024 VLLM_ASCEND_BALANCE_SCHEDULING=0 MiniMax-M2.7-w8a8-QuaRot "
        f"{_EP} -tp 4 -dp 4 {_limits(40690, 16384, 48, 0.85)} {_graphs()} "
        f"{_additional(enable_cpu_binding=True, enable_fused_mc2=True, weight_nz_mode=True)} "
        + _drafts("eagle3", 3, enforce_eager=True, model="MiniMax-M2-eagle3").replace(
            "speculative-", "speculative_"
        ),
    ),
    "qwen3-next": ("a2", 4, _NEXT),
    "qwen3-next-a3": ("a3", 4, _NEXT),
    "embedding": ("a2", 1, f"{_EMBEDDING} --runner pooling"),
    "embedding-converted": ("a3", 1, f"{_EMBEDDING} --runner pooling --convert embed"),
    "embedding-310p": (
        *("310p", 1),
        f"{_EMBEDDING} --runner pooling --dtype float16 "
        f"{_json('compilation', cudagraph_capture_sizes=[1024, 512])} "
        + _additional(ascend_compilation_config={"fuse_norm_quant": False}),
    ),
    "310p": (
        *("310p", 2),
        "Qwen2.5-7B-Instruct --tensor-parallel-size 2 --enforce-eager --dtype float16 "
        + _json("compilation", custom_ops=["none", "+rms_norm", "+rotary_embedding"]),
    ),
    "310p-sparse": (
        *("310p", 1),
        "Qwen3-8B-w8a8sc --quantization ascend --load-format sharded_state --dtype float16 -tp 1 "
        f"{_limits(20480, None, 32, 0.9)} {_NO_PREFIXES} "
        f"{_additional(ascend_compilation_config={'enable_npugraph_ex': False})} "
        + _graphs(cudagraph_capture_sizes=[1, 2, 4, 8, 16, 32]),
    ),
    "pangu": ("a2", 4, f"{_PANGU} --enforce-eager"),
    "pangu-310p": ("310p", 4, f"{_PANGU} --enforce-eager --dtype float16"),
    "pangu-graphs": (
        *("a2", 4),
        f"{_PANGU} --max-model-len 1024 "
        + _additional(
            torchair_graph_config={"enabled": True},
            ascend_scheduler_config={"enabled": True}
            | {"enable_chunked_prefill": False, "chunked_prefill_enabled": False},
        ),
    ),
    "torchair": (
        *("a2", 16),
        f"HCCL_BUFFSIZE=1024 VLLM_USE_V1=1 DeepSeek-V3.1-W8A8 {_EP} {_NO_PREFIXES} {_TWO_NODES} "
        f"{_limits(32768, 4096, 16, 0.9)} "
        + _additional(
            ascend_scheduler_config={"enabled": True}, torchair_graph_config={"enabled": True}
        ),
    ),
    "datadist-decoder": ("a3", 64, f"{_OLD_DECODER} -dp 64 --data-parallel-rank 3"),
    "datadist-prefiller": (
        *("a3", 16),
        f"{_OLD_R1} -dp 2 --data-parallel-rank 0 -tp 8 --enforce-eager "
        f"{_limits(17000, 16384, 4, 0.9)} {_datadist('producer')} "
        + _additional(torchair_graph_config={"enabled": False}, enable_prefill_optimizations=True),
    ),
    "qwen3-30b-decoder": ("a2", 2, f"{_QWEN3_30B} {_datadist('consumer')}"),
    "qwen3-30b-prefiller": ("a2", 2, f"{_QWEN3_30B} {_datadist('producer')} --enforce-eager"),
    "w4a8": (
        *("a2", 2),
        "--model Qwen3-8B-W4A8 --quantization ascend --tensor_parallel_size 2 --enforce-eager",
    ),
    "w4a8-experts": ("a2", 4, f"{_CUT} -tp 2 -dp 2"),
    "w4a8-experts-tp": ("a3", 4, f"{_CUT} -tp 4"),
}
REFUSED = {
    "310p-sparse": "the scheme W8A8SC, which is not supported",
}
