"""Gemma 4: shared caches, unlike heads, embeddings for each layer, GELU experts, and images."""

import pytest
from vllm.config import CUDAGraphMode

from tests.engines import (
    assert_matches_transformers,
    assert_replayed,
    engine,
    generate,
    greedy,
    random_prompts,
    runner_of,
)
from tests.families.cases import DTYPE, covers
from tests.families.gemma_models import save_gemma4_with_tower
from tests.families.layouts import assert_answers_as_one_rank, case, serve
from tests.families.vision_models import CAT, assert_sees_as_transformers

E2B, DENSE, MIXTURE = "Gemma 4 E2B", "Gemma 4 31B", "Gemma 4 26B-A4B"
GRAPHS = {"cudagraph_mode": "FULL_AND_PIECEWISE", "prefill_cudagraph_capture_token_sizes": [96]}
GRAPHS |= {"decode_cudagraph_capture_request_sizes": [3]}  # a whole chunk runs eagerly
SMALL = {"dtype": DTYPE, "max_num_seqs": 3, "max_num_batched_tokens": 100, "max_model_len": 384}
SMALL |= {"compilation_config": GRAPHS}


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
    assert "has no effect" not in log()


def assert_layers_share_memory(runner):
    """Three groups have one layer with a cache each, and a block belongs to one at a time."""
    caches = [layer.self_attn.attn.kv_cache for layer in runner.model.model.layers]
    assert len({cache.keys.data_ptr() for cache in caches}) == 1
    assert len({cache.keys.shape for cache in caches}) == 2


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
    options = {"skip_tokenizer_init": False, "limit_mm_per_prompt": {"image": 2, "video": 0}}
    with engine(model, **SMALL, **options) as llm:
        outputs = llm.generate(prompts, [greedy(n, logprobs=5) for n in (5, 3, 7)], use_tqdm=False)
        outputs += llm.generate(prompts[:1], greedy(3, logprobs=5), use_tqdm=False)
        assert outputs[-1].num_cached_tokens >= 256
        assert_replayed(llm, CUDAGraphMode.FULL, CUDAGraphMode.PIECEWISE)
    assert_sees_as_transformers(model, DTYPE, prompts + prompts[:1], outputs)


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
