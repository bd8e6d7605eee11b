"""Lays out a folder in which each name that a test asks for leads to a model on this machine."""

import json
import os
import shutil
from pathlib import Path

from huggingface_hub import hf_hub_download

from tests.hub import downloaded


def folder_of(model):
    return Path(hf_hub_download(downloaded(model), "config.json")).parent


def place_model(source, folder, settings):
    """vLLM and transformers take a name for a relative path, if there is such a folder."""
    files = {str(file.relative_to(source)) for file in source.rglob("*") if file.is_file()}
    for name in files | settings.keys():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if (content := settings.get(name)) is None:
            # vLLM refuses a pooler's configuration that links out of its folder.
            place = shutil.copyfile if name.endswith(".json") else os.symlink
            place((source / name).resolve(), folder / name)
            continue
        if name in files:
            old = json.loads((source / name).read_text())
            content = old + content if isinstance(old, list) else old | content
        (folder / name).write_text(json.dumps(content))


def place_in_hub_cache(source, cache, name):
    """For fixtures that ask the hub's client for a snapshot."""
    repository, commit = cache / f"models--{name.replace('/', '--')}", "0" * 40
    place_model(source, repository / "snapshots" / commit, {})
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
