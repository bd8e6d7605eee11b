"""Parses a `vllm serve` command, and builds the engine's configuration from it."""

import argparse
import re
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

from vllm.config import VllmConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.entrypoints.common.cli_args import init_parser_plugin, validate_api_server_args
from vllm.logger import init_logger
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.models.registry import ModelRegistry, _LazyRegisteredModel, _ModelInfo
from vllm.transformers_utils.repo_utils import list_filtered_repo_files
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.utils.import_utils import resolve_obj_by_qualname

from vllm_cann.check.tokenizer import replace_tokenizer
from vllm_cann.config.options import suggestion
from vllm_cann.errors import LaunchError
from vllm_cann.model_runner.unsupported import refusing_unsupported_operators

logger = init_logger("vllm.cann")

_TOKENIZER_FILES = ["*tokenizer*", "*.tiktoken", "vocab.*", "tekken.json"]
_OPTIONS_OF_CHECK = "--soc", "--devices", "--memory", "--suggest", "--json", "--verbose"


class _Parser(FlexibleArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise LaunchError(f"vllm serve: {message}")

    def exit(self, status: int = 0, message: str | None = None) -> NoReturn:
        raise LaunchError(
            "A launch with --help starts no server, so there is nothing to check. For the flags, "
            "run `vllm serve --help`."
        )


class _InProcessModelEntry(_LazyRegisteredModel):
    """A registry entry that inspects its model in this process.

    vLLM's own entry starts a subprocess, which takes longer than the whole check.
    """

    def inspect_model_cls(self) -> _ModelInfo:
        with refusing_unsupported_operators(self.class_name):
            return _ModelInfo.from_model_cls(self.load_model_cls())


@cache
def _parser() -> tuple[_Parser, dict[str, argparse.Action]]:
    """The parser of `vllm serve`, and each of its flags."""
    parser = _Parser(prog="vllm")
    serve = ServeSubcommand().subparser_init(parser.add_subparsers(dest="subparser"))
    return parser, serve._option_string_actions


def flag_of(word: str) -> str | None:
    """The full name of the flag that a word of a launch gives. None if the word is a value."""
    if not (match := re.match(r"--?[A-Za-z][\w-]*", word)):
        return None
    flag = match[0].replace("_", "-")
    action = _parser()[1].get(flag)
    return max(action.option_strings, key=len) if action and flag[1] != "-" else flag


def parse(words: list[str]) -> argparse.Namespace:
    words = words[1:] if words[0] == "--model" else words  # as vLLM's api_server module takes it
    parser, flags = _parser()
    try:
        arguments: argparse.Namespace = parser.parse_args(["serve", *words])
    except LaunchError as error:
        unknown = re.search(r"unrecognized arguments: (--[\w-]+)", str(error))
        if not unknown:
            raise
        is_ours = unknown[1] in _OPTIONS_OF_CHECK
        hint = f" Put {unknown[1]} before the `--`." if is_ours else suggestion(unknown[1], flags)
        raise LaunchError(f"{error}.{hint}") from None
    ServeSubcommand().validate(arguments)
    if not arguments.headless:
        _check_parsers(arguments)
    arguments.model = arguments.model_tag or arguments.model
    folder = Path(arguments.model)
    if arguments.model.startswith((".", "/")) and not folder.exists():
        raise LaunchError(
            f"There is no folder {arguments.model}. Give a model folder that has a config.json."
        )
    if folder.is_dir() and not any(folder.glob("*.json")) and not arguments.hf_config_path:
        raise LaunchError(
            f"{arguments.model} has no config.json. Copy the model's config.json into that folder."
        )
    for name, model in ModelRegistry.models.items():  # plugins have added theirs by now
        if type(model) is _LazyRegisteredModel:
            ModelRegistry.models[name] = _InProcessModelEntry(model.module_name, model.class_name)
    return arguments


def _check_parsers(arguments: argparse.Namespace) -> None:
    init_parser_plugin(arguments)
    try:
        validate_api_server_args(arguments)
    except KeyError as error:
        flag = "--tool-call-parser" if "tool call" in error.args[0] else "--reasoning-parser"
        raise LaunchError(f"{flag}: {error.args[0]}") from None


def _check_classes(config: VllmConfig) -> None:
    """Checks that the loader, worker and scheduler classes exist, since the dry run does not use
    them."""
    get_model_loader(config.load_config)
    worker = config.parallel_config.worker_cls
    names = {"--worker-cls": worker, "--scheduler-cls": config.scheduler_config.scheduler_cls}
    for flag, name in names.items():
        try:
            if isinstance(name, str):
                resolve_obj_by_qualname(name)
        except (ImportError, AttributeError, ValueError) as error:
            raise LaunchError(f"{flag} {name} cannot be imported: {error}.") from None
    if not worker.startswith("vllm_cann."):
        logger.warning("The check runs the plugin's worker in place of --worker-cls %s.", worker)


def configure(arguments: argparse.Namespace) -> VllmConfig:
    engine: Any = AsyncEngineArgs.from_cli_args(arguments)
    lacks_tokenizer = not engine.skip_tokenizer_init and not list_filtered_repo_files(
        engine.tokenizer or engine.model, _TOKENIZER_FILES
    )
    if lacks_tokenizer:
        engine.skip_tokenizer_init = True
        engine.reasoning_parser = ""  # it would look its tokens up; `parse` has checked its name
        engine.reasoning_config = None
    config: VllmConfig = engine.create_engine_config(
        UsageContext.OPENAI_API_SERVER, headless=arguments.headless
    )
    if lacks_tokenizer:
        replace_tokenizer(config.model_config)
    _check_classes(config)
    if (mm_config := config.model_config.multimodal_config) and not mm_config.skip_mm_profiling:
        has_processor = list_filtered_repo_files(engine.model, ["*processor_config.json"])
        if engine.skip_tokenizer_init or not has_processor:
            mm_config.skip_mm_profiling = True
            logger.warning(
                "The model's tokenizer or processor is missing, so the multimodal encoder is not "
                "run and its memory is estimated."
            )
    if speculation := config.speculative_config:
        speculation.draft_load_config = None
    return config
