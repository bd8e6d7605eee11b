"""`vllm-cann doctor`. It reads files and variables, and neither loads nor sends anything."""

import argparse
import json
import textwrap
from dataclasses import asdict
from typing import TYPE_CHECKING

from vllm_cann.cli.doctor.findings import Finding, error, warning

if TYPE_CHECKING:
    from vllm_cann.cli.doctor.host import Host

SUMMARY = "find what is wrong with this host's driver, CANN, packages and variables"
REPORT_FORMAT = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def run(arguments: argparse.Namespace) -> int:
    try:
        from vllm_cann.cli.doctor.host import Host

        facts, findings = examine(Host())
    except ImportError as cause:  # of psutil or packaging, which come with vLLM
        facts = {}
        findings = [_broken_package(cause)]
    errors = sum(finding.severity == "error" for finding in findings)
    if arguments.json:
        report = {"format": REPORT_FORMAT, "ok": not errors, "found": facts}
        print(json.dumps({**report, "findings": [*map(asdict, findings)]}, indent=2))
    else:
        for name, value in facts.items():
            print(f"{name:14}{value or 'not found'}")
        for finding in findings:
            print(f"\n{finding.severity}: {finding.problem}")
            print(textwrap.indent(finding.fix, "    "))
        counts = f"Errors: {errors}. Warnings: {len(findings) - errors}."
        print(f"\n{counts if findings else 'Nothing is wrong.'}")
    return 1 if errors else 0


def examine(host: "Host") -> tuple[dict[str, str | None], list[Finding]]:
    """What the host has, and what is wrong with it, errors first."""
    from vllm_cann.cli.doctor import ascend, network, packages

    findings: list[Finding] = []
    for check in (*packages.CHECKS, *ascend.CHECKS, *network.CHECKS):
        try:
            findings.extend(check(host))
        except (ImportError, SystemError) as cause:  # SystemError: a wrong pydantic-core
            findings.append(_broken_package(cause))
        except (OSError, ValueError) as cause:  # one unreadable file must not hide the rest
            problem = f"The check of {check.__name__.strip('_').replace('_', ' ')} failed: {cause}."
            findings.append(
                warning("doctor", problem, "Fix that error, and run `vllm-cann doctor` again.")
            )
    facts = {"device": host.device, **packages.versions(host), **ascend.versions(host)}
    return facts, sorted(findings, key=lambda finding: finding.severity)


def _broken_package(cause: Exception) -> Finding:
    problem = f"A package does not load, so some checks were left out: {cause}."
    return error(
        "packages", problem, "Reinstall that package, with vllm-cann's other dependencies."
    )
