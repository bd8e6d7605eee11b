"""Vision-language models: right on pictures, and decoding from graphs."""

import shutil

import numpy as np
import pytest
from torch.nn.modules.module import register_module_forward_pre_hook
from transformers import AutoConfig, Qwen2VLConfig
from vllm.config import CUDAGraphMode
from vllm.exceptions import VLLMValidationError

from tests.engines import ON_CPU, assert_replayed, engine, greedy, runner_of
from tests.families.cases import DTYPE, covers
from tests.families.vision_models import (
    CAT,
    PICTURE,
    VIDEO,
    assert_sees_as_transformers,
    save_tiny_qwen3_vl,
)
from tests.hub import SMOLVLM

SMALL = {"skip_tokenizer_init": False, "max_num_seqs": 4, "dtype": DTYPE}


def looking(text, *pictures):
    return {"prompt": text, "multi_modal_data": {"image": list(pictures)}}


def qwen_prompts():
    """Pictures of two shapes, each wider than a window of the tower, beside plain text."""
    upright = CAT.rotate(90, expand=True).resize((112, 196))
    return [
        looking(f"{'Look at this. ' * 7}{PICTURE} and{PICTURE}?", CAT, upright),
        {"prompt": "No picture"},
        looking(f"{PICTURE}What?", upright),
    ]


@covers("Qwen2.5-VL", "graphs", "chunks", "prefix cache", on="cpu a2 a3 310p", quick="cpu a2")
def test_qwen_vl_matches_transformers(qwen_vl):
    graphs = {"cudagraph_mode": "FULL_AND_PIECEWISE", "prefill_cudagraph_capture_token_sizes": [30]}
    graphs["decode_cudagraph_capture_request_sizes"] = [4]
    options = {"max_num_batched_tokens": 30, "compilation_config": graphs}
    prompts = qwen_prompts()
    with engine(qwen_vl, **SMALL, **options, limit_mm_per_prompt={"image": 2, "video": 0}) as llm:
        # They end at different steps, so that padded rows hold what a larger batch left there.
        params = [greedy(count, logprobs=5) for count in (9, 4, 14)]
        outputs = llm.generate(prompts, params, use_tqdm=False)
        outputs += llm.generate(prompts[:1], greedy(3, logprobs=5), use_tqdm=False)
        assert outputs[-1].num_cached_tokens >= 128  # past the start of a picture
        assert_replayed(llm, CUDAGraphMode.FULL, CUDAGraphMode.PIECEWISE)
    assert_sees_as_transformers(qwen_vl, DTYPE, prompts + prompts[:1], outputs)


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"enforce_eager": True}, id="eager", marks=covers("Qwen2.5-VL", "eager")),
        pytest.param(
            {"additional_config": {"enable_npugraph_ex": True}},
            id="compiled",
            marks=covers("Qwen2.5-VL", "compiled", on="a2"),
        ),
    ],
)
def test_qwen_vl_watches_a_video_beside_a_picture(qwen_vl, options, log):
    frames = np.stack([CAT.resize((84, 56)).rotate(30 * at) for at in range(4)])
    video = frames, {"fps": 2.0, "total_num_frames": 4, "frames_indices": [0, 1, 2, 3]}
    prompts = [
        qwen_prompts()[2],
        {"prompt": f"{VIDEO}What?", "multi_modal_data": {"video": [video]}},
    ]
    with engine(qwen_vl, **SMALL | {"max_num_seqs": 2}, **options) as llm:
        outputs = llm.generate(prompts, greedy(5, logprobs=5), use_tqdm=False)
        graphs = runner_of(llm).state.graph_manager.graphs
        assert bool(graphs) == ("additional_config" in options)
        assert type(runner_of(llm).ops).__name__ == "NpugraphBackend" or not graphs
    assert_sees_as_transformers(qwen_vl, DTYPE, prompts, outputs)


def watching(frames, fps):
    clip = np.stack([CAT.resize((56, 56)).rotate(7 * at) for at in range(frames)])
    clock = {"fps": fps, "total_num_frames": frames, "frames_indices": [*range(frames)]}
    video = clip, clock | {"do_sample_frames": False}
    return {"prompt": f"{VIDEO}What?", "multi_modal_data": {"video": [video]}}


@covers("Qwen2.5-VL", "eager", on="cpu a2")
def test_a_video_has_its_trained_positions_or_is_refused(qwen_vl):
    prompts = [
        watching(4, fps=2),  # in two seconds, its last frame has passed its height and width
        watching(8, fps=0.6),  # its last frame is at 20, but at 19 unless timed in float32
    ]
    params = greedy(3, logprobs=5)
    with engine(qwen_vl, **SMALL, enforce_eager=True) as llm:
        (too_slow,) = llm.generate(watching(4, fps=1e-6), params, use_tqdm=False)
        assert "frames lie too far apart" in too_slow.outputs[0].stop_reason
        for fps in (1e-30, -1.0, float("nan")):
            with pytest.raises(VLLMValidationError, match="video's fps"):
                llm.generate(watching(4, fps), params, use_tqdm=False)
        outputs = llm.generate(prompts, params, use_tqdm=False)
    assert_sees_as_transformers(qwen_vl, DTYPE, prompts, outputs)


@pytest.mark.long
def test_an_untested_tower_is_tried_on_small_items(qwen_vl, tmp_path):
    shutil.copytree(qwen_vl, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("model*"))
    config = Qwen2VLConfig(text_config=AutoConfig.from_pretrained(qwen_vl).text_config.to_dict())
    config.vision_config.update({"depth": 1, "embed_dim": 160, "num_heads": 2, "hidden_size": 256})
    config.architectures = ["Qwen2VLForConditionalGeneration"]
    config.save_pretrained(tmp_path)
    patches = []

    def note(layer, arguments):
        if type(layer).__name__ == "Qwen2VisionTransformer":
            patches.append(len(arguments[0]))

    with (
        register_module_forward_pre_hook(note),
        engine(str(tmp_path), **SMALL, load_format="dummy", enforce_eager=True),
    ):
        assert len(patches) == 2 and max(patches) <= (224 // 14) ** 2


@covers("Qwen3-VL", "graphs", on="cpu a2")
def test_deep_features_of_a_picture_reach_no_later_step(tmp_path):
    graphs = {"cudagraph_mode": "FULL_AND_PIECEWISE", "prefill_cudagraph_capture_token_sizes": [32]}
    graphs["decode_cudagraph_capture_request_sizes"] = [4]
    options = {"compilation_config": graphs, "limit_mm_per_prompt": {"image": 1, "video": 0}}
    prompts = [looking(f"{PICTURE}What?", CAT), {"prompt": "No picture"}]
    with engine(model := save_tiny_qwen3_vl(tmp_path), **SMALL, **options) as llm:
        outputs = [llm.generate(p, greedy(4, logprobs=5), use_tqdm=False)[0] for p in prompts]
        assert all(desc.mode for desc in runner_of(llm).state.graph_manager.steps)
    assert_sees_as_transformers(model, DTYPE, prompts, outputs)


@covers("SmolVLM", "graphs", on="cpu 310p", rare="310p")
def test_smolvlm_sees_a_cat():
    question = "<|im_start|>User:<image>What animal is this?<end_of_utterance>\nAssistant:"
    prompts, one_tile = [looking(question, CAT)], {"do_image_splitting": False}
    options = {"mm_processor_kwargs": one_tile, "limit_mm_per_prompt": {"image": 1}}
    options |= {"max_model_len": 128, "max_num_seqs": 1, "max_num_batched_tokens": 128}
    options |= {"compilation_config": {"cudagraph_mode": "FULL_DECODE_ONLY"}}
    options["dtype"] = dtype = "bfloat16" if ON_CPU else DTYPE  # as it is served by default
    with engine(SMOLVLM, **SMALL | options, skip_mm_profiling=not ON_CPU) as llm:
        outputs = llm.generate(prompts, greedy(6, logprobs=5, prompt_logprobs=3), use_tqdm=False)
        assert_replayed(llm, CUDAGraphMode.FULL)
    assert "cat" in outputs[0].outputs[0].text.lower()
    assert_sees_as_transformers(SMOLVLM, dtype, prompts, outputs, **one_tile)
