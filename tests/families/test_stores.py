"""The per-layer hooks, and the connectors that keep KV caches in a folder or in LMCache."""

import math
import multiprocessing
import os
import platform
import re
import shutil
import socket
import sys
from contextlib import contextmanager, suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest
import torch
from vllm.config import CUDAGraphMode, KVTransferConfig

from benchmarks.ranks import Ask, run
from tests.engines import (
    ON_CPU,
    assert_matches_transformers,
    assert_replayed,
    configure,
    engine,
    generate,
    greedy,
    random_prompts,
    runner_of,
    scheduler_of,
    tokens_of,
)
from tests.families import hooked
from tests.families.cases import DTYPE, runs
from tests.families.drafting import reference_of
from tests.families.lora_adapters import base_model, generate_with, make_adapter
from tests.families.mla_models import save_latent
from tests.families.nodes import wait_for
from tests.families.speculating import assert_proposes, recorded_drafts
from tests.quantized import checkpoint
from vllm_cann import LaunchError

BLOCK = 16 if ON_CPU else 128
LAYERS = [f"model.layers.{n}.self_attn.attn" for n in range(2)]
GRAPHS = {"decode_cudagraph_capture_request_sizes": [2]}
GRAPHS["prefill_cudagraph_capture_token_sizes"] = [16]
SMALL = {"dtype": DTYPE, "max_num_seqs": 2, "max_model_len": 4 * BLOCK, "block_size": BLOCK}
SMALL |= {"max_num_batched_tokens": BLOCK + 8, "num_gpu_blocks_override": 9}
# The first takes three steps. The second ends with its block, so its last token is computed again.
PROMPTS = random_prompts([3 * BLOCK + 5, 2 * BLOCK])
SCORED = greedy(3, logprobs=5)
# In CI on x86-64 these tests run even if the package is missing, and so fail.
_REQUIRES_LMCACHE = bool(os.environ.get("CI")) and platform.machine() == "x86_64"
needs_lmcache = pytest.mark.skipif(
    not _REQUIRES_LMCACHE and not find_spec("lmcache"),
    reason="LMCache is not installed. It is built only for x86-64.",
)


@pytest.fixture(scope="module")
def model(tiny, models, tmp_path_factory):
    latent = cache(lambda: save_latent("DeepSeek-V3", tmp_path_factory.mktemp("latent")))
    kinds = {"GQA": lambda: tiny("qwen3"), "MLA": latent, "shared": lambda: models("Gemma 4 E2B")}
    return lambda kind: kinds[kind]()


def connector(name, module=None, role="kv_both", policy=None, **extra):
    given = {"kv_connector": name, "kv_connector_module_path": module, "kv_role": role}
    given |= {"kv_connector_extra_config": extra}
    given |= {"kv_load_failure_policy": policy} if policy else {}
    return {"kv_transfer_config": KVTransferConfig(**given)}


def in_folder(folder, **options):
    return connector("ExampleConnector", shared_storage_path=str(folder), **options)


def in_lmcache(**options):
    options = {"chunk_size": BLOCK, "max_local_cpu_size": 0.02} | options
    extra = {f"lmcache.{key}": value for key, value in options.items()}
    return connector("LMCacheConnectorV1", **extra)


def serving(model, **options):
    return engine(model, **SMALL | {"compilation_config": {**GRAPHS}} | options)


def forget(llm):
    """Leave the store as the only source: no prefix cache, and nothing stale in the blocks."""
    while scheduler_of(llm).has_requests():  # a step in flight may hold blocks
        llm.llm_engine.step()
    assert llm.reset_prefix_cache()
    for layer in runner_of(llm).kv_caches.by_layer().values():
        for part in layer.parts.values():
            part.zero_()


def again(llm, prompts=PROMPTS, params=SCORED):
    forget(llm)
    return generate(llm, prompts, params)


def hits(outputs):
    return [output.num_cached_tokens for output in outputs]


# Hooks


@pytest.mark.parametrize("kind", ["GQA", "MLA"])
@runs("cpu a2", quick="cpu a2")
def test_each_layer_calls_each_hook_once_and_in_order(model, kind, log):
    hooked.CALLS.clear()
    with serving(model(kind), **connector("Hooked", hooked.__name__)) as llm:
        assert not hooked.CALLS  # not while graphs are captured
        # Too long for a graph, and then short enough. Each has two decoding steps.
        outputs = [generate(llm, [prompt], SCORED)[0] for prompt in random_prompts([20, 9])]
        steps = runner_of(llm).state.graph_manager.steps
        assert {desc.mode for desc in steps} == {CUDAGraphMode.NONE, CUDAGraphMode.PIECEWISE}
    step = [(hook, layer) for layer in LAYERS for hook in ("load", "save")] + [("end", None)]
    with_tokens = re.sub("e+", "e", "".join(hook[0] for hook, _ in hooked.CALLS))
    assert with_tokens == "lslse" * 6 and steps.total() == 6
    assert [call for call in hooked.CALLS if call[1]] == step[:-1] * 6
    assert "full graphs would skip the per-layer hooks of Hooked" in log()
    assert_matches_transformers(model(kind), DTYPE, outputs)


@runs("cpu a2", quick="cpu a2")
def test_only_a_connector_that_may_need_the_hooks_loses_full_graphs(tiny, tmp_path):
    def mode(**options):
        return configure(tiny("qwen3"), **SMALL, **options).compilation_config.cudagraph_mode

    assert mode().has_full_cudagraphs()
    assert mode(**connector("CannConnector")) == mode()
    assert mode(**connector("Unhooked", hooked.__name__)) == mode()
    full = {"compilation_config": {"cudagraph_mode": "FULL"}}
    assert mode(**connector("Hooked", hooked.__name__), **full) == CUDAGraphMode.PIECEWISE
    older = connector("SharedStorageConnector", shared_storage_path=str(tmp_path))
    assert mode(**older) == CUDAGraphMode.PIECEWISE


@pytest.mark.parametrize(
    "keys", [{"torchair_graph_config": {"enabled": True}}, {"enable_npugraph_ex": True}]
)
@runs("a2", quick="a2")
def test_compiled_graphs_are_refused_beside_hooks(tiny, keys):
    with pytest.raises(LaunchError, match=f"^{next(iter(keys))} would .* hooks of Hooked"):
        configure(tiny("qwen3"), **connector("Hooked", hooked.__name__), additional_config=keys)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        *(
            (connector(name), f"{name} is not supported. Use one of CannConnector")
            for name in ("MultiConnector", "OffloadingConnector", "NixlConnector", "UCMConnector")
        ),
        (connector("AscendStoreConnector", "vllm_ascend.distributed.store"), "is not supported"),
        (connector("ExampleConector"), "Did you mean ExampleConnector?"),
        (connector("Missing", hooked.__name__), "cannot import Missing from tests"),
        (connector("ExampleConnector"), "needs a folder"),
        (in_folder(".", max_storage_gib=0), "Give a positive number of GiB"),
        (in_folder(__file__), "shared_storage_path cannot be"),
        (connector("Hooked", hooked.__name__) | {"enable_dbo": True}, "would call twice"),
    ],
)
def test_a_connector_that_cannot_work_is_refused(tiny, options, words):
    with pytest.raises(LaunchError, match=re.escape(words)):
        configure(tiny("qwen3"), **options)


# A shared folder


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param("GQA", marks=runs("cpu a2 310p", quick="cpu a2")),
        pytest.param("MLA", marks=runs("cpu a2", quick="cpu")),
        pytest.param("shared", marks=runs("cpu")),
    ],
)
def test_a_folder_gives_back_what_was_saved_unless_it_is_damaged(model, kind, tmp_path, log):
    with serving(model(kind), **in_folder(tmp_path)) as llm:
        first = generate(llm, PROMPTS, SCORED)
        files = sorted(tmp_path.glob("*/*"), key=lambda file: -file.stat().st_size)
        assert [file.name for file in files] == ["rank-0.safetensors"] * 2 and hits(first) == [0, 0]
        loaded = again(llm)
        assert hits(loaded) == [3 * BLOCK, BLOCK]
        assert_replayed(llm, CUDAGraphMode.PIECEWISE)

        forget(llm)  # and then the first block comes from the prefix cache
        generate(llm, [PROMPTS[0][: BLOCK + 1]], greedy(1))
        loaded += generate(llm, PROMPTS[:1], SCORED)
        assert hits(loaded)[2] == 3 * BLOCK

        forget(llm)
        salted = {"prompt_token_ids": PROMPTS[1], "cache_salt": "mine"}
        assert hits(llm.generate(salted, greedy(1), use_tqdm=False)) == [0]

        whole = files[0].read_bytes()
        shutil.copy(files[0], files[1])
        files[0].write_bytes(whole[:-1])
        recomputed = again(llm)
        assert hits(recomputed) == [0, 0]
        assert "miss: it is truncated" in log() and "miss: it is from another" in log()
        assert len(files[0].read_bytes()) == len(whole)  # saved anew
    assert_matches_transformers(model(kind), DTYPE, first + loaded + recomputed)


@contextmanager
def between_lookup_and_load(llm, action):
    """Do it once, as the worker is entered with something to load."""

    def watch(frame, event, _):
        is_entry = event == "call" and frame.f_code.co_name == "before_step"
        if is_entry and frame.f_locals["step"].has_sync_kv_loads:
            sys.setprofile(None)
            action()

    forget(llm)
    sys.setprofile(watch)
    try:
        yield
    finally:
        sys.setprofile(None)


@pytest.mark.parametrize("policy", [None, "fail"])
@runs("cpu a2", quick="cpu")
def test_a_file_that_goes_after_its_lookup_stops_nothing(tiny, tmp_path, policy):
    with serving(tiny("qwen3"), **in_folder(tmp_path, policy=policy), enforce_eager=True) as llm:
        assert llm.llm_engine.vllm_config.scheduler_config.async_scheduling
        outputs = generate(llm, PROMPTS[:1], SCORED)
        with between_lookup_and_load(llm, lambda: shutil.rmtree(tmp_path)):
            (unlucky,) = generate(llm, PROMPTS[:1], SCORED)
        if policy == "fail":
            assert "The store has lost" in unlucky.outputs[0].stop_reason
        else:
            assert unlucky.outputs[0].finish_reason == "length" and hits([unlucky]) == [0]
            outputs.append(unlucky)
        outputs += generate(llm, PROMPTS[:1], SCORED) + again(llm, PROMPTS[:1])
    assert_matches_transformers(tiny("qwen3"), DTYPE, outputs)


def test_a_folder_stays_within_its_size_limit(tiny, tmp_path):
    def size():
        with suppress(FileNotFoundError):  # an eviction is under way
            return sum(file.stat().st_size for file in tmp_path.glob("*/*.safetensors"))
        return math.inf

    limit, prompts = 2**19, random_prompts([BLOCK + 5] * 24)
    options = in_folder(tmp_path, max_storage_gib=limit / 2**30)
    with serving(tiny("qwen3"), **options, enforce_eager=True) as llm:
        generate(llm, prompts[:1], greedy(1))
        assert len(prompts) * size() > 2 * limit
        generate(llm, prompts, greedy(1))
        wait_for(lambda: size() <= limit, 10, size)
        assert hits(again(llm, [prompts[-1], prompts[0]])) == [BLOCK, 0]


@runs("cpu a2")
def test_another_server_reads_the_folder_if_it_is_alike(tiny, tmp_path):
    def ask(**options):
        with serving(tiny("qwen3"), enforce_eager=True, **options) as llm:
            return generate(llm, PROMPTS, SCORED)

    ask(**in_folder(tmp_path, role="kv_consumer"))
    assert not any(tmp_path.iterdir())
    ask(**in_folder(tmp_path, role="kv_producer"))
    assert hits(ask(**in_folder(tmp_path), dtype="float16")) == [0, 0]
    outputs = ask(**in_folder(tmp_path, role="kv_consumer"))
    assert hits(outputs) == [3 * BLOCK, BLOCK]
    assert_matches_transformers(tiny("qwen3"), DTYPE, outputs)


@runs("cpu a2")
def test_a_drafters_cache_is_saved_too(drafted, tmp_path):
    (target, drafts), prompts = drafted("eagle"), random_prompts([2 * BLOCK + 5])
    with serving(target, **in_folder(tmp_path), speculative_config=drafts) as llm:
        first, loaded = generate(llm, prompts, greedy(6)), again(llm, prompts, greedy(6))
        assert hits(loaded) == [2 * BLOCK] and tokens_of(loaded) == tokens_of(first)
        caches = runner_of(llm).kv_caches.by_layer().values()
        filled = [int(cache.keys.cpu()[1:].flatten(1).any(1).sum()) for cache in caches]
    assert filled == [3] * 3  # two blocks loaded and one computed, also in the drafter's layer


@runs("cpu a2", rare="a2")
def test_dflash_drafts_from_a_cache_that_another_engine_has_saved(drafted, tmp_path):
    (target, drafts), prompts = drafted("dflash"), random_prompts([2 * BLOCK + 5])
    for cached in 0, 2 * BLOCK:
        options = in_folder(tmp_path) | {"speculative_config": {**drafts}}
        with serving(target, **options) as llm, recorded_drafts(llm) as proposals:
            assert hits(generate(llm, prompts, greedy(6))) == [cached]
        assert_proposes(reference_of(target, drafts), proposals)


@pytest.mark.parametrize("layout", ["tensor_parallel_size", "pipeline_parallel_size"])
@pytest.mark.parametrize("store", ["folder", pytest.param("LMCache", marks=needs_lmcache)])
@runs("cpu")
def test_each_rank_keeps_its_own_part(tiny, tmp_path, store, layout):
    options = in_folder(tmp_path) if store == "folder" else in_lmcache(use_layerwise=True)
    wave, others = [Ask(p, SCORED) for p in PROMPTS], random_prompts([4 * BLOCK - 4] * 2, seed=1)
    waves = wave, [Ask(p, greedy(1)) for p in others], wave  # which overwrite the blocks
    options |= {layout: 2, "enable_prefix_caching": False, "compilation_config": GRAPHS}
    outputs = run(tiny("qwen3"), waves, **SMALL | options).outputs[-2:]
    assert hits(outputs)[0] == 3 * BLOCK
    assert_matches_transformers(tiny("qwen3"), DTYPE, outputs)


# LMCache

_reached = []


@cache
def _watch_sockets():
    def note(event, arguments):
        if event in ("socket.connect", "socket.sendto") and arguments[0].family != socket.AF_UNIX:
            _reached.append(arguments[1][0])
        elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
            _reached.append(arguments[0])

    sys.addaudithook(note)


@pytest.fixture
def lmcache_alone(monkeypatch, tmp_path_factory):
    """It reaches no host, and what it changes in the process is put back."""
    _watch_sockets(), _reached.clear()
    monkeypatch.setenv("LMCACHE_LOG_LEVEL", "WARNING")
    # Or it would set one for good, in which later tests' servers would mix their metrics.
    monkeypatch.setenv("PROMETHEUS_MULTIPROC_DIR", str(tmp_path_factory.mktemp("metrics")))
    method = multiprocessing.get_start_method(allow_none=True)
    yield
    multiprocessing.set_start_method(method, force=True)
    assert {*_reached} <= {"127.0.0.1"}


@pytest.mark.parametrize(
    ("kind", "is_layerwise"),
    [
        pytest.param("GQA", True, marks=runs("cpu a2 310p", quick="cpu a2")),
        pytest.param("GQA", False, marks=runs("cpu a2 310p")),
        pytest.param("MLA", True, marks=runs("cpu a2")),
        pytest.param("shared", True, marks=runs("cpu", rare="cpu")),
        pytest.param("MLA", False, marks=runs("cpu a2", quick="cpu")),
    ],
)
@needs_lmcache
def test_lmcache_gives_back_what_it_was_given(model, kind, is_layerwise, lmcache_alone):
    def hosts():
        ends = (end for c in psutil.Process().net_connections() for end in (c.laddr, c.raddr))
        return {end.ip for end in ends if end}

    before = hosts()
    with serving(model(kind), **in_lmcache(use_layerwise=is_layerwise)) as llm:
        first, loaded = generate(llm, PROMPTS, SCORED), again(llm)
        assert hits(first) == [0, 0] and hits(loaded) == [3 * BLOCK, 2 * BLOCK - 1]
        loaded += again(llm, PROMPTS[1:])  # alone, its one token looks like a decoding step
        mode = CUDAGraphMode.PIECEWISE if is_layerwise else CUDAGraphMode.FULL
        assert_replayed(llm, mode)

        forget(llm)
        salted = {"prompt_token_ids": PROMPTS[0], "cache_salt": "mine"}
        assert hits(llm.generate(salted, greedy(1), use_tqdm=False)) == [0]
        bad = {"kv_transfer_params": {"disagg_spec": 1, "lmcache.tag.user": [1]}}
        assert hits(again(llm, PROMPTS[1:], greedy(1, extra_args=bad))) == [0]
        assert hosts() - before <= {"127.0.0.1", "::ffff:127.0.0.1"}
    assert_matches_transformers(model(kind), DTYPE, first + loaded)


@pytest.mark.parametrize("is_layerwise", [False, True])
@runs("cpu")
@needs_lmcache
def test_lmcache_loads_from_disk_and_may_lose_it(tiny, tmp_path, is_layerwise, lmcache_alone):
    disk = {"local_cpu": False, "local_disk": str(tmp_path), "max_local_disk_size": 1}
    options = in_lmcache(use_layerwise=is_layerwise, **disk)
    with serving(tiny("qwen3"), **options, enforce_eager=True) as llm:
        generate(llm, PROMPTS[:1], greedy(8))  # long enough for the files to be written
        outputs = again(llm, PROMPTS[:1])
        assert hits(outputs) == [3 * BLOCK]
        with between_lookup_and_load(llm, lambda: [*map(Path.unlink, tmp_path.rglob("*.pt"))]):
            outputs += generate(llm, PROMPTS[:1], SCORED)
        assert hits(outputs) == [3 * BLOCK, 0]
        outputs += again(llm, PROMPTS[:1])
    assert_matches_transformers(tiny("qwen3"), DTYPE, outputs)


@pytest.mark.parametrize("store", ["folder", pytest.param("LMCache", marks=needs_lmcache)])
@runs("cpu")
def test_a_preempted_request_resumes_from_the_store(tiny, tmp_path, store, lmcache_alone):
    options = in_folder(tmp_path) if store == "folder" else in_lmcache(save_decode_cache=True)
    options |= {"num_gpu_blocks_override": 7, "enable_prefix_caching": False}
    prompts, loads = random_prompts([BLOCK + 3] * 2), []
    with (
        serving(tiny("qwen3"), **options) as llm,
        between_lookup_and_load(llm, lambda: loads.append(True)),
    ):
        outputs = generate(llm, prompts, greedy(2 * BLOCK + 8, logprobs=5))
    assert loads and hits(outputs) == [0, 0]  # so the load came after a preemption
    assert_matches_transformers(tiny("qwen3"), DTYPE, outputs)


@pytest.mark.parametrize("store", ["folder", pytest.param("LMCache", marks=needs_lmcache)])
@runs("cpu")
def test_an_adapter_and_the_base_share_nothing(tiny, tmp_path, store, lmcache_alone):
    adapter = make_adapter(tmp_path / "adapter", base_model(tiny("qwen3")), 8)
    options = in_folder(tmp_path) if store == "folder" else in_lmcache()
    with serving(tiny("qwen3"), **options, enable_lora=True, enforce_eager=True) as llm:
        outputs = []
        for one in adapter, None, adapter, None:
            forget(llm)
            outputs += generate_with(llm, PROMPTS[:1], [one], greedy(4))
    assert hits(outputs) == [0, 0, 3 * BLOCK * (store == "folder"), 3 * BLOCK]
    tokens = tokens_of(outputs)
    assert tokens[:2] == tokens[2:] and tokens[0] != tokens[1]


@pytest.mark.parametrize("store", ["folder", pytest.param("LMCache", marks=needs_lmcache)])
@runs("cpu a2")
def test_an_int8_cache_is_stored_as_it_is(tmp_path, store, lmcache_alone):
    options = in_folder(tmp_path) if store == "folder" else in_lmcache()
    prompts = [[token % 100 for token in PROMPTS[0][: BLOCK + 5]]]
    with serving(checkpoint("c8"), **options, dtype="bfloat16", enforce_eager=True) as llm:
        generate(llm, prompts, SCORED)
        outputs = generate(llm, prompts, SCORED) + again(llm, prompts)  # from either cache
        assert {c.keys.dtype for c in runner_of(llm).kv_caches.by_layer().values()} == {torch.int8}
    assert hits(outputs) == [BLOCK] * 2
    assert outputs[0].outputs[0].cumulative_logprob == outputs[1].outputs[0].cumulative_logprob


@runs("cpu")
@needs_lmcache
def test_a_store_that_lmcache_cannot_open_ends_the_server(tiny):
    options = in_lmcache(local_disk=f"{__file__}/folder", max_local_disk_size=1)
    with pytest.raises(RuntimeError, match="Engine core initialization failed"):
        run(tiny("qwen3"), [], **SMALL | options, tensor_parallel_size=2)


@needs_lmcache
def test_options_of_lmcache_that_cannot_work_are_refused(tiny, lmcache_alone):
    wrong = in_lmcache(chunk_size=24, enable_blending=True, remote_serde="cachegen")
    with pytest.raises(LaunchError, match=r"(?s)enable_blending.*remote_serde.*chunk_size 24"):
        configure(tiny("qwen3"), block_size=16, **wrong)
    with pytest.raises(LaunchError, match=r"does not take lmcache\.chunk_sise"):
        configure(tiny("qwen3"), **in_lmcache(chunk_sise=32))
