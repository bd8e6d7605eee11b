"""Decoder-only models with an audio encoder: right on speech, and decoding from graphs."""

from functools import cache

import numpy as np
import pytest
from vllm.config import CUDAGraphMode
from vllm.exceptions import VLLMValidationError

from benchmarks.ranks import Ask
from tests.engines import assert_replayed, engine, greedy
from tests.families import layouts
from tests.families.audio_models import (
    AMIABLE,
    CLIP,
    YOUNG_MAN,
    assert_hears_as_transformers,
    save_tiny_qwen3_asr,
    save_tiny_qwen3_omni,
)
from tests.families.cases import DTYPE, covers
from tests.families.vision_models import CAT, PICTURE

SAVERS = {"Qwen3-ASR": save_tiny_qwen3_asr, "Qwen3-Omni": save_tiny_qwen3_omni}
SMALL = {"skip_tokenizer_init": False, "max_num_batched_tokens": 40}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda name: SAVERS[name](tmp_path_factory.mktemp(name)))


def hearing(text, *clips, **others):
    return {"prompt": text, "multi_modal_data": {"audio": list(clips), **others}}


def prompts_for(name):
    prompts = [hearing(f"{'Listen to this. ' * 6}{CLIP}?", YOUNG_MAN), hearing(CLIP, AMIABLE)]
    if name == "Qwen3-Omni":
        prompts.append(hearing(f"{CLIP} and {PICTURE}?", AMIABLE[:24000], image=[CAT]))
    return prompts


def limits_for(name):
    others = {"image": 1, "video": 0} if name == "Qwen3-Omni" else {}
    return {"limit_mm_per_prompt": {"audio": 1, **others}}


def model_case(name, **devices):
    return pytest.param(name, marks=covers(name, "graphs", "chunks", "prefix cache", **devices))


@pytest.mark.parametrize(
    "name",
    [
        model_case("Qwen3-ASR", on="cpu a2 a3 310p", quick="cpu", rare="a3"),
        model_case("Qwen3-Omni", on="cpu a2 a3 310p", rare="a3 310p"),
    ],
)
def test_it_matches_transformers(saved, name):
    model = saved(name)
    graphs = {"cudagraph_mode": "FULL_AND_PIECEWISE", "prefill_cudagraph_capture_token_sizes": [40]}
    graphs["decode_cudagraph_capture_request_sizes"] = [4]
    options = {"compilation_config": graphs, "max_num_seqs": 4, "dtype": DTYPE}
    prompts = prompts_for(name)
    with engine(model, **SMALL, **options, **limits_for(name)) as llm:
        for loud in np.nan, 1e30:  # the second overflows in the spectrogram
            with pytest.raises(VLLMValidationError, match="not finite"):
                llm.generate(hearing(CLIP, YOUNG_MAN * np.float32(loud)), use_tqdm=False)
        params = [greedy(count, logprobs=5) for count in (9, 4, 7)[: len(prompts)]]
        outputs = llm.generate(prompts, params, use_tqdm=False)
        outputs += llm.generate(prompts[:1], greedy(3, logprobs=5), use_tqdm=False)
        assert outputs[-1].num_cached_tokens >= 128  # within the clip
        assert_replayed(llm, CUDAGraphMode.FULL, CUDAGraphMode.PIECEWISE)
        assert "transcription" in llm.supported_tasks
    assert_hears_as_transformers(model, DTYPE, prompts + prompts[:1], outputs)


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        layouts.case("Qwen3-ASR", "tp2", on="cpu a2 310p", rare="cpu a2 310p"),
        layouts.case("Qwen3-Omni", "tp2 ep", on="cpu a2 310p", rare="cpu a2 310p"),
    ],
)
def test_several_ranks_match_transformers(saved, name, layout):
    model = saved(name)
    prompts = prompts_for(name)
    waves = [[Ask(prompt, greedy(5, logprobs=5)) for prompt in prompts]]
    run = layouts.serve(model, layout, waves=waves, **SMALL, **limits_for(name))
    assert layouts.shape_of(run, "audio_tower.layers.0.fc1.weight") == [48, 128]
    assert "FULL" in {mode for mode, _, _ in run.ranks[1]["steps"]}
    assert_hears_as_transformers(model, DTYPE, prompts, run.outputs)
