"""Runs steps at the longest context, which the engine's profile run does not reach."""

from typing import Any

from vllm.config import VllmConfig
from vllm.sampling_params import SamplingParams
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig

from vllm_cann.model_runner.profile_run import add_request, num_draft_slots, pooling_params


def take_steps(config: VllmConfig, plan: KVCacheConfig, worker: Any) -> None:
    """Runs the last chunk of the longest prompt, and then a full batch of decodes."""
    model = config.model_config
    limits = config.scheduler_config
    drafts = config.num_speculative_tokens
    extra = num_draft_slots(config)
    length = model.max_model_len - drafts - extra
    budget = limits.max_num_batched_tokens
    if pooling := pooling_params(config, worker.get_supported_tasks()):
        length = min(length, budget)
    requests = min(limits.max_num_seqs, budget // (1 + drafts + extra))
    groups = worker.model_runner.state.req_states.groups
    counts = (g.table_columns(model.max_model_len, drafts) // g.pages_per_block for g in groups)
    blocks = tuple([1 + n % (plan.num_blocks - 1) for n in range(count)] for count in counts)
    prompt = [0] * length
    finished = set[str]()
    phases = [("prefill", 1, min(length, budget - extra), 0), ("decode", requests, 1, drafts)]
    for phase, count, tokens, num_drafts in phases[: 1 if pooling else 2]:
        step = SchedulerOutput.make_empty()
        step.finished_req_ids = finished
        finished = {f"{phase}{n}" for n in range(count)}
        for name in sorted(finished):
            params = pooling or SamplingParams()
            add_request(
                step, name, params, blocks, prompt, computed=length - tokens, drafts=num_drafts
            )
        if output := worker.execute_model(step) or worker.sample_tokens(None):
            output.get_output()
