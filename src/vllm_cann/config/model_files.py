"""Checks the model's files that users edit, before vLLM and transformers read them.

Those libraries skip some files that they cannot parse, and misread others.
"""

import codecs
import hashlib
import json
import os
import struct
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, FiniteFloat, NonNegativeInt, ValidationError
from vllm import envs
from vllm.config import ModelConfig
from vllm.transformers_utils.repo_utils import get_hf_file_bytes
from vllm.transformers_utils.utils import parse_safetensors_file_metadata

from vllm_cann.errors import LaunchError
from vllm_cann.files import faults_of, read_json, read_json_object, shown, write_atomically

GENERATION_CONFIG = "generation_config.json"
_MOST_BYTES = 2**28
_MODEL_FILES = (
    "config.json",
    "params.json",
    "*processor_config.json",
    "modules.json",  # this and the rest are of sentence-transformers
    "sentence_*_config.json",
    "config_sentence_transformers.json",
    "[0-9]_*/config.json",
)
_TOKENIZER_FILES = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.json",
)
_TEMPLATES = "chat_template.jinja", "additional_chat_templates/*.jinja"
_FREE_TEXT_KEYS = {"id2label", "content", "extra_special_tokens", "prompts"}
_SAVE_AS_UTF8 = "Save it as UTF-8 without a byte-order mark."


def check_before_vllm_reads() -> Any:
    """Checks the model's files, and returns the engine's arguments if there are any.

    vLLM calls no hook with the engine's arguments before it reads config.json, so this finds them
    on the stack.
    """
    arguments = None
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "create_engine_config":
            arguments = frame.f_locals["self"]
            _check_folders(arguments)
        elif frame.f_code.co_qualname == "LLM.__init__":
            check_template(frame.f_locals.get("chat_template"))
    return arguments


def _check_folders(arguments: Any) -> None:
    """Checks local folders only. A model from the hub has no edited files."""
    draft = (arguments.speculative_config or {}).get("model")
    for folder in arguments.hf_config_path or arguments.model, draft:
        for path in _files(folder, _MODEL_FILES):
            _check_json(path)
    _check_headers_of_tied_model(arguments.model)
    if arguments.skip_tokenizer_init:
        return
    folder = arguments.tokenizer or arguments.model
    for path in _files(folder, _TOKENIZER_FILES):
        _check_json(path)
    for path in _files(folder, _TEMPLATES):
        check_template(path)


def _check_headers_of_tied_model(folder: str) -> None:
    """vLLM looks for a tied model's LM head in every file, and names no file if one is damaged."""
    configs = (_check_json(path) for path in _files(folder, ("config.json",)))
    if not any(config.get("tie_word_embeddings") for config in configs):
        return
    for path in _files(folder, ("*.safetensors",)):
        try:
            parse_safetensors_file_metadata(path)
        except OSError as error:
            raise LaunchError(f"{path} cannot be read: {error.strerror}. Restore it.") from error
        except (ValueError, struct.error, MemoryError, OverflowError) as error:  # a bad length
            raise LaunchError(
                f"{path} is cut short before its first tensor, or is not a safetensors file. "
                "Download it again."
            ) from error


def _files(folder: str | Path | None, patterns: tuple[str, ...]) -> Iterator[Path]:
    if folder and os.path.isdir(folder):  # noqa: PTH112, as any text may be given
        for pattern in patterns:
            yield from sorted(Path(folder).glob(pattern))


def check_template(template: str | Path | None) -> None:
    """Checks a chat template that is given as a file.

    A byte-order mark would begin every prompt.
    """
    is_file = template and os.path.isfile(template)  # noqa: PTH113, as any text may be given
    if template and is_file and not _plain_utf8(Path(template)).strip():
        raise LaunchError(f"The chat template {template} is empty. Restore it.")


def _plain_utf8(path: Path) -> bytes:
    try:
        content = path.read_bytes()
        content.decode()
    except OSError as error:
        raise LaunchError(f"{path} cannot be read: {error.strerror}. Restore it.") from None
    except UnicodeError:
        raise LaunchError(f"{path} is not in UTF-8. {_SAVE_AS_UTF8}") from None
    if content.startswith(codecs.BOM_UTF8):
        raise LaunchError(f"{path} begins with a byte-order mark (BOM). {_SAVE_AS_UTF8}")
    return content


def _check_json(path: Path) -> Any:
    read = read_json if path.name == "modules.json" else read_json_object
    try:
        document = read(_plain_utf8(path), _MOST_BYTES)
    except ValueError as error:
        raise LaunchError(f"{path} cannot be used: {error}. Correct it.") from None
    for key, text in _quoted_booleans(document):
        raise LaunchError(
            f"In {path}, {shown(key)} is the string {shown(text)}, which would be misread. Write "
            f"{text.strip().lower()} without quotes."
        )
    return document


def _quoted_booleans(document: Any) -> Iterator[tuple[str, str]]:
    """Finds quoted booleans that would be misread.

    Any string is true in Python, except for the pooling modes, which vLLM compares with True.
    """
    for key, value in document.items() if isinstance(document, dict) else ():
        misread = ("false", "true") if key.startswith("pooling_mode_") else ("false",)
        if key in _FREE_TEXT_KEYS:
            continue
        if isinstance(value, str) and value.strip().lower() in misread:
            yield key, value
        yield from _quoted_booleans(value)


class _GenerationConfig(BaseModel):
    """The keys of generation_config.json that vLLM reads, with their types.

    vLLM would never match a quoted stop token such as "2".
    """

    model_config = ConfigDict(extra="allow")

    eos_token_id: list[NonNegativeInt] | NonNegativeInt | None = None
    bos_token_id: int | None = None
    pad_token_id: int | None = None
    do_sample: bool | None = None
    temperature: FiniteFloat | None = None
    top_k: int | None = None
    top_p: FiniteFloat | None = None
    min_p: FiniteFloat | None = None
    repetition_penalty: FiniteFloat | None = None
    presence_penalty: FiniteFloat | None = None
    frequency_penalty: FiniteFloat | None = None
    max_new_tokens: int | None = None
    skip_special_tokens: bool | None = None


def check_generation_config(model: ModelConfig) -> None:
    """Refuses a damaged generation_config.json.

    If vLLM would skip or misread a valid one, points vLLM at a normalized copy.
    """
    source = model.generation_config
    revision = None
    if source in ("auto", "vllm"):
        source = model.hf_config_path or model.model
        revision = model.revision
    if (content := get_hf_file_bytes(GENERATION_CONFIG, source, revision)) is None:
        return
    path = f"{source}/{GENERATION_CONFIG}"
    try:
        given = read_json_object(content, _MOST_BYTES)
        values = _GenerationConfig(**given).model_dump(exclude_unset=True)
    except ValidationError as error:
        raise LaunchError(f"In {path}, {faults_of(error)}. Correct it.") from None
    except ValueError as error:
        raise LaunchError(f"{path} cannot be used: {error}. Correct it, or remove it.") from None
    if _is_read_as(content, values):
        return
    if model.generation_config == "vllm":  # this setting ignores the file's sampling defaults
        values = {key: value for key, value in values.items() if key.endswith("_token_id")}
    model.generation_config = str(_folder_with(json.dumps(values), path))


def _is_read_as(content: bytes, values: dict[str, Any]) -> bool:
    """Whether transformers reads these values from the file.

    1 may stand for 1.0, but 2.0 is not a token id.
    """
    try:
        parsed = json.loads(content.decode())
    except ValueError:
        return False
    integer_keys = [key for key, value in values.items() if isinstance(value, int | list)]
    return parsed == values and all(repr(parsed[key]) == repr(values[key]) for key in integer_keys)


def _folder_with(text: str, original: str) -> Path:
    name = hashlib.sha256(text.encode()).hexdigest()
    folder = Path(envs.VLLM_CACHE_ROOT, "generation_configs", name)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        write_atomically(folder / GENERATION_CONFIG, text)
    except OSError as error:
        raise LaunchError(
            f"vLLM would misread {original}, and a copy cannot be written to {folder}: "
            f"{error.strerror}. {_SAVE_AS_UTF8} Write its numbers without quotes."
        ) from None
    return folder
