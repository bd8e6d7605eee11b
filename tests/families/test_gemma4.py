"""Gemma 4: shared caches, unlike heads, embeddings for each layer, GELU experts, and images."""

import numpy as np
import pytest
from transformers import AutoModelForCausalLM, AutoProcessor
from transformers.models.gemma4_unified import modeling_gemma4_unified as unified
from vllm.config import CUDAGraphMode

from tests.engines import (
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
from tests.families.audio_models import RATE, YOUNG_MAN
from tests.families.cases import DTYPE, covers, runs
from tests.families.dflash_models import DFlash, save_dflash
from tests.families.gemma_models import (
    save_gemma3_with_tower,
    save_gemma4,
    save_gemma4_unified,
    save_gemma4_with_tower,
)
from tests.families.layouts import assert_answers_as_one_rank, case, serve
from tests.families.lora_adapters import base_model
from tests.families.speculating import accepted, assert_proposes, recorded_drafts, speculating
from tests.families.test_hybrid_speculation import assert_cache_is_within_its_budget, ngrams
from tests.families.test_speculation_dflash import changed
from tests.families.vision_models import (
    CAT,
    assert_answers_as_transformers,
    assert_sees_as_transformers,
)
from vllm_cann import LaunchError

E2B, DENSE, MIXTURE = "Gemma 4 E2B", "Gemma 4 31B", "Gemma 4 26B-A4B"
GRAPHS = {"cudagraph_mode": "FULL_AND_PIECEWISE", "prefill_cudagraph_capture_token_sizes": [96]}
GRAPHS |= {"decode_cudagraph_capture_request_sizes": [3]}  # a whole chunk runs eagerly
SMALL = {"dtype": DTYPE, "max_num_seqs": 3, "max_num_batched_tokens": 100, "max_model_len": 384}
SMALL |= {"compilation_config": GRAPHS}
PICTURES_ONLY = {"image": 2, "video": 0, "audio": 0}


def served(name, **where):
    marks = covers(name, "eager", "graphs", "chunks", "prefix cache", on="cpu a2 a3", **where)
    return pytest.param(name, marks=marks)


@pytest.mark.parametrize(
    "name",
    [served(E2B, quick="cpu", rare="a3"), served(DENSE, rare="a2 a3"), served(MIXTURE, rare="a3")],
)
def test_a_variant_matches_transformers(models, name, log):
    model = models(name)
    prompts = random_prompts([270, 1, 23])
    with engine(model, **SMALL) as llm:
        outputs = generate(llm, prompts, [greedy(n, logprobs=5) for n in (9, 4, 14)])
        outputs += generate(llm, prompts[:1], greedy(3, logprobs=5))
        assert outputs[-1].num_cached_tokens == 256
        assert_replayed(llm, CUDAGraphMode.NONE, CUDAGraphMode.FULL, CUDAGraphMode.PIECEWISE)
        assert_layers_share_memory(runner_of(llm))
    assert_matches_transformers(model, DTYPE, outputs)
    assert "--attention-config" not in log()


def assert_layers_share_memory(runner):
    """Three groups have one layer with a cache each, and a block belongs to one at a time."""
    caches = [layer.self_attn.attn.kv_cache for layer in runner.model.model.layers]
    assert len({cache.keys.data_ptr() for cache in caches}) == 1
    assert len({cache.keys.shape for cache in caches}) == 2


def answers_with_drafts(llm):
    """Past the window, through chunks and a block's end, and from the prefix cache."""
    prompts = random_prompts([270, 250, 23])
    outputs = generate(llm, prompts, greedy(12, logprobs=5))
    outputs += generate(llm, prompts[:1], greedy(3, logprobs=5))
    assert_replayed(llm, CUDAGraphMode.FULL)
    return outputs


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(E2B, marks=runs("cpu a2", rare="a2")),
        pytest.param(DENSE, marks=runs("cpu a2", rare="cpu a2")),
    ],
)
def test_n_grams_change_no_answer(models, name):
    with speculating(models(name), ngrams(3), **SMALL) as llm:
        outputs = answers_with_drafts(llm)
    counts = [count for output in outputs for count in accepted(output)]
    assert outputs[-1].num_cached_tokens == 256 and min(counts) < max(counts)
    assert_matches_transformers(models(name), DTYPE, outputs)


@runs("cpu a2", rare="a2")
def test_a_drafter_s_full_layer_joins_the_group_of_the_target_s(tmp_path):
    """In a group of its own, it would make every group one layer, and all share one tensor."""
    kinds = ["sliding_attention", "sliding_attention", "full_attention"]
    model = save_gemma4(DENSE, tmp_path / "target", layer_types=kinds * 2)
    save_dflash("dflash", base_model(model), tmp_path / "draft")
    config = {"method": "dflash", "model": str(tmp_path / "draft"), "num_speculative_tokens": 3}
    reference = DFlash(model, config)
    reference.windows, reference.is_causal = [20, None], [True, False]
    reference.embed = lambda ids: reference.target.model.embed_tokens.weight[ids]  # not scaled
    mixed = {"layer_types": kinds[1:], "sliding_window": 20, "use_sliding_window": True}
    config = changed(config, tmp_path / "mixed", mixed)
    with speculating(model, config, **SMALL) as llm, recorded_drafts(llm) as proposals:
        outputs = answers_with_drafts(llm)
        groups = runner_of(llm).state.req_states.groups
        assert sorted(len(group.layers) for group in groups) == [1, 2, 2, 3]
        assert_cache_is_within_its_budget(llm)
    assert_proposes(reference, proposals[::4])
    assert_matches_transformers(model, DTYPE, outputs)


@runs("cpu a2", rare="cpu a2")
def test_a_drafter_that_is_wider_than_the_full_layers_joins_them_too(tmp_path):
    kinds = ["sliding_attention", "full_attention"]
    model = save_gemma4(DENSE, tmp_path / "target", layer_types=kinds * 2)
    wide = {"num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 128}
    wide |= {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    drafter = AutoModelForCausalLM.from_config(tiny_config("qwen3", wide))
    drafter.save_pretrained(folder := str(tmp_path / "draft"))
    config = {"method": "draft_model", "model": folder, "num_speculative_tokens": 2}
    with speculating(model, config, **SMALL) as llm:
        outputs = answers_with_drafts(llm)
        assert [len(group.layers) for group in runner_of(llm).state.req_states.groups] == [2, 3]
        assert_cache_is_within_its_budget(llm)
    assert_matches_transformers(model, DTYPE, outputs)


@covers(E2B, "compiled", on="a2", rare="a2")
def test_compiled_graphs_read_shared_caches(models):
    options = {"additional_config": {"enable_npugraph_ex": True}, "max_num_seqs": 1}
    with engine(models(E2B), dtype=DTYPE, **options) as llm:
        outputs = generate(llm, random_prompts([40]), greedy(12, logprobs=5, prompt_logprobs=2))
        assert_replayed(llm, CUDAGraphMode.FULL)
        assert type(runner_of(llm).ops).__name__ == "NpugraphBackend"
    assert_matches_transformers(models(E2B), DTYPE, outputs)


def looking(text, *pictures):
    return {"prompt": text, "multi_modal_data": {"image": list(pictures)}}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(E2B, marks=covers(E2B, "graphs", on="cpu a2", rare="a2")),
        pytest.param(DENSE, marks=covers(DENSE, "graphs", "chunks", "prefix cache", on="cpu a2")),
    ],
)
def test_it_sees_as_transformers(tmp_path, name):
    """An image is longer than the window, and a chunk and a cached prefix would end inside one."""
    model = save_gemma4_with_tower(name, tmp_path)
    upright = CAT.rotate(90, expand=True).resize((112, 196))
    text = f"{'Look at this. ' * 5}<|image|>{' and at that' * 7}<|image|>?"
    prompts = [looking(text, CAT, upright), {"prompt": "No picture"}, looking("<|image|>Eh?", CAT)]
    options = {"skip_tokenizer_init": False, "limit_mm_per_prompt": PICTURES_ONLY}
    with engine(model, **SMALL, **options) as llm:
        params = [greedy(count, logprobs=5, prompt_logprobs=2) for count in (5, 3, 7)]
        outputs = llm.generate(prompts, params, use_tqdm=False)
        outputs += llm.generate(prompts[:1], greedy(3, logprobs=5), use_tqdm=False)
        assert outputs[-1].num_cached_tokens >= 256
        assert_replayed(llm, CUDAGraphMode.FULL, CUDAGraphMode.PIECEWISE)
    assert_sees_as_transformers(model, DTYPE, prompts + prompts[:1], outputs)


@covers(E2B, "eager", on="cpu a2", rare="a2")
def test_it_hears_as_transformers(tmp_path):
    model, text = save_gemma4_with_tower(E2B, tmp_path), "Listen: <|audio|> Who?"
    prompt = {"prompt": text, "multi_modal_data": {"audio": (YOUNG_MAN, RATE)}}
    options = {"dtype": DTYPE, "skip_tokenizer_init": False, "enforce_eager": True}
    with engine(model, **options, limit_mm_per_prompt={"image": 0, "video": 0}) as llm:
        outputs = llm.generate(prompt, greedy(4, logprobs=5, prompt_logprobs=2), use_tqdm=False)
    inputs = AutoProcessor.from_pretrained(model)(text=text, audio=YOUNG_MAN, return_tensors="pt")
    assert_answers_as_transformers(model, DTYPE, [inputs], outputs)


@covers("Gemma 4 Unified", "graphs", "chunks", "prefix cache", on="cpu a2", rare="cpu a2")
def test_the_unified_variant_sees_and_hears_as_transformers(tmp_path, monkeypatch):
    """The judge takes the masks of transformers' `generate`, which are those of the other variants.

    Its `forward` alone would let an image attend both ways in the full layers too.
    """
    masks = unified.create_masks_for_vision_model
    monkeypatch.setattr(unified, "create_masks_for_generate", masks)
    model = save_gemma4_unified(tmp_path)
    upright = CAT.rotate(90, expand=True).resize((112, 196))
    text = f"{'Look at this. ' * 5}<|image|>{' and at that' * 7}<|image|>?"
    prompts = [looking(text, CAT, upright), {"prompt": "No picture"}, looking("<|image|>Eh?", CAT)]
    clip = {"prompt": "Listen: <|audio|> Who?", "multi_modal_data": {"audio": (YOUNG_MAN, RATE)}}
    options = {"skip_tokenizer_init": False, "limit_mm_per_prompt": PICTURES_ONLY | {"audio": 1}}
    with engine(model, **SMALL, **options) as llm:
        params = greedy(5, logprobs=5, prompt_logprobs=2)
        *outputs, heard = llm.generate([*prompts, clip], params, use_tqdm=False)
        outputs += llm.generate(prompts[:1], greedy(3, logprobs=5), use_tqdm=False)
        assert outputs[-1].num_cached_tokens >= 256
        assert_replayed(llm, CUDAGraphMode.FULL, CUDAGraphMode.PIECEWISE)
    assert_sees_as_transformers(model, DTYPE, prompts + prompts[:1], outputs)
    processor = AutoProcessor.from_pretrained(model)
    inputs = processor(text=clip["prompt"], audio=YOUNG_MAN, return_tensors="pt")
    assert_answers_as_transformers(model, DTYPE, [inputs], [heard])


@covers(DENSE, "eager", on="cpu")
def test_a_video_is_seen_in_one_step_or_refused(tmp_path):
    """Each frame attends both ways within itself."""
    model = save_gemma4_with_tower(DENSE, tmp_path)

    def watching(frames):
        clip = np.stack([CAT.resize((84, 56)).rotate(30 * at) for at in range(frames)])
        clock = {"fps": 1.0, "total_num_frames": frames, "frames_indices": [*range(frames)]}
        video = clip, clock | {"do_sample_frames": False}
        return {"prompt": "<|video|>What?", "multi_modal_data": {"video": [video]}}

    options = {"skip_tokenizer_init": False, "enforce_eager": True, "max_model_len": 384}
    options |= {"long_prefill_token_threshold": 160, "dtype": DTYPE}
    prompts = [watching(3), watching(2)]
    with engine(
        model, **options, limit_mm_per_prompt={"video": {"count": 1, "num_frames": 3}}
    ) as llm:
        refused, answered = llm.generate(prompts, greedy(3, logprobs=5), use_tqdm=False)
    assert "raise --long-prefill-token-threshold" in refused.outputs[0].stop_reason
    assert_sees_as_transformers(model, DTYPE, prompts[1:], [answered], do_sample_frames=False)


@covers("Gemma 3 with images", "graphs", "chunks", on="cpu a2", rare="a2")
def test_gemma_3_sees_as_transformers(tmp_path):
    model = save_gemma3_with_tower(tmp_path)
    text = f"{'Look at this. ' * 6}<start_of_image> and<start_of_image>?"
    prompts = [looking(text, CAT, CAT.rotate(90)), {"prompt": "No picture"}]
    with engine(model, **SMALL, skip_tokenizer_init=False) as llm:
        outputs = llm.generate(prompts, greedy(4, logprobs=5, prompt_logprobs=2), use_tqdm=False)
        assert_replayed(llm, CUDAGraphMode.FULL)
    assert_sees_as_transformers(model, DTYPE, prompts, outputs)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=covers(name, on="310p", quick="310p", refused=True))
        for name in (E2B, DENSE, MIXTURE)
    ],
)
def test_the_310p_refuses_it(models, name):
    with pytest.raises(LaunchError, match=r"heads have size 512|rules out float16"):
        configure(models(name))


@covers(E2B, "PP", on="cpu", quick="cpu", refused=True)
def test_a_shared_cache_cannot_cross_pipeline_stages(models):
    with pytest.raises(LaunchError, match="cannot be split into stages"):
        configure(models(E2B), pipeline_parallel_size=2)


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        case(E2B, "tp2", on="cpu a2", rare="a2"),
        case(DENSE, "tp2", on="cpu a2", rare="cpu a2"),
        case(DENSE, "pp2", on="cpu", rare="cpu"),
        case(MIXTURE, "tp2", on="cpu", rare="cpu"),
        case(MIXTURE, "tp2 ep", on="cpu a2", rare="cpu a2"),
    ],
)
def test_several_ranks_answer_as_one(models, name, layout):
    assert_answers_as_one_rank(models(name), serve(models(name), layout), layout)
