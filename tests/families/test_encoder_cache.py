"""A vision encoder as a server of its own, which shares embeddings through files."""

import re
import shutil
import sys
from contextlib import contextmanager

import pytest
import torch
from safetensors.torch import load_file, save_file
from vllm.config import ECTransferConfig

from benchmarks.ranks import Ask, run
from tests.engines import configure, engine, greedy, runner_of
from tests.families.cases import DTYPE, runs
from tests.families.vision_models import (
    CAT,
    PICTURE,
    assert_sees_as_transformers,
    save_tiny_qwen3_vl,
)
from vllm_cann import LaunchError

SMALL = {"skip_tokenizer_init": False, "max_num_seqs": 2, "dtype": DTYPE, "enforce_eager": True}
SMALL |= {"limit_mm_per_prompt": {"image": 2, "video": 0}, "enable_prefix_caching": False}
SMALL |= {"max_num_batched_tokens": 64}
WIDE, UPRIGHT = CAT.resize((112, 56)), CAT.resize((56, 168))
SCORED = greedy(6, logprobs=20)


def sharing(folder, role, name="ECExampleConnector"):
    extra = {"shared_storage_path": str(folder)}
    given = ECTransferConfig(ec_connector=name, ec_role=role, ec_connector_extra_config=extra)
    return {"ec_transfer_config": given}


def looking(*pictures, names=None):
    prompt = {
        "prompt": f"{PICTURE * len(pictures)}What?",
        "multi_modal_data": {"image": [*pictures]},
    }
    return prompt | ({"multi_modal_uuids": {"image": names}} if names else {})


def ask(llm, prompt):
    return llm.generate(prompt, SCORED, use_tqdm=False)[0]


def scores(output):
    steps = output.outputs[0].logprobs
    return [{token: entry.logprob for token, entry in step.items()} for step in steps]


@contextmanager
def counting(llm):
    """How often the tower has run, and how many files have been read."""
    counts = {"encoded": 0, "read": 0}

    def watch(frame, event, result):
        if event == "return" and frame.f_code.co_name == "tensors_in":
            counts["read"] += result is not None

    def note(*_):
        counts["encoded"] += 1

    with runner_of(llm).model.visual.register_forward_hook(note):
        sys.setprofile(watch)
        try:
            yield counts
        finally:
            sys.setprofile(None)


def forget(llm):
    llm.llm_engine.reset_encoder_cache()


@runs("cpu a2 310p", quick="cpu a2")
def test_a_consumer_takes_what_a_producer_has_encoded(qwen_vl, tmp_path, log):
    folder, prompt = tmp_path / "shared", looking(WIDE, UPRIGHT)
    with engine(qwen_vl, **SMALL, **sharing(folder, "ec_producer")) as llm:
        output = ask(llm, prompt)
        names = [*output.ec_transfer_params]
        files = [folder / name / "encoder_cache.safetensors" for name in names]
        assert not output.outputs[0].token_ids and {*folder.glob("*/*")} == {*files}
        assert [load_file(file)["ec_cache"].shape for file in files] == [(8, 256), (12, 256)]
        weights = runner_of(llm).model.named_parameters()
        assert all(name.startswith("visual") for name, _ in weights)

        whole = files[0].read_bytes()
        files[0].write_bytes(whole[:-9])
        with counting(llm) as counts:  # mended from its own cache
            ask(llm, prompt)
        assert files[0].read_bytes() == whole and not counts["encoded"]

        long = {"prompt": f"{'More than a step takes. ' * 4}{PICTURE}"}
        ask(llm, looking(WIDE, names=["/../../outside"]) | long)
        ask(llm, looking(WIDE, names=["named"]))
        assert [*tmp_path.iterdir()] == [folder] and len([*folder.glob("*/*")]) == 4

    with engine(qwen_vl, **SMALL, **sharing(folder, "ec_consumer")) as llm:
        with counting(llm) as counts:
            loaded = ask(llm, prompt)
            assert counts == {"encoded": 0, "read": 2}
            ask(llm, prompt)
            assert counts == {"encoded": 0, "read": 2}

        # With only a picture's name and size, as a proxy would send it.
        sizes = {"image_grid_thw": torch.tensor([[1, 4, 8]])}
        bare = {"prompt": f"{PICTURE}What?", "multi_modal_data": {"image": sizes}}
        forget(llm)
        by_name = ask(llm, bare | {"multi_modal_uuids": {"image": ["named"]}})
        forget(llm)
        assert scores(by_name) == scores(ask(llm, looking(WIDE, names=["encoded here"])))
        unknown = ask(llm, bare | {"multi_modal_uuids": {"image": ["unknown"]}})
        assert unknown.outputs[0].finish_reason == "error"

        files[0].write_bytes(whole[:-9])
        save_file({"ec_cache": torch.zeros(12, 256)}, files[1])
        forget(llm)
        with counting(llm) as counts:
            local = ask(llm, prompt)
        assert counts["encoded"] and not counts["read"] and scores(local) == scores(loaded)
        assert "miss: it is truncated" in log() and "miss: it is from another" in log()

        files[0].write_bytes(b"\xff" * 99)
        files[1].write_bytes(whole)  # the other picture's
        forget(llm)
        assert scores(ask(llm, prompt)) == scores(loaded)
        assert "miss: it is not a safetensors" in log() and "miss: its size differs" in log()
    assert_sees_as_transformers(qwen_vl, DTYPE, [prompt], [loaded])


@runs("cpu a2")
def test_one_server_may_do_both_and_lose_its_folder(tmp_path, log):
    """Qwen3-VL's embeddings are wider than its tokens'."""
    model, folder, prompt = save_tiny_qwen3_vl(tmp_path), tmp_path / "shared", looking(CAT)
    with engine(model, **SMALL, **sharing(folder, "ec_both")) as llm:
        first = ask(llm, prompt)
        kept = shutil.copytree(folder, tmp_path / "kept")
        forget(llm)  # which empties a producer's folder
        shutil.copytree(kept, folder, dirs_exist_ok=True)
        with counting(llm) as counts:
            assert scores(ask(llm, prompt)) == scores(first)
        assert counts == {"encoded": 0, "read": 1}
        shutil.rmtree(folder)
        folder.touch()
        assert scores(ask(llm, prompt)) == scores(first) and "is not saved" in log()
    assert_sees_as_transformers(model, DTYPE, [prompt], [first])


@pytest.mark.parametrize("layout", ["tensor_parallel_size", "pipeline_parallel_size"])
@runs("cpu")
def test_servers_of_several_ranks_share_embeddings(qwen_vl, tmp_path, layout):
    with engine(qwen_vl, **SMALL, **sharing(tmp_path, "ec_producer")) as llm:
        ask(llm, looking(WIDE, names=["cat"]))
    # Another picture under the same name: only the file can give the first one's result.
    wave = [Ask(looking(WIDE.rotate(180), names=["cat"]), SCORED)]
    options = SMALL | sharing(tmp_path, "ec_both") | {layout: 2, "max_model_len": 256}
    outputs = run(qwen_vl, [wave], **options).outputs
    assert_sees_as_transformers(qwen_vl, DTYPE, [looking(WIDE)], outputs)


def test_what_cannot_work_is_refused(qwen_vl, tiny, tmp_path):
    for model, options, words in (
        (qwen_vl, sharing(tmp_path, "ec_both", "ECMooncakeConnector"), "Use ECExampleConnector"),
        (qwen_vl, sharing("", "ec_both"), "needs a folder"),
        (qwen_vl, sharing(tmp_path, "ec_producer") | {"enable_lora": True}, "take --enable-lora"),
        (qwen_vl, {"mm_encoder_only": True}, "needs --ec-transfer-config"),
        (tiny("qwen3"), sharing(tmp_path, "ec_consumer"), "has no media to encode"),
    ):
        with pytest.raises(LaunchError, match=re.escape(words)):
            configure(model, **options)
