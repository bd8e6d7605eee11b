"""What is refused at start, what is warned about, and how memory is shared out."""

import os
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from tests.engines import config_only, configure, engine, generate, greedy, refusal_of, tokens_of
from vllm_cann import LaunchError
from vllm_cann.backends.cpu import runnable_levels
from vllm_cann.config.env import CPU_LEVELS
from vllm_cann.hardware import Memory, has_ascend_card, host_memory
from vllm_cann.kv_cache.sizing import kv_cache_bytes

GIB = 2**30
HUGE = {"hidden_size": 32768, "intermediate_size": 131072, "num_hidden_layers": 400}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"prefill_context_parallel_size": 2}, "--prefill-context-parallel-size 2"),
        ({"quantization": "torchao"}, r"Quantization \(torchao\) is not supported"),
        ({"quantization": "awq"}, "for awq is missing from config.json"),
        ({"kv_cache_dtype": "fp8"}, "--kv-cache-dtype fp8"),
        ({"cpu_offload_gb": 1, "compilation_config": {"ir_enable_torch_wrap": False}}, "offload"),
        ({"block_size": 24}, "multiple of 16"),
        ({"sleep_mode_backend": "criu"}, "--sleep-mode-backend criu"),
        ({"enable_prompt_embeds": True}, "--enable-prompt-embeds"),
        ({"cpu_offload_gb": 1}, "--cpu-offload-gb"),
        ({"cpu_offload_gb": 1, "block_size": 8}, r"--cpu-offload-gb.*\n--block-size"),
        ({"kv_cache_memory_bytes": 10**15}, "--kv-cache-memory-bytes asks for"),
        ({"kv_cache_memory_bytes": 2**17}, "set --max-model-len 192, or raise --kv-cache-memory"),
        ({"gpu_memory_utilization": 1e-6}, "raise --gpu-memory-utilization"),
    ],
    ids=str,
)
def test_an_option_is_refused_by_name(tiny, options, words):
    with pytest.raises(LaunchError, match=words):
        configure(tiny("qwen2"), **options)


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("VLLM_CANN_DEVICE", "cpuu", r"Did you mean cpu\? .* cpu, npu, sim-310p"),
        ("VLLM_CANN_CPU_LEVEL", "avx3", "Did you mean avx2"),
        ("VLLM_CANN_CPU_LEVEL", min(set(CPU_LEVELS) - set(runnable_levels())), "cannot run"),
        ("VLLM_CANN_CPU_THREADS", "0", "THREADS cannot be '0'.* equal to 1"),
        ("VLLM_CANN_CPU_THREADS", "many", "THREADS cannot be 'many'.* integer"),
        ("VLLM_CANN_CPU_THREADS", "100000", "Lower it"),
    ],
)
def test_a_variable_is_refused_by_name(tiny, monkeypatch, name, value, words):
    monkeypatch.setenv(name, value)
    with pytest.raises(LaunchError, match=words):
        configure(tiny("qwen2"))


def test_what_has_no_effect_is_warned_about_by_name(tiny, monkeypatch, log):
    monkeypatch.setenv("VLLM_CANN_DEVICE", " CPU ")
    configure(tiny("qwen2"), enforce_eager=True)
    assert "no effect" not in log() and "VLLM_CANN" not in log()

    monkeypatch.setenv("VLLM_CANN_THREADS", "1")
    options = {"attention_backend": "FLASH_ATTN", "compilation_config": {"compile_sizes": [1]}}
    configure(tiny("qwen2"), additional_config={"weight_nz_mode": 2}, **options)
    assert "Did you mean VLLM_CANN_CPU_THREADS?" in log()
    for option in ("additional-config weight_nz_mode", "config backend", "config compile_sizes"):
        assert f"{option} has no effect on cpu" in log()


def test_a_flag_that_only_tunes_speed_is_turned_off_with_a_warning(tiny, monkeypatch, log):
    monkeypatch.setenv("VLLM_PP_TRANSPORT", "nixl")
    options = {"prefix_match_unit": 16, "numa_bind": True, "numa_bind_nodes": [0]}
    options |= {"kv_sharing_fast_prefill": True, "enable_ep_weight_filter": True, "ubatch_size": 2}
    options |= {"enable_cumem_allocator": True, "enable_prefill_hold": True}
    config = configure(tiny("qwen2"), **options)
    settings = vars(config.cache_config) | vars(config.parallel_config)
    settings |= vars(config.model_config) | vars(config.scheduler_config)
    for name in options:
        assert f"--{name.replace('_', '-')} has no effect" in log() and not settings[name]
    assert "VLLM_PP_TRANSPORT has no effect" in log() and "VLLM_PP_TRANSPORT" not in os.environ


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ([], "take 12000.1 GiB, and .* Use --quantization w8a8, choose a smaller model"),
        (["--quantization", "w3a3"], "^Unknown quantization method: w3a3"),  # vLLM's own check
    ],
)
def test_the_command_refuses_in_a_few_lines(tmp_path, flags, words):
    heading, reason = refusal_of(config_only(tmp_path, "llama", **HUGE), *flags, afresh=not flags)[
        -2:
    ]
    assert heading.endswith("vllm-cann cannot start:") and re.search(words, reason)


def test_the_command_is_brief_when_only_the_loaded_model_shows_the_fault(tmp_path):
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    model = config_only(tmp_path, "qwen2", rope_parameters=rope | {"rope_theta": 1e4})
    output = refusal_of(model, "--load-format", "dummy", "--skip-tokenizer-init")
    assert "requests may have 512 tokens. Set --max-model-len 256." in "".join(output[-4:])


def test_the_default_cache_is_what_the_limits_need_up_to_an_eighth_of_memory(tiny):
    def size(block_bytes, free=15 * GIB, **options):
        config = configure(tiny("qwen2"), max_model_len=512, block_size=64, **options)
        return kv_cache_bytes(config, block_bytes, GIB, Memory(16 * GIB, free))

    assert size(2**20, max_num_seqs=4) == (4 * 8 + 1) * 2**20
    assert size(2**22, max_num_seqs=256) == 2 * GIB
    assert size(GIB) == 9 * GIB  # one request of full length comes first
    assert 0.9 * GIB < size(2**22, free=GIB) < GIB
    assert 2.9 * GIB < size(2**20, gpu_memory_utilization=0.25) < 3 * GIB
    with pytest.raises(LaunchError, match=r"needs a KV cache of 9.0 GiB.*--max-model-len 192"):
        size(GIB, free=5 * GIB)


def test_the_model_length_can_be_fitted_to_the_cache(tiny):
    with engine(tiny("qwen2"), max_model_len=-1, kv_cache_memory_bytes=2**17) as llm:
        (tokens,) = tokens_of(generate(llm, [[5] * 200], greedy(None)))
    assert len(tokens) == 240 - 200


@pytest.mark.parametrize(
    ("membership", "mount", "limit_file", "statistic"),
    [
        ("0::/pod/box", "", "memory.max", "anon"),
        ("4:memory:/pod/box", "memory", "memory.limit_in_bytes", "total_rss"),
    ],
)
def test_a_cgroup_limits_memory_from_any_level(tmp_path, membership, mount, limit_file, statistic):
    pod = Path("sys/fs/cgroup", mount, "pod")
    files = {
        "proc/self/cgroup": f"1:cpu:/\n{membership}\n",
        pod / limit_file: str(2**28),
        pod / "memory.stat": f"file 999999\n{statistic} {2**26}\n",
        pod / "box" / limit_file: "max",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert host_memory(tmp_path) == Memory(total=2**28, free=3 * 2**26)


def test_a_card_is_found_by_its_device_file(tmp_path):
    (tmp_path / "dev").mkdir()
    (tmp_path / "dev/davinci_manager").touch()
    assert not has_ascend_card(tmp_path)
    (tmp_path / "dev/davinci3").touch()
    assert has_ascend_card(tmp_path)


def test_the_back_end_follows_the_level_variable_and_the_affinity():
    program = f"""
import os
os.sched_setaffinity(0, [{min(os.sched_getaffinity(0))}])
from vllm.platforms import current_platform
assert current_platform.is_out_of_tree()
assert "_kernels/libportable" not in open("/proc/self/maps").read()
from vllm_cann.device import current_backend
print(current_backend())
"""
    variables = os.environ | {"VLLM_CANN_CPU_LEVEL": "portable"}
    output = subprocess.check_output([sys.executable, "-c", program], env=variables, text=True)
    assert output.splitlines()[-1] == "cpu, with portable kernels on 1 threads"


def test_an_ended_engine_leaves_no_process_group(tiny):
    """An engine that is forked later would free it, and wait for ever for its threads."""

    def gloo_threads():
        found = set()
        for name in Path("/proc/self/task").glob("*/comm"):
            with suppress(OSError):  # the thread has just ended
                found |= {name} if "gloo_runloop" in name.read_text() else set()
        return found

    before = gloo_threads()
    with engine(tiny("qwen3"), enforce_eager=True) as llm:
        generate(llm, [[5, 6, 7]], greedy(3))
        its_own = gloo_threads() - before
    assert its_own and not its_own & gloo_threads()
