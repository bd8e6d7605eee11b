"""Fails when vLLM sends or accepts something new, which the runner would silently ignore."""

from dataclasses import fields

import pytest
from vllm import SamplingParams
from vllm.v1.core.sched.output import CachedRequestData, NewRequestData, SchedulerOutput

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
    """,
    NewRequestData: """
        req_id prompt_token_ids prefill_token_ids sampling_params block_ids num_computed_tokens
        mm_features pooling_params lora_request

        prompt_embeds prompt_is_token_ids replay_start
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
