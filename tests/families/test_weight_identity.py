"""Cached state belongs to exact weights, and nothing is served without whole ones.

A is a tiny seeded model, and B is A with other `*_proj` weights.
"""

import json
import shutil
import sys
import urllib.error
import urllib.request
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from vllm.lora.request import LoRARequest

from benchmarks.ranks import Ask, Probe
from benchmarks.servers import serve as serve_command
from tests.engines import (
    assert_matches_transformers,
    engine,
    failure_of,
    generate,
    greedy,
    random_prompts,
    runner_of,
    scheduler_of,
    tokens_of,
    true_logits,
    with_other_projections,
    worker_of,
)
from tests.families.cases import DTYPE, runs
from tests.families.layouts import serve
from tests.families.lora_adapters import (
    assert_each_matches,
    base_model,
    generate_with,
    make_adapter,
    merged,
)
from tests.families.test_encoder_cache import SMALL as VISION
from tests.families.test_encoder_cache import WIDE, ask, counting, looking, sharing
from tests.families.test_rl import reload, tensors_of
from tests.families.test_stores import (
    BLOCK,
    again,
    hits,
    in_folder,
    in_lmcache,
    lmcache_alone,  # noqa: F401
    needs_lmcache,
    serving,
)
from tests.families.vision_models import assert_sees_as_transformers
from vllm_cann.scheduler import scheduler

(PROMPT,) = random_prompts([BLOCK + 5])
SCORED = greedy(4, logprobs=10)


@pytest.fixture(scope="module")
def a(tiny):
    return tiny("qwen3")


@pytest.fixture(scope="module")
def b(a, tmp_path_factory):
    return with_other_projections(a, tmp_path_factory.mktemp("b"))


def answer(llm):
    return generate(llm, [PROMPT], SCORED)


def run_steps(llm, count):
    return [output for _ in range(count) for output in llm.llm_engine.step() if output.finished]


def halves(model):
    tensors = list(tensors_of(model).items())
    return tensors[::2], tensors[1::2]


@runs("cpu a2", quick="cpu a2")
class TestOneEngine:
    @pytest.fixture(scope="class")
    def shared(self, a):
        with serving(a, enable_sleep_mode=True, enable_lora=True, enforce_eager=True) as llm:
            yield llm

    @pytest.fixture
    def llm(self, shared, a):
        """It serves A, and has the prompt in its prefix cache."""
        reload(shared, weights_path=a)
        answer(shared)
        assert hits(answer(shared)) == [BLOCK]
        return shared

    def test_a_reload_empties_the_prefix_cache(self, llm, b):
        reload(llm, weights_path=b)
        outputs = answer(llm) + answer(llm)
        assert hits(outputs) == [0, BLOCK]
        assert_matches_transformers(b, DTYPE, outputs)

    def test_a_running_request_goes_on_with_the_new_weights_alone(self, llm, b):
        llm.enqueue([{"prompt_token_ids": PROMPT}], greedy(12, logprobs=10), use_tqdm=False)
        run_steps(llm, 3)
        reload(llm, weights_path=b)
        (output,) = llm.wait_for_completion(use_tqdm=False)
        (completion,), before = output.outputs, 6  # steps were in flight
        output.prompt_token_ids = PROMPT + completion.token_ids[:before]
        del completion.token_ids[:before], completion.logprobs[:before]
        assert len(completion.token_ids) == 12 - before
        assert_matches_transformers(b, DTYPE, [output])

    def test_no_step_runs_between_two_buckets(self, llm, a, b):
        model, (first, second) = runner_of(llm).model, halves(b)
        model.load_weights(tensors_of(a).items())
        answer(llm)
        model.load_weights([("lm_head.weight", torch.zeros(500, 128)), *first])  # which is tied
        llm.enqueue([{"prompt_token_ids": PROMPT}], SCORED, use_tqdm=False)
        steps = runner_of(llm).state.graph_manager.steps.total()
        assert not run_steps(llm, 10) and runner_of(llm).state.graph_manager.steps.total() == steps
        model.load_weights(second)
        assert_matches_transformers(b, DTYPE, llm.wait_for_completion(use_tqdm=False))

    @pytest.mark.parametrize("ending", ["reset_prefix_cache", "finish_weight_update"])
    def test_an_update_of_some_tensors_serves_once_it_is_ended(self, llm, b, ending, monkeypatch):
        monkeypatch.setattr(scheduler, "UPDATE_TIMEOUT_SECONDS", 0.2)
        changed = [(name, tensor) for name, tensor in tensors_of(b).items() if "_proj" in name]
        runner_of(llm).model.load_weights(changed)
        assert "has not been finished" in failure_of(llm, PROMPT)
        getattr(llm, ending, partial(llm.collective_rpc, ending))()
        assert_matches_transformers(b, DTYPE, answer(llm))

    def test_a_wake_without_a_reload_fails_requests_and_caches_nothing(self, llm, a):
        llm.sleep(2)
        llm.wake_up()
        for _ in range(2):
            assert "weights were discarded" in failure_of(llm, PROMPT)
        assert not len(scheduler_of(llm).kv_cache_manager.block_pool.cached_block_hash_to_block)
        reload(llm)
        assert_matches_transformers(a, DTYPE, answer(llm))

    @pytest.mark.parametrize("way", ["another id", "the same id", "in place"])
    def test_an_overwritten_adapter_meets_none_of_its_old_blocks(self, llm, a, way, tmp_path):
        base = base_model(a)
        old, new = (make_adapter(tmp_path / name, base, 8) for name in ("old", "new"))
        outputs = [generate_with(llm, [PROMPT], [old], SCORED)[0] for _ in range(2)]
        shutil.copytree(new.request.path, old.request.path, dirs_exist_ok=True)
        number = (new if way == "another id" else old).request.lora_int_id
        if way != "in place":
            llm.llm_engine.remove_lora(old.request.lora_int_id)
        request = LoRARequest("old", number, old.request.path, load_inplace=way == "in place")
        outputs += [generate_with(llm, [PROMPT], [request], SCORED)[0] for _ in range(2)]
        assert hits(outputs) == [0, BLOCK] * 2
        assert_each_matches(partial(merged, base), DTYPE, outputs, [old, old, new, new])


@pytest.mark.parametrize("quantization", [None, "w8a8"])
@runs("cpu a2", quick="cpu")
def test_a_whole_update_ends_by_itself_whatever_came_before(a, b, quantization):
    name, tensors = "model.layers.0.self_attn.o_proj.weight", tensors_of(b)
    head = "lm_head.weight", tensors["model.embed_tokens.weight"]
    with serving(a, quantization=quantization, enforce_eager=True) as llm:
        load, expected = runner_of(llm).model.load_weights, tokens_of(answer(llm))
        load([(name, tensors[name])])
        llm.collective_rpc("finish_weight_update")
        for pair in tensors_of(a).items():
            load([pair])
        assert tokens_of(answer(llm)) == expected
        load([head])  # a trainer's copy of the embedding, which comes late
        assert tokens_of(answer(llm)) == expected
        load(tensors.items())
        load([head, *tensors_of(a).items()])
        assert tokens_of(answer(llm)) == expected


def test_a_refused_reload_leaves_a_rank_in_step_with_the_others(a, tmp_path):
    with serving(a, enforce_eager=True) as llm:
        updates = worker_of(llm)._updates
        before = updates.tag
        with pytest.raises(ValueError, match="Cannot read"):
            reload(llm, weights_path=str(tmp_path))
        assert updates.tag == before
        reload(llm)
        assert updates.tag != before


@runs("cpu a2", quick="cpu")
def test_a_failed_quantized_reload_fails_requests_until_a_good_one(a, b):
    with serving(a, quantization="w8a8", enforce_eager=True) as llm:
        expected = tokens_of(answer(llm))
        with pytest.raises(Exception, match="lack"):
            reload(llm, weights_iterator=iter(halves(b)[0]))
        assert "Load them with reload_weights" in failure_of(llm, PROMPT)
        reload(llm, weights_path=a)
        outputs = answer(llm)
    assert tokens_of(outputs) == expected and hits(outputs) == [0]


@pytest.mark.parametrize("store", ["folder", pytest.param("LMCache", marks=needs_lmcache)])
@runs("cpu a2", quick="cpu")
@pytest.mark.usefixtures("lmcache_alone")
def test_a_store_follows_updates_and_vllms_reset(a, b, store, tmp_path):
    options = in_folder(tmp_path) if store == "folder" else in_lmcache()
    with serving(a, **options, enforce_eager=True) as llm:
        of_a = answer(llm) + again(llm, [PROMPT], SCORED)
        reload(llm, weights_path=b)
        of_b = answer(llm) + again(llm, [PROMPT], SCORED)
        for bucket in halves(a):  # the identity is that of the tensors, however they come
            runner_of(llm).model.load_weights(bucket)
        of_a += answer(llm)
        assert llm.reset_prefix_cache(reset_connector=True)
        assert not any(tmp_path.iterdir())
        of_a += answer(llm)
    assert hits(of_a) == [0, BLOCK, BLOCK, 0] and hits(of_b) == [0, BLOCK]
    assert_matches_transformers(a, DTYPE, of_a)
    assert_matches_transformers(b, DTYPE, of_b)


@runs("cpu a2", quick="cpu")
def test_a_folder_knows_a_model_by_its_tensors_and_not_by_its_path(a, b, tmp_path):
    def ask_after_a_start(model):
        with serving(str(model), **in_folder(tmp_path / "store"), enforce_eager=True) as llm:
            return answer(llm)

    path = shutil.copytree(a, tmp_path / "model")
    ask_after_a_start(path)
    shutil.copytree(b, path, dirs_exist_ok=True)
    outputs = ask_after_a_start(path) + ask_after_a_start(b)
    assert hits(outputs) == [0, BLOCK]
    assert_matches_transformers(b, DTYPE, outputs)


@runs("cpu a2", quick="cpu")
def test_the_encoder_cache_and_its_store_follow_a_reload(qwen_vl, tmp_path):
    other, prompt = with_other_projections(qwen_vl, tmp_path / "other"), looking(WIDE)
    with engine(qwen_vl, **VISION, **sharing(tmp_path / "store", "ec_both")) as llm:
        ask(llm, prompt)
        reload(llm, weights_path=other)
        with counting(llm) as counts:
            output = ask(llm, prompt)
        assert counts == {"encoded": 1, "read": 0}
        llm.llm_engine.reset_encoder_cache()
        assert not any((tmp_path / "store").iterdir())
    assert_sees_as_transformers(other, DTYPE, [prompt], [output])


class Trainer(Probe):
    def receive(self, folder, half):
        self.model_runner.model.load_weights(halves(folder)[half])


def call(method, **arguments):
    return "collective_rpc", {"method": method, "kwargs": arguments}


@pytest.mark.parametrize(
    "layout",
    [
        pytest.param("tp2", marks=runs("cpu a2")),
        pytest.param("pp2", marks=runs("cpu")),
        pytest.param("dp2 ep", marks=runs("cpu")),
    ],
)
def test_all_ranks_change_weights_together(models, layout, tmp_path):
    old = models("Qwen3-MoE")
    new = with_other_projections(old, tmp_path)
    wave = [Ask(PROMPT, SCORED, 0)]
    waves = [wave, call("reload_weights", weights_path=new), wave]
    waves += [call("receive", folder=old, half=0), call("receive", folder=old, half=1), wave]
    waves += [("sleep", {"level": 2}), ("wake_up", {}), wave, call("reload_weights"), wave]
    options = {"worker_extension_cls": f"{__name__}.Trainer", "enable_sleep_mode": True}
    first, reloaded, sent, failed, mended = serve(old, layout, waves=waves, **options).outputs
    assert "weights were discarded" in failed
    assert_matches_transformers(old, DTYPE, [first, sent])
    assert_matches_transformers(new, DTYPE, [reloaded, mended])


@runs("cpu a2", rare="a2")
def test_a_server_without_weights_says_so_to_clients_and_to_health_checks(a, b):
    def send(route, body=None):
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(server.url + route, data)
        request.add_header("Content-Type", "application/json")
        try:
            with urllib.request.urlopen(request, timeout=60) as reply:
                return reply.status, reply.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()

    command = [Path(sys.executable).with_name("vllm"), "serve", a, "--enable-sleep-mode"]
    command += ["--skip-tokenizer-init", "--enforce-eager", "--dtype", DTYPE, "--max-num-seqs", 2]
    question = {"prompt": PROMPT, "max_tokens": 1, "temperature": 0, "return_token_ids": True}
    variables = {"VLLM_ENABLE_V1_MULTIPROCESSING": "1", "VLLM_SERVER_DEV_MODE": "1"}
    with serve_command(command, variables) as server:
        assert send("/v1/completions", question)[0] == 200
        assert send("/sleep?level=2", {})[0] == send("/health")[0] == send("/wake_up", {})[0] == 200
        for status, text in send("/v1/completions", question), send("/health"):
            assert status == 503 and "weights were discarded" in text
        assert send("/health_generate")[0] == 503
        mend = {"method": "reload_weights", "kwargs": {"weights_path": b}}
        assert send("/collective_rpc", mend)[0] == send("/health")[0] == 200
        (choice,) = server.post("/v1/completions", question)["choices"]
    assert choice["token_ids"] == [true_logits(b, PROMPT)[-1].argmax()]


@runs("cpu", quick="cpu")
def test_the_identity_covers_every_bit_and_no_layout_of_files(a, tmp_path):
    def identity():
        reload(llm, weights_path=str(copy))
        answer(llm)
        return runner_of(llm).gate.state.identity

    copy = shutil.copytree(a, tmp_path / "copy")
    with serving(a, **in_folder(tmp_path / "store"), enforce_eager=True) as llm:
        original = identity()
        (copy / "model.safetensors").unlink()
        for number, half in enumerate(halves(a)):
            save_file(dict(half), copy / f"{number}.safetensors")
        assert identity() == original
        tensors = {name: x.clone() for name, x in load_file(copy / "0.safetensors").items()}
        tensors[min(tensors)].view(torch.int16).view(-1)[-1] ^= 1
        save_file(tensors, copy / "0.safetensors")
        assert identity() != original
