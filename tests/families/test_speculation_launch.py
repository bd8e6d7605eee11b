"""What a launch with --speculative-config is told, and the room that it gets."""

import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from tests.engines import configure, import_model
from tests.families.speculating import speculating
from vllm_cann import LaunchError
from vllm_cann.config.ascend import TorchairOptions
from vllm_cann.model_runner.capture_sizes import CaptureSizes, ascend_decode_sizes

NGRAM = {"method": "ngram", "num_speculative_tokens": 3}
_EXTRACTING = {"method": "extract_hidden_states", "num_speculative_tokens": 1}
_EXTRACTING["draft_model_config"] = {"hf_config": {"eagle_aux_hidden_state_layer_ids": [1]}}


@pytest.mark.parametrize(
    ("method", "keys", "options", "words"),
    [
        ("ngram", {"num_speculative_tokens": 16}, {}, "16 is too many. Use at most 15"),
        ("ngram", _EXTRACTING, {}, "extract_hidden_states is not supported. Use one of ngram"),
        ("ngram", {}, {"max_num_batched_tokens": 3, "max_num_seqs": 1}, "Give at least 4"),
        ("eagle", {"kv_cache_dtype": "fp8"}, {}, "kv_cache_dtype fp8 is not supported"),
        ("eagle", {"rejection_sample_method": "block"}, {}, "rejection_sample_method block"),
        (
            *("eagle", {"draft_tensor_parallel_size": 1}, {"tensor_parallel_size": 2}),
            "draft_tensor_parallel_size must be the model's, 2",
        ),
        (
            *("ngram", {}, {"pipeline_parallel_size": 2, "async_scheduling": False}),
            "in a pipeline needs async scheduling",
        ),
    ],
    ids=str,
)
def test_a_key_is_refused_by_name(drafted, method, keys, options, words):
    target, config = drafted(method)
    with pytest.raises(LaunchError, match=words):
        configure(target, speculative_config=config | keys, **options)


def test_a_draft_model_with_states_is_refused(models):
    config = {"method": "draft_model", "model": models("Mamba-2"), "num_speculative_tokens": 2}
    import_model(config["model"])
    with pytest.raises(LaunchError, match="Mamba2ForCausalLM has states in Mamba layers"):
        configure(models("Qwen3"), speculative_config=config)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({}, ""),
        ({"draft_sample_method": "probabilistic"}, "draft_sample_method has no effect"),
        ({"max_model_len": 100}, "max_model_len has no effect"),
    ],
    ids=str,
)
def test_a_key_without_effect_is_warned_about(drafted, log, keys, words):
    target, config = drafted("eagle")
    configure(target, speculative_config=config | keys)
    assert words in log() and log().count("no effect") == len(keys)


def test_deepseek_mtp_is_a_name_for_mtp(drafted):
    target, config = drafted("mtp")
    launch = configure(target, speculative_config=config | {"method": "deepseek_mtp"})
    assert launch.speculative_config.method == "mtp" and launch.scheduler_config.async_scheduling


@pytest.mark.parametrize(
    ("method", "lost", "words"),
    [
        ("mtp", "model.layers.2.", r"lacks its MTP layer: it has no tensor model.layers.2.\*"),
        ("mtp", "model.layers.2.eh_proj", "model.layers.2.eh_proj.weight"),
        ("eagle3", "midlayer.mlp.down_proj", "midlayer.mlp.down_proj.weight"),
    ],
)
def test_a_drafter_that_lacks_a_tensor_is_refused(drafted, tmp_path, method, lost, words):
    target, config = drafted(method)
    folder = Path(shutil.copytree(config.get("model", target), tmp_path / "copy"))
    tensors = load_file(file := folder / "model.safetensors")
    save_file({n: t.clone() for n, t in tensors.items() if not n.startswith(lost)}, file)
    if "model" in config:
        config["model"] = str(folder)
    else:
        target = str(folder)
    with pytest.raises(LaunchError, match=words), speculating(target, config):
        pass


def test_a_chip_s_graphs_cover_the_fullest_batch_with_all_its_drafts(tiny):
    config = configure(tiny("qwen2"), speculative_config={**NGRAM}, max_num_seqs=21)
    sizes = CaptureSizes.configured(config, ascend_decode_sizes(config, TorchairOptions()), False)
    assert sizes.decode[-1].tokens == 4 * 21 and not any(r.tokens % 4 for r in sizes.decode)
    assert sizes.of_single_tokens().decode[-1].tokens == 21
