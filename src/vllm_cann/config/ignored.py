"""Options that vllm-ascend or vLLM still reads, but that never have an effect with this plugin."""

EXTRA = "--kv-transfer-config kv_connector_extra_config."

# Each reason, with the variables and the keys of --additional-config that it applies to.
TABLE = {
    "Only lmhead, oproj and mlp can be sharded across DP ranks.": (
        "finegrained_tp_config.embedding_tensor_parallel_size",
        "finegrained_tp_config.olora_tensor_parallel_size",
    ),
    "The plugin has only one EPLB policy.": ("eplb_config.eplb_policy_type", "eplb_policy_type"),
    "Expert load is counted in every step.": (
        "eplb_config.eplb_heat_collection_stage",
        "eplb_config.load_collection_phase",
    ),
    "The plugin decides in each step whether to use MC2. To force MC2, set moe_comm_method.": (
        "enable_prefill_mc2",
        "enable_mc2_hierarchy_comm",
    ),
    "The plugin runs MC2's dispatch, the experts and the combine as separate operators.": (
        "enable_fused_mc2",
        "mega_moe_max_tokens",
        "VLLM_ASCEND_ENABLE_FUSED_MC2",
    ),
    "Only shared experts get a second stream, with multistream_overlap_shared_expert.": (
        "torchair_graph_config.enable_multistream_mla",
        "multistream_dsv4_dsa_overlap",
    ),
    "The only alternative to vLLM's scheduler is ascend_scheduler_config.": (
        "scheduler_config.profiling_chunk_config",
        "profiling_chunk_config",
        "scheduler_config.short_request_first_config",
        "short_request_first_config",
        "scheduler_config.batch_job_sched_config",
        "scheduler_config.dyntra_lb_config",
    ),
    "Each DP rank schedules its requests independently.": (
        "scheduler_config.enable_balance_scheduling",
        "enable_balance_scheduling",
        "VLLM_ASCEND_BALANCE_SCHEDULING",
    ),
    "Layers call fused operators directly, so there is no fusion pass to turn on or off.": (
        "ascend_compilation_config.fuse_norm_quant",
        "ascend_compilation_config.fuse_qknorm_rope",
        "ascend_compilation_config.fuse_muls_add",
        "ascend_fusion_config",
    ),
    "Graphs use only CANN's stock kernels.": (
        "ascend_compilation_config.enable_static_kernel",
        "torchair_graph_config.enable_super_kernel",
        "xlite_graph_config",
    ),
    "Each chip has one operator for attention in decode steps.": ("pa_shape_list",),
    "MLA has one implementation, with an ND cache and chunked prefill.": (
        "enable_kv_nz",
        "torchair_graph_config.enable_kv_nz",
        "enable_mlapo",
        "VLLM_ASCEND_ENABLE_MLAPO",
    ),
    "Sparse attention is not supported.": (
        "enable_dsa_cp",
        "enable_sparse_sfa_c8",
        "enable_sparse_li_c8",
    ),
    "The KV cache is int8 exactly when the checkpoint has C8 scales.": (
        "kv_cache_dtype",
        "c8_enable_reshape_optim",
    ),
    # Nothing reads these two variables now, but each would pass for a typo of ..._MLP_OPTIMIZE.
    "Sampling has no optional optimizations to turn on.": (
        "enable_reduce_sample",
        "VLLM_ASCEND_ENABLE_TOPK_OPTIMIZE",
    ),
    "FlashComm1 does not need it.": ("VLLM_ASCEND_ENABLE_DENSE_OPTIMIZE",),
    "Speculative decoding is configured only by --speculative-config.": (
        "rejection_sampler_config",
        "dynamic_spec_config",
    ),
    "Sleep and weight updates do not need it. For their endpoints, set VLLM_SERVER_DEV_MODE=1.": (
        "rl_config",
    ),
    "Huawei's debugging tools are not built in.": (
        "dump_config",
        "dump_config_path",
        "msmonitor_use_daemon",
    ),
    "It tunes code that only vllm-ascend has.": (
        "enable_transpose_kv_cache_by_block",
        "mix_placement",
        f"{EXTRA}use_ascend_direct",
    ),
    "It is for building or installing vllm-ascend.": (
        "COMPILE_CUSTOM_KERNELS",
        "HCCL_SO_PATH",
        "VLLM_VERSION",
    ),
    "Use --kv-cache-memory-bytes.": ("VLLM_CPU_KVCACHE_SPACE",),
    "Use VLLM_CANN_CPU_THREADS, and taskset or numactl.": ("VLLM_CPU_OMP_THREADS_BIND",),
    "It is for vLLM's GPU runner and kernels.": (
        "VLLM_COMPUTE_NANS_IN_LOGITS",
        "VLLM_RAISE_ON_LOGIT_NANS",
        "VLLM_LORA_DISABLE_PDL",
        "VLLM_SSM_CONV_STATE_LAYOUT",
        "VLLM_GDN_DECODE_KERNEL",
        "VLLM_RANDOMIZE_DP_DUMMY_INPUTS",
    ),
}
_REASONS = {name: reason for reason, names in TABLE.items() for name in names}
VARIABLES = {name: reason for name, reason in _REASONS.items() if name.isupper()}
KEYS = {
    name: reason
    for name, reason in _REASONS.items()
    if not (name.isupper() or name.startswith(EXTRA))
}
EXTRA_KEYS = {
    name.removeprefix(EXTRA): reason for name, reason in _REASONS.items() if name.startswith(EXTRA)
}
