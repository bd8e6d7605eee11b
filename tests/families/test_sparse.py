"""DeepSeek-V3.2 and GLM-5: sparse attention, on prompts that are longer than `index_topk`."""

from contextlib import nullcontext
from functools import cache, partial

import pytest
import torch
from torch._dynamo.utils import counters
from vllm.config import CUDAGraphMode
from vllm.model_executor.models.utils import compute_skip_topk_layers

from tests.dequantized import save_widened
from tests.engines import (
    ON_CPU,
    assert_matches_transformers,
    assert_replayed,
    configure,
    engine,
    generate,
    greedy,
    logprob_errors,
    random_prompts,
    runner_of,
)
from tests.families.cases import DTYPE, covers, runs
from tests.families.sparse_models import (
    SPARSE,
    TOPK,
    changed_transformers,
    save_sparse,
    sparse_config,
)
from tests.families.test_mla import launches
from tests.families.test_quantized_fp8 import FP8, to_fp8
from tests.quantized import Copy, assert_is_near_float, has_short_sums, packed_layers
from tests.tolerance import assert_within_rounding
from vllm_cann import LaunchError
from vllm_cann.config.sparse import SparseOptions, token_bytes
from vllm_cann.layers.indexer import hadamard

DEEPSEEK, GLM = SPARSE
GRAPHS = {"cudagraph_mode": "FULL_AND_PIECEWISE", "cudagraph_capture_sizes": [4, 32]}
SMALL = {"dtype": DTYPE, "max_num_seqs": 4, "max_num_batched_tokens": 100}
SMALL |= {"kv_cache_memory_bytes": 2**24}
INT8_LATENTS, INT8_KEYS = ("kv_a_layernorm",), ("indexer.k_norm", "indexer.wq_b")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda name, **more: save_sparse(name, tmp_path_factory.mktemp("sparse"), **more))


def counting(simulator):
    return nullcontext() if ON_CPU else simulator.counting()


def rollout(llm):
    """Decodes run beside chunks, and one passes `index_topk`. Then a prompt has a cached prefix."""
    long, *others = prompts = random_prompts([190, TOPK - 4, 1])
    params = [greedy(count, logprobs=5, prompt_logprobs=1) for count in (6, 9, 3)]
    outputs = generate(llm, prompts, params)
    outputs += generate(llm, [long[:128] + others[0][:20]], greedy(4, logprobs=5))
    assert outputs[-1].num_cached_tokens == 128
    return outputs


def bytes_of_a_token(llm):
    """For each layer. The scheduler, and the estimate before loading, must count the same."""
    config, caches = llm.llm_engine.vllm_config, runner_of(llm).kv_caches.by_layer().values()
    slots = config.cache_config.num_gpu_blocks * config.cache_config.block_size
    sizes = [sum(part.nbytes for part in cache.parts.values()) // slots for cache in caches]
    block = sum(sizes) * config.cache_config.block_size
    assert config.cache_config.num_gpu_blocks == SMALL["kv_cache_memory_bytes"] // block
    assert token_bytes(config) == sum(sizes)
    return sizes


def assert_as_near_as_rounded(model, outputs, rounded, **changes):
    exact = changed_transformers(model, "float32", **changes)
    assert_within_rounding(partial(logprob_errors, outputs, exact, rounded))


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=covers(name, "graphs", "chunks", "prefix cache", **devices))
        for name, devices in (
            (DEEPSEEK, {"on": "cpu a2 a3", "rare": "a2 a3"}),
            (GLM, {"on": "cpu a2 a3", "quick": "cpu a2", "rare": "a3"}),
        )
    ],
)
def test_it_matches_transformers_beyond_index_topk(saved, simulator, name):
    model = saved(name)
    with engine(model, compilation_config={**GRAPHS}, **SMALL) as llm:
        with launches(simulator) as operators:
            outputs = rollout(llm)
        assert_replayed(llm, CUDAGraphMode.NONE, CUDAGraphMode.FULL, CUDAGraphMode.PIECEWISE)
        values = [size // getattr(torch, DTYPE).itemsize for size in bytes_of_a_token(llm)]
    assert values == ([704, 576, 704] if name == GLM else [704, 704])
    attentions = operators["npu::npu_sparse_flash_attention"]
    assert ON_CPU or operators["npu::npu_lightning_indexer"] * len(values) == 2 * attentions > 0
    assert_matches_transformers(model, DTYPE, outputs)
    # A planted fault: a judge that attends to four more tokens.
    with pytest.raises(AssertionError, match="is over the limit"):
        wrong = {"index_topk": TOPK + 4}
        rounded = changed_transformers(model, DTYPE, **wrong)
        assert_as_near_as_rounded(model, outputs, rounded, **wrong)


@pytest.mark.parametrize(
    ("flags", "int8"),
    [
        pytest.param(
            {"kv_cache_dtype": "int8", "attention_config": {"indexer_kv_dtype": "int8"}},
            INT8_LATENTS + INT8_KEYS,
            marks=runs("cpu a2 a3", rare="a2"),
            id="both",
        ),
        pytest.param(
            {"additional_config": {"enable_sparse_sfa_c8": True}},
            INT8_LATENTS,
            marks=runs("cpu a3", rare="cpu a3"),
            id="latents",
        ),
        pytest.param(
            {"additional_config": {"enable_sparse_li_c8": True}},
            INT8_KEYS,
            marks=runs("cpu a3", rare="cpu a3"),
            id="keys",
        ),
    ],
)
def test_int8_caches_err_no_more_than_plain_rounding(saved, simulator, flags, int8):
    model = saved(GLM)
    with engine(model, compilation_config={**GRAPHS}, **SMALL | flags) as llm:
        with counting(simulator) as counts:
            outputs = rollout(llm)
        assert_replayed(llm, CUDAGraphMode.FULL, CUDAGraphMode.PIECEWISE)
        sizes = bytes_of_a_token(llm)
    # No write falls to the AI CPU or copies a cache. The gather is of the prompts' logits.
    assert ON_CPU or (not counts.ai_cpu and counts.whole_copies.keys() <= {"aten::gather"})
    itemsize = getattr(torch, DTYPE).itemsize
    latent = 512 + 4 * 4 + 64 * itemsize if INT8_LATENTS[0] in int8 else 576 * itemsize
    key = 128 + 2 if INT8_KEYS[0] in int8 else 128 * itemsize
    assert sizes == [latent + key, latent, latent + key]
    assert_as_near_as_rounded(model, outputs, changed_transformers(model, DTYPE, int8))


@pytest.mark.parametrize("size", [48, 128])
def test_the_hadamard_matrix_keeps_products_and_spreads_an_outlier(size):
    matrix = hadamard(size)
    torch.testing.assert_close(matrix @ matrix.T, torch.eye(size))
    assert matrix.abs().max() == pytest.approx({48: 16, 128: 128}[size] ** -0.5)


@covers(GLM, "compiled", on="a2", rare="a2")
def test_one_compiled_graph_serves_every_length(saved):
    keys = {"torchair_graph_config": {"enabled": True, "graph_batch_sizes": [4]}}
    before = counters["stats"]["unique_graphs"]
    with engine(saved(GLM), additional_config=keys, **SMALL) as llm:
        outputs = rollout(llm)
        assert_replayed(llm, CUDAGraphMode.FULL)
    assert counters["stats"]["unique_graphs"] - before == 1
    assert_matches_transformers(saved(GLM), DTYPE, outputs)


@covers(GLM, "sleep", "weight update", on="cpu a2", rare="cpu")
def test_the_indexer_follows_a_reload_beside_the_fused_prolog(saved, simulator):
    sizes = {} if ON_CPU else {"hidden_size": 1024, "q_lora_rank": 2048, "index_n_heads": 16}
    old, new = (saved(GLM, seed=seed, **sizes) for seed in (0, 1))
    graphs = {"cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [1]}
    keys = {"enable_sparse_li_c8": True} | ({} if ON_CPU else {"weight_nz_mode": 2})
    options = {"compilation_config": graphs, "additional_config": keys, "enable_sleep_mode": True}
    options["dtype"] = "bfloat16"
    with counting(simulator) as counts, engine(old, **SMALL | options) as llm:
        llm.sleep(2)
        llm.wake_up()
        llm.collective_rpc("reload_weights", kwargs={"weights_path": new})
        outputs = generate(llm, random_prompts([90]), greedy(16, logprobs=5))
        assert_replayed(llm, CUDAGraphMode.FULL)
    assert ON_CPU or counts.kernels["npu::npu_mla_prolog_v3"]
    assert_as_near_as_rounded(new, outputs, changed_transformers(new, "bfloat16", INT8_KEYS))


@covers(DEEPSEEK, "FP8", "W8A8", on="cpu a2", rare="a2")
def test_an_fp8_checkpoint_is_widened_or_quantized_anew(saved, tmp_path):
    def with_the_indexer(tensors):
        to_fp8(tensors, lambda name: tensors[name].dim() == 2 and "self_attn" in name)

    copy = Copy(saved(DEEPSEEK), tmp_path)
    copy.change_tensors(with_the_indexer)
    copy.change_json("config.json", lambda config: config.update(quantization_config=FP8))
    wide = save_widened(str(copy), tmp_path / "wide")
    with engine(str(copy), enforce_eager=True, **SMALL) as llm:
        assert_matches_transformers(wide, DTYPE, rollout(llm))
    with engine(str(copy), enforce_eager=True, quantization="w8a8", **SMALL) as llm:
        assert_is_near_float(wide, 8, rollout(llm), has_short_sums(8))
        quantized = {name.rpartition(".")[2] for name in packed_layers(llm) if "indexer" in name}
    assert quantized == {"wq_b"}


# What is refused


def configured(folder, name=GLM, changes=(), **flags):
    sparse_config(name, **dict(changes)).save_pretrained(folder)
    return configure(str(folder), max_model_len=256, **flags)


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=covers(n, on="310p", quick="310p", refused=True)) for n in SPARSE],
)
def test_the_310p_refuses_before_any_weight(tmp_path, name):
    with pytest.raises(LaunchError, match=r"ForCausalLM .*310P has no sparse attention") as refusal:
        configured(tmp_path, name)
    assert "\n" not in str(refusal.value)


ON_THE_CPU, ON_CHIPS = runs("cpu", "cpu"), runs("a2", "a2")
INT8 = {"attention_config": {"indexer_kv_dtype": "int8"}}


@pytest.mark.parametrize(
    ("changes", "flags", "message"),
    [
        *(
            pytest.param(*case, marks=ON_THE_CPU)
            for case in (
                ({"index_topk": 0}, {}, "index_topk is 0"),
                ({"index_head_dim": 32}, {}, "index_head_dim is below"),
                ({"indexer_types": ["shared", "full", "full"]}, {}, "first layer .* shares"),
                ({"kv_lora_rank": 64}, {"kv_cache_dtype": "int8"}, "multiple of 128"),
                ({}, {"kv_cache_dtype": "fp8"}, "--kv-cache-dtype fp8 is not"),
                ({}, {"attention_config": {"indexer_kv_dtype": "fp8"}}, "indexer_kv_dtype fp8"),
                ({}, {"pipeline_parallel_size": 3}, "at layer 1 .* Lower --pipeline"),
            )
        ),
        pytest.param({"index_n_heads": 80}, {}, "at most 64", marks=ON_CHIPS),
        pytest.param({"index_topk": 2500}, {}, "multiples of 1024", marks=ON_CHIPS),
        pytest.param({"index_topk": 4096}, INT8, "at most 2048 with an int8", marks=ON_CHIPS),
        pytest.param({}, {"block_size": 16}, "--block-size 16 does not fit", marks=ON_CHIPS),
    ],
)
def test_other_variants_are_refused_by_name(tmp_path, changes, flags, message):
    with pytest.raises(LaunchError, match=message):
        configured(tmp_path, GLM, changes, **flags)


@ON_THE_CPU
def test_a_stage_that_would_need_earlier_indices_is_told_a_partition(tmp_path, monkeypatch):
    changes = {"num_hidden_layers": 8, "indexer_types": None, "index_topk_freq": 4}
    with pytest.raises(LaunchError, match=r"at layer 4 .* VLLM_PP_LAYER_PARTITION=5,3\."):
        configured(tmp_path, GLM, changes, pipeline_parallel_size=2)
    monkeypatch.setenv("VLLM_PP_LAYER_PARTITION", "5,3")
    configured(tmp_path, GLM, changes, pipeline_parallel_size=2)


@ON_THE_CPU
@pytest.mark.parametrize("keys", [{"index_topk_freq": 2}, {"index_topk_pattern": "FFS"}])
def test_an_override_makes_a_layer_share_indices(saved, keys):
    model = saved(GLM, indexer_types=None)
    with engine(model, hf_overrides=keys, enforce_eager=True, **SMALL) as llm:
        assert bytes_of_a_token(llm) == [4 * 704, 4 * 704, 4 * 576]


@ON_THE_CPU
@pytest.mark.parametrize("pattern", [None, "FFSF"])
def test_an_override_moves_the_layers_that_share_indices(tmp_path, pattern):
    changes = {"num_hidden_layers": 4, "indexer_types": None, "index_topk_freq": 2}
    changes["index_topk_pattern"] = pattern
    config = configured(tmp_path, GLM, changes, hf_overrides={"index_skip_topk_offset": 3})
    assert compute_skip_topk_layers(config.model_config.hf_text_config) == {3}


@ON_THE_CPU
def test_dense_attention_is_not_served_in_its_place(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_MLA_DISABLE", "1")
    with pytest.raises(LaunchError, match="Unset VLLM_MLA_DISABLE"):
        configured(tmp_path)


@ON_THE_CPU
@pytest.mark.parametrize("keys", [{"index_topk": 512}, {"layer_types": ["minimax_m3_sparse"] * 2}])
def test_other_kinds_of_sparse_attention_are_refused_by_name(tiny, keys):
    """By the keys of DeepSeek-V4 and MiniMax-M3, whose own classes take long to import."""
    with pytest.raises(LaunchError, match="Qwen3ForCausalLM uses a kind of sparse attention"):
        configure(tiny("qwen3"), hf_overrides=keys)


@ON_THE_CPU
def test_a_dense_model_refuses_the_int8_flag_and_warns_of_the_options(tiny, log):
    with pytest.raises(LaunchError, match="--kv-cache-dtype int8 is not supported"):
        configure(tiny("qwen3"), kv_cache_dtype="int8")
    configure(tiny("qwen3"), additional_config=dict.fromkeys(SparseOptions.model_fields, 1), **INT8)
    assert log().count("The model has no sparse attention.") == 3
