"""The `vllm-cann` command. Subcommands import torch and vLLM only when they run."""

import argparse
import signal
import sys
from importlib import import_module

from vllm_cann.errors import LaunchError

# Each is a module here, with SUMMARY, add_arguments and run.
COMMANDS = (
    "check",
    "doctor",
    "selftest",
    "experts",
    "split",
    "proxy",
    "ranktable",
)


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="vllm-cann", description="Tools for the vllm-cann plugin."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    # Only the chosen one is imported, so that `doctor` runs whatever is broken for the others.
    chosen = [name for name in COMMANDS if [name] == sys.argv[1:2]]
    modules = {name: import_module(f"{__name__}.{name}") for name in chosen or COMMANDS}
    for name, module in modules.items():
        sentence = f"{module.SUMMARY[0].upper()}{module.SUMMARY[1:]}."
        module.add_arguments(commands.add_parser(name, help=module.SUMMARY, description=sentence))
    arguments, others = parser.parse_known_args()
    if others and "other_words" not in arguments:  # declared by commands that forward them
        parser.error(f"unrecognized arguments: {' '.join(others)}")
    arguments.other_words = others
    try:
        status: int = modules[arguments.command].run(arguments)
    except LaunchError as error:
        print(f"vllm-cann: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return status
