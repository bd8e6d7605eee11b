"""A made-up step that takes as much memory as any real one."""

from itertools import count, islice
from typing import Any

from vllm.config import VllmConfig
from vllm.sampling_params import SamplingParams
from vllm.utils.math_utils import cdiv
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput

from vllm_cann.worker.sampling.prompts import ROWS_AT_ONCE


def largest_step(config: VllmConfig) -> tuple[SchedulerOutput, int]:
    """The most tokens and requests, with every sampling option; and the blocks that it needs."""
    limits, model = config.scheduler_config, config.model_config
    # As the scheduler does, leave room for the token that a draft model adds to a request.
    extra = (
        config.speculative_config.max_num_new_slots_for_drafting if config.speculative_config else 0
    )
    longest = model.max_model_len - extra
    requests = min(limits.max_num_seqs, limits.max_num_batched_tokens // (1 + extra))
    tokens = min(limits.max_num_batched_tokens - requests * extra, requests * longest)
    rules: dict[str, Any] = {"allowed_token_ids": [0], "logit_bias": {0: 1}, "presence_penalty": 1}
    rules |= {"_bad_words_token_ids": [[1, 1]], "min_tokens": 1, "stop_token_ids": [1]}
    params = SamplingParams(
        top_k=model.get_vocab_size() - 1, top_p=0.9, min_p=0.01, logprobs=1, **rules
    )
    scoring = params.clone()
    scoring.prompt_logprobs = 1
    # One request is long enough to fill a slice of prompt scores, and the others are even.
    first = max(cdiv(tokens, requests), min(ROWS_AT_ONCE + 1, longest, tokens - requests + 1))
    share, larger = divmod(tokens - first, max(1, requests - 1))
    step, blocks = SchedulerOutput.make_empty(), count(1)
    for number in range(requests):
        length = share + (number <= larger) if number else first
        step.num_scheduled_tokens[str(number)] = length
        drafts = min(config.num_speculative_tokens, length - 1)
        step.scheduled_spec_decode_tokens[str(number)] = [0] * drafts
        step.scheduled_new_reqs.append(
            NewRequestData(
                req_id=str(number),
                prompt_token_ids=[0] * (length - drafts),
                prefill_token_ids=[0] * (length - drafts),
                mm_features=[],
                sampling_params=params if number else scoring,
                pooling_params=None,
                block_ids=(list(islice(blocks, cdiv(length, config.cache_config.block_size))),),
                num_computed_tokens=0,
                lora_request=None,
            )
        )
    step.total_num_scheduled_tokens = tokens
    return step, next(blocks)
