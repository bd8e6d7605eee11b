"""Reads the YAML file of vLLM's `--config`, and checks the file of `--chat-template`."""

import argparse
import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import yaml
from pydantic import TypeAdapter, ValidationError
from vllm.logger import init_logger
from vllm.utils.argparse_utils import FlexibleArgumentParser

from vllm_cann.config.model_files import check_template
from vllm_cann.config.options import suggestion
from vllm_cann.errors import LaunchError
from vllm_cann.files import shown

logger = init_logger("vllm.cann")

Flags = dict[str, argparse.Action]


def check_files_of(parser: argparse.ArgumentParser) -> None:
    flags: Flags = parser._option_string_actions
    # `vllm serve` reads the file with its outer parser, which no hook receives. That parser has no
    # --no-* flags, so it would drop every `false`.
    FlexibleArgumentParser.load_config_file = _load_config_file  # type: ignore[method-assign, assignment]
    if "--api-server-count" in flags:
        flags["--chat-template"].type = partial(_parse_template, flags["--chat-template"].type)
        flags["--config"].type = _refuse_unread


def _parse_template(parse: Any, text: str) -> Any:
    check_template(text)
    return parse(text)


def _refuse_unread(path: str) -> str:
    """vLLM removes `--config` when it reads the file, so a flag that is left was not read."""
    raise LaunchError(
        f"vLLM would not read the config file {path}. Write --config {path}, with a space and no "
        '"=".'
    )


def _load_config_file(parser: argparse.ArgumentParser, file_path: str) -> list[str]:
    try:
        document = yaml.safe_load(Path(file_path).read_bytes())
    except OSError as error:
        raise LaunchError(f"--config {file_path} cannot be read: {error.strerror}.") from None
    except yaml.YAMLError as error:
        raise LaunchError(f"--config {file_path} is not YAML. Correct it.\n{error}") from None
    if not isinstance(document, dict):
        raise LaunchError(
            f"--config {file_path} has no options. Write one `name: value` on each line."
        )
    flags = _flags_of(parser)
    try:
        return [word for key, value in document.items() for word in _cli_args(key, value, flags)]
    except ValueError as error:
        raise LaunchError(f"In --config {file_path}, {error}") from None


def _flags_of(parser: argparse.ArgumentParser) -> Flags:
    """The flags of the parser and of its subcommands. On a clash, those of `serve` win."""
    flags = dict(parser._option_string_actions)
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name in sorted(action.choices, key="serve".__eq__):
                flags |= action.choices[name]._option_string_actions
    return flags


def _cli_args(key: object, value: Any, flags: Flags) -> Iterator[str]:
    name, dot, inner_key = str(key).strip().partition(".")
    flag = "--" + name.replace("_", "-")
    action = flags.get(flag)
    if dot:
        yield f"{flag}.{inner_key}"
        yield value if isinstance(value, str) else json.dumps(value)
    elif action is None and value is False:  # the parser refuses any other value
        logger.warning("--config %s has no effect.%s", shown(key), suggestion(flag, flags))
    elif value is None and action is not None and action.default is None:
        return  # vLLM would pass the text "None", as a name or an API key
    elif isinstance(value, bool) or (action is not None and action.nargs == 0):
        yield from _boolean_flag(flag, value, flags)
    elif value != []:
        yield flag
        for item in value if isinstance(value, list) else [value]:
            yield json.dumps(item) if isinstance(item, dict) else str(item)


def _boolean_flag(flag: str, value: Any, flags: Flags) -> Iterator[str]:
    try:
        is_on = TypeAdapter(bool).validate_python(value)
    except ValidationError:
        raise ValueError(f"{flag[2:]} cannot be {value!r}. Write true or false.") from None
    opposite = flag.replace("--no-", "--") if flag.startswith("--no-") else f"--no-{flag[2:]}"
    if is_on:
        yield flag
    elif opposite in flags:
        yield opposite
