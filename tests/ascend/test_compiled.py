"""Decode graphs through npugraph_ex, and the disk cache."""

import os
import signal
import struct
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
    save_tiny,
)
from vllm_cann import LaunchError
from vllm_cann.backends.ascend.compile_cache import CompileCache
from vllm_cann.backends.ascend.compiled import NpugraphBackend, hide
from vllm_cann.backends.ascend.graphs import AclGraphPieces
from vllm_cann.config.ascend import TOLERANCE_VARIABLE

pytestmark = pytest.mark.filterwarnings("error:.*output of this custom operator")  # as where CI=1
SMALL = {"max_num_seqs": 4, "max_num_batched_tokens": 64}


def torchair(**options):
    return {"additional_config": {"torchair_graph_config": {"enabled": True} | options}}


CACHED = torchair(graph_batch_sizes=[4], use_cached_graph=True)


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.delenv("TORCHAIR_CACHE_HOME", raising=False)
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    return tmp_path


@pytest.fixture
def recorded(simulator, monkeypatch):
    """The kernels of each ACL graph that is recorded."""
    graphs, record = [], AclGraphPieces.record

    def counted(self, function):
        with simulator.counting() as counts:
            graph = record(self, function)
        graphs.append(counts.operators)
        return graph

    monkeypatch.setattr(AclGraphPieces, "record", counted)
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
        assert {desc.tokens for desc in runner_of(llm).state.graph_manager.steps if desc.mode} == {
            1,
            4,
        }
        step = steady_step(llm, simulator)
    assert step == plain_step
    assert (step.copies_to_device, step.syncs, step.replays) == (1, 1, 1)
    assert_second_engine_has_no_more_kernels(recorded)
    assert [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)] == handlers
    assert not (home / ".torchair_cache").exists()


def test_a_second_start_compiles_nothing_whatever_its_weights_and_kv_cache(tiny, home, monkeypatch):
    model, other = tiny("qwen3"), save_tiny("qwen3", home / "other", seed=1)
    (working := home / "working").mkdir()
    monkeypatch.chdir(working)
    with compiling(1), engine(model, **SMALL, **CACHED) as llm:
        assert_is_right(llm, model)
    with compiling(0), engine(other, num_gpu_blocks_override=9, **SMALL, **CACHED) as llm:
        assert_is_right(llm, other)
    assert not any(working.iterdir())
    assert len(graph_files(home / ".torchair_cache" / "vllm-cann-1")) == 1


@pytest.mark.long
@pytest.mark.parametrize("name", ["qwen2", "glm4", "gemma3", "gpt2"])
def test_other_families_compile_with_nz_weights_beside_piecewise_graphs(tiny, chip, name, recorded):
    if chip.name == "310p" and name in ("glm4", "gemma3"):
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
        modes = {desc.mode for desc in runner_of(llm).state.graph_manager.steps}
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
    (record,) = home.rglob("kv_cache_bytes")
    size = int(record.read_text())
    record.write_text(str(size - size // 50))
    assert 0.97 * first < blocks() < 0.99 * first


# The compiler and its cache, on a function of a few operators


@pytest.fixture
def start(chip, home):
    """Captures in a new back end, as a new process would, and checks a replay."""

    def start(cache=home / "ours", rows=4, dtype=torch.float16, factor=3, result=None, most=2**30):
        backend = NpugraphBackend(chip, 0, 1, cache and CompileCache(cache, most))
        x = torch.zeros(rows, 16, dtype=dtype, device=backend.device)
        graph = backend.capture(lambda: (x.cos(), (x + 1).clone() * factor)[1])
        x.fill_(1)
        assert (graph.replay().cpu() == (result or 2 * factor)).all()

    return start


def test_what_is_recorded_is_what_the_compiler_made(start, recorded):
    start(cache=None)
    assert recorded == [Counter(["aten::add", "aten::mul_"])]


@pytest.fixture
def altered(start, home):
    """The file of a cached graph that gives 5 in place of 6."""
    start(home / "above" / "ours")
    (file,) = graph_files(home)
    file.write_bytes(file.read_bytes().replace(b"aten.mul_.", b"aten.add_."))
    return file


def test_what_is_on_disk_is_what_runs(start, home, altered):
    (home / "link").symlink_to("above")
    (home / "above").chmod(0o1777)  # as /tmp
    start(home / "link" / "ours", result=5)


def give_away(path, user=-1, group=-1):
    if os.geteuid():
        pytest.skip("it needs root")
    os.chown(path, user, group)


def share_with_a_group(path):
    give_away(path, group=12345)
    path.chmod(0o770)


def share_by_acl(path):
    rules = [(1, 7, -1), (2, 7, 12345), (4, 0, -1), (16, 7, -1), (32, 0, -1)]  # u:12345:rwx
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *rule) for rule in rules)
    try:
        os.setxattr(path, "system.posix_acl_access", acl)
    except OSError:
        pytest.skip("the file system has no ACLs")


def replace_by_a_link(path):
    path.symlink_to(path.rename(path.with_name("moved")))


EXPOSURES = {
    "another owner": lambda path: give_away(path, user=12345),
    "writable by all": lambda path: path.chmod(0o777),
    "writable by a group": share_with_a_group,
    "writable by an ACL": share_by_acl,
}


@pytest.mark.parametrize("exposure", EXPOSURES)
@pytest.mark.parametrize("place", ["above", "above/ours"])
def test_nothing_is_loaded_from_a_path_that_others_can_change(home, place, exposure):
    cache = CompileCache(home / "above" / "ours", 2**30)
    cache.entry("key")
    EXPOSURES[exposure](home / place)
    with pytest.raises(PermissionError, match=f"{home / place}[ ,].*TORCHAIR_CACHE_HOME"):
        cache.entry("key")


@pytest.mark.parametrize("expose", [*EXPOSURES.values(), replace_by_a_link])
@pytest.mark.parametrize("place", ["", "folder", "folder/file"])
def test_an_entry_that_others_can_change_is_emptied(home, place, expose):
    cache = CompileCache(home / "ours", 2**30)
    entry = cache.entry("key")
    (entry / "folder").mkdir(0o700)
    (entry / "folder" / "file").touch(0o600)
    assert any(cache.entry("key").iterdir())
    expose(entry / place)
    assert not any(cache.entry("key").iterdir())


def test_a_graph_that_others_can_change_is_compiled_again(start, home, altered, log):
    (home / "above").chmod(0o777)
    start(home / "above" / "ours")
    assert f"without the cache: every user can write to {home / 'above'}" in log()
    (home / "above").chmod(0o755)
    altered.parent.chmod(0o777)
    start(home / "above" / "ours")
    with compiling(0):
        start(home / "above" / "ours")


def test_the_cache_works_under_any_umask(start):
    before = os.umask(0)
    try:
        with compiling(1):
            start(), start()
    finally:
        os.umask(before)


def test_the_least_recently_used_graph_goes_at_the_size_limit(start, home):
    start(), start(factor=5)
    size = sum(max(path.stat().st_size, 4096) for path in home.rglob("*") if path.is_file())
    start()
    start(factor=7, most=size * 5 // 4)
    assert len(graph_files(home)) == 2
    with compiling(0):
        start(), start(factor=7)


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


def test_a_hidden_call_with_another_shape_is_compiled_anew(chip, home):
    """As an all-gather among more ranks. The compiler drops a slice that takes all the rows."""
    for ranks in 1, 2:
        backend = NpugraphBackend(chip, 0, 1, CompileCache(home, 2**30))
        x = torch.ones(4, 16, dtype=torch.float16, device=backend.device)

        def function(x=x, ranks=ranks, backend=backend):
            if not backend.is_tracing:
                return x
            gathered = hide(lambda x: [torch.cat([x] * ranks)], [x], [(4 * ranks, 16)])[0]
            return gathered.narrow(0, 0, 4) + 1

        assert backend.capture(function).replay().shape == (4, 16)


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
