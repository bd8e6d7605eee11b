"""Options that vllm-ascend or vLLM still reads, but that never have an effect with this plugin."""

EXTRA = "--kv-transfer-config kv_connector_extra_config."

# Each reason, with the variables and the keys of --additional-config that it applies to.
TABLE = {
    "Only lmhead, oproj and mlp can be sharded across DP ranks.": (
        "finegrained_tp_config.embedding_tensor_parallel_size",
        "finegrained_tp_config.olora_tensor_parallel_size",
        "finegrained_tp_config.shared_expert_tensor_parallel_size",
        "finegrained_tp_config.qkv_iproj_tensor_parallel_size",
        "finegrained_tp_config.gproj_tensor_parallel_size",
    ),
    "The plugin has only one EPLB policy.": (
        "eplb_config.eplb_policy_type",
        "eplb_policy_type",
        "eplb_config.stair_config",
    ),
    "Tokens always go to the experts that the router chooses.": (
        "enable_force_eplb",
        "force_eplb_peak_to_mean",
    ),
    "Expert load is counted in every step.": (
        "eplb_config.eplb_heat_collection_stage",
        "eplb_config.load_collection_phase",
    ),
    "The plugin decides in each step whether to use MC2. To force MC2, set moe_comm_method.": (
        "enable_prefill_mc2",
        "enable_mc2_hierarchy_comm",
        "mc2_comm_alg",
    ),
    "Collectives do not quantize what they sum.": (
        "quantized_all_reduce_config",
        "combine_quant_mode",
    ),
    "torch_npu has no operator that fuses MC2 with the experts, so they run separately.": (
        "enable_fused_mc2",
        "mega_moe_max_tokens",
        "VLLM_ASCEND_ENABLE_FUSED_MC2",
    ),
    "Only shared experts get a second stream, with multistream_overlap_shared_expert.": (
        "torchair_graph_config.enable_multistream_mla",
        "multistream_dsv4_dsa_overlap",
        "multistream_engram_overlap",
    ),
    "The only alternative to vLLM's scheduler is ascend_scheduler_config.": (
        "scheduler_config.profiling_chunk_config",
        "profiling_chunk_config",
        "scheduler_config.short_request_first_config",
        "short_request_first_config",
        "scheduler_config.batch_job_sched_config",
        "scheduler_config.dyntra_lb_config",
    ),
    "Layers call fused operators directly, so there is no fusion pass to turn on or off.": (
        "ascend_compilation_config.fuse_norm_quant",
        "ascend_compilation_config.fuse_qknorm_rope",
        "ascend_compilation_config.fuse_muls_add",
        "ascend_fusion_config",
    ),
    "Graphs use only CANN's stock kernels.": (
        "ascend_compilation_config.enable_static_kernel",
        "ascend_compilation_config.enable_super_kernel",
        "torchair_graph_config.enable_super_kernel",
        "xlite_graph_config",
    ),
    "Each chip has one operator for attention in decode steps.": ("pa_shape_list",),
    "MLA has one implementation, with an ND cache and chunked prefill.": (
        "enable_kv_nz",
        "torchair_graph_config.enable_kv_nz",
    ),
    "Sparse attention keeps its caches on the device, as floats or int8.": (
        "enable_sparse_li_c4",
        "enable_sparse_sfa_turboquant",
        "sparse_kv_offload_config",
    ),
    "Context parallelism is not supported.": (
        "enable_dsa_cp",
        "enable_pcp_o_proj_weight_sharding",
        "enable_pcp_embedding_lmhead_weight_sharding",
        "sfa_dcp_force_tmajor_restore",
    ),
    "Weights and the KV cache stay on their rank's device, so this launch may not fit.": (
        "enable_kvpp",
        "expert_offload_config",
        "engram_config",
        "shared_engram",
    ),
    "The 310P, A2 and A3 have no FP8 matmul to choose.": ("fp8_mode",),
    "It is for --enable-fault-tolerance. Use VLLM_CANN_STALL_TIMEOUT_SECONDS.": (
        "npu_op_timeout_seconds",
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
        "ascend_log_path",
        "runtime_config",
        "runtime_config_path",
        "runtime_config_hot_reload",
        "runtime_report_dir",
        "runtime_dump_dir",
        "kv_pool_range_debug",
        "torch_npu_profiler_with_stack",
    ),
    "It tunes code that only vllm-ascend has.": (
        "enable_transpose_kv_cache_by_block",
        "mix_placement",
        "ascend_warmup_config",
        "gdn_internal_prefill_checkpoints",
        "megamoe_shared_expert_fusion",
        "mlapo_keep_prefill_weights",
        "scheduler_config.decoder_append_prefill_enable",
        "VLLM_ASCEND_FUSION_OP_TRANSPOSE_KV_CACHE_BY_BLOCK",
        "VLLM_ASCEND_ENABLE_BATCH_MEMCPY",
        f"{EXTRA}use_ascend_direct",
        f"{EXTRA}pull_transfer_mode",
        f"{EXTRA}transfer_max_workers",
        f"{EXTRA}qos_priority",
        f"{EXTRA}local_decode_benchmark",
    ),
    "The proxy's --layerwise turns layerwise transfers on, with any connector.": (
        f"{EXTRA}use_layerwise",
    ),
    "Use VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT.": (f"{EXTRA}kv_lease_duration",),
    "MemFabric is not supported. The key transport chooses among the others.": (
        f"{EXTRA}transfer_backend",
        f"{EXTRA}memfabric_transfer_protocol",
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
