"""Decode graphs through npugraph_ex, and the disk cache."""

import signal
from collections import Counter
from contextlib import contextmanager

import pytest
import torch
from torch._dynamo.utils import counters
from vllm.config import CUDAGraphMode
from vllm.engine.arg_utils import EngineArgs

from tests.engines import (
    assert_matches_transformers,
    engine,
    generate,
    greedy,
    random_prompts,
    runner_of,
    tokens_of,
)
from vllm_cann import LaunchError
from vllm_cann.backends.ascend.compiled import NpugraphBackend
from vllm_cann.backends.ascend.graphs import Recording
from vllm_cann.settings.ascend import TOLERANCE_VARIABLE

pytestmark = pytest.mark.filterwarnings("error:.*output of this custom operator")  # as where CI=1
SMALL = {"max_num_seqs": 4, "max_num_batched_tokens": 64}


def torchair(**options):
    return {"additional_config": {"torchair_graph_config": {"enabled": True} | options}}


CACHED = torchair(graph_batch_sizes=[4], use_cached_graph=True)


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHAIR_CACHE_HOME", str(tmp_path))
    return tmp_path


@pytest.fixture
def recorded(simulator, monkeypatch):
    """The kernels of each ACL graph that is recorded."""
    graphs, record = [], Recording.record

    def counted(self, function):
        with simulator.counting() as counts:
            graph = record(self, function)
        graphs.append(counts.operators)
        return graph

    monkeypatch.setattr(Recording, "record", counted)
    return graphs


@contextmanager
def compiling(graphs):
    before = counters["stats"]["unique_graphs"]
    yield
    assert counters["stats"]["unique_graphs"] - before == graphs


def sample(llm):
    """Requests end at different steps, and the first crosses into a second block."""
    params = [greedy(count, logprobs=5) for count in (12, 3, 6)]
    return generate(llm, random_prompts([123, 1, 14]), params)


def assert_is_right(llm, model):
    dtype = str(llm.model_config.dtype).removeprefix("torch.")
    assert_matches_transformers(model, dtype, sample(llm))


def steady_step(llm, simulator):
    core = llm.llm_engine
    core.add_request("steady", {"prompt_token_ids": [5, 6, 7]}, greedy(8))
    for _ in range(4):
        core.step()
    with simulator.counting() as counts:
        core.step()
    while core.has_unfinished_requests():
        core.step()
    return counts


def assert_second_engine_has_no_more_kernels(recorded):
    half = len(recorded) // 2
    for plain, compiled in zip(recorded[:half], recorded[half:], strict=True):
        assert compiled.total() <= plain.total()


def graph_files(home):
    return sorted(home.rglob("compiled_module"))


def test_compiled_graphs_match_transformers_and_cost_no_more(tiny, simulator, recorded, home):
    model, modes = tiny("qwen3"), {"cudagraph_mode": "FULL_DECODE_ONLY"}
    modes |= {"decode_cudagraph_capture_request_sizes": [1, 4]}
    with engine(model, compilation_config=modes, **SMALL) as llm:
        plain_step = steady_step(llm, simulator)

    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    with compiling(2), engine(model, **SMALL, **torchair()) as llm:  # and never again
        assert_is_right(llm, model)
        assert {route.tokens for route in runner_of(llm).graphed.steps if route.mode} == {1, 4}
        step = steady_step(llm, simulator)
    assert step == plain_step
    assert (step.copies_to_device, step.syncs, step.replays) == (1, 1, 1)
    assert_second_engine_has_no_more_kernels(recorded)
    assert [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)] == handlers
    assert not any(home.iterdir())


def test_a_second_start_compiles_nothing_whatever_its_kv_cache(tiny, home):
    model = tiny("qwen3")
    with compiling(1), engine(model, **SMALL, **CACHED) as llm:
        tokens = tokens_of(sample(llm))
    with compiling(0), engine(model, num_gpu_blocks_override=9, **SMALL, **CACHED) as llm:
        assert_is_right(llm, model)
        assert tokens_of(sample(llm)) == tokens
    assert len(graph_files(home / ".torchair_cache" / "vllm-cann-1")) == 1


@pytest.mark.long
@pytest.mark.parametrize("name", ["qwen2", "glm4", "gemma3", "gpt2"])
def test_other_families_compile_with_nz_weights_beside_piecewise_graphs(tiny, chip, name, recorded):
    if chip.is_inference_series and name in ("glm4", "gemma3"):
        pytest.skip("they overflow in float16")
    sizes = {"decode_cudagraph_capture_request_sizes": [4]}
    sizes |= {"prefill_cudagraph_capture_token_sizes": [64]}
    model, config = tiny(name), {"weight_nz_mode": 2}
    with engine(model, additional_config=config, compilation_config=sizes, **SMALL):
        pass
    config |= {"enable_npugraph_ex": True}
    with (
        compiling(1),
        engine(model, additional_config=config, compilation_config=sizes, **SMALL) as llm,
    ):
        assert_is_right(llm, model)
        modes = {route.mode for route in runner_of(llm).graphed.steps}
    assert modes == {CUDAGraphMode.FULL, CUDAGraphMode.PIECEWISE}
    assert_second_engine_has_no_more_kernels(recorded)


@pytest.mark.long
def test_an_engine_takes_the_recorded_size(tiny, home):
    options = torchair(graph_batch_sizes=[4], use_cached_graph=True, use_cached_kv_cache_bytes=True)
    options |= SMALL | {"gpu_memory_utilization": 0.05}

    def blocks():
        with engine(tiny("qwen3"), **options) as llm:
            return llm.llm_engine.vllm_config.cache_config.num_gpu_blocks

    first = blocks()
    (record,) = home.glob(".torchair_cache/vllm-cann-1/kv_cache_bytes/*-rank0")
    block_bytes = int(record.read_text()) // first
    record.write_text(str(7 * block_bytes))
    assert blocks() == 7


# The compiler and its cache, on a function of a few operators


@pytest.fixture
def start(chip, home):
    """Captures in a new back end, as a new process would, and checks a replay."""

    def start(cache=home / "ours", rows=4, dtype=torch.float16, factor=3, result=None):
        backend = NpugraphBackend(chip, 0, 1, cache)
        x = torch.zeros(rows, 16, dtype=dtype, device=backend.device)
        graph = backend.capture(lambda: (x.cos(), (x + 1).clone() * factor)[1])
        x.fill_(1)
        assert (graph.replay().cpu() == (result or 2 * factor)).all()

    return start


def test_what_is_recorded_is_what_the_compiler_made(start, recorded):
    start(cache=None)
    assert recorded == [Counter(["aten::add", "aten::mul_"])]


def test_what_is_on_disk_is_what_runs(start, home):
    start()
    (file,) = graph_files(home)
    file.write_bytes(file.read_bytes().replace(b"aten.mul_.", b"aten.add_."))
    start(result=1 + 1 + 3)


def test_a_clone_that_shields_a_tensor_from_rope_is_kept(chip):
    backend = NpugraphBackend(chip, 0, 1, None)
    x, table = (torch.ones(2, 128, dtype=torch.float16, device=backend.device) for _ in range(2))
    positions = torch.zeros(2, dtype=torch.int64, device=backend.device)

    def function():
        query = x + 1
        return backend.rope(positions, query.clone(), x + 2, 128, table, True)[0] + query

    assert backend.capture(function).replay().cpu().equal(function().cpu())


@pytest.mark.parametrize("change", [{"rows": 2}, {"dtype": torch.float32}, {"factor": 5}])
def test_a_changed_graph_is_compiled_anew(start, home, change):
    with compiling(2):
        start(), start(**change)
    with compiling(0):
        start(), start(**change)


def test_another_version_of_a_package_compiles_anew(start, monkeypatch):
    start()
    monkeypatch.setattr("importlib.metadata.version", lambda name: "99")
    with compiling(1):
        start()


DAMAGE = {
    "truncated": lambda data: data[: len(data) // 2],
    "empty": lambda data: b"",
    "failing when run": lambda data: data.replace(b"aten.add.", b"aten.ddd."),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_graph_is_replaced_and_nothing_else_is_deleted(start, home, log, damage):
    start(factor=5)
    (other,) = graph_files(home)
    start()
    (file,) = set(graph_files(home)) - {other}
    (neighbour := home / "compiled_module").write_text("not ours")
    file.write_bytes(DAMAGE[damage](file.read_bytes()))
    with compiling(1):
        start()
    assert "unreadable" in log() or "unusable" in log()
    assert other.exists()
    assert neighbour.exists()
    start()
    with compiling(0):
        start()


def test_an_unwritable_cache_is_done_without(start, home, log):
    (home / "file").write_text("kept")
    with compiling(1):
        start(cache=home / "file" / "ours")
    assert "Compiling without the cache" in log()
    assert (home / "file").read_text() == "kept"


# What is refused, or warned about


@pytest.mark.parametrize(
    ("options", "variables", "message"),
    [
        ({"mode": "max-autotune"}, {}, 'mode "max-autotune" .* Remove "mode"'),
        ({}, {"TORCH_COMPILE_DISABLE": "1"}, "TORCH_COMPILE_DISABLE=1 rules out"),
        (
            {"use_cached_graph": True, "use_cached_kv_cache_bytes": True},
            {TOLERANCE_VARIABLE: "-1"},
            f"{TOLERANCE_VARIABLE} cannot be '-1'",
        ),
    ],
)
def test_refusals_come_before_any_weight(tiny, monkeypatch, options, variables, message):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(LaunchError, match=message):
        EngineArgs(tiny("qwen3"), **torchair(**options)).create_engine_config()


def test_a_tolerance_without_a_record_is_warned_about(tiny, monkeypatch, log):
    monkeypatch.setenv(TOLERANCE_VARIABLE, "10")
    EngineArgs(tiny("qwen3"), **torchair()).create_engine_config()
    assert TOLERANCE_VARIABLE in log()
