"""`vllm-cann check`: whether a launch would start on a cluster, without the cluster."""

import argparse
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from vllm_cann.check.report import Report
from vllm_cann.check.text import as_json, as_text
from vllm_cann.cli import values
from vllm_cann.cli.doctor import ascend, packages
from vllm_cann.cli.doctor.host import Host
from vllm_cann.config.env import DEVICE, DRY_RUN
from vllm_cann.errors import LaunchError
from vllm_cann.hardware.chips import CHIPS, GIB, Chip

SUMMARY = "check on any machine whether a launch fits an Ascend cluster, and report its capacity"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s --soc SOC --devices N [options] -- MODEL [flags of vllm serve]"
    parser.add_argument(
        "--soc", required=True, type=str.lower, choices=CHIPS, help="the Ascend chip to simulate"
    )
    parser.add_argument(
        "--devices",
        required=True,
        type=values.number(int, 1, 4096, "a number of devices"),
        metavar="N",
        help="the number of devices on all nodes together; an A3 card counts as two",
    )
    parser.add_argument(
        "--memory",
        type=values.number(float, 1, 1024, "a number of GiB"),
        metavar="GIB",
        help="the memory of one device, in GiB (default: 64, or 48 on the 310P)",
    )
    parser.add_argument(
        "--suggest", action="store_true", help="list the parallel layouts that fit, best first"
    )
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument("--verbose", action="store_true", help="show the engine's log")
    parser.add_argument(
        "launch", nargs=argparse.REMAINDER, help="the model and flags, as for `vllm serve`"
    )


def run(arguments: argparse.Namespace) -> int:
    words = arguments.launch[1:] if arguments.launch[:1] == ["--"] else arguments.launch
    words = words[2:] if words[:2] == ["vllm", "serve"] else words
    if not words:
        raise LaunchError("There is no launch to check. Put a model and its flags after `--`.")
    if arguments.memory:
        CHIPS[arguments.soc] = replace(CHIPS[arguments.soc], memory=int(arguments.memory * GIB))
    os.environ.update({DEVICE: f"sim-{arguments.soc}", DRY_RUN: "1", "VLLM_NO_USAGE_STATS": "1"})
    if os.environ.get("VLLM_LOGGING_LEVEL", "").upper() in ("ERROR", "CRITICAL"):
        os.environ["VLLM_LOGGING_LEVEL"] = "WARNING"  # the report's warnings come from the log
    with _output_to(2 if arguments.verbose else None):
        report = _report(words, CHIPS[arguments.soc], arguments.devices, arguments.suggest)
    print(as_json(report) if arguments.json else as_text(report))
    return 0 if report.fits else 1


def _report(words: list[str], chip: Chip, devices: int, suggests: bool) -> Report:
    blank = partial(Report, chip=chip.name, devices=devices, model=words[0])
    if import_problems := _import_problems():
        return blank(problems=import_problems)
    variables = dict(os.environ)
    from vllm_cann.check.isolation import collect_diagnostics
    from vllm_cann.check.later_problems import later_problems
    from vllm_cann.check.launch import parse
    from vllm_cann.check.run import check
    from vllm_cann.check.suggest import suggest

    os.environ.update(variables)  # the simulator has overruled TASK_QUEUE_ENABLE

    def attempt(words: list[str], starts: bool) -> Report:
        problems = list[str]()
        warnings = list[str]()
        with collect_diagnostics(problems, warnings):
            launch = parse(words)
        report = blank(problems=problems) if problems else check(launch, chip, devices, starts)
        report.warnings[:0] = warnings
        return report

    report = attempt(words, True)
    with collect_diagnostics([], []):  # any error is in the report already
        if suggests:
            launch = parse(words)
            report.suggestions = []
            report.suggestions = suggest(launch, chip, devices)
    report.problems += later_problems(words, report, attempt)
    return report


def _import_problems() -> list[str]:
    """The problems that would make importing vLLM or the plugin fail with a misleading error."""
    checks = ascend.settings, packages.plugins
    findings = (finding for check in checks for finding in check(Host()))
    return [f"{f.problem} {f.fix}".strip() for f in findings if f.severity == "error"]


@contextmanager
def _output_to(target: int | None) -> Iterator[None]:
    """Redirects output at the level of file descriptors, since torch_npu and CANN print too."""
    saved = {number: os.dup(number) for number in (1, 2)}
    with Path(os.devnull).open("w") as nowhere:
        for number in saved:
            os.dup2(target or nowhere.fileno(), number)
    try:
        yield
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        for number, original in saved.items():
            os.dup2(original, number)
            os.close(original)
