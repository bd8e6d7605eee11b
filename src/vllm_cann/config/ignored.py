"""The names that scripts contain, and that have no effect in any launch."""

TRANSFER = "--kv-transfer-config "
EXTRA = f"{TRANSFER}kv_connector_extra_config."

# Each reason, and its keys of --additional-config, variables and flags.
TABLE = {
    "Only lmhead, oproj and mlp can be divided among DP ranks.": (
        "finegrained_tp_config.embedding_tensor_parallel_size",
        "finegrained_tp_config.olora_tensor_parallel_size",
    ),
    "There is one planner of expert placements.": (
        "eplb_config.eplb_policy_type",
        "eplb_policy_type",
    ),
    "Experts' load is counted in every step.": (
        "eplb_config.eplb_heat_collection_stage",
        "eplb_config.load_collection_phase",
    ),
    "Use --enable-expert-parallel.": ("expert_tensor_parallel_size",),
    "MC2 is chosen for each step, or forced by moe_comm_method.": (
        *("enable_prefill_mc2", "enable_mc2_hierarchy_comm", "VLLM_ENABLE_MC2"),
    ),
    "MC2's dispatch, experts and combine are separate operators.": (
        *("enable_fused_mc2", "mega_moe_max_tokens", "VLLM_ASCEND_ENABLE_FUSED_MC2"),
    ),
    "Only shared experts get a second stream, with multistream_overlap_shared_expert.": (
        "torchair_graph_config.enable_multistream_mla",
        *("multistream_overlap_gate", "multistream_dsv4_dsa_overlap"),
    ),
    "FlashComm1 does not need it.": ("VLLM_ASCEND_ENABLE_DENSE_OPTIMIZE",),
    "Collectives are HCCL's own.": ("VLLM_ASCEND_ENABLE_MATMUL_ALLREDUCE", "USING_LCCL_COM"),
    "The only choice of scheduler is ascend_scheduler_config.": (
        *("scheduler_config.profiling_chunk_config", "profiling_chunk_config"),
        *("scheduler_config.short_request_first_config", "short_request_first_config"),
        *("scheduler_config.batch_job_sched_config", "scheduler_config.dyntra_lb_config"),
        "SLO_limits_for_dynamic_batch",
    ),
    "Each DP rank admits its requests by itself.": (
        *("scheduler_config.enable_balance_scheduling", "enable_balance_scheduling"),
        "VLLM_ASCEND_BALANCE_SCHEDULING",
    ),
    "Layers call fused operators themselves, so there is no fusion to switch.": (
        "ascend_compilation_config.fuse_norm_quant",
        "ascend_compilation_config.fuse_qknorm_rope",
        "ascend_compilation_config.fuse_muls_add",
        "ascend_fusion_config",
    ),
    "Graphs are made of stock kernels.": (
        "ascend_compilation_config.enable_static_kernel",
        *("torchair_graph_config.enable_super_kernel", "xlite_graph_config"),
    ),
    "It is a misprint in tutorials. Write enable_npugraph_ex.": (
        "ascend_compilation_config.enable_npu_graph_ex",
        "enable_npu_graph_ex",
    ),
    "Each chip has one operator for attention in decode steps.": (
        *("pa_shape_list", "VLLM_ASCEND_MLA_PA"),
    ),
    "Latent attention has one form, with an ND cache and with chunked prefill.": (
        *("enable_kv_nz", "torchair_graph_config.enable_kv_nz", "chunked_prefill_for_mla"),
        *("enable_mlapo", "VLLM_ASCEND_ENABLE_MLAPO"),
    ),
    "Sparse attention is not supported.": (
        *("enable_dsa_cp", "enable_sparse_sfa_c8", "enable_sparse_li_c8"),
    ),
    "A checkpoint with C8 scales gets an int8 cache by itself, and no other can.": (
        *("kv_cache_dtype", "c8_enable_reshape_optim"),
    ),
    "Weights are not prefetched.": ("weight_prefetch_config", "VLLM_ASCEND_ENABLE_PREFETCH_MLP"),
    "Sampling needs no switch.": (
        *("enable_reduce_sample", "enable_async_exponential"),
        *("VLLM_ASCEND_ENABLE_TOPK_OPTIMIZE", "VLLM_ASCEND_ENABLE_TOPK_TOPP_OPTIMIZATION"),
    ),
    "Speculation takes only --speculative-config.": (
        *("rejection_sampler_config", "dynamic_spec_config"),
    ),
    "Sleep and weight updates need no switch. For their routes, set VLLM_SERVER_DEV_MODE=1.": (
        *("rl_config", "enable_sleep_mode_extra_cleanup"),
    ),
    "A vision tower's weights are never padded, so they can be updated.": ("USE_OPTIMIZED_MODEL",),
    "Huawei's debugging tools are not built in.": (
        *("dump_config", "dump_config_path", "msmonitor_use_daemon"),
    ),
    "It tunes code that only vllm-ascend has.": (
        *("enable_transpose_kv_cache_by_block", "mix_placement", "layer_sharding"),
        *("enable_prefill_optimizations", f"{EXTRA}use_ascend_direct"),
    ),
    "It is for building or installing vllm-ascend.": (
        *("COMPILE_CUSTOM_KERNELS", "HCCL_SO_PATH", "VLLM_VERSION"),
    ),
    "Use --gpu-memory-utilization.": ("NPU_MEMORY_FRACTION",),
    "Use --data-parallel-size-local.": ("VLLM_DP_SIZE_LOCAL",),
    "Use --kv-cache-memory-bytes.": ("VLLM_CPU_KVCACHE_SPACE",),
    "Use VLLM_CANN_CPU_THREADS, and taskset or numactl.": ("VLLM_CPU_OMP_THREADS_BIND",),
    "Use VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS to give a step more time.": ("VLLM_RPC_TIMEOUT",),
    "Use VLLM_CANN_DEVICE.": ("--device",),
    "Use --structured-outputs-config.backend.": ("--guided-decoding-backend",),
    "Use --reasoning-parser alone.": ("--enable-reasoning",),
    "A preempted request is computed again, not swapped.": ("--swap-space", "--preemption-mode"),
    "It belongs to an engine that vLLM has removed.": (
        *("VLLM_USE_V1", "--num-scheduler-steps", "--max-seq-len-to-capture"),
        *("--use-v2-block-manager", "--disable-async-output-proc"),
        "--disable-frontend-multiprocessing",
    ),
    "vLLM no longer has it.": tuple(
        TRANSFER + key for key in ("kv_parallel_size", "kv_rank", "kv_ip", "kv_buffer_size")
    ),
    "It is for vLLM's GPU runner and kernels.": (
        *("VLLM_COMPUTE_NANS_IN_LOGITS", "VLLM_RAISE_ON_LOGIT_NANS", "VLLM_LORA_DISABLE_PDL"),
        *("VLLM_SSM_CONV_STATE_LAYOUT", "VLLM_GDN_DECODE_KERNEL", "VLLM_RANDOMIZE_DP_DUMMY_INPUTS"),
    ),
}
REASONS = {name: reason for reason, names in TABLE.items() for name in names}
VARIABLES = {name: reason for name, reason in REASONS.items() if name.isupper()}
KEYS = {n: reason for n, reason in REASONS.items() if not (n.isupper() or n.startswith("--"))}
FLAGS = {n: reason for n, reason in REASONS.items() if n.startswith("--") and " " not in n}


def under(heading: str) -> dict[str, str]:
    return {n.removeprefix(heading): r for n, r in REASONS.items() if n.startswith(heading)}
