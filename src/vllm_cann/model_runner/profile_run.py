"""Dummy scheduler outputs for the profile run.

The largest takes as much memory as any real step.
"""

from collections.abc import Sequence
from itertools import count, islice
from typing import Any

from vllm.config import VllmConfig
from vllm.pooling_params import PoolingParams
from vllm.sampling_params import SamplingParams
from vllm.utils.math_utils import cdiv
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput

from vllm_cann.model_runner.sample.prompt_logprobs import ROWS_AT_ONCE


def add_request(
    step: SchedulerOutput,
    name: str,
    params: SamplingParams | PoolingParams,
    blocks: tuple[list[int], ...],
    prompt: list[int],
    *,
    computed: int = 0,
    drafts: int = 0,
) -> None:
    """Add a new request to `step`, scheduling the rest of its prompt and `drafts` draft tokens."""
    step.num_scheduled_tokens[name] = tokens = len(prompt) - computed + drafts
    step.total_num_scheduled_tokens += tokens
    step.scheduled_spec_decode_tokens[name] = [0] * drafts
    request = NewRequestData(
        req_id=name,
        prompt_token_ids=prompt,
        prefill_token_ids=prompt,
        mm_features=[],
        sampling_params=params if isinstance(params, SamplingParams) else None,
        pooling_params=params if isinstance(params, PoolingParams) else None,
        block_ids=blocks,
        num_computed_tokens=computed,
        lora_request=None,
    )
    step.scheduled_new_reqs.append(request)


def pooling_params(config: VllmConfig, tasks: Sequence[Any]) -> PoolingParams | None:
    if (model := config.model_config).runner_type != "pooling":
        return None
    params = PoolingParams(task=model.get_pooling_task(tuple(tasks)))
    params.verify(model)
    return params


def num_draft_slots(config: VllmConfig) -> int:
    """The tokens per request that the scheduler reserves for a draft model's extra input."""
    spec_config = config.speculative_config
    return spec_config.max_num_new_slots_for_drafting if spec_config else 0


def largest_step(config: VllmConfig, tasks: Sequence[Any]) -> tuple[SchedulerOutput, int]:
    """A step with the most tokens and requests and every sampling option, and its block count."""
    limits = config.scheduler_config
    model = config.model_config
    extra = num_draft_slots(config)
    longest = model.max_model_len - extra
    requests = min(limits.max_num_seqs, limits.max_num_batched_tokens // (1 + extra))
    tokens = min(limits.max_num_batched_tokens - requests * extra, requests * longest)
    processors: dict[str, Any] = {
        "allowed_token_ids": [0],
        "logit_bias": {0: 1},
        "presence_penalty": 1,
    }
    processors |= {"_bad_words_token_ids": [[1, 1]], "min_tokens": 1, "stop_token_ids": [1]}
    params = SamplingParams(
        top_k=model.get_vocab_size() - 1, top_p=0.9, min_p=0.01, logprobs=1, **processors
    )
    scoring = params.clone()
    scoring.prompt_logprobs = 1
    # The first request is long enough to fill one slice of prompt logprobs. The others share the
    # remaining tokens evenly.
    first = max(cdiv(tokens, requests), min(ROWS_AT_ONCE + 1, longest, tokens - requests + 1))
    share, larger = divmod(tokens - first, max(1, requests - 1))
    step = SchedulerOutput.make_empty()
    blocks = count(1)
    pooling = pooling_params(config, tasks)
    for number in range(requests):
        length = share + (number <= larger) if number else first
        drafts = min(config.num_speculative_tokens, length - 1)
        block_ids = list(islice(blocks, cdiv(length, config.cache_config.block_size)))
        request_params = pooling or (params if number else scoring)
        prompt = [0] * (length - drafts)
        add_request(step, str(number), request_params, (block_ids,), prompt, drafts=drafts)
    return step, next(blocks) + config.num_speculative_tokens  # each draft may need a Mamba state
