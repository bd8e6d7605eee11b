"""Encoder-decoder models: each request attends to its own audio, also from graphs."""

from functools import cache

import numpy as np
import pytest
from vllm.config import CUDAGraphMode
from vllm.exceptions import VLLMValidationError

from benchmarks.ranks import Ask
from tests.engines import assert_replayed, configure, engine, greedy
from tests.families import layouts
from tests.families.audio_models import (
    AMIABLE,
    RATE,
    START,
    YOUNG_MAN,
    assert_transcribes_as_transformers,
    save_tiny_cohere,
    save_tiny_whisper,
    transcribing,
)
from tests.families.cases import DTYPE, covers, runs
from vllm_cann.errors import LaunchError
from vllm_cann.models.cohere_asr_config import CohereAsrConfig

SAVERS = {"Whisper": save_tiny_whisper, "Cohere Transcribe": save_tiny_cohere}
SMALL = {"skip_tokenizer_init": False, "max_model_len": 64, "max_num_batched_tokens": 448}
PROMPTS = [
    transcribing(YOUNG_MAN, [START, 7, 8]),
    transcribing(AMIABLE, [START, *range(20, 33)]),
    transcribing(AMIABLE[:9000], [START]),
    transcribing(YOUNG_MAN[20000:], [START, 9]),
]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda name: SAVERS[name](tmp_path_factory.mktemp(name)))


def model_case(name, **devices):
    return pytest.param(name, marks=covers(name, "graphs", **devices))


@pytest.mark.parametrize(
    "name",
    [
        model_case("Whisper", on="cpu a2 a3 310p", quick="cpu a2", rare="a3"),
        model_case("Cohere Transcribe", on="cpu a2 a3 310p", rare="a3 310p"),
    ],
)
def test_it_matches_transformers(saved, name):
    """Three requests fill a graph for four. The last starts later, in blocks that were used."""
    model = saved(name)
    graphs = {"decode_cudagraph_capture_request_sizes": [4]}
    with engine(model, **SMALL, compilation_config=graphs, max_num_seqs=4, dtype=DTYPE) as llm:
        with pytest.raises(VLLMValidationError, match="the request has none"):
            llm.generate({"prompt_token_ids": [START]}, use_tqdm=False)
        with pytest.raises(VLLMValidationError, match="not finite"):
            llm.generate(transcribing(YOUNG_MAN * np.nan, [START]), use_tqdm=False)
        params = [greedy(count, logprobs=5, prompt_logprobs=2) for count in (9, 4, 7, 5)]
        outputs = llm.generate(PROMPTS[:3], params[:3], use_tqdm=False)
        outputs += llm.generate(PROMPTS[3:], params[3:], use_tqdm=False)
        assert_replayed(llm, CUDAGraphMode.FULL, CUDAGraphMode.NONE)
        assert llm.supported_tasks == ("transcription",)
    assert_transcribes_as_transformers(model, DTYPE, PROMPTS, outputs)
    with pytest.raises(AssertionError):  # the tolerance tells one request's audio from another's
        assert_transcribes_as_transformers(model, DTYPE, PROMPTS[1::-1], outputs[:2])


@covers("Cohere Transcribe", "eager", on="cpu", rare="cpu")
def test_cohere_takes_its_shortest_and_longest_clips_together(saved):
    """Padded to the longest, they outgrow the encoder's budget, so it takes one at a time."""
    model = saved("Cohere Transcribe")
    lengths = 35 * RATE, 320, 4000
    prompts = [transcribing(np.resize(AMIABLE, n), [START, at + 2]) for at, n in enumerate(lengths)]
    with engine(model, **SMALL, enforce_eager=True, dtype=DTYPE) as llm:
        for length in 0, 319, 35 * RATE + 1:
            with pytest.raises(VLLMValidationError, match=r"takes 0\.02 to 35 s"):
                llm.generate(transcribing(np.resize(AMIABLE, length), [START]), use_tqdm=False)
        llm.collective_rpc("reload_weights")
        outputs = llm.generate(prompts, greedy(3, logprobs=5), use_tqdm=False)
    assert_transcribes_as_transformers(model, DTYPE, prompts, outputs)


@runs("cpu", quick="cpu")
def test_coheres_original_sections_take_precedence():
    original = {"encoder": {"n_layers": 3}, "head": {"num_classes": 99}, "max_audio_clip_s": 20}
    config = CohereAsrConfig(**original, hidden_size=256)
    assert (config.encoder["n_layers"], config.encoder["d_model"]) == (3, 1280)
    assert config.head == {"num_classes": 99, "hidden_size": 256}
    assert config.max_audio_clip_s == 20


@covers("Whisper", "eager", on="cpu")
def test_a_preempted_request_is_encoded_again(saved):
    model = saved("Whisper")
    # A clip takes 10 blocks, and a text up to 4.
    options = {"num_gpu_blocks_override": 25, "enforce_eager": True, "disable_log_stats": False}
    options |= SMALL | {"max_num_batched_tokens": 320}
    with engine(model, **options, dtype=DTYPE) as llm:
        outputs = llm.generate(PROMPTS[:2], greedy(45, logprobs=5), use_tqdm=False)
        assert next(m.value for m in llm.get_metrics() if m.name == "vllm:num_preemptions")
    assert_transcribes_as_transformers(model, DTYPE, PROMPTS[:2], outputs)


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        layouts.case("Whisper", "tp2", on="cpu a2 310p", rare="cpu a2 310p"),
        layouts.case("Cohere Transcribe", "tp2", on="cpu a2 310p", rare="cpu a2 310p"),
    ],
)
def test_several_ranks_match_transformers(saved, name, layout):
    model = saved(name)
    waves = [[Ask(prompt, greedy(5, logprobs=5)) for prompt in PROMPTS]]
    run = layouts.serve(model, layout, waves=waves, **SMALL)
    outputs, inputs = layouts.shape_of(run, "q_proj.weight")
    assert 2 * outputs == inputs
    assert "FULL" in {mode for mode, _, _ in run.ranks[1]["steps"]}
    assert_transcribes_as_transformers(model, DTYPE, PROMPTS, run.outputs)


@runs("cpu", quick="cpu")
@pytest.mark.parametrize(
    ("flag", "options"),
    [
        ("--enable-prefix-caching", {"enable_prefix_caching": True}),
        ("--enable-lora", {"enable_lora": True}),
        ("--disable-hybrid-kv-cache-manager", {"disable_hybrid_kv_cache_manager": True}),
        ("--language-model-only", {"language_model_only": True}),
        (
            "--speculative-config",
            {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}},
        ),
    ],
)
def test_what_it_cannot_do_is_refused_by_name(saved, flag, options):
    with pytest.raises(LaunchError, match=f"{flag}.* an encoder-decoder model"):
        configure(saved("Whisper"), **options)
