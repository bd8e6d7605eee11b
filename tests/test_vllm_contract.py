"""Fails when vLLM sends something new, or changes a part that the plugin reaches into."""

import inspect
import pkgutil
from dataclasses import fields

import pytest
from vllm import SamplingParams
from vllm.config import KVTransferConfig
from vllm.v1.core.sched.output import CachedRequestData, NewRequestData, SchedulerOutput

from vllm_cann.config.failure_policy import is_policy_given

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


# The places of docs/upgrading.md that have no hook: a function of vLLM's, and what its source must
# hold for the plugin's reach to take effect.
REACHES = [
    ("v1.executor.multiproc_executor:MultiprocExecutor", "if resp_call_id < call_id:"),
    ("v1.engine.core:EngineCore.__init__", ".register_failure_callback("),
    ("v1.engine.core:EngineCore.__init__", "scheduler_config.get_scheduler_cls()"),
    ("v1.engine.core:EngineCoreProc.__init__", "self.process_input_sockets"),
    ("v1.engine.core_client:MPClient.__init__", "self.start_engine_core_monitor()"),
    ("entrypoints.launchers.api_server.entry", "await serve_http("),
    ("entrypoints.launchers.dp_supervisor", "DPSupervisor(args).run()"),
    ("entrypoints.launchers.dp_supervisor", 'name=f"APIServer_DPRank_'),
    ("entrypoints.cli.serve:ServeSubcommand.cmd", " run_headless(args)"),
    ("entrypoints.cli.serve:ServeSubcommand.cmd", " run_multi_api_server(args)"),
    ("entrypoints.cli.serve:ServeSubcommand.cmd", "(run_server(args))"),
    ("entrypoints.serve.instrumentator.health", '"/health"'),
    ("utils.argparse_utils:FlexibleArgumentParser", "self.load_config_file(file_path)"),
    ("engine.arg_utils:EngineArgs.create_engine_config", ".pre_register_and_update()"),
    ("entrypoints.llm:LLM.__init__", "chat_template:"),
    ("entrypoints.llm:LLM._run_completion", "def "),
    ("entrypoints.llm:LLM._run_chat", "def "),
    ("entrypoints.llm:LLM._render_and_run_requests", "def "),
    ("entrypoints.llm:LLM._run_tiling_engine", "def "),
    ("v1.engine.llm_engine:LLMEngine.step", "self.output_processor.process_outputs("),
    ("sampling_params:SamplingParams", "return self._stop_token_ids_set"),
    ("renderers.base", "mm_processor_cache_gb == 0"),
]


@pytest.mark.parametrize(("place", "code"), REACHES)
def test_a_place_without_a_hook_is_still_as_the_plugin_assumes(place, code):
    assert code in inspect.getsource(pkgutil.resolve_name(f"vllm.{place}"))


def test_a_given_failure_policy_is_told_from_the_equal_default():
    default, given = KVTransferConfig(), KVTransferConfig(kv_load_failure_policy="fail")
    assert default.kv_load_failure_policy == "fail"
    assert is_policy_given(given) and not is_policy_given(default)
