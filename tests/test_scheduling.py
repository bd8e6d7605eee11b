"""The prefill-first scheduler: its steps, its options, and an engine that runs it."""

import random
from collections import deque
from typing import NamedTuple

import pytest
import torch
from vllm.lora.request import LoRARequest
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheGroup
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager

from tests.engines import (
    configure,
    engine,
    generate,
    greedy,
    random_prompts,
    scheduler_of,
    tokens_of,
)
from vllm_cann import LaunchError
from vllm_cann.scheduler.outputs import StepMetadata, StepReport
from vllm_cann.scheduler.prefill_first import (
    MOST_PREFILLS_IN_A_ROW,
    MOST_TIMES_OVERTAKEN,
    AsyncPrefillFirstScheduler,
    PrefillFirstScheduler,
)

BLOCK, BUDGET = 16, 64


def prefill_first(**keys):
    return {"additional_config": {"ascend_scheduler_config": {"enabled": True} | keys}}


class Step(NamedTuple):
    kind: str
    tokens: dict[str, int]


class Driver:
    """Steps a real scheduler as the engine core does. Every sampled token is 7."""

    def __init__(self, config, blocks, groups):
        config.cache_config.num_gpu_blocks = blocks
        spec = AttentionSpec(block_size=BLOCK, num_kv_heads=1, head_size=32, dtype=torch.half)
        layer = FullAttentionManager.layer_config(spec)
        cache = [KVCacheGroup.from_layers({str(n): layer}) for n in range(groups)]
        self.scheduler = config.scheduler_config.get_scheduler_cls()(
            config, KVCacheConfig(blocks, [], cache), StructuredOutputManager(config), BLOCK
        )
        init_none_hash(sha256)
        self._hasher = get_request_block_hasher(BLOCK, sha256, config.num_hash_lookahead_tokens)
        self._config, self._in_flight, self._chance = config, deque(), random.Random(0)
        self.requests, self.output = {}, None

    def add(self, name, prompt, tokens=100, adapter=None):
        if isinstance(prompt, int):
            (prompt,) = random_prompts([prompt], seed=len(self.requests))
        adapter = adapter and LoRARequest(str(adapter), adapter, "unread")
        self.requests[name] = request = Request(
            name, prompt, greedy(tokens), None, lora_request=adapter, block_hasher=self._hasher
        )
        self.scheduler.add_request(request)
        return request

    def step(self, throttle=False):
        scheduler = self.scheduler
        decoding = {r.request_id for r in scheduler.running if not r.is_prefill_chunk}
        self.output = output = scheduler.schedule(throttle)
        tokens = output.num_scheduled_tokens
        kinds = {"decode" if name in decoding else "prefill" for name in tokens} or {"idle"}
        assert len(kinds) == 1
        drafts = output.scheduled_spec_decode_tokens
        counts = {name: 1 + self._chance.randint(0, len(drafts.get(name, ()))) for name in tokens}
        sampled = [[] if self.requests[n].is_prefill_chunk else [7] * counts[n] for n in tokens]
        loads = StepMetadata.of(output).loras_to_load.values()
        report = StepReport(lora_digests={one.lora_int_id: one.lora_name for one in loads})
        self._in_flight.append((output, report.added_to(ModelRunnerOutput([*tokens], sampled))))
        if len(self._in_flight) == self._config.max_concurrent_batches:
            step, result = self._in_flight.popleft()
            scheduler.update_from_output(step, result)
            if scheduler.num_spec_tokens and not self._config.scheduler_config.async_scheduling:
                proposed = [[7] * scheduler.num_spec_tokens for _ in result.req_ids]
                scheduler.update_draft_token_ids(DraftTokenIds(result.req_ids, proposed))
        return Step(kinds.pop(), tokens)

    def prefills(self, steps):
        return [step.tokens for _ in range(steps) if (step := self.step()).kind == "prefill"]

    @property
    def free_blocks(self):
        return self.scheduler.kv_cache_manager.block_pool.get_num_free_blocks()

    @property
    def waiting(self):
        return [request.request_id for request in self.scheduler.waiting]


@pytest.fixture
def driver(tiny):
    def make(keys=(), blocks=200, groups=1, **options):
        limits = {"max_model_len": 256, "max_num_batched_tokens": BUDGET, "max_num_seqs": 16}
        options = limits | {"block_size": BLOCK, "async_scheduling": False} | options
        config = configure(tiny("qwen2"), **prefill_first(**dict(keys)), **options)
        return Driver(config, blocks, groups)

    return make


# Steps


@pytest.mark.parametrize("is_async", [False, True])
def test_whole_prompts_go_first_and_skipped_ones_keep_their_order(driver, is_async):
    run = driver(async_scheduling=is_async)
    run.add("a", 10)
    assert [run.step(), run.step()] == [("prefill", {"a": 10}), ("decode", {"a": 1})]
    for name, length in zip("bcdef", (40, 50, 30, 20, 35), strict=True):
        run.add(name, length)
    assert run.step() == ("prefill", {"b": 40, "e": 20})
    assert run.waiting == ["c", "d", "f"] and not run.scheduler.deferred_waiting
    assert [run.step().tokens for _ in range(3)] == [{"c": 50}, {"d": 30}, {"f": 35}]
    assert run.step() == ("decode", dict.fromkeys("abcdef", 1))


def test_a_prompt_above_the_budget_is_chunked(driver):
    run = driver()
    run.add("long", 150), run.add("short", 30)
    assert run.prefills(4) == [{"long": 64}, {"long": 64}, {"long": 22, "short": 30}]


@pytest.mark.parametrize("is_async", [False, True])
def test_decodes_go_on_under_a_steady_flow_of_prompts(driver, is_async):
    run = driver(async_scheduling=is_async)
    run.add("first", 5), run.step()
    kinds = []
    for n in range(3 * (MOST_PREFILLS_IN_A_ROW + 1)):
        run.add(str(n), 60, tokens=1)
        kinds.append(run.step().kind)
    assert kinds == (["prefill"] * MOST_PREFILLS_IN_A_ROW + ["decode"]) * 3


@pytest.mark.parametrize("lacking", ["blocks", "an adapter slot"])
def test_a_skipped_prompt_is_overtaken_only_so_often(driver, lacking):
    adapters = {"enable_lora": True, "max_loras": 1} if lacking != "blocks" else {}
    run = driver(blocks=100 if adapters else 17, **adapters)
    ours, theirs = (1, 2) if adapters else (None, None)
    run.add("0", 8, tokens=6, adapter=theirs), run.step()
    large = run.add("large", 250, adapter=ours)  # it needs every block
    for n in range(1, 60):
        run.add(str(n), 8, tokens=6, adapter=theirs), run.step()
        if large.status == RequestStatus.RUNNING:
            break
    assert large.status == RequestStatus.RUNNING
    ahead = [name for name, request in run.requests.items() if request.num_output_tokens]
    assert MOST_TIMES_OVERTAKEN < len(ahead) <= 2 * MOST_TIMES_OVERTAKEN


@pytest.mark.parametrize(("last", "is_admitted"), [(4 * BLOCK, True), (4 * BLOCK + 1, False)])
def test_a_hundredth_of_the_blocks_is_kept_free(driver, last, is_admitted):
    run = driver(blocks=200, max_num_batched_tokens=4096)
    for n in range(13):
        run.add(str(n), 15 * BLOCK if n else 13 * BLOCK)
    run.step()
    assert run.free_blocks == 6
    run.add("last", last)
    assert run.step().kind == ("prefill" if is_admitted else "decode")


@pytest.mark.parametrize(("is_shared", "is_admitted"), [(True, True), (False, False)])
def test_cached_blocks_count_as_new_unless_another_holds_them(driver, is_shared, is_admitted):
    run = driver({"watermark": 0.25}, blocks=20, max_num_batched_tokens=256)
    prefix, other = random_prompts([8 * BLOCK + 1, 8 * BLOCK + 1], seed=99)
    run.add("gone", prefix, tokens=1), run.step()
    run.add("holder", prefix if is_shared else other), run.step()
    assert run.free_blocks == 10
    run.add("new", prefix + [5] * 20)
    assert run.step().tokens == ({"new": 21} if is_admitted else {"holder": 1})


@pytest.mark.parametrize(("new", "is_admitted"), [(2 * BLOCK, True), (2 * BLOCK + 1, False)])
def test_the_blocks_that_a_prompt_holds_are_not_asked_for_again(driver, new, is_admitted):
    run = driver({"watermark": 0}, blocks=17)
    run.add("long", 14 * BLOCK), run.prefills(3)  # it holds 12, and needs 2 of the other 4
    run.add("new", new)
    assert ("new" in run.step().tokens) == is_admitted


@pytest.mark.parametrize("groups", [1, 2])
def test_a_prefix_hit_is_not_charged_and_the_worker_gets_all_its_blocks(driver, groups):
    run, (prefix,) = driver(groups=groups), random_prompts([3 * BLOCK])
    run.add("first", prefix), run.step()
    shared = run.output.scheduled_new_reqs[0].block_ids
    run.add("other", 40), run.add("hit", prefix + [5] * 20)
    assert run.step().tokens == {"other": 40, "hit": 20}
    hit = run.output.scheduled_new_reqs[1]
    assert hit.num_computed_tokens == 3 * BLOCK and len(hit.block_ids) == groups
    assert [(ids[:3], len(ids)) for ids in hit.block_ids] == [(ids, 5) for ids in shared]


def test_the_newest_is_preempted_and_comes_back_first(driver):
    run = driver(blocks=7, max_model_len=96, enable_prefix_caching=False)
    run.add("old", 2 * BLOCK, tokens=20), run.add("new", 2 * BLOCK), run.step(), run.step()
    run.add("later", 4 * BLOCK)
    assert run.prefills(BLOCK) == [] and run.output.preempted_req_ids == {"new"}
    assert run.waiting == ["new", "later"]
    assert run.prefills(4) == [{"new": 3 * BLOCK + 1}]


@pytest.mark.parametrize(("keys", "short"), [({}, 10), ({"long_prefill_token_threshold": 15}, 15)])
def test_long_prompts_are_capped_in_a_step(driver, keys, short):
    run = driver({"max_long_partial_prefills": 1} | keys)  # 4% of 256 tokens is 10
    run.add("a", short + 1), run.add("b", short + 1), run.add("c", short)
    assert run.prefills(2) == [{"a": short + 1, "c": short}, {"b": short + 1}]


def test_pd_transfer_finishes_every_prefill_and_then_decodes_a_larger_batch(driver):
    run = driver({"enable_pd_transfer": True, "decode_max_num_seqs": 9}, max_num_seqs=2)
    for n in range(10):
        run.add(str(n), 60)
    assert len(run.prefills(9)) == 9
    assert run.step() == ("decode", {str(n): 1 for n in range(9)})


def test_prompts_wait_for_a_pause_and_for_the_prefill_interval(driver):
    run = driver()
    run.add("a", 5), run.step(), run.add("b", 5)
    assert run.step(throttle=True) == ("decode", {"a": 1})
    run.scheduler.set_pause_state(PauseState.PAUSED_NEW)
    assert run.step() == ("decode", {"a": 1})
    run.scheduler.set_pause_state(PauseState.PAUSED_ALL)
    assert run.step().kind == "idle"
    run.scheduler.set_pause_state(PauseState.UNPAUSED)
    assert run.step() == ("prefill", {"b": 5})


def test_a_prompt_that_awaits_its_kv_holds_nobody_up(driver):
    run = driver()
    run.add("remote", 5).status = RequestStatus.WAITING_FOR_REMOTE_KVS
    run.add("local", 5)
    assert [run.step(), run.step()] == [("prefill", {"local": 5}), ("decode", {"local": 1})]


@pytest.mark.parametrize(
    ("is_async", "stages", "drafts"), [(0, 1, 3), (1, 1, 0), (1, 1, 3), (0, 2, 0), (1, 2, 0)]
)
def test_random_traffic_ends_with_every_block_back(driver, tiny, is_async, stages, drafts):
    options = {"async_scheduling": bool(is_async), "pipeline_parallel_size": stages}
    if drafts:
        drafter = {"method": "draft_model", "model": tiny("qwen2")}
        options["speculative_config"] = drafter | {"num_speculative_tokens": drafts}
    run, chance = driver(blocks=24, **options), random.Random(1)
    prefixes, steps, aborted = random_prompts([40, 40]), [], set()
    while len(run.requests) < 80 or run.scheduler.has_requests():
        assert len(steps) < 5000
        if len(run.requests) < 80 and chance.random() < 0.2:
            own = chance.choices(range(3, 99), k=chance.choice([1, 9, 20, 60, 130]))
            prompt = chance.choice([[], *prefixes]) + own
            run.add(str(len(run.requests)), prompt, tokens=chance.randint(1, 60))
        if run.scheduler.requests and chance.random() < 0.01:
            aborted.add(victim := chance.choice([*run.scheduler.requests]))
            run.scheduler.finish_requests(victim, RequestStatus.FINISHED_ABORTED)
        steps.append(run.step())
    served = [request for name, request in run.requests.items() if name not in aborted]
    assert all(request.num_output_tokens == request.max_tokens for request in served)
    assert run.free_blocks == 23 and aborted and any(r.num_preemptions for r in served)
    decodes = [step.tokens for step in steps if step.kind == "decode"]
    assert max(max(tokens.values()) for tokens in decodes) == drafts + 1


# Options


@pytest.mark.parametrize(
    ("keys", "options", "words"),
    [
        ({"enabled": "maybe"}, {}, "ascend_scheduler_config.enabled cannot be 'maybe'"),
        ({"max_long_partial_prefills": 0}, {}, "max_long_partial_prefills cannot be 0"),
        ({"max_num_seqs": -1}, {}, "ascend_scheduler_config.max_num_seqs cannot be -1"),
        ({"policy": "priority"}, {}, "policy must be fcfs"),
        ({}, {"scheduling_policy": "priority"}, "policy must be fcfs"),
        ({"async_scheduling": False}, {}, "Use vLLM's --async-scheduling"),
        ({}, {"scheduler_cls": "vllm.v1.core.sched.scheduler.Scheduler"}, "--scheduler-cls"),
        ({}, {"long_prefill_token_threshold": 8}, "--long-prefill-token-threshold cannot"),
        ({}, {"cache_aware_admission_window": 8}, "--cache-aware-admission-window cannot"),
        (
            {"max_num_batched_tokens": 300},
            {"enable_chunked_prefill": False},
            r"max_num_batched_tokens \(300\) is smaller than max_model_len \(512\)",
        ),
        ({}, {"additional_config": {"ascend_scheduler_config": True}}, "cannot be True. Write"),
    ],
    ids=str,
)
def test_an_option_is_refused_by_name(tiny, keys, options, words):
    with pytest.raises(LaunchError, match=words):
        configure(tiny("qwen2"), **prefill_first(**keys) | options)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"max_num_seq": 4}, "max_num_seq has no effect on cpu. Did you mean max_num_seqs?"),
        ({"enabled": False, "max_num_seqs": 4}, 'max_num_seqs has no effect on cpu. It needs "en'),
        ({"decode_max_num_seqs": 4}, "It needs enable_pd_transfer"),
        ({"long_prefill_token_threshold": 4}, "It needs max_long_partial_prefills"),
        ({"enable_chunked_prefill": True, "enable_pd_transfer": True}, "vLLM schedules"),
    ],
    ids=str,
)
def test_a_key_without_effect_is_warned_about(tiny, log, keys, words):
    configure(tiny("qwen2"), **prefill_first(**keys))
    assert words in log() and log().count("no effect") == 1


@pytest.mark.parametrize(
    ("keys", "is_ours"),
    [
        ({}, True),
        ({"enable_chunked_prefill": False, "chunked_prefill_enabled": False}, True),
        ({"enabled": False}, False),
        ({"enable_chunked_prefill": True}, False),
        ({"chunked_prefill_enabled": True}, False),
    ],
    ids=str,
)
def test_published_launches_are_accepted(tiny, log, keys, is_ours):
    limits = {"max_model_len": 512, "max_num_batched_tokens": 64, "max_num_seqs": 16}
    config = configure(tiny("qwen2"), **prefill_first(**keys), **limits).scheduler_config
    assert issubclass(config.get_scheduler_cls(), PrefillFirstScheduler) == is_ours
    assert config.watermark == (0.01 if is_ours else 0) and "no effect" not in log()


def test_a_key_that_names_a_field_of_vllm_overrides_it(tiny):
    keys = {"max_num_seqs": 5, "max_num_batched_tokens": 99}
    config = configure(tiny("qwen2"), max_num_seqs=3, **prefill_first(**keys))
    limits = config.scheduler_config
    assert (limits.max_num_seqs, limits.max_num_batched_tokens) == (5, 99)
    assert limits.max_num_encoder_input_tokens == limits.encoder_cache_size == 99


# An engine


def test_requests_get_the_tokens_that_vllm_s_scheduler_gives_them(tiny):
    first, *others = random_prompts([70, 1, 30, 14, 45, 33, 20, 25])
    prompts = [first, first[:40] + others[2], *others]
    params = [greedy(10 + 5 * n, logprobs=0) for n in range(len(prompts))]
    options = {"max_model_len": 96, "max_num_batched_tokens": 48, "num_gpu_blocks_override": 14}
    with engine(tiny("qwen2"), async_scheduling=False, enforce_eager=True, **options) as llm:
        expected = generate(llm, prompts, params)
    with engine(tiny("qwen2"), disable_log_stats=False, **prefill_first(), **options) as llm:
        assert type(scheduler_of(llm)) is AsyncPrefillFirstScheduler
        outputs = generate(llm, prompts, params)
        assert next(m.value for m in llm.get_metrics() if m.name == "vllm:num_preemptions") > 0
    assert tokens_of(outputs) == tokens_of(expected) and outputs[1].num_cached_tokens == 32
    totals = [[o.outputs[0].cumulative_logprob for o in run] for run in (outputs, expected)]
    assert totals[0] == totals[1]
