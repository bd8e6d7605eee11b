"""Steps at the longest context, which the engine's own rehearsal does not reach."""

from typing import Any

from vllm.config import VllmConfig
from vllm.pooling_params import PoolingParams
from vllm.sampling_params import SamplingParams
from vllm.utils.math_utils import cdiv
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig


def take_steps(config: VllmConfig, plan: KVCacheConfig, worker: Any) -> None:
    """The last chunk of the longest prompt, and then a full batch of decodes."""
    model, limits, drafts = (
        config.model_config,
        config.scheduler_config,
        config.num_speculative_tokens,
    )
    speculation, budget = config.speculative_config, limits.max_num_batched_tokens
    extra = speculation.max_num_new_slots_for_drafting if speculation else 0
    length, pooling = model.max_model_len - drafts - extra, None
    if model.runner_type == "pooling":
        pooling = PoolingParams(task=model.get_pooling_task(worker.get_supported_tasks()))
        pooling.verify(model)
        length = min(length, budget)
    requests = min(limits.max_num_seqs, budget // (1 + drafts + extra))
    blocks = tuple(
        [1 + n % (plan.num_blocks - 1) for n in range(cdiv(model.max_model_len, group.block_size))]
        for group in plan.kv_cache_groups
    )
    prompt, finished = [0] * length, set[str]()
    phases = [("prefill", 1, min(length, budget - extra), 0), ("decode", requests, 1, drafts)]
    for phase, count, tokens, guesses in phases[: 1 if pooling else 2]:
        step = SchedulerOutput.make_empty()
        step.finished_req_ids, finished = finished, {f"{phase}{n}" for n in range(count)}
        for name in sorted(finished):
            step.num_scheduled_tokens[name] = tokens + guesses
            step.scheduled_spec_decode_tokens[name] = [0] * guesses
            request = NewRequestData(
                req_id=name,
                prompt_token_ids=prompt,
                prefill_token_ids=prompt,
                mm_features=[],
                sampling_params=None if pooling else SamplingParams(),
                pooling_params=pooling,
                block_ids=blocks,
                num_computed_tokens=length - tokens,
                lora_request=None,
            )
            step.scheduled_new_reqs.append(request)
        step.total_num_scheduled_tokens = count * (tokens + guesses)
        if output := worker.execute_model(step) or worker.sample_tokens(None):
            output.get_output()
