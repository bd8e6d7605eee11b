"""The checkpoints that are raced: downloaded, or written once with random weights."""

import json
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import save_file
from transformers import LlamaConfig, LlamaForCausalLM

DENSE = "HuggingFaceTB/SmolLM2-360M-Instruct"
MOE = "ibm-granite/granite-3.1-1b-a400m-instruct"
RANDOM_3B = "random-3b"
SHAPE_3B = {  # that of Llama-3.2-3B
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "num_hidden_layers": 28,
    "num_attention_heads": 24,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "tie_word_embeddings": True,
}


def find_checkpoint(model: str, cache: Path) -> Path:
    if model == RANDOM_3B:
        return write_once(cache / model, _write_random)
    return Path(snapshot_download(model, allow_patterns=["*.json", "merges.txt", "*.safetensors"]))


def write_once(path: Path, write: Callable[[Path], object]) -> Path:
    """The file or folder appears under its name only when it is whole."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="partial-", dir=path.parent) as drafts:
            write(draft := Path(drafts, path.name))
            draft.rename(path)
    return path


def _write_random(folder: Path) -> None:
    """Normally distributed bfloat16 weights, with the dense model's smaller tokenizer."""
    config = LlamaConfig(**SHAPE_3B, architectures=["LlamaForCausalLM"], dtype="bfloat16")
    config.save_pretrained(folder)
    for file in find_checkpoint(DENSE, folder.parent).glob("tokenizer*.json"):
        shutil.copyfile(file, folder / file.name)
    with torch.device("meta"):
        parameters = dict(LlamaForCausalLM(config).named_parameters())
    # A file for each tensor, so that only one is in memory at a time.
    files = {name: f"model-{number:03}.safetensors" for number, name in enumerate(parameters)}
    generator = torch.Generator().manual_seed(0)
    for name, parameter in parameters.items():
        weight = torch.ones(parameter.shape)
        if weight.ndim == 2:
            weight.normal_(std=config.initializer_range, generator=generator)
        save_file({name: weight.bfloat16()}, folder / files[name])
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
