"""A server's command line, taken as far as its configuration."""

import shlex
from functools import cache
from itertools import takewhile

from vllm import AsyncEngineArgs
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser

from tests.engines import import_model


@cache
def servers_parser():
    return make_arg_parser(FlexibleArgumentParser())


def configure_server(model, line, monkeypatch, **attributes):
    """`line` has the variables, and then the flags."""
    words = shlex.split(line)
    variables = list(takewhile(lambda word: not word.startswith("-"), words))
    for variable in variables:
        monkeypatch.setenv(*variable.split("=", 1))
    flags = ["--model", str(model), "--skip-tokenizer-init", *words[len(variables) :]]
    arguments = servers_parser().parse_args(flags)
    import_model(str(model), ["speculative_config"] * bool(arguments.speculative_config))
    vars(arguments).update(attributes)
    return AsyncEngineArgs.from_cli_args(arguments).create_engine_config(
        UsageContext.OPENAI_API_SERVER, arguments.headless
    )
