"""DeepSeek-V2 and V3: latent attention (MLA) in every state of a batch, and what is refused."""

import json
import os
import subprocess
import sys
from collections import Counter
from contextlib import contextmanager
from functools import cache

import pytest
from safetensors.torch import load_file, save_file
from torch._dynamo.utils import counters
from vllm.config import CUDAGraphMode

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
    tiny_config,
)
from tests.families.cases import DTYPE, covers
from tests.families.mla_models import LATENT, save_latent
from vllm_cann import LaunchError

V2, V3 = LATENT
LAYERS = [f"model.layers.{n}.self_attn.attn" for n in range(2)]
ATTENTION, GATHER = "npu::npu_fused_infer_attention_score", "npu::npu_gather_pa_kv_cache"
MERGE, PER_HEAD = "npu::npu_attention_update", "npu::npu_transpose_batchmatmul"
# A context is gathered 512 tokens at a time.
LONG = {"dtype": DTYPE, "max_model_len": 4200, "max_num_batched_tokens": 600, "max_num_seqs": 4}


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    return cache(lambda name, **more: save_latent(name, tmp_path_factory.mktemp("latent"), **more))


def layers_of(llm):
    context = llm.llm_engine.vllm_config.compilation_config.static_forward_context
    return [context[name] for name in LAYERS]


def scored(llm, prompts, counts):
    return generate(llm, prompts, [greedy(count, logprobs=5) for count in counts])


@contextmanager
def launches(simulator):
    """The operators launched on a chip, known once the block ends."""
    operators = Counter()
    if simulator is None:
        yield operators
        return
    with simulator.counting() as counts:
        yield operators
    operators.update(counts.operators)


@contextmanager
def entries():
    """The layers entered through the function that vLLM wraps in a connector's hooks."""
    entered = []

    def watch(frame, event, _):
        if event == "call" and frame.f_code.co_name == "unified_mla_attention_with_output":
            entered.append(frame.f_locals["layer_name"])

    sys.setprofile(watch)
    try:
        yield entered
    finally:
        sys.setprofile(None)


@covers(V3, "graphs", "chunks", "prefix cache", on="cpu a2 a3", quick="cpu a2")
def test_v3_matches_transformers_in_chunks_and_past_the_original_length(deepseek, simulator):
    graphs = {"cudagraph_mode": "FULL_AND_PIECEWISE", "cudagraph_capture_sizes": [4, 16]}
    model, prompts = deepseek(V3), random_prompts([14, 4090, 700, 1])
    with engine(model, compilation_config=graphs, **LONG) as llm:
        table = layers_of(llm)[0].rotary_emb.cos_sin_cache
        # Decodes run beside chunks, and so does a prompt that has no context yet.
        with launches(simulator) as operators:
            outputs = scored(llm, prompts, [12, 14, 3, 5])
        with entries() as entered:
            outputs += scored(llm, [prompts[2][:640] + [7] * 9], [1])
        assert outputs[-1].num_cached_tokens == 640
        assert entered == LAYERS
        assert_replayed(llm, CUDAGraphMode.FULL, CUDAGraphMode.PIECEWISE)
        for layer in layers_of(llm):
            assert layer.rotary_emb.cos_sin_cache is table and len(table) == 4096 * 40
            pages = layer.kv_cache.values, layer.kv_cache.keys
            assert [part[0, 0].numel() for part in pages] == [512, 64]
    steps = -(-sum(map(len, prompts)) // LONG["max_num_batched_tokens"])
    assert ON_CPU or operators[GATHER] == operators[MERGE] > 2 * steps * len(LAYERS)
    for output in outputs:
        assert_matches_transformers(model, DTYPE, [output])


@covers(V2, "eager", "prefix cache", on="cpu a2")
def test_v2_takes_prefix_hits_with_chunking_off(deepseek, simulator):
    model, dtype = deepseek(V2), "float32" if ON_CPU else "float16"
    options = {"max_model_len": 800, "max_num_batched_tokens": 800, "enable_chunked_prefill": False}
    (first, other), runs = random_prompts([700, 20]), []
    with engine(model, dtype=dtype, enforce_eager=True, max_num_seqs=4, **options) as llm:
        outputs = scored(llm, [first, [9]], [4, 4])
        # All but the last token is cached; then hits of two lengths, which end inside a block.
        for prompts in [first[:257]], [first[:650] + other, other, first[:130] + other]:
            with launches(simulator) as operators:
                outputs += scored(llm, prompts, [1] * len(prompts))
            runs.append([operators[name] // len(LAYERS) for name in (PER_HEAD, ATTENTION, GATHER)])
        assert not runner_of(llm).state.graph_manager.graphs
    assert [output.num_cached_tokens for output in outputs[2:]] == [256, 640, 0, 128]
    assert ON_CPU or runs == [[2, 1, 0], [0, 2, 1]]
    assert_matches_transformers(model, dtype, outputs)


@covers(V2, "graphs", "chunks", on="cpu a2")
def test_graphs_follow_a_new_up_projection(deepseek, tmp_path):
    model, other = deepseek(V2), save_latent(V2, tmp_path)
    tensors = load_file(file := tmp_path / "model.safetensors")
    new = {name: value.flip(0) for name, value in tensors.items() if "kv_b_proj" in name}
    save_file(tensors | new, file)
    options = {"max_num_seqs": 2, "max_num_batched_tokens": 64, "enable_prefix_caching": False}
    options |= {"compilation_config": {"cudagraph_mode": "FULL_DECODE_ONLY"}}
    options |= {} if ON_CPU else {"additional_config": {"weight_nz_mode": 2}}
    prompts = random_prompts([150, 9])
    with engine(model, dtype="bfloat16", **options) as llm:
        before = scored(llm, prompts, [9, 9])
        with runner_of(llm).loaded.weights.unpacked():
            for name, value in new.items():
                runner_of(llm).model.get_parameter(name).data.copy_(value)
        for layer in layers_of(llm):
            layer.impl.derive_weights()
        after = scored(llm, prompts, [9, 9])
        if ON_CPU:  # which is batch invariant, though the chunks now end elsewhere
            turned = scored(llm, prompts[::-1], [9, 9])[::-1]
            assert [one.outputs[0].logprobs for one in turned] == [
                one.outputs[0].logprobs for one in after
            ]
        assert_replayed(llm, CUDAGraphMode.FULL)
    assert_matches_transformers(model, "bfloat16", before)
    assert_matches_transformers(other, "bfloat16", after)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=covers(name, "compiled", on="a2")) for name in LATENT]
)
def test_one_compiled_graph_serves_every_length(deepseek, name):
    config = {"torchair_graph_config": {"enabled": True, "graph_batch_sizes": [4]}}
    config |= {"weight_nz_mode": 2} if name == V3 else {}
    model, prompts = deepseek(name), random_prompts([4090 if name == V3 else 123, 1, 14])
    before = counters["stats"]["unique_graphs"]
    with engine(model, additional_config=config, **LONG) as llm:
        outputs = scored(llm, prompts, [12, 3, 14])
        outputs += scored(llm, [prompts[0] + [7] * 9], [3])
        assert outputs[-1].num_cached_tokens or name == V2
        assert_replayed(llm, CUDAGraphMode.FULL)
    assert counters["stats"]["unique_graphs"] - before == 1
    assert_matches_transformers(model, DTYPE, outputs)


@covers(V3, "compiled", on="a2")
def test_ge_is_handed_a_cache_that_is_written_before_it_is_read(deepseek, request, tmp_path):
    """Without CANN, the graph is built and launched, not run."""
    launch = json.dumps({"only": {"model": deepseek(V3)}})
    command = [sys.executable, "-m", "tests.ascend.ge_probe", launch]
    variables = os.environ | {"PYTHONPATH": str(request.config.rootpath)}
    subprocess.run(command, cwd=tmp_path, env=variables, check=True, timeout=300)
    report = json.loads((tmp_path / "report.json").read_text())["only"]
    assert "error" not in report and (report["compiled"], report["run"]) == (1, 1 + 2 * 4), report
    nodes = report["nodes"]

    def source(node, port):
        node = nodes[node["inputs"][port]]
        return source(node, "x") if node["type"] in ("Reshape", "Cast") else node

    attentions = [node for node in nodes.values() if node["type"] == "FusedInferAttentionScore"]
    assert len(attentions) == len(LAYERS)
    for attention in attentions:
        store = source(attention, "key0")
        assert store["type"] == "KvRmsNormRopeCache" and source(attention, "key_rope") is store
        for port, size in ("k_cache", 64), ("ckv_cache", 512):
            pages = source(store, port)
            assert (pages["type"], pages["shape"]) == ("Data", [9, 128, 1, size])
        assert source(attention, "actual_seq_lengths_kv")["type"] == "Data"


# What is refused


def config_of(folder, model_type="deepseek_v3", architecture="DeepseekV3ForCausalLM", **options):
    config = tiny_config(model_type, LATENT[V3][1] | options)
    config.architectures = [architecture]
    config.save_pretrained(folder)
    return str(folder)


@covers(V2, on="310p", quick="310p", refused=True)
@covers(V3, on="310p", quick="310p", refused=True)
def test_the_310p_refuses_before_any_weight(tmp_path):
    for names in (), ("deepseek_v2", "DeepseekV2ForCausalLM"):
        with pytest.raises(LaunchError, match=r"310P has no latent attention \(MLA\)") as refusal:
            configure(config_of(tmp_path / str(len(names)), *names), max_model_len=256)
        assert "\n" not in str(refusal.value)


EVERYWHERE, ON_CHIPS = (
    pytest.mark.covers.with_args(on=devices, quick=devices) for devices in (["cpu", "a2"], ["a2"])
)


@pytest.mark.parametrize(
    ("changes", "flags", "message"),
    [
        pytest.param({"rope_interleave": False}, {}, "rope_interleave", marks=EVERYWHERE),
        pytest.param({"kv_lora_rank": 500}, {}, "kv_lora_rank is 500", marks=EVERYWHERE),
        pytest.param({}, {"model_impl": "transformers"}, "--model-impl", marks=pytest.mark.long),
        pytest.param({"v_head_dim": 256}, {}, "v_head_dim is 256.* only 128", marks=ON_CHIPS),
        pytest.param({"num_attention_heads": 20}, {}, "20 heads", marks=ON_CHIPS),
        pytest.param({}, {"block_size": 16}, "--block-size 16 does not fit", marks=ON_CHIPS),
    ],
)
def test_other_variants_are_refused_by_name(tmp_path, changes, flags, message):
    with pytest.raises(LaunchError, match=message):
        configure(config_of(tmp_path, **changes), max_model_len=256, **flags)


@ON_CHIPS
def test_the_128_heads_of_the_real_model_are_taken(tmp_path):
    config = configure(config_of(tmp_path, num_attention_heads=128), max_model_len=256)
    assert config.model_config.use_mla and config.cache_config.block_size == 128


@pytest.mark.covers(on=["cpu", "310p"], quick=[])
def test_ordinary_attention_works_as_the_refusals_advise(deepseek, monkeypatch):
    monkeypatch.setenv("VLLM_MLA_DISABLE", "1")
    model = deepseek(V2)
    graphs = {"cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [2]}
    with engine(model, dtype=DTYPE, max_num_seqs=2, compilation_config=graphs) as llm:
        outputs = scored(llm, random_prompts([140, 9]), [5, 8])
        assert not llm.model_config.use_mla and runner_of(llm).state.graph_manager.graphs
    assert_matches_transformers(model, DTYPE, outputs)
