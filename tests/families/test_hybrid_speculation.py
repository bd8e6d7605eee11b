"""Draft tokens on models whose layers keep a state, from which a rejected draft must vanish."""

import json
import random
import re
import shutil
from functools import cache, partial
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from vllm import SamplingParams
from vllm.config import CUDAGraphMode

from benchmarks.ranks import Ask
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
    tokens_of,
    true_logits,
)
from tests.families.cases import DTYPE, covers, runs
from tests.families.compressing import arrange_experts, compress
from tests.families.dflash_models import DFlash, save_dflash
from tests.families.hybrid_drafters import (
    HybridEagle3,
    QwenMtp,
    save_counting,
    save_eagle3,
    scripted_prompt,
)
from tests.families.layouts import serve
from tests.families.lora_adapters import base_model
from tests.families.speculating import (
    COUNTING,
    accepted,
    assert_drafts_as_the_reference,
    assert_proposes,
    first_draft_rate,
    recorded_drafts,
    speculating,
)
from tests.families.test_churn import churn
from tests.families.test_speculation_dflash import assert_would_show, changed
from tests.families.test_vision import qwen_prompts
from tests.families.vision_models import assert_sees_as_transformers
from tests.quantized import Copy
from vllm_cann import LaunchError
from vllm_cann.kv_cache.sizing import block_use
from vllm_cann.model_runner.mamba import MambaStates
from vllm_cann.quantization.method import quantized_methods

GRAPHS = {
    "cudagraph_mode": "FULL_AND_PIECEWISE",
    "decode_cudagraph_capture_request_sizes": [4],
    "prefill_cudagraph_capture_token_sizes": [24],
}
SMALL = {"max_model_len": 600, "max_num_batched_tokens": 100, "compilation_config": GRAPHS}
SMALL |= {"kv_cache_memory_bytes": None, "num_gpu_blocks_override": 100}
SMALL |= {"enable_prefix_caching": True}
ALL = "graphs", "chunks", "prefix cache"
# On the cpu, states of this size give blocks of 32 tokens, which keeps prompts short.
TINY_HEADS = {"linear_key_head_dim": 64, "linear_value_head_dim": 64} if ON_CPU else {}


@pytest.fixture(scope="module")
def counting(tmp_path_factory):
    return cache(lambda name, **more: save_counting(name, tmp_path_factory.mktemp(name), **more))


def ngrams(count):
    sizes = {"prompt_lookup_min": 1, "prompt_lookup_max": 1}
    return {"method": "ngram", "num_speculative_tokens": count} | sizes


def mtp(count):
    return {"method": "qwen3_5_mtp", "num_speculative_tokens": count}


def block_size_of(llm):
    return llm.llm_engine.vllm_config.cache_config.block_size


def follow_scripts(llm, scripts, lengths):
    """Answers whose steps accept the numbers of drafts that `scripts` lists."""
    prompts = list(map(scripted_prompt, scripts, lengths, range(len(scripts))))
    params = [greedy(1 + sum(script) + len(script), logprobs=5) for script in scripts]
    return generate(llm, prompts, params)


def continue_from_the_cache(llm, outputs, cached):
    prompts = [[*o.prompt_token_ids, *o.outputs[0].token_ids][: cached + 6] for o in outputs]
    hits = generate(llm, prompts, greedy(2, logprobs=5))
    assert {hit.num_cached_tokens for hit in hits} == {cached}
    return hits


@pytest.mark.parametrize(
    ("name", "count", "is_async"),
    [
        pytest.param("qwen3.5", 3, True, marks=runs("cpu", "cpu")),
        pytest.param("qwen3.5", 2, True, marks=runs("a2 a3 310p", rare="a3")),
        pytest.param("qwen3-next", 2, False, marks=runs("cpu a2 310p", rare="a2 310p")),
        pytest.param("granite", 2, True, marks=runs("cpu a2 310p", rare="a2 310p")),
        pytest.param("mamba2", 1, True, marks=runs("cpu a2", rare="a2")),
    ],
)
def test_each_accepted_count_at_each_distance_from_a_block_s_end(counting, name, count, is_async):
    """The state at that end must be the one that the prefix cache keeps."""
    model = counting(name, **TINY_HEADS if name.startswith("qwen") else {})
    counts = range(count + 1)
    cases = [*product(counts, counts)]
    # The step before it decides what async scheduling has to correct.
    scripts = [[(distance + n) % len(counts), n, count, 0, count] for distance, n in cases]
    with speculating(model, ngrams(count), async_scheduling=is_async, **SMALL) as llm:
        end = max(32, block_size_of(llm))
        lengths = [end - 2 - d - s[0] for (d, _), s in zip(cases, scripts, strict=True)]
        outputs = follow_scripts(llm, scripts, lengths)
        hits = continue_from_the_cache(llm, outputs, end)
        assert_replayed(llm, CUDAGraphMode.FULL, CUDAGraphMode.NONE)
    assert [*map(accepted, outputs)] == scripts
    assert_matches_transformers(model, DTYPE, outputs)
    assert_matches_transformers(model, DTYPE, hits)


@runs("cpu")
def test_a_state_from_the_wrong_token_would_show(counting, monkeypatch):
    """The planted fault caches the state after the last draft, and not that at the block's end."""
    targets = MambaStates._targets
    monkeypatch.setattr(MambaStates, "_targets", lambda *a: np.sort(targets(*a))[..., ::-1])
    model = counting("qwen3.5", **TINY_HEADS)
    with speculating(model, ngrams(3), **SMALL) as llm:
        outputs = follow_scripts(llm, [[3, 3]], [block_size_of(llm) - 2])
        hits = continue_from_the_cache(llm, outputs, block_size_of(llm))
    with pytest.raises(AssertionError, match="over the limit"):
        assert_matches_transformers(model, DTYPE, hits)


@pytest.mark.parametrize(
    ("count", "options"),
    [
        pytest.param(15, {}, marks=runs("cpu a2 310p", rare="a2 310p"), id="15 drafts"),
        pytest.param(
            *(3, {"enable_prefix_caching": False, "enforce_eager": True}),
            marks=runs("cpu a2 310p", rare="a2 310p"),
            id="eager without prefixes",
        ),
        pytest.param(
            *(3, {"prefix_cache_retention_interval": None, "max_num_batched_tokens": 7}),
            marks=runs("cpu"),
            id="chunks as short as drafts",
        ),
        pytest.param(
            *(2, {"mamba_ssm_cache_dtype": "float32"}),
            marks=runs("a2 310p", rare="a2 310p"),
            id="float32 states",
        ),
    ],
)
def test_drafts_cross_a_block_s_end_and_reach_the_longest_length(counting, count, options):
    model = counting("qwen3.5", **TINY_HEADS)
    scripts = [[count, 0, count - 1, count // 2, 1, count]] * 2
    options = SMALL | {"max_model_len": 300} | options
    with speculating(model, ngrams(count), **options) as llm:
        outputs = follow_scripts(llm, scripts, [250, 294])
    assert accepted(outputs[0])[:3] == scripts[0][:3] and len(tokens_of(outputs)[1]) == 6
    assert_matches_transformers(model, DTYPE, outputs)


@pytest.mark.parametrize(
    "caches_prefixes",
    [
        pytest.param(True, marks=runs("cpu a2 310p", "cpu", rare="a2 310p")),
        pytest.param(False, marks=runs("cpu a2", rare="a2")),
    ],
)
def test_a_preempted_request_gets_its_state_back(counting, caches_prefixes):
    """Two requests fill the cache, until one of them needs a second block."""
    model, script = counting("qwen3.5", **TINY_HEADS), [1, 2, 0, 2, 2]
    options = {"enable_prefix_caching": caches_prefixes, "max_model_len": 200}
    options["num_gpu_blocks_override"] = 16
    with speculating(model, ngrams(2), **SMALL | options) as llm:
        block = block_size_of(llm)
        outputs = follow_scripts(llm, [script] * 3, [block - 5, block - 6, block - 9])
        assert next(m.value for m in llm.get_metrics() if m.name == "vllm:num_preemptions")
    assert first_draft_rate(outputs) > 0.5
    assert_matches_transformers(model, DTYPE, outputs)


@runs("cpu a2 310p", rare="cpu a2 310p")
def test_requests_arrive_abort_and_are_preempted_at_random(counting):
    model, chance = counting("qwen3.5", **TINY_HEADS), random.Random(0)
    options = {"num_gpu_blocks_override": 16, "max_model_len": 200}
    with speculating(model, ngrams(2), **SMALL | options) as llm:
        block, requests = block_size_of(llm), []
        for number in range(60 if ON_CPU else 16):
            script = chance.choices(range(3), k=5)
            prompt = scripted_prompt(script, block - chance.randrange(-3, 10), number % 6)
            requests.append((prompt, greedy(chance.randint(1, 20), logprobs=5)))
        outputs = [*churn(llm, requests, chance).values()]
        assert next(m.value for m in llm.get_metrics() if m.name == "vllm:num_preemptions")
    assert first_draft_rate(outputs) > 0.3
    assert_matches_transformers(model, DTYPE, outputs)


@pytest.mark.parametrize("config", [None, ngrams(3)], ids=["plain", "drafts"])
@runs("cpu")
def test_streaming_input_goes_on_from_the_token_that_stopped_it(counting, config):
    """By then the state has also taken in later drafts, or the step that was in flight."""
    model, prompt = counting("qwen3.5", **TINY_HEADS), scripted_prompt([3, 3], 40, 0)
    params = SamplingParams(temperature=0, max_tokens=9, logprobs=5, stop_token_ids=[22])
    with engine(model, dtype=DTYPE, speculative_config=config, **SMALL) as llm:
        core, answers = llm.llm_engine.engine_core.engine_core, []
        for part in prompt, [7, 8, 17]:
            inputs = "session", {"prompt_token_ids": part}, params, ("generate",)
            request = llm.llm_engine.input_processor.process_inputs(*inputs, resumable=True)
            core.add_request(*core.preprocess_add_request(request))
            steps = (core.step_fn()[0] or {} for _ in range(12))
            answers.append([client for step in steps for client in step.values() if client.outputs])
    first, second = (
        [t for one in steps for t in one.outputs[0].new_token_ids] for steps in answers
    )
    assert (first, second) == ([20, 21, 22], [18, 19, 20, 21, 22])
    reported = answers[1][0].packed_logprobs
    exact = true_logits(model, [*prompt, 20, 21, 7, 8, 17])[-1].log_softmax(0)
    expected = exact[reported.logprob_token_ids[0]].tolist()
    assert reported.logprobs[0].tolist() == pytest.approx(expected, abs=3e-4)


@pytest.mark.parametrize(
    ("name", "count", "changes"),
    [
        pytest.param(
            "qwen3.5",
            1,
            {"has_tower": True},
            marks=covers("Qwen3.5", "MTP", *ALL, quick="310p", rare="a2"),
            id="qwen3.5-tower",
        ),
        pytest.param(
            "qwen3.5",
            3,
            {},
            marks=covers("Qwen3.5 (text)", "MTP", *ALL, quick="cpu", rare="a2 310p"),
        ),
        pytest.param(
            "qwen3.5-moe",
            2,
            {"has_tower": True},
            marks=covers("Qwen3.5 MoE", "MTP", *ALL, rare="a2 310p"),
        ),
        pytest.param("qwen3-next", 2, {}, marks=covers("Qwen3-Next", "MTP", *ALL, rare="310p")),
    ],
)
def test_mtp_drafts_as_a_reference_does(counting, name, count, changes):
    model = counting(name, **changes)
    method = "qwen3_next_mtp" if name == "qwen3-next" else "qwen3_5_mtp"
    config = {"method": method, "num_speculative_tokens": count}
    check_drafter(model, config, QwenMtp(model), skip_tokenizer_init=not changes)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("qwen3.5", marks=runs("cpu a2 310p", rare="a2")),
        pytest.param("qwen3-next", marks=runs("cpu a2 310p", rare="cpu a2 310p")),
    ],
)
def test_eagle3_drafts_as_a_reference_does(counting, tmp_path, name):
    model = counting(name)
    folder = save_eagle3(model, tmp_path)
    config = {"method": "eagle3", "model": folder, "num_speculative_tokens": 2}
    check_drafter(model, config, HybridEagle3(model, folder))


@pytest.mark.parametrize(
    ("method", "window"),
    [
        pytest.param("dflash", None, marks=runs("cpu a2 310p", rare="a2 310p")),
        pytest.param("dflash", 20, marks=runs("cpu a2", rare="a2")),
        pytest.param("dspark", None, marks=runs("cpu", rare="cpu")),
    ],
)
def test_dflash_drafts_as_a_reference_does(counting, tmp_path, method, window):
    """Its cache has another shape than the target's, and a window gives it a second group."""
    model = counting("qwen3.5")
    save_dflash(method, base_model(model), tmp_path / "draft")
    config = {"method": method, "model": str(tmp_path / "draft"), "num_speculative_tokens": 3}
    reference = DFlash(model, config)
    if window:
        mixed = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": window}
        config = changed(config, tmp_path / "mixed", mixed | {"use_sliding_window": True})
        reference.windows, reference.is_causal = [window, None], [True, False]
    options = SMALL | {"max_model_len": 300}
    with speculating(model, config, **options) as llm, recorded_drafts(llm) as proposals:
        outputs = generate(llm, random_prompts([131, 123]), greedy(8, logprobs=5))
        hits = continue_from_the_cache(llm, outputs[:1], 128)
        assert_cache_is_within_its_budget(llm)
    assert_proposes(reference, proposals)
    assert_matches_transformers(model, DTYPE, outputs + hits)


@runs("cpu a2 310p", rare="a2 310p")
def test_suffix_drafts_an_earlier_answer(counting):
    model, config = counting("qwen3.5"), {"method": "suffix", "num_speculative_tokens": 3}
    with speculating(model, config, **SMALL | {"max_model_len": 300}) as llm:
        prompts, params = random_prompts([123]), greedy(16, logprobs=5)
        outputs = generate(llm, prompts, params) + generate(llm, prompts, params)
    assert accepted(outputs[0]).count(3) < 2 <= accepted(outputs[1]).count(3)
    assert_matches_transformers(model, DTYPE, outputs)


def assert_cache_is_within_its_budget(llm):
    runner = runner_of(llm)
    parts = [x for cache in runner.kv_caches.by_layer().values() for x in cache.parts.values()]
    allocated = sum({part.data_ptr(): part.nbytes for part in parts}.values())
    block_bytes, _ = block_use(runner.config, runner.get_kv_cache_layer_configs())
    assert allocated <= block_bytes * runner.config.cache_config.num_gpu_blocks < 2 * allocated


def check_drafter(model, config, reference, **options):
    """Through chunks, a block's end, a prefix hit and padded graphs."""
    with (
        speculating(model, {**config}, **SMALL | options) as llm,
        recorded_drafts(llm) as proposals,
    ):
        block = block_size_of(llm)
        prompts = random_prompts([block - 5, 9, 2])
        outputs = generate(llm, prompts, [greedy(n, logprobs=5) for n in (12, 24, 20)])
        hits = continue_from_the_cache(llm, outputs[:1], block)
        assert_replayed(llm, CUDAGraphMode.FULL, CUDAGraphMode.PIECEWISE, CUDAGraphMode.NONE)
        assert_cache_is_within_its_budget(llm)
        drafter = runner_of(llm).state.spec_decode.speculator
        assert CUDAGraphMode.FULL in {desc.mode for desc in drafter.graph_manager.steps}
    counts = [n for output in outputs for n in accepted(output)]
    assert min(counts) < max(counts) == config["num_speculative_tokens"]
    assert_matches_transformers(model, DTYPE, outputs + hits)
    assert_proposes(reference, proposals)
    assert_would_show(reference, proposals, states=lambda x: reference.states(x).roll(1, 0))


@pytest.mark.parametrize(
    ("name", "method", "layout"),
    [
        pytest.param("qwen3.5", "mtp", "tp2", marks=covers("Qwen3.5 (text)", "TP", rare="a2 310p")),
        pytest.param("qwen3.5", "mtp", "pp2", marks=runs("cpu a2", rare="cpu a2")),
        pytest.param("qwen3-next", "eagle3", "tp2 ep", marks=runs("cpu", rare="cpu")),
        pytest.param("qwen3.5-moe", "mtp", "dp2 ep", marks=runs("cpu a3", rare="cpu a3")),
    ],
)
def test_several_ranks_draft_as_the_reference(counting, tmp_path, name, method, layout):
    model = counting(name)
    config, reference = {"method": method, "num_speculative_tokens": 2}, QwenMtp(model)
    if method == "eagle3":
        config["model"] = save_eagle3(model, tmp_path)
        reference = HybridEagle3(model, config["model"])
    pairs = zip(random_prompts([122, 9]), (0, int("dp2" in layout)), strict=True)
    waves = [[Ask(prompt, greedy(16, logprobs=5), rank) for prompt, rank in pairs]]
    run = serve(model, layout, waves=waves, speculative_config={**config}, **COUNTING)
    assert_matches_transformers(model, DTYPE, run.outputs)
    assert_drafts_as_the_reference(model, config, run.outputs, reference)


@runs("cpu a2 310p", rare="a2 310p")
def test_drafts_follow_pictures(counting):
    model, prompts = counting("qwen3.5", has_tower=True), qwen_prompts()[1:]
    with speculating(model, mtp(2), skip_tokenizer_init=False, **SMALL) as llm:
        outputs = llm.generate(prompts, greedy(12, logprobs=5), use_tqdm=False)
    assert first_draft_rate(outputs[1:]) > 0.5
    assert_sees_as_transformers(model, DTYPE, prompts, outputs)


@runs("cpu 310p", rare="310p")
def test_mtp_shares_a_tied_head(counting):
    """The smaller models of Qwen3.5 have one."""
    model = counting("qwen3.5", tie_word_embeddings=True)
    with speculating(model, mtp(1), **SMALL) as llm:
        outputs = generate(llm, random_prompts([9, 20]), greedy(12, logprobs=5))
        runner = runner_of(llm)
        assert runner.get_draft_model().lm_head.weight is runner.model.lm_head.weight
    assert_matches_transformers(model, DTYPE, outputs)
    assert_drafts_as_the_reference(model, mtp(1), outputs, QwenMtp(model))


def rewritten(model, folder, change):
    file = Path(shutil.copytree(model, folder), "model.safetensors")
    save_file({n: t.clone() for n, t in change(load_file(file)).items()}, file, {"format": "pt"})
    return str(folder)


@pytest.mark.parametrize("is_mtp_quantized", [False, True])
@runs("cpu a2", rare="a2")
def test_a_modelslim_checkpoint_has_its_mtp_layer_in_either_type(
    counting, tmp_path, is_mtp_quantized
):
    layers = "(model.language_model|mtp)" if is_mtp_quantized else "model.language_model"
    description = {}

    def quantize(tensors):
        for name in [*tensors]:
            description[name] = "FLOAT"
            if re.fullmatch(rf"{layers}.*(self_attn|mlp)\.\w+_proj.weight", name):
                scales = tensors[name].float().abs().amax(1, keepdim=True) / 127
                parts = {name: (tensors[name] / scales).round().to(torch.int8)}
                parts |= {f"{name}_scale": scales, f"{name}_offset": torch.zeros_like(scales)}
                description.update(dict.fromkeys(parts, "W8A8_DYNAMIC"))
                tensors |= parts
        return tensors

    model = rewritten(counting("qwen3.5", has_tower=True), tmp_path / "model", quantize)
    Path(model, "quant_model_description.json").write_text(json.dumps(description))
    Path(model, "model.safetensors").rename(Path(model, "quant_model_weights.safetensors"))
    with speculating(model, mtp(2), skip_tokenizer_init=False, **SMALL) as llm:
        outputs = generate(llm, [[5, 99]], greedy(30))
        assert quantized_methods(runner_of(llm).model)
        assert len(quantized_methods(runner_of(llm).get_draft_model())) == 4 * is_mtp_quantized
    assert tokens_of(outputs) == [[*range(100, 130)]] and first_draft_rate(outputs) > 0.5


@pytest.mark.parametrize(
    ("quantized", "counts"),
    [
        pytest.param(r"^model\.", (3, 0), marks=runs("cpu a2", rare="a2"), id="target"),
        pytest.param(r"^model.*\.layers\.1\.", (1, 0), marks=runs("cpu", rare="cpu"), id="one"),
        pytest.param(r"^mtp\.", (0, 1), marks=runs("cpu", rare="cpu"), id="mtp"),
    ],
)
def test_stacked_experts_stay_floats_beside_quantized_ones(counting, tmp_path, quantized, counts):
    """`ignore` does not name them, since they are not linear layers."""
    source = Copy(counting("qwen3.5-moe", has_tower=True), tmp_path)
    source.change_tensors(partial(arrange_experts, pattern=quantized))
    model, _ = compress(source.folder, tmp_path, r"\.experts\.\d", [r"re:(?!.*\.experts\.)"])
    options = SMALL | {"skip_tokenizer_init": False, "language_model_only": True}
    with speculating(str(model), mtp(2), **options, enforce_eager=True) as llm:
        outputs = generate(llm, [[5, 99]], greedy(30))
        models = runner_of(llm).model, runner_of(llm).get_draft_model()
        assert tuple(len(quantized_methods(one)) for one in models) == counts
    assert tokens_of(outputs) == [[*range(100, 130)]] and first_draft_rate(outputs) > 0.5


@pytest.mark.parametrize(
    ("lost", "words"),
    [
        ("mtp.", r"lacks its MTP layer: it has no tensor mtp.\*"),
        ("mtp.fc", "mtp.fc.weight"),
        ("mtp.layers.0.self_attn.k_proj", "mtp.layers.0.self_attn.k_proj.weight"),
        ("mtp.pre_fc_norm_hidden", "mtp.pre_fc_norm_hidden.weight"),
    ],
)
@runs("cpu")
def test_an_mtp_layer_that_lacks_a_tensor_is_refused(counting, tmp_path, lost, words):
    def drop(tensors):
        return {name: tensor for name, tensor in tensors.items() if not name.startswith(lost)}

    model = rewritten(counting("qwen3.5"), tmp_path / "model", drop)
    with pytest.raises(LaunchError, match=words), speculating(model, mtp(1)):
        pass


@runs("cpu a2", rare="a2")
def test_a_plain_model_drafts_for_a_hybrid(counting, tiny):
    """Its two layers have caches of their own shape, and each shares blocks with a state."""
    model = counting("qwen3.5")
    config = {"method": "draft_model", "model": tiny("qwen2"), "num_speculative_tokens": 2}
    with speculating(model, {**config}, **SMALL | {"max_model_len": 300}) as llm:
        outputs = generate(llm, random_prompts([124, 9]), greedy(8, logprobs=5))
    assert all(map(accepted, outputs))
    assert_matches_transformers(model, DTYPE, outputs)


@runs("cpu a2", rare="a2")
def test_a_drafter_s_block_holds_the_state_of_a_model_without_attention(counting, tiny):
    model = counting("mamba2")
    config = {"method": "draft_model", "model": tiny("qwen2"), "num_speculative_tokens": 2}
    with speculating(model, config, **SMALL | {"max_model_len": 300}) as llm:
        outputs = generate(llm, random_prompts([124, 9]), greedy(8, logprobs=5))
        caches = [cache.parts for cache in runner_of(llm).kv_caches.by_layer().values()]
        assert caches[0]["ssm"].data_ptr() in {c["v"].data_ptr() for c in caches[-2:]}
        assert_cache_is_within_its_budget(llm)
    assert all(map(accepted, outputs))
    assert_matches_transformers(model, DTYPE, outputs)


@runs("cpu", "cpu")
def test_what_a_hybrid_cannot_draft_with_is_refused(counting, tmp_path):
    model = counting("qwen3.5")
    head = {"method": "eagle3", "model": save_eagle3(model, tmp_path), "num_speculative_tokens": 1}
    with pytest.raises(LaunchError, match="in a pipeline it cannot take drafts from eagle3"):
        configure(model, speculative_config=head, pipeline_parallel_size=2)


@runs("cpu")
def test_the_mtp_layer_of_another_hybrid_is_refused(tmp_path):
    options = {"hybrid_override_pattern": "M*", "num_nextn_predict_layers": 1}
    model = config_only(tmp_path, "nemotron_h", **options)
    with pytest.raises(LaunchError, match="The MTP layer of NemotronHForCausalLM is not supported"):
        configure(model, speculative_config={"method": "mtp", "num_speculative_tokens": 1})
