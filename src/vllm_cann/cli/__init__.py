"""The `vllm-cann` command. Subcommands import torch and vLLM only when they run."""

import argparse
import sys
from pathlib import Path

from vllm_cann.errors import LaunchError


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="vllm-cann", description="Tools for the vllm-cann plugin."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    summary = "check every operator and a short generation on the selected device"
    selftest = commands.add_parser(
        "selftest", help=summary, description=f"{summary.capitalize()} (VLLM_CANN_DEVICE)."
    )
    selftest.add_argument(
        "--report",
        type=Path,
        default=Path("vllm-cann-selftest.json"),
        help="the file to write, to attach to a bug report (default: %(default)s)",
    )
    selftest.add_argument(
        "--model", help="generate with this model, not a tiny random one that needs no download"
    )
    selftest.add_argument(
        "--timeout",
        type=_seconds,
        default=600,
        help="the seconds after which one check counts as hung (default: %(default)s)",
    )
    summary = "plot the ranks' loads before and after expert load balancing"
    experts = commands.add_parser("experts", help=summary, description=f"{summary.capitalize()}.")
    experts.add_argument(
        "recording", type=Path, metavar="RECORDING", help="an expert map that vllm-cann recorded"
    )
    experts.add_argument(
        "--layer",
        type=int,
        metavar="N",
        help="show every rank of this layer, counting layers with experts from 0 "
        "(default: the busiest rank of every layer)",
    )
    experts.add_argument(
        "--output", type=Path, metavar="FILE.svg", help="also write the plot to this file"
    )
    arguments = parser.parse_args()

    try:
        if arguments.command == "experts":
            from vllm_cann.cli.experts import run as plot

            return plot(arguments.recording, arguments.layer, arguments.output)

        from vllm_cann.cli.selftest import run

        return run(arguments.report, arguments.model, arguments.timeout)
    except LaunchError as error:
        print(f"vllm-cann: {error}", file=sys.stderr)
        return 2


def _seconds(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 10**6:
        raise argparse.ArgumentTypeError(
            f"{text} is not a whole number of seconds from 1 to 999999"
        )
    return int(text)
