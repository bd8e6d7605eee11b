"""Fails when vLLM sends something new, or a library changes a part that the plugin reaches into."""

import inspect
import os
import pkgutil
import platform
import re
from dataclasses import fields
from functools import cache
from importlib.metadata import distribution
from pathlib import Path

import pytest
import torch
from torch.distributed import ProcessGroupGloo
from vllm import SamplingParams, envs
from vllm.config import KVTransferConfig
from vllm.platforms.interface import Platform
from vllm.v1.core.sched.output import CachedRequestData, NewRequestData, SchedulerOutput

from vllm_cann.config.failure_policy import is_policy_given
from vllm_cann.platform.base import CannPlatform

ROOT = Path(__file__).parents[1]

# Each field is read by the runner, or concerns only vLLM or a feature that is refused.
REVIEWED = {
    SchedulerOutput: """
        scheduled_new_reqs scheduled_cached_reqs num_scheduled_tokens total_num_scheduled_tokens
        finished_req_ids preempted_req_ids scheduled_encoder_inputs free_encoder_mm_hashes
        new_block_ids_to_zero scheduled_spec_decode_tokens has_structured_output_spec_decode
        skip_drafts

        kv_cache_block_copies encoder_input_updates iteration_details
        has_structured_output_requests pending_structured_output_tokens kv_connector_metadata
        has_sync_kv_loads has_pending_kv_transfers aux_output_connector_metadata
        ec_connector_metadata kv_connector_block_state
        num_spec_tokens_to_schedule encoder_cache_events encoder_cache_epoch
        mamba_prefill_checkpoints kv_checksum_scheduled kv_checksums_to_send
    """,
    NewRequestData: """
        req_id prompt_token_ids prefill_token_ids sampling_params block_ids num_computed_tokens
        mm_features pooling_params lora_request

        prompt_embeds prompt_is_token_ids replay_start prompt_embeds_offset
    """,
    CachedRequestData: """
        req_ids new_block_ids num_computed_tokens

        new_token_ids num_output_tokens
    """,
    SamplingParams: """
        temperature top_p top_k min_p seed presence_penalty frequency_penalty repetition_penalty
        min_tokens logit_bias allowed_token_ids logprobs logprob_token_ids prompt_logprobs
        prompt_logprob_token_ids prompt_logprob_start

        n watermarking stop stop_token_ids ignore_eos max_tokens flat_logprobs detokenize
        skip_special_tokens spaces_between_special_tokens include_stop_str_in_output output_kind
        stream_interval skip_clone output_text_buffer_length structured_outputs extra_args
        bad_words skip_reading_prefix_cache thinking_token_budget repetition_detection
        routed_experts_prompt_start trace_decode_token_ids
    """,
}


@pytest.mark.parametrize("message", REVIEWED, ids=lambda message: message.__name__)
def test_every_field_has_been_reviewed(message):
    names = getattr(message, "__struct_fields__", None) or [f.name for f in fields(message)]
    assert {name for name in names if name[0] != "_"} == set(REVIEWED[message].split())


_QKV_SPLIT = """-> torch.Tensor:
        qkv, _ = self.qkv_proj(hidden_states)
        q, k, v = qkv.split([self.q_size, self.kv_size, self.kv_size], dim=-1)"""
_AFTER_QK_NORMS = """k = k_by_head.view(k.shape)
        q, k = self.rotary_emb(positions, q, k)
        attn_output = self.attn(q, k, v)
        output, _ = self.o_proj(attn_output)
        return output"""

# For each row of the table in docs/upgrading.md, by its first file: objects or source files of
# other packages, and the code that each must contain for the plugin's reach to work.
REACHES = {
    "process.py": {
        "vllm.model_executor.layers.fused_moe.config": ["Failed to import Triton kernels"],
        "vllm.model_executor.layers.fused_moe.oracle.mxfp4": ["Failed to import Triton kernels"],
        "vllm.multimodal.media.audio:load_audio": ['"torchcodec unavailable'],
        "vllm.v1.engine.utils:wait_for_engine_startup": ["Engine core initialization failed"],
        "vllm.v1.executor.multiproc_executor:WorkerProc.wait_for_ready": ["raise e"],
    },
    "platform/validate.py": {
        "vllm.config:ParallelConfig": [
            "enable_dbo:",
            "enable_eplb:",
            "all2all_backend:",
            "def use_sequence_parallel_moe(",
        ],
        "vllm.config:CompilationConfig": ["ir_enable_torch_wrap:"],
    },
    "platform/offline.py": {
        "vllm.entrypoints.llm:LLM._run_completion": ["def "],
        "vllm.entrypoints.llm:LLM._run_chat": ["def "],
        "vllm.entrypoints.llm:LLM._render_and_run_requests": ["def "],
        "vllm.entrypoints.llm:LLM._run_tiling_engine": ["def "],
        "vllm.v1.engine.llm_engine:LLMEngine.step": ["self.output_processor.process_outputs("],
    },
    "platform/reply_queues.py": {
        "vllm.v1.executor.multiproc_executor:MultiprocExecutor": [
            "self._post_init_executor()",
            "mq.spin_until_readable(pending, deadline)",
        ],
        "vllm.distributed.device_communicators.shm_broadcast": [
            "self._is_local_reader = True",
            "self._spin_condition.wait(timeout_ms=",
            "self._spin_condition.notify()",
            "current_time <= self.last_read + self.busy_loop_s",
        ],
    },
    "platform/audio_files.py": {
        "vllm.multimodal.media.audio:load_audio": [
            "return load_audio_soundfile(",
            "if exc.code not in _BAD_SF_CODES:",
        ],
    },
    "platform/ascend.py": {
        "vllm.config.model:_is_valid_dtype": ["model_type"],
    },
    "config/model_files.py": {
        "vllm.engine.arg_utils:EngineArgs.create_engine_config": [".pre_register_and_update()"],
        "vllm.entrypoints.llm:LLM.__init__": ["chat_template:"],
        "vllm.config:ModelConfig.maybe_untie_word_embeddings": ["checkpoint_has_lm_head("],
    },
    "config/config_file.py": {
        "vllm.utils.argparse_utils:FlexibleArgumentParser": ["self.load_config_file(file_path)"],
        "vllm.entrypoints.common.cli_args": [
            '"--api-server-count"',
            '"--config"',
            "api_key:",
            "chat_template:",
        ],
    },
    "config/failure_policy.py": {
        "vllm.config:KVTransferConfig": ["kv_load_failure_policy:"],
    },
    "config/scheduler.py": {
        "vllm.v1.engine.core:EngineCore.__init__": ["scheduler_config.get_scheduler_cls()"],
    },
    "config/kv_transfer.py": {
        "vllm.renderers.base": ["mm_processor_cache_gb == 0"],
    },
    "config/network.py": {
        "vllm.config:ParallelConfig": ["_api_process_count:", "_api_process_rank:"],
    },
    "supervision/patches.py": {
        "vllm.v1.executor.multiproc_executor:MultiprocExecutor": ["if resp_call_id < call_id:"],
        "vllm.v1.engine.core:EngineCore.__init__": [".register_failure_callback("],
        "vllm.v1.engine.core:EngineCoreProc.__init__": ["self.process_input_sockets"],
        "vllm.v1.engine.core_client:MPClient.__init__": ["self.start_engine_core_monitor()"],
        "vllm.entrypoints.launchers.api_server.entry": ["await serve_http("],
        "vllm.entrypoints.launchers.dp_supervisor": ["DPSupervisor(args).run()"],
        "vllm.entrypoints.cli.serve:ServeSubcommand.cmd": [
            " run_headless(args)",
            " run_multi_api_server(args)",
            "(run_server(args))",
        ],
    },
    "supervision/health.py": {
        "vllm.entrypoints.serve.instrumentator.health": ['"/health"'],
        "vllm.entrypoints.launchers.dp_supervisor": ['name=f"APIServer_DPRank_'],
        "vllm.v1.engine.utils": ['"EngineCore'],
    },
    "scheduler/scheduler.py": {
        "vllm.v1.core.sched.scheduler:Scheduler": [
            "self._handle_blocked_waiting_request(",
            "self._handle_stopped_request(",
            "self._needs_no_more_steps(",
            "self._preempt_request(",
            "self._free_request_blocks(",
            "self._inflight_prefill_reserved_blocks(",
            "self._idle_step",
            "self._publish_ec_events",
            "self._pause_state",
            "self._encoder_cache_epoch",
            "self._num_preempted_reqs",
        ],
        "vllm.sampling_params:SamplingParams": ["return self._stop_token_ids_set"],
    },
    "scheduler/steady_decode.py": {
        "vllm.v1.request:Request.append_output_token_ids": [
            "self._output_token_ids.append(",
            "self._all_token_ids.append(",
        ],
    },
    "worker/base.py": {
        "vllm.v1.worker.gpu_worker:Worker": [
            "self._make_model_runner(",
            "self._maybe_get_memory_pool_context(",
            "self._validate_triton(",
            "self._check_weight_transfer_engine(",
            "self._init_workspace_and_model_runner(",
        ],
    },
    "worker/sleep.py": {
        "vllm.model_executor.layers.rotary_embedding": ["_ROPE_DICT[key]"],
    },
    "model_loader/reload.py": {
        "vllm.model_executor.model_loader.default_loader": ["model.load_weights("],
    },
    "model_loader/quant_layer_trackers.py": {
        "vllm.model_executor.layers.linear": ['"weight_loader"', "param.weight_loader"],
        "vllm.model_executor.models.utils": ['"weight_loader"'],
    },
    "model_loader/loader.py": {
        "vllm.model_executor.model_loader.default_loader:DefaultModelLoader": [
            "def _prepare_weights("
        ],
        "vllm.model_executor.layers.linear:RowParallelLinear": ["self.bias"],
    },
    "model_loader/packing.py": {
        "vllm.model_executor.layers.linear": ["partial(self.quant_method.apply,"],
        "vllm.model_executor.layers.vocab_parallel_embedding": ["self.quant_method.embedding("],
    },
    "quantization/norm_quant.py": {
        "vllm.model_executor.layers.layernorm:RMSNorm": ["self.variance_epsilon"],
        "vllm.model_executor.layers.rotary_embedding": ["Phi3LongRoPEScaledRotaryEmbedding("],
        "vllm.model_executor.layers.linear:ReplicatedLinear": ["def __init__("],
    },
    "layers/rope.py": {
        "vllm.model_executor.layers.rotary_embedding:RotaryEmbedding._compute_cos_sin_cache": [
            "def "
        ],
        "vllm.model_executor.models.qwen3:Qwen3Attention.forward": [_QKV_SPLIT, _AFTER_QK_NORMS],
        "vllm.model_executor.models.qwen3_moe:Qwen3MoeAttention.forward": [
            _QKV_SPLIT,
            _AFTER_QK_NORMS,
        ],
        "vllm.model_executor.models.qwen3_dflash:DFlashQwen3Attention.forward": [
            "q, k, v = qkv.split([self.q_size, self.kv_size, self.kv_size], dim=-1)",
            "q, k = self.rotary_emb(positions, q, k)",
            "if self.v_scale is not None:",
        ],
        "vllm.model_executor.models.qwen3_next:Qwen3NextAttention": [
            "q, k, v, gate = self._project_qkv_gate(qkv, positions)",
            "q, gate = torch.chunk(q_gate, 2, dim=-1)",
            "self.attn_output_gate =",
        ],
    },
    "layers/convolution.py": {
        "vllm.model_executor.layers.conv": ["class Conv2dLayer(ConvLayerBase)", "F.conv2d("],
    },
    "models/mtp.py": {
        f"vllm.model_executor.models.{name}_mtp": ["inputs_embeds[positions == 0] = 0"]
        for name in ("ernie", "glm4_moe_lite", "hy_v3")
    },
    "models/whisper.py": {
        "vllm.model_executor.models.whisper": [
            "self.embed_tokens = nn.Embedding(",
            "self.attn = WhisperEncoderAttention(",
            "kv, _ = self.kv_proj(encoder_hidden_states)\n            k, v = kv.split(",
        ],
        "vllm.model_executor.models.cohere_asr": [
            "self.token_embedding = nn.Embedding(",
            "def _call_hf_processor(",
            "def _get_mm_fields_config(",
            'processed["audio_pcm"] = waveforms',
            "self.encoder_frame_cap =",
        ],
        "vllm.model_executor.models.cohere_asr:CohereASRCrossAttention.forward": [
            "kv, _ = self.kv_proj(encoder_hidden_states)\n            k, v = kv.split(",
        ],
    },
    "layers/logits.py": {
        "vllm.model_executor.layers.logits_processor:LogitsProcessor": ["self._get_logits("],
    },
    "layers/mamba.py": {
        "vllm.model_executor.layers.mamba.mamba_mixer2": [
            "self.conv1d = ",
            "num_spec=self.num_spec",
        ],
        "vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn": [
            ".gdn_prefill_backend",
            "self.num_spec,",
        ],
        "torch.nn.modules.module": ["def register_module_module_registration_hook("],
    },
    "layers/mla.py": {
        "vllm.model_executor.layers.mla:MultiHeadLatentAttentionWrapper.__init__": [
            "mla_modules.kv_b_proj"
        ],
        "vllm.model_executor.models.llama:LlamaDecoderLayer.forward": [
            "self.input_layernorm(",
            "self.self_attn(",
            "self.post_attention_layernorm(",
            "self.mlp(",
        ],
    },
    "models/gemma4.py": {
        "vllm.model_executor.models.gemma4": [
            "custom_routing_function=self.router.routing_function",
            "per_layer_embeds = self.get_per_layer_inputs(input_ids)",
            "return self.self_decoder.get_per_layer_inputs(input_ids)",
            "torch.tensor(self.hidden_size_per_layer_input**0.5)",
        ],
        "vllm.model_executor.layers.fused_moe.router.custom_routing_router": [
            "self.custom_routing_function(\n            hidden_states=hidden_states,"
        ],
        "vllm.model_executor.models.gemma4_mm": [
            "self._normalize_pixel_values(pixel_values, self.model_dtype)",
            "(2 * (pixel_values - 0.5)).to(self.model_dtype)",
            "self.config._attn_implementation, eager_attention_forward",
            "attention_mask=~pad_tensor,",
        ],
    },
    "models/dots3_note.py": {
        "vllm.model_executor.models.deepseek_v2:DeepseekV2DecoderLayer.__init__": [
            "attn_cls = DeepseekV2MLAAttention",
            "self.self_attn = attn_cls(\n            vllm_config=vllm_config,",
            "layer_idx >= config.first_k_dense_replace",
        ],
        "vllm.model_executor.models.deepseek_v2:DeepseekV2MLAAttention.__init__": [
            'self.is_v32 = hasattr(config, "index_topk")',
            "self.mla_attn = MultiHeadLatentAttentionWrapper(",
        ],
        "vllm.transformers_utils.config": ["config_class = _CONFIG_REGISTRY[model_type]"],
    },
    "layers/indexer.py": {
        "vllm.model_executor.models.deepseek_v2:Indexer.__init__": [
            "self.wq_b = ",
            "self.k_norm = ",
            "self.k_cache = ",
            "self.topk_tokens = ",
        ],
        "vllm.model_executor.layers.sparse_attn_indexer:init_indexer_wk_weights_proj": [
            "indexer.wk = bf16_linear(",
            "indexer.weights_proj = ",
        ],
        "vllm.model_executor.models.deepseek_v2:DeepseekV2MLAAttention.__init__": [
            '_index_topk_pattern[layer_id] == "S"',
            'is_neox_style=not getattr(config, "indexer_rope_interleave", False)',
        ],
    },
    "models/gpt_oss_config.py": {
        "vllm.config:VllmConfig": ["MODELS_CONFIG_MAP.get(architecture, None)"],
        "vllm.model_executor.models.config:GptOssForCausalLMConfig": [
            "getattr(compilation_config, name) is None",
            '"prefill_cudagraph_capture_token_sizes",',
        ],
    },
    "moe/expert_parallel.py": {
        "vllm.model_executor.layers.fused_moe.runner.moe_runner": [
            "def _maybe_apply_routed_scale_to_output(",
            "fused_output *= self.routed_scaling_factor",
        ],
        "vllm.model_executor.layers.attention:Attention.__init__": ["self.sliding_window = "],
        "vllm.model_executor.models.deepseek_v2:DeepseekV2MLP.forward": [
            "x = self.act_fn(gate_up)\n        x, _ = self.down_proj(x)"
        ],
        "vllm.model_executor.models.glm4_moe:Glm4MoeMLP.forward": [
            "x = self.act_fn(gate_up)\n        x, _ = self.down_proj(x)"
        ],
        "vllm.model_executor.models.qwen3_moe:Qwen3MoeMLP.forward": [
            "(self.act_fn, gate_up, self.down_proj)\n        out, _ = self.down_proj(out)"
        ],
        "vllm.model_executor.layers.fused_moe.runner.shared_experts:SharedExperts": [
            "self._layer = "
        ],
    },
    "distributed/finegrained_tp.py": {
        "vllm.model_executor.layers.linear:RowParallelLinear.__init__": [
            "self.tp_rank = ",
            "self.tp_size = ",
            "self.reduce_results = ",
        ],
    },
    "lora/layers.py": {
        "vllm.model_executor.layers.linear:RowParallelLinear.forward": ["self.reduce_results"],
    },
    "distributed/flashcomm.py": {
        "vllm.model_executor.models.llama:LlamaDecoderLayer.forward": [
            "self.input_layernorm(",
            "self.post_attention_layernorm(",
        ],
    },
    "models/dflash.py": {
        "vllm.model_executor.models.qwen3_dflash": [
            "self.causal = causal",
            "self.mask_embedding = nn.Parameter(",
            "self._hidden_norm_weight = self.hidden_norm.weight.data",
            "all_v.mul_(v_scale)",
        ],
        "vllm.model_executor.models.qwen3_dspark:Qwen3DSparkModel": ["self.confidence_head ="],
    },
    "model_runner/spec_decode/loading.py": {
        "torch.nn:Module._call_impl": ["self._forward_hooks", "self._forward_pre_hooks"],
    },
    "lora/manager.py": {
        "vllm.lora.model_manager": [
            "self._create_lora_modules(",
            "self._get_punica_wrapper(",
            "self._get_text_lora_names",
            "self._match_target_modules(",
            "self._create_merged_loras_inplace(",
            "self._registered_adapters",
            "self._active_adapters",
        ],
        "vllm.lora.worker_manager": ["self._load_adapter(", "self._adapter_manager"],
        "vllm.lora.request": ["class _TensorLoRARequest", "_peft_config", "_lora_tensors"],
    },
    "transfer/stores/lmcache.py": {
        "lmcache/inprocess/integration/vllm/vllm_v1_adapter.py": [
            "def _init_connector_state(",
            "def _setup_metrics(",
            "self._layerwise_save_storers",
            "self.layerwise_retrievers",
            "self._manager",
            "resumed_req_ids",
        ],
        "lmcache/inprocess/v1/manager.py": ["self._init_failed ", "self._init_failed_reason"],
        "vllm.distributed.kv_transfer.kv_connector.v1.lmcache_connector": [
            "self._lmcache_engine",
            "self._kv_cache_events",
        ],
    },
    "check/launch.py": {
        "vllm.model_executor.models.registry:_LazyRegisteredModel": [
            "def inspect_model_cls(",
            "_ModelInfo.from_model_cls(",
        ],
        "vllm.v1.engine.core:EngineCore._initialize_kv_caches": ["self.model_executor"],
    },
    "check/fake_process_group.py": {
        "vllm.distributed.parallel_state": ['"gloo"'],
        "torch/_C/_distributed_c10d.pyi": ["def _create_work_from_future("],
        "vllm.transformers_utils.repo_utils": ["def with_retry("],
    },
    "backends/ascend/compiler.py": {
        "torch_npu/dynamo/__init__.py": ["def _register_backends("],
        "torch/_functorch/config.py": ["check_custom_op_aliasing"],
        "torch.fx.graph_module:GraphModule.recompile": ["cls.forward = "],
    },
    "backends/ascend/attention.py": {
        "torch_npu/op_plugin/atb/_atb_ops.py": [
            "_npu_reshape_and_cache",
            "_npu_flash_attention_v3",
            "_npu_flash_attention_unpad",
            "_npu_paged_attention_splitfuse",
        ],
        "torch_npu/_op_plugin_docs.py": ["_npu_fused_infer_attention_score_get_max_workspace"],
    },
    "backends/ascend/formats.py": {
        "torch_npu/npu/_graph_tree.py": ["_C._construct_storage_from_data_pointer"],
        "torch_npu/npu/graphs.py": ["_weak_ref_tensor"],
        "torch/jit/_script.py": ["torch._C.ScriptList(obj)"],
        "torch_npu/npu/memory.py": ["_C._npu_customAllocator"],
    },
    "backends/ascend/mc2.py": {
        "torch/_C/_distributed_c10d.pyi": ["def _get_backend("],
        "torch_npu/dynamo/torchair/_ge_concrete_graph/hcom_utils.py": [".get_hccl_comm_name("],
    },
    "backends/cpu/graphs.py": {
        "torch.utils._python_dispatch": ["class TorchDispatchMode", "def _disable_current_modes("],
        "torch._ops:OpOverload": ["self._schema"],
        "torch.utils._pytree": [
            "def tree_leaves(",
            "def tree_map_only(",
            "def tree_flatten(",
            "def tree_unflatten(",
        ],
    },
    "simulator/dispatch.py": {
        "torch.library:Library": ["def _destroy(", "allow_override"],
        "torch/_C/__init__.pyi": [
            "def _dispatch_get_all_op_names(",
            "def _dispatch_has_kernel_for_dispatch_key(",
            "def _construct_storage_from_data_pointer(",
        ],
        "torch/_C/_VariableFunctions.pyi": ["def _scaled_dot_product_flash_attention_for_cpu("],
    },
    "../vllm_cann_no_cann.pth": {
        "torch/__init__.py": ["TORCH_DEVICE_BACKEND_AUTOLOAD"],
    },
}
CASES = [
    pytest.param(place, code, id=f"{file}-{code.strip()}")
    for file, places in REACHES.items()
    for place, snippets in places.items()
    for code in snippets
]


@cache
def source_of(place):
    """A file is read without importing it, since torch_npu cannot be imported without CANN."""
    if "/" not in place:
        return inspect.getsource(pkgutil.resolve_name(place))
    package = place.partition("/")[0]
    if package == "lmcache" and platform.machine() != "x86_64":
        pytest.skip("LMCache is installed only on x86-64")
    return distribution(package).locate_file(place).read_text()


@pytest.mark.parametrize(("place", "code"), CASES)
def test_a_place_without_a_hook_is_still_as_the_plugin_assumes(place, code):
    is_there = code in source_of(place)
    assert is_there, f"{place} no longer contains {code!r}"


def test_gloo_has_the_private_options_that_the_simulator_sets():
    assert {"_devices", "_threads", "_timeout"} <= set(dir(ProcessGroupGloo._Options))


def test_the_docs_list_the_same_reaches_in_files_that_exist():
    table = (ROOT / "docs/upgrading.md").read_text().partition("## Where vLLM has no hook")[2]
    rows = [re.findall("`(.+?)`", cell) for cell in re.findall(r"^\| (`.*?) \|", table, re.M)]
    assert [files[0] for files in rows] == list(REACHES)
    for files in rows:
        assert all((ROOT / "src/vllm_cann" / file).is_file() for file in files), files


@pytest.mark.parametrize("hard_fail", [False, True])
@pytest.mark.parametrize(
    "variable",
    [
        "VLLM_LOGGING_LEVEL=INFO",
        "VLLM_USE_V1=1",
        "VLLM_USE_V2_MODEL_RUNNER=0",
        "VLLM_USE_V2_MODEL_RUNNER=1",
        *(f"{name}=1" for name in envs.removed_environment_variables),
    ],
)
def test_vllms_variables_are_checked_as_vllm_checks_them(monkeypatch, log, variable, hard_fail):
    for name in [name for name in os.environ if name.startswith("VLLM_CANN_")]:
        monkeypatch.delenv(name)
    name, value = variable.split("=")
    monkeypatch.setenv(name, value)

    def outcome(checker):
        mentions = log().count(name)
        try:
            checker.validate_environ(hard_fail)
        except ValueError as error:
            return "refused", name in str(error)
        return "accepted", log().count(name) - mentions

    assert outcome(CannPlatform) == outcome(Platform)


def test_a_given_failure_policy_is_told_from_the_equal_default():
    default, given = KVTransferConfig(), KVTransferConfig(kv_load_failure_policy="fail")
    assert default.kv_load_failure_policy == "fail"
    assert is_policy_given(given) and not is_policy_given(default)


def test_the_mtp_layers_that_assign_through_a_mask_fill_instead():
    from vllm_cann.models import mtp

    rows = torch.ones(3, 2)
    with torch.profiler.profile() as profile, mtp._MaskedFillMode():
        rows[torch.tensor([4, 0, 1]) == 0] = 0
    assert rows.tolist() == [[1, 1], [0, 0], [1, 1]]
    assert "aten::index_put_" not in {event.name for event in profile.events()}
