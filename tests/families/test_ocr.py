"""OCR models and Kimi K2.5, whose encoders are largely plain torch operators."""

import pytest
from transformers import Kimi_K25ImageProcessor
from vllm.config import CUDAGraphMode

from benchmarks.ranks import Ask
from tests.engines import assert_replayed, engine, greedy
from tests.families import layouts
from tests.families.cases import DTYPE, covers
from tests.families.compressing import compress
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
from tests.quantized import packed_layers
from vllm_cann.simulator import SimulatorError

FEATURES = "graphs", "chunks", "prefix cache"
OPTIONS = {"skip_tokenizer_init": False, "max_num_seqs": 2, "dtype": DTYPE}
OPTIONS |= {"compilation_config": {"cudagraph_mode": "FULL_DECODE_ONLY"}}
PICTURES = CAT.resize((168, 112)), CAT.resize((56, 140))
PREAMBLE = "Read this. " * 12


def answers(model, prompts, **options):
    """One for each prompt, and then one for the first prompt from the prefix cache."""
    with engine(model, **OPTIONS | options) as llm:
        outputs = llm.generate(prompts, greedy(6, logprobs=5), use_tqdm=False)
        outputs += llm.generate(prompts[:1], greedy(3, logprobs=5), use_tqdm=False)
        assert outputs[-1].num_cached_tokens >= 128
        assert_replayed(llm, CUDAGraphMode.FULL)
    return outputs


def paddle_prompts():
    return [
        {"prompt": f"{text}{PADDLE_PICTURE}OCR:", "multi_modal_data": {"image": [picture]}}
        for text, picture in zip((PREAMBLE, ""), PICTURES, strict=True)
    ]


def kimi_prompts():
    return [
        {
            "prompt": f"{text}<|media_pad|>What?",
            "multi_modal_data": {"vision_chunk": [{"type": "image", "image": picture}]},
        }
        for text, picture in zip((PREAMBLE, ""), PICTURES, strict=True)
    ]


def assert_kimi_sees_as_transformers(model, dtype, prompts, outputs):
    pictures = (prompt["multi_modal_data"]["vision_chunk"][0]["image"] for prompt in prompts)
    inputs = [Kimi_K25ImageProcessor()(picture, return_tensors="pt") for picture in pictures]
    assert_answers_as_transformers(model, dtype, inputs, outputs)


FAMILIES = {
    "PaddleOCR-VL": (save_paddle_ocr, paddle_prompts, assert_sees_as_transformers),
    "Kimi K2.5": (save_kimi, kimi_prompts, assert_kimi_sees_as_transformers),
}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=covers(name, *FEATURES, on=on, rare=rare))
        for name, on, rare in (
            ("PaddleOCR-VL", "cpu a2 a3 310p", "a2 a3"),
            ("Kimi K2.5", "cpu a2 a3", "cpu a3"),
        )
    ],
)
def test_it_matches_transformers(tmp_path, name):
    save, make_prompts, judge = FAMILIES[name]
    model = save(tmp_path)
    prompts = make_prompts()
    outputs = answers(model, prompts, max_num_batched_tokens=80)
    judge(model, DTYPE, prompts + prompts[:1], outputs)


@covers("Kimi K2.5", "W4A16", on="cpu a2 a3", rare="cpu a2 a3")
def test_kimi_has_int4_experts_as_published(tmp_path):
    """The rules are inside `text_config`, and say nothing of the vision encoder."""
    ignore = ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*"]
    ignore += [r"re:.*mlp\.(gate|up|gate_up|down)_proj.*"]
    experts = r"^language_model\.model\.layers\.1\.mlp\.experts\."
    source = save_kimi(tmp_path / "source")
    model, twin = compress(source, tmp_path, experts, ignore, section="text_config")
    prompts = kimi_prompts()
    with engine(str(model), **OPTIONS) as llm:
        outputs = llm.generate(prompts, greedy(6, logprobs=5), use_tqdm=False)
        assert_replayed(llm, CUDAGraphMode.FULL)
        (layer,) = packed_layers(llm)
        assert ".layers.1.mlp.experts" in layer
    assert_kimi_sees_as_transformers(twin, DTYPE, prompts, outputs)


@pytest.mark.parametrize(
    ("name", "layout"), [layouts.case(name, "tp2", on="cpu a2", rare="cpu a2") for name in FAMILIES]
)
def test_two_ranks_match_transformers(tmp_path, name, layout):
    save, make_prompts, judge = FAMILIES[name]
    model = save(tmp_path)
    prompts = make_prompts()
    waves = [[Ask(prompt, greedy(4, logprobs=5)) for prompt in prompts]]
    run = layouts.serve(model, layout, waves=waves, skip_tokenizer_init=False)
    assert "FULL" in {mode for mode, _, _ in run.ranks[1]["steps"]}
    judge(model, DTYPE, prompts, run.outputs)


@pytest.mark.parametrize(
    "version",
    [
        pytest.param(1, marks=covers("DeepSeek-OCR", *FEATURES, on="cpu a2", rare="cpu a2")),
        pytest.param(2, marks=covers("DeepSeek-OCR 2", *FEATURES, on="cpu a2", rare="cpu a2")),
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


@covers("DeepSeek-OCR 2", on="310p", rare="310p", refused=True)
def test_the_310p_lacks_deepseeks_interpolation(tmp_path, monkeypatch):
    shrink_deepseek_towers(monkeypatch)
    model, _ = save_deepseek_ocr(2, tmp_path)
    with pytest.raises(SimulatorError, match="this chip has no _upsample_bicubic2d_aa"):
        answers(model, [], max_model_len=2048)
