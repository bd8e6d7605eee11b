"""From the words of a `vllm serve` command to the engine's configuration."""

import argparse
import re
from pathlib import Path
from typing import Any, NoReturn

from vllm.config import VllmConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.logger import init_logger
from vllm.model_executor.models.registry import ModelRegistry, _LazyRegisteredModel, _ModelInfo
from vllm.transformers_utils.repo_utils import list_filtered_repo_files
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser

from vllm_cann.errors import LaunchError
from vllm_cann.settings.groups import suggestion

logger = init_logger("vllm.cann")

_TOKENIZER_FILES = ["*tokenizer*", "*.tiktoken", "vocab.*", "tekken.json"]


class _Parser(FlexibleArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise LaunchError(f"vllm serve: {message}")


class _InspectedHere(_LazyRegisteredModel):
    """vLLM imports each model in a new Python first, which takes longer than the whole check."""

    def inspect_model_cls(self) -> _ModelInfo:
        return _ModelInfo.from_model_cls(self.load_model_cls())


def parse(words: list[str]) -> argparse.Namespace:
    words = words[1:] if words[0] == "--model" else words  # as vLLM's api_server module takes it
    parser, command = _Parser(prog="vllm"), ServeSubcommand()
    flags = command.subparser_init(parser.add_subparsers(dest="subparser"))._option_string_actions
    try:
        arguments: argparse.Namespace = parser.parse_args(["serve", *words])
    except LaunchError as error:
        unknown = re.search(r"unrecognized arguments: (--[\w-]+)", str(error))
        raise LaunchError(f"{error}.{suggestion(unknown[1], flags) if unknown else ''}") from None
    command.validate(arguments)
    arguments.model = arguments.model_tag or arguments.model
    if arguments.model.startswith((".", "/")) and not Path(arguments.model).exists():
        raise LaunchError(f"There is no folder {arguments.model}. Give one that has a config.json.")
    for name, model in ModelRegistry.models.items():  # plugins have added theirs by now
        if type(model) is _LazyRegisteredModel:
            ModelRegistry.models[name] = _InspectedHere(model.module_name, model.class_name)
    return arguments


def configure(arguments: argparse.Namespace) -> VllmConfig:
    engine: Any = AsyncEngineArgs.from_cli_args(arguments)
    if not list_filtered_repo_files(engine.tokenizer or engine.model, _TOKENIZER_FILES):
        engine.skip_tokenizer_init = True
    config: VllmConfig = engine.create_engine_config(
        UsageContext.OPENAI_API_SERVER, headless=arguments.headless
    )
    if (media := config.model_config.multimodal_config) and not media.skip_mm_profiling:
        has_processor = list_filtered_repo_files(engine.model, ["*processor_config.json"])
        if engine.skip_tokenizer_init or not has_processor:
            media.skip_mm_profiling = True
            logger.warning(
                "Without the model's tokenizer and processor, its tower is not run, and the memory "
                "for that is estimated."
            )
    if speculation := config.speculative_config:
        speculation.draft_load_config = None
    return config
