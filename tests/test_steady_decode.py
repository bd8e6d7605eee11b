"""The scheduler's short path gives what vLLM's own gives, step for step."""

import random
from collections import deque
from dataclasses import fields

import pytest
import torch
from msgspec.structs import asdict
from vllm import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheGroup
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager

from tests.engines import configure

BLOCK, LONGEST, EOS, STOP = 16, 96, 2, 3


def make_scheduler(config, blocks, **options):
    config.cache_config.num_gpu_blocks = blocks
    spec = AttentionSpec(block_size=BLOCK, num_kv_heads=1, head_size=32, dtype=torch.half)
    group = KVCacheGroup.from_layers({"0": FullAttentionManager.layer_config(spec)})
    cache = KVCacheConfig(blocks, [], [group])
    cls = config.scheduler_config.get_scheduler_cls()
    return cls(config, cache, StructuredOutputManager(config), BLOCK, **options)


def plain_values(thing):
    """Every attribute that is a number or a list, so that one which vLLM adds is compared too."""
    values = vars(thing).items()
    return {
        name: list(value) if isinstance(value, list) else value
        for name, value in values
        if isinstance(value, int | list) and name != "events"
    }


def history(config, blocks, has_short_path):
    """All that a scheduler says and keeps, while requests arrive, stop and are aborted."""
    scheduler = make_scheduler(config, blocks)
    assert scheduler.has_short_path
    scheduler.has_short_path = has_short_path
    hasher = get_request_block_hasher(BLOCK, sha256, 0)
    chance = random.Random(0)
    in_flight = deque()
    records = []
    for number in range(1500):
        if chance.random() < (0.3 if number % 300 < 100 else 0.03):
            prompt = [5] * chance.choice([0, 32]) + chance.choices(
                range(9), k=chance.randint(1, 40)
            )
            params = SamplingParams(max_tokens=chance.randint(1, 90), stop_token_ids=[STOP])
            params.update_from_generation_config({}, EOS)
            client = chance.randrange(2)
            request = Request(str(number), prompt, params, None, client, block_hasher=hasher)
            scheduler.add_request(request)
        if scheduler.requests and chance.random() < 0.02:
            victim = chance.choice(sorted(scheduler.requests))
            scheduler.finish_requests(victim, RequestStatus.FINISHED_ABORTED)
        if chance.random() < 0.005:
            scheduler.recompute(next(iter(scheduler.running))) if scheduler.running else None
        if number % 200 in (50, 53):
            is_paused = number % 200 == 50
            scheduler.set_pause_state(PauseState.PAUSED_ALL if is_paused else PauseState.UNPAUSED)

        step = scheduler.schedule()
        told = {field.name: getattr(step, field.name) for field in fields(step)}
        told["scheduled_new_reqs"] = [
            (new.req_id, new.block_ids) for new in step.scheduled_new_reqs
        ]
        records.append(repr(told | {"scheduled_cached_reqs": vars(step.scheduled_cached_reqs)}))
        ids = list(step.num_scheduled_tokens)
        tokens = [
            [] if scheduler.requests[name].is_prefill_chunk else [chance.randrange(150)]
            for name in ids
        ]
        in_flight.append((step, ModelRunnerOutput(ids, tokens)))
        if len(in_flight) == config.max_concurrent_batches:
            outputs = scheduler.update_from_output(*in_flight.popleft())
            records.append(
                {
                    (client, output.request_id): asdict(output)
                    for client, batch in outputs.items()
                    for output in batch.outputs
                }
            )
        records.append({name: plain_values(one) for name, one in scheduler.requests.items()})
        records.append((scheduler.current_step, scheduler._idle_step is None))
        pool = scheduler.kv_cache_manager.block_pool
        records.append([(block.ref_cnt, block.block_hash) for block in pool.blocks])
    return records, scheduler.num_steady_steps


@pytest.mark.parametrize(
    ("blocks", "options"),
    [
        (100, {"async_scheduling": True}),
        (100, {"async_scheduling": False}),
        (22, {"async_scheduling": True, "enable_prefix_caching": False}),  # it preempts
        (100, {"additional_config": {"ascend_scheduler_config": {"enabled": True}}}),
    ],
)
def test_the_short_path_changes_nothing(tiny, blocks, options):
    sizes = {"max_model_len": LONGEST, "max_num_seqs": 6, "max_num_batched_tokens": 48}
    config = configure(tiny("qwen2"), block_size=BLOCK, **sizes | options)
    init_none_hash(sha256)
    expected, _ = history(config, blocks, has_short_path=False)
    found, steady_steps = history(config, blocks, has_short_path=True)
    assert steady_steps > 300
    for ours, theirs in zip(found, expected, strict=True):
        assert ours == theirs


class UsersScheduler(Scheduler):
    pass


def test_a_user_s_scheduler_sees_every_step(tiny):
    config = configure(tiny("qwen2"), block_size=BLOCK, scheduler_cls=UsersScheduler)
    assert not make_scheduler(config, 100).has_short_path


def test_no_dp_rank_admits_a_request_while_one_is_full(tiny):
    config = configure(tiny("qwen2"), block_size=BLOCK, max_num_seqs=2)
    config.additional_config = {"scheduler_config": {"enable_balance_scheduling": True}}
    full, idle = ranks = [make_scheduler(config, 100) for _ in range(2)]

    def add(scheduler, name):
        scheduler.add_request(Request(name, [5, 6], SamplingParams(), None))

    def admitted_on_the_idle_rank():
        states = [rank.collect_dp_state() for rank in ranks]
        idle.update_dp_state(states, all_idle=False)
        return [new.req_id for new in idle.schedule().scheduled_new_reqs]

    add(full, "first")
    add(full, "second")
    full.schedule()
    add(idle, "late")
    assert admitted_on_the_idle_rank() == []
    full.finish_requests("first", RequestStatus.FINISHED_ABORTED)
    assert admitted_on_the_idle_rank() == ["late"]
