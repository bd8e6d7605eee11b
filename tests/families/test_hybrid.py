"""Models whose layers keep a state: Mamba-2 and the gated delta net, beside attention or alone."""

from contextlib import nullcontext
from functools import cache

import pytest
import torch
from vllm.config import CUDAGraphMode
from vllm.v1.kv_cache_interface import MambaSpec

from tests.engines import (
    ON_CPU,
    assert_matches_transformers,
    assert_replayed,
    config_only,
    configure,
    engine,
    generate,
    greedy,
    random_prompts,
    runner_of,
)
from tests.families.cases import CHIP, DEVICE, DTYPE, covers
from tests.families.hybrid_models import save_hybrid
from vllm_cann import LaunchError
from vllm_cann.hardware.mla import MLAShape
from vllm_cann.kv_cache.mamba import fitting_block_size, mamba_parts
from vllm_cann.ops.kv_cache import attention_parts
from vllm_cann.ops.mla import mla_parts

GRAPHS = {
    "cudagraph_mode": "FULL_AND_PIECEWISE",
    "decode_cudagraph_capture_request_sizes": [4],
    "prefill_cudagraph_capture_token_sizes": [16],
}
SMALL = {"dtype": DTYPE, "max_model_len": 700, "max_num_seqs": 4, "compilation_config": GRAPHS}
SMALL |= {"max_num_batched_tokens": 160, "num_gpu_blocks_override": 24}
ALL = "graphs", "chunks", "prefix cache"
# For a first token, the delta rule gives (query . key) * value, which is then normalised. If the
# two are nearly orthogonal, that multiplies rounding errors by up to 15, in transformers too. In
# the tiny Qwen3-Next, this token's are the furthest from orthogonal.
WELL_CONDITIONED_TOKEN = 102


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return cache(lambda name: save_hybrid(name, tmp_path_factory.mktemp(name)))


def groups_of(llm, is_mamba):
    return [group for group in runner_of(llm).state.req_states.groups if group.is_mamba == is_mamba]


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(
            "qwen3-next", marks=covers("Qwen3-Next", *ALL, on="cpu a2 a3 310p", quick="cpu a2")
        ),
        pytest.param("granite", marks=covers("Granite 4.0-H", *ALL, quick="cpu")),
    ],
)
def test_a_hybrid_matches_transformers_in_chunks_graphs_and_prefix_hits(hybrid, name, simulator):
    model, counting = hybrid(name), simulator.counting if simulator else nullcontext
    with engine(model, **SMALL) as llm, counting() as counts:
        (attention,), states = groups_of(llm, False), groups_of(llm, True)
        block = attention.block_size
        assert block == 256
        assert [group.block_size for group in states] == [block, block]
        assert attention.page_size == (
            block if ON_CPU else 64 if (DEVICE, name) == ("310p", "qwen3-next") else 128
        )
        layers = llm.llm_engine.vllm_config.compilation_config.static_forward_context
        addresses = {layers[group.layers[0]].kv_cache.parts["ssm"].data_ptr() for group in states}
        assert addresses == {layers[attention.layers[0]].kv_cache.values.data_ptr()}

        # One crosses into a second block as a prompt, and one as it decodes.
        prompts = random_prompts([block + 40, 1, block - 3, 2, 9])
        prompts[1] = [WELL_CONDITIONED_TOKEN]
        outputs = generate(llm, prompts, greedy(6, logprobs=5))
        # Two start from one cached state, and a third shows that they have left it as it was.
        tails = random_prompts([1, 20, 5], seed=1)
        for some in tails[:2], tails[2:]:
            hits = generate(
                llm, [prompts[0][:block] + tail for tail in some], greedy(3, logprobs=5)
            )
            assert [hit.num_cached_tokens for hit in hits] == [block] * len(some)
            outputs += hits
        assert_replayed(llm, CUDAGraphMode.FULL, CUDAGraphMode.PIECEWISE, CUDAGraphMode.NONE)
    if simulator:
        is_fused = "npu::npu_recurrent_gated_delta_rule" in counts.operators
        assert is_fused == (name == "qwen3-next" and DEVICE != "310p")
    assert_matches_transformers(model, DTYPE, outputs)


@pytest.mark.parametrize(
    ("name", "caches_prefixes"),
    [
        pytest.param("qwen3-next", True, marks=covers("Qwen3-Next", "eager", on="cpu a2")),
        pytest.param(
            "nemotron-h", False, marks=covers("Nemotron-H", "eager", "chunks", on="cpu a2")
        ),
    ],
)
def test_a_preempted_request_gets_its_state_back(hybrid, name, caches_prefixes):
    """So few blocks that each serves attention and states in turn."""
    model, options = hybrid(name), {"enforce_eager": True, "compilation_config": None}
    options |= {
        "enable_prefix_caching": caches_prefixes,
        "num_gpu_blocks_override": 7 + caches_prefixes,
    }
    with engine(model, **SMALL | options | {"disable_log_stats": False}) as llm:
        block = groups_of(llm, False)[0].block_size
        assert block == (512 if name == "nemotron-h" and CHIP else 256)  # its states are float32
        state_blocks = {group.block_size for group in groups_of(llm, True)}
        assert state_blocks == {block if caches_prefixes else 700}
        prompts = random_prompts([block - 6, block - 5, 7, 30])
        outputs = generate(llm, prompts, greedy(12, logprobs=5, prompt_logprobs=0))
        assert next(m.value for m in llm.get_metrics() if m.name == "vllm:num_preemptions")
    assert_matches_transformers(model, DTYPE, outputs)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        pytest.param("mamba2", DTYPE, marks=covers("Mamba-2", *ALL)),
        pytest.param("falcon-h1", "bfloat16", marks=covers("Falcon-H1", *ALL, on="cpu")),
        pytest.param("qwen3.5", "bfloat16", marks=covers("Qwen3.5 (text)", *ALL, on="cpu")),
    ],
)
def test_other_families_match_transformers(hybrid, name, dtype):
    model, options = hybrid(name), {"dtype": dtype, "enable_prefix_caching": True}
    if ON_CPU:  # where a graph can hold prompts whole
        options["compilation_config"] = GRAPHS | {"cudagraph_mode": "FULL"}
    with engine(model, **SMALL | options) as llm:
        block = groups_of(llm, True)[0].block_size
        prompts = random_prompts([block + 3, 170, 1])
        outputs = generate(llm, prompts, greedy(6, logprobs=5))
        outputs += generate(llm, [prompts[0] + [7, 8]], greedy(6, logprobs=5))
        assert outputs[-1].num_cached_tokens == block
        assert_replayed(llm, CUDAGraphMode.FULL)
    assert_matches_transformers(model, dtype, outputs)


@covers("Granite 4.0-H", "prefix cache", on="a2", rare="a2")
def test_the_block_size_stays_raised_in_an_engine_of_its_own_process(hybrid, monkeypatch):
    """There vLLM checks its configuration once more, and the scheduler cuts prompts by it."""
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "1")
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "spawn")  # this process has used its chip
    model, (prompt,) = hybrid("granite"), random_prompts([400])
    with engine(model, **SMALL | {"enforce_eager": True, "compilation_config": None}) as llm:
        outputs = [generate(llm, [prompt], greedy(2, logprobs=5))[0] for _ in range(2)]
        assert llm.llm_engine.vllm_config.cache_config.block_size == 256
    assert outputs[1].num_cached_tokens == 256
    assert_matches_transformers(model, DTYPE, outputs)


@covers("Qwen2 (sliding window)", "chunks", on="cpu a2")
def test_windows_give_their_blocks_back_when_asked(tiny):
    model = tiny("qwen2-window")
    assert configure(model, dtype=DTYPE).scheduler_config.disable_hybrid_kv_cache_manager
    # Too few for both layers to keep the whole of a request.
    options = {"max_model_len": 512, "block_size": 128, "num_gpu_blocks_override": 8}
    options |= {"disable_hybrid_kv_cache_manager": False, "max_num_batched_tokens": 48}
    with engine(model, **SMALL | options) as llm:
        assert len(groups_of(llm, False)) == 2
        outputs = generate(llm, random_prompts([420, 30]), greedy(8, logprobs=5))
    assert_matches_transformers(model, DTYPE, outputs)


# Page sizes. The state has 262,144 bytes, and a token's keys have 512.

CONVOLUTION, MATRICES = (3, 2048), (8, 128, 128)


def ssm_part(shape):
    spec = MambaSpec(block_size=1, shapes=(CONVOLUTION, shape), dtypes=(torch.bfloat16,) * 2)
    return mamba_parts(spec)[-1]


@pytest.mark.parametrize(
    ("given", "matrices", "expected"),
    [(128, MATRICES, 512), (256, MATRICES, 512), (640, MATRICES, 640), (128, (9, 128, 128), 640)],
)
def test_the_block_rises_to_hold_a_state(given, matrices, expected):
    _, values = attention_parts(1, 256, torch.bfloat16)
    assert fitting_block_size(ssm_part(matrices), values, given, 128) == expected


def test_beside_latent_attention_a_state_must_fit_the_latents_alone():
    _, latents = mla_parts(MLAShape(4, 512, 128, 64, 128), torch.bfloat16)
    assert fitting_block_size(ssm_part((18, 128, 128)), latents, 128, 128) == 640  # not 512


# Refusals


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"disable_hybrid_kv_cache_manager": True}, "--disable-hybrid-kv-cache-manager is not"),
        ({"use_replayssm": True}, "--use-replayssm is not"),
        pytest.param(
            {"additional_config": {"enable_npugraph_ex": True}},
            "enable_npugraph_ex. is not supported with the states",
            marks=covers("Nemotron-H", "compiled", on="a2 310p", quick="a2", refused=True),
        ),
    ],
)
def test_an_option_that_states_rule_out_is_refused(hybrid, options, message):
    with pytest.raises(LaunchError, match=message):
        configure(hybrid("nemotron-h"), dtype=DTYPE, **options)


def test_the_block_size_of_states_cannot_be_set_apart(hybrid, log):
    configure(hybrid("nemotron-h"), mamba_block_size=48, enable_prefix_caching=True)
    assert "--mamba-block-size has no effect" in log()


_SHORT_CONVOLUTION = {"layer_types": ["conv", "full_attention"], "conv_dim": 128, "block_dim": 128}
_LAYERS = {"layer_types": ["linear_attention", "full_attention"]}


@pytest.mark.parametrize(
    ("model_type", "options", "message"),
    [
        ("lfm2", _SHORT_CONVOLUTION, "Lfm2ForCausalLM needs .* ShortConv"),
        ("olmo_hybrid", _LAYERS, "OlmoHybridForCausalLM needs .* OlmoHybridGatedDeltaNet"),
        ("mamba", {}, "MambaForCausalLM needs a Mamba layer"),
        ("jamba", {}, "JambaForCausalLM needs a Mamba layer"),
        ("kimi_linear", {}, "KimiLinearForCausalLM needs"),
        ("qwen3_next", _LAYERS | {"linear_allow_neg_eigval": True}, "uses linear_allow_neg_eigval"),
    ],
    ids=["short-convolution", "olmo", "mamba-1", "jamba", "kda", "negative-eigenvalues"],
)
@covers("Other state-space layers", on="cpu", refused=True)
def test_a_layer_that_we_lack_is_refused_before_weights_are_read(
    tmp_path, model_type, options, message
):
    with (
        pytest.raises(LaunchError, match=message),
        engine(config_only(tmp_path, model_type, **options)),
    ):
        pass
