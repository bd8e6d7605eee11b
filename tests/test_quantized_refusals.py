"""Checkpoints and flags that cannot work. Each refusal says which file and which tensor."""

import re

import pytest
import torch

from tests.engines import configure, engine, refusal_of, worker_of
from tests.quantized import Copy, checkpoint
from vllm_cann import LaunchError

KEY = "model.layers.1.self_attn.k_proj"
DOWN = "model.layers.0.mlp.down_proj"


def refusal(model, **options):
    with pytest.raises(LaunchError) as caught, engine(str(model), enforce_eager=True, **options):
        pass
    return str(caught.value)


def remove(tensor):
    return None


def double(tensor):
    return torch.cat([tensor, tensor])


def widen(tensor):
    return torch.cat([tensor, tensor], 1)


def fill(value):
    return lambda tensor: torch.full_like(tensor, value)


@pytest.mark.parametrize(
    ("name", "tensor", "change", "words"),
    [
        ("w8a8", f"{KEY}.weight", remove, "lacks"),
        ("w8a8", f"{KEY}.deq_scale", remove, "lacks"),
        ("w8a8", f"{KEY}.weight", double, "has 128 outputs and 128 inputs"),
        ("w8a8", f"{DOWN}.weight", widen, "has 128 outputs and 256 inputs"),
        ("w8a8", f"{KEY}.weight", torch.Tensor.half, "not an int8 matrix"),
        ("w8a8", f"{KEY}.quant_bias", double, r"shape \[256\]"),
        ("w8a8", f"{KEY}.quant_bias", fill(-(2**31)), "overflowed"),
        ("w8a8", f"{KEY}.input_scale", fill(0), "must be positive"),
        ("w8a8", f"{KEY}.input_scale", fill(0.5), "fused with"),
        ("w8a8", "model.layers.1.mlp.down_proj.weight", widen, "256 inputs"),  # a float layer
        ("w8a8", "model.norm.weight", remove, "lacks"),
        ("w8a8", "model.norm.weight", double, "does not fit"),
        ("w8a8", "model.embed_tokens.weight", double, "500 outputs"),
        ("mixed", "model.layers.0.mlp.up_proj.weight", remove, "lacks"),
        ("w8a8-dynamic", f"{KEY}.bias", remove, "lacks"),
        ("w8a8-dynamic", f"{KEY}.weight_scale", fill(torch.nan), "not finite"),
        ("w8a8-dynamic", f"{KEY}.weight_offset", fill(3), "not zero"),
        ("w8a16-asymmetric", f"{KEY}.weight_offset", remove, "lacks"),
        ("w4a8-group", f"{KEY}.weight_scale_second", remove, "lacks"),
        ("w4a8-group", f"{KEY}.weight_scale_second", widen, "has 4 groups, and .* has 2"),
        ("w4a8-group-old", f"{DOWN}.weight_scale_second", lambda t: t[:, :2], "has 2 groups"),
        ("w4a8-group", f"{DOWN}.weight_scale_second", lambda t: t[:, :1], "has 1 groups"),
        ("w8a8-dynamic", f"{KEY}.weight_scale", torch.Tensor.int, "where floats belong"),
        ("w8a8", "model.norm.weight", torch.Tensor.char, "where floats belong"),
        ("compressed-dynamic", f"{KEY}.weight_scale", lambda t: t[:1], r"shape \[1, 1\]"),
        ("float", "model.embed_tokens.weight", fill(torch.nan), "not finite"),
        ("w4a8-group", f"{DOWN}.weight_scale_second", lambda t: t[:, :3], "into 3 groups"),
        ("w4a8-group", f"{KEY}.weight", lambda t: t[:40], "has 128 outputs"),
        ("w4a8-group-old", f"{KEY}.weight", fill(9), "4 bits"),
        ("c8", f"{KEY}.kv_cache_offset", remove, "lacks"),
        ("c8", f"{KEY}.kv_cache_scale", double, r"shape \[256\]"),
        ("norm-bias", "model.layers.1.input_layernorm.bias", remove, "lacks"),
        ("compressed-static", f"{KEY}.input_zero_point", remove, "lacks"),
        ("compressed-dynamic", f"{KEY}.weight_scale", remove, "lacks"),
        ("float", f"{KEY}.weight", remove, "lacks"),
        ("float", f"{KEY}.bias", remove, "lacks"),
        ("float", f"{DOWN}.weight", fill(torch.inf), "not finite"),
    ],
)
def test_a_wrong_tensor_is_named(tiny, tmp_path, name, tensor, change, words):
    copy = Copy(tiny("qwen2") if name == "float" else checkpoint(name), tmp_path)
    copy.change_tensor(tensor, change)
    message = refusal(copy, quantization="w8a8" if name == "float" else None)
    assert str(copy.weights) in message and re.search(words, message)
    assert tensor in message or (words == "fused with" and KEY.removesuffix("k_proj") in message)


def test_groups_are_held_to_the_description_and_to_fused_layers(tmp_path):
    copy, scales = Copy(checkpoint("w4a8-group"), tmp_path), f"{KEY}.weight_scale_second"

    def damage(tensors):
        tensors[scales] = widen(tensors[scales])
        del tensors[f"{KEY}.weight_offset_second"]

    copy.change_tensors(damage)
    assert f"{scales} has 4 groups, and the group_size in {copy.description} has 2" in refusal(copy)
    copy.change_json(copy.description, lambda description: description.pop("group_size"))
    assert "not those of the layers that it is fused with" in refusal(copy)


def test_a_tensor_that_the_scheme_does_not_use_is_named(tmp_path):
    copy = Copy(checkpoint("w8a8"), tmp_path)
    copy.change_tensors(lambda tensors: tensors.update({f"{KEY}.smooth_scale": torch.ones(128)}))
    assert f"{copy.weights}: the tensor {KEY}.smooth_scale is no part" in refusal(copy)


@pytest.mark.parametrize("kept", [slice(-9), slice(99)], ids=["in a tensor", "in the header"])
def test_a_truncated_file_is_named(tmp_path, kept):
    copy = Copy(checkpoint("w8a8"), tmp_path)
    copy.weights.write_bytes(copy.weights.read_bytes()[kept])
    assert f"{copy.weights} is cut short" in refusal(copy, quantization="ascend")
    copy.change_json("config.json", lambda config: config.update(tie_word_embeddings=False))
    assert f"{copy.weights} is cut short" in refusal(copy)


def test_a_missing_shard_is_named(tmp_path):
    (shard := (copy := Copy(checkpoint("w8a8"), tmp_path)).shard()).unlink()
    assert f"{shard} is missing, and with it model." in refusal(copy)


@pytest.mark.parametrize(
    ("entries", "words"),
    [
        ({f"{KEY}.weight": "W4A4_DYNAMIC"}, f"gives {KEY}.weight the scheme W4A4_DYNAMIC"),
        ({"group_size": "n/a"}, 'group_size in .* is "n/a"'),
        ({f"{KEY}.weight": ["W8A8"]}, f"gives {KEY}.weight the scheme"),
        ({f"{KEY}.weight": "W8A8_DYNAMIC"}, f"q_proj.weight W8A8, {KEY}.weight W8A8_DYNAMIC, "),
        ({f"{KEY}.weight": "FLOAT"}, f"{KEY}.weight FLOAT, "),
        ({f"{DOWN}.weight": "FLOAT"}, f"{DOWN}.weight of shape .* described as float"),
        ({"model.layers.1.mlp.down_proj.weight": "W8A16"}, "down_proj.weight is torch.bfloat16"),
    ],
)
def test_a_wrong_description_is_named(tmp_path, entries, words):
    copy = Copy(checkpoint("w8a8"), tmp_path)
    copy.change_json(copy.description, lambda description: description.update(entries))
    message = refusal(copy)
    assert re.search(words, message) and str(copy) in message


@pytest.mark.parametrize("content", ["", '{"model.norm.weight": "FLO', "[]", "{}", None])
@pytest.mark.parametrize("flag", [None, "ascend"])
def test_a_description_that_is_missing_or_unreadable_is_named(tmp_path, content, flag):
    copy = Copy(checkpoint("w8a8"), tmp_path)
    copy.description.unlink() if content is None else copy.description.write_text(content)
    with pytest.raises(LaunchError, match=f"{copy}.*quant_model_description.json"):
        configure(str(copy), quantization=flag)


@pytest.mark.parametrize(
    ("part", "change", "words"),
    [
        ("weights", {"num_bits": 2}, "2-bit int values in group_0"),
        ("weights", {"type": "float"}, "8-bit float"),
        ("weights", {"symmetric": False}, "asymmetric weights"),
        ("weights", {"strategy": "group", "group_size": 32}, "weights by group"),
        ("weights", {"strategy": "diagonal"}, "is not valid"),
        ("input_activations", {"symmetric": False}, "asymmetric dynamic"),
    ],
)
def test_other_compressed_tensors_schemes_are_named(tmp_path, part, change, words):
    copy = Copy(checkpoint("compressed-dynamic"), tmp_path)
    copy.change_json(
        "config.json",
        lambda config: config["quantization_config"]["config_groups"]["group_0"][part].update(
            change
        ),
    )
    with pytest.raises(LaunchError, match=words):
        configure(str(copy))


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("float", {"quantization": "ascend"}, "has no quant_model_description.json"),
        ("float", {"quantization": "compressed-tensors"}, "missing from config.json"),
        ("float", {"quantization": "w8a8", "load_format": "pt"}, "--load-format pt"),
        ("w8a8", {"quantization": "w4a8"}, "already. Remove the flag"),
    ],
)
def test_a_flag_that_does_not_suit_the_checkpoint_is_named(tiny, name, options, words):
    with pytest.raises(LaunchError, match=words):
        configure(tiny("qwen2") if name == "float" else checkpoint(name), **options)


def test_a_quantized_model_is_not_saved_without_its_weights(tmp_path):
    with engine(checkpoint("w8a8"), enforce_eager=True) as llm:
        with pytest.raises(ValueError, match="cannot be saved"):
            worker_of(llm).save_sharded_state(str(tmp_path))
        assert not list(tmp_path.iterdir())


@pytest.mark.long
def test_the_command_names_a_damaged_tensor_without_a_traceback(tmp_path):
    copy = Copy(checkpoint("w8a8"), tmp_path)
    copy.change_tensors(lambda tensors: tensors.pop(f"{KEY}.deq_scale"))
    lines = refusal_of(str(copy), "--skip-tokenizer-init")
    assert any(f"{copy.weights} lacks the tensor {KEY}.deq_scale" in line for line in lines)


@pytest.mark.long
@pytest.mark.parametrize("content", [b"version https://git-lfs", b"\x09\0\0\0\0\0\0\0{"])
def test_the_command_names_a_tied_models_file_that_has_no_header(tmp_path, content):
    (copy := Copy(checkpoint("w8a8"), tmp_path)).weights.write_bytes(content)
    assert f"{copy.weights} is cut short" in refusal_of(str(copy), "--skip-tokenizer-init")[-1]
