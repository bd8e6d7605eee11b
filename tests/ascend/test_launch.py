"""What a chip refuses at start, what it warns about, and how its memory and streams are shared."""

import os
import subprocess
import sys
from contextlib import nullcontext

import psutil
import pytest
import torch
from vllm.config import CUDAGraphMode, KVTransferConfig

from tests.engines import (
    config_only,
    configure,
    engine,
    generate,
    greedy,
    random_prompts,
    refusal_of,
    runner_of,
)
from tests.families.cases import runs
from vllm_cann import LaunchError
from vllm_cann.backends.ascend import AscendBackend
from vllm_cann.hardware import Memory
from vllm_cann.kv_cache.sizing import kv_cache_bytes
from vllm_cann.ops import NotRecordableError

GIB = 2**30


def torchair(**keys):
    return {"additional_config": {"torchair_graph_config": keys}}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"dtype": "float32"}, "no attention in float32. Use --dtype"),
        ({"block_size": 16}, "--block-size 16 does not fit .* Remove it, or use 128"),
        ({"hf_overrides": {"head_dim": 72}}, "heads have size 72"),
        ({"hf_overrides": {"head_dim": 528}}, "heads have size 528"),
        ({"dtype": "float32", "block_size": 32}, r"float32.*\n--block"),
        ({"max_num_seqs": 5000, "max_num_batched_tokens": 5000}, "--max-num-seqs is 5000"),
        ({"kv_cache_memory_bytes": 70 * GIB}, "--kv-cache-memory-bytes asks for"),
        ({"gpu_memory_utilization": 1e-5}, "raise --gpu-memory-utilization"),
        ({"additional_config": {"weight_nz_mode": 3}}, "weight_nz_mode cannot be 3"),
        ({"additional_config": {"enable_cpu_binding": "often"}}, "enable_cpu_binding cannot be"),
        (torchair(enabled=True, graph_batch_sizes=[4, 0]), "graph_batch_sizes.1 cannot be 0"),
        (torchair(graph_batch_sizes=[4]), 'graph_batch_sizes needs "enabled"'),
        (torchair(enabled=True) | {"enforce_eager": True}, "--enforce-eager"),
        (torchair(enabled=True, use_cached_kv_cache_bytes=True), 'needs "use_cached_graph"'),
        (torchair(enabled=True, graph_batch_sizes=[4], graph_batch_sizes_init=1), "Remove one"),
    ],
    ids=str,
)
def test_an_option_is_refused_by_name(tiny, options, words):
    with pytest.raises(LaunchError, match=words):
        configure(tiny("qwen3"), **options)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("ASCEND_LAUNCH_BLOCKING", "1"),
        ("VLLM_ASCEND_ENABLE_NZ", "yes"),
        *(("ASCEND_RT_VISIBLE_DEVICES", value) for value in ("", "1,0", "0,0", "16", "0;1", "-1")),
    ],
)
def test_a_variable_is_refused_by_name(tiny, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(LaunchError, match=name):
        configure(tiny("qwen3"))


@pytest.mark.parametrize(("is_eager", "mode"), [(True, "2"), (False, "1")])
def test_the_task_queue_gives_way_to_graphs(tiny, monkeypatch, is_eager, mode):
    monkeypatch.setenv("TASK_QUEUE_ENABLE", "2")
    configure(tiny("qwen3"), enforce_eager=is_eager)
    assert os.environ["TASK_QUEUE_ENABLE"] == mode


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"max_num_batched_tokens": 70000}, "--max-num-batched-tokens is 70000"),
        ({"hf_overrides": {"num_attention_heads": 142}}, "71 query heads for each KV head"),
    ],
)
def test_fused_attention_s_own_limits_are_refused_by_name(tiny, chip, options, words):
    with nullcontext() if chip.name == "310p" else pytest.raises(LaunchError, match=words):
        configure(tiny("qwen3"), **options)


def test_the_chip_chooses_the_dtype_and_the_block_size(tiny, chip):
    config = configure(tiny("qwen3"), hf_overrides={"head_dim": 256})  # a bfloat16 checkpoint
    chosen = config.model_config.dtype, config.cache_config.block_size
    assert chosen == ((torch.float16, 64) if chip.name == "310p" else (torch.bfloat16, 128))
    if chip.name == "310p":
        with pytest.raises(LaunchError, match="310P has no attention in bfloat16"):
            configure(tiny("qwen3"), dtype="bfloat16")


def test_what_has_no_effect_is_warned_about_by_name(tiny, monkeypatch, chip, log):
    loose = {"weight_nz_mode": "2", "enable_cpu_binding": 0, "refresh": True, "dump_config": None}
    configure(tiny("qwen3"), additional_config=loose)
    assert "no effect" not in log()

    monkeypatch.setenv("VLLM_CANN_CPU_THREADS", "1")
    keys = {"weight_nz_mod": 2, "torchair_graph_config": {"enable_super_kernel": True}}
    configure(tiny("qwen3"), additional_config=keys, compilation_config={"cudagraph_mode": "FULL"})
    assert f"weight_nz_mod has no effect on sim-{chip.name}. Did you mean weight_nz_mode?" in log()
    assert "torchair_graph_config.enable_super_kernel has no effect" in log()
    assert "VLLM_CANN_CPU_THREADS has no effect" in log()
    assert "FULL runs as FULL_AND_PIECEWISE" in log()


class TestMemory:
    def test_weights_larger_than_the_chip_are_refused_before_loading(self, tmp_path, chip):
        model = config_only(tmp_path, "llama", intermediate_size=2**25, num_hidden_layers=3)
        with pytest.raises(LaunchError, match=f"take 72.0 GiB, and {chip.memory // GIB}.0 GiB"):
            configure(model)

    @pytest.mark.parametrize("share", [0.4, 0.7])
    def test_the_cache_takes_the_rest_of_its_share(self, tmp_path, chip, share):
        model = config_only(tmp_path, "qwen3", num_hidden_layers=12, head_dim=128)
        options = {"max_num_seqs": 2, "max_num_batched_tokens": 32, "enforce_eager": True}
        with engine(model, load_format="dummy", gpu_memory_utilization=share, **options) as llm:
            layers = runner_of(llm).config.compilation_config.static_forward_context.values()
            taken = sum(2 * layer.kv_cache.keys.nbytes for layer in layers) / chip.memory
        assert share - 0.003 < taken < share

    def test_by_default_it_takes_most_of_what_is_free(self, tiny, chip):
        config, block = configure(tiny("qwen3")), 2**20
        for free in chip.memory - GIB, chip.memory - 4 * GIB, chip.memory // 2:
            memory = Memory(chip.memory, free)
            size = kv_cache_bytes(config, block, GIB, memory, GIB, is_dedicated=True)
            assert free - size - GIB == pytest.approx(0.08 * chip.memory, rel=1e-6)

    def test_no_request_takes_more_than_the_step_that_was_measured(self, tmp_path):
        model = config_only(tmp_path, "qwen3", vocab_size=60000, head_dim=64)
        options = {"load_format": "dummy", "max_num_seqs": 2, "num_gpu_blocks_override": 8}
        with engine(model, enforce_eager=True, max_num_batched_tokens=256, **options) as llm:
            measured = torch.npu.max_memory_allocated()
            torch.npu.reset_peak_memory_stats()
            generate(llm, random_prompts([250]), greedy(1, prompt_logprobs=1))
            assert 192 * 60000 * 4 < torch.npu.max_memory_allocated() < 1.02 * measured

    def test_a_measured_step_that_leaves_no_room_is_refused_with_the_figures(self, tiny):
        torch.npu.empty_cache()
        other_program = torch.empty(
            torch.npu.mem_get_info()[0] - 2**28, dtype=torch.uint8, device="npu"
        )
        words = r"needs a KV cache of 0.\d MiB, .* activations of [1-9].*--max-num-batched-tokens"
        with pytest.raises(LaunchError, match=words), engine(tiny("qwen3")):
            pass
        del other_program


@runs("310p", "310p")
def test_mooncake_is_refused_where_it_cannot_read_device_memory(tiny):
    transfer = KVTransferConfig(kv_connector="MooncakeConnectorV1", kv_role="kv_producer")
    with pytest.raises(LaunchError, match=r'HIXL.*"transport": "tcp"'):
        configure(tiny("qwen3"), kv_transfer_config=transfer)


class TestGraphSizes:
    def test_ranks_that_are_short_of_events_capture_only_decode_steps(self, tiny, chip):
        config = configure(tiny("qwen3"), tensor_parallel_size=2)
        expected = "FULL_DECODE_ONLY" if chip.name == "310p" else "FULL_AND_PIECEWISE"
        assert config.compilation_config.cudagraph_mode.name == expected

    @pytest.mark.parametrize(("requests", "sizes"), [(12, None), (20, None), (20, [2, 8])])
    def test_a_full_batch_replays(self, tiny, requests, sizes):
        graphs = {"cudagraph_mode": "FULL_DECODE_ONLY"}
        graphs |= {"cudagraph_capture_sizes": sizes} if sizes else {}
        with engine(tiny("qwen2"), max_num_seqs=requests, compilation_config=graphs) as llm:
            generate(llm, random_prompts([4] * requests), greedy(6))
            steps = runner_of(llm).state.graph_manager.steps
        assert {desc.tokens: count for desc, count in steps.items()} == {0: 1, requests: 5}

    @runs("a2")
    def test_sizes_are_thinned_to_the_stream_budget(self, tmp_path, simulator, log):
        model = config_only(tmp_path, "qwen2", num_hidden_layers=99)
        graphs = {"cudagraph_mode": "PIECEWISE", "cudagraph_capture_sizes": list(range(1, 25))}
        options = {"load_format": "dummy", "max_num_seqs": 24, "num_gpu_blocks_override": 30}
        with simulator.hollow(), engine(model, compilation_config=graphs, **options) as llm:
            generate(llm, random_prompts([4] * 24), greedy(2))
            graph_manager = runner_of(llm).state.graph_manager
            assert [len(graph.steps) for graph in graph_manager.graphs.values()] == [199] * 17
            assert {(r.mode, r.tokens) for r in graph_manager.steps} >= {
                (CUDAGraphMode.PIECEWISE, 24)
            }
        assert log().count("would take 2400 streams, and the budget is 1736") == 1

    @runs("a2")
    def test_a_draft_model_s_graphs_count_towards_the_budget(self, tmp_path, simulator, log):
        model = config_only(tmp_path, "qwen2", num_hidden_layers=49)
        graphs = {"cudagraph_mode": "PIECEWISE", "cudagraph_capture_sizes": list(range(1, 25))}
        drafter = {"method": "draft_model", "model": model, "num_speculative_tokens": 2}
        options = {"load_format": "dummy", "max_num_seqs": 24, "num_gpu_blocks_override": 30}
        options |= {"compilation_config": graphs, "speculative_config": drafter}
        with simulator.hollow(), engine(model, **options) as llm:
            drafter = runner_of(llm).state.spec_decode.speculator
            models = (
                runner_of(llm).state.graph_manager,
                drafter.graph_manager,
                drafter.decode_graph_manager,
            )
            graphs = [graph for graph_manager in models for graph in graph_manager.graphs.values()]
        assert 1500 < 50 * len(graphs) <= 1736 and "and the budget is 1736" in log()


def test_a_model_that_cannot_be_captured_is_told_apart_before_the_capture(chip):
    ops, x = AscendBackend(chip, 0, 1), torch.ones(2, device="npu")
    for function in lambda: x * x.sum().item(), lambda: x + torch.ones(2).to(x.device), x.cpu:
        with pytest.raises(NotRecordableError):
            ops.capture(function)
    assert ops.capture(x.neg).replay().tolist() == [-1, -1]


def test_positions_beyond_the_table_are_refused_before_they_fault(tmp_path):
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    model = config_only(tmp_path, "qwen2", rope_parameters=rope | {"rope_theta": 1e4})
    with (
        pytest.raises(LaunchError, match="Set --max-model-len 256"),
        engine(model, load_format="dummy", max_model_len=512),
    ):
        pass


def test_cpu_binding_pins_the_worker_or_says_why_not(tiny, monkeypatch, log):
    options = {"enforce_eager": True, "additional_config": {"enable_cpu_binding": True}}
    allowed = os.sched_getaffinity(0)
    with engine(tiny("qwen2"), max_num_batched_tokens=16, **options):
        assert "enable_cpu_binding has no effect" in log()  # this host has no card
    monkeypatch.setattr("vllm_cann.worker.ascend.cores_near", lambda *_: [max(allowed)])
    try:
        with engine(tiny("qwen2"), max_num_batched_tokens=16, **options):
            assert os.sched_getaffinity(0) == {max(allowed)}
    finally:
        for thread in psutil.Process().threads():
            os.sched_setaffinity(thread.id, allowed)


@runs("a2", rare="a2")
def test_the_command_refuses_in_a_few_lines(tiny):
    heading, reason = refusal_of(tiny("qwen2"), "--block-size", "16")[-2:]
    assert heading.endswith("vllm-cann cannot start:") and reason.startswith("--block-size 16")


@runs("a2", rare="a2")
def test_the_visible_devices_may_be_chosen_after_the_import(tiny):
    program = f"""
import os, sys
import vllm_cann
assert "torch" not in sys.modules
from vllm.platforms import current_platform
assert current_platform.device_type == "npu"
os.environ["ASCEND_RT_VISIBLE_DEVICES"] = "3,5"
import torch
from tests.engines import configure, engine
configure({tiny("qwen2")!r})
assert not torch.npu.is_initialized()
with engine({tiny("qwen2")!r}, enforce_eager=True):
    assert torch.npu.device_count() == 2
"""
    variables = os.environ | {"PYTHONPATH": "."}
    subprocess.run([sys.executable, "-c", program], env=variables, check=True, timeout=300)


@runs("a2")
def test_the_npu_device_runs_on_whatever_cann_is_loaded(tiny, chip):
    """As on a card: the plugin only imports torch_npu, and checks which chip it has."""
    program = f"""
import os, pytest
from vllm_cann import LaunchError, simulator
from vllm_cann.hardware import CHIPS
simulator.install(CHIPS["{chip.name}"])
from tests.engines import engine, generate, greedy
with engine({tiny("qwen2")!r}, max_num_batched_tokens=16) as llm:
    generate(llm, [[5, 6]], greedy(3))
os.environ["SOC_VERSION"] = "ascend910_9391"
with pytest.raises(LaunchError, match="Set SOC_VERSION"), engine({tiny("qwen2")!r}):
    pass
"""
    variables = {"PYTHONPATH": ".", "VLLM_CANN_DEVICE": "npu", "SOC_VERSION": chip.soc_names[0]}
    subprocess.run(
        [sys.executable, "-c", program], env=os.environ | variables, check=True, timeout=300
    )
