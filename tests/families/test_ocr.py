"""OCR models and Kimi K2.5, whose encoders are largely plain torch operators."""

import pytest
from transformers import Kimi_K25ImageProcessor
from vllm.config import CUDAGraphMode

from tests.engines import assert_replayed, engine, greedy
from tests.families.cases import DTYPE, covers
from tests.families.ocr_models import (
    PADDLE_PICTURE,
    deepseek_inputs,
    save_deepseek_ocr,
    save_kimi,
    save_paddle_ocr,
    shrink_deepseek_towers,
)
from tests.families.vision_models import (
    CAT,
    assert_answers_as_transformers,
    assert_sees_as_transformers,
)

FEATURES = "graphs", "chunks", "prefix cache"
OPTIONS = {"skip_tokenizer_init": False, "max_num_seqs": 2, "dtype": DTYPE}
OPTIONS |= {"compilation_config": {"cudagraph_mode": "FULL_DECODE_ONLY"}}
PREAMBLE = "Read this. " * 12


def answers(model, prompts, **options):
    """One for each prompt, and then one for the first prompt from the prefix cache."""
    with engine(model, **OPTIONS | options) as llm:
        outputs = llm.generate(prompts, greedy(6, logprobs=5), use_tqdm=False)
        outputs += llm.generate(prompts[:1], greedy(3, logprobs=5), use_tqdm=False)
        assert outputs[-1].num_cached_tokens >= 128
        assert_replayed(llm, CUDAGraphMode.FULL)
    return outputs


@covers("PaddleOCR-VL", *FEATURES, on="cpu a2 a3 310p", rare="a3")
def test_paddle_ocr_matches_transformers(tmp_path):
    prompts = [
        {"prompt": f"{text}{PADDLE_PICTURE}OCR:", "multi_modal_data": {"image": [CAT.resize(size)]}}
        for text, size in ((PREAMBLE, (168, 112)), ("", (56, 140)))
    ]
    model = save_paddle_ocr(tmp_path)
    outputs = answers(model, prompts, max_num_batched_tokens=50)
    assert_sees_as_transformers(model, DTYPE, prompts + prompts[:1], outputs)


@covers("Kimi K2.5", *FEATURES, on="cpu a2 a3", rare="a3")
def test_kimi_matches_transformers(tmp_path):
    pictures = [CAT.resize((168, 112)), CAT.resize((56, 140))]
    prompts = [
        {
            "prompt": f"{text}<|media_pad|>What?",
            "multi_modal_data": {"vision_chunk": [{"type": "image", "image": picture}]},
        }
        for text, picture in zip((PREAMBLE, ""), pictures, strict=True)
    ]
    model = save_kimi(tmp_path)
    outputs = answers(model, prompts, max_num_batched_tokens=80)
    inputs = [Kimi_K25ImageProcessor()(picture, return_tensors="pt") for picture in pictures]
    assert_answers_as_transformers(model, DTYPE, inputs + inputs[:1], outputs)


@pytest.mark.parametrize(
    "version",
    [
        pytest.param(1, marks=covers("DeepSeek-OCR", *FEATURES, on="cpu a2", rare="cpu a2")),
        pytest.param(2, marks=covers("DeepSeek-OCR 2", *FEATURES, on="cpu a2", rare="cpu")),
    ],
)
def test_deepseek_ocr_matches_transformers(tmp_path, monkeypatch, version):
    shrink_deepseek_towers(monkeypatch)
    model, judge = save_deepseek_ocr(version, tmp_path)
    page = CAT.resize((1200, 600))  # two tiles, beside the whole
    prompts = [{"prompt": "<image>Free OCR.", "multi_modal_data": {"image": [page]}}]
    options = {"max_model_len": 640, "max_num_batched_tokens": 320, "skip_mm_profiling": True}
    outputs = answers(model, prompts, **options)
    assert_answers_as_transformers(judge, DTYPE, [deepseek_inputs(version, page)] * 2, outputs)
