"""Drafters beside a target that is rotated as ModelSlim's QuaRot rotates it."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.engines import configure, generate, greedy, random_prompts
from tests.families.cases import runs
from tests.families.speculating import assert_drafts_as_the_reference, speculating
from vllm_cann import LaunchError
from vllm_cann.transfer.stores.caches import identity_of

DESCRIPTION, ROTATION = "quant_model_description.json", "optional/quarot.safetensors"
ONE_GRAPH = {"cudagraph_mode": "FULL_DECODE_ONLY", "decode_cudagraph_capture_request_sizes": [2]}
_READERS = {  # of each norm that QuaRot merges into the layers after it
    "input_layernorm": ("q_proj", "k_proj", "v_proj", "q_a_proj", "kv_a_proj_with_mqa"),
    "post_attention_layernorm": ("gate_proj", "up_proj", "mlp.gate"),
    "shared_head.norm": ("shared_head.head",),
}


def with_uneven_final_norm(source, folder):
    """The same logits, from a final norm whose weights differ. Powers of two round nothing."""
    shutil.copytree(source, folder)
    tensors = load_file(folder / "model.safetensors")
    gains = torch.tensor([0.5, 1, 1, 2]).repeat(32).bfloat16()
    for name, tensor in tensors.items():
        if name.endswith(("model.norm.weight", "shared_head.norm.weight")):
            tensors[name] = tensor * gains
        elif name.endswith(("lm_head.weight", "shared_head.head.weight")):
            tensors[name] = tensor / gains
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return str(folder)


def rotated(source, folder, has_norm=True):
    """A ModelSlim checkpoint in floats, so that only the rotation differs from the source."""
    tensors = {n: t.float() for n, t in load_file(Path(source, "model.safetensors")).items()}
    rotation = torch.linalg.qr(torch.randn(128, 128, generator=torch.Generator().manual_seed(0)))[0]
    result = {}
    for name, weight in tensors.items():
        module = name.removesuffix(".weight")
        layer = ".".join(name.split(".")[:3])
        norms = [f"{layer}.{norm}" for norm, ends in _READERS.items() if module.endswith(ends)]
        if module.endswith((*_READERS, "model.norm", "enorm", "hnorm")):
            weight = torch.ones_like(weight)
        elif norms or module == "lm_head":
            weight = weight * tensors[f"{norms[0] if norms else 'model.norm'}.weight"] @ rotation
        elif module.endswith("embed_tokens"):
            weight = weight @ rotation
        elif module.endswith(("o_proj", "down_proj")):
            weight = rotation.T @ weight
        elif module.endswith("eh_proj"):
            weight = weight * torch.cat([tensors[f"{layer}.{x}norm.weight"] for x in "eh"])
            weight = rotation.T @ weight @ torch.block_diag(rotation, rotation)
        result[name] = weight.contiguous()
    (folder / "optional").mkdir(parents=True)
    shutil.copy(Path(source, "config.json"), folder)
    save_file(result, folder / "quant_model_weights.safetensors")
    save_file({"global_rotation": rotation.contiguous()}, folder / ROTATION)
    places = dict.fromkeys(result, "quant_model_weights.safetensors")
    description = dict.fromkeys(result, "FLOAT")
    description["optional"] = {"quarot": {"rotation_map": {"global_rotation": ROTATION}}}
    if has_norm:
        norm = rotation.T * tensors["model.norm.weight"] @ rotation
        save_file({"rot.weight": norm.contiguous()}, folder / "rot.safetensors")
        places["rot.weight"], description["is_rot_used"] = "rot.safetensors", True
    index = folder / "quant_model_weights.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": places}))
    (folder / DESCRIPTION).write_text(json.dumps(description))
    return folder


def answers(folder, config):
    with speculating(str(folder), {**config}, compilation_config=ONE_GRAPH) as llm:
        return generate(llm, random_prompts([23, 9]), greedy(24))


@pytest.mark.parametrize(
    "method",
    [
        pytest.param("mtp", marks=runs("cpu a2", rare="a2")),
        pytest.param("eagle", marks=runs("cpu")),
        pytest.param("eagle3", marks=runs("cpu a2 310p", "cpu", rare="310p")),
        pytest.param("dflash", marks=runs("cpu a2", rare="a2")),
    ],
)
def test_a_rotated_target_accepts_the_drafts_of_the_plain_one(drafted, tmp_path, log, method):
    source, config = drafted(method)
    plain = with_uneven_final_norm(source, tmp_path / "plain")
    target = rotated(plain, tmp_path / "rotated", has_norm=method != "eagle3")
    assert_drafts_as_the_reference(plain, config, answers(target, config))
    assert "QuaRot" not in log()


@runs("cpu")
@pytest.mark.parametrize(("method", "key"), [("mtp", "is_rot_used"), ("eagle3", "optional")])
def test_a_drafter_that_is_not_rotated_would_show(drafted, tmp_path, method, key):
    plain, config = drafted(method)
    path = rotated(plain, tmp_path) / DESCRIPTION
    path.write_text(json.dumps(json.loads(path.read_text()) | {key: None}))
    outputs = answers(tmp_path, config)
    with pytest.raises(AssertionError, match="steps differ"):
        assert_drafts_as_the_reference(plain, config, outputs)


@runs("cpu")
def test_a_shared_head_whose_norm_is_lost_is_warned_about(drafted, tmp_path, log):
    plain, config = drafted("eagle")
    answers(rotated(plain, tmp_path, has_norm=False), config)
    assert "has no rot.weight to undo that" in log()


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "quarot.safetensors is missing, and the drafter needs its global_rotation"),
        (b"cut", "quarot.safetensors cannot be read"),
        ({"global_rotation": torch.eye(3)}, "has no tensor global_rotation of 128 by 128"),
    ],
    ids=["missing", "damaged", "too small"],
)
def test_a_bad_rotation_file_is_refused(drafted, tmp_path, content, words):
    plain, config = drafted("eagle3")
    file = rotated(plain, tmp_path) / ROTATION
    file.unlink()
    if isinstance(content, dict):
        save_file(content, file)
    elif content:
        file.write_bytes(content)
    with pytest.raises(LaunchError, match=words):
        answers(tmp_path, config)


@runs("cpu")
@pytest.mark.parametrize(("method", "key"), [("mtp", "is_rot_used"), ("eagle3", "optional")])
def test_blocks_of_a_drafter_that_was_not_rotated_are_misses(drafted, tmp_path, method, key):
    plain, config = drafted(method)
    path = rotated(plain, tmp_path) / DESCRIPTION

    def identities():
        drafts = {**config}, None
        return [identity_of(configure(str(tmp_path), speculative_config=one)) for one in drafts]

    with_drafter, alone = identities()
    path.write_text(json.dumps(json.loads(path.read_text()) | {key: None}))
    unrotated = identities()
    assert unrotated[0] != with_drafter and unrotated[1] == alone
